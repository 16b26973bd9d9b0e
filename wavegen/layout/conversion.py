"""What crosses waves goes through shared memory: conversions, each wave's total, and what an atomic found.

So does a conversion between lanes, unless it is a simple permutation.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from wavegen.ir import Graph, Node, Tile, Value, i32
from wavegen.ir.attributes import DIM
from wavegen.ir.combiner import COMBINER
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

from .banks import exchange_buffer
from .buffer import Buffer
from .layout import Digit, Layout, Owner, layout_of
from .originals import original_id
from .permutation import find_permutation
from .routes import find_route


def route_through_shared(graph: Graph, job: Job) -> Graph:
    return _Router(job).run(graph)


def partial_layout(source: Layout, dim: str, kept: tuple[Owner, ...]) -> Layout:
    """The layout of a reduction that has yet to cover some digits. The dim stays, with only those."""
    digits = {name: source[name] for name in source.dims}
    digits[dim] = tuple(digit for digit in source[dim] if digit.owner in kept)
    return Layout.of(digits, (part for part in source.fragment if part[0] != dim))


def _crosses_waves(node: Node) -> bool:
    return any(digit.owner == "wave" for digit in layout_of(node.inputs[0].tile)[node[DIM]])


class _Router(Rewriter):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.numbers = job, itertools.count()

    def _moved(self, values: Sequence[Value], layout: Layout) -> list[Value]:
        """All are stored before any is loaded, so one barrier serves them."""
        builder, stage, buffers = self.builder, self.builder.constant(0), []
        for value in values:
            buffer = exchange_buffer(value.tile, layout_of(value.tile), layout)
            buffers.append(replace(buffer, name=f"exchange{next(self.numbers)}"))
            builder.node("store", [value, stage], buffer=buffers[-1])
        return [builder.emit("load", [stage], layout.tile(buffer.dtype), buffer=buffer) for buffer in buffers]

    def _of_each_wave(self, node: Node, inputs: Sequence[Value], **attrs: object) -> list[Value]:
        """Each wave applies the node to its own part of the dim, and each thread gets what all of them made."""
        dim = node[DIM]
        parts = partial_layout(layout_of(inputs[0].tile), dim, ("wave",))
        types = [parts.tile(result.dtype) for result in node.results]
        partials = self.builder.node(node.op, inputs, types, **node.attrs, **attrs).results
        digits = {name: parts[name] for name in parts.dims} | {dim: (Digit(parts.extent(dim)),)}
        return self._moved(partials, Layout.of(digits, parts.fragment))

    def on_convert(self, node: Node) -> Value | list[Value]:
        value, layout = self[node.inputs[0]], layout_of(node.result.tile)
        if layout.digits == (source := layout_of(value.tile)).digits:
            return self.default(node)
        target = self.job.target
        fills_words = value.dtype.bytes == 4 or (value.dtype.is_narrow and target.packed_arithmetic)
        if fills_words and find_permutation(source, layout, target.lanes):
            return self.builder.emit("permute", [value], node.result.type)
        return self._moved([value], layout)

    def on_take(self, node: Node) -> Value | list[Value]:
        (value, positions), source = self.all(node.inputs), layout_of(node.inputs[0].tile)
        if find_route(node, source, layout_of(node.result.tile), self.job):
            return self.default(node)
        inner, stage = max(value.dims, key=lambda dim: (source.run(dim), source.extent(dim))), self.builder.constant(0)
        buffer = Buffer.swizzled(f"taken{next(self.numbers)}", value.tile, inner)
        self.builder.node("store", [value, stage], buffer=buffer)
        return self.builder.emit("load_at", [stage, positions], node.result.type, buffer=buffer, **node.attrs)

    def on_write(self, node: Node) -> list[Value]:
        """Of the waves that hold the same elements, one makes an atomic and tells the others what it found."""
        builder, results, layout = self.builder, self.default(node), layout_of(node.inputs[0].tile)
        if not results or layout.owners("wave") == self.job.waves:
            return results
        (found,), stage = results, builder.constant(0)
        tile = found.tile if found.dims else Tile.shaped(found.dtype, {"word": 1})
        buffer = Buffer.holding(f"found{next(self.numbers)}", tile, max(tile.dims, key=tile.shape.__getitem__))
        is_original = builder.apply("eq", original_id(builder, layout, "wave"), builder.emit("wave", [], Tile(i32)))
        builder.branch(is_original, lambda: builder.node("store", [found, stage], buffer=buffer).results)
        return [builder.emit("load", [stage], found.type, buffer=buffer)]

    def on_reduce(self, node: Node) -> Value | list[Value]:
        value, *init = self.all(node.inputs)
        if node[DIM] in node.result.dims or not _crosses_waves(node):
            return self.default(node)
        return self.builder.emit("reduce", [*self._of_each_wave(node, [value]), *init], node.result.type, **node.attrs)

    def on_fold(self, node: Node) -> list[Value]:
        if not _crosses_waves(node):
            return self.default(node)
        parts, types = self._of_each_wave(node, self.all(node.inputs)), [result.type for result in node.results]
        return self.builder.node("fold", parts, types, dim=node[DIM], combiner=node[COMBINER]).results

    def on_scan(self, node: Node) -> list[Value]:
        inputs, types = self.all(node.inputs), [result.type for result in node.results]
        totals = self._of_each_wave(node, inputs, totals=True) if _crosses_waves(node) else []
        return self.builder.node("scan", [*inputs, *totals], types, **node.attrs).results
