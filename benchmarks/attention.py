"""Attention's forward pass."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from wavegen.functional import attention

from .case import Contest, Function, normal
from .timing import race_on_cpu

_TOKENS, _WIDTH = 16384, 2048
_LENGTHS = (1024, 4096, 16384)


def against_sdpa(dim: int, length: int, causal: bool, backend: SDPBackend = SDPBackend.CUDNN_ATTENTION) -> Contest:
    return Contest(
        f"dim {dim}, length {length}{', causal' if causal else ''}",
        lambda: [normal(_TOKENS // length, _WIDTH // dim, length, dim) for _ in range(3)],
        ours=partial(attention, causal=causal),
        peer=partial(scaled_dot_product_attention, is_causal=causal),
        reference=head_by_head(partial(plain_attention, causal=causal)),
        flops=(2 if causal else 4) * _TOKENS * length * _WIDTH,
        setting=partial(sdpa_kernel, backend),
        counts_memory=True,
    )


def head_by_head(function: Function) -> Function:
    """The scores of all heads together would not fit in memory."""
    return lambda *inputs: torch.stack([function(*head) for head in zip(*(x.unbind(1) for x in inputs))], dim=1)


def plain_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    scores = (q @ k.mT).mul_(q.shape[-1] ** -0.5)
    if causal:
        positions = torch.arange(q.shape[-2], device=q.device)
        scores.masked_fill_(positions > positions[:, None], -torch.inf)
    return scores.softmax(-1) @ v


CASES = [against_sdpa(dim, length, causal) for dim in (64, 128, 256) for causal in (False, True) for length in _LENGTHS]
AMPERE_CASES = [
    against_sdpa(128, length, causal, SDPBackend.FLASH_ATTENTION) for causal in (False, True) for length in _LENGTHS
]
CPU_CASE = replace(
    against_sdpa(64, 1024, causal=False),
    name="attention, 8 heads, length 1024, dim 64",
    inputs=lambda: [normal(1, 8, 1024, 64, device="cpu") for _ in range(3)],
    flops=4 * 8 * 1024**2 * 64,
    race=race_on_cpu,
    setting=nullcontext,
    counts_memory=False,
)
