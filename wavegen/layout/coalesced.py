"""The layout of tiles that no MMA has a say in."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from wavegen.ir import Graph
from wavegen.simplify.access import ACCESS

from .layout import Digit, Layout

_LONGEST_FRAGMENT = 16  # elements: the widest access, 16 bytes, of the narrowest dtype


def rank_by_contiguity(graph: Graph) -> list[str]:
    """Dims along which tensors are contiguous, the one with most elements behind it first."""
    votes: Counter[str] = Counter()
    for node in graph.walk():
        if node.op in ("read", "write") and (along := node[ACCESS].along):
            votes[along] += math.prod((node.results or node.inputs)[0].tile.extents)
    return [dim for dim, _ in votes.most_common()]


def coalesced_layout(
    shape: Mapping[str, int], along: str, run: int, lanes: int, waves: int, abreast: int = 0
) -> Layout:
    """Each thread takes up to `run` neighbours along one dim, and the next lane the next ones, up to `abreast` lanes.

    Waves take the other dims first, so that a reduction along the contiguous dim stays within a wave if it can.
    """
    others = sorted((dim for dim in shape if dim != along), key=lambda dim: -shape[dim])
    digits: dict[str, list[Digit]] = {dim: [] for dim in shape}
    left = dict(shape)

    def give(dim: str, digit: Digit) -> None:
        digits[dim].insert(0, digit)
        left[dim] //= digit.size

    give(along, Digit(math.gcd(shape[along], run)))
    give(along, first := Digit(math.gcd(left[along], lanes, abreast), "lane", 1))
    for owner, count, used in (("lane", lanes, first.size), ("wave", waves, 1)):
        for dim in (*others, along):
            size = math.gcd(left[dim], count // used)
            give(dim, Digit(size, "lane" if owner == "lane" else "wave", used))
            used *= size
    for dim in shape:
        give(dim, Digit(left[dim]))

    box = dict(zip(sorted(shape), Layout.of(digits).box))
    vector_dim = along if box[along] > 1 else max(box, key=box.__getitem__)
    return Layout.of(digits, [(vector_dim, math.gcd(box[vector_dim], _LONGEST_FRAGMENT))])
