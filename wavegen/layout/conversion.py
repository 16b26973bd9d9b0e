"""What crosses waves goes through shared memory: conversions, and the last part of a reduction.

So does a conversion between lanes, unless it is a simple permutation. A matrix instruction that can read its left
operand from there does so, and nothing is loaded back.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from wavegen.ir import Graph, Node, Value, boolean
from wavegen.ir.attributes import DIM
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

from .buffer import BUFFER, BUFFERS, Buffer
from .layout import Digit, Layout, Owner, layout_of
from .mma_plan import PLAN
from .permutation import find_permutation


def route_through_shared(graph: Graph, job: Job) -> Graph:
    return _Router(graph, job).run(graph)


def partial_layout(source: Layout, dim: str, kept: tuple[Owner, ...]) -> Layout:
    """The layout of a reduction that has yet to cover some digits. The dim stays, with only those."""
    digits = {name: source[name] for name in source.dims}
    digits[dim] = tuple(digit for digit in source[dim] if digit.owner in kept)
    return Layout.of(digits, (part for part in source.fragment if part[0] != dim))


class _Router(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.numbers, self.users = job, itertools.count(), graph.users()
        self.blocks = {node: block for parent in graph.walk() for block in parent.blocks for node in block.nodes}
        self.places = {node: place for place, node in enumerate(graph.walk())}
        pairs = itertools.pairwise(self.places)
        self.fenced = {node: self.places[following] for node, following in pairs if following.op == "proxy_fence"}
        self.left_operands: dict[Value, Buffer] = {}

    def _only_feeds_mmas(self, convert: Node) -> bool:
        """Those of an inner loop do not count, since they would read it again in each step."""
        return all(
            user.op == "mma_chain"
            and user[PLAN].atom.reads_shared
            and not user[PLAN].metadata
            and convert.result not in user.inputs[1:]
            and user[PLAN].depth == self.users[convert.result][0][PLAN].depth
            and self.blocks.get(user) is self.blocks.get(convert)
            for user in self.users[convert.result]
        )

    def _left_in_shared(self, convert: Node) -> Buffer:
        """It may be there anyway, as another MMA's right operand."""
        (value,), first = convert.inputs, self.users[convert.result][0]
        buffer = Buffer.swizzled(f"exchange{next(self.numbers)}", value.tile, first[PLAN].depth)
        for store in self.users[value]:
            alike = store.op == "store" and replace(buffer, name=store[BUFFER].name) == store[BUFFER]
            if alike and self.fenced.get(store, math.inf) < self.places[first]:
                if self.blocks.get(store) is self.blocks.get(convert):
                    return store[BUFFER]
        self.builder.node("store", [self[value], self.builder.constant(0)], buffer=buffer)
        self.builder.node("proxy_fence")
        return buffer

    def on_mma_chain(self, node: Node) -> Value | list[Value]:
        if not (buffer := self.left_operands.get(node.inputs[0])):
            return self.default(node)
        buffers = (buffer, *node[BUFFERS][1:])
        return self.builder.emit(node.op, self.all(node.inputs), node.result.type, **node.attrs | {"buffers": buffers})

    def _moved(self, value: Value, layout: Layout) -> Value:
        source, stage = layout_of(value.tile), self.builder.constant(0)
        inner = max(value.dims, key=lambda dim: (source.run(dim) * layout.run(dim), source.extent(dim)))
        buffer = Buffer.swizzled(f"exchange{next(self.numbers)}", value.tile, inner)
        self.builder.node("store", [value, stage], buffer=buffer)
        return self.builder.emit("load", [stage], layout.tile(value.dtype), buffer=buffer)

    def on_convert(self, node: Node) -> Value | list[Value]:
        value, layout = self[node.inputs[0]], layout_of(node.result.tile)
        if layout.digits == (source := layout_of(value.tile)).digits:
            return self.default(node)
        if (
            value.dtype != boolean
            and value.dtype.bytes <= 4
            and find_permutation(source, layout, self.job.target.lanes)
        ):
            return self.builder.emit("permute", [value], node.result.type)
        if self._only_feeds_mmas(node):
            self.left_operands[node.result] = self._left_in_shared(node)
            return self.builder.constant(0)
        return self._moved(value, layout)

    def on_reduce(self, node: Node) -> Value | list[Value]:
        value, *init = self.all(node.inputs)
        dim = node[DIM]
        parts = partial_layout(layout_of(value.tile), dim, ("wave",))
        if dim in node.result.dims or parts.extent(dim) == 1:
            return self.default(node)
        partial = self.builder.emit("reduce", [value], parts.tile(value.dtype), **node.attrs)
        digits = {name: parts[name] for name in parts.dims} | {dim: (Digit(parts.extent(dim)),)}
        gathered = self._moved(partial, Layout.of(digits, parts.fragment))
        return self.builder.emit("reduce", [gathered, *init], node.result.type, **node.attrs)
