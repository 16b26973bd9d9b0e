"""The tiles worth considering, and what each takes of a multiprocessor.

Each quantity is an array with one element for each tiling, so that thousands are weighed in a few milliseconds. These
are estimates for choosing. `fitting` then builds the schedule, and shrinks it if it has to.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy
from numpy.typing import NDArray

from wavegen.ir import Node, Value
from wavegen.ir.attributes import DIM
from wavegen.ir.divided import Extents, divisor_of
from wavegen.ir.source import Schedule
from wavegen.layout.mma_plan import MMA_GRANULE, is_matrix_product, is_of_matrices, orient
from wavegen.schedule.fitting.tiles import LARGE_WORKGROUP, choose_waves
from wavegen.schedule.gpu.pressure import WARPGROUP
from wavegen.targets import Target

from .work import Dims, Phase, Transfer, Work, operand_bytes, source_read

Array = NDArray[numpy.float64]
Flags = NDArray[numpy.bool_]

_MOST_REGISTERS = 256  # of a thread
_SHARE_FOR_TILES = 0.85  # of a thread's registers; with more, ptxas spills addresses or serialises the MMAs
_FOR_FRAGMENTS = 32  # of a thread, where both operands of an MMA pass through registers
_OTHER_REGISTERS = 24  # of a thread, for addresses and counters; also all that a producer keeps
_MOST_RESIDENT_WAVES = 64
_MOST_RESIDENT = 32  # workgroups
_WRITE_BUFFERS = 4096  # bytes for each wave's staged writes


@dataclass(frozen=True)
class Product:
    """An MMA's tile. Its rows are those of the instruction's left operand."""

    rows: Array
    columns: Array
    depth: Array
    left_is_read: Flags
    right_is_read: Flags
    is_asynchronous: Flags


class Tilings:
    def __init__(self, work: Work, schedule: Schedule, target: Target, tiles: Mapping[str, Array]) -> None:
        """`tiles` has every root dim."""
        self.work, self.schedule, self.target, self.tiles = work, schedule, target, tiles
        self.ones = numpy.ones(max(map(len, tiles.values()), default=1))
        self._elements: dict[Dims, Array] = {}

    def where(self, kept: Flags) -> Tilings:
        fewer = Tilings(self.work, self.schedule, self.target, {dim: tile[kept] for dim, tile in self.tiles.items()})
        if "waves" in vars(self):  # the one slow quantity
            fewer.waves = self.waves[kept]
        return fewer

    def elements(self, dims: Dims) -> Array:
        if dims not in self._elements:
            extents = (numpy.maximum(self.tiles[self.work.traced.leader(dim)] // divisor_of(dim), 1) for dim in dims)
            self._elements[dims] = math.prod(extents, start=self.ones)
        return self._elements[dims]

    def total(self, counts: Iterable[tuple[Dims, float]]) -> Array:
        return sum((count * self.elements(dims) for dims, count in counts), start=0 * self.ones)

    def bytes(self, transfers: Iterable[Transfer]) -> Array:
        return self.total((each.dims, each.bytes) for each in transfers)

    def _extents(self, number: int) -> Extents:
        roots = {dim: int(tile[number]) for dim, tile in self.tiles.items()}
        return Extents(roots | {twin: roots[root] for twin, root in self.work.traced.twins.items() if root in roots})

    @cached_property
    def largest(self) -> Array:
        shapes = {value.dims for node in self.work.traced.graph.walk() for value in node.results}
        return numpy.max([self.ones, *map(self.elements, shapes)], axis=0)

    @cached_property
    def waves(self) -> Array:
        """What `fitting` will choose. It is asked once for each group of tilings that it cannot tell apart."""
        if self.schedule.waves or self.target.serial:
            return self.ones * (1 if self.target.serial else self.schedule.waves or 1)
        work = self.work
        if matrices := [node for node in work.products if is_matrix_product(node, self.target)]:
            deciding = [self.elements((dim,)) for dim in sorted({dim for node in matrices for dim in node.result.dims})]
        else:
            deciding = [
                self.largest,
                self.total((node.result.dims, 1) for node in work.products if is_of_matrices(node)),
            ]
        _, firsts, groups = numpy.unique(deciding, axis=1, return_index=True, return_inverse=True)
        waves = [choose_waves(work.traced, work.tensors, self._extents(first), self.target) for first in firsts]
        return numpy.array(waves, dtype=float)[groups.ravel()]

    @cached_property
    def products(self) -> dict[Node, Product]:
        """Those that matrix instructions compute."""
        return {node: self._product(node) for node in self.work.products if is_matrix_product(node, self.target)}

    def _product(self, node: Node) -> Product:
        (a, b), (first, second), work = node.inputs[:2], node.result.dims, self.work
        atom = orient(node, work.traced, work.tensors, self._extents(0), self.target).atoms[0]
        suits = [self.elements((dim,)) % atom.m == 0 for dim in (first, second)]
        first_is_rows = self.ones < 0
        for case in itertools.product((False, True), repeat=2):  # only that decides which way round it lies
            extents = {dim: atom.m + (not suited) for dim, suited in zip((first, second), case)}
            shape = orient(node, work.traced, work.tensors, extents, self.target)
            first_is_rows |= (suits[0] == case[0]) & (suits[1] == case[1]) & (shape.rows == first)
        a_is_left = first_is_rows == (first in a.dims)
        is_read = [source_read(a) is not None, source_read(b) is not None]
        sides = self.elements((first,)), self.elements((second,))
        return Product(
            numpy.where(first_is_rows, *sides),
            numpy.where(first_is_rows, *sides[::-1]),
            self.elements((node[DIM],)),
            numpy.where(a_is_left, *is_read),
            numpy.where(a_is_left, *is_read[::-1]),
            atom.asynchronous & numpy.where(first_is_rows, *suits) & (self.waves % atom.waves == 0),
        )

    def repeats(self, dims: Dims) -> Array:
        """How many waves do the same work on a tile. Each needs whole instructions of a product, however small."""
        leader, found = self.work.traced.leader, self.ones
        leaders = set(map(leader, dims))
        for node, each in self.products.items():
            sides = tuple(dim for dim in node.result.dims if leader(dim) in leaders)
            if sides and leaders <= set(map(leader, (*sides, node[DIM]))):
                pieces = self.elements(sides) / MMA_GRANULE ** len(sides)
                found = numpy.maximum(found, ~each.is_asynchronous * self.waves / pieces)
        return found

    @cached_property
    def is_asynchronous(self) -> Flags:
        return numpy.all([self.ones > 0, *(each.is_asynchronous for each in self.products.values())], axis=0)

    @cached_property
    def has_producer(self) -> bool:
        operands = [each for each in self.work.transfers if each.is_operand]
        can = self.target.tma and self.schedule.producer is not False
        return can and any(self.work.tensors[each.tensor].aligned for each in operands)

    @cached_property
    def threads(self) -> Array:
        return self.waves * self.target.lanes

    @cached_property
    def registers(self) -> Array:
        """That a thread's tiles take. For FMAs it also holds a vector of each row and column of its sums."""
        held = numpy.max([self.ones, *map(self.total, self.work.held)], axis=0) / 4 / self.threads
        sums = [self.elements(node.result.dims) for node in self.work.products if node not in self.products]
        return held + 2 * self.target.vector_bytes / 4 * numpy.sqrt(numpy.max([0 * held, *sums], axis=0) / self.threads)

    @cached_property
    def register_limit(self) -> Array:
        """For a thread's tiles. Beside a large workgroup, a producer takes a warpgroup's share and gives most back."""
        lanes, groups = self.target.lanes * WARPGROUP, numpy.ceil(self.waves / WARPGROUP)
        pool = self.target.registers / lanes - (2 * _OTHER_REGISTERS if self.has_producer else 0) * (groups > 2)
        pool -= _OTHER_REGISTERS * self.has_producer * (groups <= 2)
        loads_fragments = bool(self.products) and not any(atom.reads_shared for atom in self.target.atoms)
        return numpy.minimum(pool / groups, _MOST_REGISTERS) * _SHARE_FOR_TILES - _FOR_FRAGMENTS * loads_fragments

    def rotation_registers(self, phase: Phase) -> Array:
        """A rotated loop also holds the last step's computed operands, or else a second result."""
        operands = [value for node in phase.products for value in node.inputs[:2] if self._is_computed(value)]
        held = operands or [node.result for node in phase.products if self.is_awaited(node, phase)]
        return self.total((value.dims, value.dtype.bytes) for value in set(held)) / 4 / self.threads

    def is_awaited(self, product: Node, phase: Phase) -> bool:
        """Whether the step goes on to compute with the MMA's result, and does not merely carry it."""
        return any(user.op != "mma" and user not in phase.loops for user in self.work.users[product.result])

    @staticmethod
    def _is_computed(operand: Value) -> bool:
        return source_read(operand) is None

    @cached_property
    def _shared(self) -> tuple[Array, Array, Array]:
        """The bytes of shared memory that are needed once, those of each stage, and the part of that for biases."""
        once = staged = auxiliary = 0 * self.ones
        for phase in self.work.phases:
            is_staged = phase.is_staged
            reads = self.bytes(each for each in phase.transfers if each.is_read and (is_staged or each.is_operand))
            once, staged = (once, staged + reads) if is_staged else (once + reads, staged)
            if is_staged and self.has_producer:
                auxiliary = auxiliary + self.bytes(
                    each for each in phase.transfers if each.is_read and not each.is_operand
                )
        for node, each in self.products.items():
            once = once + ~each.right_is_read * each.columns * each.depth * operand_bytes(node.inputs[1])
        return once, staged, auxiliary

    @cached_property
    def stages(self) -> Array:
        if self.schedule.stages:
            return self.ones * self.schedule.stages
        once, staged, _ = self._shared
        room = self.target.shared_bytes - once - self.target.tma * _WRITE_BUFFERS * self.waves
        most = 4 if self.target.tma else 1 if not self.target.copy_async else 3 if len(self.products) == 1 else 2
        return numpy.clip(room // numpy.maximum(staged, 1), min(2, most), most)

    @cached_property
    def shared_bytes(self) -> Array:
        once, staged, auxiliary = self._shared
        needed = once + staged * self.stages
        return needed - auxiliary * (self.stages - 1) * (needed > self.target.shared_bytes)  # as a last resort

    @cached_property
    def crowding(self) -> Array:
        """Above 1, the tiling does not fit."""
        if self.target.serial:
            return self.registers * 4 / self.target.shared_bytes
        return numpy.maximum(self.registers / self.register_limit, self.shared_bytes / self.target.shared_bytes)

    @cached_property
    def resident(self) -> Array:
        """How many workgroups share a multiprocessor."""
        return self.resident_beside(0)

    def resident_beside(self, more_bytes: Array | int) -> Array:
        if self.target.serial:
            return self.ones
        waves = self.waves + self.has_producer
        registers = (self.registers / _SHARE_FOR_TILES + _OTHER_REGISTERS) * waves * self.target.lanes
        shared = self.shared_bytes + more_bytes + 1 + self.has_producer * _WRITE_BUFFERS * self.waves
        limits = self.target.registers // registers, self.target.shared_bytes // shared, _MOST_RESIDENT_WAVES // waves
        return numpy.where(self.is_large, 1, numpy.clip(numpy.min(limits, axis=0), 1, _MOST_RESIDENT))

    @cached_property
    def is_large(self) -> Flags:
        """Such a workgroup has a multiprocessor to itself, and is persistent."""
        return self.has_producer & (self.waves >= LARGE_WORKGROUP)
