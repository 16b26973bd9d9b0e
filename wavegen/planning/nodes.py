"""What the planner needs to know of each op."""

from __future__ import annotations

from collections.abc import Iterable

from wavegen.ir import Node, Value
from wavegen.ir.attributes import DIM, DIMS, GROUP
from wavegen.ir.divided import undivided
from wavegen.ir.opcodes import POINTWISE

# Each element of the result comes from one place in each input, or in memory.
_CHEAP = {*POINTWISE, "argument", "size", "read", "repeat", "detach", "random", "decompress"}
# Their results exist only in memory.
ALWAYS_STORED = ("scatter", "settled")


def is_anchor(node: Node) -> bool:
    """An *anchor* combines or moves elements. Kernels are built around these, and all else is fused to them."""
    return node.op not in _CHEAP


def folded_dim(node: Node) -> str | None:
    """The undivided dim that a reduction takes away. A loop can walk it."""
    return undivided(node[DIM]) if node.op in ("reduce", "mma") and GROUP not in node else None


def dims_needed_whole(node: Node) -> tuple[str, ...]:
    return tuple(map(undivided, node[DIMS])) if node.op == "lookup" else ()


def crossed_dims(node: Node) -> set[str]:
    """The undivided dims along which an element of the result depends on other positions."""
    if not is_anchor(node):
        return set()
    return set(map(undivided, [node[DIM]] if DIM in node else node.get(DIMS, ())))


def leaders(values: Iterable[Value]) -> set[str]:
    return {undivided(dim) for value in values for dim in value.dims}


def node_of(value: Value) -> Node:
    assert value.node, "a formula has no block arguments"
    return value.node
