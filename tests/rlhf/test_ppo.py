"""PPO in one process, compared with a plain loop on transformers, and known pitfalls of PPO."""

import copy
import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import sat
from runs import figures, letters, lines, optimizer_state, weights, write_ragged
from sat import AutoModel, BaseMixin, non_conflict
from sat.cli.runner import main
from sat.data_utils import Stream, collate, language_samples
from sat.errors import ConfigError, DataError, SatWarning, TrainingError
from sat.model import BertModel
from sat.model.mixins import LoraMixin
from sat.rlhf import score
from sat.rlhf.ppo import PPOTask
from sat.training.optim import make_optimizer
from support import Operations, byte_tokenizer, close, differ, ids, randomize, tiny

RUN = {"task": "ppo", "model": "policy", "train_data": "prompts.txt", "reward": "letters", "max_new_tokens": 6}
RUN |= {"num_rollouts": 8, "batch_size": 8, "train_iters": 2, "samples": 0, "tensorboard": False}

pytestmark = pytest.mark.usefixtures("preference_files")


@pytest.fixture
def rounds(monkeypatch):
    """Each round's task and rollouts."""
    seen, original = [], PPOTask.minibatches
    monkeypatch.setattr(PPOTask, "minibatches", lambda *call: seen.append(call[:2]) or original(*call))
    return seen


def load(name="policy", **options):
    return AutoModel.from_pretrained(name, **options)[0]


@pytest.mark.parametrize("options", [{}, {"whiten_rewards": True, "whiten_advantages": False, "ptx_coef": 0.3}])
def test_the_updates_are_those_of_a_plain_loop_on_transformers(options, rounds, tmp_path):
    """It takes only the sampled tokens from our run, and reads each episode alone, with no padding."""
    settings = {"roles": "separate", "temperature": 0.7, "kl_coef": 0.2, "gamma": 0.9, "gae_lambda": 0.8, "lr": 3e-3}
    settings |= {"batch_size": 3, "gradient_accumulation_steps": 3, "chunk_size": 5, "ppo_epochs": 3, "clip_grad": 0}
    settings |= {
        "clip_range": 0.1,
        "value_clip_range": 0.02,
        "value_coef": 0.5,
        "missing_eos_score": -1,
        "adam_eps": 1e-3,
    }
    settings |= {"ptx_data": write_ragged(tmp_path / "ptx.jsonl"), "text_length": 9} if options else {}
    ours = sat.train(RUN | settings | options | {"lr_decay_style": "constant", "save": "run"})
    load().save_pretrained("hf", "hf")
    policy = transformers.GPT2LMHeadModel.from_pretrained("hf")
    reference, critic, head = copy.deepcopy(policy), copy.deepcopy(policy.transformer), torch.nn.Linear(32, 1)
    torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters(), *head.parameters()], 3e-3, eps=1e-3)
    if options:
        text = Stream(
            [language_samples(settings["ptx_data"], seq_length=9, vocab_size=1003, eos_token_id=256)], seed=1234
        )

    def read(model, episodes):
        rows = [(model(torch.tensor([q + r]))[0][0, len(q) - 1 : -1], r) for q, r in episodes]
        if model is critic:
            return torch.cat([head(states)[:, 0] for states, _ in rows])
        return torch.cat([(logits / 0.7).log_softmax(-1)[range(len(r)), r] for logits, r in rows])

    for number, ((_, store), line) in enumerate(zip(rounds, lines(tmp_path / "run"), strict=True)):
        rows = store["response"].tolist()
        rows = [row[: next((i + 1 for i, token in enumerate(row) if 256 <= token < 400), None)] for row in rows]
        episodes, ends = list(zip(store.queries, rows, strict=True)), np.cumsum([len(row) for row in rows])
        scores = letters(store.prompts, [ours.tokenizer.decode(row, skip_special_tokens=True) for row in rows])
        scores = [value if 256 <= row[-1] < 400 else -1 for value, row in zip(scores, rows, strict=True)]
        with torch.no_grad():
            old, before, values = (read(model, episodes) for model in (policy, reference, critic))
        rewards = -0.2 * (old - before)
        rewards[ends - 1] += torch.tensor(scores)
        close(store["rewards"][store["mask"]], rewards, 1e-4)
        if options:
            rewards = (rewards - rewards.mean()) / rewards.std(correction=0) + rewards.mean()
        advantages = rewards - values
        for t in reversed(range(len(old))):
            if t + 1 not in ends:
                advantages[t] += 0.9 * values[t + 1] + 0.9 * 0.8 * advantages[t + 1]
        returns, clipped = advantages + values, []
        advantages = advantages if options else (advantages - advantages.mean()) / advantages.std(correction=0)
        for epoch in range(3):
            ratio, now = (read(policy, episodes) - old).exp(), read(critic, episodes)
            gains = torch.stack([ratio * advantages, ratio.clamp(0.9, 1.1) * advantages])
            errors = torch.stack([now - returns, values + (now - values).clamp(-0.02, 0.02) - returns]).square()
            loss = -gains.min(0).values.mean() + 0.25 * errors.max(0).values.mean()
            if options:
                first = (3 * number + epoch) * 6
                loss = loss + 0.3 * policy(**collate([text[at] for at in range(first, first + 6)], 0)).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            clipped.append((gains[1] < gains[0]).float().mean().item())
        expected = {"reward": np.mean(scores), "kl": (old - before).sum().item() / 8, "length": len(old) / 8}
        expected |= {"clip_fraction": np.mean(clipped)}
        assert {key: line[key] for key in expected} == pytest.approx(expected, abs=1e-4) and 0 < line["ended"] < 1
    assert max(clipped) > 0 and differ(policy(ids()).logits, reference(ids()).logits)
    close(ours(ids())[0], policy(ids()).logits, 5e-4)


