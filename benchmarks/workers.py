"""Runs cases in processes of their own: all compile at once, and then one measures at a time.

A faulty kernel ruins its process's CUDA context, and a process remembers which target served each call.
"""

from __future__ import annotations

import multiprocessing
import os
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Literal

import torch

from .case import Result
from .groups import GROUPS

_SECONDS_FOR_A_STEP = 120

_Place = tuple[str, int]  # a group, and a case's position in it
_Step = Literal["warm", "measure"]


def measure_groups(names: Sequence[str], match: str, jobs: int) -> Iterator[tuple[str, list[Result]]]:
    """Each case's group and results."""
    places = [(name, at) for name in names for at, case in enumerate(GROUPS[name].cases) if match in case.name]
    waiting = {target: deque[_Place]() for target in {GROUPS[name].target for name, _ in places}}
    for place in places:
        waiting[GROUPS[place[0]].target].append(place)
    # Each target gets workers in proportion to its cases.
    workers = [
        _Worker(target) for target, own in waiting.items() for _ in range(max(1, jobs * len(own) // len(places)))
    ]
    warmed: dict[_Place, tuple[_Worker, list[Result]]] = {}

    def warm(worker: _Worker) -> None:
        """Cases differ a hundredfold in what they compile, so each worker takes the next one that waits."""
        while place := _next(waiting[worker.target]):
            warmed[place] = worker, worker.run("warm", place)

    def measure(place: _Place) -> list[Result]:
        worker, failure = warmed[place]
        return failure or worker.run("measure", place)

    try:
        with ThreadPoolExecutor(max(len(workers), 1)) as pool:
            list(pool.map(warm, workers))
        for place in places:
            yield place[0], measure(place)
    finally:
        for worker in workers:
            worker.stop()


def _next(waiting: deque[_Place]) -> _Place | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


class _Worker:
    """Its process starts when needed, and again after any failure."""

    def __init__(self, target: str | None) -> None:
        self.target = target
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, step: _Step, place: _Place) -> list[Result]:
        _, connection = self._running = self._running or self._start()
        try:
            connection.send((step, place))
            answer = connection.recv() if connection.poll(_SECONDS_FOR_A_STEP) else f"over {_SECONDS_FOR_A_STEP} s"
        except (EOFError, OSError):
            answer = "its process died"
        if not isinstance(answer, str):
            return answer
        self.stop()
        return [Result(GROUPS[place[0]].cases[place[1]].name, error=answer)]

    def stop(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            process.kill()
            process.join()
            connection.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        near, far = context.Pipe()
        process = context.Process(target=_serve, args=(far, self.target))
        process.start()
        far.close()
        return process, near


def _serve(connection: Connection, target: str | None) -> None:
    if target:
        os.environ["WAVEGEN_TARGET"] = target
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool would still be starting up while others measure
    while True:
        step, (name, at) = connection.recv()
        try:
            results = getattr(GROUPS[name].cases[at], step)() or []
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except Exception as error:
            traceback.print_exc(limit=-4)
            connection.send(f"{type(error).__name__}: {error}")
        else:
            connection.send(results)
