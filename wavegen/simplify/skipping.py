"""Skips the steps in which a condition that is not affine holds nowhere.

Every way ends in a plain loop over the live steps alone, which is then staged and pipelined like any other.

- A `BlockMask` brings a list of its live tiles.
- One that compares two vectors is scanned by their bounds, in a single wave (see crossing.py).
- Any other condition that reads a tensor is scanned, a run of steps ahead: each step's tile is loaded, and its OR
  across the workgroup sets one bit. The bits are one scalar, so all waves and the producer agree.
- One that is computed from positions has bounds (see bounds.py). A search among them trims the loop's ends, and where
  there may be gaps in between, they are scanned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wavegen.ir import Node, Tile, Value, i32
from wavegen.ir.attributes import TENSOR
from wavegen.ir.builder import TileBuilder

from .access import ACCESS, Access, Axis, plain_dim, unclipped_tails
from .bounds import Trend
from .positions import Positions, Term

_STEPS_A_SCAN = 30

MayHold = Callable[[Value, Value], Value]  # whether a condition may hold from one step up to another


@dataclass(frozen=True)
class TileList:
    """One line of a BlockMask's table; see `Summary`."""

    positions: Positions
    read: Node
    access: Access
    line: list[Value]

    def _at(self, entry: Value) -> Value:
        return self.positions.builder.emit("read", [*self.line, entry], Tile(i32), access=self.access)

    def rank(self, number: Value) -> Value:
        """How many live tiles come before this one."""
        return self._at(self.positions.builder.mul(number, 2))

    def entry(self, rank: Value) -> tuple[Value, Value]:
        """A live tile's number, and whether it is less than full."""
        builder = self.positions.builder
        code = self._at(builder.mad(rank, 2, 1))
        number = builder.cast(builder.apply("shr", code, 1), self.positions.index_type.dtype)
        return number, builder.apply("ne", builder.apply("and", code, 1), 0)


def find_tile_list(positions: Positions, term: Value, dim: str, varying: set[Value]) -> TileList | None:
    """If the term reads a BlockMask tile by tile along its last axes, at one place along the others."""
    job, builder, read = positions.job, positions.builder, term.made_by("read")
    if read is None or not job.tensors[read[TENSOR]].summarised:
        return None
    mask, leading = job.traced.tensors[read[TENSOR]], read.inputs[:-2]
    last = [plain_dim(read, axis, job) for axis in range(len(leading), len(read.inputs))]
    others = [name for name in last if name != dim]
    if None in last or len(others) != len(last) - 1 or dim in (job.traced.leader(name) for name in others if name):
        return None
    if any(coordinate.dims or coordinate in varying for coordinate in leading):
        return None
    across = next((name for name in others if name), None)
    if across and job.size(across) == 0:  # a whole dim has a tile even then, but the table has no line
        return None
    line = builder.constant(0)
    if across:  # a cluster's second tile may lie past the end
        first = builder.apply("min", positions.origin(across), builder.sub(positions.size(across), 1))
        line = builder.apply("udiv", first, job.extents[across])
    axes = [Axis(name, None, plain=False, checked=True) for name in mask.dims[:-2]]
    unchecked = Axis(dim, None, plain=False, checked=False)
    table = job.summary_name(mask.name, last.index(dim) - len(last))
    access = Access(table, (*axes, unchecked, unchecked), None, 1, False)
    return TileList(positions, read, access, [*positions.all(leading), line])


def _count_bits(builder: TileBuilder, bits: Value) -> Value:
    """Adds neighbouring fields, each time twice as wide."""
    for width, field in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F)):
        bits = builder.add(
            builder.apply("and", bits, field), builder.apply("and", builder.apply("shr", bits, width), field)
        )
    return builder.apply("shr", builder.mul(bits, 0x01010101), 24)


