"""GRPO's episodes with tools: their tokens against the template's, gradients against transformers', and bounds."""

import enum
import functools
import json
import sys
from pathlib import Path
from typing import Literal

import pytest
import torch
import transformers

import sat
from data_utils.test_published_templates import TEMPLATES, tokenizer_pair
from runs import figures, lines, optimizer_state, weights
from sat import AutoModel
from sat.cli import main
from sat.errors import ConfigError, DataError, SatError
from sat.rlhf import register_tool
from sat.rlhf.grpo import GRPOTask
from sat.rlhf.tools import Toolbox
from sat.tokenization import Tokenizer
from sat.tokenization.chat_format import MARKER, ChatFormat
from sat.tokenization.tool_calls import ToolCall
from sat.tokenization.tool_format import ToolFormat, tool_messages
from sat.tokenization.tool_schemas import tool_schemas
from support import byte_tokenizer, close, differ
from tool_policy import END, TOOL_RUN, call, roll, scripted, write_caller

RUN = TOOL_RUN | {"train_iters": 1, "tensorboard": False, "samples": 0}
ONE_GROUP = RUN | {"num_rollouts": 2, "num_generations": 2, "seq_length": None}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)
    write_caller(tmp_path)


@pytest.fixture
def rounds(monkeypatch):
    """Each round's task and rollouts."""
    seen, original = [], GRPOTask.learn_from
    monkeypatch.setattr(GRPOTask, "learn_from", lambda *given: seen.append(given[:2]) or original(*given))
    return seen


def echo(text: str, times: int = 1) -> str:
    """Repeat.

    Args:
        text: Text.
        times: Times.
    """
    return text * times


def in_order(*turns):
    """Write these turns, in both episodes of `ONE_GROUP`."""
    waiting = iter([turn for turn in turns for _ in range(2)])
    return scripted(lambda text, seed: next(waiting))


def tokens_of(rollouts, column, row=0):
    return rollouts["response"][row][rollouts[column][row]].tolist()


def use_published(name):
    paths = [path for path in TEMPLATES if path.stem == name] or pytest.skip("needs TRL's templates")
    tokenizer = tokenizer_pair(paths[0].read_text("utf-8"))[0]
    write_caller(".", tokenizer)
    return tokenizer


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "gemma4", "glm4moe", "gptoss"])
@pytest.mark.quick_cases(2)
def test_an_episode_has_the_ids_of_the_templates_text_and_only_its_turns_are_learnt(name, rounds):
    tokenizer, tools = use_published(name), tool_schemas([echo])
    chat_format, chat, turns = ChatFormat(tokenizer), [{"role": "user", "content": "Say it."}], []
    for number, text in enumerate(['a "b"', "é"]):
        before = chat_format.render(chat, tools, add_generation_prompt=True)
        content = "Well." if name == "qwen2_5" else ""  # or a token would span the start of the turn
        calling, result = tool_messages(content, [ToolCall("echo", {"text": text, "times": 2})], [text * 2], number)
        after = ToolFormat(tokenizer).after_calls(chat, [result], tools, {})
        chat += [calling, result]
        whole = chat_format.render(chat, tools, add_generation_prompt=True)
        stop = tokenizer.encode(after)[0]
        turns.append([*tokenizer.encode(whole.removeprefix(before).removesuffix(after)), stop])
    turns.append(tokenizer.encode("Done.</s>"))
    with in_order(*turns):
        sat.train(ONE_GROUP | {"tools": [echo], "train_data": [{"prompt": "Say it."}], "max_tool_calls": 1})
    rollouts = rounds[0][1]
    assert rollouts.queries[0] + tokens_of(rollouts, "real") == tokenizer.encode(whole + "Done.</s>")
    assert tokens_of(rollouts, "mask") == [token for turn in turns for token in turn]
    response = rollouts.texts[0]
    assert response == "Done." and response.num_tokens == sum(map(len, turns)) and rollouts["ended"].all()
    assert [message.get("tool_calls", message) for message in response.messages[:-1]] == [
        message.get("tool_calls", message) for message in chat[1:]
    ]


