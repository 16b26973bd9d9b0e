"""Chooses the values that go through memory, and which of them one kernel writes together."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import combinations

from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import derive

from .nodes import ALWAYS_STORED, SCANS, is_anchor, node_of
from .sketch import Sketch, Sketcher

_MOST_ROUNDS = 4
_MOST_PAIRS = 400  # that are tried for merging, so that planning stays quick


def _narrowest(value: Value, users: dict[Value, list[Node]]) -> Value:
    """A value that is only cast to fewer bytes is stored as that."""
    cast = users[value][0] if len(users[value]) == 1 and users[value][0].op == "cast" else None
    return cast.result if cast and cast.result.dtype.bytes < value.dtype.bytes else value


def _candidates(graph: Graph) -> list[Value]:
    """The values that might be worth storing. With all of them stored, no kernel has more than one anchor."""
    users, costly, found = graph.users(), dict[Value, bool](), []

    def is_costly(value: Value) -> bool:
        return derive(value, lambda x: node_of(x).inputs, lambda x, ins: is_anchor(node_of(x)) or any(ins), costly)

    for node in graph.body.nodes:
        for value in node.results:
            takers, is_read = users[value], node.op in ("read", "constant", "index", "argument", "size")
            is_looked_up = any(user.op == "lookup" and user.inputs[0] is value for user in takers)
            if node.op != "decompress" and (
                is_anchor(node)
                or is_looked_up
                or (not is_read and any(user.op in ("mma", *SCANS) for user in takers))
                or (is_costly(value) and any(is_anchor(user) or user.results[0].dims != value.dims for user in takers))
                or (is_costly(value) and len(takers) > 1)
            ):
                is_final = value in graph.body.results or node.op in ALWAYS_STORED or is_looked_up
                found.append(value if is_final else _narrowest(value, users))
    return list(dict.fromkeys(found))


def _optional(found: Sequence[Value], results: Collection[Value]) -> list[Value]:
    return [value for value in found if value not in results and node_of(value).op not in ALWAYS_STORED]


class Storage:
    """A set of stored values, each with a kernel of its own."""

    def __init__(self, sketcher: Sketcher, results: Collection[Value], stored: Iterable[Value]) -> None:
        self.sketcher, self.results, self.stored = sketcher, results, {*results, *stored}
        self.kernels = self._reached({})

    def _reached(self, unchanged: dict[Value, Sketch]) -> dict[Value, Sketch]:
        kernels, pending = {}, list(self.results)
        while pending:
            if (root := pending.pop()) not in kernels:
                kernels[root] = unchanged.get(root) or self.sketcher.sketch([root], self.stored)
                pending += kernels[root].loads
        return kernels

    def time(self) -> float:
        temporaries = self.sketcher.storage_time(root for root in self.kernels if root not in self.results)
        return math.fsum(kernel.time for kernel in self.kernels.values()) + temporaries

    def toggle(self, value: Value) -> None:
        self.stored ^= {value}
        self.kernels = self._reached({root: each for root, each in self.kernels.items() if value not in each.values})

    def try_toggle(self, value: Value, accepts: Callable[[float, float], bool]) -> bool:
        kernels, before = self.kernels, self.time()
        self.toggle(value)
        if accepts(before, self.time()):
            return True
        self.stored ^= {value}
        self.kernels = kernels
        return False

    def improve(self, candidates: Sequence[Value]) -> None:
        for _ in range(_MOST_ROUNDS):
            before = self.time()
            for value in candidates:
                self.try_toggle(value, float.__ge__ if value in self.stored else float.__gt__)
            if self.time() == before:
                return


def choose_storage(graph: Graph, sketcher: Sketcher) -> list[Storage]:
    """Two local optima: one from storing all that can be, and one from fusing all that can be."""
    results, found = graph.body.results, _candidates(graph)
    optional = _optional(found, results)
    apart, fused = Storage(sketcher, results, found), Storage(sketcher, results, found)
    for value in optional:
        fused.try_toggle(value, lambda before, after: after < math.inf)
    for storage in (fused, apart):
        storage.improve(optional)
    return [fused, apart] if fused.kernels.keys() != apart.kernels.keys() else [fused]


def leanest_storage(graph: Graph, sketcher: Sketcher, most: int) -> Storage:
    """A local optimum that stores a value of more than `most` bytes only if it must."""
    results, found = graph.body.results, _candidates(graph)
    optional = _optional(found, results)
    storage = Storage(sketcher, results, found)
    for value in (value for value in optional if sketcher.sizes.bytes(value) > most):
        storage.try_toggle(value, lambda before, after: after < math.inf)
    storage.improve([value for value in optional if sketcher.sizes.bytes(value) <= most])
    return storage


def in_order(kernels: Sequence[Sketch], phase_of: Callable[[Value], Hashable]) -> list[list[Sketch]]:
    """Each runs after those that it loads from. Kernels of one phase other than None stay together."""
    key_of = {root: phase_of(root) or at for at, kernel in enumerate(kernels) for root in kernel.roots}
    runs: dict[Hashable, list[Sketch]] = {}
    writers = {root: kernel for kernel in kernels for root in kernel.roots}
    places = {id(kernel): at for at, kernel in enumerate(kernels)}
    earlier = {at: sorted({places[id(writers[load])] for load in each.loads}) for at, each in enumerate(kernels)}
    needs: dict[Hashable, dict[Hashable, None]] = {}
    for at in TopologicalSorter(earlier).static_order():
        key = key_of[kernels[at].roots[0]]
        runs.setdefault(key, []).append(kernels[at])
        others = (key_of[kernels[other].roots[0]] for other in earlier[at])
        needs.setdefault(key, {}).update(dict.fromkeys(other for other in others if other != key))
    return [runs[key] for key in TopologicalSorter(needs).static_order()]


def merged(storage: Storage, phase_of: Callable[[Value], Hashable], time_of: Callable[[Sketch], float]) -> list[Sketch]:
    """Joins kernels that share work, as long as that saves time. Only those of one phase can be joined."""
    sketcher, results = storage.sketcher, storage.results
    kernels = sorted(storage.kernels.values(), key=lambda kernel: sketcher.order[kernel.roots[0]])
    tried = 0
    while tried < _MOST_PAIRS:
        stored, options = {root for kernel in kernels for root in kernel.roots}, []
        for first, second in combinations(kernels, 2):
            shared = (value for value in first.values & second.values if value.dims and not value.made_by("index"))
            if phase_of(first.roots[0]) != phase_of(second.roots[0]) or not any(shared):
                continue
            others = [kernel for kernel in kernels if kernel is not first and kernel is not second]
            both = (*first.roots, *second.roots)
            roots = [root for root in both if root in results or any(root in kernel.loads for kernel in others)]
            joined, tried = sketcher.sketch(sorted(roots, key=sketcher.order.__getitem__), stored, both), tried + 1
            saved = sketcher.storage_time(root for root in both if root not in roots)
            if (gain := time_of(first) + time_of(second) + saved - time_of(joined)) > 0:
                options.append((gain, sorted([*others, joined], key=lambda kernel: sketcher.order[kernel.roots[0]])))
        options.sort(key=lambda option: -option[0])
        if not (better := next((each for _, each in options if can_be_ordered(each, phase_of)), None)):
            break
        kernels = better
    return kernels


def can_be_ordered(kernels: Sequence[Sketch], phase_of: Callable[[Value], Hashable]) -> bool:
    try:
        return bool(in_order(kernels, phase_of))
    except CycleError:
        return False
