"""One call of `generate` or `stream`: its prompts checked and aligned, and its results in the caller's form."""

import copy
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from sat.errors import InputError
from sat.generation import drafts
from sat.generation.attributes import SavedAttributes
from sat.generation.decoder import Decoder
from sat.generation.keywords import check_keywords_are_read, split_keywords
from sat.generation.open_call import OpenCall
from sat.generation.options import DEFAULT_NEW_TOKENS, GenerationOptions
from sat.generation.protocol import LanguageModel
from sat.generation.rows import Row, Stops
from sat.generation.search import choose_tokens, search_beams
from sat.generation.turns import turns_of
from sat.generation.verification import steps_to_next_check
from sat.mpu.random import shared_seed
from sat.tokenization.tokenizer import pad_rows

Conversation = Sequence[Mapping[str, Any]]
Prompts = str | Conversation | Sequence[str | Conversation] | torch.Tensor
#: Each row's token, and the text that has become final with it.
Step = tuple[list[int], list[str]]
_T = TypeVar("_T")
_D = TypeVar("_D", bound=Decoder)


class Request:
    def __init__(
        self, model: LanguageModel, inputs: Prompts, attention_mask: torch.Tensor | None, keywords: dict[str, Any]
    ) -> None:
        self.model, self.inputs = model, inputs
        self.options, self.keywords = split_keywords(keywords)
        self.is_text = not isinstance(inputs, torch.Tensor)
        self.is_single = isinstance(inputs, str) or _is_conversation(inputs)
        self.stops = _stops(model, self.options)
        if (self.is_text or self.stops.strings) and model.tokenizer is None:
            raise InputError("This model has no tokenizer. Pass token ids, or set model.tokenizer.")
        if isinstance(inputs, torch.Tensor):
            self.prompts = _id_prompts(inputs, attention_mask)
        elif attention_mask is not None:
            raise InputError("attention_mask goes with token ids. Text needs none.")
        else:
            self.prompts = _text_prompts(model, [inputs] if self.is_single else inputs)
        _check_prompts(model, self.prompts)
        #: What the decoder continues.
        self.starts = self.prompts if model.start_token is None else [[model.start_token]] * len(self.prompts)
        self.steps = _steps(model, self.starts, self.options)
        self._draft = _draft_model(model, self.options.draft)
        self.pad = _pad_token(model, self.options, self.stops)
        if self.keywords and self.prompts:
            check_keywords_are_read(self.keywords, model.named_keywords(), self._trial_pass)

    def generate(self) -> Any:
        steps = list(self._open(self._run(is_streaming=False)))
        if self.is_text:
            texts = ["".join(pieces[i] for _, pieces in steps) for i in range(len(self.prompts))]
            return texts[0] if self.is_single else texts
        assert isinstance(self.inputs, torch.Tensor)
        new = [self._as_tensor(tokens)[..., None] for tokens, _ in steps if tokens]
        start = self.model.start_token
        return torch.cat(
            [self.inputs if start is None else self._as_tensor([start] * len(self.starts))[..., None], *new], -1
        )

    def stream(self) -> Iterator[Any]:
        if self.options.num_beams > 1:
            raise InputError("Beam search cannot stream, because the best beam is known only at the end. Use generate.")
        return self._open(self._pieces())

    def _open(self, steps: Generator[_T, None, None]) -> OpenCall[_T]:
        return OpenCall(steps, [*self.model.open_calls, *(() if self._draft is None else self._draft.open_calls)])

    def _pieces(self) -> Generator[Any, None, None]:
        for tokens, texts in self._run(is_streaming=True):
            if not self.is_text and tokens:
                yield self._as_tensor(tokens)
            elif self.is_text and any(texts):
                yield texts[0] if self.is_single else texts

    def _run(self, is_streaming: bool) -> Generator[Step, None, None]:
        """Yield each step's tokens and text, then the text that was held back."""
        rows = self._rows()
        if rows and self.options.num_beams > 1:
            yield from self._best_beams(rows)
        elif rows:
            yield from self._chosen_tokens(rows, is_streaming)
        yield [], [row.finish() for row in rows]

    def _best_beams(self, rows: list[Row]) -> Iterator[Step]:
        decoder = self._decoder()
        best = decoder.verified(lambda: search_beams(decoder, self.options, self.stops, self.steps, self._rows()))
        for tokens in pad_rows(best, self.pad, left=False)[0].T.tolist():
            yield self._push(rows, tokens)

    def _chosen_tokens(self, rows: list[Row], is_streaming: bool) -> Iterator[Step]:
        """No step is yielded before it is verified, if the model needs that."""
        decoder, generator, made = self._decoder(), self._generator(), 0
        while decoder.needs_verifying and made < self.steps and not all(row.done for row in rows):
            count = steps_to_next_check(made, decoder.length) if is_streaming else self.steps
            count = min(count, self.steps - made)
            steps, rows[:], generator = decoder.verified(partial(self._attempt, decoder, rows, generator, count))
            made += count
            yield from steps
        if not all(row.done for row in rows):
            yield from self._advance(decoder, rows, generator, self.steps - made)

    def _attempt(
        self, decoder: Decoder, rows: list[Row], generator: torch.Generator | None, count: int
    ) -> tuple[list[Step], list[Row], torch.Generator | None]:
        """`_advance` on copies of the rows and the generator, so that it can be tried again."""
        rows = [copy.copy(row) for row in rows]
        if generator is not None:
            generator = torch.Generator(generator.device).set_state(generator.get_state())
        return list(self._advance(decoder, rows, generator, count)), rows, generator

    def _advance(
        self, decoder: Decoder, rows: list[Row], generator: torch.Generator | None, count: int
    ) -> Iterator[Step]:
        for tokens in choose_tokens(decoder, self.options, self.stops, count, generator):
            yield self._push(rows, tokens)
            if all(row.done for row in rows):
                return
            decoder.retire([row.done for row in rows])

    def _push(self, rows: list[Row], tokens: list[int]) -> Step:
        shown = [self.pad if row.done else token for row, token in zip(rows, tokens, strict=True)]
        return shown, [row.push(token) for row, token in zip(rows, tokens, strict=True)]

    def _generator(self) -> torch.Generator | None:
        if not self.options.samples:
            return None
        with turns_of(self.model.hook_owners).together():  # or another call might take this draw back
            seed = shared_seed(self.model.group) if self.options.seed is None else self.options.seed
        return torch.Generator(self.model.device).manual_seed(seed)

    def _start(self, kind: type[_D], model: LanguageModel, keywords: dict[str, Any], **options: Any) -> _D:
        # A keyword may hold something for each row in a form that cannot follow the rows.
        options |= {"compiles": self.options.compile, "skips_rows": not keywords}
        ids, real, keywords = self._first_inputs(model, keywords)
        return kind(model, ids, real, self.steps, self.options.use_cache, keywords, **options)

    def _first_inputs(
        self, model: LanguageModel, keywords: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        if model.start_token is not None:
            with turns_of(model.hook_owners).together():
                keywords = model.read(*self._padded(self.prompts, left=False), keywords)
        return *self._padded(self.starts, left=True), keywords

    def _trial_pass(self, keywords: dict[str, Any]) -> None:
        """A pass over the prompts that leaves no trace in the hooks."""
        with turns_of(self.model.hook_owners).alone(), torch.no_grad():
            attributes = SavedAttributes(self.model.hook_owners)
            try:
                ids, real, keywords = self._first_inputs(self.model, keywords | {"verifying": True})
                self.model.predict(ids, None if bool(real.all()) else real, None, keywords, 1)
            finally:
                attributes.restore()

    def _drafter(self) -> drafts.Drafter:
        if self._draft is not None:
            return self._start(drafts.ModelDraft, self._draft, {})
        return drafts.from_prompt([[]] * len(self.prompts) if self.model.start_token is None else self.prompts)

    def _decoder(self) -> Decoder:
        if self.options.draft is None:
            return self._start(Decoder, self.model, self.keywords)
        guessing = {"drafter": self._drafter(), "count": self.options.draft_tokens}
        return self._start(drafts.Speculation, self.model, self.keywords, **guessing)

    def _padded(self, rows: list[list[int]], left: bool) -> tuple[torch.Tensor, torch.Tensor]:
        ids, real = pad_rows(rows, 0, left=left)
        return ids.to(self.model.device), real.to(self.model.device)

    def _rows(self) -> list[Row]:
        tokenizer = self.model.tokenizer if self.is_text or self.stops.strings else None
        continues = self.model.start_token is None  # an encoder-decoder's answer is a text of its own
        return [Row(self.stops, tokenizer, prompt if continues else ()) for prompt in self.prompts]

    def _as_tensor(self, tokens: list[int]) -> torch.Tensor:
        assert isinstance(self.inputs, torch.Tensor)
        return self.inputs.new_tensor(tokens).view(self.inputs.shape[:-1])


def _id_prompts(ids: torch.Tensor, mask: torch.Tensor | None) -> list[list[int]]:
    if ids.dim() not in (1, 2) or ids.dtype not in (torch.int32, torch.int64):
        raise InputError(f"Token ids must be integers of shape [batch, length], not {ids.dtype} {list(ids.shape)}.")
    if mask is None:
        return list(torch.atleast_2d(ids).tolist())
    if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape or bool(((mask != 0) & (mask != 1)).any()):
        raise InputError(
            f"attention_mask must be a tensor like the ids, {list(ids.shape)}: 1 for a token, 0 for a pad."
        )
    rows = zip(torch.atleast_2d(ids).cpu(), torch.atleast_2d(mask).cpu(), strict=True)
    return [row[real != 0].tolist() for row, real in rows]


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(message, Mapping) for message in prompt)


