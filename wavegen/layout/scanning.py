"""The layouts that a scan works in. Each wave holds one stretch of the dim, so only one total for each is exchanged."""

from __future__ import annotations

import math

from .layout import Digit, Layout, Owner

_FEW_REGISTERS = 8  # a thread scans so many in less time than a trip through shared memory takes


def _ordered(layout: Layout, dim: str, owners: tuple[Owner, ...]) -> Layout:
    """With these owners' digits moved to the top."""
    digits = sorted(layout[dim], key=lambda digit: (*owners, digit.owner).index(digit.owner))
    return Layout.of(dict(zip(layout.dims, layout.digits)) | {dim: digits}, layout.fragment)


def scannable(layout: Layout, dim: str) -> Layout:
    """The nearest to a layout that the values have already."""
    return _ordered(layout, dim, ("wave",))


def best_for_scan(coalesced: Layout, dim: str) -> Layout:
    """One that moves memory as well. Off the contiguous dim, a thread takes neighbours, which need no shuffles."""
    layout = scannable(coalesced, dim)
    if not any(digit.owner == "lane" and digit.stride == 1 for digit in layout[dim]):
        layout = _ordered(layout, dim, ("wave", "lane"))
    waves = math.prod(digit.size for digit in layout[dim] if digit.owner == "wave")
    if layout.registers * waves > _FEW_REGISTERS or len(layout.dims) > 1:
        return layout
    return Layout.of({dim: [Digit(x.size) if x.owner == "wave" else x for x in layout[dim]]}, layout.fragment)
