"""Accesses to tensors and to shared memory, a vector at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from wavegen.ir import Node, Value, Vector
from wavegen.ir.attributes import ATOMIC, NUMBER, RANK, SHIFTS, Attribute
from wavegen.ir.source import BITS_PER_BYTE
from wavegen.layout.buffer import BUFFER, Buffer
from wavegen.layout.layout import LAYOUT, Coordinate, Digit, Layout, layout_of
from wavegen.layout.originals import original_id
from wavegen.simplify.access import ACCESS, Access
from wavegen.targets import Target

from .fragments import FragmentBuilder, Fragments
from .lanes import from_lane


@dataclass(frozen=True)
class Spots:
    """Where a vector's elements lie in a buffer: for each, its distance along each dim from the thread's place."""

    layout: Layout
    offsets: tuple[tuple[int, ...], ...]

    def __str__(self) -> str:
        first, last = (",".join(map(str, self.offsets[end])) for end in (0, -1))
        return f"[{first}]" if len(self.offsets) == 1 else f"[{first}]..[{last}]"


SPOTS = Attribute[Spots]("spots")


def in_runs(layout: Layout, dim: str | None, longest: int) -> list[list[Coordinate]]:
    """A thread's registers, in pieces of neighbours along a dim."""
    fragment = ((dim, math.gcd(layout.run(dim), longest)),) if dim in layout.dims else ()
    return Layout(layout.dims, layout.digits, fragment).fragments


def _offset(layout: Layout, dim: str | None, place: Coordinate) -> int:
    return layout.offsets(dim)[place[layout.dims.index(dim)]] if dim in layout.dims else 0


# Tensors.


def _address(
    builder: FragmentBuilder,
    access: Access,
    bases: Sequence[Fragments],
    layout: Layout,
    first: Coordinate,
    packed: str | None = None,
) -> tuple[list[Value], tuple[int, ...]]:
    """The coordinates of a piece's first element, as a part that depends on the thread and a constant part.

    Along the dim `packed`, the layout counts bytes of eight elements.
    """
    coordinates, shifts = [], []
    for axis, base in zip(access.axes, bases):
        start = base.take(builder, layout.dims, [first])
        step = BITS_PER_BYTE if packed and axis.walk == packed else 1
        if axis.walk:
            start = builder.add(
                start, builder.cast(builder.mul(builder.position(layout, axis.walk), step), start.dtype)
            )
        coordinates.append(start)
        shifts.append(step * _offset(layout, axis.walk, first))
    return coordinates, tuple(shifts)


def expand_read(builder: FragmentBuilder, node: Node, bases: Sequence[Fragments]) -> Fragments:
    access, layout = node[ACCESS], layout_of(node.result.tile)
    pieces, vectors = in_runs(layout, access.along, access.width), []
    for piece in pieces:
        coordinates, shifts = _address(builder, access, bases, layout, piece[0])
        vectors.append(
            builder.emit("read", coordinates, Vector(node.result.dtype, len(piece)), **node.attrs, shifts=shifts)
        )
    return Fragments.of(layout.dims, pieces, vectors)


def _write_piece(
    builder: FragmentBuilder,
    node: Node,
    inputs: Sequence[Fragments],
    layout: Layout,
    piece: Sequence[Coordinate],
    original: Value,
) -> list[Value]:
    (value, valid, *bases), access = inputs, node[ACCESS]
    coordinates, shifts = _address(builder, access, bases, layout, piece[0])
    varies = access.along in valid.dims and not access.whole_vectors
    allowed = valid.take(builder, layout.dims, piece if varies else piece[:1])
    allowed = builder.apply("and", allowed, builder.gather([(original, 0)] * allowed.length))
    vector = value.take(builder, layout.dims, piece)
    operands, types = [vector, allowed, *coordinates], [vector.type] * len(node.results)
    return builder.node("write", operands, types, access=access, **_atomic(node), shifts=shifts).results


def _atomic(write: Node) -> dict[str, str]:
    return {"atomic": write[ATOMIC]} if ATOMIC in write else {}


