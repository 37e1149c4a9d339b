"""Chat templates: the same text as transformers, saved and read back, and refused when they misbehave."""

import json
import time
import tracemalloc
from datetime import datetime

import pytest
from tokenizers import processors

from sat.errors import CheckpointError, ConfigError, DownloadError, InputError, ModelNotFoundError
from sat.resources import locate
from sat.tokenization import Tokenizer, sandbox
from support import byte_tokenizer, edit_json

CHAT = [
    {"role": "system", "content": " Be <brief> & kind. "},
    {"role": "user", "content": "Is {{ 7 * 7 }} {% if %} 北京?\n"},
    {"role": "assistant", "content": "<think>hm</think>\n\nOui."},
    {"role": "user", "content": "Why?"},
]
CALL = [
    {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"z": "<é>", "a": 1}}}]},
    {"role": "tool", "content": "sun"},
]
TOOLS = [{"name": "weather", "description": "It's <b>météo</b> & more", "parameters": {"type": "object"}}]

HEADERS = """\
{{- bos_token }}
{%- set today = date_string if date_string is defined else strftime_now("%Y") %}
<|start_header_id|>system<|end_header_id|>
Year: {{ today }}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson(indent=2) }}
    {% endfor %}
{% endif %}
{% for turn in messages %}
    {% if 'tool_calls' in turn %}{% continue %}{% endif %}
    {{- '<|start_header_id|>' + turn.role + '<|end_header_id|>\\n\\n' + turn.content | trim + eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}
"""
INSTRUCTIONS = """\
{%- set turns = messages | rejectattr("role", "equalto", "system") | list %}
{{- bos_token }}
{%- for turn in turns %}
    {%- if loop.index > 3 %}{% break %}{% endif %}
    {%- if (turn.role == "user") != (loop.index is odd) %}{{ raise_exception("Roles must alternate") }}{% endif %}
    {%- if turn.role == "user" %}[INST] {{ turn.content }} [/INST]
    {%- else %} {% generation %}{{ turn.content + eos_token }}{% endgeneration %}{% endif %}
{%- endfor %}"""
MARKUP = """\
{%- set seen = namespace(last=-1) %}
{%- for turn in messages[::-1] if turn.role == "user" and seen.last < 0 %}{% set seen.last = loop.index0 %}{% endfor %}
{%- for tool in tools or [] %}<tool>{{ tool | tojson }}</tool>{% endfor %}
{%- for turn in messages %}
    {{- '<|im_start|>' ~ turn.role ~ seen.last ~ '\\n' ~ (turn.content or '').split('</think>')[-1].lstrip('\\n') }}
    {%- for call in turn.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{% if enable_thinking is false %}<think>{% endif %}{% endif %}"""


def oracle(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def chatting(template):
    tokenizer = byte_tokenizer()
    tokenizer.backend.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", None, [("<|endoftext|>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = template
    return tokenizer


def agree(ours, theirs, messages, **options):
    for prompt in (False, True):
        options["add_generation_prompt"] = prompt
        text = theirs.apply_chat_template(messages, tokenize=False, **options)
        assert ours.apply_chat_template(messages, **options) == text
        ids = theirs.apply_chat_template(messages, return_dict=False, **options)
        assert ours.apply_chat_template(messages, tokenize=True, **options) == ids


def test_a_published_template():
    try:
        folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    except (DownloadError, ModelNotFoundError) as error:
        pytest.skip(f"needs SmolLM2's tokenizer from the Hugging Face hub: {error}")
    ours, theirs = Tokenizer.from_folder(folder), oracle(folder)
    assert ours.chat_template == theirs.chat_template
    agree(ours, theirs, CHAT)
    agree(ours, theirs, CHAT[1:2])


@pytest.mark.parametrize(
    "template",
    [HEADERS, INSTRUCTIONS, MARKUP, {"default": INSTRUCTIONS, "tool_use": MARKUP}],
    ids=["llama", "mistral", "qwen", "named"],
)
def test_templates_are_saved_and_rendered_as_in_transformers(template, tmp_path):
    chatting("an earlier one").save_pretrained(tmp_path)
    chatting(template).save_pretrained(tmp_path)
    ours, theirs = Tokenizer.from_folder(tmp_path), oracle(tmp_path)
    assert ours.chat_template == template
    agree(ours, theirs, CHAT)
    agree(ours, theirs, CHAT + CALL, tools=TOOLS, enable_thinking=False, date_string="today", eos_token="!")


def test_messages_stay_text_and_the_date_is_todays():
    tokenizer = chatting("{{ messages[0].content }}|{{ strftime_now('%Y') }}")
    assert tokenizer.apply_chat_template(CHAT[1:2]) == f"{CHAT[1]['content']}|{datetime.now().year}"


def test_the_file_outranks_the_config_and_may_come_from_windows(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=MARKUP)
    tokenizer = Tokenizer.from_folder(tmp_path)
    assert tokenizer.chat_template == MARKUP
    (tmp_path / "chat_template.jinja").write_text(HEADERS, "utf-8-sig", newline="\r\n")
    assert Tokenizer.from_folder(tmp_path).chat_template == HEADERS
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    assert Tokenizer.from_folder(tmp_path).chat_template is None


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, InputError, "no chat template"),
        ("", InputError, "template is empty"),
        ({"rag": "x"}, InputError, "templates rag, and none named 'default'"),
        ("\n{% if x %}{{ 1 + }}", ConfigError, "line 2: .*syntax error"),
        ("\n\n{{ raise_exception('No system role') }}", InputError, "refuses these messages: No system role.*line 3"),
        ("\n{{ messages[0].a.b }}", InputError, "line 2: .*no attribute 'a'"),
        ("{{ messages.__class__ }}", ConfigError, "'__class__' of a list"),
        ("{{ raise_exception['__globals__'] }}", ConfigError, "'__globals__'"),
        ("{{ '{0.__class__}'.format(messages) }}", ConfigError, "'__class__'"),
        ("{{ messages.pop() }}", ConfigError, "'pop'.*change its inputs"),
        ("{% include 'other.jinja' %}", InputError, "template failed"),
    ],
)
def test_templates_that_cannot_be_used(template, error, message):
    with pytest.raises(error, match=message):
        chatting(template).apply_chat_template(list(CHAT))


