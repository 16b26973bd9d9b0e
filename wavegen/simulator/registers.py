"""How values are held.

A vector is an array of shape (length, lanes). A scalar is an array of shape (lanes,), or a NumPy scalar while all
lanes are known to agree. NumPy has no bf16, fp8 or fp4, so those are held as their bits.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import torch

from wavegen.ir import DType, bf16, boolean, f4e2m1, f8e4m3, f8e5m2, f8e8m0, f16, f32, i8, i16, i32, i64, u8, u32

from .errors import Fault

Register: TypeAlias = Any

STORAGE: dict[DType, Any] = {
    boolean: np.bool_,
    i32: np.int32,
    i64: np.int64,
    f16: np.float16,
    bf16: np.uint16,
    f32: np.float32,
    i8: np.int8,
    u8: np.uint8,
    i16: np.int16,
    u32: np.uint32,
    f8e4m3: np.uint8,
    f8e5m2: np.uint8,
    f8e8m0: np.uint8,
    f4e2m1: np.uint8,
}
_FLOAT8_VALUES = {
    dtype: torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype.torch_name)).float().numpy()
    for dtype in (f8e4m3, f8e5m2, f8e8m0)
}
_FLOAT4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_EVEN_FIRST = np.array([0, 2, 4, 6, 1, 3, 5, 7], np.uint8)  # so that the first of two that are as near is the even one


def widen(value: Register, dtype: DType) -> Register:
    """As f32."""
    if dtype == f4e2m1:
        return _FLOAT4_VALUES[value]
    if dtype in _FLOAT8_VALUES:
        return _FLOAT8_VALUES[dtype][value]
    return (value.astype(np.uint32) << np.uint32(16)).view(np.float32) if dtype == bf16 else value.astype(np.float32)


def convert(value: Register, source: DType, result: DType) -> Register:
    if source.is_float or result.is_float:
        value = widen(value, source)
    if result == f4e2m1:
        distances = np.abs(np.subtract.outer(np.fmin(np.abs(value), 6), _FLOAT4_VALUES[_EVEN_FIRST]))
        return _EVEN_FIRST[distances.argmin(-1)] + np.uint8(8) * (np.signbit(value) & ~np.isnan(value))
    if result in _FLOAT8_VALUES:
        wide = torch.from_numpy(np.array(value.clip(-448, 448) if result == f8e4m3 else value))
        return wide.to(getattr(torch, result.torch_name)).view(torch.uint8).numpy()
    if result == bf16:
        bits = value.view(np.uint32)
        rounded = (bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)
        return np.where(np.isnan(value), 0x7FFF, rounded).astype(np.uint16)
    if source.is_float and result.kind == "int":
        low, high = (STORAGE[result](limit) for limit in result.limits)
        above, below = value >= float(int(high) + 1), value <= float(low)
        inside = np.where(above | below | np.isnan(value), 0, value).astype(STORAGE[result])
        return np.where(above, high, np.where(below, low, inside))
    return value.astype(STORAGE[result])


def number(value: float, dtype: DType) -> Register:
    return convert(np.float32(value), f32, dtype)[()] if dtype.is_float else STORAGE[dtype](value)


def spread(value: Register, *shape: int) -> np.ndarray:
    if value.shape == shape:
        return value
    result = np.empty(shape, value.dtype)
    result[...] = value
    return result


def uniform(value: Register, what: str) -> int:
    if not value.ndim:
        return int(value)
    if (value != value[0]).any():
        lane = int(np.argmax(value != value[0]))
        raise Fault(f"needs the same {what} in all lanes, but lane 0 has {value[0]} and lane {lane} has {value[lane]}")
    return int(value[0])