def _text_prompts(model: LanguageModel, texts: Any) -> list[list[int]]:
    if not isinstance(texts, list | tuple) or not all(
        isinstance(text, str) or _is_conversation(text) for text in texts
    ):
        raise InputError("A prompt is a string, a list of chat messages, a list of either, or a tensor of token ids.")
    tokenizer: Any = model.tokenizer
    start = _first_known(model.config.bos_token_id, getattr(tokenizer, "bos_token_id", None))
    return [
        tokenizer.encode(text) or ([] if start is None else [start])
        if isinstance(text, str)
        # Rendering and encoding are two steps, so that a tokenizer from transformers serves too.
        else tokenizer.encode(
            tokenizer.apply_chat_template(text, add_generation_prompt=True, tokenize=False), add_special_tokens=False
        )
        for text in texts
    ]


def _check_prompts(model: LanguageModel, prompts: list[list[int]]) -> None:
    for i, prompt in enumerate(prompts):
        if not prompt:
            raise InputError(f"Prompt {i} is empty. Give it at least one token.")
        if model.vocab_size is not None and max(prompt) >= model.vocab_size:
            raise InputError(
                f"Prompt {i} holds the id {max(prompt)}, but the vocabulary has {model.vocab_size} tokens."
            )
        if min(prompt) < 0:
            raise InputError(f"Prompt {i} holds the id {min(prompt)}. Mark padding with attention_mask.")


