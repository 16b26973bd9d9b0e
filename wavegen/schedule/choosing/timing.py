"""How many cycles a call takes under each schedule: a tiling, with its splits and its cluster."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy

from wavegen.ir.attributes import DIM
from wavegen.schedule.gpu.pressure import WARPGROUP

from .steps import is_bursting, overlapped, step_cycles, traffic_of, waste
from .tilings import Array, Tilings
from .work import Dims, Phase

_LAUNCH = 4000  # cycles of any launch, which is about 2 microseconds
_WORKGROUP = 100  # cycles in which a multiprocessor starts a workgroup
_RAMP = 1000  # cycles in which a tile's MMAs fill and drain their pipeline
_FIRST_LOAD = 0.5  # of a step, for which its loads run under no other
_CLUSTER_BARRIERS = 2200  # cycles, for the two at which the parts of a split meet
_REMOTE = 22  # bytes in a cycle, that a workgroup reads from the others' shared memory
_MERGING_LAUNCH = 5000  # cycles, for which the host has to allocate too
_PARKING = 3  # passes through the L2 cache, that a part's way to a workspace and back costs
_MOST_PARKED = 12  # rounds of workgroups. Registers hold each round's parts, so a workspace stays under about 400 MB
_MULTICAST = 0.75  # of the cost of a load of one's own, for one that two workgroups share
_PAIRING = 2600  # cycles, in which pairs of workgroups meet at their start and their end
_PANEL = 128  # bytes in a row of the widest swizzle. A lone MMA's step measured best at that, unless its tile is thin
_LONGEST = 1.9  # times the mean, under a causal mask
_NEVER = 1e12
_BAYS = 8  # groups of multiprocessors. A cluster lies within one
_FULL_BAYS = 7.5  # to count on, since they differ in size from one card to the next
# The model is not exact, so what is unusual must promise this much more: each of a split, a tile that is no power of
# two, three warpgroups, and no pairs where those are the default.
_DOUBT = 1.015
_DOUBT_OF_THIN_TILES = 1.05  # with a side below the best instruction's rows, which were measured only on short dims
_DOUBT_OF_OLDER_ATOMS = 1.15
_DOUBT_OF_CROWDING, _CROWDED = 1.03, 0.9  # above that share of the registers, ptxas has little room to reorder


@dataclass(frozen=True)
class Splitting:
    """What a kernel's workgroups can share."""

    dim: str
    merges: list[list[Dims]]  # the values of each, at 4 bytes an element
    in_cluster: list[int]  # the numbers of parts to consider, 1 among them
    in_workspace: list[int]
    whole: int | None = None  # the extent of a dim that is held whole, of which a tiling has one part


@dataclass(frozen=True)
class Timings:
    """Schedules, each with its cycles for one workgroup. With those, the grid's lengths give a call's."""

    tiling: Array  # its place among the tilings
    splits: Array
    cluster: Array  # the parts of a split, or two workgroups that share their loads
    spans: Array  # of a cluster's work along each grid dim, as [schedule, dim]
    busy: Array  # on a multiprocessor that is full
    alone: Array  # on one that has no other work
    longest: Array  # the same, for the tile with the most steps
    resident: Array
    meeting: Array  # for the parts of a cluster to merge
    parking: Array  # for a workgroup's part to go to a workspace and back, which nothing hides
    ending: Array  # before the first step, and after the last
    loading: Array  # for a workgroup's bursts of loads, at its share of the L2 cache's rate
    memory: Array  # cycles for each position of the grid dims that a stream moves with, as [schedule, stream]
    doubt: Array

    def __getitem__(self, kept: Sequence[int]) -> Timings:
        return Timings(*(getattr(self, each.name)[list(kept)] for each in fields(self)))

    @property
    def binaries(self) -> Array:
        """A number for each binary. One serves any number of parts in a workspace."""
        means = numpy.where(self.splits > self.cluster, 0, 2 * self.cluster + (self.splits > 1))
        return self.tiling * (means.max() + 1) + means

    def cycles(self, lengths: Array, moves: Array, multiprocessors: int) -> Array:
        """As [call, schedule], from `lengths` as [call, dim]. `moves` has a 1 where a stream moves with a dim."""
        workgroups = numpy.ceil(lengths[:, None] / self.spans).prod(axis=2) * numpy.maximum(self.splits, self.cluster)
        bay = multiprocessors // _BAYS * self.resident
        in_bays = (bay - bay % self.cluster) * _FULL_BAYS / self.resident
        usable = numpy.where((self.cluster > 2) & (self.cluster <= bay), in_bays, multiprocessors)
        each = numpy.ceil(workgroups / usable)  # the last wave of workgroups takes as long as a full one
        rounds = numpy.ceil(each / self.resident)
        computing = numpy.maximum(each * self.busy, rounds * self.alone + (rounds - 1) * self.meeting)
        computing = numpy.maximum(computing, self.longest)
        moving = numpy.exp(numpy.log(lengths) @ moves) @ self.memory.T / multiprocessors
        loading, merging = workgroups * self.loading / multiprocessors, self.meeting + each * self.parking
        excess = numpy.maximum((self.parking > 0) * rounds / _MOST_PARKED, 1)
        return (_LAUNCH + overlapped(computing, moving, loading) + merging + self.ending) * self.doubt * excess**2


