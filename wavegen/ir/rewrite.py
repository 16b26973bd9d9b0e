"""Passes build a new graph from the old one, in one forward walk."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from .analysis import carried_values, initial_values
from .attributes import Level
from .builder import Builder, TileBuilder
from .decisions import Decisions
from .graph import Block, Graph, Node, Value
from .opcodes import REMOVABLE

Image = TypeVar("Image")


class Walker(Generic[Image]):
    """Gives each value of the old graph an image. A method `on_<op>` returns the image of its node's results."""

    builder: Builder

    def __init__(self) -> None:
        self.images: dict[Value, Image] = {}
        self.decisions = Decisions()

    def __getitem__(self, value: Value) -> Image:
        return self.images[value]

    def all(self, values: Iterable[Value]) -> list[Image]:
        return list(map(self.images.__getitem__, values))

    def default(self, node: Node) -> Image | Sequence[Image] | None:
        raise NotImplementedError(node.op)

    def visit(self, node: Node) -> None:
        self.builder.location = node.location
        made: Any = (getattr(self, "on_" + node.op, None) or self.default)(node)
        if isinstance(made, list):
            self.bind(node.results, made)
        elif made is not None and node.results:
            self.bind(node.results, [made])

    def bind(self, values: Sequence[Value], images: Sequence[Image]) -> None:
        self.images.update(zip(values, images))

    def inline(self, block: Block, arguments: Sequence[Image] = ()) -> list[Image]:
        self.bind(block.arguments, arguments)
        for node in block.nodes:
            self.visit(node)
        return self.all(block.results)

    def emit_body(self, body: Block) -> None:
        self.inline(body)

    def run(self, graph: Graph, level: Level | None = None) -> Graph:
        self.emit_body(graph.body)
        result = Graph(graph.name, level or graph.level, self.builder.block, graph.decisions | self.decisions)
        remove_dead_code(result.body)
        return result


class Rewriter(Walker[Value]):
    """From tiles to tiles. Nodes without a method are copied."""

    builder: TileBuilder

    def __init__(self) -> None:
        super().__init__()
        self.builder = TileBuilder()

    def emit_body(self, body: Block) -> None:
        block = self.builder.block
        block.arguments = [Value(value.type) for value in body.arguments]
        block.results = self.inline(body, block.arguments)

    def default(self, node: Node) -> list[Value]:
        inputs, types = self.all(node.inputs), [value.type for value in node.results]
        if len(types) == 1 and not node.blocks:
            return [self.builder.emit(node.op, inputs, types[0], **node.attrs)]
        blocks = []
        for old in node.blocks:
            with self.builder.inside([value.type for value in old.arguments]) as block:
                block.results = self.inline(old, block.arguments)
            blocks.append(block)
        return self.builder.node(node.op, inputs, types, blocks, **node.attrs).results


def has_effect(node: Node) -> bool:
    return not node.blocks and node.op not in REMOVABLE


def remove_dead_code(body: Block, is_root: Callable[[Node], bool] = has_effect) -> None:
    """Keep the roots and what they need. Loops lose the carried values that nothing needs."""
    parents: dict[Node, Node | None] = {}
    needs: dict[Value, list[Node | Value]] = {}  # of the values that pass through a node with blocks
    pending: list[Node | Value] = [*body.results]

    def index(block: Block, parent: Node | None) -> None:
        parents.update(dict.fromkeys(block.nodes, parent))
        pending.extend([node for node in block.nodes if is_root(node)])
        for node in block.nodes:
            if node.blocks:
                needs.update(_needs(node))
                for child in node.blocks:
                    index(child, node)

    index(body, None)
    live: set[Node | Value] = set()
    while pending:
        item = pending.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Node):
            pending += item.inputs[: len(item.inputs) - _carried_count(item)] if item.blocks else item.inputs
            if (parent := parents[item]) and parent not in live:
                pending.append(parent)
        elif item in needs:
            pending += needs[item]
        elif item.node:
            pending.append(item.node)
    _sweep(body, live)


def _carried_count(node: Node) -> int:
    return len(node.results) if node.op in ("for", "iterate") else 0


def _needs(node: Node) -> Iterator[tuple[Value, list[Node | Value]]]:
    """For each result, what the blocks give for it. A loop's initial value, argument and result live together."""
    carried, initial = (carried_values(node), initial_values(node)) if _carried_count(node) else ([], [])
    for place, result in enumerate(node.results):
        needed: list[Node | Value] = [node, *(block.results[place] for block in node.blocks)]
        if carried:
            needed += [initial[place], carried[place]]
            yield carried[place], [result]
        yield result, needed


def _sweep(block: Block, live: set[Node | Value]) -> None:
    block.nodes = [node for node in block.nodes if node in live]
    for node in [node for node in block.nodes if node.blocks]:
        count = len(node.results)
        lists = [node.results, *(child.results for child in node.blocks)]
        if _carried_count(node):
            lists += [node.inputs, node.blocks[0].arguments]
        for place in reversed([place for place, result in enumerate(node.results) if result not in live]):
            for values in lists:
                del values[place - count]
            count -= 1
        for child in node.blocks:
            _sweep(child, live)
