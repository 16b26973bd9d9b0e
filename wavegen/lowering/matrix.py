"""Each atom's instruction."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.expansion.mma import VIEWS, View
from wavegen.ir import Node, Value, Vector, i32, i64
from wavegen.ir.folding import as_dtype
from wavegen.layout.mma_plan import THIN
from wavegen.targets.atoms import ATOM
from wavegen.targets.instructions import Mfma, MmaSync, Wgmma

from .machine import MachineBuilder

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}  # a swizzle's bytes, and how the top two bits of a descriptor name it
_ADDRESS_MASK = 0x3FFFF  # in a cluster, the bits above say whose memory it is


def _descriptor(machine: MachineBuilder, view: View, stage: Value, row: Value, is_brief: bool) -> Value:
    buffer = view.buffer
    panel_bytes = buffer.rows * buffer.row_bytes
    if view.transposed:
        moving = machine.mul(machine.apply("udiv", row, buffer.panel), panel_bytes)
        fixed = view.row // buffer.panel * panel_bytes + view.depth * buffer.row_bytes
    else:
        moving = machine.mul(row, buffer.row_bytes)
        panel, within = divmod(view.depth, buffer.panel)
        fixed = view.row * buffer.row_bytes + panel * panel_bytes + within * buffer.dtype.bytes
    base = machine.apply("and", machine.emit("shared_base", [], Vector(i32)), _ADDRESS_MASK)
    address = machine.add(base, machine.mad(stage, buffer.stage_bytes, moving))
    # In units of 16 bytes: the address, the distance to the next panel, and the distance to the next eight rows.
    leading = panel_bytes if view.transposed else 16
    low, shift = machine.apply("udiv", address, 16), (leading >> 4 << 16) + (machine.start_of(buffer) + fixed >> 4)
    high = 8 * buffer.row_bytes >> 4 | _SWIZZLE_CODES[buffer.swizzle] << 30
    if is_brief:  # one addition of 64 bits, where ptxas would take three instructions to fill the halves
        halves = [_opaque(machine, half) for half in (low, machine.constant(as_dtype(high, i32)))]
        return machine.add(machine.emit("reinterpret", [machine.build(halves)], Vector(i64)), shift)
    # Kept apart, the constant half takes no register.
    return machine.apply("or", machine.cast(machine.add(low, shift), i64), high << 32)


def _opaque(machine: MachineBuilder, word: Value) -> Value:
    """The same word, but LLVM knows none of its bits."""
    return machine.emit("and_xor", [word, machine.constant(-1), machine.constant(0)], word.type)


def _wgmma(machine: MachineBuilder, node: Node, inputs: Sequence[Value]) -> list[Value]:
    rest, operands = list(inputs), []
    left, right = node[VIEWS]
    is_brief = not left and 2 * node.result.length < THIN
    for view in (left, right):
        operands.append(_descriptor(machine, view, rest.pop(0), rest.pop(0), is_brief) if view else rest.pop(0))
    transposes, sparse = (bool(left and left.transposed), right.transposed), bool(node[ATOM].metadata)
    record = Wgmma(2 * node.result.length, right.buffer.dtype, *transposes, sparse)
    return machine.instruction(record, [*operands, *rest], [node.result.type])


def _mma_sync(machine: MachineBuilder, node: Node, inputs: Sequence[Value]) -> list[Value]:
    sparse = bool(node[ATOM].metadata)
    operands = (*inputs, machine.constant(0, node.result.type))[: 3 + sparse]
    return machine.instruction(MmaSync(inputs[0].dtype, sparse), operands, [node.result.type])


def _mfma(machine: MachineBuilder, node: Node, inputs: Sequence[Value]) -> list[Value]:
    left, right, accumulator = (*inputs, machine.constant(0, node.result.type))[:3]
    return machine.instruction(Mfma(node[ATOM].m, left.dtype), [right, left, accumulator], [node.result.type])


_RULES = {"wgmma": _wgmma, "mma.sync": _mma_sync, "mfma16": _mfma, "mfma32": _mfma}


def lower_mma(machine: MachineBuilder, node: Node, inputs: Sequence[Value]) -> list[Value]:
    return _RULES[node[ATOM].name.removesuffix(".sp")](machine, node, inputs)
