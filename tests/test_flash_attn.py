"""`wavegen.flash_attn` without a cache, forward and backward."""

import inspect
from itertools import accumulate, pairwise

import pytest
import torch
from accuracy import check
from flash_support import Draw, integers, plain_sequence, seeds, slopes_of
from support import assert_equal, normal

import wavegen as wg
from wavegen import flash_attn
from wavegen.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache


def trained(function):
    """The output, the log-sum-exp and the gradients."""

    def both_passes(q, k, v, d_out):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out, lse = function(*leaves)[:2]
        return out.detach(), lse.detach(), *torch.autograd.grad(out, leaves, d_out)

    return both_passes


@seeds(15)
def test_batches(machine, seed):
    draw = Draw(seed)
    (heads, groups), dim, dtype = draw.heads(), draw.choice([32, 40, 64]), draw.dtype()
    queries, keys = draw.choice([(113, 203), (150, 150), (140, 47), (3, 600), (1, 9)])
    slopes, options = draw.options(2, heads, machine.device)

    def ours(q, k, v):
        return flash_attn_func(q, k, v, alibi_slopes=slopes, return_attn_probs=True, **options)

    def plain(*qkv):
        each = (plain_sequence(*one, slopes_of(slopes, b), **options) for b, one in enumerate(zip(*qkv)))
        return [torch.stack(parts) for parts in zip(*each)]

    shapes = (queries, heads), (keys, groups), (keys, groups), (queries, heads)
    results = check(machine.device, trained(ours), trained(plain), *(normal(2, *x, dim, dtype=dtype) for x in shapes))
    assert all(x.is_contiguous() for x in results)


@seeds(10)
def test_packed_sequences(machine, seed):
    draw = Draw(seed)
    (heads, groups), dim, dtype = draw.heads(), draw.choice([32, 40]), draw.dtype()
    offsets = [[0, *accumulate(draw.choice([0, 1, 30, 70, 131]) for _ in range(3)), 400] for _ in range(2)]
    slopes, options = draw.options(4, heads, machine.device)

    def ours(q, k, v):
        packing = *(integers(x, machine.device) for x in offsets), 400, 400
        return flash_attn_varlen_func(q, k, v, *packing, alibi_slopes=slopes, return_attn_probs=True, **options)

    def plain(q, k, v):
        spans = enumerate(zip(*map(pairwise, offsets)))
        each = [
            plain_sequence(q[a:b], k[c:d], v[c:d], slopes_of(slopes, n), **options) for n, ((a, b), (c, d)) in spans
        ]
        return torch.cat([out for out, _ in each]), torch.cat([lse for _, lse in each], 1)

    inputs = (normal(400, count, dim, dtype=dtype) for count in (heads, groups, groups, heads))
    check(machine.device, trained(ours), trained(plain), *inputs)


def test_stacked_operands_give_the_same(hardware):
    qkv, offsets = torch.randn(2, 20, 3, 2, 32, device=hardware.device), integers([0, 20, 40], hardware.device)
    options, (q, k, v), rows = (0.0, 0.3, True, torch.tensor([7, -1]), 5.0), qkv.unbind(2), qkv.flatten(0, 1)
    expected = torch.stack([plain_sequence(*one, None, 0.3, True, (7, -1), 5.0)[0] for one in zip(q, k, v)])
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, *options),
        flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *options),
        flash_attn.flash_attn_varlen_qkvpacked_func(rows, offsets, offsets.diff().max(), *options),
        flash_attn.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], offsets, offsets, 20, 20, *options),
    ):
        torch.testing.assert_close(out.view(2, 20, 2, 32), expected)


def test_the_order_of_arguments():
    options = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    packing = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    expected = {
        "func": f"q k v {options}",
        "kvpacked_func": f"q kv {options}",
        "qkvpacked_func": f"qkv {options}",
        "varlen_func": f"q k v {packing} {options} block_table",
        "varlen_kvpacked_func": f"q kv {packing} {options}",
        "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {options}",
        "with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
        " block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits"
        " return_softmax_lse",
    }
    found = {name: " ".join(inspect.signature(getattr(flash_attn, name)).parameters) for name in flash_attn.__all__}
    assert found == {f"flash_attn_{name}": names for name, names in expected.items()}


X, ONE, TURNS = torch.zeros(1, 8, 2, 32), integers([1]), torch.zeros(8, 16)
NEW = {"k": X[:, :1], "v": X[:, :1], "cache_seqlens": ONE}


