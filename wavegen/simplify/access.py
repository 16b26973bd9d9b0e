"""How a tile maps to a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wavegen.ir import Node, Value, i32
from wavegen.ir.attributes import DIM, TENSOR, Attribute
from wavegen.ir.intervals import WIDE_INDEX_SIZE
from wavegen.job import Job

from .linear import Sums, without_index
from .positions import Positions, Term


@dataclass(frozen=True)
class Axis:
    """The coordinate is a base plus `iota(walk)`. The base is any value without that dim."""

    dim: str  # gives the axis its size
    walk: str | None
    plain: bool  # the coordinate is the dim's own index: the base is a multiple of the tile, and never negative
    checked: bool  # it may be out of range

    def __str__(self) -> str:
        return (self.dim if self.plain else f"at+{self.walk}" if self.walk else "at") + "?" * self.checked


@dataclass(frozen=True)
class Run:
    """In each stretch of `length` positions along a dim, one axis' coordinate counts up and the others stay."""

    dim: str
    length: int
    axis: int
    guard: int | None = None  # an axis whose base is select(valid, the above, -1)


@dataclass(frozen=True)
class Stride:
    """Neighbours in the tile lie `step` apart in memory, and `phase` past where an aligned vector would have them."""

    step: int
    phase: int


@dataclass(frozen=True)
class Access:
    tensor: str
    axes: tuple[Axis, ...]
    along: str | None  # the tile's dim whose neighbours are neighbours in memory
    width: int  # how many of those may move together
    whole_vectors: bool  # such a vector is aligned, and all in range or all out
    run: Run | None = None  # of a gather
    stride: Stride | None = None  # only until the access has a layout

    @property
    def vector(self) -> int:
        """The elements of memory that move together."""
        return self.width * (self.stride.step & -self.stride.step if self.stride else 1)

    def __str__(self) -> str:
        return f"{self.tensor}[{','.join(map(str, self.axes))}]"


ACCESS = Attribute[Access]("access")


def plain_dim(read: Node, axis: int, job: Job) -> str | None:
    """The dim whose own index is a traced read's coordinate along an axis, if that is so."""
    index, own = read.inputs[axis].made_by("index"), job.traced.tensors[read[TENSOR]].dims[axis]
    return index[DIM] if index and job.traced.root(index[DIM]) == job.traced.root(own) else None


def repeated_axes(read: Node, job: Job) -> list[int]:
    """Those with stride 0, along which one element is read for the whole tile."""
    return [axis for axis in job.tensors[read[TENSOR]].broadcast if plain_dim(read, axis, job)]


def clipped_dims(read: Node, job: Job) -> set[str | None]:
    """Those past whose end a traced read gives 0."""
    return {plain_dim(read, axis, job) for axis in range(len(read.inputs)) if axis not in repeated_axes(read, job)}


def find_access(
    positions: Positions, tensor: str, coordinates: Sequence[Value], valid_dims: Sequence[str] = ()
) -> tuple[Access, list[Value]]:
    """The access, and each axis' base."""
    job = positions.job
    parameter, signature = job.traced.tensors[tensor], job.tensors[tensor]
    pairs = [_axis(positions, dim, coordinate) for dim, coordinate in zip(parameter.dims, coordinates)]
    axes, bases = tuple(axis for axis, _ in pairs), [base for _, base in pairs]

    along, width, whole_vectors = None, 1, False
    if signature.unit_axis is not None:
        unit, coordinate = axes[signature.unit_axis], coordinates[signature.unit_axis]
        if sum(unit.walk in each.dims for each in coordinates) == 1:
            assert parameter.dtype is not None
            along, vector = unit.walk, job.target.vector_bytes // parameter.dtype.bytes
            if job.target.serial:
                width = job.target.vector_bytes // 4
            elif signature.even and along not in valid_dims and _is_aligned(positions.sums, unit, coordinate, vector):
                width, whole_vectors = vector, True
    return Access(job.storage(tensor), axes, along, width, whole_vectors), bases


def _is_aligned(sums: Sums, axis: Axis, coordinate: Value, vector: int) -> bool:
    """Whether all that is added to the walked dim's index is a multiple of the vector's length."""
    assert axis.walk is not None
    _, rest = without_index(sums.linear(coordinate, coordinate.dtype), axis.walk)
    return all(factor * (sums.power_of_two_in(leaf) if leaf else 1) % vector == 0 for leaf, factor in rest.items())


def _axis(positions: Positions, dim: str, coordinate: Value) -> tuple[Axis, Value]:
    job, builder = positions.job, positions.builder
    index = coordinate.made_by("index")
    if index and job.traced.root(index[DIM]) == job.traced.root(dim):
        walked = index[DIM]
        axis = Axis(dim, walked if coordinate.dims else None, plain=True, checked=job.is_ragged(walked))
        return axis, positions.origin(walked)
    expression = positions.sums.linear(coordinate, coordinate.dtype)
    for walk in sorted(coordinate.dims, key=lambda walk: -job.extents[walk]):
        slope, rest = without_index(expression, walk)
        if slope == 1 and not any(leaf and walk in leaf.dims for leaf in rest):
            base = builder.cast(positions.origin(walk), coordinate.dtype)
            for leaf, coefficient in rest.items():
                base = builder.mad(
                    builder.cast(positions[leaf], base.dtype) if leaf else builder.constant(1, base.dtype),
                    coefficient,
                    base,
                )
            # A dim that cancels out of the sum must stay a dim of the tile.
            if {walk, *base.dims} == set(coordinate.dims):
                return Axis(dim, walk, plain=False, checked=True), _narrowed(positions, base)
    return Axis(dim, None, plain=False, checked=True), positions[coordinate]


def _narrowed(positions: Positions, base: Value) -> Value:
    """A scalar far out of range may as well be nearer, and then each element's position takes only 32 bits."""
    if base.dims or base.dtype == i32 or positions.job.index_dtype != i32:
        return base
    return positions.builder.cast(positions.builder.clamp(base, -WIDE_INDEX_SIZE, WIDE_INDEX_SIZE), i32)


def unclipped_tails(positions: Positions, dims: Iterable[str], accesses: Iterable[Access]) -> list[Term]:
    """The tails of those dims that no plain axis walks: such an axis checks its own range."""
    clipped = {axis.walk for access in accesses for axis in access.axes if axis.plain}
    return [term for dim in dims if dim not in clipped for term in positions.tail(dim)]
