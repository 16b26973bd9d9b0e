"""`torch.vmap`: the same formula with one more dim."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import count

from wavegen.formula import Formula
from wavegen.formula.builder import FormulaRewriter, dims_of, tile
from wavegen.ir import Node, Value
from wavegen.ir.attributes import DIM, TENSOR
from wavegen.ir.source import Parameter


def batched(formula: Formula, names: Collection[str]) -> Formula:
    """These tensors get a new first axis, and so does each result that depends on one."""
    taken = {dim for each in formula.parameters for dim in each.dims} | dict(formula.twins).keys()
    dim = next(name for number in count() if (name := f"batch{number or ''}") not in taken)
    graph = _Batcher(dim, names).rewritten(formula.graph)

    def grown(each: Parameter, has_it: bool) -> Parameter:
        return replace(each, dims=(dim, *each.dims)) if has_it else each

    parameters = tuple(grown(each, each.name in names) for each in formula.parameters)
    results = tuple(grown(each, dim in value.dims) for each, value in zip(formula.results, graph.body.results))
    prints = tuple((batched(shown, names), location) for shown, location in formula.prints)
    return replace(formula, graph=graph, parameters=parameters, results=results, prints=prints)


class _Batcher(FormulaRewriter):
    """Values broadcast by the names of their dims, so an op's results get the dim if one of its inputs has it."""

    def __init__(self, dim: str, names: Collection[str]) -> None:
        super().__init__()
        self._dim, self._names = dim, names

    def default(self, node: Node) -> list[Value]:
        builder, inputs = self.builder, self.all(node.inputs)
        if node.get(TENSOR) in self._names:
            inputs.insert(0, builder.index(self._dim))
        if self._dim not in dims_of(inputs):
            return super().default(node)
        if node.op == "scatter" or (DIM in node and node.op != "mma"):  # their first inputs have all the dims
            like = node.inputs[0].dims
            inputs = [builder.spread(x, [self._dim]) if old.dims == like else x for old, x in zip(node.inputs, inputs)]
        types = [tile(value.dtype, {*value.dims, self._dim}) for value in node.results]
        if len(types) == 1:
            return [builder.emit(node.op, inputs, types[0], **node.attrs)]
        return builder.node(node.op, inputs, types, **node.attrs).results
