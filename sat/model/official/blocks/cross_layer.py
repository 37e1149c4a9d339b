"""Mixins that reach across layers, as Gemma 4 does: shared keys and values, and an embedding for each layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from sat.errors import ConfigError, InputError, MixinError
from sat.hooks import non_conflict, pre_cache, tokenwise
from sat.model.edits import Editor
from sat.model.layers import head_shapes
from sat.model.mixin import BaseMixin
from sat.mpu.layers import ColumnParallelLinear, VocabParallelEmbedding, normal_init
from sat.ops.cross_layer import FOR_LATER_LAYERS, shared_names
from sat.ops.layernorm import Fp32RMSNorm

_LAYER_EMBEDDINGS = FOR_LATER_LAYERS + "embeddings"


class SharedKeysMixin(BaseMixin):
    """Makes some layers attend to the keys and values of an earlier layer, which the KV cache then stores once.

    `sources` has an entry for each layer: the layer whose keys and values it uses, or None for its own. They are
    shared as they would be cached, so what a `@pre_cache` hook does to them counts only in the source.
    """

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = ignores_weights = True

    def __init__(self, sources: Sequence[int | None]) -> None:
        super().__init__()
        self.sources, self.last_readers = list(sources), [False] * len(sources)
        for layer_id, source in enumerate(sources):
            if source is None:
                continue
            if source not in range(layer_id) or sources[source] is not None:
                raise ConfigError(
                    f"Layer {layer_id} cannot use the keys of layer {source!r}. Name an earlier one that has its own."
                )
            self.sources[source] = source
            self.last_readers[layer_id] = source not in sources[layer_id + 1 :]

    def attach(self, edit: Editor) -> None:
        count, shapes = len(self.transformer.layers), head_shapes(self.transformer)
        if len(self.sources) != count:
            raise MixinError(f"SharedKeysMixin has {len(self.sources)} sources, but the model has {count} layers.")
        for layer_id, source in enumerate(self.sources):
            if source is not None and (layer_id not in shapes or shapes[layer_id] != shapes.get(source)):
                raise MixinError(f"Layers {source} and {layer_id} can share keys only if they have the same heads.")

    @pre_cache
    def attention_fn(self, *args: Any, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        source = self.sources[kw_args["layer_id"]]
        if source is None or kw_args.get("cross_attention"):
            return old_impl(*args, **kw_args)
        if self.last_readers[kw_args["layer_id"]]:  # so that a pipeline does not send them any further
            for name in shared_names(source):
                kw_args["output_cross_layer"].pop(name, None)
        return old_impl(*args, **kw_args | {"keys_of_layer": source, "cache_slot": _cache_slot(source, kw_args)})


def _cache_slot(source: int, kw_args: dict[str, Any]) -> str | None:
    """Name the cache's slot for the keys of the layer `source`, or return None without a cache.

    A hook may run that layer several times in a pass. Each run gets a slot, whose name travels with its keys.
    """
    cache, entry = kw_args.get("kv_cache"), f"{FOR_LATER_LAYERS}cache_slot_{source}"
    if cache is None or kw_args["layer_id"] != source:
        return kw_args.get(entry)
    name = kw_args["output_cross_layer"][entry] = f"keys of layer {source}, run {cache.count_call(entry)}"
    return name


class LayerEmbeddingsMixin(BaseMixin):
    """Gives each token an embedding of `size` for every layer, which a layer reads with `layer_embedding(kw_args)`.

    It is the sum, over the root of 2, of a row of a second table and a normed projection of the token's usual
    embedding. A call with `inputs_embeds` has no ids to look up, so it must also pass the keyword `per_layer_inputs`,
    such as `mixin.look_up(input_ids)`.
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = True

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        num_layers: int,
        size: int,
        *,
        eps: float = 1e-6,
        init_std: float = 0.02,
        skip_init: bool = False,
    ) -> None:
        super().__init__()
        self.shape = (num_layers, size)
        options: dict[str, Any] = {"init_method": partial(normal_init, std=init_std), "skip_init": skip_init}
        self.table = VocabParallelEmbedding(vocab_size, num_layers * size, **options)
        self.table.scale = size**0.5
        self.projection = ColumnParallelLinear(hidden_size, num_layers * size, bias=False, **options)
        self.norm = Fp32RMSNorm(size, eps)

    def look_up(self, input_ids: Tensor) -> Tensor:
        """Return the table's part of the embeddings [batch, length, layers, size] of these tokens."""
        return self.table(input_ids).unflatten(-1, self.shape)

    @non_conflict
    @tokenwise
    def word_embedding_forward(
        self, input_ids: Tensor | None, old_impl: Callable[..., Tensor], **kw_args: Any
    ) -> Tensor:
        embeddings = old_impl(input_ids, **kw_args)  # first, since it explains an id that is out of range
        if input_ids is not None and kw_args.get("per_layer_inputs") is None:
            kw_args["output_cross_layer"][_LAYER_EMBEDDINGS] = self.look_up(input_ids)
        return embeddings

    @non_conflict
    @tokenwise
    def embedding_forward(self, hidden_states: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        hidden_states, onward = old_impl(hidden_states, **kw_args), kw_args["output_cross_layer"]
        rows, shape = onward.get(_LAYER_EMBEDDINGS, kw_args.get("per_layer_inputs")), hidden_states.shape[:2]
        if not isinstance(rows, Tensor) or rows.shape != (*shape, *self.shape):
            found = f"they have the shape {list(rows.shape)}" if isinstance(rows, Tensor) else "it has none"
            raise InputError(
                f"This call needs embeddings {[*shape, *self.shape]} for its layers, but {found}. With inputs_embeds, "
                "or a hook that embeds or adds tokens, pass per_layer_inputs=, from LayerEmbeddingsMixin.look_up(ids)."
            )
        projected = self.projection(hidden_states) * hidden_states.size(-1) ** -0.5
        onward[_LAYER_EMBEDDINGS] = (self.norm(projected.unflatten(-1, self.shape)) + rows) * 0.5**0.5
        return hidden_states


def layer_embedding(kw_args: dict[str, Any]) -> Tensor:
    """Return the embeddings [batch, length, size] that `LayerEmbeddingsMixin` made for the layer of these keywords."""
    if _LAYER_EMBEDDINGS not in kw_args:
        raise MixinError(
            "This layer did not get its embeddings. The model needs a LayerEmbeddingsMixin, and every hook around "
            "the layer must pass its **kw_args on."
        )
    return kw_args[_LAYER_EMBEDDINGS][:, :, kw_args["layer_id"]]
