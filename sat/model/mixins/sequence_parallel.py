"""Sequence parallelism by the method of Ulysses: each rank runs the layers on a share of the positions.

Attention needs all positions, so around it the ranks exchange them for a share of the heads. Code that has not declared
that it works on a share gets the whole sequence instead, which gives the same results and saves less memory.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sat.errors import MixinError, ShardingError, listing
from sat.hooks import HOOK_POINTS, non_conflict
from sat.hooks.marks import around_kernel, promises
from sat.model import fast_paths
from sat.model.binding import Binding
from sat.model.core import HookedModel
from sat.model.edits import Editor
from sat.model.layer_parts import TokenMixer
from sat.model.layers import attending_layers
from sat.model.mixin import BaseMixin
from sat.mpu.groups import Group
from sat.mpu.random import shared_rng
from sat.ops.biases import DescribedBias, described_bias
from sat.ops.sequence_share import SequenceShare, share_in
from sat.torch_private import has_torch_hooks
from sat.transformer_defaults import unwrapped_part

_T = TypeVar("_T")
_TRAIT = "supports_sequence_parallelism"
#: A pass with any of these keywords is not split: it has earlier keys, or reports all heads and positions of a layer.
_UNSPLIT_KEYWORDS = ("kv_cache", "mems", "encoder_outputs", "output_attentions", "output_past_key_values")
#: The fewest positions in a share. A share of one would broadcast against the whole sequence, and hide a mistake.
_LEAST_SHARE = 2


@dataclass
class WholeParts:
    """The parts of a model that need the whole sequence. Each cause is listed with the layers that it affects."""

    #: Causes that lie within a token mixer, such as attention. The rest of the layer still runs on a share.
    mixers: dict[str, set[int]] = field(default_factory=dict)
    layers: dict[str, set[int]] = field(default_factory=dict)


class SequenceParallelMixin(BaseMixin):
    """Splits the positions of each pass among the ranks of `group`, which must all make it with the same inputs.

    All get the whole result, and the mean of their gradients is the true one. Its hooks must be the outermost, which
    `SequenceSplit` sees to. The layers `whole_layers`, and the mixers of `whole_mixers`, run on the gathered sequence.
    The `training_layers` are those in which code on a share may use a weight that trains.
    """

    cacheable = supports_packing = supports_parallelism = supports_sequence_parallelism = ignores_weights = True

    def __init__(
        self,
        group: Group,
        whole_layers: Iterable[int] = (),
        whole_mixers: Iterable[int] = (),
        training_layers: Iterable[int] = (),
    ) -> None:
        super().__init__()
        self.group, self.whole_layers, self.whole_mixers = group, frozenset(whole_layers), frozenset(whole_mixers)
        self.training_layers = frozenset(training_layers)

    def attach(self, edit: Editor) -> None:
        raise MixinError(
            "SequenceParallelMixin cannot stay in a model, since it must know all of the model's other code. Set "
            "sequence_parallel_size, or run your own passes with SequenceSplit(model, group).run."
        )

    def position_share(self, length: int, keywords: Mapping[str, Any]) -> SequenceShare | None:
        if length < _LEAST_SHARE * self.group.size:
            return None
        if any(keywords.get(name) is not None and keywords[name] is not False for name in _UNSPLIT_KEYWORDS):
            return None
        return SequenceShare(self.group, length)

    @non_conflict
    def layer_forward(self, hidden_states: Tensor, mask: Tensor, old_impl: Callable[..., Any], **kw_args: Any) -> Any:
        share = share_in(kw_args)
        if share is None:
            return old_impl(hidden_states, mask, **kw_args)
        layer_id = int(kw_args["layer_id"])
        if layer_id in self.training_layers and torch.is_grad_enabled() and not hidden_states.requires_grad:
            # Only some shares may use the weight, but every rank must make the exchanges of the backward pass.
            hidden_states = hidden_states.detach().requires_grad_().clone()
        try:
            with share.running(hidden_states.device):
                if layer_id in self.whole_layers:
                    return self._on_whole_sequence(share, old_impl, hidden_states, mask, kw_args)
                return old_impl(hidden_states, mask, **kw_args)
        except (RuntimeError, IndexError) as error:
            error.add_note(
                f"Under sequence parallelism, this rank gives {share.size} of the {share.length} positions to code "
                f"that is marked @tokenwise or declares {_TRAIT}, and all of them to any other."
            )
            raise

    @non_conflict
    def attention_forward(
        self, hidden_states: Tensor, mask: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any
    ) -> Tensor:
        share = share_in(kw_args)
        if share is None or int(kw_args["layer_id"]) not in self.whole_mixers:
            return old_impl(hidden_states, mask, **kw_args)
        return self._on_whole_sequence(share, old_impl, hidden_states, mask, kw_args)

    def _on_whole_sequence(
        self, share: SequenceShare, function: Callable[..., Any], x: Tensor, mask: Tensor, kw_args: dict[str, Any]
    ) -> Tensor:
        with shared_rng(self.group, x.device):  # so that a random choice holds for the whole sequence
            return share.run_whole(function, x, mask, kw_args)

    @around_kernel
    def attention_fn(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, *args: Any, old_impl: Callable[..., Tensor], **kw_args: Any
    ) -> Tensor:
        """Attend over all positions with this rank's heads. The mask was never cut, so a lazy one stays lazy."""
        share, heads = share_in(kw_args), q.size(1)
        if share is None:
            return old_impl(q, k, v, mask, *args, **kw_args)
        q, k, v = (share.to_heads(x, 1, 2, heads) for x in (q, k, v))
        kw_args = share.whole_marks(kw_args)
        if kw_args.get("log_attention_weights") is not None:
            kw_args["log_attention_weights"] = _for_own_heads(kw_args["log_attention_weights"], share)
        if kw_args.get("attention_sinks") is not None:
            kw_args["attention_sinks"] = share.own_heads(kw_args["attention_sinks"], 0)
        return share.from_heads(old_impl(q, k, v, _for_own_heads(mask, share), *args, **kw_args), 1, 2, heads)


