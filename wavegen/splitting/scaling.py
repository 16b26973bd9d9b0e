"""A sum under a running maximum, its *peak*: each step multiplies the sum by a factor of the old peak and the new."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from wavegen.ir import Node, Value


@dataclass(frozen=True)
class Scaling:
    place: int  # of the peak, among the carried values
    kind: str  # max, or min
    old: Value
    new: Value
    factors: tuple[tuple[str, Value], ...]  # each with mul or div
    nodes: tuple[Node, ...]  # that compute them, in order
    constants: frozenset[Value]  # what those take from outside the loop
    old_guards: frozenset[Node]  # selects that put a number in the place of an old peak that is infinite

    def carried_in(self, place: int) -> Scaling:
        return replace(self, place=place)


def find_scaling(
    loop: Node,
    peak: int,
    kind: str,
    place: int,
    factors: Sequence[tuple[str, Value]],
    terms: Sequence[Sequence[Value]],
) -> Scaling | None:
    """A term is the product of its values, summed along dims that the peak lacks."""
    return None