BIG = "{% set big = 'x' * 2000000 %}{% set ns = namespace(x=big) %}"
FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
TIME, SIZE, TOTAL, BITS = "limit of 0.54 seconds", "limit of 10,000,000 char", "total over the limit", "16,384 bits"
RUNAWAY = {
    "nested loops": (FOREVER.replace("BODY", ""), TIME),
    "branching recursion": (
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
        TIME,
    ),
    "a loop inside a filter": ("{{ range(99999) | select('in', [-1] * 99999) | list }}", TIME),
    "a long attribute path": ("{{ (['a'] * 9999) | map(attribute='0.' * 9999 + '0') | list }}", TIME),
    "endless recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion limit"),
    "a recursive loop": ("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion limit"),
    "endless output": (FOREVER.replace("BODY", "x" * 5000), SIZE),
    "endless output to a block": (BIG + "{% set a %}" + FOREVER.replace("BODY", "{{ big }}") + "{% endset %}", TOTAL),
    "copies kept by recursion": (BIG + "{% macro f(a) %}{{ f(a[1:]) }}{% endmacro %}{{ f(big) }}", TOTAL),
    "doubling with +": (BIG + FOREVER.replace("BODY", "{% set ns.x = ns.x + ns.x %}"), SIZE),
    "doubling with ~": (BIG + FOREVER.replace("BODY", "{% set ns.x = ns.x ~ ns.x %}"), SIZE),
    "doubling a list": (BIG + FOREVER.replace("BODY", "{% set ns.x = [ns.x, ns.x] %}"), SIZE),
    "doubling varargs": (BIG + "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f(big) }}", SIZE),
    "squaring": ("{% set ns = namespace(x=3) %}" + FOREVER.replace("BODY", "{% set ns.x = ns.x * ns.x %}"), BITS),
    "a power": ("{{ 9 ** (9 ** 9) }}", BITS),
    "a computed width": ("{{ '%*s' % (10 ** 10, 'x') }}", "computed width"),
    "a nested width": ("{{ '{:{}}'.format('x', 10 ** 10) }}", "computed width"),
    "a long source": ("{{ 1 }}" * 30_000, "limit of 200,000 characters"),
}
for expression in [
    "'x' * 10 ** 10",
    "10 ** 10 * [1]",
    "[big] * 9999",
    "'x' | center(10000000000)",
    "'x'.ljust(10 ** 10)",
    "'1'.zfill(10 ** 10)",
    "'\\t'.expandtabs(10 ** 9)",
    "('\\n' * 9999) | indent(big)",
    "'a\\nb' | indent(width=10 ** 10)",
    "'%9999999999s' % 'x'",
    "'%9999999999s' | format('x')",
    "('%(a)s' * 9999) % {'a': big}",
    "'{:>9999999999}'.format('x')",
    "('{0}' * 9999).format(big)",
    "big | replace('x', big)",
    "big.replace('', big)",
    "big.translate({120: big})",
    "big | join(big)",
    "big.join(range(9999) | map('string'))",
    "range(9999) | map(attribute='a', default=big) | sort",
    "[1] | batch(10 ** 10, 0) | list",
    "[1] | slice(10 ** 10) | list",
    "[[1]] | tojson(indent=10 ** 10)",
    "range(9999) | list | tojson(separators=[big, big])",
    "1 | round(-(10 ** 10))",
    "big | wordwrap(1)",
    "big.strip(big)",
]:
    RUNAWAY[expression] = (BIG + "{{ " + expression + " }}", SIZE)


