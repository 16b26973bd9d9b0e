"""Packed causal sequences, against as many operations of dense attention."""

from __future__ import annotations

import itertools
from functools import partial

import torch

from wavegen.functional import attention, attention_varlen

from .attention import head_by_head, plain_attention
from .case import Contest, normal

Tensor = torch.Tensor

_HEADS, _DIM, _DENSE_LENGTH = 16, 128, 4096
_LENGTHS = [256 + (8192 - 256) * (7 * step % 16) // 15 for step in range(16)]  # evenly spread, in a mixed order
_SCORES = _HEADS * sum(length**2 for length in _LENGTHS)


def _inputs() -> list[Tensor]:
    offsets = torch.tensor([0, *itertools.accumulate(_LENGTHS)], dtype=torch.int32, device="cuda")
    dense = normal(3, 1, round(_SCORES / _DENSE_LENGTH**2), _DENSE_LENGTH, _DIM)
    return [*normal(3, sum(_LENGTHS), _HEADS, _DIM), offsets, dense]


def _packed(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, _: Tensor) -> Tensor:
    return attention_varlen(q, k, v, offsets, offsets, max(_LENGTHS), max(_LENGTHS), causal=True)


def _plain(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
    one = head_by_head(partial(plain_attention, causal=True))
    return torch.cat([one(*sequence) for sequence in zip(*(x.split(_LENGTHS) for x in (q, k, v)))])


CASES = [
    Contest(
        f"{len(_LENGTHS)} causal sequences of {min(_LENGTHS)} to {max(_LENGTHS)}, dim {_DIM}",
        _inputs,
        _packed,
        lambda *inputs: attention(*inputs[-1], causal=True),
        _plain,
        flops=2 * _SCORES * _DIM,
    )
]
