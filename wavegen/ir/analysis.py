"""Questions that passes ask of a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from .graph import Block, Node, Value

Fact = TypeVar("Fact")


def backward_slice(values: Iterable[Value], through: Callable[[Node], bool] = lambda node: True) -> Iterator[Value]:
    """The values, and all that they are computed from by nodes that pass `through`."""
    seen, pending = set(), list(values)[::-1]
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            yield value
            if value.node is not None and through(value.node):
                pending.extend(reversed(value.node.inputs))


def derive(
    value: Value, sources: Callable[[Value], Sequence[Value]], rule: Callable[[Value, list[Fact]], Fact]
) -> Fact:
    """A fact about a value, from those about its sources. Each is derived once, and a long chain takes no stack."""
    facts: dict[Value, Fact] = {}
    pending = [value]
    while pending:
        current = pending.pop()
        if missing := [source for source in sources(current) if source not in facts]:
            pending += [current, *missing]
        elif current not in facts:
            facts[current] = rule(current, [facts[source] for source in sources(current)])
    return facts[value]


def initial_values(loop: Node) -> list[Value]:
    return loop.inputs[len(loop.inputs) - len(loop.results) :]


def carried_values(loop: Node) -> list[Value]:
    arguments = loop.blocks[0].arguments
    return arguments[len(arguments) - len(loop.results) :]


def defined_in(node: Node) -> set[Value]:
    """The values that exist only inside a node's blocks."""
    inner = {value for block in node.blocks for child in block.walk() for value in child.results}
    return inner | {value for child in node.walk() for block in child.blocks for value in block.arguments}


def _memory_of(node: Node) -> set[object]:
    """The buffers and the tensor that a scheduled node touches."""
    access = node.attrs.get("access")
    return {node.attrs.get("buffer"), *node.attrs.get("buffers", ()), access and access.tensor} - {None}


def tainted(body: Block, is_source: Callable[[Value], bool], cleansing: Sequence[str] = ()) -> set[Value]:
    """The values that depend on a source, through data, memory or control, but not through `cleansing` ops."""
    found: set[Value] = set()
    memory: set[object] = set()

    def mark(value: Value, causes: Iterable[Value]) -> None:
        if is_source(value) or any(cause in found for cause in causes):
            found.add(value)

    def visit(block: Block, outer_control: Sequence[Value]) -> None:
        for node in block.nodes:
            if not node.blocks:
                if not node.results and not found.isdisjoint([*node.inputs, *outer_control]):
                    memory.update(_memory_of(node))
                if node.op not in cleansing and memory and not memory.isdisjoint(_memory_of(node)):
                    found.update(node.results)
                for result in node.results:
                    mark(result, () if node.op in cleansing else node.inputs)
                continue
            is_loop = node.op in ("for", "iterate")
            control = node.inputs[: len(node.inputs) - len(node.results)] if is_loop else node.inputs
            if node.op == "for":
                mark(node.blocks[0].arguments[0], control)
            if is_loop:
                for carried, *causes in zip(carried_values(node), initial_values(node), node.blocks[0].results):
                    mark(carried, causes)
            for child in node.blocks:
                visit(child, [*outer_control, *control])
            for place, result in enumerate(node.results):
                first = [initial_values(node)[place]] if is_loop else []
                mark(result, [*control, *first, *(child.results[place] for child in node.blocks)])

    count = -1
    while count != len(found) + len(memory):
        count = len(found) + len(memory)
        visit(body, [])
    return found
