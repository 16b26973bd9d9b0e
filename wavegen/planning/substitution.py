"""A value at other positions: the same expression, with those in the place of its indices."""

from __future__ import annotations

from collections.abc import Mapping

from wavegen.formula.builder import FormulaBuilder, dims_of, tile
from wavegen.ir import Value, i64
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import DIM, DIMS, GROUP, NAMES
from wavegen.ir.divided import divisor_of, undivided

from .nodes import is_anchor, leaders, node_of


def varies(value: Value, dims: Mapping[str, Value]) -> bool:
    return not leaders([value]).isdisjoint(map(undivided, dims))


class Substitution:
    """Positions must be in range. What cannot be rewritten is left as a lookup."""

    def __init__(self, builder: FormulaBuilder, at: Mapping[str, Value], *, through_sums: bool = False) -> None:
        self._builder, self._at, self._through_sums = builder, at, through_sums
        self.images: dict[Value, Value] = {}
        self._operands: set[Value] = set()  # of MMAs, and what they are made from

    def __call__(self, value: Value) -> Value:
        return derive(value, self._sources, self._rule, self.images)

    def _position(self, dim: str) -> Value | None:
        """Along one of the dims, or along a coarser one."""
        for given, position in self._at.items():
            if undivided(given) == undivided(dim) and divisor_of(dim) >= divisor_of(given):
                wide, step = self._builder.cast(position, i64), divisor_of(dim) // divisor_of(given)
                return self._builder.apply("floordiv", wide, step) if step > 1 else wide
        return None

    def enters(self, value: Value) -> bool:
        node = node_of(value)
        if node.op == "decompress" or not leaders(self._at.values()).isdisjoint(
            undivided(dim) for dim in value.dims if undivided(dim) != dim and not self._position(dim)
        ):
            return False
        if node.op == "lookup" or not is_anchor(node):
            return True
        # A row's sum that an MMA's operand takes is small, and others need it where it is.
        is_own = node.op == "mma" or (node.op == "reduce" and value not in self._operands)
        bound = undivided(node[DIM]) if is_own else None
        return self._through_sums and is_own and GROUP not in node and bound not in leaders(self._at.values())

    def _sources(self, value: Value) -> list[Value]:
        node = node_of(value)
        if not (varies(value, self._at) and self.enters(value)):
            return []
        if node.op == "mma" or value in self._operands:
            self._operands.update(node.inputs)
        return node.inputs[1:] if node.op == "lookup" else node.inputs

    def _rule(self, value: Value, inputs: list[Value]) -> Value:
        builder, node = self._builder, node_of(value)
        if not varies(value, self._at):
            return value
        builder.location = node.location
        moved = {dim: position for dim in value.dims if (position := self._position(dim))}
        dims = set(value.dims) - moved.keys() | dims_of(moved.values())
        if not self.enters(value):
            return builder.lookup(value, moved)
        if node.op == "index":
            return moved[node[DIM]]
        if node.op == "lookup":
            source, own = node.inputs[0], dict(zip(node[DIMS], inputs))
            return builder.lookup(source, {dim: moved[dim] for dim in source.dims if dim in moved} | own)
        if node.op == "repeat" and node[NAMES][0][1] in moved:
            return builder.spread(inputs[0], dims)
        if node.op in ("read", "reduce", "mma"):
            dims = dims_of(inputs) - ({node[DIM]} if DIM in node else set())
        return builder.emit(node.op, inputs, tile(value.dtype, dims), **node.attrs)
