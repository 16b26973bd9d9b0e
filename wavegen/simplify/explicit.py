"""From the language to tiles: positions, loop ranges, and the rule for invalid positions as explicit masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wavegen.ir import Graph, Node, Tile, Value, boolean, i32
from wavegen.ir.analysis import carried_values, defined_in
from wavegen.job import Job

from .access import find_access
from .positions import Positions, Term
from .ranges import Limit, find_limits, is_loop_constant


def make_explicit(graph: Graph, job: Job) -> Graph:
    return _Explicit(job).run(graph, "tile")


def _is_zero_past_end(value: Value, dim: str, job: Job) -> bool:
    node = value.node
    if node is None or dim not in value.dims:
        return False
    if node.op == "read":
        return any(
            coordinate.made_by("index") and coordinate.dims == (dim,) and job.traced.root(axis) == job.traced.root(dim)
            for axis, coordinate in zip(job.traced.tensors[node.attrs["tensor"]].dims, node.inputs)
        )
    if node.op == "rename":
        old = {new: old for old, new in node.attrs["names"]}.get(dim, dim)
        return _is_zero_past_end(node.inputs[0], old, job)
    keeps_zero = node.op in ("cast", "neg", "abs", "add", "sub", "mul")
    return keeps_zero and all(_is_zero_past_end(source, dim, job) for source in dict.fromkeys(node.inputs))


class _Explicit(Positions):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.terms: list[Term] = []

    def default(self, node: Node) -> list[Value]:
        return [self.builder.emit(node.op, self.all(node.inputs), self.job.shaped(node.result.tile), **node.attrs)]

    def on_size(self, node: Node) -> Value:
        return self.size(node.attrs["dim"])

    def on_index(self, node: Node) -> Value:
        dim = node.attrs["dim"]
        if not node.result.dims:
            return self.origin(dim)
        iota = self.builder.emit("iota", [], self.job.shaped(Tile(i32, (dim,))), dim=dim)
        return self.builder.add(self.builder.cast(iota, self.index_type.dtype), self.origin(dim))

    # Validity.

    def _limit_term(self, limit: Limit, dims: tuple[str, ...], dim: str) -> Term:
        builder, origin = self.builder, self.origin(dim)
        if dim in self.job.traced.units:
            below = builder.apply("lt", origin, limit.threshold)
        else:
            below = self.before(limit.threshold, dim)
        if limit.upper:
            return Term(dims, below, self.reaches(limit.least, dim), covers_tail=dim)
        return Term(dims, builder.negate(below), builder.apply("lt", origin, limit.greatest))

    def _general_term(self, term: Value) -> Term:
        return Term(term.dims, self[term], self.builder.constant(True, boolean))

    def _terms_along(self, dim: str) -> list[Term]:
        return [term for term in self.terms if dim in term.dims]

    def _with_tail(self, dim: str, terms: list[Term]) -> list[Term]:
        return terms if any(term.covers_tail == dim for term in terms) else [*self.tail(dim), *terms]

    def _zeroing_terms(self, value: Value, dim: str, terms: list[Term]) -> list[Term]:
        return terms if not terms and _is_zero_past_end(value, dim, self.job) else self._with_tail(dim, terms)

    def on_reduce(self, node: Node) -> Value:
        kind, dim, value = node.attrs["kind"], node.attrs["dim"], node.inputs[0]
        terms = self._terms_along(dim)
        terms = self._zeroing_terms(value, dim, terms) if kind == "add" else self._with_tail(dim, terms)
        return self.reduce(kind, self[value], dim, terms, self.all(node.inputs[1:]))

    def on_mma(self, node: Node) -> Value:
        dim, operands = node.attrs["dim"], []
        for factor in node.inputs[:2]:
            terms = [term for term in self._terms_along(dim) if set(term.dims) <= set(factor.dims)]
            operands.append(self.masked(self[factor], self._zeroing_terms(factor, dim, terms), 0))
        tile = self.job.shaped(node.result.tile)
        accumulator = [self.builder.broadcast(self[value], tile) for value in node.inputs[2:]]
        return self.builder.emit("mma", [*operands, *accumulator], tile, dim=dim)

    # Memory.

    def on_read(self, node: Node) -> Value:
        access, bases = find_access(self, node.attrs["tensor"], node.inputs)
        return self.builder.emit("read", bases, self.job.shaped(node.result.tile), access=access)

    def on_write(self, node: Node) -> None:
        value, *coordinates = node.inputs
        dims = sorted({dim for coordinate in coordinates for dim in coordinate.dims})
        access, _ = find_access(self, node.attrs["tensor"], coordinates)
        # A plain axis' own range check drops what lies past the end.
        clipped = {axis.walk for axis in access.axes if axis.plain}
        terms = [*self.terms, *(term for dim in dims if dim not in clipped for term in self.tail(dim))]
        valid = self.builder.all([term.valid for term in terms])
        access, bases = find_access(self, node.attrs["tensor"], coordinates, valid.dims)
        self.builder.node("write", [self.masked(self[value], [], 0, dims), valid, *bases], access=access)

    def on_print(self, node: Node) -> None:
        value, valid, *positions = self.all(node.inputs)
        valid = self.builder.all([valid, *(term.valid for dim in value.dims for term in self.tail(dim))])
        dims = tuple(index.attrs["dim"] for position in node.inputs[2:] if (index := position.made_by("index")))
        self.builder.node("print", [value, valid, *positions], dims=dims)

    # Control.

    def _guarded(
        self, scalars: Sequence[Value], terms: Sequence[Term], body: Callable[[], list[Value]], skipped: list[Value]
    ) -> list[Value]:
        outer, self.terms = self.terms, [*self.terms, *terms]
        results = self.builder.branch(self.builder.all(self.all(scalars)), body, lambda: skipped)
        self.terms = outer
        return results

    def on_when(self, node: Node) -> None:
        terms = [self._general_term(term) for term in node.inputs if term.dims]
        self._guarded([term for term in node.inputs if not term.dims], terms, lambda: self.inline(node.blocks[0]), [])

    def on_iterate(self, node: Node) -> list[Value]:
        builder, dim, body = self.builder, node.attrs["dim"], node.blocks[0]
        split = next((place for place, inner in enumerate(body.nodes) if inner.op == "where"), -1)
        conditions, varying = body.nodes[split].inputs if split >= 0 else [], defined_in(node)

        start, stop = builder.constant(0, self.index_type), self.size(dim)
        limits: dict[Value, list[Limit]] = {}
        for term in conditions:
            if is_loop_constant(term, varying):
                stop, limits[term] = builder.select(self[term], stop, 0), []
            elif self.job.allows("ranges") and (found := find_limits(self, term, dim, varying)):
                limits[term], self.attrs["ranges"] = found, True
                for limit in found:
                    if limit.upper:
                        stop = builder.apply("min", stop, limit.greatest)
                    else:
                        start = builder.apply("max", start, limit.least)

        def rest_of_step() -> list[Value]:
            for inner in body.nodes[split + 1 :]:
                self.visit(inner)
            return self.all(body.results)

        def step(number: Value, *carried: Value) -> list[Value]:
            self.steps[dim] = number
            self.bind(carried_values(node), carried)
            for inner in body.nodes[: max(split, 0)]:
                self.visit(inner)
            others = [term for term in conditions if term not in limits]
            # A scalar term that became a limit holds in every step of the range.
            terms = [self._limit_term(each, term.dims, dim) for term in limits if term.dims for each in limits[term]]
            terms += [self._general_term(term) for term in others if term.dims]
            return self._guarded([term for term in others if not term.dims], terms, rest_of_step, list(carried))

        extent = self.job.extents[dim]
        first, last = builder.apply("udiv", start, extent), builder.ceil_div(stop, extent)
        return builder.loop(first, last, 1, self.all(node.inputs), step, dim=dim)