def paired_dims(tilings: Tilings) -> Array:
    """The place of the grid dim along which `order_tiles` pairs workgroups by default, or -1."""
    work, traced = tilings.work, tilings.work.traced
    tiled = [dim for dim in traced.grid if dim not in traced.units]
    if len(tiled) < 2 or tilings.target.max_cluster < 2 or any(phase.diagonal for phase in work.phases):
        return -tilings.ones
    loads = [each for phase in work.phases[1:] for each in phase.transfers if each.is_operand]
    shared = numpy.array([tilings.bytes(each for each in loads if dim not in each.moves_with) for dim in tiled])
    places = numpy.array([traced.grid.index(dim) for dim in tiled], dtype=float)
    return numpy.where(tilings.is_large & (shared.max(axis=0) > 0), places[shared.argmax(axis=0)], -1)


def time_schedules(tilings: Tilings, lengths: Mapping[str, int], splitting: Splitting | None) -> Timings:
    """`lengths` has those of the loop dims and the whole dims."""
    parts = list(_Timer(tilings, lengths, splitting).schedules())
    return Timings(*(numpy.concatenate([getattr(part, each.name) for part in parts]) for each in fields(Timings)))


class _Timer:
    def __init__(self, tilings: Tilings, lengths: Mapping[str, int], splitting: Splitting | None) -> None:
        self.tilings, self.lengths, self.splitting, self.ones = tilings, lengths, splitting, tilings.ones
        self.work, self.grid, self.rates = tilings.work, tilings.work.traced.grid, tilings.target.rates
        self.phases, self.pairs = {phase.loops: phase for phase in self.work.phases}, paired_dims(tilings)
        self.spans = self._columns(tilings.tiles[dim] for dim in self.grid)
        self.memory = self._columns(
            waste(tilings, each, in_memory=True)
            * (each.bytes / each.spacing)
            * math.prod(lengths.get(dim, 1) for dim in each.moves_with)
            for each in self.work.streams
        )
        unusual = [numpy.log2(tile) % 1 > 0 for tile in tilings.tiles.values()] + [tilings.waves == 3 * WARPGROUP]
        self.doubt = _DOUBT ** numpy.sum(unusual, axis=0)
        if tilings.products and tilings.target.atoms[0].asynchronous:
            sides = {dim for node in tilings.products for dim in node.result.dims if dim in self.grid}
            thin = sum(tilings.tiles[dim] < tilings.target.atoms[0].m for dim in sides)
            for node in tilings.products if len(tilings.products) == 1 else ():
                step = tilings.elements((node[DIM],)) * node.inputs[0].dtype.bytes
                self.doubt *= numpy.where((step > _PANEL) & (thin == 0), _DOUBT**2, 1)
            self.doubt *= _DOUBT_OF_CROWDING ** (tilings.registers > _CROWDED * tilings.register_limit)
            self.doubt *= _DOUBT_OF_THIN_TILES**thin * _DOUBT_OF_OLDER_ATOMS**~tilings.is_asynchronous

    def _columns(self, arrays: Iterable[Array]) -> Array:
        return numpy.array(list(arrays)).reshape(-1, len(self.ones)).T

    def schedules(self) -> Iterator[Timings]:
        splitting, schedule = self.splitting, self.tilings.schedule
        cycles = self._step_cycles(paired=False)
        if splitting and splitting.whole:
            yield self._timings(cycles, numpy.round(splitting.whole / self.tilings.tiles[splitting.dim]))
            return
        counts = splitting.in_cluster if splitting else [1]
        yield from (self._timings(cycles, count * self.ones) for count in counts)
        for count in splitting.in_workspace if splitting else ():
            yield self._timings(cycles, count * self.ones, in_workspace=True)
        if 1 in counts and schedule.cluster != 1 and (self.pairs >= 0).any():
            paired = self._timings(self._step_cycles(paired=True), self.ones, paired=True)
            yield paired[numpy.flatnonzero(self.pairs >= 0).tolist()]

    def _step_cycles(self, paired: bool) -> list[Array]:
        """For each phase, a step's `busy`, `alone` and `loading`."""
        found = []
        for phase in self.work.phases:
            traffic, in_common = traffic_of(self.tilings, phase.transfers), 0 * self.ones
            for place, dim in enumerate(self.grid if paired and phase.loops else ()):
                shared = (each for each in phase.transfers if each.is_operand and dim not in each.moves_with)
                in_common = in_common + (self.pairs == place) * traffic_of(self.tilings, shared)
            loading = (traffic - in_common / 2) / self.rates.cache * is_bursting(self.tilings, phase)
            steps = step_cycles(self.tilings, phase, traffic - in_common * (1 - _MULTICAST))
            found.append(numpy.array([*steps, loading]))
        return found

    def _steps(self, phase: Phase, parts: Array) -> Array:
        if not phase.loops:
            return self.ones
        tile, length = self.tilings.tiles[phase.dim], self.lengths[phase.dim]
        count = numpy.ceil(length / tile)
        if phase.diagonal:  # half of the steps, and those that the diagonal crosses
            rows = self.tilings.tiles[phase.diagonal]
            crossed = rows + tile - numpy.gcd(rows.astype(int), tile.astype(int))
            count = numpy.minimum(count, (length + crossed) / 2 / tile)
        if self.splitting and len(phase.loops) == 1 and phase.dim == self.splitting.dim:
            count = numpy.where(parts > 1, numpy.ceil(count / parts), count)
        return count * self._steps(self.phases[phase.loops[:-1]], parts)

    def _merging(self, parts: Array, in_workspace: bool) -> tuple[Array, Array, Array, Array]:
        """The cycles of a merge in a cluster, of parking, and of the launches that merge. Then the occupancy."""
        tilings, splitting, rates, nothing = self.tilings, self.splitting, self.rates, 0 * self.ones
        if not splitting:
            return nothing, nothing, nothing, tilings.resident
        merges, state = len(splitting.merges), tilings.total((dims, 4) for each in splitting.merges for dims in each)
        if in_workspace:
            return nothing, _PARKING * state / rates.cache, nothing + merges * _MERGING_LAUNCH, tilings.resident
        has_room = tilings.shared_bytes + state <= tilings.target.shared_bytes
        meeting = numpy.where(has_room, merges * _CLUSTER_BARRIERS + (parts - 1) * state / _REMOTE, _NEVER)
        return meeting * (parts > 1), nothing, nothing, tilings.resident_beside(state * (parts > 1))

    def _timings(self, cycles: list[Array], parts: Array, paired: bool = False, in_workspace: bool = False) -> Timings:
        tilings, latency = self.tilings, self.rates.latency
        phases = [each * self._steps(phase, parts) for phase, each in zip(self.work.phases, cycles)]
        busy, alone, loading = numpy.sum(phases, axis=0)
        meeting, parking, launches, resident = self._merging(parts, in_workspace)
        is_persistent = tilings.is_large & (parts == 1)
        start = numpy.where(is_persistent, 0, latency)  # a persistent workgroup loads ahead
        # Under a causal mask it takes a tile together with that one's mirror image.
        diagonal = next((phase.diagonal for phase in self.work.phases if phase.diagonal), None)
        tiles = 1 + is_persistent * bool(diagonal)
        doubled = paired * (self.pairs[:, None] == numpy.arange(len(self.grid)))
        doubled |= is_persistent[:, None] & numpy.array([dim == diagonal for dim in self.grid], dtype=bool)
        first_load = _FIRST_LOAD * sum(step * (loads > 0) for _, step, loads in cycles)
        ramp = _RAMP * bool(tilings.products)
        busy, alone = busy + ramp, alone + ramp
        busy = numpy.where(resident < numpy.minimum(tilings.resident, 2), alone, busy)
        return Timings(
            tiling=numpy.arange(len(self.ones)) * self.ones,
            splits=parts,
            cluster=self.ones if in_workspace else parts * (1 + paired),
            spans=self.spans * (1 + doubled),
            busy=tiles * (busy + _WORKGROUP) + start / resident**2,
            alone=tiles * (alone + _WORKGROUP) + start,
            longest=alone * (_LONGEST if diagonal else 1) + start,
            resident=resident,
            meeting=meeting,
            parking=parking,
            ending=first_load + launches + latency - start + paired * _PAIRING,
            loading=tiles * loading,
            memory=self.memory / self.rates.memory,
            doubt=self.doubt * numpy.where((parts > 1) | ((self.pairs >= 0) != paired), _DOUBT, 1),
        )
