"""What is particular to models with a convolution or a recurrence. `test_families.py` has what all must do."""

import copy
import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from families import CASES
from families.hybrids import MROPE
from sat import AutoModel, BaseMixin, BaseModel, KVCache, hook, non_conflict
from sat.errors import CheckpointError, ConfigError, InputError, MixinError, SatWarning
from sat.generation.autoregressive_sampling import filling_sequence
from sat.generation.sampling_strategies import BaseStrategy
from sat.model import LFM2Model, Qwen3_5Model, Qwen3NextModel, fast_paths
from sat.model.mixins import ActivationMixin, AdapterMixin, LoraMixin, PrefixTuningMixin
from sat.model.official.blocks import (
    AttentionSinkMixin,
    CausalConvolution,
    GatedAttention,
    GatedDeltaNet,
    GatedShortConvolution,
)
from sat.testing import check_mixin
from support import Operations, close, differ, edit_json, gradients, greedy, ids, randomize, tiny

DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 10}
SETTINGS = {LFM2Model: {"conv_bias": True}, Qwen3_5Model: DELTA}
both_kinds = pytest.mark.parametrize("cls", SETTINGS)


def hybrid(cls=Qwen3_5Model, **settings):
    """Layer 1 of three attends. The decay is weak, so that a state that is wrong stays wrong."""
    sizes = {"num_layers": 3, "attention_layers": [1], "max_sequence_length": 400}
    model = tiny(cls, **sizes | SETTINGS.get(cls, DELTA) | settings)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data -= 3
    return model


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def test_a_text_of_several_chunks_gives_the_logits_of_transformers(published):
    text, theirs = ids(2, 150), CASES["qwen3.5"].cls.from_pretrained(published("qwen3.5"))
    close(load(published("qwen3.5"))(text)[0], theirs(text).logits, 2e-4)


@both_kinds
@torch.no_grad()
def test_a_prompt_in_pieces_with_padding_anywhere_gives_each_rows_own_logits(cls):
    model, text, real, cache = hybrid(cls), ids(4, 140), torch.ones(4, 140, dtype=torch.bool), KVCache()
    real[0, :70] = real[1, 100:] = real[2, 2:4] = real[2, 60:74] = real[2, 138] = False
    pieces = [
        model(text[:, cache.length : end], attention_mask=real[:, :end], kv_cache=cache)[0]
        for end in (1, 3, 68, 69, 70, 72, 138, 139, 140)
    ]
    alone = torch.cat([model(row[mask][None])[0][0] for row, mask in zip(text, real, strict=True)])
    close(torch.cat(pieces, 1)[real], alone, 2e-4)
    close(model(text, attention_mask=real)[0][real], alone, 2e-4)


@both_kinds
@pytest.mark.parametrize("marked_by", ["document_ids", "position_ids", "padded"])
def test_packed_documents_give_the_logits_and_gradients_of_each_alone(cls, marked_by):
    model, lengths = hybrid(cls).double(), [1, 2, 61, 1, 70, 5]
    documents = ids(1, sum(lengths)).split(lengths, 1)
    text, numbers = torch.cat(documents, 1), torch.tensor([7, 3] * 3).repeat_interleave(torch.tensor(lengths))[None]
    real = torch.ones_like(text, dtype=torch.bool)
    marks = {"document_ids": numbers}
    if marked_by == "position_ids":
        marks = {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}
    if marked_by == "padded":
        text, real, numbers = (torch.nn.functional.pad(x, (3, 2)) for x in (text, real, numbers))
        marks = {"attention_mask": real, "document_ids": numbers}
    packed, alone = model(text, **marks)[0][real], torch.cat([model(document)[0][0] for document in documents])
    close(packed, alone, 1e-9)
    close(gradients(model, packed.sin().sum()), gradients(model, alone.sin().sum()), 1e-8)


