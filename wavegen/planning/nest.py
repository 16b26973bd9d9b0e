"""The loops of one kernel: which passes it makes over its loop dims, and what each computes.

Each value is computed in the outermost place where all its loop dims are open. Reductions along one dim share a *pass*,
unless one needs the other's result. A sum that needs only a maximum may still share that one's pass: see
`algebra/rescaling.py`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from wavegen.algebra.bounds import Bounds
from wavegen.algebra.rescaling import Rescaling, find_rescaling, summed_operands
from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import DIM, GROUP, KIND
from wavegen.ir.divided import undivided

from .nodes import SCANS, folded_dim, node_of

Needs = Mapping[Value, Sequence[Value]]


class Infeasible(Exception):
    """One kernel cannot compute these values."""


@dataclass
class Scope:
    """A kernel's own block, or the body of one pass."""

    open: tuple[str, ...]
    values: list[Value] = field(default_factory=list)  # that it computes, the results of its passes among them
    imports: list[Value] = field(default_factory=list)  # that it takes from the scopes around it
    writes: list[Value] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    scans: dict[Node, None] = field(default_factory=dict)  # along its own loop, which carries their states

    def walk(self) -> Iterator[Scope]:
        yield self
        for each in self.passes:
            yield from each.body.walk()


@dataclass
class Pass:
    dim: str
    body: Scope
    reductions: list[Node] = field(default_factory=list)  # a peak comes before the sums that it rescales
    rescaled: dict[Node, Rescaling] = field(default_factory=dict)
    joined: dict[Node, Node] = field(default_factory=dict)  # the MMAs that go on in an earlier one's accumulator
    writes: list[Value] = field(default_factory=list)  # here, or in a pass inside
    added: list[Value] = field(default_factory=list)  # those of them that are sums along a grid dim

    def carriers(self) -> list[Node]:
        return [*(node for node in self.reductions if node not in self.joined), *self.body.scans]


@dataclass(frozen=True)
class Nesting:
    """What a formula's reductions may share, if they come to lie in one pass."""

    bounds: Bounds
    rescalings: dict[Node, Rescaling]
    partners: dict[Node, Node]  # of the MMAs that are only added to each other, and so can share an accumulator

    @staticmethod
    def of(graph: Graph, bounds: Bounds) -> Nesting:
        nesting, users, peaks = Nesting(bounds, {}, {}), graph.users(), dict[str, list[Value]]()
        for node in graph.body.nodes:
            if GROUP in node:
                continue
            if node.op == "reduce" and node[KIND] in ("max", "min") and node.result.dtype.is_float:
                peaks.setdefault(node[DIM], []).append(node.result)
            elif summed_operands(node) and (rescaling := find_rescaling(node, peaks.get(node[DIM], ()), bounds)):
                nesting.rescalings[node] = rescaling
            elif node.op == "add" and all(
                each.made_by("mma") and each.type == node.result.type and users[each] == [node] for each in node.inputs
            ):
                first, second = map(node_of, node.inputs)
                is_inner = not {first.result, second.result} & set(graph.body.results)
                nesting.partners.update({first: second, second: first} if is_inner else {})
        return nesting


def weight_needs(rescaling: Rescaling) -> dict[Value, Sequence[Value]]:
    """Under a running peak, a weight needs only x and its rates."""
    x = node_of(rescaling.peak).inputs[0]
    return {weight.value: [x, *(rate for _, rate in weight.rates)] for weight in rescaling.weights}


def inputs_of(value: Value, loaded: Collection[Value]) -> Sequence[Value]:
    """What a kernel computes it from, where the loaded values come from memory."""
    node = node_of(value)
    if value in loaded:
        return ()
    return node.inputs[1:] if node.op == "lookup" and node.inputs[0] in loaded else node.inputs


def written_values(root: Value) -> Sequence[Value]:
    node = node_of(root)
    return node.inputs if node.op in ("scatter", "dot") else [root]


