"""One kernel of a plan. It is plain data, from which an ordinary `Kernel` is made on first use."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy

from wavegen.algebra.bounds import Bounds
from wavegen.algebra.rescaling import Rescaling
from wavegen.formula.formula import Formula
from wavegen.ir import boolean, f32
from wavegen.ir.attributes import KIND
from wavegen.ir.source import Parameter, Schedule
from wavegen.language.dims import Size
from wavegen.language.kernel import Kernel
from wavegen.language.parameters import Parameters
from wavegen.ops.memory import MemoryType

from .accesses import Accessor, Interface, Slice, View
from .costs import Roles
from .nest import Nester, Nesting, Scope
from .nodes import node_of
from .replaying import Replayer
from .validity import find_validity

_DIAGONAL_TILE = 64  # the least for every MMA. All but the diagonal of its result is wasted


@dataclass(frozen=True, eq=False)
class Step:
    formula: Formula  # its tensors are the plan's inputs, temporaries and results
    roles: Roles
    positive: frozenset[str]  # the float parameters that are known to be
    added: frozenset[str] = frozenset()  # the results that each slice or each workgroup adds to
    slice: Slice | None = None

    @cached_property
    def _interface(self) -> Interface:
        return Interface(self.formula, self.roles, self.slice)

    @cached_property
    def _nest(self) -> Scope:
        nesting = Nesting.of(self.formula.graph, Bounds(self.positive))
        return Nester(self.roles.grid, self.roles.loops, (), nesting).nest(list(dict.fromkeys(self.formula.values)))

    @cached_property
    def kernel(self) -> Kernel:
        interface, roles = self._interface, self.roles

        def body(*args: Any) -> None:
            Replayer(self._nest, Accessor(interface, args, self.added), Bounds(self.positive)).run()

        declared = [
            inspect.Parameter(each.name, inspect.Parameter.POSITIONAL_ONLY, annotation=_annotation(each))
            for each in (*interface.memories.values(), *interface.others)
        ]
        body.__name__ = body.__qualname__ = self.formula.graph.name
        vars(body)["__signature__"] = inspect.Signature(declared)
        tile = _DIAGONAL_TILE if self.formula.values[0].made_by("dot") else None
        grid = tuple((dim, 1 if dim in roles.units else tile) for dim in roles.grid)
        loop = tuple(
            (interface.loop_dim(dim), 1 if dim in roles.units or interface.is_walked(dim) else None)
            for dim in roles.loops
        )
        return Kernel(body, Parameters(body), Schedule(grid, loop))

    def arguments(
        self, tensor_of: Callable[[View], Any], scalars: Mapping[str, Any], sizes: Mapping[str, int]
    ) -> list[Any]:
        given = {**scalars, **self._interface.sizes(sizes)}
        return [*map(tensor_of, self._interface.memories), *(given[each.name] for each in self._interface.others)]

    def describe(self) -> list[str]:
        formula, roles = self.formula, self.roles
        whole = sorted(self._interface.dims - {*roles.grid, *roles.loops})
        dims = zip(("grid", "loop", "whole"), (roles.grid, roles.loops, whole))
        written = {"writes": list[str](), "adds to": list[str]()}
        for result, value in zip(formula.results, formula.values):
            written["adds to" if result.name in self.added or value.made_by("scatter") else "writes"].append(
                result.name
            )
        return [
            f"kernel {formula.graph.name}: " + "; ".join(f"{role} [{', '.join(each)}]" for role, each in dims),
            *(f"  {verb} {', '.join(names)}" for verb, names in {"reads": formula.tensors, **written}.items() if names),
            *self._describe_passes(self._nest, "  "),
        ]

    def _describe_passes(self, scope: Scope, indent: str) -> Iterator[str]:
        for each in scope.passes:
            terms = find_validity(each, Bounds(self.positive)).terms
            yield f"{indent}pass over {each.dim}" + "".join(f", where {term.type}" for term in terms)
            for node in each.carriers():
                kind = node.get(KIND, node.op).replace("add", "sum")
                yield f"{indent}  carries {kind} {node.results[0].type}{_scaling(each.rescaled.get(node))}"
            yield from self._describe_passes(each.body, indent + "  ")


def _scaling(rescaling: Rescaling | None) -> str:
    if rescaling is None:
        return ""
    peak, factors = node_of(rescaling.peak)[KIND], []
    for weight in rescaling.weights:
        change = f"new {peak} - old {peak}" if weight.negated else f"old {peak} - new {peak}"
        factors.append(f"{node_of(weight.value).op}({f'rate * ({change})' if weight.rates else change})")
    return f", scaled by {' * '.join(factors)}"


def _annotation(parameter: Parameter) -> object:
    if parameter.kind == "memory":
        return MemoryType(parameter.dims, None)
    if parameter.kind == "size":
        return Size.__class_getitem__(sympy.Symbol(parameter.dims[0]))
    return float if parameter.dtype == f32 else bool if parameter.dtype == boolean else int