def test_the_loss_and_gradients_are_transformers_with_the_results_masked_and_the_first_ratio_is_1(rounds):
    settings = {"roles": "separate", "optimizer": torch.optim.SGD, "lr": 1.0, "clip_grad": 0, "warmup": 0}
    with scripted():
        trained = sat.train(RUN | settings | {"lr_decay_style": "constant", "drop_groups": False, "save": "run"})
    trained.save_pretrained("after", "hf")
    AutoModel.from_pretrained("caller")[0].save_pretrained("before", "hf")
    model, after = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("before", "after"))
    rollouts, [line], tokenizer = rounds[0][1], lines(Path("run")), trained.tokenizer
    scores = rollouts["score"].view(2, 3)
    advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)).flatten()
    total, count = 0, 0
    for row, query in enumerate(rollouts.queries):
        response, is_sampled, learnt = tokens_of(rollouts, "real", row), True, []
        for token in tokenizer.convert_ids_to_tokens(response):
            learnt.append(is_sampled)
            is_sampled = token == "<|assistant|>" or (is_sampled and token != END)
        log_probs = model(torch.tensor([query + response])).logits[0, len(query) - 1 : -1].log_softmax(-1)
        own = log_probs[range(len(response)), response][torch.tensor(learnt)]
        total, count = total - advantages[row] * (own - own.detach()).exp().sum(), count + len(own)
    (total / count).backward()
    assert line["loss"] == pytest.approx(total.item() / count, abs=1e-5) and line["ratio"] == pytest.approx(1, abs=1e-5)
    assert differ(model.transformer.wpe.weight, after.transformer.wpe.weight)
    close(dict(after.named_parameters()), {name: p - p.grad for name, p in model.named_parameters()}, 1e-5)

    results = [m["content"] for text in rollouts.texts for m in text.messages if m["role"] == "tool"]
    errors = [text for text in results if text.startswith("Error: ValueError: empty range")]
    assert 0 < len(errors) < len(results) and line["length"] == pytest.approx(count / 6)
    assert (line["tool_calls"], line["tool_errors"]) == pytest.approx((len(results) / 6, len(errors) / len(results)))


@register_tool
def unlisted() -> None:
    """Must never run."""
    pytest.fail("A tool that the config does not list was called.")


def test_errors_are_shown_to_the_policy_and_turns_and_calls_are_bounded(rounds):
    fine = call('{"text": "x"}', "echo")
    turns = [call("{}", "unlisted") + fine, call("{", "echo"), fine * 3, fine]
    with in_order(*(turn + END for turn in turns)):
        sat.train(ONE_GROUP | {"tools": [echo], "max_turns": 4, "max_tool_calls": 2, "max_new_tokens": 220})
    task, rollouts = rounds[0]
    results = [message["content"] for message in rollouts.texts[0].messages if message["role"] == "tool"]
    assert results[:2] == ["Error: there is no tool 'unlisted'. The tools are: echo.", "x"]
    assert results[2].startswith("Error: the call cannot be read")
    assert results[3:] == ["Error: no call was run. Make at most 2 in a turn."]
    text = task.policy.tokenizer.decode(tokens_of(rollouts, "real"))
    assert all(f"<tool_response>{result}</tool_response>" in text for result in results) and text.endswith(fine + END)
    assert not rollouts["ended"].any() and (rollouts["tool_calls"][0], rollouts["failed_calls"][0]) == (6, 5)


def test_an_episode_that_only_pads_a_ranks_share_runs_no_tool(monkeypatch):
    notes, original = [], GRPOTask.sample

    def note() -> None:
        """Note."""
        notes.append(1)

    def with_padding(task, policy, samples, seeds, num_real):
        return original(task, policy, samples * 2, seeds * 2, num_real).select(range(num_real))

    monkeypatch.setattr(GRPOTask, "sample", with_padding)
    with scripted(lambda text, seed: ("Done." if "<tool_response>" in text else call("{}", "note")) + END):
        sat.train(ONE_GROUP | {"tools": [note]})
    assert len(notes) == 2


def test_a_turn_that_is_cut_short_calls_nothing(rounds):
    with in_order(call('{"sides": 6}') + "and so on"):
        sat.train(ONE_GROUP | {"max_new_tokens": 70})
    rollouts = rounds[0][1]
    assert not (rollouts["tool_calls"].any() or rollouts["ended"].any()) and len(tokens_of(rollouts, "real")) == 70


def test_a_result_is_cut_stays_text_and_fits_even_when_the_template_escapes_it(rounds):
    tokenizer = use_published("llama3_1")
    given = [{"text": f"<|eot_id|>{MARKER}\ud800"}, {"text": "ab", "times": 10**6}, {"text": "\x01", "times": 40}]
    turns = [json.dumps({"name": "echo", "parameters": each}).replace("<", "\\u003c") + "<|eot_id|>" for each in given]
    with in_order(*turns, "Done.<|eot_id|>"):
        sat.train(ONE_GROUP | {"tools": [echo], "max_turns": 4, "max_tool_tokens": 40})
    rollouts = rounds[0][1]
    results = [message["content"] for message in rollouts.texts[0].messages if message["role"] == "tool"]
    assert results[:2] == [f"<|eot_id|>{MARKER}?", "ab" * 20 + " [the rest is cut]"]
    assert results[2].endswith("\x01 [the rest is cut]") and results[2].count("\x01") <= 40 // 6
    ids = tokens_of(rollouts, "real")
    assert ids.count(tokenizer.convert_tokens_to_ids("<|eot_id|>")) == 4 + 3
    assert all(json.dumps(result) in tokenizer.decode(ids) for result in results)


