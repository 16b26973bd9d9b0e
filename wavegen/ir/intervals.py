"""Which integers of a traced graph fit in 32 bits, by interval arithmetic.

Indices and sizes mean i64. A call computes them in i32 where that is proved for all sizes below `WIDE_INDEX_SIZE`, or
is checked for its own. Only valid positions count, since the others may hold anything.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from itertools import product

from .analysis import carried_values, initial_values
from .attributes import DIM, KIND
from .divided import divided_size
from .graph import Node, Value
from .source import Traced
from .types import DType, i32, i64

Interval = tuple[int, int]  # the least value and the greatest

WIDE_INDEX_SIZE = 2**30  # below it, the sum of two positions fits in i32
_USUAL_SIZE = 2**10  # a product of three such sizes fits in i32, and a hash of an index does not

RANKINGS = ("argmax", "argmin", "topk")  # these give a value, and then its position
_BOUND_BY_SIZE = ("index", "size", "cumsum", *RANKINGS)

# These take their extremes where their operands do.
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
}


def index_dtype_for(sizes: Mapping[str, int]) -> DType:
    return i64 if any(size >= WIDE_INDEX_SIZE for size in sizes.values()) else i32


def proved_narrow(traced: Traced, compiled_in: Mapping[str, int], index_dtype: DType) -> set[Value]:
    """The values that fit at every size which a binary with this type of index takes."""
    largest = WIDE_INDEX_SIZE - 1 if index_dtype == i32 else limits_of(i64)[1]
    return _narrow(traced, lambda dim: (compiled_in[dim],) * 2 if dim in compiled_in else (0, largest))


def usually_narrow(traced: Traced) -> set[Value]:
    """The values that are worth a check for each call. One check covers them all, so there are two binaries at most."""
    return _narrow(traced, lambda dim: (0, _USUAL_SIZE))


def passes_check(traced: Traced, sizes: Mapping[str, int]) -> bool:
    if index_dtype_for(sizes) == i64:
        return False
    return usually_narrow(traced) <= _narrow(traced, lambda dim: (sizes[dim], sizes[dim]))


def _narrow(traced: Traced, size_of: Callable[[str], Interval]) -> set[Value]:
    """The integers whose exact value fits in i32. Carried ones are taken to fit, until a step shows otherwise."""
    nodes = [node for node in traced.graph.walk() if any(value.dtype.kind == "int" for value in node.results)]
    carried = {
        (argument, result): (first, following)
        for loop in nodes
        if loop.op == "iterate"
        for argument, result, first, following in zip(
            carried_values(loop), loop.results, initial_values(loop), loop.blocks[0].results
        )
        if result.dtype == i64
    }
    conditions = (node for node in traced.graph.walk() if node.op in ("where", "when"))
    masked = {traced.leader(dim) for node in conditions for term in node.inputs for dim in term.dims}

    def may_be_empty(dim: str) -> bool:
        return (leader := traced.leader(dim)) in masked or not (leader in traced.loops or size_of(leader)[0])

    def length(dim: str) -> Interval:
        least, greatest = size_of(traced.leader(dim))
        return divided_size(dim, least), divided_size(dim, greatest)

    while True:
        known = {value: limits_of(i32) for pair in carried for value in pair}
        narrow = set(known)
        for node in nodes:
            if node.blocks:  # now, and not in the next round, or each loop of a chain would take a round
                for first, *pair in zip(initial_values(node), carried_values(node), node.results):
                    if first not in narrow and (pair[0], pair[1]) in carried:
                        del carried[pair[0], pair[1]]
                        narrow.difference_update(pair)
                        known.update(dict.fromkeys(pair, limits_of(i64)))
                continue
            operands = [known.get(value) or limits_of(value.dtype) for value in node.inputs]
            if node.op == "reduce" and len(operands) == 1 and may_be_empty(node[DIM]):
                continue  # over nothing, it gives a limit of its dtype
            size = length(node[DIM]) if node.op in _BOUND_BY_SIZE else None
            exact, result = exact_interval(node, operands, size), node.results[-1]
            if exact and fits(exact, result.dtype):
                known[result] = exact
                narrow.update([result] if fits(exact, i32) else ())
        if all(map(narrow.issuperset, carried.values())):
            return narrow
        carried = {pair: sources for pair, sources in carried.items() if narrow.issuperset(sources)}


def limits_of(dtype: DType) -> Interval:
    low, high = i64.limits if dtype.is_float else dtype.limits
    return int(low), int(high)


def fits(interval: Interval, dtype: DType) -> bool:
    low, high = limits_of(dtype)
    return low <= interval[0] and interval[1] <= high


def _corners(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    values = [function(x, y) for x, y in product(a, b)]
    return min(values), max(values)


def exact_interval(node: Node, operands: list[Interval], size: Interval | None) -> Interval | None:
    """What the node gives as its last result if it does not wrap, where that is known."""
    op = node.op
    if size and op == "cumsum":
        return _corners(operator.mul, operands[0], (0, size[1])) if len(operands) == 1 else None
    if size and op in RANKINGS:
        lows, highs = zip((-1, size[1]), *operands[2:])
        return min(lows), max(highs)
    if size:
        return size if op == "size" else (0, max(size[1] - 1, 0))
    if op == "constant":
        return node.result.constant, node.result.constant
    if op in ("cast", "broadcast", "rename", "repeat"):
        return operands[0]
    if op == "take":
        return min(operands[0][0], 0), max(operands[0][1], 0)
    if op == "select" or (op == "reduce" and node[KIND] in ("min", "max")):
        lows, highs = zip(*operands[op == "select" :])
        return min(lows), max(highs)
    if op in _MONOTONE:
        return _corners(_MONOTONE[op], *operands)
    if op in ("floordiv", "mod"):
        return _divided(op, *operands)
    if op in ("shl", "shr"):  # the language keeps the count below the width
        low, high = (min(max(count, 0), 63) for count in operands[1])
        return _corners(operator.lshift if op == "shl" else operator.rshift, operands[0], (low, high))
    if op in ("and", "or", "xor"):
        return _bitwise(op, *operands)
    return None


def _divided(op: str, a: Interval, b: Interval) -> Interval:
    """Division by 0 gives 0."""
    if op == "mod":
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    if b[0] > 0:
        return _corners(operator.floordiv, a, b)
    return _corners(operator.mul, a, (-1 if b[0] < 0 else 0, 1))


def _bitwise(op: str, a: Interval, b: Interval) -> Interval:
    if op == "and" and (ceilings := [high for low, high in (a, b) if low >= 0]):
        return 0, min(ceilings)
    power = 1 << max((~end if end < 0 else end).bit_length() for end in (*a, *b))
    return -power if min(a[0], b[0]) < 0 else 0, power - 1
