"""Algebra on `exp((x - peak) * rate)`, where the peak is a maximum over x.

Masking the max, the sum and the MMA one by one costs three selects for each element. But x is already `-inf` at
invalid positions for the sake of the max, and under a finite peak its exponential is the 0 that the others need.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from wavegen.algebra.extremes import products_beside_extremes
from wavegen.ir import DType, Graph, Node, Value, bf16, f4e2m1, f8e8m0, f32
from wavegen.ir.analysis import carried_values, derive, initial_values
from wavegen.ir.attributes import DIM, FILL
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

from .peaks import Matcher, Shifted, factor_rates, is_maximum, replaces_minus_infinity, scaled

_LOG2_E = math.log2(math.e)
# Below this, rounding an exponent to f32 changes its power of two by under 2^-15, so in 16 bits a weight of 1 stays 1.
_MILD_EXPONENT = 1024.0
_LEAST_FINITE = -(2.0**128)


def simplify_exponentials(graph: Graph, job: Job) -> Graph:
    graph = factor_rates(graph)
    return _Exponentials(graph, job).run(graph)


def _is_unbiased(x: Value) -> bool:
    """Whether x is a scaled product and nothing else. Any other x may be exact, and so deserves an exact difference."""
    while product := x.made_by("mul", "div"):
        tiles = [factor for factor in product.inputs if factor.dims]
        if len(tiles) != 1:
            return False
        (x,) = tiles
    return x.made_by("tanh") is not None or ((mma := x.made_by("mma")) is not None and len(mma.inputs) == 2)


def _scaled_product(x: Value) -> Node | None:
    """The multiplication, if x is an MMA's result times a scalar."""
    tile, _ = scaled(x) or (x, x)
    return x.node if tile is not x and tile.made_by("mma") else None


def _was_held_by(wide: Value, dtype: DType) -> bool:
    """Whether an f32 comes from that 16-bit float, or from what lowering takes straight to it."""
    while repeat := wide.made_by("repeat"):
        (wide,) = repeat.inputs
    if not (cast := wide.made_by("cast")):
        return False
    (source,) = cast.inputs
    is_field = source.dtype.kind == "int" and source.made_by("and", "shr") is not None
    return is_field or source.dtype in (dtype, f4e2m1) or (source.dtype, dtype) == (f8e8m0, bf16)


def _is_slow_to_select(cast: Node) -> bool:
    """Whether it packs numbers into registers. Arithmetic on narrow floats may be done on them as they are."""
    (wide,), dtype = cast.inputs, cast.result.dtype
    node = wide.made_by("add", "sub", "mul")
    sources = [x for x in node.inputs if x.constant is None] if node else [wide]
    is_packed = dtype.bytes == 2 and all(_was_held_by(source, dtype) for source in sources)
    return dtype.is_narrow and wide.dtype.bytes > dtype.bytes and not is_packed


