"""A sum under a running maximum, its *peak*: each step multiplies the sum by a factor `r(old, new)` of two peaks.

Such a sum does not depend on the peaks that it met on the way if `term(new) = term(old) * r(old, new)`. A part may then
start from a peak of its own, and `r` brings its sum to the peak of all. A *guard* puts a number in the place of an
infinite peak, and the proof looks through it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from wavegen.algebra.shifts import cancels
from wavegen.ir import Node, Value, f32
from wavegen.ir.analysis import backward_slice, carried_values, initial_values
from wavegen.ir.attributes import DIM, KIND, TENSOR
from wavegen.ir.divided import undivided
from wavegen.ir.opcodes import POINTWISE

Factor = tuple[str, Value]  # with mul or div

_FAR = 2.0**32  # beyond it, floats lie so far apart that a weight is 0 unless its score is the peak
_INVERSE = {"mul": "div", "div": "mul"}


@dataclass(frozen=True)
class Scaling:
    place: int  # of the peak, among the carried values
    kind: str  # max, or min
    old: Value
    new: Value
    factors: tuple[Factor, ...]
    nodes: tuple[Node, ...]  # that compute them, in order
    constants: frozenset[Value]  # what those take from outside the loop
    unguarded: frozenset[Node]  # those of the step that compute with the new peak as it is
    # Guards of the old peak, and what each guards. A part drops them, since exp(0 - new) may overflow.
    old_guards: tuple[tuple[Node, Value], ...]


def find_scaling(
    loop: Node, peak: int, kind: str, place: int, factors: Sequence[Factor], terms: Sequence[Sequence[Value]]
) -> Scaling | None:
    """Of the sum in `place`. Each term is the product of its values, summed along dims that the sum lacks."""
    step, roots = _Step(loop, peak, kind, loop.results[place].dims), [value for _, value in factors]
    old, new, inverse = step.old, step.new, [(_INVERSE[op], value) for op, value in factors]
    if new.dtype != f32 or not roots or not all(step.is_one_at_equal_peaks(root) for root in roots):
        return None
    if not cancels(factors, [old, new], step.nodes_behind(roots), step.same):
        return None
    for term in terms:
        nodes = step.nodes_behind(term)
        if old in (*term, *(value for node in nodes for value in node.inputs)) or not all(map(step.is_bounded, nodes)):
            return None
        if not cancels(
            [*(("mul", value) for value in term), *inverse], [new], step.nodes_behind([*term, *roots]), step.same
        ):
            return None
    nodes = step.nodes_behind(roots, with_guards=True)
    made = {old, new, *(value for node in nodes for value in node.results)}
    if any(value in step.changing for node in nodes for value in node.results):
        return None
    guards = tuple(
        (node, side)
        for node in nodes
        if node.op == "select" and (side := step.same.get(node)) and step.unscaled(side) is old
    )
    if guards and initial_values(loop)[place].constant != 0:
        return None
    constants = frozenset(value for node in nodes for value in node.inputs) - made
    used = step.nodes_behind([*roots, *(value for term in terms for value in term)])
    unguarded = frozenset(node for node in used if new in node.inputs and node.op not in ("select", kind))
    return Scaling(peak, kind, old, new, tuple(factors), tuple(nodes), constants, unguarded, guards)


class _Step:
    def __init__(self, loop: Node, peak: int, kind: str, dims: tuple[str, ...]) -> None:
        self.body, self.kind = loop.blocks[0], kind
        self.old, self.new = carried_values(loop)[peak], self.body.results[peak]
        self.shifted = {self.old, self.new}  # the values that the peaks reach
        self.changing = set(carried_values(loop)) - self.shifted  # and those that anything else of a step does
        self.same: dict[Node, Value] = {}  # for finite peaks, and up to rounding, each gives one of its inputs
        for node in self.body.nodes:
            if self.new in node.results:
                continue
            moves = node.op == "index" and (undivided(node[DIM]) == loop[DIM] or not set(node.result.dims) <= set(dims))
            if moves or node.op not in (*POINTWISE, "read", "argument", "size") or self.changing & set(node.inputs):
                self.changing.update(node.results)
            if not self.shifted.isdisjoint(node.uses()):
                self.shifted.update(node.results)
                if side := self._passed_on(node):
                    self.same[node] = side

    def _passed_on(self, node: Node) -> Value | None:
        if node.op == "cast" and node.inputs[0].dtype.is_float and node.result.dtype.is_float:
            return node.inputs[0]
        if node.op == self.kind:
            sign, (peak, limit) = -1 if self.kind == "max" else 1, sorted(node.inputs, key=self._is_steady)
            return peak if self._is_peak(peak) and sign * (limit.constant or 0) >= _FAR else None
        if node.op == "select" and (holds := self._test_of_finite_peak(node.inputs[0])) is not None:
            return node.inputs[1 if holds else 2] if node.inputs[2 if holds else 1].constant is not None else None
        return None

    def _test_of_finite_peak(self, condition: Value) -> bool | None:
        """What a comparison of a peak with an infinity gives."""
        if not (test := condition.made_by("eq", "ne", "lt", "le")):
            return None
        peak, limit = sorted(test.inputs, key=self._is_steady)
        peak = size.inputs[0] if (size := peak.made_by("abs")) else peak
        if not (self._is_peak(peak) and math.isinf(limit.constant or 0)):
            return None
        return bool(getattr(operator, test.op)(*(side.constant or 0 for side in test.inputs)))

    def _is_steady(self, value: Value) -> bool:
        return value not in self.changing and value not in self.shifted

    def _is_peak(self, value: Value) -> bool:
        return self.unscaled(value) in (self.old, self.new)

    def unscaled(self, value: Value) -> Value:
        """Without the factors that no step changes."""
        while (node := value.made_by("mul", "div", "neg", "cast", "broadcast")) and value is not self.new:
            moving = [x for x in node.inputs if not self._is_steady(x)]
            if len(moving) != 1 or (node.op == "div" and moving[0] is node.inputs[1]):
                break
            (value,) = moving
        return value

    def nodes_behind(self, values: Sequence[Value], with_guards: bool = False) -> list[Node]:
        """Those of the step that lie between the peaks and these values. Or all that the values need but the peaks."""
        needed, nodes = set(values), []
        for node in reversed(self.body.nodes):
            results = needed.intersection(node.results)
            if results and self.new not in results and (with_guards or results & self.shifted):
                needed.update([self.same[node]] if node in self.same and not with_guards else node.uses())
                nodes.append(node)
        return nodes[::-1]

    def _addends(self, exponent: Value, known: Sequence[Value] = ()) -> list[Value]:
        """The values of which it is a sum of multiples. Those that are `known` are not taken apart."""
        found, pending, seen = [], [exponent], set()
        while pending:
            if (value := self.unscaled(pending.pop())) in seen:
                continue
            seen.add(value)
            if value.node in self.same:
                pending.append(self.same[value.node])
            elif value not in known and (node := value.made_by("add", "sub")):
                pending += node.inputs
            else:
                found.append(value)
        return found

    def is_one_at_equal_peaks(self, factor: Value) -> bool:
        """It is so for an exponential of multiples of the peaks and of nothing else, once those cancel."""
        while factor.node in self.same:
            factor = self.same[factor.node]
        power = factor.made_by("exp", "exp2")
        return power is not None and set(self._addends(power.inputs[0])) == {self.old, self.new}

    def is_bounded(self, node: Node) -> bool:
        """A part's peak may be far lower than the whole loop's, so it must be a peak of what it is taken from."""
        if node.op not in ("exp", "exp2"):
            return True

        def is_contest(inner: Node) -> bool:
            is_mask = inner.op == "select" and any(math.isinf(side.constant or 0) for side in inner.inputs[1:])
            return (
                is_mask or inner.get(KIND, inner.op) == self.kind or self.unscaled(inner.results[0]).node is not inner
            )

        contenders = list(backward_slice([self.new], is_contest))
        moving = [x for x in self._addends(node.inputs[0], contenders) if x in self.changing]
        return bool(moving) and set(map(_identity, moving)) <= set(map(_identity, contenders))


def _identity(value: Value) -> object:
    """Two reads of one place count as one."""
    return (read[TENSOR], *read.inputs) if (read := value.made_by("read")) else value
