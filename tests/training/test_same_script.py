"""Running a script again resumes its run, seeded or not, and a script for another model is refused."""

import argparse
import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import sat
from runs import BASE
from sat.cli import main
from sat.errors import ConfigError
from sat.model import GPT2Model
from support import byte_tokenizer, same_weights, tiny, tiny_args

RUN = BASE | {"model": None, "train_iters": 3, "save": "run"}
HALF = RUN | {"exit_interval": 2}
WHOLE = RUN | {"save": None}
SEED = r"seed the script, or pass from_pretrained\(run\)"


class Scaling(sat.BaseMixin):
    def factor(self, words):
        return 1

    @sat.non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        words = old_impl(input_ids, **kw_args)
        return words * self.factor(words)


class Holder(Scaling):
    def __init__(self, given=None):
        super().__init__()
        self.given, self.setting = given, 1.0

    def factor(self, words):
        return getattr(self.given, "alpha", 1) * getattr(self, "undeclared", 1)


class Counter(Scaling):
    calls = 0

    def factor(self, words):
        self.calls += 1
        return 1 + self.calls


class LazyCounter(Scaling):
    def factor(self, words):
        self.calls = getattr(self, "calls", 0) + 1
        return 1 + self.calls


class Countdown(Scaling):
    def __init__(self):
        super().__init__()
        self.left, self._callback = 0, None

    def factor(self, words):
        factor, self.left = 1 + self.left, max(0, self.left - 1)
        return factor


class History(Scaling):
    def __init__(self):
        super().__init__()
        self.lengths = []

    def factor(self, words):
        self.lengths.append(words.size(1))
        return 1 + len(self.lengths)


class Drawn(Scaling):
    def __init__(self):
        super().__init__()
        self.gains = torch.rand(32)

    def factor(self, words):
        return self.gains


class SoftPrompt(sat.BaseMixin):
    def __init__(self, start):
        super().__init__()
        self.prompt, self.gate, self.norm = nn.Parameter(start.clone()), nn.Linear(32, 1), nn.LayerNorm(32)


class Logging(sat.BaseMixin):
    def __init__(self, log_file):
        super().__init__()
        self.log_file = log_file


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)


def load(name):
    return sat.AutoModel.from_pretrained(name)[0]


def having(mixin, **attributes):
    model = tiny()
    model.add_mixin("own", mixin)
    for name, value in attributes.items():
        setattr(mixin, name, value)
    return model


def used(model):
    model(torch.randint(90, (1, 4)))
    return model


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (argparse.Namespace(alpha=1), argparse.Namespace(alpha=64)),
        (torch.sin, torch.cos),
        (functools.partial(torch.pow, exponent=2), functools.partial(torch.pow, exponent=3)),
        (nn.ReLU(), nn.Tanh()),
    ],
    ids=["namespace", "function", "partial", "object"],
)
@pytest.mark.filterwarnings("ignore:.*record")
def test_an_argument_that_is_no_scalar_counts(first, second):
    sat.train(HALF, having(Holder(first)))
    with pytest.raises(ConfigError, match=r"given\S* of the mixin 'own' was"):
        sat.train(RUN, having(Holder(second)))
    sat.train(RUN, having(Holder(first)))


def test_a_flag_that_the_mixin_does_not_read_does_not_count():
    sat.train(HALF, having(Holder(argparse.Namespace(alpha=2, started="monday"))))
    sat.train(RUN, having(Holder(argparse.Namespace(alpha=2, started="tuesday"))))
    assert Path("run/latest").read_text() == "3"


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("setting", [2.0], [128.0]),
        ("setting", torch.tensor([2.0]), torch.tensor([128.0])),
        ("setting", 1.0, None),
        ("setting", torch.sin, torch.cos),
        ("undeclared", 2, 3),
    ],
    ids=["list", "tensor", "none", "function", "undeclared"],
)
@pytest.mark.filterwarnings("ignore:.*record")
def test_an_attribute_that_is_no_scalar_counts_and_is_named(name, first, second):
    model = sat.train(HALF, having(Holder(), **{name: first}))
    setattr(model.get_mixin("own"), name, second)
    for other in (having(Holder(), **{name: second}), model):
        with pytest.raises(ConfigError, match=f"another value of mixins.own.{name}"):
            sat.train(RUN, other)
    resumed = sat.train(RUN, having(Holder(), **{name: first}))
    assert repr(getattr(resumed.get_mixin("own"), name)) == repr(first)


