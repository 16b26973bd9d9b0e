"""A `where` that is not affine skips the steps in which its bounds show it false, and no others."""

import pytest
import torch
from support import assert_equal, blank, guarded, meta, whole_numbers

import wavegen as wg

M, N, D, E = wg.dims("M N D E")
TILE = 16


@wg.kernel(grid={M: TILE}, loop={N: TILE})
def masked_sum(x: wg.Memory[N], labels: wg.Memory[M], out: wg.Memory[M], steps: wg.Memory[M], number: int, *, visible):
    @wg.iterate(N, init=(0.0, 0), where=lambda: visible(wg.index(M), wg.index(N), wg.read(labels), number))
    def state(total, count):
        return wg.sum(wg.read(x), total, dim=N), count + 1

    wg.write(state[0], out)
    wg.write(state[1], steps)


def as_i32(x):
    return x.to(torch.int32)


def choose(condition, a, b):
    return (torch if isinstance(condition, torch.Tensor) else wg).where(condition, a, b)


def neighbours(m, n, *_):
    rows, columns = m // 8 - n // 8, m % 8 - n % 8
    return (rows <= 3) & (rows >= -3) & (columns <= 3) & (columns >= -3)


# For these, the steps that run are just those with a valid position.
TIGHT = {
    "neighbours": neighbours,
    "block causal": lambda m, n, *_: n // 24 <= m // 24,
    "documents": lambda m, n, _, length: (n // length == m // length) & (n <= m),
    "labelled": lambda m, n, label, _: n >> 5 == label,
    "distance": lambda m, n, _, reach: abs(m - n) <= reach,
    "sinks": lambda m, n, *_: (n < 4) | ((n <= m) & (m - n < 20)),
    "stripes": lambda m, n, *_: (n % 80 < 20) & (m >= 0),
    "not": lambda m, n, *_: ~((n // 32 != m // 32) & (n & 255 >= 16)),
    "square": lambda m, n, *_: n * n < 50 * m,
    "choice": lambda m, n, *_: choose(m < 32, n, 600 - n) < 40,
    "falling": lambda m, n, *_: (n * -3) // 7 < m - 200,
}
WRAPPING = {
    "i32 product": lambda m, n, *_: as_i32(n) * 9_000_000 // 3 < as_i32(m),
    "i32 sum": lambda m, n, label, _: (as_i32(n) + (2**31 - 300)) // 2 < as_i32(m),
    "i32 shift": lambda m, n, *_: (as_i32(n) << 23) >> 4 > as_i32(m),
    "cast": lambda m, n, *_: as_i32(n * 2**23) // 5 > m,
    "i64 product": lambda m, n, *_: n * 2**55 // 3 > m,
    "i64 sum": lambda m, n, *_: (n + (2**63 - 200)) >> 1 < m,
    "i64 square": lambda m, n, *_: (n * 2**24) * (n * 2**23) < m,
    "bits": lambda m, n, label, _: ((as_i32(n) & -5) * label ^ 7) - as_i32(m) > 900,
    "i8": lambda m, n, *_: n.to(torch.int8) // 2 > m,
    "negative divisor": lambda m, n, _, number: (n // -number > -3 - m // 16) | (n % -number < -38),
    "moving divisor": lambda m, n, *_: (900 // (n + 1) > m) ^ (n % (m + 1) == 30),
}


def run(machine, visible, kernel=masked_sum):
    """How many steps each tile of rows took, and how many it had to."""
    rows, columns = 70, 600
    x, labels = whole_numbers(columns, low=1, high=1000), guarded(torch.arange(rows, dtype=torch.int32) // 9)
    machine.run(kernel, x, labels, out := blank(rows), steps := blank(rows, dtype=torch.int32), 40, visible=visible)
    mask = visible(torch.arange(rows)[:, None], torch.arange(columns), labels[:, None], 40).expand(rows, columns)
    assert_equal(out, mask.float() @ x)
    padded = torch.nn.functional.pad(mask, (0, -columns % TILE, 0, -rows % TILE))
    return steps[::TILE], padded.view(-1, TILE, padded.shape[1] // TILE, TILE).any(3).any(1).sum(1)


@pytest.mark.thinned
@pytest.mark.parametrize("name", TIGHT)
def test_only_steps_with_a_valid_position_run(machine, name):
    assert_equal(*run(machine, TIGHT[name]))


@pytest.mark.thinned
@pytest.mark.parametrize("name", WRAPPING)
def test_no_valid_position_is_lost_where_integers_wrap(machine, name):
    taken, needed = run(machine, WRAPPING[name])
    assert needed.any() and (taken >= needed).all()


def test_a_masks_integers_are_computed_at_the_edge(machine):
    run(machine, lambda m, n, label, _: (n & -5) * label - (m ^ 1) < 900, masked_sum.configure(waves=1))


def test_limits_that_cross_leave_no_step(machine):
    taken, _ = run(machine, lambda m, n, *_: (n > 300) & (n < m) & (n // 7 != m // 7))
    assert not taken.any()


def test_the_options_switch_it_off(hardware):
    taken, _ = run(hardware, TIGHT["sinks"], masked_sum.configure(ranges=False, skip=False))
    assert_equal(taken, 38)


@wg.kernel(grid={M: 128}, loop={N: 64})
def masked_product(a: wg.Memory[M, D], b: wg.Memory[N, D], labels: wg.Memory[M], out: wg.Memory[M, D], *, visible):
    @wg.iterate(N, init=0.0, where=lambda: visible(wg.index(M), wg.index(N), wg.read(labels), 100))
    def total(acc):
        return wg.mma(wg.mma(wg.read(a), wg.read(b)).to(wg.f16), wg.read(b), acc, dim=N)

    wg.write(total, out)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("offset", [0, -(2**31), 2**31 - 400, 2**40], ids=["0", "least", "greatest", "wide"])
@pytest.mark.parametrize("affine", [False, True], ids=["bounded", "affine"])
@pytest.mark.thinned
def test_a_bound_that_is_read_for_each_row_keeps_the_loads_by_tma(affine, offset, dtype):
    def visible(m, n, label, _):
        return (n if affine else n // 8 * 8) + offset >= label

    a, b = (whole_numbers(count, 32, dtype=torch.float16) for count in (300, 333))
    labels = guarded((torch.arange(300) // 50 * 50 + offset).to(dtype))
    with wg.simulate("sm_90a") as simulation:
        masked_product(a, b, labels, out := blank(300, 32), visible=visible)
    assert_equal(out, (a.double() @ b.double().T * visible(0, torch.arange(333), labels[:, None], 0)) @ b.double())
    assert simulation.counts["TmaLoad"] and not simulation.counts["CopyAsync"]


@pytest.mark.thinned
@pytest.mark.parametrize("name", ["neighbours", "block causal", "documents", "labelled", "sinks"])
def test_a_producer_skips_the_same_steps(machine, name):
    a, b = (whole_numbers(count, 32, dtype=torch.float16) for count in (300, 333))
    labels = guarded(torch.arange(300, dtype=torch.int32) // 50)
    machine.run(masked_product, a, b, labels, out := blank(300, 32), visible=TIGHT[name])
    mask = TIGHT[name](torch.arange(300)[:, None], torch.arange(333), labels[:, None], 100)
    assert_equal(out, (a.double() @ b.double().T * mask) @ b.double())


def test_a_window_is_not_searched_for_the_sake_of_a_read():
    def visible(m, n, label, _):
        return (n <= m) & (n > m - 500) & ((n < 64) | (n // 8 < label))

    x = meta(1024, 32, dtype=torch.float16)
    compiled = masked_product.compile(x, x, meta(1024, dtype=torch.int32), x, visible=visible, target="sm_90a")
    assert compiled.schedule.producer and "scans=" not in compiled.scheduled and "share " not in compiled.scheduled


def test_a_window_with_sinks_keeps_attentions_tiles_and_one_mask():
    @wg.kernel(grid={M: 128}, loop={N: 128})
    def attention(q: wg.Memory[M, D], k: wg.Memory[N, D], v: wg.Memory[N, E], out: wg.Memory[M, E]):
        @wg.iterate(N, init=(-1e30, 0.0), where=lambda: TIGHT["sinks"](wg.index(M), wg.index(N)))
        def state(peak, acc):
            s = wg.mma(wg.read(q), wg.read(k)) * 0.1
            new_peak = wg.max(s, peak, dim=N)
            return new_peak, wg.mma(wg.exp(s - new_peak).to(v.dtype), wg.read(v), acc * wg.exp(peak - new_peak))

        wg.write(state[1], out)

    compiled = attention.compile(*[meta(4096, 128, dtype=torch.bfloat16)] * 4, target="sm_90a")
    assert compiled.schedule.skip and compiled.schedule.pipeline and dict(compiled.schedule.loop) == {"N": 128}
    assert compiled.scheduled.count("= before") == compiled.scheduled.count("= rare_sub")
