"""One call of `generate` or `stream`: it checks and tokenizes the prompts, decodes, and formats the results."""

import dataclasses
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sat.errors import ContextLengthError, InputError
from sat.generation.beam_search import BeamSearch
from sat.generation.chats import Conversation, Prompt, encode_chats
from sat.generation.checkpoint_settings import seq2seq_defaults
from sat.generation.constraints import Grammar, GrammarRow
from sat.generation.decoder import Decoder, keywords_with_rows, select_rows
from sat.generation.grouping import GroupedDecoder, plan_groups
from sat.generation.language_model import LanguageModel
from sat.generation.loop import OpenCall, decode
from sat.generation.options import DEFAULT_NEW_TOKENS, GenerationOptions, check_keywords_are_read, split_keywords
from sat.generation.results import Completion, Delta, join_deltas
from sat.generation.rollback import Savepoint, pass_lock
from sat.generation.sampling import Sampler, SamplingStrategy, check_bias_ids
from sat.generation.speculative import Drafter, DraftModel, SpeculativeDecoder, prompt_lookup
from sat.generation.stopping import Row, StopCriteria, push_tokens
from sat.mpu.random import shared_seed
from sat.tokenization.tokenizer import pad_rows
from sat.tokenization.turn_end import end_of_turn_ids
from sat.transfers import send_values

Prompts = str | Conversation | Sequence[str | Conversation] | Tensor
_Inputs = tuple[Tensor, Tensor, dict[str, Any]]
_T = TypeVar("_T")
_DecoderT = TypeVar("_DecoderT", bound=Decoder)


