"""Samples episodes of several turns, in which the policy calls tools and reads their results.

An episode is one sequence of tokens that only grows. Those that the policy sampled are never tokenised again, so each
is learnt after exactly the tokens that it was sampled after. Between two turns stands the chat template's text for
the results, which is not learnt.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.data_utils.tokenizing import TextEncoder
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.vocabulary import end_tokens
from sat.rlhf.config import GRPOConfig
from sat.rlhf.maths import response_mask
from sat.rlhf.reward_functions import Response
from sat.rlhf.rollouts import Rollouts, response_text, sample_responses
from sat.rlhf.tools import Toolbox, ToolResult
from sat.tokenization.chat_format import MARKER, ChatFormat
from sat.tokenization.messages import Message
from sat.tokenization.tool_calls import ToolCall, split_tool_calls
from sat.tokenization.tool_format import QUESTION, ToolFormat, tool_messages
from sat.training import Run, derive_seed, seed_all

#: The columns that have a value for each token, with their types.
_TOKEN_COLUMNS = {"response": torch.long, "log_probs": torch.float32, "entropy": torch.float32, "mask": torch.bool}
_CUT_NOTE = " [the rest is cut]"
#: Marks a place in a result at which the text is tokenised in two parts, so that no token spans it.
_SPLIT = "Qz7Split"
#: The name under which a template shows the result of a call to no tool. The policy's own could be of any length.
_UNKNOWN_TOOL = "unknown"
#: No token is longer than this many characters, so no more of a result need be tokenised to cut it.
_LONGEST_TOKEN = 256


class _Reply(NamedTuple):
    """The outcome of a turn's calls."""

    #: The assistant's message, and then one for each result.
    messages: list[Message]
    #: The tokens that come before the next turn.
    ids: list[int]
    num_failed: int


@dataclass
class _Episode:
    prompt: list[Message]
    query: list[int]
    seed: int
    #: For each of `_TOKEN_COLUMNS`, its values so far.
    columns: dict[str, list[Any]] = field(default_factory=lambda: {name: [] for name in _TOKEN_COLUMNS})
    messages: list[Message] = field(default_factory=list)
    #: The last turn: its text as a reward gets it, its text before any call, its calls, and whether it has stopped.
    text: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    has_stopped: bool = False
    #: How many calls of the earlier turns were answered, and how many of those with an error.
    num_calls: int = 0
    num_failed: int = 0

    @property
    def ids(self) -> list[int]:
        return self.query + self.columns["response"]

    def add_reply(self, reply: _Reply) -> None:
        for name, values in self.columns.items():
            values += reply.ids if name == "response" else [0] * len(reply.ids)
        self.messages += reply.messages
        self.num_calls += len(self.calls)
        self.num_failed += reply.num_failed

    def response(self) -> Response:
        last = {"role": "assistant", "content": self.text}
        return Response.of(self.text, sum(self.columns["mask"]), [*self.messages, last])


