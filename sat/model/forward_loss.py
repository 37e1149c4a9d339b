"""Implements `model(ids, labels=...)`, which returns the usual output together with its loss.

A training step needs only the loss, and the logits would be its largest tensor. So where it can, the call computes the
loss in chunks and keeps the hidden states. The full logits are computed from those if they are ever read.
"""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sat.errors import InputError, SatError, warn
from sat.model import loss as scoring
from sat.model.binding import open_calls
from sat.model.core import HookedModel
from sat.model.head_scores import check_targets, total_log_prob
from sat.model.inputs import Call, tokens_of
from sat.model.output import LabelledOutput, ModelOutput
from sat.model.recording.snapshots import same
from sat.model.stepper import is_headless
from sat.model.transformer import BaseTransformer
from sat.mpu.collectives import gather_from_model_parallel_region
from sat.ops.lazy_tensor import Description, LazyTensor, can_defer
from sat.ops.mask_arguments import read_mask
from sat.ops.masks import MaskSpec
from sat.ops.precision import at_least_fp32
from sat.torch_private import after_backward, edit_count, has_saved_tensor_hooks, has_torch_hooks, pytree

#: A deferred head copies its mixin's tensor attributes up to this size, in case they are changed in place.
_MAX_COPIED_BYTES = 1 << 20


def with_token_loss(model: HookedModel, call: Call, targets: Tensor | None = None) -> LabelledOutput:
    """Run a call, and return its output with the cross entropy of `targets` [batch, length] as the loss.

    By default each position's target is the next token of the call's `labels`.
    """
    if targets is None and _needs_causal_pass(model, call):
        return _with_loss_from_causal_pass(model, call)
    if _needs_logits_now(model, call):
        return with_loss(model, model.run_call(call), partial(_loss_from_logits, model, call, targets))
    return model.transformer.run_pass(model.binding, partial(_without_logits, model, call, targets))


def with_loss(model: HookedModel, output: Any, loss_of: Callable[[Any], Tensor]) -> Any:
    """Attach a loss to a finished `output`: `loss_of(output[0])`, plus the mixins' auxiliary losses.

    If these labels give no loss, the error is kept and raised only when `.loss` is read.
    """
    if not isinstance(output, ModelOutput):  # a transformer of the user's own returns what it likes
        return output
    terms = scoring.loss_terms(model)
    try:
        loss = scoring.with_terms(loss_of(output[0]), terms, output.heads)
    except SatError as error:
        return LabelledOutput(output, output.heads, error.args[0])
    logits = leading_to(loss, output[0]) if terms else output[0]
    return LabelledOutput([logits, *output[1:]], output.heads, loss)


def are_token_ids(labels: Any) -> bool:
    """Return whether `labels` is an integer tensor of shape [batch, length]."""
    return isinstance(labels, Tensor) and labels.dim() == 2 and not labels.is_floating_point()


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross entropy over the targets that are not -100.

    A target outside the classes gives NaN, because compiled code cannot raise an error for it.
    """
    is_wrong = (targets >= logits.size(-1)) | ((targets < 0) & (targets != scoring.IGNORED))
    safe = targets.masked_fill(is_wrong, scoring.IGNORED).flatten()
    total = F.cross_entropy(at_least_fp32(logits).flatten(0, -2), safe, ignore_index=scoring.IGNORED, reduction="sum")
    return scoring.mean_loss(-total, targets).masked_fill(is_wrong.any(), torch.nan)


def _needs_causal_pass(model: HookedModel, call: Call) -> bool:
    """Return whether a causal language model is asked for its next-token loss under a [batch, 1, 1, keys] mask."""
    mask, keywords = call.attention_mask, call.keywords
    if not (scoring.masks_keys_only(mask) and mask.dim() == 4 and model.binding.causal and model.predicts_tokens):
        return False
    is_cached = keywords.get("kv_cache") is not None or keywords.get("mems") is not None
    return are_token_ids(keywords["labels"]) and keywords.get("shift_labels") is None and not is_cached


def _with_loss_from_causal_pass(model: HookedModel, call: Call) -> Any:
    """Return the call's own output, with the loss of a second pass whose mask is also causal, as in `model.loss`.

    `labels` must not change the logits, and the call's own mask lets each position see the token that it predicts.
    """
    if not torch.compiler.is_compiling():
        warn(
            "A [batch, 1, 1, keys] mask attends in both directions, so the loss takes a second, causal pass. "
            "For causal logits and a single pass, give the padding as a [batch, keys] mask."
        )
    output, mask = model.run_call(call), call.attention_mask
    if not isinstance(output, ModelOutput):
        return output
    causal_mask = scoring.with_causal_order(mask, len(tokens_of(call.input_ids, call.keywords)), mask.size(-1))
    causal = with_token_loss(model, dataclasses.replace(call, attention_mask=causal_mask))
    return LabelledOutput(output, output.heads, causal.result)


def _needs_logits_now(model: HookedModel, call: Call) -> bool:
    """Return whether the logits must be computed during the call, because deferring or chunking could change them."""
    transformer = model.transformer
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if transformer.parallel_group.size > 1:  # lazy logits need a collective, so a rank that read them alone would hang
        return True
    # FSDP, ZeRO-3 and torch.func lend the weights for the length of the call.
    if any(type(weight) is not nn.Parameter for weight in model.parameters()):
        return True
    if any(has_torch_hooks(module) for module in model.modules() if module is not model):
        return True
    if type(transformer).forward is not BaseTransformer.forward:
        return True
    tensors = {key for key, value in call.keywords.items() if isinstance(value, Tensor)}
    return any(
        not link.marks.tokenwise or link.traits.observes or _mentions_any(link.function, tensors)
        for link in model.binding.plan.chain("final_forward").links
    )


def _mentions_any(hook: Callable[..., Any], keywords: set[str]) -> bool:
    """Return whether a hook's code names one of these keywords. Such a tensor would not match a chunk of positions."""
    code = getattr(inspect.unwrap(hook), "__code__", None)
    return code is None or not keywords.isdisjoint((*code.co_varnames, *code.co_consts))


