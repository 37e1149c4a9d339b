"""The forms and fields of conversations, and what each task makes of them."""

import csv
import datetime
import json
import os
import random
import re

import pyarrow.parquet
import pytest
import tokenizers
import torch
import torch.nn.functional as F

import sat
from runs import figures, weights, write_preferences
from sat import AutoModel
from sat.data_utils import language_samples, preference_samples, prompt_samples
from sat.data_utils.conversation_encoder import ConversationEncoder
from sat.data_utils.records import Record
from sat.data_utils.tokenizing import GrowingTextEncoder
from sat.errors import DataError, SatWarning
from sat.evaluation import evaluate
from sat.rlhf.reward_model import Scorer
from sat.tokenization import Tokenizer, clock
from support import byte_tokenizer, close, tiny

END = "<|endoftext|>"
#: Reads tools, calls, `thinking` and the variable `mood`.
TEMPLATE = (
    "{{ mood }}{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|endoftext|>{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
PLAIN = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{% endfor %}"
PLAIN += "{{ 'a:' if add_generation_prompt }}"
#: Marks only the last answer, as Qwen3's gives only that one a block of reasoning.
REWRITING = TEMPLATE.replace("{{ m.content }}", "{{ '!' if loop.last and m.role == 'assistant' }}{{ m.content }}")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return say("assistant", None, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


S, Q, A, Q2, A2 = map(say, ["system", "user", "assistant", "user", "assistant"], "SQARB")
F_TOOL = {"name": "f", "parameters": {"x": 1}}
TOOLS = [{"type": "function", "function": F_TOOL}]
CALLS = [Q, call("f", {"x": 1}), say("tool", "T"), A]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("SAT_HOME", str(tmp_path / ".home"))
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)
    monkeypatch.chdir(tmp_path)


def chatting(template=TEMPLATE):
    tokenizer = Tokenizer(byte_tokenizer().backend, {"eos_token": END})
    tokenizer.chat_template = template
    return tokenizer


def written(*records, name="data.jsonl"):
    with open(name, "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return name


def shown(sample, tokenizer):
    """A sample's text, with the learnt parts in square brackets and the end token as a dollar sign."""
    text, before = "", False
    for token, label in zip(sample["input_ids"].tolist(), sample["labels"].tolist(), strict=True):
        text += {(False, True): "[", (True, False): "]"}.get((before, label >= 0), "") + tokenizer.decode([token])
        before = label >= 0
    return (text + "]" * before).replace(END, "$")


def read(source, template=TEMPLATE, **options):
    tokenizer = chatting(template)
    samples = language_samples(source, tokenizer=tokenizer, seq_length=256, vocab_size=257, packing=False, **options)
    return [shown(samples[index], tokenizer) for index in range(len(samples))]


def share_gpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


TWO_TURNS, LAST_TURN = "s:S$u:Q$a:[A$]u:R$a:[B$]", "s:S$u:Q$a:A$u:R$a:[B$]"
WITH_CALL = '{"name": "f", "parameters": {"x": 1}}u:Q$a:[f{"x": 1}$]t:T$a:[A$]'
PADDED = [{"tool_calls": None, "name": None} | m for m in [Q, call("f", {"x": 1, "y": None}), *CALLS[2:]]]
FORMS = [
    ({"messages": [S, Q, A, Q2, A2]}, TWO_TURNS),
    ({"system": "S", "messages": [Q, A, Q2, A2, Q]}, TWO_TURNS),
    ({"system_prompt": "S", "messages": [S, Q, A, Q2, A2], "prompt": "Q", "response": "B", "id": 7}, TWO_TURNS),
    ({"messages": json.dumps([S, Q, A, Q2, A2]), "tools": None, "system": ""}, TWO_TURNS),
    (
        {"system": "S", "conversations": share_gpt(("human", "Q"), ("GPT", "A"), ("human", "R"), ("gpt", "B"))},
        TWO_TURNS,
    ),
    ({"system": "S", "history": [["Q", "A"]], "instruction": "R", "input": "", "output": "B"}, TWO_TURNS),
    ({"prompt": [S, Q], "completion": [A, Q2, A2]}, TWO_TURNS),
    ({"prompt": [S, Q, A, Q2], "completion": [A2]}, LAST_TURN),
    ({"prompt": [S, Q, A, Q2], "response": "B"}, LAST_TURN),
    ({"messages": [S, Q, A, Q2], "output": "B"}, LAST_TURN),
    *[
        ({"messages": [S, Q | mark, A | mark, Q2, A2]}, LAST_TURN)
        for mark in ({"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": "false"}, {"masked": True})
    ],
    ({"messages": [S, Q, A | {"weight": 1}, Q2, A2 | {"weight": None}]}, TWO_TURNS),
    ({"messages": [S, Q, A, Q2, A2 | {"training": False}]}, "s:S$u:Q$a:[A$]"),
    ({"instruction": "Q", "input": "I", "output": "A", "text": "all of it"}, "u:Q\n\nI$a:[A$]"),
    ({"instruction": "Q", "context": "I", "response": "A"}, "u:Q\n\nI$a:[A$]"),
    ({"id": "t0.1", "system_prompt": "S", "question": "Q", "response": "A"}, "s:S$u:Q$a:[A$]"),
    ({"instruction": "I", "question": "Q", "output": "A"}, "u:I\n\nQ$a:[A$]"),
    ({"question": "Q", "input": "I", "output": "A"}, "u:Q\n\nI$a:[A$]"),
    ({"question": "Q", "response": "A", "text": "T"}, "[T$]"),
    ({"prompt": "Q", "response": "A", "history": []}, "u:Q$a:[A$]"),
    ({"prompt": "I Q", "response": "A", "instruction": "Q", "context": "I"}, "I Q[A$]"),
    ({"prompt": "Q", "response": '[{"name": "N", "role": "cook"}]'}, 'Q[[{"name": "N", "role": "cook"}]$]'),
    ({"prompt": "Q", "response": '[{"from": "Oslo", "value": 3}]'}, 'Q[[{"from": "Oslo", "value": 3}]$]'),
    ({"prompt": json.dumps([Q]), "response": json.dumps(A)}, "u:Q$a:[A$]"),
    ({"messages": [Q, A], "reasoning": "False"}, "u:Q$a:[A$]"),
    ({"messages": [say("prompter", "Q"), say("AI", "A")]}, "u:Q$a:[A$]"),
    (
        {
            "conversations": share_gpt(
                ("human", "Q"), ("function-call", '{"name": "f"}'), ("function-response", "T"), ("gpt", "A")
            )
        },
        "u:Q$a:[f{}$]t:T$a:[A$]",
    ),
    ({"prompt": "Q", "response": "A"}, "Q[A$]"),
    ({"prompt": "Q", "response": "A", "conversation": "an id"}, "Q[A$]"),
    ({"system": "S", "prompt": "Q", "response": "A"}, "s:S$u:Q$a:[A$]"),
    ({"messages": [say("user", [{"type": "text", "text": c, "image": None} for c in "QR"]), A]}, "u:QR$a:[A$]"),
    ({"messages": [Q, A], "chat_template_kwargs": '{"mood": "M", "other": null}'}, "Mu:Q$a:[A$]"),
    *[({"messages": [Q, A | {name: "T"}]}, "u:Q$a:[(T)A$]") for name in ("reasoning_content", "reasoning", "thinking")],
    ({"messages": [Q, say("assistant", "<think>\nT\n</think>\n\nA")]}, "u:Q$a:[(T)A$]"),
    ({"prompt": "Q", "reasoning": "T", "response": "A"}, "u:Q$a:[(T)A$]"),
    ({"messages": CALLS, "tools": TOOLS}, WITH_CALL),
    ({"messages": [Q, call("f", '{"x":1}'), *CALLS[2:]], "tools": json.dumps(TOOLS)}, WITH_CALL),
    ({"messages": PADDED, "tools": [{"function": {"name": "f", "parameters": {"x": 1, "y": None}}}]}, WITH_CALL),
    (
        {
            "tools": json.dumps([F_TOOL]),
            "conversations": share_gpt(
                ("human", "Q"),
                ("function_call", '{"name": "f", "arguments": {"x": 1}}'),
                ("observation", "T"),
                ("gpt", "A"),
            ),
        },
        WITH_CALL,
    ),
    ({"messages": [Q, call("f", {"x": None})]}, 'u:Q$a:[f{"x": null}$]'),
]


@pytest.mark.parametrize(("record", "expected"), FORMS)
def test_each_form_and_field(record, expected):
    assert read(written(record)) == [expected]


def test_the_nulls_that_parquet_adds_change_nothing():
    other = {"type": "function", "function": {"name": "g", "parameters": {"y": {"type": "string"}}}}
    records = [
        {"messages": CALLS, "tools": TOOLS, "system": None, "chat_template_kwargs": None},
        {"messages": [Q, call("g", {"y": "z"}), CALLS[2], A | {"thinking": "T"}], "tools": [other], "system": "S"},
        {"messages": [Q, A | {"weight": 0}, Q2, A2], "chat_template_kwargs": {"mood": "M"}},
    ]
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, "chats.parquet")
    expected = read(written(*records))
    assert expected[0] == WITH_CALL and read("chats.parquet") == read(written(*table.to_pylist())) == expected


def test_a_table_holds_json_in_its_cells_and_a_key_names_the_field():
    with open("chats.csv", "w", newline="") as file:
        csv.writer(file).writerows([["My chats"], ["Messages", "Tools"], [json.dumps(CALLS), json.dumps(TOOLS)]])
    assert read("chats.csv") == [WITH_CALL]
    with open("dialogs.csv", "w", newline="") as file:
        csv.writer(file).writerows([["id", "dialog"], [1, json.dumps([S, Q, A, Q2, A2])]])
    assert read("dialogs.csv", key="dialog") == [TWO_TURNS]
    assert read(written({"chosen": [Q, A], "rejected": [Q, A2]}), key="chosen") == ["u:Q$a:[A$]"]
    apart = written({"prompt": [S, Q, A, Q2], "chosen": [A2], "rejected": [A]})
    assert read(apart, key="chosen") == [LAST_TURN]


def test_a_tables_cells_set_the_templates_variables():
    with open("chats.csv", "w", newline="") as file:
        rows = [["messages", "enable_thinking", "documents"], [json.dumps([Q, A]), "FALSE", '[{"text": "D"}]']]
        csv.writer(file).writerows(rows)
    template = "{{ enable_thinking }}{{ documents[0].text if documents }}" + PLAIN
    assert read("chats.csv", template) == ["FalseDu:Q$a:[A$]"]


def test_the_cache_follows_every_special_token_that_a_template_prints():
    tokenizer, source = chatting("{{ pad_token }}" + PLAIN), written({"messages": [Q, A]})
    for token in "xy":
        tokenizer.pad_token = token
        [sample] = language_samples(source, tokenizer=tokenizer, seq_length=32, vocab_size=257)
        assert shown(sample, tokenizer) == f"{token}u:Q$a:[A$]"


def test_without_a_template_alpaca_has_headings_and_a_system_text_comes_first():
    record = {"system": "S", "history": [["Q", "A"]], "instruction": "R", "input": "I", "output": "B"}
    first = "S\n\n### Instruction:\nQ\n\n### Response:\n"
    assert read(written(record), None) == [
        f"{first}[A$]",
        f"{first}A\n\n### Instruction:\nR\n\nI\n\n### Response:\n[B$]",
    ]
    assert read(written({"system": "S", "prompt": "Q", "response": "A"}), None) == ["S\n\nQ[A$]"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [Q, A | {"weight": 0.5}]}, "'weight' of message 1 is 0.5"),
        ({"messages": [Q, A], "weight": 2}, "'weight' of the record is 2"),
        ({"messages": [Q | {"train": True}, A]}, "marked to be learnt, by train, but its role is 'user'"),
        ({"messages": [Q, A | {"weight": 1, "masked": True}]}, "marks that disagree"),
        ({"messages": [Q, A | {"train_detail": [{"begin_offset": 0}]}]}, "whole or not at all"),
        ({"messages": [say("user", [{"type": "image", "url": "a.png"}]), A]}, "a part of type 'image'"),
        ({"messages": [Q, A], "images": ["a.png"]}, "has 'images'"),
        ({"messages": [Q, say("assistant", None)]}, r"messages\[1\] has no content"),
        ({"messages": [Q, say("assistant", "\ud83d")]}, "half of a character"),
        ({"messages": [Q, call("f", "{x: 1}")]}, "not valid JSON"),
        ({"messages": "[{'role': 'user'}]"}, "not valid JSON"),
        ({"messages": [Q, A], "response": "B"}, "'response' holds another"),
        ({"messages": [Q, A], "conversations": [Q, A2]}, "'messages' and 'conversations' differ"),
        ({"prompt": "Q", "completion": "A", "label": False}, "'label' is false"),
        ({"prompt": "Q", "completion": "A", "label": "False"}, "'label' is false"),
        ({"prompt": repr([Q]), "completion": repr([A])}, "'prompt' is text, but not valid JSON"),
        ({"prompt": "Q", "context": "C", "response": "A"}, "'context' has text that 'prompt' lacks"),
        ({"prompt": "Q", "instruction": "I", "response": "A"}, "'instruction' has text that 'prompt' lacks"),
        ({"prompt": "P", "completion": [Q, A]}, "lacks the prompt"),
        ({"messages": [Q, say("assistent", "A"), Q, A]}, "Did you mean 'assistant'"),
        ({"messages": [Q, A], "documents": [{"text": "D"}]}, "does not render the template argument 'documents'"),
        ({"text": "plain"}, "the fields are: text"),
        ({"messages": CALLS}, "does not render a tool call of message 1"),
        ({"messages": [Q, A], "system": "S"}, "does not render the text of message 0, whose role is 'system'"),
        ({"messages": [Q, A], "chat_template_kwargs": {"persona": "P"}}, "does not render the template argument"),
    ],
)
def test_what_cannot_be_used_is_refused(record, message):
    without_system = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(DataError, match=rf"data\.jsonl, line 2: .*{message}"):
        read(written({"messages": [Q, A]}, record), without_system)


