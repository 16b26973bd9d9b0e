"""Barriers, mbarriers and setmaxnreg. A handler that may block is a generator of what it waits for."""

from __future__ import annotations

from collections.abc import Iterator

from wavegen.ir import Node
from wavegen.targets import instructions as isa

from .barriers import Barrier, Mbarrier
from .errors import Fault
from .ordering import Access, merge
from .registers import Register, uniform
from .state import MAX_THREAD_REGISTERS, Wait, Wave


def _await_phase(wave: Wave, node: Node, barrier: Barrier, phase: int) -> Iterator[Wait]:
    if barrier.phase < phase:
        yield Wait(node, lambda: barrier.phase >= phase, barrier.__str__)
    merge(wave.clock, barrier.released[phase])


def _meet(wave: Wave, node: Node, barrier: Barrier, waves: int, wait: bool = True) -> Iterator[Wait]:
    if barrier.arrived and barrier.arrivals != waves:
        raise Fault(f"counts on {waves} waves at {barrier}")
    barrier.arrivals, phase = waves, barrier.phase
    wave.sync()
    barrier.arrive(wave.clock)
    if wait:
        yield from _await_phase(wave, node, barrier, phase + 1)


def _numbered(wave: Wave, number: int) -> Barrier:
    barriers = wave.workgroup.barriers
    if number not in barriers:
        barriers[number] = Barrier(f"named barrier {number}" if number else "the workgroup's barrier")
    return barriers[number]


def barrier(wave: Wave, node: Node) -> Iterator[Wait]:
    yield from _meet(wave, node, _numbered(wave, 0), len(wave.workgroup.waves))


def named_barrier(wave: Wave, node: Node, id: Register) -> Iterator[Wait]:
    record, number = isa.NamedBarrier.of(node), uniform(id, "id")
    if not 1 <= number <= 15 or record.threads % len(wave.lanes):
        raise Fault(f"has id {number} and {record.threads} threads; it needs an id from 1 to 15, and whole waves")
    yield from _meet(wave, node, _numbered(wave, number), record.threads // len(wave.lanes), record.wait)


def cluster_sync(wave: Wave, node: Node) -> Iterator[Wait]:
    cluster = wave.workgroup.cluster
    yield from _meet(wave, node, cluster.barrier, len(cluster.workgroups) * len(wave.workgroup.waves))


def mbarrier_init(wave: Wave, node: Node, mbarrier: Register) -> None:
    workgroup, offset, arrivals = wave.workgroup, uniform(mbarrier, "mbarrier"), isa.MbarrierInit.of(node).arrivals
    if not 1 <= arrivals < 1 << 20:
        raise Fault(f"expects {arrivals} arrivals; an mbarrier counts from 1 to 2^20 - 1")
    created = wave.signal(node)
    workgroup.shared.reserve_mbarrier(offset, Access(created, wave.agent, wave.elected_clock()))
    workgroup.mbarriers[offset] = Mbarrier(
        f"the mbarrier at {offset} of workgroup {workgroup.index}", arrivals, created
    )


def mbarrier_init_fence(wave: Wave, node: Node) -> None:
    for barrier in wave.workgroup.mbarriers.values():
        if barrier.created.agent is wave.signals and not barrier.fenced:
            barrier.fenced = wave.signal(node)


def mbarrier_expect(wave: Wave, node: Node, mbarrier: Register) -> None:
    barrier = wave.workgroup.mbarrier(uniform(mbarrier, "mbarrier"), wave.clock)
    barrier.expected_bytes += isa.MbarrierExpect.of(node).bytes
    barrier.arrive(wave.elected_clock())


def mbarrier_arrive(wave: Wave, node: Node, mbarrier: Register, predicate: Register) -> None:
    if not uniform(predicate, "predicate"):
        return
    home, ranks = wave.workgroup, isa.MbarrierArrive.of(node).cluster
    for workgroup in [home.cluster.visit(rank, wave, node) for rank in range(ranks)] if ranks > 1 else [home]:
        workgroup.mbarrier(uniform(mbarrier, "mbarrier"), wave.clock).arrive(wave.elected_clock())


def mbarrier_wait(wave: Wave, node: Node, mbarrier: Register, parity: Register) -> Iterator[Wait]:
    barrier, bit = wave.workgroup.mbarrier(uniform(mbarrier, "mbarrier"), wave.clock), uniform(parity, "parity")
    if bit not in (0, 1):
        raise Fault(f"has parity {bit}; it must be 0 or 1")
    yield from _await_phase(wave, node, barrier, barrier.begin_wait(bit, wave.signal(node), wave.clock))


def set_registers(wave: Wave, node: Node) -> Iterator[Wait]:
    """A workgroup starts with as many registers as its threads can have, and can only pass those around."""
    workgroup, record = wave.workgroup, isa.SetRegisters.of(node)
    wave.join_warpgroup(node)
    if record.count % 8 or not 24 <= record.count <= MAX_THREAD_REGISTERS:
        raise Fault(f"asks for {record.count} registers; the count is a multiple of 8 from 24 to 256")
    growth = record.count - wave.register_limit
    # Where the register file does not bind, the assembler chooses what a thread starts with.
    if growth and (growth > 0) != record.more and wave.register_limit < MAX_THREAD_REGISTERS:
        raise Fault(f"cannot {'raise' if record.more else 'lower'} {wave.register_limit} registers to {record.count}")
    while growth > workgroup.free_registers:
        yield Wait(
            node,
            lambda: growth <= workgroup.free_registers,
            lambda: f"{growth} more registers a thread than the {wave.register_limit} it has, which no wave gives up",
        )
    workgroup.free_registers -= growth
    wave.register_limit = record.count
