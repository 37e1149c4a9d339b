"""A text model inside a larger checkpoint, against transformers' whole model."""

import json
import shutil
import warnings
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sat.model
from families import FAMILIES
from families.case import LLAMA, VIT
from sat import AutoModel
from sat.checkpoint import Multimodal, prediction_layers
from sat.cli import split_main
from sat.errors import CheckpointError, DestinationExistsError, SatWarning
from sat.model import Qwen2Model
from sat.model.families import FAMILIES as BUILT_IN
from sat.model.mixins import LoraMixin
from sat.model.registry import model_registry
from support import close, differ, edit_json, ids, randomize, same_weights, tree

pytestmark = pytest.mark.filterwarnings("ignore:These parts of")


@pytest.fixture(autouse=True)
def _family(monkeypatch):
    """A user's family that is the text model of transformers' VipLlava."""
    model_registry.get("Qwen2Model", "sat")
    monkeypatch.setattr(model_registry, "_classes", dict(model_registry._classes))

    class InnerQwen(Qwen2Model):
        hugging_face = replace(
            Qwen2Model.hugging_face,
            inside=[Multimodal("vipllava", towers=("vision_tower", "multi_modal_projector"))],
            left_out=prediction_layers,
        )


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    config = transformers.VipLlavaConfig(
        text_config=LLAMA | {"model_type": "qwen2"},
        vision_config=VIT | {"model_type": "clip_vision_model"},
        vision_feature_layers=[-1],
    )
    folder = tmp_path_factory.mktemp("whole")
    randomize(transformers.VipLlavaForConditionalGeneration(config)).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "whole")


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def load_theirs(folder):
    return transformers.VipLlavaForConditionalGeneration.from_pretrained(folder).eval()


def rewrite(path, change):
    save_file(change({key: tensor.clone() for key, tensor in load_file(path).items()}), path, {"format": "pt"})


def older(key):
    key = key.replace("model.language_model.", "language_model.model.").replace("model.vision_tower", "vision_tower")
    return key.replace("model.multi_modal", "multi_modal").replace("lm_head", "language_model.lm_head")


@pytest.mark.parametrize("spelling", [str, older])
def test_the_text_model_opens_in_both_spellings_and_says_so(folder, spelling):
    theirs = load_theirs(folder)
    save_file({spelling(key): tensor for key, tensor in theirs.state_dict().items()}, folder / "new.safetensors")
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "CLIPImageProcessor"}')
    with pytest.warns(SatWarning, match=r"left out: .*vision_tower.*multi_modal_projector.* text model alone"):
        model = load(folder)
    close(model(ids())[0], theirs(ids()).logits, 1e-4)
    assert model.image_processor is None


