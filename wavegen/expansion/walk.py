"""The walk over a scheduled graph. Each value's fragments follow from its own dims and layout."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from wavegen.ir import Graph, Node, Type, Value, Vector, boolean
from wavegen.ir.attributes import DIM, INDEX, NAMES
from wavegen.ir.opcodes import ELEMENTWISE
from wavegen.ir.rewrite import Walker
from wavegen.job import Job
from wavegen.layout.buffer import RING
from wavegen.layout.layout import LAYOUT, Coordinate, Layout, layout_of
from wavegen.schedule.gpu.pressure import producer_waves

from . import memory
from .combining import expand_fold, expand_scan
from .division import divide_by_reciprocal, shares_divisors, unrepeated_divisor
from .fma import expand_fmas
from .fragments import FragmentBuilder, Fragments
from .groups import expand_repeat, expand_split
from .handover import expand_receive, expand_send, send_between_links
from .lanes import expand_hand_round
from .mma import expand_mma
from .permute import expand_permute
from .random import expand_random
from .reduce import expand_reduce
from .take import expand_load_at, expand_take
from .tanh import expand_tanh


def expand(graph: Graph, job: Job) -> Graph:
    expanded = _Expander(job).run(graph, "fragment")
    return send_between_links(expanded) if graph.decisions.leader else expanded


def _vector_types(values: Sequence[Value]) -> list[Type]:
    return [Vector(value.dtype, len(piece)) for value in values for piece in layout_of(value.tile).fragments]


def _regrouped(values: Sequence[Value], vectors: Sequence[Value]) -> list[Fragments]:
    rest = iter(vectors)
    layouts = [layout_of(value.tile) for value in values]
    return [
        Fragments.of(layout.dims, layout.fragments, itertools.islice(rest, len(layout.fragments))) for layout in layouts
    ]


class _Expander(Walker[Fragments]):
    builder: FragmentBuilder

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.builder, self.job = FragmentBuilder(), job

    def _flattened(self, values: Sequence[Value]) -> list[Value]:
        return [vector for value in values for vector in self[value].vectors(self.builder, layout_of(value.tile))]

    def _by_fragment(self, node: Node, compute: Callable[[Layout, list[Coordinate]], Value]) -> Fragments:
        layout = layout_of(node.result.tile)
        return Fragments.of(layout.dims, layout.fragments, [compute(layout, piece) for piece in layout.fragments])

    def default(self, node: Node) -> Fragments | list[Fragments]:
        builder = self.builder
        if node.op in ELEMENTWISE:

            def compute(layout: Layout, piece: list[Coordinate]) -> Value:
                operands = [self[value].take(builder, layout.dims, piece) for value in node.inputs]
                return builder.emit(node.op, operands, Vector(node.result.dtype, len(piece)), **node.attrs)

            return self._by_fragment(node, compute)

        # Every other op takes and gives the same as before, with each tile as its list of fragments.
        inputs, blocks = self._flattened(node.inputs), []
        for old in node.blocks:
            with builder.inside(_vector_types(old.arguments)) as block:
                self.inline(old, _regrouped(old.arguments, block.arguments))
                block.results = self._flattened(old.results)
            blocks.append(block)
        return _regrouped(
            node.results, builder.node(node.op, inputs, _vector_types(node.results), blocks, **node.attrs).results
        )

    def on_div(self, node: Node) -> Fragments | list[Fragments]:
        if shares_divisors(node, self.job):
            return divide_by_reciprocal(self.builder, node, self[node.inputs[0]], self[unrepeated_divisor(node)[0]])
        return self.default(node)

    def on_tanh(self, node: Node) -> Fragments | list[Fragments]:
        if self.job.target.serial:
            return self.default(node)
        return _regrouped(node.results, expand_tanh(self.builder, self._flattened(node.inputs)))

    def on_rare_sub(self, node: Node) -> list[Fragments]:
        builder, (a, b, usual, *factor), layout = self.builder, node.inputs, layout_of(node.result.tile)
        minuends = self._flattened([a])

        def differences() -> list[Value]:
            rows = [builder.select(skips, 0, x) for skips, x in zip(self._flattened([usual]), self._flattened([b]))]
            pinned = builder.node("pin", rows, _vector_types([b])).results  # or LLVM would lift the work out
            (taken,) = _regrouped([b], pinned)
            results = list(map(builder.sub, minuends, taken.vectors(builder, layout)))
            return list(map(builder.mul, results, self[factor[0]].vectors(builder, layout))) if factor else results

        needed = builder.emit("vote", [builder.negate(x) for x in self._flattened([usual])], Vector(boolean))
        return _regrouped(node.results, builder.branch(needed, differences, lambda: minuends))

    # Ops that only give registers other names.

    def on_convert(self, node: Node) -> Fragments:
        return self[node.inputs[0]]

    def on_broadcast(self, node: Node) -> Fragments:
        return self._by_fragment(
            node, lambda layout, piece: self[node.inputs[0]].take(self.builder, layout.dims, piece)
        )

    def on_interleave(self, node: Node) -> Fragments:
        axis, count = node.result.dims.index(node[DIM]), len(node.inputs)
        elements = {
            (*place[:axis], place[axis] * count + index, *place[axis + 1 :]): element
            for index, part in enumerate(self.all(node.inputs))
            for place, element in part.elements.items()
        }
        return Fragments(node.result.dims, elements)

    def on_deinterleave(self, node: Node) -> Fragments:
        axis = node.result.dims.index(node[DIM])
        count = node.inputs[0].tile.extents[axis] // node.result.tile.extents[axis]
        elements = {
            (*place[:axis], place[axis] // count, *place[axis + 1 :]): element
            for place, element in self[node.inputs[0]].elements.items()
            if place[axis] % count == node[INDEX]
        }
        return Fragments(node.result.dims, elements)

    def on_rename(self, node: Node) -> Fragments:
        source, names = self[node.inputs[0]], dict(node[NAMES])
        renamed = [names.get(dim, dim) for dim in source.dims]
        axes = [renamed.index(dim) for dim in node.result.dims]
        elements = {tuple(place[axis] for axis in axes): element for place, element in source.elements.items()}
        return Fragments(node.result.dims, elements)

    def on_repeat(self, node: Node) -> Fragments:
        return expand_repeat(node, self[node.inputs[0]])

    def on_split(self, node: Node) -> Fragments:
        return expand_split(node, self[node.inputs[0]])

    # Positions.

    def _offsets(self, layout: Layout, piece: Sequence[Coordinate], dim: str) -> Value:
        offsets, axis = layout.offsets(dim), layout.dims.index(dim)
        return self.builder.gather([(self.builder.constant(offsets[place[axis]]), 0) for place in piece])

    def on_iota(self, node: Node) -> Fragments:
        builder, dim = self.builder, node[DIM]

        def compute(layout: Layout, piece: list[Coordinate]) -> Value:
            first = builder.gather([(builder.position(layout, dim), 0)] * len(piece))
            return builder.add(first, self._offsets(layout, piece, dim))

        return self._by_fragment(node, compute)

    def on_before(self, node: Node) -> Fragments:
        """Compares constants with a bound for each row, so that no register holds a position."""
        builder, dim, bound = self.builder, node[DIM], node.inputs[0]
        rows, first = layout_of(bound.tile), builder.position(layout_of(node.result.tile), dim)
        vectors = [
            builder.sub(vector, builder.gather([(first, 0)] * vector.length)) for vector in self._flattened([bound])
        ]
        left = Fragments.of(rows.dims, rows.fragments, vectors)
        return self._by_fragment(
            node,
            lambda layout, piece: builder.apply(
                "lt", self._offsets(layout, piece, dim), left.take(builder, layout.dims, piece)
            ),
        )

    # The rest have modules of their own.

    def on_reduce(self, node: Node) -> Fragments:
        return expand_reduce(self.builder, node, self.all(node.inputs))

    def on_fold(self, node: Node) -> list[Fragments]:
        return expand_fold(self.builder, node, self.all(node.inputs))

    def on_scan(self, node: Node) -> list[Fragments]:
        return expand_scan(self.builder, node, self.all(node.inputs))

    def on_permute(self, node: Node) -> Fragments:
        return expand_permute(self.builder, node, self[node.inputs[0]], self.job.target.lanes)

    def on_hand_round(self, node: Node) -> Fragments:
        return expand_hand_round(self.builder, node, self.all(node.inputs), self.job.target)

    def on_take(self, node: Node) -> Fragments:
        return expand_take(self.builder, node, self.all(node.inputs), self.job)

    def on_load_at(self, node: Node) -> Fragments:
        return expand_load_at(self.builder, node, self.all(node.inputs), self.job)

    def on_random(self, node: Node) -> Fragments:
        return expand_random(self.builder, node, self.all(node.inputs), self.job.target)

    def on_mma_chain(self, node: Node) -> Fragments:
        return expand_mma(self.builder, node, self.all(node.inputs))

    on_mma_start = on_mma_chain

    def on_fma_chain(self, node: Node) -> Fragments:
        return expand_fmas(self.builder, node, self.all(node.inputs))

    def _holds_original(self, layout: Layout) -> Value:
        return self.builder.holds_original(layout, self.job.target.lanes, self.job.waves)

    def on_read(self, node: Node) -> Fragments:
        return memory.expand_read(self.builder, node, self.all(node.inputs))

    def on_write(self, node: Node) -> Fragments | None:
        inputs, original = self.all(node.inputs), self._holds_original(layout_of(node.inputs[0].tile))
        if node.results:
            return memory.expand_fetching_write(self.builder, node, inputs, original, self.job.target)
        memory.expand_write(self.builder, node, inputs, original)
        return None

    def on_copy(self, node: Node) -> None:
        waves = producer_waves(self.job) if RING in node else self.job.waves
        original = self.builder.holds_original(node[LAYOUT], self.job.target.lanes, waves)
        memory.expand_copy(self.builder, node, self.all(node.inputs), original)

    def on_staged_write(self, node: Node) -> None:
        memory.expand_staged_write(self.builder, node, self.all(node.inputs))

    def on_load(self, node: Node) -> Fragments:
        return memory.expand_load(self.builder, node, self.all(node.inputs))

    def on_store(self, node: Node) -> None:
        memory.expand_store(self.builder, node, self.all(node.inputs))

    def on_send(self, node: Node) -> None:
        expand_send(self.builder, node, self.all(node.inputs))

    def on_receive(self, node: Node) -> list[Fragments]:
        return expand_receive(self.builder, node)

    def on_print(self, node: Node) -> None:
        layout = layout_of(node.inputs[0].tile)
        everything = [place for piece in layout.fragments for place in piece]
        self.builder.node(
            "print", [self[value].take(self.builder, layout.dims, everything) for value in node.inputs], **node.attrs
        )
