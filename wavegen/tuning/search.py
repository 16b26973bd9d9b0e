"""Compiles, checks and times candidates, and says how it is going."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from wavegen.ir import Error
from wavegen.ir.source import Schedule
from wavegen.runtime.calling.variant import Variant
from wavegen.runtime.launching.devices import multiprocessors

from .candidates import describe
from .trial import Launch, Trial

_ROUNDS = 5
_ROUND_SECONDS = 3e-3
_MOST_CALLS_IN_A_ROUND = 20
_NOISE = 0.02  # a candidate must beat the default by more than this


def search(
    title: str, schedules: Sequence[Schedule], variant_of: Callable[[Schedule], Variant], trial: Trial
) -> Schedule:
    """The fastest of the schedules that give the same result as the first, which is the default."""
    default, schedules = schedules[0], list(dict.fromkeys(schedules))
    _say(f"wavegen: tuning {title}, with {len(schedules)} candidates")
    with trial.restoring():
        launches = dict(_right_launches(schedules, variant_of, trial))
        seconds = _race(launches, trial)
    winner = min(seconds, key=lambda schedule: seconds[schedule] * (1 - _NOISE * (schedule == default)))
    for schedule in sorted(seconds, key=seconds.__getitem__):
        _say(f"  {seconds[schedule] * 1e6:10.1f} us  {describe(schedule, default)}{'  <- kept' * (schedule == winner)}")
    return winner


def _right_launches(
    schedules: Sequence[Schedule], variant_of: Callable[[Schedule], Variant], trial: Trial
) -> Iterator[tuple[Schedule, Launch]]:
    def built(schedule: Schedule) -> Variant:
        variant = variant_of(schedule)
        variant.launcher(trial.device)
        return variant

    default = schedules[0]
    # Most of a build is spent in iree-compile and in the driver, outside the GIL.
    pool = ThreadPoolExecutor(multiprocessors(torch.device("cpu")))
    try:
        builds = {schedule: pool.submit(built, schedule) for schedule in schedules}
        expected = trial.results(trial.launch_of(builds[default].result()))
        admit = partial(_admit, trial=trial, expected=expected, seen=set())
        for number, (schedule, build) in enumerate(builds.items(), 1):
            progress = f"  [{number}/{len(builds)}] {describe(schedule, default)}"
            try:
                launch = admit(build)
            except Error as error:
                if schedule == default:
                    raise
                _say(f"{progress}: skipped: {error.message}")
            else:
                _say(f"{progress}: ready")
                yield schedule, launch
    finally:
        pool.shutdown(cancel_futures=True)


def _admit(build: Future[Variant], trial: Trial, expected: Sequence[torch.Tensor], seen: set[Schedule]) -> Launch:
    variant = build.result()
    chosen = replace(variant.stages().schedule, bound=())
    if chosen in seen:
        raise Error("it comes to the same schedule as an earlier one")
    seen.add(chosen)
    launch = trial.launch_of(variant)
    if len(seen) > 1:
        trial.check(launch, expected)
    return launch


def _race(launches: dict[Schedule, Launch], trial: Trial) -> dict[Schedule, float]:
    """Medians of rounds that alternate between the candidates, so that a drifting clock hits all alike."""
    counts = {
        schedule: min(_MOST_CALLS_IN_A_ROUND, 1 + int(_ROUND_SECONDS / trial.seconds(launch, 1)))
        for schedule, launch in launches.items()
    }
    rounds = [{each: trial.seconds(launches[each], counts[each]) for each in launches} for _ in range(_ROUNDS)]
    return {schedule: statistics.median(times[schedule] for times in rounds) for schedule in launches}


def _say(line: str) -> None:
    with suppress(OSError):  # a log on a full disk is no reason to fail the call
        print(line, file=sys.stderr, flush=True)
