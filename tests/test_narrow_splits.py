"""Extremes of narrow integers merge from parts, though each step widens them and narrows them again."""

import pytest
import torch
from support import assert_equal, blank, meta

import wavegen as wg

M, N = wg.dims("M N")


@wg.kernel(grid={M: 4}, loop={N: 32})
def extremes(x: wg.Memory[M, N], peaks: wg.Memory[M], least: wg.Memory[M], places: wg.Memory[M]):
    start = wg.read(x, at={N: 0})

    @wg.iterate(N, init=(start, start, start, 0))
    def state(peak, low, best, place):
        row = wg.read(x)
        return wg.max(row, peak, dim=N), wg.minimum(low, wg.min(row, dim=N)), *wg.argmax(row, (best, place), dim=N)

    for value, memory in zip((*state[:2], state[3]), (peaks, least, places)):
        wg.write(value, memory)


@pytest.mark.parametrize("workspace", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.uint32, *(pytest.param(each, marks=pytest.mark.sweep) for each in (torch.uint8, torch.int16))]
)
def test_extremes_in_parts(dtype, workspace):
    x, outs = torch.randint(2**32, (5, 75)).to(dtype), [blank(5, dtype=torch.int64) for _ in range(3)]
    with wg.simulate("sm_90a"):
        extremes.configure(splits=4, workspace=workspace)(x, *outs)
    for out, expected in zip(outs, (x.long().amax(1), x.long().amin(1), x.long().argmax(1))):
        assert_equal(out, expected)


def test_an_extreme_that_wraps_is_not_split():
    @wg.kernel(grid={M: 4}, loop={N: 32})
    def wrapping(x: wg.Memory[M, N], out: wg.Memory[M]):
        @wg.iterate(N, init=wg.full((M,), 0, wg.u8))
        def peak(so_far):
            return wg.max(wg.read(x), so_far, dim=N).to(wg.u8)

        wg.write(peak, out)

    with pytest.raises(wg.Error, match="a carried value passes through this op"):
        wrapping.configure(splits=2).compile(meta(4, 99, dtype=torch.int16), meta(4), target="sm_90a")
