"""Reads of a packed tensor: one of bools that keeps eight neighbours along one axis in a byte, the first in bit 0.

Tiles and coordinates still count elements, so most passes see an ordinary read. Lowering finds the bytes and the bits.
"""

from __future__ import annotations

from dataclasses import replace

from wavegen.ir import Node
from wavegen.ir.source import BITS_PER_BYTE
from wavegen.job import Job

from .access import ACCESS, Access


def is_packed(access: Access, job: Job) -> bool:
    return job.signature(access.tensor).packed_axis is not None


def with_packed_width(access: Access, job: Job) -> Access:
    """Where the packed axis is the contiguous one, a vector is the bits of one byte. Those past the end are 0."""
    signature = job.signature(access.tensor)
    if signature.packed_axis is None or signature.packed_axis != signature.unit_axis:
        return access
    is_aligned = access.along is not None and access.axes[signature.packed_axis].plain
    return replace(access, width=BITS_PER_BYTE if is_aligned else 1, whole_vectors=is_aligned)


def packed_dim(read: Node, job: Job) -> str | None:
    """The tile's dim that walks the packed axis, if the tile is a box of whole bytes, which a copy can move."""
    access = read[ACCESS]
    number = job.signature(access.tensor).packed_axis
    if number is None or not access.axes[number].plain or any(base.dims for base in read.inputs):
        return None
    dim = access.axes[number].walk
    is_box = [axis.walk for axis in access.axes].count(dim) == 1
    return dim if dim and is_box and read.result.tile.shape[dim] % BITS_PER_BYTE == 0 else None
