"""Mixins that trade time for memory, and change no result beyond rounding."""

from collections.abc import Iterable, Sequence

from sat.errors import ConfigError, MixinError
from sat.model.edits import Editor
from sat.model.mixin import BaseMixin
from sat.model.mixins.targets import checked_layers, find, innermost, is_named, linear_layers
from sat.model.ownership import is_quantized
from sat.mpu.layers import VocabParallelEmbedding
from sat.ops.serialized import SlicedLookup, SlicedProduct, SlicedRun


class RecomputeMixin(BaseMixin):
    """Runs layers again in the backward pass instead of keeping their activations (activation checkpointing).

    It applies to the given `layers`, or else to every `every`-th layer.
    """

    cacheable = supports_packing = True

    def __init__(self, layers: Iterable[int] | None = None, every: int = 1) -> None:
        super().__init__()
        if type(every) is not int or every < 1 or (layers is not None and every != 1):
            raise ConfigError(
                f"Pass either layers, or every as a whole number from 1. Got layers={layers!r}, every={every!r}."
            )
        self.layers, self.every = None if layers is None else list(layers), every

    def recomputed_layers(self, count: int) -> Iterable[int]:
        if self.layers is None:
            return range(0, count, self.every)
        return checked_layers(self.layers, count, "layers")


class SerializedLinearMixin(BaseMixin):
    """Computes linear layers in `factor` slices, one after another, to lower the peak memory.

    `mode` says what is sliced: the "output" channels, the input's "rows", or the "reduce" dimension of the matmul. By
    default the `targets` are the MLPs and the head. An MLP whose layers are all targets runs on a slice of the
    positions at a time, and so never holds its whole inner activation. If the head is a target, the loss streams over
    slices of the vocabulary.
    """

    cacheable = supports_packing = edits_tokenwise = ignores_weights = True

    def __init__(self, factor: int = 4, mode: str = "output", targets: str | Sequence[str] | None = None) -> None:
        super().__init__()
        self.product = SlicedProduct(factor, mode)
        self.targets = [targets] if isinstance(targets, str) else targets

    def attach(self, edit: Editor) -> None:
        """Give each target layer a sliced matmul, and make each MLP whose layers are all targets run in slices."""
        layers = linear_layers(edit.model)
        for path, table in edit.model.named_modules():
            if edit.model.holder_of(path)[1] == "transformer.word_embeddings" and hasattr(table, "product"):
                layers[f"{path}.lm_head"] = table  # the default head
        if self.targets is None:
            paths = [path for path in layers if is_named(path, "transformer.layers.*.mlp") or path.endswith(".lm_head")]
            paths = [path for path in paths if hasattr(innermost(layers[path]), "product")]
        else:
            paths = [path for target in self.targets for path in find(target, layers)]
        chosen = {id(innermost(layers[path])): path for path in paths}
        for path in chosen.values():
            layer = innermost(layers[path])
            if not hasattr(layer, "product"):
                raise MixinError(f"{path} is a plain nn.Linear. Build it as sat.ops.SerializedLinear instead.")
            if not is_quantized(layer):  # a quantized layer already computes in slices
                edit.set(layer, "product", self.product)
        modules = (module for leaf in edit.model.leaf_models() for module in leaf.transformer.modules())
        # The default MLP has a runner, and so have stacked experts.
        for mlp in (module for module in modules if hasattr(module, "runner")):
            if all(id(innermost(layer)) in chosen for layer in linear_layers(mlp).values()):
                edit.set(mlp, "runner", SlicedRun(self.product.factor))


class SerializedEmbeddingMixin(BaseMixin):
    """Looks up the word embeddings in `factor` slices of the table, one after another."""

    cacheable = supports_packing = edits_tokenwise = ignores_weights = True

    def __init__(self, factor: int = 4) -> None:
        super().__init__()
        self.lookup = SlicedLookup(factor)

    def attach(self, edit: Editor) -> None:
        for leaf in edit.model.leaf_models():
            table = getattr(leaf.transformer, "word_embeddings", None)
            if table is None and leaf.config.vocab_size == 0:  # an image tower without a class token
                continue
            if table is None or not isinstance(innermost(table), VocabParallelEmbedding):
                raise MixinError(
                    "The model's word_embeddings is not the default table. Wrap yours in sat.ops.SerializedEmbedding."
                )
            if not is_quantized(innermost(table)):
                edit.set(innermost(table), "lookup", self.lookup)
        self._edit = edit

    def deserialize(self) -> None:
        """Go back to the plain lookup, by deleting this mixin from its model."""
        model = self._edit.model
        for name in [name for name, mixin in model.mixins.items() if mixin is self]:
            model.del_mixin(name)
