"""A machine graph, and what a launcher must know to call it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .graph import Graph
from .types import DType


@dataclass(frozen=True)
class TensorSlot:
    """A tensor argument, passed as the address of its first element. A written slot overlaps no other."""

    name: str
    dtype: DType
    written: bool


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
class Interface:
    tensors: tuple[TensorSlot, ...]
    scalars: tuple[ScalarSlot, ...]
    maps: tuple[TensorMap, ...]
    threads: int
    shared_bytes: int
    grid: tuple[tuple[str, int], ...]  # each grid dim, and how much of it makes one piece of work
    cluster: int = 1  # consecutive workgroups that share one piece of work
    persistent: bool = False  # one workgroup a multiprocessor, each looping over pieces of work

    def workgroups(self, sizes: Mapping[str, int], multiprocessors: int) -> int:
        pieces = math.prod(-(-sizes[dim] // span) for dim, span in self.grid)
        if self.persistent:
            pieces = min(pieces, max(1, multiprocessors // self.cluster))
        return pieces * self.cluster


@dataclass(frozen=True)
class Program:
    graph: Graph  # at the machine level; its body's arguments are the interface's scalars, in order
    interface: Interface
