"""From the language to tiles: positions, loop ranges, and the rule for invalid positions as explicit masks."""

from __future__ import annotations

import functools
from dataclasses import replace

from wavegen.ir import Block, Graph, Node, Tile, Value, f8e8m0, i32
from wavegen.ir.analysis import derive, summed_both_ways
from wavegen.ir.attributes import ATOMIC, DIM, GROUP, KIND, NAMES, TENSOR
from wavegen.ir.opcodes import ELEMENTWISE
from wavegen.job import Job

from .access import ACCESS, Axis, clipped_dims, find_access, repeated_axes, unclipped_tails
from .atomics import addend, goes_singly
from .combining import Combining
from .diagonals import on_diagonal
from .packed import with_packed_width
from .positions import Term, scalar_bounds, unbroadcast
from .runs import RunFinder
from .takes import make_take


def make_explicit(graph: Graph, job: Job) -> Graph:
    return _Explicit(graph, job).run(graph, "tile")


def _keeps_zero(value: Value) -> list[Value]:
    """The inputs of an op that gives 0 where they all are."""
    node = value.made_by("cast", "neg", "abs", "add", "sub", "mul", "rename")
    return node.inputs if node else []


class _Explicit(Combining):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__(job)
        self.contracted = {  # the tensors whose tiles are MMAs' operands as they stand, with the dims summed over
            (job.storage(read[TENSOR]), node[DIM])
            for node in graph.walk()
            if node.op == "mma"
            for factor in node.inputs[:2]
            if (read := factor.made_by("read"))
        }
        self.summed_both_ways = {factor.dims for factor in summed_both_ways(graph.walk())}
        self.guarded_reads: dict[tuple[Value, Value, Block], Value] = {}
        self.find_run = RunFinder(job, self.sums)
        self.partial_dims: dict[Value, set[str]] = {}
        self.zero_past_end: dict[Value, set[str]] = {}  # the dims past whose end each value is 0

    def default(self, node: Node) -> list[Value]:
        builder, inputs, tile = self.builder, self.all(node.inputs), self.job.shaped(node.result.tile)
        if node.op not in ELEMENTWISE or not inputs:
            return [builder.emit(node.op, inputs, tile, **node.attrs)]
        # Broadcast last, so that what is the same along a dim is computed once.
        inputs = list(map(unbroadcast, inputs))
        return [builder.broadcast(builder.emit(node.op, inputs, builder.joined_type(inputs).of(tile.dtype)), tile)]

    def on_size(self, node: Node) -> Value:
        return self.size(node[DIM])

    def on_index(self, node: Node) -> Value:
        dim = node[DIM]
        if not node.result.dims:
            return self.origin(dim)
        return self.builder.add(self.builder.cast(self._iota(dim), self.index_type.dtype), self.origin(dim))

    def _iota(self, dim: str) -> Value:
        return self.builder.emit("iota", [], self.job.shaped(Tile(i32, (dim,))), dim=dim)

    def on_take(self, node: Node) -> Value:
        return make_take(self, node)

    # Validity.

    def _terms_along(self, dim: str) -> list[Term]:
        return [term for term in self.terms if dim in term.dims]

    def _with_tail(self, dim: str, terms: list[Term]) -> list[Term]:
        return terms if any(term.covers_tail == dim for term in terms) else [*self.tail(dim), *terms]

    def _zero_dims(self, value: Value, of_inputs: list[set[str]]) -> set[str]:
        if value.dtype == f8e8m0:  # which has no 0
            return set()
        if read := value.made_by("read"):
            return set(value.dims) & clipped_dims(read, self.job)
        if not (value.node and of_inputs):
            return set()
        names = dict(value.node.get(NAMES, ()))
        return {names.get(dim, dim) for dim in set.intersection(*of_inputs)}

    def _zeroing_terms(self, value: Value, dim: str, terms: list[Term]) -> list[Term]:
        is_zero = not terms and dim in derive(value, _keeps_zero, self._zero_dims, self.zero_past_end)
        return terms if is_zero else self._with_tail(dim, terms)

    def on_reduce(self, node: Node) -> Value:
        kind, dim, value = node[KIND], node[DIM], node.inputs[0]
        terms = self._terms_along(dim)
        terms = self._zeroing_terms(value, dim, terms) if kind == "add" else self._with_tail(dim, terms)
        return self.reduce(kind, self[value], dim, terms, self.all(node.inputs[1:]), node.get(GROUP, 0))

    def _read_where_valid(self, value: Value, terms: list[Term], is_cast: bool = False) -> Value | None:
        """A gather gives 0 where its position is out of range. So masked, it is still a read, and can be staged."""
        if (cast := value.made_by("cast")) and f8e8m0 not in (value.dtype, cast.inputs[0].dtype):  # which has no 0
            source = self._read_where_valid(cast.inputs[0], terms, is_cast=True)
            return source and self.builder.emit("cast", [source], value.type, **cast.attrs)
        read, dims = value.made_by("read"), {dim for term in terms for dim in term.dims}
        if not terms or read is None or (access := read[ACCESS]).tensor in self.job.written:
            return None
        builder, axes, bases, run = self.builder, list(access.axes), list(read.inputs), access.run
        valid = builder.all([term.valid for term in terms])
        number = next((n for n, axis in enumerate(axes) if axis.walk is None and dims <= set(bases[n].dims)), None)
        if number is None:  # rows that lie together become a gather, where that is still loaded ahead
            if is_cast or not (run and dims == {run.dim} and scalar_bounds(valid) and self.job.target.copy_async):
                return None
            number = run.axis
            axes[number] = Axis(axes[number].dim, None, plain=False, checked=True)
            bases[number] = builder.add(builder.cast(self._iota(run.dim), bases[number].dtype), bases[number])
        if (key := (value, valid, builder.block)) not in self.guarded_reads:
            bases[number] = builder.select(valid, bases[number], -1)
            run = replace(run, guard=number) if run and dims == {run.dim} else None
            access = replace(access, axes=tuple(axes), run=run)
            self.guarded_reads[key] = builder.emit("read", bases, value.type, access=access)
        return self.guarded_reads[key]

    def _zeroed(self, factor: Value, dim: str) -> list[Term]:
        terms = [term for term in self._terms_along(dim) if set(term.dims) <= set(factor.dims)]
        if factor.dims in self.summed_both_ways and not factor.made_by("read", "rename"):
            # No result shows what lies past an end, so one mask with both tails serves all these MMAs.
            return functools.reduce(lambda terms, each: self._with_tail(each, terms), factor.dims, terms)
        return self._zeroing_terms(factor, dim, terms)

    def _as_others_take_it(self, factor: Value) -> Value:
        """Invalid rows may hold anything here. So where another MMA needs zeros in them, one stage serves both."""
        read, traced = self[factor].made_by("read"), self.job.traced
        run = read and read[ACCESS].run
        if not (read and run) or run.dim not in self.steps or run.dim in traced.twins.values():
            return self[factor]
        if (read[ACCESS].tensor, run.dim) not in self.contracted:
            return self[factor]
        terms = self._zeroed(factor, run.dim)
        is_stretch = terms and scalar_bounds(self.builder.all([term.valid for term in terms]))
        return (is_stretch and self._read_where_valid(self[factor], terms)) or self[factor]

    def on_mma(self, node: Node) -> Value:
        dim, operands = node[DIM], []
        for factor in node.inputs[:2]:
            if factor.made_by("decompress"):  # zero past the end, and left alone by conditions
                operands.append(self[factor])
                continue
            if terms := self._zeroed(factor, dim):
                operands.append(self._read_where_valid(self[factor], terms) or self.masked(self[factor], terms, 0))
            else:
                operands.append(self._as_others_take_it(factor))
        tile = self.job.shaped(node.result.tile)
        accumulator = [self.builder.broadcast(self[value], tile) for value in node.inputs[2:]]
        (a, depth), (b, _) = (self.split(operand, dim, node.get(GROUP, 0)) for operand in operands)
        attrs = {name: attr for name, attr in node.attrs.items() if name != GROUP.name} | {"dim": depth}
        return self.builder.emit("mma", [a, b, *accumulator], tile, **attrs)

    def on_decompress(self, node: Node) -> Value:
        parts = [
            self.masked(self[part], self._zeroing_terms(part, dim, []), 0)
            for part in node.inputs
            for dim in set(part.dims) - set(node.result.dims)
        ]
        return self.builder.emit("decompress", parts, self.job.shaped(node.result.tile), **node.attrs)

    # Memory.

    def on_read(self, node: Node) -> Value:
        access, bases = find_access(self, node[TENSOR], node.inputs)
        access = with_packed_width(access, self.job)
        axes, repeated = list(access.axes), repeated_axes(node, self.job)
        for number in repeated:
            axes[number], bases[number] = replace(axes[number], walk=None, checked=False), self.builder.constant(0)
        dims = {
            dim for number, coordinate in enumerate(node.inputs) if number not in repeated for dim in coordinate.dims
        }
        tile = self.job.shaped(Tile(node.result.dtype, tuple(dims)))
        run = self.find_run(node, access) if len(dims) == 2 else None
        read = self.builder.emit("read", bases, tile, access=replace(access, axes=tuple(axes), run=run))
        return self.builder.broadcast(read, self.job.shaped(node.result.tile))

    def on_write(self, node: Node) -> list[Value]:
        guarded = {dim for term in self.terms for dim in term.dims}
        tile, coordinates = on_diagonal(self, node, guarded) or (self[node.inputs[0]], node.inputs[1:])
        dims = sorted({dim for coordinate in coordinates for dim in coordinate.dims})
        access, _ = find_access(self, node[TENSOR], coordinates)
        tails = unclipped_tails(self, dims, [access])
        terms = [term for term in self.terms if set(term.dims) <= set(dims)]
        tile, conditions = addend(self, node, self.terms, self.partial_dims) if node.get(ATOMIC) else (tile, [])
        valid = self.builder.all([*(term.valid for term in (*terms, *tails)), *conditions])
        access, bases = find_access(self, node[TENSOR], coordinates, valid.dims)
        attrs = {name: attr for name, attr in node.attrs.items() if name != "tensor"}
        access = replace(access, width=1, whole_vectors=False) if goes_singly(node) else access
        tile = self.masked(tile, [], 0, dims)
        types = [tile.type] * len(node.results)
        return self.builder.node("write", [tile, valid, *bases], types, access=access, **attrs).results

    def on_partial(self, node: Node) -> Value:
        return self[node.inputs[0]]

    def on_print(self, node: Node) -> None:
        value, valid, *positions = self.all(node.inputs)
        valid = self.builder.all([valid, *(term.valid for dim in value.dims for term in self.tail(dim))])
        dims = tuple(index[DIM] for position in node.inputs[2:] if (index := position.made_by("index")))
        self.builder.node("print", [value, valid, *positions], dims=dims)
