"""A formula beside its peers: forward, or forward and backward together."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..case import Function, Result, check, peak_beyond_results
from ..timing import Call, Race, race_on_device

Tensor = torch.Tensor


@dataclass(frozen=True)
class Setup:
    """The function, the reference and each peer are called with the tensors and the options."""

    function: Any
    reference: Function  # in plain torch of any dtype, and in parts that fit in memory
    tensors: Sequence[Tensor]
    peers: Mapping[str, Function]
    options: Mapping[str, Any] = field(default_factory=dict)
    fixed: Sequence[int] = ()  # the places of the float tensors that get no gradient
    check: Callable[[Any, Function, Sequence[Tensor]], None] = check

    def learns(self, place: int) -> bool:
        return self.tensors[place].is_floating_point() and place not in self.fixed

    def forward(self, function: Function) -> Function:
        return partial(function, **self.options)

    def both_passes(self, function: Function) -> Function:
        """It takes the tensors and then the upstream gradients. It gives the results and then the gradients."""
        learns = [self.learns(place) for place in range(len(self.tensors))]

        def call(*inputs: Tensor) -> tuple[Tensor, ...]:
            leaves = [x.detach().requires_grad_(learned) for x, learned in zip(inputs, learns)]
            results = _each(function(*leaves, **self.options))
            gradients = torch.autograd.grad(results, [x for x in leaves if x.requires_grad], inputs[len(leaves) :])
            return *(x.detach() for x in results), *gradients

        return call

    def upstream(self) -> list[Tensor]:
        results = _each(self.function(*(x.to("meta") for x in self.tensors), **self.options))
        makers = (torch.randn_like if x.ndim else torch.ones_like for x in results)
        return [make(x, device=self.tensors[0].device) for make, x in zip(makers, results)]


@dataclass(frozen=True)
class Formula:
    """`build(device, small)` makes the tensors. The small sizes are for the tests."""

    name: str
    build: Callable[[str, bool], Setup]
    flops: tuple[float | None, float | None] = None, None  # of the forward pass, and of both
    bytes_moved: tuple[int | None, int | None] = None, None
    training_race: Race = race_on_device
    has_gradients: bool = True


@dataclass(frozen=True)
class Row:
    """The ratio is to the fastest peer."""

    formula: Formula
    trains: bool = False
    device: str = "cuda"
    race: Race | None = None

    @property
    def name(self) -> str:
        return self.formula.name

    def warm(self) -> None:
        for call in self.contenders(*self.prepared()):
            call()

    def measure(self) -> list[Result]:
        setup, inputs = self.prepared()
        ours, *peers = self.contenders(setup, inputs)
        setup.check(ours(), self._passes(setup, setup.reference), inputs)
        extra_bytes = peak_beyond_results(ours) if self.device == "cuda" else None
        race = self.race or (self.formula.training_race if self.trains else race_on_device)
        seconds, *theirs = race([ours, *peers])
        others = dict(zip(setup.peers, theirs)) if len(peers) > 1 else {}
        work = self.formula.flops[self.trains], self.formula.bytes_moved[self.trains]
        return [Result(self.name, seconds, min(theirs), *work, extra_bytes, others=others)]

    def prepared(self) -> tuple[Setup, list[Tensor]]:
        torch.manual_seed(0)
        setup = self.formula.build(self.device, self.device == "cpu")
        return setup, [*setup.tensors, *(setup.upstream() if self.trains else ())]

    def contenders(self, setup: Setup, inputs: Sequence[Tensor]) -> list[Call]:
        return [partial(self._passes(setup, each), *inputs) for each in (setup.function, *setup.peers.values())]

    def _passes(self, setup: Setup, function: Function) -> Function:
        return setup.both_passes(function) if self.trains else setup.forward(function)


def _each(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
