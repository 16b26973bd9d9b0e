"""Attention and its variants."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from examples.formulas import attention, references

from .. import attention as library
from ..backward import Backward
from ..case import Contest, Function, normal
from ..everyday.case import randn
from ..timing import race_briefly, race_to_launch
from . import peers
from .case import Formula, Setup

Tensor = torch.Tensor
Variant = Callable[[Tensor, Tensor, Tensor], Setup]

SHAPE = 4, 16, 4096, 128
GROUPED_SHAPE, SHARING = (4, 32, 4096, 128), 4  # query heads for each key head
_TOKENS, _WIDTH, _LENGTHS = 16384, 2048, (1024, 4096, 16384)
_DOCUMENTS = 8  # in a sequence, on average
_DISTANCES = 257


def by_key_head(reference: Function) -> Function:
    """The scores of all heads together would not fit in memory, so the backward pass makes each head's again."""

    def sliced(*tensors: Tensor, **options: Any) -> Tensor:
        count = tensors[1].shape[1]
        parts = (x.chunk(count, dim=int(x.ndim >= 4)) if x.is_floating_point() else [x] * count for x in tensors)
        return torch.cat([checkpoint(reference, *part, use_reentrant=False, **options) for part in zip(*parts)], dim=1)

    return sliced


def _setup(function: Any, tensors: list[Tensor], others: dict[str, Function], **options: Any) -> Setup:
    reference = by_key_head(getattr(references, function.__name__))
    return Setup(function, reference, tensors, others, {"scale": tensors[0].shape[-1] ** -0.5, **options})


def _against_flex(function: Any, tensors: list[Tensor], ids: Tensor | None = None, **options: Any) -> Setup:
    """The peer's block mask is made by its first call, which is not timed."""
    blocks = cache(partial(peers.causal_blocks, tensors[0], ids))
    flex = peers.compiled(getattr(peers, function.__name__))
    return _setup(function, tensors, {"FlexAttention": lambda *x, **own: flex(*x, **own, blocks=blocks())}, **options)


def softmax(q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Setup:
    function = attention.attention if q.shape == k.shape else attention.grouped
    return _setup(function, [q, k, v], {"the library": peers.library}, causal=causal)


def sigmoid(q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Setup:
    bias = -math.log(k.shape[2])
    return _setup(attention.sigmoid, [q, k, v], {"the library": peers.library}, bias=bias, causal=causal)


def alibi(q: Tensor, k: Tensor, v: Tensor) -> Setup:
    slopes = 2 ** (-8 * torch.arange(1, q.shape[1] + 1, device=q.device) / q.shape[1])
    return replace(_against_flex(attention.alibi, [q, k, v, slopes]), fixed=[3])


def soft_cap(q: Tensor, k: Tensor, v: Tensor) -> Setup:
    return _against_flex(attention.soft_capped, [q, k, v], cap=50.0)


def sink(q: Tensor, k: Tensor, v: Tensor) -> Setup:
    return _against_flex(attention.with_sink, [q, k, v, randn(q.device, q.shape[1])])


def documents(q: Tensor, k: Tensor, v: Tensor) -> Setup:
    ids = (torch.rand(len(q), q.shape[2], device=q.device) < _DOCUMENTS / q.shape[2]).cumsum(1).int()
    return _against_flex(attention.within_documents, [q, k, v, ids], ids)


def relative(q: Tensor, k: Tensor, v: Tensor) -> Setup:
    table = randn(q.device, q.shape[1], _DISTANCES)
    return _setup(attention.relative, [q, k, v, table], {"FlexAttention": peers.compiled(peers.relative)})


def _pair_bias(q: Tensor, k: Tensor, v: Tensor) -> Setup:
    others = {
        "FlexAttention": peers.compiled(peers.pair_biased),
        "SDPA, cuDNN first": partial(peers.sdpa, SDPBackend.CUDNN_ATTENTION),
        "SDPA, efficient": partial(peers.sdpa, SDPBackend.EFFICIENT_ATTENTION),
    }
    return _setup(attention.pair_biased, [q, k, v, randn(q.device, q.shape[1], q.shape[2], k.shape[2])], others)


def heads(device: str, shape: tuple[int, ...], sharing: int = 1) -> list[Tensor]:
    batch, count, *rest = shape
    return [randn(device, batch, own, *rest) for own in (count, count // sharing, count // sharing)]


def formula(
    name: str, variant: Variant, shape: tuple[int, ...] = SHAPE, share: float | None = 0.5, sharing: int = 1
) -> Formula:
    """`share` is that of the scores which are visible."""

    def build(device: str, small: bool) -> Setup:
        return variant(*heads(device, (2, 2 * sharing, 200, 32) if small else shape, sharing))

    flops = share and share * 4 * math.prod(shape) * shape[2]
    return Formula(name, build, (flops, flops and 3.5 * flops))


def plain_and_causal(name: str, variant: Function, shape: tuple[int, ...] = SHAPE, sharing: int = 1) -> list[Formula]:
    return [
        formula(name, partial(variant, causal=False), shape, 1, sharing),
        formula(f"{name}, causal", partial(variant, causal=True), shape, 0.5, sharing),
    ]


def _at_length(length: int) -> list[Formula]:
    batch, name = _TOKENS // length, f"length {length}"
    shapes = [(batch, _WIDTH // dim, length, dim) for dim in (64, 128, 256)]
    alike = [each for shape in shapes for each in plain_and_causal(f"dim {shape[3]}, {name}", softmax, shape)]
    return alike + plain_and_causal(f"32 heads over 8, dim 128, {name}", softmax, (batch, 32, length, 128), SHARING)


def _three_lines(causal: bool) -> Function:
    return lambda q, k, v: attention.attention(q, k, v, q.shape[-1] ** -0.5, causal=causal)


def warm_call(requires_grad: bool, device: str = "cuda") -> Contest:
    return Contest(
        f"attention of 2 heads of 16 x 64{', followed by autograd' if requires_grad else ''}",
        lambda: [normal(1, 2, 16, 64, device=device).requires_grad_(requires_grad) for _ in range(3)],
        lambda q, k, v: attention.attention(q, k, v, 0.125, causal=True),
        lambda q, k, v: library.attention(q, k, v, scale=0.125, causal=True),
        partial(references.attention, scale=0.125, causal=True),
        race=race_to_launch,
    )


FORMULAS = [
    *plain_and_causal("attention, against the library", softmax),
    *plain_and_causal("32 heads over 8, against the library", softmax, GROUPED_SHAPE, SHARING),
    *plain_and_causal("sigmoid, against the library's softmax", sigmoid),
    formula("ALiBi, against FlexAttention", alibi),
    formula("soft cap, against FlexAttention", soft_cap),
    formula("sink, against FlexAttention", sink),
    formula("documents, against FlexAttention", documents, share=None),
    # Nearly all of the table's gradient goes to its two ends, where atomics may take a second.
    replace(formula("relative positions, against FlexAttention", relative, share=1), training_race=race_briefly),
    formula("pair bias, against FlexAttention and SDPA", _pair_bias, (256, 8, 384, 32), share=1),
]
AT_ALL_SIZES = [each for length in _LENGTHS for each in _at_length(length)]
BACKWARD_CASES = [Backward(replace(case, ours=_three_lines("causal" in case.name))) for case in library.CASES]
CALL_CASES = [warm_call(False), warm_call(True)]
