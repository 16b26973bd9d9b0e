"""The schedules to try."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from wavegen.ir.program import PART
from wavegen.ir.source import Choice, Schedule
from wavegen.language.options import configured
from wavegen.ops.context import refuse
from wavegen.runtime.calling.arguments import Arguments
from wavegen.runtime.calling.variant import Variant
from wavegen.runtime.launching.devices import multiprocessors

_LEAST_TILE = 2  # a tile of 1 changes what a kernel means
_SWITCHES_TO_TRY = ("pipeline", "turns", "persistent", "staged_writes")  # each helps some kernels, and slows others
_STEPS_WORTH_A_SPLIT = 4
_MODELLED = 5


def given_schedules(own: Schedule, candidates: object) -> list[Schedule]:
    listed = list(candidates) if isinstance(candidates, Iterable) and not isinstance(candidates, Mapping) else None
    if listed is None or not all(isinstance(candidate, Mapping) for candidate in listed):
        raise refuse(f"candidates must be a list of dicts of configure's keywords, not {candidates!r:.80}")
    return [configured(own, each.pop("grid", None), each.pop("loop", None), each) for each in map(dict, listed)]


def modelled_schedules(default: Variant, arguments: Arguments) -> list[Schedule]:
    """The model's best few for exactly these lengths, with every tile that is not configured left to it."""
    from wavegen.schedule.choosing.chooser import Chooser  # it loads some of the passes

    own, fixed = default.schedule, {*default.schedule.bound, *default.traced.units}
    grid, loop = (tuple((dim, tile if dim in fixed else None) for dim, tile in pairs) for pairs in (own.grid, own.loop))
    machine = replace(default.target, multiprocessors=multiprocessors(arguments.device))
    chooser = Chooser(default.traced, default.signature, replace(own, grid=grid, loop=loop), machine)
    return [_under(own, choice) for choice in chooser.ranked(arguments.sizes, _MODELLED)]


def _under(own: Schedule, choice: Choice) -> Schedule:
    tiles = {dim: tile for dim, tile in choice.tiles if tile >= _LEAST_TILE}
    return replace(_retiled(own, tiles), **dict[str, Any](choice.options))


def nearby_schedules(default: Variant, arguments: Arguments) -> list[Schedule]:
    """Each is one step from what the compiler chose. What the author has configured stays."""
    own, chosen = default.schedule, default.stages().schedule
    fixed = {*own.bound, *default.traced.units}
    free = {dim: tile for dim, tile in chosen.tiles.items() if dim not in fixed}

    def is_useful(dim: str, tile: int) -> bool:
        return _LEAST_TILE <= tile < free[dim] or free[dim] < min(tile, arguments.sizes[dim])

    changes = [change for change in _tile_changes(free, default) if all(map(is_useful, change, change.values()))]
    start = _under(own, default.signature.choice)  # or a change would have the model choose the rest anew
    start = replace(start, splits=arguments.sizes.get(PART, start.splits))
    schedules = [_retiled(start, change) for change in changes]
    if not default.target.serial:
        options = _option_changes(default, arguments)
        schedules += [replace(start, **{name: value}) for name, value in options if getattr(own, name) is None]
    return schedules


def describe(schedule: Schedule, own: Schedule) -> str:
    """How it differs from the kernel's own."""
    before = dict((*own.grid, *own.loop))
    tiles = [(dim, tile) for dim, tile in (*schedule.grid, *schedule.loop) if dim in schedule.bound]
    changes = [f"{dim}={tile}" for dim, tile in tiles if dim not in own.bound or tile != before[dim]]
    for name in (field.name for field in fields(Schedule) if field.name not in ("grid", "loop", "bound")):
        if getattr(schedule, name) != getattr(own, name):
            changes.append(f"{name}={getattr(schedule, name)}")
    return ", ".join(changes) or "default"


def _tile_changes(tiles: Mapping[str, int], default: Variant) -> Iterator[dict[str, int]]:
    for dim, tile in tiles.items():
        yield from ({dim: other} for other in (tile // 2, tile * 2))
        if tile >= 128 and any(atom.widest for atom in default.target.atoms):  # it takes any width at full speed
            yield from ({dim: other} for other in (tile * 3 // 4, tile * 3 // 2))
    for first, second in itertools.combinations([dim for dim in tiles if dim in default.traced.grid], 2):
        yield {first: tiles[first] // 2, second: tiles[second] // 2}
        yield {first: tiles[first] * 2, second: tiles[second] // 2}
        yield {first: tiles[first] // 2, second: tiles[second] * 2}


def _retiled(own: Schedule, tiles: Mapping[str, int]) -> Schedule:
    return replace(own.retiled(tiles), bound=tuple(sorted({*own.bound, *tiles})))


def _option_changes(default: Variant, arguments: Arguments) -> Iterator[tuple[str, Any]]:
    chosen, interface = default.stages().schedule, default.stages().program.interface
    assert chosen.waves and chosen.stages
    yield from (("waves", waves) for waves in (chosen.waves // 2, chosen.waves * 2) if waves)
    yield from ((name, not getattr(chosen, name)) for name in _SWITCHES_TO_TRY)
    if not any(node.op == "mma" for node in default.traced.graph.walk()):
        return
    yield from (("stages", stages) for stages in (chosen.stages - 1, chosen.stages + 1) if stages > 1)
    if default.target.max_cluster > 1:
        yield "cluster", 1 if chosen.cluster == 2 else 2
        tiles = replace(interface, persistent=False).workgroups(arguments.sizes, 1)
        steps = max((arguments.sizes[dim] // chosen.tiles[dim] for dim in default.traced.loops), default=0)
        most = min(multiprocessors(arguments.device) // tiles, steps // _STEPS_WORTH_A_SPLIT)
        yield from (("splits", splits) for splits in (2, 4, 8) if splits <= min(most, default.target.max_cluster))
