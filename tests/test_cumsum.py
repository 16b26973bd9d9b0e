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


@wg.kernel(grid={M: 64})
def decayed(x: wg.Memory[M, N], decay: wg.Memory[M, N], out: wg.Memory[M, N], *, reverse):
    wg.write(wg.cumsum(wg.read(x), dim=N, decay=wg.read(decay), reverse=reverse), out)


def recurrence(x, decay, reverse):
    if reverse:
        return recurrence(x.flip(1), decay.flip(1), False).flip(1)
    y = x.double().numpy().copy()
    for at in range(1, x.shape[1]):
        y[:, at] += decay[:, at].numpy() * y[:, at - 1]
    return torch.from_numpy(y)


@pytest.mark.thinned
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rows, length", [(64, 128), (1, 4096), (2, 700)])
def test_decays_in_both_directions(machine, rows, length, reverse):
    x, decay, out = whole_numbers(rows + 1, length), torch.randn(rows + 1, length).sign(), blank(rows + 1, length)
    decay[0, length // 3], decay[:, -1 if reverse else 0] = 0, torch.nan  # the first has nothing to scale
    machine.run(decayed.configure(grid={M: rows}), x, decay, out, reverse=reverse)
    assert_equal(out, recurrence(x, decay, reverse))


@pytest.mark.thinned
def test_groups_are_scanned_under_a_condition_on_their_elements(machine):
    @wg.kernel(grid={M: 4})
    def by_groups(x: wg.Memory[M, N / 4], valid: wg.Memory[M, N], rate: wg.Memory[M], out: wg.Memory[M, N]):
        @wg.when(wg.read(valid))
        def _():
            wg.write(wg.cumsum(wg.read(x), dim=N / 4, decay=wg.read(rate), reverse=True), out)

    x, valid, rate, out = whole_numbers(5, 10), torch.rand(5, 38) < 0.3, torch.tensor([1, -1, 2, 0, 1.0]), blank(5, 38)
    machine.run(by_groups, x, valid, rate, out)
    counts = torch.nn.functional.pad(valid, (0, 2)).view(5, 10, 4).any(2)
    expected = recurrence(x.where(counts, 0), rate[:, None].where(counts, 1), True)
    assert_equal(out, expected.repeat_interleave(4, 1)[:, :38].where(valid, torch.nan))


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
