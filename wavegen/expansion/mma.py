"""An MMA becomes one chain of instructions for each fragment of its result.

The first link of a chain takes the accumulator, whatever computed it; each later link takes the link before.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wavegen.ir import Node, Value, Vector
from wavegen.ir.attributes import IN_FLIGHT, Attribute
from wavegen.ir.divided import FIRST_TWO_KEPT
from wavegen.layout.buffer import BUFFERS, Buffer
from wavegen.layout.layout import Coordinate, Layout
from wavegen.layout.mma_plan import PLAN, MmaPlan

from .fragments import FragmentBuilder, Fragments
from .memory import load_piece

# Elements of depth. Each 16 have a descriptor of two registers, and keeping them made attention spill at 256.
_LONGEST_KEPT = 128


@dataclass(frozen=True)
class View:
    """An operand that the instruction reads from a buffer. It starts `row` past the wave's own row, at `depth`."""

    buffer: Buffer
    transposed: bool  # whether rows, and not depth, are contiguous
    row: int
    depth: int

    def __str__(self) -> str:
        return f"{self.buffer}[{self.row},{self.depth}]" + ".T" * self.transposed


VIEWS = Attribute[tuple[View | None, View]]("views")


def _piece(layout: Layout, corner: Mapping[str, int], spans: Mapping[str, int]) -> list[Coordinate]:
    """One instruction's registers, from a corner on. They are all or the start of what a fragment spans."""
    offsets = [place for place in layout.fragments[0] if all(at < spans[dim] for dim, at in zip(layout.dims, place))]
    return [tuple(corner[dim] + at for dim, at in zip(layout.dims, place)) for place in offsets]


class _Operand:
    """Hands out one operand's part of each link."""

    def __init__(
        self, builder: FragmentBuilder, plan: MmaPlan, source: Fragments, buffer: Buffer | None, role: str
    ) -> None:
        self.builder, self.plan, self.source, self.buffer, self.role = builder, plan, source, buffer, role
        self.layout: Layout | None = getattr(plan, role)
        self.dim, axis = (plan.columns, "n") if role == "right" else (plan.rows, "m")
        self.depth = next(dim for dim in self.layout.dims if dim != self.dim) if self.layout else plan.depth
        atom_layout = getattr(plan.atom, role)
        self.spans = {self.dim: atom_layout.span(axis), self.depth: atom_layout.span("k")} if atom_layout else {}
        self.link_depth = atom_layout.extent("k") if atom_layout else plan.atom.k
        self.in_place = buffer is not None and plan.atom.reads_shared and role != "metadata"
        self.registers = Fragments(self.layout.dims, {}) if buffer and self.layout else source

    def part(self, fragment: Sequence[Coordinate], link: int) -> tuple[list[Value], View | None]:
        builder, plan, result = self.builder, self.plan, self.plan.result
        register = fragment[0][result.dims.index(self.dim)]
        if self.in_place:
            assert self.buffer is not None
            row = builder.position(result, self.dim, ["wave"])
            if self.dim == plan.rows:  # the waves that issue one instruction name the same rows
                row = builder.mul(builder.apply("udiv", row, plan.atom.m), plan.atom.m)
            transposed = plan.name_of(self.buffer.inner, self.role) == self.dim
            view = View(self.buffer, transposed, result.offsets(self.dim)[register], link * self.link_depth)
            return [self.source.take(builder), row], view
        assert self.layout is not None
        number = register // result.span(self.dim)
        corner = {self.dim: number * self.spans[self.dim], self.depth: link * self.spans[self.depth]}
        piece = _piece(self.layout, corner, self.spans)
        if self.buffer and piece[0] not in self.registers.elements:  # loaded as late as can be, to spare registers
            whole = next(whole for whole in self.layout.fragments if piece[0] in whole)
            loaded = load_piece(builder, self.buffer, self.source.take(builder), self.layout, whole)
            self.registers.elements.update(Fragments.of(self.layout.dims, [whole], [loaded]).elements)
        return [self.registers.take(builder, self.layout.dims, piece)], None


