"""Tools, null fields and named templates, in `apply_chat_template` and `generate`, against transformers."""

import enum
import json
import random
from pathlib import Path
from typing import Any, Literal

import pytest
import torch
from tokenizers.processors import TemplateProcessing

from sat import AutoModel
from sat.cli import main
from sat.data_utils.conversation_encoder import ConversationEncoder
from sat.data_utils.records import Record
from sat.errors import CheckpointError, ConfigError, InputError
from sat.tokenization import Tokenizer
from sat.tokenization.tool_schemas import tool_schemas
from support import byte_tokenizer, tiny_hf

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}/{{ m.thinking }}/"
    "{{ m.content }}{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking is false %}no{% endif %}{% endif %}"
)
NAMED = {"default": "D" + TEMPLATE, "tool_use": "T" + TEMPLATE, "rag": "R" + TEMPLATE}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CHAT = [
    {"role": "user", "content": "Rain?", "tool_calls": None},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "Ask.", "thinking": None},
    {"role": "tool", "content": "dry", "tool_calls": None},
]


class Unit(enum.Enum):
    METRIC, OTHER = "metric", 2


def weather(city: str, days: int | None = None) -> str:
    """Get the weather.

    Args:
        city (str): Its name,
            note: in English. (choices: [" Oslo", "Rome"])

        days: How far ahead.

    Returns:
        A forecast,
        in words.

    Raises:
        KeyError: never.
    """


def clock() -> Unit:
    """Tell the time."""


def test_a_function_gets_the_schema_that_transformers_gives_it():
    from transformers.utils import get_json_schema

    rng = random.Random(0)

    def hint(depth):
        plain = [int, float, str, bool, list, dict, tuple, Unit, Literal["a", 1], Literal["b"]]
        if not depth:
            return rng.choice(plain)
        a, b = hint(depth - 1), hint(rng.randrange(depth))
        return rng.choice([a, list[a], list[Any], dict[str, a], tuple[a, b], a | b, a | None, a | b | None])

    def tool(a, b=1):
        """Do it.

        Args:
            b: Second.
            a: First.
        """

    for function in (weather, clock):
        assert json.dumps(tool_schemas([function])) == json.dumps([get_json_schema(function)])
    for _ in range(200):
        tool.__annotations__ = {"a": hint(2), "b": hint(1), "return": rng.choice([hint(1), set, None])}
        assert json.dumps(tool_schemas([tool])) == json.dumps([get_json_schema(tool)])


def undescribed(a: int):
    """No arguments."""


def custom(a: set):
    """Do it.

    Args:
        a: A set.
    """


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([lambda: 0], "no docstring"),
        ([undescribed], "undescribed needs .* 'a'"),
        ([custom], "argument 'a': JSON has no type"),
        ("[{", "not valid JSON"),
        (weather, "should be a list"),
    ],
)
def test_a_tool_that_cannot_be_described(tools, message):
    with pytest.raises(InputError, match=message):
        tool_schemas(tools)


@pytest.fixture
def folder(tmp_path):
    """A checkpoint whose templates transformers has saved."""
    from transformers import AutoTokenizer

    tiny_hf(vocab_size=257, n_positions=1024).save_pretrained(tmp_path / "hf")
    byte_tokenizer().save_pretrained(tmp_path / "plain")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "plain")
    tokenizer.chat_template = NAMED
    tokenizer.save_pretrained(tmp_path / "hf")
    return tmp_path / "hf"


