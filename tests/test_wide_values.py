"""Results too wide for one warpgroup: a leader computes the scores for all, and no tile is loaded or padded in vain."""

import pytest
import torch
from support import assert_close, assert_equal, blank, meta, normal, whole_numbers

import wavegen as wg

B, D, E, M, N, R = wg.dims("B D E M N R")
F16 = torch.float16


@pytest.fixture
def hopper(machine):
    if machine.name not in ("sm_90a", "gpu"):
        pytest.skip("only Hopper has warpgroups")
    return machine


def small(*shape, dtype=F16):
    return whole_numbers(*shape, dtype=dtype, low=-1, high=2)


@wg.kernel(grid={B: 1, M: 64}, loop={N: 64})
def latent_attention(q: wg.Memory[B, M, D], cache: wg.Memory[B, N, D], lengths: wg.Memory[B], out: wg.Memory[B, M, E]):
    queries, length = wg.read(q), wg.read(lengths)

    @wg.iterate(N, init=(-1e30, 0.0, 0.0), where=lambda: wg.index(N) < length)
    def state(peak, total, acc):
        s = wg.mma(queries, wg.read(cache)) * 0.125
        new_peak = wg.max(s, peak, dim=N)
        p, shrink = wg.exp(s - new_peak), wg.exp(peak - new_peak)
        values = wg.read(cache, at={D: wg.index(E)})
        return new_peak, wg.sum(p, total * shrink, dim=N), wg.mma(p.to(q.dtype), values, acc * shrink)

    wg.write(state[2] / wg.maximum(state[1], 1e-30), out)


def check_latent_attention(machine, depth, width, lengths):
    q, cache = (normal(len(lengths), rows, depth, dtype=F16) for rows in (64, max(lengths)))
    expected = []
    for queries, keys, length in zip(q.double(), cache.double(), lengths):
        values = torch.nn.functional.pad(keys[:length], (0, width - depth))
        expected.append((queries @ keys[:length].T / 8).softmax(1) @ values)
    for rows, length in zip(cache, lengths):
        rows[length:] = torch.nan
    machine.run(latent_attention, q, cache, torch.tensor(lengths).int(), out := blank(len(lengths), 64, width))
    assert_close(out, torch.stack(expected), rtol=0, atol=3e-3)
    return q, cache, torch.tensor(lengths).int(), out


def test_latent_attention(hopper):
    arguments = check_latent_attention(hopper, 576, 512, [0, 5, 200])
    text = latent_attention.compile(*arguments, target="sm_90a").scheduled
    assert (text.count("barrier ends_rings=True"), text.count("staged_write %")) == (1, 1)


@pytest.mark.parametrize("depth, width", [(128, 64), (104, 40), (104, 128)])
def test_values_that_are_the_start_of_the_keys(machine, depth, width):
    check_latent_attention(machine, depth, width, [70])


@wg.kernel(grid={M: 64}, loop={N: 32})
def clipped(
    q: wg.Memory[M, D], k: wg.Memory[N, D], v: wg.Memory[N, E], bias: wg.Memory[N], out: wg.Memory[M, E],
    peaks: wg.Memory[M], *, twice: bool = False,
):  # fmt: skip
    """Attention without a softmax, so that its results are exact. Its second sum has a left operand of its own."""
    queries = wg.read(q)

    @wg.iterate(N, init=(-99.0, 0.0, 0.0), where=lambda: wg.index(N) <= wg.index(M) + 40)
    def state(peak, first, second):
        s, values = wg.mma(queries, wg.read(k)) + wg.read(bias), wg.read(v)
        first = wg.mma(wg.minimum(wg.maximum(s, -2.0), 2.0).to(v.dtype), values, first)
        second = wg.mma(wg.where(s > 0, 1.0, 0.0).to(v.dtype), values, second) if twice else second
        return wg.max(s, peak, dim=N), first, second

    wg.write(state[1] + state[2] + state[0], out)
    wg.write(state[0], peaks)


def check_clipped(machine, kernel, q, k, v, twice=False):
    bias, out, peaks = small(len(k), dtype=torch.float32), blank(len(q), v.shape[1]), blank(len(q))
    machine.run(kernel, q, k, v, bias, out, peaks, twice=twice)
    s, seen = q.double() @ k.double().T + bias, torch.arange(len(k)) <= torch.arange(len(q))[:, None] + 40
    weights, peak = (s.clamp(-2, 2) + twice * (s > 0)) * seen, s.where(seen, -99).amax(1)
    assert_equal(peaks, peak)
    assert_equal(out, weights @ v.double() + peak[:, None])


