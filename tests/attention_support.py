"""Attention in plain torch, inputs for it, and a check of its results and all their gradients."""

import itertools
from unittest import mock

import pytest
import torch
from accuracy import check, placed
from support import SIMULATED, frozen, is_frozen, normal

from wavegen.functional import BlockMask, attention

BF16 = torch.bfloat16
EVERYTHING = ("q", "k", "v", "bias")
QUERIES, KEYS = 140, 176
SHAPES = list(itertools.product((2, 1), (4, 2, 1), (QUERIES, 1), [KEYS]))  # of a mask or a bias for `grouped`


def plain_attention(
    q, k, v, mask=None, bias=None, causal=False, window=None, scale=None, softcap=None, return_lse=False
):
    def for_each_head(x):
        x = x[(None,) * (4 - x.dim())]
        return x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), dim=1)

    scores = q @ for_each_head(k).mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + for_each_head(bias)
    queries, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    ahead = keys - (queries[:, None] + len(keys) - len(queries))
    left, right = (torch.inf if side is None else side for side in window or (None, None))
    kept = (ahead >= -left) & (ahead <= (0 if causal else right))
    if mask is not None:
        kept = kept & for_each_head(mask.tensor if isinstance(mask, BlockMask) else mask)
    scores = scores.masked_fill(~kept, -torch.inf)
    dead = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(dead, 0)
    out = scores.softmax(-1).masked_fill(dead, 0).to(v.dtype) @ for_each_head(v)
    if not return_lse:
        return out
    scores = scores.to(torch.promote_types(q.dtype, torch.float32))
    shift = scores.detach().logsumexp(-1, keepdim=True)  # or logsumexp's gradient is wrong beside a huge bias
    return out, ((scores - shift).logsumexp(-1, keepdim=True) + shift).masked_fill(dead, -torch.inf).squeeze(-1)


def operands(queries, keys, depth=64, width=None, batch=1, heads=1, kv_heads=None, dtype=BF16, make=normal):
    shapes = (heads, queries, depth), (kv_heads or heads, keys, depth), (kv_heads or heads, keys, width or depth)
    return [make(batch, *shape, dtype=dtype) for shape in shapes]


def grouped():
    return operands(QUERIES, KEYS, 32, batch=2, heads=4, kv_heads=2)


def by_tiles(*shape, side=64):
    """A mask of empty, full and mixed squares."""
    kinds = torch.randint(3, (*shape[:-2], shape[-2] // side + 1, shape[-1] // side + 1))
    kinds = kinds.repeat_interleave(side, -2).repeat_interleave(side, -1)[..., : shape[-2], : shape[-1]]
    return torch.where(kinds == 2, torch.rand(shape) < 0.5, kinds == 1)


def by_documents(length, count=4):
    """A mask under which each token sees its own document."""
    document = torch.randint(count, (length,)).sort().values
    return document[:, None] == document


def with_gradients(function, mask=None, wanted=EVERYTHING):
    """A function of the inputs and upstream gradients. It gives the output, the log-sum-exp and wanted gradients."""

    def both_passes(q, k, v, bias, d_out, d_lse, **options):
        leaves = [
            None if x is None else x.detach().requires_grad_(name in wanted)
            for name, x in zip(EVERYTHING, (q, k, v, bias))
        ]
        results = function(*leaves[:3], mask, leaves[3], return_lse=True, **options)
        pairs = zip(results, (d_out, d_lse))
        used, upstream = zip(*((x, d_x) for x, d_x in pairs if x.requires_grad and d_x is not None))
        leaves = [x for x in leaves if x is not None and x.requires_grad]
        gradients = torch.autograd.grad(used, leaves, upstream, materialize_grads=True)
        return *(x.detach() for x in results), *gradients

    return both_passes


def upstream_for(q, v):
    d_out = torch.randn(*q.shape[:3], v.shape[3], dtype=q.dtype, device=q.device)
    return d_out, torch.randn(q.shape[:3], device=q.device)


def check_gradients(
    device, q, k, v, mask=None, bias=None, *, upstream=None, wanted=EVERYTHING, deterministic=False, **options
):
    """Gives what `with_gradients` does. The gradients come from the output and the log-sum-exp together."""
    form = frozen if is_frozen(mask) else BlockMask if isinstance(mask, BlockMask) else lambda mask: mask
    mask = form(placed(mask.tensor if isinstance(mask, BlockMask) else mask, device))
    ours, plain = (with_gradients(function, mask, wanted) for function in (attention, plain_attention))
    # `check` turns torch's switch on to poison new tensors, which must not decide the path taken.
    with mock.patch("torch.are_deterministic_algorithms_enabled", lambda: deterministic):
        out, lse, *gradients = check(device, ours, plain, q, k, v, bias, *(upstream or upstream_for(q, v)), **options)
    assert all(x.isfinite().all() for x in (out, *gradients)) and not lse.isnan().any()
    return out, lse, *gradients


def on(*names):
    """Runs a test on these machines and on a real GPU. Compiling it for every machine would take too long."""
    return pytest.mark.parametrize("machine", [*names, pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def spread(argument, cases, names=("cpu", *SIMULATED)):
    """Runs each case on the next of these machines, and on a real GPU."""
    turns = [pytest.param(name, case, id=f"{name}-{case}") for case, name in zip(cases, itertools.cycle(names))]
    real = [pytest.param("gpu", case, id=f"gpu-{case}", marks=pytest.mark.gpu) for case in cases]
    return pytest.mark.parametrize(f"machine, {argument}", turns + real, indirect=["machine"])
