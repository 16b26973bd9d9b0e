"""Kernels whose graphs grow in proportion to `n`, each in another way. Each comes with its arguments."""

import torch
from support import meta

import wavegen as wg

L, M, N, K = wg.dims("L M N K")


def _on_rows(body, tile=4, loop=None):
    """`body(x, y, number)` as a kernel on two matrices."""

    @wg.kernel(grid={M: tile}, loop=loop)
    def kernel(x: wg.Memory[M, K], y: wg.Memory[M, K], number: int):
        body(x, y, number)

    return kernel, (meta(100, 12), meta(100, 12), 3)


def _repeated(n, step, first=wg.read, **options):
    """`step(value, x, y, i)` gives the next value, and the last is written."""

    def body(x, y, number):
        value = first(x)
        for i in range(n):
            value = step(value, x, y, number + i)
        wg.write(value, y)

    return _on_rows(body, **options)


def _row(x, offset):
    return wg.read(x, at={M: wg.index(M) + offset})


def elementwise(n):
    return _repeated(n, lambda value, *_: wg.exp(value * 1.5) + value)


def reads(n):
    return _repeated(n, lambda value, x, y, i: value + _row(x, i))


def writes(n):
    return _repeated(n, lambda value, x, y, i: wg.write(value, y, at={M: wg.index(M) + i}) or value * 1.5)


def atomics(n):
    return _repeated(n, lambda value, x, y, i: (wg.atomic_add(value, y), value * 1.5)[1])


def conditions(n):
    return _repeated(n, lambda value, x, y, i: wg.when(i > 9)(lambda: wg.write(value, y)) or value * 1.5)


def choices(n):
    return _repeated(n, lambda value, x, y, i: wg.where(i > 9, value * 1.5, 1.0))


def reductions(n):
    return _repeated(n, lambda value, *_: wg.exp(value - wg.max(value, dim=K)) - wg.sum(value, dim=K), tile=1)


def running_sums(n):
    def body(x, y, number):
        value, total = wg.read(x), 0.0
        for _ in range(n):
            value = value + wg.read(x)
            total = total + wg.sum(value, dim=K)
        wg.write(total, y)

    return _on_rows(body)


def running_maxima(n):
    def body(x, y, number):
        peak, total = -1e30, 0.0
        for i in range(n):
            peak = wg.maximum(peak, wg.max(row := _row(x, i), dim=K))
            total = total + wg.sum(wg.exp(row - peak), dim=K)
        wg.write(total, y)

    return _on_rows(body)


def positions(n):
    def body(x, y, number):
        walked, hashed, total = wg.index(M), wg.index(M), 0.0
        for _ in range(n):
            walked, hashed = walked + number, (hashed * 5 + 1) % 100
            total = total + wg.read(x, at={M: walked}) + wg.read(x, at={M: hashed})
        wg.write(total, y)

    return _on_rows(body)


def _summed(body, where=None):
    """`body(loop, read)` gives a value for each row."""

    @wg.kernel(grid={M: 4}, loop={K: 8})
    def kernel(x: wg.Memory[M, K], y: wg.Memory[M]):
        wg.write(body(lambda init: wg.iterate(K, init, where), lambda: wg.read(x)), y)

    return kernel, (meta(100, 100), meta(100))


def loops(n):
    def body(loop, read):
        total = 0.0
        for _ in range(n):
            total = loop(total)(lambda total: wg.sum(read() * total, total, dim=K))
        return total

    return _summed(body)


def counting_loops(n):
    """The first one's count may be too large for 32 bits, and so may each later one's, which starts from it."""

    def body(loop, read):
        count = loop(wg.index(M))(lambda count: count + wg.sum(read() > 0, dim=K))
        for _ in range(n):
            count = loop(count)(lambda count: wg.maximum(count, wg.max(wg.index(K), dim=K)))
        return count

    return _summed(body)


def carried_values(n):
    def body(loop, read):
        first = [wg.index(M) * 1.0] * n
        return sum(loop(first)(lambda *values: [wg.sum(read(), values[-1], dim=K), *values[:-1]]))

    return _summed(body)


def terms(n):
    def where():
        condition = wg.index(K) < 90
        for i in range(n):
            condition = condition & (condition & (wg.index(K) < 100 + i))
        return condition & (condition | (wg.index(K) == 3))

    return _summed(lambda loop, read: loop(0.0)(lambda total: wg.sum(read(), total, dim=K)), where)


def _product(body, loop=None):
    """`body(add)` gives the result, where `add(total, i)` adds the product of the matrices at `i`."""

    @wg.kernel(grid={M: 64, N: 16}, loop=loop)
    def kernel(a: wg.Memory[L, M, K], b: wg.Memory[L, N, K], c: wg.Memory[M, N]):
        wg.write(body(lambda total, i: total + wg.mma(wg.read(a, at={L: i}), wg.read(b, at={L: i}))), c)

    return kernel, (*[meta(200, 64, 16, dtype=torch.bfloat16)] * 2, meta(64, 64))


def _unrolled(n, add, total=0.0):
    for i in range(n):
        total = add(total, i)
    return total


def mmas(n):
    return _product(lambda add: _unrolled(n, add))


def mmas_in_a_loop(n):
    return _product(lambda add: wg.iterate(K, 0.0)(lambda total: _unrolled(n, add, total)), {K: 16})


def loops_of_mmas(n):
    return _product(lambda add: _unrolled(n, lambda total, i: wg.iterate(K, total)(lambda t: add(t, i))), {K: 16})


WITHOUT_MMAS = (
    elementwise,
    reads,
    writes,
    atomics,
    conditions,
    choices,
    reductions,
    running_sums,
    running_maxima,
    positions,
    loops,
    counting_loops,
    carried_values,
    terms,
)
WITH_MMAS = (mmas, mmas_in_a_loop, loops_of_mmas)
