"""Gives every tile a layout.

MMAs fix the layouts of their results, and these flow forward: such a value has a *home*, and is converted for a
user that wants another layout. A value without a home, such as a read, an index or what is computed from those, is
simply made in each layout that is wanted. Where nothing fixes a layout, a coalesced one is taken. An access that
its layout would scatter, as in a transpose, gets one of its own.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from wavegen.ir import Block, Graph, Node, Tile, Value
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import DIM, NAMES
from wavegen.ir.builder import TileBuilder
from wavegen.ir.opcodes import COMBINING, POINTWISE
from wavegen.ir.rewrite import Walker
from wavegen.job import Job
from wavegen.simplify.access import ACCESS
from wavegen.simplify.takes import TABLE

from .coalesced import rank_by_contiguity
from .groups import after_split, before_repeat
from .layout import LAYOUT, SCALAR, Digit, Layout
from .mma_plan import PLAN
from .scanning import best_for_scan, scannable
from .takes import after_take, after_topk, before_take
from .traffic import Traffic

_SINKS = (*COMBINING, "topk", "split", "write", "store", "print")  # these work in the layout of their first input


def assign_layouts(graph: Graph, job: Job) -> Graph:
    return _Placer(_Homes(graph, job), graph).run(graph)


def _follows_inputs(node: Node) -> bool:
    return node.op in POINTWISE or node.op in ("read", "pin")


def _loop_state(values: Sequence[Value], loop: Node, place: int) -> Value:
    """Of a loop's inputs or its block's arguments, the one that goes with a result."""
    return values[place - len(loop.results)]


def _left_operands(nodes: Sequence[Node]) -> dict[Value, Layout]:
    """The values that MMAs take from registers, under their own names or others."""
    layouts = {node.inputs[0]: node[PLAN].left for node in nodes if node.op == "mma_chain" and node.inputs[0].dims}
    for node in reversed(nodes):
        if node.op == "rename" and node.result in layouts:
            layouts[node.inputs[0]] = layouts[node.result].rename({new: old for old, new in node[NAMES]})
    return layouts


class _Homes:
    """Homes spread in sweeps through the program, and the first to reach a value wins.

    A *rule* is a node, with the place of one result if it has blocks. A sweep applies only those whose sources changed.
    """

    def __init__(self, graph: Graph, job: Job) -> None:
        self.job, self.ranking, nodes = job, rank_by_contiguity(graph), list(graph.walk())
        self.of_value: dict[Value, Layout] = {}
        self.of_sink: dict[Node, Layout] = {}
        self.read_along: dict[Value, str | None] = {}
        self.traffic, self.taken_from = Traffic(graph, job), cache(self._taken_from)
        self.rules = [(node, place) for node in nodes for place in (range(len(node.results)) if node.blocks else [0])]
        self.watchers: dict[Value, list[int]] = defaultdict(list)  # the numbers of the rules that look at each value
        for number, (node, place) in enumerate(self.rules):
            given = [block.results[place] for block in node.blocks]
            for value in [node.results[place], *given] if node.blocks else node.inputs:
                self.watchers[value].append(number)

        self._spread([number for number, (node, _) in enumerate(self.rules) if node.op == "mma_chain"])
        self._spread([number for number, (node, _) in enumerate(self.rules) if node.op == "fma_chain"])
        operands = _left_operands(nodes)  # these are in registers anyway, so a reduction takes them as they lie
        for number, (node, _) in enumerate(self.rules):
            if node.op in _SINKS and node.results and node not in self.of_sink:
                layout = operands.get(node.inputs[0]) or self._coalesced(node.inputs[0], node)
                self.of_sink[node] = best_for_scan(layout, node[DIM]) if node.op == "scan" else layout
                self._spread([number])
            elif node.op == "take":  # run-time positions have had their chance to bring a home
                self._spread([watcher for value in self._follow_take(node) for watcher in self.watchers[value]])
        for node in (node for node in reversed(nodes) if node.blocks):
            for place, result in enumerate(node.results):
                if result.dims and result not in self.of_value:
                    first = self.of_value.get(_loop_state(node.inputs, node, place)) if node.op == "for" else None
                    self.of_value[result] = (
                        first or self._wished(result) or self._coalesced(node.blocks[0].results[place])
                    )
                    self._spread(self.watchers[result])
        for node in nodes:
            if node.op in _SINKS and node not in self.of_sink:
                self.of_sink[node] = self._coalesced(node.inputs[0], node)
        for node in nodes:
            if node.op == "write" and not node.results and (own := self.traffic.own_layout(node, [self.of_sink[node]])):
                self.of_value.setdefault(node.inputs[0], self._coalesced(node.inputs[0], node, exchanged=True))
                self.of_sink[node] = own

    def _wished(self, value: Value) -> Layout | None:
        """The layout in which a value first meets one that has a home, or an MMA."""
        reached, pending = set(), list(self.watchers[value])
        while pending:
            node, _ = self.rules[heapq.heappop(pending)]
            if node.op == "mma_chain" and (node.inputs[0] is value or node.inputs[0].node in reached):
                return node[PLAN].left.restrict(value.dims)
            if _follows_inputs(node) and node not in reached:
                if node.result in self.of_value:
                    return self.of_value[node.result].restrict(value.dims)
                reached.add(node)
                for number in self.watchers[node.result]:
                    heapq.heappush(pending, number)
        return None

    def _read_along(self, value: Value) -> str | None:
        """The contiguous dim of the first tensor that a value is computed from, element by element."""

        def sources(value: Value) -> list[Value]:
            inputs = value.node.inputs if value.node and _follows_inputs(value.node) else []
            return [source for source in inputs if source.dims == value.dims]

        def rule(value: Value, found: list[str | None]) -> str | None:
            own = read[ACCESS].along if (read := value.made_by("read")) else None
            return next((dim for dim in (own, *found) if dim in value.dims), None)

        return derive(value, sources, rule, self.read_along)

    def _coalesced(self, value: Value, sink: Node | None = None, exchanged: bool = False) -> Layout:
        if not value.dims:
            return SCALAR
        preferred = [
            self._read_along(value),
            sink[ACCESS].along if sink and ACCESS in sink else None,
            *self.ranking,
            max(value.dims, key=value.tile.shape.__getitem__),
        ]
        along = next(dim for dim in preferred if dim and dim in value.dims)
        return self.traffic.coalesced(value.tile, along, exchanged)

    def in_whole_groups(self, node: Node, layout: Layout) -> Layout:
        """For a `split` or a `repeat`. Waves may cut a group where they share 96 columns, but never when coalesced."""
        if node.op == "split":
            return layout if after_split(node, layout) else self._coalesced(node.inputs[0])
        return layout if before_repeat(node, layout) else self._coalesced(node.result)

    def _follow_take(self, node: Node) -> list[Value]:
        if node.inputs[0] not in self.of_value or node.result in self.of_value or not node.result.dims:
            return []
        source = self.of_value[node.inputs[0]]
        return self._settle(node.result, after_take(node, source, self._coalesced(node.result), self.job))

    def _taken_from(self, node: Node, layout: Layout) -> Layout:
        """The layout of a take's source. It is cached, as a read may yet get a home between two questions."""
        source = node.inputs[0]
        return self.of_value.get(source) or before_take(node, layout, self._coalesced(source), self.job)

    def _spread(self, numbers: list[int]) -> None:
        """Apply these rules, and all that they set off: a later one in the same sweep, an earlier one in the next."""
        pending = [(0, number) for number in numbers]
        while pending:
            sweep, number = heapq.heappop(pending)
            for value in self._apply(*self.rules[number]):
                for watcher in self.watchers[value]:
                    heapq.heappush(pending, (sweep + (watcher <= number), watcher))

    def _settle(self, value: Value, layout: Layout) -> list[Value]:
        if value in self.of_value:
            return []
        self.of_value[value] = layout
        return [value]

    def _inherit(self, value: Value, sources: Sequence[Value]) -> list[Value]:
        for source in sources:
            if source in self.of_value and source.dims == value.dims:
                return self._settle(value, self.of_value[source])
        return []

    def _apply(self, node: Node, place: int) -> list[Value]:
        """Returns the values that got a home."""
        homes = self.of_value
        if node.blocks:
            settled = self._inherit(result := node.results[place], [block.results[place] for block in node.blocks])
            if node.op == "for":
                settled += self._inherit(_loop_state(node.blocks[0].arguments, node, place), [result])
            return settled
        if node.op == "mma_chain":
            return self._settle(node.result, node[PLAN].result)
        if node.op == "fma_chain":
            return (
                self._settle(node.result, node[LAYOUT]) if LAYOUT in node else self._inherit(node.result, node.inputs)
            )
        if node.op == "rename" and node.inputs[0] in homes:
            return self._settle(node.result, homes[node.inputs[0]].rename(dict(node[NAMES])))
        if node.op == "take":
            return self._follow_take(node) if TABLE in node else self._inherit(node.result, node.inputs[1:])
        if _follows_inputs(node):
            return self._inherit(node.result, node.inputs)
        if node.op == "scan":
            for value in (value for value in node.inputs[: len(node.results)] if value in homes):
                self.of_sink.setdefault(node, scannable(homes[value], node[DIM]))
        elif node.op in _SINKS and node.inputs[0] in homes:
            self.of_sink.setdefault(node, homes[node.inputs[0]])
        if node.op == "split" and node in self.of_sink:
            self.of_sink[node] = self.in_whole_groups(node, self.of_sink[node])
            return self._settle(node.result, after_split(node, self.of_sink[node]) or SCALAR)
        if node.op == "topk" and node in self.of_sink:  # the threads that share a row share its results
            layout = after_topk(node, self.of_sink[node], self.job)
            return [value for result in node.results for value in self._settle(result, layout)]
        results = [result for result in node.results if result.dims and node in self.of_sink]
        return [value for each in results for value in self._settle(each, self.of_sink[node].restrict(each.dims))]