def _draft_model(model: LanguageModel, draft: Any) -> LanguageModel | None:
    if draft is not None and (refusal := model.draft_refusal):
        raise InputError(f"This model takes no draft: {refusal}.")
    if draft is None or draft == "prompt":
        return None
    if not hasattr(draft, "make_stepper"):
        found = repr(draft) if isinstance(draft, str) else f"a {type(draft).__name__}"
        raise InputError(f'draft is {found}. Pass "prompt" or a model; from_pretrained returns (model, args).')
    small: LanguageModel = draft.make_stepper()
    probe, ours, theirs = "Drafts share 1,024 tokens: é.", model.tokenizer, small.tokenizer
    faults = {
        f"is on {small.device}, and the model on {model.device}": small.device != model.device,
        "and the model must both have an encoder, or neither": (small.start_token is None)
        != (model.start_token is None),
        "has another tokenizer, so it would never guess right": ours is not None
        and theirs is not None
        and ours.encode(probe) != theirs.encode(probe),
    }
    if fault := next((fault for fault, applies in faults.items() if applies), None):
        raise InputError(f"The draft {fault}.")
    return small


def _steps(model: LanguageModel, prompts: list[list[int]], options: GenerationOptions) -> int:
    """How many tokens to generate, if the prompts leave room."""
    longest, context = max(map(len, prompts), default=0), model.config.max_sequence_length or sys.maxsize
    steps = options.max_new_tokens
    if steps is None:
        steps = max(1, options.min_new_tokens, min(DEFAULT_NEW_TOKENS, context - longest))
    if longest + steps > context:
        fix = f"Set max_new_tokens to at most {context - longest}, or shorten" if longest < context else "Shorten"
        raise InputError(
            f"A prompt of {longest} tokens and {steps} new ones exceed the context length of {context} "
            f"(max_sequence_length). {fix} the prompt."
        )
    return steps


def _stops(model: LanguageModel, options: GenerationOptions) -> Stops:
    ends = _first_known(options.eos_token_id, model.config.eos_token_id, getattr(model.tokenizer, "eos_token_id", None))
    entries = [*(ends if isinstance(ends, tuple) else () if ends is None else (ends,)), *options.stops]
    sequences = [(entry,) if isinstance(entry, int) else entry for entry in entries if not isinstance(entry, str)]
    strings = [entry for entry in entries if isinstance(entry, str)]
    return Stops(tuple(dict.fromkeys(sequences)), tuple(strings), options.min_new_tokens)


def _pad_token(model: LanguageModel, options: GenerationOptions, stops: Stops) -> int:
    if options.pad_token_id is not None:
        return options.pad_token_id
    known = [model.config.pad_token_id, getattr(model.tokenizer, "pad_token_id", None), *stops.tokens]
    return next((token for token in known if token is not None and token >= 0), 0)


def _first_known(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
