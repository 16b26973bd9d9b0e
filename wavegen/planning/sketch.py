"""The best single kernel for some values: which dims it holds whole, spreads over its grid, or walks in loops."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from wavegen.algebra.bounds import Bounds
from wavegen.formula.formula import Formula, Sizes
from wavegen.ir import Node, Value
from wavegen.ir.attributes import DIM, GROUP, TENSOR
from wavegen.ir.divided import undivided

from .costs import Roles, kernel_time, matrix_dims
from .nest import Infeasible, Nester, Scope, inputs_of, rescalings, written_values
from .nodes import ALWAYS_STORED, dims_needed_whole, folded_dim, is_anchor, leaders, node_of


@dataclass(frozen=True)
class Limits:
    """What a workgroup can hold, in elements."""

    row: int = 16384  # along the whole dims of one value, in a kernel without MMAs
    side: int = 576  # the same beside an MMA's rows
    tile: int = 64 * 512  # of all the accumulators of a loop, or of a matrix that is whole

    def halved(self) -> Limits:
        return Limits(self.row // 2, self.side // 2, self.tile // 2)


_ROWS = 64  # that an MMA's result has at least
_TIE = 1e-6


@dataclass(frozen=True)
class Sketch:
    roots: tuple[Value, ...]
    loads: frozenset[Value]  # the stored values that it takes from memory
    values: frozenset[Value]  # all that it computes or loads
    roles: Roles | None  # None if no kernel will do
    time: float


class Sketcher:
    def __init__(self, formula: Formula, sizes: Sizes, bounds: Bounds, limits: Limits) -> None:
        self.sizes, self._limits = sizes, limits
        self._rescalings = rescalings(formula.graph, bounds)
        nodes = formula.graph.body.nodes
        self.order = {value: at for at, node in enumerate(nodes) for value in node.results}
        self._extents = {node.result: sizes.bytes(formula.tensors[node[TENSOR]]) for node in nodes if node.op == "read"}
        self.depths = _depths(formula)
        self._known: dict[tuple[tuple[Value, ...], frozenset[Value]], Sketch] = {}

    def sketch(self, roots: Sequence[Value], stored: Collection[Value], inlined: Collection[Value] = ()) -> Sketch:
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
        key = tuple(roots), frozenset(loads)
        if key not in self._known:
            time, roles = min(self._options(roots, loads), default=(math.inf, None), key=lambda option: option[0])
            self._known[key] = Sketch(*key, frozenset(values), roles, time)
        return self._known[key]

    def _options(self, roots: Sequence[Value], loads: set[Value]) -> Iterator[tuple[float, Roles]]:
        values, pending = set(), [value for root in roots for value in written_values(root)]
        while pending:
            if (value := pending.pop()) not in values:
                values.add(value)
                pending += inputs_of(value, loads)
        nodes = list(dict.fromkeys(node_of(value) for value in sorted(values - loads, key=self.order.__getitem__)))
        anchors = [node for node in nodes if is_anchor(node) and not (node.op == "lookup" and node.inputs[0] in loads)]
        if not all(map(_can_be_inlined, anchors, [roots] * len(anchors))) or (roots[1:] and any(map(_scatter, roots))):
            return
        kernel = _Kernel(roots, values, anchors, self.sizes, self._limits)
        for whole in kernel.choices_of_whole():
            roles = kernel.roles(whole, self.depths)
            try:
                top = Nester(roles.loops, loads, self._rescalings).nest(roots)
            except Infeasible:
                continue
            if kernel.carried_fit(top, whole):
                # Of equal kernels: a whole dim's size is compiled in, but a grid dim's tile may come out smaller.
                bias = 1 + _TIE * (len(whole - kernel.free) - len(whole & kernel.free))
                yield bias * kernel_time(top, roles, whole, loads, self._extents, self.sizes), roles


def _scatter(value: Value) -> Node | None:
    return value.made_by("scatter")


def _can_be_inlined(node: Node, roots: Sequence[Value]) -> bool:
    if node.op == "lookup":
        return len(node.inputs) == 2
    return node.op not in ALWAYS_STORED or list(roots) == node.results


def _depths(formula: Formula) -> dict[str, float]:
    """How far from the last axis each dim lies in the formula's tensors, on average."""
    found: dict[str, list[int]] = {}
    for tensor in (*formula.tensors.values(), *formula.results):
        for depth, dim in enumerate(reversed(tensor.dims)) if len(tensor.dims) > 1 else ():
            found.setdefault(undivided(dim), []).append(depth)
    depths = {dim: sum(each) / len(each) for dim, each in found.items()}
    return {twin: depths[root] for twin, root in formula.twins if root in depths} | depths


