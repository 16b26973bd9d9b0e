"""Every attention and its gradients, where scores are so large that their last bit decides a weight.

The reference computes in f32 whatever the inputs are, which is a far stricter bound than plain torch in 16 bits.
"""

from functools import partial

import pytest
import torch
from accuracy import check, placed
from attention_support import BF16, by_tiles, check_gradients, on, operands, plain_attention, spread
from support import assert_close, assert_equal
from sweeps import sweeps

import wavegen as wg
from examples.context_parallel import merged
from wavegen.functional import attention, attention_varlen, prepare_dynamic_mask, topk_attention

pytestmark = pytest.mark.thinned

QUERIES, KEYS = 70, 200


def large(scale, queries=QUERIES, keys=KEYS, depth=32, dtype=BF16, **sizes):
    q, k, v = operands(queries, keys, depth, dtype=torch.float32, **sizes)
    return [x.to(dtype) for x in (q * scale, k * scale, v)]


def both_passes(function, through, *inputs):
    """The output or the log-sum-exp, and the gradients from it."""
    *leaves, upstream = inputs
    leaves = [x.detach().requires_grad_() for x in leaves]
    result = function(*leaves)[through]
    upstream = upstream[..., 0].to(result.dtype) if through else upstream
    return result.detach(), *torch.autograd.grad(result, leaves, upstream, materialize_grads=True)


def in_f32(function, *inputs):
    out, lse = function(*(x.to(torch.promote_types(x.dtype, torch.float32)) for x in inputs))
    return out.to(inputs[0].dtype), lse


def check_large(device, ours, plain, *inputs, through=(0, 1), d_out=None):
    q, _, v, *_ = inputs
    d_out = torch.randn(*q.shape[:3], v.shape[3]).to(q.dtype) if d_out is None else d_out
    for each in through:
        functions = partial(both_passes, ours, each), partial(both_passes, partial(in_f32, plain), each)
        # The log-sum-exp is as good as its score, whose own rounding depends on the order of a sum.
        functions = [lambda *x, f=f, skipped=each: f(*x)[skipped:] for f in functions]
        assert all(x.isfinite().all() for x in check(device, *functions, *inputs, d_out))


def check_attention(device, q, k, v, *bias, mask=None, through=(0, 1), d_out=None, **options):
    def calling(function):
        return lambda q, k, v, *bias: function(q, k, v, placed(mask, device), *bias, return_lse=True, **options)

    check_large(device, calling(attention), calling(plain_attention), q, k, v, *bias, through=through, d_out=d_out)


def test_scores_up_to_the_end_of_f32(machine):
    for scale in (1e3, 1e5, 1e17):
        check_attention(machine.device, *large(scale), causal=True, through=(0, 1) if scale == 1e3 else (0,))


@pytest.mark.parametrize("dtype", [BF16, *sweeps(torch.float32, torch.float16)], ids=str)
def test_as_accurate_as_torchs_fused_attention(dtype):
    """Also where a few keys still share a row's weight."""
    ours, fused = (
        partial(both_passes, lambda *x, f=f: [f(*x)], 0)
        for f in (attention, torch.nn.functional.scaled_dot_product_attention)
    )
    for scale in (10, 30, 1e3, 1e4):
        inputs = large(scale, 256, 256, 64, dtype, heads=4)
        check("cpu", ours, fused, *inputs, torch.randn_like(inputs[2]))


@pytest.mark.sweep
def test_gradients_from_the_output_and_the_log_sum_exp_together():
    """In f32, where the second must not be rounded to the size of what cancels in the first."""
    check_gradients("cpu", *large(1e5, dtype=torch.float32))


