"""Work that a vote skips, and scales that wait for the exponential: both sides of each branch give the right result."""

import pytest
import torch
from support import assert_close, assert_equal, blank, guarded, normal, whole_numbers

import wavegen as wg
from benchmarks.everyday.kernels import w4a16

D, E, K, M, N, V = wg.dims("D E K M N V")
BF16, F16, F8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


@wg.kernel(grid={M: 4}, loop={V: 1024})
def pick(x: wg.Memory[M, V], labels: wg.Memory[M], out: wg.Memory[M], *, offset):
    label = wg.read(labels)

    @wg.iterate(V, init=0.0)
    def picked(so_far):
        return wg.sum(wg.where(wg.index(V) + offset == label, wg.read(x) + 1, 0.0), so_far, dim=V)

    wg.write(picked, out)


@pytest.mark.parametrize(
    "offset, rows, waves",
    [
        (0, 4, 1),
        *(pytest.param(*each, marks=pytest.mark.sweep) for each in [(2**32 - 300, 4, 1), (0, 1, 2), (9, 2, 2)]),
    ],
)
def test_a_label_counts_only_where_all_its_bits_match(machine, offset, rows, waves):
    x, places = whole_numbers(40, 2100, low=1, high=99), torch.full((40,), -100)
    places[:11] = torch.tensor([0, 1023, 1024, 2099, 2100, 3071, 3072, -1, 2**32 + 5, 7 - 2**32, 301])
    places[39] = 2049
    arguments = guarded(x), places + offset, (out := blank(40))
    kernel = pick.configure(grid={M: rows}, waves=waves)
    machine.run(kernel, *arguments, offset=offset)
    assert_equal(out, torch.where(torch.arange(2100) == places[:, None], x + 1, 0).sum(1))
    assert kernel.compile(*arguments, offset=offset, target="sm_90a").scheduled.count("= vote") == 1


quantised = wg.kernel(w4a16.__wrapped__, grid={M: 16, N: 64}, loop={K: 128})


def check_weights(machine, kernel, dtype, depth, columns):
    """Each row of x picks one weight, so the result holds the weights themselves."""
    rows, groups = 70, -(-depth // 128)
    q, scales = torch.randint(16, (rows, depth), dtype=torch.uint8), normal(rows, groups, dtype=dtype)
    zeros = whole_numbers(rows, groups, dtype=dtype, low=0, high=16)
    for row, zero in enumerate([7.5, 2**-20, -128, 255, 257, -3.25, 2**15, -0.0, 1000, 2**-9]):
        zeros[5 * row, row % groups], scales[5 * row, row % groups] = zero, 0.75
    q[:, columns[0]] = 0
    x, packed = torch.eye(depth, dtype=dtype)[columns], q[:, ::2] | q[:, 1::2] << 4
    arguments = x, packed, guarded(scales), guarded(zeros), blank(len(x), rows)
    machine.run(kernel, *arguments)
    zeros, scales = (each.repeat_interleave(128, 1)[:, :depth] for each in (zeros, scales))
    assert_equal(arguments[-1], ((q.to(dtype) - zeros) * scales)[:, columns].T.float())
    return kernel.compile(*arguments, target="sm_90a").scheduled


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.sweep)])
def test_any_zero_point_gives_the_plain_bits(machine, dtype):
    text = check_weights(machine, quantised, dtype, 1120, torch.arange(3, 1120, 35))
    assert text.count("= vote") == text.count("= hand_round") // 2 == 1 and "rotated" not in text


@pytest.mark.sweep
@pytest.mark.parametrize("depth", [128, 256, 512, 640, 1280])
def test_zero_points_in_a_rotated_loop(hopper, depth):
    kernel = quantised.configure(grid={M: 128, N: 128})
    assert "rotated" in check_weights(hopper, kernel, BF16, depth, torch.arange(1, depth, depth // 32))


@wg.kernel(grid={M: 128}, loop={N: 64})
def attention(q: wg.Memory[M, D], k: wg.Memory[N, D], v: wg.Memory[N, E], out: wg.Memory[M, E], scale: float):
    queries = wg.read(q)

    @wg.iterate(N, init=(-3e38, 0.0, 0.0), where=lambda: wg.index(N) <= wg.index(M))
    def state(peak, total, acc):
        s = wg.mma(queries, wg.read(k)) * scale
        new_peak = wg.max(s, peak, dim=N)
        p, shrink = wg.exp(s - new_peak), wg.exp(peak - new_peak)
        return new_peak, wg.sum(p, total * shrink, dim=N), wg.mma(p.to(v.dtype), wg.read(v), acc * shrink)

    wg.write(state[2] / state[1], out)


def test_any_scale_of_8_bit_scores(hopper):
    q, k = (whole_numbers(150, 64, low=-2, high=3) for _ in range(2))
    q[::7] *= 64  # rows whose peaks are too large for one FMA, beside others
    v, hidden = normal(150, 32, dtype=F16), torch.arange(150) > torch.arange(150)[:, None]
    for scale in (0.125, 0.3, -0.3, 0.0, 1e-20, 3e6, 1e20, -1e20):
        arguments = q.to(F8), k.to(F8), v, blank(150, 32), scale
        hopper.run(attention, *arguments)
        scores = (q @ k.T * scale).double().masked_fill(hidden, -torch.inf)
        assert_close(arguments[3], scores.softmax(1) @ v.double(), rtol=0, atol=3e-3, what=f"scale {scale}")
    text = attention.compile(*arguments, target="sm_90a").scheduled
    assert (text.count("= vote"), text.count("= rare_sub")) == (2, 0)
