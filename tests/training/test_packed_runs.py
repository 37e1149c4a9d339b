"""A run on packed chats is the run on unpacked ones, whatever its mixins and its task do."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import sat
from recurrence import GatedRecurrence, ShortConvolution
from runs import BASE, MODEL, figures, weights, write_chats, write_ragged
from sat import BaseMixin, non_conflict
from sat.errors import ConfigError
from sat.model import BaseModel
from sat.training import LanguageConfig, LanguageTask
from support import close, tiny, tiny_hf

#: A step takes all twelve chats.
CHATS = BASE | {"train_data": "chats.jsonl", "valid_data": "chats.jsonl", "batch_size": 12, "train_iters": 2}
EXPERTS = MODEL | {"model_class": "MixtralModel", "num_experts": 4, "balancing_loss_weight": 0.5}
STATEFUL = {
    cls.__name__: {"class": cls.__name__, "num_layers": 4, "hidden_size": 32}
    for cls in (ShortConvolution, GatedRecurrence)
}


class ForgetsDocuments(LanguageTask):
    """A user's task that was written without a thought of packing."""

    name = "forgets-documents"

    def loss(self, model, batch):
        return model.loss(batch["input_ids"], batch["labels"]) * self.weight(batch), {}


class CollatesAlone(LanguageTask):
    def collate(self, samples, count):
        return sat.data_utils.collate([{key: row[key] for key in ("input_ids", "labels")} for row in samples], 0)


class CarelessShift(BaseMixin):
    """Adds the position `distance` before to each MLP's input, whatever its document."""

    def __init__(self, distance, only_in_training=False):
        super().__init__()
        self.distance, self.only_in_training = distance, only_in_training

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        earlier = torch.nn.functional.pad(hidden_states, (0, 0, self.distance, 0))[:, : hidden_states.size(1)]
        is_on = self.training or not self.only_in_training
        return old_impl(hidden_states + is_on * earlier, **kw_args)


class DropsInputs(BaseMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(torch.nn.functional.dropout(hidden_states, 0.5, self.training), **kw_args)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chats(tmp_path / "chats.jsonl")


def run(name, **settings):
    """Train, and return the run's folder and the shape of each batch that it trained on."""
    with mock.patch.object(BaseModel, "loss", autospec=True, side_effect=BaseModel.loss) as loss:
        sat.train(CHATS | settings | {"save": name})
    return Path(name), {tuple(call.args[1].shape) for call in loss.call_args_list}


def padded_run(**settings):
    with mock.patch.object(LanguageTask, "supports_packing", False):
        folder, shapes = run("padded", **settings)
    assert shapes == {(12, 9)}
    return folder


def assert_same_run(a, b):
    for line, expected in zip(figures(a), figures(b), strict=True):
        assert line | {"samples": 0} == pytest.approx(expected | {"samples": 0}, rel=2e-5)
    close(weights(a), weights(b))


@pytest.mark.parametrize("packing", [None, True])
def test_the_first_step_is_that_of_transformers_on_each_chat_alone(packing):
    theirs = tiny_hf(vocab_size=1003, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    theirs.save_pretrained("start")
    folder, shapes = run("run", model="start", packing=packing, batch_size=4 if packing else 12, train_iters=1)
    chats = [json.loads(line) for line in Path("chats.jsonl").read_text().splitlines()]
    counts = [sum(label != -100 for label in chat["labels"]) for chat in chats]
    losses = [theirs(**{key: torch.tensor([chat[key]]) for key in chat}).loss for chat in chats]
    loss = sum(each * count for each, count in zip(losses, counts, strict=True)) / sum(counts)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in theirs.parameters()])
    [line] = figures(folder)
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert shapes == {(1, 47)}  # no padding


@pytest.mark.parametrize(
    "settings",
    [{"model": EXPERTS}, {"mixins": STATEFUL, "checkpoint_activations": True}],
    ids=["experts", "layer_state and recompute"],
)
def test_flattened_and_packed_runs_are_the_padded_run(settings):
    expected = padded_run(**settings)
    for name, changes in {"flat": {}, "packed": {"packing": True, "batch_size": 4}}.items():
        folder, shapes = run(name, **settings | changes)
        assert shapes == {(1, 47)}
        assert_same_run(folder, expected)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"mixins": STATEFUL}], ids=["plain", "layer_state"])
def test_a_compiled_run_on_packed_rows_is_the_padded_run(settings, graphs):
    sat.train(CHATS | settings | {"packing": True, "batch_size": 4, "compile": True, "save": "packed"})
    assert graphs
    assert_same_run(Path("packed"), padded_run(**settings))


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ({"mixins": {"smear": {"class": "Smear"}}}, (4, 12), "stay apart under 'smear'"),
        ({"mixins": {"smear": {"class": "Smear", "leaks": True}}}, (12, 9), "could not show .* under 'smear'"),
        ({"task": "forgets-documents"}, (12, 9), "ForgetsDocuments does not declare"),
    ],
    ids=["right", "leaks once it has trained", "task"],
)
def test_undeclared_code_is_tried_and_gets_unpacked_rows_if_it_fails(settings, shape, message, capsys):
    expected, shapes = run("default", **settings)
    assert shapes == {(12, 9)} and "trial" not in capsys.readouterr().err
    folder, shapes = run("packed", packing=True, batch_size=4, **settings)
    assert shapes == {shape} and re.search(message, capsys.readouterr().err)
    assert_same_run(folder, expected)


@pytest.mark.parametrize(
    ("mixin", "is_unpacked"),
    [
        ({"class": "CarelessShift", "distance": 32}, True),
        ({"class": "CarelessShift", "distance": 1, "only_in_training": True}, True),
        ({"class": "DropsInputs"}, False),
    ],
    ids=["far back", "only in training", "dropout"],
)
def test_the_trial_covers_a_whole_row_and_training_mode(mixin, is_unpacked):
    settings = {"model": MODEL | {"max_sequence_length": 48}, "seq_length": 48, "train_iters": 1}
    _, shapes = run("run", packing=True, batch_size=1, mixins={"own": mixin}, **settings)
    assert shapes == {(12, 9) if is_unpacked else (1, 47)}


def test_an_undeclared_collate_is_never_given_packed_rows():
    task = CollatesAlone(LanguageConfig(train_data="chats.jsonl", packing=True))
    task.open_data(tiny(vocab_size=1003))
    with pytest.raises(ConfigError, match="CollatesAlone has a collate of its own"):
        task.reached(0)


def test_a_pipeline_refuses_packed_data_that_it_would_have_to_unpack():
    task = ForgetsDocuments(LanguageConfig(train_data="chats.jsonl", packing=True, pipeline_parallel_size=2))
    task.open_data(tiny(vocab_size=1003))
    with pytest.raises(ConfigError, match=r"ForgetsDocuments does not declare .* packing"):
        task.reached(0)


def test_isolated_plain_text_has_the_loss_of_its_documents_alone():
    text = {"valid_data": write_ragged(Path("ragged.jsonl")), "train_iters": 1, "lr": 0}
    modes = {"alone": {"packing": False}, "isolated": {"isolate_documents": True}, "joined": {}}
    alone, isolated, joined = (figures(run(name, **text | modes[name])[0])[0]["val_loss"] for name in modes)
    assert isolated == pytest.approx(alone, rel=1e-6) and joined != pytest.approx(alone, rel=1e-4)
