"""A kernel that runs each call under the schedule that won for its device and shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, overload

import torch

from wavegen.forking import new_lock
from wavegen.ir.program import PART
from wavegen.ir.source import Schedule
from wavegen.language.kernel import Kernel
from wavegen.language.options import chosen_options
from wavegen.ops.context import refuse
from wavegen.runtime.calling.arguments import Arguments
from wavegen.runtime.calling.signature import meaningful_strides
from wavegen.runtime.calling.variant import Variant
from wavegen.runtime.launching.devices import multiprocessors
from wavegen.runtime.memo import Memo
from wavegen.simulator import active_simulation
from wavegen.targets import Target

from . import store
from .candidates import given_schedules, modelled_schedules, nearby_schedules
from .search import search
from .trial import Trial, is_capturing

Candidates = Iterable[Mapping[str, Any]] | None

_REMEMBERED_WINNERS = 1024
_ONE_SEARCH_AT_A_TIME = new_lock()  # two would spoil each other's timings


class TunedKernel(Kernel):
    """It differs from a plain kernel only in how a call is first planned, so a warm call costs the same."""

    def __init__(self, kernel: Kernel, candidates: Candidates) -> None:
        super().__init__(kernel._function, kernel._parameters, kernel._schedule)
        self._candidates = None if candidates is None else given_schedules(self._schedule, candidates)
        self._winners: Memo[Schedule] = Memo(_REMEMBERED_WINNERS)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if isinstance(by_name := super().__reduce__(), str):
            return by_name
        candidates = None if self._candidates is None else [*map(chosen_options, self._candidates)]
        return _unpickled, (self._with_schedule(self._schedule), candidates)

    def _specialised(self, arguments: Arguments, constants: dict[str, Any], target: Target) -> Variant:
        default = super()._specialised(arguments, constants, target)
        winner = self._known_winner(self._key(default, arguments)) if _can_be_timed(arguments) else None
        return self._with_schedule(winner)._specialised(arguments, constants, target) if winner else default

    def _variant_to_launch(
        self, args: tuple[Any, ...], arguments: Arguments, constants: dict[str, Any], target: Target
    ) -> Variant:
        def variant_of(schedule: Schedule) -> Variant:
            return self._with_schedule(schedule)._specialised(arguments, constants, target)

        def candidate_of(schedule: Schedule) -> Variant:
            """On sizes of its own, to which it may add its number of parts."""
            own = replace(arguments, sizes=dict(arguments.sizes))
            return self._with_schedule(schedule)._specialised(own, constants, target)

        default = variant_of(self._schedule)
        if not _can_be_timed(arguments):
            return default
        key = self._key(default, arguments)
        if winner := self._known_winner(key):
            return variant_of(winner)
        sizes = ", ".join(f"{dim}={size}" for dim, size in arguments.sizes.items() if dim != PART)
        title = f"{self._function.__name__} for {sizes} on {_device_name(arguments.device)}"
        if is_capturing(arguments.device):
            raise refuse(f"cannot tune {title} while a CUDA graph is being captured; call it once before the capture")
        with _ONE_SEARCH_AT_A_TIME:
            winner = self._known_winner(key)
            if winner is None:
                others = self._candidates
                if others is None:
                    others = [*modelled_schedules(default, arguments), *nearby_schedules(default, arguments)]
                found = search(title, [self._schedule, *others], candidate_of, Trial(args, arguments, default.traced))
                winner = self._winners.get_or_make(key, lambda: found)
                store.save(key, title, winner)
        return variant_of(winner)

    def _key(self, default: Variant, arguments: Arguments) -> tuple[str, ...]:
        strides = [meaningful_strides(tensor) for tensor in arguments.tensors.values()]
        facts = _device_name(arguments.device), multiprocessors(arguments.device), arguments.sizes, strides
        return *default.disk_key(), repr(facts), repr(self._candidates)

    def _known_winner(self, key: tuple[str, ...]) -> Schedule | None:
        if key not in self._winners and (stored := store.load(key)):
            return self._winners.get_or_make(key, lambda: stored)
        return self._winners.get(key)


def _unpickled(kernel: Kernel, candidates: list[dict[str, Any]] | None) -> TunedKernel:
    tuned = TunedKernel(kernel, None)
    tuned._candidates = None if candidates is None else [Schedule(**each) for each in candidates]
    return tuned


def _can_be_timed(arguments: Arguments) -> bool:
    simulated = arguments.device.type == "cpu" and active_simulation()
    return arguments.device.type != "meta" and not simulated and all(arguments.sizes.values())


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


@overload
def autotune(kernel: Kernel, /, candidates: Candidates = None) -> Kernel: ...
@overload
def autotune(*, candidates: Candidates = None) -> Callable[[Kernel], Kernel]: ...
def autotune(kernel: Kernel | None = None, /, candidates: Candidates = None) -> Any:
    """The same kernel, which times several schedules on the first call for a device and shape, and keeps the fastest.

    `candidates` are dicts of `configure`'s keywords; by default they are the model's best few, and the neighbours of
    the kernel's own schedule, which always takes part. Winners are kept on disk.
    """

    def decorate(kernel: Kernel) -> Kernel:
        if not isinstance(kernel, Kernel):
            raise refuse(
                f"wg.autotune takes a kernel, not a {type(kernel).__name__}; put it above @wg.kernel, and name"
                " candidates="
            )
        return TunedKernel(kernel, candidates)

    return decorate if kernel is None else decorate(kernel)
