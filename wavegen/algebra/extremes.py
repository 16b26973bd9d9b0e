"""A maximum sees a product rounded. Fused with the subtraction of that maximum, a large product would not cancel."""

from __future__ import annotations

from collections.abc import Collection

from wavegen.ir import Block, Value
from wavegen.ir.analysis import backward_slice, tainted
from wavegen.ir.attributes import KIND

_EXTREMES = "max", "min", "reduce", "fold", "scan", "topk", "argmax", "argmin"
_EXACT = "neg", "select", "mask", "broadcast", "detach", "settled"


def _is_extreme(value: Value) -> bool:
    node = value.made_by(*_EXTREMES)
    return node is not None and node.get(KIND) != "add" and any(each.dtype.is_float for each in node.results)


def products_beside_extremes(body: Block, ignored: Collection[Value] = ()) -> set[Value]:
    """Those that are added to, or taken from, what follows from a maximum or a minimum. They must not fuse."""
    extremes, sides = tainted(body, lambda value: _is_extreme(value) and value not in ignored), []
    for node in (node for node in body.walk() if node.op in ("add", "sub")):
        for x, other in (node.inputs, node.inputs[::-1]):
            is_statistic = len(other.dims) < len(x.dims) or other.made_by("repeat", "broadcast") or _is_extreme(other)
            sides += [x] if is_statistic and other in extremes else []
    return {value for value in backward_slice(sides, lambda node: node.op in _EXACT) if value.made_by("mul")}
