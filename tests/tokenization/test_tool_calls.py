"""Reading tool calls: back from every chat template that TRL's package carries, and from whatever a model may write."""

import random

import pytest

from data_utils.test_published_templates import END_OF_TURN, TEMPLATES, tokenizer_pair
from sat.errors import ConfigError
from sat.tokenization.chat_format import ChatFormat
from sat.tokenization.tool_calls import SYNTAXES, ToolCall, split_tool_calls
from sat.tokenization.tool_format import ToolFormat, tool_messages, with_tools
from sat.tokenization.tool_schemas import tool_schemas


def look_up(word: str, count: int = 1, extra: list | None = None):
    """Find a word.

    Args:
        word: The word.
        count: How often.
        extra: Anything.
    """


TOOLS, ASKED = tool_schemas([look_up]), [{"role": "user", "content": "Find it."}]
CALLS = [
    ToolCall("look_up", {"word": 'é "b": {c=True}\n(d) <e>', "count": -3, "extra": ["x", True, None, {"k": 1.5e-7}]}),
    ToolCall("look_up", {"word": "7"}),
]
PUBLISHED = {path.stem: path for path in TEMPLATES if "training" not in path.stem}
#: One template for each syntax and for each way to lack tools, with the syntax that a run uses. The others are slow.
QUICK = {"qwen3": "hermes", "llama3_1": "llama", "mistral_nemo": "mistral_json", "mistral_medium_3_5": "mistral"}
QUICK |= {"gptoss": "gpt_oss", "gemma4": "gemma", "lfm2_2_5_v3": "python", "qwen3_5_think": "qwen_xml", "glm5": "glm"}
QUICK |= {"inkling": "inkling", "minicpm5": "xml", "smollm2": "hermes", "smolvlm": "hermes", "lfm2": "hermes"}


def written_turn(tokenizer, calls):
    """Return the template's text from the start of a turn of calls to the start of the next turn."""
    chat_format, results = ChatFormat(tokenizer), tool_messages("", calls, ["One", "Two"])
    prompt, whole = (chat_format.render(ASKED + more, TOOLS, add_generation_prompt=True) for more in ([], results))
    return whole.rpartition("Find it.")[2].removeprefix(prompt.rpartition("Find it.")[2]), results[1:]


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in PUBLISHED])
def test_a_templates_calls_are_read_back_and_its_text_for_results_is_found(name):
    original, theirs = tokenizer_pair(PUBLISHED[name].read_text("utf-8"))
    tokenizer = with_tools(original)
    tool_format = ToolFormat(tokenizer, tokenizer.encode("<|im_end|>") if name.startswith("olmo3") else ())
    assert tool_format.syntax == QUICK.get(name, tool_format.syntax) and with_tools(tokenizer) is tokenizer
    assert tool_format.has_parallel_calls == (name not in ("llama3_1", "llama3_2", "gptoss"))
    assert "Find a word" in ChatFormat(tokenizer).render(ASKED, TOOLS, add_generation_prompt=True)

    calls = CALLS if tool_format.has_parallel_calls else CALLS[:1]
    if name == "lfm2_2_5_vl_v2":  # it does not escape quotes
        calls = [CALLS[0]._replace(arguments=CALLS[0].arguments | {"word": "a b"}), CALLS[1]]
    text, results = written_turn(tokenizer, calls)
    after = tool_format.after_calls(ASKED, results, TOOLS, {})
    assert text.endswith(after) and after.startswith((*END_OF_TURN, "<|END_RESPONSE|>")) and "One" in after
    content, found = split_tool_calls(text.removesuffix(after), tool_format.syntax, TOOLS)
    assert found == calls and "look_up" not in content

    if tokenizer is not original:  # the plain convention changes no other chat, and transformers renders it alike
        chat = [*ASKED, {"role": "assistant", "content": "Here."}]
        assert ChatFormat(tokenizer).render(chat) == ChatFormat(original).render(chat)
        chat = [*ASKED, *tool_messages("So.", calls, ["One", "Two"])]
        if name in ("smollm2", "gemma3", "llama3"):
            expected = theirs.apply_chat_template(chat, TOOLS, chat_template=tokenizer.chat_template, tokenize=False)
            assert tokenizer.apply_chat_template(chat, tools=TOOLS) == expected


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v5"])
def test_deepseeks_calls_are_read_although_its_templates_list_no_tools(name):
    if name not in PUBLISHED:
        pytest.skip("needs TRL's templates")
    tokenizer = tokenizer_pair(PUBLISHED[name].read_text("utf-8"))[0]
    assert ToolFormat(tokenizer).syntax == "deepseek"
    assert split_tool_calls(written_turn(tokenizer, CALLS)[0], "deepseek")[1] == CALLS


def test_the_plain_convention_for_a_model_without_a_template():
    tokenizer = tokenizer_pair("")[0]
    chat = [{"role": "system", "content": "Be brief."}, *ASKED, *tool_messages("So.", [CALLS[1]] * 2, ["One", "Two"])]
    call = '<tool_call>{"name": "look_up", "arguments": {"word": "7"}}</tool_call>'
    assert with_tools(tokenizer).apply_chat_template(chat, tools=[{"name": "f"}], add_generation_prompt=True) == (
        '<s>System:\nBe brief.\n\nUser:\nYou can call these tools:\n{"name": "f"}\n'
        'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call> and end your turn.\n\nFind it.\n\n'
        f"Assistant:\nSo.{call}{call}</s>\n\n"
        "User:\n<tool_response>One</tool_response>\n<tool_response>Two</tool_response>\n\nAssistant:\n"
    )
    assert not tokenizer.chat_template