def _metadata_register(builder: FragmentBuilder, words: Value) -> Value:
    """From one word; or from two, of which even lanes take the low halves and odd lanes the high ones."""
    legal = []
    for word in (builder.gather([(words, index)]) for index in range(words.length)):
        # Past a matrix's edge words read as 0, which is no code at all.
        legal.append(builder.select(builder.apply("ult", word, FIRST_TWO_KEPT), FIRST_TWO_KEPT, word))
    if len(legal) == 1:
        return legal[0]
    shift = builder.mul(builder.apply("urem", builder.id_of("lane"), 2), 16)
    upper_row, lower_row = (builder.apply("shr", word, shift) for word in legal)
    return builder.apply("or", builder.apply("and", upper_row, 0xFFFF), builder.apply("shl", lower_row, 16))


def expand_mma(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> Fragments:
    plan: MmaPlan = node[PLAN]
    result, buffers, in_flight = plan.result, node[BUFFERS], node.get(IN_FLIGHT)
    left, right, *sparse = (
        _Operand(builder, plan, source, buffer, role)
        for source, buffer, role in zip([*inputs[:2], *inputs[3:]], buffers, ("left", "right", "metadata"))
    )
    chains: list[Value | None] = (
        list(inputs[2].vectors(builder, result)) if len(inputs) > 2 else [None] * len(result.fragments)
    )

    def fence(*groups: Sequence[Value]) -> list[list[Value]]:
        values = [value for group in groups for value in group]
        fenced = iter(builder.node("mma_fence", values, [value.type for value in values]).results)
        return [[next(fenced) for _ in group] for group in groups]

    def issue(links: Sequence[tuple[int, int]]) -> None:
        metadata = [
            _metadata_register(builder, *operand.part(result.fragments[number], link)[0])
            for operand in sparse
            for link, number in links
        ]
        if plan.atom.asynchronous:
            ready = [] if buffers[0] else inputs[0].vectors(builder, plan.left)
            distinct = list(dict.fromkeys(metadata))
            # A deep operand's stage is tied too, or a loop that does not change it keeps its descriptors in registers.
            tied = [left] if plan.left.extent(left.depth) > _LONGEST_KEPT else []
            tied = [each for each in (tied if plan.keeps_descriptors else [left, right]) if each.buffer]
            stages = [each.source.take(builder) for each in tied]
            starts = [] if in_flight else [start for start in chains if start]
            ready, starts, fenced, stages = fence(ready, starts, distinct, stages)
            for operand, stage in zip(tied, stages):
                operand.source = Fragments.scalar(stage)
            left.registers = Fragments.of(plan.left.dims, plan.left.fragments, ready)
            chains[:] = starts or chains
            metadata = [fenced[distinct.index(register)] for register in metadata]
        for place, (link, number) in enumerate(links):
            fragment, before = result.fragments[number], chains[number]
            (a, a_view), (b, b_view) = left.part(fragment, link), right.part(fragment, link)
            views = {"views": (a_view, b_view)} if b_view else {}
            chains[number] = builder.node(
                "mma",
                [*a, *b, *metadata[place : place + 1], *([before] if before else [])],
                [Vector(node.result.dtype, len(fragment))],
                atom=plan.atom,
                **views,
            ).result
        if plan.atom.asynchronous:
            builder.node("mma_commit")

    depth = plan.left.extent(left.depth) // left.link_depth
    links = [(link, number) for link in range(depth) for number in range(len(result.fragments))]
    if sparse and in_flight:
        # A running MMA still reads its metadata register, and ptxas lets the next step overwrite it. So a step is two
        # groups, and each one's registers are filled while only the other runs.
        first = min(len(result.fragments), len(links) // 2)
        for group in (links[:first], links[first:]):
            issue(group)
            builder.node("mma_wait", pending=1)
    else:
        issue(links)
    return Fragments.of(result.dims, result.fragments, (end for end in chains if end))
