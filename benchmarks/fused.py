"""The fused kernels of `examples/`, as they are written there."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from examples import gemm_bias_gelu, sigmoid_attention, swiglu

from .attention import against_sdpa, head_by_head
from .case import Contest, Function, compiled, normal

_SIZES = [(4096, 4096, 4096), (4096, 14336, 4096)]
_DIM, _LENGTH = 128, 8192


def _against_compiled(name: str, kernel: Callable[..., None], reference: Function, m: int, n: int, k: int) -> Contest:
    gated = kernel is swiglu.swiglu

    def inputs() -> list[torch.Tensor]:
        return [normal(m, k), normal(n, k) * k**-0.5, normal(n, k) * k**-0.5 if gated else normal(n)]

    def ours(x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        out = x.new_empty((m, n))
        kernel(x, *parameters, out)
        return out

    def peer(*tensors: torch.Tensor) -> torch.Tensor:
        return compiled(reference)(*tensors)

    return Contest(f"{name} {m}x{n}x{k}", inputs, ours, peer, reference, flops=(4 if gated else 2) * m * n * k)


def _against_softmax(causal: bool) -> Contest:
    softmax, scale, bias = against_sdpa(_DIM, _LENGTH, causal), _DIM**-0.5, -math.log(_LENGTH)

    def ours(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(q)
        sigmoid_attention.sigmoid_attention(q, k, v, out, scale, bias, causal=causal)
        return out

    reference = head_by_head(partial(sigmoid_attention.reference, scale=scale, bias=bias, causal=causal))
    return replace(softmax, name=f"sigmoid, {softmax.name}", ours=ours, peer=softmax.ours, reference=reference)


CASES = [
    *(_against_compiled("bias, GELU", gemm_bias_gelu.gemm_bias_gelu, gemm_bias_gelu.reference, *at) for at in _SIZES),
    *(_against_compiled("SwiGLU", swiglu.swiglu, swiglu.reference, *at) for at in _SIZES),
    *(_against_softmax(causal) for causal in (False, True)),
]
