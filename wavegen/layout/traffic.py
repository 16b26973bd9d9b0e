"""Which layouts suit a kernel's accesses to tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable

from wavegen.ir import Graph, Node, Tile
from wavegen.job import Job
from wavegen.simplify.access import ACCESS, Access

from .banks import ROW_OF_BANKS
from .coalesced import coalesced_layout
from .layout import Digit, Layout

SECTOR = 32  # bytes, the least that the caches move
_LONGEST_RUN = 8  # neighbours in one thread: 16 bytes, the widest access, of 16-bit elements
_DEFAULT_RUN = 4  # the same of f32, for a dim along which no tensor is contiguous
_TOLERATED_WASTE = 2  # as of an MMA's 16-bit result, which fills half a sector at a time and the other half next
_SHARE_OF_MEMORY = 1 / 3  # that an exchange may take; the rest still holds three stages of the largest MMAs' operands


def _tile(node: Node) -> Tile:
    return (node.results or node.inputs)[0].tile


class Traffic:
    def __init__(self, graph: Graph, job: Job) -> None:
        self.job, self.exchanges = job, False
        self.widest: dict[str, int] = {}
        self.narrowest: dict[tuple[str, tuple[str, ...]], int] = {}  # by dim and tile, of those short of a full vector
        for node in graph.walk():
            if (access := node.get(ACCESS)) and access.along:
                self.widest[access.along] = max(self.widest.get(access.along, 0), access.width)
                if node.op in ("read", "write") and access.width * _tile(node).dtype.bytes < job.target.vector_bytes:
                    key = access.along, _tile(node).dims
                    self.narrowest[key] = min(self.narrowest.get(key, _LONGEST_RUN), access.width)
        # A barrier there would stand in the pipeline's way.
        self.among_mmas = {
            inner
            for loop in graph.walk()
            if loop.op == "for" and any(node.op == "mma_chain" for node in loop.blocks[0].nodes)
            for inner in loop.walk()
        }

    def coalesced(self, tile: Tile, along: str, exchanged: bool = False) -> Layout:
        """A narrow access sets the run, since a longer one would leave gaps between its lanes."""
        run = min(self.widest.get(along, _DEFAULT_RUN), self.narrowest.get((along, tile.dims), _LONGEST_RUN))
        return self._spread(tile, along, run, exchanged)

    def _spread(self, tile: Tile, along: str, run: int, exchanged: bool) -> Layout:
        """Runs of half the length are better than threads that repeat the work of others.

        In an exchange, the lanes of a row cover one row of banks, which is as far as a swizzle can keep them apart.
        """
        lanes, waves = self.job.target.lanes, self.job.waves
        whole, halved = (
            coalesced_layout(
                tile.shape, along, each, lanes, waves, ROW_OF_BANKS // (each * tile.dtype.bytes) * exchanged
            )
            for each in (run, max(run // 2, 1))
        )
        return halved if whole.registers > max(run, halved.registers) else whole

    def own_layout(self, node: Node, layouts: Iterable[Layout]) -> Layout | None:
        """One for a read or a write alone, if it is worth an exchange with these through shared memory."""
        job, access, tile = self.job, node[ACCESS], _tile(node)
        elements = math.prod(tile.extents)
        if not (job.exchanges and access.along in tile.dims and len(tile.dims) > 1) or node in self.among_mmas:
            return None
        if (
            elements < _DEFAULT_RUN * job.waves * job.target.lanes
            or job.signature(access.tensor).packed_axis is not None
        ):
            return None
        if elements * tile.dtype.bytes > job.target.shared_bytes * _SHARE_OF_MEMORY:
            return None
        assert access.along is not None
        # Along the rows, a read finds the rest of its sectors in the L1 cache, and an aligned write can be staged.
        is_narrow_write = node.op == "write" and access.width * tile.dtype.bytes < job.target.vector_bytes
        layouts = [each for each in layouts if is_narrow_write or _goes_across(each, access.along)]
        own = self._spread(tile, access.along, access.width, exchanged=True)
        limit = _TOLERATED_WASTE * self._waste(access, own, tile.dtype.bytes)
        if not any(self._waste(access, each, tile.dtype.bytes) > limit for each in layouts):
            return None
        self.exchanges = True
        return own

    def _waste(self, access: Access, layout: Layout, size: int) -> float:
        """The bytes of the sectors that one instruction touches in a row, for each byte that it needs."""
        assert access.along is not None
        vector = math.gcd(layout.run(access.along), access.width) * size
        starts = {layout.lane_position(access.along, lane) * size for lane in range(self.job.target.lanes)}
        straddled = 0 if self.job.signature(access.tensor).aligned else 1 - vector / SECTOR
        return (len({start // SECTOR for start in starts}) + straddled) * SECTOR / (len(starts) * vector)


def _goes_across(layout: Layout, along: str) -> bool:
    """Whether neighbours along the dim lie neither in one thread nor in neighbouring lanes."""
    return layout.run(along) == 1 and all(digit != Digit(digit.size, "lane", 1) for digit in layout[along][-1:])
