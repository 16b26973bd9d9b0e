"""`softmax` and `rms_norm`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import torch

import wavegen as wg
from wavegen.kernels import rows
from wavegen.kernels.rows import B, M, N

from ._common import FLOATS, check_number, check_tensors, machine_for, power_of_two_above

_Body = Callable[..., None]
_LONGEST_WHOLE_ROW = 16384
_TILE_ELEMENTS = 4096


def softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """As `torch.softmax`. It computes in f32."""
    check_tensors(FLOATS, x=x)
    rank = max(x.dim(), 1)
    if isinstance(dim, bool) or not isinstance(dim, int) or not -rank <= dim < rank:
        raise wg.Error(f"dim is {dim!r}, but x has {x.dim()} dims")
    out = x.new_empty(x.shape)
    source, destination = _as_rows(x, dim % rank), _as_rows(out, dim % rank)
    _kernel_for(destination, rows.softmax, rows.looped_softmax)(source, destination)
    return out


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None = None, eps: float = 1e-6) -> torch.Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last dim. It computes in f32, and rounds once."""
    check_tensors(FLOATS, x=x, **({} if weight is None else {"weight": weight}))
    if x.dim() == 0:
        raise wg.Error("x must have at least one dim")
    if weight is not None and weight.shape != x.shape[-1:]:
        raise wg.Error(f"weight has shape {tuple(weight.shape)}, but the last dim of x has size {x.shape[-1]}")
    out = x.new_empty(x.shape)
    source, destination = _as_rows(x, x.dim() - 1), _as_rows(out, x.dim() - 1)
    _kernel_for(destination, rows.rms_norm, rows.looped_rms_norm)(source, weight, destination, check_number("eps", eps))
    return out


def _as_rows(x: torch.Tensor, dim: int) -> torch.Tensor:
    """As `[B, M, N]`, where N is the given dim. It is a copy only if the strides allow no such view."""
    before, length, after = math.prod(x.shape[:dim]), math.prod(x.shape[dim : dim + 1]), math.prod(x.shape[dim + 1 :])
    return x.reshape(1, before, length) if after == 1 else x.reshape(before, length, after).transpose(1, 2)


def _kernel_for(out: torch.Tensor, whole: _Body, looped: _Body) -> _Body:
    length = out.shape[2]
    if out.stride(2) != 1:
        return _kernel(looped, 64, 64)
    # A whole row's length is compiled in. Models' widths are few and round, while other lengths tend to keep changing.
    if length % 128 == 0 and 0 < length <= _LONGEST_WHOLE_ROW and not machine_for(out)[0].serial:
        return _kernel(whole, max(1, _TILE_ELEMENTS // power_of_two_above(length)), None)
    step = 64 if length <= 64 else 512 if length <= 2048 else _TILE_ELEMENTS
    return _kernel(looped, _TILE_ELEMENTS // step, step)


@cache
def _kernel(body: _Body, height: int, step: int | None) -> _Body:
    return wg.kernel(body, grid={B: 1, M: height}, loop={N: step} if step else None)
