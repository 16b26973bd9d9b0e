"""Sums under a running maximum split in every spelling, and a part that is empty or all -inf changes nothing."""

import math

import pytest
import torch
from scheduled_kernels import attention, check_attention
from support import assert_close, blank, guarded, meta, normal, refused

import examples.attention
import wavegen as wg

M, N, E = wg.dims("M N E")
LOG2_E = math.log2(math.e)


def guard(peak):
    return wg.where(peak == -math.inf, 0.0, peak)


def guard_both_ends(peak):
    return wg.where(wg.abs(peak) == math.inf, 0.0, peak)


def of_unknown_slope(s, old, new, top, rate):
    shift = guard_both_ends(new)
    return wg.exp((s - shift) * rate), wg.where(wg.abs(old) == math.inf, 1.0, wg.exp((old - shift) * rate))


# The first peak, and the weights and the factor from the scores, the old peak, the new one, the tile's and a 1.
SPELLINGS = {
    "bare": (-math.inf, lambda s, old, new, top, rate: (wg.exp(s - new), wg.exp(old - new))),
    "finite": (-1e30, lambda s, old, new, top, rate: (wg.exp(s - new), wg.exp(old - new))),
    "guarded": (-math.inf, lambda s, old, new, top, rate: (wg.exp(s - guard(new)), wg.exp(old - guard(new)))),
    "both guarded": (
        -math.inf,
        lambda s, old, new, top, rate: (wg.exp(s - guard(new)), wg.exp(guard(old) - guard(new))),
    ),
    "clamped": (
        -math.inf,
        lambda s, old, new, top, rate: (wg.exp(s - wg.maximum(new, -1e30)), wg.exp(old - wg.maximum(new, -1e30))),
    ),
    "rate": (-3e38, lambda s, old, new, top, rate: (wg.exp((s - new) * rate), wg.exp(rate * (old - new)))),
    "exp2": (
        -math.inf,
        lambda s, old, new, top, rate: (wg.exp2(s * LOG2_E - new * LOG2_E), wg.exp2((old - new) * LOG2_E)),
    ),
    "unknown slope": (-math.inf, of_unknown_slope),
    "by tile": (-1e30, lambda s, old, new, top, rate: (wg.exp(s - guard(top)) * wg.exp(top - new), wg.exp(old - new))),
}


def averaging(start, weigh):
    @wg.kernel(grid={M: 4}, loop={N: 32})
    def kernel(x: wg.Memory[M, N], v: wg.Memory[N, E], out: wg.Memory[M, E], lse: wg.Memory[M], rate: float):
        @wg.iterate(N, init=(start, 0.0, 0.0))
        def state(peak, total, acc):
            s = wg.read(x)
            new = wg.maximum(peak, top := wg.max(s, dim=N))
            p, alpha = weigh(s, peak, new, top, rate)
            return new, alpha * total + wg.sum(p, dim=N), wg.sum(p * wg.read(v), acc * alpha, dim=N)

        peak, total, acc = state
        wg.write(acc / total, out)
        wg.write(peak + wg.log(total), lse)

    return kernel


@pytest.mark.thinned
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("target", "splits"), [("sm_90a", 4), ("sm_80", 6)])
def test_spellings(target, splits, spelling):
    x, v = guarded(torch.randn(6, 200) * 20), normal(200, 4)
    x[1, 32:] = -math.inf  # whole parts
    x[2, 64:96] = -math.inf  # the first tile of a part
    x[3, 64:] -= 1e4
    x[4, 150] = math.nan
    out, lse = blank(6, 4), blank(6)
    with wg.simulate(target):
        averaging(*SPELLINGS[spelling]).configure(splits=splits)(x, v, out, lse, 1.0)
    assert_close(out, x.double().softmax(1) @ v.double())
    assert_close(lse, x.double().logsumexp(1))


