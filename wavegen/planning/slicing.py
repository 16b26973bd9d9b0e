"""A temporary that would be huge is made in slices: its writer and its readers run once for each slice of one dim.

Within that run, a kernel either keeps the dim, or ends in a sum along it, to which each slice adds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from wavegen.formula.formula import Sizes
from wavegen.ir import Node, Value
from wavegen.ir.divided import undivided

from .grouping import Storage, can_be_ordered
from .nodes import crossed_dims, node_of, summed_dim
from .sketch import Sketch

ROUND_LENGTH = 128  # a slice starts at a multiple of this, if it is that long, so that tiles stay full and aligned
_ALIGNED_LENGTH = 16  # and a shorter one at a multiple of this
_SHARE_OF_SLICES = 0.75  # of the memory allowed; the other temporaries get the rest


@dataclass(frozen=True, eq=False)
class Run:
    dim: str
    roots: frozenset[Value]
    local: frozenset[Value]  # the temporaries that exist one slice at a time
    sums: frozenset[Value]


def sliced(storage: Storage, allowed: int, spare: int, is_thorough: bool) -> tuple[Storage, dict[Run, int]]:
    """The storage that slicing needs, and each run with the length of its slices, which take about `spare` bytes.

    A run's local temporaries are nearly as large as its largest or, if `is_thorough`, as the memory allowed.
    """
    sizes = storage.sketcher.sizes
    runs: list[Run] = []
    refused: set[Value] = set()

    def whole_temporaries() -> list[Value]:
        done = {*storage.results, *(value for run in runs for value in run.local)}
        roots = sorted(storage.kernels.keys() - done, key=storage.sketcher.order.__getitem__)
        return sorted(roots, key=lambda root: -sizes.bytes(root))

    while sum(map(sizes.bytes, left := whole_temporaries())) > allowed - (_SHARE_OF_SLICES * spare if runs else 0):
        taken = {root for run in runs for root in run.roots}
        if not (largest := next((root for root in left if root not in refused | taken), None)):
            break
        least = min(sizes.bytes(largest), allowed if is_thorough else math.inf) / 8
        options = [found for dim in largest.dims if (found := _run_along(storage, largest, dim, least, taken))]
        if options := [(changed, run) for changed, run in options if _take_turns(changed, [*runs, run])]:
            storage, run = min(options, key=lambda option: _drawbacks(option[1], option[0], spare))
            runs.append(run)
        refused.add(largest)
    room = min(_SHARE_OF_SLICES * spare, max(allowed - sum(map(sizes.bytes, whole_temporaries())), spare / 8))
    lengths = {}
    for run in runs:
        length = int(room / len(runs) * sizes[run.dim] / sum(map(sizes.bytes, run.local)))
        unit = next(unit for unit in (ROUND_LENGTH, _ALIGNED_LENGTH, 1) if unit <= max(length, 1))
        count = math.ceil(sizes[run.dim] / max(length // unit * unit, 1))
        lengths[run] = math.ceil(sizes[run.dim] / count / unit) * unit
    return storage, lengths


def inner_run(run: Run, length: int, kernels: Sequence[Sketch], sizes: Sizes, spare: int) -> tuple[int, int]:
    """How many of a run's first kernels take slices of this length, and how many of those the others take at once.

    Each addition to a large sum is a trip through memory. So the kernels that need no largest temporary wait for as
    many slices as fit in `spare` bytes.
    """
    touched = [run.local.intersection((*kernel.roots, *kernel.loads)) for kernel in kernels]
    largest = max(sizes.bytes(value) for each in touched for value in each)
    count = 1 + max(at for at, each in enumerate(touched) if largest in map(sizes.bytes, each))
    waiting = set[Value]().union(*touched[count:])
    others = set[Value]().union(*touched) - waiting
    thin, thick = (sum(map(sizes.bytes, each)) * length / sizes[run.dim] for each in (others, waiting))
    added = sum(sizes.bytes(root) for kernel in kernels[count:] for root in run.sums.intersection(kernel.roots))
    return count, max(int((spare - thin) / thick), 1) if added > thick > 0 else 1


def _take_turns(storage: Storage, runs: list[Run]) -> bool:
    """Two runs cannot each wait for the other's last slice."""
    return can_be_ordered([*storage.kernels.values()], {root: run for run in runs for root in run.roots}.get)


