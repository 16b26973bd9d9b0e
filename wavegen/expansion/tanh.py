"""A tanh with no branch for each element: a polynomial near 0, and `1 - 2 / (exp(2 |x|) + 1)` further out.

A wave whose elements are all near 0, as under a soft cap, votes to leave out the second form. The bits are the same.
"""

from __future__ import annotations

import math
from itertools import islice

from wavegen.ir import Value, Vector, boolean
from wavegen.ir.builder import Builder

from .fragments import FragmentBuilder

NEAR = 0.625
COEFFICIENTS = (-0.3333328392, 0.1333149125, -0.05374349527, 0.02065057904, -0.005717036599)  # of (tanh(x)/x - 1) / x^2
_WORTH_A_VOTE = 16  # elements of a thread
_A_VOTE = 32  # and the most that share one. With more, ptxas takes so many registers that it spills


def _near(builder: Builder, x: Value) -> Value:
    square, total = builder.mul(x, x), builder.constant(COEFFICIENTS[-1], x.type)
    for coefficient in COEFFICIENTS[-2::-1]:
        total = builder.apply("fma", total, square, coefficient)
    return builder.apply("fma", builder.apply("fma", total, square, 0.0), x, x)  # adding 0 keeps the sign of -0


def _anywhere(builder: Builder, x: Value) -> Value:
    size = builder.apply("abs", x)
    power = builder.apply("exp2", builder.mul(size, 2 / math.log(2)))
    far = builder.apply("fma", builder.apply("reciprocal", builder.add(power, 1)), -2, 1)
    far = builder.select(builder.apply("lt", x, 0), builder.apply("neg", far), far)
    return builder.select(builder.apply("lt", size, NEAR), _near(builder, x), far)


def _by_vote(builder: FragmentBuilder, elements: list[Value]) -> list[Value]:
    sizes = [builder.apply("abs", x) for x in elements]
    while len(sizes) > 1:  # as a tree, so that few maxima wait for one another
        sizes = [*sizes[2:], builder.apply("max", *sizes[:2])]
    is_far = builder.emit("vote", [builder.negate(builder.apply("lt", sizes[0], NEAR))], Vector(boolean))

    def anywhere() -> list[Value]:
        pinned = builder.node("pin", elements, [x.type for x in elements]).results  # or LLVM would lift the work out
        return [_anywhere(builder, x) for x in pinned]

    return builder.branch(is_far, anywhere, lambda: [_near(builder, x) for x in elements])


def expand_tanh(builder: FragmentBuilder, vectors: list[Value]) -> list[Value]:
    elements = [builder.gather([(x, index)]) for x in vectors for index in range(x.length)]
    if len(elements) < _WORTH_A_VOTE:
        return [_anywhere(builder, x) for x in vectors]
    results = (
        y for start in range(0, len(elements), _A_VOTE) for y in _by_vote(builder, elements[start : start + _A_VOTE])
    )
    return [builder.gather([(y, 0) for y in islice(results, x.length)]) for x in vectors]
