"""Indices and sizes mean i64, a Python int takes its neighbour's dtype, and no schedule changes either."""

import pytest
import torch
from support import assert_equal, blank, meta, refused

import wavegen as wg

M, N, P = wg.dims("M N P")
T = 1_700_000_000


@wg.kernel(grid={M: 64})
def of_position(out: wg.Memory[M], length: wg.Size[N], *, formula):
    wg.write(formula(wg.index(M), length), out)


FORMULAS = {
    "pairs": lambda i, n: n * (n - 1),
    "offset": lambda i, n: i * n - 7,
    "cube": lambda i, n: (i + 1) * n * n // 3 % (n * 40_000 + 1),
    "hash": lambda i, n: (i * 2654435761 + n) >> 13 ^ (i << 31) & ~n,
    "negative": lambda i, n: (3 - i) * n // (-i - 5 - n),
    "wrapped": lambda i, n: (i * n * 1000).to(torch.int32) * 77 + i,
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_index_arithmetic_is_that_of_int64(formula):
    for length in (9, 50_000, 2**29, 2**31 + 3):
        out = blank(70, dtype=torch.int64)
        of_position(out, length, formula=formula)
        assert_equal(out, formula(torch.arange(70), length), what=str(length))


def test_a_product_in_at_does_not_wrap(machine):
    @wg.kernel(grid={M: 64})
    def diagonal(x: wg.Memory[P], out: wg.Memory[M], length: wg.Size[N]):
        row = wg.index(M) + 49_990
        wg.write(wg.read(x, at={P: (row * length + row) // (length + 1) - 49_990}), out)

    x, out = torch.arange(1.0, 11), blank(10)
    machine.run(diagonal, x, out, 50_000)
    assert_equal(out, x)


def test_32_bits_serve_where_the_sizes_allow():
    def wide_products(length, formula):
        text = of_position.compile(meta(70, dtype=torch.int32), length, formula=formula, target="sm_90a").scheduled
        return sum(" mul " in line and ": i64" in line for line in text.splitlines())

    assert [wide_products(length, FORMULAS["offset"]) for length in (9, 2**24, 2**26)] == [0, 0, 1]


def test_a_carried_index_stays_right_in_either_width(machine):
    @wg.kernel(grid={M: 4}, loop={N: 32})
    def last_positive(x: wg.Memory[M, N], last: wg.Memory[M], grown: wg.Memory[M], none: wg.Memory[M]):
        @wg.iterate(N, init=(-1, 1, 0))
        def state(best, product, least):
            found = wg.max(wg.where(wg.read(x) > 0, wg.index(N), -1), best, dim=N)

            @wg.when(wg.index(N) < 0)
            def _():
                wg.atomic_add(wg.sum(wg.index(N), dim=N), none)

            return found, wg.max(wg.index(N) * 0, dim=N) + product * 10**5, least

        wg.write(state[0], last)
        wg.write(state[1], grown)

    x, outs = torch.randn(5, 32), [blank(5, dtype=torch.int64).zero_() for _ in range(3)]
    machine.run(last_positive.configure(loop={N: 16}), x, *outs)
    assert_equal(outs[0], torch.where(x > 0, torch.arange(32), -1).amax(1))
    assert_equal(outs[1], 10**10)
    assert_equal(outs[2], 0)


def test_the_least_index_of_no_positions_is_the_limit_of_int64():
    @wg.kernel(grid={M: 4})
    def first(out: wg.Memory[M], length: wg.Size[N]):
        wg.write(wg.min(wg.index(N), dim=N), out)

    for length, expected in ((0, 2**63 - 1), (3, 0)):
        first(out := blank(2, dtype=torch.int64), length)
        assert_equal(out, expected)


@wg.kernel(grid={M: 4}, loop={N: 16})
def count(numbers: wg.Memory[P], out: wg.Memory[M], length: wg.Size[N], *, condition):
    a, b = (wg.read(numbers, at={P: place}) for place in range(2))

    @wg.iterate(N, init=0, where=lambda: condition(wg.index(M), wg.index(N), a, b))
    def total(acc):
        return wg.sum(1, acc, dim=N)

    wg.write(total, out)


CONDITIONS = {
    "timestamp": (lambda m, n, a, b: n < (a + m * 1000) // 10**9 - T, [((T + 50) * 10**9, 0), (T * 10**9 - 4000, 0)]),
    "steep": (
        lambda m, n, a, b: a + n * 10**9 < b + m * 4096,
        [(T * 10**9, (T + 37) * 10**9 - 9000), (-(2**63), 2**62)],
    ),
    "wrapping": (lambda m, n, a, b: n <= m * 3 + a, [(2**63 - 8, 0), (-(2**63), 0), (2**63 - 100, 0), (20, 0)]),
    "blocks": (lambda m, n, a, b: n >= (m + a) // 4 * 4 - b, [(2**62, 2**62 - 30), (2**63 - 3, -5), (3, 0)]),
    "wrapping index": (
        lambda m, n, a, b: n + a > b + m,
        [(2**63 - 20, 2**63 - 15), (T, T + 30), (2**63 - 20, -(2**63))],
    ),
    "falling index": (lambda m, n, a, b: (a - 3 * n - m < b) | (n < 2), [(50 - 2**63, 20 - 2**63), (T, T - 70)]),
    "narrow": (
        lambda m, n, a, b: n.to(torch.int32) + a.to(torch.int32) > m.to(torch.int32) + b.to(torch.int32),
        [(2**31 - 40, 0), (0, 2**31 - 3)],
    ),
    "narrow bound": (lambda m, n, a, b: n < m.to(torch.int32) + a.to(torch.int32), [(2**31 - 3, 0), (11, 0)]),
}


@pytest.mark.parametrize(("condition", "pairs"), CONDITIONS.values(), ids=CONDITIONS)
def test_a_range_holds_for_large_numbers(condition, pairs):
    for numbers in map(torch.tensor, pairs):
        count(numbers, out := blank(7, dtype=torch.int64), 100, condition=condition)
        expected = condition(torch.arange(7)[:, None], torch.arange(100), numbers[:1], numbers[1:]).sum(1)
        assert_equal(out, expected, what=str(numbers))


def test_a_timestamp_still_bounds_the_loop():
    args = meta(2, dtype=torch.int64), meta(7), 100
    assert count.compile(*args, condition=CONDITIONS["timestamp"][0], target="sm_90a").schedule.ranges


@wg.kernel(grid={M: 256})
def of_element(x: wg.Memory[M], out: wg.Memory[M], *, formula):
    wg.write(formula(wg.read(x)), out)


def on_bytes(x):
    return ((x << 4) >> 4) + (~x & 0x5A) * 1000.0 + (x * 100 - 127) // 3 * 1e5 + (-128 - x) / 256


def test_a_python_int_takes_the_dtype_of_an_int8(machine):
    x, out = torch.arange(-128, 128, dtype=torch.int8), blank(256)
    machine.run(of_element, x, out, formula=lambda x: (x << 4) >> 4)
    assert_equal(out, (x << 4) >> 4)
    machine.run(of_element, x, out, formula=on_bytes)
    torch.testing.assert_close(out, on_bytes(x))


@pytest.mark.parametrize(
    ("dtype", "formula", "advice"),
    [
        (torch.int8, lambda x: x & 0xFF, "255 does not fit in i8.*wg.i32"),
        (torch.int8, lambda x: x < -129, "-129 does not fit in i8"),
        (torch.int8, lambda x: wg.where(x > 0, x, 300), "300 does not fit in i8"),
        (torch.int32, lambda x: x * 2654435761, "does not fit in i32.*wg.i64"),
    ],
)
def test_a_python_int_that_does_not_fit_is_refused(dtype, formula, advice):
    with refused(advice):
        of_element(torch.zeros(4, dtype=dtype), torch.zeros(4), formula=formula)


def test_dtypes_beside_python_ints():
    seen = []

    def note(x):
        values = (x + 1, wg.maximum(x, 0), (x > 0) * 3, wg.where(x > 0, 1, 0), wg.index(M) + 1, x * wg.size(M))
        seen[:] = [value.dtype for value in values]
        return x

    of_element(torch.zeros(4, dtype=torch.int8), torch.zeros(4), formula=note)
    assert seen == [wg.i8, wg.i8, wg.i32, wg.i32, wg.i64, wg.i64]
