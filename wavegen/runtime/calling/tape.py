"""Records the allocations and launches of one call, so that later calls of the same geometry only repeat those.

A short kernel takes less time than the checks, views and choices that lead to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import itemgetter, methodcaller
from typing import Any

import torch

from wavegen.runtime.block_mask import described
from wavegen.runtime.torch_link.internals import empty_strided_cuda

from .fingerprint import picker

Tensor = torch.Tensor
Replay = Callable[[Sequence[Any]], Any]
_Function = Callable[[Any], Any]


class Tape:
    """Its values are the call's arguments, then None, then what each step gave.

    A launch takes nothing of a tensor but its address, so any view that starts where a value does stands for that
    value. Any other tensor was made behind the tape's back, and spoils it. No step holds a tensor alive.

    `scalars` has the places of the numbers that a replay may change, by the names that all kernels have for them.
    """

    def __init__(self, args: Sequence[Any], scalars: Mapping[str, int] | None = None) -> None:
        self.scalars = scalars or {}
        self._values = [*args, None]
        self._steps: list[tuple[_Function, _Function]] = []  # each with what picks its operand from the values
        self._by_address: dict[int, int] = {}
        self._spoilt = False
        for place, x in enumerate(map(described, args)):
            if isinstance(x, Tensor) and x.numel():
                if (first := self._by_address.setdefault(x.data_ptr(), place)) != place:
                    # Either stands for the other, unless one is a mask, which a launch takes with its summaries.
                    self._spoilt |= torch.bool in (x.dtype, described(args[first]).dtype)

    def add(self, function: Callable[[Any], Tensor], source: int, result: Tensor) -> int:
        """`result` is `function` of the value at the place `source`. Gives its own place."""
        place = len(self._values)
        self._by_address.setdefault(result.data_ptr(), place)
        self._append(function, itemgetter(source), result)
        return place

    def add_launch(self, launch: Callable[[Sequence[Any]], None], places: Sequence[int]) -> None:
        self._append(launch, picker(places), None)

    def place_at(self, tensor: Tensor) -> int:
        """Of the value that starts at this tensor's address."""
        return self._known(self._by_address.get(tensor.data_ptr() or -1))

    def has_tensor_at(self, tensor: Tensor) -> bool:
        """Whether a value starts at this address, and is no BlockMask."""
        place = self._by_address.get(tensor.data_ptr() or -1)
        return place is not None and isinstance(self._values[place], Tensor)

    def place_of(self, value: object) -> int:
        return self._known(next((place for place, known in enumerate(self._values) if known is value), None))

    def replay(self, results: Any) -> Replay | None:
        """What gives these results anew for other arguments, which share addresses just as the recorded ones did."""
        several = isinstance(results, tuple)
        pick_results = picker([*map(self.place_of, results)]) if several else itemgetter(self.place_of(results))
        steps = self._steps

        def replay(args: Sequence[Any]) -> Any:
            values = [*args, None]
            for step, pick in steps:
                values.append(step(pick(values)))
            return tuple(pick_results(values)) if several else pick_results(values)

        return None if self._spoilt else replay

    def _known(self, place: int | None) -> int:
        self._spoilt |= place is None
        return place or 0

    def _append(self, step: _Function, pick: _Function, result: object) -> None:
        self._steps.append((step, pick))
        self._values.append(result)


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
    if strides:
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


def inspected(function: Callable[..., None], *tensors: Tensor | None) -> None:
    """`function(*tensors)`, now and in each replay, so it may look at their elements. It must refer to no tensor."""
    function(*tensors)
    if tape := RECORDING.get():
        tape.add_launch(lambda given: function(*given), [tape.place_of(x) for x in tensors])


def derived(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, in torch, in a way that a tape can repeat. The function must refer to no other tensor."""
    result = function(x)
    if tape := RECORDING.get():
        tape.add(function, tape.place_of(x), result)
    return result
