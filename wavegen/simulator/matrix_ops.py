"""One wave's matrix instructions, from the fragment figures of the PTX ISA and the CDNA3 ISA.

A fragment map is a pair of arrays of shape (register, lane): the row and the column that each element holds.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from wavegen.ir import DType, Node

from .errors import Fault
from .memory_ops import lane_offsets
from .registers import STORAGE, Register, widen
from .shared import check_aligned
from .state import Wave

FragmentMap = tuple[np.ndarray, np.ndarray]


@cache
def sixteen_rows(registers: int) -> FragmentMap:
    """NVIDIA's A operands and accumulators: 8x8 blocks, down and then across, with two neighbours to a lane."""
    register, lane = np.indices((registers, 32))
    return lane // 4 + register // 2 % 2 * 8, register // 4 * 8 + lane % 4 * 2 + register % 2


@cache
def _mma_sync_b() -> FragmentMap:
    register, lane = np.indices((4, 32))
    return register // 2 * 8 + lane % 4 * 2 + register % 2, lane // 4


@cache
def _mfma_columns(size: int, registers: int) -> FragmentMap:
    """MFMA's B, its accumulator, and A transposed: a lane holds runs of four rows of one column."""
    register, lane = np.indices((registers, 64))
    return (register // 4 * (64 // size) + lane // size) * 4 + register % 4, lane % size


def gather_matrix(fragment: Register, dtype: DType, positions: FragmentMap) -> np.ndarray:
    rows, columns = positions
    matrix = np.empty((rows[-1, -1] + 1, columns[-1, -1] + 1), np.float32)
    matrix[rows, columns] = widen(fragment, dtype)
    return matrix


def check_types(node: Node, expected: list[str]) -> None:
    """`expected` holds the types of the inputs, then of the results."""
    found = [str(value.type) for value in (*node.inputs, *node.results)]
    if found != expected:
        raise Fault(f"has inputs and results of {', '.join(found)}, but needs {', '.join(expected)}")


def mma_sync(wave: Wave, node: Node, a: Register, b: Register, accumulator: Register) -> Register:
    dtype = node.attrs["record"].dtype
    check_types(node, [f"8x{dtype}", f"4x{dtype}", "4xf32", "4xf32"])
    product = gather_matrix(a, dtype, sixteen_rows(8)) @ gather_matrix(b, dtype, _mma_sync_b())
    return accumulator + product[sixteen_rows(4)]


def mfma(wave: Wave, node: Node, a: Register, b: Register, accumulator: Register) -> Register:
    size, dtype = node.attrs["record"].size, node.attrs["record"].dtype
    registers, operand = size * size // 64, _mfma_columns(size, 4)
    check_types(node, [f"4x{dtype}"] * 2 + [f"{registers}xf32"] * 2)
    product = gather_matrix(a, dtype, operand).T @ gather_matrix(b, dtype, operand)
    return accumulator + product[_mfma_columns(size, registers)]


@cache
def _matrix_elements(count: int, transpose: bool) -> FragmentMap:
    """For ldmatrix and stmatrix: the lane that gives the address of each element's row, and its column there."""
    register, lane = np.indices((2 * count, 32))
    row, column = lane // 4, lane % 4 * 2 + register % 2
    if transpose:
        row, column = column, row
    return register // 2 * 8 + row, column


def _element_offsets(wave: Wave, node: Node, row_offset: Register) -> np.ndarray:
    record, rows = node.attrs["record"], lane_offsets(wave, row_offset)
    check_aligned(rows[: 8 * record.count], 16)
    lanes, columns = _matrix_elements(record.count, record.transpose)
    return rows[lanes] + 2 * columns


def load_matrix(wave: Wave, node: Node, row_offset: Register) -> Register:
    data = wave.workgroup.shared.read(_element_offsets(wave, node, row_offset), 2, wave.lanes, wave.access(node))
    return data.view(STORAGE[node.result.dtype])[..., 0]


def store_matrix(wave: Wave, node: Node, value: Register, row_offset: Register) -> None:
    offsets = _element_offsets(wave, node, row_offset)
    wave.workgroup.shared.write(offsets, value[..., None], wave.lanes, wave.access(node))
