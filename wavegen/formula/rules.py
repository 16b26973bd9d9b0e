"""The gradient of each op. A rule takes a node, its result's gradient and an input's place, and gives that input's.

Whoever calls it sums the answer over the dims that an elementwise op's input lacks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from wavegen.ir import Error, Node, Value, bf16, f32
from wavegen.ir.attributes import DIM, DIMS, GROUP, KIND, NAMES, REVERSE, TF32
from wavegen.ir.divided import divisor_of
from wavegen.ops.elementwise import cos, exp, log, sin, where
from wavegen.ops.expression import Expression, ValueLike, operand
from wavegen.ops.promotion import convert

from .builder import dims_of, indexed, tile
from .factored import Gradient, as_factor, building, product_of, with_totals_in_exponents
from .formula import Sizes
from .settling import is_unsettled

Rule = Callable[[Node, Gradient, int, Sizes], Gradient | None]

# The derivative of y = f(x), as factors.
_DERIVATIVES: dict[str, Callable[[Expression, Expression], Sequence[ValueLike]]] = {
    "exp": lambda x, y: [y],
    "exp2": lambda x, y: [y, math.log(2)],
    "expm1": lambda x, y: [y + 1],
    "log": lambda x, y: [1 / x],
    "log2": lambda x, y: [1 / x, 1 / math.log(2)],
    "log1p": lambda x, y: [1 / (x + 1)],
    "sqrt": lambda x, y: [0.5 / y],
    "rsqrt": lambda x, y: [-0.5 * y * y * y],
    "tanh": lambda x, y: [1 - y * y],
    "reciprocal": lambda x, y: [y * (1 - y)],  # a sigmoid: see `sources`
    "erf": lambda x, y: [exp(-(x * x)), 2 / math.sqrt(math.pi)],
    "sin": lambda x, y: [cos(x)],
    "cos": lambda x, y: [-sin(x)],
    "abs": lambda x, y: [where(x > 0, 1.0, where(x < 0, -1.0, 0.0))],
}


def sources(node: Node) -> Sequence[Value]:
    """The inputs that the rules count. A sigmoid is traced as `1 / (exp(-x) + 1)`, whose parts may overflow."""
    if node.op != "reciprocal":
        return node.inputs
    value = node.result
    for op in ("reciprocal", "add", "exp", "neg"):
        if not (made := value.made_by(op)):  # it was folded into a constant
            return ()
        value = made.inputs[0]
    return [value]


def _times(gradient: Gradient, *factors: ValueLike) -> Gradient:
    return gradient.times(*(operand(factor).value for factor in factors))


def _function(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    return _times(gradient, *_DERIVATIVES[node.op](Expression(sources(node)[0]), Expression(node.result)))


def _div(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    scaled = _times(gradient, 1 / Expression(node.inputs[1]))
    return -replace(scaled, factors=(*scaled.factors, as_factor(node.result))) if place else scaled


def _mod(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    return -gradient.times(building().apply("floordiv", *node.inputs)) if place else gradient


def _pow(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    (x, y), power = map(Expression, node.inputs), Expression(node.result)
    if place:
        return _times(gradient, where((x == 0) & (y >= 0), 0.0, power * log(x)))
    return _times(gradient, where(y == 0, 0.0, y * x ** (y - 1)))


def _extreme(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    """A tie halves it."""
    own, other = Expression(node.inputs[place]), Expression(node.inputs[1 - place])
    loses = own < other if node.op == "max" else own > other
    return _times(gradient, where(own == other, 0.5, 1.0)).where(operand(loses).value, holds=False)


def _reduce(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    """Ties share the gradient of an extreme. To find them, all must compare the very same bits."""
    builder, x, peak, group = building(), node.inputs[0], node.result, node.get(GROUP, 0)
    gradient = _ungrouped(gradient, node)
    if node[KIND] == "add":
        return gradient
    if is_unsettled(x):
        x = builder.emit("settled", [x], x.type)
        peak = builder.reduce(node[KIND], x, node[DIM], group)
    ties = builder.cast(builder.apply("eq", x, peak), f32)
    share = builder.apply("div", 1, builder.reduce("add", ties, node[DIM], group))
    return gradient.times(ties, builder.repeat(share, x.tile))


def _ungrouped(gradient: Gradient, node: Node) -> Gradient:
    """Each position gets the gradient of its group."""
    return Gradient(building().repeat(gradient.value(), tile(f32, [node[DIM]]))) if GROUP in node else gradient


def _repeat(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    builder, ((coarse, fine),) = building(), node[NAMES]
    inside, outside = gradient.split([fine])
    members = builder.spread(builder.mul(gradient.core, product_of(inside)), [fine])
    return Gradient(
        builder.reduce("add", members, fine, divisor_of(coarse) // divisor_of(fine)), outside, gradient.negated
    )


def _best(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    builder = building()
    return _ungrouped(gradient, node).where(builder.apply("eq", builder.index(node[DIM]), node.results[1]))


def _topk(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    return scattered(gradient, {node[DIM]: node.results[1]}, node.inputs[0].dims)


def _cumsum(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    """The scan the other way. There, a position's decay is that of the one after it."""
    builder, dim, step = building(), node[DIM], -1 if node.get(REVERSE) else 1

    def shifted(value: Value, by: int) -> Value:
        return builder.lookup(value, {dim: builder.add(builder.index(dim), by)}) if dim in value.dims else value

    inside, outside = gradient.split([dim])
    terms = builder.spread(builder.mul(gradient.core, product_of(inside)), [dim])
    if unmoved := _before_moving(terms, dim, -step):  # the scan goes first, as a loop has the state before at hand
        inputs = [unmoved, *node.inputs[1:]]
    else:
        inputs = [terms, *(shifted(decay, step) for decay in node.inputs[1:])]
    attrs = {"reverse": True} if step > 0 else {}
    states = builder.emit("cumsum", inputs, tile(f32, dims_of(inputs)), dim=dim, **attrs)
    scanned = Gradient(shifted(states, step) if unmoved else states, outside, gradient.negated)
    if place:
        scanned = scanned.times(shifted(node.result, -step))
    for other in sorted(set(node.result.dims) - set(node.inputs[place].dims)):
        scanned = scanned.summed(other)
    return scanned


