"""Appends nodes to a graph, sharing equal pure nodes and folding constants on the way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from .errors import Location
from .folding import as_dtype, fold
from .graph import Block, Node, Value
from .opcodes import COMPARISONS, PURE
from .types import DType, Tile, Type, Vector, boolean, i32

Operand = Value | int | float


class Builder:
    """Builds vectors. Python numbers may stand for operands, and take the type of the others."""

    def __init__(self) -> None:
        self.block = Block()
        self.location: Location | None = None
        self._known: dict[Hashable, Value] = {}  # in the order of their making, and only those in scope

    def scalar_type(self, dtype: DType) -> Type:
        return Vector(dtype)

    def joined_type(self, values: Sequence[Value]) -> Type:
        """The shape of an elementwise result."""
        return values[-1].type

    def node(
        self,
        op: str,
        inputs: Sequence[Value] = (),
        types: Sequence[Type] = (),
        blocks: Sequence[Block] = (),
        /,
        **attrs: object,
    ) -> Node:
        node = Node(op, list(inputs), attrs, [], list(blocks), self.location)
        node.results = [Value(type, node) for type in types]
        self.block.nodes.append(node)
        return node

    def emit(self, op: str, inputs: Sequence[Value], type: Type, /, **attrs: object) -> Value:
        """A node with one result."""
        if op not in PURE:
            return self.node(op, inputs, [type], **attrs).result
        # 0.0 equals -0.0, so constants go by their text.
        key = (op, *inputs, type, repr(attrs["value"]) if op == "constant" else tuple(attrs.items()))
        if value := self._known.get(key):
            return value
        folded = fold(op, inputs, type, attrs)
        if folded is None:
            node = Node(op, list(inputs), attrs, [], [], self.location)
            node.results.append(value := Value(type, node))
            self.block.nodes.append(node)
        else:
            value = folded if isinstance(folded, Value) else self.constant(folded, type)
        self._known[key] = value
        return value

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` gives, which emits only pure nodes. While that is in scope, an equal key skips the work."""
        if not (value := self._known.get(key)):
            self._known[key] = value = make()
        return value

    def constant(self, number: float, type: Type | DType = i32) -> Value:
        key = type, repr(number)
        if not (value := self._known.get(key)):
            type = self.scalar_type(type) if isinstance(type, DType) else type
            self._known[key] = value = self.emit("constant", [], type, value=as_dtype(number, type.dtype))
        return value

    def value(self, operand: Operand, dtype: DType = i32) -> Value:
        return operand if isinstance(operand, Value) else self.constant(operand, dtype)

    def _operands(self, operands: Sequence[Operand]) -> list[Value]:
        like: Type | DType = i32
        for x in operands:
            if isinstance(x, Value):
                like = x.type if isinstance(x.type, Vector) else x.dtype
                break
        return [x if isinstance(x, Value) else self.constant(x, like) for x in operands]

    def apply(self, op: str, *operands: Operand) -> Value:
        """An arithmetic op or a comparison."""
        values = self._operands(operands)
        return self.emit(op, values, self.joined_type(values).of(boolean if op in COMPARISONS else values[0].dtype))

    def add(self, a: Operand, b: Operand) -> Value:
        return self.apply("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.apply("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.apply("mul", a, b)

    def mad(self, a: Operand, b: Operand, c: Operand) -> Value:
        """Of integers."""
        return self.once(("mad", a, b, c), lambda: self.add(self.mul(a, b), c))

    def digit(self, number: Operand, stride: Operand, size: Operand) -> Value:
        return self.once(
            ("digit", number, stride, size), lambda: self.apply("urem", self.apply("udiv", number, stride), size)
        )

    def ceil_div(self, a: Operand, b: int) -> Value:
        return self.apply("udiv", self.add(a, b - 1), b)

    def clamp(self, value: Operand, low: Operand, high: Operand) -> Value:
        return self.apply("min", self.apply("max", value, low), high)

    def negate(self, condition: Value) -> Value:
        return self.apply("xor", condition, True)

    def all(self, conditions: Sequence[Value]) -> Value:
        result = conditions[0] if conditions else self.constant(True, boolean)
        for condition in conditions[1:]:
            result = self.apply("and", result, condition)
        return result

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        values = [condition, *self._operands([a, b])]
        return self.emit("select", values, self.joined_type(values).of(values[1].dtype))

    def cast(self, value: Value, dtype: DType) -> Value:
        return self.emit("cast", [value], value.type.of(dtype))

    @contextmanager
    def inside(self, argument_types: Sequence[Type] = ()) -> Iterator[Block]:
        """Build a new block, for the caller to hand to a node."""
        outer, location, known = self.block, self.location, len(self._known)
        self.block = Block([Value(type) for type in argument_types])
        try:
            yield self.block
        finally:
            self.block, self.location = outer, location
            while len(self._known) > known:
                self._known.popitem()

    def loop(
        self,
        start: Operand,
        stop: Operand,
        step: Operand,
        initial: Sequence[Value],
        body: Callable[..., Sequence[Value] | None],
        **attrs: object,
    ) -> list[Value]:
        """A `for` whose `body(index, *carried)` returns the next carried values."""
        bounds = self._operands([start, stop, step])
        types = [value.type for value in initial]
        with self.inside([bounds[0].type, *types]) as block:
            block.results = list(body(*block.arguments) or ())
        return self.node("for", [*bounds, *initial], types, [block], **attrs).results

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] = lambda: None,
    ) -> list[Value]:
        if condition.constant is not None:
            return list((then if condition.constant else otherwise)() or ())
        blocks = []
        for arm in (then, otherwise):
            with self.inside() as block:
                block.results = list(arm() or ())
            blocks.append(block)
        return self.node("if", [condition], [value.type for value in blocks[0].results], blocks).results


class TileBuilder(Builder):
    """Builds tiles, which broadcast by the names of their dims."""

    def scalar_type(self, dtype: DType) -> Type:
        return Tile(dtype)

    def joined_type(self, values: Sequence[Value]) -> Tile:
        dims = {dim for value in values for dim in value.dims}
        for value in values:
            if len(value.dims) == len(dims):
                return value.tile
        shape = {dim: extent for value in values for dim, extent in value.tile.shape.items()}
        return Tile.shaped(values[0].dtype, shape) if shape else Tile(values[0].dtype, tuple(sorted(dims)))

    def broadcast(self, value: Value, type: Tile) -> Value:
        return self.emit("broadcast", [value], type.of(value.dtype))