class _Placer(Walker[dict[Layout, Value]]):
    """A value's image holds it in each layout that is wanted."""

    builder: TileBuilder

    def __init__(self, homes: _Homes, graph: Graph) -> None:
        super().__init__()
        self.builder, self.homes = TileBuilder(), homes
        self.wanted: dict[Value, dict[Layout, None]] = defaultdict(dict)
        self._collect_wishes(graph.body, [])
        if homes.traffic.exchanges:
            self.decisions.exchanges = True

    def _home(self, value: Value) -> Layout:
        return self.homes.of_value.get(value, SCALAR)

    def _layouts(self, node: Node) -> list[Layout]:
        """The layouts that a node is computed in."""
        if node.op in _SINKS:
            return [self.homes.of_sink[node]]
        if node.op == "copy":
            return [node[LAYOUT]]
        if node.blocks or not any(result.dims for result in node.results):
            return [SCALAR]
        return [self._home(node.result)] if node.result in self.homes.of_value else list(self.wanted[node.result])

    def _input_layouts(self, node: Node, layout: Layout) -> list[Layout]:
        if node.op == "for":
            return [SCALAR] * 3 + [self._home(result) for result in node.results]
        if node.op == "rename":
            return [layout.rename({new: old for old, new in node[NAMES]})]
        if node.op == "take":
            return [self.homes.taken_from(node, layout), layout.restrict(node.inputs[1].dims)]
        if node.op == "repeat":
            return [before_repeat(node, layout) or SCALAR]
        if node.op == "mma_chain":
            return [node[PLAN].left if node.inputs[0].dims else SCALAR, SCALAR, layout, SCALAR]
        if node.op == "fma_chain":
            depth = {node[DIM]: [Digit(node.inputs[0].tile.shape[node[DIM]])]}
            layout = Layout.of({dim: layout[dim] for dim in layout.dims} | depth, layout.fragment)
        return [layout.restrict(value.dims) for value in node.inputs]

    def _collect_wishes(self, block: Block, results: Sequence[Value]) -> None:
        for value, result in zip(block.results, results):
            self.wanted[value][self._home(result)] = None
        for node in reversed(block.nodes):
            for child in node.blocks:
                self._collect_wishes(child, node.results)
            if node.op == "read" and (own := self.homes.traffic.own_layout(node, self._layouts(node))):
                self.homes.of_value[node.result] = own
            for wish in self._layouts(node) if node.op == "repeat" else ():
                if (own := self.homes.in_whole_groups(node, wish)) != wish:
                    self.homes.of_value[node.result] = own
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
