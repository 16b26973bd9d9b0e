"""Loops, conditions, tiles of 1, and the rule for invalid positions."""

import math

import pytest
import torch
from support import assert_equal, blank, guarded, whole_numbers

import wavegen as wg

B, M, N, K, R, T = wg.dims("B M N K R T")


def positions(rows, columns):
    return torch.arange(rows)[:, None], torch.arange(columns)


def test_carried_values_of_different_ranks_and_dtypes(machine):
    @wg.kernel(grid={M: 8}, loop={N: 16})
    def summarise(x: wg.Memory[M, N], w: wg.Memory[K], out: wg.Memory[R, M, K]):
        @wg.iterate(N, init=(0, 0.0, False, wg.full([M, K], 1.0)))
        def results(count, total, found, weighted):
            assert total.dtype == wg.f32
            value = wg.read(x)
            weighted = weighted + wg.sum(value * wg.read(w), dim=N)
            found = found | wg.max(value == 4, dim=N)
            return wg.sum(1, count, dim=N), total + wg.sum(value, dim=N), found, weighted

        for row, result in enumerate(results):
            wg.write(result, out, at={R: row})

    w = whole_numbers(3)
    for length in (0, 5, 16, 50):
        x, out = whole_numbers(11, length, dtype=torch.float16), blank(4, 11, 3)
        machine.run(summarise, x, w, out)
        total = x.double().sum(1, True)
        for actual, expected in zip(out, [length, total, (x == 4).any(1, True), total * w + 1], strict=True):
            assert_equal(actual, expected, f"length {length}")


def test_carried_values_may_swap(machine):
    @wg.kernel(grid={M: 32}, loop={T: 1})
    def fibonacci(x: wg.Memory[M], out: wg.Memory[M], steps: wg.Size[T]):
        @wg.iterate(T, init=(wg.read(x), 1.0))
        def pair(a, b):
            return a + b, a

        wg.write(pair[1], out)

    x, out = whole_numbers(40), blank(40)
    machine.run(fibonacci, x, out, 7)
    assert_equal(out, 13 * x + 8)


def test_a_recurrence_over_a_tile_of_one(machine):
    @wg.kernel(grid={B: 1, N: 32}, loop={T: 1})
    def recur(gate: wg.Memory[B, T], x: wg.Memory[B, T, N], out: wg.Memory[B, T, N], total: wg.Memory[B, N]):
        @wg.iterate(T, init=(0.0, 0.0))
        def last(state, acc):
            state = state * wg.read(gate) + wg.read(x) + wg.index(T)
            wg.write(state, out)
            return state, wg.sum(state, acc, dim=T)

        wg.write(last[1], total)

    gate, x, out, total = whole_numbers(2, 9, low=-2, high=3), whole_numbers(2, 9, 40), blank(2, 9, 40), blank(2, 40)
    machine.run(recur, gate, x, out, total)
    state = 0
    for step in range(9):
        state = state * gate[:, step, None] + x[:, step] + step
        assert_equal(out[:, step], state)
    assert_equal(total, out.sum(1))


def test_nested_and_successive_loops(machine):
    @wg.kernel(grid={M: 64}, loop={N: 32, K: 32})
    def nearest(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M, K]):
        @wg.iterate(N, init=-math.inf)
        def best(peak):
            @wg.iterate(K, init=0.0)
            def product(acc):
                return wg.mma(wg.read(a), wg.read(b), acc)

            return wg.max(product, peak, dim=N)

        @wg.iterate(K)
        def _():
            wg.write(wg.read(a) - best, out)

    a, b = whole_numbers(70, 72, dtype=torch.float16, low=1), whole_numbers(75, 72, dtype=torch.float16, high=0)
    out = blank(70, 72)
    machine.run(nearest, a, b, out)
    assert_equal(out, a - (a.double() @ b.double().T).amax(1, True))


def test_when_is_a_branch_or_a_masked_write(machine):
    @wg.kernel(grid={B: 1, M: 8})
    def select(x: wg.Memory[B, M, N], out: wg.Memory[R, B, M, N], enabled: bool):
        value = wg.read(x)

        @wg.when(enabled & (wg.index(B) == 1))
        def _():
            wg.write(value, out, at={R: 0})

        @wg.when(value > 0)
        def _():
            wg.write(value, out, at={R: 1})

            @wg.when((wg.index(M) % 2 == 0) | (wg.index(N) < 3))
            def _():
                wg.write(wg.sum(value, dim=N), out, at={R: 2})

    x, (m, n) = whole_numbers(2, 11, 20), positions(11, 20)
    inner = (x > 0) & ((m % 2 == 0) | (n < 3))
    for enabled in (False, True):
        out = blank(3, 2, 11, 20)
        machine.run(select, x, out, enabled)
        assert_equal(out[0], torch.where(torch.tensor([False, enabled])[:, None, None], x, torch.nan))
        assert_equal(out[1], torch.where(x > 0, x, torch.nan))
        assert_equal(out[2], torch.where(inner, (x * inner).sum(2, True), torch.nan))


