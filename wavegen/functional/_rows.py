"""`softmax` and `rms_norm`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

import wavegen as wg
from wavegen.kernels import row_gradients, rows
from wavegen.kernels.row_gradients import P, R
from wavegen.kernels.rows import B, M, N

from ._common import FLOATS, check_number, check_tensors, machine_for, power_of_two_above

_Body = Callable[..., None]
_LONGEST_WHOLE_ROW = 16384
_TILE_ELEMENTS = 4096
_PART_ROWS, _PART_COLUMNS = 16, 256  # the tile that sums a weight's gradient
_PARTS_A_PROCESSOR = 8


def softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """As `torch.softmax`. It computes in f32."""
    check_tensors(FLOATS, x=x)
    rank = max(x.dim(), 1)
    if isinstance(dim, bool) or not isinstance(dim, int) or not -rank <= dim < rank:
        raise wg.Error(f"dim is {dim!r}, but x has {x.dim()} dims")
    if x.requires_grad and torch.is_grad_enabled():
        return _Softmax.apply(x, dim % rank)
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
    if (x.requires_grad or (weight is not None and weight.requires_grad)) and torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, check_number("eps", eps))
    out = x.new_empty(x.shape)
    source, destination = _as_rows(x, x.dim() - 1), _as_rows(out, x.dim() - 1)
    _kernel_for(destination, rows.rms_norm, rows.looped_rms_norm)(source, weight, destination, check_number("eps", eps))
    return out


# Grad mode is on in `backward` only under `create_graph`. Then it uses torch's ops, which autograd can follow.


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dim: int) -> torch.Tensor:
        out, ctx.dim = softmax(x, dim), dim
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[torch.Tensor, None]:
        (out,), dim = ctx.saved_tensors, ctx.dim
        if torch.is_grad_enabled():
            weights = out.float()
            return (weights * (d_out - (weights * d_out).sum(dim, keepdim=True))).to(out.dtype), None
        d_x = out.new_empty(out.shape)
        views = [_as_rows(each, dim) for each in (out, d_out, d_x)]
        _kernel_for(views[-1], row_gradients.softmax, row_gradients.looped_softmax)(*views)
        return d_x, None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return rms_norm(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        (x, weight), (wants_x, wants_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():
            return *_differentiable_rms_norm_gradients(x, weight, d_out, ctx.eps), None
        source, upstream = (_as_rows(each, x.dim() - 1) for each in (x, d_out))
        d_x = x.new_empty(x.shape) if wants_x else None
        destination = None if d_x is None else _as_rows(d_x, x.dim() - 1)
        scales = x.new_empty(source.shape[:2], dtype=torch.float32) if wants_weight else None
        kernel = _kernel_for(source, row_gradients.rms_norm, row_gradients.looped_rms_norm)
        kernel(source, weight, upstream, destination, scales, ctx.eps)
        d_weight = None if scales is None else _weight_gradient(source[0], upstream[0], scales[0]).to(weight.dtype)
        return d_x, d_weight, None


def _differentiable_rms_norm_gradients(
    x: torch.Tensor, weight: torch.Tensor | None, d_out: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor | None]:
    row, upstream = x.float(), d_out.float() if weight is None else d_out.float() * weight
    scale = (row.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = row * scale
    d_x = (upstream - unit * (unit * upstream).mean(-1, keepdim=True)) * scale
    return d_x.to(x.dtype), None if weight is None else (unit * d_out).sum_to_size(weight.shape).to(weight.dtype)


def _weight_gradient(x: torch.Tensor, d_out: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """In f32, from enough parts to occupy the device."""
    count, length = x.shape
    most = max(1, machine_for(x)[1] * _PARTS_A_PROCESSOR * _PART_COLUMNS // max(length, _PART_COLUMNS))
    height = max(1, -(-count // (most * _PART_ROWS))) * _PART_ROWS
    parts = scales.new_empty((-(-count // height), length))
    _sum_parts(x, d_out, scales, parts, height)
    return parts.sum(0)


_sum_parts = wg.kernel(row_gradients.rms_norm_weight, grid={P: 1, N: _PART_COLUMNS}, loop={R: _PART_ROWS})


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
