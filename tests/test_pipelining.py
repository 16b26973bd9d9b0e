"""Loops of many shapes overlap their MMAs with other work, and still give exact results at every length."""

import re

import pytest
import torch
from support import assert_equal, blank, meta, whole_numbers

import wavegen as wg

M, N, D, R, E, K = wg.dims("M N D R E K")
TILES = {"grid": {M: 128}, "loop": {N: 64}}


@wg.kernel(**TILES)
def chained_scores(
    q: wg.Memory[M, D],
    k: wg.Memory[N, D],
    v: wg.Memory[N, E],
    out: wg.Memory[M, E],
    q2: wg.Memory[M, R],
    k2: wg.Memory[N, R],
):
    first, second = wg.read(q), wg.read(q2)

    @wg.iterate(N, init=0.0)
    def total(acc):
        s = wg.mma(first, wg.read(k), wg.mma(second, wg.read(k2)))
        return wg.mma(wg.maximum(s, 0).to(v.dtype), wg.read(v), acc)

    wg.write(total, out)


@wg.kernel(**TILES)
def keeps_scores(
    q: wg.Memory[M, D],
    k: wg.Memory[N, D],
    v: wg.Memory[N, E],
    out: wg.Memory[M, E],
    scores: wg.Memory[M, N],
    *,
    adds: bool = False,
):
    queries = wg.read(q)

    @wg.iterate(N, init=0.0)
    def total(acc):
        s = wg.mma(queries, wg.read(k))
        (wg.atomic_add if adds else wg.write)(s, scores)
        return wg.mma(s.to(v.dtype), wg.read(v), acc)

    wg.write(total, out)


@wg.kernel(**TILES)
def nearest(q: wg.Memory[M, D], k: wg.Memory[N, D], out: wg.Memory[M]):
    queries = wg.read(q)

    @wg.iterate(N, init=(float("inf"), 0))
    def best(least, place):
        s = wg.mma(queries, wg.read(k))
        new = wg.min(s, dim=N)
        first = wg.min(wg.where(s == new, wg.index(N), 1 << 30), dim=N)
        return wg.minimum(least, new), wg.where(new < least, first, place)

    wg.write(best[1], out)


@wg.kernel(grid={M: 128, E: 64}, loop={N: 64})
def stepwise(a: wg.Memory[M, N], v: wg.Memory[N, E], scales: wg.Memory[M], out: wg.Memory[M, E], *, step):
    @wg.iterate(N, init=0.0)
    def total(acc):
        return step(wg.read(a), wg.read(v), wg.read(scales), acc)

    wg.write(total, out)


# Each step, with what the loop makes of `a @ v` if the scales are all 2.
STEPS = {
    "scaled result": (lambda a, v, scale, acc: acc + wg.mma(a, v) * scale, 2),
    "scaled operand": (lambda a, v, scale, acc: wg.mma((a * scale).to(v.dtype), v, acc), 2),
    "both": (lambda a, v, scale, acc: acc + wg.mma((a * scale).to(v.dtype), v) * scale, 4),
    "two operands": (
        lambda a, v, scale, acc: wg.mma((a * scale).to(v.dtype), v, wg.mma((a * 3).to(v.dtype), v, acc)),
        5,
    ),
    "a chain": (lambda a, v, scale, acc: wg.mma(a, v, wg.mma(a, v, acc)), 2),
}
LENGTHS = (0, 40, 128, 160, 256, 7 * 64)  # no step, each remainder of a loop that takes two, and two laps of the rings


@pytest.fixture
def hopper(machine):
    if machine.name not in ("sm_90a", "gpu"):
        pytest.skip("only Hopper has wgmma")
    return machine


def small(*shape, dtype=torch.float16):
    return whole_numbers(*shape, dtype=dtype, low=-1, high=2)


def scheduled(kernel, *shapes, **constants):
    tensors = [meta(*shape, dtype=torch.float16) for shape in shapes]
    return kernel.compile(*tensors, target="sm_90a", **constants).scheduled


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("options", [{}, {"waves": 4, "grid": {M: 64}, "stages": 3}, {"stages": 2}], ids=str)
def test_steps_of_a_product(hopper, name, options):
    step, factor = STEPS[name]
    for length in LENGTHS[1:] if options else LENGTHS:
        a, v = small(128, length), small(length, 64)
        hopper.run(stepwise.configure(**options), a, v, torch.full((128,), 2.0), out := blank(128, 64), step=step)
        assert_equal(out, factor * a.double() @ v.double(), f"{length} long")


@pytest.mark.parametrize("name", STEPS)
def test_each_step_overlaps_another(name):
    text = scheduled(stepwise, (256, 256), (256, 64), (256,), (256, 64), step=STEPS[name][0])
    assert ("rotated: True" in text) == (name != "a chain")
    assert re.search(r"pending=[12]|= pin .*\n.*= mma_wait", text)