@both_kinds
def test_finished_rows_are_dropped_and_rejected_drafts_are_undone(cls, monkeypatch):
    model, prompts = hybrid(cls), ids(3, 5)
    expected = greedy(model, prompts, 12)
    end, shapes, encode = int(expected[0, 7]), [], model.transformer.encode
    monkeypatch.setattr(model.transformer, "encode", lambda ids, *rest: shapes.append(ids.shape) or encode(ids, *rest))
    for row, whole in zip(model.generate(prompts, max_new_tokens=12, eos_token_id=end), expected, strict=True):
        stop = next((i + 1 for i in range(5, 17) if whole[i] == end), 17)
        assert torch.equal(row[:stop], whole[:stop])
    assert shapes[-1][0] < 3
    for draft in (hybrid(cls), hybrid(cls, seed=1)):  # always right, and mostly wrong
        shapes.clear()
        assert torch.equal(model.generate(prompts, max_new_tokens=12, draft=draft), expected)
        assert any(length > 1 for _, length in shapes[1:])


@both_kinds
def test_a_snapshot_and_an_earlier_graph_outlive_later_steps(cls):
    model, text, cache = hybrid(cls), ids(), KVCache()
    first = model(text[:, :1], kv_cache=cache)[0]
    snapshot, expected = cache.snapshot(), model(text)[0]
    with torch.no_grad():
        for _ in range(2):
            close(torch.cat([model(token, kv_cache=cache)[0] for token in text[:, 1:].split(1, 1)], 1), expected[:, 1:])
            cache.restore(snapshot)
    close(gradients(model, first.sin().mean()), gradients(model, expected[:, :1].sin().mean()), 1e-4)


@both_kinds
@torch.no_grad()
def test_without_attention_neither_the_cache_nor_a_step_grows_with_the_text(cls):
    model, costs = hybrid(cls, attention_layers=[]), []
    for length in (30, 300):
        cache = KVCache()
        model(ids(1, length), kv_cache=cache)
        with Operations() as operations:
            model(ids(1, 1), kv_cache=cache)
        sizes = [shape.numel() for _, shapes, _ in operations.seen for shape in shapes if length + 1 not in shape]
        costs.append((cache.nbytes, len(operations.seen), sum(sizes)))
    assert costs[0] == costs[1]


@both_kinds
def test_a_mask_that_a_recurrence_cannot_follow_is_refused(cls):
    model, text, causal = hybrid(cls), ids(), torch.ones(1, 1, 9, 9).tril()
    real, documents = (torch.arange(9) >= 2).expand(2, 9), (torch.arange(9) >= 4).long()[None]
    blocks = causal * (documents[:, :, None] == documents[:, None])
    close(model(text, attention_mask=causal * real[:, None, None])[0][:, 2:], model(text[:, 2:])[0], 1e-4)
    close(model(text, attention_mask=blocks, document_ids=documents)[0][:, 4:], model(text[:, 4:])[0], 1e-4)
    for mask in (blocks, torch.ones(1, 1, 9, 9)):
        with pytest.raises(InputError, match=r"Layer 0 is a Gated.*document_ids"):
            model(text, attention_mask=mask)


class MixesTwice(BaseMixin):
    @hook
    def layer_forward(self, hidden_states, mask, **kw_args):
        layer = self.transformer.layers[kw_args["layer_id"]]
        layer.attention(hidden_states.flip(-1), mask, **kw_args)
        return layer(hidden_states, mask, **kw_args)


@both_kinds
def test_a_mixer_that_a_hook_runs_twice_starts_afresh_each_time(cls):
    model = hybrid(cls)
    logits, text = model(ids())[0], greedy(model, ids(), 4)
    model.add_mixin("twice", MixesTwice())
    close(model(ids())[0], logits)
    assert torch.equal(model.generate(ids(), max_new_tokens=4), text)