@pytest.mark.parametrize(
    "roles", [{}, {"critic": "policy"}, {"top_layers": 1, "lr": 1e-2}, {"roles": "separate", "lr": 3e-3}], ids=str
)
@pytest.mark.quick_cases(1)
def test_each_kind_of_roles_learns_and_opens_as_the_policy(roles, tmp_path):
    def low(prompts, responses):
        return [sum(char < "P" for char in response) for response in responses]

    policy = tiny(vocab_size=128, eos_token_id=1)
    policy.tokenizer = byte_tokenizer()
    settings = {"num_rollouts": 32, "batch_size": 32, "train_iters": 10, "lr": 1e-2, "max_new_tokens": 3, "save": "run"}
    model = sat.train(RUN | settings | roles, policy, low)
    rewards = [line["reward"] for line in lines(tmp_path / "run")]
    assert np.mean(rewards[-3:]) > rewards[0] + 0.6
    close(load("run")(ids())[0], model(ids())[0])


@pytest.mark.parametrize("roles", [{}, {"critic_model": "judge"}, {"top_layers": 1}, {"roles": "separate"}], ids=str)
@pytest.mark.quick_cases(2)
def test_shared_roles_hold_one_copy_and_fixed_ones_never_move(roles, rounds):
    policy = sat.train(RUN | roles | {"reward": "judge", "lr": 1e-2})
    (task, store), start = rounds[0], load()
    models = {"policy": policy} | task.extra_models
    firsts, lasts = (
        {m.transformer.layers[i].input_layernorm.weight.data_ptr() for m in models.values()} for i in (0, 3)
    )
    assert (len(firsts), len(lasts)) == {"roles": (4, 4), "top_layers": (1, 4)}.get(next(iter(roles), ""), (1, 1))
    close(models["reference"](ids())[0], start(ids())[0])
    close(store["score"], torch.tensor(score(load("judge"), store.prompts, store.texts)))
    close(score(models["reward"], ["a"], ["b"]), score(load("judge"), ["a"], ["b"]))
    assert differ(policy(ids())[0], start(ids())[0]) and bool(store["values"].any()) == ("critic_model" in roles)


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True, "initial_loss_scale": 8}], ids=str)
def test_the_first_ratio_is_one_with_dropout_and_recompute_stays_on(precision, tmp_path):
    class Count(BaseMixin):
        @non_conflict
        def mlp_forward(self, hidden_states, old_impl, **kw_args):
            passes.append(torch.is_grad_enabled())
            return old_impl(hidden_states, **kw_args)

    model, passes = load(overwrite_args={"hidden_dropout": 0.1, "attention_dropout": 0.1}), []
    model.add_mixin("lora", LoraMixin(lora_dropout=0.1))
    randomize(model.train_only("lora"), trainable_only=True).add_mixin("count", Count())
    settings = {"ppo_epochs": 1, "train_iters": 1, "temperature": 0.7, "checkpoint_activations": True, "save": "run"}
    sat.train(RUN | settings | precision, model.train())
    [line] = lines(tmp_path / "run")
    assert (line["ratio"], line["clip_fraction"], line["kl"]) == pytest.approx((1, 0, 0), abs=1e-5)
    assert sum(passes) == 4 * 2 * 2 and "rlhf" not in model.mixins  # layers, in policy and critic, twice
    sat.train(RUN | settings | precision | {"dropout": True, "save": "noisy"}, model)
    assert lines(tmp_path / "noisy")[0]["clip_fraction"] > 0


