"""Low-rank adaptation of any of a model's linear layers."""

import copy
import dataclasses
import numbers
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sat.errors import ConfigError, MixinError
from sat.model.edits import Editor, place_like
from sat.model.layers import PART_NAMES
from sat.model.mixin import BaseMixin
from sat.model.mixins import targets as finding
from sat.model.mixins.lora_layer import LoraLinear
from sat.model.ownership import is_quantized
from sat.mpu.layers import VocabParallelHead
from sat.mpu.sharded import is_skipping_init

_DEFAULT_TARGETS = ("transformer.layers.*.attention", "transformer.layers.*.cross_attention")
_IN_MIXIN = re.compile(r"mixins\.(?![^.]+\.lm_head$).*")


class LoraMixin(BaseMixin):
    """Wraps linear layers when it is added, and freezes nothing: follow it with `model.train_only(name)`.

    Args:
        layer_num: adapt the first so many layers; by default, all.
        r, lora_alpha: the update has rank `r` and is scaled by `lora_alpha / r`.
        layer_range: the numbers of the layers to adapt.
        cross_attention: whether the default targets include it.
        targets: names or globs of layers, such as "mlp", "attention.dense" or "lm_head". "query_key_value:qv" picks
            parts of a fused layer. By default, the attention projections.
        use_rslora: scale by `lora_alpha / sqrt(r)`.
        use_dora: also learn the length of each output's weights.
        split_fused: give Q, K and V a pair of matrices each. Otherwise they share one, as in PEFT.
        rank_pattern, alpha_pattern: `r` and `lora_alpha` for the layers that each name or glob matches.
        modules_to_save: layers, such as "classifier" or "word_embeddings", that this mixin trains and saves whole, as
            copies. A name stands for the linear layers that it matches, or else for embeddings and norms.
        ensure_weight_tying: also copy the layers that are tied to those, and keep the copies tied.
    """

    cacheable = supports_parallelism = ignores_weights = True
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
    ) -> None:
        super().__init__()
        self.modules_to_save = [modules_to_save] if isinstance(modules_to_save, str) else list(modules_to_save)
        self.rank_pattern, self.alpha_pattern = dict(rank_pattern or {}), dict(alpha_pattern or {})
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
        if qlora:
            raise ConfigError("In place of qlora=True, add QuantizeMixin(bits=4) before or after this mixin.")
        self.r, self.lora_alpha, self.lora_dropout = r, lora_alpha, lora_dropout
        self.layer_range = (
            list(layer_range) if layer_range is not None else None if layer_num is None else list(range(layer_num))
        )
        self.cross_attention, self.targets = cross_attention, [targets] if isinstance(targets, str) else targets
        self.use_rslora, self.use_dora, self.split_fused = use_rslora, use_dora, split_fused
        self.ensure_weight_tying = ensure_weight_tying
        self._edit: Editor | None = None
        #: Whether the layers that it copied hold real weights. A checkpoint stores only the copies.
        self._has_originals = True
        #: The default head's layer, if it has one. In a list, so that it is no child of this mixin.
        self._head: list[nn.Module] = []
        #: The name of a score head that came with its PEFT files, and leaves with it.
        self.brought_head: str | None = None

    def attach(self, edit: Editor) -> None:
        if self._edit is not None and self._edit.holds(self) and self._edit.model is not edit.model:
            raise MixinError("This LoraMixin is in another model. Make a new one, or use model.fork().")
        earlier = self.layers()  # it was deleted, as at the end of `using`, and comes back with what it has learnt
        copies, self._edit, self.is_merged = self.copies(), edit, False
        if any(name.rpartition(".")[2] == "lm_head" for name in (*(self.targets or ()), *self.modules_to_save)):
            _expose_default_head(edit)
        chosen = self._choose(edit.model)
        for pattern in (*self.rank_pattern, *self.alpha_pattern):
            finding.find(pattern, chosen)
        for path, adapted in chosen.items():
            r, alpha = (
                _looked_up(path, self.rank_pattern, self.r),
                _looked_up(path, self.alpha_pattern, self.lora_alpha),
            )
            scaling = alpha / (r**0.5 if self.use_rslora else r)
            layer = LoraLinear(edit.model.get_submodule(path), r, scaling, self.lora_dropout, adapted, self.use_dora)
            edit.replace(path, layer)
            layer.widen()
            layer.reset_magnitude()
            if earlier:
                if earlier.keys() != chosen.keys():
                    raise MixinError(
                        "This LoraMixin holds weights for other layers than this model has. Make a new one."
                    )
                layer.take_over(earlier[path])
        self._copy_layers(edit, copies)

    def _copy_layers(self, edit: Editor, earlier: dict[str, nn.Module]) -> None:
        """Put copies in the place of the layers in `modules_to_save`."""
        model = edit.model
        linear, others = finding.linear_layers(model), finding.other_layers(model)
        layers, paths = linear | others, []
        for name in self.modules_to_save:
            paths += [path for path in linear if finding.is_named(path, name)] or finding.find(name, layers)
        if self.ensure_weight_tying:
            chosen = {id(parameter) for path in paths for parameter in layers[path].parameters()}
            paths += [path for path, layer in layers.items() if any(id(p) in chosen for p in layer.parameters())]
        elif any(layers[path] is getattr(model.transformer, "word_embeddings", None) for path in paths):
            _expose_default_head(edit)  # so that it keeps the old table, as in PEFT
        memo: dict[int, Any] = {}
        for path in dict.fromkeys(paths):
            if layers[path] is not finding.innermost(layers[path]):
                raise MixinError(f"modules_to_save cannot hold {path}, which is adapted.")
            if is_quantized(layers[path]):
                raise MixinError(f"modules_to_save cannot train {path}, which is quantised. Add this LoRA first.")
            if path in earlier:
                edit.replace(path, earlier[path])
            else:
                edit.replace(path, copy.deepcopy(layers[path], memo if self.ensure_weight_tying else {}))
        head = model.transformer.lm_head
        self._head = [] if head is None else [finding.innermost(head)]
        awaits_checkpoint = model.provenance.source is not None and model.provenance.origin is None
        self._has_originals = not (is_skipping_init() or awaits_checkpoint)

    def on_delete(self) -> None:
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
        if not self._has_originals and self.copies():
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
        """Give DoRA's lengths those of the current weights, where the update is still zero."""
        for layer in self.layers().values():
            layer.reset_magnitude()

    def layers(self) -> dict[str, LoraLinear]:
        """The adapted layers by path; none once they are merged."""
        replacements = self._edit.journal.replacements if self._edit else []
        return {edit.path: edit.new for edit in replacements if isinstance(edit.new, LoraLinear)}

    def copies(self) -> dict[str, nn.Module]:
        """The layers of `modules_to_save`, by path."""
        replacements = self._edit.journal.replacements if self._edit else []
        return {edit.path: edit.new for edit in replacements if not isinstance(edit.new, LoraLinear)}

    def wrappers_beneath(self) -> dict[str, int]:
        """DoRA's lengths hold only over the adapters that they were learnt on. Their count under each such layer."""
        counts = {
            path: sum(isinstance(m, LoraLinear) for m in layer.original.modules())
            for path, layer in self.layers().items()
        }
        return {path: count for path, count in counts.items() if count and self.use_dora}

    def merge_lora(self) -> None:
        """Fold the updates into new weights and take the wrappers off. A second call does nothing.

        A tied head gets a weight of its own, so the embedding is as it was. Forks keep theirs too.
        """
        if self._edit is None or not self._edit.holds(self):
            raise MixinError("This LoraMixin is in no model, so there is nothing to merge into.")
        layers, model = self.layers(), self._edit.model
        for path, layer in layers.items():
            if layer.original is not finding.innermost(layer):
                raise MixinError(
                    f"Cannot merge into {path}: an earlier mixin wraps it. Merge or delete that one first."
                )
            if is_quantized(finding.innermost(layer)):
                raise MixinError(f"Cannot merge into {path}, which is quantised. Delete the QuantizeMixin first.")
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        with torch.no_grad():
            for path, layer in layers.items():
                base = finding.innermost(layer)
                if base.weight.requires_grad and uses[id(base.weight)] == 1 and ".lm_head" not in path:
                    base.weight.data = layer.merged_weight()  # new storage in the parameter that an optimizer holds
                else:
                    base.weight = nn.Parameter(layer.merged_weight(), base.weight.requires_grad)
        # From now on these differ from the base's on purpose, and `load_mixin` must not take them for another model's.
        replaced = [setting.module for setting in self._edit.journal.settings if setting.attribute != "config"]
        for module in (*map(finding.innermost, layers.values()), *self.copies().values(), *replaced):
            module.holds_merged_adapter = True
        if any(path.endswith(".lm_head") for path in layers) or _has_untied_default_head(model):
            _untie_in_config(model.leaf_models()[-1])
        self.brought_head = None
        self._edit.dissolve(keep=self.copies())
        self.is_merged = True

    def _choose(self, model: Any) -> dict[str, list[int] | None]:
        """The parts to adapt in each chosen layer; None for one pair over all."""
        layers = finding.linear_layers(model)
        count = max(len(runner.transformer.layers) for runner in model.leaf_models())
        kept = (
            range(count)
            if self.layer_range is None
            else finding.checked_layers(self.layer_range, count, "layer_num or layer_range")
        )
        targets = self.targets
        if targets is None:
            crosses = self.cross_attention and any(finding.is_named(path, _DEFAULT_TARGETS[1]) for path in layers)
            targets = _DEFAULT_TARGETS[: 1 + crosses]
        # Only a target that starts with `mixins` reaches into mixins, the language head aside.
        inner = [path for path in layers if not _IN_MIXIN.fullmatch(model.holder_of(path)[1])]
        chosen: dict[str, set[int]] = {}
        for target in targets:
            name, _, letters = target.partition(":")
            paths = [
                path
                for path in finding.find(name, layers if model.holder_of(name)[1].startswith("mixins") else inner)
                if finding.layer_number(path) in (None, *kept)
            ]
            if not paths and (self.targets is not None or target == targets[0]):
                raise MixinError(
                    f"LoRA would adapt nothing for the target {target!r}: it is not in the layers {sorted(kept)}."
                )
            for path in paths:
                chosen.setdefault(path, set()).update(self._parts(path, finding.innermost(layers[path]), letters))
        if not chosen:
            raise MixinError("LoRA would adapt nothing: targets is empty.")
        return {path: sorted(chosen[path]) if self.split_fused else None for path in layers if path in chosen}

    def _parts(self, path: str, base: nn.Module, letters: str) -> list[int]:
        spec, names = getattr(base, "shard_specs", {}).get("weight"), PART_NAMES.get(path.rpartition(".")[2], "")
        if not letters:
            return list(range(len(spec.segments) if spec and spec.dim == 0 else 1))
        if not self.split_fused or not set(letters) <= set(names):
            raise MixinError(
                f"{path} has no parts {letters!r}. With split_fused, query_key_value has q, k and v, "
                "and key_value has k and v."
            )
        return [names.index(letter) for letter in letters]


