"""Implements `model.embed`, which turns each text into one vector."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from sat.errors import InputError, did_you_mean, listing, warn
from sat.model import sentence_files
from sat.model.core import HookedModel
from sat.model.inputs import token_marks
from sat.model.sentence_files import EmbeddingSteps
from sat.mpu.eval_mode import evaluating
from sat.ops.pooling import check_pooling, pool
from sat.ops.precision import at_least_fp32
from sat.tokenization.tokenizer import Tokenizer, kept_positions, pad_rows

#: Texts are sorted by length within chunks of this many, so that the token ids of a corpus are never all held.
_TEXTS_AT_ONCE = 8192


def embed(
    model: HookedModel,
    texts: str | Iterable[str],
    *,
    prompt: str | None,
    prompt_name: str | None,
    pooling: str | None,
    normalize: bool | None,
    max_length: int | None,
    batch_size: int,
) -> Tensor:
    """Return the embeddings [texts, width] in at least fp32. `BaseModel.embed` describes the arguments."""
    _check_reads_text(model)
    if type(batch_size) is not int or batch_size < 1:
        raise InputError(f"batch_size is {batch_size!r}. Use a whole number above 0.")
    steps = sentence_files.read_steps(model.provenance.companions.files, str(model.provenance.source))
    poolings = _poolings(model, steps, pooling)
    prompt, limit = _prompt(steps, prompt, prompt_name), _length_limit(model, steps, max_length)
    skipped = 0 if steps.pools_prompt else _prompt_length(model.tokenizer, steps, prompt)

    listed = _checked_texts(texts)
    width = len(poolings) * model.config.hidden_size
    chunks = [at_least_fp32(model.first_weight().new_zeros(0, width))]
    with torch.no_grad(), evaluating(model):
        for start in range(0, len(listed), _TEXTS_AT_ONCE):
            chunk = [prompt + text for text in listed[start : start + _TEXTS_AT_ONCE]]
            rows = _token_ids(model, steps, chunk, limit, first_number=start)
            chunks.append(_pooled_by_length(model, rows, poolings, skipped, batch_size))
        embeddings = _finished(torch.cat(chunks), steps, normalize)
    return embeddings[0] if isinstance(texts, str) else embeddings


def token_counts(model: HookedModel, texts: list[str]) -> tuple[list[int], int | None]:
    """Return the number of tokens in each text as `embed` tokenizes it by default, and the most that it would read."""
    _check_reads_text(model)
    steps = sentence_files.read_steps(model.provenance.companions.files, str(model.provenance.source))
    prompt = _prompt(steps, None, None)
    rows = _token_ids(model, steps, [prompt + text for text in _checked_texts(texts)], None, first_number=0)
    return [len(row) for row in rows], _length_limit(model, steps, None)


def _check_reads_text(model: HookedModel) -> None:
    name = type(model).__name__
    if model.part_names or model.config.is_decoder:
        raise InputError(f"embed reads text with one transformer, and {name} has several. Call a part, and pool that.")
    if not isinstance(model.tokenizer, Tokenizer):
        raise InputError(
            f"This {name} has no tokenizer of sat's, so it cannot embed text. Set model.tokenizer to "
            "Tokenizer.from_folder(folder)."
        )
    if type(model).forward is not HookedModel.forward:
        warn(f"{name} overrides forward, but embed runs only its transformer and its hooks.")


def _poolings(model: HookedModel, steps: EmbeddingSteps, given: str | None) -> tuple[str, ...]:
    """Return the caller's pooling, or else the checkpoint's, or else the usual one for this kind of model."""
    if given is not None:
        check_pooling(given)
        return (given,)
    if steps.poolings:
        return steps.poolings
    usual = "last" if model.config.is_causal else "mean"
    # A copy that transformers downloaded lacks the file even if the model has one, so this must not pass in silence.
    warn(
        f"The model came with no {sentence_files.MODULES}, which would say how to pool, so embed uses "
        f"pooling={usual!r}. Pass pooling= to choose yourself."
    )
    return (usual,)


def _checked_texts(texts: Any) -> list[str]:
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping | bytes):
        raise InputError(f"embed takes a text or a list of texts, not a {type(texts).__name__}.")
    listed = list(texts)
    for number, text in enumerate(listed):
        if not isinstance(text, str):
            raise InputError(f"Text {number} is a {type(text).__name__}, but embed takes only strings.")
    return listed


def _prompt(steps: EmbeddingSteps, prompt: str | None, name: str | None) -> str:
    """Return the text to put before each text: the caller's, the one that the caller names, or the default one."""
    if prompt is not None:
        if name is not None or not isinstance(prompt, str):
            raise InputError("Pass either prompt, which is a text, or prompt_name.")
        return prompt
    name = steps.default_prompt_name if name is None else name
    if name is not None and name not in steps.prompts:
        raise InputError(
            f"The model has no prompt {name!r}.{did_you_mean(str(name), steps.prompts)} It has: "
            f"{listing(steps.prompts) or 'none'}. To give the text itself, pass prompt=."
        )
    return "" if name is None else steps.prompts[name]


