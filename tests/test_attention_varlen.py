"""Attention on packed sequences, forward and backward."""

import itertools
from functools import partial

import pytest
import torch
from accuracy import assert_replays, check, on_gpu, placed
from attention_support import BF16, on, plain_attention, spread
from support import assert_equal, guarded, normal

import wavegen as wg
from wavegen.functional import attention_varlen

pytestmark = pytest.mark.thinned


def offsets_of(lengths, first=0):
    return guarded(torch.tensor([*itertools.accumulate(lengths, initial=first)], dtype=torch.int32))


def packed(queries, keys, depth=32, width=None, heads=2, kv_heads=1, dtype=BF16, make=normal):
    shapes = (queries, heads, depth), (keys, kv_heads, depth), (keys, kv_heads, width or depth)
    return [make(*shape, dtype=dtype) for shape in shapes]


def plain_varlen(q, k, v, cu_q, cu_k, *_, return_lse, **options):
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    lse = q.new_full((q.shape[1], len(q)), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    for rows, keys in zip(*(itertools.starmap(slice, itertools.pairwise(cu.tolist())) for cu in (cu_q, cu_k))):
        one = (x.transpose(0, 1)[None] for x in (q[rows], k[keys], v[keys]))
        own_out, own_lse = plain_attention(*one, return_lse=True, **options)
        out[rows], lse[:, rows] = own_out[0].transpose(0, 1), own_lse[0]
    return out, lse


def both_passes(function, offsets, wanted, q, k, v, d_out, d_lse, **options):
    leaves = [x.detach().requires_grad_(name in wanted) for name, x in zip("qkv", (q, k, v))]
    out, lse = function(*leaves, *offsets, return_lse=True, **options)
    used = 1 + lse.requires_grad
    leaves = [x for x in leaves if x.requires_grad]
    gradients = torch.autograd.grad((out, lse)[:used], leaves, (d_out, d_lse)[:used], materialize_grads=True)
    return out.detach(), lse.detach(), *gradients


def upstream_for(q, v):
    return q.new_empty(*q.shape[:2], v.shape[2]).normal_(), torch.randn(q.shape[1], len(q), device=q.device)


def check_varlen(device, q, k, v, cu_q, cu_k, longest=100, wanted="qkv", **options):
    offsets = placed(cu_q, device), placed(cu_k, device), longest, longest
    ours, plain = (partial(both_passes, function, offsets, wanted) for function in (attention_varlen, plain_varlen))
    return check(device, ours, plain, q, k, v, *upstream_for(q, v), **options)


@pytest.mark.sweep
def test_causal_sequences_that_start_anywhere(machine):
    # Rows before the first offset and after the last, empty sides, and more queries than keys.
    cu_q, cu_k = offsets_of([150, 0, 7, 40, 3, 53], first=3), offsets_of([150, 9, 0, 12, 70, 30])
    check_varlen(machine.device, *packed(262, 280), cu_q, cu_k, causal=True)


@pytest.mark.sweep
def test_large_scores_in_f32():
    q, k, v = packed(70, 200, dtype=torch.float32)
    check_varlen("cpu", q * 1e5, k * 1e5, v, offsets_of([30, 40]), offsets_of([90, 110]))


@on("sm_90a")
def test_empty_sequences_and_padding(machine):
    check_varlen(machine.device, *packed(2, 8), offsets_of([1, 0, 1]), offsets_of([3, 0, 5]), causal=True)
    out, _, *gradients = check_varlen(machine.device, *packed(10, 10), offsets_of([8]), offsets_of([8]), causal=True)
    assert not any(x[8:].any() for x in (out, *gradients))


@on("sm_90a", "sm_80")
def test_what_lies_outside_a_sequence_does_not_reach_it(machine):
    """All of the padding and of the middle sequence is NaN, in the upstream gradients too."""
    q, k, v = packed(90, 100, heads=1)
    (d_out, d_lse), cu_q, cu_k = upstream_for(q, v), offsets_of([30, 9, 40], first=5), offsets_of([20, 7, 60], first=3)
    offsets = placed(cu_q, machine.device), placed(cu_k, machine.device), 60, 60

    def by_rows():
        inputs = (placed(x, machine.device) for x in (q, k, v, d_out, d_lse))
        out, lse, *gradients = both_passes(attention_varlen, offsets, "qkv", *inputs, causal=True)
        return [x.cpu() for x in (out, lse.T, *gradients)]

    clean = by_rows()
    for cu, tensors in ((cu_q, (q, d_out, d_lse.T)), (cu_k, (k, v))):
        for x in tensors:
            x[: cu[0]] = x[cu[1] : cu[2]] = x[cu[3] :] = torch.nan
    for cu, ours, expected in zip([cu_q] * 3 + [cu_k] * 2, by_rows(), clean):
        for rows in (slice(cu[1]), slice(cu[2], None)):
            assert_equal(ours[rows], expected[rows])
        assert not expected.isnan().any()


OPTIONS = {"plain": {"scale": -0.3}, "window": {"window": (20, 5), "softcap": 2.0}}


@spread("name", OPTIONS, ("gfx942", "sm_90a"))
def test_options(machine, name):
    inputs = packed(140, 150, 40, 24, heads=2, kv_heads=2, dtype=torch.float16)
    check_varlen(machine.device, *inputs, offsets_of([90, 50]), offsets_of([30, 120]), longest=0, **OPTIONS[name])


@on("sm_80")
def test_wide_heads_and_one_gradient(machine):
    check_varlen(machine.device, *packed(40, 40, 144), offsets_of([30, 10]), offsets_of([5, 35]), 40, wanted="v")


@pytest.mark.sweep
@on("sm_90a")
def test_empty_packs(machine):
    for queries, keys in ((0, 5), (5, 0)):
        check_varlen(machine.device, *packed(queries, keys), offsets_of([queries]), offsets_of([keys]), causal=True)
    out = attention_varlen(*(placed(x, machine.device) for x in (*packed(5, 5), offsets_of([]), offsets_of([]))), 0, 0)
    assert_equal(out.cpu(), 0)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"q": torch.empty(1, 8, 2, 32, dtype=BF16)}, r"q must be \[total, heads, dim\]"),
        ({"v": torch.empty(7, 1, 32, dtype=BF16)}, "must agree in total and heads"),
        ({"cu_seqlens_q": torch.tensor([0, 8])}, "cu_seqlens_q is torch.int64"),
        ({"cu_seqlens_k": offsets_of([4, 4])}, r"must both be \[sequences \+ 1\]"),
        ({"cu_seqlens_k": offsets_of([8]).to("meta")}, "cu_seqlens_k is on meta"),
        ({"max_seqlen_k": torch.tensor(8)}, "max_seqlen_k must be a Python int"),
        ({"window": (-1, 0)}, "window must be"),
    ],
)
def test_refusals(change, message):
    arguments = dict(zip("qkv", packed(8, 8)), cu_seqlens_q=offsets_of([8]), cu_seqlens_k=offsets_of([8]))
    with pytest.raises(wg.Error, match=message):
        attention_varlen(**arguments | {"max_seqlen_q": 8, "max_seqlen_k": 8} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("depth, causal", [(64, True), (128, True), (128, False), (256, True)])
def test_long_sequences(depth, causal):
    lengths = [1, 2500, 0, 128, 1023, 640, *[17] * 40]
    inputs = packed(sum(lengths) + 50, sum(lengths) + 9, depth, heads=8, kv_heads=2, make=on_gpu)
    check_varlen("cuda", *inputs, offsets_of(lengths), offsets_of(lengths), longest=2500, causal=causal)


@pytest.mark.gpu
def test_a_captured_call_replays():
    offsets = offsets_of([100, 200]).cuda()
    assert_replays(lambda *x: attention_varlen(*x, offsets, offsets, 200, 200), *packed(300, 300, make=on_gpu))
