"""Builds and rewrites formulas. Nothing in one has an effect, so all equal nodes are shared."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from wavegen.ir import Block, DType, Graph, Node, Tile, Type, Value, i64
from wavegen.ir.attributes import DIM
from wavegen.ir.combiner import best_of
from wavegen.ir.divided import divisor_of, finest, undivided
from wavegen.ir.opcodes import FORMULA
from wavegen.ir.repeating import RepeatingBuilder
from wavegen.ir.rewrite import Rewriter
from wavegen.ir.source import Parameter
from wavegen.ops.context import ACTIVE, Trace, refuse
from wavegen.ops.groups import folded_dims

_ONLY_IN_KERNELS = {
    "write": "wg.write and the atomics store into a tensor, which a function only reads; return the value",
    "print": "`combine` cannot print: how often it runs is not fixed; print its result",
}


def tile(dtype: DType, dims: Iterable[str]) -> Tile:
    return Tile(dtype, finest(dims))


def dims_of(values: Iterable[Value]) -> set[str]:
    return {dim for value in values for dim in value.dims}


def indexed(value: Value) -> str | None:
    """The dim whose plain index it is."""
    node = value.made_by("index")
    return node[DIM] if node else None


class FormulaBuilder(RepeatingBuilder):
    """Gives ops one form: a reduction has no `init`, and its operand has its dim. `rename` and `take` are lookups."""

    def __init__(self) -> None:
        super().__init__()
        self.renames: list[Node] = []
        self.prints: list[Node] = []
        self._body = self.block
        self._made: dict[Hashable, Node] = {}  # of those that are not pure in a kernel

    def node(
        self,
        op: str,
        inputs: Sequence[Value] = (),
        types: Sequence[Type] = (),
        blocks: Sequence[Block] = (),
        /,
        **attrs: object,
    ) -> Node:
        if op == "print" and self.block is self._body:
            self.prints.append(Node(op, [inputs[0]], location=self.location))
            return self.prints[-1]
        if op not in FORMULA:
            raise refuse(f"{_ONLY_IN_KERNELS[op]}, or write a @wg.kernel")
        if op in ("argmax", "argmin") and inputs[1:]:
            found = self.node(op, inputs[:1], types, **attrs).results
            best = best_of(op, found[0].dtype, i64)(self, inputs[1:], found)
            return Node(op, [], results=[self.broadcast(value, like.tile) for value, like in zip(best, found)])
        key = op, *inputs, *types, *attrs.items()
        if key not in self._made:
            self._made[key] = super().node(op, inputs, types, blocks, **attrs)
        return self._made[key]

    def emit(self, op: str, inputs: Sequence[Value], type: Type, /, **attrs: object) -> Value:
        if op == "rename":
            self.renames.append(Node(op, [], attrs, location=self.location))
            names: tuple[tuple[str, str], ...] = attrs["names"]  # type: ignore[assignment]
            return self.lookup(inputs[0], {old: self.index(new) for old, new in names})
        if op == "take":
            return self.lookup(inputs[0], {attrs["dim"]: inputs[1]})  # type: ignore[dict-item]
        if (op, len(inputs)) in (("reduce", 2), ("mma", 3)):
            return self.apply(str(attrs.get("kind", "add")), inputs[-1], self.emit(op, inputs[:-1], type, **attrs))
        if op == "reduce":
            inputs = [self.spread(inputs[0], [attrs["dim"]])]  # type: ignore[list-item]
        return super().emit(op, inputs, type, **attrs)

    @contextmanager
    def inside(self, argument_types: Sequence[Type] = ()) -> Iterator[Block]:
        made = dict(self._made)
        with super().inside(argument_types) as block:
            yield block
        self._made = made

    def index(self, dim: str) -> Value:
        return self.emit("index", [], tile(i64, [dim]), dim=dim)

    def size(self, dim: str) -> Value:
        size, divisor = self.emit("size", [], Tile(i64), dim=undivided(dim)), divisor_of(dim)
        return self.apply("floordiv", self.add(size, divisor - 1), divisor) if divisor > 1 else size

    def spread(self, value: Value, dims: Iterable[str]) -> Value:
        return self.broadcast(value, tile(value.dtype, {*value.dims, *dims}))

    def read(self, tensor: Parameter, at: Mapping[str, Value] | None = None) -> Value:
        assert tensor.dtype
        coordinates = [(at or {}).get(dim) or self.index(dim) for dim in tensor.dims]
        return self.emit("read", coordinates, tile(tensor.dtype, dims_of(coordinates)), tensor=tensor.name)

    def reduce(self, kind: str, value: Value, dim: str, group: int = 0) -> Value:
        dims, attrs = folded_dims(value.dims, dim, group), {"group": group} if group else {}
        return self.emit("reduce", [value], tile(value.dtype, dims), kind=kind, dim=dim, **attrs)

    def lookup(self, value: Value, at: Mapping[str, Value]) -> Value:
        at = {dim: position for dim, position in at.items() if indexed(position) != dim}
        dims = set(value.dims) - at.keys() | dims_of(at.values())
        return self.emit("lookup", [value, *at.values()], tile(value.dtype, dims), dims=tuple(at)) if at else value

    def scatter(self, value: Value, at: Mapping[str, Value], dims: Iterable[str]) -> Value:
        """The result has `dims`, among them those of `at`."""
        value = self.spread(value, dims_of(at.values()) | set(dims) - at.keys())
        return self.emit("scatter", [value, *at.values()], tile(value.dtype, dims), dims=tuple(at))

    def pointwise(self, node: Node, inputs: Sequence[Value]) -> Value:
        """The same op, on inputs that may have other dims."""
        if node.op == "broadcast":
            return inputs[0]
        return self.emit(node.op, inputs, tile(node.result.dtype, dims_of(inputs)), **node.attrs)

    @contextmanager
    def tracing(self, *, is_users: bool = False) -> Iterator[Trace]:
        """Meanwhile, the language's functions build here."""
        trace = Trace((), (), frozenset(), self, [self.block], is_formula=True, locates=is_users)
        token = ACTIVE.set(trace)
        try:
            yield trace
        finally:
            ACTIVE.reset(token)