def has_leader(kernel, width, dtype=F16, depth=32, **constants):
    q, values = meta(256, depth, dtype=dtype), meta(width, 256, dtype=dtype).T
    compiled = kernel.compile(q, q, values, meta(256), meta(256, width), meta(256), target="sm_90a", **constants)
    return "receive" in compiled.scheduled


@pytest.mark.parametrize(
    "width, options",
    [
        (320, {}),
        (128, {"waves": 8, "stages": 1}),
        (128, {"waves": 8, "pipeline": False, "persistent": False}),
        (192, {"waves": 12, "lane_sums": False}),
        (128, {"waves": 16, "cluster": 1, "stages": 2}),
    ],
    ids=str,
)
def test_followers_get_every_step_and_the_last_peak(hopper, width, options):
    kernel = clipped.configure(**options)
    assert has_leader(kernel, width)
    for rows, keys in ((64, 20), (300, 150)):
        check_clipped(hopper, kernel, small(rows, 32), small(keys, 32), small(keys, width))


def test_two_left_operands(hopper):
    kernel = clipped.configure(waves=8)
    assert has_leader(kernel, 128, twice=True)
    check_clipped(hopper, kernel, small(100, 32), small(150, 32), small(150, 128), twice=True)


def test_left_operands_of_eight_bits(hopper):
    kernel, fp8 = clipped.configure(waves=8), torch.float8_e4m3fn
    assert has_leader(kernel, 128, fp8)
    q, k, v = (small(*shape).to(fp8) for shape in ((100, 32), (144, 32), (128, 144)))
    check_clipped(hopper, kernel, q, k, v.T)


def test_without_a_producer_the_warpgroups_split_the_scores(hopper):
    assert not has_leader(clipped, 320, depth=33)
    check_clipped(hopper, clipped, small(64, 33), small(70, 33), small(70, 320))


def test_turns_switch_the_leader_off(hopper):
    kernel = clipped.configure(turns=False)
    assert not has_leader(kernel, 320)
    check_clipped(hopper, kernel, small(64, 32), small(70, 32), small(70, 320))


def test_a_result_of_nine_panels(hopper):
    check_clipped(hopper, clipped, small(64, 32), small(70, 32), small(70, 576))


@wg.kernel(grid={M: 64}, loop={N: 64})
def chained(
    q: wg.Memory[M, D], q_more: wg.Memory[M, R], k: wg.Memory[N, D], k_more: wg.Memory[N, R], out: wg.Memory[M, D]
):
    queries, more = wg.read(q), wg.read(q_more)

    @wg.iterate(N, init=0.0)
    def total(acc):
        keys = wg.read(k)
        s = wg.mma(queries, keys, wg.mma(more, wg.read(k_more))) * 0.5
        return wg.mma(wg.maximum(s, -2.0).to(k.dtype), keys, acc, dim=N)

    wg.write(total, out)


def test_chained_scores_with_two_stages(hopper):
    kernel = chained.configure(waves=8, stages=2)
    wide, narrow = meta(256, 128, dtype=F16), meta(256, 32, dtype=F16)
    schedule = kernel.compile(wide, narrow, wide, narrow, meta(256, 128), target="sm_90a").schedule
    assert schedule.turns
    for rows, keys in ((64, 0), (64, 50), (300, 330)):
        q, q_more, k, k_more = small(rows, 128), small(rows, 32), small(keys, 128), small(keys, 32)
        hopper.run(kernel, q, q_more, k, k_more, out := blank(rows, 128))
        s = (q.double() @ k.double().T + q_more.double() @ k_more.double().T) / 2
        assert_equal(out, s.clamp(min=-2) @ k.double())


def test_a_wide_result_under_a_block_mask(hopper):
    @wg.kernel(grid={M: 64}, loop={N: 64})
    def chained(q: wg.Memory[M, D], k: wg.Memory[N, D], v: wg.Memory[N, E], mask: wg.Memory[N], out: wg.Memory[M, E]):
        queries = wg.read(q)

        @wg.iterate(N, init=0.0, where=lambda: wg.read(mask))
        def total(acc):
            return wg.mma(wg.mma(queries, wg.read(k)).to(v.dtype), wg.read(v), acc)

        wg.write(total, out)

    q, k, v, mask = small(64, 32), small(200, 32), small(200, 512), torch.arange(200) % 150 < 40
    hopper.run(chained, q, k, v, wg.BlockMask(mask), out := blank(64, 512))
    assert_equal(out, (q.double() @ k.double().T * mask) @ v.double())
