"""How a take's elements get from one layout to another, if each stays within its wave.

The dims of a take's source that it does not take along are its *batch* dims. They must lie alike in both layouts.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from wavegen.ir import Node
from wavegen.ir.attributes import DIM
from wavegen.job import Job
from wavegen.simplify.takes import NOWHERE, TABLE, Table

from .layout import Coordinate, Digit, Layout

_SHUFFLE_COST = 2  # in selects
_MOST_COST = 1024  # a run-time take costs the square of a thread's share, so past this one memory is far cheaper


@dataclass(frozen=True)
class Move:
    """Where one register of the positions leads."""

    registers: tuple[int, ...]  # along the dim, that hold its element for one thread or another
    lanes_of: Coordinate | None  # the first register of the positions that leads to the same lanes; None for its own


@dataclass(frozen=True)
class Route:
    moves: dict[Coordinate, Move]
    cost: int


def positions_in_threads(table: Table, layout: Layout, lanes: int, waves: int) -> dict[Coordinate, np.ndarray]:
    """What each register of the positions holds in each thread."""
    ids, zeros = _ids(lanes, waves), np.zeros(lanes * waves, int)
    firsts = [
        sum(
            (
                _digit(ids, digit) * weight
                for owner in ("lane", "wave")
                for digit, weight in layout.weighted(dim, owner)
            ),
            zeros,
        )
        for dim in layout.dims
    ]
    return {
        place: zeros
        + table.entries[tuple(first + layout.offsets(dim)[at] for dim, first, at in zip(layout.dims, firsts, place))]
        for place in itertools.product(*map(range, layout.box))
    }


def _ids(lanes: int, waves: int) -> dict[str, np.ndarray]:
    return dict(zip(("wave", "lane"), np.divmod(np.arange(lanes * waves), lanes)))


def _digit(ids: dict[str, np.ndarray], digit: Digit) -> np.ndarray:
    return ids[digit.owner] // digit.stride % digit.size


def find_route(node: Node, source: Layout, result: Layout, job: Job) -> Route | None:
    return _find(node[DIM], node.inputs[1].dims, node.get(TABLE), source, result, job.target.lanes, job.waves)


@lru_cache(maxsize=256)
def _find(
    dim: str, dims: tuple[str, ...], table: Table | None, source: Layout, result: Layout, lanes: int, waves: int
) -> Route | None:
    if any(source[name] != result[name] for name in source.dims if name != dim):
        return None
    layout = result.restrict(dims)
    moves = _known_moves(table, source, dim, layout, lanes, waves) if table else _unknown_moves(source, dim, layout)
    if moves is None:
        return None
    fetched = {(move.lanes_of, at) for move in moves.values() if move.lanes_of is not None for at in move.registers}
    cost = _SHUFFLE_COST * len(fetched) + sum(len(move.registers) - 1 for move in moves.values())
    cost *= result.registers // layout.registers
    return Route(moves, cost) if cost <= max(_MOST_COST, 2 * _SHUFFLE_COST * result.registers) else None


def _unknown_moves(source: Layout, dim: str, layout: Layout) -> dict[Coordinate, Move] | None:
    if source.weighted(dim, "wave"):
        return None
    registers, in_lanes = tuple(range(len(source.offsets(dim)))), source.weighted(dim, "lane")
    return {place: Move(registers, place if in_lanes else None) for place in itertools.product(*map(range, layout.box))}


def _known_moves(
    table: Table, source: Layout, dim: str, layout: Layout, lanes: int, waves: int
) -> dict[Coordinate, Move] | None:
    ids, moves, firsts = _ids(lanes, waves), {}, dict[bytes, Coordinate]()
    for place, positions in positions_in_threads(table, layout, lanes, waves).items():
        used = positions != NOWHERE
        register, lane = 0 * positions, ids["lane"]
        for digit, weight in source.weighted(dim, "wave"):
            if (positions // weight % digit.size != _digit(ids, digit))[used].any():
                return None
        for digit, weight in source.weighted(dim, "register"):
            register = register * digit.size + positions // weight % digit.size
        for digit, weight in source.weighted(dim, "lane"):
            lane = lane + (positions // weight % digit.size - _digit(ids, digit)) * digit.stride
        stays = (lane == ids["lane"])[used].all()
        first = None if stays else firsts.setdefault(np.where(used, lane, NOWHERE).tobytes(), place)
        moves[place] = Move(tuple(np.unique(register[used]).tolist()) or (0,), first)
    return moves