def needed_nodes(values: Iterable[Value], nodes: Sequence[Node], known: Iterable[Value] = ()) -> list[Node]:
    """Those that make the values from the known ones, in their order."""
    wanted, stops, kept = set(values), set(known), []
    for node in reversed(nodes):
        if any(result in wanted and result not in stops for result in node.results):
            wanted.update(node.uses())
            kept.append(node)
    return kept[::-1]


class FormulaRewriter(Rewriter):
    builder: FormulaBuilder

    def __init__(self) -> None:
        super().__init__()
        self.builder = FormulaBuilder()

    def copy(self, values: Sequence[Value], nodes: Sequence[Node]) -> list[Value]:
        """Values that already have an image are not made again."""
        for node in needed_nodes(values, nodes, self.images):
            given = {result: self.images[result] for result in node.results if result in self.images}
            self.visit(node)
            self.images.update(given)
        return self.all(values)

    def graph(self, name: str, results: Sequence[Value]) -> Graph:
        return Graph(name, "formula", Block([], needed_nodes(results, self.builder.block.nodes), list(results)))

    def rewritten(self, graph: Graph) -> Graph:
        return self.graph(graph.name, self.copy(graph.body.results, graph.body.nodes))


class Wrapper(FormulaRewriter):
    """Passes each of these values through one op, which keeps its type."""

    def __init__(self, op: str, values: set[Value]) -> None:
        super().__init__()
        self._op, self._values = op, values

    def visit(self, node: Node) -> None:
        super().visit(node)
        for value in self._values.intersection(node.results):
            self.images[value] = self.builder.emit(self._op, [self[value]], value.type)
