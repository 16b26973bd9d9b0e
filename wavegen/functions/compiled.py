"""What `function.compile` gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from wavegen.ir.source import Parameter
from wavegen.language.compiled import Compilation, Compiled
from wavegen.planning import Plan
from wavegen.targets import Target

from .routine import Routine
from .shapes import new_results


class CompiledPass(NamedTuple):
    plan: Plan
    kernels: list[Compiled]
    description: str


class CompiledFunction(Compilation):
    """Its `str` is the plan. If an argument requires a gradient, the forward pass is the one for training."""

    def __init__(self, routine: Routine, args: Sequence[Any], target: Target) -> None:
        self._formula, given = routine.formula, routine.checked(args).sizes
        self._sizes, self._kept = routine.formula.sizes(given), list[Parameter]()
        parameters = routine.formula.parameters
        wanted = tuple(each.name for each, x in zip(parameters, args) if getattr(x, "requires_grad", False))
        gradients = routine.gradients(wanted, given) if wanted else None
        self._passes = {"forward": _compiled(gradients.forward if gradients else routine, args, target)}
        if gradients and (backward := gradients.backward(gradients.floats)):
            forward = gradients.forward.formula
            results = new_results(forward, args, torch.empty((), device="meta"))
            known = dict(zip(gradients.names, (*args, *results))) | dict(zip(gradients.upstream, results))
            self._passes["backward"] = _compiled(backward.routine, backward.arguments(known, self._sizes), target)
            offered = (*forward.parameters, *forward.results)
            self._kept = [offered[place] for place in gradients.saved if offered[place].kind == "memory"]

    @property
    def formula(self) -> str:
        """The function as traced."""
        return str(self._formula)

    @property
    def kernels(self) -> list[Compiled]:
        """Those of the forward pass, in the order of their launches."""
        return self._passes["forward"].kernels

    @property
    def backward_kernels(self) -> list[Compiled]:
        """For a gradient of every result. There are none unless an argument requires a gradient."""
        return self._passes["backward"].kernels if "backward" in self._passes else []

    def __str__(self) -> str:
        kept = [
            f"{each.name}: {each.dtype}[{', '.join(each.dims)}], {self._sizes.bytes(each)} bytes" for each in self._kept
        ]
        sections = {"forward": self._passes["forward"].description.splitlines()}
        if "backward" in self._passes:
            sections["kept for the backward pass"] = kept or ["nothing"]
            sections["backward"] = self._passes["backward"].description.splitlines()
        return "".join(f"{title}:\n" + "".join(f"  {line}\n" for line in lines) for title, lines in sections.items())


def _compiled(routine: Routine, args: Sequence[Any], target: Target) -> CompiledPass:
    sizes = routine.checked(args).sizes
    return routine.plans.attempt(
        args, sizes, target, lambda plan: CompiledPass(plan, plan.compile(args, sizes, target), plan.describe(sizes))
    )
