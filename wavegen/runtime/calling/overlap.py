"""Finds written tensors that share memory with themselves or with other arguments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import combinations
from types import SimpleNamespace
from typing import NamedTuple

import numpy
import torch

from wavegen.ir.source import Traced
from wavegen.ops.context import refuse

_MAX_WORK = 1_000_000  # the exact question is NP-complete, though views made by slicing take a few steps


class View(NamedTuple):
    """The bytes of a tensor that is not empty."""

    address: int
    itemsize: int
    axes: tuple[tuple[int, int], ...]  # the size, and the stride in bytes, of each axis longer than 1

    @staticmethod
    def of(tensor: torch.Tensor) -> View:
        itemsize = tensor.itemsize
        axes = tuple((size, stride * itemsize) for size, stride in zip(tensor.shape, tensor.stride()) if size > 1)
        return View(tensor.data_ptr(), itemsize, axes)

    @property
    def span(self) -> int:
        return self.itemsize + sum((size - 1) * stride for size, stride in self.axes)


def views_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, View]:
    return {name: View.of(tensor) for name, tensor in tensors.items() if tensor.numel() and not tensor.is_meta}


def pairs_at_risk(views: Mapping[str, View], written: frozenset[str]) -> Iterator[tuple[str, str]]:
    return (pair for pair in combinations(views, 2) if not written.isdisjoint(pair))


def find_aliases(views: Mapping[str, View], traced: Traced) -> dict[str, str]:
    """Map each argument that is updated in place to the first with the same view. Refuse every other overlap."""
    for name, view in views.items():
        if name in traced.written and (overlaps := _overlaps_itself(view)) is not False:
            verb = "overlaps" if overlaps else "has strides so tangled that it may overlap"
            raise refuse(f"{name} is written, but it {verb} itself, as an expanded tensor does; pass a contiguous one")
    same = []
    for first, second in pairs_at_risk(views, traced.written):
        a, b = traced.tensors[first], traced.tensors[second]
        if views[first] == views[second] and (a.dims, a.dtype) == (b.dims, b.dtype):
            same.append((first, second))
        elif (overlaps := _share_bytes(views[first], views[second])) is not False:
            output, other = (second, first) if second in traced.written else (first, second)
            verb = "overlaps" if overlaps else "has strides so tangled that it may overlap"
            raise refuse(
                f"{output} is written, but it {verb} {other}; clone one of them. Two arguments may share memory only"
                " as the very same view, under the same dims"
            )
    firsts: dict[View, str] = {}
    in_place = {name for pair in same for name in pair}
    roots = {name: firsts.setdefault(view, name) for name, view in views.items() if name in in_place}
    return {name: root for name, root in roots.items() if root != name}


def _overlaps_itself(view: View) -> bool | None:
    """If two elements coincide, they first differ along some axis, and one of them may be moved to 0 along it."""
    axes = tuple(sorted(view.axes, key=lambda axis: -axis[1]))
    for position, (size, stride) in enumerate(axes):
        head = View(view.address, view.itemsize, axes[position + 1 :])
        rest = View(view.address + stride, view.itemsize, ((size - 1, stride), *head.axes))
        if (overlaps := _share_bytes(head, rest)) is not False:
            return overlaps
    return False


def _share_bytes(a: View, b: View) -> bool | None:
    """None if that is too hard to tell."""
    if not -b.span < b.address - a.address < a.span:
        return False
    try:
        return numpy.shares_memory(_phantom(a), _phantom(b), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except (numpy.exceptions.TooHardError, OverflowError):
        return None


def _phantom(view: View) -> numpy.ndarray:
    """An array with the view's geometry. Its elements may lie on a GPU, and must never be touched."""
    shape, strides = zip(*[axis for axis in view.axes if axis[1]], (view.itemsize, 1))
    interface = {"version": 3, "typestr": "|u1", "data": (view.address, True), "shape": shape, "strides": strides}
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