def test_a_conversation_among_plain_texts_is_refused_and_mixed_prompts_are_noted():
    with pytest.raises(DataError, match="line 2 is a conversation"):
        read(written({"text": "a"}, {"text": "b", "messages": [Q, A]}))
    with pytest.warns(SatWarning, match="line 2 goes through the chat template, but .*line 1 is plain text"):
        read(written({"prompt": "Q", "response": "A"}, {"system": "S", "prompt": "Q", "response": "A"}))


def test_reasoning_that_a_template_has_no_place_for_is_learnt_in_think_tags():
    with pytest.warns(SatWarning, match="no place for the reasoning"):
        samples = read(written({"messages": [Q, A | {"reasoning": "T"}]}), PLAIN)
    assert samples == ["u:Q$a:[<think>\nT\n</think>\n\nA$]"]


def test_tools_that_a_template_has_no_place_for_give_the_prompt_of_generation_and_a_warning():
    with pytest.warns(SatWarning, match="no place for 'tools'"):
        assert read(written({"messages": [Q, A], "tools": TOOLS}), PLAIN) == ["u:Q$a:[A$]"]


def test_records_with_nothing_to_learn_are_left_out():
    records = [{"messages": [Q, A | {"weight": 0}]}, {"messages": [Q, A], "weight": 0}, {"messages": [Q2, A2]}]
    assert read(written(*records)) == ["u:R$a:[B$]"]


