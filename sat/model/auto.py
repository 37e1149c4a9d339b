"""Opens a checkpoint as the class that it names."""

import argparse
import os
from collections.abc import Mapping
from typing import Any

import torch

from sat.model.mixin import BaseMixin
from sat.model.pretrained import loading


class AutoModel:
    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        args: Any = None,
        *,
        home_path: str | os.PathLike[str] | None = None,
        url: str | None = None,
        prefix: str = "",
        build_only: bool = False,
        use_node_group: bool = True,
        overwrite_args: Mapping[str, Any] | None = None,
        specific_iteration: int | str | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int | None = None,
        strict: bool | None = None,
        mixins: Mapping[str, BaseMixin | None] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, argparse.Namespace]:
        """Load a model, in eval mode and with its tokenizer, and return it with its settings.

        Args:
            name: a folder, a name in SAT_HOME or `MODEL_URLS`, or a Hugging Face repository.
            args: default settings. The checkpoint beats them, `kwargs` beat that, and `overwrite_args` beats all.
            home_path: used in place of SAT_HOME.
            url: a zip archive to download as `name`.
            prefix: load only the weights whose names start with this, and cut it off.
            build_only: build the model with new weights.
            use_node_group: accepted for old scripts. Every rank reads its own slices.
            overwrite_args: settings to change. Under a launcher, `model_parallel_size` splits the model.
            specific_iteration: used in place of the one that `latest` names.
            dtype: fp32 unless given; "auto" keeps the stored type.
            device: the CPU unless given; "auto" takes this process's accelerator if it has one.
            strict: False turns missing and extra weights from an error into a warning.
            mixins: objects to use for these recorded mixins, or None to leave one out.
            kwargs: `sha256`, `revision`, `token`, `cache_dir` and `local_files_only` say where to look. The rest go to
                the model's constructor.
        """
        return loading.from_pretrained(
            None,
            name,
            args,
            home_path=home_path,
            url=url,
            prefix=prefix,
            build_only=build_only,
            use_node_group=use_node_group,
            overwrite_args=overwrite_args,
            specific_iteration=specific_iteration,
            dtype=dtype,
            device=device,
            strict=strict,
            mixins=mixins,
            **kwargs,
        )

    from_pretrained_base = from_pretrained
