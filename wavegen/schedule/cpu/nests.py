"""Loop nests over a window of a tile, and the scratch buffers that hold tiles between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from wavegen.ir import DType, Graph, Node, Tile, Value
from wavegen.ir.attributes import DIM, NAMES
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import Buffer
from wavegen.layout.groups import dim_within
from wavegen.layout.layout import Digit, Layout
from wavegen.simplify.access import ACCESS

from .fusion import Fusion

_ROWS_AHEAD = 4  # how far a prefetch runs before the read, where a tile is copied row by row


@dataclass(frozen=True)
class Window:
    """The part of a tile that one pass of a nest works on."""

    extents: dict[str, int]
    offsets: dict[str, Value]
    vector: tuple[str, int] | None  # the dim that vectors lie along, and their length
    rows: str | None = None  # the dim that the nest steps along once it has finished a row

    def tile(self, dtype: DType, dims: Sequence[str]) -> Tile:
        fragment = [self.vector] if self.vector and self.vector[0] in dims else []
        return Layout.of({dim: [Digit(self.extents[dim])] for dim in dims}, fragment).tile(dtype)

    def renamed(self, names: dict[str, str]) -> Window:
        """Only the dims in `names` are kept."""
        vector = (names[self.vector[0]], self.vector[1]) if self.vector and self.vector[0] in names else None
        extents, offsets = ({new: values[old] for old, new in names.items()} for values in (self.extents, self.offsets))
        return Window(extents, offsets, vector)  # type: ignore[arg-type]


class Nests(Rewriter):
    """Scalars have images as usual. A tile is either in `stored`, or is computed where it is used."""

    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.fusion, self.width = job, Fusion(graph, job), job.target.vector_bytes // 4
        # Of an MMA's window. Where 32 registers allow it, a wider one needs fewer loads for each FMA.
        self.mma_vectors = 4 if self.width == 16 else 2
        self.stored: dict[Value, Buffer] = {}
        self.in_place: dict[Value, Buffer] = {}
        self.numbers = itertools.count()

    def _buffer(self, tile: Tile) -> Buffer:
        inner = self.fusion.vector_dim(tile.dims)
        # An MMA then finds the vectors of its successive steps next to each other.
        panel = self.mma_vectors * self.width if inner in self.fusion.mma_vector_dims else tile.shape[inner]
        return Buffer.holding(f"scratch{next(self.numbers)}", tile, inner, math.gcd(tile.shape[inner], panel))

    def _window(self, tile: Tile, across: Sequence[str | None], vectors: int = 2) -> Window:
        """A few vectors; or a square, to be transposed, if memory is contiguous along another dim."""
        dim, shape = self.fusion.vector_dim(tile.dims), tile.shape
        other = next((name for name in across if name != dim and name in shape), None)
        extents = dict.fromkeys(shape, 1) | {dim: math.gcd(shape[dim], self.width * (1 if other else vectors))}
        if other:
            extents[other] = math.gcd(shape[other], self.width)
        return Window(extents, {}, (dim, math.gcd(extents[dim], self.width)))

    def _nest(self, shape: dict[str, int], window: Window, body: Callable[[Window], object]) -> None:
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

    def _load(self, buffer: Buffer, dims: Sequence[str], window: Window, **shifts: tuple[int, ...]) -> Value:
        inputs = [self.builder.constant(0), *(window.offsets[dim] for dim in buffer.dims)]
        return self.builder.emit("load", inputs, window.tile(buffer.dtype, dims), buffer=buffer, **shifts)

    def _put(self, value: Value, buffer: Buffer, window: Window) -> None:
        offsets = [window.offsets[dim] for dim in buffer.dims]
        self.builder.node("store", [value, self.builder.constant(0), *offsets], buffer=buffer)

    def _bases(self, node: Node, bases: Sequence[Value], window: Window) -> Iterator[Value]:
        for axis, base in zip(node[ACCESS].axes, bases):
            yield (
                self.builder.add(base, self.builder.cast(window.offsets[axis.walk], base.dtype)) if axis.walk else base
            )

    def _evaluate(self, value: Value, window: Window) -> Value:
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

    def _window_before(self, node: Node, window: Window) -> Window:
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
        return Window(extents, window.offsets | {new: offset}, vector)

    def _materialise(self, value: Value, buffer: Buffer) -> Buffer:
        across = self.fusion.contiguous_dims(value)
        shape, window = self._ordered(value.tile, by_panels=not across), self._window(value.tile, across)
        if len(shape) > 1 and len(set(across)) == 1 and (along := across[0]) in shape:
            shape[along] = shape.pop(along)  # innermost, so that a tensor is read in the order of its addresses
            window = replace(window, rows=list(shape)[-2])
        self._nest(shape, window, lambda window: self._put(self._evaluate(value, window), buffer, window))
        return buffer

    def _produce(
        self, result: Value, shape: dict[str, int], window: Window, compute: Callable[[Window], Value]
    ) -> list[Value]:
        if not result.dims:
            return [compute(window)]
        buffer = self.in_place.get(result) or self._buffer(result.tile)
        self._nest(shape, window, lambda window: self._put(compute(window), buffer, window))
        self.stored[result] = buffer
        return []
