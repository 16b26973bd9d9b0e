"""`softmax` and `rms_norm`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

import wavegen as wg
from wavegen.kernels import flat_rows, row_gradients, rows
from wavegen.kernels.row_gradients import P, R
from wavegen.kernels.rows import B, M, N
from wavegen.language.torch_op.base import Gradient
from wavegen.runtime.calling.tape import derived, new_tensor

from ._common import (
    FLOATS,
    check_number,
    check_tensors,
    is_count,
    machine_for,
    new_gradients,
    power_of_two_above,
    rounded_up,
)
from ._op import LibraryOp

Tensor = torch.Tensor
_Body = Callable[..., None]
_MOST_DIMS = 64  # of a torch tensor
_LONGEST_WHOLE_ROW = 16384  # in one workgroup
_SHORT_ROW = 256  # up to here, instructions bound the speed, so padding costs time
_WIDTHS_FOR_NORMS = 4  # whose lengths stay the same, unlike those of a softmax
_TILE_ELEMENTS = 4096
_LANES = 32
_FLAT_THREADS = 512  # of a workgroup that walks an unaligned row
_FLAT_VECTORS = 2  # that each of them takes in a step
_PART_ROWS, _PART_COLUMNS = 16, 256  # the tile that sums a weight's gradient
_PARTS_A_PROCESSOR = 8


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """As `torch.softmax`. It computes in f32."""
    if not is_count(dim) or not -_MOST_DIMS <= dim < _MOST_DIMS:
        raise wg.Error(f"dim is {dim!r}, but must be an int that names a dim of x")
    return _softmax(x, dim)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last dim. It computes in f32, and rounds once."""
    return _rms_norm(x, weight, check_number("eps", eps))


def _new_softmax(x: Tensor, dim: int) -> Tensor:
    check_tensors(FLOATS, x=x)
    if not -max(x.dim(), 1) <= dim < max(x.dim(), 1):
        raise wg.Error(f"dim is {dim!r}, but x has {x.dim()} dims")
    return new_tensor(x, x.shape)


def _run_softmax(x: Tensor, dim: int) -> Tensor:
    out = _new_softmax(x, dim)
    source, destination = _as_rows(x, dim), _as_rows(out, dim)
    kernel = _flat_kernel_for(flat_rows.flat_softmax, source, destination) or _kernel_for(
        destination, rows.softmax, rows.looped_softmax, rows.unpadded_softmax, widths=1
    )
    kernel(source, destination)
    return out


def _run_softmax_backward(out: Tensor, d_out: Tensor, dim: int) -> Tensor:
    d_x = new_tensor(out, out.shape)
    views = [_as_rows(each, dim) for each in (out, d_out, d_x)]
    kernel = _flat_kernel_for(flat_rows.flat_softmax_gradient, *views) or _kernel_for(
        views[-1], row_gradients.softmax, row_gradients.looped_softmax, widths=1
    )
    kernel(*views)
    return d_x


# Grad mode is on in a backward pass only under `create_graph`. Then these use torch's ops, which autograd can follow.


def _softmax_gradients(wanted: Sequence[bool], out: Tensor, dim: int, d_out: Tensor) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return [_softmax_backward(out, d_out, dim)]
    weights = out.float()
    return [(weights * (d_out - (weights * d_out).sum(dim, keepdim=True))).to(out.dtype)]


