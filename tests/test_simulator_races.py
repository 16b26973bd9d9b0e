"""Each piece of synchronisation is enough when it is there, and missed when it is not."""

import pytest
import torch
from simulated_graphs import Machine, fault

from wavegen.ir import Location, Vector, boolean, f32
from wavegen.targets import instructions as op

SYNCS = {
    "nothing": lambda m: None,
    "wave": lambda m: m.do(op.WaveSync()),
    "workgroup": lambda m: m.barrier(),
    "pairs": lambda m: m.do(op.NamedBarrier(64), m.add(m.digit(m.wave, 2, 2), 1)),
}


def exchange(distance, first, second, memory):
    """Write, read what the thread at this distance wrote, and write again."""
    out = torch.zeros(128, dtype=torch.int32)
    m = Machine(out, torch.zeros_like(out), waves=4)
    partner = m.apply("xor", m.thread, distance)

    def write(value):
        return m.store_shared(value, m.mul(m.thread, 4)) if memory == "shared" else m.store(value, 1, m.thread)

    write(m.add(m.thread, 1))
    SYNCS[first](m)
    m.store(m.load_shared(m.mul(partner, 4)) if memory == "shared" else m.load(1, partner), 0, m.thread)
    SYNCS[second](m)
    write(m.add(m.thread, 1000))
    m.run()
    return out.tolist()


@pytest.mark.parametrize("memory", ["shared", "tensor"])
@pytest.mark.parametrize(("distance", "sync"), [(0, "nothing"), (1, "wave"), (32, "pairs"), (64, "workgroup")])
def test_enough_synchronisation(distance, sync, memory):
    assert exchange(distance, sync, sync, memory) == [(thread ^ distance) + 1 for thread in range(128)]


@pytest.mark.parametrize(
    ("distance", "sync", "memory"),
    [(1, "nothing", "shared"), (32, "wave", "shared"), (64, "pairs", "shared"), (32, "wave", "tensor")],
)
def test_too_little_synchronisation(distance, sync, memory):
    with fault("race|unwritten"):
        exchange(distance, sync, "workgroup", memory)
    with fault("race"):
        exchange(distance, "workgroup", sync, memory)


def test_a_race_is_found_though_the_writer_ran_first():
    m = Machine(waves=2)
    m.location = Location("kernel.py", 3)
    m.only(m.wave, 0, lambda: m.store_shared(m.wave, 0))
    m.location = Location("kernel.py", 4)
    m.only(m.wave, 1, lambda: m.load_shared(0))
    with fault(r"(?s)load_shared in wave 1 .* store_shared \(kernel.py:3\) of wave 0 .*line 4"):
        m.run()


def test_a_lane_may_not_overwrite_what_all_lanes_read():
    m = Machine()
    m.store_shared(m.wave, 0)
    m.barrier()
    m.store_shared(m.load_shared(0), 0, m.apply("eq", m.lane, 31))
    with fault("another lane"):
        m.run()


def test_copies_may_all_store_their_value():
    out = torch.zeros(32, dtype=torch.bool)
    m = Machine(out, waves=3)
    m.store_shared(m.apply("lt", m.lane, 16), m.digit(m.lane, 16, 2))
    m.barrier()
    m.store(m.load_shared(m.digit(m.lane, 1, 2), boolean), 0, m.lane)
    m.run()
    assert out.tolist() == [True, False] * 16


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: m.store_shared(m.wave, 0), "race: it overwrites shared byte 0"),
        (lambda m: m.store_shared(m.lane, 0), "two lanes write different values"),
        (lambda m: m.store(m.wave, 0, 0), "race: it overwrites offset 0 of t0"),
        (lambda m: m.load_shared(8), "byte 8, which is unwritten"),
        (lambda m: m.store_shared(m.lane, m.mul(m.lane, 4), shift=4), "out of bounds: bytes 128 to 131"),
        (lambda m: m.load_shared(8, f32, 4, align=16), "misaligned"),
        (lambda m: m.only(m.wave, 0, m.barrier), "(?s)deadlock.*wave 0: in barrier.*1 of 2 arrivals.*wave 1: exited"),
        (lambda m: m.do(op.NamedBarrier(64), 0), "id from 1 to 15"),
        (lambda m: m.do(op.NamedBarrier(32), 1), "race: it counts toward phase 1"),
        (lambda m: m.do(op.MbarrierWait(), 0, 1), "not initialised"),
        (
            lambda m: m.branch(
                m.apply("eq", m.wave, 0), lambda: m.do(op.MbarrierInit(1), 0), lambda: m.do(op.MbarrierWait(), 0, 1)
            ),
            "not with a barrier",
        ),
        (lambda m: [m.do(op.MbarrierInit(1), 0), m.store_shared(m.wave, 4)], "which is an mbarrier"),
    ],
)
def test_faults_of_two_waves(build, message):
    m = Machine(torch.zeros(1, dtype=torch.int32), waves=2, shared=128)
    build(m)
    with fault(message):
        m.run()


def test_a_wait_that_the_next_phase_can_overtake():
    m = Machine(waves=2)
    m.only(m.wave, 0, lambda: m.do(op.MbarrierInit(1), 0))
    m.barrier()
    m.do(op.MbarrierWait(), 0, 1)
    m.do(op.MbarrierArrive(), 0, m.apply("eq", m.wave, 0))
    with fault("may end another phase"):
        m.run()


def read_the_neighbour(syncs):
    out = torch.zeros(4, 32)
    m = Machine(out, cluster=2)
    position = m.mad(m.workgroup, 32, m.lane)
    m.store_shared(m.cast(position, f32), m.mul(m.lane, 4))
    if "before" in syncs:
        m.do(op.ClusterSync())
    neighbour = m.digit(m.add(m.workgroup, 1), 1, 2)
    m.store(m.do(op.LoadFromCluster(), m.mul(m.lane, 4), neighbour, gives=[Vector(f32)]), 0, position)
    if "after" in syncs:
        m.do(op.ClusterSync())
    m.run(4)
    return out


def test_a_cluster_shares_its_memory_while_it_lives():
    assert torch.equal(read_the_neighbour({"before", "after"}), torch.arange(128.0).view(4, 32)[[1, 0, 3, 2]])
    with fault("unwritten"):
        read_the_neighbour({"after"})
    with fault("exited"):
        read_the_neighbour({"before"})


def trade_registers(producer, consumers):
    m = Machine(waves=12)
    m.branch(
        m.apply("lt", m.wave, 8),
        lambda: m.do(op.SetRegisters(consumers, True)),
        lambda: m.do(op.SetRegisters(producer, False)),
    )
    return m.run()


def test_registers_are_traded_within_the_workgroup():
    assert trade_registers(24, 240)["SetRegisters"] == 12
    for counts, message in {(32, 240): "(?s)deadlock.*registers", (176, 240): "lower", (20, 240): "of 8"}.items():
        with fault(message):
            trade_registers(*counts)
