"""`matmul`: torch's shapes and broadcasting, and a tile for each shape."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import torch

import wavegen as wg
from wavegen.kernels.gemm import A, B, K, M, N, batched_gemm, gemm
from wavegen.language.kernel import Kernel
from wavegen.runtime.launch import Prepared
from wavegen.runtime.memo import Memo
from wavegen.simulator import active_simulation
from wavegen.targets import Target

from ._common import FLOATS, check_same_dtype, check_tensors, machine_for, power_of_two_above

_DTYPES = (*FLOATS, torch.int32, torch.int64)
# With the share of the largest one's speed that each reaches.
_HOPPER_TILES = {(128, 256): 1.0, (256, 128): 0.99, (128, 192): 0.95, (128, 128): 0.85, (64, 128): 0.6, (64, 64): 0.4}
_STEPS_WORTH_A_SPLIT = 8
_LAUNCHES: Memo[tuple[Prepared, tuple[int, ...]]] = Memo(1024)  # a small product takes less time than its checks


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b`, for vectors, matrices and broadcast batches of them. Floats accumulate in f32."""
    try:
        launch, shape = _LAUNCHES[_geometry(a, b)]
    except Exception:  # new, or bad: the checks tell which
        launch = None
    if launch:
        c = a.new_empty(*shape)
        launch((a, b, c))
        return c
    check_tensors(_DTYPES, a=a, b=b)
    check_same_dtype(a=a, b=b)
    left, right = a.shape, b.shape
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise wg.Error(f"cannot multiply a of shape {tuple(left)} by b of shape {tuple(right)}")
    tracked = (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
    if len(left) == len(right) == 2:
        if tracked:
            return _Product.apply(a, b)
        c = a.new_empty((left[0], right[1]))
        kernel = _kernel_for(False, 1, *left, right[1], a.element_size(), *machine_for(a))
        kernel(a, b, c)
        _LAUNCHES.get_or_make(_geometry(a, b), lambda: (kernel._unchecked(a, b, c), tuple(c.shape)))
        return c
    if len(right) == 1:
        return matmul(a, b[:, None]).squeeze(-1)
    if len(left) == 1:
        return matmul(a[None], b).squeeze(-2)
    if len(right) == 2 and a.is_contiguous():
        return matmul(a.view(math.prod(left[:-1]), left[-1]), b).view(*left[:-1], right[1])
    return _Product.apply(a, b) if tracked else _batched(a, b)


def _geometry(a: torch.Tensor, b: torch.Tensor) -> tuple[object, ...]:
    """All that the checks and the launch of two matrices depend on."""
    first, second, simulation = a.data_ptr(), b.data_ptr(), active_simulation()
    return (
        type(a), a.dtype, a.shape, a.stride(), a.device, a.is_neg(), first and first & 15 | 16,
        type(b), b.dtype, b.shape, b.stride(), b.device, b.is_neg(), second and second & 15 | 16,
        torch.is_grad_enabled() and (a.requires_grad or b.requires_grad),
        simulation and (simulation.target, simulation.multiprocessors),
    )  # fmt: skip


class _Product(torch.autograd.Function):
    """Of operands that `matmul` takes as they are: a view made in `forward` could not be changed in place later."""

    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        wants_a, wants_b = ctx.needs_input_grad
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        ctx.shapes = a.shape, b.shape
        return matmul(a, b)

    @staticmethod
    def backward(ctx: Any, d_c: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        (a, b), (a_shape, b_shape) = ctx.saved_tensors, ctx.shapes
        if 1 not in d_c.stride()[-2:]:  # as from a sum; a copy costs less than loading it element by element
            d_c = d_c.contiguous()
        d_a = None if b is None else matmul(d_c, b.mT).sum_to_size(a_shape)
        if a is not None and len(b_shape) == 2:
            a, d_c = a.flatten(0, -2), d_c.flatten(0, -2)
        return d_a, None if a is None else matmul(a.mT, d_c).sum_to_size(b_shape)


def _batched(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    try:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except RuntimeError:
        raise wg.Error(f"the batches of a {tuple(a.shape)} and b {tuple(b.shape)} do not broadcast") from None
    (m, k), n = a.shape[-2:], b.shape[-1]
    c = a.new_empty((*batch, m, n))
    views = (x.expand(*batch, -1, -1).reshape(math.prod(batch[:-1]), batch[-1], *x.shape[-2:]) for x in (a, b, c))
    _kernel_for(True, math.prod(batch), m, k, n, a.element_size(), *machine_for(a))(*views)
    return c


@lru_cache(maxsize=1024)
def _kernel_for(
    batched: bool, batch: int, m: int, k: int, n: int, element_size: int, target: Target, parallel: int
) -> Kernel:
    def count(rows: int, columns: int) -> int:
        return batch * -(-m // rows) * -(-n // columns)

    def at_most(size: int, tile: int) -> int:
        return min(tile, max(16, power_of_two_above(size)))

    if target.serial:
        return _kernel(batched, at_most(m, 256), at_most(n, 256), at_most(k, 256))
    if element_size > 2:
        return _kernel(batched, at_most(m, 128), at_most(n, 128), 16)
    if not target.tma:
        return _kernel(batched, at_most(m, 128), at_most(n, 128), 64)

    def rounds(rows: int, columns: int, paired: bool) -> int:
        """A cluster doubles the tile's shorter side."""
        doubled = (2 * rows, columns) if rows <= columns else (rows, 2 * columns)
        return -(-count(*doubled) // max(parallel // 2, 1)) if paired else -(-count(rows, columns) // parallel)

    def time(choice: tuple[int, int, bool]) -> float:
        # Shared loads spare the L2 cache, but in a single round that does not pay for the cluster's start.
        gain = (1.05 if rounds(*choice) > 1 else 0.95) if choice[2] else 1
        return rounds(*choice) * choice[0] * choice[1] / _HOPPER_TILES[choice[:2]] / gain

    if min(m, n) <= 32:  # memory bound: many narrow tiles, with deep steps so that much is in flight
        (rows, columns), depth, paired = (at_most(m, 32), 64) if m <= n else (64, at_most(n, 32)), 256, False
    else:
        choices = [(*tile, paired) for tile in _HOPPER_TILES for paired in (False, True)]
        (rows, columns, paired), depth = min(choices, key=time), 64
    most = min(parallel // max(count(rows, columns), 1), k // (depth * _STEPS_WORTH_A_SPLIT), 8)
    splits = power_of_two_above(most + 1) // 2 if most > 1 else None
    return _kernel(batched, rows, columns, depth, splits, None if paired else 1)


@cache
def _kernel(
    batched: bool, rows: int, columns: int, depth: int, splits: int | None = None, cluster: int | None = None
) -> Kernel:
    grid = ({A: 1, B: 1} if batched else {}) | {M: rows, N: columns}
    kernel = wg.kernel(batched_gemm if batched else gemm, grid=grid, loop={K: depth})
    return kernel.configure(splits=splits, cluster=cluster)
