"""From the language to tiles: positions, loop ranges, and the rule for invalid positions as explicit masks."""

from __future__ import annotations

from dataclasses import replace

from wavegen.ir import Graph, Node, Tile, Value, i32
from wavegen.ir.opcodes import ELEMENTWISE
from wavegen.job import Job

from .access import clipped_dims, find_access, repeated_axes
from .atomics import addend
from .control import Control
from .positions import Term, unbroadcast


def make_explicit(graph: Graph, job: Job) -> Graph:
    return _Explicit(job).run(graph, "tile")


def _is_zero_past_end(value: Value, dim: str, job: Job) -> bool:
    seen, pending = set(), [(value, dim)]
    while pending:
        value, dim = pending.pop()
        if (value, dim) in seen:
            continue
        seen.add((value, dim))
        node = value.node
        if node is None or dim not in value.dims:
            return False
        if node.op in ("cast", "neg", "abs", "add", "sub", "mul", "rename"):
            old = {new: old for old, new in node.attrs.get("names", ())}.get(dim, dim)
            pending += [(source, old) for source in node.inputs]
        elif node.op != "read" or dim not in clipped_dims(node, job):
            return False
    return True


class _Explicit(Control):
    def default(self, node: Node) -> list[Value]:
        builder, inputs, tile = self.builder, self.all(node.inputs), self.job.shaped(node.result.tile)
        if node.op not in ELEMENTWISE or not inputs:
            return [builder.emit(node.op, inputs, tile, **node.attrs)]
        # Broadcast last, so that what is the same along a dim is computed once.
        inputs = list(map(unbroadcast, inputs))
        return [builder.broadcast(builder.emit(node.op, inputs, builder.joined_type(inputs).of(tile.dtype)), tile)]

    def on_size(self, node: Node) -> Value:
        return self.size(node.attrs["dim"])

    def on_index(self, node: Node) -> Value:
        dim = node.attrs["dim"]
        if not node.result.dims:
            return self.origin(dim)
        iota = self.builder.emit("iota", [], self.job.shaped(Tile(i32, (dim,))), dim=dim)
        return self.builder.add(self.builder.cast(iota, self.index_type.dtype), self.origin(dim))

    # Validity.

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

    def _gathered_where_valid(self, value: Value, terms: list[Term]) -> Value | None:
        """A gather gives 0 where its position is out of range. So masked, it is still a read, and can be staged."""
        read, dims = value.made_by("read"), {dim for term in terms for dim in term.dims}
        if not terms or read is None or (access := read.attrs["access"]).tensor in self.job.written:
            return None
        for number, (axis, base) in enumerate(zip(access.axes, read.inputs)):
            if axis.walk is None and dims <= set(base.dims):
                bases = list(read.inputs)
                bases[number] = self.builder.select(self.builder.all([term.valid for term in terms]), base, -1)
                return self.builder.emit("read", bases, value.type, access=access)
        return None

    def on_mma(self, node: Node) -> Value:
        dim, operands = node.attrs["dim"], []
        for factor in node.inputs[:2]:
            if factor.made_by("decompress"):  # zero past the end, and left alone by conditions
                operands.append(self[factor])
                continue
            terms = [term for term in self._terms_along(dim) if set(term.dims) <= set(factor.dims)]
            terms = self._zeroing_terms(factor, dim, terms)
            operands.append(self._gathered_where_valid(self[factor], terms) or self.masked(self[factor], terms, 0))
        tile = self.job.shaped(node.result.tile)
        accumulator = [self.builder.broadcast(self[value], tile) for value in node.inputs[2:]]
        return self.builder.emit("mma", [*operands, *accumulator], tile, **node.attrs)

    def on_decompress(self, node: Node) -> Value:
        parts = [
            self.masked(self[part], self._zeroing_terms(part, dim, []), 0)
            for part in node.inputs
            for dim in set(part.dims) - set(node.result.dims)
        ]
        return self.builder.emit("decompress", parts, self.job.shaped(node.result.tile), **node.attrs)

    # Memory.

    def on_read(self, node: Node) -> Value:
        access, bases = find_access(self, node.attrs["tensor"], node.inputs)
        axes, repeated = list(access.axes), repeated_axes(node, self.job)
        for number in repeated:
            axes[number], bases[number] = replace(axes[number], walk=None, checked=False), self.builder.constant(0)
        dims = {
            dim for number, coordinate in enumerate(node.inputs) if number not in repeated for dim in coordinate.dims
        }
        tile = self.job.shaped(Tile(node.result.dtype, tuple(dims)))
        read = self.builder.emit("read", bases, tile, access=replace(access, axes=tuple(axes)))
        return self.builder.broadcast(read, self.job.shaped(node.result.tile))

    def on_write(self, node: Node) -> None:
        value, *coordinates = node.inputs
        dims = sorted({dim for coordinate in coordinates for dim in coordinate.dims})
        access, _ = find_access(self, node.attrs["tensor"], coordinates)
        # A plain axis' own range check drops what lies past the end.
        clipped = {axis.walk for axis in access.axes if axis.plain}
        tails = [term for dim in dims if dim not in clipped for term in self.tail(dim)]
        terms = [term for term in self.terms if set(term.dims) <= set(dims)]
        tile, conditions = addend(self, node, self.terms) if node.attrs.get("add") else (self[value], [])
        valid = self.builder.all([*(term.valid for term in (*terms, *tails)), *conditions])
        access, bases = find_access(self, node.attrs["tensor"], coordinates, valid.dims)
        attrs = {name: attr for name, attr in node.attrs.items() if name != "tensor"}
        self.builder.node("write", [self.masked(tile, [], 0, dims), valid, *bases], access=access, **attrs)

    def on_partial(self, node: Node) -> Value:
        return self[node.inputs[0]]

    def on_print(self, node: Node) -> None:
        value, valid, *positions = self.all(node.inputs)
        valid = self.builder.all([valid, *(term.valid for dim in value.dims for term in self.tail(dim))])
        dims = tuple(index.attrs["dim"] for position in node.inputs[2:] if (index := position.made_by("index")))
        self.builder.node("print", [value, valid, *positions], dims=dims)
