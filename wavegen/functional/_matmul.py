"""`matmul`: torch's shapes and broadcasting, and a tile for each shape."""

from __future__ import annotations

import math
from functools import cache, lru_cache, partial
from typing import Any

import torch

import wavegen as wg
from wavegen.kernels.gemm import A, B, K, M, N, Precision, batched_gemm, gemm
from wavegen.language.kernel import Kernel
from wavegen.runtime.launch import Prepared
from wavegen.runtime.memo import Memo
from wavegen.simulator import active_simulation
from wavegen.targets import Target

from ._common import BYTES, FLOATS, check_same_dtype, check_tensors, geometry, machine_for, power_of_two_above

_DTYPES = (*FLOATS, *BYTES, torch.int32, torch.int64)
_WIDER_RESULTS = {torch.int8: torch.int32, torch.float8_e4m3fn: torch.float32}
_STEP_BYTES = 128  # of a row of each operand
_USES_WORTH_A_COPY = 128
# With the share of the largest one's speed that each reaches.
_HOPPER_TILES = {(128, 256): 1.0, (256, 128): 0.99, (128, 192): 0.95, (128, 128): 0.85, (64, 128): 0.6, (64, 64): 0.4}
_STEPS_WORTH_A_SPLIT = 8
# A small product takes less time than its checks.
_LAUNCHES: Memo[tuple[Prepared, tuple[int, ...], torch.dtype]] = Memo(1024)