def test_an_export_or_a_split_is_the_plain_text_model(folder, tmp_path):
    model = load(folder)
    model.save_pretrained(tmp_path / "text", "hf")
    close(transformers.Qwen2ForCausalLM.from_pretrained(tmp_path / "text")(ids()).logits, model(ids())[0], 1e-4)
    assert not split_main([str(folder), str(tmp_path / "two"), "--mp", "2"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        same_weights(load(tmp_path / "two"), model)


def test_the_outer_config_decides_tokens_and_the_inner_one_is_checked(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=[2, 7])
    assert load(folder).config.eos_token_id == (2, 7)
    inner = json.loads((folder / "config.json").read_text())["text_config"]
    for change, message in [({"clip_qkv": 3}, "clip_qkv=3"), ({"model_type": "opt"}, "text_config.model_type='opt'")]:
        edit_json(folder / "config.json", text_config=inner | change)
        with pytest.raises(CheckpointError, match=message):
            load(folder)


def test_only_the_declared_parts_are_left_out(folder):
    expected = load(folder)
    inner = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=inner | {"num_nextn_predict_layers": 1})
    extra = {"mtp.fc.weight": torch.ones(2), "model.language_model.layers.2.eh_proj.weight": torch.ones(2)}
    rewrite(folder / "model.safetensors", lambda tensors: tensors | extra)
    with pytest.warns(SatWarning, match=r"mtp.*model\.layers\.2"):
        same_weights(load(folder), expected)
    rewrite(folder / "model.safetensors", lambda tensors: tensors | {"vision_tower_2.weight": torch.ones(2)})
    with pytest.raises(CheckpointError, match="vision_tower_2"):
        load(folder)


@pytest.mark.parametrize("format", ["hf", "safetensors"])
def test_saving_over_the_source_loses_nothing(folder, format):
    before = tree(folder)
    with pytest.raises(DestinationExistsError, match=r"vision_tower.*Choose another folder"):
        load(folder).save_pretrained(folder, format, overwrite=True)
    assert split_main([str(folder), str(folder), "--mp", "1", "--format", format, "--overwrite"])
    assert tree(folder) == before


@pytest.mark.parametrize("spelling", [str, older])
def test_an_adapter_of_the_whole_model_loads_without_its_tower(folder, tmp_path, spelling):
    first = "model.language_model.layers.0.self_attn.q_proj"
    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj", "down_proj"],
        modules_to_save=["multi_modal_projector", "lm_head"],
        rank_pattern={first: 3},
        alpha_pattern={"language_model.*layers.1.mlp.down_proj": 20},
    )
    theirs = randomize(peft.get_peft_model(load_theirs(folder), config), 5, trainable_only=True).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    rewrite(
        tmp_path / "adapter/adapter_model.safetensors", lambda tensors: {spelling(k): t for k, t in tensors.items()}
    )
    edit_json(tmp_path / "adapter/adapter_config.json", rank_pattern={spelling(first): 3})
    with pytest.warns(SatWarning, match=r"adapter.*left out: .*vision_tower"):
        model = load(tmp_path / "adapter")
    close(model(ids())[0], theirs(input_ids=ids()).logits, 2e-4)


def test_peft_runs_our_adapter_on_the_whole_model(folder, tmp_path):
    model = load(folder)
    model.add_mixin("lora", LoraMixin(r=2, rank_pattern={"dense": 3}))
    randomize(model.train_only("lora", "transformer.final_layernorm"), 5, trainable_only=True)
    model.save_mixin("lora", tmp_path / "adapter", "peft")
    expected = model(ids())[0]
    assert differ(expected, load(folder)(ids())[0])
    close(
        peft.PeftModel.from_pretrained(load_theirs(folder), tmp_path / "adapter")(input_ids=ids()).logits,
        expected,
        2e-4,
    )
    close(load(tmp_path / "adapter")(ids())[0], expected, 1e-4)


#: Small towers, in the words of each kind of checkpoint.
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
TOWERS = {"gemma3": VIT, "gemma4": VIT | {"num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 16}}
TOWERS |= {"qwen3_5": QWEN_TOWER, "qwen3_5_moe": QWEN_TOWER}


@pytest.mark.parametrize(
    ("family", "outer"),
    [(f, outer) for f in BUILT_IN for outer in f.inside],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.quick_cases(1)
def test_each_built_in_text_model_and_its_adapters_agree_with_the_whole(family, outer, tmp_path):
    assert getattr(sat.model, family.class_name).hugging_face.model_types == [family.model_type, *family.inside]
    case = next(case for case in FAMILIES.values() if case.cls.config_class.model_type == family.model_type)
    config = transformers.AutoConfig.for_model(outer, text_config=dict(case.settings), vision_config=TOWERS[outer])
    theirs = randomize(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    theirs.save_pretrained(tmp_path / "whole")
    with pytest.warns(SatWarning, match="text model alone"):
        model = load(tmp_path / "whole")
    close(model(ids())[0], theirs(ids()).logits, 2e-4)

    model.add_mixin("lora", LoraMixin(r=2))
    randomize(model.train_only("lora"), 5, trainable_only=True).save_mixin("lora", tmp_path / "ours", "peft")
    close(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")(ids()).logits, model(ids())[0], 5e-4)

    options = peft.LoraConfig(r=2, target_modules=r".*language_model.*\.(q_proj|o_proj)")
    theirs = randomize(peft.get_peft_model(theirs, options), 5, trainable_only=True).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    model = load(tmp_path / "whole")
    model.load_mixin("lora", tmp_path / "theirs")
    close(model(ids())[0], theirs(ids()).logits, 5e-4)
