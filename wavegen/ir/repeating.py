"""Where values along `K/2` and `K` meet in an elementwise op, the coarser one gets a `repeat`."""

from __future__ import annotations

from collections.abc import Sequence

from .builder import TileBuilder
from .divided import Divided, finest, relative_among
from .graph import Value
from .opcodes import POINTWISE
from .types import Tile, Type


class RepeatingBuilder(TileBuilder):
    def joined_type(self, values: Sequence[Value]) -> Tile:
        tile = super().joined_type(values)
        if len(dims := finest(tile.dims)) == len(tile.dims):
            return tile
        return Tile(tile.dtype, dims, tuple(extent for dim, extent in tile.shape.items() if dim in dims))

    def emit(self, op: str, inputs: Sequence[Value], type: Type, /, **attrs: object) -> Value:
        if op in POINTWISE and isinstance(type, Tile):
            inputs = [self.repeat(value, type) for value in inputs]
        return super().emit(op, inputs, type, **attrs)

    def repeat(self, value: Value, like: Tile) -> Value:
        """The value, with each divided dim replaced by the finer one that the tile has."""
        for coarse in [dim for dim in value.dims if isinstance(dim, Divided) and dim not in like.dims]:
            if fine := relative_among(like.dims, coarse):
                dims = tuple(sorted({*value.dims, fine} - {coarse}))
                shape = like.shape | value.tile.shape
                tile = Tile(value.dtype, dims, tuple(shape[dim] for dim in dims if like.extents))
                value = self.emit("repeat", [value], tile, names=((coarse, fine),))
        return value