def test_a_constant_reward_does_not_drive_the_kl_below_zero(tmp_path):
    sat.train(
        RUN
        | {
            "train_iters": 30,
            "num_rollouts": 32,
            "batch_size": 32,
            "max_new_tokens": 2,
            "ppo_epochs": 1,
            "save": "run",
        },
        reward=lambda p, r: [1] * len(r),
    )
    kls = [line["kl"] for line in lines(tmp_path / "run")]
    assert abs(kls[0]) < 1e-5 and np.mean(kls[10:]) > -0.01


def test_only_a_sampling_step_has_logits_for_every_row():
    with Operations() as operations:
        sat.train(RUN | {"num_rollouts": 32, "batch_size": 32, "train_iters": 1, "temperature": 0.7})
    rows = [
        shape.numel() // 1003
        for name, shapes, _ in operations.seen
        for shape in shapes
        if shape[-1:] == (1003,) and "mm" in name
    ]
    assert 32 in rows and max(rows) <= 32 * 6 / 4


@pytest.mark.parametrize(
    "roles", [{}, {"roles": "separate"}, {"top_layers": 2, "critic": "policy", "fp16": True}], ids=str
)
@pytest.mark.quick_cases(1)
def test_a_run_resumes_bit_for_bit_with_its_controller(roles, tmp_path):
    settings = RUN | roles | {"train_iters": 4, "kl_target": 0.001, "kl_horizon": 8, "batch_size": 3, "lr": 1e-2}
    settings |= {"ptx_data": write_ragged(tmp_path / "ptx.jsonl"), "split": "3,1", "eval_interval": 2, "samples": 2}
    sat.train(settings | {"save": "whole"})
    model = load() if roles else None  # a given model has changed by the time that it is given again
    for stop in (1, 3, None):
        sat.train(settings | {"save": "parts", "exit_interval": stop}, model)
    whole, parts = ([read(tmp_path / name) for read in (weights, optimizer_state)] for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    assert figures(tmp_path / "parts") == figures(tmp_path / "whole")
    assert (tmp_path / "parts/samples.md").read_text() == (tmp_path / "whole/samples.md").read_text()
    coefs = [line["kl_coef"] for line in lines(tmp_path / "whole")]
    assert coefs[:2] == pytest.approx([0.05, 0.04]) and len(set(coefs)) > 2


def test_chunks_and_micro_batches_change_nothing(tmp_path):
    sat.train(RUN | {"save": "whole"})
    sat.train(RUN | {"chunk_size": 3, "batch_size": 2, "gradient_accumulation_steps": 4, "save": "parts"})
    close(weights(tmp_path / "parts"), weights(tmp_path / "whole"))


def test_rollouts_are_the_policys_own_under_a_hook_that_mixes_positions(rounds):
    run = RUN | {"mixins": {"sum": {"class": "RunningSum"}}, "roles": "separate", "train_iters": 1}
    with pytest.warns(SatWarning, match="without the KV cache.*RunningSum"):
        sat.train(run)
    store = rounds[-1][1]  # before any update, the reference's whole pass is the policy's
    close(store["log_probs"][store["mask"]], store["reference_log_probs"][store["mask"]], 1e-4)


def fails(prompts, responses):
    return {}["key"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (fails, r"raised KeyError in .*test_ppo\.py, line \d+"),
        (lambda p, r: [0, torch.nan, *[0] * 6], "is nan for the prompt 'p*[0-9]+' and the response"),
        (lambda p, r: [None] * 8, "is None"),
        (lambda p, r: [1], "1 values, not a list of 8"),
        (lambda p, r: 1.0, r"1\.0, not a list of 8"),
    ],
)
@pytest.mark.parametrize("good", [0, 2])
@pytest.mark.quick_cases(1)
def test_a_failing_reward_stops_the_run_with_a_checkpoint_that_resumes(fault, message, good, tmp_path):
    calls, settings = iter([letters] * good), RUN | {"train_iters": 3}
    with pytest.raises(TrainingError, match=message):
        sat.train(settings | {"save": "run"}, reward=lambda p, r: next(calls, fault)(p, r))
    assert (tmp_path / "run/latest").read_text() == str(good) and load("run")(ids())[0].isfinite().all()
    close(sat.train(settings | {"save": "run"}).state_dict(), sat.train(settings).state_dict(), 0)


