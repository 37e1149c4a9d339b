"""A mixin that stores a model's weights in 8 or 4 bits. `sat.ops.quantized` has the arithmetic."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from sat.errors import ConfigError, MixinError, warn
from sat.kernels.memory import WeightPool
from sat.model.core import HookedModel
from sat.model.edits import Editor
from sat.model.mixin import BaseMixin
from sat.model.mixin_stack import key_prefix
from sat.model.mixins.targets import find, innermost, is_named, linear_layers
from sat.model.pretrained.deferred import row_reader
from sat.mpu.layers import VocabParallelEmbedding, VocabularyModule
from sat.ops import quantized
from sat.ops.quantized import QuantizedWeight


class QuantizeMixin(BaseMixin):
    """Replaces the weights of linear layers and word embeddings by quantised ones, which do not train.

    Deleting the mixin turns them back into floats, but those stay rounded: the original values are gone.
    `from_pretrained(quantize=...)` adds it without ever holding the floats.

    Args:
        bits: 8 or 4. The word embeddings and the language head always get 8.
        targets: names or globs of linear layers, or "word_embeddings". By default, the architecture's own
            parallel layers, the word embeddings and the language head. Whatever is tied to a target goes with it.
        group_size: with 4 bits, how many neighbouring weights share a scale. A layer that it does not divide gets
            its largest divisor that does.
    """

    cacheable = supports_packing = edits_tokenwise = ignores_weights = renames_weights = True

    def __init__(self, bits: int = 8, *, targets: str | Sequence[str] | None = None, group_size: int = 64) -> None:
        super().__init__()
        if type(bits) is not int or bits not in (4, 8):
            raise ConfigError(f"bits is {bits!r}. Use 8 or 4.")
        if type(group_size) is not int or group_size < 2 or group_size % 2:
            raise ConfigError(f"group_size is {group_size!r}. Use an even number, such as 64.")
        self.bits, self.group_size = bits, group_size
        self.targets = [targets] if isinstance(targets, str) else targets
        self._layers: list[Any] = []

    def attach(self, edit: Editor) -> None:
        """Quantise each target weight once, and put it into every layer that is tied to it."""
        layers = {path: innermost(layer) for path, layer in linear_layers(edit.model).items()}
        layers |= {path: m for path, m in edit.model.named_modules() if isinstance(m, VocabParallelEmbedding)}
        chosen = {id(layers[path].weight): path for path in self._choose(edit.model, layers)}
        self._layers = [layer for layer in layers.values() if id(layer.weight) in chosen and hasattr(layer, "product")]
        pool = WeightPool()
        # Reading a transposed matrix pages in all of it. A table is never stored so, and going last lowers the peak.
        order = sorted(chosen, key=lambda key: isinstance(layers[chosen[key]], VocabularyModule))
        made = {key: self._quantize(layers[chosen[key]], chosen[key], pool) for key in order}
        for layer in self._layers:
            _set_weight(layer, made[id(layer.weight)])
            edit.set(layer, "product", quantized.product)
            if isinstance(layer, VocabParallelEmbedding):
                edit.set(layer, "lookup", quantized.lookup)

    def _choose(self, model: HookedModel, layers: dict[str, Any]) -> list[str]:
        """Return the paths of the layers to quantise. A LoRA's trainable copies are never among them."""
        entries = model.mixin_stack.all_entries()
        copies = [edit.new for entry in entries.values() for edit in entry.journal.replacements]
        if self.targets is not None:
            paths = [path for target in self.targets for path in find(target, layers)]
        else:
            own = ("transformer.", *(key_prefix(name) for name in entries if entries[name].from_constructor))
            paths = [path for path in layers if path.startswith(own) or is_named(path, "transformer.layers")]
            paths += [path for path in layers if isinstance(layers[path], VocabularyModule)]
            paths = [path for path in paths if hasattr(layers[path], "product") and layers[path] not in copies]
        for path in paths:
            if layers[path] in copies:
                raise MixinError(f"{path} is a copy that another mixin trains. Leave it out of targets.")
        return paths

    def _quantize(self, layer: Any, path: str, pool: WeightPool) -> QuantizedWeight:
        """Return the quantised form of a layer's weight, or raise if the layer cannot have one."""
        weight, is_table = layer.weight, isinstance(layer, VocabularyModule)
        bits = 8 if is_table else self.bits
        if isinstance(weight, QuantizedWeight):
            raise MixinError(f"{path} is quantised already. Name the other layers in targets.")
        if not hasattr(layer, "product"):
            raise MixinError(f"{path} is a plain nn.Linear, and only sat's parallel layers can be quantised.")
        if hasattr(weight, "ds_shape"):
            raise MixinError(f"ZeRO-3 has sharded {path} already. Leave out zero_init.")
        if bits == 4 and weight.size(1) % 2:
            raise MixinError(f"{path} has an odd number of inputs, which 4 bits cannot pack. Use 8, or other targets.")
        tokens = layer.vocab_range[1] - layer.vocab_range[0] if is_table else None
        spec, ranks = layer.shard_specs.get("weight"), layer.parallel_group
        return QuantizedWeight(weight, bits, self.group_size, spec, ranks, tokens, row_reader(weight), pool)

    def on_delete(self) -> None:
        """Turn the quantised weights back into frozen floats, keeping their ties."""
        floats = {weight: nn.Parameter(weight.dense(), False) for weight in {layer.weight for layer in self._layers}}
        for layer in self._layers:
            _set_weight(layer, floats[layer.weight])
        self._layers = []
        warn("The weights are floats again, but they stay rounded and frozen. Load the checkpoint for the exact ones.")


def _set_weight(layer: nn.Module, weight: nn.Module | nn.Parameter) -> None:
    del layer.weight  # torch refuses to assign a module over a parameter
    layer.weight = weight