@on("cpu", "sm_90a")
def test_equal_keys_share_a_row(machine):
    """`log 2` is far below the last bit of such a log-sum-exp. Small whole numbers keep all other sums exact."""
    q, k, v = large(1e5, keys=KEYS // 2)
    v, d_out = (torch.randint(-2, 3, (1, 1, length, 32)).to(BF16) for length in (KEYS, QUERIES))
    check_attention(machine.device, q, torch.cat([k, k], 2), v, d_out=d_out, causal=True, through=(0,))


@on("sm_90a", "sm_80")
def test_a_large_row_changes_no_bit_of_the_others(machine):
    """It sends its wave, and its head's backward pass, down the branches that subtract peaks."""
    inputs = [placed(x, machine.device) for x in (*large(1), torch.randn(1, 1, QUERIES, 32).to(BF16))]
    inputs[3][:, :, 5] = 0
    run = partial(both_passes, partial(attention, causal=True, return_lse=True), 0)
    before = run(*inputs)
    inputs[0][:, :, 5] *= 1e6
    after = run(*inputs)
    after[0][:, :, 5] = before[0][:, :, 5]
    for ours, expected in zip(after, before):
        assert_equal(ours.cpu(), expected.cpu())


def test_ordinary_scores_subtract_no_peak():
    def subtractions(scale):
        with wg.simulate("sm_90a") as simulation:
            q, k, v = large(scale)
            both_passes(partial(attention, causal=True, return_lse=True), 0, q, k, v, q)
        return simulation.counts["sub"]

    assert subtractions(1) == subtractions(5) < subtractions(1e3)


OPTIONS = {
    "negative scale": {"scale": -0.3},
    "huge cap": {"softcap": 1e12},
    "window": {"window": (40, 3)},
    "huge scale": {"scale": 3e6},
}


@pytest.mark.sweep
@spread("options", OPTIONS, ["cpu", "cpu", "sm_80", "sm_90a"])
def test_options(machine, options):
    check_attention(machine.device, *large(1e5, heads=2, kv_heads=1), through=(0,), **OPTIONS[options])


@pytest.mark.sweep
@on("cpu", "sm_90a")
def test_masks_and_biases(machine):
    mask, bias = by_tiles(QUERIES, KEYS, side=16), torch.randn(QUERIES, KEYS)
    check_attention(machine.device, *large(1e5), mask=mask, through=(0,))
    for scale, size in ((1e5, 1), (1e5, 1e10), (1, 1e30)):
        check_attention(machine.device, *large(scale), bias * size, mask=mask, through=(0,))


@on("sm_90a")
def test_a_forward_pass_by_the_decoding_kernels(machine):
    """They use other matrix instructions than the backward pass, and merge parts."""
    check_attention(machine.device, *large(1e5, 3, 600, 64, heads=2, kv_heads=1), through=(0,))


@pytest.mark.sweep
@on("cpu", "sm_90a")
def test_packed_sequences(machine):
    rows, keys = (placed(torch.tensor(x, dtype=torch.int32), machine.device) for x in ([0, 30, 70], [0, 90, 200]))
    mask = placed((torch.arange(QUERIES)[:, None] < 30) == (torch.arange(KEYS) < 90), machine.device)

    def packed(*inputs):
        out, lse = attention_varlen(*(x[0].transpose(0, 1) for x in inputs), rows, keys, 40, 110, return_lse=True)
        return out.transpose(0, 1)[None], lse[None]

    plain = partial(plain_attention, mask=mask, return_lse=True)
    check_large(machine.device, packed, plain, *large(1e5, heads=2, kv_heads=1))


@pytest.mark.sweep
@on("cpu", "sm_90a")
def test_the_most_important_keys(machine):
    importance, allowed = torch.randn(1, 1, KEYS), torch.ones(QUERIES, KEYS, dtype=torch.bool).tril(KEYS - QUERIES)
    mask = placed(prepare_dynamic_mask(importance, 50, allowed)[0], machine.device)

    def plain(q, k, v, importance):
        return plain_attention(q, k, v, mask, importance[:, :, None], return_lse=True)

    def gathered(*inputs):
        return [topk_attention(*inputs, 50, causal=True)]

    def masked(q, k, v, importance):
        return [attention(q, k, v, *prepare_dynamic_mask(importance, 50, allowed.to(q.device)))]

    for ours in (gathered,) if machine.simulated else (gathered, masked):
        check_large(machine.device, ours, plain, *large(1e5), importance, through=(0,))


def test_parts_merged_by_their_log_sum_exps():
    def in_two_parts(q, k, v):
        first, second = (attention(q, *part, return_lse=True) for part in zip(k.chunk(2, 2), v.chunk(2, 2)))
        return merged(*first, *second)

    for scale in (1e3, 1e5):
        inputs = large(scale, dtype=torch.float32)
        check_large("cpu", in_two_parts, partial(plain_attention, return_lse=True), *inputs, through=(0,))


def test_a_scaled_score_is_rounded_before_its_peak_comes_off(machine):
    M, N = wg.dims("M N")

    @wg.kernel(grid={M: 8})
    def weights(x: wg.Memory[M, N], out: wg.Memory[M, N], scale: float):
        s = wg.read(x) * scale
        wg.write(wg.exp(s - wg.max(s, dim=N)), out)

    x, out = torch.randn(8, 64) * 1e12, torch.empty(8, 64)
    machine.run(weights, x, out, 0.3)
    assert_close(out, (x == x.amax(1, keepdim=True)).double(), 0, 0)


def test_a_scalar_chooses_which_tile_is_read(machine):
    M, N = wg.dims("M N")

    @wg.kernel(grid={M: 32})
    def choose(x: wg.Memory[M, N], y: wg.Memory[M, N], out: wg.Memory[M, N], which: int):
        shared = wg.read(x) + 1
        inner = wg.where(which > 1, wg.read(y) * 2, shared)
        wg.write(wg.where(which > 0, inner - shared * 3, 7.0) + shared, out)

    x, y = torch.randint(-9, 9, (2, 50, 64)).float()
    for which, expected in enumerate([x + 8, -(x + 1), 2 * y - 2 * (x + 1)]):
        machine.run(choose, x, y, out := torch.empty(50, 64), which)
        assert_equal(out, expected)
