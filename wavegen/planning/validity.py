"""Finds the conditions that can become a loop's `where`, and so its bounds and its skipped steps.

A condition qualifies if, wherever it fails, every reduction of the pass gets its identity. To see that, assume that it
fails, and follow the constants: -inf stays -inf beside any addend, and 0 stays 0 beside any factor.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wavegen.algebra.bounds import Bounds
from wavegen.ir import Node, Value, boolean
from wavegen.ir.analysis import backward_slice, derive
from wavegen.ir.attributes import KIND
from wavegen.ir.folding import identity

from .nest import Pass
from .nodes import crossed_dims, folded_dim, is_anchor, leaders, node_of

_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("neg", "abs", "xor", "eq", "ne", "lt", "le")},
    "and": operator.and_,
    "or": operator.or_,
    "max": max,
    "min": min,
}
# Only where no rounding can differ from the target's.
_AT_LIMITS: dict[tuple[str, float], float] = {
    **{(op, -math.inf): 0.0 for op in ("exp", "exp2")},
    **{(op, 0): 0.0 for op in ("sqrt", "tanh", "erf", "sin", "log1p", "expm1")},
    **{(op, math.inf): math.inf for op in ("exp", "exp2")},
    ("reciprocal", math.inf): 0.0,
}


class Witness(NamedTuple):
    """An op of which one input was assumed to be finite, since the other is this constant."""

    op: str
    inputs: tuple[Value | float, ...]


class _Known(NamedTuple):
    number: float
    witnesses: frozenset[Witness] = frozenset()


@dataclass
class Validity:
    terms: dict[Value, bool] = field(default_factory=dict)  # each with the truth that it has at valid positions
    # A row of only -inf has NaN weights, and must give NaN though all its steps are skipped. These tell such rows.
    witnesses: dict[Node, list[Witness]] = field(default_factory=dict)


def find_validity(each: Pass, bounds: Bounds) -> Validity:
    validity = Validity()
    if each.writes != each.added or each.body.scans:
        return validity
    inside = [value for scope in each.body.walk() for value in scope.values]
    crossed = {dim for value in inside if value not in each.added for dim in crossed_dims(node_of(value))}
    for term, holds in dict.fromkeys(pair for value in each.body.values for pair in _conditions(node_of(value))):
        dims = leaders([term])
        if each.dim not in dims or dims & crossed or dims != set(term.dims) or not _is_positional(term, inside):
            continue
        follower = _Follower(each.dim, bounds, {term: _Known(not holds)})
        found = {node: follower.as_identity(node, dims) for node in each.reductions}
        if all(found.values()) and all(_adds_nothing(node_of(x), each.dim, bounds, term, holds) for x in each.added):
            validity.terms[term] = holds
            for node, known in found.items():
                is_plain = node not in (*each.rescaled, *each.joined, *each.joined.values())
                if known and is_plain and node.result.dtype.is_float:
                    validity.witnesses.setdefault(node, []).extend(sorted(known.witnesses, key=_rank_in(each)))
    return validity


def _adds_nothing(node: Node, loop: str, bounds: Bounds, term: Value, holds: bool) -> bool:
    """Of a sum along a grid dim. No workgroup sees a whole row of it, so none could give that row a witness's NaN."""
    dims, dim = leaders([term]), folded_dim(node)
    known = _Follower(dim if dim and dim in dims else loop, bounds, {term: _Known(not holds)}).as_identity(node, dims)
    return known is not None and not (known.witnesses and dim in dims)


def _rank_in(each: Pass) -> Callable[[Witness], list[float]]:
    order = {value: at for at, value in enumerate(each.body.imports)}
    return lambda witness: [order.get(x, -1) if isinstance(x, Value) else x for x in witness.inputs]


def _conditions(node: Node) -> Iterator[tuple[Value, bool]]:
    """The bools that a node chooses or multiplies by, taken apart, each with a truth that it might need."""
    if node.op not in ("select", "cast") or node.inputs[0].dtype != boolean:
        return
    pending, seen = [(node.inputs[0], False), (node.inputs[0], True)], set()
    while pending:
        if (pair := pending.pop()) in seen:
            continue
        seen.add(pair)
        condition, holds = pair
        made = node_of(condition)
        if made.op in ("and" if holds else "or", "broadcast"):
            pending += [(part, holds) for part in reversed(made.inputs)]
        elif made.op == "xor" and made.inputs[1].constant:
            pending.append((made.inputs[0], not holds))
        else:
            yield pair