def _prompt_length(tokenizer: Any, steps: EmbeddingSteps, prompt: str) -> int:
    """Return how many leading tokens a prompt accounts for, with any start token but without an end token."""
    if not prompt:
        return 0
    ids = tokenizer.encode(prompt.lower() if steps.lower_case else prompt)
    last = tokenizer.backend.get_added_tokens_decoder().get(ids[-1]) if ids else None
    return len(ids) - 1 if last is not None and last.special else len(ids)


def _length_limit(model: HookedModel, steps: EmbeddingSteps, max_length: int | None) -> int | None:
    """Return the most tokens of a text to read, or None for all."""
    context = model.longest_input()
    if max_length is None:
        limits = [limit for limit in (steps.max_length or model.tokenizer.model_max_length, context) if limit]
        return min(limits, default=None)
    if type(max_length) is not int or max_length < 1 or (context and max_length > context):
        raise InputError(f"max_length is {max_length!r}. Use a whole number from 1 to {context or 'any length'}.")
    return max_length


def _token_ids(
    model: HookedModel, steps: EmbeddingSteps, texts: list[str], limit: int | None, first_number: int
) -> list[list[int]]:
    """Tokenize the texts, and cut each to `limit` between its special tokens."""
    if steps.lower_case:
        texts = [text.lower() for text in texts]
    tokenizer, rows = model.tokenizer, []
    try:
        encodings = tokenizer.backend.encode_batch_fast(texts)
    except TypeError:
        for text in texts:
            tokenizer.encode(text)  # this explains a text that is not valid Unicode
        raise
    for number, encoding in enumerate(encodings, first_number):
        ids = encoding.ids
        if not ids:
            raise InputError(f"Text {number} is empty, and this tokenizer adds no token of its own. Leave it out.")
        if limit is not None and len(ids) > limit:
            warn(f"embed reads {limit} tokens of a text (max_length), so it misses part of the longer ones.")
            ids = [ids[i] for i in kept_positions(encoding, limit, left=tokenizer.truncation_side == "left")]
        rows.append(ids)
    return rows


def _pooled_by_length(
    model: HookedModel, rows: list[list[int]], poolings: tuple[str, ...], skipped: int, batch_size: int
) -> Tensor:
    """Pool each row. Rows of like length share a batch, the longest first, so that a lack of memory shows at once."""
    order = sorted(range(len(rows)), key=lambda row: -len(rows[row]))
    batches = []
    for start in range(0, len(rows), batch_size):
        batches.append(_pooled(model, [rows[row] for row in order[start : start + batch_size]], poolings, skipped))
    pooled = torch.cat(batches)
    return pooled[torch.tensor(order).argsort().to(pooled.device)]


def _pooled(model: HookedModel, rows: list[list[int]], poolings: tuple[str, ...], skipped: int) -> Tensor:
    """Run one batch up to the final norm, and pool it without its first `skipped` tokens. No head is run."""
    ids, mask = pad_rows(rows, max(model.config.pad_token_id or 0, 0), left=False)
    [ids], transformer = model.on_device(ids), model.transformer
    hidden, _, mask_spec = transformer.run_pass(model.binding, lambda: transformer.encode(ids, None, mask, {}))
    real, chosen = token_marks(mask_spec, hidden, {})["real_tokens"], None
    if skipped:
        chosen = torch.arange(hidden.size(1), device=hidden.device)[None] >= skipped
    return torch.cat([pool(at_least_fp32(hidden), real, mode, chosen) for mode in poolings], -1)


def _finished(embeddings: Tensor, steps: EmbeddingSteps, normalize: bool | None) -> Tensor:
    """Apply the modules after the pooling. `normalize` overrides whether they end by normalising."""
    modules = list(steps.after_pooling)
    while normalize is False and modules and modules[-1] is sentence_files.normalize:
        modules.pop()
    for module in modules:
        embeddings = module(embeddings)
    embeddings = embeddings[:, : steps.width]
    return sentence_files.normalize(embeddings) if normalize else embeddings
