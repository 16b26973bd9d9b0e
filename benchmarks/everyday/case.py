"""A case whose contenders each take the data in a form of their own, such as packed or dense weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from ..case import Function, Result, check
from ..timing import Call, race_on_device

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


@dataclass(frozen=True)
class Setup:
    """`reference(*inputs)` is what `ours()` computes, in plain torch of any dtype."""

    ours: Call
    reference: Function
    inputs: Sequence[torch.Tensor]
    peer: Call | None = None
    flops: float | None = None
    bytes_moved: int | None = None

    def check(self) -> None:
        check(self.ours(), self.reference, self.inputs)

    @property
    def contenders(self) -> list[Call]:
        return [self.ours, self.peer] if self.peer else [self.ours]


@dataclass(frozen=True)
class Everyday:
    """`build(device, small)` makes the tensors. The small sizes are for the tests."""

    name: str
    build: Callable[[str, bool], Setup]

    def warm(self) -> None:
        for call in self._setup().contenders:
            call()

    def measure(self) -> list[Result]:
        setup = self._setup()
        setup.check()
        seconds = race_on_device(setup.contenders)
        return [Result(self.name, *seconds, flops=setup.flops, bytes_moved=setup.bytes_moved)]

    def _setup(self) -> Setup:
        torch.manual_seed(0)
        return self.build("cuda", False)


def randn(device: str, *shape: int, scale: float = 1.0, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=operand_dtype(dtype)).mul_(scale).to(dtype)


def unwritten(device: str, *shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    """NaNs, so that the check sees an element that a kernel leaves out."""
    return torch.full(shape, torch.nan, device=device, dtype=BF16).to(dtype)


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """torch computes next to nothing in fp8."""
    return BF16 if dtype == FP8 else dtype


def giving(results: object, kernel: Callable[..., None], *arguments: object, **constants: object) -> Call:
    """A call of a kernel that returns the tensors which it writes."""
    launch = partial(kernel, *arguments, **constants)

    def call() -> object:
        launch()
        return results

    return call


def nbytes(*tensors: torch.Tensor) -> int:
    return sum(x.nbytes for x in tensors)