def test_under_autocast_the_state_stays_in_fp32():
    model, cache, text = hybrid(), KVCache(), ids(2, 70)
    with torch.autocast("cpu", torch.bfloat16):
        logits = torch.cat([model(piece, kv_cache=cache)[0] for piece in text.split(69, 1)], 1)
    assert (logits - model(text)[0]).norm() < 0.1 * logits.norm()
    states = [slot.values["memory"] for slot in cache.state_slots.values() if "memory" in slot.values]
    assert [state.dtype for state in states] == [torch.float32] * 2


@both_kinds
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inductor_gives_the_same_gradients_and_text(cls):
    torch.compiler.reset()
    model, text = hybrid(cls, num_layers=2, checkpoint_activations=True), ids(2, 70)
    documents, compiled = torch.arange(70)[None] // 30, torch.compile(model.loss, fullgraph=True)
    close(*(gradients(model, loss(text, document_ids=documents)) for loss in (compiled, model.loss)), 1e-4)
    assert torch.equal(model.generate(ids(), max_new_tokens=8, compile=True), greedy(model, ids(), 8))


# Tools that work on attention


def test_a_prefix_exists_only_where_there_is_attention(tmp_path):
    model = hybrid()
    plain = model(ids())[0]
    model.add_mixin("prefix", randomize(PrefixTuningMixin(3, 8, 4, 2)))
    tuned = model.train_only("prefix")(ids())[0]
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert differ(tuned, plain) and trained == gradients(model, tuned.sum()).keys() == {"mixins.prefix.prefix.1"}
    assert torch.equal(model.generate(ids(), max_new_tokens=4), greedy(model, ids(), 4))
    model.save_pretrained(tmp_path / "whole")
    close(load(tmp_path / "whole")(ids())[0], tuned)
    model.save_mixin("prefix", tmp_path / "prefix")
    other = hybrid()
    other.load_mixin("prefix", tmp_path / "prefix")
    close(other(ids())[0], tuned)
    with pytest.raises(MixinError, match="no layer of this model has any"):
        hybrid(attention_layers=[]).add_mixin("prefix", PrefixTuningMixin(3, 8, 4, 2))


def test_sinks_exist_only_where_there_is_attention(tmp_path):
    model = hybrid()
    model.add_mixin("sinks", randomize(AttentionSinkMixin(3, 4)))
    logits = model.train_only("sinks")(ids())[0]
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained == gradients(model, logits.sum()).keys() == {"mixins.sinks.sinks.1"}
    model.save_pretrained(tmp_path)
    close(load(tmp_path)(ids())[0], logits)
    with pytest.raises(MixinError, match="no layer of this model has any"):
        hybrid(attention_layers=[]).add_mixin("sinks", AttentionSinkMixin(3, 4))


@both_kinds
def test_a_bottleneck_adapter_reaches_every_layer(cls):
    model = hybrid(cls)
    model.add_mixin("adapter", randomize(AdapterMixin(3, 32, 4)))
    trained = {name for name, parameter in model.train_only("adapter").named_parameters() if parameter.requires_grad}
    assert trained == gradients(model, model.loss(ids())).keys()
    assert torch.equal(model.generate(ids(), max_new_tokens=4), greedy(model, ids(), 4))


def test_attention_weights_come_from_the_layers_that_attend(published):
    theirs = CASES["qwen3.5"].cls.from_pretrained(published("qwen3.5"), attn_implementation="eager")
    _, *layers = load(published("qwen3.5"))(ids(), output_attentions=True)
    assert ["attentions" in layer for layer in layers] == [False, True, False]
    close((layers[1]["attentions"],), theirs(ids(), output_attentions=True).attentions, 1e-4)


def test_a_capture_of_attention_in_a_layer_without_it_is_refused():
    model, inner, outer = hybrid(), ActivationMixin("attention_fn"), ActivationMixin("attention_forward")
    with model.using(inner=inner, outer=outer):
        model(ids())
    assert (list(inner.captured), list(outer.captured)) == ([1], [0, 1, 2])
    with pytest.raises(MixinError, match=r"layers that have attention: 1\..*attention_forward"):
        model.add_mixin("patch", ActivationMixin("attention_fn", [0, 1], lambda x, _: 0 * x))