def _drawbacks(run: Run, storage: Storage, spare: int) -> tuple[int, int, int]:
    """The thinnest slice may still be large. Each adds to all of the sums, and reads again what lacks the dim."""
    sizes, kernels = storage.sketcher.sizes, [storage.kernels[root] for root in run.roots]
    read = (value for each in kernels for value in each.values if value in each.loads or value.made_by("read"))
    again = sum(sizes.bytes(value) for value in read if run.dim not in value.dims)
    thinnest = sum(map(sizes.bytes, run.local)) // sizes[run.dim]
    return max(thinnest, spare // 4), 2 * sum(map(sizes.bytes, run.sums)) + again, -sizes[run.dim]


def _members(storage: Storage, first: Value, dim: str, least: float) -> tuple[set[Value], set[Value]]:
    """The local temporaries, and the roots of the run: their writers, their readers, and all between those."""
    sizes, kernels = storage.sketcher.sizes, storage.kernels
    large = {
        root for root in kernels if root not in storage.results and dim in root.dims and sizes.bytes(root) >= least
    }
    local, roots = set[Value](), {first}
    while new := {value for root in roots for value in (root, *kernels[root].loads) if value in large} - local:
        local |= new
        roots |= new | {root for root, kernel in kernels.items() if not new.isdisjoint(kernel.loads)}
    ordered, after, before = sorted(kernels, key=storage.sketcher.order.__getitem__), set(roots), set(roots)
    for root in ordered:
        if not after.isdisjoint(kernels[root].loads):
            after.add(root)
    for root in reversed(ordered):
        if root in before:
            before |= kernels[root].loads
    return local, after & before


def _crossing(kernel: Sketch, dim: str) -> set[Node]:
    return {node_of(value) for value in kernel.values - kernel.loads if dim in crossed_dims(node_of(value))}


def _run_along(storage: Storage, first: Value, dim: str, least: float, taken: set[Value]) -> tuple[Storage, Run] | None:
    if undivided(dim) != dim:
        return None
    while first in storage.kernels and storage.time() < math.inf:
        local, roots = _members(storage, first, dim, least)
        crossing = {node for root in roots for node in _crossing(storage.kernels[root], dim)}
        # A reduction along the dim moves into a kernel of its own, so that what follows it can wait for all slices.
        used = {value for root in roots for value in storage.kernels[root].values}
        sums = {node.result for node in crossing if summed_dim(node)}
        kernels = [storage.kernels[root] for root in roots]
        apart = used.intersection(value for node in crossing for value in node.results)
        # So does one along another dim, in a kernel that has to wait.
        waiting = (value for kernel in kernels if not sums.isdisjoint(kernel.loads) for value in kernel.values)
        apart |= {value for value in waiting if summed_dim(node_of(value)) in first.dims}
        if inner := apart - storage.kernels.keys():
            storage = Storage(storage.sketcher, storage.results, {*storage.kernels, *inner})
            continue
        dims = {each for kernel in kernels for value in kernel.values for each in value.dims if undivided(each) == dim}
        is_legal = (
            len(sums) == len(crossing)
            and dims == {dim}
            and roots.isdisjoint(taken)
            and all(root in sums or (dim in root.dims and not root.made_by("scatter", "dot")) for root in roots)
            and all(sums.isdisjoint(kernel.loads) for kernel in kernels)
        )
        return (storage, Run(dim, frozenset(roots), frozenset(local), frozenset(sums))) if is_legal else None
    return None
