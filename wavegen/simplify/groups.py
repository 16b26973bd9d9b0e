"""What groups ask of tiles, and what is left of them in a tile that has only one.

A tile *cuts* the groups `K/128` if it is shorter than they are. That is harmless where they are only read and repeated.
Where a tile lies in a single group, values lose that dim: a reduction within groups becomes a plain one, and a scale
for each group becomes a scalar or a column.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from wavegen.ir import DType, Graph, Node, Tile, Value
from wavegen.ir.attributes import ATOMIC, DIM, GROUP, KIND, NAMES
from wavegen.ir.divided import Divided, divided_size, divisor_of, grouped, undivided
from wavegen.ir.folding import identity
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.repeating import RepeatingBuilder
from wavegen.ir.rewrite import Rewriter
from wavegen.ir.source import Signature, Traced
from wavegen.job import Job
from wavegen.ops.promotion import convert

_ONLY_PASS_ON = {*POINTWISE, "read", "repeat", "rename", "partial", "iterate", "where", "when"}
_MMA_SIDE = 16  # elements; the depth is twice that of 8-bit operands, and twice again of sparse ones


def _divided_dims(node: Node) -> set[str]:
    return {dim for value in (*node.inputs, *node.results) for dim in value.dims if isinstance(dim, Divided)}


def held_groups(graph: Graph) -> set[str]:
    return {dim for node in graph.walk() for value in node.results for dim in value.dims if isinstance(dim, Divided)}


def uncut_groups(graph: Graph) -> set[str]:
    """The divided dims that are folded, made or written, each of whose groups must lie in one tile."""
    found: set[str] = set()
    for node in graph.walk():
        if node.op in ("reduce", "mma"):
            found.add(grouped(node[DIM], node.get(GROUP, 1)))
        elif node.op not in _ONLY_PASS_ON:
            found |= _divided_dims(node)
    return {dim for dim in found if isinstance(dim, Divided)}


def _droppable(traced: Traced, dims: set[str]) -> set[str]:
    """A term along a whole dim must go on naming it: it masks that dim, and is no reason to skip anything else."""
    for node in traced.graph.walk() if dims else ():
        if node.op not in (*_ONLY_PASS_ON, "reduce", "mma") and (node.op != "write" or node.results):
            dims = dims - _divided_dims(node)
        elif node.op in ("where", "when"):
            dims = dims - {
                dim for dim in _divided_dims(node) if traced.leader(dim) not in (*traced.grid, *traced.loops)
            }
    staying = held_groups(traced.graph) - dims if dims else set()  # one of these would have nothing to repeat over
    return {dim for dim in dims if not _coarser(dim, staying)}


def _coarser(dim: str, dims: set[str]) -> set[str]:
    return {other for other in dims if undivided(other) == undivided(dim) and divisor_of(other) > divisor_of(dim)}


def _least_extents(product: Node) -> list[tuple[str, int]]:
    """What a matrix instruction of any target may take along each dim."""
    a, b = product.inputs[:2]
    depth = _MMA_SIDE * (2 if a.dtype.bytes == 1 else 1) * (2 if a.made_by("decompress") else 1)
    return [(dim, depth if dim == product[DIM] else _MMA_SIDE) for dim in (*a.dims, *b.dims)]


def one_group_a_step(traced: Traced, signature: Signature) -> Traced:
    """A matrix instruction sums all its depth. A dim whose groups an `mma` keeps apart is taken a group at a time."""
    if not (held := held_groups(traced.graph)):
        return traced
    sizes = {traced.root(dim): size for dim, size in signature.sizes}
    single = {dim for dim in held if divided_size(dim, sizes.get(traced.leader(dim), 0)) == 1}
    uncut, steps = uncut_groups(traced.graph), {}
    products = [node for node in traced.graph.walk() if node.op == "mma"]
    for groups in (grouped(node[DIM], node[GROUP]) for node in products if GROUP in node):
        leader, length = traced.leader(groups), divisor_of(groups)
        demands = [*((dim, 1) for dim in uncut), *(pair for node in products for pair in _least_extents(node))]
        tiles = [least * divisor_of(dim) for dim, least in demands if traced.leader(dim) == leader and dim != groups]
        lost = {groups, *_coarser(groups, held)}
        if leader not in sizes and max(tiles) <= length and _droppable(traced, lost) == lost:
            steps[leader] = length
            single |= lost
    graph = _Dropper(traced, _droppable(traced, single), signature.index_dtype).run(traced.graph)
    return replace(traced, graph=graph, steps=steps)


def drop_single_groups(graph: Graph, job: Job) -> Graph:
    single = {dim for dim in held_groups(graph) if job.extents[dim] == 1 and job.size(dim) != 0}
    # With fewer dims a product might become one of matrices, for which its tiles were not chosen.
    kept = {dim for node in graph.walk() if node.op == "mma" for dim in node.result.dims}
    dims = _droppable(job.traced, single - kept)
    return _Dropper(job.traced, dims, job.index_dtype).run(graph) if dims else graph


class _Dropper(Rewriter):
    def __init__(self, traced: Traced, dims: set[str], index_dtype: DType) -> None:
        super().__init__()
        self.traced, self.dims, self.index_dtype = traced, dims, index_dtype
        self.builder = RepeatingBuilder()
        self.terms: list[Value] = []

    def _without(self, tile: Tile) -> Tile:
        return Tile(tile.dtype, tuple(dim for dim in tile.dims if dim not in self.dims))

    def _made(self, node: Node, op: str, inputs: list[Value], **attrs: object) -> Value:
        return self.builder.emit(op, inputs, self._without(node.result.tile), **attrs)

    def default(self, node: Node) -> list[Value]:
        builder, inputs = self.builder, self.all(node.inputs)
        if len(node.results) == 1 and not node.blocks:
            return [self._made(node, node.op, inputs, **node.attrs)]
        blocks, outer = [], list(self.terms)
        for old in node.blocks:
            with builder.inside([self._without(value.tile) for value in old.arguments]) as block:
                self.terms += node.inputs if node.op == "when" else []
                block.results = self.inline(old, block.arguments)
            blocks.append(block)
        self.terms = outer
        types = [self._without(value.tile) for value in node.results]
        return builder.node(node.op, inputs, types, blocks, **node.attrs).results

    def on_where(self, node: Node) -> None:
        self.builder.node("where", self.all(node.inputs))
        self.terms += node.inputs

    def on_repeat(self, node: Node) -> Value | list[Value]:
        (source,), ((coarse, _),) = node.inputs, node[NAMES]
        if source in self.terms and not self[source].dims:  # a scalar term is a branch, and so holds here
            return self.builder.constant(True, self._without(node.result.tile))
        return self._made(node, "broadcast", [self[source]]) if coarse in self.dims else self.default(node)

    def _valid(self, dim: str) -> Iterator[Value]:
        """The terms that named a dropped dim, but for those that have become branches."""
        return (self[term] for term in self.terms if dim in term.dims and self[term].dims)

    def _folded(self, node: Node, kind: str, value: Value, init: list[Value]) -> Value:
        """Along a dropped dim, there is one element."""
        builder = self.builder
        if terms := list(self._valid(node[DIM])):
            value = builder.select(builder.all(terms), value, identity(kind, value.dtype))
        return self._made(node, "broadcast", [builder.apply(kind, *init, value) if init else value])

    def _within_group(self, node: Node) -> Value | list[Value]:
        if GROUP not in node or grouped(node[DIM], node[GROUP]) not in self.dims:
            return self.default(node)
        attrs = {name: attr for name, attr in node.attrs.items() if name != GROUP.name}
        return self._made(node, node.op, self.all(node.inputs), **attrs)

    def on_reduce(self, node: Node) -> Value | list[Value]:
        if node[DIM] not in self.dims:
            return self._within_group(node)
        value, *init = self.all(node.inputs)
        return self._folded(node, node[KIND], value, init)

    def on_mma(self, node: Node) -> Value | list[Value]:
        if node[DIM] not in self.dims:
            return self._within_group(node)
        a, b, *accumulator = (convert(self.builder, value, node.result.dtype) for value in self.all(node.inputs))
        return self._folded(node, "add", self.builder.mul(a, b), accumulator)

    def on_write(self, node: Node) -> list[Value]:
        """Each tile along a dropped grid dim still has its own part to write, unless it lies past the end."""
        builder, (value, *coordinates) = self.builder, self.all(node.inputs)
        lost = [dim for dim in sorted(_divided_dims(node) & self.dims) if self.traced.leader(dim) in self.traced.grid]
        if not lost:
            return self.default(node)
        inside = []
        for dim in lost:
            if ATOMIC in node:
                value = builder.emit("partial", [value], value.type, dim=self.traced.leader(dim), of="a group")
            first = builder.mul(builder.emit("index", [], Tile(self.index_dtype), dim=dim), divisor_of(dim))
            inside.append(builder.apply("lt", first, builder.emit("size", [], first.type, dim=undivided(dim))))
        with builder.inside() as block:
            builder.node("write", [value, *coordinates], **node.attrs)
        return builder.node("when", inside, [], [block]).results
