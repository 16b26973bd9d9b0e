"""One wave's matrix instructions, from the fragment figures of the PTX ISA and the CDNA3 ISA.

A fragment map is a pair of arrays of shape (register, lane): the row and the column that each element holds.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from wavegen.ir import DType, Node, f32
from wavegen.targets import instructions as isa
from wavegen.targets.instructions import RECORD

from .errors import Fault
from .memory_ops import lane_offsets
from .registers import STORAGE, Register, spread, widen
from .shared import check_aligned
from .state import Wave

FragmentMap = tuple[np.ndarray, np.ndarray]


@cache
def sixteen_rows(elements: int, run: int = 2) -> FragmentMap:
    """NVIDIA's A operands and accumulators: blocks of 8 rows, down and then across, with `run` neighbours to a lane."""
    element, lane = np.indices((elements, 32))
    block, within = np.divmod(element, run)
    return lane // 4 + block % 2 * 8, (block // 2 * 4 + lane % 4) * run + within


@cache
def _mma_sync_b(elements: int, run: int) -> FragmentMap:
    element, lane = np.indices((elements, 32))
    return (element // run * 4 + lane % 4) * run + element % run, lane // 4


@cache
def _metadata_nibbles(element_bytes: int) -> FragmentMap:
    """For each row and chunk of four columns, under selector 0: the lane that holds its code, and the first bit."""
    if element_bytes == 2:  # the first two lanes of a quad have 16 columns each, of row r and then of row r + 8
        row, chunk = np.indices((16, 8))
        return row % 8 * 4 + chunk // 4, row // 8 * 16 + chunk % 4 * 4
    # The lanes of a quad have rows r and r + 8 of the first 32 columns, and then of the last 32.
    row, chunk = np.indices((16, 16))
    return row % 8 * 4 + chunk // 8 * 2 + row // 8, chunk % 8 * 4


@cache
def _mfma_columns(size: int, registers: int) -> FragmentMap:
    """MFMA's B, its accumulator, and A transposed: a lane holds runs of four rows of one column."""
    register, lane = np.indices((registers, 64))
    return (register // 4 * (64 // size) + lane // size) * 4 + register % 4, lane % size


def as_factor(elements: Register, dtype: DType) -> np.ndarray:
    """What the multipliers see: an integer, a float, or an f32 cut to the ten fraction bits of tf32."""
    if dtype == f32:
        return (elements.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return widen(elements, dtype) if dtype.is_float else elements.astype(np.int32)


def gather_matrix(fragment: Register, dtype: DType, positions: FragmentMap) -> np.ndarray:
    (rows, columns), elements = positions, as_factor(fragment, dtype)
    matrix = np.empty((rows[-1, -1] + 1, columns[-1, -1] + 1), elements.dtype)
    matrix[rows, columns] = elements
    return matrix


def gather_left(fragment: Register, dtype: DType) -> np.ndarray:
    return gather_matrix(fragment, dtype, sixteen_rows(16 // dtype.bytes, 4 // dtype.bytes))


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Floats are rounded once. As on the hardware, an element then depends on its row and its column alone."""
    return np.matmul(left, right, dtype=np.float64).astype(np.float32) if left.dtype == np.float32 else left @ right


def multiply(left: np.ndarray, right: np.ndarray, dtype: DType, metadata: Register | None) -> np.ndarray:
    """Sixteen rows times `right[k, n]`. Under metadata, each kept value meets only the row that its index picks."""
    if metadata is None:
        return _product(left, right)
    lanes, bits = _metadata_nibbles(dtype.bytes)
    codes = spread(metadata, 32)[lanes] >> bits & 15
    low, high = codes & 3, codes >> 2
    if (low >= high).any():
        row, chunk = np.argwhere(low >= high)[0]
        raise Fault(f"has the metadata code {codes[row, chunk]:#x} in lane {lanes[row, chunk]}, which is undefined")
    picked = (np.stack([low, high], -1) + 4 * np.arange(codes.shape[1])[:, None]).reshape(left.shape)
    return _product(left[:, None], right[picked])[:, 0]


def sum_type(dtype: DType, length: int) -> str:
    return f"{length}x{'f32' if dtype.is_float else 'i32'}"


def check_types(node: Node, expected: list[str]) -> None:
    """`expected` holds the types of the inputs, then of the results."""
    found = [str(value.type) for value in (*node.inputs, *node.results)]
    if found != expected:
        raise Fault(f"has inputs and results of {', '.join(found)}, but needs {', '.join(expected)}")


def mma_sync(wave: Wave, node: Node, a: Register, b: Register, *rest: Register) -> Register:
    dtype, sparse = isa.MmaSync.of(node).dtype, isa.MmaSync.of(node).sparse
    run = 4 // dtype.bytes
    depth, sums = run * (4 if sparse else 2), sum_type(dtype, 4)
    check_types(node, [f"{4 * run}x{dtype}", f"{depth}x{dtype}", *["i32"] * sparse, sums, sums])
    right = gather_matrix(b, dtype, _mma_sync_b(depth, run))
    return rest[-1] + multiply(gather_left(a, dtype), right, dtype, rest[0] if sparse else None)[sixteen_rows(4)]


def mfma(wave: Wave, node: Node, a: Register, b: Register, accumulator: Register) -> Register:
    size, dtype = isa.Mfma.of(node).size, isa.Mfma.of(node).dtype
    registers, operand = size * size // 64, _mfma_columns(size, 4)
    check_types(node, [f"4x{dtype}"] * 2 + [f"{registers}xf32"] * 2)
    product = _product(gather_matrix(a, dtype, operand).T, gather_matrix(b, dtype, operand))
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
    record, rows = node[RECORD], lane_offsets(wave, row_offset)
    assert isinstance(record, isa.LoadMatrix | isa.StoreMatrix)
    check_aligned(rows[: 8 * record.count], 16)
    lanes, columns = _matrix_elements(record.count, record.transpose)
    return rows[lanes] + 2 * columns


def load_matrix(wave: Wave, node: Node, row_offset: Register) -> Register:
    data = wave.workgroup.shared.read(_element_offsets(wave, node, row_offset), 2, wave.lanes, wave.access(node))
    # Whatever the dtype, the instruction fills each register with two 16-bit halves.
    by_lane = np.ascontiguousarray(data.swapaxes(0, 1)).reshape(len(wave.lanes), -1).view(STORAGE[node.result.dtype])
    return by_lane.T if node.result.length > 1 else by_lane[:, 0]


def store_matrix(wave: Wave, node: Node, value: Register, row_offset: Register) -> None:
    offsets = _element_offsets(wave, node, row_offset)
    wave.workgroup.shared.write(offsets, value[..., None], wave.lanes, wave.access(node))
