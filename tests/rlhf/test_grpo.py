"""GRPO in one process: against TRL's trainer, against values worked out by hand, and against its own plain path."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
import transformers

import sat
from families import FAMILIES
from runs import Smear, as_version_1, figures, letters, lines, optimizer_state, weights
from sat import AutoModel, BaseMixin, non_conflict, tokenwise
from sat.cli import main
from sat.errors import ConfigError
from sat.model import fast_paths
from sat.model.mixins import LoraMixin, ValueHeadMixin
from sat.rlhf import maths
from sat.rlhf.episode_batches import episode_batch, response_log_probs, shared_prompt_batch
from sat.rlhf.grpo import GRPOTask
from sat.rlhf.reward_model import Scorer
from sat.training import dry_run, preview
from sat.training.config_files import read_config
from support import close, differ, gradients, python, randomize, tiny
from tool_policy import END, write_caller

RUN = {"task": "grpo", "model": "policy", "train_data": "prompts.txt", "reward": "letters", "max_new_tokens": 6}
RUN |= {"num_rollouts": 12, "num_generations": 4, "batch_size": 12, "train_iters": 2, "tensorboard": False}

pytestmark = pytest.mark.usefixtures("preference_files")


@pytest.fixture
def rounds(monkeypatch):
    """Each round's task and rollouts."""
    seen, original = [], GRPOTask.learn_from
    monkeypatch.setattr(GRPOTask, "learn_from", lambda *call: seen.append(call[:2]) or original(*call))
    return seen


class SteeringVector(BaseMixin):
    def __init__(self, width):
        super().__init__()
        self.vector = torch.nn.Parameter(torch.zeros(width))

    @tokenwise
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + self.vector


def test_the_formulas_give_values_worked_out_by_hand():
    rewards = torch.tensor([[1.0, 0, 0, 3], [0.1, 0.1, 0.1, 0.1]])
    centered = torch.tensor([[0.0, -1, -1, 2], [0, 0, 0, 0]])
    close(maths.group_advantages(rewards, "centered"), centered)
    close(maths.group_advantages(rewards, "normalized"), centered / (math.sqrt(6 / 3) + 1e-4))
    close(maths.group_advantages(rewards, "batch"), centered / (math.sqrt(7.62 / 7) + 1e-4))
    close(maths.group_advantages(rewards, "leave_one_out")[0], torch.tensor([1 - 3 / 3, -4 / 3, -4 / 3, 3 - 1 / 3]))
    assert maths.has_signal(rewards).tolist() == [True, False]

    mask, old = torch.tensor([[True, False, True], [True, False, False]]), torch.full((2, 3), -1.0)
    new = old + torch.tensor([[2.0, torch.nan, 0.125], [1.25, torch.inf, 1]]).log()
    close((maths.sequence_log_probs(new, old, mask) - old).exp()[mask], torch.tensor([0.5, 0.5, 1.25]))
    close(maths.kl_estimate(new, old, mask)[0], torch.tensor([0.5 + math.log(2) - 1, 0, 8 - math.log(8) - 1]))
    losses, clipped = maths.policy_loss(new, old, torch.tensor([[1.0, 1, -1], [2, 2, 2]]), mask, 0.2, 0.28)
    close(losses, torch.tensor([[-1.28, 0, 0.8], [-2.5, 0, 0]]))
    assert clipped.tolist() == [[True, False, True], [False, False, False]]
    for mean_over, expected in {"sequence": [-0.24, -2.5], "constant": [-0.048, -0.25], "none": [-0.48, -2.5]}.items():
        close(maths.episode_losses(losses.masked_fill(~mask, torch.nan), mask, mean_over, 10), torch.tensor(expected))


