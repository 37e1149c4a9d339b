"""Comparison data and prompts, reward models and DPO."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import sat
from families import FAMILIES
from runs import figures, lines, weights
from sat import AutoModel
from sat.data_utils import preference_samples, prompt_samples
from sat.errors import ConfigError, DataError, SatWarning
from sat.model import BertModel
from sat.rlhf import score
from support import SHARED, byte_tokenizer, close, ids, randomize, tiny

RUN = {"model": "policy", "train_data": "pairs.jsonl", "batch_size": 10, "gradient_accumulation_steps": 3, "lr": 1e-2}
RUN |= {"train_iters": 3, "adam_eps": 1e-3, "weight_decay": 0, "clip_grad": 0, "lr_decay_style": "constant"}
RUN |= {"log_interval": 1, "tensorboard": False}
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"


@pytest.fixture(autouse=True)
def pairs(preference_files, tmp_path):
    return [json.loads(line) for line in (tmp_path / "pairs.jsonl").read_text().splitlines()]


@pytest.fixture
def tokenizer():
    tokenizer = AutoModel.from_pretrained("policy")[0].tokenizer
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def written(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def say(role, content):
    return {"role": role, "content": content}


Q, YES, NO = say("user", "q"), say("assistant", "yes"), say("assistant", "no")


@pytest.mark.parametrize(
    ("record", "asked", "answer"),
    [
        ({"prompt": "q", "chosen": "yes", "rejected": "no"}, "q", " yes$"),
        ({" Prompt": "q", "CHOSEN": "\nyes", "Rejected": "", "votes": 2}, "q", "\nyes$"),
        ({"chosen": "q yes", "rejected": "q no"}, "", "q yes$"),
        ({"chosen": [Q, YES], "rejected": [Q, NO]}, "u:q;a:", "yes;$"),
        ({"prompt": "q", "chosen": [Q, YES], "rejected": [Q, NO]}, "u:q;a:", "yes;$"),
        ({"prompt": [Q], "chosen": [YES], "rejected": [NO]}, "u:q;a:", "yes;$"),
        ({"prompt": "q", "chosen": YES, "rejected": NO}, "u:q;a:", "yes;$"),
        ({"prompt": [Q], "chosen": "yes", "rejected": "no"}, "u:q;a:", "yes;$"),
        ({"system": "", "prompt": "q", "chosen": "yes", "rejected": "no"}, "u:q;a:", "yes;$"),
        ({"system": "s", "prompt": "q", "chosen": [Q, YES], "rejected": [Q, NO]}, "s:s;u:q;a:", "yes;$"),
        ({"prompt": "q", "chosen": [NO, say("tool", "t"), YES], "rejected": [NO]}, "u:q;a:no;t:t;a:", "yes;$"),
        ({"system": "s", "prompt": "q", "chosen": "yes", "rejected": "no"}, "s:s;u:q;a:", "yes;$"),
        ({"prompt": [say(" System", "s")], "chosen": [Q, YES], "rejected": [Q, NO]}, "s:s;u:q;a:", "yes;$"),
        ({"prompt": [Q, NO, Q], "chosen": [YES], "rejected": [NO]}, "u:q;a:no;u:q;a:", "yes;$"),
        ({"prompt": [say("user", "p"), NO, Q], "chosen": [Q, YES], "rejected": [Q, NO]}, "u:p;a:no;u:q;a:", "yes;$"),
    ],
)
def test_each_form_of_a_pair(record, asked, answer, tokenizer, tmp_path):
    options = {"tokenizer": tokenizer, "seq_length": 24, "response_prefix": " ", "last_turn_only": True}
    chosen = preference_samples(written(tmp_path / "one.jsonl", record), **options)[0]["chosen"]
    parts = [tokenizer.decode(chosen["input_ids"][(chosen["labels"] >= 0) == side]) for side in (False, True)]
    assert parts == [asked, answer.replace("$", "<|endoftext|>")]
    if asked:  # PPO asks what the reward model read
        assert (
            tokenizer.decode(prompt_samples("one.jsonl", tokenizer=tokenizer, max_length=24)[0]["input_ids"]) == asked
        )


def test_a_long_conversation_loses_its_start_and_not_the_answer(tokenizer):
    model = AutoModel.from_pretrained("judge")[0]
    model.tokenizer, turns = tokenizer, [Q, say("assistant", "abcdefg"), Q]
    with pytest.warns(sat.errors.SatWarning, match="the prompt first"):
        assert len(set(score(model, [turns] * 2, ["yes", "no!"]))) == 2


@pytest.mark.parametrize(("family", "labels"), [("gpt2", 1), ("llama", 1), ("qwen3", 3)])
def test_a_decoder_that_transformers_saved_as_a_classifier_scores_as_there(family, labels, tokenizer):
    case, names = FAMILIES[family], dict(enumerate(["bad", "Positive", "other"][:labels]))
    config = case.cls.config_class(**case.settings | {"id2label": names, "pad_token_id": tokenizer.encode(";")[0]})
    theirs = randomize(transformers.AutoModelForSequenceClassification.from_config(config)).eval()
    theirs.save_pretrained("published"), tokenizer.save_pretrained("published")
    logits = torch.cat([theirs(torch.tensor([tokenizer.encode(text)])).logits for text in ("qa", "u:q;a:yes;")])
    expected = logits[:, 0] if labels == 1 else logits.softmax(-1)[:, 1]
    close(torch.tensor(score("published", ["q", [Q]], ["a", "yes"])), expected.detach())
    rounds = {"task": "ppo", "model": "policy", "train_data": "prompts.txt", "num_rollouts": 2, "train_iters": 1}
    sat.train(rounds | {"reward": "published", "max_new_tokens": 2})


def test_a_long_pair_loses_the_same_start_on_both_sides_and_says_so(tokenizer, tmp_path):
    records = [
        {"prompt": "0123456789", "chosen": "abcdefgh", "rejected": "x"},
        {"prompt": "q", "chosen": "a", "rejected": "a"},
    ]
    samples = preference_samples(written(tmp_path / "long.jsonl", *records), tokenizer=tokenizer, seq_length=8)
    assert [tokenizer.decode(side["input_ids"], True) for side in samples[0].values()] == ["6789abcd", "6789x"]
    assert "2 pairs; 1 cut to seq_length, and 1 with equal sides" in samples.describe()
    places = [[f"{tmp_path / 'long.jsonl'}, line {line}"] for line in (1, 2)]
    assert samples.omissions() == [
        ("cut 1 pair to seq_length", 1, places[0]),
        ("found 1 pair with equal sides", 1, places[1]),
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "q", "chosen": "a", "rejectd": "b"}, "no 'rejected'.*Did you mean"),
        ({"prompt": "q", "chosen": None, "rejected": "b"}, "'chosen' is null"),
        ({"prompt": 3, "chosen": "a", "rejected": "b"}, "'prompt' is a int"),
        ({"chosen": repr([Q, YES]), "rejected": repr([Q, NO])}, "'chosen' is text, but not valid JSON"),
        ({"query": "q", "chosen": "a", "rejected": "b"}, "'query' but no 'prompt'"),
        ({"promt": "q", "chosen": "a", "rejected": "b"}, "'promt' but no 'prompt'"),
        ({"prompt": None, "chosen": "a", "rejected": "b"}, "no prompt, and line 1 has one"),
        ({"prompt": "q", "chosen": {"text": "yes"}, "rejected": NO}, "'chosen' is an object"),
        ({"chosen": [say("user.", "q"), YES], "rejected": [Q, NO]}, "has the role 'user.'"),
        ({"chosen": [Q], "rejected": [Q, NO]}, "last message should be the answer"),
        ({"chosen": ["q", "a"], "rejected": [Q, NO]}, "should hold messages"),
    ],
)
def test_a_bad_pair_names_its_line(record, message, pairs, tokenizer, tmp_path):
    with pytest.raises(DataError, match=rf"bad\.jsonl, line 2.*{message}"):
        preference_samples(written(tmp_path / "bad.jsonl", pairs[0], record), tokenizer=tokenizer, seq_length=16)


def test_the_published_pairs_all_read(tokenizer):
    if not (SHARED / "data/preferences").is_dir():
        pytest.skip("needs the preferences in the shared data")
    with pytest.warns(SatWarning, match="different splits"):
        pairs = preference_samples(SHARED / "data/preferences", tokenizer=tokenizer, seq_length=256)
    assert len(pairs) == 714 + 174


def test_prompts_as_lines_or_records(tokenizer, tmp_path):
    def read(source, **options):
        samples = prompt_samples(source, tokenizer=tokenizer, max_length=40, **options)
        return [(sample["prompt"], tokenizer.decode(sample["input_ids"])) for sample in samples]

    (tmp_path / "windows.TXT").write_bytes("\ufeffone é \r\n\r\n  \r\ntwo".encode())
    assert read("windows.TXT") == [("one é", "one é"), ("two", "two")] and read("windows.TXT", cut=2)[0] == ("on", "on")
    written(tmp_path / "a.jsonl", {"Prompt": "x "}, {"text": "y"}, {"messages": [Q, YES]}, {"prompt": [Q]})
    assert read("a.jsonl") == [("x ", "x "), ("y", "y"), ([Q], "u:q;a:"), ([Q], "u:q;a:")]
    seen, unseen = (read("generated", share=share) for share in ((0, 0.8), (0.8, 1)))
    assert len(unseen) == 128 and not any(text.startswith(unseen[0][0]) for text, _ in seen)
    (tmp_path / "table.tsv").write_text("text\tlabel\nfine\t1\n")
    for source, message in (
        ("table.tsv", "is a table"),
        (written(tmp_path / "b.jsonl", {"prompt": ""}), "line 1.*empty"),
    ):
        with pytest.raises(DataError, match=message):
            read(source)


def rows_of(pairs, tokenizer):
    sides = [[pair["prompt"] + pair[side] for pair in pairs] for side in ("chosen", "rejected")]
    return [[torch.tensor([[*tokenizer.encode(text), 256]]) for text in side] for side in sides]


def follow(run, parameters, loss_of):
    optimizer = torch.optim.Adam(parameters, 1e-2, eps=1e-3)
    for line in lines(run):
        loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_a_reward_model_follows_a_plain_loop_and_ends_normalised(pairs, tokenizer, tmp_path):
    settings = RUN | {"task": "reward", "model": {"name": "policy", "hidden_dropout": 0.5}, "valid_data": "pairs.jsonl"}
    head = sat.train(settings | {"lr": 0, "train_iters": 1}).mixins["score"].linear.weight[0].detach().requires_grad_()
    sat.train(settings | {"save": "run"})
    AutoModel.from_pretrained("policy")[0].save_pretrained("hf", "hf")
    theirs, rows = transformers.GPT2Model.from_pretrained("hf"), rows_of(pairs, tokenizer)

    def scores():
        return torch.stack([torch.stack([theirs(row)[0][0, -1] @ head for row in side]) for side in rows])

    gain = 1 / scores().std(correction=0).item()
    follow(tmp_path / "run", [*theirs.parameters(), head], lambda: F.softplus(gain * scores().diff(dim=0)).mean())
    model, expected, last = AutoModel.from_pretrained("run")[0], scores().detach(), lines(tmp_path / "run")[-1]
    ours = [
        score(model, *zip(*((p["prompt"], p[side]) for p in pairs), strict=True), batch_size=7)
        for side in ("chosen", "rejected")
    ]
    close(torch.tensor(ours), (expected - expected.mean()) / expected.std(correction=0), 1e-3)
    longer = sum((len(p["chosen"]) > len(p["rejected"])) + (len(p["chosen"]) == len(p["rejected"])) / 2 for p in pairs)
    accuracy = (expected[0] > expected[1]).float().mean().item()
    assert (last["val_accuracy"], last["val_longer_accuracy"]) == pytest.approx((accuracy, longer / 30))


def test_the_reference_answers_may_be_the_chosen_ones_of_other_data(pairs, tmp_path):
    options = {
        "task": "reward",
        "reference_data": written(tmp_path / "few.jsonl", *pairs[:5]),
        "reference_answers": "chosen",
    }
    scores = torch.tensor(
        score(sat.train(RUN | options), *([p[key] for p in pairs[:5]] for key in ("prompt", "chosen")))
    )
    close(torch.std_mean(scores, correction=0), (torch.tensor(1.0), torch.tensor(0.0)), 1e-4)
    assert sat.train(RUN | options | {"normalize": False}).mixins["score"].gain == 1


def test_the_score_is_read_at_the_last_real_token_whatever_the_padding():
    judge, row = AutoModel.from_pretrained("judge")[0], [5, 256, 6, 7, 256]
    batch = torch.tensor([[256, 256, *row], [*row, 256, 256], [5, 256, 6, 8, 256, 256, 256]])
    mask = torch.tensor([[0, 0, *[1] * 5], *[[*[1] * 5, 0, 0]] * 2])
    scores, alone = (
        judge.side_heads(batch, attention_mask=mask)["score"],
        judge.side_heads(torch.tensor([row]))["score"],
    )
    close(scores[:2], alone.expand(2))
    assert abs(scores[2] - alone) > 1e-3


def test_an_encoder_learns_the_pairs(tmp_path):
    encoder = tiny(BertModel, vocab_size=257, task_head="masked_lm")
    encoder.tokenizer = byte_tokenizer()
    encoder.save_pretrained("encoder")
    sat.train(RUN | {"task": "reward", "model": "encoder", "split": "2,1", "train_iters": 10, "save": "run"})
    assert lines(tmp_path / "run")[-1]["val_accuracy"] == 1
    good, bad = score(AutoModel.from_pretrained("run")[0], ["7:", "7:"], ["aa", "bb"])
    assert good > bad


def test_dpo_follows_a_plain_loop(pairs, tokenizer, tmp_path):
    ours = sat.train(RUN | {"task": "dpo", "beta": 0.3, "save": "run"})
    AutoModel.from_pretrained("policy")[0].save_pretrained("hf", "hf")
    theirs, rows = transformers.GPT2LMHeadModel.from_pretrained("hf"), rows_of(pairs, tokenizer)

    def answers(model):
        def one(row, pair):
            return -F.cross_entropy(model(row).logits[0, :-1], row[0, 1:], reduction="none")[
                len(pair["prompt"]) - 1 :
            ].sum()

        return torch.stack([torch.stack(list(map(one, side, pairs))) for side in rows])

    reference = answers(copy.deepcopy(theirs)).detach()
    follow(
        tmp_path / "run",
        theirs.parameters(),
        lambda: F.softplus(0.3 * (answers(theirs) - reference).diff(dim=0)).mean(),
    )
    close(ours(ids())[0], theirs(ids()).logits, 1e-3)


@pytest.mark.parametrize("task", ["reward", "dpo"])
@pytest.mark.quick_cases(1)
def test_a_run_with_lora_resumes_bit_for_bit(task, tmp_path):
    settings = RUN | {"task": task, "mixins": {"lora": {"class": "LoraMixin"}}, "train_only": "lora", "split": "2,1"}
    sat.train(settings | {"save": "whole"})
    for stop in (2, None, None):
        sat.train(settings | {"save": "parts", "exit_interval": stop})
    close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), 0)
    assert figures(tmp_path / "parts") == figures(tmp_path / "whole")


def test_only_ppo_takes_a_reward():
    with pytest.raises(ConfigError, match="task: dpo takes no reward"):
        sat.train(RUN | {"task": "dpo"}, reward=len)
