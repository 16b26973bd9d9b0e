"""Asynchronous copies and TMA in the simulator: what orders them, and what is missed without it."""

import pytest
import torch
from simulated_graphs import Machine, fault, small_integers, warpgroup_rows

from wavegen.ir import TensorMap, Vector, bf16, boolean, f32, i32
from wavegen.targets import instructions as op


def copy_and_swap(without=None):
    x, out = torch.arange(1, 241, dtype=torch.int32), torch.zeros(256, dtype=torch.int32)
    m = Machine(x, out, waves=2, target="sm_80")
    m.do(op.CopyAsync(0), m.mul(m.thread, 16), m.mul(m.thread, 4), m.apply("lt", m.thread, 60))
    if without != "commit":
        m.do(op.CopyCommit())
    m.do(op.CopyCommit())
    m.do(op.CopyWait(2 if without == "wait" else 1))
    own = m.load_shared(m.mul(m.thread, 16), i32, 4)
    if without != "barrier":
        m.barrier()
    m.store(m.add(own, m.load_shared(m.mul(m.apply("xor", m.thread, 1), 16), i32, 4)), 1, m.mul(m.thread, 4))
    if without == "last commit":
        m.do(op.CopyAsync(0), m.mad(m.thread, 16, 1024), 0, m.constant(True, boolean))
    m.run()
    return out, torch.nn.functional.pad(x, (0, 16)).view(32, 2, 4).sum(1, True, dtype=torch.int32).expand(32, 2, 4)


def test_cp_async_copies_or_zeroes():
    out, expected = copy_and_swap()
    assert torch.equal(out, expected.flatten())


@pytest.mark.parametrize(
    ("without", "message"),
    [("commit", "CopyWait"), ("wait", "CopyWait"), ("barrier", "another lane"), ("last commit", "not committed")],
)
def test_cp_async_rules(without, message):
    with fault(message):
        copy_and_swap(without)


def hand_over_copies(without=None):
    """One wave copies a row, which the other sends on by TMA once the copies have arrived."""
    x, out = torch.arange(128.0), torch.zeros(128)
    m = Machine(x, out, waves=2, maps=[TensorMap(1, (0,), (128,), 0)])
    m.only(m.wave, 0, lambda: m.do(op.MbarrierInit(31 if without == "a lane's count" else 32), 512))
    m.barrier()
    copy = ("copy", op.CopyAsync(0), m.mul(m.lane, 16), m.mul(m.lane, 4), m.all([]))
    arrive = ("arrive", op.CopyArrive(), 512)
    sending = [("wait", op.MbarrierWait(), 512, 0), ("fence", op.ProxyFence()), ("store", op.TmaStore(0), 0, 0)]
    roles = [arrive, copy] if without == "order" else [copy, arrive], [*sending, ("end", op.TmaStoreWait(0))]
    for wave, steps in enumerate(roles):
        m.only(m.wave, wave, lambda steps=steps: [m.do(*step) for name, *step in steps if name != without])
    if without == "order":
        m.do(op.CopyCommit())
        m.do(op.CopyWait(0))
    m.run()
    return out


def test_copies_arrive_at_an_mbarrier():
    assert hand_over_copies().tolist() == list(range(128))


@pytest.mark.parametrize(
    ("without", "message"),
    [
        ("arrive", "not committed"),
        ("wait", "race|unwritten"),
        ("fence", "no ProxyFence"),
        ("order", "race|no ProxyFence"),
        ("a lane's count", "more than is expected"),
    ],
)
def test_copy_arrival_rules(without, message):
    with fault(message):
        hand_over_copies(without)


def add_by_tma(then, dtype=torch.float32):
    out = torch.ones(32, dtype=dtype)
    m = Machine(out, maps=[TensorMap(0, (0,), (32,), 0)])
    value = m.cast(m.lane, m.interface.tensors[0].dtype)
    m.store_shared(value, m.mul(m.lane, out.itemsize))
    m.do(op.ProxyFence())
    m.do(op.WaveSync())
    m.do(op.TmaStore(0, add=True), 0, 0)
    m.do(op.TmaStoreWait(0))
    actions = {
        "add": lambda: m.do(op.TmaStore(0, add=True), 0, 0),
        "atomic": lambda: m.node("atomic_add", [value, m.lane], tensor=0, shift=0, align=1),
        "store": lambda: m.do(op.TmaStore(0), 0, 0),
        "read": lambda: m.load(0, m.lane),
    }
    actions[then]()
    m.do(op.TmaStoreWait(0))
    m.run()
    return out


