"""What SigLIP, LLaVA and Idefics3 do beyond the shared suite: any text model, the published files, the sigmoid loss."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from families import CASES, FAMILIES
from families.vision_language import llava
from sat import AutoModel, BaseModel, non_conflict
from sat.checkpoint import NameMap
from sat.errors import CheckpointError, ConfigError, InputError, SatWarning
from sat.model import LlavaModel, Qwen3Model
from sat.model.mixins import LoraMixin
from sat.model.official.blocks import AttentionPoolingMixin
from sat.testing import check_mixin
from support import TINY, byte_tokenizer, close, differ, edit_json, randomize, same_weights, tiny

TEXT_MODELS = [name for name, case in FAMILIES.items() if case.kind == "decoder" and "image" not in case.inputs()]
TOWER = {"vision_num_layers": 2, "vision_hidden_size": 8, "vision_num_attention_heads": 2}
TOWER |= {"vision_inner_hidden_size": 8, "image_size": 8, "patch_size": 4, "image_token_id": 96}


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def copy_of(published, name, folder):
    shutil.copytree(published(name), folder, dirs_exist_ok=True)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", TEXT_MODELS)
@pytest.mark.quick_cases(2)
def test_llava_takes_a_text_model_of_any_family(name, tmp_path):
    text = FAMILIES[name].build().config.to_dict() | {"tie_word_embeddings": False}
    case = llava(text, "clip")
    try:
        theirs, inputs = case.build(), case.inputs(padded=False)
        expected = case.theirs(theirs, inputs)
    except (AttributeError, RuntimeError, ValueError) as error:
        pytest.skip(f"transformers cannot run this text model inside LLaVA: {error!s:.100}")
    theirs.save_pretrained(tmp_path / "theirs")
    model = load(tmp_path / "theirs")
    close(case.ours(model, inputs), expected, 1e-4)
    assert "LOST" not in model.explain()
    options = {"max_new_tokens": 6, "eos_token_id": []}
    assert torch.equal(model.generate(**inputs, **options), model.generate(**inputs, **options, use_cache=False))
    model.save_pretrained(tmp_path / "ours", "hf")
    close(case.theirs(case.cls.from_pretrained(tmp_path / "ours"), inputs), expected, 1e-4)


def test_a_new_model_is_of_its_text_models_class_and_comes_back_from_every_copy(tmp_path):
    model = randomize(LlavaModel(TINY | TOWER, text_model_type="qwen3")).eval()
    assert isinstance(model, Qwen3Model) and isinstance(model, LlavaModel) and "qk-norm" in model.mixins
    inputs = {"input_ids": torch.tensor([[5, 96, 96, 96, 96, 7]]), "image": torch.randn(1, 3, 8, 8)}
    model.save_pretrained(tmp_path)
    twins = [load(tmp_path), LlavaModel.from_pretrained(tmp_path)[0], pickle.loads(pickle.dumps(model))]
    for twin in (*twins, copy.deepcopy(model), model.fork()):
        assert type(twin) is type(model) and twin.config == model.config
        assert torch.equal(twin(**inputs)[0], model(**inputs)[0])
    with pytest.raises(ConfigError, match="text_model_type"):
        type(model)(TINY | TOWER, text_model_type="llama")


def test_a_subclass_keeps_its_hooks_and_is_not_exported_as_the_family(published, tmp_path):
    class HalvedLlava(LlavaModel):
        @non_conflict
        def mlp_forward(self, hidden_states, old_impl, **kw_args):
            return old_impl(hidden_states, **kw_args) / 2

    case, model = CASES["llava-interleave"], HalvedLlava.from_pretrained(published("llava-interleave"))[0]
    assert differ(case.ours(model, case.inputs()), case.ours(load(published("llava-interleave")), case.inputs()))
    model.save_pretrained(tmp_path / "ours")
    assert type(load(tmp_path / "ours")) is type(model)
    with pytest.raises(CheckpointError, match="hooks of its own"):
        model.save_pretrained(tmp_path / "theirs", "hf")


@pytest.mark.parametrize(
    "spellings",
    [
        {"vision_tower": "vision_tower.vision_model"},
        {"language_model.model": "model.language_model", "language_model.lm_head": "lm_head"}
        | {"vision_tower": "model.vision_tower.vision_model", "multi_modal_projector": "model.multi_modal_projector"},
    ],
)
def test_llava_opens_under_the_tensor_names_of_earlier_releases(spellings, published, tmp_path):
    copy_of(published, "llava", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {"vision_tower.embeddings.position_ids": torch.arange(5)}
    rename = NameMap({}, live=spellings).live_name
    save_file({rename(name): tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    same_weights(load(tmp_path), load(published("llava")))


def test_a_config_that_leaves_out_its_defaults_means_what_it_does_in_transformers(tmp_path):
    """As LLaVA 1.5's does."""
    tower = {"model_type": "clip_vision_model", "hidden_size": 1024, "num_attention_heads": 16, "vocab_size": 32000}
    tower |= {"image_size": 336, "patch_size": 14, "intermediate_size": 4096, "num_hidden_layers": 24}
    text = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5, "vocab_size": 32064}
    content = {"model_type": "llava", "text_config": text, "ignore_index": -100, "pad_token_id": 32001}
    for extra in ({"vision_config": tower}, {}):
        (tmp_path / "config.json").write_text(json.dumps(content | extra))
        family = LlavaModel.hugging_face
        config = LlavaModel.config_class(
            **LlavaModel.class_for(content).architecture_defaults | family.read_config(content | extra, "")
        )
        written, theirs = (
            family.write_config(config),
            CASES["llava"].cls.config_class.from_pretrained(tmp_path).to_dict(),
        )
        for part in ("text_config", "vision_config"):
            shared = (written[part].keys() & theirs[part].keys()) - {"pad_token_id"}
            assert len(shared) > 9 and {k: written[part][k] for k in shared} == {k: theirs[part][k] for k in shared}
        assert (config.image_token_id, config.vision_feature_layers) == (theirs["image_token_index"], (-2,))