def scan_tiles(
    positions: Positions, dim: str, first: Value, last: Value, enter: Callable[[Value], list[Term]]
) -> list[Value]:
    """A bit for each step from `first` on that may have a valid position."""
    builder = positions.builder

    def bits_of(number: Value) -> Value:
        terms = enter(number)
        dims = dict.fromkeys(name for term in terms for name in term.valid.dims)
        reads = [read for term in terms if (read := term.valid.made_by("read"))]  # which give False past an end
        tails = unclipped_tails(positions, dims, [read[ACCESS] for read in reads])
        valid = builder.all([term.valid for term in (*terms, *tails)])
        return builder.select(valid, builder.apply("shl", 1, builder.cast(builder.sub(number, first), i32)), 0)

    with builder.inside():  # a trial, for the dims alone
        shape = bits_of(first).tile.shape
    inner = [name for name in shape if positions.job.traced.leader(name) == dim]

    def step(number: Value, found: Value) -> list[Value]:
        bits = bits_of(number)
        for name in inner[1:]:
            bits = positions.reduce("or", bits, name, [])
        return [positions.reduce("or", bits, inner[0], [], [found]) if inner else builder.apply("or", found, bits)]

    nothing = builder.constant(0, Tile.shaped(i32, {name: shape[name] for name in shape if name not in inner}))
    (found,) = builder.loop(first, last, 1, [nothing], step, scans=dim)
    for name in found.dims:
        found = positions.reduce("or", found, name, [])
    return [builder.emit("share", [found], found.type)]


def scan_bounds(builder: TileBuilder, dim: str, first: Value, last: Value, may_hold: MayHold) -> list[Value]:
    """The same bits, from scalars that every thread computes. One test serves a run in which no step is live."""

    def step(number: Value, found: Value) -> list[Value]:
        bit = builder.apply("shl", 1, builder.cast(builder.sub(number, first), i32))
        return [builder.apply("or", found, builder.select(may_hold(number, builder.add(number, 1)), bit, 0))]

    stop = builder.select(may_hold(first, last), last, first)
    return builder.loop(first, stop, 1, [builder.constant(0)], step, scans=dim)


def visit_live_steps(
    builder: TileBuilder,
    dim: str,
    first: Value,
    last: Value,
    initial: Sequence[Value],
    scan: Callable[[Value, Value], list[Value]],
    step: Callable[..., list[Value]],
) -> list[Value]:
    """A scan gives the bits of the live steps, and may give those of the steps that need their mask too."""

    def run(start: Value, *carried: Value) -> list[Value]:
        live, *mixed = scan(start, builder.apply("min", builder.add(start, _STEPS_A_SCAN), last))

        def live_step(_: Value, left: Value, *carried: Value) -> list[Value]:
            lowest = builder.apply("and", left, builder.sub(0, left))
            number = builder.add(start, builder.cast(_count_bits(builder, builder.sub(lowest, 1)), start.dtype))
            edge = builder.apply("ne", builder.apply("and", mixed[0], lowest), 0) if mixed else None
            return [builder.sub(left, lowest), *step(number, *carried, edge=edge)]

        return builder.loop(0, _count_bits(builder, live), 1, [live, *carried], live_step, dim=dim)[1:]

    return builder.loop(first, last, _STEPS_A_SCAN, initial, run, runs=dim)


def trim_steps(
    positions: Positions, dim: str, first: Value, last: Value, trend: Trend, may_hold: MayHold
) -> tuple[Value, Value]:
    """Takes off a loop's ends the stretches in which its condition cannot hold, each half as long as the one before."""
    builder = positions.builder
    last = builder.apply("max", first, last)
    # Those of the number of all steps, so that the search is equally long for every tile.
    digits, rest = builder.constant(1, first.dtype), builder.ceil_div(positions.size(dim), positions.job.extents[dim])
    for width in (32, 16, 8, 4, 2, 1)[first.dtype == i32 :]:
        shift = builder.select(builder.apply("le", 1 << width, rest), builder.constant(width, first.dtype), 0)
        digits, rest = builder.add(digits, shift), builder.apply("shr", rest, shift)

    def trimmed(number: Value, start: Value, stop: Value) -> list[Value]:
        length = builder.apply("shl", 1, builder.sub(builder.sub(digits, 1), number))
        # The two ends are searched apart, so that one that does not move with the tile is seen not to.
        later, sooner = (
            builder.apply("min", builder.add(start, length), last),
            builder.apply("max", builder.sub(stop, length), first),
        )
        return [
            builder.select(may_hold(start, later), start, later),
            builder.select(may_hold(sooner, stop), stop, sooner),
        ]

    start, stop = builder.loop(0, digits, 1, [first, last], trimmed, scans=dim)
    start = start if Trend.RISES in trend else first
    return start, builder.apply("max", start, stop) if Trend.FALLS in trend else last