@pytest.mark.parametrize("cls", [*SETTINGS, Qwen3NextModel])
def test_explain_names_the_mixers_and_no_fast_path_is_lost(cls):
    model = hybrid(cls)
    text, paths = str(model.explain()), fast_paths.of(model)
    assert "in place of attention: layers 0, 2" in text and "LOST" not in text
    assert paths.is_architecture_only and not fast_paths.undeclared_for_packing(model)
    assert not any(name.endswith("bias") and "mlp" in name for name, _ in model.named_parameters())


def test_sats_generation_loop_gives_the_same_text():
    model, sequence = hybrid(), torch.cat([ids(1, 4)[0], torch.full((5,), -1)])
    with pytest.warns(SatWarning, match="without the cache.*use model.generate"):
        found = filling_sequence(model, sequence, 1, BaseStrategy(top_k=1))[0]
    assert torch.equal(found, greedy(model, ids(1, 4), 5))


@pytest.mark.parametrize("name", ["lfm2", "qwen3.5", "qwen3-next"])
def test_the_default_lora_has_pefts_matrices_on_every_projection_of_the_mixers(name, published, tmp_path):
    model, theirs = load(published(name)), CASES[name].build()
    model.add_mixin("lora", LoraMixin(r=2))
    model.save_mixin("lora", tmp_path, "peft")
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    linear = [path for path, module in theirs.named_modules() if isinstance(module, torch.nn.Linear)]
    assert set(config["target_modules"]) == {path for path in linear if "attn." in path or ".conv." in path}
    assert not config["rank_pattern"]


# The blocks in a model of one's own


class ThreeMixers(BaseModel):
    architecture_defaults = {"is_causal": True}  # noqa: RUF012

    def layer_spec(self, spec):
        return spec.replace(mixer=(GatedShortConvolution, GatedAttention, GatedDeltaNet)[spec.layer_id])


class ConvolvesBeforeTheMLP(BaseMixin):
    cacheable = supports_packing = True

    def __init__(self):
        super().__init__()
        self.conv = CausalConvolution(32, 3, bias=True)

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(self.conv(self.conv(hidden_states, **kw_args), **kw_args), **kw_args)


def test_the_blocks_compose_in_a_model_and_a_mixin_of_ones_own():
    check_mixin(ConvolvesBeforeTheMLP, tiny(ThreeMixers, num_layers=3, is_rotary_emb=True), skip=["compile"])


@pytest.mark.slow
def test_the_blocks_also_compile_and_run_on_two_ranks():
    check_mixin(ConvolvesBeforeTheMLP, tiny(ThreeMixers, num_layers=3, is_rotary_emb=True), tensor_parallel=True)


@pytest.mark.parametrize(
    ("mixer", "message"),
    [
        (partial(GatedDeltaNet, heads=4, key_heads=3), "3 key heads must divide its 4"),
        (partial(GatedDeltaNet, key_size=0), "key_size must be a whole number"),
        (partial(GatedShortConvolution, kernel_size=0), "kernel_size must be a whole number"),
    ],
)
def test_sizes_that_cannot_work_are_refused(mixer, message):
    with pytest.raises(ConfigError, match=message):
        tiny(type("WronglySized", (BaseModel,), {"layer_spec": lambda self, spec: spec.replace(mixer=mixer)}))


# Published files

