"""An expanded value: where each of a thread's registers lies among the vectors made so far."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wavegen.ir import Value, Vector
from wavegen.ir.attributes import Attribute
from wavegen.ir.builder import Builder
from wavegen.layout.layout import Coordinate, Layout, Owner
from wavegen.layout.originals import original_id

Element = tuple[Value, int]  # a vector, and an index into it


class Picks(tuple[tuple[int, int], ...]):
    """For each element of a `gather`: which input it comes from, and which element of that."""

    def __str__(self) -> str:
        period = next(
            n for n in range(1, len(self) + 1) if len(self) % n == 0 and self[:n] * (len(self) // n) == self[:]
        )
        runs: list[list[int]] = []
        for source, index in self[:period]:
            if runs and runs[-1][0] == source and runs[-1][2] == index:
                runs[-1][2] += 1
            else:
                runs.append([source, index, index + 1])
        text = ",".join(
            f"{source}[{start}]" if end == start + 1 else f"{source}[{start}:{end}]" for source, start, end in runs
        )
        return text if period == len(self) else f"({text})*{len(self) // period}"


PICKS = Attribute[Picks]("picks")


class FragmentBuilder(Builder):
    def gather(self, elements: Sequence[Element]) -> Value:
        sources = list(dict.fromkeys(vector for vector, _ in elements))
        first, type = sources[0], Vector(sources[0].dtype, len(elements))
        if len(sources) == 1 and first.constant is not None:
            return self.constant(first.constant, type)
        if len(sources) == 1 and [index for _, index in elements] == list(range(first.length)):
            return first
        places = {vector: place for place, vector in enumerate(sources)}
        return self.emit("gather", sources, type, picks=Picks((places[vector], index) for vector, index in elements))

    def id_of(self, owner: Owner) -> Value:
        return self.emit(owner, [], self.scalar_type(self.constant(0).dtype))

    def position(self, layout: Layout, dim: str, owners: Sequence[Owner] = ("wave", "lane")) -> Value:
        """Where this thread's first register lies along a dim of the tile."""
        return self.once(("position", layout, dim, *owners), lambda: self._position(layout, dim, owners))

    def _position(self, layout: Layout, dim: str, owners: Sequence[Owner]) -> Value:
        position = self.constant(0)
        for owner in owners if dim in layout.dims else ():
            for digit, weight in layout.weighted(dim, owner):
                position = self.mad(self.digit(self.id_of(owner), digit.stride, digit.size), weight, position)
        return position

    def holds_original(self, layout: Layout, lanes: int, waves: int) -> Value:
        """Of the threads that hold copies of the same elements, this is true in one."""
        conditions = []
        for owner, count in (("lane", lanes), ("wave", waves)):
            own: Owner = "lane" if owner == "lane" else "wave"
            if layout.owners(own) < count:
                conditions.append(self.apply("eq", original_id(self, layout, own), self.id_of(own)))
        return self.all(conditions)


@dataclass(frozen=True)
class Fragments:
    dims: tuple[str, ...]
    elements: dict[Coordinate, Element]

    @staticmethod
    def of(dims: tuple[str, ...], pieces: Iterable[Sequence[Coordinate]], vectors: Iterable[Value]) -> Fragments:
        return Fragments(
            dims,
            {place: (vector, index) for piece, vector in zip(pieces, vectors) for index, place in enumerate(piece)},
        )

    @staticmethod
    def scalar(value: Value) -> Fragments:
        return Fragments((), {(): (value, 0)})

    def take(self, builder: FragmentBuilder, dims: tuple[str, ...] = (), piece: Sequence[Coordinate] = ((),)) -> Value:
        """The registers of a piece as one vector. The piece may have more dims, along which this value is broadcast."""
        if dims == self.dims:
            return builder.gather([self.elements[place] for place in piece])
        own = [dims.index(dim) for dim in self.dims]
        return builder.gather([self.elements[tuple(place[axis] for axis in own)] for place in piece])

    def vectors(self, builder: FragmentBuilder, layout: Layout) -> list[Value]:
        return [self.take(builder, layout.dims, piece) for piece in layout.fragments]
