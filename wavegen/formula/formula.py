"""A formula, and the sizes of its dims."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from wavegen.ir import Error, Graph, Location, Value, print_graph
from wavegen.ir.divided import divided_size, undivided
from wavegen.ir.source import Parameter


class Sizes(dict[str, int]):
    """Of each dim. That of a divided dim follows from its undivided one's."""

    def __missing__(self, dim: str) -> int:
        if undivided(dim) == dim:
            raise KeyError(dim)
        return divided_size(dim, self[undivided(dim)])

    def count(self, dims: Iterable[str]) -> int:
        return math.prod(self[dim] for dim in dims)

    def bytes(self, value: Value | Parameter) -> int:
        return self.count(value.dims) * value.dtype.bytes if value.dtype else 0


@dataclass(frozen=True, eq=False)
class Formula:
    """It is right at any sizes. The graph's body yields a value for each result, of that result's dtype and dims."""

    graph: Graph
    parameters: tuple[Parameter, ...]  # with their dtypes, and none for a tensor passed as None
    results: tuple[Parameter, ...]  # new tensors
    twins: tuple[tuple[str, str], ...] = ()  # each dim that `rename` ties to another, with that one
    prints: tuple[tuple[Formula, Location | None], ...] = ()  # for each `wg.print`, a formula of what it shows

    @property
    def values(self) -> list[Value]:
        return self.graph.body.results

    @cached_property
    def tensors(self) -> dict[str, Parameter]:
        return {each.name: each for each in self.parameters if each.kind == "memory" and each.dtype}

    def sizes(self, given: Mapping[str, int]) -> Sizes:
        """From those that the arguments give."""
        sizes = Sizes(given)
        for twin, root in self.twins:
            if sizes.setdefault(twin, sizes[root]) != sizes[root]:
                raise Error(f"wg.rename needs dims of one size, but {twin} is {sizes[twin]} and {root} {sizes[root]}")
        return sizes

    @cached_property
    def depths(self) -> dict[str, float]:
        """How far from the last axis each dim lies in the tensors, on average."""
        found: dict[str, list[int]] = {}
        for tensor in (*self.tensors.values(), *self.results):
            for depth, dim in enumerate(reversed(tensor.dims)) if len(tensor.dims) > 1 else ():
                found.setdefault(undivided(dim), []).append(depth)
        depths = {dim: sum(each) / len(each) for dim, each in found.items()}
        return {twin: depths[root] for twin, root in self.twins if root in depths} | depths

    def tensor_for(self, name: str, value: Value) -> Parameter:
        """A new tensor, whose axes lie as they do in the formula's own."""
        alike = (each.dims for each in (*self.tensors.values(), *self.results) if set(each.dims) == set(value.dims))
        dims = next(alike, None) or sorted(value.dims, key=lambda dim: -self.depths.get(undivided(dim), math.inf))
        return Parameter(name, "memory", tuple(dims), value.dtype)

    def traffic(self, sizes: Sizes) -> int:
        """The bytes of the inputs and the results."""
        return sum(map(sizes.bytes, (*self.tensors.values(), *self.results)))

    def __str__(self) -> str:
        def listed(parameters: Iterable[Parameter]) -> str:
            return ", ".join(f"{each.name}: {each.dtype}[{', '.join(each.dims)}]" for each in parameters)

        _, body = print_graph(self.graph).split("\n", 1)
        return f"formula {self.graph.name}({listed(self.tensors.values())}) -> ({listed(self.results)}) {{\n{body}"
