"""Models that consist of several transformers, such as an encoder and a decoder, each with its own hooks."""

import argparse
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from sat.config import TransformerConfig
from sat.errors import ConfigError, MixinError, listing
from sat.hooks.chain import check_names, find_links
from sat.model import settings
from sat.model.base_model import BaseModel
from sat.model.loss import loss_terms, with_terms
from sat.model.settings import live_config
from sat.model.transformer import BaseTransformer
from sat.mpu.groups import group_of_size, set_override

#: Settings that depend on the hidden size. A part with another hidden size does not inherit them.
_BY_WIDTH = ("inner_hidden_size", "hidden_size_per_attention_head", "num_multi_query_heads")


@dataclass(frozen=True, kw_only=True)
class CompositeConfig(TransformerConfig):
    """The settings of a model with several parts.

    A setting with a part's prefix, such as `dec_num_layers`, describes that part. Where it is None or absent, the part
    uses the setting without the prefix.
    """

    _prefixes: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for prefix in self._prefixes:
            try:
                self._base_config(prefix)
            except ConfigError as error:
                raise ConfigError(f"In the {prefix}* settings: {error}") from None

    def of_part(self, prefix: str) -> dict[str, Any]:
        """Return all settings as the part with this prefix sees them: its own values replace the shared ones."""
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
            for key, value in (vars(part) | part.spelt_out()).items():
                if hasattr(self, prefix + key):
                    values[prefix + key] = value
        return values


class CompositeModel(BaseModel):
    """The base class of a model whose parts are each a `BaseModel`, as in T5, MAE and CLIP.

    A subclass lists its `parts`, builds each from `part_args`, and defines `forward`. A mixin with hooks is added to
    one part. A mixin without hooks, such as LoRA, can be added to the composite and then covers all parts.
    """

    #: Maps each part's attribute name to the prefix of its settings. Settings with no prefix apply to all parts.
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
        points = [link.point for link in find_links("model", self)]
        if points:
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
        """The transformer of the last part, which produces the model's output."""
        return self.leaf_models()[-1].transformer

    def part_args(self, name: str, **fixed: Any) -> argparse.Namespace:
        """Return the settings to build the part `name` with, with `fixed` overriding them."""
        return argparse.Namespace(**settings.as_dict(self.config.of_part(self.parts[name]) | fixed))

    def finish_construction(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check that the constructor built every part, and record the parts' configs to detect later changes."""
        for name in self.parts:
            part = getattr(self, name, None)
            if not isinstance(part, BaseModel) or part.part_names:
                raise ConfigError(f"{type(self).__name__}.{name} must be a BaseModel with a transformer of its own.")
        self._built = {name: live_config(getattr(self, name)) for name in self.parts}
        super().finish_construction(args, kwargs)

    def current_config(self) -> TransformerConfig:
        """Return the composite's config, updated with the settings that have since changed in its parts."""
        changes: dict[str, Any] = {}
        for name, prefix in self.parts.items():
            now, then = vars(live_config(getattr(self, name))), vars(self._built[name])
            for key in now:
                if now[key] == then[key]:
                    continue
                if not prefix:  # another part that inherited this setting must keep the value that it has
                    for other in self.parts.values():
                        if other and getattr(self.config, other + key, 0) is None:
                            changes[other + key] = then[key]
                changes[prefix + key if hasattr(self.config, prefix + key) else key] = now[key]
        known = self.config.field_names()
        return dataclasses.replace(self.config, **{key: value for key, value in changes.items() if key in known})

    def with_loss_terms(self, loss: torch.Tensor, heads: dict[str, Any]) -> torch.Tensor:
        """Add the auxiliary losses of every part's mixins to `loss`. `heads` is the composite's `out.heads`."""
        for part in self.parts:
            for name, weight in loss_terms(getattr(self, part)).items():
                key = f"{part}.{name}" if f"{part}.{name}" in heads else name
                loss = with_terms(loss, {key: weight}, heads)
        return loss

    def _joined_heads(self, *by_part: dict[str, Any]) -> dict[str, Any]:
        """Merge the parts' side heads into one dict. A name that several parts use gets the part as a prefix."""
        names = [name for heads in by_part for name in heads]
        return {
            f"{part}.{name}" if names.count(name) > 1 else name: value
            for part, heads in zip(self.parts, by_part, strict=True)
            for name, value in heads.items()
        }

    def side_heads(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Call the model, and return the side heads of all its parts."""
        return dict(self(*args, **kwargs).heads)
