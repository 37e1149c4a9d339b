"""Which parameters train: an adapter alone by default, and in a run that starts from another, the same."""

import shutil
from pathlib import Path

import pytest
import torch

import sat
from runs import BASE, as_version_1, weights, write_photos, write_preferences
from sat.model.mixins import LoraMixin
from support import close, ids, randomize

LORA = {"lora": {"class": "LoraMixin", "r": 2}}
PREFIX = {"num_layers": 4, "hidden_size_per_attention_head": 8, "num_attention_heads": 4, "prefix_len": 2}
RUN = BASE | {"model": "policy", "train_iters": 1}
TASKS = {
    "lm": {},
    "classify": {"task": "classify", "train_data": "pets.csv"},
    "reward": {"task": "reward", "train_data": "pairs.jsonl", "reference_pairs": 2},
    "dpo": {"task": "dpo", "train_data": "pairs.jsonl"},
    "ppo": {"task": "ppo", "train_data": "prompts.txt", "reward": "letters", "max_new_tokens": 2, "num_rollouts": 2},
}


class Shift(sat.BaseMixin):
    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.zeros(32))

    @sat.non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + self.shift


class ShiftAdapter(Shift):
    is_adapter = True


class FixedShift(Shift):
    def __init__(self):
        super().__init__()
        self.shift.requires_grad_(False)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(write_preferences(tmp_path))
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)
    Path("pets.csv").write_text("text,label\nx,cat\ny,dog\n")


def trained(model):
    """The mixins whose weights train, with "backbone" for any other."""
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return {"lora" if "matrix_" in n else n.split(".")[1] if n.startswith("mixins.") else "backbone" for n in names}


@pytest.mark.parametrize(
    "recipe",
    [
        {"class": "PrefixTuningMixin", **PREFIX},
        {"class": "AdapterMixin", "num_layers": 4, "hidden_size": 32, "adapter_hidden": 2},
        {"class": "ShiftAdapter"},
    ],
    ids=lambda recipe: recipe["class"],
)
def test_an_adapter_trains_with_the_configs_other_new_weights_and_nothing_else(recipe):
    model = sat.train(RUN | {"mixins": {"adapter": recipe, "shift": {"class": "Shift"}}})
    assert trained(model) == {"adapter", "shift"}
    close(model.transformer.state_dict(), sat.AutoModel.from_pretrained("policy")[0].transformer.state_dict(), 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"mixins": LORA, "train_only": "*"},
        {"mixins": LORA, "freeze": "transformer.word_embeddings"},
        {"mixins": LORA, "freeze_layers": 1},
        {"mixins": {"shift": {"class": "Shift"}}},
    ],
    ids=str,
)
def test_the_backbone_trains_if_the_config_says_so_or_has_no_adapter(settings):
    assert "backbone" in trained(sat.train(RUN | settings))


@pytest.mark.parametrize("task", TASKS)
def test_a_lora_trains_alone_with_the_tasks_head(task):
    head = {"score"} if task in ("classify", "reward") else set()
    assert trained(sat.train(RUN | TASKS[task] | {"mixins": LORA})) == {"lora"} | head


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.quick_cases(3)
def test_a_lora_run_as_the_model_goes_on_training_its_lora(task, version, capsys):
    sat.train(RUN | {"mixins": LORA, "train_only": "lora", "save": "first"})
    if version == 1:
        as_version_1(Path("first"))
    model = sat.train(RUN | TASKS[task] | {"model": "first"})
    assert trained(model) - {"score"} == {"lora"} and "rlhf" not in model.mixins
    assert "train_only: '*'" in capsys.readouterr().err
    assert "backbone" in trained(sat.train(RUN | TASKS[task] | {"model": "first", "train_only": "*"}))


def test_an_maes_lora_trains_with_a_new_decoder_and_both_go_on_in_the_next_run():
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    images = BASE | {"train_data": write_photos(Path("photos")), "seq_length": None, "train_iters": 1}
    sat.train(images | {"task": "classify", "model": {"model_class": "ViTModel", **sizes}, "save": "vit"})
    decoder = {"dec_num_layers": 1, "dec_hidden_size": 16, "dec_num_attention_heads": 2}
    images |= {"task": "mae", "reconstructions": 0, "mixins": {"encoder.lora": LORA["lora"]}}
    first = sat.train(images | {"model": {"name": "vit", **decoder}, "save": "mae"})
    names = {name for name, parameter in first.named_parameters() if parameter.requires_grad}
    assert {name.partition(".")[0] for name in names if "matrix_" not in name} == {"decoder"}
    for mixins in (None, images["mixins"]):
        second = sat.train(images | {"model": "mae", "mixins": mixins})
        assert {name for name, parameter in second.named_parameters() if parameter.requires_grad} == names