def test_the_plain_convention_shows_the_tools_in_a_chat_without_a_user():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "So."}]
    text = with_tools(tokenizer_pair("")[0]).apply_chat_template(chat, tools=[{"name": "f"}])
    assert text.startswith('<s>System:\nYou can call these tools:\n{"name": "f"}\n')
    assert text.endswith("Be brief.\n\nAssistant:\nSo.</s>\n\n")


@pytest.mark.parametrize("name", ["gptoss", "muse_glimmer", "qwen3_coder_v2", "qwen3"])
def test_a_tool_needs_no_description_and_no_parameters(name):
    tokenizer, theirs = tokenizer_pair(PUBLISHED[name].read_text("utf-8"))
    bare, empty = {"name": "wait"}, {"description": "", "parameters": {"type": "object", "properties": {}}}
    needed = {"gptoss": ["description"], "muse_glimmer": empty, "qwen3_coder_v2": ["parameters"], "qwen3": []}[name]
    tools = [{"type": "function", "function": bare | {field: empty[field] for field in needed}}]
    expected = theirs.apply_chat_template(ASKED, tools, tokenize=False)
    assert ChatFormat(tokenizer).render(ASKED, [{"type": "function", "function": bare}]) == expected


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12345", "12345"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": ["string", "null"]}, '"quoted"', '"quoted"'),
        ({"type": ["string", "number"]}, "7", 7),
        ({"type": "string"}, "null", "null"),
        (True, "[1]", [1]),
    ],
)
def test_an_argument_in_tags_gets_a_type_that_its_schema_allows(schema, text, value):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
    written = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>"
    assert split_tool_calls(written, "qwen_xml", tools)[1] == [ToolCall("f", {"a": value})]


def test_a_template_whose_calls_cannot_be_read_is_refused_by_name():
    calls = "{% for c in m.tool_calls %}CALL {{ c.function.name }} WITH {{ c.function.arguments | tojson }}{% endfor %}"
    tokenizer = tokenizer_pair("{{ tools }}{% for m in messages %}{{ m.content }}" + calls + "</s>{% endfor %}")[0]
    with pytest.raises(ConfigError, match=r"template of odd/model writes .* cannot read: .*CALL look_up WITH"):
        ToolFormat(with_tools(tokenizer), owner="odd/model")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    with pytest.raises(ConfigError, match="template of odd/model has no end token"):
        ToolFormat(with_tools(tokenizer), owner="odd/model")


CALL = '{"name": "f", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("syntax", "text", "content", "count"),
    [
        ("hermes", f"So. <tool_call>{CALL}", "So. ", 1),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call> Done.', "", 1),
        ("hermes", f"<tool_call>{CALL}</tool_call></think>No.", None, 0),
        ("hermes", f"<think><tool_call>{CALL}</tool_call>", None, 0),
        ("llama", f"Hm.<|python_tag|>{CALL}; {CALL}", "Hm.", 2),
        ("llama", '{"name": "Ann", "age": 3}', None, 0),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "", 1),
        ("gpt_oss", 'Hm.<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}', "Hm.", 1),
        ("python", "<|tool_call_start|>[f(a = 1)]<|tool_call_end|>It's (nearly) done.", "", 1),
    ],
)
def test_what_models_write_and_templates_do_not(syntax, text, content, count):
    expected = (text if content is None else content, [ToolCall("f", {"a": 1})] * count)
    assert split_tool_calls(text, syntax) == expected


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": }}'),
        ("hermes", '<tool_call>{"name": ["f"], "arguments": {}}'),
        ("hermes", "<tool_call>f"),
        pytest.param("hermes", "<tool_call>" + "[" * 100_000, id="deep"),
        ("python", "<function_calls>f(a=__import__('os').getpid())"),
        ("python", "<function_calls>f(1)"),
        ("qwen_xml", "<tool_call>\n<function=f>\n<parameter=a>\n1"),
        ("gemma", '<|tool_call>call:f{a:<|"|>open}'),
    ],
)
def test_a_broken_call_has_an_error(syntax, text):
    [call] = split_tool_calls(text, syntax)[1]
    assert call.error.startswith("the call cannot be read") and not call.name


PIECES = [
    "<tool_call>",
    "<function=",
    "<parameter=",
    "</parameter>",
    "<arg_key>",
    "</arg_key><arg_value>",
    "<|tool_call>",
]
PIECES += ['<|"|>', "[TOOL_CALLS]", "<function_calls>", '<function name="', '<param name="a">', " to=functions.", CALL]
PIECES += ["<|python_tag|>", "<|channel|>", '"name":', "f", "f(", "a=", *"{}[]()<>'\"\\,: \n1"]


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_any_text_is_read_without_raising(syntax):
    draw = random.Random(0)
    for _ in range(1000):
        text = "".join(draw.choices(PIECES, k=draw.randrange(12)))
        content, calls = split_tool_calls(text, syntax, TOOLS)
        assert text.startswith(content) and (calls or content == text)
        assert all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in calls)
