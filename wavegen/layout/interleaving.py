"""Makes accesses with a small stride into dense ones, once they have layouts.

Reads at `2 * i` and `2 * i + 1` become one read that is twice as long, whose registers are then dealt out. Writes are
joined likewise. A thread keeps the same `i`, so nothing crosses lanes.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from wavegen.ir import Block, Graph, Node, Tile, Value
from wavegen.ir.attributes import ATOMIC
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.simplify.access import ACCESS, Stride
from wavegen.simplify.linear import Sums, combine

from .layout import Digit, Layout, layout_of


def join_strided_accesses(graph: Graph, job: Job) -> Graph:
    return _Joiner(graph, job).run(graph) if any(map(_is_strided, graph.walk())) else graph


def _is_strided(node: Node) -> bool:
    return ACCESS in node and node[ACCESS].stride is not None


def _stride(node: Node) -> Stride:
    stride = node[ACCESS].stride
    assert stride is not None
    return stride


def _lengthened(value: Value, dim: str, factor: int) -> Tile:
    layout = layout_of(value.tile)
    digits = dict(zip(layout.dims, layout.digits)) | {dim: (*layout[dim], Digit(factor))}
    return Layout.of(digits, layout.fragment).tile(value.dtype)


class _Joiner(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.sums = job, Sums()
        self.groups: dict[Node, list[Node]] = {}  # the accesses that each is joined with, in program order
        self.dense: dict[Node, Value] = {}  # what the first read of each group has read
        for block in (graph.body, *(block for node in graph.walk() for block in node.blocks)):
            for group in filter(self._may_join, list(self._find_groups(block))):
                self.groups.update(dict.fromkeys(group, group))

    def _unit_place(self, node: Node) -> int:
        """Among the inputs, that of the coordinate which has the stride."""
        unit = self.job.signature(node[ACCESS].tensor).unit_axis
        assert unit is not None
        return len(node.inputs) - len(node[ACCESS].axes) + unit

    def _kind(self, node: Node) -> Hashable:
        """What is equal among accesses that differ only in their phase."""
        inputs, stride = list(node.inputs), _stride(node)
        coordinate = inputs.pop(self._unit_place(node))
        start = combine(self.sums.linear(coordinate, coordinate.dtype), {None: stride.phase}, -1)
        access = replace(node[ACCESS], stride=replace(stride, phase=0))
        type = (node.results or node.inputs)[0].type
        return access, type, node.get(ATOMIC), coordinate.dtype, frozenset(start.items()), *inputs[node.op == "write" :]

    def _find_groups(self, block: Block) -> Iterator[list[Node]]:
        """Reads move up to their group's first, and writes down to its last. Neither passes a conflicting access."""
        growing: dict[tuple[str, str], dict[Hashable, list[Node]]] = {}
        for node in block.nodes:
            for inner in (inner for inner in node.walk() if inner.op in ("read", "write")):
                tensor = inner[ACCESS].tensor
                writes = growing.pop((tensor, "write"), {})
                if inner.op == "write":
                    growing.pop((tensor, "read"), None)
                if inner is node and _is_strided(node):
                    kind = self._kind(node)
                    if node.op == "write":
                        growing[tensor, "write"] = {kind: writes.get(kind, [])}
                    group = growing.setdefault((tensor, node.op), {}).setdefault(kind, [])
                    group.append(node)
                    if len(group) == 1:
                        yield group

    def _may_join(self, group: list[Node]) -> bool:
        """What lies between the elements of a tensor that is written may belong to another workgroup."""
        phases, every = sorted(_stride(node).phase for node in group), list(range(_stride(group[0]).step))
        if group[0].op == "write":
            return phases == every
        return group[0][ACCESS].tensor not in self.job.written or set(phases) == set(every)

    def _interleaved(self, parts: Sequence[Value], dim: str) -> Value:
        if dim not in parts[0].dims:
            return parts[0]
        return self.builder.emit("interleave", parts, _lengthened(parts[0], dim, len(parts)), dim=dim)

    def _access_densely(self, node: Node, values: Sequence[Value], types: Sequence[Tile]) -> list[Value]:
        access, stride = node[ACCESS], _stride(node)
        assert access.along is not None
        parts = [[value] * stride.step for value in self.all(node.inputs)]
        coordinate = parts[place := self._unit_place(node)][0]
        parts[place] = [self.builder.add(coordinate, phase - stride.phase) for phase in range(stride.step)]
        if values:
            parts[0] = list(values)
        inputs = [self._interleaved(each, access.along) for each in parts]
        attrs = node.attrs | {"access": replace(access, width=access.vector, stride=None)}
        return self.builder.node(node.op, inputs, types, **attrs).results

    def default(self, node: Node) -> list[Value]:
        if not _is_strided(node):
            return super().default(node)
        builder, access, stride, group = self.builder, node[ACCESS], _stride(node), self.groups.get(node)
        if group is None:
            attrs = node.attrs | {"access": replace(access, along=None, width=1, whole_vectors=False, stride=None)}
            return builder.node(node.op, self.all(node.inputs), [each.type for each in node.results], **attrs).results
        if node.op == "write":
            in_order = sorted(group, key=lambda write: _stride(write).phase)
            return (
                self._access_densely(node, self.all(each.inputs[0] for each in in_order), [])
                if node is group[-1]
                else []
            )
        assert access.along is not None
        if node is group[0]:
            (self.dense[node],) = self._access_densely(node, [], [_lengthened(node.result, access.along, stride.step)])
        return [
            builder.emit("deinterleave", [self.dense[group[0]]], node.result.type, dim=access.along, index=stride.phase)
        ]
