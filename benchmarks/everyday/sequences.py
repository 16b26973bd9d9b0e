"""Attention and its relatives. Where torch has no kernel of the kind, a case has no peer."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize, scaled_dot_product_attention

from ..attention import head_by_head
from . import kernels
from .case import BF16, F32, FP8, Everyday, Setup, giving, nbytes, operand_dtype, randn, unwritten

_LATENT, _ROTARY = 512, 64
_CHUNK = 64


def _plain_causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The weights are rounded to the dtype of `v`, as a product on the tensor cores needs them."""
    dtype, positions = operand_dtype(v.dtype), torch.arange(q.shape[-2], device=q.device)
    scores = (q.to(dtype) @ k.to(dtype).mT).float().mul_(q.shape[-1] ** -0.5)
    scores.masked_fill_(positions > positions[:, None], -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp_()
    return (weights.to(v.dtype).to(dtype) @ v.to(dtype) / weights.sum(-1, keepdim=True)).to(dtype)


def _attention_fp8(device: str, small: bool) -> Setup:
    b, h, t, d = (1, 1, 208, 64) if small else (4, 16, 4096, 128)
    q, k, v = (randn(device, b, h, t, d, dtype=FP8) for _ in range(3))
    v, out = v.mT.contiguous().mT, unwritten(device, b, h, t, d)  # an 8-bit operand is stored along the contracted dim
    return Setup(
        giving(out, kernels.attention, q, k, v, out, None, None, d**-0.5, visible=kernels.causal),
        head_by_head(_plain_causal_attention),
        [q, k, v],
        partial(scaled_dot_product_attention, *(x.to(BF16).contiguous() for x in (q, k, v)), is_causal=True),
        flops=2 * b * h * t * t * d,
    )


def _plain_mla(q: Tensor, cache: Tensor, lengths: Tensor) -> Tensor:
    scores = (q @ cache.mT).float() * q.shape[-1] ** -0.5
    scores.masked_fill_(torch.arange(cache.shape[1], device=q.device) >= lengths[:, None, None], -torch.inf)
    return scores.softmax(-1).to(q.dtype) @ cache[..., :_LATENT]


def _mla_decode(device: str, small: bool) -> Setup:
    (b, h, n), d = (1, 64, 100) if small else (64, 128, 4096), _LATENT + _ROTARY
    q, cache, out = randn(device, b, h, d), randn(device, b, n, d), unwritten(device, b, h, _LATENT)
    lengths = torch.full((b,), n - 3, device=device, dtype=torch.int32)
    parts = (part for x in (q, cache) for part in x.split([_LATENT, _ROTARY], -1))
    ours = giving(out, kernels.mla_decode, *parts, lengths, out, d**-0.5)
    return Setup(ours, _plain_mla, [q, cache, lengths], flops=2 * b * h * n * (d + _LATENT))


def _chunks(small: bool) -> tuple[int, ...]:
    """Batch, heads, chunks, tokens and channels."""
    return (1, 1, 2, _CHUNK, 64) if small else (4, 16, 64, _CHUNK, 128)


def _plain_gated_linear_attention(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor) -> Tensor:
    so_far = log_gate.cumsum(3)
    queries, keys = (q * so_far.exp()).to(q.dtype), (k * (-so_far).exp()).to(k.dtype)
    updates = (keys.mT @ v).float()
    states = [torch.zeros_like(updates[:, :, 0])]
    for c in range(q.shape[2] - 1):
        states.append((states[-1] + updates[:, :, c]) * so_far[:, :, c, -1, :, None].exp())
    return (queries @ keys.mT).tril() @ v + queries @ torch.stack(states, 2).to(q.dtype)


def _gated_linear_attention(device: str, small: bool) -> Setup:
    shape = _chunks(small)
    inputs = *(randn(device, *shape, scale=0.3) for _ in range(3)), logsigmoid(randn(device, *shape, dtype=F32)) / 16
    out = unwritten(device, *shape)
    ours = giving(out, kernels.gated_linear_attention, *inputs, out)
    return Setup(ours, _plain_gated_linear_attention, inputs, bytes_moved=nbytes(*inputs, out))


def _plain_gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor) -> Tensor:
    def product(a: Tensor, b: Tensor) -> Tensor:
        return (a.to(v.dtype) @ b.to(v.dtype)).float()

    so_far, rate = log_gate.cumsum(3)[..., None], beta[..., None]
    decay = (so_far - so_far.mT).tril().exp()
    system = (rate * product(k, k.mT) * decay).tril(-1)
    both = torch.cat([rate * v, rate * k * so_far.exp()], -1)
    u, w = torch.linalg.solve_triangular(system, both, upper=False, unitriangular=True).chunk(2, -1)
    weights, outs = (product(q, k.mT) * decay).tril(), []
    state = u.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1])
    for c in range(q.shape[2]):
        new, gate = u[:, :, c] - product(w[:, :, c], state), so_far[:, :, c]
        outs.append(product(weights[:, :, c], new) + product(q[:, :, c], state) * gate.exp())
        state = state * gate[:, :, -1:].exp() + product(k[:, :, c].mT, new * (gate[:, :, -1:] - gate).exp())
    return torch.stack(outs, 2).to(v.dtype)


def _gated_delta_rule(device: str, small: bool) -> Setup:
    shape = _chunks(small)
    q, k = (normalize(randn(device, *shape), dim=-1) for _ in range(2))
    v, out, beta = randn(device, *shape), unwritten(device, *shape), torch.rand(shape[:-1], device=device)
    inputs = q, k, v, -0.05 * torch.rand_like(beta), beta
    ours = giving(out, kernels.gated_delta_rule, *inputs, out)
    return Setup(ours, _plain_gated_delta_rule, inputs, bytes_moved=nbytes(q, k, v, out))


CASES = [
    Everyday("attention_fp8, against SDPA in bf16", _attention_fp8),
    Everyday("mla_decode", _mla_decode),
    Everyday("gated_linear_attention", _gated_linear_attention),
    Everyday("gated_delta_rule", _gated_delta_rule),
]
