"""Loads and stores of shared memory: swizzled addresses, the widest vectors, and 8x8 matrices where they fit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from wavegen.expansion.memory import SPOTS, Spots
from wavegen.ir import Node, Value, Vector, boolean, f32, i8, i32
from wavegen.ir.attributes import RANK
from wavegen.ir.source import BITS_PER_BYTE
from wavegen.layout.buffer import BUFFER, Buffer
from wavegen.layout.layout import Digit
from wavegen.simplify.access import ACCESS
from wavegen.targets.instructions import CopyAsync, LoadFromCluster, LoadMatrix, StoreMatrix

from .bits import byte_of, unpack
from .machine import MachineBuilder
from .tensors import locate

Offsets = tuple[int, ...]


def address(
    machine: MachineBuilder, buffer: Buffer, stage: Value, place: Sequence[Value], offsets: Offsets
) -> tuple[Value, int]:
    """An element's byte offset, as a value and a constant. Elements a whole period apart share the value."""
    row, row_shift = machine.constant(0), 0
    for extent, position, distance in zip(buffer.extents[:-1], place, offsets):
        row, row_shift = machine.mad(row, extent, position), row_shift * extent + distance
    size, panel_bytes = buffer.dtype.bytes, buffer.rows * buffer.row_bytes
    panels, column_shift = divmod(offsets[-1], buffer.panel)
    shift = machine.start_of(buffer) + panels * panel_bytes
    one_panel = buffer.panel == buffer.extents[-1]
    if buffer.swizzle:
        moved = row_shift % (8 * buffer.rows_alike)  # the swizzle repeats after so many
        if not _possible_bits(row) & (in_group := moved % buffer.rows_alike):
            moved -= in_group
        shift += (row_shift - moved) * buffer.row_bytes
        row = machine.add(row, moved)
        # A swizzle moves whole pieces, so elements of one piece share their value too.
        if (in_piece := column_shift % (16 // size)) and not _possible_bits(place[-1]) & in_piece:
            shift, column_shift = shift + in_piece * size, column_shift - in_piece
    else:
        shift += row_shift * buffer.row_bytes
        if one_panel or _stays_in_panel(place[-1], column_shift, buffer.panel):
            shift, column_shift = shift + column_shift * size, 0
    column = machine.add(place[-1], column_shift)
    within = machine.mul(column if one_panel else machine.apply("urem", column, buffer.panel), size)
    if buffer.swizzle:
        # Bits 7 and up of the offset within a panel flip bits 4 and up.
        turn = machine.digit(row, 128 // buffer.swizzle * buffer.rows_alike, buffer.swizzle // 16)
        within = machine.apply("xor", within, machine.mul(turn, 16))
    offset = machine.mad(row, buffer.row_bytes, within)
    if not one_panel:
        offset = machine.mad(machine.apply("udiv", column, buffer.panel), panel_bytes, offset)
    return machine.mad(stage, buffer.stage_bytes, offset), shift


def _possible_bits(position: Value) -> int:
    """Those that may be set in a sum of digits."""
    node = position.made_by("add", "mul", "urem")
    if node is None:
        return -1 if position.constant is None else position.constant
    a, b = map(_possible_bits, node.inputs)
    if node.op == "add":
        return -1 if a & b else a | b
    if (node.inputs[1].constant or 0).bit_count() != 1:
        return -1
    return a * b if node.op == "mul" else b - 1


def _stays_in_panel(position: Value, shift: int, panel: int) -> bool:
    """Whether `position + shift` is known to lie in the same panel as `position`."""
    product = position.made_by("mul")
    factor = position.constant if position.constant is not None else (product and product.inputs[1].constant) or 1
    return shift < math.gcd(factor, panel)


def _runs(machine: MachineBuilder, buffer: Buffer, spots: Spots) -> Iterator[tuple[int, int]]:
    """The start and the length of each stretch of elements that one access can move."""
    offsets, held = spots.offsets, spots.layout.run(buffer.inner) if buffer.inner in spots.layout.dims else 1
    longest = math.gcd(
        held,
        BITS_PER_BYTE if buffer.packed == buffer.inner else buffer.panel,
        machine.job.target.vector_bytes // min(buffer.dtype.bytes, 4 if machine.job.target.serial else 8),
    )
    start = 0
    while start < len(offsets):
        *outer, first = offsets[start]
        length = math.gcd(longest, first)
        while list(offsets[start : start + length]) != [(*outer, first + step) for step in range(length)]:
            length //= 2
        yield start, length
        start += length


def _matrices(
    machine: MachineBuilder, buffer: Buffer, place: Sequence[Value], spots: Spots
) -> Iterator[tuple[int, int, bool, list[Value], Offsets]] | None:
    """For matrices of 8 rows of 16 bytes, a word in each lane: each group's start, count, transposition and row."""
    layout, offsets, packed = spots.layout, spots.offsets, 4 // buffer.dtype.bytes
    if (
        not packed
        or buffer.dtype == boolean
        or len(buffer.dims) != 2
        or set(layout.dims) != set(buffer.dims)
        or buffer.row_bytes % 16
        or buffer.rows_alike > 1
        or len(offsets) % packed
    ):
        return None
    # Only 16 bits can be transposed: an element, or two neighbouring bytes.
    transposed = packed > 1 and offsets[0][0] != offsets[packed // 2][0]
    word = (2, packed // 2) if transposed else (1, packed)  # its sides
    strides = (1, 4) if transposed else (4, 1)  # of the lanes along each
    for dim, side, stride in zip(buffer.dims, word, strides):
        digits = (Digit(4 if stride == 1 else 8, "lane", stride), Digit(side))[: min(side, 2)]
        if layout[dim][-len(digits) :] != digits:
            return None
    if any(
        other != (first[0] + step // word[1], first[1] + step % word[1]) or first[0] % word[0] or first[1] % word[1]
        for step in range(packed)
        for first, other in zip(offsets[::packed], offsets[step::packed])
    ):
        return None

    def groups() -> Iterator[tuple[int, int, bool, list[Value], Offsets]]:
        lane, corners = machine.lane, offsets[::packed]
        lane_parts = [
            machine.mul(machine.apply("urem" if stride == 1 else "udiv", lane, 4), side)
            for side, stride in zip(word, strides)
        ]
        count = math.gcd(len(corners), 4)
        # Each lane gives the address of one row: lanes 0 to 7 those of the first matrix, and so on.
        matrix = machine.digit(lane, 8, count)
        for start in range(0, len(corners), count):
            row = []
            for axis in (0, 1):
                position = machine.constant(0)
                for number in range(1, count):
                    distance = corners[start + number][axis] - corners[start][axis]
                    position = machine.select(machine.apply("eq", matrix, number), distance, position)
                row.append(machine.add(machine.sub(place[axis], lane_parts[axis]), position))
            row[0] = machine.add(row[0], machine.apply("urem", lane, 8))
            yield packed * start, count, transposed, row, corners[start]

    return groups()


def _alignment(machine: MachineBuilder, buffer: Buffer, length: int) -> int:
    return min(length * buffer.dtype.bytes, machine.job.target.vector_bytes)


def _load_bits(
    machine: MachineBuilder, buffer: Buffer, stage: Value, place: Sequence[Value], spots: Spots
) -> Iterator[Value]:
    assert buffer.packed is not None
    axis = buffer.dims.index(buffer.packed)
    for start, length in _runs(machine, buffer, spots):
        stored, offsets = list(place), list(spots.offsets[start])
        stored[axis], offsets[axis] = byte_of(machine, place[axis], offsets[axis])
        offset, shift = address(machine, buffer, stage, stored, tuple(offsets))
        count = 1 if buffer.packed == buffer.inner else length
        packed = machine.emit("load_shared", [offset], Vector(i8, count), shift=shift, align=count)
        yield unpack(machine, packed, place[axis], spots.offsets[start][axis], length)


def lower_load(machine: MachineBuilder, node: Node, inputs: Sequence[Value]) -> Value:
    (stage, *place), buffer, spots = inputs, node[BUFFER], node[SPOTS]
    parts: list[Value] = []
    is_local = RANK not in node
    if buffer.packed:
        parts += _load_bits(machine, buffer, stage, place, spots)
    elif machine.job.target.load_matrix and is_local and (groups := _matrices(machine, buffer, place, spots)):
        for _, count, transpose, row, corner in groups:
            offset = machine.add(*address(machine, buffer, stage, row, corner))
            type = Vector(buffer.dtype, 4 * count // buffer.dtype.bytes)
            parts += machine.instruction(LoadMatrix(count, transpose), [offset], [type])
    else:
        for start, length in _runs(machine, buffer, spots):
            (offset, shift), type = (
                address(machine, buffer, stage, place, spots.offsets[start]),
                Vector(buffer.dtype, length),
            )
            if RANK in node:
                words = Vector(f32, length * buffer.dtype.bytes // 4)
                (part,) = machine.instruction(LoadFromCluster(), [machine.add(offset, shift), node[RANK]], [words])
                parts.append(part if words is type else machine.emit("reinterpret", [part], type))
            else:
                parts.append(
                    machine.emit("load_shared", [offset], type, shift=shift, align=_alignment(machine, buffer, length))
                )
    return machine.build([element for part in parts for element in machine.elements(part)])


def store(
    machine: MachineBuilder, buffer: Buffer, value: Value, stage: Value, place: Sequence[Value], spots: Spots
) -> None:
    elements = machine.elements(value)
    by_matrices = machine.job.target.store_matrix and buffer.dtype.bytes == 2
    if by_matrices and (groups := _matrices(machine, buffer, place, spots)):
        for start, count, transpose, row, corner in groups:
            offset = machine.add(*address(machine, buffer, stage, row, corner))
            machine.instruction(
                StoreMatrix(count, transpose), [machine.build(elements[start : start + 2 * count]), offset]
            )
        return
    for start, length in _runs(machine, buffer, spots):
        offset, shift = address(machine, buffer, stage, place, spots.offsets[start])
        part = machine.build(elements[start : start + length])
        machine.node("store_shared", [part, offset], shift=shift, align=_alignment(machine, buffer, length))


def zero_rows(machine: MachineBuilder, buffer: Buffer, stage: Value, first: Value, stop: Value) -> None:
    """By one wave. A swizzle keeps to its row, so in each panel the rows are one stretch of bytes."""
    if first is stop:
        return
    size = machine.job.target.vector_bytes
    start, end = (machine.mad(row, buffer.row_bytes, machine.mul(stage, buffer.stage_bytes)) for row in (first, stop))

    def store_zeros(base: Value) -> None:
        offset = machine.mad(machine.lane, size, base)
        inputs = [machine.constant(0, Vector(i32, size // 4)), offset, machine.apply("lt", offset, end)]
        for panel in range(0, buffer.tile_bytes, buffer.rows * buffer.row_bytes):
            machine.node("store_shared", inputs, shift=machine.start_of(buffer) + panel, align=size)

    machine.loop(start, end, size * machine.job.target.lanes, [], store_zeros)


def lower_copy(machine: MachineBuilder, node: Node, inputs: Sequence[Value]) -> None:
    (stage, row, column, *coordinates), offsets = inputs, node[SPOTS].offsets
    destination = machine.add(*address(machine, node[BUFFER], stage, [row, column], offsets[0]))
    source = locate(machine, node, coordinates, len(offsets))
    record = CopyAsync(machine.tensor(node[ACCESS].tensor))
    machine.instruction(record, [destination, machine.add(source.offset, source.shift), source.inside])
