"""A planned kernel's tensor parameters, and its reads and writes of them.

An axis that is taken at a dim's plain index gets that dim's name, so that the compiler sees what it would in a kernel
written by hand. Any other axis gets a name of its own, and an `at`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import sympy

from wavegen.formula.builder import indexed
from wavegen.formula.formula import Formula
from wavegen.ir import Node, Tile, Value, i32, i64
from wavegen.ir.attributes import DIM, DIMS, TENSOR
from wavegen.ir.source import Parameter
from wavegen.ops.atomic import atomic_add
from wavegen.ops.context import current
from wavegen.ops.expression import Expression, operand
from wavegen.ops.memory import At, Memory, read, write
from wavegen.ops.shape import position

from .nodes import leaders, node_of


@dataclass(frozen=True)
class View:
    """A tensor, with the dim that each axis is plainly taken along, if any."""

    tensor: str
    dims: tuple[str | None, ...]


@dataclass(frozen=True)
class Slice:
    """A kernel that works on one slice of a dim gets two more scalars."""

    dim: str
    start: str  # in units of `unit`
    unit: int
    size: str  # of the whole dim


def view_of(tensor: Parameter, coordinates: Sequence[Value], twins: Mapping[str, str]) -> View:
    dims: list[str | None] = []
    for axis, coordinate in zip(tensor.dims, coordinates):
        dim = indexed(coordinate)
        is_plain = dim is not None and dim not in dims and twins.get(dim, dim) == twins.get(axis, axis)
        dims.append(dim if is_plain else None)
    return View(tensor.name, tuple(dims))


def written_view(result: Parameter, value: Value) -> View:
    scattered = node[DIMS] if (node := value.made_by("scatter")) else ()
    return View(result.name, tuple(None if dim in scattered else dim for dim in result.dims))


def views_of(formula: Formula) -> dict[View, Parameter]:
    """Each is a parameter of the kernel."""
    twins, nodes = dict(formula.twins), formula.graph.body.nodes
    views = [view_of(formula.tensors[node[TENSOR]], node.inputs, twins) for node in nodes if node.op == "read"]
    views += map(written_view, formula.results, formula.values)
    names = {each.name for each in formula.parameters if each.kind != "memory"}
    dims = leaders(value for node in nodes for value in node.results) | {
        node[DIM] for node in nodes if node.op == "size"
    }
    parameters = {}
    for view in dict.fromkeys(views):
        name = fresh(view.tensor, names)
        axes = tuple(dim or fresh(f"{name}_{at}", dims) for at, dim in enumerate(view.dims))
        parameters[view] = Parameter(name, "memory", axes)
    return parameters


def fresh(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


class Accessor:
    def __init__(
        self, formula: Formula, memories: Mapping[View, Memory], added: Collection[str], slice: Slice | None
    ) -> None:
        self._formula, self._memories, self._added, self._slice = formula, memories, added, slice
        self._builder = current().builder

    def _view(self, node: Node) -> View:
        return view_of(self._formula.tensors[node[TENSOR]], node.inputs, dict(self._formula.twins))

    def _at(self, view: View, positions: Sequence[Value]) -> At:
        axes = (axis for axis, dim in zip(self._memories[view]._parameter.dims, view.dims) if dim is None)
        return {sympy.Symbol(axis): Expression(each) for axis, each in zip(axes, positions)}

    def computed_coordinates(self, node: Node) -> list[Value]:
        return [coordinate for coordinate, dim in zip(node.inputs, self._view(node).dims) if dim is None]

    def replayed(self, node: Node, inputs: Sequence[Value]) -> Value:
        """Of a read, an index or a size."""
        builder, slice = self._builder, self._slice
        if node.op == "read":
            view = self._view(node)
            return operand(read(self._memories[view], self._at(view, inputs))).value
        if slice is None or node[DIM] != slice.dim:
            return position(node[DIM]) if node.op == "index" else builder.emit("size", [], Tile(i64), dim=node[DIM])
        if node.op == "size":
            return builder.emit("size", [], Tile(i64), dim=slice.size)
        start = builder.cast(builder.emit("argument", [], Tile(i32), name=slice.start), i64)
        return builder.mad(start, slice.unit, position(slice.dim))

    def write(self, root: Value, image_of: Callable[[Value], Value]) -> None:
        node = node_of(root)
        for result, value in zip(self._formula.results, self._formula.values):
            if value is not root:
                continue
            view = written_view(result, root)
            if node.op == "scatter":
                at = dict(zip(node[DIMS], node.inputs[1:]))
                self._scatter(node, view, [at[dim] for dim in result.dims if dim in at], image_of)
            else:
                stored = Expression(image_of(root))
                self._builder.location = node.location
                (atomic_add if result.name in self._added else write)(stored, self._memories[view])

    def _scatter(self, node: Node, view: View, at: Sequence[Value], image_of: Callable[[Value], Value]) -> None:
        """Most elements may land on the limit of a clamped position, so those are summed before they are added."""
        builder, memory, value = self._builder, self._memories[view], image_of(node.inputs[0])
        positions = [image_of(each) for each in at]
        builder.location = node.location
        for end in self._limits(positions[0]) if len(positions) == 1 else ():
            is_end = builder.apply("eq", positions[0], end)
            atomic_add(Expression(builder.select(is_end, value, 0)), memory, self._at(view, [end]))
            positions = [builder.select(is_end, -1, positions[0])]
        atomic_add(Expression(value), memory, self._at(view, positions))

    def _limits(self, position: Value) -> list[Value]:
        """The scalars that a position is clamped to, each with the offsets that are added afterwards."""
        node = position.made_by("min", "max", "add")
        if not (node and position.dims) or all(each.dims for each in node.inputs):
            return []
        scalar, inner = sorted(node.inputs, key=lambda each: len(each.dims))
        return [self._builder.apply(node.op, limit, scalar) for limit in self._limits(inner)] + [scalar] * (
            node.op != "add"
        )
