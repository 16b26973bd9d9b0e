"""wg.random: its exact numbers under every layout, and their statistics."""

import math

import numpy as np
import pytest
import torch
from random_programs import philox
from support import assert_equal, blank, meta, refused

import wavegen as wg

B, M, N, K = wg.dims("B M N K")
SEED = -0x1234_5678_9ABC_DEF1


def expected(*arguments, dtype="f32"):
    drawn = philox.random(*arguments, dtype=dtype)
    return torch.from_numpy(drawn.astype(np.float64 if drawn.dtype.kind == "f" else np.int64))


def test_the_reference_gives_the_answers_that_philox_is_published_with():
    assert philox.philox([0, 0], [0] * 4).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    digits_of_pi = [0xA4093822, 0x299F31D0], [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]
    assert philox.philox(*digits_of_pi).tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@wg.kernel(grid={M: 8, N: 256})
def draw(out: wg.Memory[M, N], seed: int, start: int, *, dtype, last=lambda n, start: n):
    wg.write(wg.random(seed, wg.index(M), last(wg.index(N), start), dtype=dtype), out)


def check_rows(machine, dtype, columns=272, **last):
    out = blank(9, columns, dtype=torch.float32 if "f" in dtype else torch.int64 if dtype != "u8" else torch.uint8)
    machine.run(draw, out, SEED, -3, dtype=getattr(wg, dtype), **last)
    counter = last["last"](np.arange(columns), -3) if last else np.arange(columns)
    assert_equal(out, expected(SEED, np.arange(9)[:, None], counter, dtype=dtype))


def test_bytes_along_rows(machine):
    check_rows(machine, "u8")


@pytest.mark.sweep
@pytest.mark.parametrize("columns", [272, 37])
@pytest.mark.parametrize("dtype", philox.DRAWN)
def test_every_dtype(machine, dtype, columns):
    check_rows(machine, dtype, columns)


LAST_COUNTERS = {
    "from a run-time start": lambda n, start: n + start,
    "from a multiple of four": lambda n, start: n + 4 * start,
    "across 2 ** 32": lambda n, start: n + (2**32 - 32),
    "from a run-time start, across 2 ** 32": lambda n, start: n + (start + (2**32 - 34)),
    "backwards": lambda n, start: 255 - n,
    "in steps": lambda n, start: 3 * n,
    "a scalar": lambda n, start: start,
}


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["u8", "i16", "f32", "i64"])
@pytest.mark.parametrize("last", LAST_COUNTERS)
def test_any_last_counter(machine, last, dtype):
    check_rows(machine, dtype, last=LAST_COUNTERS[last])


@wg.kernel(grid={B: 1, M: 64, N: 64})
def beside_a_product(
    a: wg.Memory[M, K], b: wg.Memory[N, K], seeds: wg.Memory[B], out: wg.Memory[B, M, N], *, dtype, shifted
):
    product, seed = wg.mma(wg.read(a), wg.read(b)), wg.read(seeds)
    plain = wg.random(seed, 5, wg.index(B), wg.index(M), wg.index(N), dtype=dtype)
    transposed = wg.random(seed, wg.index(N), wg.index(M) + (seed if shifted else 0), dtype=dtype)
    wg.write(product + plain.to(wg.f32) - transposed.to(wg.f32), out)


def check_accumulators(machine, dtype, shifted=False):
    a, b, seeds, out = torch.zeros(70, 16).half(), torch.zeros(64, 16).half(), torch.tensor([SEED, 1]), blank(2, 70, 64)
    machine.run(beside_a_product, a, b, seeds, out, dtype=getattr(wg, dtype), shifted=shifted)
    batch, row, column = np.indices(out.shape)
    plain, transposed = (
        expected(seeds.numpy()[batch], *counters, dtype=dtype).float()
        for counters in ((5, batch, row, column), (column, row + shifted * seeds.numpy()[batch]))
    )
    assert_equal(out, plain - transposed)


@pytest.mark.thinned
def test_bytes_in_an_accumulator_plain_and_transposed(machine):
    check_accumulators(machine, "u8")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "shifted"), [("u8", True), ("i16", False), ("f32", False), ("f32", True), ("i64", False)]
)
def test_wider_numbers_and_a_run_time_start_in_an_accumulator(machine, dtype, shifted):
    check_accumulators(machine, dtype, shifted)


@pytest.mark.sweep
def test_a_seed_for_each_position_no_counter_and_the_largest_seed(machine):
    @wg.kernel
    def kernel(seeds: wg.Memory[N], out: wg.Memory[N], one: wg.Memory[()]):
        wg.write(wg.random(wg.read(seeds), wg.index(N)), out)
        wg.write(wg.random(2**64 - 1), one)

    machine.run(kernel, seeds := torch.arange(-20, 28, dtype=torch.int32), out := blank(48), one := blank())
    assert_equal(out, expected(seeds.numpy(), np.arange(48)))
    assert_equal(one, expected(-1))


# Statistics, on the CPU: the tests above show that all machines draw the same.


def drawn(seed, dtype=wg.u8):
    draw(out := torch.empty(512, 512, dtype=getattr(torch, dtype.torch_name)), seed, 0, dtype=dtype)
    return out


def is_uniform(bins, count):
    """Chi-squared lies within five standard deviations of its mean, on either side."""
    counts, mean = torch.bincount(bins.flatten().long(), minlength=count), bins.numel() / count
    return abs(((counts - mean) ** 2 / mean).sum() - (count - 1)) < 5 * math.sqrt(2 * (count - 1))


def are_independent(a, b):
    """In their high halves and in their low ones, each pair of values is as frequent as any other."""
    return all(is_uniform((a >> x) % 16 * 16 + (b >> y) % 16, 256) for x in (0, 4) for y in (0, 4))


def test_the_statistics_notice_a_fault():
    x = drawn(0)
    assert not is_uniform(x.clamp(min=1), 256)
    assert not are_independent(x, drawn(1).where(drawn(2) > 8, x))


def test_numbers_are_uniform():
    floats = drawn(0, wg.f32)
    assert is_uniform(drawn(0), 256)
    assert 0 <= floats.min() and floats.max() < 1
    assert is_uniform(floats * 1024, 1024) and is_uniform(floats * 2**24 % 1024, 1024)


def test_neighbours_seeds_and_swapped_counters_are_independent():
    x = drawn(0)
    for distance in (1, 2, 3, 4, 8, 15, 16, 32):
        assert are_independent(x[:, distance:], x[:, :-distance]), distance
        assert are_independent(x[distance:], x[:-distance]), distance
    assert all(are_independent(x, drawn(seed)) for seed in (1, 2, -1, 2**31, 2**32))
    above = torch.ones_like(x, dtype=torch.bool).triu(1)
    assert are_independent(x[above], x.T[above])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda n: wg.random(0.5, n), "the seed of wg.random must be an integer, not f32"),
        (lambda n: wg.random(1, n / 2), "a counter of wg.random must be an integer, not f32"),
        (lambda n: wg.random(1, n, n, n, n, n), "at most 4 counters, not 5"),
        (lambda n: wg.random(1, n, dtype=wg.bool), "does not draw bool"),
        (lambda n: wg.random(1, n, dtype=wg.f8e8m0), "does not draw f8e8m0"),
        (lambda n: wg.random(2**64, n), "does not fit in 64 bits"),
    ],
)
def test_bad_arguments_are_refused(misuse, message):
    @wg.kernel
    def kernel(out: wg.Memory[N]):
        wg.write(misuse(wg.index(N)), out)

    with refused(message, line="wg.random("):
        kernel.compile(meta(8), target="cpu")
