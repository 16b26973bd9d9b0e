"""What the compiler is given: a traced kernel, what is known of its arguments, and the schedule asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from .attributes import TENSOR
from .divided import undivided
from .graph import Graph
from .types import DType, i32

BITS_PER_BYTE = 8
MOST_SPLITS = 1024  # a few workgroups for each multiprocessor of the largest device


@dataclass(frozen=True)
class Parameter:
    """A parameter of a kernel's function. A `size` has one dim; a `constant` is keyword-only."""

    name: str
    kind: Literal["memory", "size", "scalar", "constant"]
    dims: tuple[str, ...] = ()
    dtype: DType | None = None  # of a scalar: f32, i32, i64 or bool


@dataclass(frozen=True)
class Traced:
    graph: Graph
    tensors: dict[str, Parameter]  # with their dtypes, and without those passed as None
    written: frozenset[str]
    grid: tuple[str, ...]
    loops: tuple[str, ...]
    units: frozenset[str]  # grid and loop dims with a tile of 1
    whole: tuple[str, ...]  # dims whose size is compiled in
    twins: dict[str, str]  # a dim that `rename` ties to another, and so shares that one's size, tile and position
    steps: dict[str, int] = field(default_factory=dict)  # tiles that the graph relies on; see `one_group_a_step`
    spread: str | None = None  # a dim that was held whole, of which each workgroup of a cluster holds one tile

    def root(self, dim: str) -> str:
        return self.twins.get(dim, dim)

    def leader(self, dim: str) -> str:
        """The dim whose tile decides where this one's lies."""
        return self.root(undivided(dim))

    @cached_property
    def in_tiles(self) -> frozenset[str]:
        """The tensors of which some access takes several elements. No other's alignment matters."""
        accesses = (node for node in self.graph.walk() if TENSOR in node)
        return frozenset(node[TENSOR] for node in accesses if any(value.dims for value in node.inputs))


LONGEST_STEP = 4  # between the elements that a vector may serve, as of a pixel's channels


@dataclass(frozen=True)
class Records:
    """A short unit axis that lies end to end along another, as the two parts of complex numbers do."""

    axis: int  # the other
    length: int  # of the unit axis
    vector_bytes: int  # of the two axes as one


@dataclass(frozen=True)
class TensorSignature:
    unit_axis: int | None  # an axis with stride 1
    broadcast: tuple[int, ...] = ()  # axes with stride 0
    aligned: bool = False  # not empty, has a unit axis, and its address and other strides are multiples of 16 bytes
    vector_bytes: int = 0  # 16, 8 or 4, and over one element: it divides those, and the unit axis' length, if any does
    wide: bool = False  # an offset may reach 2**31 elements
    same_as: str | None = None  # an earlier parameter that is the very same view, where one of them is written
    summarised: bool = False  # it was passed as a BlockMask
    packed_axis: int | None = None  # along which eight bools share a byte; the other fields then describe the bytes
    records: Records | None = None  # only where the kernel takes the unit axis at constant positions

    @property
    def even(self) -> bool:
        """Whether its rows are whole vectors of 16 bytes."""
        return self.aligned and self.vector_bytes == 16


@dataclass(frozen=True)
class Choice:
    """What the model of the device picked for the tiles that are None. Lengths reach a binary only through this."""

    tiles: tuple[tuple[str, int], ...] = ()
    options: tuple[tuple[str, int], ...] = ()  # of `Schedule`; unlike a user's, they are dropped if they cannot be met


@dataclass(frozen=True)
class Signature:
    tensors: tuple[tuple[str, TensorSignature], ...]
    sizes: tuple[tuple[str, int], ...]  # of the whole dims
    index_dtype: DType = i32  # of positions and sizes; i64 if a dim is too long
    sizes_checked: bool = False  # the call's sizes keep more arithmetic within 32 bits than can be proved
    choice: Choice = Choice()
    launch: int = 0  # which one, of a kernel whose parts merge through workspaces


@dataclass(frozen=True)
class Schedule:
    """None leaves a choice to the compiler. On a GPU, all else is met or refused, except tiles not in `bound`."""

    grid: tuple[tuple[str, int | None], ...] = ()
    loop: tuple[tuple[str, int | None], ...] = ()
    bound: tuple[str, ...] = ()
    waves: int | None = None  # that compute; a producer's are extra
    stages: int | None = None
    cluster: int | None = None  # 1 or 2 workgroups that share their loads
    splits: int | None = None  # workgroups that share a reduction
    workspace: bool | None = None  # their parts merge in another launch, and not within a cluster
    band: int | None = None  # tile rows that are walked together, for the sake of the L2 cache
    producer: bool | None = None
    pipeline: bool | None = None
    turns: bool | None = None
    persistent: bool | None = None
    balance: bool | None = None
    staged_writes: bool | None = None
    ranges: bool | None = None
    skip: bool | None = None
    interior: bool | None = None
    lane_sums: bool | None = None

    @property
    def tiles(self) -> dict[str, int]:
        """Those that are given."""
        return {dim: tile for dim, tile in (*self.grid, *self.loop) if tile is not None}

    @property
    def open_dims(self) -> tuple[str, ...]:
        """Those whose tile is left to the compiler."""
        return tuple(dim for dim, tile in (*self.grid, *self.loop) if tile is None)

    def retiled(self, tiles: Mapping[str, int]) -> Schedule:
        grid, loop = (tuple((dim, tiles.get(dim, tile)) for dim, tile in pairs) for pairs in (self.grid, self.loop))
        return replace(self, grid=grid, loop=loop)
