"""What is refused on the way in from Hugging Face's format, and on the way out."""

import inspect
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import sat.model.official.blocks
from families import CASES
from sat import AutoModel, BaseMixin, BaseModel
from sat.checkpoint import ByHead, Concat, Rows, Split, Transpose
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.errors import CheckpointError, ConfigError, ModelNotFoundError, SatWarning
from sat.model import BertModel, BloomModel, LLaMAModel, MistralModel, T5Model, ViTModel
from sat.model.registry import mixin_registry
from sat.resources import locate
from support import edit_json, same_weights, tiny


def edited(published, name, folder, **changes):
    shutil.copytree(published(name), folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **changes)
    return folder


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("llama", "rope_scaling", {"rope_type": "longrope", "factor": 2.0}, "longrope"),
        ("llama", "rope_scaling", {"type": "linear", "factor": 2.0, "ramp": 1}, "ramp"),
        ("llama", "rope_scaling", "linear", "malformed"),
        ("llama", "partial_rotary_factor", 0.5, ""),
        ("llama", "sliding_window", 4, ""),
        ("llama", "rope_interleaved", True, ""),
        ("llama", "hidden_act", "mish", ""),
        ("llama", "quantization_config", {"bits": 4}, ""),
        ("mistral", "attention_bias", True, ""),
        ("mistral", "layer_types", ["full_attention", "sliding_attention"], ""),
        ("qwen2", "layer_types", ["full_attention", "linear_attention"], ""),
        ("mixtral", "router_jitter_noise", 0.1, ""),
        ("bloom", "apply_residual_connection_post_layernorm", True, ""),
        ("gpt-neo", "attention_layers", ["global", "sparse"], ""),
        ("bert", "position_embedding_type", "relative_key", ""),
        ("bert", "is_decoder", True, ""),
        ("bert", "architectures", ["BertForNextSentencePrediction"], ""),
        ("bert", "architectures", ["BertLMHeadModel"], ""),
        ("bert-token", "id2label", {"0": "a", "5": "b"}, "malformed"),
        ("roberta", "add_cross_attention", True, ""),
        ("t5", "dense_act_fn", "relu2", ""),
        ("vit-bare", "pooler_act", "relu", ""),
        ("vit-bare", "pooler_output_size", 7, ""),
        ("vit", "architectures", ["ViTForMaskedImageModeling"], ""),
        ("clip", "text_config", {"hidden_act": "swiglu"}, ".hidden_act='swiglu'"),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(name, key, value, message, published, tmp_path):
    with pytest.raises(CheckpointError, match=rf"config\.json.*{key}.*{message}"):
        AutoModel.from_pretrained(edited(published, name, tmp_path, **{key: value}))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"num_hidden_layers": "two"}, "num_hidden_layers must be int, but it is 'two'"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers must be at least 1"),
        ("llama", {"num_key_value_heads": "two"}, "num_key_value_heads must be int"),
        ("llama", {"rope_parameters": {"rope_theta": "big"}}, "rope_parameters.rope_theta must be float"),
        ("qwen2", {"num_hidden_layers": "two"}, "num_hidden_layers must be int"),
        ("glm", {"head_dim": "two"}, "head_dim must be int"),
        ("gpt2", {"n_layer": "two"}, "n_layer must be int"),
        ("gpt2", {"num_hidden_layers": "two"}, "num_hidden_layers must be int"),
        ("t5", {"num_decoder_layers": "two"}, "num_decoder_layers must be int"),
        ("clip", {"text_config": {"num_hidden_layers": "two"}}, "text_config.num_hidden_layers must be int"),
    ],
)
def test_a_wrong_value_is_reported_under_the_files_own_key(name, change, message, published, tmp_path):
    with pytest.raises(ConfigError, match=rf"config\.json: {message}"):
        AutoModel.from_pretrained(edited(published, name, tmp_path, **change))


def test_a_wrong_override_is_reported_under_the_name_that_was_passed(published):
    with pytest.raises(ConfigError, match="num_layers must be int"):
        AutoModel.from_pretrained(published("llama"), overwrite_args={"num_layers": "two"})


