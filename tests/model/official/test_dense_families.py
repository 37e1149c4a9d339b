"""What is particular to GPT-NeoX, Phi-3, OLMo, SmolLM3 and Granite. `test_families.py` has what all must do."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from families import CASES
from families.dense import LONGROPE, YARN
from sat import AutoModel, BaseMixin, BaseModel, KVCache, non_conflict
from sat.errors import CacheError, CheckpointError, ConfigError, MixinError, SatWarning
from sat.generation.autoregressive_sampling import filling_sequence
from sat.generation.sampling_strategies import BaseStrategy
from sat.model import GPTNeoXModel, GraniteModel, LLaMAModel, OLMo3Model, Phi3Model, SmolLM3Model
from sat.model.official.blocks import CrossHeadQKNormMixin, ResidualScaleMixin
from sat.testing import check_mixin
from support import ROOT, SHARED, Operations, close, differ, greedy, ids, python, tiny


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def respelt(published, name, folder, **changes):
    """A copy of a case's folder with other options. Rotary ones are spelt as in transformers 4."""
    shutil.copytree(published(name), folder, dirs_exist_ok=True)
    options = json.loads((folder / "config.json").read_text())
    options = {key: value for key, value in options.items() if key not in ("rope_parameters", "layer_types")}
    (folder / "config.json").write_text(json.dumps(options | changes))
    return folder


PHI_CODE = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
PHI4_MINI = {"rope_scaling": LONGROPE, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 8}
PHI4_MINI |= {"auto_map": PHI_CODE, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}
PHI4_MINI |= {"attention_bias": False, "mlp_bias": False, "rope_theta": 70.0}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt-neox", {"rotary_pct": 0.5, "rotary_emb_base": 70, "is_decoder": True}),
        ("gpt-neox", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("phi3", PHI4_MINI),
        ("phi3", PHI4_MINI | {"rope_scaling": LONGROPE | {"type": "su"}, "original_max_position_embeddings": 14}),
        ("phi3", PHI4_MINI | {"rope_scaling": LONGROPE | {"type": "yarn"}, "original_max_position_embeddings": 13}),
        ("olmo3", {"rope_theta": 5e5, "rope_scaling": YARN, "layer_types": ["sliding_attention", "full_attention"]}),
        ("olmo3", {"rope_theta": 5e5, "rope_scaling": None}),
        ("smollm3", {"rope_theta": 70.0, "rope_scaling": YARN, "max_window_layers": 28, "pretraining_tp": 2}),
        ("glm4", {"rope_theta": 70.0, "partial_rotary_factor": 0.5, "rope_scaling": YARN}),
    ],
)
def test_the_spellings_of_published_files_mean_what_they_do_in_transformers(name, options, published, tmp_path):
    case, folder = CASES[name], respelt(published, name, tmp_path / "file", **options)
    model, inputs = load(folder), case.inputs()
    expected = case.theirs(case.cls.from_pretrained(folder), inputs)
    close(case.ours(model, inputs), expected, 1e-4)
    assert differ(expected, case.ours(load(published(name)), inputs))
    model.save_pretrained(tmp_path / "export", "hf")
    close(case.theirs(case.cls.from_pretrained(tmp_path / "export"), inputs), expected)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("phi3", "auto_map", {"AutoModelForCausalLM": "modeling_phi3_v.Phi3VForCausalLM"}),
        ("phi3", "lm_head_bias", True),
        ("phi3", "attention_bias", True),
        ("phi3", "rope_scaling", {"type": "linear", "factor": 2.0}),
        ("phi3", "rope_scaling", LONGROPE | {"long_mscale": 1.2}),
        ("phi3", "rope_scaling", LONGROPE | {"long_factor": [1.0, 0, 1.0]}),
        ("olmo2", "clip_qkv", 8.0),
        ("olmo2", "rope_parameters", {"full_attention": {"rope_theta": 5.0}}),
        ("olmo3", "layer_types", ["full_attention", "chunked_attention"]),
        ("olmo3", "sliding_window", None),
        ("olmo3", "rope_parameters", {"rope_theta": 5.0}),
        ("olmo3", "rope_parameters", {"full_attention": {"partial_rotary_factor": 0.5}}),
        ("smollm3", "no_rope_layers", [1]),
        ("smollm3", "layer_types", ["full_attention", "sliding_attention"]),
        ("granite", "logits_scaling", 0),
    ],
)
def test_an_option_of_a_dense_family_that_we_lack_is_refused_by_name(name, key, value, published, tmp_path):
    with pytest.raises((CheckpointError, ConfigError), match=key):
        load(respelt(published, name, tmp_path, **{key: value}))


