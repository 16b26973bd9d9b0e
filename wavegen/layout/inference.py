"""Gives every tile a layout.

MMAs fix the layouts of their results, and these flow forward: such a value has a *home*, and is converted for a
user that wants another layout. A value without a home, such as a read, an index or what is computed from those, is
simply made in each layout that is wanted. Where nothing fixes a layout, a coalesced one is taken.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from wavegen.ir import Block, Graph, Node, Tile, Value
from wavegen.ir.analysis import backward_slice, carried_values, initial_values
from wavegen.ir.builder import TileBuilder
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.rewrite import Walker
from wavegen.job import Job

from .coalesced import coalesced_layout, rank_by_contiguity
from .layout import SCALAR, Layout

_SINKS = ("reduce", "write", "store", "print")  # these work in the layout of their first input
_LONGEST_RUN = 8


def assign_layouts(graph: Graph, job: Job) -> Graph:
    return _Placer(_Homes(graph, job), graph).run(graph)


def _follows_inputs(node: Node) -> bool:
    return node.op in POINTWISE or node.op in ("read", "pin")


class _Homes:
    def __init__(self, graph: Graph, job: Job) -> None:
        self.job, self.nodes, self.ranking = job, list(graph.walk()), rank_by_contiguity(graph)
        self.of_value: dict[Value, Layout] = {}
        self.of_sink: dict[Node, Layout] = {}
        self._spread()
        for node in self.nodes:
            if node.op == "reduce" and node not in self.of_sink:
                self.of_sink[node] = self._coalesced(node.inputs[0])
                self._spread()
        for node in (node for node in reversed(self.nodes) if node.blocks):
            for place, result in enumerate(node.results):
                if result.dims and result not in self.of_value:
                    first = self.of_value.get(initial_values(node)[place]) if node.op == "for" else None
                    self.of_value[result] = (
                        first or self._wished(result) or self._coalesced(node.blocks[0].results[place])
                    )
                    self._spread()
        for node in self.nodes:
            if node.op in _SINKS and node not in self.of_sink:
                self.of_sink[node] = self._coalesced(node.inputs[0], node)

    def _wished(self, value: Value) -> Layout | None:
        """The layout in which a value meets one that has a home."""
        reached = {value}
        for node in self.nodes:
            if _follows_inputs(node) and not reached.isdisjoint(node.inputs):
                if node.result in self.of_value:
                    return self.of_value[node.result].restrict(value.dims)
                reached.add(node.result)
        return None

    def _coalesced(self, value: Value, sink: Node | None = None) -> Layout:
        if not value.dims:
            return SCALAR
        sources = [
            source.node
            for source in backward_slice([value], _follows_inputs)
            if source.type == value.type.of(source.dtype)
        ]
        accesses = [node.attrs["access"] for node in (*sources, sink) if node and "access" in node.attrs]
        preferred = [
            *(access.along for access in accesses),
            *self.ranking,
            max(value.dims, key=value.tile.shape.__getitem__),
        ]
        along = next(dim for dim in preferred if dim in value.dims)
        widths = [
            node.attrs["access"].width
            for node in self.nodes
            if "access" in node.attrs and node.attrs["access"].along == along
        ]
        run = min(max(widths, default=4), _LONGEST_RUN)
        return coalesced_layout(value.tile.shape, along, run, self.job.target.lanes, self.job.waves)

    def _spread(self) -> None:
        count = -1
        while count != len(self.of_value) + len(self.of_sink):
            count = len(self.of_value) + len(self.of_sink)
            for node in self.nodes:
                self._derive(node)

    def _inherit(self, value: Value, sources: Sequence[Value]) -> None:
        for source in sources:
            if source in self.of_value and source.dims == value.dims:
                self.of_value.setdefault(value, self.of_value[source])

    def _derive(self, node: Node) -> None:
        homes = self.of_value
        if node.op == "mma_chain":
            homes[node.result] = node.attrs["plan"].result
        elif node.op == "rename" and node.inputs[0] in homes:
            homes[node.result] = homes[node.inputs[0]].rename(dict(node.attrs["names"]))
        elif _follows_inputs(node):
            self._inherit(node.result, node.inputs)
        elif node.op in _SINKS:
            if node.inputs[0] in homes:
                self.of_sink.setdefault(node, homes[node.inputs[0]])
            if node.op == "reduce" and node in self.of_sink and node.result.dims:
                homes[node.result] = self.of_sink[node].restrict(node.result.dims)
        for place, result in enumerate(node.results if node.blocks else ()):
            self._inherit(result, [block.results[place] for block in node.blocks])
            if node.op == "for":
                self._inherit(carried_values(node)[place], [result])


class _Placer(Walker[dict[Layout, Value]]):
    """A value's image holds it in each layout that is wanted."""

    builder: TileBuilder

    def __init__(self, homes: _Homes, graph: Graph) -> None:
        super().__init__()
        self.builder, self.homes = TileBuilder(), homes
        self.wanted: dict[Value, dict[Layout, None]] = defaultdict(dict)
        self._collect_wishes(graph.body, [])

    def _home(self, value: Value) -> Layout:
        return self.homes.of_value.get(value, SCALAR)

    def _layouts(self, node: Node) -> list[Layout]:
        """The layouts that a node is computed in."""
        if node.op in _SINKS:
            return [self.homes.of_sink[node]]
        if node.op == "copy":
            return [node.attrs["layout"]]
        if node.blocks or not node.results or not node.result.dims:
            return [SCALAR]
        return [self._home(node.result)] if node.result in self.homes.of_value else list(self.wanted[node.result])

    def _input_layouts(self, node: Node, layout: Layout) -> list[Layout]:
        if node.op == "for":
            return [SCALAR] * 3 + [self._home(result) for result in node.results]
        if node.op == "rename":
            return [layout.rename({new: old for old, new in node.attrs["names"]})]
        if node.op == "mma_chain":
            return [node.attrs["plan"].left if node.inputs[0].dims else SCALAR, SCALAR, layout, SCALAR]
        return [layout.restrict(value.dims) for value in node.inputs]

    def _collect_wishes(self, block: Block, results: Sequence[Value]) -> None:
        for value, result in zip(block.results, results):
            self.wanted[value][self._home(result)] = None
        for node in reversed(block.nodes):
            for child in node.blocks:
                self._collect_wishes(child, node.results)
            for layout in self._layouts(node):
                for value, wish in zip(node.inputs, self._input_layouts(node, layout)):
                    self.wanted[value][wish] = None

    def _from_home(self, old: Value, new: Value) -> dict[Layout, Value]:
        home = self._home(old)
        return {
            layout: new if layout == home else self.builder.emit("convert", [new], layout.tile(new.dtype))
            for layout in self.wanted[old]
        }

    def _types(self, values: Sequence[Value]) -> list[Tile]:
        return [self._home(value).tile(value.dtype) for value in values]

    def _inputs(self, node: Node, layout: Layout) -> list[Value]:
        return [self[value][wish] for value, wish in zip(node.inputs, self._input_layouts(node, layout))]

    def default(self, node: Node) -> list[dict[Layout, Value]]:
        builder = self.builder
        if len(node.results) == 1 and not node.blocks and node.result.dims and node.result not in self.homes.of_value:
            dtype = node.result.dtype
            return [
                {
                    each: builder.emit(node.op, self._inputs(node, each), each.tile(dtype), **node.attrs)
                    for each in self._layouts(node)
                }
            ]
        blocks = []
        for old in node.blocks:
            with builder.inside(self._types(old.arguments)) as block:
                images = self.inline(old, list(map(self._from_home, old.arguments, block.arguments)))
                block.results = [image[self._home(result)] for image, result in zip(images, node.results)]
            blocks.append(block)
        (layout,) = self._layouts(node)
        made = builder.node(node.op, self._inputs(node, layout), self._types(node.results), blocks, **node.attrs)
        return list(map(self._from_home, node.results, made.results))