def test_an_unknown_architecture_lists_the_known_ones_and_the_guide(published, tmp_path):
    with pytest.raises(CheckpointError, match=r"(?s)'falcon'.*bert, bloom, clip.*vit_mae.*add-an-architecture\.md"):
        AutoModel.from_pretrained(edited(published, "llama", tmp_path, model_type="falcon"))


def test_their_name_for_a_setting_leads_to_ours(published):
    for option in ({"overwrite_args": {"rope_theta": 1e6}}, {"rope_theta": 1e6}):
        with pytest.raises(ConfigError, match=r"rope_theta.*'rotary_base'"):
            AutoModel.from_pretrained(published("llama"), **option)


def test_head_counts_that_contradict_the_tensors_are_named(published, tmp_path):
    with pytest.raises(
        CheckpointError, match=r"q_proj.weight \[64, 32\].*ratio 4:4:4|q_proj.weight \[64, 32\].*12 equal"
    ):
        AutoModel.from_pretrained(edited(published, "llama", tmp_path, num_key_value_heads=4))


def test_a_missing_third_of_a_fused_layer_is_named(published, tmp_path):
    file = edited(published, "llama", tmp_path) / "model.safetensors"
    save_file({key: t for key, t in load_file(file).items() if "1.self_attn.k_proj" not in key}, file)
    with pytest.raises(CheckpointError, match=r"lacks 1 .*layers.1.self_attn.k_proj.weight"):
        AutoModel.from_pretrained(tmp_path)


def test_an_encoder_alone_is_no_mae(published, tmp_path):
    from transformers import ViTMAEModel

    ViTMAEModel.from_pretrained(published("mae")).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"lacks 20 of the model's weights: decoder\."):
        AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("cls", "settings", "named"),
    [
        (LLaMAModel, {}, "use_bias=True"),
        (LLaMAModel, {"use_bias": False, "sliding_window": 4}, "sliding_window=4"),
        (LLaMAModel, {"use_bias": False, "rotary_interleaved": True}, "rotary_interleaved"),
        (MistralModel, {"sliding_window": 4, "sliding_layers": [1]}, "sliding_layers"),
        (BloomModel, {"inner_hidden_size": 40}, "inner_hidden_size=40"),
        (BertModel, {"layernorm_epsilon": 1e-12}, "head_layernorm_epsilon"),
        (BertModel, {"layernorm_order": "pre"}, "layernorm_order"),
        (ViTModel, {"image_size": 16}, "vocab_size=97"),
        (T5Model, {"dec_inner_hidden_size": 40}, "dec_inner_hidden_size=40"),
    ],
)
def test_what_transformers_would_compute_differently_is_not_exported(cls, settings, named, tmp_path):
    with pytest.raises(CheckpointError, match=named):
        tiny(cls, **settings).save_pretrained(tmp_path / "out", "hf")
    assert not (tmp_path / "out").exists()


def test_edited_rotary_frequencies_are_not_exported(tmp_path):
    model = tiny(MistralModel)
    model.transformer.position_embeddings.inv_freq /= 2
    with pytest.raises(CheckpointError, match="inv_freq"):
        model.save_pretrained(tmp_path, "hf")


@pytest.mark.parametrize(
    ("layout", "shapes", "expected"),
    [
        (Concat("q", "k", ratios=(3, 1)), [(9, 5), (3, 5)], lambda q, k: [torch.cat([q, k])]),
        (Split("both"), [(8, 5)], lambda both: both.chunk(2)),
        (ByHead("qkv", heads=4), [(24, 5)], lambda x: [x.view(4, 3, 2, 5).transpose(0, 1).reshape(24, 5)]),
        (Rows("a", "b"), [(1, 1, 5), (1, 1, 5)], lambda a, b: [torch.cat([a[0], b[0]])]),
        (Rows("a", dims=1), [(5,)], lambda a: [a[None]]),
        (Transpose("a"), [(4, 5)], lambda a: [a.T]),
    ],
)
def test_any_box_of_a_layout_reads_right_in_both_directions(layout, shapes, expected):
    theirs, chance = [torch.randn(shape) for shape in shapes], random.Random(0)
    ours = layout.to_sat(list(map(LazyTensor.of, theirs)))
    for lazy, tensor in zip([*ours, *layout.to_hf(ours)], [*expected(*theirs), *theirs], strict=True):
        assert lazy.shape == tensor.shape
        for _ in range(30):
            box = tuple(slice(*sorted(chance.sample(range(size + 1), 2))) for size in tensor.shape)
            assert torch.equal(lazy.fetch(box), tensor[box])