def test_min_lr_may_not_pass_the_rate_that_ppo_chooses():
    with pytest.raises(ConfigError, match=r"min_lr 0\.0001 is above lr 3e-05"):
        sat.train(RUN | {"roles": "separate", "min_lr": 1e-4})


def test_each_model_is_looked_up_once(monkeypatch, tmp_path):
    """A look-up may ask the hub, and two could find different revisions."""
    asked = []
    monkeypatch.setattr("sat.resources.lookup._Search.archive", lambda s: asked.append(s.name) or tmp_path / s.name[4:])
    sat.train(RUN | {"model": "our-policy", "reward": "our-judge", "train_iters": 1})
    assert asked == ["our-policy", "our-judge"]


def test_a_classifier_scores_the_text_with_its_own_tokenizer(rounds):
    judge = tiny(BertModel, vocab_size=257, task_head="sequence_classification", num_labels=3)
    judge.tokenizer = byte_tokenizer()
    judge.tokenizer.backend.normalizer = tokenizers.normalizers.Replace("p", "qq")
    judge.save_pretrained("classifier", "hf")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("classifier")
    with pytest.raises(ConfigError, match=r"no class 'positive'\. Set reward_label to a number from 0 to 2"):
        sat.train(RUN | {"reward": "classifier"})
    sat.train(RUN | {"reward": "classifier", "reward_label": 2, "train_iters": 1})
    sat.train(RUN | {"reward_label": 1, "reward_output": "logit", "train_iters": 1}, reward=judge)
    store = rounds[0][1]
    logits = torch.cat(
        [theirs(**judge.tokenizer(p + text)).logits for p, text in zip(store.prompts, store.texts, strict=True)]
    )
    close([rounds[0][1]["score"], rounds[1][1]["score"]], [logits.softmax(-1)[:, 2], logits[:, 1]])
    assert all(parameter.requires_grad for parameter in judge.parameters())


def test_a_stop_token_ends_a_response_and_the_others_pay(rounds):
    settings = {
        "model": {"name": "policy", "eos_token_id": 256},
        "num_rollouts": 400,
        "batch_size": 400,
        "train_iters": 1,
    }
    sat.train(RUN | settings | {"stop_token": ".", "missing_eos_penalty": 3}, reward=lambda p, r: np.ones(len(r)))
    store = rounds[0][1]
    stopped = [row for row, text in enumerate(store.texts) if "." in text]
    assert stopped and all(store.texts[row].endswith(".") and store["ended"][row] for row in stopped)
    assert store["score"].tolist() == [1 if ended else -2 for ended in store["ended"]]


def test_the_command_shows_the_figures_a_plot_a_table_and_a_runaway_kl(tmp_path, monkeypatch, capsys):
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import sat\n@sat.rlhf.register_reward\ndef long(prompts, responses):\n    return list(map(len, responses))\n"
    )
    (tmp_path / "valid.jsonl").write_text(json.dumps({"prompt": "<b>|\n[a](b)"[:10]}))
    settings = RUN | {
        "reward": "long",
        "valid_data": "valid.jsonl",
        "samples": 3,
        "kl_warning": 0.01,
        "lr": 0.03,
        "train_iters": 3,
    }
    settings |= {"perplexity_data": write_ragged(tmp_path / "text.jsonl"), "save": "run", "perplexity_samples": 99}
    assert main(["train", *(f"{key}={value}" for key, value in settings.items()), "--import", "mine.py"]) == 0
    assert capsys.readouterr().err.count("Warning: the KL") == 1 and (tmp_path / "run/reward_kl.png").is_file()
    table, last = (tmp_path / "run/samples.md").read_text().splitlines(), lines(tmp_path / "run")[-1]
    assert len(table) == 5 and table[-1].startswith(r"| \<b\>\|\\n\[a\](b |")
    assert {"reward", "kl", "entropy", "clip_fraction", "value_loss", "length", "val_reward", "val_kl"} <= last.keys()
    samples = language_samples("text.jsonl", seq_length=16, vocab_size=1003, eos_token_id=256)
    batch = collate([samples[i] for i in range(len(samples))], 0)
    expected = [load(name).loss(**batch).exp().item() for name in ("run", "policy")]
    assert [last["val_perplexity"], last["val_reference_perplexity"]] == pytest.approx(expected, rel=1e-4)


