"""Integer expressions as sums of multiples of their leaves."""

from __future__ import annotations

from collections import defaultdict

from wavegen.ir import DType, Value
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import DIM, EXACT

Linear = dict[Value | None, int]  # each leaf's coefficient; None stands for 1

_MOST_LEAVES = 256  # a longer sum is a leaf itself, or each of its terms would copy all that came before


def combine(a: Linear, b: Linear, factor: int) -> Linear:
    """a + factor * b"""
    total = {leaf: a.get(leaf, 0) + factor * b.get(leaf, 0) for leaf in a | b}
    return {leaf: coefficient for leaf, coefficient in total.items() if coefficient}


def may_wrap_within(value: Value, dtype: DType) -> bool:
    """Whether the op that makes a value may wrap where the same op in `dtype` would not."""
    node = value.made_by("add", "sub", "mul", "cast")
    if node is None or node.get(EXACT) or value.dtype.bytes >= dtype.bytes:
        return False
    return node.inputs[0].dtype.bytes >= value.dtype.bytes


class Sums:
    """Takes values apart, each only once."""

    def __init__(self) -> None:
        self.known: dict[DType, dict[Value, Linear]] = defaultdict(dict)

    def linear(self, value: Value, dtype: DType) -> Linear:
        """A sum that equals the value when it is computed in `dtype`, and so may wrap."""
        half = 1 << 8 * dtype.bytes - 1

        def parts(value: Value) -> list[Value]:
            node = value.made_by("add", "sub", "mul", "cast", "broadcast")
            if node is None or may_wrap_within(value, dtype) or any(x.dtype.kind != "int" for x in node.inputs):
                return []
            return [] if node.inputs[0].dtype.is_narrow else node.inputs

        def from_parts(value: Value, sums: list[Linear]) -> Linear:
            total = {leaf: (factor + half) % (2 * half) - half for leaf, factor in _from_parts(value, sums).items()}
            return combine({}, total, 1) if len(total) <= _MOST_LEAVES else {value: 1}

        return derive(value, parts, from_parts, self.known[dtype])

    def power_of_two_in(self, value: Value) -> int:
        """One that divides the value whether or not it has wrapped."""
        expression = self.linear(value, value.dtype)
        return min((factor & -factor for factor in expression.values()), default=1 << 8 * value.dtype.bytes)


def _from_parts(value: Value, parts: list[Linear]) -> Linear:
    if value.constant is not None:
        return {None: value.constant}
    if value.node is None or not parts:
        return {value: 1}
    if value.node.op in ("add", "sub"):
        return combine(parts[0], parts[1], 1 if value.node.op == "add" else -1)
    if value.node.op != "mul":
        return parts[0]
    for factor, other in (parts, parts[::-1]):
        if factor.keys() <= {None}:
            return combine({}, other, factor.get(None, 0))
    return {value: 1}


def without_index(expression: Linear, dim: str) -> tuple[int, Linear]:
    """The coefficient of `index(dim)`, and the rest."""
    slope, rest = 0, {}
    for leaf, coefficient in expression.items():
        if leaf is not None and (index := leaf.made_by("index")) and index[DIM] == dim:
            slope += coefficient
        else:
            rest[leaf] = coefficient
    return slope, rest
