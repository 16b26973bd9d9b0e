"""What the passes have decided about a kernel as a whole."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any


@dataclass(frozen=True)
class Place:
    """Bytes of shared memory."""

    start: int
    end: int
    holds: str

    def __str__(self) -> str:
        return f"{self.holds} at {self.start}"


class Decisions:
    """A pass sets a field, and until then its default holds. A field named as in `Schedule` reports on that option."""

    ranges: bool = False
    skip: bool = False
    interior: bool = False
    splits: int = 1
    lane_sums: bool = False
    exchanges: bool = False  # an access has a layout of its own
    staged_writes: bool = False
    grid: tuple[tuple[str, int], ...] = ()  # as in `Interface`
    cluster: int = 1
    persistent: bool = False
    balance: bool = False
    band: int = 1
    producer: bool = False
    pipeline: bool = False
    rotated: bool = False  # a part of each step of a loop runs during the next
    turns: bool = False
    leader: bool = False  # one warpgroup computes an MMA's left operand for all
    shared: Mapping[Any, Place] = MappingProxyType({})  # of each buffer and ring
    shared_bytes: int = 0

    def made(self) -> dict[str, object]:
        """The fields that were set, in the order of their setting."""
        return vars(self)

    def __or__(self, later: Decisions) -> Decisions:
        both = Decisions()
        vars(both).update(self.made() | later.made())
        return both
