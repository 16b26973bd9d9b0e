"""For a target with one lane: every tile becomes a loop nest over a window that fits the vector registers.

Unrolling a whole tile would take seconds to compile and run slowly. Values that cross nests live in scratch
buffers. Elementwise ops with one user, and those that cost less than a load, are computed inside their users' nests.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from wavegen.ir import Block, Error, Graph, Node, Value
from wavegen.ir.analysis import carried_values, initial_values
from wavegen.ir.attributes import DIM, KIND
from wavegen.ir.divided import COLUMNS_PER_VALUE, COLUMNS_PER_WORD, Divided
from wavegen.ir.folding import identity
from wavegen.job import Job
from wavegen.layout.buffer import Buffer
from wavegen.schedule.fma import contract
from wavegen.simplify.access import ACCESS

from .combining import CombiningNests
from .nests import Window


def walk_serially(graph: Graph, job: Job) -> Graph:
    return _Serialiser(graph, job).run(graph)


class _Serialiser(CombiningNests):
    def default(self, node: Node) -> list[Value]:
        if not any(result.dims for result in node.results):
            return super().default(node)
        if node.result not in self.fusion.inlined:
            self.stored[node.result] = self._materialise(node.result, self._buffer(node.result.tile))
        return []

    def on_print(self, node: Node) -> None:
        raise Error("wg.print works only under `with wg.simulate(target):`", node.location)

    def on_write(self, node: Node) -> list[Value]:
        tile = node.inputs[0].tile
        if not tile.dims:
            return super().default(node)

        def write(window: Window) -> list[Value]:
            value, valid, *bases = (self._evaluate(source, window) for source in node.inputs)
            self.builder.location = node.location
            inputs = [value, valid, *self._bases(node, bases, window)]
            return self.builder.node("write", inputs, [value.type] * len(node.results), **node.attrs).results

        across = [node[ACCESS].along, *self.fusion.contiguous_dims(node.inputs[0])]
        shape, window = self._ordered(tile, by_panels=False), self._window(tile, across)
        if node.results:
            return self._produce(node.result, shape, window, lambda window: write(window)[0])
        self._nest(shape, window, write)
        return []

    def on_reduce(self, node: Node) -> list[Value]:
        builder, source, kind, dim = self.builder, node.inputs[0], node[KIND], node[DIM]

        def compute(window: Window) -> Value:
            def step(number: Value, total: Value) -> list[Value]:
                offsets = window.offsets | {dim: builder.mul(number, window.extents[dim])}
                return [builder.apply(kind, total, self._evaluate(source, replace(window, offsets=offsets)))]

            nothing = builder.constant(identity(kind, source.dtype), window.tile(source.dtype, source.dims))
            parts = builder.loop(0, source.tile.shape[dim] // window.extents[dim], 1, [nothing], step)
            init = [self._evaluate(value, window) for value in node.inputs[1:]]
            return builder.emit("reduce", [*parts, *init], window.tile(source.dtype, node.result.dims), **node.attrs)

        window = self._window(source.tile, self.fusion.contiguous_dims(source), vectors=4)
        return self._produce(node.result, self._ordered(node.result.tile, by_panels=True), window, compute)

    def on_take(self, node: Node) -> list[Value]:
        result, buffer, dim = node.result, self.stored[node.inputs[0]], node[DIM]

        def compute(window: Window) -> Value:
            offsets = [window.offsets[name] for name in buffer.dims if name != dim]
            inputs = [self.builder.constant(0), self._evaluate(node.inputs[1], window), *offsets]
            return self.builder.emit("load_at", inputs, window.tile(result.dtype, result.dims), buffer=buffer, dim=dim)

        window = self._window(result.tile, []) if result.dims else Window({}, {}, None)
        return self._produce(result, self._ordered(result.tile, by_panels=False), window, compute)

    def on_mma(self, node: Node) -> list[Value]:
        result, dim = node.result, node[DIM]
        buffers = [self.stored[factor] for factor in node.inputs[:2]]
        window, shape = Window({}, {}, None), self._ordered(result.tile, by_panels=True)
        if result.dims:
            window = self._window(result.tile, [], self.mma_vectors)
            vector_dim = self.fusion.vector_dim(result.dims)
            for rows in [name for name in shape if name != vector_dim][-1:]:
                # As many accumulators as leave room for a row of one operand and an element of the other: 6 x 2 + 3
                # of 16 registers, and 6 x 4 + 5 or 8 x 2 + 3 of 32.
                most = 8 if self.width == 16 and window.extents[vector_dim] <= 32 else 6
                counts = (1, 2, 4) if any(map(self.fusion.repeats, node.inputs[2:])) else range(1, most + 1)
                window.extents[rows] = max(count for count in counts if shape[rows] % count == 0)

        def compute(window: Window) -> Value:
            def load(buffer: Buffer, position: Value, shift: int) -> Value:
                here = replace(window, offsets=window.offsets | {dim: position})
                shifts = tuple(shift if name == dim else 0 for name in buffer.dims)
                return self._load(buffer, [name for name in buffer.dims if name != dim], here, shifts=shifts)

            if len(node.inputs) > 2:
                return contract(self.builder, buffers, dim, self._evaluate(node.inputs[2], window), load)
            return contract(
                self.builder, buffers, dim, self.builder.constant(0, window.tile(result.dtype, result.dims)), load
            )

        return self._produce(result, shape, window, compute)

    def on_decompress(self, node: Node) -> None:
        """A vector of rows at a time, for each group of four columns."""
        builder, (values, metadata), dim = self.builder, node.inputs, node[DIM]
        (rows,) = set(node.result.dims) - {dim}
        self.stored[node.result] = buffer = Buffer.holding(f"scratch{next(self.numbers)}", node.result.tile, rows)
        length = math.gcd(node.result.tile.shape[rows], self.width)

        def expand_group(window: Window) -> None:
            first = window.offsets[dim]

            def column(name: str, position: Value) -> Window:
                return replace(window, offsets=window.offsets | {name: position})

            def fetch(source: Value, divisor: int, shift: int = 0) -> Value:
                here = column(Divided(dim, divisor), builder.add(builder.apply("udiv", first, divisor), shift))
                return self._load(self.stored[source], [rows], here)

            code = builder.apply("shr", fetch(metadata, COLUMNS_PER_WORD), builder.apply("urem", first, 32))
            places = [builder.apply("and", builder.apply("shr", code, 2 * number), 3) for number in range(2)]
            kept = [fetch(values, COLUMNS_PER_VALUE, number) for number in range(2)]
            for step in range(4):
                second = builder.select(builder.apply("eq", places[1], step), kept[1], 0)
                element = builder.select(builder.apply("eq", places[0], step), kept[0], second)
                self._put(element, buffer, column(dim, builder.add(first, step)))

        shape = {name: node.result.tile.shape[name] for name in (rows, dim)}
        self._nest(shape, Window({rows: length, dim: 4}, {}, (rows, length)), expand_group)

    # Control.

    def _run(self, block: Block, homes: dict[int, Buffer]) -> list[Value]:
        """Emit a block, leaving its tiles in their homes and returning its scalars."""
        for node in block.nodes:
            self.visit(node)
        moves = {
            place: block.results[place] for place in homes if self.stored.get(block.results[place]) != homes[place]
        }
        # One carried value may become another, so all are out of their homes before any is overwritten.
        aside, overwritten = {}, set(homes.values())
        for value in moves.values():
            if self.stored[value] in overwritten:
                aside[value] = self._materialise(value, self._buffer(value.tile))
        before = {value: self.stored[value] for value in aside}
        self.stored.update(aside)
        for place, value in moves.items():
            self._materialise(value, homes[place])
        self.stored.update(before)
        return [self[value] for value in block.results if not value.dims]

    def _homes(self, node: Node) -> dict[int, Buffer]:
        homes = {place: self._buffer(result.tile) for place, result in enumerate(node.results) if result.dims}
        self.stored.update({node.results[place]: buffer for place, buffer in homes.items()})
        return homes

    def _bind_scalars(self, values: Sequence[Value], images: Sequence[Value]) -> None:
        self.bind([value for value in values if not value.dims], images)

    def on_if(self, node: Node) -> None:
        homes, (then, otherwise) = self._homes(node), node.blocks
        results = self.builder.branch(
            self[node.inputs[0]], lambda: self._run(then, homes), lambda: self._run(otherwise, homes)
        )
        self._bind_scalars(node.results, results)

    def on_for(self, node: Node) -> None:
        homes, body, initial, arguments = self._homes(node), node.blocks[0], initial_values(node), carried_values(node)
        for place, buffer in homes.items():
            carried = arguments[place]
            self.stored[carried] = self._materialise(initial[place], buffer)
            if self.fusion.updates_in_place(carried, body.results[place]):
                self.in_place[body.results[place]] = buffer

        def step(*scalars: Value) -> list[Value]:
            self._bind_scalars(body.arguments, scalars)
            return self._run(body, homes)

        start, stop, stride, *scalars = self.all(value for value in node.inputs if not value.dims)
        self._bind_scalars(node.results, self.builder.loop(start, stop, stride, scalars, step, **node.attrs))