@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.quick_cases(1)
def test_a_version_1_run_that_trained_every_weight_beside_its_lora_resumes_so(is_passed, monkeypatch):
    def train(**settings):
        model = sat.AutoModel.from_pretrained("policy")[0] if is_passed else None
        return sat.train(RUN | {"mixins": LORA, "train_iters": 3} | settings, model)

    whole = train(train_only="*")
    with monkeypatch.context() as patch:
        patch.setattr("sat.model.mixins.LoraMixin.is_adapter", False)
        train(save="run", exit_interval=1)
    as_version_1(Path("run"))
    for stop in (2, None):
        assert "backbone" in trained(train(save="run", exit_interval=stop))
    close(weights("run"), whole.state_dict(), 0)


def load(name, **options):
    return sat.AutoModel.from_pretrained(name, **options)[0]


def test_an_adapter_does_not_unfreeze_what_another_mixin_froze():
    assert trained(sat.train(RUN | {"mixins": LORA | {"shift": {"class": "FixedShift"}}})) == {"lora"}


def test_a_model_that_the_config_builds_anew_trains_whole_beside_its_lora():
    model = sat.train(BASE | {"mixins": LORA, "train_iters": 1})
    assert all(parameter.requires_grad for parameter in model.parameters())


def write_adapter(format="peft"):
    """A base that transformers could open, and a LoRA on it. Returns the two together."""
    load("policy").save_pretrained("base", format="hf")
    model = load("base")
    model.add_mixin("lora", LoraMixin(r=2))
    randomize(model.train_only("lora"), trainable_only=True).save_mixin("lora", "adapter", format)
    return model


@pytest.mark.parametrize("format", ["peft", "safetensors"])
@pytest.mark.quick_cases(1)
def test_an_adapters_folder_as_the_model_opens_on_its_base_and_resumes(format, capsys):
    logits, settings = write_adapter(format).eval()(ids())[0], RUN | {"model": "adapter", "train_iters": 2}
    close(sat.train(settings | {"lr": 1e-12})(ids())[0], logits)
    log = capsys.readouterr().err
    assert "Loaded the weights" in log and "New:" not in log
    sat.train(settings | {"save": "run", "exit_interval": 1})
    resumed = sat.train(settings | {"save": "run"})
    assert trained(resumed) == {"lora"}
    close(resumed.state_dict(), sat.train(settings).state_dict(), 0)


def assert_resumes_from_version_1(settings, as_released, as_today):
    """Both are functions that give the model to pass: as the first release loaded it, and as it loads now."""
    settings = RUN | settings | {"train_iters": 3}
    whole = sat.train(settings, as_released())
    sat.train(settings | {"save": "run", "exit_interval": 1}, as_released())
    as_version_1(Path("run"))
    for stop in (2, None):
        resumed = sat.train(settings | {"save": "run", "exit_interval": stop}, as_today())
    close(resumed.state_dict(), whole.state_dict(), 0)
    return resumed


@pytest.mark.parametrize("task", ["lm", "ppo"])
@pytest.mark.parametrize("script", [lambda model: model, lambda model: model.train_only("lora")], ids=["all", "lora"])
@pytest.mark.quick_cases(1)
def test_a_version_1_run_of_a_loaded_lora_run_trains_what_it_did(task, script):
    sat.train(RUN | {"mixins": LORA, "save": "first"})
    assert_resumes_from_version_1(
        TASKS[task], lambda: script(load("first").requires_grad_(True)), lambda: script(load("first"))
    )


def test_a_version_1_run_keeps_the_names_that_it_gave_a_loaded_head():
    def without_names():
        model = load("first")
        model.get_mixin("score").set_argument("label_names", None)
        return model

    sat.train(RUN | TASKS["classify"] | {"save": "first"})
    Path("pets.csv").write_text("text,label\nx,ant\ny,bee\n")
    model = assert_resumes_from_version_1(TASKS["classify"], without_names, lambda: load("first"))
    assert model.get_mixin("score").label_names == ("ant", "bee")


@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.quick_cases(1)
def test_a_version_1_run_goes_on_without_the_adapter_beside_its_base(is_passed):
    def with_adapter_beside():
        for path in Path("adapter").glob("adapter_*"):
            shutil.copy(path, "base")
        return load("base") if is_passed else None

    write_adapter()
    model = assert_resumes_from_version_1({"model": "base"}, lambda: load("base"), with_adapter_beside)
    assert "lora" not in model.mixins
