"""Gathered rows, which a producer copies into the rings that TMA fills."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, blank, guarded, whole_numbers

import wavegen as wg

B, C, D, E, K, M, N, P, R, T, X, Y = wg.dims("B C D E K M N P R T X Y")
F16 = torch.float16


def rows_of(x, rows):
    """Zeros for a row that is out of range."""
    inside = (0 <= rows) & (rows < len(x))
    return x[rows * inside].double() * inside[..., None]


def scheduled(kernel, *args, **flags):
    return kernel.compile(*args, target="sm_90a", **flags).scheduled


@wg.kernel(grid={P: 1, M: 128, N: 64}, loop={K: 64})
def experts(
    x: wg.Memory[T, K], weights: wg.Memory[E, N, K], slots: wg.Memory[P, M], chosen: wg.Memory[P],
    gates: wg.Memory[R], out: wg.Memory[R, N],
):  # fmt: skip
    slot, expert = wg.read(slots), wg.read(chosen)

    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(x, at={T: slot // 2}), wg.read(weights, at={E: expert}), acc)

    wg.write(product * wg.read(gates, at={R: slot}), out, at={R: slot})


SCHEDULES = {
    "default": {},
    "one_wave_copies": {"grid": {M: 64}},
    "one_stage": {"stages": 1},
    "cluster": {"grid": {M: 64}, "waves": 8, "cluster": 2, "stages": 3},
    "splits": {"splits": 2},
}


@pytest.mark.parametrize("options", SCHEDULES.values(), ids=SCHEDULES)
def test_a_mixture_of_experts(hopper, options):
    x, weights = (
        whole_numbers(150, 328, dtype=F16, low=-2, high=3),
        whole_numbers(2, 72, 328, dtype=F16, low=-2, high=3),
    )
    slots, chosen = (torch.randperm(3 * 104) - 6).view(3, 104).int(), torch.tensor([1, 0, 1]).int()
    gates, out = whole_numbers(300, low=-1, high=2), blank(300, 72, dtype=F16)
    kernel, args = experts.configure(**options), (x, weights, slots, chosen, gates, out)
    hopper.run(kernel, *args)
    text = scheduled(kernel, *args)
    assert text.count("copy_arrive") == 1
    assert "splits" in options or text.index("access=gates") < text.index("mma_start")
    products, live = rows_of(x, slots // 2) @ weights[chosen].double().mT, (0 <= slots) & (slots < 300)
    assert_equal(out[slots[live]], products[live] * gates[slots[live], None])


@wg.kernel(grid={M: 128, N: 32}, loop={T: 1, C: 32})
def convolution(x: wg.Memory[Y, X, C], weight: wg.Memory[N, T, C], out: wg.Memory[M, N]):
    row, column = wg.index(M) // wg.size(X), wg.index(M) % wg.size(X)

    @wg.iterate(T, init=0.0)
    def total(outer):
        at = {Y: row + wg.index(T) // 3 - 1, X: column + wg.index(T) % 3 - 1}

        @wg.iterate(C, init=outer)
        def product(acc):
            return wg.mma(wg.read(x, at=at), wg.read(weight), acc)

        return product

    wg.write(total, out)


def test_nested_loops_share_the_ring(hopper):
    x, weight, out = whole_numbers(13, 11, 40, dtype=F16), whole_numbers(24, 9, 40, dtype=F16), blank(143, 24)
    text = scheduled(convolution, x, weight, out)
    assert (text.count("copy_arrive"), text.count(" dim=T (")) == (1, 1) and " dim=T : f32" not in text
    hopper.run(convolution, x, weight, out)
    expected = F.conv2d(x.double().permute(2, 0, 1), weight.double().view(24, 3, 3, 40).permute(0, 3, 1, 2), padding=1)
    assert_equal(out, expected.flatten(1).T)


@wg.kernel(grid={M: 128}, loop={N: 32})
def picked_keys(
    q: wg.Memory[M, D], k: wg.Memory[T, D], v: wg.Memory[T, E], rows: wg.Memory[N], live: wg.Memory[M, N],
    out: wg.Memory[M, E], *, scaled,
):  # fmt: skip
    """No TMA in the loop's rings, steps that the consumers skip, and with `scaled` a gather that is no operand."""
    queries = wg.read(q)

    @wg.iterate(N, init=0.0, where=lambda: wg.read(live))
    def total(acc):
        at = {T: wg.read(rows)}
        values = wg.read(v, at=at)
        values = (values * 2).to(v.dtype) if scaled else values
        return wg.mma(wg.mma(queries, wg.read(k, at=at)).to(v.dtype), values, acc)

    wg.write(total, out)