@pytest.mark.thinned
@pytest.mark.parametrize("spelling", ["guarded", "bare"])
@pytest.mark.parametrize(("target", "splits"), [("sm_90a", 4), ("sm_80", 6)])
def test_rows_with_nothing_in_them(target, splits, spelling):
    kernel = averaging(*SPELLINGS[spelling]).configure(splits=splits)
    for length in (0, 200):
        out, lse = blank(6, 4), blank(6)
        with wg.simulate(target):
            kernel(guarded(torch.full((6, length), -math.inf)), normal(length, 4), out, lse, 1.0)
        assert out.isnan().all() and (lse == -math.inf).all()


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s, old, new, top, rate: (wg.exp(s - new), 1.0),
        lambda s, old, new, top, rate: (wg.exp(s), wg.exp(old - new)),
        lambda s, old, new, top, rate: (wg.exp(s - new), wg.exp2(old - new)),
        lambda s, old, new, top, rate: (wg.exp((s - new) * rate), wg.exp(old - new)),
        lambda s, old, new, top, rate: (wg.exp(s - old), wg.exp(old - new)),
        lambda s, old, new, top, rate: (wg.exp(s - new) + 1, wg.exp(old - new)),
        lambda s, old, new, top, rate: (wg.exp(s * s - new), wg.exp(old - new)),
        lambda s, old, new, top, rate: (wg.exp(s - new), wg.exp((old - new) * top)),
        lambda s, old, new, top, rate: (wg.exp(s - new), wg.exp(old - new + 1)),
        lambda s, old, new, top, rate: (wg.exp(s - new), wg.exp(old - new) * 0.9),
        lambda s, old, new, top, rate: (wg.exp(s - new), wg.exp(old - new + top)),
        lambda s, old, new, top, rate: (wg.exp(s - wg.maximum(new, 0)), wg.exp(old - wg.maximum(new, 0))),
        lambda s, old, new, top, rate: (wg.exp(s - wg.where(new < 3, 0, new)), wg.exp(old - wg.where(new < 3, 0, new))),
        lambda s, old, new, top, rate: (wg.where(s > new - 5, wg.exp(s - new), 0), wg.exp(old - new)),
    ],
)
def test_a_factor_that_does_not_fit_its_terms_is_refused(weigh):
    with refused("splits=2 cannot be met: a carried sum depends on a running maximum"):
        kernel = averaging(-1e30, weigh).configure(splits=2)
        kernel.compile(meta(8, 64), meta(64, 4), meta(8, 4), meta(8), 1.0, target="sm_90a")


@pytest.mark.thinned
@pytest.mark.parametrize("mask", ["causal", "window"])
@pytest.mark.parametrize("options", [{"splits": 2}, {"splits": 3, "workspace": True}], ids=["2", "3-workspace"])
def test_attention(machine, options, mask):
    check_attention(machine, attention.configure(stages=2, **options), mask, 1, 140, 200)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"splits": 2}, {"splits": 3, "workspace": True}], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(128, 64), (64, 320)], ids=["turns", "leader"])
def test_the_tutorials_attention(hopper, options, rows, width):
    q, k, v = (normal(1, 1, *shape, dtype=torch.bfloat16) for shape in ((70, 64), (300, 64), (300, width)))
    kernel = examples.attention.attention.configure(grid={M: rows}, loop={N: 64}, turns=True, **options)
    hopper.run(kernel, q, k, v, out := blank(1, 1, 70, width, dtype=torch.bfloat16), 0.125)
    assert_close(out, (q.double() @ k.double().mT / 8).softmax(-1) @ v.double(), 2**-7, 1e-2)


@pytest.mark.sweep
@pytest.mark.parametrize(("target", "splits"), [("sm_90a", 4), ("gfx942", 3)])
def test_an_inner_loop_under_a_running_minimum(target, splits):
    @wg.kernel(loop={M: 1, N: 32})
    def soft_minimum(x: wg.Memory[M, N], out: wg.Memory[()]):
        @wg.iterate(M, init=(0.0, math.inf))
        def state(total, low):
            @wg.iterate(N, init=(low, total))
            def inner(low, total):
                new = wg.min(wg.read(x), low, dim=N)
                return new, wg.sum(wg.exp(new - wg.read(x)), total / wg.exp(low - new), dim=N)

            return inner[::-1]

        wg.write(state[1] - wg.log(state[0]), out)

    x, out = normal(7, 50), torch.empty(())
    x[2:4] = math.inf
    with wg.simulate(target):
        soft_minimum.configure(splits=splits)(x, out)
    assert_close(out, -(-x).logsumexp((0, 1)))


@pytest.mark.parametrize("target", ["sm_90a", pytest.param("sm_80", marks=pytest.mark.sweep)])
def test_a_function_with_few_rows_is_split_by_itself(target):
    @wg.function
    def attend(x: wg.Memory[M, N], v: wg.Memory[N], scale: float) -> tuple[wg.Memory[M], wg.Memory[M]]:
        s = wg.read(x) * scale
        return wg.sum(wg.softmax(s, dim=N) * wg.read(v), dim=N), wg.logsumexp(s, dim=N)

    (kernel,) = attend.compile(meta(3, 1 << 20), meta(1 << 20), 0.5, target=target).kernels
    assert kernel.schedule.splits > 1
    x, v = normal(3, 70_000), normal(70_000)
    x[0, 100:], x[1, :60_000], x[2] = -math.inf, -math.inf, -math.inf
    with wg.simulate(target) as simulation:
        simulation.multiprocessors = 32
        assert attend.compile(x, v, 0.5).kernels[0].schedule.splits > 1
        out, lse = attend(x, v, 0.5)
    assert_close(out, (x.double() / 2).softmax(1) @ v.double())
    assert_close(lse, (x.double() / 2).logsumexp(1))