class Request:
    """The prompts and options of one generation call. Making it checks them, and `generate` or `stream` runs it.

    `inputs` is text, chat messages, a list of either, or token ids [batch, length] or [length]. Those of `keywords`
    that are not `GenerationOptions` go to the hooks. Without `max_new_tokens`, a row gets `default_new_tokens`, or what
    fits the context. If no keyword goes to the hooks, making a request runs no pass, so any thread may do it.
    """

    def __init__(
        self,
        model: LanguageModel,
        inputs: Prompts,
        attention_mask: Tensor | None,
        keywords: dict[str, Any],
        *,
        default_new_tokens: int = DEFAULT_NEW_TOKENS,
    ) -> None:
        self._model = model
        #: The options that come from the checkpoint, and not from the caller.
        self._defaults = seq2seq_defaults(model.generation_settings, keywords) if model.generation_settings else {}
        self.options, self._keywords = split_keywords(keywords | self._defaults)
        self._stops = _stop_criteria(model, self.options, _has_conversation(inputs))
        #: The caller's tensor, if the prompts came as ids. The results then have its type and number of dimensions.
        self._input_ids = inputs if isinstance(inputs, Tensor) else None
        self._is_single_text = isinstance(inputs, str) or _is_conversation(inputs)
        self._needs_text = self._input_ids is None or bool(self._stops.strings) or self.options.has_grammar
        if self._needs_text and model.tokenizer is None:
            if self.options.has_grammar:
                raise InputError(
                    "json_schema and regex describe text, but this model has no tokenizer. Set model.tokenizer."
                )
            raise InputError("This model has no tokenizer. Pass token ids, or set model.tokenizer.")
        if self.options.tools or self.options.template_args:
            _check_are_chats([inputs] if self._is_single_text or not isinstance(inputs, Sequence) else inputs)
        #: The images of each prompt, if they came in messages.
        self._images: list[Sequence[Any]] = []
        if self._input_ids is not None:
            self._prompts = _unpad(self._input_ids, attention_mask)
        elif attention_mask is not None:
            raise InputError("attention_mask goes with token ids. Text needs none.")
        else:
            prompts = _tokenize(model, [inputs] if self._is_single_text else inputs, self.options)
            self._prompts, self._images = [prompt.ids for prompt in prompts], [prompt.images for prompt in prompts]
        _check_prompts(model, self._prompts)
        if self.options.logit_bias and model.vocab_size is not None:
            check_bias_ids(self.options.logit_bias, model.vocab_size)
        #: The ids of each row's prompt. Each prompt has `num_return_sequences` rows, one after the other.
        self.prompts = _repeated(self._prompts, self.options.num_return_sequences)
        self.has_images = any(self._images)
        #: What the decoder continues: the prompts or, if those go to an encoder, the start token.
        self._decoder_prompts = self._prompts
        if model.start_token is not None:
            self._decoder_prompts = [[model.start_token]] * len(self._prompts)
        self._max_steps = _max_steps(model, self._decoder_prompts, self.options, default_new_tokens)
        self.options = dataclasses.replace(self.options, max_new_tokens=self._max_steps)
        if self.options.forced_eos_token_id not in (None, ()):  # it must end its row, or it would show in the text
            least = min(self._stops.min_new_tokens, self._max_steps - 1)
            self._stops = dataclasses.replace(self._stops, min_new_tokens=least, forces_end=True)
        self._draft = _draft_model(model, self.options.draft)
        self._pad_token = _pad_token(model, self.options, self._stops)
        self._grammar = Grammar(model.tokenizer, self.options) if self.options.has_grammar else None
        # The images are decoded only now that the prompts are known to fit, and in time for a damaged one to raise.
        self._pixels = self._read_images()
        if self._keywords and self._prompts:
            check_keywords_are_read(self._keywords, model.named_keywords(), self._trial_pass)

    def generate(self) -> str | list[str] | Tensor | Completion | list[Completion]:
        """Return the new text of each row or, if the prompts were ids, those ids followed by the new ones.

        With `details` each row has a `Completion` instead.
        """
        steps = list(self._open(self._steps(streaming=False)))
        if self._input_ids is not None and not self.options.details:
            return self._all_ids(self._input_ids, steps)
        completions = join_deltas(steps, len(self.prompts), self.options.logprobs is not None)
        if self.options.details:
            return completions[0] if self._is_single else completions
        return completions[0].text if self._is_single else [completion.text for completion in completions]

    def stream(self) -> OpenCall[Any]:
        """Return an iterator over the new pieces of text or, if the prompts were ids, over each step's tokens.

        With `details` it is over a `Delta` for each token of each row.
        """
        self._leave_out_beams()
        return self._open(self._stream_pieces())

    def start(self, decoder_class: type[Decoder] | None = None) -> tuple[Any, SamplingStrategy]:
        """Return a new decoder and strategy for `loop.decode`, without beams. This runs any encoder or image tower.

        The decoder is of `decoder_class`, or by default of the one that the options and the prompts call for.
        """
        self._leave_out_beams()
        sampler = Sampler(self.options, self._stops, self._new_generator())
        strategy = SamplingStrategy(sampler, self._new_rows(self.prompts), self._max_steps, self._pad_token)
        if decoder_class is not None:
            return self._new_decoder(decoder_class, self._model, self._keywords), strategy
        return self._sampling_decoder(sampler), strategy

    @property
    def _is_single(self) -> bool:
        """Whether the result is that of one row, and not a batch of them."""
        is_one_prompt = self._is_single_text or (self._input_ids is not None and self._input_ids.dim() == 1)
        return is_one_prompt and self.options.num_return_sequences == 1

    def _leave_out_beams(self) -> None:
        if "num_beams" in self._defaults:
            self.options = dataclasses.replace(self.options, num_beams=1)
        if self.options.num_beams > 1:
            raise InputError("Beam search cannot stream, because the best beam is known only at the end. Use generate.")

    def _all_ids(self, input_ids: Tensor, steps: list[list[Delta]]) -> Tensor:
        prompts = torch.atleast_2d(input_ids).repeat_interleave(self.options.num_return_sequences, 0)
        if self._model.start_token is not None:
            prompts = prompts.new_full((len(prompts), 1), self._model.start_token)
        new_ids = prompts.new_tensor([self._column(deltas) for deltas in steps]).view(len(steps), len(prompts))
        ids = torch.cat([prompts, new_ids.T], 1)
        return ids[0] if self._is_single else ids

    def _column(self, deltas: list[Delta]) -> list[int]:
        """Return each row's token of one step, which is the pad token if the row had finished."""
        tokens = [self._pad_token] * len(self.prompts)
        for delta in deltas:
            tokens[delta.row] = delta.token
        return tokens

    def _read_images(self) -> Tensor | None:
        """Return the tiles of all the messages' images, or None if they have none."""
        images = [image for row in self._images for image in row]
        if not images or self._model.image_input is None:
            return None
        if given := sorted(self._keywords.keys() & {"image", "pixel_values", "image_mask"}):
            raise InputError(f"The messages have images, so leave out {given[0]}=.")
        return self._model.image_input.pixels(images)

    def _open(self, steps: Generator[_T, None, None]) -> OpenCall[_T]:
        registries = list(self._model.open_calls)
        if self._draft is not None:
            registries += self._draft.open_calls
        return OpenCall(steps, registries)

    def _stream_pieces(self) -> Generator[str | list[str] | Tensor | Delta, None, None]:
        for deltas in self._steps(streaming=True):
            if self.options.details:
                yield from deltas
            elif self._input_ids is not None:
                column = send_values(self._column(deltas), self._input_ids, self._input_ids.dtype)
                yield column.view(()) if self._is_single else column
            elif any(delta.text for delta in deltas):
                texts = [""] * len(self.prompts)
                for delta in deltas:
                    texts[delta.row] = delta.text
                yield texts[0] if self._is_single else texts

    def _steps(self, streaming: bool) -> Generator[list[Delta], None, None]:
        """Yield what each step adds to the rows that have not finished."""
        if not self._prompts:
            return
        if self.options.num_beams == 1:
            yield from decode(*self.start(), streaming=streaming)
            return
        rows = self._new_rows(self.prompts)
        for step, tokens in enumerate(self._best_beams(), 1):
            yield push_tokens(rows, tokens, is_last=step == self._max_steps)

    def _best_beams(self) -> list[list[int]]:
        """Run beam search, and return the best beams' tokens as [steps][rows]."""
        search = BeamSearch(self.options, self._stops, self._new_rows(self._prompts), self._max_steps, self._pad_token)
        for _ in decode(self._plain_decoder(), search):
            pass
        return pad_rows(search.best_tokens(), self._pad_token, left=False)[0].T.tolist()

    def _new_rows(self, prompts: list[list[int]]) -> list[Row]:
        if self._grammar is not None:
            return [GrammarRow(self._stops, self._grammar) for _ in prompts]
        tokenizer = self._model.tokenizer if self._needs_text or self.options.details else None
        if self._model.start_token is not None:  # an encoder-decoder's answer does not continue the prompt's text
            return [Row(self._stops, tokenizer, (), self._model.config.bos_token_id) for _ in prompts]
        return [Row(self._stops, tokenizer, prompt) for prompt in prompts]

    def _new_generator(self) -> torch.Generator | None:
        if not self.options.samples:
            return None
        seed = self.options.seed
        if seed is None:
            with pass_lock(self._model.hook_owners).shared():  # or another thread might roll this draw back
                seed = shared_seed(self._model.group)
        return torch.Generator(self._model.device).manual_seed(seed)

    def _sampling_decoder(self, sampler: Sampler) -> Decoder:
        if self.options.draft is None:
            return self._plain_decoder()
        drafter: Drafter
        if self._draft is not None:
            drafter = self._new_decoder(DraftModel, self._draft, {}, sampler=sampler)
        elif self._model.start_token is not None:
            drafter = prompt_lookup(self.prompts)
        else:
            drafter = prompt_lookup([[]] * len(self.prompts))
        return self._new_decoder(
            SpeculativeDecoder, self._model, self._keywords, drafter=drafter, draft_tokens=self.options.draft_tokens
        )

    def _plain_decoder(self) -> Decoder:
        """Return a decoder without a draft. It runs prompts of very different lengths in groups, where it can."""
        model = self._model
        ids, real, keywords = inputs = self._decoder_inputs(model, self._keywords)
        if self.options.use_cache and not self.options.compile:  # each group's shape would be compiled anew
            lengths = _repeated(list(map(len, self._decoder_prompts)), len(ids) // len(self._prompts))
            groups = plan_groups(model, ids, lengths, self._max_steps, keywords)
            if len(groups) > 1:
                return GroupedDecoder(model, ids, real, self._max_steps, keywords, groups)
        return self._new_decoder(Decoder, model, self._keywords, inputs)

    def _new_decoder(
        self,
        cls: type[_DecoderT],
        model: LanguageModel,
        keywords: dict[str, Any],
        inputs: _Inputs | None = None,
        **options: Any,
    ) -> _DecoderT:
        # A keyword may hold a value for each row in a form that cannot follow the rows.
        options |= {"compiles": self.options.compile, "skips_rows": not keywords}
        ids, real, keywords = inputs or self._decoder_inputs(model, keywords)
        return cls(model, ids, real, self._max_steps, self.options.use_cache, keywords, **options)

    def _decoder_inputs(self, model: LanguageModel, keywords: dict[str, Any]) -> _Inputs:
        """Return the padded ids, their mask and the keywords for the first pass. This runs any encoder or tower.

        Those run once for each prompt, and their results are repeated for its samples.
        """
        if model.start_token is not None:
            with pass_lock(model.hook_owners).shared():
                keywords = model.run_encoder(*self._pad(self._prompts, left=False), keywords)
        ids, real = self._pad(self._decoder_prompts, left=True)
        if model.image_input is not None and model is self._model:
            if self._pixels is not None:  # a plain text in the same batch may hold the token too
                has_images = real.new_tensor([bool(row) for row in self._images])[:, None]
                mask = (ids == model.image_input.token_id) & real & has_images
                keywords = keywords | {"image": self._pixels, "image_mask": mask}
            with pass_lock(model.hook_owners).shared():
                keywords = model.encode_images(ids, real, keywords)
        samples = self.options.num_return_sequences
        if samples == 1 or self.options.num_beams > 1:
            return ids, real, keywords
        rows = send_values(_repeated(range(len(ids)), samples), ids)
        return ids[rows], real[rows], select_rows(keywords, keywords_with_rows(keywords, len(ids)), rows)

    def _trial_pass(self, keywords: dict[str, Any]) -> None:
        """Run the prompts once with these keywords, and undo whatever the hooks record of it."""
        owners = self._model.hook_owners
        with pass_lock(owners).exclusive(), torch.no_grad(), Savepoint(owners):
            ids, real, keywords = self._decoder_inputs(self._model, keywords | {"verifying": True})
            self._model.predict(ids, None if bool(real.all()) else real, None, keywords, 1)

    def _pad(self, prompts: list[list[int]], left: bool) -> tuple[Tensor, Tensor]:
        ids, real = pad_rows(prompts, 0, left=left)
        return ids.to(self._model.device), real.to(self._model.device)


def _repeated(items: Sequence[_T], count: int) -> list[_T]:
    return [item for item in items for _ in range(count)]


def _unpad(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    """Return each row of `ids` as a list, without the positions where `mask` is 0."""
    if ids.dim() not in (1, 2) or ids.dtype not in (torch.int32, torch.int64):
        raise InputError(f"Token ids must be integers of shape [batch, length], not {ids.dtype} {list(ids.shape)}.")
    if mask is None:
        return torch.atleast_2d(ids).tolist()
    if not isinstance(mask, Tensor) or mask.shape != ids.shape or bool(((mask != 0) & (mask != 1)).any()):
        raise InputError(
            f"attention_mask must be a tensor like the ids, {list(ids.shape)}: 1 for a token, 0 for a pad."
        )
    rows = zip(torch.atleast_2d(ids).cpu(), torch.atleast_2d(mask).cpu(), strict=True)
    return [row[real != 0].tolist() for row, real in rows]


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(message, Mapping) for message in prompt)


def _check_are_chats(prompts: Sequence[object]) -> None:
    if not all(map(_is_conversation, prompts)):
        raise InputError(
            "tools and template_args go to the chat template, which text and ids do not pass through. "
            'Give each prompt as messages: [{"role": "user", "content": ...}].'
        )


def _tokenize(model: LanguageModel, prompts: object, options: GenerationOptions) -> list[Prompt]:
    """Encode a list of strings and conversations. An empty string becomes the model's start token, if it has one."""
    if not isinstance(prompts, list | tuple) or not all(isinstance(p, str) or _is_conversation(p) for p in prompts):
        raise InputError("A prompt is a string, a list of chat messages, a list of either, or a tensor of token ids.")
    tokenizer: Any = model.tokenizer
    bos_token = _first_not_none(model.config.bos_token_id, getattr(tokenizer, "bos_token_id", None))
    chats = iter(encode_chats(model, [prompt for prompt in prompts if not isinstance(prompt, str)], options))
    encoded = []
    for prompt in prompts:
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt)
            if not ids and bos_token is not None:
                ids = [bos_token]
            elif ids[:2] == [bos_token] * 2 and tokenizer.encode("")[:1] == [bos_token]:
                ids = ids[1:]  # the text has its start token already, as a rendered chat does. Training adds none then
            encoded.append(Prompt(ids))
        else:
            encoded.append(next(chats))
    return encoded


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
    """Check the `draft` option, and return the draft model if it is one."""
    if draft is None:
        return None
    if model.draft_refusal:
        raise InputError(f"This model takes no draft: {model.draft_refusal}.")
    if draft == "prompt":
        return None
    if not hasattr(draft, "make_stepper"):
        found = repr(draft) if isinstance(draft, str) else f"a {type(draft).__name__}"
        raise InputError(f'draft is {found}. Pass "prompt" or a model; from_pretrained returns (model, args).')
    small: LanguageModel = draft.make_stepper()
    if small.device != model.device:
        raise InputError(f"The draft is on {small.device}, and the model on {model.device}.")
    if (small.start_token is None) != (model.start_token is None):
        raise InputError("The draft and the model must both have an encoder, or neither.")
    if model.tokenizer is not None and small.tokenizer is not None:
        probe = "Drafts share 1,024 tokens: é."
        if model.tokenizer.encode(probe) != small.tokenizer.encode(probe):
            raise InputError("The draft has another tokenizer, so it would never guess right.")
    return small


