"""One attempt at compiling a kernel: what every pass may ask about it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from .ir import DType, Tile
from .ir.divided import divided_size
from .ir.program import Summary
from .ir.source import Schedule, TensorSignature, Traced
from .targets import Target


@dataclass(frozen=True)
class Job:
    traced: Traced
    target: Target
    schedule: Schedule  # as asked for
    tensors: dict[str, TensorSignature]
    sizes: dict[str, int]  # of the whole dims
    index_dtype: DType
    extents: dict[str, int]  # of each dim's tile, padding included; 1 for a unit dim
    waves: int
    stages: int = 1  # of what an innermost loop loads
    outer_stages: int = 1  # of what is loaded outside those, while the last piece of work is finished
    write_stages: int = 0  # of each wave's staged writes
    auxiliary_stages: int = 0  # of the biases and masks that are staged with an MMA's operands, if fewer
    exchanges: bool = True  # whether an access may take shared memory to get a layout of its own
    rotates: bool = True  # whether loops may start their next MMAs early, which takes registers
    lean: bool = False  # whether a rotated loop overlaps only as much as takes no more of them

    def allows(self, option: str) -> bool:
        return getattr(self.schedule, option) is not False

    def tile(self, dim: str) -> int:
        """Of a grid or loop dim. One that was configured holds even where its positions or groups go one at a time."""
        is_bound = dim in self.schedule.bound and dim in (*self.traced.units, *self.traced.steps)
        return self.schedule.tiles[dim] if is_bound else self.extents[dim]

    def shaped(self, tile: Tile) -> Tile:
        return Tile.shaped(tile.dtype, {dim: self.extents[dim] for dim in tile.dims})

    def size(self, dim: str) -> int | None:
        """A dim's size, if it is compiled in."""
        size = self.sizes.get(self.traced.leader(dim))
        return None if size is None else divided_size(dim, size)

    def is_ragged(self, dim: str) -> bool:
        """Whether a tile may reach past the end of the dim."""
        return dim not in self.traced.units and self.size(dim) != self.extents[dim]

    @staticmethod
    def summary_name(mask: str, along: int) -> str:
        return f"{mask}.{'rows' if along == -2 else 'columns'}"

    @cached_property
    def summaries(self) -> dict[str, Summary]:
        """The tables that a call can make of its BlockMasks."""
        found: dict[str, Summary] = {}
        for name, parameter in self.traced.tensors.items():
            if self.tensors[name].summarised:
                rows, columns = (1, *(self.extents.get(dim, 1) for dim in parameter.dims))[-2:]
                found |= {self.summary_name(name, along): Summary(name, along, (rows, columns)) for along in (-1, -2)}
        return found

    def signature(self, tensor: str) -> TensorSignature:
        if summary := self.summaries.get(tensor):
            return TensorSignature(unit_axis=max(len(self.traced.tensors[summary.mask].dims), 2) - 1, wide=True)
        return self.tensors[tensor]

    def storage(self, tensor: str) -> str:
        """One name for all parameters that are the same view."""
        return self.signature(tensor).same_as or tensor

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset(map(self.storage, self.traced.written))