def expand_write(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments], original: Value) -> None:
    if BUFFER in node:
        return _expand_regrouped_write(builder, node, inputs, original)
    access, layout = node[ACCESS], layout_of(node.inputs[0].tile)
    for piece in in_runs(layout, access.along, access.width):
        _write_piece(builder, node, inputs, layout, piece, original)


def expand_fetching_write(
    builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments], original: Value, target: Target
) -> Fragments:
    """An atomic with a result. Lanes that hold copies ask the one that made it."""
    layout = layout_of(node.result.tile)
    places = [place for piece in layout.fragments for place in piece]
    found = [(_write_piece(builder, node, inputs, layout, [place], original)[0], 0) for place in places]
    if layout.owners("lane") < target.lanes:
        found = from_lane(builder, found, original_id(builder, layout, "lane"), target)
    return Fragments(layout.dims, dict(zip(places, found)))


def _blocks(layout: Layout, buffer: Buffer) -> list[list[Coordinate]]:
    """An MMA's result in the parts that a stage of the buffer holds: a wave's 16 rows of one panel."""
    rows, columns = sorted(buffer.dims, key=layout.run)
    block = [(columns, buffer.shape[columns] // 8), (rows, 2), (columns, 2)]
    return Layout.of(dict(zip(layout.dims, layout.digits)), block).fragments


def _lane_place(builder: FragmentBuilder, buffer: Buffer, layout: Layout) -> list[Value]:
    """Pinned, or the addresses are computed once for all tiles and hold registers all through the loops."""
    place = [builder.position(layout, dim, ["lane"]) for dim in buffer.dims]
    return builder.node("pin", place, [position.type for position in place]).results


def _expand_regrouped_write(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments], original: Value) -> None:
    """The lanes of a row trade their pairs for whole vectors. Each block is written while the next is being loaded."""
    (value, *others), buffer, width = inputs, node[BUFFER], node[ACCESS].width
    (rows, columns), layout = buffer.dims, layout_of(node.inputs[0].tile)
    *outer, pairs, lanes, _ = layout[columns]
    across = (*outer, Digit(pairs.size * 2 // width), lanes, Digit(width))
    wide = Layout.of({rows: layout[rows], columns: across}, [(rows, 2), (columns, width)])
    blocks, stage = _blocks(layout, buffer), builder.id_of("wave")
    to_store, to_load = (_lane_place(builder, buffer, each) for each in (layout, wide))
    stored, loaded = spots_of(buffer, layout, blocks[0]), spots_of(buffer, wide, wide.fragments[0])

    def regroup(block: list[Coordinate], piece: list[Coordinate]) -> Fragments:
        vector = value.take(builder, layout.dims, block)
        builder.node("wave_sync")
        builder.node("store", [vector, stage, *to_store], buffer=buffer, spots=stored)
        builder.node("wave_sync")
        vector = builder.emit("load", [stage, *to_load], vector.type, buffer=buffer, spots=loaded)
        return Fragments.of(wide.dims, [piece], [vector])

    own = slice(node[NUMBER], node[NUMBER] + 1) if NUMBER in node else slice(None)
    regrouped = itertools.chain(map(regroup, blocks[own], wide.fragments[own]), [value])
    for (ready, _), piece in zip(itertools.pairwise(regrouped), wide.fragments[own]):
        for row in (piece[:width], piece[width:]):
            _write_piece(builder, node, [ready, *others], wide, row, original)


def expand_copy(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments], original: Value) -> None:
    (stage, *bases), access, layout, buffer = inputs, node[ACCESS], node[LAYOUT], node[BUFFER]

    def copy() -> None:
        for piece in in_runs(layout, access.along, access.width):
            coordinates, shifts = _address(builder, access, bases, layout, piece[0], buffer.packed)
            builder.node(
                "copy",
                [stage.take(builder), *_place(builder, buffer, layout), *coordinates],
                **{name: attr for name, attr in node.attrs.items() if name != LAYOUT.name},
                shifts=shifts,
                spots=spots_of(buffer, layout, piece),
            )

    # A tile is at least 16 x 16 here, so whole waves, and never some of a wave's lanes, hold copies.
    builder.branch(original, copy)


def expand_staged_write(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> None:
    """One node for each block that the buffer holds: a wave's 16 rows of one panel."""
    (value, *bases), access, buffer = inputs, node[ACCESS], node[BUFFER]
    layout = layout_of(node.inputs[0].tile)
    blocks, place = _blocks(layout, buffer), _lane_place(builder, buffer, layout)
    for number, piece in enumerate(blocks):
        corner = [
            builder.add(
                base.take(builder),
                builder.add(builder.position(layout, axis.walk, ["wave"]), _offset(layout, axis.walk, piece[0])),
            )
            if axis.walk
            else base.take(builder)
            for axis, base in zip(access.axes, bases)
        ]
        builder.node(
            "staged_write",
            [value.take(builder, layout.dims, piece), *place, *corner],
            access=access,
            buffer=buffer,
            spots=spots_of(buffer, layout, blocks[0]),
            number=number,
            **_atomic(node),
        )


# Shared memory.


def _place(builder: FragmentBuilder, buffer: Buffer, layout: Layout, offsets: Sequence[Value] = ()) -> list[Value]:
    place = [builder.position(layout, dim) for dim in buffer.dims]
    return list(map(builder.add, place, offsets)) or place


def spots_of(buffer: Buffer, layout: Layout, piece: Sequence[Coordinate], shifts: Sequence[int] = ()) -> Spots:
    columns = [
        [shift + offsets[place[layout.dims.index(dim)]] if offsets else shift for place in piece]
        for dim, shift in zip(buffer.dims, shifts or [0] * len(buffer.dims))
        for offsets in [layout.offsets(dim) if dim in layout.dims else []]
    ]
    return Spots(layout, tuple(zip(*columns)))


def _shared_pieces(buffer: Buffer, layout: Layout) -> list[list[Coordinate]]:
    """Fragments as they are, unless other pieces are contiguous in the buffer and they are not."""
    if buffer.dtype.bytes == 1 and layout.holds_transposed_pairs(buffer.dims):
        outer, inner = buffer.dims
        rows = math.gcd(len(layout.offsets(outer)), 8)  # of four matrices
        return Layout.of(dict(zip(layout.dims, layout.digits)), [(outer, rows), (inner, 2)]).fragments
    ends_along_inner = layout.fragment and layout.fragment[-1][0] == buffer.inner
    if buffer.inner in layout.dims and layout.run(buffer.inner) > 1 and not ends_along_inner:
        return in_runs(layout, buffer.inner, buffer.panel)
    return layout.fragments


def load_piece(
    builder: FragmentBuilder, buffer: Buffer, stage: Value, layout: Layout, piece: Sequence[Coordinate]
) -> Value:
    inputs = [stage, *_place(builder, buffer, layout)]
    return builder.emit(
        "load", inputs, Vector(buffer.dtype, len(piece)), buffer=buffer, spots=spots_of(buffer, layout, piece)
    )


def expand_load(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> Fragments:
    buffer, layout = node[BUFFER], layout_of(node.result.tile)
    stage, *offsets = (scalar.take(builder) for scalar in inputs)
    rank = {"rank": node[RANK]} if RANK in node else {}
    pieces, place = _shared_pieces(buffer, layout), _place(builder, buffer, layout, offsets)
    vectors = [
        builder.emit(
            "load",
            [stage, *place],
            Vector(buffer.dtype, len(piece)),
            buffer=buffer,
            spots=spots_of(buffer, layout, piece, node.get(SHIFTS, ())),
            **rank,
        )
        for piece in pieces
    ]
    return Fragments.of(layout.dims, pieces, vectors)


def expand_store(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> None:
    buffer, layout = node[BUFFER], layout_of(node.inputs[0].tile)
    stage, *offsets = (scalar.take(builder) for scalar in inputs[1:])
    place = _place(builder, buffer, layout, offsets)
    for piece in _shared_pieces(buffer, layout):
        value = inputs[0].take(builder, layout.dims, piece)
        builder.node("store", [value, stage, *place], buffer=buffer, spots=spots_of(buffer, layout, piece))
