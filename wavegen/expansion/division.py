"""Divides many numbers by one, with one reciprocal.

With r the rounded 1 / b, and q the rounded a * r, an FMA gives the remainder q * b - a, and a second one takes r times
that off q. The result is the correctly rounded a / b (Brisebarre, Muller and Raina, 2004), provided that nothing on
the way overflows or underflows. A wave in which something might divides in the plain way.
"""

from __future__ import annotations

import math

from wavegen.ir import Node, Value, Vector, boolean
from wavegen.ir.attributes import UNDERFLOWS
from wavegen.job import Job
from wavegen.layout.layout import layout_of

from .fragments import FragmentBuilder, Fragments
from .groups import expand_repeat

_LARGEST_DIVISOR = 2.0**60  # and its reciprocal the least, so a dividend below 2^-100 has a quotient below 2^-40
_LEAST_DIVIDEND = 2.0**-100  # the remainder lies up to 47 bits below it
_QUOTIENTS = 2.0**-124, 2.0**66  # normal numbers, and finite ones even times the largest divisor
_WORTH_A_RECIPROCAL = 4  # of a thread's quotients for each divisor


def unrepeated_divisor(node: Node) -> tuple[Value, list[Node]]:
    """With the `repeat` nodes that lead from it to the division."""
    divisor, repeats = node.inputs[1], list[Node]()
    while repeat := divisor.made_by("repeat"):
        divisor, repeats = repeat.inputs[0], [repeat, *repeats]
    return divisor, repeats


def shares_divisors(node: Node, job: Job) -> bool:
    """The CPU divides a whole vector at once, and LLVM multiplies in place of dividing by a power of two."""
    known = node.inputs[1].constant
    if job.target.serial or not node.result.dtype.is_float or (known and abs(math.frexp(known)[0]) == 0.5):
        return False
    quotients, divisors = (layout_of(value.tile).registers for value in (node.result, unrepeated_divisor(node)[0]))
    return quotients >= _WORTH_A_RECIPROCAL * divisors


def divide_by_reciprocal(builder: FragmentBuilder, node: Node, a: Fragments, b: Fragments) -> Fragments:
    unrepeated, repeats = unrepeated_divisor(node)
    layout, rows = layout_of(node.result.tile), layout_of(unrepeated.tile)
    dividends, divisors = a.vectors(builder, layout), b.vectors(builder, rows)
    sizes = [builder.apply("abs", divisor) for divisor in divisors]

    def spread(vectors: list[Value]) -> list[Value]:
        fragments = Fragments.of(rows.dims, rows.fragments, vectors)
        for repeat in repeats:
            fragments = expand_repeat(repeat, fragments)
        return fragments.vectors(builder, layout)

    def scalars(vectors: list[Value]) -> list[Value]:
        return [builder.gather([(vector, index)]) for vector in vectors for index in range(vector.length)]

    def in_range(size: Value) -> Value:
        return builder.all(
            [builder.apply("le", 1 / _LARGEST_DIVISOR, size), builder.apply("le", size, _LARGEST_DIVISOR)]
        )

    usual = list(map(in_range, sizes))
    highs = spread([builder.mul(size, _QUOTIENTS[1]) for size in sizes])
    lows = spread([builder.apply("max", builder.mul(size, _QUOTIENTS[0]), _LEAST_DIVIDEND) for size in sizes])
    for x, low, high in zip(*map(scalars, (dividends, lows, highs))):  # LLVM would pack vectors of bools into bytes
        size = builder.apply("abs", x)
        usual.append(builder.apply("le", size, high))
        if not node.get(UNDERFLOWS):
            usual.append(builder.apply("or", builder.apply("le", low, size), builder.apply("eq", x, 0)))

    def plainly() -> list[Value]:
        return [builder.apply("div", x, divisor) for x, divisor in zip(dividends, spread(divisors))]

    def corrected(x: Value, sign: Value, size: Value, reciprocal: Value) -> Value:
        """In this form, and with the divisor's sign moved to the dividend, a zero keeps its sign too."""
        x = builder.mul(x, sign)
        near = builder.mul(x, reciprocal)
        excess = builder.apply("fma", near, size, builder.apply("neg", x))
        return builder.apply("fma", excess, builder.apply("neg", reciprocal), near)

    def quickly() -> list[Value]:
        signs = [builder.select(builder.apply("lt", x, 0), builder.constant(-1, x.type), 1) for x in divisors]
        reciprocals = [builder.apply("div", 1, size) for size in sizes]
        return list(map(corrected, dividends, spread(signs), spread(sizes), spread(reciprocals)))

    unusual = builder.emit("vote", list(map(builder.negate, usual)), Vector(boolean))
    return Fragments.of(layout.dims, layout.fragments, builder.branch(unusual, plainly, quickly))
