"""Checks the options of `wg.kernel` and `configure`, and makes a Schedule of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from numbers import Integral
from typing import Any

import sympy

from wavegen.ir import ScheduleError
from wavegen.ir.source import MOST_SPLITS, Schedule
from wavegen.ops.context import name_as_written, user_location

Tiles = Mapping[sympy.Symbol, int | None] | None

_FIELDS = tuple(field.name for field in fields(Schedule))
_OPTIONS = tuple(name for name in _FIELDS if name not in ("grid", "loop", "bound"))
_SWITCHES = frozenset(field.name for field in fields(Schedule) if field.type == "bool | None")
_CHOICES = {"cluster": (1, 2)}


def with_tiles(schedule: Schedule, grid: Tiles, loop: Tiles) -> Schedule:
    new_grid, new_loop = dict(schedule.grid) | _tiles("grid", grid), dict(schedule.loop) | _tiles("loop", loop)
    for dim in new_grid:
        if dim in new_loop:
            raise _refuse(f"{dim} cannot be both a grid dim and a loop dim")
    return replace(schedule, grid=tuple(new_grid.items()), loop=tuple(new_loop.items()))


def configured(schedule: Schedule, grid: Tiles, loop: Tiles, options: Mapping[str, Any]) -> Schedule:
    """The tiles given here bind, unlike those given to `wg.kernel`."""
    given = _tiles("grid", grid) | _tiles("loop", loop)
    bound = {dim for dim in (*schedule.bound, *given) if given.get(dim, 1) is not None}
    checked = {name: _option(name, value) for name, value in options.items()}
    return replace(with_tiles(schedule, grid, loop), bound=tuple(sorted(bound)), **checked)


def chosen_options(schedule: Schedule) -> dict[str, Any]:
    """The keywords that make it again. They are plain values, and name no option that was left open."""
    values = {name: getattr(schedule, name) for name in _FIELDS}
    return {name: value for name, value in values.items() if value is not None}


def _tiles(option: str, tiles: Tiles) -> dict[str, int | None]:
    if not isinstance(tiles, Mapping | None):
        raise _refuse(f"{option}= takes a dict from dims to tile sizes, as in {option}={{M: 128}}, not {tiles!r}")
    return {
        name_as_written(dim): None if tile is None else _count(f"the tile of {dim}", tile)
        for dim, tile in (tiles or {}).items()
    }


def _option(name: str, value: object) -> Any:
    if name not in _OPTIONS:
        raise _refuse(f"configure has no option {name}; the options are grid, loop, {', '.join(_OPTIONS)}")
    if value is None:
        return None
    if name in _SWITCHES:
        if not isinstance(value, bool):
            raise _refuse(f"{name} must be True, False or None, not {value!r}")
        return value
    count = _count(name, value)
    if name in _CHOICES and count not in _CHOICES[name]:
        raise _refuse(f"{name} must be one of {', '.join(map(str, _CHOICES[name]))}, not {count}")
    if name == "splits" and count > MOST_SPLITS:
        raise _refuse(f"splits must be at most {MOST_SPLITS}, not {count}")
    return count


def _count(what: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise _refuse(f"{what} must be a positive int, not {value!r}")
    return int(value)


def _refuse(message: str) -> ScheduleError:
    return ScheduleError(message, user_location())
