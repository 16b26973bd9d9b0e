"""A sum along a grid dim covers one workgroup's part. Only what distributes over the parts may follow it."""

from __future__ import annotations

from wavegen.ir import Error, Node, Value
from wavegen.ir.source import Traced


def check_partials(traced: Traced, dim: str, varying: set[Value]) -> None:
    """`varying` holds the values that depend on the position along the dim."""
    parts: dict[Value, Node] = {}

    def varies(value: Value) -> bool:
        return value in varying or value in parts or dim in map(traced.root, value.dims)

    def distributes(node: Node) -> bool:
        first, *others = node.inputs
        if node.op == "mul":
            return sum(map(varies, node.inputs)) == 1
        allowed = node.op in ("div", "neg", "cast", "broadcast", "rename") or node.attrs.get("add", False)
        spread = any(dim in map(traced.root, result.dims) for result in node.results)
        return allowed and first in parts and not spread and not any(map(varies, others))

    for node in traced.graph.walk():
        source = next((parts[value] for value in node.inputs if value in parts), None)
        if source and not distributes(node):
            raise _misuse(source, node)
        if source or (node.op == "partial" and node.attrs["dim"] == dim):
            parts.update(dict.fromkeys(node.results, source or node))
    for node in traced.graph.walk():
        for value in (value for block in node.blocks for value in block.results if value in parts):
            raise _misuse(parts[value], node)


def _misuse(source: Node, user: Node) -> Error:
    dim = source.attrs["dim"]
    return Error(
        f"{source.attrs['of']} along {dim} covers only one workgroup's part, since {dim} is a grid dim. It may only be"
        f" scaled, cast and passed to wg.atomic_add, and no factor, place or later condition may vary along {dim}; for"
        f" the whole sum, move {dim} to loop= and walk it with @wg.iterate({dim})",
        user.location,
    )
