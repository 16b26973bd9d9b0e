"""Makes a shortlist of schedules for each class of lengths, and picks from it for each call."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy

from wavegen.ir.attributes import DIM
from wavegen.ir.divided import divisor_of
from wavegen.ir.source import Choice, Schedule, Signature, Traced
from wavegen.layout.mma_plan import MMA_GRANULE
from wavegen.schedule.fitting.tiles import first_extents, granules, in_step_with_groups, whole_sizes
from wavegen.schedule.gpu.pressure import WARPGROUP
from wavegen.simplify.groups import held_groups, one_group_a_step
from wavegen.splitting import Split, find_split
from wavegen.targets import Target

from .lengths import LONGEST, Class, Lengths
from .tilings import Array, Tilings
from .timing import Splitting, Timings, paired_dims, time_schedules
from .work import Work

_MATRIX_TILES = (16, 32, 64, 128, 192, 256)  # whole warpgroups of rows, and up to the widest instruction
_MATRIX_STEPS = (16, 32, 48, 64, 96, 128, 256, 512)
_CORE_TILES, _CORE_STEPS = (16, 32, 64, 128, 256, 512), (16, 32, 64, 128)  # a packed panel then fits the first cache
_PLAIN_TILES = tuple(1 << power for power in range(13))
_PLAIN_ELEMENTS = 4096  # of a tile without MMAs: 32 for each thread of four waves. Larger ones measured no faster
_IN_CLUSTER = (2, 3, 4, 8)  # other numbers of parts fill a bay badly
_IN_WORKSPACE = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 22, 32, 44, 64, 128, 256)
_PARTS_TO_COMPILE = 16  # for a workspace, whose binary takes the real number at run time
_STRETCH_STEP = 256  # elements, of a row that a cluster holds: a vector for each lane
_LEAST_STRETCH = 2048  # a shorter one is over before the cluster has met
_LARGEST_TILE = 1 << 17
_MOST_TILINGS = 4000
_SAMPLES = 80
_NOISE = 0.03  # of a call's time; the model cannot tell apart what is closer
_WEIGHT_OF_TIME = 0.75  # at 0 all calls count alike, and at 1 each by its time
_FINALISTS = 4  # of each sample


@dataclass(frozen=True)
class _Shortlist:
    choices: list[Choice]
    timings: Timings


class Chooser:
    """For one kernel, signature and device. It depends on nothing else, so a call always gets the same schedule."""

    def __init__(self, traced: Traced, signature: Signature, schedule: Schedule, target: Target) -> None:
        traced = one_group_a_step(traced, signature)
        self._traced, self._schedule, self._target, self._work = traced, schedule, target, Work(traced, signature)
        self._whole = whole_sizes(traced, dict(signature.sizes))
        self._open = [dim for dim in schedule.open_dims if dim not in traced.units]
        self._batches = [dim for dim in traced.grid if dim in traced.units]
        given = first_extents(traced, self._whole, schedule, target) | dict.fromkeys(traced.units, 1)
        self._given = {dim: tile for dim, tile in given.items() if divisor_of(dim) == 1}
        self._granules, self._groups = granules(traced, target), held_groups(traced.graph)
        matrices = [
            node
            for node in self._work.products
            if all(len(value.dims) == 2 for value in (*node.inputs[:2], node.result))
        ]
        self._matrix = {traced.leader(dim) for node in matrices for dim in (node[DIM], *node.result.dims)}
        self._lengths = Lengths(traced, signature, self._matrix, target.serial)
        self._shortlists: dict[tuple[object, ...], _Shortlist] = {}
        self._splitting, streams = self._find_splitting(signature), self._work.streams
        self._moves = numpy.array([[dim in each.moves_with for each in streams] for dim in traced.grid], dtype=float)
        self._moves = self._moves.reshape(len(traced.grid), len(streams))

    def choose(self, sizes: Mapping[str, int]) -> tuple[Choice, int | None]:
        """The choice, and the number of parts if they merge through a workspace."""
        classes = {
            dim: self._lengths.class_of(dim, sizes[dim])
            for dim in (*self._traced.grid, *self._traced.loops)
            if dim not in self._batches
        }
        batches = self._batch_class(math.prod(sizes[dim] for dim in self._batches))
        if (shortlist := self._shortlists.get(key := (*classes.values(), batches))) is None:
            shortlist = self._shortlists[key] = self._make_shortlist(classes, batches)
        seen = [dim in classes and classes[dim].typical or max(sizes[dim], 1) for dim in self._traced.grid]
        choice = shortlist.choices[self._cycles(shortlist.timings, numpy.array([seen], dtype=float)).argmin()]
        options = dict(choice.options)
        if "splits" not in options or not options.get("workspace", self._schedule.workspace):
            return choice, None
        return replace(choice, options=tuple((options | {"splits": _PARTS_TO_COMPILE}).items())), options["splits"]

    def ranked(self, sizes: Mapping[str, int], count: int) -> list[Choice]:
        """The best for exactly these lengths, whatever they would cost in variants."""
        lengths = {dim: max(sizes[dim], 1) for dim in (*self._traced.grid, *self._traced.loops)}
        tilings = self._tilings({dim: 2 * length - 1 for dim, length in lengths.items()})
        timings = time_schedules(
            tilings, self._whole | {dim: lengths[dim] for dim in self._traced.loops}, self._splitting
        )
        cycles = self._cycles(timings, numpy.array([[lengths[dim] for dim in self._traced.grid]], dtype=float))[0]
        return self._choices(tilings, timings[cycles.argsort(kind="stable")[:count].tolist()])

    def _batch_class(self, batches: int) -> Class:
        """Batches only multiply the workgroups, so their product has the class: few, or many."""
        few = max(self._target.multiprocessors // 8, 1)
        return Class(1, few if self._batches else 1, None, 1) if batches <= few else Class(few + 1, few * 64, None, 1)

    def _cycles(self, timings: Timings, lengths: Array) -> Array:
        return timings.cycles(lengths, self._moves, self._target.multiprocessors)

    def _make_shortlist(self, classes: Mapping[str, Class], batches: Class) -> _Shortlist:
        tilings = self._tilings({dim: each.widest for dim, each in classes.items()})
        loops, splitting = {dim: classes[dim].typical or 1 for dim in self._traced.loops}, self._splitting
        if splitting and 1 in splitting.in_cluster and any(classes[dim].is_vague for dim in classes.keys() - loops):
            splitting = replace(splitting, in_workspace=[])  # it might be far larger than the model thinks
        timings = time_schedules(tilings, self._whole | loops, splitting)
        cycles = self._cycles(timings, self._samples(classes, batches))
        # Unaligned rows are slow under any schedule, and their combinations are many.
        room = 2 if any(each.is_vague for each in classes.values()) else self._lengths.shortlist
        order = timings.binaries.argsort(kind="stable")
        binaries, starts = numpy.unique(timings.binaries[order], return_index=True)
        kept = binaries[_covering(numpy.minimum.reduceat(cycles[:, order], starts, axis=1), room)]
        timings = timings[numpy.flatnonzero(numpy.isin(timings.binaries, kept)).tolist()]
        return _Shortlist(self._choices(tilings, timings), timings)

    def _samples(self, classes: Mapping[str, Class], batches: Class) -> Array:
        """Lengths of the grid dims, as [call, dim], that are spread evenly over the logarithms of their classes."""
        columns = []
        for dim, prime in zip(self._traced.grid, _primes()):
            each = classes.get(dim) or (batches if dim == self._batches[0] else Class(1, 1, 1, 1))
            places = numpy.arange(_SAMPLES) * math.sqrt(prime) % 1
            lengths = each.most * ((each.typical or each.least) / each.most) ** (1 if each.typical else places)
            unit = 2 ** numpy.maximum(numpy.floor(numpy.log2(lengths)) - 1, 0)  # most lengths are round numbers
            columns.append(numpy.round(lengths / unit) * unit * numpy.ones(_SAMPLES))
        return numpy.array(columns).reshape(len(columns), _SAMPLES).T

    def _ladder(self, dim: str, widest: int) -> list[int]:
        """The tiles to consider for one dim."""
        is_loop, granule = dim in self._traced.loops, self._granules.get(dim, 1)
        if step := self._traced.steps.get(dim):
            return [step]
        if dim not in self._matrix:
            tiles: Iterable[int] = _PLAIN_TILES
        elif self._target.serial:
            tiles = _CORE_STEPS if is_loop or len(self._work.products) > 1 else _CORE_TILES
        else:
            tiles = _MATRIX_STEPS if is_loop else _MATRIX_TILES
            if not any(atom.widest for atom in self._target.atoms):  # only that takes any width at full speed
                tiles = [tile for tile in tiles if tile.bit_count() == 1 and tile <= (128 if is_loop else 256)]
        tiles = {-(-tile // granule) * granule for tile in tiles}
        ladder = sorted({in_step_with_groups(self._traced, self._groups, dim, tile) for tile in tiles})
        return [tile for tile in ladder if tile <= widest] or ladder[:1]

    def _tilings(self, widest: Mapping[str, int]) -> Tilings:
        """Those that fit. If none does, those that come closest."""
        ladders = {dim: self._ladder(dim, widest[dim]) for dim in self._open}
        contiguous = {self._traced.leader(each.along) for each in self._work.transfers if each.along}
        for dim in sorted(ladders, key=lambda dim: (dim in self._matrix, dim in contiguous)):
            if math.prod(map(len, ladders.values())) > _MOST_TILINGS:  # the outermost dims matter least
                ladders[dim] = [
                    max(
                        tile
                        for tile in ladders[dim]
                        if tile <= max(ladders[dim][0], 4 * MMA_GRANULE * (dim in self._matrix))
                    )
                ]
        ladders |= {dim: [tile] for dim, tile in self._given.items() if dim not in ladders}
        if (splitting := self._splitting) and splitting.whole:
            ladders[splitting.dim] = [-(-splitting.whole // count) for count in splitting.in_cluster]
        tiles = (each.ravel().astype(float) for each in numpy.meshgrid(*ladders.values(), indexing="ij"))
        tilings = Tilings(self._work, self._schedule, self._target, dict(zip(ladders, tiles)))
        limit = _LARGEST_TILE if self._matrix else _PLAIN_ELEMENTS
        is_least = numpy.all([tilings.ones > 0, *(tilings.tiles[dim] == ladders[dim][0] for dim in self._open)], axis=0)
        is_small = tilings.largest <= max(limit, tilings.largest.min())
        if splitting and splitting.whole:  # rows are spread to fit, or for more workgroups, and not to share a tile
            is_small &= tilings.tiles[splitting.dim] == splitting.whole
        tilings = tilings.where(is_least | is_small)
        least = tilings.crowding.min()
        tilings = tilings.where(tilings.crowding <= (1 if least <= 1 else 1.5 * least))
        return self._meeting_demands(tilings)

    def _meeting_demands(self, tilings: Tilings) -> Tilings:
        schedule, suited = self._schedule, tilings.ones > 0
        if schedule.pipeline or schedule.turns:
            suited &= tilings.is_asynchronous
        if schedule.turns:
            suited &= tilings.waves > WARPGROUP
        return tilings.where(suited) if suited.any() else tilings

    def _find_splitting(self, signature: Signature) -> Splitting | None:
        schedule, target = self._schedule, self._target
        if target.serial or schedule.splits == 1 or schedule.persistent or schedule.cluster == 2:
            return None
        if not isinstance(split := find_split(self._traced, signature), Split):
            return None
        most, demanded = split.most(target, schedule), [schedule.splits] if schedule.splits else []
        dim, merges = self._traced.leader(split.dim), [[tile.dims for tile in merge] for merge in split.merges]
        if split.held:
            whole = self._given[dim]
            counts = [count for count in _IN_CLUSTER if count <= min(most, whole // _LEAST_STRETCH)]
            counts = [count for count in counts if whole % (count * _STRETCH_STEP) == 0]
            return Splitting(dim, merges, demanded or [1, *counts], [], whole)
        in_cluster = [count for count in demanded or (1, *_IN_CLUSTER) if count <= target.max_cluster]
        in_workspace = [count for count in demanded or _IN_WORKSPACE if count <= most]
        in_cluster, in_workspace = (
            in_cluster * (not schedule.workspace),
            in_workspace * (schedule.workspace is not False),
        )
        return Splitting(dim, merges, in_cluster, in_workspace) if in_cluster or in_workspace else None

    def _choices(self, tilings: Tilings, timings: Timings) -> list[Choice]:
        would_pair, choices = paired_dims(tilings) >= 0, []
        for number, splits, cluster in zip(timings.tiling.astype(int), timings.splits, timings.cluster):
            options: dict[str, int] = {"cluster": 1} if would_pair[number] and cluster <= splits else {}
            if splits > 1:
                options |= {"splits": int(splits)} | ({"workspace": True} if cluster == 1 else {})
            unset = tuple((name, value) for name, value in options.items() if getattr(self._schedule, name) is None)
            choices.append(Choice(tuple((dim, int(tilings.tiles[dim][number])) for dim in self._open), unset))
        return choices


def _covering(cycles: Array, room: int) -> list[int]:
    """A few schedules that between them come closest to each call's best. `cycles` is [call, schedule].

    The first call has the longest lengths. Its best is always kept, since that is the best for all large problems.
    """
    finalists = numpy.unique(cycles.argsort(axis=1, kind="stable")[:, :_FINALISTS])
    best = cycles.min(axis=1, keepdims=True)
    weights = best**_WEIGHT_OF_TIME / (best**_WEIGHT_OF_TIME).sum()
    exact = numpy.log(cycles[:, finalists] / best)
    losses = numpy.maximum(exact - _NOISE, exact / 100)

    def best_beside(others: list[int]) -> int:
        return int((numpy.minimum(losses, losses[:, others].min(axis=1, keepdims=True)) * weights).sum(axis=0).argmin())

    chosen = [int(exact[0].argmin())]
    while len(chosen) < room and losses[:, chosen].min(axis=1).max() > _NOISE:
        chosen.append(best_beside(chosen))
        for place in range(1, len(chosen)):  # an early one was a compromise, which may no longer be needed
            chosen[place] = best_beside(chosen[:place] + chosen[place + 1 :])
    return finalists[chosen].tolist()


def _primes() -> Iterable[int]:
    """The multiples of their roots fill the unit cube evenly, with no random numbers."""
    return (number for number in range(2, LONGEST) if all(number % other for other in range(2, number)))
