"""The LoRA mixin: chooses the layers to adapt, wraps them in `LoraLinear`, and merges the result into the weights."""

import copy
import dataclasses
import numbers
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sat.errors import ConfigError, MixinError
from sat.model.core import HookedModel
from sat.model.edits import Editor, place_like
from sat.model.layers import PART_NAMES
from sat.model.mixin import BaseMixin
from sat.model.mixins import lora_tokens
from sat.model.mixins.lora_experts import LoraExperts
from sat.model.mixins.lora_layer import LoraLinear
from sat.model.mixins.targets import (
    checked_layers,
    find,
    innermost,
    is_named,
    layer_number,
    linear_layers,
    other_layers,
)
from sat.model.ownership import is_quantized
from sat.model.recording import attributes
from sat.mpu.layers import VocabParallelHead
from sat.mpu.sharded import is_skipping_init
from sat.ops.experts import ExpertsLinear

#: The default targets.
_SELF_ATTENTION, _CROSS_ATTENTION = "transformer.layers.*.attention", "transformer.layers.*.cross_attention"
#: Matches the paths inside a mixin, except for that of a language head.
_IN_MIXIN = re.compile(r"mixins\.(?![^.]+\.lm_head$).*")


class LoraMixin(BaseMixin):
    """Adds a trainable low-rank update (LoRA) to some of a model's linear layers.

    Adding it wraps those layers and freezes nothing, so follow it with `model.train_only(name)`.

    Args:
        layer_num: adapt the first so many layers; by default, all.
        r, lora_alpha: the update has rank `r` and is scaled by `lora_alpha / r`.
        lora_dropout: the dropout rate on the update's input.
        layer_range: the indices of the layers to adapt.
        cross_attention: whether the default targets include cross attention.
        targets: names or globs of layers, such as "mlp", "attention.dense" or "lm_head". "query_key_value:qv" picks
            parts of a fused layer. By default, the attention projections.
        use_rslora: scale by `lora_alpha / sqrt(r)`.
        use_dora: also learn the magnitude of each row of the weight (DoRA).
        split_fused: give Q, K and V a pair of matrices each. Otherwise they share one, as in PEFT.
        rank_pattern, alpha_pattern: `r` and `lora_alpha` for the layers that each name or glob matches.
        modules_to_save: layers, such as "classifier" or "word_embeddings", that this mixin trains in full, as
            copies. A name stands for the linear layers that it matches, or else for embeddings and norms.
        ensure_weight_tying: also copy the layers that are tied to those, and keep the copies tied.
        trainable_token_indices: ids of tokens whose rows in the word embeddings and the head train with this mixin.
            By default, those that `model.add_tokens` has added.
    """

    cacheable = supports_packing = supports_parallelism = ignores_weights = edits_tokenwise = True
    is_adapter = renames_weights = True

    def __init__(
        self,
        layer_num: int | None = None,
        r: int = 8,
        lora_alpha: float = 1,
        lora_dropout: float = 0.0,
        layer_range: Iterable[int] | None = None,
        qlora: bool = False,
        cross_attention: bool = True,
        *,
        targets: str | Sequence[str] | None = None,
        use_rslora: bool = False,
        use_dora: bool = False,
        split_fused: bool = True,
        rank_pattern: Mapping[str, int] | None = None,
        alpha_pattern: Mapping[str, float] | None = None,
        modules_to_save: str | Sequence[str] = (),
        ensure_weight_tying: bool = False,
        trainable_token_indices: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.modules_to_save = [modules_to_save] if isinstance(modules_to_save, str) else list(modules_to_save)
        self.rank_pattern, self.alpha_pattern = dict(rank_pattern or {}), dict(alpha_pattern or {})
        # These may come from a YAML file, where a wrong type such as "no" for False would otherwise pass silently.
        if any(type(rank) is not int or rank < 1 for rank in (r, *self.rank_pattern.values())):
            raise ConfigError(
                f"LoRA's rank must be a whole number from 1, but r is {r!r} and rank_pattern {rank_pattern!r}."
            )
        if not all(isinstance(x, numbers.Real) for x in (lora_alpha, lora_dropout, *self.alpha_pattern.values())):
            raise ConfigError(
                f"lora_alpha, lora_dropout and alpha_pattern take numbers, not {lora_alpha!r}, "
                f"{lora_dropout!r} and {alpha_pattern!r}."
            )
        if not all(flag in (True, False) for flag in (use_rslora, use_dora, split_fused, cross_attention)):
            raise ConfigError("use_rslora, use_dora, split_fused and cross_attention must each be True or False.")
        if ensure_weight_tying not in (True, False):
            raise ConfigError(f"ensure_weight_tying must be True or False, but it is {ensure_weight_tying!r}.")
        if not 0 <= lora_dropout < 1:
            raise ConfigError(f"lora_dropout must be at least 0 and under 1, but it is {lora_dropout!r}.")
        if not (isinstance(targets, Iterable | None) and isinstance(layer_range, Iterable | None)):
            raise ConfigError(f"targets and layer_range take lists, not {targets!r} and {layer_range!r}.")
        tokens = [] if trainable_token_indices is None else trainable_token_indices
        if not isinstance(tokens, Sequence) or any(type(token) is not int or token < 0 for token in tokens):
            raise ConfigError(f"trainable_token_indices takes a list of token ids, not {trainable_token_indices!r}.")
        if qlora:
            raise ConfigError("In place of qlora=True, add QuantizeMixin(bits=4) before or after this mixin.")
        self.r, self.lora_alpha, self.lora_dropout = r, lora_alpha, lora_dropout
        if layer_range is None and layer_num is not None:
            layer_range = range(layer_num)
        self.layer_range = None if layer_range is None else list(layer_range)
        self.cross_attention = cross_attention
        self.targets = [targets] if isinstance(targets, str) else targets
        self.use_rslora, self.use_dora, self.split_fused = use_rslora, use_dora, split_fused
        self.ensure_weight_tying = ensure_weight_tying
        self.trainable_token_indices = None if trainable_token_indices is None else sorted(set(tokens))
        #: The `TokenRows` of those tokens: one for the word embeddings, and one for the head unless it is tied.
        self.token_rows = nn.ModuleDict()
        self._edit: Editor | None = None
        #: Whether the originals of `modules_to_save` have real weights. A checkpoint stores only the copies.
        self._has_originals = True
        #: The layer of the default head, if there is one. The list keeps it from becoming a child of this mixin.
        self._head: list[nn.Module] = []
        #: The name of a score head that was loaded from the same PEFT files, and is deleted with this mixin.
        self.brought_head: str | None = None

    def attach(self, edit: Editor) -> None:
        """Wrap the target layers. If this mixin was in a model before, as with `using`, it keeps what it has learnt."""
        if self._edit is not None and self._edit.holds(self) and self._edit.model is not edit.model:
            raise MixinError("This LoraMixin is in another model. Make a new one, or use model.fork().")
        earlier_layers, earlier_copies = self.layers(), self.copies()
        self._edit, self.is_merged = edit, False
        if any(name.rpartition(".")[2] == "lm_head" for name in (*(self.targets or ()), *self.modules_to_save)):
            _expose_default_head(edit)
        chosen = self._choose(edit.model)
        for pattern in (*self.rank_pattern, *self.alpha_pattern):
            find(pattern, chosen)  # raises if the pattern matches nothing
        if earlier_layers and earlier_layers.keys() != chosen.keys():
            raise MixinError("This LoraMixin holds weights for other layers than this model has. Make a new one.")
        for path, parts in chosen.items():
            r = _pattern_value(path, self.rank_pattern, self.r)
            alpha = _pattern_value(path, self.alpha_pattern, self.lora_alpha)
            scaling = alpha / (r**0.5 if self.use_rslora else r)
            original = edit.model.get_submodule(path)
            if isinstance(innermost(original), ExpertsLinear):
                layer: LoraLinear = LoraExperts(original, r, scaling, self.lora_dropout, dora=self.use_dora)
            else:
                layer = LoraLinear(original, r, scaling, self.lora_dropout, parts, self.use_dora)
            edit.replace(path, layer)
            layer.reset_magnitude()
            if earlier_layers:
                layer.take_over(earlier_layers[path])
        self._copy_layers(edit, earlier_copies)
        others = [mixin for mixin in edit.model.mixins.values() if isinstance(mixin, LoraMixin) and mixin is not self]
        token_ids = self.trainable_token_indices
        if token_ids is None and not any(other.token_rows for other in others):
            token_ids = edit.model.provenance.new_tokens
        if not (chosen or token_ids):
            raise MixinError("LoRA would adapt nothing: targets is empty.")
        if token_ids:
            self._install_rows(token_ids)

    def train_tokens(self, token_ids: Iterable[int]) -> None:
        """Let the rows of these further tokens train with this mixin. `model.add_tokens` calls this."""
        if self._edit is None or not self._edit.holds(self):
            raise MixinError("This LoraMixin is in no model. Pass it trainable_token_indices, or add it first.")
        model = self._edit.model
        name = next(name for name, mixin in model.mixins.items() if mixin is self)
        trains = any(parameter.requires_grad for parameter in self.own_parameters())
        with attributes.recording(model, model.mixin_stack.entries[name].step):
            self._install_rows([*(self.trainable_token_indices or ()), *token_ids])
        self.token_rows.requires_grad_(trains).train(self.training)
        attributes.remember_as_built(self)

    def _install_rows(self, token_ids: Iterable[int]) -> None:
        assert self._edit is not None
        token_ids = sorted(set(token_ids))
        lora_tokens.install_rows(self._edit, self.token_rows, token_ids, list(self.copies().values()))
        self.trainable_token_indices = token_ids

    def state_before_attach(self) -> dict[str, Any]:
        return {"trainable_token_indices": self.trainable_token_indices} if self.trainable_token_indices else {}

    def _copy_layers(self, edit: Editor, earlier: dict[str, nn.Module]) -> None:
        """Replace the layers in `modules_to_save` by trainable copies, reusing any `earlier` copies."""
        model = edit.model
        linear, others = linear_layers(model), other_layers(model)
        layers, paths = linear | others, []
        for name in self.modules_to_save:
            paths += [path for path in linear if is_named(path, name)] or find(name, layers)
        if self.ensure_weight_tying:
            chosen = {id(parameter) for path in paths for parameter in layers[path].parameters()}
            paths += [path for path, layer in layers.items() if any(id(p) in chosen for p in layer.parameters())]
        elif any(layers[path] is getattr(model.transformer, "word_embeddings", None) for path in paths):
            _expose_default_head(edit)  # the head keeps the original embedding table, as in PEFT
        memo: dict[int, Any] = {}
        for path in dict.fromkeys(paths):
            if layers[path] is not innermost(layers[path]):
                raise MixinError(f"modules_to_save cannot hold {path}, which is adapted.")
            if is_quantized(layers[path]):
                raise MixinError(f"modules_to_save cannot train {path}, which is quantised. Add this LoRA first.")
            if getattr(layers[path], "token_rows", ()):
                raise MixinError(f"modules_to_save cannot hold {path}, where another LoRA trains tokens. Merge that.")
            if path in earlier:
                edit.replace(path, earlier[path])
            else:
                edit.replace(path, copy.deepcopy(layers[path], memo if self.ensure_weight_tying else {}))
        head = model.transformer.lm_head
        self._head = [] if head is None else [innermost(head)]
        awaits_checkpoint = model.provenance.source is not None and model.provenance.origin is None
        self._has_originals = not (is_skipping_init() or awaits_checkpoint)

    def on_delete(self) -> None:
        """Restore the layers of `modules_to_save`, and delete a score head that came with the adapter's files.

        The original layers come back if they have real weights. In a loaded model they do not, so the copies stay.
        """
        assert self._edit is not None
        model = self._edit.model
        for edit in self._edit.journal.replacements:
            if isinstance(edit.new, LoraLinear):
                continue
            if self._has_originals:
                place_like(edit.old, model.transformer)  # the model may have moved since
            else:
                parent, _, name = edit.path.rpartition(".")
                setattr(model.get_submodule(parent), name, edit.new)
        if not self._has_originals and self.copies():  # the head must stay as the copies have left it, tied or not
            if model.transformer.lm_head is None and self._head:
                model.transformer.lm_head = self._head[0]
            if _has_untied_default_head(model):
                _untie_in_config(model.leaf_models()[-1])
            else:
                model.transformer.lm_head = None
        if self.brought_head is not None and self.brought_head in model.mixins:
            model.del_mixin(self.brought_head)
        self.brought_head = None

    def reinit(self, parent_model: Any = None) -> None:
        """Set DoRA's magnitudes to the row norms of the current weights, in each layer whose update is still zero."""
        for layer in self.layers().values():
            layer.reset_magnitude()
        if self._edit is not None and self._edit.holds(self):
            lora_tokens.fill_empty_rows(self._edit.model, self.token_rows)

    def layers(self) -> dict[str, LoraLinear]:
        """Return the `LoraLinear` wrappers by path. After `merge_lora` there are none."""
        replacements = self._edit.journal.replacements if self._edit else []
        return {edit.path: edit.new for edit in replacements if isinstance(edit.new, LoraLinear)}

    def own_parameters(self) -> list[nn.Parameter]:
        """Return the matrices, DoRA magnitudes and token rows. They can be in fp32 in a half-precision model."""
        in_layers = [parameter for layer in self.layers().values() for parameter in layer.own_parameters()]
        return [*in_layers, *self.token_rows.parameters()]

    def copies(self) -> dict[str, nn.Module]:
        """Return the trainable copies of the layers in `modules_to_save`, by path."""
        replacements = self._edit.journal.replacements if self._edit else []
        return {edit.path: edit.new for edit in replacements if not isinstance(edit.new, LoraLinear)}

    def wrappers_beneath(self) -> dict[str, int]:
        """Map each DoRA layer that wraps other LoRAs to their number.

        Its magnitudes depend on those adapters, so `load_mixin` checks the counts.
        """
        if not self.use_dora:
            return {}
        counts = {}
        for path, layer in self.layers().items():
            if count := sum(isinstance(module, LoraLinear) for module in layer.original.modules()):
                counts[path] = count
        return counts

    def merge_lora(self) -> None:
        """Add the updates to the base weights and remove the wrappers. A second call does nothing.

        The merged weights get new storage, so forks keep the old ones. A tied head gets a weight of its own, and the
        word embeddings stay as they were.
        """
        if self._edit is None or not self._edit.holds(self):
            raise MixinError("This LoraMixin is in no model, so there is nothing to merge into.")
        layers, model = self.layers(), self._edit.model
        for path, layer in layers.items():
            if layer.original is not innermost(layer):
                raise MixinError(
                    f"Cannot merge into {path}: an earlier mixin wraps it. Merge or delete that one first."
                )
            if is_quantized(innermost(layer)):
                raise MixinError(f"Cannot merge into {path}, which is quantised. Delete the QuantizeMixin first.")
        lora_tokens.merge_rows(model, self.token_rows)
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        with torch.no_grad():
            for path, layer in layers.items():
                base = innermost(layer)
                if base.weight.requires_grad and uses[id(base.weight)] == 1 and ".lm_head" not in path:
                    # Keep the Parameter object, which an optimizer may hold, and replace only its storage.
                    base.weight.data = layer.merged_weight()
                else:
                    base.weight = nn.Parameter(layer.merged_weight(), base.weight.requires_grad)
        # From now on these differ from the base's on purpose, and `load_mixin` must not take them for another model's.
        replaced = [setting.module for setting in self._edit.journal.settings if setting.attribute != "config"]
        for module in (*map(innermost, layers.values()), *self.copies().values(), *replaced):
            module.holds_merged_adapter = True
        if any(path.endswith(".lm_head") for path in layers) or _has_untied_default_head(model):
            _untie_in_config(model.leaf_models()[-1])
        self.brought_head = None
        self._edit.dissolve(keep=self.copies())
        self.is_merged = True

    def _choose(self, model: HookedModel) -> dict[str, list[int] | None]:
        """Map the path of each layer to adapt to the indices of its parts (Q, K, V), or to None for a single pair."""
        layers = linear_layers(model)
        count = max(len(leaf.transformer.layers) for leaf in model.leaf_models())
        in_range: Collection[int] = range(count)
        if self.layer_range is not None:
            in_range = checked_layers(self.layer_range, count, "layer_num or layer_range")
        targets = self.targets
        if targets is None:
            targets = [_SELF_ATTENTION]
            if self.cross_attention and any(is_named(path, _CROSS_ATTENTION) for path in layers):
                targets.append(_CROSS_ATTENTION)
        outside_mixins = [path for path in layers if not _IN_MIXIN.fullmatch(model.holder_of(path)[1])]

        chosen: dict[str, set[int]] = {}
        for target in targets:
            name, _, letters = target.partition(":")
            # Only a target that starts with `mixins` reaches into mixins, the language head aside.
            candidates = layers if model.holder_of(name)[1].startswith("mixins") else outside_mixins
            paths = [path for path in find(name, candidates) if layer_number(path) in (None, *in_range)]
            is_optional = self.targets is None and target == _CROSS_ATTENTION
            if not paths and not is_optional:
                raise MixinError(
                    f"LoRA would adapt nothing for the target {target!r}: it is not in the layers {sorted(in_range)}."
                )
            for path in paths:
                if parts := self._parts(path, innermost(layers[path]), letters):
                    chosen.setdefault(path, set()).update(parts)
        as_one = {path for path in chosen if getattr(innermost(layers[path]), "adapts_as_one", False)}
        return {
            path: sorted(chosen[path]) if self.split_fused and path not in as_one else None
            for path in layers
            if path in chosen
        }

    def _parts(self, path: str, base: nn.Module, letters: str) -> list[int]:
        """Turn letters such as "qv" into the indices of those parts of a fused layer. No letters mean all parts."""
        spec, names = getattr(base, "shard_specs", {}).get("weight"), PART_NAMES.get(path.rpartition(".")[2], "")
        count = len(spec.segments) if spec and spec.dim == 0 else 1
        if not letters:
            return list(range(count))
        if not self.split_fused or not set(letters) <= set(names):
            raise MixinError(
                f"{path} has no parts {letters!r}. With split_fused, query_key_value has q, k and v, "
                "and key_value has k and v."
            )
        # A layer that shares another's keys has only some of the parts. A plain `nn.Linear` declares none.
        return [names.index(letter) for letter in letters if spec is None or names.index(letter) < count]


def _pattern_value(path: str, patterns: Mapping[str, Any], default: Any) -> Any:
    """Return the value of the first of `patterns` that matches `path`, or else `default`."""
    return next((value for pattern, value in patterns.items() if is_named(path, pattern)), default)


def _expose_default_head(edit: Editor) -> None:
    """Give the default head a module, tied to the word embeddings, that LoRA can wrap. Normally it is a matmul."""
    transformer = edit.model.transformer
    head_chain = edit.model.leaf_models()[-1].mixin_stack.binding.plan.chain("final_forward")
    if transformer.lm_head is not None or head_chain.provider is not None:
        return
    table = innermost(transformer.word_embeddings)
    if is_quantized(table):
        raise MixinError("The language head is the quantised word embeddings. Add this LoRA before quantising.")
    head = VocabParallelHead(table.embedding_dim, table.num_embeddings, skip_init=True, device="meta")
    head.weight, head.token_rows = table.weight, table.token_rows
    edit.set(transformer, "lm_head", head)


def _has_untied_default_head(model: HookedModel) -> bool:
    """Return whether the default head has a layer with a weight of its own, apart from the word embeddings."""
    head = model.transformer.lm_head
    if head is None:
        return False
    return innermost(head).weight is not innermost(model.transformer.word_embeddings).weight


def _untie_in_config(model: Any) -> None:
    """Record in the configs of the model and its transformer that the head no longer shares the word embeddings."""
    changes = {}
    if hasattr(model.config, "tie_word_embeddings"):
        changes["tie_word_embeddings"] = False
    if model.transformer.lm_head is not None:
        changes["untied_head"] = True
    for holder in (model, model.transformer):
        known = {key: value for key, value in changes.items() if hasattr(holder.config, key)}
        holder.config = dataclasses.replace(holder.config, **known)