@pytest.mark.parametrize("then", ["add", "atomic"])
def test_tma_adds_need_no_order_with_other_adds(then):
    assert add_by_tma(then).tolist() == list(range(1, 65, 2))


@pytest.mark.parametrize(
    ("then", "dtype", "message"),
    [("store", torch.float32, "race"), ("read", torch.float32, "race"), ("add", torch.int64, "TMA adds f16")],
)
def test_tma_add_rules(then, dtype, message):
    with fault(message):
        add_by_tma(then, dtype)


def store_twice(without=None):
    out = torch.zeros(2, 32, dtype=torch.int32)
    m = Machine(out, maps=[TensorMap(0, (1, 0), (32, 1), 0)])
    for row in range(2):
        m.store_shared(m.add(m.lane, 32 * row), m.mul(m.lane, 4))
        steps = {
            "proxy fence": (op.ProxyFence(),),
            "sync": (op.WaveSync(),),
            "store": (op.TmaStore(0), 0, 0, row),
            f"wait {row}": (op.TmaStoreWait(0),),
            "sync after the wait": (op.WaveSync(),),
        }
        for name, step in steps.items():
            if name != without:
                m.do(*step)
    m.run()
    return out


def test_tma_stores_share_a_buffer():
    assert store_twice().flatten().tolist() == list(range(64))


@pytest.mark.parametrize(
    ("without", "message"),
    [
        ("proxy fence", "no ProxyFence"),
        ("sync", "another lane"),
        ("wait 0", "TmaStore .* may still be reading"),
        ("sync after the wait", "TmaStore .* may still be reading"),
        ("wait 1", "not waited for before the wave exits"),
    ],
)
def test_tma_store_rules(without, message):
    with fault(message):
        store_twice(without)


def refill(steps):
    """One wave loads a row by TMA and touches it, and after these steps the other loads the next in its place."""
    x, out = torch.arange(64.0).view(2, 32), torch.zeros(32)
    m = Machine(x, out, waves=2, maps=[TensorMap(0, (1, 0), (32, 1), 0), TensorMap(1, (0,), (32,), 0)])

    def fill(row):
        m.do(op.MbarrierExpect(128), 128)
        m.do(op.TmaLoad(0), 0, 128, 0, row)
        m.do(op.MbarrierWait(), 128, row)

    actions = {
        "read": lambda: m.load_shared(m.mul(m.lane, 4), f32),
        "write": lambda: m.store_shared(m.cast(m.lane, f32), m.mul(m.lane, 4)),
        "fence": lambda: m.do(op.ProxyFence()),
        "write-source": lambda: m.store(m.cast(m.lane, f32), 0, m.add(m.lane, 32)),
        "read-target": lambda: m.load(1, m.lane),
    }
    m.only(m.wave, 0, lambda: [m.do(op.MbarrierInit(1), 128), m.do(op.MbarrierInitFence()), fill(0)] and None)
    wave = 0
    for step in steps.split():
        if step == "barrier":
            m.barrier()
            wave = 1
        else:
            m.only(m.wave, wave, actions[step])
    m.only(m.wave, 1, lambda: [fill(1), m.do(op.TmaStore(1), 0, 0), m.do(op.TmaStoreWait(0))] and None)
    m.run()
    return out


@pytest.mark.parametrize("steps", ["barrier", "read fence barrier", "write fence barrier", "read barrier fence"])
def test_tma_overwrites_what_is_fenced(steps):
    assert refill(steps).tolist() == list(range(32, 64))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("read barrier", "overwrites shared byte 0 with no ProxyFence since the load_shared of wave 0 .* read it"),
        ("fence read barrier", "no ProxyFence since the load_shared"),
        ("write barrier", "overwrites shared byte 0 with no ProxyFence since the store_shared of wave 0 .* wrote it"),
        ("write-source fence barrier", "reads offset 32 of t0 with no ProxyFence .* none covers a tensor"),
        ("read-target fence barrier", "overwrites offset 0 of t1 with no ProxyFence .* none covers a tensor"),
    ],
)
def test_a_barrier_does_not_order_tma_after_lanes(steps, message):
    with fault(message):
        refill(steps)