def test_the_pretraining_mix_keeps_the_text_likely(tmp_path):
    settings = RUN | {"perplexity_data": write_ragged(tmp_path / "text.jsonl"), "train_iters": 4, "lr": 1e-2}
    sat.train(settings | {"save": "plain"})
    sat.train(settings | {"ptx_data": "text.jsonl", "save": "mixed"})
    assert lines(tmp_path / "mixed")[-1]["val_perplexity"] < lines(tmp_path / "plain")[-1]["val_perplexity"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 5}, "whole vocabulary"),
        ({"min_new_tokens": 2}, "whole vocabulary"),
        ({"top_p": 0.9}, "whole vocabulary"),
        ({"temperature": 0}, "temperature is 0"),
        ({"reward": None}, "needs a reward"),
        ({"reward": "policy"}, "no head that scores"),
        ({"reward": "./leters"}, "Did you mean 'letters'"),
        ({"max_new_tokens": 16}, "must fit"),
        ({"max_new_tokens": 13}, r"prompts\.txt, line 4: the prompt has 4 tokens"),
        ({"top_layers": 5}, "has 4 layers"),
        ({"stop_token": "ab"}, "not one token"),
        ({"critic": "policy", "critic_model": "judge"}, "critic of its own"),
        ({"critic_model": "other"}, "another vocabulary"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    tiny().save_pretrained("other")
    with pytest.raises((ConfigError, DataError), match=message):
        sat.train(RUN | changes)


def test_a_reward_model_forked_from_the_policy_does_not_train_with_it():
    model = load()
    judge = model.fork()
    judge.add_mixin("score", sat.model.mixins.RewardHeadMixin(32))
    before = copy.deepcopy(judge)
    sat.train(RUN | {"roles": "separate", "lr": 0.01}, model, judge)
    close(judge.state_dict(), before.state_dict(), 0)
    assert differ(model(ids())[0], judge(ids())[0])


def test_tensorflows_epsilon_softens_the_first_steps():
    config = sat.rlhf.PPOConfig(tensorflow_eps=True, lr=0.1, adam_eps=1e-3)
    weight, expected, first, second = torch.nn.Parameter(torch.zeros(3)), torch.zeros(3), 0, 0
    optimizer = make_optimizer({"weight": weight}, config, (), sat.mpu.groups.SINGLE_RANK)
    for step, grad in enumerate(torch.randn(4, 3) * 0.01, 1):
        weight.grad, first, second = grad, 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
        optimizer.step()
        expected -= 0.1 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * first / (second.sqrt() + 1e-3)
    close(weight.detach(), expected)


@pytest.mark.parametrize(
    ("changes", "rate"),
    [({}, 5e-4), ({"train_only": "transformer.layers.3"}, 3e-5), ({"roles": "separate"}, 3e-5)],
    ids=str,
)
def test_the_default_rate_follows_what_trains_and_the_last_round_has_some(changes, rate, tmp_path):
    sat.train(sat.rlhf.PPOConfig(**RUN | {"train_iters": None, "epochs": 0.5, "save": "run"} | changes))
    assert [line["lr"] for line in lines(tmp_path / "run")] == pytest.approx([rate, rate / 2])


def test_a_reward_function_draws_new_random_numbers_in_each_round():
    drawn = []
    sat.train(RUN, reward=lambda prompts, _: drawn.append(torch.rand(len(prompts), 1)) or drawn[-1])
    assert differ(*drawn)


def test_the_pretraining_loss_is_logged_whole_when_a_micro_batch_has_no_episode(tmp_path):
    mix = {
        "ptx_data": write_ragged(tmp_path / "ptx.jsonl"),
        "text_length": 9,
        "lr": 0,
        "gradient_accumulation_steps": 2,
    }
    for size in (4, 8):
        sat.train(RUN | mix | {"batch_size": size, "save": str(size)})
    for name in ("ptx_loss", "loss"):
        assert lines(tmp_path / "8")[0][name] == pytest.approx(lines(tmp_path / "4")[0][name])


def test_resuming_leaves_a_reward_model_that_was_made_from_the_policy_alone(rounds):
    run = RUN | {"save": "run", "lr": 0.05}
    calls = iter([letters] * 2)
    with pytest.raises(TrainingError):  # only a reward that has failed may be replaced
        sat.train(run | {"train_iters": 3}, reward=lambda p, r: next(calls, fails)(p, r))
    lora = {"mixins": {"own": {"class": "LoraMixin"}}, "train_only": "own"}
    sat.train({"task": "reward", "model": "run", "train_data": "pairs.jsonl", "train_iters": 1, "save": "rm"} | lora)
    sat.train(run | {"train_iters": 3, "reward": "rm"})
    store = rounds[-1][1]
    close(store["score"], torch.tensor(score("rm", store.prompts, store.texts)), 1e-4)