def test_the_buffers_in_pythias_files_are_passed_over(published, tmp_path):
    shutil.copytree(published("gpt-neox"), tmp_path, dirs_exist_ok=True)
    buffers = {"bias": torch.ones(1, 1, 64, 64).bool(), "masked_bias": torch.tensor(-1e9)}
    buffers["rotary_emb.inv_freq"] = torch.ones(2).half()
    tensors = load_file(published("gpt-neox") / "model.safetensors")
    tensors |= {f"gpt_neox.layers.1.attention.{name}": tensor for name, tensor in buffers.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert "embed_out.weight" in tensors
    assert torch.equal(load(tmp_path)(ids())[0], load(published("gpt-neox"))(ids())[0])


@pytest.mark.parametrize("cls", [GPTNeoXModel, GraniteModel, OLMo3Model, Phi3Model, SmolLM3Model])
def test_a_model_built_from_settings_runs_alike_in_transformers(cls, tmp_path):
    import transformers

    model = tiny(cls, num_layers=4)
    assert "LOST" not in model.explain() and "fused with the head" in model.explain()
    model.save_pretrained(tmp_path, "hf")
    close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids()).logits, model(ids())[0], 1e-4)


def test_cross_attention_in_a_parallel_layer_reads_the_layers_input():
    model = tiny(BaseModel, layernorm_order="parallel", is_decoder=True)
    layer, x, mask = model.transformer.layers[0], torch.randn(2, 5, 32), torch.ones(1, 1)
    keywords = {"encoder_outputs": torch.randn(2, 3, 32)}
    branches = layer.attention(layer.input_layernorm(x), mask) + layer.mlp(layer.post_attention_layernorm(x))
    branches += layer.cross_attention(layer.post_cross_attention_layernorm(x), **keywords)
    close(layer(x, mask, **keywords), x + branches)


def test_swissarmytransformer_is_given_no_parallel_layer(tmp_path):
    with pytest.raises(CheckpointError, match="layernorm_order='parallel'"):
        tiny(BaseModel, layernorm_order="parallel").save_pretrained(tmp_path, "pt")


@pytest.mark.parametrize("name", ["smollm3", "gpt-neox"])
def test_a_mixin_rotates_the_same_layers_and_elements(name, published):
    moved = load(published(name), overwrite_args={"is_rotary_emb": False})
    assert "rotary" in moved.mixins
    close(moved(ids())[0], load(published(name))(ids())[0])


def test_a_new_base_for_the_sliding_layers_applies_to_a_saved_model(published, tmp_path):
    load(published("olmo3")).save_pretrained(tmp_path)
    changed = {"overwrite_args": {"sliding_rotary_base": 3.0}}
    output = load(tmp_path, **changed)(ids())[0]
    assert differ(output, load(tmp_path)(ids())[0])
    assert torch.equal(output, load(published("olmo3"), **changed)(ids())[0])


@pytest.mark.parametrize("factory", [lambda: ResidualScaleMixin(0.3), lambda: CrossHeadQKNormMixin(2, 4, 4, 8)])
def test_the_blocks_of_these_families_work_with_every_feature(factory):
    check_mixin(factory, skip=["compile"])  # their families are compiled


def test_a_cross_head_norm_of_other_sizes_is_refused():
    with pytest.raises(MixinError, match=r"CrossHeadQKNormMixin\(2, 4, 2, 8\)"):
        tiny(num_multi_query_heads=2).add_mixin("norm", CrossHeadQKNormMixin(2, 4, 4, 8))


# LongRoPE

TRAINED = 12
SCALING = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": TRAINED}
SCALING |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 5.0, 7.0, 9.0]}


def long_model(**settings):
    return tiny(Phi3Model, rotary_base=20.0, rotary_scaling=SCALING, **settings)