def _without_logits(model: HookedModel, call: Call, targets: Tensor | None) -> LabelledOutput:
    """Run the call with a chunked loss, and return an output whose logits are computed only if they are read."""
    transformer, keywords = model.transformer, call.keywords
    hidden, layers, mask_spec = transformer.encode(
        call.input_ids, call.position_ids, call.attention_mask, keywords, call.output_hidden_states
    )
    heads = transformer.side_heads(hidden, layers, mask_spec, keywords)
    head = partial(transformer.running, model.binding, partial(transformer.head, extra=keywords))
    links = model.binding.plan.chain("final_forward").links
    owners = [model.named_mixins().get(link.owner, model) for link in links]
    try:
        wanted = _targets(model, call, targets, mask_spec, hidden.shape[:2])
        deferred = DeferredHead(head, hidden, owners)
        total = total_log_prob(model, hidden, wanted, keywords)
        loss = scoring.with_terms(scoring.mean_loss(total, wanted), scoring.loss_terms(model), heads)
    except (SatError, RuntimeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        # The labels are meant for a hook, or a hook cannot work on a chunk. The plain path raises any real error.
        output = ModelOutput([head(hidden), *layers], heads)
        return with_loss(model, output, partial(_loss_from_logits, model, call, targets))
    open_calls(transformer).add(deferred)
    return LabelledOutput([unread_logits(deferred, loss), *layers], heads, loss)


def _loss_from_logits(model: HookedModel, call: Call, targets: Tensor | None, logits: Any) -> Tensor:
    """Return the token loss of a call that has already produced its full logits."""
    transformer, cache = model.transformer, call.keywords.get("kv_cache")
    logits = scoring.checked_logits(model, logits)
    is_sharded = logits.size(-1) == -(-model.config.vocab_size // transformer.parallel_group.size)
    if is_sharded and call.keywords.get("parallel_output", transformer.parallel_output):
        logits = scoring.checked_logits(model, gather_from_model_parallel_region(logits, transformer.parallel_group))
    batch, length = len(tokens_of(call.input_ids, call.keywords)), logits.size(1)
    mask_spec = read_mask(
        call.attention_mask,
        call.position_ids,
        causal=model.binding.causal,
        batch=batch,
        queries=length,
        past=0 if cache is None else cache.length - length,  # the cache already includes this pass
        is_cached=cache is not None,
    )
    wanted = _targets(model, call, targets, mask_spec, logits.shape[:2])
    check_targets(wanted, logits.size(-1))
    return cross_entropy(logits, wanted)


def _targets(model: HookedModel, call: Call, targets: Tensor | None, mask_spec: Any, shape: torch.Size) -> Tensor:
    """Return the token [batch, length] that each position should predict, or -100 where there is none."""
    if is_headless(model):
        raise InputError("This model gives hidden states, not logits, so it has no loss. Add a head.")
    if targets is None:
        model.check_predicts_tokens()
        targets = call.keywords.get("shift_labels")
    if targets is None:
        if scoring.masks_keys_only(mask_spec) or (isinstance(mask_spec, MaskSpec) and not mask_spec.causal):
            raise InputError(
                "This call attends in both directions, so each position sees the token that it is to predict. "
                "Pass attention_mask=-1, or build the model with is_causal=True."
            )
        shifted = scoring.next_tokens(call.keywords["labels"], mask_spec, shape[0], call.keywords.get("document_ids"))
        if model.is_prefix_lm:
            shifted = scoring.without_seen(shifted, mask_spec)
        targets = F.pad(shifted, (0, 1), value=scoring.IGNORED)
    if not are_token_ids(targets) or targets.shape != shape:
        raise InputError(
            f"labels must be token ids of shape {list(shape)}: one for each position, with -100 for any that a "
            "mixin adds."
        )
    return targets.long()


class _OnParameters(TorchFunctionMode):
    """A context in which every torch operation gets `replace(parameter)` in place of each parameter."""

    def __init__(self, replace: Callable[[nn.Parameter], Tensor]) -> None:
        super().__init__()
        self.replace = replace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(nn.Parameter, self.replace, (args, kwargs or {}))
        return func(*args, **kwargs)


class DeferredHead(Description):
    """Computes the logits `head(hidden)` on demand, with the weights and settings that the head had at the call.

    `head` must treat each position independently. `owners` are the modules whose hooks it runs. Their attributes and
    buffers, such as a temperature, are recorded because they may change before the logits are read.
    """

    def __init__(self, head: Callable[[Tensor], Tensor], hidden: Tensor, owners: Iterable[nn.Module]) -> None:
        self._head, self.hidden = head, hidden
        self._settings = [(table, _settings_in(table)) for owner in owners for table in (vars(owner), owner._buffers)]
        self._tracks_gradients = torch.is_grad_enabled()
        kind = hidden.device.type
        dtype, is_on = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # A cast that autocast kept from a run without gradients would cut the weight out of later graphs.
        self._autocast = partial(torch.autocast, kind, dtype, is_on, cache_enabled=False)
        #: The state of each weight that the head reads, and a copy of those that an optimizer may be about to change.
        self._states: dict[Tensor, object] = {}
        self._copies: dict[Tensor, Tensor] = {}
        with torch.no_grad(), self._autocast(), _OnParameters(self._record_state):
            sample = head(hidden[:, :1])
        if not isinstance(sample, Tensor) or sample.shape[:-1] != (len(hidden), 1):
            raise InputError("The head does not give logits for each position.")
        super().__init__((*hidden.shape[:2], sample.size(-1)), sample.dtype, sample.device)

    def build(self) -> Tensor:
        with torch.set_grad_enabled(self._tracks_gradients), _outside_checkpoints():
            return self.run(self.hidden)

    def run(self, hidden: Tensor) -> Tensor:
        """Apply the head to `hidden` with the autocast mode, weights and settings of the original call."""
        with self._autocast(), _OnParameters(self._as_it_was), self._with_settings_as_they_were():
            return self._head(hidden)

    @contextmanager
    def _with_settings_as_they_were(self) -> Iterator[None]:
        changed = []
        for table, recorded in self._settings:
            for key, old in recorded.items():
                if key in table and not same(table[key], old):
                    changed.append((table, key, table[key], old))
        for table, key, _, old in changed:
            table[key] = old
        try:
            yield
        finally:
            for table, key, now, _ in changed:
                table[key] = now

    def finish(self) -> None:
        """Compute the logits now, because the model's modules are about to change."""
        if all(weight in self._copies or _weight_state(weight) == state for weight, state in self._states.items()):
            self.dense()

    def keep_weights_after_backward(self, *outputs: Tensor) -> None:
        """Arrange to copy the head's weights after the backward pass, since the logits may be read after the update.

        The activations are freed by then. The copy is made only if the logits are still referenced and unread.
        """
        reference = weakref.ref(self)

        def copy_weights() -> None:
            head = reference()
            if head is not None and head.values is None:
                head.copy_weights()

        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(lambda _: after_backward(copy_weights))

    def copy_weights(self) -> None:
        """Copy the head's trainable weights that are still as they were at the call."""
        for weight, state in self._states.items():
            if weight.requires_grad and weight not in self._copies and _weight_state(weight) == state:
                with torch.enable_grad():
                    self._copies[weight] = weight.clone()

    def _record_state(self, weight: nn.Parameter) -> Tensor:
        self._states[weight] = _weight_state(weight)
        return weight

    def _as_it_was(self, weight: nn.Parameter) -> Tensor:
        if weight in self._copies:
            return self._copies[weight]
        if self._states.get(weight) != _weight_state(weight):
            raise InputError(
                "The logits of a call with labels= are computed when they are first read, but the head's weights have "
                "changed since that call. Read out.logits before changing them."
            )
        return weight


def _settings_in(table: dict[str, Any]) -> dict[str, Any]:
    """Return the plain values and tensors in a module's `__dict__` or buffers. Small tensors are copied."""
    settings: dict[str, Any] = {}
    for key, value in table.items():
        if type(value) is Tensor and value.nbytes <= _MAX_COPIED_BYTES:
            settings[key] = value.clone()
        elif isinstance(value, Real | str | tuple | Tensor | None):
            settings[key] = value
    return settings


def _outside_checkpoints() -> AbstractContextManager[Any]:
    """Return a context that escapes any enclosing activation checkpoint, whose rerun would not repeat a first read."""
    if not has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def _weight_state(weight: Tensor) -> object:
    """Return a value that changes whenever the weight is edited, cast or moved."""
    edits = 0 if weight.is_inference() else edit_count(weight)
    return edits, weight.dtype, weight.device


class _Converted(Description):
    """Deferred logits with a cast or a clone applied to them, which is deferred too."""

    def __init__(self, source: Description, convert: Callable[[Tensor], Tensor]) -> None:
        sample = convert(torch.empty(0, dtype=source.dtype, device=source.device))
        super().__init__(source.shape, sample.dtype, sample.device)
        self._source, self._convert = source, convert

    def build(self) -> Tensor:
        return self._convert(self._source.dense())


class UnreadLogits(LazyTensor):
    """A tensor that stands in for logits that are not computed yet. Any use of its values computes them.

    accelerate casts every output to fp32 and DDP clones it, so those two operations stay deferred.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.float, Tensor.clone) and not kwargs and args[0].description.values is None:
            converted = _Converted(args[0].description, func)
            return _StandIn.apply(converted, lambda upstream: upstream, args[0])
        return super().__torch_function__(func, types, args, kwargs)


class _StandIn(torch.autograd.Function):
    """Creates `UnreadLogits` that are connected to the autograd graph.

    Most operations use the computed values, which have their own graph. But a custom autograd function takes the
    stand-in itself, and DDP walks the graph from it to find the parameters in use. In the backward pass, `source` gets
    `gradient(upstream)`.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Description, gradient: Callable[[Tensor], Any], source: Tensor, *others: Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gradient = gradient
        return UnreadLogits(logits)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        found = None if upstream is None else ctx.gradient(upstream)
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[2]:  # `source`
            gradients[2] = found
        return tuple(gradients)


def unread_logits(head: DeferredHead, loss: Tensor) -> Tensor:
    """Return the stand-in for a deferred head's logits. Its graph reaches every parameter that `loss` depends on."""

    def gradient(upstream: Tensor) -> Tensor | None:
        hidden = head.hidden.detach().requires_grad_()
        with torch.enable_grad():
            head.run(hidden).backward(upstream)
        return hidden.grad

    head.keep_weights_after_backward(head.hidden, loss)
    return _StandIn.apply(head, gradient, head.hidden, loss)


class _Known(Description):
    """Logits that are already computed, wrapped so that `_StandIn` can take them."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__(logits.shape, logits.dtype, logits.device)
        self.values = logits


def leading_to(loss: Tensor, logits: Any) -> Any:
    """Return `logits` as a stand-in whose autograd graph also reaches all the parameters that `loss` depends on.

    DDP looks only at the items of an output list to find the parameters in use, so it would miss an auxiliary loss.
    """
    if not (can_defer() and torch.distributed.is_initialized() and loss.requires_grad and isinstance(logits, Tensor)):
        return logits
    description = logits.description if isinstance(logits, UnreadLogits) else _Known(logits)
    return _StandIn.apply(description, lambda upstream: upstream, logits, loss)
