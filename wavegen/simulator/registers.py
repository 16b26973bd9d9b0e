"""How values are held.

A vector is an array of shape (length, lanes). A scalar is an array of shape (lanes,), or a NumPy scalar while all
lanes are known to agree. NumPy has no bf16 or f8e4m3, so those are held as their bits.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import torch

from wavegen.ir import DType, bf16, boolean, f8e4m3, f16, f32, i8, i32, i64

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
    f8e4m3: np.uint8,
}
_FLOAT8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def widen(value: Register, dtype: DType) -> Register:
    """As f32."""
    if dtype == f8e4m3:
        return _FLOAT8_VALUES[value]
    return (value.astype(np.uint32) << np.uint32(16)).view(np.float32) if dtype == bf16 else value.astype(np.float32)


def convert(value: Register, source: DType, result: DType) -> Register:
    if source.is_float or result.is_float:
        value = widen(value, source)
    if result == f8e4m3:
        saturated = torch.from_numpy(np.array(value)).clamp(-448, 448)
        return saturated.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    if result == bf16:
        bits = value.view(np.uint32)
        rounded = (bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)
        return np.where(np.isnan(value), 0x7FFF, rounded).astype(np.uint16)
    if source.is_float and result.kind == "int":
        low, high = (STORAGE[result](limit) for limit in result.limits)
        inside = np.where(np.abs(value) < -float(low), value, 0).astype(STORAGE[result])
        return np.where(value >= -float(low), high, np.where(value <= float(low), low, inside))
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
