"""`wg.BlockMask`: a bool tensor with summaries of its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, final

import torch

from wavegen.ir import Summary
from wavegen.ops.context import refuse

if TYPE_CHECKING:
    from .summaries import Summaries


@final
class BlockMask:
    """Stands for a bool tensor that a kernel reads. A loop under it visits no empty tile, and loads no full one.

    The mask is summarised on its device, with no host synchronisation, and again after it has changed in place.
    """

    __slots__ = ("_by_stream", "_tensor", "_versioned")

    def __init__(self, tensor: torch.Tensor) -> None:
        from .arguments import check_tensor  # which needs this class

        if not isinstance(tensor, torch.Tensor):
            raise refuse(f"wg.BlockMask takes a bool torch.Tensor, not {type(tensor).__name__}")
        if tensor.dtype != torch.bool:
            raise refuse(f"wg.BlockMask takes a bool tensor, where True keeps, not one of {tensor.dtype}")
        check_tensor("mask", tensor)
        self._tensor, self._versioned = tensor, not tensor.is_inference()
        self._by_stream: dict[int, Summaries] = {}
        if not tensor.is_meta:
            self._summaries()

    @property
    def tensor(self) -> torch.Tensor:
        """The mask itself, not a copy."""
        return self._tensor

    def __repr__(self) -> str:
        return f"<BlockMask of shape {tuple(self._tensor.shape)} on {self._tensor.device}>"

    def __reduce__(self) -> tuple[type[BlockMask], tuple[torch.Tensor]]:
        """A copy of the tensor counts its versions anew, so a copy of the summaries could not tell when it is stale."""
        return BlockMask, (self._tensor,)

    def _expanded(self, shape: Sequence[int]) -> BlockMask:
        """As `tensor.expand(shape)`. The two share their summaries."""
        other = object.__new__(BlockMask)
        try:
            other._tensor = self._tensor.expand(shape)
        except RuntimeError:
            raise refuse(f"a mask of shape {tuple(self._tensor.shape)} does not broadcast to {tuple(shape)}") from None
        other._versioned, other._by_stream = self._versioned, self._by_stream
        return other

    def _table(self, summary: Summary) -> torch.Tensor:
        return self._summaries().table(summary, self._tensor)

    def _summaries(self) -> Summaries:
        """Each stream makes its own, so they need no events. So does each capture: its replays see the mask change."""
        tensor = self._tensor
        stream = torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0
        epoch = tensor._version if self._versioned else 0, _capture(stream, tensor.get_device()) if stream else -1
        summaries = self._by_stream.get(stream)
        if summaries is None or summaries.epoch != epoch:
            from .summaries import Summaries  # its kernels need the whole language

            summaries = self._by_stream[stream] = Summaries(tensor, epoch)
        return summaries


def _capture(stream: int, device: int) -> int:
    from .cuda_context import capture_number  # the bindings are slow to import, and missing on macOS

    return capture_number(stream, device)
