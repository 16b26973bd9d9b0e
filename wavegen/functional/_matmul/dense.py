"""`matmul`: torch's shapes and broadcasting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch

import wavegen as wg
from wavegen.functional._autocast import Autocast, autocast_dtype
from wavegen.functional._common import (
    BYTES,
    FLOATS,
    FP8,
    check_same_dtype,
    check_tensors,
    machine_for,
    power_of_two_above,
)
from wavegen.functional._op import LibraryOp
from wavegen.kernels.gemm import A, B, K, M, N, Precision, batched_gemm, gemm
from wavegen.language.kernel import Kernel
from wavegen.language.torch_op.base import Gradient
from wavegen.runtime.calling.tape import new_tensor
from wavegen.targets import Target

Tensor = torch.Tensor

_DTYPES = (*FLOATS, *BYTES, torch.int32, torch.int64)
_WIDER_RESULTS = {torch.int8: torch.int32, **dict.fromkeys(FP8, torch.float32)}
_USES_WORTH_A_COPY = 128
# With the share of the largest one's speed that each reaches.
_FMA_TILES = {(256, 128): 1.0, (128, 128): 0.96, (64, 128): 0.92, (64, 64): 0.7}  # the last is an estimate


def matmul(a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, precision: Precision = None) -> Tensor:
    """`a @ b`, for vectors, matrices and broadcast batches of them. Floats accumulate in f32.

    int8 gives int32 and fp8 gives f32, unless `out_dtype` says otherwise. f32 may ask for `precision="tf32"`.
    """
    if precision is not None and precision != "tf32":
        raise wg.Error(f'precision is None, or "tf32" for float32 operands; here it is {precision!r}')
    if out_dtype is not None:
        check_out_dtype(out_dtype)
    return _product(a, b, out_dtype, precision)


def _new_product(a: Tensor, b: Tensor, out_dtype: torch.dtype | None, precision: Precision) -> Tensor:
    check_tensors(_DTYPES, a=a, b=b)
    check_same_dtype(a=a, b=b)
    left, right = a.shape, b.shape
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise wg.Error(f"cannot multiply a of shape {tuple(left)} by b of shape {tuple(right)}")
    if precision is not None and a.dtype != torch.float32:
        raise wg.Error(f'precision is None, or "tf32" for float32 operands; here it is {precision!r} for {a.dtype}')
    try:
        batch = torch.broadcast_shapes(left[:-2], right[:-2]) if len(left) > 2 < len(right) else left[:-2] + right[:-2]
    except RuntimeError:
        raise wg.Error(f"the batches of a {tuple(left)} and b {tuple(right)} do not broadcast") from None
    return new_tensor(a, (*batch, *left[-2:-1], *right[1:][-1:]), result_dtype(a.dtype, out_dtype))


def _multiply(a: Tensor, b: Tensor, out_dtype: torch.dtype | None, precision: Precision) -> Tensor:
    result = c = _new_product(a, b, out_dtype, precision)
    if b.dim() == 1:
        b, c = b[:, None], c[..., None]
    if a.dim() == 1:
        a, c = a[None], c.unsqueeze(-2)
    if a.dim() > b.dim() == 2 and a.is_contiguous():
        a, c = a.flatten(0, -2), c.flatten(0, -2)
    *batch, m, n = c.shape
    if precision or a.dtype in BYTES:
        a, b = along_depth(a, n), along_depth(b.mT, m).mT
    if batch:
        a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
        a, b, c = (x.reshape(math.prod(batch[:-1]), batch[-1], *x.shape[-2:]) for x in (a, b, c))
    kernel = _kernel_for(bool(batch), math.prod(batch), m, n, a.dtype, precision, *machine_for(a))
    kernel(a, b, c, precision=precision)
    return result


def _check_gradient(a: Any, b: Any, out_dtype: torch.dtype | None, precision: Precision) -> None:
    if isinstance(a, Tensor):
        operands = a.dtype if precision else autocast_dtype(a)
        if (dtype := result_dtype(operands, out_dtype)) != operands:
            raise wg.Error(f"a product of {operands} into {dtype} has no gradient; call it under torch.no_grad()")


def _keep(wanted: Sequence[bool], args: Sequence[Any], c: Tensor) -> Sequence[Any]:
    a, b, _, precision = args
    return a if wanted[1] else None, b if wanted[0] else None, a.shape, b.shape, precision


def _gradients(
    wanted: Sequence[bool],
    a: Tensor,
    b: Tensor,
    a_shape: torch.Size,
    b_shape: torch.Size,
    precision: Precision,
    d_c: Tensor,
) -> tuple[Tensor | None, Tensor | None]:
    d_c = d_c.unsqueeze(-1) if len(b_shape) == 1 else d_c
    d_c = d_c.unsqueeze(-2) if len(a_shape) == 1 else d_c
    if 1 not in d_c.stride()[-2:]:  # as from a sum; a copy costs less than loading it element by element
        d_c = d_c.contiguous()
    d_a = d_b = None
    if wanted[0]:
        d_a = _product(d_c, b[None] if b.dim() == 1 else b.mT, None, precision).sum_to_size(a_shape)
    if wanted[1]:
        a = torch.atleast_2d(a)
        if len(b_shape) <= 2:
            a, d_c = a.flatten(0, -2), d_c.flatten(0, -2)
        d_b = _product(a.mT, d_c, None, precision)
        d_b = d_b[:, 0] if len(b_shape) == 1 else d_b.sum_to_size(b_shape)
    return d_a, d_b


_product = LibraryOp(
    "matmul(Tensor a, Tensor b, ScalarType? out_dtype, str? precision) -> Tensor",
    _multiply,
    _new_product,
    Gradient(_gradients, _keep, _check_gradient),
    Autocast(("a", "b"), unless="precision"),
)


def check_out_dtype(out_dtype: object) -> None:
    if not isinstance(out_dtype, torch.dtype | None):
        raise wg.Error(f"out_dtype is {out_dtype!r}, but must be a torch.dtype")


def result_dtype(dtype: torch.dtype, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is None:
        return _WIDER_RESULTS.get(dtype, dtype)
    allowed = FLOATS if dtype.is_floating_point else (*FLOATS, torch.int32, torch.int64)
    if out_dtype not in allowed:
        raise wg.Error(f"out_dtype is {out_dtype!r}, but for {dtype} it must be one of {', '.join(map(str, allowed))}")
    return out_dtype


def along_depth(x: Tensor, uses: int) -> Tensor:
    """`x[..., K]`, stored along K if that pays. Tensor cores transpose only 16-bit operands, and a kernel slowly."""
    return x.contiguous() if x.is_cuda and x.stride(-1) != 1 and uses > _USES_WORTH_A_COPY else x


@lru_cache(maxsize=1024)
def _kernel_for(
    batched: bool, batch: int, m: int, n: int, dtype: torch.dtype, precision: Precision, target: Target, parallel: int
) -> Kernel:
    """The compiler picks the tiles, except where others were measured and it has not been shown to match them."""

    def count(rows: int, columns: int) -> int:
        return batch * -(-m // rows) * -(-n // columns)

    def at_most(size: int, tile: int) -> int:
        return min(tile, max(16, power_of_two_above(size)))

    if target.serial:
        return _kernel(batched)
    has_atom = any(dtype == each for atom in target.atoms for each in atom.dtypes) or dtype in FP8
    if not has_atom or (dtype == torch.float32 and not precision):
        if not target.tma or dtype.itemsize != 4:
            return _kernel(batched, at_most(m, 128), at_most(n, 128), 16)
        rows, columns = min(
            _FMA_TILES, key=lambda tile: -(-count(*tile) // parallel) * math.prod(tile) / _FMA_TILES[tile]
        )
        return _kernel(batched, at_most(m, rows), at_most(n, columns), 32, cluster=1)
    fills_device = min(m, n) > 64 and count(128, 128) > parallel
    if fills_device and not target.tma:
        return _kernel(batched, 128, 128, 32 if dtype.itemsize == 4 else 64)
    if fills_device and dtype in FP8:
        return _kernel(batched, 128, 128, 128)
    # In a single wave of workgroups, shared loads do not pay for the cluster's start.
    return _kernel(batched, cluster=1 if fills_device and count(128, 256) <= parallel else None)


@cache
def _kernel(
    batched: bool,
    rows: int | None = None,
    columns: int | None = None,
    depth: int | None = None,
    cluster: int | None = None,
) -> Kernel:
    grid: dict[Any, int | None] = {**({A: 1, B: 1} if batched else {}), M: rows, N: columns}
    return wg.kernel(batched_gemm if batched else gemm, grid=grid, loop={K: depth}).configure(cluster=cluster)