def test_two_chained_score_products(hopper):
    for length in LENGTHS[1::2]:
        q, k, v, q2, k2 = small(128, 64), small(length, 64), small(length, 64), small(128, 32), small(length, 32)
        hopper.run(chained_scores, q, k, v, out := blank(128, 64), q2, k2)
        assert_equal(out, (q.double() @ k.double().T + q2.double() @ k2.double().T).relu() @ v.double())
    text = scheduled(chained_scores, *[(256, 64)] * 4, *[(256, 32)] * 2)
    assert "turns: True" in text and text.count("in_flight") == 2


@pytest.mark.parametrize("adds", [False, True])
def test_a_write_in_the_loop(hopper, adds):
    for length in LENGTHS[1::2]:
        q, k, v, scores = small(128, 64), small(length, 64), small(length, 64), torch.ones(128, length)
        hopper.run(keeps_scores, q, k, v, out := blank(128, 64), scores, adds=adds)
        assert_equal(scores, q.double() @ k.double().T + adds)
        assert_equal(out, q.double() @ k.double().T @ v.double())
    text = scheduled(keeps_scores, *[(256, 64)] * 4, (256, 256), adds=adds)
    assert "turns: True" in text and " barrier\n" not in text


@pytest.mark.parametrize("turns", [False, True])
def test_an_argmin_after_the_product(hopper, turns):
    for length in LENGTHS[1:]:
        q, k = small(128, 64), small(length, 64)
        hopper.run(nearest.configure(turns=turns), q, k, out := blank(128, dtype=torch.int32))
        assert_equal(out, (q.double() @ k.double().T).argmin(1))
    assert "rotated: True" in scheduled(nearest, (256, 64), (256, 64), (256,))


@wg.kernel(**TILES)
def two_products(
    q: wg.Memory[M, D], k: wg.Memory[N, D], v: wg.Memory[N, E], out: wg.Memory[M, E], *, sums: bool = False
):
    queries, precision = wg.read(q), {"precision": "tf32"} if q.dtype == wg.f32 else {}

    @wg.iterate(N, init=(0, 0) if q.dtype == wg.i8 else (0.0, 0.0))
    def state(acc, total):
        p = wg.mma(queries, wg.read(k), **precision).to(v.dtype)
        return wg.mma(p, wg.read(v), acc, **precision), wg.sum(p.to(total.dtype), total, dim=N)

    wg.write(state[0] + state[1] if sums else state[0], out)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.float32], ids=str)
def test_a_result_becomes_a_left_operand_without_shared_memory(machine, dtype):
    q, k = (small(rows, 32, dtype=torch.float32) for rows in (128, 160))
    q[:, 16:] = 0  # f8e4m3 holds the whole numbers up to 16
    v = small(64, 160, dtype=torch.float32).T
    tensors = [x.to(dtype) for x in (q, k, v)]
    machine.run(two_products, *tensors, out := blank(128, 64))
    assert_equal(out, q.double() @ k.double().T @ v.double())
    if machine.name == "sm_90a":
        text = two_products.compile(*tensors, out, target="sm_90a").scheduled
        assert "turns: True" in text and text.count("= permute") == 2 and "exchange" not in text


def test_an_operand_that_is_needed_early_is_copied_after_the_wait(hopper):
    q, k, v = small(128, 64), small(160, 64), small(160, 64)
    hopper.run(two_products, q, k, v, out := blank(128, 64), sums=True)
    s = q.double() @ k.double().T
    assert_equal(out, s @ v.double() + s.sum(1, keepdim=True))
    assert scheduled(two_products, *[(256, 64)] * 4, sums=True).count("renews") == 1


@wg.kernel(grid={M: 128}, loop={N: 256})
def label_margin(q: wg.Memory[M, D], k: wg.Memory[N, D], labels: wg.Memory[M], out: wg.Memory[M]):
    queries, label = wg.read(q), wg.read(labels)

    @wg.iterate(N, init=(-1e30, 0.0))
    def state(peak, picked):
        s = wg.mma(queries, wg.read(k))
        return wg.max(s, peak, dim=N), wg.sum(wg.where(wg.index(N) == label, s, 0.0), picked, dim=N)

    wg.write(state[0] - state[1], out)


def test_a_result_under_two_masks_is_held_once(machine):
    q, k, labels = small(70, 32), small(300, 32), torch.randint(310, (70,), dtype=torch.int32)
    machine.run(label_margin, q, k, labels, out := blank(70))
    s = q.double() @ k.double().T
    assert_equal(out, s.amax(1) - (s * (torch.arange(300) == labels[:, None])).sum(1))
    if machine.name == "sm_90a":
        assert label_margin.compile(q, k, labels, out, target="sm_90a").schedule.loop == (("N", 256),)
