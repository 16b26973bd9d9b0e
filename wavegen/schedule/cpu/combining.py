"""Folds and scans as loop nests. A combiner has no identity, so the first step of each is made before its loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from wavegen.ir import Node, Value
from wavegen.ir.attributes import DIM, REVERSE
from wavegen.ir.combiner import COMBINER, IN_ORDER, Combiner

from .nests import Nests, Window

_ROWS_AT_ONCE = 4  # each is a chain of dependent ops, and so many hide an addition's latency


class CombiningNests(Nests):
    def _walk_along(
        self, node: Node, combiner: Combiner, window: Window, visit: Callable[[Sequence[Value], Window], None]
    ) -> list[Value]:
        """Combine the windows along the node's dim in turn. `visit` sees each state, and the last is returned."""
        builder, dim, tile = self.builder, node[DIM], node.inputs[0].tile
        steps = tile.shape[dim] // window.extents[dim]

        def widened(values: Sequence[Value]) -> list[Value]:
            return [builder.broadcast(value, window.tile(value.dtype, tile.dims)) for value in values]

        def step(number: Value, *earlier: Value) -> list[Value]:
            offset = builder.mul(builder.sub(steps - 1, number) if REVERSE in node else number, window.extents[dim])
            here = replace(window, offsets=window.offsets | {dim: offset})
            inputs = widened([self._evaluate(value, here) for value in node.inputs])
            builder.location, state = node.location, inputs[: combiner.count]
            if earlier:
                state = widened(combiner(builder, earlier, state, inputs[combiner.count :]))
            visit(state, here)
            return state

        return builder.loop(1, steps, 1, step(builder.constant(0)), step)

    def _put_all(self, node: Node, values: Sequence[Value], window: Window) -> None:
        for result, value in zip(node.results, values):
            if result.dims:
                self._put(value, self.stored[result], window)
            else:
                self.bind([result], [value])

    def _for_each_row(self, node: Node, window: Window, body: Callable[[Window], object]) -> None:
        self.stored.update({result: self._buffer(result.tile) for result in node.results if result.dims})
        shape = self._ordered(node.inputs[0].tile, by_panels=True)
        self._nest({dim: extent for dim, extent in shape.items() if dim != node[DIM]}, window, body)

    def on_fold(self, node: Node) -> None:
        def fold(window: Window) -> None:
            parts = self._walk_along(node, node.get(IN_ORDER, node[COMBINER]), window, lambda state, window: None)
            types = [window.tile(result.dtype, result.dims) for result in node.results]
            totals = self.builder.node("fold", parts, types, dim=node[DIM], combiner=node[COMBINER]).results
            self._put_all(node, totals, window)

        source = node.inputs[0]
        self._for_each_row(node, self._window(source.tile, self.fusion.contiguous_dims(source)), fold)

    def on_scan(self, node: Node) -> None:
        """One position at a time, for a few rows at once. What is scanned is first computed in whole vectors."""
        dim, tile = node[DIM], node.inputs[0].tile
        window, across = Window(dict.fromkeys(tile.dims, 1), {}, None), self.fusion.vector_dim(tile.dims)
        if across != dim:
            window = self._window(tile, [])
        elif others := [name for name in tile.dims if name != dim]:
            window.extents[others[0]] = math.gcd(tile.shape[others[0]], _ROWS_AT_ONCE)
        early = {
            value: None for value in node.inputs if across == dim and dim in value.dims and value not in self.stored
        }
        self.stored |= {value: self._materialise(value, self._buffer(value.tile)) for value in early}
        put = partial(self._put_all, node)
        self._for_each_row(node, window, lambda window: self._walk_along(node, node[COMBINER], window, put))
        for value in early:  # another user may lie outside this block
            del self.stored[value]