def test_text_that_a_template_rendered_gets_no_second_start_token():
    backend = byte_tokenizer().backend
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 257)])
    tokenizer = Tokenizer(backend, {"bos_token": "<s>", "eos_token": END})
    model = tiny(vocab_size=258)
    model.tokenizer = tokenizer
    for start in ("", "<s>"):
        for record in ({"prompt": f"{start}Q", "response": "A"}, {"text": f"{start}QA"}):
            samples = language_samples(written(record), tokenizer=tokenizer, seq_length=8, vocab_size=258)
            assert tokenizer.decode(samples[0]["input_ids"]) == f"<s>QA{END}"
        assert evaluate(model, "data.jsonl").tokens == 3
        assert len(prompt_samples("data.jsonl", tokenizer=tokenizer, max_length=8)[0]["input_ids"]) == 3
        pair = written({"chosen": f"{start}QA", "rejected": f"{start}QB"})
        assert shown(preference_samples(pair, tokenizer=tokenizer, seq_length=8)[0]["chosen"], tokenizer) == "<s>[QA$]"


# Token ids

IDS = byte_tokenizer().encode("abcdef")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        *[({name: [0, 0, 1, 1, 0, 1]}, ["ab[cd]e[f]"]) for name in ("completion_mask", "assistant_masks", "loss_mask")],
        ({"completion_mask": [False, True] * 3, "assistant_masks": [0.0] * 3 + [1.0] * 3}, ["abc[d]e[f]"]),
        ({"loss_mask": [0, 0, 1, 1, 1, 1], "attention_mask": [0, 1, 1, 1, 1, 0], "labels": None}, ["b[cde]"]),
        ({"seq_lengths": [2, 4], "completion_mask": [0, 1, 0, 0, 1, 1]}, ["a[b]", "cd[ef]"]),
        ({"position_ids": [0, 1, 2, 0, 1, 2], "labels": [-100, *IDS[1:3], -100, *IDS[4:]]}, ["a[bc]", "d[ef]"]),
        ({"attention_mask": [1, 1, 2, 2, 2, 0], "loss_mask": [0, 1, 0, 1, 1, 1]}, ["a[b]", "c[de]"]),
    ],
)
def test_token_ids_keep_the_masks_and_the_documents_of_other_tools(fields, expected):
    assert read(written({"input_ids": IDS} | fields)) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss_mask": [1, 1]}, "2 values in 'loss_mask'"),
        ({"loss_mask": [0.5] * 6}, "has a fraction"),
        ({"completion_mask": [2] * 6}, "should hold only 1"),
        ({"seq_lengths": [2, 2]}, "add up to 4"),
        ({"shift_labels": IDS}, "Give 'labels'"),
    ],
)
def test_a_bad_mask_is_refused(fields, message):
    with pytest.raises(DataError, match=f"line 1.*{message}"):
        read(written({"input_ids": IDS} | fields))