def test_named_templates_are_read_chosen_saved_and_exported(folder, tmp_path):
    from transformers import AutoTokenizer

    model, theirs = AutoModel.from_pretrained(folder)[0], AutoTokenizer.from_pretrained(folder)
    for options in ({}, {"tools": [weather]}, {"tools": []}, {"chat_template": "rag"}, {"chat_template": "{{ 7 }}"}):
        expected = theirs.apply_chat_template(CHAT, tokenize=False, **options)
        assert model.tokenizer.apply_chat_template(CHAT, **options) == expected and "None" not in expected
    with pytest.raises(InputError, match=r"no chat template named 'rug'.*rag"):
        model.tokenizer.apply_chat_template(CHAT, chat_template="rug")

    model.save_pretrained(tmp_path / "saved")
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == NAMED
    model.tokenizer.chat_template = TEMPLATE  # the old ones must not come back, and take over when there are tools
    for target in (tmp_path / "new", tmp_path / "out"):
        model.save_pretrained(target, "hf", overwrite=True)
        assert AutoTokenizer.from_pretrained(target).chat_template == TEMPLATE
    model.tokenizer.save_pretrained(folder)
    assert Tokenizer.from_folder(folder).chat_template == TEMPLATE
    model.tokenizer.chat_template = {"../up": TEMPLATE}
    with pytest.raises(CheckpointError, match="cannot be that of a file"):
        model.tokenizer.save_pretrained(folder)


def test_generate_passes_tools_and_variables(folder, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(folder)[0], AutoTokenizer.from_pretrained(folder)
    theirs, chats, prompts, expected = AutoModelForCausalLM.from_pretrained(folder), [CHAT, CHAT[:1]], [], []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(
            chat, tools=[weather], enable_thinking=False, add_generation_prompt=True, return_tensors="pt"
        )
        prompts.append(inputs["input_ids"][0])
        new = theirs.generate(**inputs, max_new_tokens=6, do_sample=False)[0, len(prompts[-1]) :]
        expected.append(tokenizer.decode(new, skip_special_tokens=True))
    seen = []
    model.transformer.word_embeddings.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    options = {"template_args": {"enable_thinking": False}, "max_new_tokens": 6}
    for tools in ([weather], json.dumps(tool_schemas([weather]))):
        seen.clear()
        assert model.generate(CHAT, tools=tools, **options) == expected[0]
        assert torch.equal(seen[0][0], prompts[0])
        assert "".join(model.stream(CHAT, tools=tools, **options)) == expected[0]
        assert model.generate(chats, tools=tools, **options) == expected
    for prompt in ("Hi", ["Hi", CHAT], prompts[0]):
        with pytest.raises(InputError, match="go to the chat template"):
            model.generate(prompt, tools=[weather])
    with pytest.raises(ConfigError, match="Use a dict"):
        model.generate(CHAT, template_args="enable_thinking")
    with pytest.raises(InputError, match="cannot set 'tokenize'"):
        model.generate(CHAT, template_args={"tokenize": True})


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss"])
def test_generate_asks_with_the_ids_that_a_turn_was_learnt_after(folder, name):
    source = Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{name}.jinja"
    model = AutoModel.from_pretrained(folder)[0]
    model.tokenizer.chat_template = source.read_text("utf-8")
    turns = [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        {"from": "observation", "value": "dry"},
        {"from": "gpt", "value": "No."},
    ]
    tools = json.dumps([{"name": "weather", "description": "Get it.", "parameters": {"properties": {}}}])
    encoder = ConversationEncoder(model.tokenizer, model.tokenizer.eos_token_id)
    learnt_after = []
    for ids, mask in encoder.encode(Record({"conversations": turns, "tools": tools}, 1, "chat")):
        learnt_after += [ids[:i] for i in range(1, len(ids)) if mask[i] and not mask[i - 1]]
    seen = []
    model.transformer.word_embeddings.register_forward_pre_hook(lambda _, args: seen.append(args[0][0].tolist()))
    for end in (1, 3):
        model.generate(turns[:end], tools=tools, max_new_tokens=1)
    assert seen == learnt_after


def test_a_rendered_chat_gets_no_second_start_token(folder):
    model = AutoModel.from_pretrained(folder, bos_token_id=256)[0]
    seen = []
    model.transformer.word_embeddings.register_forward_pre_hook(lambda _, args: seen.append(args[0][0].tolist()))
    model.generate("<|endoftext|>" * 2, max_new_tokens=1)  # this tokenizer adds none, so both are the user's
    model.tokenizer.backend.post_processor = TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 256)])
    model.generate("<|endoftext|>Hi", max_new_tokens=1)
    model.generate("Hi", max_new_tokens=1)
    assert seen == [[256, 256], *[model.tokenizer.encode("Hi")] * 2]
