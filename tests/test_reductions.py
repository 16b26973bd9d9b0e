"""Reductions and matrix products."""

import math

import pytest
import torch
from support import DTYPES, FLOATS, INTEGERS, assert_close, assert_equal, blank, normal, whole_numbers

import wavegen as wg
from examples.gemm import gemm

B, M, N, K, R = wg.dims("B M N K R")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_along_either_dim(machine, dtype):
    @wg.kernel(grid={B: 1})
    def reduce(x: wg.Memory[B, M, N], rows: wg.Memory[R, B, M], columns: wg.Memory[R, B, N]):
        value = wg.read(x)
        for dim, out in ((N, rows), (M, columns)):
            results = [reduction(value, dim=dim) for reduction in (wg.sum, wg.max, wg.min)]
            assert [result.dtype for result in results] == [wg.f32 if dtype in FLOATS else wg.i64, dtype, dtype]
            for row, result in enumerate(results):
                wg.write(result, out, at={R: row})

    # One batch lies above 0 and one below, so that padding with 0 would show in a min and in a max.
    x = whole_numbers(3, 21, 45, dtype=dtype, low=1, high=100)
    x[1] = torch.rand(21, 45) < 0.03 if dtype == torch.bool else -x[1]
    x[2, 7:] = 0
    rows, columns = blank(3, 3, 21), blank(3, 3, 45)
    machine.run(reduce, x, rows, columns)
    for axis, out in ((2, rows), (1, columns)):
        assert_equal(out, torch.stack([x.double().sum(axis), x.double().amax(axis), x.double().amin(axis)]))


def test_reductions_along_each_of_three_dims_then_broadcast_back(machine):
    @wg.kernel
    def centre(x: wg.Memory[K, M, N], out: wg.Memory[K, M, N]):
        value = wg.read(x)
        wg.write(value - wg.sum(value, dim=K) * wg.max(value, dim=M) + wg.min(value, dim=N), out)

    x, out = whole_numbers(5, 12, 33), blank(5, 12, 33)
    machine.run(centre, x, out)
    assert_equal(out, x - x.sum(0, True) * x.amax(1, True) + x.amin(2, True))


def test_init_counts_once_whatever_its_dims(machine):
    @wg.kernel(grid={M: 8})
    def reduce(x: wg.Memory[M, N], first: wg.Memory[M], other: wg.Memory[K], out: wg.Memory[R, M, K]):
        value = wg.read(x)
        results = [
            wg.sum(value, 0.5, dim=N),
            wg.sum(value, wg.read(first), dim=N),
            wg.sum(value, wg.read(other), dim=N),
            wg.max(value, wg.read(first), dim=N),
            wg.min(value, wg.read(other), dim=N),
            wg.sum(3, dim=N),
        ]
        for row, result in enumerate(results):
            wg.write(result, out, at={R: row})

    x, first, other = whole_numbers(11, 300), whole_numbers(11, high=9), whole_numbers(3, low=-9)
    out = blank(6, 11, 3)
    machine.run(reduce, x, first, other, out)
    total, first = x.sum(1, True), first[:, None]
    expected = [total + 0.5, total + first, total + other, x.amax(1, True).maximum(first)]
    for actual, reference in zip(out, [*expected, x.amin(1, True).minimum(other), 900], strict=True):
        assert_equal(actual, reference)


def test_reductions_over_nothing(machine):
    @wg.kernel(grid={M: 8})
    def reduce(x: wg.Memory[M, N], out: wg.Memory[R, M]):
        value = wg.read(x)
        for row, reduction in enumerate((wg.sum, wg.max, wg.min)):
            wg.write(reduction(value, dim=N), out, at={R: row})
            wg.write(reduction(value, 7, dim=N), out, at={R: row + 3})

    out = blank(6, 11)
    machine.run(reduce, torch.empty(11, 0), out)
    assert_equal(out, torch.tensor([0, -math.inf, math.inf, 7, 7, 7])[:, None])


def test_integer_sums_are_wide(machine):
    @wg.kernel
    def total(x: wg.Memory[N], out: wg.Memory[()]):
        wg.write(wg.sum(wg.read(x), dim=N), out)

    x, out = torch.full([100], 2**31 - 1, dtype=torch.int32), blank(dtype=torch.int64)
    machine.run(total, x, out)
    assert_equal(out, x.sum())


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_products_of_each_dtype(machine, dtype):
    high = 1000 if dtype in INTEGERS else 30
    a, b = whole_numbers(70, 88, dtype=dtype, high=high), whole_numbers(41, 88, dtype=dtype, high=high)
    c = blank(70, 41)
    machine.run(gemm.configure(grid={M: 64, N: 32}, loop={K: 32}), a, b, c)
    assert_close(c, a.double() @ b.double().T, rtol=1e-6 if dtype in INTEGERS else 0, atol=0)


def test_integer_products_accumulate_as_integers(machine):
    @wg.kernel
    def product(a: wg.Memory[M, K], b: wg.Memory[K, N], c: wg.Memory[M, N]):
        wg.write(wg.mma(wg.read(a), wg.read(b)), c)

    a, b = (whole_numbers(*shape, dtype=torch.int32, high=9000) for shape in [(9, 20), (20, 17)])
    c = blank(9, 17, dtype=torch.int32)
    machine.run(product, a, b, c)
    assert_equal(c, a.long() @ b.long())


