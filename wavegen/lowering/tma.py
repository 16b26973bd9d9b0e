"""Tiles that TMA moves: into a ring's stages, and out of a wave's staging buffer."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.expansion.memory import SPOTS
from wavegen.ir import Node, TensorMap, Value, i32
from wavegen.ir.attributes import ATOMIC, NUMBER, ROW, ROWS, SHARED_BY
from wavegen.layout.buffer import BUFFER
from wavegen.schedule.gpu.tma import FAR, mapped_axes
from wavegen.simplify.access import ACCESS
from wavegen.targets.instructions import ProxyFence, TmaLoad, TmaStore, TmaStoreWait, WaveSync

from .bits import byte_of
from .machine import MachineBuilder
from .shared import store


def _box_rows(node: Node) -> int:
    return node.get(ROWS) or node[BUFFER].box_rows(node.get(SHARED_BY, 1))


def tensor_map(machine: MachineBuilder, node: Node) -> tuple[int, TensorMap]:
    access, buffer = node[ACCESS], node[BUFFER]
    axes = mapped_axes(access, machine.job)
    assert axes is not None
    sides: dict[str | None, int] = {buffer.dims[0]: _box_rows(node), buffer.inner: buffer.panel}
    box = tuple(sides.get(access.axes[axis].walk, 1) for axis in axes)
    description = TensorMap(machine.tensor(access.tensor), axes, box, buffer.swizzle)
    return machine.tensor_map(description), description


def _coordinates(
    machine: MachineBuilder, node: Node, axes: Sequence[int], bases: Sequence[Value], steps: dict[str, Value]
) -> list[Value]:
    coordinates = []
    for number in axes:
        axis, base = node[ACCESS].axes[number], bases[number]
        base = base if axis.plain else machine.cast(machine.clamp(base, -FAR, FAR), i32)
        if number == machine.job.signature(node[ACCESS].tensor).packed_axis:
            base, _ = byte_of(machine, base, 0)
        coordinates.append(machine.add(base, steps.get(axis.walk, 0) if axis.walk else 0))
    return coordinates


def lower_fill(machine: MachineBuilder, node: Node, inputs: Sequence[Value], barrier: Value) -> None:
    (stage, *bases), buffer, shared_by = inputs, node[BUFFER], node[SHARED_BY]
    number, description = tensor_map(machine, node)
    rows, panels = _box_rows(node), buffer.extents[-1] // buffer.panel
    stack, is_run = buffer.rows // rows, ROW in node
    rank = machine.apply("urem", machine.emit("workgroup_id", [], stage.type), shared_by)
    # Boxes are numbered down each panel. A run has one in each, and its coordinates are those of its own first row.
    for first in range(node.get(ROW, 0) // rows, panels * stack, stack if is_run else shared_by):
        box = machine.add(rank, first)
        steps = {
            buffer.dims[0]: machine.constant(0) if is_run else machine.mul(machine.apply("urem", box, stack), rows),
            buffer.inner: machine.mul(machine.apply("udiv", box, stack), buffer.panel),
        }
        destination = machine.mad(
            stage, buffer.stage_bytes, machine.mad(box, rows * buffer.row_bytes, machine.start_of(buffer))
        )
        record = TmaLoad(number, multicast=(1 << shared_by) - 1 if shared_by > 1 else 0)
        machine.instruction(
            record, [destination, barrier, *_coordinates(machine, node, description.axes, bases, steps)]
        )


def lower_staged_write(machine: MachineBuilder, node: Node, inputs: Sequence[Value]) -> None:
    (value, row, column, *corner), buffer, block = inputs, node[BUFFER], node[NUMBER]
    depth = machine.job.write_stages
    if block == 0 or block >= depth:
        machine.instruction(TmaStoreWait(depth - 1 if block else 0))
        machine.instruction(WaveSync())
    stage = machine.mad(machine.wave, depth, block % depth)
    store(machine, buffer, value, stage, [row, column], node[SPOTS])
    machine.instruction(ProxyFence())
    machine.instruction(WaveSync())
    number, description = tensor_map(machine, node)
    source = machine.mad(stage, buffer.stage_bytes, machine.start_of(buffer))
    record = TmaStore(number, add=ATOMIC in node)
    machine.instruction(record, [source, *_coordinates(machine, node, description.axes, corner, {})])
