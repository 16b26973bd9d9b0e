"""Questions that passes ask of a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from .attributes import DIM, GROUP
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


def joined_by(op: str, value: Value) -> list[Value]:
    """What a tree of this op joins, as the terms of a sum. A value that another op makes is its own only part."""
    return [part for part in backward_slice([value], lambda node: node.op == op) if not part.made_by(op)]


def derive(
    value: Value,
    sources: Callable[[Value], Sequence[Value]],
    rule: Callable[[Value, list[Fact]], Fact],
    known: dict[Value, Fact] | None = None,
) -> Fact:
    """A fact about a value, from those about its sources. Each is derived once, and a long chain takes no stack.

    Whoever asks about many values keeps `known` between the questions, or each would walk the whole chain again.
    """
    facts, pending = {} if known is None else known, [value]
    while pending:
        if (current := pending.pop()) in facts:
            continue
        needed = sources(current)
        if missing := [source for source in needed if source not in facts]:
            pending += [current, *missing]
        else:
            facts[current] = rule(current, [facts[source] for source in needed])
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


def tainted(
    body: Block,
    is_source: Callable[[Value], bool],
    cleansing: Sequence[str] = (),
    memory_of: Callable[[Node], Sequence[object]] = lambda node: (),
) -> set[Value]:
    """The values that depend on a source, through data, memory or control, but not through `cleansing` ops."""
    # Causes and effects are values, memory, and nodes with blocks, each of which stands for whether its blocks run.
    effects: dict[object, list[object]] = defaultdict(list)
    values: list[Value] = []

    def link(causes: Iterable[object], affected: Sequence[object]) -> None:
        for cause in causes:
            effects[cause] += affected

    def visit(block: Block, parent: Node | None) -> None:
        values.extend(block.arguments)
        for node in block.nodes:
            values.extend(node.results)
            if node.blocks:
                visit_control(node, parent)
            elif not node.results or node.op == "write":
                link([*node.inputs, parent], [*memory_of(node), *node.results])
            elif node.op not in cleansing:
                link([*node.inputs, *memory_of(node)], node.results)

    def visit_control(node: Node, parent: Node | None) -> None:
        is_loop = node.op in ("for", "iterate")
        control = node.inputs[: len(node.inputs) - len(node.results)] if is_loop else node.inputs
        link([parent], [node])
        link(control, [node, *node.results, *(node.blocks[0].arguments[:1] if node.op == "for" else ())])
        if is_loop:
            for carried, result, *causes in zip(
                carried_values(node), node.results, initial_values(node), node.blocks[0].results
            ):
                link(causes, [carried, result])
        for child in node.blocks:
            for given, result in zip(child.results, node.results):
                effects[given].append(result)
            visit(child, node)

    visit(body, None)
    reached: set[object] = set()
    pending: list[object] = [value for value in values if is_source(value)]
    while pending:
        if (cause := pending.pop()) not in reached:
            reached.add(cause)
            pending += effects.get(cause, ())
    return {value for value in values if value in reached}


def summed_both_ways(nodes: Iterable[Node]) -> list[Value]:
    """The computed matrices that one of these MMAs sums along its rows, and another along its columns."""
    depths: dict[Value, set[str]] = defaultdict(set)
    for node in nodes:
        for factor in node.inputs[:2] if node.op == "mma" and GROUP not in node else ():
            if len(factor.dims) == 2 and not factor.made_by("read", "rename", "decompress"):
                depths[factor].add(node[DIM])
    return [factor for factor, dims in depths.items() if dims == set(factor.dims)]