def _rms_norm_gradients(
    wanted: Sequence[bool], x: Tensor, weight: Tensor | None, eps: float, d_out: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    if not torch.is_grad_enabled():
        return _rms_norm_backward(x, weight, d_out, eps, wanted[0], weight is not None and wanted[1])
    row, upstream = x.float(), d_out.float() if weight is None else d_out.float() * weight
    scale = (row.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = row * scale
    d_x = (upstream - unit * (unit * upstream).mean(-1, keepdim=True)) * scale
    return d_x.to(x.dtype), None if weight is None else (unit * d_out).sum_to_size(weight.shape).to(weight.dtype)


def _new_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    check_tensors(FLOATS, x=x, **({} if weight is None else {"weight": weight}))
    if x.dim() == 0:
        raise wg.Error("x must have at least one dim")
    if weight is not None and weight.shape != x.shape[-1:]:
        raise wg.Error(f"weight has shape {tuple(weight.shape)}, but the last dim of x has size {x.shape[-1]}")
    return new_tensor(x, x.shape)


def _run_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    out = _new_rms_norm(x, weight, eps)
    source, destination = _as_rows(x, -1), _as_rows(out, -1)
    _kernel_for(destination, rows.rms_norm, rows.looped_rms_norm)(source, weight, destination, eps)
    return out


def _run_rms_norm_backward(
    x: Tensor, weight: Any, d_out: Tensor, eps: float, for_x: bool, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    source, upstream = _as_rows(x, -1), _as_rows(d_out, -1)
    d_x = new_tensor(x, x.shape) if for_x else None
    scales = new_tensor(x, source.shape[:2], torch.float32) if for_weight else None
    kernel = _kernel_for(source, row_gradients.rms_norm, row_gradients.looped_rms_norm)
    kernel(source, weight, upstream, None if d_x is None else _as_rows(d_x, -1), scales, eps)
    return d_x, None if scales is None else _weight_gradient(source[0], upstream[0], scales[0], weight.dtype)


_softmax = LibraryOp(
    "softmax(Tensor x, int dim) -> Tensor",
    _run_softmax,
    _new_softmax,
    Gradient(_softmax_gradients, lambda wanted, args, out: (out, args[1])),
)
_softmax_backward = LibraryOp(
    "softmax_backward(Tensor out, Tensor d_out, int dim) -> Tensor",
    _run_softmax_backward,
    lambda out, d_out, dim: new_tensor(out, out.shape),
)
_rms_norm = LibraryOp(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor",
    _run_rms_norm,
    _new_rms_norm,
    Gradient(_rms_norm_gradients, lambda wanted, args, out: args),
)
_rms_norm_backward = LibraryOp(
    "rms_norm_backward(Tensor x, Tensor? weight, Tensor d_out, float eps, bool for_x, bool for_weight)"
    " -> (Tensor?, Tensor?)",
    _run_rms_norm_backward,
    lambda x, weight, d_out, eps, *wanted: new_gradients((x, weight), wanted),
)


def _weight_gradient(x: Tensor, d_out: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Summed in f32, from enough parts to occupy the device."""
    count, length = x.shape
    most = max(1, machine_for(x)[1] * _PARTS_A_PROCESSOR * _PART_COLUMNS // max(length, _PART_COLUMNS))
    height = max(1, -(-count // (most * _PART_ROWS))) * _PART_ROWS
    parts = new_tensor(scales, (-(-count // height), length))
    _sum_parts(x, d_out, scales, parts, height)
    return derived(lambda parts: parts.sum(0).to(dtype), parts)


_sum_parts = wg.kernel(row_gradients.rms_norm_weight, grid={P: 1, N: _PART_COLUMNS}, loop={R: _PART_ROWS})


def _as_rows(x: Tensor, dim: int) -> Tensor:
    """As `[B, M, N]`, where N is the given dim. It is a copy only if the strides allow no such view."""
    dim %= max(x.dim(), 1)
    before, length, after = math.prod(x.shape[:dim]), math.prod(x.shape[dim : dim + 1]), math.prod(x.shape[dim + 1 :])
    return x.reshape(1, before, length) if after == 1 else x.reshape(before, length, after).transpose(1, 2)


def _flat_kernel_for(body: _Body, *views: Tensor) -> _Body | None:
    """If the rows are long, follow each other at odd addresses, and are enough to give each multiprocessor one."""
    (batch, count, length), (target, multiprocessors) = views[0].shape, machine_for(views[0])
    vector = target.vector_bytes // views[0].itemsize
    if target.serial or length <= _LONGEST_WHOLE_ROW or length % vector == 0 or batch * count < multiprocessors:
        return None
    if not all(view.is_contiguous() for view in views):
        return None
    sizes = batch * count, length, -(-length // (vector * _FLAT_THREADS)), _FLAT_THREADS, vector, 2 * vector
    return lambda *views: _flat_kernel(body, _FLAT_THREADS // target.lanes)(*(view.view(-1) for view in views), *sizes)


@cache
def _flat_kernel(body: _Body, waves: int) -> _Body:
    return wg.kernel(body, grid={M: 1}, loop={flat_rows.S: _FLAT_VECTORS}).configure(waves=waves)


def _kernel_for(
    out: Tensor, whole: _Body, looped: _Body, unpadded: _Body | None = None, *, widths: int = _WIDTHS_FOR_NORMS
) -> _Body:
    """A row of middling length is held at one of so many `widths` from one power of two to the next."""
    length, target = out.shape[2], machine_for(out)[0]
    if out.stride(2) != 1:
        return _kernel(looped, 64, 64)
    if 0 < length <= _LONGEST_WHOLE_ROW * target.max_cluster and not target.serial:
        power, is_long = power_of_two_above(length), length > _LONGEST_WHOLE_ROW
        widths = widths if _SHORT_ROW < length and not is_long else _WIDTHS_FOR_NORMS
        width = rounded_up(length, max(power // (2 * widths) if widths > 1 else power, min(power, _LANES)))
        height = None if is_long else max(1, _TILE_ELEMENTS // power)  # with None, a cluster holds the row
        if unpadded and width == length:
            return _kernel(unpadded, height)
        return lambda *args: _kernel(whole, height)(*args, width)
    if not target.serial:
        return _kernel(looped, None, None)
    step = 64 if length <= 64 else 512 if length <= 2048 else _TILE_ELEMENTS
    return _kernel(looped, _TILE_ELEMENTS // step, step)


@cache
def _kernel(body: _Body, height: int | None, *step: int | None) -> _Body:
    return wg.kernel(body, grid={B: 1, M: height}, loop=dict(zip([N], step)))