@pytest.mark.parametrize(
    "function, change, message",
    [
        (flash_attn_func, {"window_size": (None, 0)}, "window_size must be two ints"),
        (flash_attn_func, {"dropout_p": 1.5}, "dropout_p must be from 0 to 1"),
        (flash_attn_with_kvcache, NEW | {"cache_seqlens": 8}, "cache_seqlens is 8, but must be from 0 to 7"),
        (flash_attn_func, {"alibi_slopes": torch.ones(3)}, r"alibi_slopes has shape \(3,\)"),
        (flash_attn_func, {"alibi_slopes": torch.ones(2).half()}, "alibi_slopes is torch.float16"),
        (flash_attn_func, {"alibi_slopes": torch.ones(2, requires_grad=True)}, "alibi_slopes requires grad"),
        (flash_attn_func, {"softmax_scale": "1"}, "softmax_scale must be a Python number"),
        (flash_attn_with_kvcache, {"k": X}, "cache_seqlens, so that must be given"),
        (flash_attn_with_kvcache, NEW | {"v": None}, "v must be a torch tensor"),
        (flash_attn_with_kvcache, NEW | {"v": X[:, :2]}, r"v has shape \(1, 2, 2, 32\), but must be \[1, 1, 2, 32\]"),
        (flash_attn_with_kvcache, NEW | {"rotary_cos": TURNS}, "rotary_sin must be a torch tensor"),
        (flash_attn_with_kvcache, NEW | {"rotary_cos": TURNS, "rotary_sin": TURNS[1:]}, "must both be"),
        (flash_attn_with_kvcache, {"rotary_cos": TURNS, "rotary_sin": TURNS}, "only with new keys"),
        (flash_attn_with_kvcache, {"cache_seqlens": ONE.long()}, "cache_seqlens is torch.int64"),
        (flash_attn_with_kvcache, {"cache_leftpad": ONE[None]}, r"cache_leftpad has shape \(1, 1\)"),
        (flash_attn_with_kvcache, {"cache_batch_idx": ONE, "block_table": ONE[None]}, "cache_batch_idx is not"),
        (flash_attn_with_kvcache, {"num_splits": -1}, "num_splits must be"),
        (flash_attn_with_kvcache, NEW | dict.fromkeys("kv", X.repeat(1, 2, 1, 1)), "16 new keys, but .* holds 8"),
        (flash_attn_with_kvcache, NEW | {"rotary_cos": TURNS[:0], "rotary_sin": TURNS[:0]}, "rotary_cos has 0 rows"),
        (flash_attn_func, {"softmax_scale": torch.ones((), requires_grad=True)}, "must be a Python number"),
    ],
)
def test_refusals(function, change, message):
    cache = torch.zeros(2, *X.shape)
    with pytest.raises(wg.Error, match=message):
        function(X + 1, *cache, **change)
    assert_equal(cache, 0)


def test_fp8_keys_get_no_gradient():
    k, offsets = X.to(torch.float8_e4m3fn).requires_grad_(), integers([0, 8])
    with pytest.raises(wg.Error, match="k is fp8"):
        flash_attn_func(X, k, k)
    with pytest.raises(wg.Error, match="k is fp8"):
        flash_attn_varlen_func(X[0], k[0], k[0], offsets, offsets, 8, 8)


def test_a_refusal_names_the_operands_and_their_axes():
    with pytest.raises(wg.Error, match=r"v \(batch 1, heads 2, length 5, dim 32\) must agree"):
        flash_attn_func(X, X, X[:, :5])
    with pytest.raises(wg.Error, match="k_cache is torch.float16, but q is"):
        flash_attn_with_kvcache(X, X.half(), X.half(), **NEW)


def test_other_layouts_are_refused():
    offsets = integers([0, 8])
    with pytest.raises(wg.Error, match=r"k must be \[batch, length, heads, dim\]"):
        flash_attn_func(X, X[0], X)
    with pytest.raises(wg.Error, match=r"qkv must be \[total, 3, heads, dim\]"):
        flash_attn.flash_attn_varlen_qkvpacked_func(X, offsets, 8)
    with pytest.raises(wg.Error, match="dropout_p is not supported with a block_table"):
        flash_attn_varlen_func(X[0], X, X, offsets, offsets, 8, 8, 0.1, block_table=ONE[None])
