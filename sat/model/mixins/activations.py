"""A mixin that captures or patches the output of any hook point, for probing and interpretability work."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from sat.errors import ConfigError, InputError, MixinError, did_you_mean, listing
from sat.hooks import HOOK_POINTS, hook, non_conflict, post_cache
from sat.model.edits import Editor
from sat.model.layers import attending_layers
from sat.model.mixin import BaseMixin
from sat.model.mixins.targets import checked_layers
from sat.torch_private import pytree


class ActivationMixin(BaseMixin):
    """Captures what a hook point returns, and optionally replaces it.

    `captured[layer]` lists the output of every call, and `self[layer]` is the last one. Points outside the layers use
    the layer None.

    Args:
        point: the hook point, such as "mlp_forward". "head_forward" captures the final hidden states.
        layers: the indices of the layers to act on; by default, all.
        patch: `patch(output, layer)` returns what the model continues with, which is also what is captured.
        detach: capture detached copies. With False, gradients can flow through the captured tensors.
    """

    transient = ("captured",)
    observes = ignores_weights = True

    def __init__(
        self,
        point: str,
        layers: int | Iterable[int] | None = None,
        patch: Callable[[Any, int | None], Any] | None = None,
        *,
        detach: bool = True,
    ) -> None:
        super().__init__()
        if point not in HOOK_POINTS:
            raise ConfigError(f"There is no hook point {point!r}.{did_you_mean(point, HOOK_POINTS)}")
        if patch is not None and point == "head_forward":
            raise ConfigError("head_forward feeds nothing, so it cannot be patched. Patch the last layer_forward.")
        if layers is not None and not HOOK_POINTS[point].per_layer:
            raise ConfigError(f"{point} runs once, outside the layers. Leave layers out.")
        self.point, self.patch, self.detach = point, patch, detach
        self.cacheable = True if patch is None else None
        if isinstance(layers, int):
            layers = [layers]
        self._layers = None if layers is None else list(layers)
        self.captured: dict[int | None, list[Any]] = {}
        # The hook is an attribute, since its name is known only now.
        special = {"head_forward": self._as_side_head, "attention_fn": self._after_cache}
        setattr(self, point, special.get(point, self._as_wrapper))

    def attach(self, edit: Editor) -> None:
        if self._layers is not None:
            self._layers = sorted(checked_layers(self._layers, len(self.transformer.layers), "layers"))
        if self.point == "attention_fn":
            attending = attending_layers(self.transformer)
            if not attending or not set(self._layers or ()) <= set(attending):
                raise MixinError(
                    f"attention_fn runs only in the layers that have attention: {listing(attending, 24) or 'none'}. "
                    "Choose among those, or use attention_forward, which runs in every layer."
                )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"captured": {}}  # a fork starts with nothing captured

    def __getitem__(self, layer: int | None) -> Any:
        if layer not in self.captured:
            raise InputError(f"Nothing was captured for layer {layer}, only for {list(self.captured)}.")
        return self.captured[layer][-1]

    @non_conflict
    def _as_wrapper(self, *args: Any, old_impl: Callable[..., Any], **kw_args: Any) -> Any:
        """The hook for most points: run the rest of the chain, and then patch and capture its output."""
        output = old_impl(*args, **kw_args)
        layer = kw_args["layer_id"] if HOOK_POINTS[self.point].per_layer else None
        if self._layers is not None and layer not in self._layers:
            return output
        if self.patch is not None:
            output = self.patch(output, layer)
            if output is None and self.point != "position_embedding_forward":
                raise InputError(f"The patch for {self.point} returned None. It must return the new output.")
        if not kw_args.get("verifying"):
            self._keep(output, layer)
        return output

    @post_cache
    def _after_cache(self, *args: Any, old_impl: Callable[..., Any], **kw_args: Any) -> Any:
        return self._as_wrapper(*args, old_impl=old_impl, **kw_args)

    @hook
    def _as_side_head(self, hidden_states: torch.Tensor, **kw_args: Any) -> dict[str, Any]:
        if not kw_args.get("verifying"):
            self._keep(hidden_states, None)
        return {}

    def _keep(self, output: Any, layer: int | None) -> None:
        # A layer that is being recomputed for the backward pass has been seen already.
        if torch.compiler.is_compiling() or not ModuleTracker().is_bw:
            kept = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), output) if self.detach else output
            self.captured.setdefault(layer, []).append(kept)