class Nester:
    def __init__(self, grid: Sequence[str], loops: Sequence[str], loaded: Collection[Value], nesting: Nesting) -> None:
        self._grid, self._loops, self._loaded, self._nesting = grid, loops, loaded, nesting
        self._looped: dict[Value, frozenset[str]] = {}

    def nest(self, roots: Sequence[Value]) -> Scope:
        scope = Scope(())
        self._fill(scope, [], roots, {})
        return scope

    def _loop_dims(self, value: Value) -> frozenset[str]:
        if (dims := self._looped.get(value)) is None:
            dims = self._looped[value] = frozenset(map(undivided, value.dims)).intersection(self._loops)
        return dims

    def _needs(self, value: Value, instead: Needs) -> Sequence[Value]:
        return instead.get(value) or inputs_of(value, self._loaded)

    def _frontier(self, values: Sequence[Value], open: Sequence[str], instead: Needs) -> list[Value]:
        """The values outside a further loop that these need."""
        pending, seen, found = list(values), set(values), []
        while pending:
            if self._loop_dims(value := pending.pop()).issubset(open):
                found.append(value)
                continue
            new = [source for source in self._needs(value, instead) if source not in seen]
            seen.update(new)
            pending += new
        return found

    def _fill(self, scope: Scope, wanted: Sequence[Value], roots: Sequence[Value], instead: Needs) -> None:
        ready: dict[Value, int] = {}  # after which pass
        places: dict[Node, int] = {}

        def is_imported(value: Value) -> bool:
            return bool(scope.open) and scope.open[-1] not in self._loop_dims(value)

        def loop_of(value: Value) -> str | None:
            dim = None if value in self._loaded else folded_dim(node_of(value))
            return dim if dim in self._loops else None

        def sources(value: Value) -> Sequence[Value]:
            if is_imported(value):
                return ()
            needs = self._needs(value, instead)
            return self._frontier(needs, scope.open, instead) if loop_of(value) else needs

        def after(values: Sequence[Value]) -> int:
            return max((derive(value, sources, place, ready) for value in values), default=-1)

        def pass_along(dim: str, earliest: int) -> int:
            if dim in scope.open:
                raise Infeasible
            for at, each in enumerate(scope.passes):
                if at >= earliest and each.dim == dim:
                    return at
            scope.passes.append(Pass(dim, Scope((*scope.open, dim))))
            return len(scope.passes) - 1

        def shared_pass(node: Node) -> int | None:
            rescaling = self._nesting.rescalings.get(node)
            at = places.get(node_of(rescaling.peak)) if rescaling else None
            if rescaling is None or at is None or any(part in self._loaded for part in rescaling.parts):
                return None
            if after(self._frontier(node.inputs, scope.open, {**instead, **weight_needs(rescaling)})) >= at:
                return None
            scope.passes[at].rescaled[node] = rescaling
            return at

        def place(value: Value, needed: list[int]) -> int:
            latest, node = max(needed, default=-1), node_of(value)
            if is_imported(value):
                scope.imports.append(value)
                return -1
            scope.values.append(value)
            if node.op in SCANS and node[DIM] in self._loops and value not in self._loaded:
                if node[DIM] != scope.open[-1]:
                    raise Infeasible
                scope.scans[node] = None
            if not (dim := loop_of(value)):
                return latest
            if node not in places:
                shared = shared_pass(node)
                places[node] = pass_along(dim, latest + 1) if shared is None else shared
                scope.passes[places[node]].reductions.append(node)
            return max(latest, places[node])

        after(wanted)
        for root in roots:
            values = written_values(root)
            closed = [
                dim
                for dim in self._loops
                if dim not in scope.open and any(dim in map(undivided, each.dims) for each in values)
            ]
            if closed:
                at = pass_along(closed[0], after(self._frontier(values, scope.open, instead)) + 1)
                scope.passes[at].writes.append(root)
                if folded_dim(node_of(root)) in self._grid:
                    scope.passes[at].added.append(root)
            else:
                after(values)
                scope.writes.append(root)
        for each in scope.passes:
            plain = [node for node in each.reductions if node not in each.rescaled]
            partners = ((node, self._nesting.partners.get(node), plain[:at]) for at, node in enumerate(plain))
            each.joined = {node: partner for node, partner, earlier in partners if partner and partner in earlier}
            weights = {value: needs for found in each.rescaled.values() for value, needs in weight_needs(found).items()}
            operands = [operand for node in each.reductions for operand in node.inputs]
            self._fill(each.body, operands, each.writes, weights)
            after(each.body.imports)