@pytest.mark.parametrize("name", RUNAWAY)
def test_a_runaway_template_is_refused_quickly_and_in_little_memory(name, monkeypatch):
    template, limit = RUNAWAY[name]
    if TIME in limit:  # in the other cases, a shorter time would race the limit that they test
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.5)
    tokenizer, start = chatting(template), time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=f"^tokenizer.chat_template.*{limit}"):
            tokenizer.apply_chat_template(CHAT)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert time.process_time() - start < 3 and peak < 250e6


LIMITED_OPERATIONS = """\
{%- macro twice(text) %}{{ text * 2 }}{{ varargs }}{% endmacro %}
{%- for key, value in messages[0].items() %}{{ twice(key, 1) ~ value | length ~ none ~ missing }}{% endfor %}
{%- set a, b = 2 ** 10 - 1, 7 % 4 %}{{ '%5d %s' % (a, b) }} {{ '%.2f' | format(a * 0.5) }}
{{ '{:>6}{x}'.format(a, x=b) }}
{{ messages | map(attribute='role') | join(', ') | replace('user', 'me') | center(50) }} {{ missing | join }}
{{ '-'.join(messages | map(attribute='role') | reverse) }} {{ 'a\\nb' | indent(2, true) }} {{ '7'.zfill(3) }}
{{ range(5) | batch(2, 0) | list }} {{ range(5) | slice(2) | list }} {{ 2.567 | round(1) }} {{ [1, 2] | sum }}
{{ {'a': (1, [2])} | tojson(separators=(',', ':'), sort_keys=true) }} {{ ' a, '.strip(' ,') }} {{ none }} {{ 1 < 2 }}
{% filter upper %}
{% for turn in messages[1:] if turn.role != 'user' %}{{ loop.length }}{{ turn }}{% endfor %}{% endfilter %}
{% set block | trim %} {{ '<b>' | e }}{{ '<b>' | safe + '<' }} {% endset %}{{ block }}"""


def test_the_limits_change_no_result(tmp_path):
    chatting(LIMITED_OPERATIONS).save_pretrained(tmp_path)
    agree(Tokenizer.from_folder(tmp_path), oracle(tmp_path), CHAT)


def test_a_long_conversation_is_within_the_limits(tmp_path):
    chatting(MARKUP).save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "word " * 800}, {"role": "assistant", "content": "Yes."}] * 1000
    expected = oracle(tmp_path).apply_chat_template(messages, tokenize=False)
    assert len(expected) > 4_000_000 and Tokenizer.from_folder(tmp_path).apply_chat_template(messages) == expected


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ("Hello", {}, "should be a list.*got str"),
        (CHAT[0], {}, "should be a list.*got dict"),
        ([], {}, "an empty list"),
        ([CHAT], {}, r"messages\[0\] is of type list"),
        ([CHAT[0], {"content": "x"}], {}, r"messages\[1\] has no role"),
        ([{"role": "user", "text": "x"}], {}, "no content; its keys are role, text"),
        ([{"role": "user", "content": 3}], {}, "of type int"),
        (CHAT, {"tools": [print]}, "JSON schema"),
        (CHAT, {"return_tensors": "pt"}, "no option 'return_tensors'"),
    ],
)
def test_malformed_calls(messages, options, message):
    with pytest.raises(InputError, match=message):
        chatting(MARKUP).apply_chat_template(messages, **options)


def test_errors_name_the_file_that_holds_the_template(tmp_path):
    chatting("{% for %}").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"chat_template\.jinja, line 1"):
        Tokenizer.from_folder(tmp_path).apply_chat_template(CHAT)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": [{"name": "default"}]}))
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json: chat_template should be"):
        Tokenizer.from_folder(tmp_path)
    with pytest.raises(InputError, match="should be text"):
        chatting(3)
