"""Runs candidates on a call's own tensors, whose alignment and aliasing copies would lose, and then restores them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from wavegen.ir import Error, f4e2m1, f8e8m0
from wavegen.ir.analysis import tainted
from wavegen.ir.attributes import ATOMIC, TENSOR
from wavegen.ir.program import PART
from wavegen.ir.source import Traced
from wavegen.runtime.calling.arguments import Arguments
from wavegen.runtime.calling.plans import Plan
from wavegen.runtime.calling.variant import Variant
from wavegen.runtime.torch_link.internals import sleep_on_device

Launch = Callable[[], None]

_LEAST_TOLERANCE = 1e-4  # long f32 sums differ with their order
_CYCLES_TO_QUEUE_A_LAUNCH = 100_000
_TOO_COARSE = {f8e8m0, f4e2m1}  # a step of theirs would excuse any result


class Trial:
    def __init__(self, args: Sequence[Any], arguments: Arguments, traced: Traced) -> None:
        self._args, self._arguments, self.device = args, arguments, arguments.device
        self._written = {name: arguments.tensors[name] for name in sorted(traced.written)}
        self._saved = [tensor.detach().clone() for tensor in self._written.values()]
        nodes = list(traced.graph.walk())
        inputs = {node[TENSOR] for node in nodes if node.op == "read" or ATOMIC in node}
        addresses = {arguments.tensors[name].data_ptr() for name in inputs}
        self._outputs = [x for x in self._written.values() if x.is_floating_point() and x.data_ptr() not in addresses]
        self._unordered = _written_by_turn(traced)
        dtypes = {value.dtype for node in nodes for value in node.results if value.dtype.is_float}
        steps = [torch.finfo(getattr(torch, dtype.torch_name)).eps for dtype in dtypes - _TOO_COARSE]
        self._tolerance = max(_LEAST_TOLERANCE, 2 * max(steps, default=0))

    @contextmanager
    def restoring(self) -> Iterator[None]:
        with torch.inference_mode():  # where any tensor may be written, whichever mode made it
            try:
                yield
            finally:
                self._restore()

    def launch_of(self, variant: Variant) -> Launch:
        sizes = {dim: size for dim, size in self._arguments.sizes.items() if dim != PART or not variant.schedule.splits}
        return partial(Plan(variant, replace(self._arguments, sizes=sizes), None).launch, self._args, b"")

    def results(self, launch: Launch) -> list[torch.Tensor]:
        self._restore()
        for output in self._outputs:  # what they held could be the right result, or so large as to hide a wrong one
            output.fill_(torch.nan)
        launch()
        return [tensor.clone() for tensor in self._written.values()]

    def check(self, launch: Launch, expected: Sequence[torch.Tensor]) -> None:
        for name, actual, wanted in zip(self._written, self.results(launch), expected):
            if name not in self._unordered and not _agree(actual, wanted, self._tolerance):
                raise Error(f"its {name} differs from the default schedule's")

    def seconds(self, launch: Launch, count: int) -> float:
        """Of one call among `count`."""
        self._restore()
        if self.device.type == "cuda":
            return _device_seconds(launch, count, self.device) / count
        return _wall_seconds(launch, count) / count

    def _restore(self) -> None:
        for tensor, saved in zip(self._written.values(), self._saved):
            tensor.copy_(saved)


def _written_by_turn(traced: Traced) -> set[str]:
    """The tensors that may depend on what an atomic found, and so differ between any two runs."""
    body = traced.graph.body
    found = tainted(
        body,
        lambda value: bool(value.made_by("write")),
        memory_of=lambda node: [node[TENSOR]] if TENSOR in node else [],
    )
    users = (node for node in body.nodes if not found.isdisjoint(node.uses()))
    return {inner[TENSOR] for node in users for inner in node.walk() if inner.op == "write"}


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _agree(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Errors count against the whole tensor, since a sum that cancels keeps the rounding of its large terms."""
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return True
    errors, finite = actual[differs].double() - expected[differs].double(), expected.nan_to_num(0, 0, 0)
    norm = partial(torch.linalg.vector_norm, dtype=torch.float64)
    return all(norm(errors, order) <= tolerance * norm(finite, order) for order in (2, torch.inf))


def _wall_seconds(launch: Launch, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        launch()
    return time.perf_counter() - start


def _device_seconds(launch: Launch, count: int, device: torch.device) -> float:
    with torch.cuda.device(device):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The launches queue up behind this, so that the host's time, which may be the longer, does not count.
        sleep_on_device(_CYCLES_TO_QUEUE_A_LAUNCH * (count + 1))
        start.record()
        for _ in range(count):
            launch()
        stop.record()
        stop.synchronize()
    return start.elapsed_time(stop) / 1e3