class ToolEpisodes:
    """Samples the episodes of a run that has tools."""

    def __init__(self, toolbox: Toolbox, policy: BaseModel, config: GRPOConfig) -> None:
        assert config.max_tool_tokens is not None
        tokenizer, origin = policy.tokenizer, policy.provenance.origin
        self._toolbox, self._tokenizer, self._config = toolbox, tokenizer, config
        owner = config.chat_template or (origin.place if origin else "the model")
        self._format, self._encoder = ToolFormat(tokenizer, end_tokens(policy), owner), TextEncoder(tokenizer)
        self._max_calls = config.max_tool_calls if self._format.has_parallel_calls else 1
        self._max_result_tokens = config.max_tool_tokens
        # Qwen's <tool_response> and the like are not marked as special, but they are the template's to write too.
        added, source = tokenizer.backend.get_added_tokens_decoder().values(), ChatFormat(tokenizer).source
        reserved = [token.content for token in added if token.special or token.content in source]
        self._reserved = [MARKER, *(token for token in reserved if len(token.strip()) > 1)]

        markup = 0
        for name in (*toolbox.names, _UNKNOWN_TOOL):
            results = tool_messages("", [ToolCall(name, {})] * self._max_calls, [_CUT_NOTE] * self._max_calls)[1:]
            markup = max(markup, len(self._encode(QUESTION, results)))
        #: The most tokens that may stand between two turns.
        self.gap = markup + self._max_calls * self._max_result_tokens

    @property
    def longest_response(self) -> int:
        """The most tokens that an episode may have after its prompt, which is the width of its columns."""
        assert self._config.max_new_tokens is not None
        return self._config.max_turns * self._config.max_new_tokens + (self._config.max_turns - 1) * self.gap

    def sample(
        self,
        policy: BaseModel,
        samples: list[Any],
        seeds: list[int],
        num_real: int,
        stop_tokens: tuple[int, ...],
        run: Run,
    ) -> Rollouts:
        """Sample an episode for each prompt. It goes on while its turns end with calls. Every rank must call this.

        The episodes past `num_real` are padding. They end after one turn, since a tool may cost money or have effects.
        """
        episodes = [_Episode(one["prompt"], one["input_ids"], seed) for one, seed in zip(samples, seeds, strict=True)]
        running = episodes
        for turn in range(self._config.max_turns):
            # If the parameters are sharded, a rank whose episodes are over must still make the passes of the others.
            sampled = running or [_Episode([], episodes[0].query[:1], 0)]
            turn_seeds = [derive_seed(episode.seed, "turn", turn) for episode in sampled]
            queries = [episode.ids for episode in sampled]
            columns = sample_responses(policy, queries, turn_seeds, stop_tokens, self._config, run)
            columns["mask"], has_stopped = response_mask(columns["response"], stop_tokens)
            for row, episode in enumerate(running):
                own = {name: column[row, columns["mask"][row]].tolist() for name, column in columns.items()}
                self._add_turn(episode, own, bool(has_stopped[row]))
            running = [episode for episode in running[:num_real] if episode.calls]
            goes_on = any(run.layout.data.gather_objects(bool(running))) if run.shards_parameters else bool(running)
            if not goes_on or turn == self._config.max_turns - 1:
                break
            replies = run.layout.replica.on_first(partial(self._replies, running, turn))
            for episode, reply in zip(running, replies, strict=True):
                episode.add_reply(reply)
        return self._as_rollouts(episodes)

    def _add_turn(self, episode: _Episode, columns: Mapping[str, list[Any]], has_stopped: bool) -> None:
        tokens = columns["response"]
        episode.text, episode.has_stopped = response_text(self._tokenizer, episode.ids, tokens), has_stopped
        for name, values in columns.items():
            episode.columns[name] += values
        episode.calls = []
        if has_stopped:  # otherwise the turn was cut short, perhaps in the middle of a call
            written = self._tokenizer.backend.decode(tokens[:-1], skip_special_tokens=False)
            episode.content, episode.calls = split_tool_calls(written, self._format.syntax, self._toolbox.schemas)

    def _as_rollouts(self, episodes: list[_Episode]) -> Rollouts:
        width, columns = self.longest_response, dict[str, Tensor]()
        for name, dtype in _TOKEN_COLUMNS.items():
            rows = [torch.tensor(episode.columns[name], dtype=dtype) for episode in episodes]
            columns[name] = torch.stack([F.pad(row, (0, width - len(row))) for row in rows])
        columns["real"] = torch.arange(width) < torch.tensor([[len(episode.columns["mask"])] for episode in episodes])
        columns["ended"] = torch.tensor([episode.has_stopped and not episode.calls for episode in episodes])
        columns["tool_calls"] = torch.tensor([episode.num_calls for episode in episodes])
        columns["failed_calls"] = torch.tensor([episode.num_failed for episode in episodes])
        prompts, queries = [episode.prompt for episode in episodes], [episode.query for episode in episodes]
        return Rollouts([*prompts], queries, [episode.response() for episode in episodes], columns)

    # Between two turns

    def _replies(self, episodes: list[_Episode], turn: int) -> list[_Reply]:
        return [self._reply(episode, turn) for episode in episodes]

    def _reply(self, episode: _Episode, turn: int) -> _Reply:
        """Run the calls of an episode's last turn."""
        calls = episode.calls
        if len(calls) > self._max_calls:  # an error for each would have no bound on its length
            results = [ToolResult.error(f"no call was run. Make at most {self._max_calls} in a turn.")]
            num_failed = len(calls)
        else:
            seed_all(derive_seed(episode.seed, "tools", turn))  # a tool may draw random numbers
            results = [self._toolbox.run(call) for call in calls]
            num_failed = sum(result.failed for result in results)

        content = self._tokenizer.decode(self._encoder.encode(episode.content), skip_special_tokens=True).strip()
        # A template may lengthen a result, by escaping it as JSON. Then the results are cut further, until they fit.
        limit = self._max_result_tokens
        while True:
            texts = [self._shortened(result.text, limit) for result in results]
            calling, *answers = tool_messages(content, calls, texts, episode.num_calls)
            ids = self._encode(episode.prompt, answers)
            if len(ids) <= self.gap:
                break
            if not limit:
                raise ConfigError("The chat template's text around a tool's result is too long. Raise max_tool_tokens.")
            limit = limit * 3 // 4
        if any(call.error for call in calls):
            calling = {"role": "assistant", "content": episode.text}
        # The first of the ids ends the turn. The policy has sampled that itself, unless it chose another stop token.
        return _Reply([calling, *answers], ids[1:] if ids[0] == episode.ids[-1] else ids, num_failed)

    def _shortened(self, text: str, limit: int) -> str:
        """Return a result as valid Unicode, cut after `limit` tokens."""
        start = text[: (limit + 1) * _LONGEST_TOKEN].encode(errors="replace").decode()
        offsets = self._tokenizer.backend.encode(start, add_special_tokens=False).offsets
        if len(offsets) > limit:
            return start[: offsets[limit][0]] + _CUT_NOTE
        return start if len(start) == len(text) else start + _CUT_NOTE

    def _encode(self, prompt: Sequence[Message], results: Sequence[Message]) -> list[int]:
        """Return the ids between a turn of calls and the next. A special token in a result is spelt out as text."""
        shown = []
        for result in results:
            text = result["content"]
            for token in self._reserved:
                text = text.replace(token, token[0] + _SPLIT + token[1:])
            name = result["name"] if result["name"] in self._toolbox.names else _UNKNOWN_TOOL
            shown.append(result | {"name": name, "content": text})
        text = self._format.after_calls(prompt, shown, self._toolbox.schemas, getattr(prompt, "template_args", {}))
        return [token for part in text.split(_SPLIT) for token in self._encoder.encode_continuation(part)]
