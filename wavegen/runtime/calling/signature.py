"""What a kernel is specialised on. The less this tells apart, the fewer lengths compile anew."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from wavegen.ir.attributes import TENSOR
from wavegen.ir.intervals import index_dtype_for, passes_check
from wavegen.ir.source import LONGEST_STEP, Records, Signature, TensorSignature, Traced
from wavegen.ops.context import refuse
from wavegen.targets import Target

from .arguments import Arguments

ALIGNMENT = 16
_LEAST_VECTOR = 4  # bytes; pairs of bytes are not worth a binary of their own
BEYOND_OFFSETS = 2**44  # a view of freed storage has its offset for an address, which is never this large
WIDE_SPAN = 2**31 - 2**24  # with room for the part of a tile that lies past the end


def signature_of(arguments: Arguments, traced: Traced, aliases: Mapping[str, str], target: Target) -> Signature:
    for name in sorted(arguments.block_masks.keys() & {*traced.written, *aliases, *aliases.values()}):
        raise refuse(f"{name} is a wg.BlockMask, but the kernel writes to its memory; pass its .tensor")
    tensors = []
    for name, tensor in arguments.tensors.items():
        strides = meaningful_strides(tensor)
        unit_axis = _unit_axis(tensor, [dim in traced.whole for dim in traced.tensors[name].dims])
        aligned, vector, records = False, 0, None
        if unit_axis is not None and target.backend != "cpu" and tensor.numel() and name in traced.in_tiles:
            aligned, vector = _alignment(tensor, unit_axis) == ALIGNMENT, _vector_bytes(tensor, unit_axis)
            records = _records(tensor, unit_axis, name, traced)
        axes = list(enumerate(zip(tensor.shape, tensor.stride())))
        broadcast = tuple(axis for axis, (size, stride) in axes if size > 1 and stride == 0)
        wide = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides)) >= WIDE_SPAN
        summarised = name in arguments.block_masks and tensor.dim() > 0
        packed = arguments.block_masks.get(name)
        signature = TensorSignature(
            unit_axis, broadcast, aligned, vector, wide, aliases.get(name), summarised, packed, records
        )
        tensors.append((name, signature))
    sizes = arguments.sizes
    compiled_in = tuple((dim, sizes[dim]) for dim in traced.whole)
    return Signature(tuple(tensors), compiled_in, index_dtype_for(sizes), passes_check(traced, sizes))


def meaningful_strides(tensor: torch.Tensor) -> list[int]:
    """torch leaves any stride on an axis that is never stepped along. Those become 0, which is small and aligned."""
    empty = not tensor.numel()
    return [0 if empty or size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride())]


def _unit_axis(tensor: torch.Tensor, compiled_in: list[bool]) -> int | None:
    """Any axis of size 1 would do. The best is the one that would have stride 1 at another length."""
    candidates = [
        (stride == 1, size > 1 or not compiled_in[axis], axis)
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride()))
        if stride == 1 or size <= 1
    ]
    return max(candidates)[-1] if candidates else None


def _alignment(tensor: torch.Tensor, *axes: int) -> int:
    """Of each row along these axes, in bytes."""
    other_strides = [stride for axis, stride in enumerate(meaningful_strides(tensor)) if axis not in axes]
    address = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
    return math.gcd(ALIGNMENT, address, *(stride * tensor.itemsize for stride in other_strides))


def _vector_bytes(tensor: torch.Tensor, *axes: int) -> int:
    vector = math.gcd(_alignment(tensor, *axes), math.prod(tensor.shape[axis] for axis in axes) * tensor.itemsize)
    return vector if vector >= max(_LEAST_VECTOR, 2 * tensor.itemsize) else 0


def _records(tensor: torch.Tensor, unit_axis: int, name: str, traced: Traced) -> Records | None:
    length, strides = tensor.shape[unit_axis], meaningful_strides(tensor)
    if not 1 < length <= LONGEST_STEP or length not in strides:
        return None
    accesses = (node for node in traced.graph.walk() if node.get(TENSOR) == name)
    if any(node.inputs[unit_axis - tensor.dim()].constant is None for node in accesses):
        return None
    return Records(axis := strides.index(length), length, _vector_bytes(tensor, axis, unit_axis))