def matmul(
    a: torch.Tensor, b: torch.Tensor, *, out_dtype: torch.dtype | None = None, precision: Precision = None
) -> torch.Tensor:
    """`a @ b`, for vectors, matrices and broadcast batches of them. Floats accumulate in f32.

    int8 gives int32 and fp8 gives f32, unless `out_dtype` says otherwise. f32 may ask for `precision="tf32"`.
    """
    try:
        launch, shape, dtype = _LAUNCHES[_call_key(a, b, out_dtype, precision)]
    except Exception:  # new, or bad: the checks tell which
        launch = None
    if launch:
        c = a.new_empty(*shape, dtype=dtype)
        launch((a, b, c))
        return c
    check_tensors(_DTYPES, a=a, b=b)
    check_same_dtype(a=a, b=b)
    left, right = a.shape, b.shape
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise wg.Error(f"cannot multiply a of shape {tuple(left)} by b of shape {tuple(right)}")
    if precision is not None and (precision != "tf32" or a.dtype != torch.float32):
        raise wg.Error(f'precision is None, or "tf32" for float32 operands; here it is {precision!r} for {a.dtype}')
    dtype, tracked = result_dtype(a.dtype, out_dtype), (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
    if tracked and dtype != a.dtype:
        raise wg.Error(f"a product of {a.dtype} into {dtype} has no gradient; call it under torch.no_grad()")
    again = partial(matmul, out_dtype=out_dtype, precision=precision)
    if len(right) == 1:
        return again(a, b[:, None]).squeeze(-1)
    if len(left) == 1:
        return again(a[None], b).squeeze(-2)
    if len(left) > len(right) == 2 and a.is_contiguous():
        return again(a.view(math.prod(left[:-1]), left[-1]), b).view(*left[:-1], right[1])
    if tracked:
        return _Product.apply(a, b, precision)
    if precision or a.dtype in BYTES:
        a, b = along_depth(a, right[-1]), along_depth(b.mT, left[-2]).mT
    if len(left) > 2 or len(right) > 2:
        return _batched(a, b, dtype, precision)
    c = a.new_empty((left[0], right[1]), dtype=dtype)
    kernel = _kernel_for(False, 1, *left, right[1], a.dtype, precision, *machine_for(a))
    kernel(a, b, c, precision=precision)
    _LAUNCHES.get_or_make(
        _call_key(a, b, out_dtype, precision),
        lambda: (kernel._unchecked(a, b, c, precision=precision), tuple(c.shape), dtype),
    )
    return c


def result_dtype(dtype: torch.dtype, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is None:
        return _WIDER_RESULTS.get(dtype, dtype)
    allowed = FLOATS if dtype.is_floating_point else (*FLOATS, torch.int32, torch.int64)
    if out_dtype not in allowed:
        raise wg.Error(f"out_dtype is {out_dtype!r}, but for {dtype} it must be one of {', '.join(map(str, allowed))}")
    return out_dtype


def along_depth(x: torch.Tensor, uses: int) -> torch.Tensor:
    """`x[..., K]`, stored along K if that pays. Tensor cores transpose only 16-bit operands, and a kernel slowly."""
    return x.contiguous() if x.is_cuda and x.stride(-1) != 1 and uses > _USES_WORTH_A_COPY else x


def _call_key(a: torch.Tensor, b: torch.Tensor, *options: object) -> tuple[object, ...]:
    simulation = active_simulation()
    return geometry(a), geometry(b), simulation and (simulation.target, simulation.multiprocessors), options


class _Product(torch.autograd.Function):
    """Of operands that `matmul` takes as they are: a view made in `forward` could not be changed in place later."""

    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor, precision: Precision) -> torch.Tensor:
        wants_a, wants_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        ctx.shapes, ctx.multiply = (a.shape, b.shape), partial(matmul, precision=precision)
        return ctx.multiply(a, b)

    @staticmethod
    def backward(ctx: Any, d_c: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        (a, b), (a_shape, b_shape) = ctx.saved_tensors, ctx.shapes
        if 1 not in d_c.stride()[-2:]:  # as from a sum; a copy costs less than loading it element by element
            d_c = d_c.contiguous()
        d_a = None if b is None else ctx.multiply(d_c, b.mT).sum_to_size(a_shape)
        if a is not None and len(b_shape) == 2:
            a, d_c = a.flatten(0, -2), d_c.flatten(0, -2)
        return d_a, None if a is None else ctx.multiply(a.mT, d_c).sum_to_size(b_shape), None


def _batched(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, precision: Precision) -> torch.Tensor:
    try:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except RuntimeError:
        raise wg.Error(f"the batches of a {tuple(a.shape)} and b {tuple(b.shape)} do not broadcast") from None
    (m, k), n = a.shape[-2:], b.shape[-1]
    c = a.new_empty((*batch, m, n), dtype=dtype)
    views = (x.expand(*batch, -1, -1).reshape(math.prod(batch[:-1]), batch[-1], *x.shape[-2:]) for x in (a, b, c))
    _kernel_for(True, math.prod(batch), m, k, n, a.dtype, precision, *machine_for(a))(*views, precision=precision)
    return c


@lru_cache(maxsize=1024)
def _kernel_for(
    batched: bool, batch: int, m: int, k: int, n: int, dtype: torch.dtype, precision: Precision, target: Target,
    parallel: int,
) -> Kernel:  # fmt: skip
    def count(rows: int, columns: int) -> int:
        return batch * -(-m // rows) * -(-n // columns)

    def at_most(size: int, tile: int) -> int:
        return min(tile, max(16, power_of_two_above(size)))

    if target.serial:
        return _kernel(batched, at_most(m, 256), at_most(n, 256), at_most(k, 256))
    has_atom = any(dtype == each for atom in target.atoms for each in atom.dtypes) or dtype == torch.float8_e4m3fn
    if not has_atom or (dtype == torch.float32 and not precision):
        return _kernel(batched, at_most(m, 128), at_most(n, 128), 16)
    step = _STEP_BYTES // dtype.itemsize
    if not target.tma:
        return _kernel(batched, at_most(m, 128), at_most(n, 128), step if dtype.itemsize > 1 else 64)

    def rounds(rows: int, columns: int, paired: bool) -> int:
        """A cluster doubles the tile's shorter side."""
        doubled = (2 * rows, columns) if rows <= columns else (rows, 2 * columns)
        return -(-count(*doubled) // max(parallel // 2, 1)) if paired else -(-count(rows, columns) // parallel)

    def time(choice: tuple[int, int, bool]) -> float:
        # Shared loads spare the L2 cache, but in a single round that does not pay for the cluster's start.
        gain = (1.05 if rounds(*choice) > 1 else 0.95) if choice[2] else 1
        return rounds(*choice) * choice[0] * choice[1] / _HOPPER_TILES[choice[:2]] / gain

    two_accumulators = dtype == torch.float8_e4m3fn  # see the kernel
    if min(m, n) <= 32:  # memory bound: many narrow tiles, with deep steps so that much is in flight
        (rows, columns), depth, paired = (at_most(m, 32), 64) if m <= n else (64, at_most(n, 32)), 4 * step, False
    else:
        tiles = [tile for tile in _HOPPER_TILES if not two_accumulators or max(tile) <= 128]
        choices = [(*tile, paired) for tile in tiles for paired in (False, True)]
        (rows, columns, paired), depth = min(choices, key=time), step
    most = min(parallel // max(count(rows, columns), 1), k // (depth * _STEPS_WORTH_A_SPLIT), 8)
    splittable = most > 1 and dtype.is_floating_point and not two_accumulators
    splits = power_of_two_above(most + 1) // 2 if splittable else None
    return _kernel(batched, rows, columns, depth, splits, None if paired else 1)


@cache
def _kernel(
    batched: bool, rows: int, columns: int, depth: int, splits: int | None = None, cluster: int | None = None
) -> Kernel:
    grid = ({A: 1, B: 1} if batched else {}) | {M: rows, N: columns}
    kernel = wg.kernel(batched_gemm if batched else gemm, grid=grid, loop={K: depth})
    return kernel.configure(splits=splits, cluster=cluster)