def _before_moving(value: Value, dim: str, by: int) -> Value | None:
    """What a scatter took, if all that it did was to move each element so far along the dim."""
    scatter = value.made_by("scatter")
    is_along = scatter and scatter[DIMS] == (dim,) and scatter.inputs[0].dims == value.dims
    shift = scatter.inputs[1].made_by("add", "sub") if scatter and is_along else None
    if not (scatter and shift and indexed(shift.inputs[0]) == dim):
        return None
    return scatter.inputs[0] if shift.inputs[1].constant == (by if shift.op == "add" else -by) else None


def _mma(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    """Another MMA, with operands of the same dtype. 8 bits are too few for a gradient, so those take bf16."""
    builder, other, gradient = building(), node.inputs[1 - place], _ungrouped(gradient, node)
    if other.made_by("decompress"):
        raise Error("no gradient flows through wg.sparse_mma; pass what it takes through wg.detach", node.location)
    dtype = other.dtype if other.dtype.bytes > 1 else bf16
    summed = sorted(set(other.dims) - set(node.inputs[place].dims), key=sizes.__getitem__)
    depths = [dim for dim in summed if dim in gradient.dims]
    if not depths:
        gradient = gradient.times(convert(builder, other, f32))
    else:
        dim = depths[-1]
        summed.remove(dim)
        (inside, outside), core = gradient.split([dim]), gradient.core
        # A factor joins the operand that is computed anyway. That keeps `1 / total` with the weights.
        wide = cast.inputs[0] if (cast := other.made_by("cast")) else other
        if wide.dtype == f32 and not wide.made_by("read") and dims_of(inside) <= set(other.dims) and dim in core.dims:
            other = product_of(with_totals_in_exponents([*inside, wide])) if inside else other
        else:
            core = builder.mul(core, product_of(inside))
        attrs = {"tf32": True} if TF32 in node else {}
        operands = [convert(builder, each, dtype) for each in (core, other)]
        product = builder.emit("mma", operands, tile(f32, dims_of(operands) - {dim}), dim=dim, **attrs)
        gradient = Gradient(product, outside, gradient.negated)
    for dim in summed:
        gradient = gradient.summed(dim)
    return gradient


def scattered(gradient: Gradient, at: dict[str, Value], dims: Sequence[str]) -> Gradient:
    """The gradient of what has `dims`, and was looked up at these positions."""
    at = {dim: position for dim, position in at.items() if indexed(position) != dim}
    if not at:
        return gradient
    inside, outside = gradient.split({*at, *(gradient.dims - set(dims))})
    builder = building()
    return Gradient(
        builder.scatter(builder.mul(gradient.core, product_of(inside)), at, dims), outside, gradient.negated
    )


def _lookup(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    return scattered(gradient, dict(zip(node[DIMS], node.inputs[1:])), node.inputs[0].dims)


def _scatter(node: Node, gradient: Gradient, place: int, sizes: Sizes) -> Gradient:
    builder = building()
    return Gradient(
        builder.lookup(builder.spread(gradient.value(), node[DIMS]), dict(zip(node[DIMS], node.inputs[1:])))
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(_DERIVATIVES, _function),
    **dict.fromkeys(("add", "cast", "broadcast", "settled"), lambda node, gradient, place, sizes: gradient),
    **dict.fromkeys(("detach", "floordiv", "floor", "ceil", "round", "bitcast"), lambda *_: None),
    "sub": lambda node, gradient, place, sizes: -gradient if place else gradient,
    "neg": lambda node, gradient, place, sizes: -gradient,
    "mul": lambda node, gradient, place, sizes: gradient.times(node.inputs[1 - place]),
    "fma": lambda node, gradient, place, sizes: gradient.times(node.inputs[1 - place]) if place < 2 else gradient,
    "select": lambda node, gradient, place, sizes: gradient.where(node.inputs[0], holds=place == 1),
    "div": _div,
    "mod": _mod,
    "pow": _pow,
    "max": _extreme,
    "min": _extreme,
    "reduce": _reduce,
    "mma": _mma,
    "repeat": _repeat,
    "argmax": _best,
    "argmin": _best,
    "topk": _topk,
    "cumsum": _cumsum,
    "lookup": _lookup,
    "scatter": _scatter,
}
