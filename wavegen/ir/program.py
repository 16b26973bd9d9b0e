"""A machine graph, and what a launcher must know to call it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .graph import Graph
from .types import DType

# A workspace's first dim, in the launch that writes it and in those that merge it. Both sort behind a user's dims.
PART, PARTS = "~part", "~parts"
DRAWS = "~draws"  # a tensor slot that is no argument: one i32, which each launch needs as 0, to count tiles in


@dataclass(frozen=True)
class Summary:
    """A table of a BlockMask's tiles that are not empty, which the call makes. A mask of one axis counts as one row.

    It is i32 `[*leading axes, line, 2 * (T + 1)]`, where a line is the T tiles that one loop walks. Entry `2 * i` is
    the number of such tiles before tile i. Entry `2 * r + 1` is twice the number of the r-th such tile, plus 1 unless
    it is full. A tile that reaches past the end of the walked axis is not full. The last stride is 1.

    Line r plus its last entry is the r-th line to take. Those with more live tiles may come first.
    """

    mask: str  # the parameter
    along: int  # the walked axis: -1 or -2
    tile: tuple[int, int]  # along the last two axes


@dataclass(frozen=True)
class TensorSlot:
    """A tensor argument, passed as the address of its first element. A written slot overlaps no other."""

    name: str
    dtype: DType
    written: bool
    summary: Summary | None = None  # if it is no argument, but that table


@dataclass(frozen=True)
class ScalarSlot:
    """The size of the dim `name`, the stride (in elements) of an axis of the tensor `name`, or the argument `name`."""

    kind: Literal["size", "stride", "value"]
    name: str
    dtype: DType  # i32, i64 or f32
    axis: int = 0


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor of a tensor slot. Out of range it reads zeros and drops writes."""

    tensor: int
    axes: tuple[int, ...]  # the tensor's axes that it covers; the first has stride 1
    box: tuple[int, ...]  # elements that one copy moves along each
    swizzle: int  # 32, 64 or 128 bytes, or 0


@dataclass(frozen=True)
class Workspace:
    """A contiguous tensor that lasts for one call. It holds one carried value of each part of a split loop."""

    name: str
    dtype: DType
    dims: tuple[str, ...]  # after the first, which counts the parts


@dataclass(frozen=True)
class Interface:
    tensors: tuple[TensorSlot, ...]
    scalars: tuple[ScalarSlot, ...]
    maps: tuple[TensorMap, ...]
    threads: int
    shared_bytes: int
    grid: tuple[tuple[str, int], ...]  # each grid dim, and how much of it makes one piece of work
    cluster: int = 1  # consecutive workgroups that share one piece of work
    persistent: bool = False  # one workgroup a multiprocessor, each looping over pieces of work
    parts: int = 1  # of a split loop, unless they are a cluster's. A call may give `PART` another size
    launches: int = 1  # of the whole call
    workspaces: tuple[Workspace, ...] = ()  # of the whole call

    def workgroups(self, sizes: Mapping[str, int], multiprocessors: int) -> int:
        sizes = {PART: self.parts, **sizes}
        pieces = math.prod(-(-sizes[dim] // span) for dim, span in self.grid)
        if self.persistent:
            pieces = min(pieces, max(1, multiprocessors // self.cluster))
        return pieces * self.cluster


@dataclass(frozen=True)
class Program:
    graph: Graph  # at the machine level; its body's arguments are the interface's scalars, in order
    interface: Interface
