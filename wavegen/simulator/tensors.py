"""A tensor argument, as the flat memory that a program addresses."""

from __future__ import annotations

import numpy as np
import torch

from wavegen.ir import Error, TensorSlot, f32

from .arithmetic import ON_ANY
from .errors import Fault
from .ordering import Access, History, Lanes
from .registers import STORAGE, convert, widen

_NO_FENCE = "none covers a tensor, so TMA must have those elements to itself"


class TensorMemory:
    """Offsets count elements from the tensor's first. Only those that belong to the view may be touched."""

    def __init__(self, slot: TensorSlot, tensor: torch.Tensor) -> None:
        if tensor.device.type != "cpu" or tensor.dtype != getattr(torch, slot.dtype.torch_name):
            raise Error(f"{slot.name} must be {slot.dtype} on the CPU, but it is {tensor.dtype} on {tensor.device}")
        self.slot = slot
        self.shape, self.strides, self.address = tuple(tensor.shape), tensor.stride(), tensor.data_ptr()
        axes = sorted((stride, size) for size, stride in zip(self.shape, self.strides) if size > 1 and stride)
        span = 1 + sum((size - 1) * stride for stride, size in axes) if tensor.numel() else 0
        self.data = tensor.detach().as_strided((span,), (1,)).view(torch.uint8).numpy().view(f"u{slot.dtype.bytes}")
        self.members = _members(axes) if span else None  # None if there are no gaps

    def new_history(self) -> History:
        return History(len(self.data if self.members is None else self.members), self._describe)

    def check_aligned(self, offsets: np.ndarray, align: int) -> None:
        excess = (self.address + offsets * self.data.itemsize) % align
        if np.count_nonzero(excess):
            raise Fault(
                f"is misaligned: the address of offset {np.extract(excess, offsets)[0]} of {self.slot.name} is not a"
                f" multiple of {align} bytes"
            )

    def read(self, offsets: np.ndarray, lanes: Lanes, access: Access, history: History) -> np.ndarray:
        cells = self._cells(offsets)
        if self.slot.written:
            history.read(cells, lanes, access)
            if lanes is None:
                history.check_fenced(cells, {}, False, _NO_FENCE)
        return self.data[offsets].view(STORAGE[self.slot.dtype])

    def write(self, offsets: np.ndarray, elements: np.ndarray, lanes: Lanes, access: Access, history: History) -> None:
        cells, bits = self._written_cells(offsets), elements.view(self.data.dtype)
        history.write(cells, lanes, access, self.data[offsets] != bits)
        if lanes is None:
            history.check_fenced(cells, {}, True, _NO_FENCE)
        self.data[offsets] = bits

    def add(self, offsets: np.ndarray, elements: np.ndarray, lanes: Lanes, access: Access, history: History) -> None:
        self.combine("add", offsets, elements, lanes, access, history)

    def combine(
        self, kind: str, offsets: np.ndarray, elements: np.ndarray, lanes: Lanes, access: Access, history: History
    ) -> np.ndarray:
        """Atomically, and one after the other where they meet. Gives what each found."""
        history.add(cells := self._written_cells(offsets), lanes, access)
        if lanes is None:
            history.check_fenced(cells, {}, True, _NO_FENCE, adding=True)
        dtype, function = self.slot.dtype, ON_ANY[kind]
        data, found, waiting = self.data.view(STORAGE[dtype]), np.empty_like(elements), np.arange(len(offsets))
        while len(waiting):
            places, firsts = np.unique(offsets[waiting], return_index=True)
            old, new = data[places], elements[waiting[firsts]]
            found[waiting[firsts]], waiting = old, np.delete(waiting, firsts)
            if dtype.is_float and dtype.is_narrow:
                data[places] = convert(function(widen(old, dtype), widen(new, dtype)), f32, dtype)
            else:
                data[places] = function(old, new)
        return found

    def _written_cells(self, offsets: np.ndarray) -> np.ndarray:
        if not self.slot.written:
            raise Fault(f"writes to {self.slot.name}, which is not marked as written")
        return self._cells(offsets)

    def _cells(self, offsets: np.ndarray) -> np.ndarray:
        """Each offset's rank among those of the view."""
        if self.members is None:
            cells, outside = offsets, (offsets < 0) | (offsets >= len(self.data))
        else:
            cells = np.searchsorted(self.members, offsets)
            outside = self.members.take(cells, mode="clip") != offsets
        if np.count_nonzero(outside):
            raise Fault(
                f"is out of bounds: offset {offsets[outside][0]} is not an element of {self.slot.name}, which has"
                f" shape {self.shape} and strides {self.strides}"
            )
        return cells

    def _describe(self, cell: int) -> str:
        return f"offset {cell if self.members is None else self.members[cell]} of {self.slot.name}"


def _members(axes: list[tuple[int, int]]) -> np.ndarray | None:
    """The sorted offsets of a view with these ascending (stride, size) pairs, unless it is dense."""
    if [stride for stride, _ in axes] == [1, *(stride * size for stride, size in axes)][:-1]:
        return None
    offsets = np.zeros(1, np.int64)
    for stride, size in axes:
        offsets = (np.arange(size)[:, None] * stride + offsets).ravel()
    return np.sort(offsets)
