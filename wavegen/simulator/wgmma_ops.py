"""Hopper's asynchronous warpgroup MMA. Each wave reads all of B, and computes its own 16 rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from wavegen.ir import DType, Node, Value, i64
from wavegen.targets import instructions as isa

from .errors import Fault, mention
from .matrix_ops import as_factor, check_types, gather_left, multiply, sixteen_rows, sum_type
from .ordering import Access, Event
from .registers import STORAGE, Register, uniform
from .shared import SHARED_BASE, swizzled
from .state import WARPGROUP, Wave

_FIELD = 0x3FFF  # an address or a stride, in units of 16 bytes
_KNOWN_BITS = _FIELD | _FIELD << 16 | _FIELD << 32 | 3 << 62
_SWIZZLES = (0, 128, 64, 32)


@dataclass
class Pending:
    """What a register holds from a Wgmma until it has passed through the wait that retires it."""

    value: Register
    event: Event
    overwritten: bool = False  # a later Wgmma took over its registers while it was in flight


@lru_cache(maxsize=1024)
def _chunk_offsets(descriptor: int, extent: int, mn_major: bool, deep: int = 2) -> np.ndarray:
    """Where an operand's runs of 16 bytes lie: (extent, deep) of them if K-major, else (8 * deep, extent / 8)."""
    if descriptor & ~_KNOWN_BITS:
        raise Fault(f"has a descriptor, {descriptor:#018x}, with a base offset or with reserved bits set")
    start, leading, stride = ((descriptor >> shift & _FIELD) * 16 for shift in (0, 16, 32))
    span = _SWIZZLES[descriptor >> 62]
    row, chunk = np.indices((8 * deep, extent // 8) if mn_major else (extent, deep))
    if not span:
        row_step, chunk_step = (leading, stride) if mn_major else (stride, leading)
        return start + row % 8 * 16 + row // 8 * row_step + chunk * chunk_step - SHARED_BASE
    width = 2 * extent if mn_major else 16 * deep
    if start % (8 * span) >= max(span, 128) or (start % span and start % span + width > span):
        raise Fault(f"is misaligned: a matrix with the {span}-byte swizzle starts at address {start}")
    atom, within = np.divmod(chunk * 16, span)
    return swizzled(start + row % 8 * span + row // 8 * stride + atom * leading + within, span) - SHARED_BASE


def _read_operand(wave: Wave, offsets: np.ndarray, mn_major: bool, dtype: DType, event: Event) -> np.ndarray:
    """With K as the second axis."""
    data = wave.workgroup.shared.read(offsets, 16, None, Access(event, wave.agent, wave.clock))
    matrix = as_factor(data.view(STORAGE[dtype]), dtype).reshape(len(offsets), -1)
    return matrix.T if mn_major else matrix


def _accumulated(wave: Wave, accumulator: Register | Pending) -> Register:
    if not isinstance(accumulator, Pending):
        return accumulator
    if accumulator.overwritten:
        raise Fault(f"takes the pending result of {mention(accumulator.event.node)}, which another Wgmma has taken")
    accumulator.overwritten = accumulator.event.time > wave.wgmmas.retired
    return accumulator.value


def register_operands(node: Node) -> list[Value]:
    """All of a Wgmma's inputs but its descriptors."""
    return [value for value in node.inputs if value.dtype != i64]


def wgmma(wave: Wave, node: Node, a: Register, b: Register, *rest: Register | Pending) -> Pending:
    record, in_registers = isa.Wgmma.of(node), node.inputs[0].length > 1
    dtype, metadata, accumulator = record.dtype, rest[0] if record.sparse else None, rest[record.sparse :]
    step = 8 if dtype.is_float or record.n < 32 else 16
    cannot_transpose = (in_registers and record.transpose_a) or (
        dtype.bytes != 2 and (record.transpose_a or record.transpose_b)
    )
    if record.n % step or not 8 <= record.n <= 256 or cannot_transpose:
        raise Fault(f"does not exist as {record}{' with A in registers' * in_registers}")
    sums = [sum_type(dtype, record.n // 2)] * (1 + len(accumulator))
    check_types(
        node, [f"{16 // dtype.bytes}x{dtype}" if in_registers else "i64", "i64", *["i32"] * record.sparse, *sums]
    )
    if not wave.wgmma_fences:
        raise Fault("has no WgmmaFence before it")
    if any(wave.fences_before.get(value) == wave.wgmma_fences for value in register_operands(node)):
        raise Fault("takes registers that were computed after the last WgmmaFence")
    descriptors = [uniform(operand, "descriptor") % 2**64 for operand in ([b] if in_registers else [a, b])]
    wave.join_warpgroup(node, *descriptors)

    event = wave.wgmmas.issue(node)
    if record.sparse:
        if wave.metadata_readers.get(node, 0) > wave.wgmmas.retired:
            raise Fault("has new metadata in a register that its last run may still be reading")
        wave.metadata_readers[node] = event.time
    if in_registers:
        left = gather_left(a, dtype)
    else:
        offsets, quarter = _chunk_offsets(descriptors[0], 64, record.transpose_a), wave.index % WARPGROUP
        own = offsets[:, 2 * quarter :][:, :2] if record.transpose_a else offsets[16 * quarter :][:16]
        left = _read_operand(wave, own, record.transpose_a, record.dtype, event)
    offsets = _chunk_offsets(descriptors[-1], record.n, record.transpose_b, 4 if record.sparse else 2)
    right = _read_operand(wave, offsets, record.transpose_b, record.dtype, event)
    product = multiply(left, right.T, dtype, metadata)[sixteen_rows(record.n // 2)]
    return Pending(_accumulated(wave, *accumulator) + product if accumulator else product, event)


def pin(wave: Wave, node: Node, *registers: Register | Pending) -> Register:
    results = [
        held.value
        if isinstance(held, Pending) and held.event.time <= wave.wgmmas.retired and not held.overwritten
        else held
        for held in registers
    ]
    return results[0] if len(results) == 1 else results


def wgmma_fence(wave: Wave, node: Node, *registers: Register | Pending) -> Register:
    wave.join_warpgroup(node)
    wave.wgmma_fences += 1
    return pin(wave, node, *registers)


def wgmma_commit(wave: Wave, node: Node) -> None:
    wave.join_warpgroup(node)
    wave.wgmmas.committed += 1


def wgmma_wait(wave: Wave, node: Node, *registers: Register | Pending) -> Register:
    wave.join_warpgroup(node)
    wave.wgmmas.retire(isa.WgmmaWait.of(node).pending)
    wave.clock[wave.wgmmas.agent] = wave.wgmmas.retired
    wave.sync()
    return pin(wave, node, *registers)
