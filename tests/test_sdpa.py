"""`scaled_dot_product_attention` against torch's own."""

import pytest
import torch
from accuracy import check
from flash_support import Draw, seeds
from support import normal
from torch.nn.attention import SDPBackend, sdpa_kernel

import wavegen as wg
from wavegen.functional import scaled_dot_product_attention


def torchs(q, k, v, mask=None, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)


def trained(function, keep=None):
    def both_passes(q, k, v, bias, **options):
        leaves = [x.detach().requires_grad_() for x in (q, k, v, bias) if x is not None]
        out = function(*leaves[:3], keep if bias is None else leaves[3], **options)
        d_out = torch.arange(out.numel(), device=out.device).remainder(7).sub(3).div(4).view(out.shape).to(out.dtype)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out)

    return both_passes


def check_sdpa(device, q, k, v, mask=None, **options):
    keep, bias = (mask.to(device), None) if mask is not None and mask.dtype == torch.bool else (None, mask)
    ours, plain = (trained(function, keep) for function in (scaled_dot_product_attention, torchs))
    return check(device, ours, plain, q, k, v, bias, **options)


LEADING = {  # of query, key and value
    "none": ((), (), ()),
    "one": ((3,), (3,), (3,)),
    "three": ((2, 3, 2), (2, 3, 2), (2, 3, 2)),
    "shared keys": ((2, 3, 2), (3, 1), ()),
    "shared queries": ((1,), (2, 4), (2, 4)),
    "grouped": ((2, 4), (2, 2), (2, 2)),
    "grouped unequally": ((1, 12), (1, 2), (1, 3)),
}


def test_any_leading_dims_in_the_forward_pass():
    for name, leading in LEADING.items():
        q, k, v = (torch.randn(*x, length, 16) for x, length in zip(leading, (5, 9, 9)))
        options = {"is_causal": True, "enable_gqa": "grouped" in name}
        if "shared" not in name:  # a stride of 0 compiles another kernel
            torch.testing.assert_close(scaled_dot_product_attention(q, k, v, **options), torchs(q, k, v, **options))


@pytest.mark.sweep
@pytest.mark.parametrize("name", LEADING)
@pytest.mark.parametrize("queries, keys", [(9, 5), (5, 9)])
def test_leading_dims_and_the_causal_alignment(name, queries, keys):
    shapes = zip(LEADING[name], (queries, keys, keys))
    check_sdpa("cpu", *(normal(*x, n, 16) for x, n in shapes), is_causal=True, enable_gqa="grouped" in name)


@seeds(30)
def test_masks_that_broadcast_along_any_dim(machine, seed):
    draw = Draw(seed)
    leading, dtype = draw.choice([(), (2,), (2, 2), (2, 2), (2, 2, 2)]), draw.choice([draw.dtype(), torch.float32])
    full = (*leading, *draw.choice([(70, 90), (33, 20), (2, 600)]))
    shape = [draw.choice([1, size]) for size in full[draw.randint(0, len(leading)) :]]
    mask = torch.rand(shape) < 0.7 if seed % 2 else torch.randn(shape).to(dtype)
    q, k, v = (normal(*leading, length, 32, dtype=dtype) for length in (full[-2], full[-1], full[-1]))
    check_sdpa(machine.device, q, k, v, mask, scale=draw.choice([None, 0.3]))


@seeds(5)
def test_few_causal_queries_see_the_first_keys(machine, seed):
    q, k, v = (normal(1, 2, length, 32, dtype=torch.bfloat16) for length in (1 + seed % 2 * 3, 600, 600))
    check_sdpa(machine.device, q, k, v, is_causal=True)


@pytest.mark.sweep
def test_causal_biases_and_the_outputs_layout():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k, v = (torch.randn(2, length, 3, 16).transpose(1, 2) for length in (5, 9, 9))
    for bias, diagonal in ((causal_lower_right, 4), (causal_upper_left, 0)):
        out = scaled_dot_product_attention(q, k, v, bias(5, 9))
        torch.testing.assert_close(out, torchs(q, k, v, torch.ones(5, 9).tril(diagonal).bool()))
        assert out.transpose(1, 2).is_contiguous()


@pytest.mark.sweep
def test_compiled_with_dynamic_lengths_and_under_autocast():
    compiled = torch.compile(scaled_dot_product_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for queries, keys in ((5, 9), (12, 7)):
        q, k, v = (torch.randn(2, 3, heads, length, 16) for heads, length in ((4, queries), (2, keys), (2, keys)))
        options = {"is_causal": True, "enable_gqa": True}
        torch.testing.assert_close(*(trained(function)(q, k, v, None, **options) for function in (compiled, torchs)))
    with torch.autocast("cpu", torch.bfloat16):
        assert scaled_dot_product_attention(k, k.bfloat16(), v, torch.zeros(7, 7)).dtype == torch.bfloat16


@pytest.mark.sweep
def test_a_tensor_with_no_dims_is_a_number():
    qkv, numbers = torch.randn(3, 2, 3, 9, 16), {"dropout_p": torch.tensor(0.0), "scale": torch.tensor(0.7)}
    torch.testing.assert_close(scaled_dot_product_attention(*qkv, **numbers), torchs(*qkv, **numbers))


X = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"query": X.double()}, "query is torch.float64"),
        ({"query": X[0, 0, 0]}, r"must be \[..., length, dim\]"),
        ({"key": X[..., :4]}, r"must be \[..., L, E\]"),
        ({"key": X[:, :2], "value": X[:, :2]}, "do not broadcast; pass enable_gqa=True"),
        ({"key": X[:, :3], "enable_gqa": True}, "must divide those of query"),
        ({"attn_mask": torch.zeros(3, 5, 5)}, r"attn_mask has shape \(3, 5, 5\)"),
        ({"attn_mask": torch.zeros(5, 5).long()}, "attn_mask is torch.int64"),
        ({"is_causal": None}, "is_causal must be True or False"),
        ({"dropout_p": -0.1}, "dropout_p must be from 0 to 1"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(wg.Error, match=message):
        scaled_dot_product_attention(**{"query": X, "key": X, "value": X} | change)
