"""Writes that go through shared memory: by TMA in loops and at offsets, or regrouped into whole vectors."""

import re
from dataclasses import replace

import pytest
import torch
from support import assert_equal, blank, guarded, whole_numbers

import wavegen as wg
from wavegen.targets import TARGETS

G, K, M, N, R = wg.dims("G K M N R")
F16, F32 = torch.float16, torch.float32


def ways(compiled):
    """How many writes go by TMA, and how many are regrouped."""
    buffers = (set(re.findall(rf" {op} %.* buffer=(\w+)", compiled.scheduled)) for op in ("staged_write", "write"))
    return tuple(map(len, buffers))


@wg.kernel(loop={G: 1})
def in_steps(a: wg.Memory[G, M, K], b: wg.Memory[N, K], out: wg.Memory[R, N], first: int, *, stride, put, kept):
    @wg.iterate(G, init=0.0)
    def _(unused):
        product = wg.mma(wg.read(a), wg.read(b))

        @wg.when(kept(wg.index(G), wg.index(M)))
        def _():
            put(product, out, at={R: first + wg.index(G) * stride + wg.index(M)})

        return unused


def always(step, row):
    return step >= 0


def odd_steps(step, row):
    return step % 2 == 1


def some_rows(step, row):
    return row < 13 * step


STEPS = {
    "stores": (wg.write, F16, 64, always, (1, 0)),
    "stores_backwards": (wg.write, F32, -70, always, (1, 0)),
    "stores_in_some_steps": (wg.write, F16, 64, odd_steps, (1, 0)),
    "stores_that_overlap": (wg.write, F16, 63, always, (0, 1)),
    "stores_of_some_rows": (wg.write, F16, 64, some_rows, (0, 1)),
    "stores_of_bytes": (wg.write, torch.int8, 64, always, (0, 1)),
    "adds": (wg.atomic_add, F32, 24, always, (1, 0)),
    "adds_of_halves": (wg.atomic_add, F16, 0, odd_steps, (1, 0)),
    "adds_of_integers": (wg.atomic_add, torch.int32, 24, always, (1, 0)),
    "adds_of_some_rows": (wg.atomic_add, F16, 24, some_rows, (0, 1)),
}


@pytest.mark.parametrize("put, dtype, stride, kept, expected_ways", STEPS.values(), ids=STEPS)
def test_a_write_in_each_step(hopper, put, dtype, stride, kept, expected_ways):
    """Tiles start before the tensor, lie in it, and reach past its end."""
    operands = F16 if dtype.is_floating_point else torch.int8
    a, b = (whole_numbers(*shape, dtype=operands, low=-1, high=2) for shape in ((4, 64, 32), (192, 32)))
    flags = {"stride": stride, "put": put, "kept": kept}
    for first in (-20, 150, 2**31 - 300):
        out, expected = guarded(torch.ones(200, 192, dtype=dtype)), torch.ones(200, 192).double()
        assert ways(in_steps.compile(a, b, out, first, target="sm_90a", **flags)) == expected_ways
        hopper.run(in_steps, a, b, out, first, **flags)
        for step, product in enumerate(a.double() @ b.double().T):
            rows = first + step * stride + torch.arange(64)
            live = (0 <= rows) & (rows < 200) & kept(step, torch.arange(64))
            expected[rows[live]] = product[live] + (put is wg.atomic_add) * expected[rows[live]]
        assert_equal(out, expected)


@wg.kernel(grid={K: 32}, loop={M: 128})
def partial_products(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M, N]):
    """As a backward attention adds dQ: each workgroup goes over all rows."""

    @wg.iterate(M, init=0.0)
    def _(unused):
        wg.atomic_add(wg.mma(wg.read(a), wg.read(b)), out)
        return unused


@pytest.mark.parametrize("transposed", [False, True])
def test_workgroups_add_to_the_same_rows(hopper, transposed):
    a, b = whole_numbers(300, 88, dtype=F16), whole_numbers(40, 88, dtype=F16)
    out = guarded(torch.zeros(40, 300)).T if transposed else guarded(torch.zeros(300, 40))
    assert ways(partial_products.compile(a, b, out, target="sm_90a")) == (1, 0)
    hopper.run(partial_products, a, b, out)
    assert_equal(out, a.double() @ b.double().T)


@wg.kernel(loop={R: 1, G: 1})
def in_two_loops(a: wg.Memory[R, G, M, K], b: wg.Memory[N, K], out: wg.Memory[G, M, N]):
    @wg.iterate(R, init=0.0)
    def _(outer):
        @wg.iterate(G, init=outer)
        def inner(unused):
            wg.write(wg.mma(wg.read(a), wg.read(b)), out, at={G: wg.index(G) + wg.index(R)})
            return unused

        return inner


def test_two_loops_that_meet_in_one_place_keep_their_order(hopper):
    a, b, out = whole_numbers(2, 3, 64, 16, dtype=F16), whole_numbers(32, 16, dtype=F16), blank(3, 64, 32)
    assert ways(in_two_loops.compile(a, b, out, target="sm_90a")) == (0, 0)
    hopper.run(in_two_loops, a, b, out)
    assert_equal(out, torch.cat([a[0, :1], a[1, :2]]).double() @ b.double().T)


@wg.kernel(grid={M: 64}, loop={G: 1})
def three_results(
    a: wg.Memory[G, M, K], b: wg.Memory[N, K], x: wg.Memory[G, M, N], y: wg.Memory[M, N], z: wg.Memory[N, M]
):
    @wg.iterate(G, init=0.0)
    def total(so_far):
        product = wg.mma(wg.read(a), wg.read(b))
        wg.write(product, x)
        wg.atomic_add(product, y)
        return so_far + product

    wg.write(total, z)


def test_writes_take_turns_in_one_buffer(hopper):
    a, b = whole_numbers(3, 72, 32, dtype=F16), whole_numbers(128, 32, dtype=F16)
    results = blank(3, 72, 128, dtype=F16), guarded(torch.zeros(72, 128)), blank(128, 72)
    compiled = three_results.compile(a, b, *results, target="sm_90a")
    assert ways(compiled) == (3, 0) and len(set(re.findall(r"_out\d* = [^;]* at (\d+)", compiled.scheduled))) == 1
    hopper.run(three_results, a, b, *results)
    products = a.double() @ b.double().T
    for result, expected in zip(results, (products, products.sum(0), products.sum(0).T)):
        assert_equal(result, expected)


def test_regrouping_costs_no_stage():
    a, b, out = whole_numbers(4, 64, 32, dtype=F16), whole_numbers(64, 32, dtype=F16), blank(256, 64, dtype=F16)
    flags = {"stride": 64, "put": wg.write, "kept": some_rows}
    roomy = in_steps.compile(a, b, out, 0, target="sm_90a", **flags)
    tight = replace(TARGETS["sm_90a"], shared_bytes=int(re.search(r"shared_bytes: (\d+)", roomy.scheduled)[1]) - 1)
    compiled = in_steps.compile(a, b, out, 0, target=tight, **flags)
    assert (ways(roomy), ways(compiled)) == ((0, 1), (0, 0))
    assert compiled.schedule == replace(roomy.schedule, staged_writes=False)
    with wg.simulate(tight):
        in_steps(a, b, out, 0, **flags)
    assert_equal(out[192:231], a[3, :39].double() @ b.double().T)
