"""Loads, stores and atomics. Like every handler, each takes the wave, the node, and the node's inputs."""

from __future__ import annotations

import numpy as np

from wavegen.ir import Node, Value
from wavegen.ir.attributes import ALIGN, KIND, SHIFT, SLOT

from .errors import Fault
from .registers import STORAGE, Register, spread
from .shared import check_aligned
from .state import Wave
from .tensors import TensorMemory

WHOLE_WAVE = 0  # in a tensor only races between waves count, so all lanes go by one number


def lane_offsets(wave: Wave, offset: Register, shift: int = 0) -> np.ndarray:
    return spread(offset.astype(np.int64) + shift, len(wave.lanes))


def _as_register(elements: np.ndarray) -> Register:
    """From a row of elements for each lane."""
    return elements.T if elements.shape[1] > 1 else elements[:, 0]


def _by_lane(wave: Wave, register: Register, length: int) -> np.ndarray:
    return spread(register, length, len(wave.lanes)).T


def _addressed(
    wave: Wave, node: Node, value: Value, offset: Register, predicate: Register
) -> tuple[TensorMemory, np.ndarray, np.ndarray]:
    """The tensor, the offsets that are touched, and which elements of which lanes they are."""
    tensor = wave.workgroup.launch.tensors[node[SLOT]]
    if value.dtype != tensor.slot.dtype:
        raise Fault(f"takes {tensor.slot.name} for {value.dtype}, but it holds {tensor.slot.dtype}")
    starts, active = lane_offsets(wave, offset, node[SHIFT]), _by_lane(wave, predicate, value.length)
    tensor.check_aligned(starts[active.any(1)], node[ALIGN])
    return tensor, (starts[:, None] + np.arange(value.length))[active], active


def load(wave: Wave, node: Node, offset: Register, predicate: Register = np.True_) -> Register:
    tensor, offsets, active = _addressed(wave, node, node.result, offset, predicate)
    elements = np.zeros(active.shape, STORAGE[node.result.dtype])
    history = wave.workgroup.histories[node[SLOT]]
    elements[active] = tensor.read(offsets, WHOLE_WAVE, wave.access(node), history)
    return _as_register(elements)


def store(wave: Wave, node: Node, value: Register, offset: Register, predicate: Register = np.True_) -> None:
    tensor, offsets, active = _addressed(wave, node, node.inputs[0], offset, predicate)
    elements = _by_lane(wave, value, node.inputs[0].length)[active]
    tensor.write(offsets, elements, WHOLE_WAVE, wave.access(node), wave.workgroup.histories[node[SLOT]])


def atomic_add(wave: Wave, node: Node, value: Register, offset: Register, predicate: Register = np.True_) -> None:
    tensor, offsets, active = _addressed(wave, node, node.inputs[0], offset, predicate)
    elements = _by_lane(wave, value, node.inputs[0].length)[active]
    tensor.add(offsets, elements, WHOLE_WAVE, wave.access(node), wave.workgroup.histories[node[SLOT]])


def atomic(wave: Wave, node: Node, scalar: Register, offset: Register, predicate: Register = np.True_) -> Register:
    tensor, offsets, active = _addressed(wave, node, node.result, offset, predicate)
    found, history = np.zeros(active.shape, STORAGE[node.result.dtype]), wave.workgroup.histories[node[SLOT]]
    elements = _by_lane(wave, scalar, 1)[active]
    found[active] = tensor.combine(node[KIND], offsets, elements, WHOLE_WAVE, wave.access(node), history)
    return _as_register(found)


def load_shared(wave: Wave, node: Node, offset: Register) -> Register:
    dtype, offsets = node.result.dtype, lane_offsets(wave, offset, node[SHIFT])
    check_aligned(offsets, max(node[ALIGN], dtype.bytes))
    data = wave.workgroup.shared.read(offsets, node.result.length * dtype.bytes, wave.lanes, wave.access(node))
    return _as_register(data.view(STORAGE[dtype]))


def store_shared(wave: Wave, node: Node, value: Register, offset: Register, predicate: Register = np.True_) -> None:
    lanes = wave.lanes[spread(predicate, len(wave.lanes))]
    offsets = lane_offsets(wave, offset, node[SHIFT])[lanes]
    check_aligned(offsets, max(node[ALIGN], value.itemsize))
    wave.workgroup.shared.write(offsets, _by_lane(wave, value, node.inputs[0].length)[lanes], lanes, wave.access(node))


def load_from_cluster(wave: Wave, node: Node, offset: Register, rank: Register) -> Register:
    offsets, ranks, size = lane_offsets(wave, offset), spread(rank, len(wave.lanes)), 4 * node.result.length
    check_aligned(offsets, size)
    elements = np.empty((len(wave.lanes), node.result.length), np.float32)
    for source in set(ranks.tolist()):
        shared, lanes = wave.workgroup.cluster.visit(source, wave, node).shared, wave.lanes[ranks == source]
        elements[lanes] = shared.read(offsets[lanes], size, lanes, wave.access(node)).view(np.float32)
    return _as_register(elements)
