"""Integer expressions as sums of multiples of their leaves."""

from __future__ import annotations

from wavegen.ir import Value, i32, i64
from wavegen.ir.analysis import derive

Linear = dict[Value | None, int]  # each leaf's coefficient; None stands for 1

_LARGEST_COEFFICIENT = 1 << 12  # so that sums of clamped leaves stay far from overflow
_LARGEST_SUMMED = 1 << 24  # the same for coefficients that grow by addition


def combine(a: Linear, b: Linear, factor: int) -> Linear:
    """a + factor * b"""
    total = {leaf: a.get(leaf, 0) + factor * b.get(leaf, 0) for leaf in a | b}
    return {leaf: coefficient for leaf, coefficient in total.items() if coefficient}


def linear(value: Value) -> Linear:
    return derive(value, _parts, _from_parts)


def _parts(value: Value) -> list[Value]:
    node = value.made_by("add", "sub", "mul", "cast", "broadcast")
    return node.inputs if node and node.inputs[0].dtype.kind == "int" else []


def _from_parts(value: Value, parts: list[Linear]) -> Linear:
    node = value.node
    if node is None:
        return {value: 1}
    if node.op == "constant" and abs(value.constant) <= 1 << 48:
        return combine({}, {None: 1}, value.constant)
    if node.op in ("add", "sub"):
        total = combine(parts[0], parts[1], 1 if node.op == "add" else -1)
        if all(abs(coefficient) <= (_LARGEST_SUMMED if leaf else 1 << 56) for leaf, coefficient in total.items()):
            return total
    widens = node.op == "cast" and (node.inputs[0].dtype, value.dtype) == (i32, i64)
    if widens or node.op == "broadcast":
        return parts[0]
    if node.op == "mul":
        for factor, other in zip(node.inputs, parts[::-1]):
            if factor.constant is not None:
                product = combine({}, other, factor.constant)
                if all(abs(coefficient) <= _LARGEST_COEFFICIENT for coefficient in product.values()):
                    return product
    return {value: 1}


def without_index(expression: Linear, dim: str) -> tuple[int, Linear]:
    """The coefficient of `index(dim)`, and the rest."""
    slope, rest = 0, {}
    for leaf, coefficient in expression.items():
        if leaf is not None and (index := leaf.made_by("index")) and index.attrs["dim"] == dim:
            slope += coefficient
        else:
            rest[leaf] = coefficient
    return slope, rest
