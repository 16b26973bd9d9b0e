"""TMA descriptors of real tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import torch
from cuda.bindings import driver

from wavegen.codegen.binary import MAP_BYTES
from wavegen.ir import Interface, TensorMap, TensorSlot

from .cuda_context import check, load_module
from .packing import address_format, pack_scalars

_REMEMBERED_MAPS = 256  # for each map of a prepared call: a model's layers share one, with a weight each
_DATA_TYPES = {
    "bool": "UINT8",
    "i8": "UINT8",
    "u8": "UINT8",
    "f8e4m3": "UINT8",
    "f8e5m2": "UINT8",
    "f8e8m0": "UINT8",
    "i16": "UINT16",
    "i32": "INT32",
    "u32": "UINT32",
    "i64": "INT64",
    "f16": "FLOAT16",
    "bf16": "BFLOAT16",
    "f32": "FLOAT32",
}
_STAND_INS = ".version 7.0\n.target sm_80\n.address_size 64\n.visible .global .align 128 .b8 stand_ins[256];\n"


@cache
def _stand_ins(device: int) -> int:
    """Zeros to read, and 128 bytes on a place to write. A module's global needs no stream, even during a capture."""
    module = load_module(_STAND_INS, device)
    return int(check(driver.cuModuleGetGlobal(module, b"stand_ins"), "find a module's global"))


@lru_cache(_REMEMBERED_MAPS)  # so that a call with other scalars encodes nothing anew
def _encoder(
    map: TensorMap, slot: TensorSlot, shape: torch.Size, steps: tuple[int, ...], device: int
) -> Callable[[int], bytes]:
    """The map for a tensor of this shape and these strides, by its address."""
    empty = shape.numel() == 0  # a map has no size 0, so one element stands in
    sizes = [1 if empty else shape[axis] for axis in map.axes]
    strides = [slot.dtype.bytes]
    for axis, size, inner_size in zip(map.axes[1:], sizes[1:], sizes):
        packed = -(-inner_size * strides[-1] // 16) * 16  # torch leaves any stride on an axis of size 1
        strides.append(steps[axis] * slot.dtype.bytes if size > 1 else packed)
    data_type = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[slot.dtype.name]}")
    swizzle = f"{map.swizzle}B" if map.swizzle else "NONE"
    layout = (
        [driver.cuuint64_t(size) for size in sizes],
        [driver.cuuint64_t(stride) for stride in strides[1:] or [16]],  # unused at rank 1, but may not be null
        [driver.cuuint32_t(extent) for extent in map.box],
        [driver.cuuint32_t(1) for _ in sizes],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    doing = f"describe {slot.name} (shape {tuple(shape)}, strides {steps}) for TMA"

    @lru_cache(_REMEMBERED_MAPS)
    def encode(address: int) -> bytes:
        if empty:
            address = _stand_ins(device) + 128 * slot.written
        encoded = check(driver.cuTensorMapEncodeTiled(data_type, len(sizes), address, *layout), doing)
        return ctypes.string_at(encoded.getPtr(), MAP_BYTES)

    return encode


def block_packer(
    interface: Interface, tensors: Sequence[torch.Tensor], scalars: Sequence[float], device: int
) -> Callable[[list[int]], bytes]:
    """The argument block, by the tensors' addresses. The device's context must be current when it is called."""
    encoders = [
        (map.tensor, _encoder(map, interface.tensors[map.tensor], tensor.shape, tensor.stride(), device))
        for map in interface.maps
        for tensor in [tensors[map.tensor]]
    ]
    words, pack = pack_scalars(interface, scalars), address_format(interface).pack
    return lambda addresses: b"".join(
        [*[encode(addresses[slot]) for slot, encode in encoders], pack(*addresses), words]
    )
