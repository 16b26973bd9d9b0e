"""For a target with one lane: every tile becomes a loop nest over a window that fits the vector registers.

Unrolling a whole tile would take seconds to compile and run slowly. Values that cross nests live in scratch
buffers. Elementwise ops with one user, and those that cost less than a load, are computed inside their users' nests.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from wavegen.ir import Block, DType, Error, Graph, Node, Tile, Value
from wavegen.ir.analysis import carried_values, initial_values
from wavegen.ir.attributes import DIM, KIND, NAMES
from wavegen.ir.divided import COLUMNS_PER_VALUE, COLUMNS_PER_WORD, Divided
from wavegen.ir.folding import identity
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import Buffer
from wavegen.layout.groups import dim_within
from wavegen.layout.layout import Digit, Layout
from wavegen.schedule.fma import contract
from wavegen.simplify.access import ACCESS

from .fusion import Fusion

_ROWS_AHEAD = 4  # how far a prefetch runs before the read, where a tile is copied row by row


def walk_serially(graph: Graph, job: Job) -> Graph:
    return _Serialiser(graph, job).run(graph)


@dataclass(frozen=True)
class _Window:
    """The part of a tile that one pass of a nest works on."""

    extents: dict[str, int]
    offsets: dict[str, Value]
    vector: tuple[str, int] | None  # the dim that vectors lie along, and their length
    rows: str | None = None  # the dim that the nest steps along once it has finished a row

    def tile(self, dtype: DType, dims: Sequence[str]) -> Tile:
        fragment = [self.vector] if self.vector and self.vector[0] in dims else []
        return Layout.of({dim: [Digit(self.extents[dim])] for dim in dims}, fragment).tile(dtype)

    def renamed(self, names: dict[str, str]) -> _Window:
        """Only the dims in `names` are kept."""
        vector = (names[self.vector[0]], self.vector[1]) if self.vector and self.vector[0] in names else None
        extents, offsets = ({new: values[old] for old, new in names.items()} for values in (self.extents, self.offsets))
        return _Window(extents, offsets, vector)  # type: ignore[arg-type]


class _Serialiser(Rewriter):
    """Scalars have images as usual. A tile is either in `stored`, or is computed where it is used."""

    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.fusion, self.width = job, Fusion(graph, job), job.target.vector_bytes // 4
        # Of an MMA's window. Where 32 registers allow it, a wider one needs fewer loads for each FMA.
        self.mma_vectors = 4 if self.width == 16 else 2
        self.stored: dict[Value, Buffer] = {}
        self.in_place: dict[Value, Buffer] = {}
        self.numbers = itertools.count()

    # Nests.

    def _buffer(self, tile: Tile) -> Buffer:
        inner = self.fusion.vector_dim(tile.dims)
        # An MMA then finds the vectors of its successive steps next to each other.
        panel = self.mma_vectors * self.width if inner in self.fusion.mma_vector_dims else tile.shape[inner]
        return Buffer.holding(f"scratch{next(self.numbers)}", tile, inner, math.gcd(tile.shape[inner], panel))

    def _window(self, tile: Tile, across: Sequence[str | None], vectors: int = 2) -> _Window:
        """A few vectors; or a square, to be transposed, if memory is contiguous along another dim."""
        dim, shape = self.fusion.vector_dim(tile.dims), tile.shape
        other = next((name for name in across if name != dim and name in shape), None)
        extents = dict.fromkeys(shape, 1) | {dim: math.gcd(shape[dim], self.width * (1 if other else vectors))}
        if other:
            extents[other] = math.gcd(shape[other], self.width)
        return _Window(extents, {}, (dim, math.gcd(extents[dim], self.width)))

    def _nest(self, shape: dict[str, int], window: _Window, body: Callable[[_Window], object]) -> None:
        """Call `body` for each window, with the first dim outermost."""
        if not shape:
            body(window)
            return
        (dim, extent), *rest = shape.items()

        def step(number: Value) -> None:
            offset = self.builder.mul(number, window.extents[dim])
            self._nest(dict(rest), replace(window, offsets=window.offsets | {dim: offset}), body)

        if extent == window.extents[dim]:
            step(self.builder.constant(0))
        else:
            self.builder.loop(0, extent // window.extents[dim], 1, [], step)

    def _ordered(self, tile: Tile, *, by_panels: bool) -> dict[str, int]:
        dims = self.fusion.by_rank(tile.dims)[::-1]
        if by_panels and dims and dims[-1] in self.fusion.mma_vector_dims:
            dims.insert(0, dims.pop())
        return {dim: tile.shape[dim] for dim in dims}

    def _load(self, buffer: Buffer, dims: Sequence[str], window: _Window, **shifts: tuple[int, ...]) -> Value:
        inputs = [self.builder.constant(0), *(window.offsets[dim] for dim in buffer.dims)]
        return self.builder.emit("load", inputs, window.tile(buffer.dtype, dims), buffer=buffer, **shifts)

    def _put(self, value: Value, buffer: Buffer, window: _Window) -> None:
        offsets = [window.offsets[dim] for dim in buffer.dims]
        self.builder.node("store", [value, self.builder.constant(0), *offsets], buffer=buffer)

    def _bases(self, node: Node, bases: Sequence[Value], window: _Window) -> Iterator[Value]:
        for axis, base in zip(node[ACCESS].axes, bases):
            yield (
                self.builder.add(base, self.builder.cast(window.offsets[axis.walk], base.dtype)) if axis.walk else base
            )

    def _evaluate(self, value: Value, window: _Window) -> Value:
        builder, node = self.builder, value.node
        if not value.dims:
            return self[value]
        if value in self.stored:
            return self._load(self.stored[value], value.dims, window)
        assert node is not None
        attrs = node.attrs
        if node.op == "rename":
            old = {new: old for old, new in node[NAMES]}
            window_before = window.renamed({dim: old.get(dim, dim) for dim in value.dims})
            inputs = [self._evaluate(node.inputs[0], window_before)]
        elif node.op in ("repeat", "split"):
            inputs = [self._evaluate(node.inputs[0], self._window_before(node, window))]
        else:
            inputs = [self._evaluate(source, window) for source in node.inputs]
        if node.op == "read":
            inputs = list(self._bases(node, inputs, window))
            # Each row of a tile may lie in a page of its own, where the hardware's prefetcher has to start over.
            if window.rows and any(axis.walk == window.rows for axis in node[ACCESS].axes):
                attrs = attrs | {"ahead": (window.rows, max(_ROWS_AHEAD, window.extents[window.rows]))}
        if node.op == "before":
            inputs = [builder.sub(inputs[0], window.offsets[node[DIM]])]
        builder.location = node.location
        result = builder.emit(node.op, inputs, window.tile(value.dtype, value.dims), **attrs)
        return builder.add(result, window.offsets[node[DIM]]) if node.op == "iota" else result

    def _window_before(self, node: Node, window: _Window) -> _Window:
        """That of the input of a `repeat` or a `split`."""
        builder, (source,) = self.builder, node.inputs
        if node.op == "repeat":
            ((new, old),) = node[NAMES]
            factor = node.result.tile.shape[old] // source.tile.shape[new]
            offset = builder.apply("udiv", window.offsets[old], factor)
        else:
            old = within = dim_within(node)
            new, factor = within.along, 1
            offset = builder.mad(window.offsets[within.groups], within.length, window.offsets[within])
        extents = window.extents | {new: max(window.extents[old] // factor, 1)}
        vector = window.vector
        if vector and vector[0] == old:
            vector = new, math.gcd(extents[new], self.width)
        return _Window(extents, window.offsets | {new: offset}, vector)

    def _materialise(self, value: Value, buffer: Buffer) -> Buffer:
        across = self.fusion.contiguous_dims(value)
        shape, window = self._ordered(value.tile, by_panels=not across), self._window(value.tile, across)
        if len(shape) > 1 and len(set(across)) == 1 and (along := across[0]) in shape:
            shape[along] = shape.pop(along)  # innermost, so that a tensor is read in the order of its addresses
            window = replace(window, rows=list(shape)[-2])
        self._nest(shape, window, lambda window: self._put(self._evaluate(value, window), buffer, window))
        return buffer

    def _produce(
        self, result: Value, shape: dict[str, int], window: _Window, compute: Callable[[_Window], Value]
    ) -> list[Value]:
        if not result.dims:
            return [compute(window)]
        buffer = self.in_place.get(result) or self._buffer(result.tile)
        self._nest(shape, window, lambda window: self._put(compute(window), buffer, window))
        self.stored[result] = buffer
        return []

    # Nodes.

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

        def write(window: _Window) -> list[Value]:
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

        def compute(window: _Window) -> Value:
            def step(number: Value, total: Value) -> list[Value]:
                offsets = window.offsets | {dim: builder.mul(number, window.extents[dim])}
                return [builder.apply(kind, total, self._evaluate(source, replace(window, offsets=offsets)))]

            nothing = builder.constant(identity(kind, source.dtype), window.tile(source.dtype, source.dims))
            parts = builder.loop(0, source.tile.shape[dim] // window.extents[dim], 1, [nothing], step)
            init = [self._evaluate(value, window) for value in node.inputs[1:]]
            return builder.emit("reduce", [*parts, *init], window.tile(source.dtype, node.result.dims), **node.attrs)

        window = self._window(source.tile, self.fusion.contiguous_dims(source), vectors=4)
        return self._produce(node.result, self._ordered(node.result.tile, by_panels=True), window, compute)

    def on_mma(self, node: Node) -> list[Value]:
        result, dim = node.result, node[DIM]
        buffers = [self.stored[factor] for factor in node.inputs[:2]]
        window, shape = _Window({}, {}, None), self._ordered(result.tile, by_panels=True)
        if result.dims:
            window = self._window(result.tile, [], self.mma_vectors)
            vector_dim = self.fusion.vector_dim(result.dims)
            for rows in [name for name in shape if name != vector_dim][-1:]:
                # As many accumulators as leave room for a row of one operand and an element of the other: 6 x 2 + 3
                # of 16 registers, and 6 x 4 + 5 or 8 x 2 + 3 of 32.
                most = 8 if self.width == 16 and window.extents[vector_dim] <= 32 else 6
                counts = (1, 2, 4) if any(map(self.fusion.repeats, node.inputs[2:])) else range(1, most + 1)
                window.extents[rows] = max(count for count in counts if shape[rows] % count == 0)

        def compute(window: _Window) -> Value:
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

        def expand_group(window: _Window) -> None:
            first = window.offsets[dim]

            def column(name: str, position: Value) -> _Window:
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
        self._nest(shape, _Window({rows: length, dim: 4}, {}, (rows, length)), expand_group)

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