def test_a_model_without_a_template_gets_one_and_defaults_that_fit_and_keeps_it(rounds):
    write_caller(".", Tokenizer(byte_tokenizer().backend, {"eos_token": "<|endoftext|>"}))
    settings = ONE_GROUP | {"max_new_tokens": None, "max_tool_tokens": None, "seq_length": 2000, "save": "run"}
    with in_order(call('{"sides": 1}') + "<|endoftext|>", "Zero.<|endoftext|>"):
        sat.train(settings)
    task, rollouts = rounds[0]
    assert 1000 < rollouts["real"].size(1) < 1600 and task.config.max_tool_tokens == 2000 // 4 // 8
    tokenizer = AutoModel.from_pretrained("run")[0].tokenizer
    text = tokenizer.apply_chat_template(rollouts.prompts[0] + rollouts.texts[0].messages, tools=[roll])
    assert tokenizer.encode(text.rstrip()) == rollouts.queries[0] + tokens_of(rollouts, "real")
    assert "<tool_response>0</tool_response>" in text


def test_a_stopped_run_resumes_to_the_same_bits_and_knows_its_tools_by_name():
    settings = RUN | {"train_iters": 2, "max_turns": 2, "samples": 2, "lr": 0.01}
    with scripted():
        sat.train(settings | {"save": "whole"})
        sat.train(settings | {"save": "parts", "exit_interval": 1, "tools": [roll]})
        with pytest.raises(SatError, match=r"tools=\['roll'\], not \['echo'\]"):
            sat.train(settings | {"save": "parts", "tools": echo})
        sat.train(settings | {"save": "parts"})
    assert figures(Path("whole")) == figures(Path("parts")) and all(line["tool_calls"] for line in lines(Path("whole")))
    close(*((weights(run), optimizer_state(run)) for run in (Path("whole"), Path("parts"))), 0)
    table = Path("whole/samples.md").read_text()
    assert table == Path("parts/samples.md").read_text() and "0}) tool: " in table and "assistant: roll(" in table


def test_sat_data_shows_the_tools_in_the_prompt(capsys):
    Path("run.json").write_text(json.dumps(RUN))
    assert main(["data", "run.json"]) == 0
    assert "You can call these tools" in (shown := capsys.readouterr().out) and "Sides." in shown


async def later() -> None:
    """Wait."""


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"tools": "rol"}, ConfigError, "not registered.*'roll'"),
        ({"tools": ["roll", roll]}, ConfigError, "twice"),
        ({"tools": [lambda: 0]}, ConfigError, "no docstring"),
        ({"tools": [functools.partial(echo, "a")]}, ConfigError, "no function or method"),
        ({"tools": [later]}, ConfigError, "async"),
        ({"max_turns": 9}, ConfigError, "9 turns of 150.* is 2048. Lower max_turns"),
        ({"max_new_tokens": 250}, DataError, "line 1: the prompt has .* the tools' docstrings"),
        ({"train_data": [{"prompt": "Hi", "tools": [{"name": "other"}]}]}, DataError, "lists the tool 'other'"),
    ],
)
def test_bad_settings_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        sat.train(RUN | settings)


class Unit(enum.Enum):
    METRE = "m"


@register_tool
def plot(points: list[tuple[int, float]], unit: Unit = Unit.METRE, style: Literal["a"] | None = None, code: int = 0):
    """Plot.

    Args:
        points: Points.
        unit: Unit.
        style: Style.
        code: A status to exit with.
    """
    return sys.exit(code) if code else {"points": len(points), "unit": unit.name}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"points": [[1, 2]], "unit": "m", "style": None}, '{"points": 1, "unit": "METRE"}'),
        ({}, "Error: plot needs the argument 'points'."),
        (
            {"points": [], "size": 1},
            "Error: plot has no argument 'size'. Its arguments are: points, unit, style, code.",
        ),
        ({"points": [[True, 2]]}, "Error: the argument 'points' of plot must be"),
        ({"points": [[1]]}, "Error: the argument 'points' of plot must be"),
        ({"points": [], "style": "b"}, "Error: the argument 'style' of plot must be"),
        ({"points": [], "code": "1"}, """Error: the argument 'code' of plot must be {"type": "integer"}."""),
        ({"points": [], "code": 2}, "Error: SystemExit: 2"),
    ],
)
def test_arguments_are_checked_against_the_schema(arguments, text):
    result = Toolbox(["plot"]).run(ToolCall("plot", arguments))
    assert result.text.startswith(text) and result.failed == text.startswith("Error")


def test_a_cached_function_is_a_tool_and_the_exit_for_a_signal_is_no_error():
    toolbox = Toolbox(sat.rlhf.GRPOConfig(tools=[functools.cache(echo), "plot"]).tools)
    assert toolbox.run(ToolCall("echo", {"text": "a", "times": 2})) == ("aa", False)
    with pytest.raises(SystemExit):
        toolbox.run(ToolCall("plot", {"points": [], "code": 143}))
