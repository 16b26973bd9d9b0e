"""The arithmetic of a part and of a merge, which a cluster and a workspace share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import chain

from wavegen.ir import Node, Tile, Value, boolean, f32, i32, i64, u32
from wavegen.ir.attributes import DIM
from wavegen.ir.folding import identity
from wavegen.ir.rewrite import Rewriter

from .folds import Fold
from .scaling import Scaling
from .split import Split, is_spread


def merged_type(tile: Tile) -> Tile:
    """Parts meet in 32 bits or more, and integers with a sign."""
    if tile.dtype == u32:
        return tile.of(i64)
    return tile.of(f32 if tile.dtype.is_float else i32) if tile.dtype.bytes < 4 else tile


class Sharer(Rewriter):
    """Rewrites a kernel for one part."""

    def __init__(self, split: Split, count: int) -> None:
        super().__init__()
        self.split, self.count = split, count
        self.writes_once = True  # so only the first part may
        self.unguarded: dict[Node, Scaling] = {}  # these take a new peak that may be infinite
        self.old_guards: dict[Node, Value] = {}

    def is_first(self) -> Value:
        raise NotImplementedError

    def in_first(self, emit: Callable[[], object]) -> None:
        condition, outer, self.writes_once = self.is_first(), self.writes_once, False
        with self.builder.inside() as block:
            emit()
        self.builder.node("when", [condition], [], [block])
        self.writes_once = outer

    def on_write(self, node: Node) -> list[Value]:
        if not self.writes_once or (self.split.held and is_spread(node, self.split.dim)):
            return self.default(node)
        self.in_first(lambda: self.default(node))
        return []

    # A part.

    def part_of(self, node: Node) -> list[Value]:
        """The results of a shared loop or reduction, over this part alone. A sum's `init` counts in the first."""
        builder, folds, inputs = self.builder, self.split.shared[node], self.all(node.inputs)
        builder.location = node.location
        for place, fold in enumerate(folds, {"iterate": 0, "mma": 2}.get(node.op, 1)):
            if fold.kind == "add" and place < len(inputs) and inputs[place].constant != 0:
                inputs[place] = builder.select(self.is_first(), inputs[place], 0)
            if scaling := fold.scaling:
                self.old_guards |= dict(scaling.old_guards)
                if (start := inputs[scaling.place].constant) is None or math.isinf(start):
                    self.unguarded |= dict.fromkeys(scaling.unguarded, scaling)
        if node.op != "iterate":
            return builder.node(node.op, inputs, [value.type for value in node.results], **node.attrs).results
        types, outer, self.writes_once = [value.type for value in inputs], self.writes_once, False
        with builder.inside(types) as block:
            block.results = self.inline(node.blocks[0], block.arguments)
        self.writes_once = outer
        return builder.node("iterate", inputs, types, [block], dim=node[DIM], parts=self.count).results

    def default(self, node: Node) -> list[Value]:
        """A part may start with nothing but -inf where the whole loop does not. It then shifts by 0, to avoid NaN."""
        if node in self.old_guards:
            return [self[self.old_guards[node]]]
        if not (scaling := self.unguarded.get(node)):
            return super().default(node)
        builder, peak = self.builder, self[scaling.new]
        shift = builder.select(builder.apply("eq", peak, identity(scaling.kind, peak.dtype)), 0, peak)
        inputs = [shift if value is scaling.new else self[value] for value in node.inputs]
        return [builder.emit(node.op, inputs, node.result.type, **node.attrs)]

    # A merge.

    def widened(self, value: Value) -> Value:
        return self.builder.cast(value, merged_type(value.tile).dtype)

    def bind_merged(self, node: Node, merged: Sequence[Value]) -> None:
        for result, value in zip(node.results, merged):
            is_bool = result.dtype == boolean
            self.images[result] = (
                self.builder.apply("ne", value, 0) if is_bool else self.builder.cast(value, result.dtype)
            )

    def merge(
        self, folds: Sequence[Fold], state: Sequence[Value], others: Callable[[int], Iterable[Value]]
    ) -> list[Value]:
        """Folds other parts into a state. `others` gives those of one place, singly or along a dim of their own."""
        builder, merged = self.builder, list(state)
        peaks = {peak: [state[peak], *others(peak)] for fold in folds if (peak := fold.peak) is not None}
        for place, fold in sorted(enumerate(folds), key=lambda each: each[0] not in peaks):
            parts: Iterable[Value] = peaks.get(place) or chain([state[place]], others(place))
            if scaling := fold.scaling:
                weights = [self._weight(scaling, peak, merged[scaling.place]) for peak in peaks[scaling.place]]
                parts = map(builder.mul, parts, weights)
            if fold.kind == "position":
                merged[place] = self._first_best(parts, peaks[fold.best], merged[fold.best])
            else:
                merged[place] = reduce(partial(self._folded, fold.kind), parts)
        return merged

    def _folded(self, kind: str, total: Value, part: Value) -> Value:
        if along := set(part.dims) - set(total.dims):
            return self.builder.emit("reduce", [part, total], total.type, kind=kind, dim=min(along))
        return self.builder.apply(kind, total, part)

    def _first_best(self, positions: Iterable[Value], values: Sequence[Value], best: Value) -> Value:
        """With its sign bit flipped, -1, which stands for none, comes after every position."""
        builder = self.builder

        def flipped(position: Value) -> Value:
            return builder.apply("xor", position, position.dtype.limits[0])

        def candidate(position: Value, value: Value) -> Value:
            is_best = builder.apply("or", builder.apply("eq", value, best), builder.apply("ne", value, value))
            return flipped(builder.select(is_best, position, -1))

        return flipped(reduce(partial(self._folded, "min"), map(candidate, positions, values)))

    def _weight(self, scaling: Scaling, own: Value, joint: Value) -> Value:
        """The loop's own factor, from a part's peak to that of all. It is 1 if they are equal, even if infinite."""
        builder, images = self.builder, {scaling.old: own, scaling.new: joint}
        for node in scaling.nodes:
            inputs = [images.get(value) or self[value] for value in node.inputs]
            dims = {*node.result.dims, *(dim for value in inputs for dim in value.dims)}
            type = Tile(node.result.dtype, tuple(sorted(dims)))
            guarded = dict(scaling.old_guards).get(node)
            images[node.result] = images[guarded] if guarded else builder.emit(node.op, inputs, type, **node.attrs)
        weight = builder.constant(1, f32)
        for op, factor in scaling.factors:
            weight = builder.apply(op, weight, images.get(factor) or self[factor])
        return builder.select(builder.apply("eq", own, joint), 1, weight)
