"""A model made of several, each with its own transformer and hooks."""

import argparse
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from sat.config import TransformerConfig
from sat.errors import ConfigError, MixinError, listing
from sat.hooks.links import check_names, find_links
from sat.model.base_model import BaseModel
from sat.model.live_config import live_config
from sat.model.loss import loss_terms, with_terms
from sat.model.pretrained import settings
from sat.model.transformer import BaseTransformer
from sat.mpu.initialize import group_of_size, set_override

#: Settings that a part with a width of its own does not take over.
_BY_WIDTH = ("inner_hidden_size", "hidden_size_per_attention_head", "num_multi_query_heads")


@dataclass(frozen=True, kw_only=True)
class CompositeConfig(TransformerConfig):
    """A setting with a part's prefix describes that part. If it is None or absent, the plain one does."""

    _prefixes: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for prefix in self._prefixes:
            try:
                self._base_config(prefix)
            except ConfigError as error:
                raise ConfigError(f"In the {prefix}* settings: {error}") from None

    def of_part(self, prefix: str) -> dict[str, Any]:
        values = vars(self)
        own = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix) and v is not None}
        if own.get("hidden_size", self.hidden_size) != self.hidden_size:
            own = {key: getattr(TransformerConfig, key) for key in _BY_WIDTH} | own
        return values | own

    def _base_config(self, prefix: str) -> TransformerConfig:
        return TransformerConfig.from_args(argparse.Namespace(**self.of_part(prefix)))

    def spelt_out(self) -> dict[str, Any]:
        values = super().spelt_out()
        for prefix in self._prefixes:
            part = self._base_config(prefix)
            values |= {prefix + k: v for k, v in (vars(part) | part.spelt_out()).items() if hasattr(self, prefix + k)}
        return values


class CompositeModel(BaseModel):
    """A subclass names its `parts`, builds each from `part_args`, and writes `forward`.

    A mixin with hooks belongs to one part. One without, such as LoRA or recompute, can cover them all.
    """

    #: Each part's attribute, with the prefix of the settings that describe it. A setting with no prefix serves all.
    parts: ClassVar[Mapping[str, str]] = {}
    config: CompositeConfig
    config_class: ClassVar[type[TransformerConfig]] = CompositeConfig
    predicts_tokens = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.part_names = tuple(cls.parts)

    def __init__(self, args: Any, params_dtype: torch.dtype = torch.float, **kwargs: Any) -> None:
        if kwargs.pop("transformer", None) is not None:  # SwissArmyTransformer's subclasses pass on a None
            raise ConfigError(f"{type(self).__name__} has a transformer for each part, so it takes no transformer=.")
        #: The keywords, such as `device`, to pass on to each part's constructor.
        self.part_options: dict[str, Any] = self._begin(args, kwargs) | {"params_dtype": params_dtype}
        check_names(self)
        if points := [link.point for link in find_links("model", self)]:
            raise MixinError(
                f"{type(self).__name__} defines {listing(points)}, but it has several transformers. "
                f"Put each hook in a mixin, and add that to {' or '.join(f'self.{part}' for part in self.parts)}."
            )
        set_override(group_of_size(self.config.model_parallel_size))  # until `MetaModel.__call__` returns

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self.part_names and isinstance(value, BaseModel):
            stacks = self.mixin_stack.parts | {name: value.mixin_stack}
            self.mixin_stack.parts = {part: stacks[part] for part in self.part_names if part in stacks}

    @property
    def transformer(self) -> BaseTransformer:  # type: ignore[override]
        """That of the last part, which gives the output."""
        return self.leaf_models()[-1].transformer

    def part_args(self, name: str, **fixed: Any) -> argparse.Namespace:
        """The settings of one part, with `fixed` laid over them."""
        return argparse.Namespace(**settings.as_dict(self.config.of_part(self.parts[name]) | fixed))

    def finish_construction(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for name in self.parts:
            part = getattr(self, name, None)
            if not isinstance(part, BaseModel) or part.part_names:
                raise ConfigError(f"{type(self).__name__}.{name} must be a BaseModel with a transformer of its own.")
        self._built = {name: live_config(getattr(self, name)) for name in self.parts}
        super().finish_construction(args, kwargs)

    def current_config(self) -> TransformerConfig:
        changes: dict[str, Any] = {}
        for name, prefix in self.parts.items():
            now, then = vars(live_config(getattr(self, name))), vars(self._built[name])
            for key in (key for key in now if now[key] != then[key]):
                # Another part that followed this setting must keep the value that it has.
                followers = [other + key for other in self.parts.values() if other and not prefix]
                changes |= {other: then[key] for other in followers if getattr(self.config, other, 0) is None}
                changes[prefix + key if hasattr(self.config, prefix + key) else key] = now[key]
        known = self.config.field_names()
        return dataclasses.replace(self.config, **{key: value for key, value in changes.items() if key in known})

    def with_loss_terms(self, loss: torch.Tensor, heads: dict[str, Any]) -> torch.Tensor:
        """`heads` are as `_joined_heads` names them."""
        for part in self.parts:
            terms = loss_terms(getattr(self, part))
            loss = with_terms(
                loss, {f"{part}.{k}" if f"{part}.{k}" in heads else k: v for k, v in terms.items()}, heads
            )
        return loss

    def _joined_heads(self, *by_part: dict[str, Any]) -> dict[str, Any]:
        """The side heads of each part in turn. A name that several parts use gets each one's name in front."""
        names = [name for heads in by_part for name in heads]
        return {
            f"{part}.{name}" if names.count(name) > 1 else name: value
            for part, heads in zip(self.parts, by_part, strict=True)
            for name, value in heads.items()
        }

    def side_heads(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return dict(self(*args, **kwargs).heads)
