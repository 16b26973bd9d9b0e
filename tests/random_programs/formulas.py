"""Random leaves and elementwise ops. Each function gives source text."""

import math
import re

from . import accesses
from .bounded import FLOATS
from .program import DTYPES

ARITHMETIC = ("{0} + {1}", "{0} - {1}", "{0} * {1}", "wg.maximum({0}, {1})", "wg.minimum({0}, {1})", "{0} * 2 + {1}")
_ON_INTEGERS = ("{0} // {1}", "{0} % {1}", "{0} & {1}", "{0} | {1}", "{0} ^ {1}", "{0} << ({1} & 3)", "{0} >> {1}")
_UNARY = ("-{0}", "wg.abs({0})", "2 + abs(+{0})", "{0} ** 2", "{0} * 0.5", "{0} // 3", "{0} % 4", "1 - {0}")
_UNARY += ("wg.round({0} * 0.5)", "wg.floor({0} * 0.25) + wg.round({0})", "wg.ceil({0} * 0.5)")
_UNARY_ON_INTEGERS = (
    "~{0}",
    "({0} << 4) >> 4",
    "100 * {0} // 7",
    "(100 // {0}) + (-7 % {0})",
    "(6 & {0}) + (9 | {0}) + (-1 ^ {0})",
    "(3 << {0}) + (-100 >> {0})",
)
_INEXACT = (
    "wg.exp(wg.minimum({0}, 3))",
    "wg.exp2(-wg.abs({0}))",
    "wg.log(wg.abs({0}) + 1)",
    "wg.log2(wg.abs({0}) + 2)",
    "wg.log1p(wg.abs({0}) * 0.01)",
    "wg.expm1(wg.tanh({0}))",
    "wg.sqrt(wg.abs({0}))",
    "wg.rsqrt(wg.abs({0}) + 1)",
    "wg.tanh({0})",
    "wg.sigmoid({0})",
    "wg.erf({0})",
    "wg.sin(wg.tanh({0}))",
    "wg.cos(wg.tanh({0}))",
    "{0} / 3",
    "{0} * 0.1",
    "1 / (wg.abs({0}) + 1)",
    "2 ** wg.tanh({0})",
    "(wg.abs(wg.tanh({0})) + 1) ** 1.5",
)


def leaf(draft, dims, dtype):
    if draft.chance(0.4) and (text := accesses.read_back(draft, dims, dtype)):
        return text
    if draft.chance(0.05):
        return f"wg.full([{', '.join(sorted(dims))}], {_number(draft, dtype)})"
    if draft.chance(0.08):
        total = " + ".join(map(draft.index, (*sorted(dims), *draft.open_units))) or "wg.size(D)"
        if draft.large and draft.chance(0.5):
            return f"(({total}) * {draft.large_operand(2**31 + 1)} + {draft.large_operand(draft.large_number())}) % 7"
        return f"({total}) % 5"
    return accesses.read(draft, dims, dtype)


def _number(draft, dtype):
    if dtype in FLOATS and draft.nonfinite and draft.chance(0.5):
        number = draft.pick(math.nan, math.inf, -math.inf)
        return draft.scalar(number) if draft.chance(0.5) else f"float('{number}')"
    if dtype == "i64" and draft.large:
        return draft.large_operand(draft.large_number() + 1)
    return draft.pick("0", "2", draft.scalar(1.0))


def elementwise(draft, value, dims, dtype, depth, exact):
    """`value` makes the operands."""
    first = dims if draft.chance(0.8) else draft.some(dims)
    second = (dims - first) | draft.some(first)
    kind = draft.pick("binary", "binary", "binary", "unary", "unary", "where", "cast")
    if kind == "cast":
        return value(dims, draft.pick(*DTYPES) if exact else "f32", depth, exact)
    if kind == "where":
        choices = [value(first, dtype, depth, exact)]
        if dtype in FLOATS and draft.chance(0.3):
            choices.append(_number(draft, dtype))
        else:
            choices.append(value(draft.some(dims), dtype, depth - 1, exact))
        return f"wg.where({value(second, 'bool', depth - 1)}, {', '.join(choices)})"
    if dtype == "bool":
        source = draft.pick("bool", "f32", draft.pick("i64", "u32") if draft.large else "i32", draft.byte or draft.half)
        operator = draft.pick(*"&|^") if source == "bool" else draft.pick("<", "<=", "==", "!=", ">", ">=")
        return f"~({value(first, source, depth)} {operator} {value(second, source, depth - 1)})"
    if kind == "unary":
        forms = _INEXACT if not exact else _UNARY if dtype in FLOATS else (*_UNARY, *_UNARY_ON_INTEGERS)
        form = draft.pick(*forms)
        form = re.sub(r"-(?=\d)", "", form) if dtype.startswith("u") else form  # such a number would not fit
        return form.format(value(dims, dtype, depth, exact))
    forms = [*ARITHMETIC, *(_ON_INTEGERS if dtype not in FLOATS else () if exact else ["{0} / (wg.abs({1}) + 1)"])]
    operands = value(first, dtype, depth, exact), value(second, dtype, depth - 1, exact)
    return draft.pick(*forms).format(*draft.rng.sample(operands, 2))
