"""The graph that every level shares: nodes in blocks, in SSA form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from .attributes import VALUE, Attribute, Level
from .decisions import Decisions
from .errors import Location
from .types import DType, Tile, Type, Vector

Held = TypeVar("Held")
Default = TypeVar("Default")


@dataclass(eq=False, slots=True, init=False)
class Value:
    type: Type
    node: Node | None  # None for a block's argument
    dtype: DType
    constant: Any  # the number that every element holds, or None

    def __init__(self, type: Type, node: Node | None = None) -> None:
        self.type, self.node, self.dtype = type, node, type.dtype
        self.constant = node[VALUE] if node and node.op == "constant" else None

    @property
    def tile(self) -> Tile:
        assert isinstance(self.type, Tile)
        return self.type

    @property
    def dims(self) -> tuple[str, ...]:
        return self.tile.dims

    @property
    def length(self) -> int:
        assert isinstance(self.type, Vector)
        return self.type.length

    def made_by(self, *ops: str) -> Node | None:
        return self.node if self.node and self.node.op in ops else None


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op: str
    inputs: list[Value]
    attrs: dict[str, object] = field(default_factory=dict)  # by name, to copy or print; read one as `node[DIM]`
    results: list[Value] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    location: Location | None = None

    def __getitem__(self, key: Attribute[Held]) -> Held:
        return self.attrs[key.name]  # type: ignore[return-value]

    def __contains__(self, key: Attribute[Any]) -> bool:
        return key.name in self.attrs

    @overload
    def get(self, key: Attribute[Held]) -> Held | None: ...
    @overload
    def get(self, key: Attribute[Held], default: Default) -> Held | Default: ...
    def get(self, key: Attribute[Any], default: object = None) -> object:
        """An attribute that the node may lack."""
        return self.attrs.get(key.name, default)

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def walk(self) -> Iterator[Node]:
        """This node and all inside it, in program order."""
        return _walk([self]) if self.blocks else iter((self,))

    def uses(self) -> Iterator[Value]:
        """Every value that this node, or anything inside it, takes."""
        for node in self.walk():
            yield from node.inputs
            for block in node.blocks:
                yield from block.results


@dataclass(eq=False, slots=True)
class Block:
    arguments: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        return _walk(self.nodes)


def _walk(nodes: list[Node]) -> Iterator[Node]:
    """One generator at any depth, since nested ones would each pass on every node."""
    unfinished = [iter(nodes)]
    while unfinished:
        for node in unfinished[-1]:
            yield node
            if node.blocks:
                unfinished += [iter(block.nodes) for block in reversed(node.blocks)]
                break
        else:
            unfinished.pop()


@dataclass(eq=False)
class Graph:
    name: str
    level: Level
    body: Block
    decisions: Decisions = field(default_factory=Decisions)

    def walk(self) -> Iterator[Node]:
        return self.body.walk()

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that take each value. A block's result counts as taken by the block's node."""
        users: dict[Value, list[Node]] = defaultdict(list)
        for node in self.walk():
            for value in node.inputs:
                users[value].append(node)
            for block in node.blocks:
                for value in block.results:
                    users[value].append(node)
        for value in self.body.results:  # which a combiner has, and a kernel has not
            users[value].append(Node("yield", [value]))
        return users
