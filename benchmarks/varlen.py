"""Packed causal sequences, against as many operations of dense attention."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

import torch

from wavegen.functional import attention, attention_varlen

from .attention import head_by_head, plain_attention
from .case import Contest, normal

Tensor = torch.Tensor

_HEADS, _DIM = 16, 128
_LENGTHS = [256 + (8192 - 256) * (7 * step % 16) // 15 for step in range(16)]  # evenly spread, in a mixed order


def against_dense(lengths: Sequence[int], dense_length: int, device: str = "cuda") -> Contest:
    scores, longest = _HEADS * sum(length**2 for length in lengths), max(lengths)

    def inputs() -> list[Tensor]:
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        dense = normal(3, 1, round(scores / dense_length**2), dense_length, _DIM, device=device)
        return [*normal(3, sum(lengths), _HEADS, _DIM, device=device), offsets, dense]

    def packed(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, _: Tensor) -> Tensor:
        return attention_varlen(q, k, v, offsets, offsets, longest, longest, causal=True)

    def plain(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
        one = head_by_head(partial(plain_attention, causal=True))
        return torch.cat([one(*sequence) for sequence in zip(*(x.split(lengths) for x in (q, k, v)))])

    return Contest(
        f"{len(lengths)} causal sequences of {min(lengths)} to {longest}, dim {_DIM}",
        inputs,
        packed,
        lambda *inputs: attention(*inputs[-1], causal=True),
        plain,
        flops=2 * scores * _DIM,
    )


CASES = [against_dense(_LENGTHS, 4096)]
