"""One kernel of a plan. It is plain data, from which an ordinary `Kernel` is made on first use."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy

from wavegen.algebra.bounds import Bounds
from wavegen.formula.formula import Formula
from wavegen.ir import boolean, f32
from wavegen.ir.attributes import DIM, KIND
from wavegen.ir.source import Parameter, Schedule
from wavegen.language.dims import Size
from wavegen.language.kernel import Kernel
from wavegen.language.parameters import Parameters
from wavegen.ops.memory import MemoryType

from .accesses import Accessor, Slice, View, fresh, views_of
from .costs import Roles
from .nest import Nester, Scope, rescalings
from .nodes import leaders, node_of
from .replaying import Replayer
from .validity import find_validity


@dataclass(frozen=True, eq=False)
class Step:
    formula: Formula  # its tensors are the plan's inputs, temporaries and results
    roles: Roles
    positive: frozenset[str]  # the float parameters that are known to be
    added: frozenset[str] = frozenset()  # the results that each slice adds to
    slice: Slice | None = None

    @cached_property
    def _views(self) -> dict[View, Parameter]:
        return views_of(self.formula)

    @cached_property
    def _others(self) -> list[Parameter]:
        """The scalars, and a size for each dim that no tensor gives one."""
        nodes, slice = self.formula.graph.body.nodes, self.slice
        dims = leaders(value for node in nodes for value in node.results)
        dims |= {node[DIM] for node in nodes if node.op == "size"} | ({slice.size} if slice else set())
        dims -= {dim for each in self._views.values() for dim in each.dims}
        scalars = [each for each in self.formula.parameters if each.kind == "scalar"]
        names = {each.name for each in (*scalars, *self._views.values())}
        return [*scalars, *(Parameter(fresh(f"size_{dim}", names), "size", (dim,)) for dim in sorted(dims))]

    @cached_property
    def _nest(self) -> Scope:
        found = rescalings(self.formula.graph, Bounds(self.positive))
        return Nester(self.roles.loops, (), found).nest(list(dict.fromkeys(self.formula.values)))

    @cached_property
    def kernel(self) -> Kernel:
        def body(*args: Any) -> None:
            accessor = Accessor(self.formula, dict(zip(self._views, args)), self.added, self.slice)
            Replayer(self._nest, accessor, Bounds(self.positive)).run()

        declared = [
            inspect.Parameter(each.name, inspect.Parameter.POSITIONAL_ONLY, annotation=_annotation(each))
            for each in (*self._views.values(), *self._others)
        ]
        body.__name__ = body.__qualname__ = self.formula.graph.name
        vars(body)["__signature__"] = inspect.Signature(declared)
        roles = self.roles
        grid, loop = (
            tuple((dim, 1 if dim in roles.units else None) for dim in dims) for dims in (roles.grid, roles.loops)
        )
        return Kernel(body, Parameters(body), Schedule(grid, loop))

    def arguments(
        self, tensor_of: Callable[[View], Any], scalars: Mapping[str, Any], sizes: Mapping[str, int]
    ) -> list[Any]:
        others = (sizes[each.dims[0]] if each.kind == "size" else scalars[each.name] for each in self._others)
        return [*map(tensor_of, self._views), *others]

    def describe(self) -> list[str]:
        formula, roles = self.formula, self.roles
        whole = leaders(value for node in formula.graph.body.nodes for value in node.results) - {
            *roles.grid,
            *roles.loops,
        }
        dims = {"grid": roles.grid, "loop": roles.loops, "whole": sorted(whole)}
        lines = [
            f"kernel {formula.graph.name}: " + "; ".join(f"{role} [{', '.join(each)}]" for role, each in dims.items()),
            f"  reads {', '.join(formula.tensors) or 'nothing'}",
        ]
        for result, value in zip(formula.results, formula.values):
            lines.append(
                f"  {'adds to' if result.name in self.added or value.made_by('scatter') else 'writes'} {result.name}"
            )
        return lines + self._describe_passes(self._nest, "  ")

    def _describe_passes(self, scope: Scope, indent: str) -> list[str]:
        lines = []
        for each in scope.passes:
            terms = len(find_validity(each, Bounds(self.positive)).terms)
            lines.append(
                f"{indent}pass over {each.dim}"
                + (f", where {terms} term{'s' * (terms > 1)} hold{'s' * (terms == 1)}" if terms else "")
            )
            for node in each.reductions:
                kind = node.get(KIND, node.op).replace("add", "sum")
                scaled = ""
                if rescaling := each.rescaled.get(node):
                    peak = node_of(rescaling.peak)[KIND]
                    factors = (
                        f"{node_of(w.value).op}({'-' * w.negated}{'rate * ' * bool(w.rates)}(old {peak} - new {peak}))"
                        for w in rescaling.weights
                    )
                    scaled = f", scaled by {' * '.join(factors)}"
                lines.append(f"{indent}  carries {kind} {node.results[0].type}{scaled}")
            lines += self._describe_passes(each.body, indent + "  ")
        return lines


def _annotation(parameter: Parameter) -> object:
    if parameter.kind == "memory":
        return MemoryType(parameter.dims, None)
    if parameter.kind == "size":
        return Size.__class_getitem__(sympy.Symbol(parameter.dims[0]))
    return float if parameter.dtype == f32 else bool if parameter.dtype == boolean else int
