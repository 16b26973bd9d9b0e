"""`wg.BlockMask`: a bool tensor with summaries of its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, final
from weakref import WeakValueDictionary

import torch

from wavegen.ir import Summary
from wavegen.ops.context import refuse

from .eager import has_elements, is_watched

if TYPE_CHECKING:
    from .summaries import Summaries

_BY_TENSOR: WeakValueDictionary[int, BlockMask] = WeakValueDictionary()  # each keeps its tensor, and so its id, alive


@final
class BlockMask:
    """Stands for a bool tensor that a kernel reads. A loop under it visits no empty tile, and loads no full one.

    The mask is summarised on its device, with no host synchronisation, and again after it has changed in place.
    """

    __slots__ = ("__weakref__", "_by_stream", "_source", "_tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise refuse(f"wg.BlockMask takes a bool torch.Tensor, not {type(tensor).__name__}")
        if tensor.dtype != torch.bool:
            raise refuse(f"wg.BlockMask takes a bool tensor, where True keeps, not one of {tensor.dtype}")
        self._tensor = self._source = tensor
        self._by_stream: dict[int, Summaries] = {}
        if not is_watched() and has_elements(tensor):
            from .arguments import check_tensor  # which needs this class

            check_tensor("mask", tensor)
            self._summaries()
            _BY_TENSOR.setdefault(id(tensor), self)

    @property
    def tensor(self) -> torch.Tensor:
        """The mask itself, not a copy."""
        return self._tensor

    def __repr__(self) -> str:
        return f"<BlockMask of shape {tuple(self._tensor.shape)} on {self._tensor.device}>"

    def __reduce__(self) -> tuple[type[BlockMask], tuple[torch.Tensor]]:
        """A copy of the tensor counts its versions anew, so a copy of the summaries could not tell when it is stale."""
        return BlockMask, (self._tensor,)

    @staticmethod
    def _of(mask: BlockMask | torch.Tensor) -> BlockMask:
        """Of a plain mask, one for a single call. No other call finds it: the mask may change without torch's count."""
        if isinstance(mask, BlockMask):
            return mask
        own = object.__new__(BlockMask)
        own._tensor, own._source, own._by_stream = mask, mask, {}
        return own

    def _expanded(self, shape: Sequence[int]) -> BlockMask:
        """As `tensor.expand(shape)`. The two share their summaries, which are of the source: a view may be empty."""
        other = object.__new__(BlockMask)
        try:
            other._tensor = self._tensor.expand(shape)
        except RuntimeError:
            raise refuse(f"a mask of shape {tuple(self._tensor.shape)} does not broadcast to {tuple(shape)}") from None
        other._source, other._by_stream = self._source, self._by_stream
        return other

    def _table(self, summary: Summary) -> torch.Tensor:
        return self._summaries().table(summary, self._tensor)

    @staticmethod
    def _summarised_as(tensor: object) -> BlockMask | None:
        """A BlockMask of this very tensor, whose summaries hold now.

        Stale ones are left alone, since compiled code counts a change before it makes it.
        """
        known = _BY_TENSOR.get(id(tensor))
        if known is None or known._tensor.is_inference():
            return None
        stream, epoch = known._moment()
        return known if stream in known._by_stream and known._by_stream[stream].epoch == epoch else None

    def _moment(self) -> tuple[int, tuple[int, ...]]:
        tensor = self._source
        stream = torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0
        version = 0 if tensor.is_inference() else tensor._version
        return stream, (version, tensor.data_ptr(), _capture(stream, tensor.get_device()) if stream else -1)

    def _summaries(self) -> Summaries:
        """Each stream makes its own, so they need no events. So does each capture: its replays see the mask change."""
        stream, epoch = self._moment()
        summaries = self._by_stream.get(stream)
        if summaries is None or summaries.epoch != epoch:
            from .summaries import Summaries  # its kernels need the whole language

            summaries = self._by_stream[stream] = Summaries(self._source, epoch)
        return summaries


def unwrapped(x: Any) -> Any:
    return x.tensor if isinstance(x, BlockMask) else x


def _capture(stream: int, device: int) -> int:
    from .cuda_context import capture_number  # the bindings are slow to import, and missing on macOS

    return capture_number(stream, device)
