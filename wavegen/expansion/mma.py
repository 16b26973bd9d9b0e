"""An MMA becomes one chain of instructions for each fragment of its result.

The first link of a chain takes the accumulator, whatever computed it; each later link takes the link before.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wavegen.ir import Node, Value, Vector
from wavegen.layout.buffer import Buffer
from wavegen.layout.layout import Coordinate, Layout
from wavegen.layout.mma_plan import MmaPlan

from .fragments import FragmentBuilder, Fragments
from .memory import load_piece


@dataclass(frozen=True)
class View:
    """An operand that the instruction reads from a buffer. It starts `row` past the wave's own row, at `depth`."""

    buffer: Buffer
    transposed: bool  # whether rows, and not depth, are contiguous
    row: int
    depth: int

    def __str__(self) -> str:
        return f"{self.buffer}[{self.row},{self.depth}]" + ".T" * self.transposed


def _piece(layout: Layout, corner: Mapping[str, int], spans: Mapping[str, int]) -> list[Coordinate]:
    """One instruction's registers, from a corner on. They are all or the start of what a fragment spans."""
    offsets = [place for place in layout.fragments[0] if all(at < spans[dim] for dim, at in zip(layout.dims, place))]
    return [tuple(corner[dim] + at for dim, at in zip(layout.dims, place)) for place in offsets]


class _Operand:
    """Hands out one operand's part of each link."""

    def __init__(
        self, builder: FragmentBuilder, plan: MmaPlan, source: Fragments, buffer: Buffer | None, left: bool
    ) -> None:
        self.builder, self.plan, self.source, self.buffer = builder, plan, source, buffer
        self.dim, self.layout = (plan.rows, plan.left) if left else (plan.columns, plan.right)
        atom_layout = plan.atom.left if left else plan.atom.right
        self.spans = (
            {self.dim: atom_layout.span("m" if left else "n"), plan.depth: atom_layout.span("k")} if atom_layout else {}
        )
        self.in_place = buffer is not None and plan.atom.asynchronous
        self.registers = Fragments(self.layout.dims, {}) if buffer and self.layout else source

    def part(self, fragment: Sequence[Coordinate], link: int) -> tuple[list[Value], View | None]:
        builder, plan, result = self.builder, self.plan, self.plan.result
        register = fragment[0][result.dims.index(self.dim)]
        if self.in_place:
            assert self.buffer is not None
            row = builder.position(result, self.dim, ["wave"])
            if self.dim == plan.rows:  # the waves that issue one instruction name the same rows
                row = builder.mul(builder.apply("udiv", row, plan.atom.m), plan.atom.m)
            view = View(
                self.buffer, self.buffer.inner == self.dim, result.offsets(self.dim)[register], link * plan.atom.k
            )
            return [self.source.take(builder), row], view
        assert self.layout is not None
        number = register // result.span(self.dim)
        corner = {self.dim: number * self.spans[self.dim], plan.depth: link * self.spans[plan.depth]}
        piece = _piece(self.layout, corner, self.spans)
        if self.buffer and piece[0] not in self.registers.elements:  # loaded as late as can be, to spare registers
            whole = next(whole for whole in self.layout.fragments if piece[0] in whole)
            loaded = load_piece(builder, self.buffer, self.source.take(builder), self.layout, whole)
            self.registers.elements.update(Fragments.of(self.layout.dims, [whole], [loaded]).elements)
        return [self.registers.take(builder, self.layout.dims, piece)], None


def expand_mma(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> Fragments:
    plan: MmaPlan = node.attrs["plan"]
    result, buffers = plan.result, node.attrs["buffers"]
    left, right = (_Operand(builder, plan, inputs[side], buffers[side], side == 0) for side in (0, 1))
    chains: list[Value | None] = (
        list(inputs[2].vectors(builder, result)) if len(inputs) > 2 else [None] * len(result.fragments)
    )

    if plan.atom.asynchronous:
        ready = [] if buffers[0] else inputs[0].vectors(builder, plan.left)
        starts = [] if node.attrs.get("in_flight") else [start for start in chains if start]
        fenced = builder.node("mma_fence", [*ready, *starts], [value.type for value in (*ready, *starts)]).results
        left.registers = Fragments.of(plan.left.dims, plan.left.fragments, fenced[: len(ready)])
        chains = list(fenced[len(ready) :]) or chains

    for link in range(plan.left.extent(plan.depth) // plan.atom.k):
        for number, fragment in enumerate(result.fragments):
            (a, a_view), (b, b_view), before = left.part(fragment, link), right.part(fragment, link), chains[number]
            views = {"views": (a_view, b_view)} if b_view else {}
            chains[number] = builder.node(
                "mma",
                [*a, *b, *([before] if before else [])],
                [Vector(node.result.dtype, len(fragment))],
                atom=plan.atom,
                **views,
            ).result
    if plan.atom.asynchronous:
        builder.node("mma_commit")
    return Fragments.of(result.dims, result.fragments, (end for end in chains if end))