def pipelined_gemm(cluster, flaw=None):
    """A producer and a consumer warpgroup around a ring of two stages. A cluster shares B by multicast."""
    steps, stage_bytes, full, empty = 6, 16384, 32768, 32784
    a, b, c = small_integers(64 * cluster, 64 * steps), small_integers(64, 64 * steps), torch.zeros(64 * cluster, 64)
    maps = [TensorMap(0, (1, 0), (64, 64), 128), TensorMap(1, (1, 0), (64, 64 // cluster), 128)]
    m = Machine(a, b, c, waves=8, shared=32800, maps=maps, cluster=cluster)

    def at(base, step, stride=8):
        return m.mad(m.digit(step, 1, 2), stride, base)

    def initialise():
        for stage in range(2):
            m.do(op.MbarrierInit(1), at(full, stage))
            m.do(op.MbarrierInit((1 if flaw == "one wave releases" else 4) * cluster), at(empty, stage))
        m.do(op.MbarrierInitFence())

    def acquire(step):
        if flaw != "no acquire":
            m.do(op.MbarrierWait(), at(empty, step), m.apply("xor", m.digit(step, 2, 2), 1))

    def fill(step):
        acquire(step)
        ready, depth, part = at(full, step), m.mul(step, 64), m.mul(m.workgroup, 64 // cluster)
        m.do(op.MbarrierExpect(stage_bytes), ready)
        m.do(op.TmaLoad(0), at(0, step, stage_bytes), ready, depth, m.mul(m.workgroup, 64))
        m.do(op.TmaLoad(1, 3 * (cluster - 1)), m.mad(part, 128, at(8192, step, stage_bytes)), ready, depth, part)

    def produce():
        m.loop(0, steps, 1, [], fill)
        if flaw != "early exit":
            m.loop(steps, steps + 2, 1, [], acquire)

    def release(step):
        wanted = m.apply("eq", m.wave, 4) if flaw == "one wave releases" else m.constant(True, boolean)
        m.do(op.MbarrierArrive(cluster), at(empty, step), m.all([m.apply("le", 0, step), wanted]))

    def multiply(step, total):
        if flaw != "no wait":
            m.do(op.MbarrierWait(), at(full, step), 0 if flaw == "one parity" else m.digit(step, 2, 2))
        m.do(op.WgmmaFence())
        for k in range(4):
            operands = [m.descriptor(at(start + 32 * k, step, stage_bytes)) for start in (0, 8192)]
            total = m.do(op.Wgmma(64, bf16, False, False), *operands, total, gives=[total.type])
        m.do(op.WgmmaCommit())
        total = m.tie(op.WgmmaWait(2 if flaw == "early release" else 1), total)
        if flaw != "no release":
            release(m.sub(step, 1))
        return [total]

    def consume():
        total = m.tie(op.WgmmaWait(0), *m.loop(0, steps, 1, [m.constant(0, Vector(f32, 32))], multiply))
        release(steps - 1)
        m.store_fragment(total, 2, warpgroup_rows(64), m.mul(m.workgroup, 64 * 64))

    m.only(m.wave, 0, initialise)
    m.barrier() if flaw == "local barrier" else m.do(op.ClusterSync())
    m.branch(m.apply("lt", m.wave, 4), lambda: m.only(m.wave, 0, produce), consume)
    return m.run(), c, a.float() @ b.float().T


@pytest.mark.parametrize("cluster", [1, 2])
def test_a_pipelined_gemm(cluster):
    counts, c, expected = pipelined_gemm(cluster)
    assert torch.equal(c, expected)
    assert (counts["Wgmma"], counts["TmaLoad"]) == (24 * cluster, 12 * cluster)


@pytest.mark.parametrize(
    ("cluster", "flaw", "message"),
    [
        (1, "no acquire", "race: it counts toward phase 1"),
        (1, "no wait", "whose write is not waited for"),
        (1, "one parity", "race"),
        (1, "early release", "Wgmma .* may still be reading"),
        (1, "one wave releases", "race"),
        (1, "no release", "(?s)deadlock.*wave 0: in MbarrierWait.*32784.*waves 4, 5, 6, 7: in MbarrierWait.*32768"),
        (2, "local barrier", "ClusterSync"),
        (2, "early exit", "touches workgroup ., which (has|may have) exited"),
    ],
)
def test_flaws_of_a_pipeline(cluster, flaw, message):
    with fault(message):
        pipelined_gemm(cluster, flaw)


def test_a_load_must_land_before_the_exit():
    m = Machine(torch.zeros(32), maps=[TensorMap(0, (0,), (32,), 0)])
    m.do(op.MbarrierInit(1), 128)
    m.do(op.MbarrierInitFence())
    m.do(op.MbarrierExpect(128), 128)
    m.do(op.TmaLoad(0), 0, 128, 0)
    with fault("not waited for before the workgroup exits"):
        m.run()
