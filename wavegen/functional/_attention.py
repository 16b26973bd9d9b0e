"""`attention`: its checks, and a tile for each head dim."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

import wavegen as wg
from wavegen.kernels import attention as kernels
from wavegen.kernels.attention import MILD_SCALES, B, H, M, N
from wavegen.targets import Target

from ._common import FLOATS, check_number, check_same_dtype, check_tensors, machine_for

_LARGEST_HEAD_DIM = 256
_LONG = 8192  # from here on, what a tile wastes at its edge no longer counts


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool = False,
    window: tuple[int | None, int | None] | None = None, scale: float | None = None, softcap: float | None = None,
    return_lse: bool = False,
) -> Any:  # fmt: skip
    """`softmax(scale * q @ k.T) @ v` for q `[B, H, Sq, D]`, k `[B, Hkv, Sk, D]` and v `[B, Hkv, Sk, E]`.

    `causal` and `window=(left, right)` align the last query with the last key, where torch's `is_causal` aligns the
    first. `softcap=c` turns a score s into `c * tanh(s / c)`. A row with no key gives zeros. With `return_lse`, the
    result is a pair whose second part is each row's log-sum-exp, in f32.
    """
    _check_operands(q, k, v)
    for name, flag in (("causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise wg.Error(f"{name} must be True or False, not {flag!r}")
    batch, heads, queries, depth = q.shape
    left, right = _window_sides(window, max(queries, k.shape[2]))
    right = 0 if causal else right
    scale = max(depth, 1) ** -0.5 if scale is None else check_number("scale", scale)
    if softcap is not None and not 0 < check_number("softcap", softcap) < math.inf:
        raise wg.Error(f"softcap must be positive and finite, not {softcap}")

    out = q.new_empty((batch, heads, queries, v.shape[3]))
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if return_lse else None
    limited = left is not None or right is not None
    target, head_dim = machine_for(q)[0], max(depth, v.shape[3])
    # Two workgroups that see the same keys can share their loads, if TMA makes those.
    paired = target.tma and head_dim > 64 and not limited and queries >= _LONG and all(map(_suits_tma, (k, v)))
    _kernel(*_tiles(target, head_dim, queries, k.shape[2], limited), 2 if paired and q.itemsize == 2 else None)(
        q, k, v, out, lse, scale, float(softcap or 1), left or 0, right or 0,
        mild_scale=MILD_SCALES[0] < (softcap or scale) < MILD_SCALES[1], capped=softcap is not None,
        limit_left=left is not None, limit_right=right is not None,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def _check_operands(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    check_tensors(FLOATS, q=q, k=k, v=v)
    check_same_dtype(q=q, k=k, v=v)
    if q.dtype == torch.float32 and not q.is_cpu:
        raise wg.Error("q is float32, which attention takes on the CPU only; cast q, k and v to bfloat16 or float16")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 4:
            raise wg.Error(f"{name} must be [batch, heads, length, dim], but has shape {tuple(x.shape)}")
        if x.shape[3] > _LARGEST_HEAD_DIM:
            raise wg.Error(f"{name} has head dim {x.shape[3]}, but the largest is {_LARGEST_HEAD_DIM}")
    if k.shape[:3] != v.shape[:3]:
        raise wg.Error(f"k {tuple(k.shape)} and v {tuple(v.shape)} must agree in batch, heads and length")
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise wg.Error(f"q {tuple(q.shape)} and k {tuple(k.shape)} must agree in batch and head dim")
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise wg.Error(f"q has {q.shape[1]} heads, which is no multiple of the {k.shape[1]} that k and v have")


def _window_sides(window: object, longest: int) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2 or not all(
        side is None or (type(side) is int and side >= 0) for side in window
    ):  # fmt: skip
        raise wg.Error(f"window must be (left, right), each None or an int that is not negative, not {window!r}")
    left, right = (None if side is None else min(side, longest) for side in window)
    return left, right


def _suits_tma(x: torch.Tensor) -> bool:
    *strides, last = x.stride()
    return last == 1 and x.numel() > 0 and x.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in strides)


def _tiles(target: Target, head_dim: int, queries: int, keys: int, limited: bool) -> tuple[int, int]:
    """Queries for each workgroup, and keys for each step. They shrink by themselves where a device has less room."""
    long = keys >= _LONG
    if target.serial:
        return 16 if queries <= 16 else 128, 128
    rows = 64 if queries <= 64 else 128
    if not target.tma:
        return rows, 128 if 64 < head_dim <= 128 else 64
    if head_dim <= 64:
        return (192, 128) if queries > 2048 else (256, 64) if queries > 128 else (rows, 128)
    if head_dim <= 128:
        return rows, 176 if long and not limited else 128
    return rows, 96 if head_dim <= 192 else 80 if long else 64


@cache
def _kernel(rows: int, keys: int, cluster: int | None = None) -> Callable[..., None]:
    return wg.kernel(kernels.attention, grid={B: 1, H: 1, M: rows}, loop={N: keys}).configure(cluster=cluster)