def _for_own_heads(x: Tensor | None, share: SequenceShare) -> Tensor | None:
    """Cut a mask or a bias [..., heads or 1, queries, keys] to this rank's heads. A lazy bias stays lazy."""
    if x is None or x.dim() < 3 or x.size(-3) == 1:
        return x
    bias = described_bias(x)
    if bias is None:
        return share.own_heads(x, -3)
    function = bias.function
    own = DescribedBias(
        lambda *a: share.own_heads(function(*a), -3), bias.tensors, bias.queries, bias.keys, bias.prefix
    )
    return own.tensor()


class SequenceSplit:
    """Runs a model's passes under a `SequenceParallelMixin`, without adding that to the model.

    So no checkpoint records it, and code outside `run`, which one rank may run alone, finds an ordinary model. Create
    this before an engine adds code of its own to the modules. Raises if the model cannot be split.
    """

    def __init__(self, model: HookedModel, group: Group) -> None:
        check_can_split(model, group.size)
        self._model, self._group, self._for_modules = model, group, _whole_for_modules(model)
        #: The model's own binding, and the one that was made from it.
        self._bindings: tuple[Binding, Binding] | None = None

    def run(self, function: Callable[[], _T]) -> _T:
        """Call `function`, in which the model's passes are split. Every rank of the group must make the same ones."""
        stack = self._model.mixin_stack
        if self._bindings is None or self._bindings[0] is not stack.binding:
            whole = self.whole_parts()
            layers, mixers = (set().union(*causes.values()) for causes in (whole.layers, whole.mixers))
            attending = set(attending_layers(self._model.transformer))
            if attending & (layers | mixers):  # they may share keys, which must then cover the same positions
                mixers |= attending
            mixin = SequenceParallelMixin(self._group, layers, mixers, _training_layers(self._model) - layers)
            self._bindings = stack.binding, stack.binding_with(self._model, "sequence parallelism", mixin)
        return self._model.transformer.running(self._bindings[1], function)

    def whole_parts(self) -> WholeParts:
        """Return what needs the whole sequence, with the hooks that the model has now."""
        whole = WholeParts(dict(self._for_modules.mixers), dict(self._for_modules.layers))
        plan, transformer = self._model.mixin_stack.binding.plan, self._model.transformer
        for link in plan.links:
            is_kernel = link is plan.chain("attention_fn").provider
            is_declared = link.traits.supports_sequence_parallelism or (link.marks.tokenwise and not is_kernel)
            if not HOOK_POINTS[link.point].per_layer or (is_declared and not link.traits.observes):
                continue
            cause = f"{link.point} of {link.owner!r}"
            if link.point == "attention_fn":
                whole.mixers[cause] = set(attending_layers(transformer))
            elif link.point == "attention_forward":
                whole.mixers[cause] = set(range(len(transformer.layers)))
            elif link.point != "cross_attention_forward":
                whole.layers[cause] = set(range(len(transformer.layers)))
        return whole

    def describe(self) -> list[str]:
        """Return a line for each kind of part that gets the whole sequence, with the causes and the fix."""
        whole, lines = self.whole_parts(), []
        for part, causes in (("all", whole.layers), ("the attention or other token mixer", whole.mixers)):
            if layers := sorted(set().union(*causes.values())):
                lines.append(
                    f"Every rank runs {part} of layers {listing(layers, 8)} on the whole sequence, which saves no "
                    f"memory or time there, because of {listing(causes, 4)}. If that works on a share of the "
                    f"positions, mark the hook @tokenwise, or declare {_TRAIT} = True."
                )
        return lines


