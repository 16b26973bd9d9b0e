"""The formulas as torch's users would write them for speed. Each takes its formula's arguments.

Each variant of FlexAttention is compiled as a function of its own, since dynamo compiles one function only eight times.
"""

from __future__ import annotations

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from examples.formulas.references import causally, distances
from wavegen import functional

from .. import case
from ..masked import FLEX_OPTIONS

Tensor = torch.Tensor


def compiled(function: case.Function) -> case.Function:
    """On the first call, so that making a case costs nothing."""
    return lambda *tensors, **options: case.compiled(function)(*tensors, **options)


def library(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, bias: float = 0) -> Tensor:
    """It stands beside sigmoid attention too, whose bias would change no softmax."""
    return functional.attention(q, k, v, scale=scale, causal=causal)


def causal_blocks(q: Tensor, ids: Tensor | None = None) -> BlockMask:
    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query if ids is None else (key <= query) & (ids[batch, query] == ids[batch, key])

    batch, length = None if ids is None else len(ids), q.shape[2]
    return create_block_mask(visible, batch, None, length, length, device=q.device)


def alibi(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, scale: float, blocks: BlockMask) -> Tensor:
    return flex_attention(q, k, v, lambda s, b, h, m, n: s + slopes[h] * (n - m), blocks, scale)


def soft_capped(q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float, blocks: BlockMask) -> Tensor:
    return flex_attention(q, k, v, lambda s, b, h, m, n: cap * torch.tanh(s), blocks, scale / cap)


def with_sink(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, blocks: BlockMask) -> Tensor:
    out, rows = flex_attention(q, k, v, None, blocks, scale, return_aux=AuxRequest(lse=True))
    return (out * torch.sigmoid(rows.lse - sinks[:, None])[..., None]).to(out.dtype)


def within_documents(q: Tensor, k: Tensor, v: Tensor, ids: Tensor, scale: float, blocks: BlockMask) -> Tensor:
    return flex_attention(q, k, v, None, blocks, scale)


def relative(q: Tensor, k: Tensor, v: Tensor, table: Tensor, scale: float) -> Tensor:
    entries = table.shape[1]

    def biased(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + table[head, (key - query + entries // 2).clamp(0, entries - 1)]

    return flex_attention(q, k, v, biased, scale=scale, kernel_options=FLEX_OPTIONS)


def pair_biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    return flex_attention(q, k, v, lambda s, b, h, m, n: s + bias[h, m, n], scale=scale)


def sdpa(first: SDPBackend, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """cuDNN gives a bias no gradient, so the next back end then takes its place."""
    usable = [first] * (not bias.requires_grad) + [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(list(dict.fromkeys(usable)), set_priority=True):
        return scaled_dot_product_attention(q, k, v, bias[None], scale=scale)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    """In chunks, as the formula is. One product with a matrix of decays gives every chunk its state."""
    (chunks, length), rate = q.shape[2:4], log_decay[:, None, None, None]
    s, row = q @ k.mT, torch.arange(length, device=q.device)[:, None]
    weights = (s * causally(rate * -distances(s)).exp()).to(v.dtype)
    added = k.mT @ (v * (rate * (length - 1 - row)).exp()).to(v.dtype)
    between = torch.arange(chunks, device=q.device)[:, None] - torch.arange(chunks, device=q.device) - 1
    decays = torch.where(between >= 0, rate[:, 0] * length * between, -torch.inf).exp().to(v.dtype)
    earlier = (decays @ added.flatten(3)).view_as(added)
    return (weights @ v + (q @ earlier) * (rate * (row + 1)).exp()).to(v.dtype)
