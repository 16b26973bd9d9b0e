"""A workgroup's shared memory."""

from __future__ import annotations

import numpy as np

from wavegen.ir import Graph

from .errors import Fault
from .ordering import Access, History, Lanes

SHARED_BASE = 1024  # not zero, so that an address that lacks it is wrong
_POISON, _DATA, _MBARRIER = range(3)


def cell_bytes(graph: Graph) -> int:
    """The grain at which accesses are tracked: the narrowest element that may be in shared memory."""
    accesses = (node for node in graph.walk() if node.op in ("load_shared", "store_shared"))
    return min([2, *((node.results or node.inputs)[0].dtype.bytes for node in accesses)])


def swizzled(addresses: np.ndarray, span: int) -> np.ndarray:
    """TMA's and wgmma's swizzle: the address bits from 7 up flip those that pick 16 bytes of a `span`-byte row."""
    return addresses ^ (addresses >> 3 & span - 16) if span else addresses


def check_aligned(offsets: np.ndarray | int, align: int) -> None:
    if np.count_nonzero(offsets % align):
        offset = np.extract(offsets % align, offsets)[0]
        raise Fault(f"is misaligned: shared offset {offset} is not a multiple of {align}")


class SharedMemory:
    """An access takes an array of byte offsets, and moves a run of elements at each: its data has one more axis."""

    def __init__(self, size: int, cell: int) -> None:
        self.size = size
        self.cell = cell
        self.data = np.zeros(-(-size // cell), f"u{cell}")
        self.contents = np.full(len(self.data), _POISON, np.uint8)
        self.history = History(len(self.data), lambda index: f"shared byte {index * cell}")

    def read(self, offsets: np.ndarray, size: int, lanes: Lanes, access: Access) -> np.ndarray:
        """`size` bytes at each offset, for the caller to view as its dtype."""
        cells = self._cells(offsets, size)
        self.history.read(cells, _for_each_cell(lanes), access)
        if lanes is None:
            self.history.check_fenced(cells, access.clock, False, "the order is write, ProxyFence, barrier, read")
        unwritten = self.contents[cells] != _DATA
        if np.count_nonzero(unwritten):
            cell = int(cells[unwritten][0])
            state = (
                "is unwritten, or whose write is not waited for" if self.contents[cell] == _POISON else "is an mbarrier"
            )
            raise Fault(f"reads {self.history.describe(cell)}, which {state}")
        return self.data[cells]

    def write(self, offsets: np.ndarray, elements: np.ndarray, lanes: Lanes, access: Access) -> None:
        data = np.ascontiguousarray(elements).view(self.data.dtype)
        cells = self._cells(offsets, data.shape[-1] * self.cell)
        if np.count_nonzero(taken := self.contents[cells] == _MBARRIER):
            raise Fault(f"overwrites {self.history.describe(int(cells[taken][0]))}, which is an mbarrier")
        self.history.write(cells, _for_each_cell(lanes), access, self.data[cells] != data)
        if lanes is None:
            self.history.check_fenced(cells, access.clock, True, "the order is access, ProxyFence, release, TmaLoad")
        self.data[cells] = data
        self.contents[cells] = _DATA
        if np.count_nonzero(lost := self.data[cells] != data):
            raise Fault(f"has a race: two lanes write different values to {self.history.describe(int(cells[lost][0]))}")

    def land(self, offsets: np.ndarray, size: int, lanes: Lanes, access: Access) -> None:
        """From now on a finished copy counts as a write by the lanes that waited for it."""
        self.history.record(self.history.writes, self._cells(offsets, size), _for_each_cell(lanes), access)

    def reserve_mbarrier(self, offset: int, access: Access) -> None:
        check_aligned(offset, 8)
        self.write(np.array([offset]), np.full((1, 1), -1, np.int64), None, access)
        self.contents[self._cells(np.array([offset]), 8)] = _MBARRIER

    def _cells(self, offsets: np.ndarray, size: int) -> np.ndarray:
        if np.count_nonzero(outside := (offsets < 0) | (offsets > self.size - size)):
            first = int(offsets[outside][0])
            raise Fault(f"is out of bounds: bytes {first} to {first + size - 1} of a shared memory of {self.size}")
        return (offsets // self.cell)[..., None] + np.arange(size // self.cell)


def _for_each_cell(lanes: Lanes) -> Lanes:
    return lanes[..., None] if isinstance(lanes, np.ndarray) else lanes
