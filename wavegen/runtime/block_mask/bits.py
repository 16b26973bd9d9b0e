"""The copy that a frozen mask owns: its *bits*, a tensor of the mask's rank in which each repeated axis has size 1.

Eight rows share a byte, so a tile's rows in memory are as long as a plain mask's, and as fit for TMA and for vectors.
A mask of eight rows or fewer is packed along its columns instead, and one with neither to pack stays bool. The last
axis is padded with zeros to whole vectors.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from wavegen.ir.source import BITS_PER_BYTE

Tensor = torch.Tensor

_ROWS, _COLUMNS = -2, -1
_VECTOR_BYTES = 16
_BIT_VALUES = (1, 2, 4, 8, 16, 32, 64, -128)  # as int8


def without_repeats(x: Tensor) -> Tensor:
    """A view with size 1 along each expanded axis."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def pack(mask: Tensor) -> Tensor:
    shape = list(mask.shape)
    rows, columns = [1, 1, *shape][_ROWS:]
    if not mask.numel() or (rows <= BITS_PER_BYTE and columns == 1):
        return mask.clone(memory_format=torch.contiguous_format)
    axis = _ROWS if rows > BITS_PER_BYTE else _COLUMNS
    shape[axis] = (shape[axis] + BITS_PER_BYTE - 1) // BITS_PER_BYTE
    if columns > 1:
        shape[_COLUMNS] = (shape[_COLUMNS] + _VECTOR_BYTES - 1) // _VECTOR_BYTES * _VECTOR_BYTES
    bits = mask.new_zeros(shape, dtype=torch.int8)
    for bit, value in enumerate(_BIT_VALUES):
        plane = _plane(mask, axis, bit)
        _corner(bits, plane.shape).add_(plane, alpha=value)
    return bits


def unpack(bits: Tensor, shape: Sequence[int]) -> Tensor:
    """A new mask of this shape, expanded where the bits repeat."""
    axis = packed_axis(bits, shape)
    if axis is None:
        return bits.clone().expand(shape)
    planes = torch.stack([(bits & value) != 0 for value in _BIT_VALUES], axis).flatten(axis - 1, axis)
    return _corner(planes, shape[-bits.dim() :]).expand(shape)


def packed_axis(bits: Tensor, shape: Sequence[int]) -> int | None:
    """Counted from the end, for a mask of this shape."""
    if bits.dtype == torch.bool:
        return None
    return _ROWS if bits.dim() > 1 and 1 < bits.shape[_ROWS] < shape[_ROWS] else _COLUMNS


def expanded_bits(bits: Tensor, shape: Sequence[int]) -> Tensor:
    """With stride 0 along each axis that a mask of this shape repeats. A kernel takes this for the mask."""
    own = [1] * (len(shape) - bits.dim()) + list(bits.shape)
    return bits.expand([size if stored == 1 else stored for stored, size in zip(own, shape)])


def _plane(mask: Tensor, axis: int, bit: int) -> Tensor:
    """The elements that go to one bit of each byte."""
    return mask[..., bit::BITS_PER_BYTE, :] if axis == _ROWS else mask[..., bit::BITS_PER_BYTE]


def _corner(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x[tuple(slice(size) for size in shape)]
