"""How threads share a product of two matrices that no matrix instruction covers.

Each thread sums outer products into a *register tile*. With 8 x 16 sums, six 16-byte loads feed 128 FMAs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from wavegen.ir import Node, Tile, Value
from wavegen.ir.attributes import DIM
from wavegen.job import Job
from wavegen.simplify.access import ACCESS

from .buffer import TALLEST_BOX, Buffer
from .layout import Digit, Layout
from .mma_plan import MMA_GRANULE, is_of_matrices

# Lanes take the dims in turns, as in a Z curve. Shared memory serves a wave's 16-byte loads in two passes instead of
# four only where lanes 1 apart, or lanes 2 apart, load the same bytes. This way that holds for both operands.
_LANES_ACROSS = (Digit(4, "lane", 4), Digit(2, "lane", 1))
_LANES_DOWN = Digit(2, "lane", 2)
_ACROSS = 8
_HALF_WAVE = 16


@dataclass(frozen=True)
class FmaPlan:
    result: Layout
    depth: str
    inners: tuple[str, str]  # the dim along which each operand lies in shared memory

    def buffer(self, name: str, tile: Tile, inner: str) -> Buffer:
        """Along the depth, neighbouring lanes load neighbouring rows, which a swizzle puts into different banks."""
        if inner == self.depth:
            return Buffer.swizzled(name, tile, inner)
        extent = tile.shape[inner]
        return Buffer.holding(name, tile, inner, extent if extent <= TALLEST_BOX else math.gcd(extent, TALLEST_BOX))


def has_register_tile(node: Node, extents: Mapping[str, int]) -> bool:
    """Other products, such as a matrix's with a vector, take whatever layout their result's users want."""
    return is_of_matrices(node) and all(extents[dim] % MMA_GRANULE == 0 for dim in node.result.dims)


def plan_fmas(node: Node, job: Job) -> FmaPlan:
    depth, dims = node[DIM], node.result.dims
    operands = {dim: operand for operand in node.inputs[:2] for dim in operand.dims if dim != depth}
    axes = {name: job.tensors[name].unit_axis for name in job.traced.written}
    written = {job.traced.tensors[name].dims[axis] for name, axis in axes.items() if axis is not None}
    # As with the matrix instructions, rows go along a grid dim, so that one result can feed the next product.
    rows, columns = sorted(dims, key=lambda dim: (dim not in job.traced.grid, dim in written))
    inner = {dim: _lies_along(operands[dim]) or (dim if dim == columns else depth) for dim in dims}
    lanes = {rows: (Digit(job.target.lanes // _HALF_WAVE, "lane", _HALF_WAVE), _LANES_DOWN), columns: _LANES_ACROSS}
    left = {rows: job.extents[rows] * _ACROSS // job.target.lanes, columns: job.extents[columns] // _ACROSS}
    down, across = _share(left[rows], left[columns], job.waves, square=columns in job.traced.grid)
    digits, vector = {}, job.target.vector_bytes // node.result.dtype.bytes
    for dim, waves in ((rows, Digit(down, "wave", 1)), (columns, Digit(across, "wave", down))):
        held = left[dim] // waves.size
        run = math.gcd(held, vector) if inner[dim] == dim else 1
        digits[dim] = [Digit(held // run), waves, *lanes[dim], Digit(run)]
    layout = Layout.of(digits, [(columns, math.gcd(left[columns] // across, vector))])
    a, b = (inner[dim] for operand in node.inputs[:2] for dim in operand.dims if dim != depth)
    return FmaPlan(layout, depth, (a, b))


def _lies_along(operand: Value) -> str | None:
    """In the tensor that it is read from, and perhaps widened from."""
    while cast := operand.made_by("cast"):
        operand = cast.inputs[0]
    return read[ACCESS].along if (read := operand.made_by("read")) else None


def _share(rows: int, columns: int, waves: int, square: bool) -> tuple[int, int]:
    """Among how many waves a lane's rows and columns are divided. The squarest register tile needs the fewest loads."""
    choices = [
        (down, math.gcd(columns, waves // down)) for down in range(1, waves + 1) if waves % down == rows % down == 0
    ]

    def merit(choice: tuple[int, int]) -> tuple[int, ...]:
        loads = rows // choice[0] + columns // choice[1]
        return math.prod(choice), -loads if square else 0, choice[0]

    return max(choices, key=merit)
