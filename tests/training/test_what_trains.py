"""In a config an adapter trains alone, and a run that starts from another goes on training what that one did."""

from pathlib import Path

import pytest
import torch

import sat
from runs import BASE, as_version_1, weights, write_photos, write_preferences
from support import close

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


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(write_preferences(tmp_path))
    monkeypatch.setattr("sat.training.records.metrics.Metrics.plot", lambda *_: None)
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