@pytest.mark.parametrize("again", ["script", "warmed script", "used object", "used step"])
@pytest.mark.parametrize("cls", [Counter, LazyCounter, Countdown])
@pytest.mark.quick_cases(5)
def test_what_a_hook_assigns_takes_the_steps_value(cls, again):
    def script():
        return having(cls(), left=2) if cls is Countdown else having(cls())

    model = sat.train(HALF, script())
    model = script() if "script" in again else model if again == "used object" else load("run")
    same_weights(sat.train(RUN, model if again == "script" else used(model)), sat.train(WHOLE, script()))


def test_a_list_that_a_hook_grows_takes_the_steps_value():
    model = used(sat.train(HALF, having(History())))
    same_weights(sat.train(RUN, model), sat.train(WHOLE, having(History())))


def test_what_no_checkpoint_holds_stays_as_the_script_set_it():
    sat.train(HALF, having(Countdown(), left=2, _callback=print))
    assert sat.train(RUN, having(Countdown(), left=2, _callback=print)).get_mixin("own")._callback is print


def test_a_tensor_that_a_constructor_draws_takes_the_runs_value():
    torch.manual_seed(0)
    whole = sat.train(WHOLE, having(Drawn()))
    torch.manual_seed(0)
    sat.train(HALF, having(Drawn()))
    same_weights(sat.train(RUN, having(Drawn())), whole)


def with_own_layer():
    model = GPT2Model(tiny_args())
    model.transformer.head = nn.Linear(32, 2)
    return model


def with_own_constants():
    model = GPT2Model(tiny_args())
    model.add_mixin("own", SoftPrompt(torch.zeros(4, 32)))
    for parameter in model.parameters():
        if parameter.shape == (32,):
            nn.init.constant_(parameter, 0.1)
    return model


def with_soft_prompt():
    return having(SoftPrompt(torch.randn(4, 32)))


@pytest.mark.parametrize("script", [with_own_layer, with_own_constants, with_soft_prompt])
@pytest.mark.filterwarnings("ignore:.*record")
def test_a_script_without_a_seed_resumes_whatever_its_way_to_initialise(script):
    torch.manual_seed(1)
    whole = sat.train(WHOLE, script())
    torch.manual_seed(1)
    sat.train(HALF, script())
    torch.manual_seed(2)
    same_weights(sat.train(RUN, script()), whole)


def test_rows_drawn_into_a_loaded_tensor_are_refused_with_two_ways_to_go_on():
    def script(seed):
        model = load("base")
        torch.manual_seed(seed)
        model.transformer.word_embeddings.weight.data[-2:].normal_()
        return model

    tiny().save_pretrained("base")
    sat.train(RUN | {"exit_interval": 1}, script(1))
    with pytest.raises(ConfigError, match=SEED):
        sat.train(RUN, script(2))
    sat.train(HALF, script(1))
    same_weights(sat.train(RUN, load("run")), sat.train(WHOLE, script(1)))


def test_an_argument_that_is_transient_does_not_count(monkeypatch):
    sat.train(HALF, having(Logging("monday.log")))
    with pytest.raises(ConfigError, match=r"log_file.*`transient`"):
        sat.train(RUN, having(Logging("tuesday.log")))
    monkeypatch.setattr(Logging, "transient", ("log_file",), raising=False)
    assert sat.train(RUN, having(Logging("tuesday.log"))).get_mixin("own").log_file == "tuesday.log"


def test_a_base_may_move_and_then_be_deleted():
    tiny().save_pretrained("base")
    whole = sat.train(WHOLE | {"model": "base"})
    sat.train(RUN | {"model": "base", "exit_interval": 1})
    Path("base").rename("moved")
    sat.train(HALF | {"model": "moved"})
    shutil.rmtree("moved")
    same_weights(sat.train(RUN | {"model": "moved"}), whole)


@pytest.mark.slow
def test_a_command_without_save_takes_the_next_folder_for_edited_data():
    model = tiny(vocab_size=257)
    model.tokenizer = byte_tokenizer()
    model.save_pretrained("base")
    Path("c.json").write_text(json.dumps(BASE | {"model": "base", "train_data": "notes.txt", "exit_interval": 1}))
    for text in ("one ", "two ", "two ", "three ", "one ", "one "):
        Path("notes.txt").write_text(text * 50)
        assert not main(["train", "c.json"])
    first, *others = sorted(Path("runs").iterdir())
    assert [folder.name for folder in others] == [f"{first.name}-2", f"{first.name}-3"]
    assert [(folder / "latest").read_text() for folder in (first, *others)] == ["3", "2", "1"]
    assert main(["train", "c.json", f"save={others[0]}"])
