"""Rewards that read the data's columns, several rewards at once, and those that sat ships."""

import csv
import datetime
import json
from fractions import Fraction
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import sat
from runs import letters, lines
from sat import AutoModel
from sat.errors import ConfigError, DataError, TrainingError
from sat.rlhf import exact_match, length_penalty, matches_pattern, numeric_match
from sat.rlhf.reward_functions import Response
from tool_policy import write_caller

RUN = {"model": "policy", "train_data": "rows.jsonl", "max_new_tokens": 4, "num_rollouts": 8, "batch_size": 8}
RUN |= {"train_iters": 2, "samples": 0, "tensorboard": False}
TASKS = {"grpo": RUN | {"task": "grpo", "num_generations": 2}, "ppo": RUN | {"task": "ppo"}}
ROWS = [{"prompt": f"p{n}", "Gold Answer": f"a{n}", "level": str(n % 3)} for n in range(12)]
both_tasks = pytest.mark.parametrize("run", TASKS.values(), ids=TASKS)


@pytest.fixture(autouse=True)
def _files(preference_files):
    write_rows(ROWS)


def write_rows(rows):
    with open("rows.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


@both_tasks
@pytest.mark.parametrize("source", ["rows.jsonl", "rows.csv", "rows.parquet", ROWS], ids=["jsonl", "csv", "pq", "list"])
def test_a_reward_gets_the_columns_that_it_names(run, source):
    pq.write_table(pa.Table.from_pylist(ROWS), "rows.parquet")
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([ROWS[0], *(row.values() for row in ROWS)])
    seen = []

    def reward(prompts, responses, gold_answer, *, level=None, absent=7, bound=0):
        seen.extend(zip(prompts, gold_answer, level, strict=True))
        assert (absent, bound) == (7, 1)
        return letters(prompts, responses)

    sat.train(run | {"train_data": source}, reward=partial(reward, bound=1))
    assert len(seen) == 16 and set(seen) <= {tuple(row.values()) for row in ROWS}


def test_keywords_get_every_column_and_a_row_without_one_gives_none():
    write_rows([row | ({"tests": [1, {"a": 2}]} if row["level"] == "0" else {}) for row in ROWS])
    seen = []

    def reward(prompts, responses, **columns):
        seen.extend(dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        return letters(prompts, responses)

    sat.train(TASKS["ppo"] | {"reward_columns": {"style": "short"}}, reward=reward)
    assert {"prompt", "gold answer", "level", "tests", "style"} == seen[0].keys()
    assert {(row["level"] == "0", str(row["tests"])) for row in seen} == {(True, "[1, {'a': 2}]"), (False, "None")}


class Judge(torch.nn.Module):
    keywords = ("level",)  # its own affair, unlike those of a partial

    def forward(self, prompts, responses, level):
        return list(map(int, level))


def decorated(*args, **kwargs):
    """What a decorator without `functools.wraps` makes of a function that takes no columns."""
    return letters(*args, **kwargs)


def test_a_module_a_method_and_a_wrapper_get_only_the_columns_that_they_can_take():
    def singular(prompt, response, **columns):
        return list(map(int, columns["level"]))

    sat.train(TASKS["ppo"] | {"train_iters": 1, "save": "run"}, reward=[Judge(), Judge().forward, singular, decorated])
    [line] = lines(Path("run"))
    assert line["reward/Judge"] == line["reward/forward"] == line["reward/singular"] > 0 < line["reward/decorated"]
    with pytest.raises(ConfigError, match=r"the class Judge.*Judge\(\)"):
        sat.train(TASKS["ppo"], reward=Judge)


def test_a_reward_that_changes_its_arguments_changes_nothing_for_other_episodes_and_rewards():
    write_caller(".")
    rows, seen = [{"messages": [{"role": "user", "content": "Hi"}], "tests": [1, 2]}], []

    def reward(prompts, responses, tests, shared):
        for prompt, response, own, constant in zip(prompts, responses, tests, shared, strict=True):
            prompt.append(response.messages.pop())
            seen.append((len(prompt), own.pop(), constant.pop()))
        return [0] * len(responses)

    settings = {"model": "caller", "train_data": rows, "reward_columns": {"shared": [3]}}
    sat.train(TASKS["grpo"] | settings, reward=[reward, reward])
    assert seen == [(2, 2, 3)] * 32


@pytest.mark.parametrize("value", [Fraction(1, 2), [{1, 2}]], ids=["fraction", "set"])
def test_a_value_that_json_lacks_is_refused_if_a_reward_takes_it(value):
    rows = [{"prompt": "a", "answer": value, "day": datetime.date(2020, 1, 2)}]
    with pytest.raises(DataError, match=r"row 0.*'answer' holds a (Fraction|set)"):
        sat.train(TASKS["grpo"] | {"train_data": rows, "reward": "exact_match"})
    seen = []
    sat.train(TASKS["grpo"] | {"train_data": rows}, reward=lambda p, r, day: seen.extend(day) or letters(p, r))
    assert set(seen) == {"2020-01-02"}


@both_tasks
def test_several_rewards_are_summed_by_their_weights_and_each_is_logged(run):
    settings = {"reward": ["letters", "judge", "matches_pattern", "length_penalty"], "reward_weights": [1, -2, 3, 10]}
    sat.train(run | settings | {"reward_columns": {"pattern": "[a-m]"}, "split": "2,1", "save": "run"})
    for line in lines(Path("run")):
        for prefix in ("", "val_"):
            parts = [line[f"{prefix}reward/{name}"] for name in settings["reward"]]
            assert line[f"{prefix}reward"] == pytest.approx(
                parts[0] - 2 * parts[1] + 3 * parts[2] + 10 * parts[3], 1e-4
            )
        assert line["reward/length_penalty"] == pytest.approx(-line["length"] / 100)
    sat.train(run | {"save": "lambdas"}, reward=[lambda p, r: [1] * len(r), lambda p, r: [2] * len(r)])
    assert [lines(Path("lambdas"))[0][name] for name in ("reward", "reward/lambda", "reward/lambda_2")] == [3, 1, 2]


@both_tasks
@pytest.mark.parametrize("bad", ["none", "nan"])
def test_a_failing_reward_names_its_row_and_the_run_resumes_once_that_is_corrected(run, bad):
    def by_level(prompts, responses, level):
        return [float(own) + len(response) for own, response in zip(level, responses, strict=True)]

    settings = run | {"shuffle": False, "train_iters": 3, "save": "run"}
    write_rows([row | ({"level": bad} if row["prompt"] == "p10" else {}) for row in ROWS])
    with pytest.raises(TrainingError, match=r"(?s)by_level.*'p10' and .* \(rows.jsonl, line 11\)"):
        sat.train(settings, reward=[letters, by_level])
    assert (
        0 < len(lines(Path("run"))) < 3
        and AutoModel.from_pretrained("run")[0].generate("p", max_new_tokens=1) is not None
    )
    write_rows(ROWS)
    sat.train(settings, reward=[letters, by_level])
    assert [line["step"] for line in lines(Path("run"))] == [1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": "exact_match"}, "takes 'answer', but rows.jsonl has no such column, only: .*gold answer"),
        ({"reward": "exact_match", "train_data": "prompts.txt"}, "no such column"),
        ({"reward": "letters", "reward_weights": [1, 2]}, "2 numbers for 1 rewards"),
        ({"reward": "letters", "reward_columns": {"patern": "a"}}, "patern.*which no reward takes"),
        ({"reward": ["letters", "numeric_mtch"]}, "numeric_match"),
        ({"reward": [letters]}, "Pass a function"),
    ],
)
def test_rewards_that_cannot_work_are_refused_before_the_first_step(settings, message):
    with pytest.raises(ConfigError, match=message):
        sat.train(TASKS["grpo"] | settings)


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("12 + 30 = 42.", "42", True),
        ("It is 42, or 43", 42, False),
        ("It is 142", "42", False),
        ("42.5", "42", False),
        ("$1,200.50", 1200.5, True),
        ("1,2,3", 3, True),
        ("50-8", "8", True),
        ("x = -8", "8", False),
        ("x = \N{MINUS SIGN}8", -8, True),
        ("3/4", "0.75", True),
        ("about .5", "1/2", True),
        ("1/0", "1", False),
        ("1200.5", "1.2005E+03", True),
        ("It is 2.5e-1.", 0.25, True),
        ("1e999999999", "1", False),
        ("a loss of -$5", -5, True),
        ("5", "\\boxed{5}", True),
        ("72", "She sold 48/2 = 24.\n#### 72", True),
        ("7", [6, "7"], True),
        ("no idea", "0", False),
        ("9" * 10_000, "9", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_numeric_match(response, answer, expected):
    assert numeric_match([""], [response], [answer]) == [expected]


@pytest.mark.parametrize("answer", ["0,25", "1 200", "1.200.000", "(7)", "7-", "#DIV/0!", "\\frac{3}{4}", "2^10"])
def test_an_answer_whose_last_digits_are_not_its_value_is_refused(answer):
    with pytest.raises(ValueError, match="no plain number"):
        numeric_match([""], ["7"], [answer])


def test_the_other_common_rewards():
    responses = [Response.of(text, tokens) for text, tokens in ((" New  york.\n", 3), ("New York or Paris", 30))]
    assert exact_match([], responses, ["New York", "New York"]) == [True, False]
    assert exact_match([], ["5", "b"], [5, ["a", "B"]]) == [True, True]
    assert matches_pattern([], responses, r"york\..$") == [True, False]
    assert length_penalty([], responses, 10) == pytest.approx([0, -0.2])
    assert length_penalty([], responses, ["", "10.0"]) == pytest.approx([-0.03, -0.2])
    assert exact_match([], ["Zo\N{LATIN SMALL LETTER E WITH DIAERESIS}"], ["Zoe\N{COMBINING DIAERESIS}"]) == [True]
    for reward in (exact_match, numeric_match, matches_pattern):
        for value in (None, "", [] if reward is matches_pattern else " "):
            with pytest.raises(ValueError, match="is missing"):
                reward([""], [""], [value])
    with pytest.raises(ValueError, match="the answer"):
        numeric_match([""], ["7"], ["seven"])
