"""What is particular to the decoder families."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from families import CASES, gradient_of
from sat import AutoModel, BaseMixin
from sat.errors import ConfigError, InputError
from sat.generation.autoregressive_sampling import BaseStrategy, filling_sequence
from sat.model import BloomModel, LLaMAModel, convert_checkpoint
from sat.model.mixins import CachedAutoregressiveMixin, PrefixTuningMixin, RecomputeMixin
from sat.model.official import __all__ as NAMES
from sat.model.position_embedding.triton_rotary_embeddings import FastRotaryEmbedding
from sat.testing import check_mixin
from support import byte_tokenizer, close, differ, edit_json, greedy, ids, randomize, sat_checkpoint, tiny

LAYOUTS = [{"is_rotary_emb": rotary, "is_gated_mlp": gated} for rotary in (False, True) for gated in (False, True)]


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_llama_layout_has_sats_keys_and_the_same_logits(layout, published, tmp_path):
    model, plain = load(published("llama"), overwrite_args=layout), load(published("llama"))
    keys = model.state_dict().keys()
    assert ("transformer.position_embeddings.inv_freq" in keys) == layout["is_rotary_emb"]
    assert ("mixins.rotary.rotary_emb.inv_freq" in keys) != layout["is_rotary_emb"]
    assert ("transformer.layers.1.mlp.dense_h_to_4h_gate.weight" in keys) == layout["is_gated_mlp"]
    assert ("mixins.mlp.gate_proj.1.weight" in keys) != layout["is_gated_mlp"]
    assert "mixins.lm.lm_head.weight" in keys and len(keys) == len(plain.state_dict())
    close(model(ids())[0], plain(ids())[0])
    assert torch.equal(model.generate(ids(), max_new_tokens=6), greedy(plain, ids(), 6))
    model.save_pretrained(tmp_path, "hf")
    close(load_file(tmp_path / "model.safetensors"), load_file(published("llama") / "model.safetensors"), 0)


def test_cogvlms_way_of_replacing_the_rotary_and_mlp_mixins():
    class Attention(BaseMixin):
        def __init__(self):
            super().__init__()
            self.rotary_emb = FastRotaryEmbedding(8)

        def attention_forward(self, hidden_states, mask, **kw_args):
            attention = self.transformer.layers[kw_args["layer_id"]].attention
            q, k, v = map(attention._transpose_for_scores, attention.query_key_value(hidden_states).chunk(3, -1))
            q, k = self.rotary_emb(q, k, kw_args["position_ids"], max_seqlen=9, layer_id=kw_args["layer_id"])
            context = attention.hooks["attention_fn"](q, k, v, mask, None, **kw_args)
            return attention.dense(context.transpose(1, 2).flatten(2))

    model = tiny(LLaMAModel, use_bias=False)
    expected = model(ids())[0]
    model.del_mixin("rotary")
    assert differ(model(ids())[0], expected)
    model.add_mixin("rotary", Attention())
    close(model(ids())[0], expected)
    assert "mixins.rotary.rotary_emb.inv_freq" in model.state_dict()
    model.del_mixin("mlp")
    assert differ(model(ids())[0], expected)


@pytest.mark.parametrize("name", ["llama-gqa-mp1", "llama-gqa-mp2", "bert-mp1"])
def test_sats_checkpoints_give_their_logits_and_go_back_unchanged(name, tmp_path):
    folder = sat_checkpoint(name)
    inputs, model = load_file(folder / "expected.safetensors"), load(folder)
    expected = inputs.pop("logits")
    close(model(**inputs)[0], expected, 1e-4)
    convert_checkpoint(folder, tmp_path / "split", model_parallel_size=2)
    assert torch.equal(load(tmp_path / "split")(**inputs)[0], model(**inputs)[0])
    if name.endswith("mp1"):
        model.save_pretrained(tmp_path / "pt", "pt")
        ours, theirs = (
            torch.load(root / "1/mp_rank_00_model_states.pt")["module"] for root in (tmp_path / "pt", folder)
        )
        close(ours, dict(theirs), 0)


def test_sats_llama_runs_in_transformers(tmp_path):
    from transformers import AutoModelForCausalLM

    model = load(sat_checkpoint("llama-gqa-mp2"))
    model.save_pretrained(tmp_path, "hf")
    close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids()).logits, model(ids())[0], 1e-4)


@pytest.mark.parametrize("name", ["llama", "mistral", "glm"])
def test_rotary_settings_are_read_as_transformers_4_wrote_them(name, published, tmp_path):
    import json

    shutil.copytree(published(name), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    config["rope_scaling"] = {"type": scaling.pop("rope_type"), **scaling} if name == "llama" else None
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load(tmp_path).config == load(published(name)).config


@pytest.mark.parametrize("layout", LAYOUTS[1:3], ids=str)
def test_a_scaling_given_at_load_time_beats_the_stored_frequencies(layout, published, tmp_path):
    load(published("llama-linear"), overwrite_args=layout | {"rotary_scaling": None}).save_pretrained(tmp_path)
    expected = load(published("llama-linear"))(ids())[0]
    assert differ(load(tmp_path)(ids())[0], expected)
    close(load(tmp_path, rotary_scaling={"rope_type": "linear", "factor": 3})(ids())[0], expected)
    edit_json(tmp_path / "model_config.json", rotary_scaling={"rope_type": "linear", "factor": 3})
    close(load(tmp_path)(ids())[0], expected)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_balancing_loss_and_its_gradient_equal_transformers(padded, recompute, published):
    case = CASES["mixtral"]
    theirs = case.cls.from_pretrained(published("mixtral"), output_router_logits=True, router_aux_loss_coef=0.5)
    model, inputs = load(published("mixtral"), add_balancing_loss=True, balancing_loss_weight=0.5), case.inputs(padded)
    if recompute:
        model.add_mixin("recompute", RecomputeMixin())
    expected = theirs(**inputs, labels=inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100))
    loss, heads = model.loss(**inputs, with_heads=True)
    close(loss, expected.loss)
    close(heads["balancing_loss"], expected.aux_loss)
    close(model.loss(**inputs), loss)
    close(
        gradient_of(model, loss)["mixins.router.gates.0.weight"],
        gradient_of(theirs, expected.loss)["model.layers.0.mlp.gate.weight"],
    )
    close(load(published("mixtral")).loss(**inputs), loss - 0.5 * heads["balancing_loss"])


@torch.no_grad()
def test_alibi_does_not_count_padding_between_tokens():
    model, real = tiny(BloomModel), torch.tensor([[1, 1, 0, 0, 1, 1, 0, 1, 1]]).bool()
    close(model(ids(1), attention_mask=real)[0][real], model(ids(1)[real][None])[0][0])


@pytest.mark.parametrize("name", ["mistral", "bloom", "qwen3"])
def test_a_prefix_and_sats_cache_compose_with_each_kind_of_position(name, published):
    model = load(published(name))
    config = model.config
    torch.manual_seed(1)  # whether or not `published` had to build the model
    model.get_mixin("lm").lm_head.weight = torch.nn.Parameter(torch.randn(config.vocab_size, config.hidden_size))
    plain = model(ids())[0]
    model.add_mixin("prefix", randomize(PrefixTuningMixin(2, config.head_size, config.key_heads, 5)))
    expected = greedy(model, ids(1), 8)
    assert differ(model(ids())[0], plain) and len(expected[0, 9:].unique()) > 2
    assert torch.equal(model.generate(ids(1), max_new_tokens=8), expected)
    model.add_mixin("auto-regressive", CachedAutoregressiveMixin())
    seq = torch.cat([ids(1)[0], torch.full((8,), -1)])
    assert torch.equal(filling_sequence(model, seq, 1, BaseStrategy(top_k=1))[0], expected)


@pytest.mark.parametrize("name", ["mixtral", "bloom", "bert"])
@pytest.mark.slow
def test_check_mixin_takes_other_families(name, published):
    class Forgetful(BaseMixin):
        def attach(self, edit):
            edit.model.transformer.final_layernorm = torch.nn.Identity()

    check_mixin(RecomputeMixin, load(published(name)), skip="compile")
    with pytest.raises(AssertionError, match="add and delete"):
        check_mixin(Forgetful, load(published(name)), skip="compile")


def test_a_window_that_is_not_yet_full_leaves_the_causal_kernel_on(published):
    from support import Operations

    model = load(published("mistral"))
    for length, causal in ((4, True), (5, False)):
        with torch.no_grad(), Operations() as operations:
            model(ids(length=length))
        calls = [args for name, _, args in operations.seen if "scaled_dot_product" in name]
        assert len(calls) == 2 and all((args[4:5] == (True,)) == causal for args in calls)


def test_any_end_token_of_the_generation_config_stops_a_row(published, tmp_path):
    shutil.copytree(published("llama"), tmp_path, dirs_exist_ok=True)
    free = load(tmp_path).generate(ids(1), max_new_tokens=6)[0, 9:].tolist()
    edit_json(tmp_path / "generation_config.json", eos_token_id=[1002, free[2]])
    convert_checkpoint(tmp_path, tmp_path / "split", model_parallel_size=2)
    for folder in (tmp_path, tmp_path / "split"):
        assert load(folder).generate(ids(1), max_new_tokens=6)[0, 9:].tolist() == free[: free.index(free[2]) + 1]


def test_generate_takes_chat_messages():
    model, messages = tiny(LLaMAModel, vocab_size=257, eos_token_id=256), [{"role": "user", "content": "{{ 1 + 1 }}"}]
    model.tokenizer = byte_tokenizer()
    with pytest.raises(InputError, match="chat template"):
        model.generate(messages)
    model.tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'bot:' if add_generation_prompt }}"
    )
    expected = model.generate("user: {{ 1 + 1 }}\nbot:", max_new_tokens=8)
    assert model.generate(messages, max_new_tokens=8) == "".join(model.stream(messages, max_new_tokens=8)) == expected
    assert model.generate([messages, "hi"], max_new_tokens=8) == [expected, model.generate("hi", max_new_tokens=8)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick_cases(8)
def test_each_class_builds_from_its_own_flags_and_comes_back_from_a_save(name, tmp_path):
    import sat.model

    cls = getattr(sat.model, name)
    flags = ["--num-layers=1", "--hidden-size=32", "--num-attention-heads=4"]
    parser = cls.list_avail_args(print=False)
    parts = {"dec_num_layers": 1, "text_num_layers": 1, "text_vocab_size": 9, "vision_num_layers": 2}
    flags += [
        f"--{key.replace('_', '-')}={size}" for key, size in parts.items() if key in cls.config_class.flag_names()
    ]
    model = cls(parser.parse_args(flags))
    assert model.config.layernorm_order == cls.config_class.layernorm_order
    assert all((parameter.abs() <= 10).all() for parameter in model.parameters())
    model.save_pretrained(tmp_path)
    assert load(tmp_path).config == model.config and name in model.explain()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rotary_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rotary_scaling": {"rope_type": "linear"}}, "needs a positive factor"),
        ({"rotary_dim": 10}, "10 of 8"),
        ({"biased_layers": ["q_proj"]}, "q_proj"),
        ({"num_experts": 2}, "is_gated_mlp"),
    ],
)
def test_impossible_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny(LLaMAModel, **settings)
