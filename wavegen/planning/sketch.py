"""The best single kernel for some values: which dims it holds whole, spreads over its grid, or walks in loops."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from wavegen.algebra.bounds import Bounds
from wavegen.formula.formula import Formula, Sizes
from wavegen.ir import Node, Value
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import DIM, GROUP, REVERSE, TENSOR
from wavegen.ir.divided import undivided

from .costs import Roles, Walk, kernel_time, matrix_dims, storage_time
from .nest import Infeasible, Nester, Nesting, Scope, inputs_of, written_values
from .nodes import (
    ALWAYS_STORED,
    SCANS,
    crossed_dims,
    dims_needed_whole,
    folded_dim,
    is_anchor,
    leaders,
    node_of,
    scan_before,
)


@dataclass(frozen=True)
class Limits:
    """What a workgroup can hold, in elements."""

    row: int = 16384  # along the whole dims of one value, in a kernel without MMAs
    side: int = 576  # the same beside an MMA's rows
    tile: int = 64 * 512  # of all the accumulators of a loop, or of a matrix that is whole
    shared_row: int = 8192  # as `row`, in a loop that writes and sums and that workgroups share; 0 where they cannot

    def halved(self) -> Limits:
        return Limits(self.row // 2, self.side // 2, self.tile // 2, self.shared_row // 2)


_ROWS = 64  # that an MMA's result has at least
_ROWS_OF_A_PART = 128  # of an added sum. With fewer, the cache could not add as fast as the products come
_SHORTEST_RUN = 16  # 16-bit elements, in the 32 bytes that memory moves at least
_TIE = 1e-6


@dataclass(frozen=True)
class Sketch:
    roots: tuple[Value, ...]
    loads: frozenset[Value]  # the stored values that it takes from memory
    values: frozenset[Value]  # all that it computes or loads
    roles: Roles | None  # None if no kernel will do
    time: float
    added: frozenset[Value] = frozenset()  # the roots that are sums along a grid dim: see `adding.py`


class Sketcher:
    def __init__(self, formula: Formula, sizes: Sizes, bounds: Bounds, limits: Limits) -> None:
        self.sizes, self._limits, self._formula = sizes, limits, formula
        self._resized: dict[tuple[str, int], Sketcher] = {}
        self._nesting = Nesting.of(formula.graph, bounds)
        nodes = formula.graph.body.nodes
        self.order = {value: at for at, node in enumerate(nodes) for value in node.results}
        self._extents = {node.result: sizes.bytes(formula.tensors[node[TENSOR]]) for node in nodes if node.op == "read"}
        self.depths = formula.depths
        self.largest = max(map(sizes.bytes, (*formula.tensors.values(), *formula.results)))
        self._known: dict[tuple[tuple[Value, ...], frozenset[Value], frozenset[Value]], Sketch] = {}

    def resized(self, dim: str, size: int) -> Sketcher:
        if (dim, size) not in self._resized:
            sizes = Sizes({**self.sizes, dim: size})
            self._resized[dim, size] = Sketcher(self._formula, sizes, self._nesting.bounds, self._limits)
        return self._resized[dim, size]

    def storage_time(self, temporaries: Iterable[Value]) -> float:
        return math.fsum(storage_time(self.sizes.bytes(value), self.largest) for value in temporaries)

    def sketch(
        self,
        roots: Sequence[Value],
        stored: Collection[Value],
        inlined: Collection[Value] = (),
        added: frozenset[Value] = frozenset(),
    ) -> Sketch:
        """It loads the stored values, but for its own roots and those in `inlined`."""
        values, loads, pending = set(roots), set(), list(roots)
        while pending:
            for source in node_of(pending.pop()).inputs:
                if source not in values:
                    values.add(source)
                    if source in stored and source not in inlined:
                        loads.add(source)
                    else:
                        pending.append(source)
        key = tuple(roots), frozenset(loads), added
        if key not in self._known:
            options = self._options(roots, loads, added)
            time, roles = min(options, default=(math.inf, None), key=lambda option: option[0])
            self._known[key] = Sketch(*key[:2], frozenset(values), roles, time, added)
        return self._known[key]

    def _options(
        self, roots: Sequence[Value], loads: set[Value], added: frozenset[Value]
    ) -> Iterator[tuple[float, Roles]]:
        values, pending = set(), [value for root in roots for value in written_values(root)]
        while pending:
            if (value := pending.pop()) not in values:
                values.add(value)
                pending += inputs_of(value, loads)
        nodes = list(dict.fromkeys(node_of(value) for value in sorted(values - loads, key=self.order.__getitem__)))
        anchors = [node for node in nodes if is_anchor(node) and not (node.op == "lookup" and node.inputs[0] in loads)]
        is_alone = len(roots) == 1 and not (anchors and roots[0].made_by("dot"))
        if not all(_can_be_inlined(node, roots) for node in anchors) or (not is_alone and any(map(_is_placed, roots))):
            return
        if added and any(not added.isdisjoint(node.inputs) for node in nodes):  # a workgroup has only its part
            return
        kernel = _Kernel(roots, values, anchors, added, self.sizes, self._limits, self.depths)
        for whole, walk in kernel.choices():
            roles = kernel.roles(whole, walk)
            if roots[1:] and not self.sizes.count(roles.grid):  # no workgroup would write those without the empty dim
                continue
            if not kernel.spread.issubset(roles.grid):
                continue
            try:
                top = Nester(roles.grid, roles.loops, loads, self._nesting).nest(roots)
            except Infeasible:
                continue
            if kernel.carried_fit(top, whole):
                # Of equal kernels: a whole dim's size is compiled in, but a grid dim's tile may come out smaller.
                bias = 1 + _TIE * (len(whole - kernel.free) - len(whole & kernel.free))
                bounds, shared_row = self._nesting.bounds, self._limits.shared_row
                yield bias * kernel_time(top, roles, whole, loads, self._extents, self.sizes, bounds, shared_row), roles


def _is_placed(value: Value) -> bool:
    """Whether its write computes where each element goes. It then needs a grid of its own."""
    return value.made_by("scatter", "dot") is not None


def _can_be_inlined(node: Node, roots: Sequence[Value]) -> bool:
    if node.op == "lookup":
        return len(node.inputs) == 2
    return node.op not in ALWAYS_STORED or list(roots) == node.results


class _Kernel:
    def __init__(
        self,
        roots: Sequence[Value],
        values: set[Value],
        anchors: list[Node],
        added: frozenset[Value],
        sizes: Sizes,
        limits: Limits,
        depths: dict[str, float],
    ) -> None:
        self.values, self.anchors, self.sizes, self.limits = values, anchors, sizes, limits
        self.depths, self.dot = depths, roots[0].made_by("dot")
        self.products = [node for node in anchors if node.op == "mma"]
        self.dims = leaders(values)
        self.free = leaders(value for root in roots for value in written_values(root))
        self.folded = {dim for node in anchors if (dim := folded_dim(node)) and node.results[0] not in added}
        self.spread = {dim for value in added if (dim := folded_dim(node_of(value)))}
        self.shapes = {value.dims for value in values}

    def choices(self) -> Iterator[tuple[frozenset[str], Walk | None]]:
        """The dims to hold whole: all that are worth it and fit, and that without each in turn."""
        for walk in (None, *self._walks()):
            walked = {walk.dim} if walk else set()
            wrapped = self._wrapped() - walked
            needed = {dim for node in self.anchors for dim in dims_needed_whole(node)} - walked
            needed |= dims_needed_whole(self.dot) if self.dot else set()
            needed |= self.dims - self.free - self.folded - walked
            needed |= wrapped if not self.products and self._fit(needed | wrapped, walk) else set()
            whole = set(needed)
            for dim in sorted(self._worth_holding() - needed - walked, key=lambda dim: (self.sizes[dim], dim)):
                if self._fit(whole | {dim}, walk) and self._leaves_runs(whole | {dim}):
                    whole.add(dim)
            is_last_resort = [node.op != "lookup" for node in self.anchors] in ([], [True]) and not any(self._walks())
            if self._fit(whole, walk) or is_last_resort:
                fewer = [needed, *(whole - {dim} for dim in sorted(whole - needed)), whole]
                yield from ((each, walk) for each in dict.fromkeys(map(frozenset, fewer)))

    def _leaves_runs(self, whole: set[str]) -> bool:
        """Whether a tile still has room for a run along the contiguous axis."""
        least = min(self.depths.get(dim, math.inf) for dim in self.dims)
        holds_run = any(self.depths.get(dim, least) == least for dim in whole)
        room = self.limits.row // _SHORTEST_RUN
        return bool(self.products) or holds_run or all(self._held(dims, whole) <= room for dims in self.shapes)

    def _walks(self) -> Iterator[Walk]:
        """Beside MMAs, a scan takes one position a step. Without any, it takes many."""
        for dim in sorted({node[DIM] for node in self.anchors if node.op in SCANS}):
            along = [node for node in self.anchors if dim in crossed_dims(node)]
            directions = {REVERSE in node for node in along if node.op in SCANS}
            others = [node for node in along if node.op not in SCANS]
            is_divided = any(undivided(each) == undivided(dim) != each for dims in self.shapes for each in dims)
            if len(directions) > 1 or is_divided:
                continue
            if self.products and all(node.op == "reduce" or scan_before(node) in along for node in others):
                yield Walk(dim, 1, *directions)
            elif not others and not self.products and self.sizes[dim] > self._step_width(dim):
                yield Walk(dim, self._step_width(dim), *directions)

    def _step_width(self, dim: str) -> int:
        """Along the contiguous axis, a step takes a long run. Along any other, it leaves room for that one."""
        is_contiguous = all(self.depths.get(each, 0) >= self.depths.get(dim, 0) for each in self.dims)
        return max(self.limits.row // (8 if is_contiguous else 256), 2)

    def _worth_holding(self) -> set[str]:
        """Whole, a dim saves a pass, an inner loop, or work that each of its tiles would repeat."""
        worth = self.free & self.folded
        for node in self.anchors:
            own, dim = leaders([*node.inputs, *node.results]), folded_dim(node)
            worth |= self.free - own
            if dim and (
                leaders(node.results) & self.folded or sum(folded_dim(each) == dim for each in self.anchors) > 1
            ):
                worth.add(dim)
        # A loop carries a scan only if it is the innermost, so a sum of the states needs its own dim whole.
        worth |= self.folded & leaders(value for node in self.anchors if node.op in SCANS for value in node.results)
        batches = set()
        for node in self.products:
            batches |= leaders(node.inputs) - set(matrix_dims(node, self.sizes, ()))
        return worth - batches - self.spread

    def _wrapped(self) -> set[str]:
        """The short dims that positions wrap round. Only a size that is compiled in lets a read at those be wide."""
        wraps = (node.inputs[1] for value in self.values if (node := value.made_by("mod")) and value.dims)
        dims = (node[DIM] for value in backward_slice(wraps) if (node := value.made_by("size")))
        return {dim for dim in dims if dim in self.free and self.sizes[dim] <= self.limits.side}

    def _held(self, dims: Sequence[str], whole: Collection[str]) -> int:
        return self.sizes.count(dim for dim in dims if undivided(dim) in whole)

    def _fit(self, whole: Collection[str], walk: Walk | None) -> bool:
        if not self.products:
            # A scan that is held whole along a strided axis would leave no room for the contiguous one.
            long = (node[DIM] for node in self.anchors if node.op in SCANS and node[DIM] in whole)
            if walk is None and any(self.sizes[dim] > 8 * self._step_width(dim) for dim in long):
                return False
            room = self.limits.row // (walk.width if walk else 1)
            return all(self._held(dims, whole) <= room for dims in self.shapes)
        for node in self.products:
            sides = matrix_dims(node, self.sizes, whole, [walk.dim] if walk else [])
            alike = sum(each.result.dims == node.result.dims for each in self.products)
            is_tall = not set(whole).issuperset(leaders(node.results).intersection(sides))
            if is_tall and alike > 1 and alike * self._held(node.result.dims, whole) * _ROWS > self.limits.tile:
                return False  # such results meet element by element, so registers hold them all at once
            for value in (*node.inputs, node.result):
                has_rows = any(dim in sides and dim not in whole for dim in leaders([value]))
                if self._held(value.dims, whole) > (self.limits.side if has_rows else self.limits.tile // 2):
                    return False
        return all(self._held(dims, whole) <= self.limits.tile // 2 for dims in self.shapes)

    def carried_fit(self, top: Scope, whole: Collection[str]) -> bool:
        for each in (each for scope in top.walk() for each in scope.passes):
            widths = [
                self._held(node.result.dims, whole)
                for node in each.reductions
                if node.op == "mma" and node not in each.joined
            ]
            if each.added and sum(widths) * _ROWS_OF_A_PART > self.limits.tile:
                return False
            if len(widths) > 1 and sum(widths) * _ROWS > self.limits.tile:
                return False
        return True

    def roles(self, whole: Collection[str], walk: Walk | None) -> Roles:
        tiled = sorted(self.dims - set(whole), key=lambda dim: (-self.depths.get(dim, math.inf), dim))
        stepped = [walk.dim] if walk and walk.width == 1 else []
        sides = [matrix_dims(node, self.sizes, whole, stepped) for node in self.products]
        kept = {dim for dims in sides for dim in dims}
        kept |= {undivided(node[DIM]) for node in self.anchors if GROUP in node}
        kept |= {undivided(dim) for dims in self.shapes for dim in dims if undivided(dim) != dim}
        batches = leaders(value for node, dims in zip(self.products, sides) if len(dims) == 3 for value in node.inputs)
        if self.dot:
            batches, kept = set(tiled), {max(self.dot.result.dims, key=self.sizes.__getitem__)}
        units = frozenset(batches - kept | set(stepped)).intersection(tiled)
        tiled.sort(key=lambda dim: dim not in units)
        loops = tuple(dim for dim in tiled if dim in self.folded or (walk and dim == walk.dim))
        return Roles(tuple(dim for dim in tiled if dim not in loops), loops, units, walk)