#: For each of our settings, those that make TRL's GRPOTrainer the same algorithm.
AS_IN_TRL = {
    "dapo": ({"drop_groups": False}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "grpo": ({"variant": "grpo", "kl_coef": 0.3}, {"loss_type": "grpo", "beta": 0.3}),
    "dr_grpo": ({"variant": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        {"variant": "gspo", "kl_coef": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
        | {"beta": 0.1},
    ),
    "batch": (
        {"advantages": "batch", "clip_range": 0.1, "drop_groups": False, "temperature": 0.7},
        {"loss_type": "dapo", "scale_rewards": "batch", "epsilon": 0.1, "temperature": 0.7},
    ),
}


@pytest.mark.parametrize("name", AS_IN_TRL)
@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("ignore")
def test_from_the_same_rollouts_the_losses_and_gradients_are_trls(name, rounds):
    """Under plain SGD a weight moves by its gradients. There are three updates, so that the later ones clip."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    ours, theirs = AS_IN_TRL[name]
    Path("prompts.txt").write_text("one\ntwo\nsix\n")  # of one length, since TRL numbers GPT-2's padding too
    settings = {"roles": "separate", "optimizer": torch.optim.SGD, "lr": 0.1, "lr_decay_style": "constant", "warmup": 0}
    settings |= {"clip_grad": 0, "grpo_epochs": 3, "train_iters": 1, "batch_size": 6, "gradient_accumulation_steps": 2}
    sat.train(RUN | settings | ours | {"save": "run"}).save_pretrained("after", "hf")
    rollouts, line = rounds[0][1], lines(Path("run"))[0]
    responses = [tokens[mask].tolist() for tokens, mask in zip(rollouts["response"], rollouts["mask"], strict=True)]
    assert len(set(map(len, responses))) > 1 and line["clip_fraction"] > 0

    AutoModel.from_pretrained("policy")[0].save_pretrained("before", "hf")
    config = {"per_device_train_batch_size": 12, "num_generations": 4, "num_iterations": 3, "max_steps": 3}
    config |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    config |= {"max_completion_length": 6, "bf16": False, "use_cpu": True, "report_to": "none", "logging_steps": 1}
    trainer = trl.GRPOTrainer(
        "before",
        lambda **_: rollouts["score"].tolist(),
        trl.GRPOConfig("trl", save_strategy="no", disable_dropout=True, **config, **theirs),
        datasets.Dataset.from_list([{"prompt": prompt} for prompt in rollouts.prompts[::4]]),
        rollout_func=lambda *_: {"prompt_ids": rollouts.queries, "completion_ids": responses, "logprobs": None},
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert line["loss"] == pytest.approx(sum(losses) / 3, abs=1e-4) and abs(line["loss"]) > 1e-4
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(f).state_dict() for f in ("before", "after"))
    assert differ(before["transformer.wpe.weight"], after["transformer.wpe.weight"])
    close(after, trainer.model.state_dict(), 1e-5)


def test_rloos_gradient_is_that_of_reinforce_with_the_others_mean_as_its_baseline(rounds):
    settings = {"variant": "rloo", "roles": "separate", "optimizer": torch.optim.SGD, "lr": 0.01, "clip_grad": 0}
    trained = sat.train(RUN | settings | {"train_iters": 1, "lr_decay_style": "constant", "warmup": 0})
    rollouts, model, total = rounds[0][1], AutoModel.from_pretrained("policy")[0], 0
    for row, query in enumerate(rollouts.queries):
        others = [rollouts["score"][other] for other in range(row // 4 * 4, row // 4 * 4 + 4) if other != row]
        response = rollouts["response"][row][rollouts["mask"][row]].tolist()
        log_probs = model(torch.tensor([query + response]))[0][0, len(query) - 1 : -1].log_softmax(-1)
        total -= (rollouts["score"][row] - sum(others) / 3) * log_probs[range(len(response)), response].sum() / 12
    total.backward()
    close(dict(trained.named_parameters()), {k: p - 0.01 * p.grad for k, p in model.named_parameters()}, 1e-6)


def test_the_first_ratio_is_1_there_is_no_reference_and_the_run_shows_its_groups(rounds):
    sat.train(RUN | {"save": "run", "split": "80,20", "samples": 3})
    (task, rollouts), first = rounds[0], lines(Path("run"))[0]
    assert task.extra_models == {} and task.shares_prompts and first["ratio"] == pytest.approx(1, abs=1e-5)
    assert [len(set(rollouts.prompts[row : row + 4])) for row in (0, 4, 8)] == [1, 1, 1]
    groups = rollouts["score"].view(3, 4)
    assert first["reward"] == pytest.approx(groups.mean()) and first["reward_std"] == pytest.approx(
        groups.std(1).mean()
    )
    assert {"no_signal", "length", "entropy", "val_reward"} <= first.keys() and "kl" not in first
    assert lines(Path("run"))[-1]["samples"] == 6


def test_dropped_groups_count_for_nothing_and_a_round_of_them_changes_nothing(capsys, rounds):
    def some_flat(prompts, responses):
        return [
            score * (prompt != prompts[4]) for prompt, score in zip(prompts, letters(prompts, responses), strict=True)
        ]

    settings = RUN | {"roles": "separate", "optimizer": torch.optim.SGD, "clip_grad": 0, "train_iters": 1, "samples": 0}
    sat.train(settings | {"save": "dropped"}, reward=some_flat)
    sat.train(settings | {"save": "kept", "drop_groups": False}, reward=some_flat)
    [dropped], [kept], mask = lines(Path("dropped")), lines(Path("kept")), rounds[0][1]["mask"]
    assert dropped["no_signal"] == kept["no_signal"] == pytest.approx(1 / 3)
    assert kept["grad_norm"] / dropped["grad_norm"] == pytest.approx(float(1 - mask[4:8].sum() / mask.sum()), rel=1e-4)

    idle = sat.train(RUN | {"roles": "separate", "train_iters": 6, "save": "idle"}, reward=lambda p, r: [1] * len(r))
    close(idle.state_dict(), AutoModel.from_pretrained("policy")[0].state_dict(), 0)
    assert [line["no_signal"] for line in lines(Path("idle"))] == [1] * 6
    assert capsys.readouterr().err.count("nothing is learnt") == 1


@pytest.mark.parametrize("steers", [False, True], ids=["lora", "steering"])
def test_a_lora_learns_and_so_does_one_vector(steers):
    model, settings = AutoModel.from_pretrained("policy")[0], {"task": "grpo", "train_data": "prompts.txt"}
    if steers:
        model.add_mixin("steer", SteeringVector(32))
    settings |= {"lr": 0.1 if steers else 0.02}  # a random model needs large steps
    sat.train(settings | {"max_new_tokens": 4, "train_iters": 12, "save": "run", "tensorboard": False}, model, letters)
    rewards = [line["reward"] for line in lines(Path("run"))]
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.1
    trained = {name.partition(".")[2][:5] for name, p in model.named_parameters() if p.requires_grad}
    assert trained == {"steer" if steers else "layer"}


def steered():
    model = AutoModel.from_pretrained("policy")[0]
    model.add_mixin("steer", SteeringVector(32))
    return model


ROUNDS = {"train_data": "prompts.txt", "max_new_tokens": 4, "num_rollouts": 4, "train_iters": 2, "tensorboard": False}
PPO = ROUNDS | {"task": "ppo", "reward": "letters"}
DISTILL = ROUNDS | {"task": "distill", "on_policy": True, "roles": "shared", "teacher": "teacher"}


@pytest.mark.parametrize("settings", [PPO, DISTILL], ids=["ppo", "distill"])
def test_the_other_on_policy_tasks_train_an_added_mixin_as_if_train_only_named_it(settings):
    randomize(AutoModel.from_pretrained("policy")[0], seed=5).save_pretrained("teacher")
    model = sat.train(settings, steered())
    assert model.mixins["steer"].vector.abs().max() > 0
    close(model.state_dict(), sat.train(settings | {"train_only": "steer"}, steered()).state_dict(), 0)


def test_a_version_1_run_of_ppo_goes_on_with_its_lora_beside_the_mixin_that_it_froze(monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setattr("sat.rlhf.roles.new_mixins", lambda model: [])
        whole = sat.train(PPO, steered())
        sat.train(PPO | {"save": "run", "exit_interval": 1}, steered())
    as_version_1(Path("run"))
    resumed = sat.train(PPO | {"save": "run"}, steered())
    assert "rlhf" in resumed.mixins
    close(resumed.state_dict(), whole.state_dict(), 0)


def test_a_mixin_that_came_with_the_checkpoint_or_a_side_head_does_not_take_the_loras_place():
    steered().save_pretrained("steered")
    model = AutoModel.from_pretrained("steered")[0]
    model.add_mixin("value", ValueHeadMixin(32))
    sat.train(RUN | {"model": None, "train_iters": 1}, model)
    assert "rlhf" in model.mixins and not model.mixins["steer"].vector.requires_grad


@pytest.mark.parametrize("reward", ["judge", ["letters", "judge"]])
def test_a_reward_models_rounding_is_no_signal_where_a_groups_responses_are_equal(reward, monkeypatch):
    def by_row(scorer, batch):
        scores = exact(scorer, batch)
        return scores + 1e-3 * torch.arange(len(scores))  # as large as in bf16

    exact = Scorer.__call__
    monkeypatch.setattr(Scorer, "__call__", by_row)
    sat.train(RUN | {"reward": reward, "temperature": 1e-5, "save": "equal"})
    sat.train(RUN | {"reward": reward, "save": "varied"})
    assert [line["no_signal"] for line in lines(Path("equal"))] == [1, 1]
    assert max(line["no_signal"] for line in lines(Path("varied"))) < 1


def test_a_dry_run_counts_what_trains_on_a_model_that_came_with_a_mixin():
    steered().save_pretrained("steered")
    settings = RUN | {"model": "steered", "train_iters": 1}
    planned = dry_run.Planner(read_config(settings, saves_by_default=False), 1).model
    assert trained_shapes(planned) == trained_shapes(sat.train(settings))


def test_an_adapter_that_lies_over_a_lora_trains_on_alone():
    model = AutoModel.from_pretrained("policy")[0]
    model.add_mixin("lora", LoraMixin(r=2))
    model.save_pretrained("first")
    model = AutoModel.from_pretrained("first")[0]
    model.add_mixin("upper", LoraMixin(r=3))
    model.save_mixin("upper", "second")
    model.train_only("upper")
    assert trained_shapes(sat.train(RUN | {"model": "second", "train_iters": 1})) == trained_shapes(model)


def trained_shapes(model):
    return {name: parameter.shape for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_kl_coef_cannot_leave_0_on_resuming_and_a_later_policy_is_never_shown_as_the_first():
    sat.train(RUN | {"save": "run", "samples": 0, "exit_interval": 1})
    with pytest.raises(ConfigError, match=r"kept no reference.*kl_coef"):
        sat.train(RUN | {"save": "run", "kl_coef": 0.1})
    sat.train(RUN | {"save": "run", "samples": 1})
    assert Path("run/samples.md").read_text().splitlines()[-1].split("|")[2:4] == ["  ", "  "]


def test_sat_data_needs_no_reward_since_python_may_pass_that(capsys):
    Path("run.json").write_text(json.dumps(RUN | {"reward": None}))
    assert main(["data", "run.json"]) == 0 and "30 prompts" in capsys.readouterr().out


@pytest.mark.parametrize(("source", "stops"), [("generated:arithmetic", True), ("generated", False)])
def test_generated_questions_are_chats_whose_answers_stop_at_the_end_of_the_turn(source, stops):
    write_caller(".")
    config = read_config(RUN | {"model": "caller", "train_data": source})
    task, tokenizer = preview.open_data(config)
    assert (tokenizer.convert_tokens_to_ids(END) in task.stop_tokens) == stops


def test_a_stopped_run_resumes_to_the_same_bits_and_samples(tmp_path):
    settings = RUN | {"train_iters": 4, "batch_size": 4, "kl_coef": 0, "samples": 2, "lr": 0.01}
    sat.train(settings | {"save": "whole"})
    for stop in (1, 3, None):
        sat.train(settings | {"save": "parts", "exit_interval": stop})
    assert figures(Path("whole")) == figures(Path("parts"))
    close(
        (weights(Path("whole")), optimizer_state(Path("whole"))),
        (weights(Path("parts")), optimizer_state(Path("parts"))),
        0,
    )
    assert (tmp_path / "whole/samples.md").read_text() == (tmp_path / "parts/samples.md").read_text()


KILLED_IN_ROUND_4 = """
import json, os, signal, sys
import sat, runs

class Kill(sat.training.Callback):
    def on_step_end(self, state):
        if state.step == 4:
            os.kill(os.getpid(), signal.SIGKILL)

sat.train(json.loads(sys.argv[1]), callbacks=[Kill()])
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits():
    settings = RUN | {"train_iters": 6, "batch_size": 4, "save_interval": 2, "lr": 0.01}
    assert python("-c", KILLED_IN_ROUND_4, json.dumps(settings | {"save": "killed"})).returncode == -9
    for name in ("killed", "whole"):
        sat.train(settings | {"save": name})
    assert figures(Path("killed")) == figures(Path("whole"))
    close(*((weights(Path(name)), optimizer_state(Path(name))) for name in ("killed", "whole")), 0)


def episodes(draw, vocabulary):
    """Groups of random episodes, in which some tokens, as a tool's are, were not sampled."""
    queries = []
    for _ in range(draw.randint(1, 3)):
        queries += [[draw.randrange(5, vocabulary) for _ in range(draw.choice([1, 9, 12]))]] * draw.randint(3, 5)
    real = torch.arange(4) < torch.randint(1, 5, (len(queries), 1))
    return queries, torch.randint(5, vocabulary, real.shape), real & (torch.arange(4) != 2), real


def check_shared_prompts(model, draw):
    parts = episodes(draw, 50)
    shared, mask = shared_prompt_batch(*parts, hidden_size=10**6), parts[2]
    if shared is None:
        return 0
    values = [response_log_probs(model, batch, 0.8)[mask] for batch in (shared, episode_batch(*parts))]
    close(*values, 1e-4)
    factors = torch.randn(len(values[0]))
    close(*(gradients(model, own @ factors) for own in values), 1e-3)
    return 1


def test_a_prompt_read_once_gives_the_values_and_gradients_of_one_read_for_each_response():
    model, draw = tiny(), random.Random(0)
    model.add_mixin("lora", LoraMixin(r=2))
    model.add_mixin("steer", SteeringVector(32))
    assert fast_paths.follows_any_mask(randomize(model))
    assert sum(check_shared_prompts(model, draw) for _ in range(12)) > 6
    model.add_mixin("smear", Smear())  # it keeps packed documents apart, but looks at its neighbours
    assert not fast_paths.follows_any_mask(model)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.quick_cases(6)
def test_each_family_shares_prompts_rightly_or_is_not_asked_to(name, published):
    model, draw = AutoModel.from_pretrained(published(name))[0], random.Random(1)
    is_decoder = model.predicts_tokens and not (model.part_names or model.config.is_decoder)
    if is_decoder and fast_paths.follows_any_mask(model):
        assert sum(check_shared_prompts(model, draw) for _ in range(3))
    else:
        assert name not in ("gpt2", "llama", "qwen3")


def test_a_mixin_that_looks_at_its_neighbours_trains_on_plain_rows(rounds):
    model = AutoModel.from_pretrained("policy")[0]
    model.add_mixin("smear", Smear())
    sat.train(RUN | {"model": None, "save": "run"}, model)
    assert not rounds[0][0].shares_prompts and lines(Path("run"))[0]["ratio"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_rollouts": 10}, "no multiple of num_generations"),
        ({"num_generations": 1}, "num_generations"),
        ({"reference_model": "policy"}, "kl_coef of 0"),
        ({"variant": "dapoo"}, "dapo"),
        ({"reward": None}, "needs a reward"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        sat.train(RUN | settings)


def test_generated_arithmetic_is_right_and_holds_out_whole_pairs():
    from sat.data_utils.generated_prompts import arithmetic

    def pairs(records):
        return {tuple(int(word.strip("?")) for word in r["question"].split() if word[0].isdigit()) for r in records}

    train, valid = arithmetic((0, 0.8)), arithmetic((0.8, 1))
    assert len(valid) > 200 and not pairs(train) & pairs(valid)
    for record in valid:
        [(a, b)], adds = pairs([record]), "+" in record["question"] or "add" in record["question"]
        assert json.loads(record["answer"]) == (a + b if adds else a - b)
