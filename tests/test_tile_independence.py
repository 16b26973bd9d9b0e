"""Divided dims, partial sums and the compiler's own dims give one result under every tile, or are refused."""

import pytest
import sympy
import torch
from support import assert_equal, blank, refused, whole_numbers

import wavegen as wg

M, N, K, N_last = wg.dims("M N K N_last")


@pytest.mark.parametrize("tile", [32, 64])
def test_atomics_cover_a_divided_grid_dim(machine, tile):
    @wg.kernel(grid={K: tile})
    def add(x: wg.Memory[K / 2], total: wg.Memory[()], copy: wg.Memory[K / 2], length: wg.Size[K]):
        wg.atomic_add(wg.read(x), total)
        wg.atomic_add(wg.read(x), copy)

    x, total, copy = torch.ones(100), blank().zero_(), blank(100).zero_()
    machine.run(add, x, total, copy, 199)
    assert_equal(total, 100)
    assert_equal(copy, x)


def test_a_product_along_a_divided_grid_dim_is_partial(machine):
    @wg.kernel(grid={M: 16, N: 16, K: 32})
    def product(a: wg.Memory[M, K / 2], b: wg.Memory[N, K / 2], c: wg.Memory[M, N], length: wg.Size[K]):
        wg.atomic_add(wg.mma(wg.read(a), wg.read(b)), c)

    a, b, c = whole_numbers(20, 50, dtype=torch.float16), whole_numbers(9, 50, dtype=torch.float16), blank(20, 9)
    machine.run(product, a, b, c.zero_(), 100)
    assert_equal(c, a.double() @ b.double().T)


def test_a_twin_of_a_tiled_dim_cannot_meet_its_groups():
    @wg.kernel(grid={K: 32})
    def both(x: wg.Memory[K], half: wg.Memory[K / 2], total: wg.Memory[()]):
        wg.atomic_add(wg.rename(wg.read(x), {K: N}) * wg.read(half), total)

    with refused("K/2 and N cannot meet"):
        both(torch.ones(100), torch.ones(50), torch.zeros(()))


@wg.kernel(grid={K: 16})
def add_part(x: wg.Memory[K], out: wg.Memory[()], *, change):
    wg.atomic_add(change(wg.sum(wg.read(x), dim=K)), out)


@pytest.mark.parametrize(
    ("source", "change", "destination", "cause"),
    [
        (torch.float32, lambda part: part.to(wg.i32), torch.float32, "truncated to i32"),
        (torch.float32, lambda part: part, torch.int64, "truncated to i64"),
        (torch.int32, lambda part: part / 2, torch.int32, "truncated to i32"),
        (torch.int32, lambda part: part.to(wg.i8), torch.int32, "cut to i8 and then widened to i32"),
        (torch.int32, lambda part: part.to(wg.i32) * 2.0, torch.float32, "cut to i32 and then widened to f32"),
        (torch.float32, lambda part: part.to(wg.f8e4m3), torch.float32, "cut to f8e4m3"),
    ],
)
def test_a_cast_that_does_not_distribute_over_parts_is_refused(source, change, destination, cause):
    with refused(f"along K .* {cause}"):
        add_part(torch.ones(100, dtype=source), torch.zeros((), dtype=destination), change=change)


def test_parts_of_a_product_that_may_wrap_are_not_widened():
    @wg.kernel(grid={K: 16})
    def add_squares(x: wg.Memory[K], out: wg.Memory[()]):
        wg.atomic_add(wg.mma(wg.read(x), wg.read(x), dim=K), out)

    x = torch.full([100], 30_000, dtype=torch.int32)
    with refused("along K .* cut to i32 and then widened to i64"):
        add_squares(x, torch.zeros((), dtype=torch.int64))
    for source, destination in (x, torch.int32), (x.long(), torch.int64), (x.to(torch.int8), torch.int64):
        add_squares(source, out := torch.zeros((), dtype=destination))
        assert_equal(out, source.long().square().sum().to(destination))


def test_parts_may_wrap_as_their_destination_does():
    x, out = torch.full([100], 2**30 + 1, dtype=torch.int32), torch.zeros((), dtype=torch.int32)
    add_part(x, out, change=lambda part: -part.to(wg.i32) * 3)
    assert_equal(out, (x.sum() * -3).to(torch.int32))


def test_a_scan_keeps_clear_of_the_users_dims(machine):
    @wg.kernel
    def scan(x: wg.Memory[N_last, N], out: wg.Memory[N_last, N]):
        wg.write(wg.cumsum(wg.cumsum(wg.read(x), dim=N), dim=N_last), out)

    x, out = whole_numbers(6, 6), blank(6, 6)
    machine.run(scan, x, out)
    assert_equal(out, x.cumsum(1).cumsum(0))


@pytest.mark.parametrize("name", ["N'", "K/2"])
def test_a_dim_cannot_take_a_name_of_the_compilers(name):
    with refused("expected a dim from wg.dims"):
        wg.Memory[sympy.Symbol(name)]
