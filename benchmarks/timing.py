"""Races: each gives every contender's seconds per call, as the median of rounds that alternate between them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

Call = Callable[[], object]
Race = Callable[[Sequence[Call]], list[float]]

_ROUNDS = 7
_HOST_ROUNDS = 21  # a shared host's speed jumps by half from one moment to the next
_PAUSE = 0.05  # a card throttles under steady load, and a CPU's idle threads spin for a while
_SHORT_PAUSE, _SHORT_ROUND = 0.02, 0.006  # after so short a round, a longer pause gives the same times
_GRAPH_BELOW = 100e-6
_CALLS_IN_GRAPH = 20
_DEVICE_ROUND = 5e-3
_CPU_ROUND = 0.1
_CALLS_IN_HOST_ROUND = 300  # fewer than the launch queue holds, so that the host never waits for the device


def race_on_device(contenders: Sequence[Call], graph_below: float = _GRAPH_BELOW) -> list[float]:
    fastest, calls_in_one = min(_device_seconds(call, 5) for call in contenders), 1
    if fastest < graph_below:
        contenders, calls_in_one = [_captured(call).replay for call in contenders], _CALLS_IN_GRAPH
    count = max(3, round(_DEVICE_ROUND / (fastest * calls_in_one)))
    pause = _SHORT_PAUSE if count * fastest * calls_in_one < _SHORT_ROUND else _PAUSE
    medians = _medians(partial(_device_seconds, count=count), contenders, pause=pause)
    return [seconds / calls_in_one for seconds in medians]


def race_briefly(contenders: Sequence[Call]) -> list[float]:
    """On the device, for calls that may take a second."""
    return _medians(partial(_device_seconds, count=1), contenders, rounds=3)


def race_on_cpu(contenders: Sequence[Call]) -> list[float]:
    count = max(3, round(_CPU_ROUND / min(_wall_seconds(call, 1) for call in contenders)))
    return _medians(partial(_wall_seconds, count=count), contenders, _HOST_ROUNDS)


def race_to_launch(contenders: Sequence[Call]) -> list[float]:
    """The host's time alone."""

    def host_seconds(call: Call) -> float:
        torch.cuda.synchronize()
        return _wall_seconds(call, _CALLS_IN_HOST_ROUND)

    return _medians(host_seconds, contenders, _HOST_ROUNDS)


def _medians(
    clock: Callable[[Call], float], contenders: Sequence[Call], rounds: int = _ROUNDS, pause: float = _PAUSE
) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for own, call in zip(times, contenders):
            time.sleep(pause)
            own.append(clock(call))
    return [statistics.median(own) for own in times]


def _device_seconds(call: Call, count: int) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(2):  # the device is then awake and busy when the clock starts
        call()
    start.record()
    for _ in range(count):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / count


def _wall_seconds(call: Call, count: int) -> float:
    call()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def _captured(call: Call) -> torch.cuda.CUDAGraph:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # libraries set up their workspaces once for each stream
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(_CALLS_IN_GRAPH):
            call()
    return graph