#: As in LFM2-350M, but for the sizes.
LFM2_FILE = {"block_ff_dim": 70, "block_dim": 32, "conv_dim": 32, "conv_dim_out": 32, "num_heads": 4}
LFM2_FILE |= {"block_norm_eps": 1e-5, "block_use_swiglu": True, "block_use_xavier_init": True, "use_pos_enc": True}
LFM2_FILE |= {"full_attn_idxs": [1], "rope_theta": 70.0, "tie_embedding": True, "intermediate_size": 999}
#: As in Qwen3-Next-80B-A3B, but for the sizes.
NEXT_FILE = {"full_attention_interval": 2, "partial_rotary_factor": 0.5, "rope_theta": 70, "rope_scaling": None}
NEXT_FILE |= {"use_sliding_window": False, "mlp_only_layers": []}


@pytest.mark.parametrize(("name", "options"), [("lfm2", LFM2_FILE), ("qwen3-next", NEXT_FILE)])
def test_the_spellings_of_transformers_4_mean_the_same(name, options, published, tmp_path):
    case, folder = CASES[name], shutil.copytree(published(name), tmp_path / "file")
    content = json.loads((folder / "config.json").read_text())
    content = {key: value for key, value in content.items() if key not in ("rope_parameters", "layer_types")}
    (folder / "config.json").write_text(json.dumps(content | options))
    expected = case.theirs(case.cls.from_pretrained(folder), case.inputs())
    assert differ(expected, case.ours(load(published(name)), case.inputs()))
    close(case.ours(load(folder), case.inputs()), expected, 1e-4)


def test_a_bf16_file_with_fp32_decays_and_prediction_layers_opens(published, tmp_path):
    case, folder = CASES["qwen3-next"], shutil.copytree(published("qwen3-next"), tmp_path / "file")
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.zeros(32, 64)}
    tensors = {key: value if key.endswith("A_log") else value.bfloat16() for key, value in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", dtype="bfloat16")
    with pytest.warns(SatWarning, match="mtp"):
        plain, half = load(folder), load(folder, dtype="auto")
    expected = case.theirs(case.cls.from_pretrained(folder, dtype=torch.float32), case.inputs())
    close(case.ours(plain, case.inputs()), expected, 1e-4)
    logits = case.ours(half, case.inputs())
    assert logits.dtype is torch.bfloat16 and (logits - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_the_text_model_opens_from_a_multimodal_checkpoint(name, tmp_path):
    case = CASES[name]
    cls = getattr(transformers, case.architecture.replace("CausalLM", "ConditionalGeneration"))
    text = copy.deepcopy(case.settings) | {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "mlp_only_layers": []}
    text |= {"mamba_ssm_dtype": "float32", "mtp_use_dedicated_embeddings": False, "output_gate_type": "swish"}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    tied = text.get("tie_word_embeddings", False)
    theirs = randomize(cls(cls.config_class(text_config=text, vision_config=vision, tie_word_embeddings=tied))).eval()
    theirs.config.save_pretrained(tmp_path)
    # The published files have the names of the loaded model, with stacked experts.
    tensors = {key: value for key, value in theirs.state_dict().items() if not (tied and key == "lm_head.weight")}
    save_file(tensors | {"mtp.fc.weight": torch.zeros(32, 64)}, tmp_path / "model.safetensors", {"format": "pt"})
    assert "model.language_model.layers.0.linear_attn.A_log" in load_file(tmp_path / "model.safetensors")
    with pytest.warns(SatWarning, match="visual"):
        model = load(tmp_path)
    close(case.ours(model, case.inputs()), case.theirs(theirs, case.inputs()), 1e-4)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
        ("lfm2", "block_use_swiglu", False),
        ("qwen3.5", "attn_output_gate", False),
        ("qwen3.5", "output_gate_type", "sigmoid"),
        ("qwen3.5", "layer_types", ["linear_attention", "full_attention"]),
        ("qwen3.5", "rope_parameters", MROPE | {"rope_type": "axial"}),
        ("qwen3.5-moe", "norm_topk_prob", False),
    ],
)
def test_an_option_that_sat_lacks_is_refused_by_name(name, key, value, published, tmp_path):
    folder = shutil.copytree(published(name), tmp_path / "file")
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(CheckpointError, match=key):
        load(folder)
