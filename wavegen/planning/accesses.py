"""A planned kernel's parameters, and its reads and writes of them.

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
from wavegen.ops.mma import product
from wavegen.ops.reduce import marked_if_partial
from wavegen.ops.shape import position, renamed

from .costs import Roles
from .nodes import folded_dim, leaders, node_of

ImageOf = Callable[[Value], Value]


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
    size: str  # a dim as long as all the slices


def fresh(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


class Interface:
    """Where a loop walks a dim backwards or in wide steps, that dim's axes are `walked`, and the loop's dim `steps`."""

    def __init__(self, formula: Formula, roles: Roles, slice: Slice | None) -> None:
        self.formula, self.roles, self.slice, self._twins = formula, roles, slice, dict(formula.twins)
        nodes, walk = formula.graph.body.nodes, roles.walk
        self.dims = leaders(value for node in nodes if node.op != "scatter" for value in node.results)
        sized = self.dims | {node[DIM] for node in nodes if node.op == "size"} | ({slice.size} if slice else set())
        taken, self.walked, self.steps = set(sized), "", ""
        if walk and (walk.reverse or walk.width > 1):
            self.walked = fresh(f"{walk.dim}_all", taken)
            self.steps = fresh(f"{walk.dim}_step", taken) if walk.width > 1 else walk.dim
            sized |= {self.walked, self.steps}
        self.column = fresh("column", taken)
        scalars = [each for each in formula.parameters if each.kind == "scalar"]
        names = {each.name for each in scalars}
        views = [self.read_view(node) for node in nodes if node.op == "read"]
        self.memories: dict[View, Parameter] = {}
        for view in dict.fromkeys([*views, *map(self.written_view, formula.results, formula.values)]):
            name = fresh(view.tensor, names)
            axes = (self._axis(dim) if dim else fresh(f"{name}_{at}", taken) for at, dim in enumerate(view.dims))
            self.memories[view] = Parameter(name, "memory", tuple(axes))
        sized -= {dim for each in self.memories.values() for dim in each.dims}
        self.others = [*scalars, *(Parameter(fresh(f"size_{dim}", names), "size", (dim,)) for dim in sorted(sized))]

    def is_walked(self, dim: str | None) -> bool:
        return bool(self.walked and self.roles.walk and dim == self.roles.walk.dim)

    def loop_dim(self, dim: str) -> str:
        return self.steps if self.is_walked(dim) else dim

    def _axis(self, dim: str) -> str:
        return self.walked if self.is_walked(dim) else dim

    def sizes(self, given: Mapping[str, int]) -> dict[str, int]:
        """Of the dims that no tensor gives one."""
        walk, own = self.roles.walk, dict[str, int]()
        if walk and self.walked:
            own = {walk.dim: walk.width, self.steps: -(-given[walk.dim] // walk.width), self.walked: given[walk.dim]}
        return {each.name: own.get(each.dims[0]) or given.get(each.dims[0], 0) for each in self.others if each.dims}

    def read_view(self, node: Node) -> View:
        dims: list[str | None] = []
        for axis, coordinate in zip(self.formula.tensors[node[TENSOR]].dims, node.inputs):
            dim = indexed(coordinate)
            is_plain = dim and dim not in dims and self._twins.get(dim, dim) == self._twins.get(axis, axis)
            dims.append(dim if is_plain else None)
        return View(node[TENSOR], tuple(dims))

    def written_view(self, result: Parameter, value: Value) -> View:
        scattered = node[DIMS] if (node := value.made_by("scatter")) else ()
        placed = set(self.roles.grid) - self.roles.units if value.made_by("dot") else scattered
        return View(result.name, tuple(None if dim in placed else dim for dim in result.dims))


class Accessor:
    def __init__(self, interface: Interface, memories: Sequence[Memory], added: Collection[str]) -> None:
        self.interface, self._memories, self._added = interface, dict(zip(interface.memories, memories)), added
        self._builder = current().builder

    def _at(self, view: View, positions: Sequence[Value]) -> At:
        computed, at = iter(positions), {}
        for axis, dim in zip(self.interface.memories[view].dims, view.dims):
            if dim is None or self.interface.is_walked(dim):
                at[sympy.Symbol(axis)] = Expression(self._index(dim) if dim else next(computed))
        return at

    def computed_coordinates(self, node: Node) -> list[Value]:
        return [coordinate for coordinate, dim in zip(node.inputs, self.interface.read_view(node).dims) if dim is None]

    def replayed(self, node: Node, inputs: Sequence[Value]) -> Value:
        """Of a read, an index or a size."""
        if node.op == "read":
            view = self.interface.read_view(node)
            return operand(read(self._memories[view], self._at(view, inputs))).value
        return self._index(node[DIM]) if node.op == "index" else self._size(node[DIM])

    def _size(self, dim: str) -> Value:
        interface, slice = self.interface, self.interface.slice
        dim = interface.walked if interface.is_walked(dim) else slice.size if slice and dim == slice.dim else dim
        return self._builder.emit("size", [], Tile(i64), dim=dim)

    def _index(self, dim: str) -> Value:
        builder, slice, walk = self._builder, self.interface.slice, self.interface.roles.walk
        if slice and dim == slice.dim:
            start = builder.cast(builder.emit("argument", [], Tile(i32), name=slice.start), i64)
            return builder.mad(start, slice.unit, position(dim))
        if not (walk and self.interface.is_walked(dim)):
            return position(dim)
        # Backwards, steps are counted from the end, so that the positions outside come last in the scan.
        start = builder.mul(position(self.interface.steps), walk.width)
        start = builder.sub(builder.sub(self._size(dim), walk.width), start) if walk.reverse else start
        return builder.add(start, position(dim)) if walk.width > 1 else start

    def write(self, root: Value, image_of: ImageOf) -> None:
        node, formula = node_of(root), self.interface.formula
        for result in (result for result, value in zip(formula.results, formula.values) if value is root):
            view = self.interface.written_view(result, root)
            if node.op == "scatter":
                at = dict(zip(node[DIMS], node.inputs[1:]))
                self._scatter(node, view, [image_of(at[dim]) for dim in result.dims if dim in at], image_of)
            elif node.op == "dot":
                self._write_diagonal(node, view, image_of)
            else:
                is_part = node.op == "reduce" and folded_dim(node) in self.interface.roles.grid
                image, self._builder.location = image_of(root), node.location
                image = self._once(image, [root, *node.inputs[:is_part]]) if result.name in self._added else image
                stored = Expression(marked_if_partial(image, node[DIM], "wg.sum") if is_part else image)
                (atomic_add if result.name in self._added else write)(stored, self._memories[view], self._at(view, []))

    def _once(self, image: Value, values: Sequence[Value]) -> Value:
        """Another result may bring a grid dim that these values lack. Each of its units would add them again."""
        builder, roles = self._builder, self.interface.roles
        for dim in sorted(roles.units.intersection(roles.grid) - leaders(values)):
            image = builder.select(builder.apply("eq", position(dim), 0), image, 0)
        return image

    def _write_diagonal(self, node: Node, view: View, image_of: ImageOf) -> None:
        builder, roles, column = self._builder, self.interface.roles, self.interface.column
        (row,), (left, right) = set(roles.grid) - roles.units, map(image_of, node.inputs)
        builder.location = node.location
        products = product(left, renamed(right, {row: column}), None, node[DIM])
        diagonal = builder.select(builder.apply("eq", position(row), position(column)), position(row), -1)
        write(products, self._memories[view], self._at(view, [diagonal]))

    def _scatter(self, node: Node, view: View, positions: Sequence[Value], image_of: ImageOf) -> None:
        """Most elements may land on the limit of a clamped position, so those are summed before they are added."""
        builder, memory, value = self._builder, self._memories[view], image_of(node.inputs[0])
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
        earlier = [self._builder.apply(node.op, limit, scalar) for limit in self._limits(inner)]
        return earlier if node.op == "add" else [*earlier, scalar]