def _looked_up(path: str, patterns: Mapping[str, Any], default: Any) -> Any:
    return next((value for pattern, value in patterns.items() if finding.is_named(path, pattern)), default)


def _expose_default_head(edit: Editor) -> None:
    """The default head is only a product with the embedding. Give it a module, tied, that LoRA can wrap."""
    transformer = edit.model.transformer
    if (
        transformer.lm_head is None
        and edit.model.leaf_models()[-1].mixin_stack.binding.plan.chain("final_forward").provider is None
    ):
        table = finding.innermost(transformer.word_embeddings)
        head = VocabParallelHead(table.embedding_dim, table.num_embeddings, skip_init=True, device="meta")
        if is_quantized(table):
            raise MixinError("The language head is the quantised word embeddings. Add this LoRA before quantising.")
        head.weight = table.weight
        edit.set(transformer, "lm_head", head)


def _has_untied_default_head(model: Any) -> bool:
    head = model.transformer.lm_head
    if head is None:
        return False
    return finding.innermost(head).weight is not finding.innermost(model.transformer.word_embeddings).weight


def _untie_in_config(model: Any) -> None:
    changes = {"tie_word_embeddings": False} if hasattr(model.config, "tie_word_embeddings") else {}
    changes |= {"untied_head": True} if model.transformer.lm_head is not None else {}
    for holder in (model, model.transformer):
        holder.config = dataclasses.replace(
            holder.config, **{k: v for k, v in changes.items() if hasattr(holder.config, k)}
        )
