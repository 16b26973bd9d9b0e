"""The weights of an attention with dropout, for tests. They are its outputs under values that each pick one key."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .arguments import Options

Tensor = torch.Tensor

_KEYS_A_CALL = 128


def signed_weights(
    attend: Callable[[Tensor, Options], Tensor], k: Tensor, positions: Tensor, keys: int, options: Options
) -> Tensor:
    """As the output of `attend(v, options)`, but along `keys`, and negative where a weight is dropped.

    k is `[..., rows, heads, dim]`, and `positions` says which key of its sequence each row is.
    """
    parts, undropped = [], Options(*options[:4], 0.0, None, *options[6:])
    for first in range(0, max(keys, 1), _KEYS_A_CALL):
        picks = positions[:, None, None] == torch.arange(first, first + _KEYS_A_CALL, device=k.device)
        v = picks.expand(*k.shape[:-1], -1).to(k.dtype)
        with torch.no_grad():
            weights = attend(v, undropped)
            parts.append(torch.where(attend(v, options) == 0, -weights, weights))
    return torch.cat(parts, -1)[..., :keys]


def positions_in_sequences(offsets: Tensor, rows: int) -> Tensor:
    row = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return row - offsets[(torch.searchsorted(offsets.contiguous(), row, right=True) - 1).clamp(min=0)]


def padded(x: Tensor, offsets: Tensor, longest: int) -> Tensor:
    """Packed rows as `[sequences, longest, ...]`, with zeros behind each sequence."""
    rows = offsets[:-1, None] + torch.arange(longest, device=x.device)
    rows = torch.where((rows >= 0) & (rows < offsets[1:, None]), rows, len(x)).clamp(max=len(x))
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])[rows]
