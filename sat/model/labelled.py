"""A call with `labels`: the model's usual output, and its loss from the same pass."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.errors import InputError, SatError
from sat.model import loss as scoring
from sat.model.binding import open_calls
from sat.model.call import Call, tokens_of
from sat.model.core import HookedModel
from sat.model.deferred_logits import DeferredHead, leading_to, unread_logits
from sat.model.modes import is_watched
from sat.model.output import LabelledOutput, ModelOutput
from sat.model.stepper import is_headless
from sat.model.transformer import BaseTransformer
from sat.mpu.mappings import gather_from_model_parallel_region
from sat.ops.mask_arguments import read_mask
from sat.ops.mask_spec import MaskSpec
from sat.ops.precision import at_least_fp32


def with_token_loss(model: HookedModel, call: Call, targets: Tensor | None = None) -> LabelledOutput:
    """The output, with the loss of predicting `targets` at each position. By default they are the next labels."""
    if _needs_logits_now(model, call):
        return with_loss(model, model.run_call(call), partial(_loss_from_logits, model, call, targets))
    return model.transformer.run_pass(model.binding, partial(_without_logits, model, call, targets))


def with_loss(model: HookedModel, output: Any, loss_of: Callable[[Any], Tensor]) -> Any:
    """`output`, with `loss_of(output[0])` and the mixins' terms as its loss."""
    if not isinstance(output, ModelOutput):  # a transformer of the user's own returns what it likes
        return output
    terms = scoring.loss_terms(model)
    try:
        loss = scoring.with_terms(loss_of(output[0]), terms, output.heads)
    except SatError as error:
        return LabelledOutput(output, output.heads, error.args[0])
    return LabelledOutput([leading_to(loss, output[0]) if terms else output[0], *output[1:]], output.heads, loss)


def are_token_ids(labels: Any) -> bool:
    return isinstance(labels, Tensor) and labels.dim() == 2 and not labels.is_floating_point()


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over the targets that are not -100. Compiled code cannot refuse one that is no class, and gives NaN."""
    is_wrong = (targets >= logits.size(-1)) | ((targets < 0) & (targets != scoring.IGNORED))
    safe = targets.masked_fill(is_wrong, scoring.IGNORED).flatten()
    total = F.cross_entropy(at_least_fp32(logits).flatten(0, -2), safe, ignore_index=scoring.IGNORED, reduction="sum")
    return scoring.mean_loss(-total, targets).masked_fill(is_wrong.any(), torch.nan)


def _needs_logits_now(model: HookedModel, call: Call) -> bool:
    """Whether running the head in pieces, or after the call, could give something else than running it as usual."""
    transformer = model.transformer
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if transformer.parallel_group.size > 1:  # a rank that read them alone would wait for the others for ever
        return True
    # FSDP, ZeRO-3 and torch.func lend the weights for the length of the call.
    if any(type(weight) is not nn.Parameter for weight in model.parameters()):
        return True
    if any(is_watched(module) for module in model.modules() if module is not model):
        return True
    if type(transformer).forward is not BaseTransformer.forward:
        return True
    tensors = {key for key, value in call.keywords.items() if isinstance(value, Tensor)}
    return any(
        not link.marks.tokenwise or link.traits.observes or _names_any(link.function, tensors)
        for link in model.binding.plan.chain("final_forward").links
    )


def _names_any(hook: Callable[..., Any], keywords: set[str]) -> bool:
    """Whether a hook's code mentions one of these keywords, and so may need it whole."""
    code = getattr(inspect.unwrap(hook), "__code__", None)
    return code is None or not keywords.isdisjoint((*code.co_varnames, *code.co_consts))


def _without_logits(model: HookedModel, call: Call, targets: Tensor | None) -> LabelledOutput:
    transformer, keywords = model.transformer, call.keywords
    hidden, layers, meaning = transformer.encode(
        call.input_ids, call.position_ids, call.attention_mask, keywords, call.output_hidden_states
    )
    heads = transformer.side_heads(hidden, layers, meaning, keywords)
    head = partial(transformer.running, model.binding, partial(transformer.head, extra=keywords))
    links = model.binding.plan.chain("final_forward").links
    owners = [model.named_mixins().get(link.owner, model) for link in links]
    try:
        wanted = _targets(model, call, targets, meaning, hidden.shape[:2])
        deferred = DeferredHead(head, hidden, owners)
        total = scoring.from_hidden(model, hidden, wanted, keywords, summed=True)
        loss = scoring.with_terms(scoring.mean_loss(total, wanted), scoring.loss_terms(model), heads)
    except (SatError, RuntimeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        # The labels are not this loss's, or a hook cannot work on a piece. The usual way gives any real error.
        output = ModelOutput([head(hidden), *layers], heads)
        return with_loss(model, output, partial(_loss_from_logits, model, call, targets))
    open_calls(transformer).add(deferred)
    return LabelledOutput([unread_logits(deferred, loss), *layers], heads, loss)


def _loss_from_logits(model: HookedModel, call: Call, targets: Tensor | None, logits: Any) -> Tensor:
    transformer, cache = model.transformer, call.keywords.get("kv_cache")
    logits = scoring.checked_logits(model, logits)
    is_divided = logits.size(-1) == -(-model.config.vocab_size // transformer.parallel_group.size)
    if is_divided and call.keywords.get("parallel_output", transformer.parallel_output):
        logits = scoring.checked_logits(model, gather_from_model_parallel_region(logits, transformer.parallel_group))
    batch, length = len(tokens_of(call.input_ids, call.keywords)), logits.size(1)
    meaning = read_mask(
        call.attention_mask,
        call.position_ids,
        causal=model.binding.causal,
        batch=batch,
        queries=length,
        past=0 if cache is None else cache.length - length,  # the pass has run
        is_cached=cache is not None,
    )
    wanted = _targets(model, call, targets, meaning, logits.shape[:2])
    scoring.check_targets(wanted, logits.size(-1))
    return cross_entropy(logits, wanted)


def _targets(model: HookedModel, call: Call, targets: Tensor | None, meaning: Any, shape: torch.Size) -> Tensor:
    """The token [batch, length] that each position is to predict, or -100."""
    if is_headless(model):
        raise InputError("This model gives hidden states, not logits, so it has no loss. Add a head.")
    if targets is None:
        model.check_predicts_tokens()
        targets = call.keywords.get("shift_labels")
    if targets is None:
        is_same_for_all = isinstance(meaning, Tensor) and meaning.dim() > 1 and meaning.size(-2) == 1 < meaning.size(-1)
        if is_same_for_all or (isinstance(meaning, MaskSpec) and not meaning.causal):
            raise InputError(
                "This call attends in both directions, so each position sees the token that it is to predict. "
                "Pass attention_mask=-1, or build the model with is_causal=True."
            )
        targets = F.pad(scoring.next_tokens(call.keywords["labels"], meaning, shape[0]), (0, 1), value=scoring.IGNORED)
    if not are_token_ids(targets) or targets.shape != shape:
        raise InputError(
            f"labels must be token ids of shape {list(shape)}: one for each position, with -100 for any that a "
            "mixin adds."
        )
    return targets.long()