class _Kernel:
    def __init__(
        self, roots: Sequence[Value], values: set[Value], anchors: list[Node], sizes: Sizes, limits: Limits
    ) -> None:
        self.values, self.anchors, self.sizes, self.limits = values, anchors, sizes, limits
        self.products = [node for node in anchors if node.op == "mma"]
        self.dims = leaders(values)
        self.free = leaders(value for root in roots for value in written_values(root))
        self.folded = {dim for node in anchors if (dim := folded_dim(node))}
        self.shapes = {value.dims for value in values}

    def choices_of_whole(self) -> Iterator[frozenset[str]]:
        """All that are worth holding and fit, and that without each in turn."""
        needed = {dim for node in self.anchors for dim in dims_needed_whole(node)}
        needed |= self.dims - self.free - self.folded
        whole = set(needed)
        for dim in sorted(self._worth_holding() - needed, key=lambda dim: (self.sizes[dim], dim)):
            if self._fit(whole | {dim}):
                whole.add(dim)
        if self._fit(whole) or len(self.anchors) == 1 and self.anchors[0].op != "lookup":
            fewer = [needed, *(whole - {dim} for dim in sorted(whole - needed)), whole]
            yield from dict.fromkeys(map(frozenset, fewer))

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
        batches = set()
        for node in self.products:
            batches |= leaders(node.inputs) - set(matrix_dims(node, self.sizes, ()))
        return worth - batches

    def _held(self, dims: Sequence[str], whole: Collection[str]) -> int:
        return self.sizes.count(dim for dim in dims if undivided(dim) in whole)

    def _fit(self, whole: Collection[str]) -> bool:
        if not self.products:
            return all(self._held(dims, whole) <= self.limits.row for dims in self.shapes)
        for node in self.products:
            sides = matrix_dims(node, self.sizes, whole)
            for value in (*node.inputs, node.result):
                has_rows = any(dim in sides and dim not in whole for dim in leaders([value]))
                if self._held(value.dims, whole) > (self.limits.side if has_rows else self.limits.tile // 2):
                    return False
        return all(self._held(dims, whole) <= self.limits.tile // 2 for dims in self.shapes)

    def carried_fit(self, top: Scope, whole: Collection[str]) -> bool:
        for each in (each for scope in top.walk() for each in scope.passes):
            widths = [self._held(node.result.dims, whole) for node in each.reductions if node.op == "mma"]
            if len(widths) > 1 and sum(widths) * _ROWS > self.limits.tile:
                return False
        return True

    def roles(self, whole: Collection[str], depths: dict[str, float]) -> Roles:
        tiled = sorted(self.dims - set(whole), key=lambda dim: (-depths.get(dim, math.inf), dim))
        sides = [matrix_dims(node, self.sizes, whole) for node in self.products]
        kept = {dim for dims in sides for dim in dims}
        kept |= {undivided(node[DIM]) for node in self.anchors if GROUP in node}
        kept |= {undivided(dim) for dims in self.shapes for dim in dims if undivided(dim) != dim}
        batches = leaders(value for node, dims in zip(self.products, sides) if len(dims) == 3 for value in node.inputs)
        units = frozenset(batches - kept).intersection(tiled)
        tiled.sort(key=lambda dim: dim not in units)
        loops = tuple(dim for dim in tiled if dim in self.folded)
        return Roles(tuple(dim for dim in tiled if dim not in loops), loops, units)