def test_sats_short_names_lead_to_hub_repositories(tmp_path):
    snapshot = tmp_path / "models--facebook--vit-mae-base/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    (snapshot / "config.json").write_text("{}")
    options = {"cache_dir": tmp_path, "home_path": tmp_path / "home", "local_files_only": True, "weights": False}
    assert locate("mae-vit-base", **options) == snapshot
    with pytest.raises(ModelNotFoundError, match="Did you mean 'mae-vit-base'"):
        locate("mae-vit-bas", **options)


def test_a_checkpoint_can_name_every_public_block():
    blocks = [
        cls for _, cls in inspect.getmembers(sat.model.official.blocks, inspect.isclass) if issubclass(cls, BaseMixin)
    ]
    assert blocks and all(cls.__name__ in mixin_registry.builtin() for cls in blocks)


def test_another_familys_class_does_not_drop_mixins_in_silence(published, tmp_path):
    class Own(BaseModel):
        pass

    AutoModel.from_pretrained(published("gpt-neo"))[0].save_pretrained(tmp_path / "neo")
    for cls, folder in ((BertModel, published("roberta")), (BaseModel, tmp_path / "neo")):
        with pytest.raises(CheckpointError, match="lacks what its mixins"):
            cls.from_pretrained(folder)
    with pytest.warns(SatWarning, match="'unscaled', 'window'"):
        Own.from_pretrained(published("gpt-neo"))
    LLaMAModel.from_pretrained(published("mistral"))


@pytest.mark.parametrize("name", ["bert", "roberta-masked", "distilbert-masked", "bert-bare"])
def test_a_config_that_names_no_class_opens_with_its_pretraining_head(name, published, tmp_path):
    model, _ = AutoModel.from_pretrained(edited(published, name, tmp_path, architectures=None))
    assert model.config.task_head == ("none" if name == "bert-bare" else "masked_lm")


def test_a_mismatch_names_the_head_that_causes_it(published, tmp_path):
    with pytest.raises(CheckpointError, match="no 'architectures'"):
        AutoModel.from_pretrained(edited(published, "bert-token", tmp_path / "bert", architectures=None))
    folder = edited(published, "llama-plain", tmp_path / "llama", architectures=["LlamaForQuestionAnswering"])
    file = folder / "model.safetensors"
    save_file(load_file(file) | {"qa_outputs.weight": torch.zeros(2, 32)}, file)
    with pytest.raises(CheckpointError, match=r"LlamaForQuestionAnswering.*only LlamaForCausalLM"):
        AutoModel.from_pretrained(folder)


def test_mixtral_opens_with_its_experts_stacked(published, tmp_path):
    shutil.copy(published("mixtral") / "config.json", tmp_path)
    state = CASES["mixtral"].cls.from_pretrained(published("mixtral")).state_dict()
    assert state["model.layers.0.mlp.experts.gate_up_proj"].dim() == 3
    torch.save(state, tmp_path / "pytorch_model.bin")
    same_weights(*(AutoModel.from_pretrained(folder)[0] for folder in (tmp_path, published("mixtral"))))


@pytest.mark.parametrize(("name", "is_causal"), [("llama", False), ("gpt2", False), ("bert", True), ("t5", False)])
def test_a_config_that_switches_the_attention_mask_is_refused(published, tmp_path, name, is_causal):
    folder = shutil.copytree(published(name), tmp_path / name)
    edit_json(folder / "config.json", is_causal=is_causal)
    with pytest.raises(CheckpointError, match=f"is_causal={is_causal}"):
        AutoModel.from_pretrained(folder)
    if name != "t5":
        edit_json(folder / "config.json", is_causal=not is_causal)
        assert bool(AutoModel.from_pretrained(folder)[0].config.is_causal) != is_causal


def test_a_config_that_names_another_weights_file_is_refused(published, tmp_path):
    folder = shutil.copytree(published("llama"), tmp_path / "llama")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    with pytest.raises(CheckpointError, match="transformers_weights"):
        AutoModel.from_pretrained(folder)
