"""Copies a step's tensors to host memory, so that they can be written while training changes the originals."""

import dataclasses
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial

import torch

from sat.checkpoint.lazy_tensor import Box, LazyTensor, Part, assemble
from sat.errors import CheckpointError
from sat.training.layout import Layout
from sat.training.step_writer import OpenTensors, StepContent, writes_tensors


class Snapshots:
    """Takes one snapshot after another into the same buffers, since allocating pinned memory is slow.

    Frozen weights are copied too. A write through `.data`, as a moving average makes, leaves no trace in a tensor's
    version counter, so only reading a weight shows that it is unchanged. Copying is the quickest way to read it.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._is_pinned = layout.device.type == "cuda"
        #: The buffers of the last snapshot, and those of them that the one being taken has not used yet.
        self._buffers: list[torch.Tensor] = []
        self._free: dict[tuple[tuple[int, ...], torch.dtype], list[torch.Tensor]] = {}
        self._is_released = threading.Event()

    @property
    def nbytes(self) -> int:
        """The size of the last snapshot on this rank."""
        return sum(buffer.nbytes for buffer in self._buffers)

    def take(self, content: StepContent) -> StepContent:
        """Return `content` with copies of its tensors, overwriting the last snapshot. Every rank must call this."""
        for buffer in reversed(self._buffers):
            self._free.setdefault((tuple(buffer.shape), buffer.dtype), []).append(buffer)
        self._buffers = []
        per_step, frozen = self._copy_files(content.per_step), self._copy_files(content.frozen)
        self._free.clear()
        if self._is_pinned:
            torch.cuda.synchronize(self._layout.device)
        return dataclasses.replace(content, per_step=per_step, frozen=frozen)

    def release(self) -> None:
        """Drop the buffers. A writer that still has a snapshot fails at its next read, and so commits nothing."""
        self._is_released.set()
        self._buffers = []
        self._free.clear()

    def _copy_files(self, files: Mapping[str, OpenTensors]) -> dict[str, OpenTensors]:
        together = self._layout.world.together
        return {kind: together(partial(self._copy_file, open_tensors)) for kind, open_tensors in files.items()}

    def _copy_file(self, open_tensors: OpenTensors) -> OpenTensors:
        copies = {}
        with open_tensors() as tensors:
            if writes_tensors(self._layout):
                copies = {name: self._copy(tensor) for name, tensor in tensors.items()}
        return lambda: nullcontext(copies)

    def _copy(self, tensor: LazyTensor) -> LazyTensor:
        """Copy a tensor into one buffer for each of its blocks.

        torch rounds a pinned allocation up to a power of two. A full block is just under one, so it wastes little.
        """
        boxes = list(tensor.blocks())
        blocks = [LazyTensor.of(self._copy_block(tensor.fetch(box), tensor.dtype)) for box in boxes]
        copy = blocks[0]
        if len(blocks) > 1:
            parts = [Part(block, 0, block.shape[0], box[0].start) for block, box in zip(blocks, boxes, strict=True)]
            copy = assemble(tensor.shape, 0, parts)

        def fetch(box: Box) -> torch.Tensor:
            if self._is_released.is_set():
                raise CheckpointError("The run was stopped before its checkpoint was written.")
            return copy.fetch(box)

        return dataclasses.replace(copy, fetch=fetch)

    def _copy_block(self, block: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        free = self._free.get((tuple(block.shape), dtype))
        try:
            buffer = (
                free.pop() if free else torch.empty(block.shape, dtype=dtype, device="cpu", pin_memory=self._is_pinned)
            )
        except RuntimeError as error:
            raise CheckpointError(
                f"async_save ran out of host memory for its copy of the checkpoint, after {self.nbytes / 1e9:.1f} GB. "
                "Set async_save: false, which needs room for one tensor only."
            ) from error
        self._buffers.append(buffer)
        return buffer.copy_(block, non_blocking=self._is_pinned)
