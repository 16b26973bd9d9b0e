"""However an online softmax is spelled, it takes one FMA for each exponent, and stays right at large scores."""

import math

import pytest
import torch
from support import assert_close, blank, meta, whole_numbers

import wavegen as wg

M, N, D = wg.dims("M N D")
INF = math.inf


def guard(peak):
    return wg.where(peak == -INF, 0.0, peak)


# Each gives 2^((x - peak) * 2c).
EXPONENTIALS = {
    "product of a difference": lambda x, peak, c: wg.exp2((x - peak) * (2 * c)),
    "difference of products": lambda x, peak, c: wg.exp2(x * (2 * c) - (2 * c) * peak),
    "two factors": lambda x, peak, c: wg.exp(x * c * math.log(4) - peak * c * math.log(4)),
    "guarded": lambda x, peak, c: wg.exp2(x * c * 2 - guard(peak) * c * 2),
    "guarded product": lambda x, peak, c: wg.exp2(x * (2 * c) - wg.where(peak > -INF, peak * (2 * c), 0.0)),
}


@wg.kernel(grid={M: 64}, loop={N: 64})
def totals(q: wg.Memory[M, D], k: wg.Memory[N, D], out: wg.Memory[M], c: float, *, name, known=None):
    exponential, c = EXPONENTIALS[name], known or c

    @wg.iterate(N, init=(-INF, 0.0), where=lambda: wg.index(N) <= wg.index(M) - 3)
    def state(peak, total):
        s = wg.mma(wg.read(q), wg.read(k))
        new_peak = wg.max(s, peak, dim=N)
        kept = wg.where(total == 0, 0.0, total * exponential(peak, new_peak, c))
        return new_peak, wg.sum(exponential(s, new_peak, c), kept, dim=N)

    wg.write(state[1], out)


@pytest.mark.thinned
@pytest.mark.parametrize("name", EXPONENTIALS)
def test_any_rate_and_large_scores(machine, name):
    """The first rows see no key, so their peak stays -inf. Whole numbers make each score exact."""
    q, k = (whole_numbers(count, 16, dtype=torch.float16) for count in (150, 140))
    visible = torch.arange(140) <= torch.arange(150)[:, None] - 3
    for size, c in ((1, 0.07), (1, -0.013), (1, 0.0), (4096, 0.37), (1, 3e5)):
        machine.run(totals, q * size, k, out := blank(150), c, name=name)
        s = (q.double() * size @ k.double().T).masked_fill(~visible, -INF)
        weights = torch.exp2((s - s.amax(1, keepdim=True)) * 2 * c)
        assert_close(out, weights.masked_fill(~visible, 0).sum(1), rtol=1e-4, what=f"{size} {c}")


@pytest.mark.parametrize("name", EXPONENTIALS)
def test_no_mask_follows_the_exponentials(name):
    """Under a guard and a rate that is known to be positive, the maximum's mask is the only one."""
    x = meta(256, 16, dtype=torch.float16)
    for known, masks in ((None, 2), (0.3, 1 if "guarded" in name else 2)):
        text = totals.compile(x, x, meta(256), 1.0, name=name, known=known, target="sm_80").scheduled
        before, _, after = text.partition("= fma")
        assert (before.count("= rare_sub"), before.count("= if"), after.count("= if")) == (1, masks, 0)
