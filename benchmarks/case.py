"""What a case is, and what it gives."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Protocol

import torch

from .timing import Race, race_on_device

Function = Callable[..., Any]  # gives a tensor, or a tuple of them


@dataclass(frozen=True)
class Result:
    case: str
    seconds: float | None = None
    peer_seconds: float | None = None
    flops: float | None = None
    bytes_moved: int | None = None
    extra_bytes: int | None = None  # at the peak, beyond the inputs and the results
    error: str | None = None
    others: dict[str, float] = field(default_factory=dict)  # seconds by name, where more than one peer ran

    @property
    def ratio(self) -> float | None:
        return self.peer_seconds / self.seconds if self.seconds and self.peer_seconds else None


class Case(Protocol):
    @property
    def name(self) -> str: ...

    def warm(self) -> None:
        """Compile what `measure` needs. Other cases do so at the same time."""

    def measure(self) -> list[Result]:
        """Nothing else runs meanwhile."""


@dataclass(frozen=True)
class Contest:
    """Our function and a peer's on the same inputs. `reference` is what ours computes, in plain torch of any dtype."""

    name: str
    inputs: Callable[[], Sequence[torch.Tensor]]
    ours: Function
    peer: Function
    reference: Function
    flops: float | None = None
    bytes_moved: int | None = None
    race: Race = race_on_device
    setting: Callable[[], AbstractContextManager[object]] = nullcontext  # entered once, so that no call pays for it
    counts_memory: bool = False

    def warm(self) -> None:
        inputs = self._seeded_inputs()
        with self.setting():
            self.ours(*inputs)
            self.peer(*inputs)
        self.reference(*inputs)

    def measure(self) -> list[Result]:
        inputs = self._seeded_inputs()
        ours, peer = partial(self.ours, *inputs), partial(self.peer, *inputs)
        check(ours(), self.reference, inputs)
        extra_bytes = peak_beyond_results(ours) if self.counts_memory else None
        with self.setting():
            seconds, peer_seconds = self.race([ours, peer])
        return [Result(self.name, seconds, peer_seconds, self.flops, self.bytes_moved, extra_bytes)]

    def _seeded_inputs(self) -> Sequence[torch.Tensor]:
        torch.manual_seed(0)
        return self.inputs()


def normal(*shape: int, device: str = "cuda") -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16 if device == "cuda" else torch.float32)


@cache
def compiled(function: Function) -> Function:
    return torch.compile(function, dynamic=False, fullgraph=True)


def check(actual: Any, reference: Function, inputs: Sequence[torch.Tensor]) -> None:
    """Every element, and their norm, may be off by twice what plain torch is in the same dtype, and a rounding step."""
    wider = torch.float64 if _each(actual)[0].dtype == torch.float32 else torch.float32
    exact = reference(*(x.to(wider) if x.is_floating_point() else x for x in inputs))
    for three in zip(_each(actual), _each(exact), _each(reference(*inputs)), strict=True):
        _compare(*three)


def _each(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _compare(actual: torch.Tensor, exact: torch.Tensor, plain: torch.Tensor) -> None:
    if actual.shape != exact.shape:
        raise ValueError(f"wrong result: its shape is {tuple(actual.shape)}, not {tuple(exact.shape)}")
    error, plain_error = ((x.to(exact.dtype) - exact).abs() for x in (actual, plain))
    step = torch.finfo(actual.dtype).eps * exact.abs()
    wrong = ~(error <= 2 * plain_error.max() + step + 1e-4)
    if wrong.any():
        raise ValueError(f"wrong result: {int(wrong.sum())} elements are off, by up to {error.max():.3g}")
    if error.norm() > 2 * plain_error.norm() + step.norm() + 1e-5 * exact.norm():
        raise ValueError(f"wrong result: the error's norm is {error.norm() / exact.norm():.3g} of the result's")


def peak_beyond_results(call: Function) -> int:
    gc.collect()  # or earlier garbage might be freed meanwhile, and hide what the call takes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = sum(x.nbytes for x in _each(call()))
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - results
