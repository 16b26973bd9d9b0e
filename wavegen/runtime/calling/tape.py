"""Records the allocations and launches of one call, so that later calls of the same geometry only repeat those.

A short kernel takes less time than the checks, views and choices that lead to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from operator import methodcaller
from types import CodeType
from typing import Any

import torch

from wavegen.runtime.block_mask import described
from wavegen.runtime.saving.exporting import EXPORTER
from wavegen.runtime.torch_link.internals import empty_strided_cuda

Tensor = torch.Tensor
Replay = Callable[[Sequence[Any]], Any]


class Tape:
    """Its values are the call's arguments, then None, then what each step gave.

    A launch takes nothing of a tensor but its address, so any view that starts where a value does stands for that
    value. Any other tensor was made behind the tape's back, and spoils it. No step holds a tensor alive.
    """

    def __init__(self, args: Sequence[Any]) -> None:
        self._values = [*args, None]
        self._argument_count = len(args)
        self._steps: dict[int, tuple[Callable[[Any], Any], str]] = {}  # by the place of what each gave
        self._by_address: dict[int, int] = {}
        self._twins: list[tuple[int, int]] = []  # arguments that start at one address, and so cannot be told apart
        self._spoilt = False
        for place, x in enumerate(map(described, args)):
            if isinstance(x, Tensor) and x.numel():
                if (first := self._by_address.setdefault(x.data_ptr(), place)) != place:
                    self._twins.append((first, place))
                    self._spoilt |= torch.bool in (x.dtype, described(args[first]).dtype)

    def add(self, function: Callable[[Any], Tensor], source: int, result: Tensor) -> int:
        """`result` is `function` of the value at the place `source`. Gives its own place."""
        place = len(self._values)
        self._by_address.setdefault(result.data_ptr(), place)
        self._append(function, f"v{source}", result)
        return place

    def add_launch(self, launch: Callable[[Sequence[Tensor]], None], places: Sequence[int]) -> None:
        self._append(launch, _listed(places), None)

    def place_at(self, tensor: Tensor) -> Any:
        """Of the value that starts at this tensor's address."""
        place = self._by_address.get(tensor.data_ptr() or -1)
        self._spoilt |= place is None
        return place

    def place_of(self, value: object) -> Any:
        place = next((place for place, known in enumerate(self._values) if known is value), None)
        self._spoilt |= place is None
        return place

    def replay(self, results: Any, otherwise: Replay) -> Replay | None:
        """What gives these results anew, for other arguments. It calls `otherwise` for those that it does not suit.

        It is straight-line Python, since a loop over the steps would take as long as an allocation.
        """
        picked = _listed(map(self.place_of, results)) if isinstance(results, tuple) else f"v{self.place_of(results)}"
        if self._spoilt:
            return None
        lines = [
            f"{_listed(range(self._argument_count + 1))} = *args, None",
            *(f"if v{a}.data_ptr() != v{b}.data_ptr(): return otherwise(args)" for a, b in self._twins),
            *(f"v{place} = step{place}({operand})" for place, (_, operand) in self._steps.items()),
            f"return {picked}",
        ]
        names = {"otherwise": otherwise} | {f"step{place}": step for place, (step, _) in self._steps.items()}
        exec(_compiled("\n    ".join(["def replay(args):", *lines])), names)
        return names.pop("replay")

    def _append(self, function: Callable[[Any], Any], operand: str, result: object) -> None:
        self._steps[len(self._values)] = function, operand
        self._values.append(result)


@cache  # calls of any length share their text
def _compiled(source: str) -> CodeType:
    return compile(source, "<tape>", "exec")


def _listed(places: Iterable[int]) -> str:
    return f"({''.join(f'v{place}, ' for place in places)})"


RECORDING: ContextVar[Tape | None] = ContextVar("tape", default=None)


@contextmanager
def recording(tape: Tape | None) -> Iterator[None]:
    token = RECORDING.set(tape)
    try:
        yield
    finally:
        RECORDING.reset(token)


def new_tensor(
    like: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    *,
    strides: Sequence[int] | None = None,
    zeros: bool = False,
) -> Tensor:
    """On `like`'s device. Only kernels may write to it, since a tape would miss what torch does."""
    dtype = dtype or like.dtype
    if strides and not EXPORTER.get():  # IREE's tensors are dense
        make = methodcaller("new_empty_strided", shape, strides, dtype=dtype)
    else:
        sizes: Any = shape or [()]  # torch parses separate sizes sooner than a tuple
        make = methodcaller("new_zeros" if zeros else "new_empty", *sizes, dtype=dtype)
    result = make(like)
    if tape := RECORDING.get():
        tape.add(_quicker(make, result) if result.is_cuda and not zeros else make, 0, result)
    return result


def _quicker(make: Callable[[Tensor], Tensor], result: Tensor) -> Callable[[Tensor], Tensor]:
    """The allocator of torch.compile's own code takes half the time, but knows only the current device."""
    shape, strides, dtype, device = tuple(result.shape), result.stride(), result.dtype, result.get_device()
    current_device = torch.cuda.current_device
    return lambda like: empty_strided_cuda(shape, strides, dtype) if current_device() == device else make(like)


def derived(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, in torch, in a way that a tape can repeat. The function must refer to no other tensor."""
    result = function(x)
    if tape := RECORDING.get():
        tape.add(function, tape.place_of(x), result)
    return result
