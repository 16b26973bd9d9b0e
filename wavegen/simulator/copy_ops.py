"""cp.async and TMA. The data moves at once, but counts as in flight until a wait says otherwise."""

from __future__ import annotations

import numpy as np

from wavegen.ir import Node, TensorMap
from wavegen.targets import instructions as isa
from wavegen.targets.instructions import RECORD

from .errors import Fault
from .memory_ops import WHOLE_WAVE, lane_offsets
from .ordering import Access, Event
from .registers import STORAGE, Register, spread, uniform
from .shared import check_aligned, swizzled
from .state import Wave
from .tensors import TensorMemory

_CHUNK = 16  # bytes
_ADDED_BY_TMA = ("f16", "bf16", "f32", "i32", "u32")  # it adds 64-bit integers only if they are unsigned


def copy_async(wave: Wave, node: Node, destination: Register, source: Register, predicate: Register) -> None:
    workgroup, slot = wave.workgroup, isa.CopyAsync.of(node).tensor
    tensor, active = workgroup.launch.tensors[slot], spread(predicate, len(wave.lanes))
    destinations, sources = lane_offsets(wave, destination), lane_offsets(wave, source)[active]
    check_aligned(destinations, _CHUNK)
    tensor.check_aligned(sources, _CHUNK)
    access = Access(wave.copies.issue(node, destinations), wave.agent, wave.clock)
    elements = np.zeros((len(wave.lanes), _CHUNK // tensor.slot.dtype.bytes), STORAGE[tensor.slot.dtype])
    offsets = sources[:, None] + np.arange(elements.shape[1])
    elements[active] = tensor.read(offsets, WHOLE_WAVE, access, workgroup.histories[slot])
    workgroup.shared.write(destinations, elements, wave.lanes, access)


def copy_commit(wave: Wave, node: Node) -> None:
    wave.copies.committed += 1
    wave.copy_groups.append(wave.copies.committed)


def copy_arrive(wave: Wave, node: Node, mbarrier: Register) -> None:
    """Whoever sees the phase end knows of the copies, but of no ordinary access by their wave."""
    barrier, copies = wave.workgroup.mbarrier(uniform(mbarrier, "mbarrier"), wave.clock), wave.copies
    copies.committed += 1
    copies.in_flight.clear()
    barrier.last_copy = Event(node, copies.agent, copies.committed)
    barrier.arrived += len(wave.lanes) - 1
    barrier.arrive({**wave.clock, wave.agent: 0, copies.agent: copies.committed})


def copy_wait(wave: Wave, node: Node) -> None:
    over = wave.copy_groups[: max(len(wave.copy_groups) - isa.CopyWait.of(node).pending, 0)]
    for copy, destinations in wave.copies.retire(wave.copies.committed - max(over, default=0)):
        wave.workgroup.shared.land(destinations, _CHUNK, wave.lanes, wave.access(copy.node))
    wave.clock[wave.copies.agent] = wave.copies.retired


def _check_map(map: TensorMap, tensor: TensorMemory) -> None:
    """The rules of cuTensorMapEncodeTiled."""
    name, size = tensor.slot.name, tensor.slot.dtype.bytes
    if not 1 <= len(map.axes) == len(map.box) <= 5 or not all(1 <= extent <= 256 for extent in map.box):
        raise Fault(f"has a box of {map.box}; a box has 1 to 5 axes of 1 to 256 elements")
    if map.swizzle not in (0, 32, 64, 128):
        raise Fault(f"has a swizzle of {map.swizzle} bytes; there are 32, 64 and 128")
    row = map.box[0] * size
    if row % _CHUNK or map.swizzle not in (0, row):
        raise Fault(f"has box rows of {row} bytes; they must be a multiple of 16, and as long as the swizzle if any")
    if tensor.shape[map.axes[0]] > 1 and tensor.strides[map.axes[0]] != 1:
        raise Fault(f"needs a stride of 1 along axis {map.axes[0]} of {name}, which has strides {tensor.strides}")
    strides = [tensor.strides[axis] * size for axis in map.axes[1:] if tensor.shape[axis] > 1]
    if any(number % _CHUNK for number in (tensor.address, *strides)):
        raise Fault(
            f"is misaligned: the address of {name} and its strides {tensor.strides} must be multiples of 16 bytes"
        )


class _Box:
    """The two ends of one TMA copy."""

    def __init__(self, wave: Wave, node: Node, shared_offset: Register, coordinates: tuple[Register, ...]) -> None:
        record = node[RECORD]
        assert isinstance(record, isa.TmaLoad | isa.TmaStore)
        map = wave.workgroup.launch.interface.maps[record.map]
        self.tensor = tensor = wave.workgroup.launch.tensors[map.tensor]
        self.history = wave.workgroup.histories[map.tensor]
        _check_map(map, tensor)
        self.corner = [uniform(coordinate, "coordinate") for coordinate in coordinates]
        if len(self.corner) != len(map.axes):
            raise Fault(f"has {len(self.corner)} coordinates for a map of {len(map.axes)} axes")
        if self.corner[0] * tensor.slot.dtype.bytes % _CHUNK:
            raise Fault(f"is misaligned: its rows start at element {self.corner[0]}, not at a multiple of 16 bytes")

        offsets, inside = np.zeros(1, np.int64), np.ones(1, bool)
        for axis, first, extent in zip(map.axes, self.corner, map.box):
            positions = np.arange(first, first + extent)[:, None]
            offsets = (positions * tensor.strides[axis] + offsets).ravel()
            inside = ((positions >= 0) & (positions < tensor.shape[axis]) & inside).ravel()
        self.tensor_offsets = offsets[inside]
        self.inside = inside.reshape(-1, _CHUNK // tensor.slot.dtype.bytes)

        start = uniform(shared_offset, "shared offset")
        check_aligned(start, max(128, 8 * map.swizzle))
        self.shared_offsets = swizzled(start + _CHUNK * np.arange(len(self.inside)), map.swizzle)


def tma_load(wave: Wave, node: Node, destination: Register, mbarrier: Register, *coordinates: Register) -> None:
    box, mask, home = _Box(wave, node, destination, coordinates), isa.TmaLoad.of(node).multicast, wave.workgroup
    receivers = [home.cluster.visit(rank, wave, node) for rank in range(mask.bit_length()) if mask >> rank & 1]
    elements, clock = np.zeros(box.inside.shape, STORAGE[box.tensor.slot.dtype]), wave.elected_clock()
    for workgroup in receivers or [home]:
        barrier = workgroup.mbarrier(uniform(mbarrier, "mbarrier"), clock)
        access = Access(Event(node, barrier.agent, barrier.phase + 1), wave.agent, clock)
        elements[box.inside] = box.tensor.read(box.tensor_offsets, None, access, box.history)
        workgroup.shared.write(box.shared_offsets, elements, None, access)
        barrier.deliver(elements.nbytes, access.event, clock)


def tma_store(wave: Wave, node: Node, source: Register, *coordinates: Register) -> None:
    box, clock = _Box(wave, node, source, coordinates), wave.elected_clock()
    if min(box.corner) < 0:
        raise Fault(f"starts at {tuple(box.corner)}; only loads may have negative coordinates")
    data = wave.workgroup.shared.read(
        box.shared_offsets, _CHUNK, None, Access(wave.stores.issue(node), wave.agent, clock)
    )
    wave.stores.committed += 1
    elements = data.view(STORAGE[box.tensor.slot.dtype])[box.inside]
    adds, dtype = isa.TmaStore.of(node).add, box.tensor.slot.dtype
    if adds and dtype.name not in _ADDED_BY_TMA:
        raise Fault(f"adds to a tensor of {dtype}; TMA adds {', '.join(_ADDED_BY_TMA)}")
    update = box.tensor.add if adds else box.tensor.write
    update(box.tensor_offsets, elements, None, Access(Event(node, wave.stored, 1), wave.agent, clock), box.history)


def tma_store_wait(wave: Wave, node: Node) -> None:
    wave.stores.retire(isa.TmaStoreWait.of(node).pending)


def prefetch_map(wave: Wave, node: Node) -> None:
    launch = wave.workgroup.launch
    map = launch.interface.maps[isa.PrefetchMap.of(node).map]
    _check_map(map, launch.tensors[map.tensor])