def test_a_branch_on_a_reduced_value_holds_a_loop(machine):
    @wg.kernel(grid={B: 1}, loop={N: 32})
    def copy_some(flags: wg.Memory[B, K], x: wg.Memory[B, N], out: wg.Memory[B, N]):
        @wg.when(wg.max(wg.read(flags), dim=K))
        def _():
            @wg.iterate(N)
            def _():
                wg.write(wg.read(x), out)

    flags, x, out = torch.zeros(3, 200, dtype=torch.bool), whole_numbers(3, 70), blank(3, 70)
    flags[0, 199] = flags[2, 0] = True
    machine.run(copy_some, flags, x, out)
    assert_equal(out, torch.where(flags.any(1, True), x, torch.nan))


def test_tails_count_as_the_identity_whatever_was_computed_there(machine):
    @wg.kernel(grid={M: 8}, loop={N: 32})
    def reduce(x: wg.Memory[M, N], out: wg.Memory[R, M]):
        @wg.iterate(N, init=(0.0, -math.inf, math.inf, 0.0))
        def results(total, peak, least, ratio):
            value = wg.read(x)
            return (
                wg.sum(value + 1, total, dim=N),
                wg.max(-value, peak, dim=N),
                wg.min(value, least, dim=N),
                wg.sum(value / value, ratio, dim=N),
            )

        for row, result in enumerate(results):
            wg.write(result, out, at={R: row})

    x, out = 2 ** whole_numbers(11, 45, low=0), blank(4, 11)
    machine.run(reduce, x, out)
    assert_equal(out, torch.stack([(x + 1).sum(1), -x.amin(1), x.amin(1), torch.full([11], 45)]))


