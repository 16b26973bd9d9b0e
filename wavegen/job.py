"""One attempt at compiling a kernel: what every pass may ask about it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from .ir import Tile
from .ir.source import Schedule, TensorSignature, Traced
from .targets import Target


@dataclass(frozen=True)
class Job:
    traced: Traced
    target: Target
    schedule: Schedule  # as asked for
    tensors: dict[str, TensorSignature]
    sizes: dict[str, int]  # of the whole dims
    extents: dict[str, int]  # of each dim's tile, padding included; 1 for a unit dim
    waves: int
    stages: int  # of what an innermost loop loads
    outer_stages: int  # of what is loaded outside those, while the last piece of work is finished
    write_stages: int  # of each wave's staged writes

    def allows(self, option: str) -> bool:
        return getattr(self.schedule, option) is not False

    def shaped(self, tile: Tile) -> Tile:
        return Tile.shaped(tile.dtype, {dim: self.extents[dim] for dim in tile.dims})

    def size(self, dim: str) -> int | None:
        """A dim's size, if it is compiled in."""
        return self.sizes.get(self.traced.root(dim))

    def is_ragged(self, dim: str) -> bool:
        """Whether a tile may reach past the end of the dim."""
        return dim not in self.traced.units and self.size(dim) != self.extents[dim]

    def storage(self, tensor: str) -> str:
        """One name for all parameters that are the same view."""
        return self.tensors[tensor].same_as or tensor

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset(map(self.storage, self.traced.written))
