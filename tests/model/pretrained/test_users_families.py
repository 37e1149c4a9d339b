"""A user's own family: how the error for an unknown one leads to it, and that no built-in family displaces it."""

import re
import shutil
import textwrap
from dataclasses import replace

import pytest
import transformers

import sat
import sat.model
from families.case import LLAMA
from runs import BASE
from sat import AutoModel, BaseMixin, BaseModel, non_conflict
from sat.cli import split_main
from sat.errors import CheckpointError
from sat.model import LLaMAModel, registry
from sat.model.families import FAMILIES
from sat.model.registry import mixin_registry, model_registry
from support import TINY, close, differ, edit_json, ids, randomize, tiny


@pytest.fixture(autouse=True)
def _forgets_classes(monkeypatch):
    for classes in (mixin_registry, model_registry):
        for name in classes.builtin():  # one that was first imported during the test would be forgotten after it
            classes.get(name, "sat")
        monkeypatch.setattr(classes, "_classes", dict(classes._classes))


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def refusal(folder):
    with pytest.raises(CheckpointError) as caught:
        load(folder)
    return str(caught.value)


def test_the_recipe_in_the_error_opens_a_relative_of_llama(tmp_path):
    theirs = randomize(transformers.MinistralForCausalLM(transformers.MinistralConfig(**LLAMA, head_dim=8))).eval()
    theirs.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", sliding_window=None, layer_types=None)
    message = refusal(tmp_path)
    assert "named like those of LLaMAModel. To add it" in message
    exec(textwrap.dedent(re.search(r"\n\n(    .*)\n\nThen", message, re.DOTALL)[1]), {"__name__": "users_file"})
    close(load(tmp_path)(ids())[0], theirs(ids()).logits, 1e-4)


@pytest.mark.parametrize(("name", "family"), [("qwen3", "Qwen3Model"), ("gpt2", "GPT2Model"), ("t5", "T5Model")])
def test_the_error_names_the_nearest_family(name, family, published, tmp_path):
    folder = shutil.copytree(published(name), tmp_path / name)
    edit_json(folder / "config.json", model_type="next_year")
    assert f"class NextYearModel({family}):" in refusal(folder)


def test_the_error_counts_a_matrix_for_each_expert_among_what_a_family_reads(published, tmp_path):
    folder = shutil.copytree(published("deepseek-v3"), tmp_path / "kimi")
    edit_json(folder / "config.json", model_type="kimi_k2")
    assert "named like those of DeepseekV3Model. To add it" in refusal(folder)


def test_the_error_lists_what_that_family_lacks_or_starts_from_nothing(tmp_path):
    transformers.BitNetForCausalLM(transformers.BitNetConfig(**LLAMA)).save_pretrained(tmp_path / "near")
    assert re.search(
        r"LLaMAModel, except for .*model\.layers\.\*\.mlp\.ffn_sub_norm\.weight", refusal(tmp_path / "near")
    )
    transformers.MambaForCausalLM(transformers.MambaConfig(**LLAMA)).save_pretrained(tmp_path / "far")
    assert "class MambaModel(BaseModel):" in refusal(tmp_path / "far")
    (tmp_path / "far/model.safetensors").unlink()
    assert "class MambaModel(BaseModel):" in refusal(tmp_path / "far")


class DoublesTheUpdate(BaseMixin):
    cacheable = True

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return 2 * old_impl(hidden_states, **kw_args)


def users_class(name, model_type):
    """A LLaMA with a change that has no weights, under the name and the `model_type` of a built-in family."""

    def add_mixins(self, config):
        LLaMAModel._add_mixins(self, config)
        self.add_mixin("mine", DoublesTheUpdate())

    hugging_face = replace(LLaMAModel.hugging_face, model_type=model_type)
    return type(LLaMAModel)(
        name, (LLaMAModel,), {"__module__": __name__, "_add_mixins": add_mixins, "hugging_face": hugging_face}
    )


LATER = [
    (family.class_name, model_type)
    for family in FAMILIES
    for model_type in (family.model_type, *family.inside)
    if model_type and model_type not in registry._ALWAYS_BUILT_IN
]


@pytest.mark.parametrize(("name", "model_type"), LATER)
@pytest.mark.filterwarnings("ignore:SwissArmyTransformer would not")
@pytest.mark.quick_cases(2)
def test_a_users_class_keeps_its_name_and_its_files(name, model_type, tmp_path):
    mine = users_class(name, model_type)
    model = tiny(mine, use_bias=False)
    for format in ("safetensors", "hf"):
        model.save_pretrained(tmp_path / format, format)
        assert not split_main([str(tmp_path / format), str(tmp_path / f"{format}-two"), "--mp", "2"])
        for loaded in (
            load(tmp_path / format),
            mine.from_pretrained(tmp_path / format)[0],
            load(tmp_path / f"{format}-two"),
        ):
            assert type(loaded) is mine
            close(loaded(ids())[0], model(ids())[0])
    assert model_registry.get(name) is mine and getattr(sat.model, name) is not mine

    del model_registry._classes[__name__, name]  # as in a process that has not imported it
    assert f"defined in the module {__name__}" in refusal(tmp_path / "safetensors")


def test_the_built_in_class_still_opens_its_own_files(published, tmp_path):
    from families import FAMILIES as CASES

    by_type = {case.cls.config_class.model_type: name for name, case in CASES.items() if case.kind == "decoder"}
    name, model_type = next(pair for pair in LATER if pair[1] in by_type)
    folder, builtin = published(by_type[model_type]), getattr(sat.model, name)
    model = load(folder)
    model.save_pretrained(tmp_path)
    users_class(name, model_type)
    for loaded in (builtin.from_pretrained(folder)[0], load(tmp_path)):
        assert type(loaded) is builtin
        close(loaded(ids())[0], model(ids())[0])


def test_a_copy_of_a_first_family_does_not_take_over_its_files(published):
    mine = users_class("MyOwnLlama", "llama")
    assert type(load(published("llama"))) is LLaMAModel
    assert differ(mine.from_pretrained(published("llama"))[0](ids())[0], load(published("llama"))(ids())[0])


def test_a_users_chatglm_is_not_held_to_the_settings_of_the_built_in_one(tmp_path):
    model = tiny(type(BaseModel)("ChatGLMModel", (BaseModel,), {"__module__": __name__}))
    model.save_pretrained(tmp_path, "pt")
    assert type(load(tmp_path)) is type(model)


def test_a_training_config_gets_the_users_model_and_mixin(tmp_path):
    name = LATER[0][0]
    mine = type(BaseModel)(name, (BaseModel,), {"__module__": __name__, "architecture_defaults": {"is_causal": True}})
    mixin = type("AttentionSinkMixin", (DoublesTheUpdate,), {"__module__": __name__})
    config = {"model": TINY | {"model_class": name}, "mixins": {"it": {"class": "AttentionSinkMixin"}}}
    sat.train(BASE | config | {"save": tmp_path, "train_iters": 1})
    trained = load(tmp_path)
    assert type(trained) is mine and type(trained.get_mixin("it")) is mixin