def test_tails_are_zero_in_computed_operands(machine):
    @wg.kernel(grid={M: 64, N: 32}, loop={K: 32})
    def product(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
        @wg.iterate(K, init=0.0)
        def total(acc):
            return wg.mma(4 / wg.read(a), wg.read(b) + 1, acc)

        wg.write(total, c)

    a, b = 2 ** whole_numbers(70, 45, dtype=torch.float16, low=0), whole_numbers(33, 45, dtype=torch.float16)
    c = blank(70, 33)
    machine.run(product, a, b, c)
    assert_equal(c, (4 / a.double()) @ (b.double() + 1).T)


CONDITIONS = {
    "causal": lambda m, n, shift, length, kept: n <= m + shift,
    "after": lambda m, n, shift, length, kept: n - shift > m,
    "window": lambda m, n, shift, length, kept: (n >= m - 20) & (n < m + shift),
    "slopes": lambda m, n, shift, length, kept: (3 * n <= 2 * m + shift) & (-2 * n < 9 - m),
    "diagonal": lambda m, n, shift, length, kept: n == m + shift,
    "either": lambda m, n, shift, length, kept: (n < 4) | ~(n < m + shift),
    "blocks": lambda m, n, shift, length, kept: n // 10 == (m + shift) // 10,
    "lengths": lambda m, n, shift, length, kept: n < length + shift,
    "mask": lambda m, n, shift, length, kept: kept & (n >= shift),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", CONDITIONS)
def test_where_masks_reductions_and_writes(machine, name):
    @wg.kernel(grid={M: 16}, loop={N: 16})
    def masked(
        x: wg.Memory[M, N],
        lengths: wg.Memory[M],
        mask: wg.Memory[M, N],
        copied: wg.Memory[M, N],
        totals: wg.Memory[M],
        peaks: wg.Memory[M],
        shift: int,
    ):
        def condition():
            return CONDITIONS[name](wg.index(M), wg.index(N), shift, wg.read(lengths), wg.read(mask))

        @wg.iterate(N, init=(0.0, -math.inf), where=condition)
        def results(total, peak):
            value = wg.read(x)
            wg.write(1, copied)
            return wg.sum(value, total, dim=N), wg.max(value, peak, dim=N)

        wg.write(results[0], totals)
        wg.write(results[1], peaks)

    lengths, mask = torch.randint(60, [37], dtype=torch.int32), torch.rand(37, 55) < 0.5
    for shift in (0, 18, -17, 1000, -1000):
        valid = CONDITIONS[name](*positions(37, 55), shift, lengths[:, None], mask).expand(37, 55)
        x = guarded(torch.where(valid, whole_numbers(37, 55, low=-99, high=0), torch.nan))
        copied, totals, peaks = blank(37, 55), blank(37), blank(37)
        machine.run(masked, x, lengths, mask, copied, totals, peaks, shift)
        assert_equal(copied, torch.where(valid, 1, torch.nan), f"shift {shift}")
        assert_equal(totals, x.nansum(1), f"shift {shift}")
        assert_equal(peaks, x.nan_to_num(-math.inf).amax(1), f"shift {shift}")


def test_each_term_counts_by_itself(machine):
    @wg.kernel
    def reduce(x: wg.Memory[M, N], out: wg.Memory[M, N]):
        @wg.when((wg.index(N) < 5) & (wg.index(M) >= 2))
        def _():
            # Only the term that mentions N masks the sum along N, so the rows before 2 are in it.
            rows = wg.rename(wg.sum(wg.read(x), dim=N), {M: K})
            wg.write(wg.sum(rows, dim=K), out)

    x, out, (m, n) = whole_numbers(7, 12, low=1), blank(7, 12), positions(7, 12)
    machine.run(reduce, x, out)
    assert_equal(out, torch.where((n < 5) & (m >= 2), x[:, :5].sum(), torch.nan))


def test_a_product_zeroes_each_operand_that_has_a_terms_dims(machine):
    @wg.kernel(grid={M: 64, N: 32}, loop={K: 32})
    def product(a: wg.Memory[M, K], b: wg.Memory[N, K], length: wg.Memory[()], c: wg.Memory[M, N]):
        def condition():
            k = wg.index(K)
            return (k < wg.read(length)) & (k <= wg.index(M)) & (k >= wg.index(N))

        @wg.iterate(K, init=0.0, where=condition)
        def total(acc):
            return wg.mma(wg.read(a), wg.read(b), acc)

        wg.write(total, c)

    (m, k), n = positions(100, 96), torch.arange(40)[:, None]
    for length in (0, 45, 64, 200):
        a = torch.where((k < length) & (k <= m), whole_numbers(100, 96, dtype=torch.float16), torch.nan)
        b = torch.where((k < length) & (k >= n), whole_numbers(40, 96, dtype=torch.float16), torch.nan)
        c = blank(100, 40)
        machine.run(product, a, b, torch.tensor(length), c)
        assert_equal(c, a.nan_to_num().double() @ b.nan_to_num().double().T, f"length {length}")


def test_conditions_of_an_outer_loop_reach_an_inner_one(machine):
    @wg.kernel(grid={M: 8}, loop={T: 1, N: 16})
    def reduce(x: wg.Memory[T, M, N], out: wg.Memory[M]):
        @wg.iterate(T, init=0.0, where=lambda: wg.index(T) <= wg.index(M))
        def total(outer):
            @wg.iterate(N, init=0.0, where=lambda: wg.index(N) > 7 * wg.index(T))
            def row(inner):
                return wg.sum(wg.read(x), inner, dim=N)

            return wg.sum(row, outer, dim=T)

        wg.write(total, out)

    x, out = whole_numbers(6, 11, 40), blank(11)
    machine.run(reduce, x, out)
    t, m, n = torch.meshgrid(*map(torch.arange, x.shape), indexing="ij")
    assert_equal(out, (x * ((t <= m) & (n > 7 * t))).sum((0, 2)))


def test_steps_outside_a_range_are_not_walked(machine):
    @wg.kernel(loop={N: 32})
    def tail_sum(out: wg.Memory[()], length: wg.Size[N], start: int):
        @wg.iterate(N, init=0, where=lambda: (wg.index(N) >= start) & (wg.index(N) < start + 100))
        def total(acc):
            return wg.sum(wg.index(N), acc, dim=N)

        wg.write(total, out)

    # Walking all of these would take days.
    out, start = blank(dtype=torch.int64), 2**50 + 5
    machine.run(tail_sum, out, 2**52, start)
    assert_equal(out, sum(range(start, start + 100)))


def test_a_condition_on_large_values_that_cancel(machine):
    @wg.kernel(loop={N: 32})
    def count(out: wg.Memory[()], length: wg.Size[N], start: int, stop: int):
        @wg.iterate(N, init=0, where=lambda: start + wg.index(N) < stop)
        def total(acc):
            return wg.sum(1, acc, dim=N)

        wg.write(total, out)

    out = blank(dtype=torch.int64)
    machine.run(count, out, 100, 2**60, 2**60 + 45)
    assert_equal(out, 45)