class _Exponentials(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.users = job, graph.users()
        self.match = Matcher(self.users)
        self.intervals: dict[Value, tuple[float, float]] = {}
        self.rounded = products_beside_extremes(graph.body)
        # A carried value that only ever grows is at least its initial value.
        self.growing: dict[Value, Value] = {}
        for loop in reversed([node for node in graph.walk() if node.op == "for"]):  # inner loops first
            for carried, initial, result in zip(carried_values(loop), initial_values(loop), loop.blocks[0].results):
                inner = result.made_by("for")
                least = self.growing.get(carried_values(inner)[inner.results.index(result)]) if inner else None
                if self.match.is_maximum_of(least or result, carried):
                    self.growing[carried] = initial

    def _interval(self, value: Value) -> tuple[float, float]:
        return derive(value, self._bounding, self._interval_from, self.intervals)

    def _bounding(self, value: Value) -> list[Value]:
        node = value.node
        if value in self.growing:
            return [self.growing[value]]
        return node.inputs if node and (node.op in ("min", "broadcast") or is_maximum(node)) else []

    def _interval_from(self, value: Value, intervals: list[tuple[float, float]]) -> tuple[float, float]:
        node = value.node
        if value.constant is not None:
            return value.constant, value.constant
        if value in self.growing:
            return intervals[0][0], math.inf
        if replaces_minus_infinity(value):
            return _LEAST_FINITE, math.inf
        if node and intervals:
            lows, highs = zip(*intervals)
            return (max(lows), max(highs)) if is_maximum(node) else (min(lows), min(highs))
        return -math.inf, math.inf

    def _rate(self, node: Node, shifted: Shifted) -> Value:
        factor = self.builder.constant(_LOG2_E if node.op == "exp" else 1, node.result.dtype)
        return self.builder.mul(self[shifted.rate], factor) if shifted.rate else factor

    def _is_one_fma(self, node: Node, shifted: Shifted) -> bool:
        return not self.job.target.serial and _is_unbiased(shifted.x) and self._rate(node, shifted).constant != 1

    def _rate_is_positive(self, shifted: Shifted) -> bool:
        return not shifted.rate or self._interval(shifted.rate)[0] > 0

    def _exp2(self, node: Node, shifted: Shifted, x: Value, conditions: Sequence[Value] = ()) -> Value:
        """Only an FMA takes a mask's conditions. It then gives 0 at invalid positions, whatever the peak and rate."""
        builder, peak, rate = self.builder, self[shifted.peak], self._rate(node, shifted)
        if not self._is_one_fma(node, shifted):
            return builder.apply("exp2", builder.mul(builder.sub(x, peak), rate))
        # One FMA, in which `peak * rate` is rounded. A row in which that would show takes its peak off first.
        offset = builder.mul(peak, builder.apply("neg", rate))
        mild, early = builder.apply("lt", builder.apply("abs", offset), _MILD_EXPONENT), []
        if conditions and not self._rate_is_positive(shifted):  # any other rate is applied ahead of the mask
            positive = builder.apply("lt", 0, rate)
            mild, early = builder.all([mild, positive]), [builder.select(positive, 1, rate)]
            rate = builder.select(positive, rate, 1)
        x = builder.emit("rare_sub", [x, peak, mild, *early], x.type)
        x = self._masked(x, conditions, -math.inf) if conditions else x
        return builder.apply("exp2", builder.apply("fma", x, rate, builder.select(mild, offset, 0)))

    def _masked(self, value: Value, conditions: Sequence[Value], fill: float) -> Value:
        return self.builder.emit("mask", [value, *conditions], value.type, fill=fill)

    def on_mul(self, node: Node) -> Value | list[Value]:
        """The maximum sees x rounded, so x must not fuse with the subtraction of its peak. An FMA fuses no further."""
        if node.result in self.rounded and node.result.dtype == f32:
            return self.builder.apply("fma", *self.all(node.inputs), -0.0)
        return self.default(node)

    def on_add(self, node: Node) -> Value | list[Value]:
        """Of two products, the MMA's fuses with the sum. The other may repeat itself, as one of distances does."""
        for side, other in (node.inputs, node.inputs[::-1]):
            if (product := _scaled_product(side)) and other.made_by("mul") and not self.job.target.serial:
                return self.builder.apply("fma", *self.all([*product.inputs, other]))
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
        if cast and _is_slow_to_select(cast):
            return builder.cast(self._zeroed(cast.inputs[0], mask), value.dtype)
        choice = value.made_by("select")
        if choice and choice.inputs[2].constant == 0 and choice.inputs[1].made_by("exp", "exp2"):
            if choice.inputs[1].type == value.type:  # as in dropout, which would else take each exponential twice
                return builder.select(self[choice.inputs[0]], self._zeroed(choice.inputs[1], mask), 0)
        exponential, conditions = value.made_by("exp", "exp2"), self.all(mask.inputs[1:])
        shifted = self.match(exponential.inputs[0]) if exponential else None
        earlier = shifted.maximised.made_by("mask") if shifted else None
        if exponential and shifted and earlier and earlier.inputs[1:] == mask.inputs[1:]:
            x, is_finite = self[shifted.maximised], abs(self._interval(shifted.peak)[0]) < math.inf
            # A NaN peak fills its row's invalid positions too, which only a sum along that row may see.
            along_row = all(user.get(DIM) not in shifted.peak.dims for user in self.users[mask.result])
            if self._rate_is_positive(shifted) and is_finite and along_row:
                return self._exp2(exponential, shifted, x)
            if self._is_one_fma(exponential, shifted):  # a branch after the exponentials would part them from the sum
                return self._exp2(exponential, shifted, x, conditions)
            image = self._exp2(exponential, shifted, x)
        return self._masked(image, conditions, 0)