def test_f32_products_keep_every_bit(machine):
    a, b, c = normal(40, 24), torch.eye(24), blank(40, 24)
    machine.run(gemm, a, b, c)
    assert_equal(c, a)


def test_any_value_is_an_accumulator(machine):
    @wg.kernel(grid={M: 64, N: 32}, loop={K: 32})
    def products(a: wg.Memory[M, K], b: wg.Memory[K, N], bias: wg.Memory[N], out: wg.Memory[R, M, N]):
        @wg.iterate(K, init=(wg.read(bias), 0.0, 1.0))
        def results(direct, outside, negated):
            x, y = wg.read(a), wg.read(b)
            return wg.mma(x, y, direct), outside + wg.mma(x, y), -wg.mma(x, y, -negated)

        for row, result in enumerate(results):
            wg.write(result, out, at={R: row})

    a, b = whole_numbers(70, 72, dtype=torch.bfloat16), whole_numbers(72, 40, dtype=torch.bfloat16)
    bias, out = whole_numbers(40), blank(3, 70, 40)
    machine.run(products, a, b, bias, out)
    product = a.double() @ b.double()
    assert_equal(out, torch.stack([product + bias, product, 1 - product]))


def test_a_scaled_accumulator_is_scaled_once_a_step(machine):
    @wg.kernel(grid={M: 64}, loop={B: 1})
    def decay(a: wg.Memory[B, M, K], b: wg.Memory[B, N, K], rate: wg.Memory[M], out: wg.Memory[M, N]):
        @wg.iterate(B, init=1.0)
        def state(acc):
            return wg.mma(wg.read(a), wg.read(b), acc * wg.read(rate))

        wg.write(wg.mma(wg.read(a, at={B: 0}), wg.read(b, at={B: 0}), 3) - state, out)

    a, b = whole_numbers(4, 70, 64, dtype=torch.float16), whole_numbers(4, 24, 64, dtype=torch.float16)
    rate, out = whole_numbers(70), blank(70, 24)
    machine.run(decay, a, b, rate, out)
    products, state = a.double() @ b.double().mT, 1
    for product in products:
        state = state * rate[:, None] + product
    assert_equal(out, products[0] + 3 - state)


def test_products_with_batch_dims_and_vectors(machine):
    @wg.kernel(grid={B: 2})
    def products(
        a: wg.Memory[B, M, K],
        b: wg.Memory[B, K, N],
        v: wg.Memory[K],
        batched: wg.Memory[B, M, N],
        by_vector: wg.Memory[B, M],
        by_rows: wg.Memory[B, K],
    ):
        x = wg.read(a)
        wg.write(wg.mma(x, wg.read(b)), batched)
        wg.write(wg.mma(x, wg.read(v)), by_vector)
        wg.write(wg.mma(x, x, dim=M), by_rows)

    a, b, v = (whole_numbers(*shape, dtype=torch.float16) for shape in [(3, 18, 20), (3, 20, 9), (20,)])
    batched, by_vector, by_rows = blank(3, 18, 9), blank(3, 18), blank(3, 20)
    machine.run(products, a, b, v, batched, by_vector, by_rows)
    assert_equal(batched, a.double() @ b.double())
    assert_equal(by_vector, a.double() @ v.double())
    assert_equal(by_rows, a.double().square().sum(1))


def test_a_product_is_reduced_along_either_dim(machine):
    @wg.kernel
    def extremes(a: wg.Memory[M, K], b: wg.Memory[N, K], rows: wg.Memory[M], columns: wg.Memory[N]):
        product = wg.mma(wg.read(a), wg.read(b))
        wg.write(wg.max(product, dim=N), rows)
        wg.write(wg.sum(product + 1, dim=M), columns)

    a, b = whole_numbers(100, 24, dtype=torch.float16, low=1), whole_numbers(50, 24, dtype=torch.float16, high=0)
    rows, columns = blank(100), blank(50)
    machine.run(extremes, a, b, rows, columns)
    product = a.double() @ b.double().T
    assert_equal(rows, product.amax(1))
    assert_equal(columns, (product + 1).sum(0))


def test_a_value_and_its_square_are_summed_under_one_mask(machine):
    """The padding is 0 before the shift and 3 after it, so a lost mask shows in either sum."""

    @wg.kernel(grid={M: 8}, loop={N: 32})
    def moments(x: wg.Memory[M, N], out: wg.Memory[R, M]):
        @wg.iterate(N, init=(0.0, 0.0))
        def sums(first, second):
            shifted = wg.read(x) + 3
            squares = shifted * shifted + 1
            return wg.sum(shifted, first, dim=N), wg.sum(squares, second, dim=N)

        for row, result in enumerate(sums):
            wg.write(result, out, at={R: row})

    x, out = whole_numbers(11, 45), blank(2, 11)
    machine.run(moments, x, out)
    shifted = x.double() + 3
    assert_equal(out, torch.stack([shifted.sum(1), (shifted * shifted + 1).sum(1)]))
