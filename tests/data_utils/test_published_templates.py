"""The rule for labels under every chat template that TRL's package carries, with transformers as the oracle."""

import copy
import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from sat.data_utils.conversation_encoder import ConversationEncoder
from sat.data_utils.records import Record
from sat.errors import DataError
from sat.tokenization import Tokenizer

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
pytestmark = pytest.mark.filterwarnings("ignore::sat.errors.SatWarning")


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*cities, **more):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    calls = [{"id": f"call0000{n}", "type": "function", "function": call} for n, call in enumerate(calls)]
    return answer("", tool_calls=calls, **more)


def result(text, number=0):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": text}


SYSTEM = {"role": "system", "content": "Speak plainly."}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Gives a forecast.", "parameters": CITY}}]
TURNS = [user("Add 1, 2."), answer("Three."), user("Add 4."), answer("Seven."), user("Add 2."), answer("Nine é.")]
THOUGHTS = [answer("Three.", reasoning_content="One plus two."), answer("Seven.", reasoning_content="Three plus four.")]
CALL = [user("Go out?"), calling("Oslo"), result("Hail"), answer("Stay in."), user("Sure?"), answer("Quite.")]
CHATS = {
    "one turn": {"messages": TURNS[:2]},
    "several turns": {"messages": TURNS},
    "system": {"messages": [SYSTEM, *TURNS[:4]]},
    "reasoning off": {"messages": TURNS[:4], "chat_template_kwargs": {"enable_thinking": False}},
    "reasoning": {"messages": [SYSTEM, TURNS[0], THOUGHTS[0], TURNS[2], THOUGHTS[1]]},
    "think tags": {"messages": [TURNS[0], answer("<think>\nOne plus two.\n</think>\n\nThree."), *TURNS[2:4]]},
    "tools": {"messages": [SYSTEM, *CALL], "tools": TOOLS},
    "calls without schemas": {"messages": CALL},
    "null content": {"messages": [CALL[0], CALL[1] | {"content": None}, *CALL[2:4]], "tools": TOOLS},
    "two calls": {"messages": [CALL[0], calling("Oslo", "Lima"), CALL[2], result("Fog", 1), CALL[3]], "tools": TOOLS},
    "reasoning and tools": {
        "messages": [CALL[0], calling("Oslo", reasoning_content="Look it up."), CALL[2], THOUGHTS[0]],
        "tools": TOOLS,
    },
}
#: The tokens at which the published models stop.
END_OF_TURN = (
    *("</s>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eot|>", "<|return|>", "<|call|>", "<|END_OF_TURN_TOKEN|>"),
    *("<|user|>", "<|observation|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "</assistant>"),
    *("<|content_model_end_sampling|>", "<｜end▁of▁sentence｜>"),
)
#: What the published tokenizers have as added tokens.
MARKERS = r"<[|｜][^<>\s'\"]*>|<[^<>\s'\"]*[|｜]>|<\w+_of_\w+>|</?think>|</assistant>|\[/?[A-Z_]{4,}\]"


def tokenizer_pair(template):
    """Our tokenizer and transformers' for a template. Some merges span the boundary between a prompt and its answer."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ċ", "Ċ"), ("Ġ", "T"), ("Ċ", "S"), (":", "Ġ"), ("Ċ", "<")]
    vocabulary = {token: number for number, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    roles = ["<|system|>", "<|user|>", "<|assistant|>"]
    backend.add_special_tokens(["<s>", "</s>", *roles, *sorted(set(re.findall(MARKERS, template)))])
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    ours = Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>"})
    ours.chat_template = theirs.chat_template = template
    return ours, theirs


def learnt_spans(samples):
    """Each run of learnt tokens, with all the ids before it."""
    for ids, mask in samples:
        position = 0
        for is_learnt, run in itertools.groupby(mask):
            end = position + len(list(run))
            if is_learnt:
                yield ids[:position], ids[position:end]
            position = end


def respelled(messages, reasoning_field, json_arguments, in_parts):
    """The messages with reasoning in another field (None: in think tags), and perhaps other types for the rest."""
    messages = copy.deepcopy(messages)
    for message in messages:
        thought, content = thought_and_text(message)
        if thought and reasoning_field != "as given":
            message.pop("reasoning_content", None)
            if reasoning_field:
                message |= {"content": content, reasoning_field: thought}
            else:
                message["content"] = f"<think>\n{thought}\n</think>\n\n{content}"
        for call in message.get("tool_calls", []) if json_arguments else []:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if in_parts and message["content"] is not None:
            message["content"] = [{"type": "text", "text": message["content"]}]
    return messages


def thought_and_text(message):
    thought, _, text = (message["content"] or "").rpartition("</think>\n\n")
    return message.get("reasoning_content", thought.removeprefix("<think>").strip()), text


def words(message):
    """What must be found in the text if a message is rendered, apart from its reasoning."""
    cities = [call["function"]["arguments"]["city"] for call in message.get("tool_calls", [])]
    return cities or [thought_and_text(message)[1]]


class Oracle:
    """What transformers renders for a chat, once its fields are spelled as the template reads them."""

    def __init__(self, theirs, chat):
        self.theirs, self.chat = theirs, chat
        self.turns = [index for index, message in enumerate(chat["messages"]) if message["role"] == "assistant"]
        faults = {}
        for types in itertools.product([False, True], repeat=2):
            self.messages = respelled(chat["messages"], "as given", *types)
            faults[types] = self._fault()
            if faults[types] is None:
                break
        #: Why the chat cannot be learnt with this template, or None.
        self.fault = faults[types] and min(faults.values())
        if self.fault is None and any(thought_and_text(message)[0] for message in chat["messages"]):
            self.messages = respelled(chat["messages"], self._reasoning_field(types), *types)

    def render(self, count, is_prompt, **more):
        arguments = more | self.chat.get("chat_template_kwargs", {}) | {"add_generation_prompt": is_prompt}
        tools = self.chat.get("tools")
        return self.theirs.apply_chat_template(self.messages[:count], tools=tools, tokenize=False, **arguments)

    def _fault(self):
        messages = self.chat["messages"]
        for previous, index in itertools.pairwise([-1, *self.turns]):
            try:
                prompt, finished = self.render(index, True), self.render(index + 1, False)
            except Exception:
                return "transformers raises"
            for text, part in ((prompt, messages[previous + 1 : index]), (finished, [messages[index]])):
                if any(word not in text for message in part for word in words(message)):
                    return "drops a turn"
            if "{'city'" in finished or "[{'type': 'text'" in finished:
                return "prints Python's syntax"
        return None

    def _reasoning_field(self, types):
        first, source = self.turns[0], re.sub(r"(?s)\{#.*?#\}", "", self.theirs.chat_template)
        thought, _ = thought_and_text(self.chat["messages"][first])
        as_given = self.render(first + 1, False, enable_thinking=True)
        for name in ("reasoning_content", "reasoning", "thinking"):
            self.messages = respelled(self.chat["messages"], name, *types)
            text = self.render(first + 1, False, enable_thinking=True)
            if thought in text:
                return "as given" if "".join(text.split()) == "".join(as_given.split()) else name
        if "reasoning_content" in self.chat["messages"][first] and "reasoning_content" in source:
            return "reasoning_content"  # it is rendered before tool calls only
        return None

    def texts(self, index):
        """The prompt for a turn, and the text through it. Reasoning is switched on if the prompt rules it out."""
        prompt, finished = self.render(index, True), self.render(index + 1, False)
        if thought_and_text(self.chat["messages"][index])[0] and prompt.rstrip().endswith(("</think>", "<channel|>")):
            on = {"enable_thinking": True, "thinking": True}
            return self.render(index, True, **on), self.render(index + 1, False, **on)
        return prompt, finished


def check_chat(ours, theirs, encoder, chat):
    """Assert that a chat's samples follow the rule. Return why it is refused, if it must be."""
    oracle = Oracle(theirs, chat)
    if oracle.fault == "transformers raises" and chat["messages"][1]["content"] is None:
        oracle = Oracle(theirs, chat | {"messages": [m | {"content": m["content"] or ""} for m in chat["messages"]]})
    if oracle.fault in ("drops a turn", "transformers raises"):
        with pytest.raises(DataError, match=r"^line 1: .*(does not render|chat template (refuses|failed))"):
            encoder.encode(Record(chat, 1, "line 1"))
        return oracle.fault
    assert oracle.fault is None
    samples = encoder.encode(Record(chat, 1, "line 1"))
    spans = list(learnt_spans(samples))
    assert len(spans) == len(oracle.turns)

    in_order = []
    for index in oracle.turns:
        prompt, finished = oracle.texts(index)
        prompt_ids = theirs.encode(prompt, add_special_tokens=False)
        [ids] = [ids for before, ids in spans if before == prompt_ids]
        in_order.append((prompt_ids, ids))
        assert ids[-1] in theirs.added_tokens_decoder and ids[-1] not in ids[:-1]

        message = chat["messages"][index]
        thought, learnt, first_word = thought_and_text(message)[0], theirs.decode(ids), words(message)[0]
        if finished.startswith(prompt) and thought in finished[len(prompt) :]:
            rest = finished[len(prompt) :]
            if prompt.endswith("<think>"):  # the block is open, and must not be opened twice
                rest = rest.removeprefix("<think>")
        else:  # the finished text does not follow the prompt, so only the answer's own words can be compared
            lead = learnt[: learnt.index(first_word)]
            rest = lead + finished[finished.rindex(first_word) :]
            assert learnt.count(thought) == 1 if thought else "<think>" not in lead
            assert not any(word in lead for earlier in chat["messages"][:index] for word in words(earlier))
            own_turn = prompt[prompt.rindex(words(chat["messages"][index - 1])[0]) :] + learnt
            assert re.findall("</?think>", own_turn) in ([], ["</think>"], ["<think>", "</think>"])
        if rest.startswith(learnt):  # what is left belongs to no turn, or opens the next
            left = rest[len(learnt) :].strip()
            assert learnt.endswith(END_OF_TURN)
            assert left in ("", "</s>") or oracle.render(oracle.turns[0], True).rstrip().endswith(left)
        else:  # the template has no end-of-turn token
            assert learnt == rest.rstrip() + "</s>" and not rest.rstrip().endswith(END_OF_TURN)

    if rest.startswith(learnt) and finished == prompt + rest:
        assert ours.decode(samples[-1][0]) == finished
    alone = [a + b for a, b in in_order if not any(later[: len(a + b)] == a + b for later, _ in in_order)]
    assert len(samples) == len(alone)
    return None


@pytest.mark.quick_cases(10)
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_every_turn_is_learnt_after_the_prompt_that_transformers_renders(path, record_property):
    ours, theirs = tokenizer_pair(path.read_text(encoding="utf-8"))
    encoder = ConversationEncoder(ours, ours.eos_token_id)
    refused = {}
    for name, chat in CHATS.items():
        try:
            refused[name] = check_chat(ours, theirs, encoder, chat)
        except BaseException as error:
            error.add_note(f"The chat: {name}")
            raise
    record_property("refused", refused)
    assert refused["one turn"] is None and refused["several turns"] is None


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_the_shortcut_for_long_conversations_changes_nothing(path, monkeypatch):
    ours, _ = tokenizer_pair(path.read_text(encoding="utf-8"))
    encoder = ConversationEncoder(ours, ours.eos_token_id)

    def outcome(chat, many_turns):
        monkeypatch.setattr("sat.data_utils.turns._MANY_TURNS", many_turns)
        try:
            return encoder.encode(Record(chat, 1, "line 1"))
        except DataError as error:
            return str(error)

    for messages in ([SYSTEM, *TURNS], [TURNS[0], THOUGHTS[0], *TURNS[2:]], [*CALL[:3], *CALL[1:], *CALL[:4]]):
        assert outcome({"messages": messages}, 1) == outcome({"messages": messages}, 100)