@pytest.mark.parametrize("scaled", [False, True])
def test_rows_that_each_step_looks_up(hopper, scaled):
    q, k, v = (whole_numbers(rows, 32, dtype=F16, low=-2, high=3) for rows in (140, 50, 50))
    rows, live, out = torch.randint(-3, 53, (232,)), torch.rand(140, 232) < 0.5, blank(140, 32)
    live[:, 64:96] = False
    args = q, k, v, guarded(rows), live, out
    text = scheduled(picked_keys, *args, scaled=scaled)
    assert (text.count(" copy %"), text.count("copy_wait"), text.count("buffer=rows")) == (2, 0, 0)
    hopper.run(picked_keys, *args, scaled=scaled)
    assert_equal(out, (q.double() @ rows_of(k, rows).T * live) @ rows_of(v, rows) * (1 + scaled))


@wg.kernel(grid={M: 128}, loop={N: 64})
def paged_keys(
    q: wg.Memory[M, D], k: wg.Memory[P, X, D], v: wg.Memory[N, E], table: wg.Memory[R], out: wg.Memory[M, E],
    length: int,
):  # fmt: skip
    queries = wg.read(q)

    @wg.iterate(N, init=0.0, where=lambda: wg.index(N) < length)
    def total(acc):
        keys = wg.read(k, at={P: wg.read(table, at={R: wg.index(N) // 4}), X: wg.index(N) % 4})
        return wg.mma(wg.mma(queries, keys).to(v.dtype), wg.read(v), acc)

    wg.write(total, out)


@pytest.mark.parametrize("length", [0, 333])
def test_copies_beside_rows_that_are_cleared(hopper, length):
    q, k, v = (whole_numbers(*shape, dtype=F16, low=-1, high=2) for shape in ((70, 64), (9, 4, 64), (400, 64)))
    table, out = torch.randint(9, (100,)).int(), blank(70, 64)
    v[length:] = torch.nan
    text = scheduled(paged_keys, q, k, v, table, out, length)
    assert (text.count(" copy_arrive "), text.count(" clear ")) == (1, 1)
    hopper.run(paged_keys, q, k, v, table, out, length)
    assert_equal(out, q.double() @ k[table].flatten(0, 1)[:length].double().T @ v[:length].double())


@wg.kernel(grid={M: 128, N: 32}, loop={K: 32})
def best_rows(x: wg.Memory[T, K], w: wg.Memory[N, K], votes: wg.Memory[M, E], out: wg.Memory[M, N]):
    rows = wg.max(wg.read(votes), dim=E)

    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(x, at={T: rows}), wg.read(w), acc)

    wg.write(product, out)


def test_rows_that_only_the_consumers_know(hopper):
    x, w = whole_numbers(20, 72, dtype=F16), whole_numbers(32, 72, dtype=F16)
    votes, out = torch.randint(20, (100, 2)).int(), blank(100, 32)
    assert "copy_arrive" not in scheduled(best_rows, x, w, votes, out)
    hopper.run(best_rows, x, w, votes, out)
    assert_equal(out, x[votes.amax(1)].double() @ w.double().T)