def _is_positional(term: Value, inside: list[Value]) -> bool:
    """Whether the step makes it from positions, integers and masks. One that takes real work would be done twice."""
    own = set(inside).intersection(backward_slice([term], lambda node: node.results[0] in inside))
    return not any(value.dtype.is_float or is_anchor(node_of(value)) or value.made_by("random") for value in own)


def _is_given(value: Value) -> bool:
    """Whether it comes from scalar arguments alone, as a scale does."""
    return not any(each.dims for each in backward_slice([value]))


class _Follower:
    def __init__(self, dim: str, bounds: Bounds, known: dict[Value, _Known | None]) -> None:
        self._dim, self._bounds, self._known = dim, bounds, known

    def as_identity(self, reduction: Node, dims: set[str]) -> _Known | None:
        """`dims` are the term's. A loop masks only an operand that has them all."""
        if reduction.op not in ("reduce", "mma"):  # a position at the identity can still be an argmax
            return None
        for operand in reduction.inputs:
            known = derive(operand, self._sources, self._rule, self._known)
            if (
                known
                and operand.constant is None
                and dims.issubset(operand.dims)
                and known.number == identity(reduction.get(KIND, "add"), operand.dtype)
            ):
                return known
        return None

    def _sources(self, value: Value) -> list[Value]:
        node = node_of(value)
        return node.inputs if self._dim in leaders([value]) and not is_anchor(node) and node.op != "read" else []

    def _rule(self, value: Value, inputs: list[_Known | None]) -> _Known | None:
        node = node_of(value)
        if value.constant is not None:
            return None if math.isnan(value.constant) else _Known(value.constant)
        if not any(inputs):
            return None
        first, op = inputs[0], node.op
        if op == "select":
            arms = inputs[1:] if first is None else [inputs[1 if first.number else 2]]
            return arms[0] if all(arm and arms[0] and arm.number == arms[0].number for arm in arms) else None
        if op in ("broadcast", "detach", "repeat"):
            return first
        if op == "cast":
            keeps = first and (first.number in (0, 1) or (math.isinf(first.number) and value.dtype.bytes > 1))
            return first if keeps and (value.dtype.is_float or first and first.number in (0, 1)) else None
        if op == "fma":
            product = self._absorbed("mul", node.inputs[:2], inputs[:2])
            return self._absorbed("add", node.inputs[1:], [product, inputs[2]]) if product or inputs[2] else None
        if first and all(inputs) and (op in _ON_CONSTANTS or (op, first.number) in _AT_LIMITS):
            numbers = [each.number for each in inputs if each]
            number = _ON_CONSTANTS[op](*numbers) if op in _ON_CONSTANTS else _AT_LIMITS[op, first.number]
            return _Known(number, frozenset().union(*(each.witnesses for each in inputs if each)))
        return self._absorbed(op, node.inputs, inputs) if len(inputs) == 2 else None

    def _absorbed(self, op: str, values: list[Value], inputs: list[_Known | None]) -> _Known | None:
        """Where one input decides the result alone."""
        for at, known in enumerate(inputs):
            other, beside = values[1 - at], inputs[1 - at]
            if known is None or (beside and math.isinf(beside.number) and not math.isinf(known.number)):
                continue
            number, is_scaling = known.number, op == "mul" or (op, at) == ("div", 0)
            if op in ("and", "or") and other.dtype == boolean and bool(number) == (op == "or"):
                return known
            if op in ("add", "sub") and math.isinf(number):
                number = -number if (op, at) == ("sub", 1) else number
                if beside and math.isinf(beside.number) and number != (beside.number if op == "add" else 0):
                    return None
            elif op in ("add", "sub") and number == 0 and beside and beside.number == 0:
                return _Known(0, known.witnesses | beside.witnesses)
            elif is_scaling and math.isinf(number) and self._bounds.is_positive(other):
                return known
            elif not (is_scaling and number == 0 and not (op == "div" and beside and beside.number == 0)):
                continue
            is_row = other.dtype.is_float and self._dim not in leaders([other]) and not beside and not _is_given(other)
            witness = Witness(op, (other, known.number) if at else (known.number, other))
            return _Known(number, known.witnesses | ({witness} if is_row else set()))
        return None
