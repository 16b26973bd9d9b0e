"""Lengths in classes, so that new ones rarely compile.

The model sees a loop's length, and a short grid dim's, only as the typical length of its class. For each combination
of classes it makes a *shortlist* of schedules, and the exact lengths of the long grid dims then pick from that.
So along one dim, a kernel has a variant for each class, and one for each entry of a shortlist. Up to a length of 8,192
those are at most 8.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from wavegen.ir.source import Signature, TensorSignature, Traced

MOST_VARIANTS = 8
LONGEST = 8192  # beyond this, each factor of 4 is a class
_ALIGNMENT = 16  # bytes


class Class(NamedTuple):
    """The lengths from `least` to `most`. With no typical one, the exact length counts."""

    least: int
    most: int
    typical: int | None
    widest: int  # the largest tile that is worth a try

    @property
    def is_vague(self) -> bool:
        return self.most > 4 * (self.typical or self.most)


def _classes(*typical_up_to: tuple[int, int]) -> list[Class]:
    starts = [1, *(most + 1 for _, most in typical_up_to)]
    return [Class(least, most, typical, typical) for least, (typical, most) in zip(starts, typical_up_to)]


# A matrix instruction pads a short dim for nothing. Elsewhere padding idles lanes, so the least length is typical.
_SHORT_IN_MATRIX = _classes((16, 16), (64, 64))
_SHORT = _classes((1, 1), (2, 7), (8, 31), (32, 127))
_LOOPS = _classes((16, 16), (64, 64), (128, 128), (256, 384), (512, 768), (1024, 1536), (2048, 3072), (4096, LONGEST))
_SHORT_ON_CORES = _classes((16, 16), (32, 32), (64, 64))
_LOOPS_ON_CORES = _classes((16, 16), (32, 32), (64, 64), (128, 128), (256, 256), (1024, 2048), (4096, LONGEST))
# The lengths of a contiguous dim also differ in alignment, which takes up to three of its variants.
_SHORT_CONTIGUOUS = _classes((32, 32))
_CONTIGUOUS_LOOPS = _classes((32, 32), (128, 128), (512, 768), (1280, 2048), (4096, LONGEST))
_SHORT_UNALIGNED = Class(1, 16, 16, 16)
_UNALIGNED = Class(1, LONGEST, 1024, 128)
_UNALIGNED_IN_MATRIX = Class(1, LONGEST, 1024, 256)


class Lengths:
    """The classes of one kernel's grid and loop dims."""

    def __init__(self, traced: Traced, signature: Signature, matrix: set[str], serial: bool) -> None:
        self._traced, self._matrix = traced, matrix
        self._short, self._loops = (_SHORT_ON_CORES, _LOOPS_ON_CORES) if serial else (_SHORT_IN_MATRIX, _LOOPS)
        self._contiguous: dict[str, int] = {}  # with the bytes of the narrowest element
        for name, each in () if serial else signature.tensors:  # a core takes any alignment
            if dim := _contiguous_dim(traced, name, each):
                dtype = traced.tensors[name].dtype
                assert dtype is not None
                self._contiguous[dim] = min(dtype.bytes, self._contiguous.get(dim, _ALIGNMENT))
        # Batches have two classes, with a shortlist each.
        self.shortlist = MOST_VARIANTS - len(self._short) if matrix >= set(traced.grid) else MOST_VARIANTS // 2

    def class_of(self, dim: str, length: int) -> Class:
        is_loop = dim in self._traced.loops
        if length > LONGEST:
            most = LONGEST << 2 * (((length - 1) // LONGEST).bit_length() + 1 >> 1)
            return Class(most // 4 + 1, most, most // 2 if is_loop else None, LONGEST)
        if dim not in self._contiguous:
            classes = self._loops if is_loop else self._short if dim in self._matrix else _SHORT
        elif length * self._contiguous[dim] % _ALIGNMENT == 0:
            in_matrix = self._short if self.shortlist <= MOST_VARIANTS // 2 else []
            classes = _CONTIGUOUS_LOOPS if is_loop else in_matrix if dim in self._matrix else _SHORT_CONTIGUOUS
        elif dim in self._matrix:
            return _UNALIGNED_IN_MATRIX
        else:
            return _SHORT_UNALIGNED if length <= _SHORT_UNALIGNED.most else _UNALIGNED
        long = Class((classes or _SHORT_IN_MATRIX)[-1].most + 1, LONGEST, None, LONGEST)
        return next((each for each in classes if length <= each.most), long)


def _contiguous_dim(traced: Traced, name: str, signature: TensorSignature) -> str | None:
    """Only tensors with the most axes count. A row's statistics must not blur the length of the rows' dim."""
    dims = traced.tensors[name].dims
    if signature.unit_axis is None or len(dims) < max(len(each.dims) for each in traced.tensors.values()):
        return None
    return None if (dim := dims[signature.unit_axis]) in traced.whole else dim


def with_fewer_alignments(signature: Signature, traced: Traced, sizes: Mapping[str, int]) -> Signature:
    """Rows that are not whole vectors move in pairs of elements at most, and short ones an element at a time."""
    tensors = dict(signature.tensors)
    for name, each in tensors.items():
        dtype = traced.tensors[name].dtype
        if dtype and not each.even and (dim := _contiguous_dim(traced, name, each)):
            pair = 0 if sizes[dim] <= _SHORT_UNALIGNED.most else max(4, 2 * dtype.bytes)
            tensors[name] = replace(each, vector_bytes=min(each.vector_bytes, pair))
    return replace(signature, tensors=tuple(tensors.items()))