# Tokenising


def sentencepiece_like(scheme):
    """A tokenizer that puts a space before a text, and whose merges span the start of an answer."""
    merges = [("▁", "A"), (":", "▁"), (":", "B"), ("▁", "B")]
    vocabulary = {token: n for n, token in enumerate([*"▁\n0:<>uaeQRAB", *map("".join, merges)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.add_special_tokens([END, tokenizers.AddedToken("<e>", lstrip=True, rstrip=True, normalized=False), "<e>>"])
    return Tokenizer(backend, {"eos_token": END})


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_an_answer_follows_the_very_ids_of_its_prompt(scheme):
    tokenizer = sentencepiece_like(scheme)
    tokenizer.chat_template = PLAIN
    samples = ConversationEncoder(tokenizer, None).encode(Record({"messages": [Q, A2, Q2, A]}, 1, "here"))
    for (ids, mask), before, text in zip(samples, ([Q], [Q, A2, Q2]), "BA", strict=True):
        prompt = tokenizer.apply_chat_template(before, add_generation_prompt=True, tokenize=True)
        assert ids == [*prompt, tokenizer.backend.token_to_id(text), tokenizer.eos_token_id]
        assert mask == [False] * len(prompt) + [True, True]


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_tokenising_a_growing_text_in_steps_changes_no_id(scheme):
    tokenizer, chance, text = sentencepiece_like(scheme), random.Random(0), ""
    encoder = GrowingTextEncoder(tokenizer)
    for _ in range(1000):
        text = text[: max(len(text) - chance.choice([0, 0, 0, 1, 4, 30]), 0)][:300]
        text += "".join(chance.choices([END, "<e>", ">", " ", "A", ":", "B", "\n"], k=3))
        assert encoder.encode(text).tolist() == tokenizer.encode(text, add_special_tokens=False)


def test_a_long_conversation_is_rendered_in_linear_time(monkeypatch):
    tokenizer, sizes = chatting(), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        Tokenizer,
        "apply_chat_template",
        lambda _, messages, **more: sizes.append(len(messages)) or render(messages, **more),
    )
    messages = [S, *[Q, A | {"weight": 0}, *CALLS, Q2, A2] * 50]
    [sample] = language_samples(written({"messages": messages}), tokenizer=tokenizer, seq_length=4096, vocab_size=257)
    assert shown(sample, tokenizer) == "s:S$" + 'u:Q$a:A$u:Q$a:[f{"x": 1}$]t:T$a:[A$]u:R$a:[B$]' * 50
    assert sum(sizes) < 15 * len(messages)


def test_a_template_that_changes_only_long_conversations_is_still_followed():
    template = "{{ '!' if messages | length > 34 }}" + PLAIN
    samples = read(written({"messages": [Q, A] * 19}), template)
    assert samples == ["u:Q$a:[A$]" * 17, "!" + "u:Q$a:A$" * 17 + "u:Q$a:[A$]" * 2]


# The other tasks

SIDES = {"chosen": [call("f", {}), say("tool", "T"), A], "rejected": [call("g", {}), say("tool", "T"), A]}
RUN = {"model": "policy", "train_data": "data.jsonl", "batch_size": 2, "train_iters": 2, "lr": 1e-2}
RUN |= {"log_interval": 1, "tensorboard": False}


def save_policy(template):
    model = tiny(vocab_size=257, max_sequence_length=96)
    model.tokenizer = chatting(template)
    model.save_pretrained("policy")
    return model.eval()


@pytest.mark.parametrize(
    "record",
    [
        {"system": "S", "prompt": "Q", "chosen": "A", "rejected": "B"},
        {"system": "S", "instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"system": "S", "question": "Q", "chosen": "A", "rejected": "B"},
        {"messages": [S, Q], "chosen": A, "rejected": A2},
        {"messages": [S, Q], "chosen": json.dumps(A), "rejected": json.dumps(A2)},
        {"messages": [S, Q], "prompt": "Q", "chosen": "A", "rejected": "B"},
        {"messages": [S, Q, A], "chosen": "A", "rejected": "B"},
        {"input": "Q\n", "chosen": [S, Q, A], "rejected": [S, Q, A2]},
        {"messages": [S, Q, A], "chosen": [S, Q, A], "rejected": json.dumps([S, Q, A2])},
        {
            "conversations": share_gpt(("system", "S"), ("human", "Q")),
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
    ],
)
def test_pairs_and_prompts_read_every_form_as_supervised_tuning_does(record):
    tokenizer, source = chatting(), written(record | {"tools": TOOLS, "chat_template_kwargs": {"mood": "M"}})
    prompt = f"M{json.dumps(F_TOOL)}s:S$u:Q$a:"
    pair = preference_samples(source, tokenizer=tokenizer, seq_length=96)[0]
    assert [shown(side, tokenizer) for side in pair.values()] == [f"{prompt}[A$]", f"{prompt}[B$]"]
    asked = prompt_samples(source, tokenizer=tokenizer, max_length=96)[0]
    assert tokenizer.decode(asked["input_ids"]) == prompt.replace("$", END) and asked["prompt"] == [S, Q]


def test_a_reward_model_scores_a_response_with_the_tools_of_its_prompt(tmp_path):
    write_preferences(tmp_path)
    model = AutoModel.from_pretrained("judge")[0]
    model.tokenizer = tokenizer = chatting(TEMPLATE.replace("tool.function | tojson", "tool.function.name"))
    source = written({"prompt": [Q], "chosen": "A", "rejected": "B", "tools": TOOLS})
    prompt = prompt_samples(source, tokenizer=tokenizer, max_length=16)[0]["prompt"]
    [scored] = Scorer(model, None, "logit").encode([prompt], ["A"])["input_ids"]
    assert tokenizer.decode(scored) == f"fu:Q{END}a:A{END}"
    tokenizer.chat_template = PLAIN.replace("'a:'", "'a:</think>'")  # data with this response would be refused
    [scored] = Scorer(model, None, "logit").encode([[Q]], ["A</think>"])["input_ids"]
    assert tokenizer.decode(scored).endswith(f"A</think>{END}")


@pytest.mark.parametrize(
    "template", [pytest.param(TEMPLATE, marks=pytest.mark.slow), REWRITING], ids=["kept", "rewritten"]
)
def test_dpo_scores_every_assistant_turn_after_the_prompt(template, tmp_path):
    start = save_policy(template)
    records = [{"prompt": [Q, A, Q2]} | SIDES, {"prompt": [Q], "chosen": [A], "rejected": SIDES["rejected"]}]
    written(*records)
    tuned = sat.train(RUN | {"task": "dpo", "beta": 0.5, "save": "run", "exit_interval": 1})
    sat.train(RUN | {"task": "dpo", "beta": 0.5, "save": "run"})

    def log_prob(model, prompt, answers):
        total, render = 0, start.tokenizer.apply_chat_template
        for count, message in enumerate(answers):
            if message["role"] == "assistant":
                length = len(render(prompt + answers[:count], add_generation_prompt=True, tokenize=True))
                ids = torch.tensor(render(prompt + answers[: count + 1], tokenize=True))
                total -= F.cross_entropy(model(ids[None])[0][0, length - 1 : -1], ids[length:], reduction="sum")
        return total

    def gain(record, side):
        return log_prob(tuned, record["prompt"], record[side]) - log_prob(start, record["prompt"], record[side])

    margins = torch.stack([0.5 * (gain(record, "chosen") - gain(record, "rejected")) for record in records]).detach()
    assert margins.min() > 0.01
    assert figures(tmp_path / "run")[1]["loss"] == pytest.approx(float(F.softplus(-margins).mean()), abs=1e-4)


@pytest.mark.parametrize("template", [TEMPLATE, REWRITING], ids=["appending", "rewriting"])
def test_perplexity_of_conversations_is_the_loss_of_training(template):
    model = save_policy(template)
    source = written({"messages": [S, Q, A, Q2, A2]}, {"messages": CALLS}, {"instruction": "Q", "output": "A" * 30})
    samples = language_samples(source, tokenizer=model.tokenizer, seq_length=96, vocab_size=257, packing=False)
    total, count = 0.0, 0
    for index in range(len(samples)):
        ids, labels = (torch.as_tensor(samples[index][name]) for name in ("input_ids", "labels"))
        total += F.cross_entropy(model(ids[None])[0][0, :-1], labels[1:], reduction="sum").item()
        count += int((labels >= 0).sum())
    result = evaluate(model, source)
    assert result.scored_tokens == count and result.loss == pytest.approx(total / count, abs=1e-5)
    assert evaluate(model, source, window=8).scored_tokens == count


@pytest.mark.parametrize("recorded", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_resumes_on_another_day_with_the_date_that_it_began_with(recorded, tmp_path, monkeypatch):
    tokenizer = save_policy("{{ strftime_now('%d %b %Y') }}" + TEMPLATE).tokenizer
    written({"messages": [Q, A]}, {"messages": [Q2, A2]})
    with clock.on_day(datetime.date(2020, 2, 3)):
        sat.train(RUN | {"save": "whole"})
        sat.train(RUN | {"save": "parts", "exit_interval": 1})
    if not recorded:  # as in a run of an earlier release, whose files' dates tell
        monkeypatch.setattr("sat.training.identity.Identity.state", _without_first_day(sat.training.identity.Identity))
        with clock.on_day(datetime.date(2020, 2, 3)):
            sat.train(RUN | {"save": "older", "exit_interval": 1})
        os.utime("older/run.json", (datetime.datetime(2020, 2, 3, 12).timestamp(),) * 2)
    monkeypatch.setenv("SAT_HOME", str(tmp_path / "another cache"))
    folder = "parts" if recorded else "older"
    sat.train(RUN | {"save": folder})
    close(weights(tmp_path / folder), weights(tmp_path / "whole"), 0)
    assert re.match(rf"\d\d \w+ {datetime.date.today().year}", read("data.jsonl", tokenizer.chat_template)[0])


def _without_first_day(identity):
    state = identity.state
    return lambda self: {key: value for key, value in state(self).items() if key != "first_day"}
