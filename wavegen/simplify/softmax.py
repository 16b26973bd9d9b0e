"""Algebra on `exp((x - peak) * rate)`, where the peak is a maximum over x.

Masking the max, the sum and the MMA one by one costs three selects for each element. But x is already `-inf` at
invalid positions for the sake of the max, and under a finite peak its exponential is the 0 that the others need.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import reduce

from wavegen.ir import Graph, Node, Value, f32
from wavegen.ir.analysis import backward_slice, carried_values, derive, initial_values
from wavegen.ir.attributes import DIM, FILL, KIND
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

_LOG2_E = math.log2(math.e)
# Below this, rounding an exponent to f32 changes its power of two by under 2^-15, so in 16 bits a weight of 1 stays 1.
_MILD_EXPONENT = 1024.0


def simplify_exponentials(graph: Graph, job: Job) -> Graph:
    return _Exponentials(graph, job).run(graph)


@dataclass(frozen=True)
class _Shifted:
    x: Value
    peak: Value
    rate: Value | None
    maximised: Value  # what the peak is a maximum of: x, or x under a mask


def _is_maximum(node: Node) -> bool:
    return node.op == "max" or (node.op == "reduce" and node[KIND] == "max")


class _Matcher:
    def __init__(self, users: dict[Value, list[Node]]) -> None:
        self.users = users
        self.bits: dict[Value, int] = {}  # a number for each value that enters a maximum
        self.covered: dict[Value, int] = {}  # the set of those that each is a maximum of, as bits

    def is_maximum_of(self, peak: Value, value: Value) -> bool:
        def sources(value: Value) -> list[Value]:
            return value.node.inputs if value.node and _is_maximum(value.node) else []

        def rule(value: Value, covered: list[int]) -> int:
            return reduce(operator.or_, covered, 1 << self.bits.setdefault(value, len(self.bits)))

        covered = derive(peak, sources, rule, self.covered)
        return value in self.bits and bool(covered >> self.bits[value] & 1)

    def __call__(self, exponent: Value) -> _Shifted | None:
        product = exponent.made_by("mul")
        choices = [product.inputs, product.inputs[::-1]] if product else [[exponent]]
        for difference, *rate in choices:
            if (subtraction := difference.made_by("sub")) and not any(factor.dims for factor in rate):
                x, peak = subtraction.inputs
                masks = (user for user in self.users[x] if user.op == "mask" and user.inputs[0] is x)
                forms = [x, *(mask.result for mask in masks if mask[FILL] == -math.inf)]
                found = [form for form in forms if form.type == difference.type and self.is_maximum_of(peak, form)]
                if found and len(peak.dims) < len(x.dims):
                    first = (value for value in backward_slice([peak], _is_maximum) if value in found)
                    return _Shifted(x, peak, rate[0] if rate else None, next(first) if found[1:] else found[0])
        return None


def _is_unbiased(x: Value) -> bool:
    """Whether x is a scaled product and nothing else. Any other x may be exact, and so deserves an exact difference."""
    while product := x.made_by("mul"):
        tiles = [factor for factor in product.inputs if factor.dims]
        if len(tiles) != 1:
            return False
        (x,) = tiles
    return x.made_by("tanh") is not None or ((mma := x.made_by("mma")) is not None and len(mma.inputs) == 2)


class _Exponentials(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.users = job, graph.users()
        self.match = _Matcher(self.users)
        self.intervals: dict[Value, tuple[float, float]] = {}
        exponents = (node.inputs[0] for node in graph.walk() if node.op in ("exp", "exp2"))
        self.shifted = {shifted.x for shifted in map(self.match, exponents) if shifted}
        # A carried value that only ever grows is at least its initial value.
        self.growing = {
            carried: initial
            for loop in graph.walk()
            if loop.op == "for"
            for carried, initial, result in zip(carried_values(loop), initial_values(loop), loop.blocks[0].results)
            if self.match.is_maximum_of(result, carried)
        }

    def _interval(self, value: Value) -> tuple[float, float]:
        return derive(value, self._bounding, self._interval_from, self.intervals)

    def _bounding(self, value: Value) -> list[Value]:
        node = value.node
        if value in self.growing:
            return [self.growing[value]]
        return node.inputs if node and (node.op in ("min", "broadcast") or _is_maximum(node)) else []

    def _interval_from(self, value: Value, intervals: list[tuple[float, float]]) -> tuple[float, float]:
        node = value.node
        if value.constant is not None:
            return value.constant, value.constant
        if value in self.growing:
            return intervals[0][0], math.inf
        if node and intervals:
            lows, highs = zip(*intervals)
            return (max(lows), max(highs)) if _is_maximum(node) else (min(lows), min(highs))
        return -math.inf, math.inf

    def _exp2(self, node: Node, shifted: _Shifted, x: Value) -> Value:
        builder, peak = self.builder, self[shifted.peak]
        factor = builder.constant(_LOG2_E if node.op == "exp" else 1, x.dtype)
        rate = builder.mul(self[shifted.rate], factor) if shifted.rate else factor
        if self.job.target.serial or not _is_unbiased(shifted.x) or rate.constant == 1:
            return builder.apply("exp2", builder.mul(builder.sub(x, peak), rate))
        # One FMA, in which `peak * rate` is rounded. A row in which that would show takes its peak off first.
        offset = builder.mul(peak, builder.apply("neg", rate))
        mild = builder.apply("lt", builder.apply("abs", offset), _MILD_EXPONENT)
        x = builder.emit("rare_sub", [x, peak, mild], x.type)
        return builder.apply("exp2", builder.apply("fma", x, rate, builder.select(mild, offset, 0)))

    def on_mul(self, node: Node) -> Value | list[Value]:
        """The maximum sees x rounded, so x must not fuse with the subtraction of its peak. An FMA fuses no further."""
        if node.result in self.shifted and node.result.dtype == f32:
            return self.builder.apply("fma", *self.all(node.inputs), -0.0)
        return self.default(node)

    def on_exp(self, node: Node) -> Value:
        if shifted := self.match(node.inputs[0]):
            return self._exp2(node, shifted, self[shifted.x])
        return self.builder.apply("exp2", self.builder.mul(self[node.inputs[0]], _LOG2_E if node.op == "exp" else 1))

    on_exp2 = on_exp

    def on_mask(self, node: Node) -> Value | list[Value]:
        return self._zeroed(node.inputs[0], node) if node[FILL] == 0 else self.default(node)

    def _zeroed(self, value: Value, mask: Node) -> Value:
        builder, image = self.builder, self[value]
        cast = value.made_by("cast")
        if cast and value.dtype.is_narrow and cast.inputs[0].dtype.bytes > value.dtype.bytes:  # slow to select
            return builder.cast(self._zeroed(cast.inputs[0], mask), value.dtype)
        exponential = value.made_by("exp", "exp2")
        shifted = self.match(exponential.inputs[0]) if exponential else None
        earlier = shifted.maximised.made_by("mask") if shifted else None
        if exponential and shifted and earlier and earlier.inputs[1:] == mask.inputs[1:]:
            image = self._exp2(exponential, shifted, self[shifted.maximised])
            slowest = self._interval(shifted.rate)[0] if shifted.rate else 1
            lowest = abs(self._interval(shifted.peak)[0])
            # A NaN peak fills its row's invalid positions too, which only a sum along that row may see.
            along_row = all(user.get(DIM) not in shifted.peak.dims for user in self.users[mask.result])
            if slowest > 0 and lowest < math.inf and along_row:
                return image
        return builder.emit("mask", [image, *self.all(mask.inputs[1:])], image.type, fill=0)
