"""What the planner needs to know of each op."""

from __future__ import annotations

from collections.abc import Iterable

from wavegen.formula.builder import indexed
from wavegen.ir import Node, Value
from wavegen.ir.attributes import DIM, DIMS, GROUP, INTO, KIND, REVERSE
from wavegen.ir.divided import undivided
from wavegen.ir.opcodes import POINTWISE

# Each element of the result comes from one place in each input, or in memory.
_CHEAP = {*POINTWISE, "argument", "size", "read", "repeat", "detach", "random", "decompress"}
# Their results exist only in memory.
ALWAYS_STORED = ("scatter", "settled", "dot")
SCANS = ("cumsum", "scan")
FOLDS = ("reduce", "mma", "argmax", "argmin")


def is_anchor(node: Node) -> bool:
    """An *anchor* combines or moves elements. Kernels are built around these, and all else is fused to them."""
    return node.op not in _CHEAP


def folded_dim(node: Node) -> str | None:
    """The undivided dim that a reduction takes away. A loop can walk it."""
    return undivided(node[DIM]) if node.op in FOLDS and GROUP not in node else None


def summed_dim(node: Node) -> str | None:
    """The same, if the reduction adds."""
    return folded_dim(node) if node.op in ("reduce", "mma") and node.get(KIND, "add") == "add" else None


def dims_needed_whole(node: Node) -> set[str]:
    """A loop can also walk the dim of a scan."""
    return crossed_dims(node) if node.op in ("lookup", "topk", "dot", *SCANS) else set()


def scan_before(node: Node) -> Node | None:
    """The cumsum whose state, one position earlier, a lookup takes. A loop has that at hand."""
    scan = node.inputs[0].made_by("cumsum") if node.op == "lookup" else None
    shift = node.inputs[1].made_by("add", "sub") if scan and node[DIMS] == (scan[DIM],) else None
    if not (scan and shift and indexed(shift.inputs[0]) == scan[DIM]):
        return None
    return scan if shift.inputs[1].constant == (1 if (shift.op == "add") == (REVERSE in scan) else -1) else None


def crossed_dims(node: Node) -> set[str]:
    """The undivided dims along which an element of the result depends on other positions."""
    if not is_anchor(node):
        return set()
    return set(map(undivided, (*(node[key] for key in (DIM, INTO) if key in node), *node.get(DIMS, ()))))


def leaders(values: Iterable[Value]) -> set[str]:
    return {undivided(dim) for value in values for dim in value.dims}


def node_of(value: Value) -> Node:
    assert value.node, "a formula has no block arguments"
    return value.node