def check_can_split(model: HookedModel, ranks: int) -> None:
    """Raise if there are several sequence-parallel `ranks`, and this model's positions cannot be split."""
    if ranks > 1 and (refusal := split_refusal(model)):
        raise ShardingError(f"sequence_parallel_size is {ranks}, but {refusal}")


def split_refusal(model: HookedModel) -> str | None:
    """Say why a model's positions cannot be split, and what to do. Return None if they can."""
    name = type(model).__name__
    if model.part_names or model.config.is_decoder:
        return f"{name} has several transformers or cross attention, which it cannot split. Leave the setting out."
    if fast_paths.has_edited_hooks(model):
        return f"transformer.hooks of this {name} was edited by hand. Put those hooks into a mixin."
    norm = getattr(model.transformer, "final_layernorm", None)
    causes = _undeclared_modules(model)
    for module in norm.modules() if norm is not None else ():
        if module in causes:
            return (
                f"the final norm has {causes[module]}, which may need the whole sequence. If it treats each position "
                f"alone, declare {_TRAIT} = True on its class, and have it use no torch hook."
            )
    return None


def _training_layers(model: HookedModel) -> set[int]:
    """Return the layers that have a weight which trains, or all of them if a mixin with a hook in them has one."""

    def trains(module: nn.Module) -> bool:
        return any(parameter.requires_grad for parameter in module.parameters())

    in_all = any(trains(mixin) for mixin in _mixins_in_layers(model) if not promises(mixin, "is_backbone"))
    return {layer_id for layer_id, layer in enumerate(model.transformer.layers) if in_all or trains(layer)}


def _mixins_in_layers(model: HookedModel) -> list[nn.Module]:
    """Return the mixins that have a hook in the layers."""
    owners = {link.owner for link in model.binding.plan.links if HOOK_POINTS[link.point].per_layer}
    return [mixin for name, mixin in model.mixins.items() if name in owners]


def _undeclared_modules(model: HookedModel) -> dict[nn.Module, str]:
    """Describe each module of the transformer, or put into a mixin by another, whose code may mix positions."""
    modules, declared, causes = list(model.transformer.modules()), set[nn.Module](), {}
    for name, entry in model.mixin_stack.entries.items():
        mixin = model.named_mixins().get(name)
        if mixin is not None and (promises(mixin, "edits_tokenwise") or promises(mixin, _TRAIT)):
            declared.update(entry.journal.added_modules())
            continue
        modules += entry.journal.added_modules()
        for setting in entry.journal.settings:
            if callable(getattr(setting.module, setting.attribute, None)):
                causes[setting.module] = f"the {setting.attribute} that {name!r} sets"
    for module in modules:
        if "forward" in vars(module) or not (module in declared or fast_paths.is_declared(module, _TRAIT)):
            causes[module] = f"a {type(module).__name__}"
    for module in filter(has_torch_hooks, model.modules()):
        causes[module] = f"torch hooks on a {type(module).__name__}"
    return causes


def _whole_for_modules(model: HookedModel) -> WholeParts:
    """Find the layers and token mixers that run a module which is not declared to work on a share."""
    transformer, causes, whole = model.transformer, _undeclared_modules(model), WholeParts()
    # Besides its own modules, a layer may run the model's rotary embedding, and those of a mixin with a hook in it.
    common = _mixins_in_layers(model)
    if transformer.is_rotary_emb:
        common.append(transformer.position_embeddings)
    for layer_id, layer in enumerate(transformer.layers):
        mixer, in_mixer = unwrapped_part(layer, "attention"), set[nn.Module]()
        if mixer is not None:
            in_mixer.update(mixer.modules())
            # What runs around the mixer's hooks is outside this mixin's hook too.
            if has_torch_hooks(mixer) or getattr(mixer.forward, "__func__", None) is not TokenMixer.forward:
                in_mixer.remove(mixer)
        for module in (module for root in (layer, *common) for module in root.modules() if module in causes):
            (whole.mixers if module in in_mixer else whole.layers).setdefault(causes[module], set()).add(layer_id)
    return whole
