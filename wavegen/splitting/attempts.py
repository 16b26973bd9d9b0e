"""Settles whether a kernel is split, and by which means."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from wavegen.ir import ScheduleError
from wavegen.ir.source import Schedule, Signature, Traced
from wavegen.targets import Target

from .cluster import in_cluster
from .folds import Obstacle
from .launch import Launch
from .split import find_split
from .workspace import in_workspace

Fitted = TypeVar("Fitted")
_OPTIONS = ("splits", "workspace")


def fit_launch(
    traced: Traced, signature: Signature, schedule: Schedule, target: Target, fit: Callable[[Launch], Fitted]
) -> tuple[Launch, Fitted]:
    """Splits that were configured are met or refused. Those that the compiler chose are dropped where they fail."""
    options = dict[str, Any](signature.choice.options)
    chosen = {name: options.pop(name) for name in _OPTIONS if name in options}
    signature = replace(signature, choice=replace(signature.choice, options=tuple(options.items())))
    wanted = replace(schedule, **{name: value for name, value in chosen.items() if getattr(schedule, name) is None})
    if not target.serial and (wanted.splits or 1) > 1:
        with suppress(*([] if schedule.splits or schedule.workspace else [ScheduleError])):
            return _fit_split(traced, signature, wanted, target, fit)
    if schedule.workspace and not target.serial:
        raise ScheduleError("workspace=True cannot be met: it needs splits of 2 or more")
    return (launch := Launch(traced, signature, replace(schedule, splits=1))), fit(launch)


def _fit_split(
    traced: Traced, signature: Signature, schedule: Schedule, target: Target, fit: Callable[[Launch], Fitted]
) -> tuple[Launch, Fitted]:
    count, split = schedule.splits or 1, find_split(traced, signature)
    if isinstance(split, Obstacle):
        raise ScheduleError(f"splits={count} cannot be met: {split}", split.location)
    if not schedule.workspace:
        with suppress(*([] if split.held or schedule.workspace is False else [ScheduleError])):
            return (launch := in_cluster(split, signature, schedule, target, count)), fit(launch)
    return (launch := in_workspace(split, signature, schedule, count)), fit(launch)