class UndeclaredDamping(BaseMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * 0.9


@pytest.mark.parametrize("prompt_length", [7, TRAINED - 1, TRAINED, TRAINED + 1])
@pytest.mark.parametrize(
    "way", ["plain", "draft", pytest.param("compiled", marks=pytest.mark.slow), "undeclared", "padded", "mems"]
)
def test_text_that_passes_the_trained_length_is_that_of_uncached_passes(way, prompt_length, graphs):
    model, prompt = long_model(), ids(1, prompt_length)
    if way == "undeclared":  # giving up the cache would warn, and so fail
        model.add_mixin("damp", UndeclaredDamping())
    expected = greedy(model, prompt, 12)
    if way == "mems":
        blanks = torch.cat([prompt[0], torch.full((12,), -1)])
        text = filling_sequence(model, blanks, 1, BaseStrategy(top_k=1))[0]
    elif way == "padded":
        padded = torch.nn.functional.pad(prompt, (3, 0))
        text = model.generate(padded, attention_mask=padded != 0, max_new_tokens=12)[:, 3:]
    else:
        options = {"draft": {"draft": long_model(), "draft_tokens": 3}, "compiled": {"compile": True}}
        text = model.generate(prompt, max_new_tokens=12, **options.get(way, {}))
    assert torch.equal(text, expected)


def test_the_text_is_read_again_only_once():
    model = long_model()
    with Operations() as operations:
        model.generate(ids(1, 9), max_new_tokens=8)
    lengths = [shapes[0][1] for name, shapes, _ in operations.seen if "embedding" in name]
    assert lengths == [9, 1, 1, 1, TRAINED + 1, 1, 1, 1]


def test_a_row_that_ends_early_changes_no_other_row():
    model, prompts = long_model(), ids(2, TRAINED + 2)
    real = torch.arange(TRAINED + 2) >= torch.tensor([[0], [10]])
    options = {"attention_mask": real, "max_new_tokens": 6}
    options["eos_token_id"] = int(model.generate(prompts, **options)[0, TRAINED + 2])
    assert torch.equal(model.generate(prompts, **options), model.generate(prompts, **options, use_cache=False))


def test_mems_that_have_lost_their_start_are_given_up_at_the_trained_length():
    blanks = torch.cat([ids(1, 9)[0], torch.full((6,), -1)])
    with pytest.warns(SatWarning, match="rotary frequencies have changed"):
        filling_sequence(long_model(), blanks, 1, BaseStrategy(top_k=1), max_memory_length=5)


@pytest.mark.parametrize("is_rotary_emb", [True, False])
@torch.no_grad()
def test_a_callers_own_cache_is_refused_at_the_trained_length(is_rotary_emb):
    model, text, cache = long_model(is_rotary_emb=is_rotary_emb), ids(2, TRAINED + 3), KVCache()
    model(text[:, : TRAINED - 1], kv_cache=cache)
    model(text[:, TRAINED - 1 : TRAINED], kv_cache=cache)
    with pytest.raises(CacheError, match=f"Past {TRAINED} positions"):
        model(text[:, TRAINED : TRAINED + 1], kv_cache=cache)
    cache = KVCache()
    model(text[:, : TRAINED + 1], kv_cache=cache)
    close(model(text[:, TRAINED + 1 :], kv_cache=cache)[0], model(text)[0][:, TRAINED + 1 :])


@pytest.mark.parametrize("is_rotary_emb", [True, False])
@torch.no_grad()
def test_a_callers_own_cache_is_refused_there_though_every_row_is_padded(is_rotary_emb):
    model, text, cache = long_model(is_rotary_emb=is_rotary_emb), ids(2, TRAINED + 4), KVCache()
    real = torch.arange(TRAINED + 4) >= torch.tensor([[3], [5]])

    def run(end):
        return model(text[:, cache.length : end], attention_mask=real[:, :end], kv_cache=cache)[0][:, -1]

    for end in range(TRAINED, TRAINED + 4):
        close(run(end), model(text[:, :end], attention_mask=real[:, :end])[0][:, -1])
    with pytest.raises(CacheError, match=f"Past {TRAINED} positions"):
        run(TRAINED + 4)


def test_long_frequencies_keep_their_precision_in_a_half_precision_model():
    exact = long_model().transformer.position_embeddings.long_inv_freq
    assert torch.equal(long_model().bfloat16().transformer.position_embeddings.long_inv_freq, exact)


def test_factors_for_another_head_size_are_refused():
    with pytest.raises(ConfigError, match="need 8 numbers"):
        tiny(LLaMAModel, rotary_scaling=SCALING, num_attention_heads=2)


@pytest.mark.slow
def test_dense_decoders_and_chatglm_follow_their_device():
    if not (SHARED / "fake-cuda").is_dir() or not torch.__version__.startswith("2.13"):
        pytest.skip(f"needs the stand-in device in {SHARED}, which is made for torch 2.13")
    path = os.pathsep.join(map(str, [ROOT, SHARED / "fake-cuda"]))
    result = python(ROOT / "tests" / "dense_on_a_stand_in_device.py", env={"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
