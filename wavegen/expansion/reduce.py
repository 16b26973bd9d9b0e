"""A reduction stays one node for each output fragment, with every fragment along the reduced dim as a source.

Every user then sees the finished value, whichever fragment along that dim it computes, and `init` counts once.
"""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import Node, Vector
from wavegen.ir.attributes import DIM, KIND, Attribute
from wavegen.layout.layout import Coordinate, Digit, layout_of

from .fragments import FragmentBuilder, Fragments


class Groups(tuple[int, ...]):
    """For each element of a source, the element of the result that it goes into."""

    def __str__(self) -> str:
        period = next(n for n in range(1, len(self) + 1) if self[:n] * (len(self) // n) == self[:])
        return f"({','.join(map(str, self[:period]))})*{len(self) // period}"


GROUPS = Attribute[Groups]("groups")


def distances_within(digit: Digit) -> list[int]:
    """Of the butterfly shuffles after which each lane has met all that differ from it in this digit."""
    return [digit.stride << bit for bit in range(digit.size.bit_length() - 1) if digit.owner == "lane"]


def expand_reduce(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> Fragments:
    dim, source, result = node[DIM], layout_of(node.inputs[0].tile), layout_of(node.result.tile)
    kept = result[dim] if dim in result.dims else ()  # a partial reduction leaves these digits
    distances = tuple(
        distance
        for digit in reversed(source[dim])
        if not any(other.owner == "lane" for other in kept)
        for distance in distances_within(digit)
    )

    def destination(place: Coordinate) -> Coordinate:
        return tuple(0 if name == dim else place[source.dims.index(name)] for name in result.dims)

    vectors = []
    for output in result.fragments:
        pieces = [piece for piece in source.fragments if destination(piece[0]) in output]
        sources = [inputs[0].take(builder, source.dims, piece) for piece in pieces]
        init = [value.take(builder, result.dims, output) for value in inputs[1:]]
        vectors.append(
            builder.emit(
                "reduce",
                [*sources, *init],
                Vector(node.result.dtype, len(output)),
                kind=node[KIND],
                sources=len(sources),
                groups=Groups(output.index(destination(place)) for place in pieces[0]),
                lanes=distances,
            )
        )
    return Fragments.of(result.dims, result.fragments, vectors)
