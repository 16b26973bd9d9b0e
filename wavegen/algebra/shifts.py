"""Proves that results do not depend on a value, as a softmax does not depend on the maximum that shifts it.

Add a small `d` to that value. Each value after it then has a *response*: it stays, or gains `c * d`, or is scaled by
`exp(c * d)`, where c is an expression in values that stay. Any other response is unknown, as is all that follows it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import sympy

from wavegen.ir import Node, Value
from wavegen.ir.attributes import DIM, KIND

from .bounds import unguarded, unrounded
from .totals import counts_its_peak, zero_with

_TOLERANCE = 1e-6  # constants such as log2(e) and log(2) are rounded to f32
_BASES = {"exp": 1, "exp2": math.log(2), "log": 1, "log2": math.log(2)}
_ZERO = sympy.Integer(0)


class _Response(NamedTuple):
    gain: sympy.Expr = _ZERO
    growth: sympy.Expr = _ZERO


_STAYS = _Response()


def are_independent(results: Sequence[Value], shift: Value, nodes: Sequence[Node]) -> bool:
    """As gradients see it, for which what is detached stays. `nodes` are in program order."""
    same = {node: shift for node in nodes if _guards(node, shift)}

    def holds(proof: _Proof, zeros: Collection[Value] = ()) -> bool:
        unknown = proof.follow_all((node for node in nodes if node.results[0] not in zeros), same)
        return all(result not in unknown and proof.responses.get(result, _STAYS) == _STAYS for result in results)

    # A second proof covers the rows in which a total is 0, unless no gradient reaches the shift's operand in those.
    return holds(first := _Proof([shift])) and all(
        counts_its_peak(total, shift) or holds(_Proof([shift]), zero_with(total)) for total in first.assumed_nonzero
    )


def _guards(node: Node, shift: Value) -> bool:
    """Whether it is the shift wherever that is finite. No gain moves an infinite one."""
    test = node.inputs[0].made_by("eq", "ne") if node.op == "select" else None
    return bool(test and node.inputs[2 if test.op == "eq" else 1] is shift and unguarded(node.result) is shift)


def cancels(
    factors: Sequence[tuple[str, Value]], shifts: Sequence[Value], nodes: Iterable[Node], same: Mapping[Node, Value]
) -> bool:
    """Whether a product stays when all the shifts gain alike. Each factor comes with `mul` or `div`.

    A node in `same` counts as that one of its inputs.
    """
    proof = _Proof(shifts)
    if proof.follow_all(nodes, same) or proof.assumed_nonzero:
        return False
    responses = [(1 if op == "mul" else -1, proof.responses.get(value, _STAYS)) for op, value in factors]
    growth = _sum(*(sign * response.growth for sign, response in responses))
    return all(response.gain == 0 for _, response in responses) and growth == 0


def _sum(*expressions: sympy.Expr) -> sympy.Expr:
    """Terms that cancel but for a rounding are dropped. One that is merely small is not."""
    factors: dict[sympy.Expr, list[float]] = {}
    for expression in expressions:
        for term, factor in sympy.expand(expression).as_coefficients_dict().items() if expression != 0 else ():
            factors.setdefault(term, []).append(float(factor))
    left = (term * sum(each) for term, each in factors.items() if abs(sum(each)) > _TOLERANCE * max(map(abs, each)))
    return sympy.Add(*left)


class _Proof:
    def __init__(self, shifts: Sequence[Value]) -> None:
        self.responses = dict.fromkeys(shifts, _Response(gain=sympy.Integer(1)))
        self.assumed_nonzero: set[Value] = set()
        self._symbols: dict[Value, sympy.Symbol] = {}

    def _expression(self, value: Value) -> sympy.Expr:
        if value.constant is not None and math.isfinite(value.constant) and value.constant:
            return sympy.Float(value.constant)
        return self._symbols.setdefault(value, sympy.Symbol(f"v{len(self._symbols)}"))

    def _varies(self, response: _Response, dim: str, shifted: Value) -> bool:
        used = response.gain.free_symbols | response.growth.free_symbols
        return any(dim in value.dims for value in (shifted, *(v for v, s in self._symbols.items() if s in used)))

    def follow_all(self, nodes: Iterable[Node], same: Mapping[Node, Value]) -> set[Value]:
        """Gives the values that have no response."""
        unknown: set[Value] = set()
        for node in nodes:
            sources = [same[node]] if node in same else _deciding_inputs(node)
            inputs = [self.responses.get(value, _STAYS) for value in sources]
            if not unknown.isdisjoint(sources):
                unknown.update(node.results)
            elif node in same:
                self.responses[node.result] = inputs[0]
            elif any(each != _STAYS for each in inputs):
                response = self.follow(node, inputs) if len(node.results) == 1 else None
                if response is None:
                    unknown.update(node.results)
                else:
                    self.responses[node.result] = response
        return unknown

    def follow(self, node: Node, inputs: list[_Response]) -> _Response | None:
        op, first, last = node.op, inputs[0], inputs[-1]
        gains, grows = any(each.gain != 0 for each in inputs), any(each.growth != 0 for each in inputs)
        sign = -1 if op in ("sub", "div") else 1
        if gains and grows:
            return None
        if op == "detach":
            return _STAYS
        if unrounded(node.result) is not node.result:
            return first
        if op == "neg":
            return _Response(-first.gain, first.growth)
        if op in ("exp", "exp2") and gains:
            return _Response(growth=first.gain * _BASES[op])
        if op in ("log", "log2") and grows:
            return _Response(gain=first.growth / _BASES[op])
        if op in ("add", "sub"):
            return _Response(gain=_sum(first.gain, sign * last.gain)) if gains else _common(node.inputs, inputs)
        if op in ("mul", "div") and grows:
            return _Response(growth=_sum(first.growth, sign * last.growth))
        if op in ("mul", "div") and last == _STAYS:
            return _Response(gain=first.gain * self._expression(node.inputs[1]) ** sign)
        if op == "mul" and first == _STAYS:
            return _Response(gain=last.gain * self._expression(node.inputs[0]))
        if op in ("eq", "ne", "lt", "le"):
            return _STAYS if _common(node.inputs, inputs) else None
        if op == "select":
            return _common(node.inputs[1:], inputs[1:]) or self._of_guarded_total(node, inputs)
        if op in ("mma", "reduce") and grows and node.get(KIND, "add") == "add":
            count = 2 if op == "mma" else 1
            response = _Response(growth=_sum(*(each.growth for each in inputs[:count])))
            if self._varies(response, node[DIM], next(iter(self.responses))):
                return None
            return _common([node.result, *node.inputs[count:]], [response, *inputs[count:]])
        return None

    def _of_guarded_total(self, node: Node, inputs: list[_Response]) -> _Response | None:
        """`where(total == 0, 1, total)`, in the rows where it is the total."""
        test, (_, zero_side, total) = node.inputs[0].made_by("eq"), node.inputs
        is_guard = test and test.inputs[0] is total and test.inputs[1].constant == 0 and zero_side.constant is not None
        if not is_guard or inputs[2].gain != 0:
            return None
        self.assumed_nonzero.add(total)
        return inputs[2]


def _deciding_inputs(node: Node) -> Sequence[Value]:
    """Where `where(c, a, 0)` is scaled by `where(c, b, 1)`, as a row that may be empty is, only `b` counts."""
    guard = node.inputs[1].made_by("select") if node.op in ("mul", "div") else None
    if not guard or guard.inputs[2].constant != 1:
        return node.inputs
    first = node.inputs[0]
    while (scaled := first.made_by("mul", "div")) and scaled.inputs[1].made_by("select"):
        first = scaled.inputs[0]
    masked = first.made_by("select")
    is_zero = masked and masked.inputs[0] is guard.inputs[0] and masked.inputs[2].constant == 0
    return [node.inputs[0], guard.inputs[1]] if is_zero else node.inputs


def _common(values: Sequence[Value], responses: Sequence[_Response]) -> _Response | None:
    """The response that they share. An infinity has any, and 0 any growth."""
    grows = any(each.growth != 0 for each in responses)
    fixed = (math.inf, -math.inf, *([0] if grows else []))
    first, *others = (response for value, response in zip(values, responses) if value.constant not in fixed)
    return first if all(_sum(a, -b) == 0 for other in others for a, b in zip(first, other)) else None
