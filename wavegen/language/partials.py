"""A sum along a grid dim covers one workgroup's part. Only what distributes over the parts may follow it."""

from __future__ import annotations

from wavegen.ir import DType, Error, Node, Value, i16, i32
from wavegen.ir.attributes import ATOMIC, DIM, OF, TENSOR
from wavegen.ir.intervals import fits, limits_of
from wavegen.ir.source import Traced


def check_partials(traced: Traced, dim: str, varying: set[Value]) -> None:
    """`varying` holds the values that depend on the position along the dim."""
    parts: dict[Value, Node] = {}
    narrowed: dict[Value, DType] = {}  # the parts that have wrapped or saturated, and in which dtype

    def varies(value: Value) -> bool:
        return value in varying or value in parts or dim in map(traced.leader, value.dims)

    def distributes(node: Node) -> bool:
        first, *others = node.inputs
        if node.op == "mul":
            return sum(map(varies, node.inputs)) == 1
        if node.op == "sub":  # which is how an integer is negated
            return first.constant == 0
        allowed = node.op in ("div", "neg", "cast", "broadcast", "rename", "repeat") or (
            node.get(ATOMIC) == "add" and not node.results
        )
        spread = any(dim in map(traced.leader, result.dims) for result in node.results)
        return allowed and first in parts and not spread and not any(map(varies, others))

    for node in traced.graph.walk():
        source = next((parts[value] for value in node.inputs if value in parts), None)
        if source and not distributes(node):
            raise _misuse(source, node)
        if source or (node.op == "partial" and node[DIM] == dim):
            parts.update(dict.fromkeys(node.results, source or node))
        if source:
            _follow_casts(traced, node, source, narrowed)
        elif node.op == "partial" and node.result in parts and _may_wrap(node.inputs[0]):
            narrowed[node.result] = i32
    for node in traced.graph.walk():
        for value in (value for block in node.blocks for value in block.results if value in parts):
            raise _misuse(parts[value], node)


def _may_wrap(part: Value) -> bool:
    """Products of i16 and i32 are summed in i32. So are those of bytes, but one tile is too short to fill it."""
    product = part.made_by("mma")
    return product is not None and product.inputs[0].dtype in (i16, i32)


def _follow_casts(traced: Traced, node: Node, source: Node, narrowed: dict[Value, DType]) -> None:
    """A part may lose only what the destination loses of the whole sum."""
    earlier = next((narrowed[value] for value in node.inputs if value in narrowed), None)
    if node.op == "write":
        before, after = node.inputs[0].dtype, traced.tensors[node[TENSOR]].dtype
        assert after is not None
    else:
        before, after = node.inputs[0].dtype if node.op == "cast" else node.result.dtype, node.result.dtype
    if before.is_float and not after.is_float:
        raise _bad_cast(source, node, f"truncated to {after}")
    if earlier and (after.kind != earlier.kind or (node.op == "write" and after.bytes > earlier.bytes)):
        raise _bad_cast(source, node, f"cut to {earlier} and then widened to {after}")
    loses = after.bytes == 1 if after.is_float else not fits(limits_of(before), after)
    if losses := [*([earlier] if earlier else []), *([after] if loses else [])]:
        narrowed.update(dict.fromkeys(node.results, min(losses, key=lambda dtype: dtype.bytes)))


def _bad_cast(source: Node, user: Node, change: str) -> Error:
    dim = source[DIM]
    return Error(
        f"{source[OF]} along {dim} covers only one workgroup's part, since {dim} is a grid dim. If each part"
        f" were {change}, the total would depend on the tile. Cast the elements before the sum, or add the parts in a"
        " wider tensor and cast that",
        user.location,
    )


def _misuse(source: Node, user: Node) -> Error:
    dim = source[DIM]
    return Error(
        f"{source[OF]} along {dim} covers only one workgroup's part, since {dim} is a grid dim. It may only be"
        f" scaled, cast and passed to wg.atomic_add, and no factor, place or later condition may vary along {dim}; for"
        f" the whole sum, move {dim} to loop= and walk it with @wg.iterate({dim})",
        user.location,
    )