def _max_steps(model: LanguageModel, prompts: list[list[int]], options: GenerationOptions, default: int) -> int:
    """Return the most tokens to generate, and raise if they would not fit into the context after the prompts."""
    longest = max(map(len, prompts), default=0)
    context = model.config.max_sequence_length or sys.maxsize
    steps = options.max_new_tokens
    if steps is None:
        steps = max(1, options.min_new_tokens, min(default, context - longest))
    if longest + steps > context:
        fix = f"Set max_new_tokens to at most {context - longest}, or shorten" if longest < context else "Shorten"
        raise ContextLengthError(
            f"A prompt of {longest} tokens and {steps} new ones exceed the context length of {context} "
            f"(max_sequence_length). {fix} the prompt."
        )
    return steps


def _has_conversation(inputs: Prompts) -> bool:
    return _is_conversation(inputs) or (isinstance(inputs, list | tuple) and any(map(_is_conversation, inputs)))


def _stop_criteria(model: LanguageModel, options: GenerationOptions, is_chat: bool) -> StopCriteria:
    """Combine the `stop` option with the end tokens: those of the options, or else the config's or the tokenizer's.

    Unless the options name the end tokens, a reply in a chat also stops at the template's end of turn.
    """
    tokenizer_eos = getattr(model.tokenizer, "eos_token_id", None)
    end_tokens = _first_not_none(options.eos_token_id, model.config.eos_token_id, tokenizer_eos, ())
    if not isinstance(end_tokens, tuple):
        end_tokens = (end_tokens,)
    if is_chat and options.eos_token_id is None:
        end_tokens += end_of_turn_ids(model.tokenizer)
    sequences, strings = [], []
    for entry in (*end_tokens, *options.stops):
        if isinstance(entry, str):
            strings.append(entry)
        else:
            sequences.append((entry,) if isinstance(entry, int) else entry)
    return StopCriteria(tuple(dict.fromkeys(sequences)), tuple(strings), options.min_new_tokens)


def _pad_token(model: LanguageModel, options: GenerationOptions, stops: StopCriteria) -> int:
    if options.pad_token_id is not None:
        return options.pad_token_id
    for token in (model.config.pad_token_id, getattr(model.tokenizer, "pad_token_id", None), *stops.tokens):
        if token is not None and token >= 0:
            return token
    return 0


def _first_not_none(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
