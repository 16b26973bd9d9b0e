"""How long planning takes, and a process's first call of both passes. Run as a module, it makes that call."""

from __future__ import annotations

import time
from dataclasses import dataclass

import torch

from examples.formulas import attention, references
from wavegen.formula import differentiate, trace_formula
from wavegen.planning import plan, size_classes
from wavegen.runtime.calling.arguments import check_arguments

from ..case import Result, check, normal
from ..compile_time import FirstCall, device_name, keep_to_two_cores
from . import CASES as ROWS
from .case import Formula, Setup

_DIM, _LENGTH = 128, 1024


@dataclass(frozen=True)
class Planning:
    """Tracing, differentiating and planning, at the benchmark's size. No kernel is compiled."""

    formula: Formula

    @property
    def name(self) -> str:
        return f"planning {self.formula.name.partition(', against')[0]}"

    def warm(self) -> None:
        """Nothing is remembered but Python's imports."""

    def measure(self) -> list[Result]:
        setup = self.formula.build("meta", False)
        function, parameters = setup.function, setup.function._parameters
        args, keywords = parameters.by_position(setup.tensors, dict(setup.options))
        arguments = check_arguments(parameters.positional, args)
        names = [each.name for each in arguments.parameters]
        learned = [names[place] for place in range(len(setup.tensors)) if setup.learns(place)]
        positive = [name for name, x in zip(names, args) if isinstance(x, float) and x > 0]

        start = time.perf_counter()
        passes = [trace_formula(function.__wrapped__, arguments.parameters, keywords, function._returns)]
        if self.formula.has_gradients:
            both = differentiate(passes[0], learned, arguments.sizes)
            passes = [both.forward, both.backward([True] * len(passes[0].results))]
        for each in passes:
            plan(each, size_classes(each, arguments.sizes), positive)
        return [Result(self.name, time.perf_counter() - start)]


def _time_first_call() -> float:
    inputs = [normal(1, 2, _LENGTH, _DIM, device=device_name()) for _ in range(4)]
    setup = Setup(attention.attention, references.attention, inputs[:3], {}, {"scale": _DIM**-0.5, "causal": True})
    torch.autograd.grad(x := torch.ones_like(inputs[0], requires_grad=True), x, inputs[3])  # torch's own first use
    keep_to_two_cores()
    start = time.perf_counter()
    results = setup.both_passes(setup.function)(*inputs)
    results[-1].cpu()
    seconds = time.perf_counter() - start
    check(results, setup.both_passes(setup.reference), inputs)
    return seconds


# One of each pair of plain and causal is enough.
CASES = [FirstCall(__name__), *(Planning(row.formula) for row in ROWS if not row.name.endswith("causal"))]

if __name__ == "__main__":
    print(_time_first_call())