@pytest.mark.parametrize(
    ("name", "part", "changes", "message"),
    [
        ("llava", "vision_config", {"model_type": "pixtral"}, "vision_config.model_type='pixtral'"),
        ("llava", "text_config", {"model_type": "bert"}, "'bert', but it must be a plain decoder"),
        ("llava", "text_config", {"model_type": "llamma"}, "'llamma', which sat does not implement"),
        ("llava", "text_config", {"clip_qkv": 8}, "text_config sets clip_qkv=8"),
        ("llava", None, {"vision_feature_layer": 0}, "vision_feature_layer.*layers are 1 to 3"),
        ("llava", None, {"vision_feature_select_strategy": "first"}, "vision_feature_select_strategy"),
        ("idefics3", None, {"scale_factor": 3}, "scale_factor 3 must divide the 4 patches"),
        ("siglip", "vision_config", {"vision_use_head": False}, "vision_use_head=False"),
        ("siglip", "text_config", {"projection_size": 8}, "projection_size=8"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, part, changes, message, published, tmp_path):
    content = copy_of(published, name, tmp_path)
    edit_json(tmp_path / "config.json", **{part: content[part] | changes} if part else changes)
    with pytest.raises((CheckpointError, ConfigError), match=f"config.json.*{message}"):
        load(tmp_path)


def test_a_pad_token_from_beyond_the_vocabulary_is_passed_over(published, tmp_path):
    copy_of(published, "smolvlm", tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", pad_token_id=128002)
    assert load(tmp_path).config.pad_token_id == 0


def test_a_classifier_on_a_vision_language_model_sees_the_images_and_is_not_exported(published, tmp_path):
    with pytest.warns(SatWarning, match="task head is new"):
        model = load(published("idefics3"), task_head="sequence_classification")
    inputs = CASES["idefics3"].inputs()
    assert model(**inputs)[0].shape == (2, 2) and differ(model(**inputs)[0], model(**inputs | {"image": None})[0])
    with pytest.raises(CheckpointError, match="task_head"):
        model.save_pretrained(tmp_path, "hf")


def test_a_lora_reaches_the_tower_only_when_it_is_asked_to(published):
    for targets, in_tower in ((["attention", "mlp"], 0), (["attention", "mixins.vision.tower.*.attention"], 4)):
        model = load(published("idefics3"))
        model.add_mixin("lora", LoraMixin(targets=targets))
        assert sum(path.startswith("mixins.vision") for path in model.get_mixin("lora").layers()) == in_tower


def test_siglips_loss_is_that_of_transformers(published):
    case, model = CASES["siglip"], load(published("siglip"))
    ids, _, image = case.inputs().values()
    theirs = case.cls.from_pretrained(published("siglip"))(ids, image, return_loss=True)
    close(model.loss(ids, image), theirs.loss)
    close((model.encode_image(image), model.encode_text(ids)), (theirs.image_embeds, theirs.text_embeds))
    with pytest.raises(InputError, match="1 texts and 2 images"):
        model.loss(ids[:1], image)


def test_siglip_pads_strings_to_the_full_length_and_warns_of_shorter_ids(published):
    model, texts = load(published("siglip")), ["a cat", "a" * 99]
    model.tokenizer = byte_tokenizer()
    model.tokenizer.pad_token = "<|endoftext|>"
    ids = torch.tensor([(model.tokenizer.encode(text) + [256] * 64)[:64] for text in texts])
    close(model.encode_text(texts), model.encode_text(ids), 0)
    close(model.encode_text(texts[0]), model.encode_text(ids[:1]), 0)
    assert torch.equal(model.tokenize("A Cat"), ids[:1])
    with pytest.warns(SatWarning, match="padded to 64 tokens"):
        model.encode_text(**model.tokenizer(texts[0]))


def test_siglips_image_classifier_is_refused_by_name(published, tmp_path):
    copy_of(published, "siglip", tmp_path)
    edit_json(tmp_path / "config.json", architectures=["SiglipForImageClassification"])
    with pytest.raises(CheckpointError, match=r"architectures=\['SiglipForImageClassification'\]"):
        load(tmp_path)


@pytest.mark.slow
def test_the_mixins_pass_check_mixin(published):
    check_mixin(lambda: AttentionPoolingMixin(32, 4, 16), tiny(BaseModel, is_causal=False))
    check_mixin(lambda: LoraMixin(r=2), load(published("idefics3")))
