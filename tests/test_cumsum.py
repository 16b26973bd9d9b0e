"""`wg.cumsum`, and the example that needs it."""

import pytest
import torch
from accuracy import check
from support import assert_equal, blank, meta, normal, refused, whole_numbers

import wavegen as wg
from examples import linear_attention

M, N = wg.dims("M N")


@wg.kernel(grid={M: 8})
def scan(x: wg.Memory[M, N], out: wg.Memory[M, N]):
    wg.write(wg.cumsum(wg.read(x), dim=N), out)


@pytest.mark.parametrize("dtype, length", [(torch.bfloat16, 300), (torch.int32, 37), (torch.bool, 1)], ids=str)
def test_sums_are_wide(machine, dtype, length):
    x = whole_numbers(11, length, dtype=dtype, low=0, high=1 << 30 if dtype == torch.int32 else 5)
    out = blank(11, length, dtype=torch.float32 if dtype.is_floating_point else torch.int64)
    machine.run(scan, x, out)
    assert_equal(out, x.double().cumsum(1))


def test_what_is_not_finite_counts_from_its_position_on(machine):
    x, out = whole_numbers(3, 40), blank(3, 40)
    x[0, 7], x[1, 39], x[2, 5], x[2, 20] = torch.inf, torch.nan, -torch.inf, torch.inf
    machine.run(scan, x, out)
    assert_equal(out, x.cumsum(1))


def test_invalid_positions_count_as_zero_and_scans_nest(machine):
    @wg.kernel()
    def positive(x: wg.Memory[M, N], out: wg.Memory[M, N]):
        values = wg.read(x)

        @wg.when(values > 0)
        def _():
            wg.write(wg.cumsum(wg.cumsum(values, dim=N), dim=M), out)

    x, out = whole_numbers(9, 20), blank(9, 20)
    x[3, 4] = torch.nan
    machine.run(positive, x, out)
    assert_equal(out, x.where(x > 0, 0).cumsum(1).where(x > 0, 0).cumsum(0).where(x > 0, torch.nan))


@pytest.mark.parametrize("dim, pattern", [(M, "M is split into tiles"), (None, "name the dim")])
def test_only_a_whole_dim_is_scanned(dim, pattern):
    @wg.kernel(grid={M: 8})
    def wrong(x: wg.Memory[M, N]):
        wg.write(wg.cumsum(wg.read(x), dim=dim), x)

    with refused(pattern, "wg.cumsum"):
        wrong.compile(meta(4, 4), target="cpu")


def test_linear_attention(machine):
    q, k, v = (normal(1, 2, 150, width, dtype=torch.bfloat16) for width in (32, 32, 72))
    log_decay, state = -0.1 * torch.rand(1, 2, 150), normal(1, 2, 32, 72).bfloat16()
    log_decay[0, 1, 70] = -200  # so that the decay between two positions overflows when they are taken in reverse
    check(machine.device, linear_attention.chunked, _recurrent, q, k, v, log_decay, state)


def _recurrent(q, k, v, log_decay, state):
    return linear_attention.recurrent(q, k, v, log_decay.to(q.dtype), state)


def test_the_example_runs(capsys):
    linear_attention.main()
    assert "matches torch" in capsys.readouterr().out
