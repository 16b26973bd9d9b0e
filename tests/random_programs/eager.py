"""Evaluates a traced graph on whole tensors, by the language's rules and with none of the compiler's passes.

Every array has one axis for each dim of the graph, of length 1 where the value lacks it. A tiled loop takes one step,
which covers its whole dim, and dims with a tile of 1 are walked position by position.
"""

import itertools

import numpy as np
import torch

from wavegen import f32

from . import bounded
from .bounded import NUMPY, Bounded


def evaluate(traced, arguments, sizes):
    """What each tensor holds after the call."""
    with np.errstate(all="ignore"):
        evaluator = _Evaluator(traced, arguments, sizes)
        units = [dim for dim in traced.grid if dim in traced.units]
        if all(sizes[dim] for dim in traced.grid):
            for positions in itertools.product(*(range(sizes[dim]) for dim in units)):
                evaluator.positions.update(zip(units, positions))
                evaluator.run(traced.graph.body, [])
    return evaluator.memory


def as_array(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy().copy()


def _steps(array):
    return [stride // array.itemsize for stride in array.strides]


def _cast_from(value):
    """What was cast to make a value, which may since have been broadcast."""
    while node := value.made_by("broadcast"):
        (value,) = node.inputs
    return node.inputs[0] if (node := value.made_by("cast")) else None


def _narrow_product(value):
    """For a product of 16-bit numbers, perhaps negated: the value before it is rounded, its dtype, and its sign."""
    if node := value.made_by("neg", "cast", "broadcast"):
        (source,) = node.inputs
        if not source.dtype.is_float:
            return None
        if value.dtype.name in ("f16", "bf16") and (product := source.made_by("mul")):
            origins = [_cast_from(factor) for factor in product.inputs if factor.constant is None]
            return (source, value.dtype, 1) if all(x and x.dtype == value.dtype for x in origins) else None
        if found := _narrow_product(source):
            source, dtype, sign = found
            return (source, dtype, -sign if node.op == "neg" else sign) if value.dtype in (dtype, f32) else None
    return None


class _Evaluator:
    def __init__(self, traced, arguments, sizes):
        self.traced, self.arguments = traced, arguments
        self.sizes = sizes | {twin: sizes[root] for twin, root in traced.twins.items()}
        self.axes = sorted({dim for node in traced.graph.walk() for value in node.results for dim in value.dims})
        self.memory = {
            name: Bounded(as_array(tensor), np.zeros(tensor.shape))
            for name, tensor in arguments.items()
            if isinstance(tensor, torch.Tensor)
        }
        self.values, self.positions, self.terms = {}, {}, []
        self.open_loops = []

    def shape(self, dims):
        return tuple(self.sizes[dim] if dim in dims else 1 for dim in self.axes)

    def spread(self, x, dims):
        return Bounded(*(np.broadcast_to(part, self.shape(dims)) for part in x))

    def run(self, block, arguments):
        """A block's results, or None if a scalar term of its condition is false."""
        self.values.update(zip(block.arguments, arguments))
        outer = self.terms
        try:
            for node in block.nodes:
                if node.op == "where":
                    if not self.enter(node.inputs):
                        return None
                    continue
                inputs = [self.values[value] for value in node.inputs]
                made = getattr(self, f"on_{node.op}", self.elementwise)(node, *inputs)
                for result, x in zip(node.results, made if isinstance(made, list) else [made]):
                    self.values[result] = self.spread(x, result.dims)
            return [self.values[value] for value in block.results]
        finally:
            self.terms = outer

    def enter(self, terms):
        self.terms = [*self.terms, *terms]
        return all(self.values[term].value.all() for term in terms if not term.dims)

    def on_when(self, node, *_):
        outer = self.terms
        if self.enter(node.inputs):
            self.run(node.blocks[0], [])
        self.terms = outer

    def on_iterate(self, node, *carried):
        dim = node.attrs["dim"]
        self.open_loops.append(dim)
        for position in range(self.sizes[dim] if dim in self.traced.units else min(self.sizes[dim], 1)):
            self.positions[dim] = position
            carried = self.run(node.blocks[0], carried) or carried
        self.open_loops.pop()
        return [x if {*self.open_loops} - self.traced.units else x.settled() for x in carried]

    # Values.

    def number(self, value, node):
        return Bounded(np.asarray(value, NUMPY[node.result.dtype.name]))

    def on_constant(self, node):
        return self.number(node.attrs["value"], node)

    def on_argument(self, node):
        return self.number(self.arguments[node.attrs["name"]], node)

    def on_size(self, node):
        return self.number(self.sizes[node.attrs["dim"]], node)

    def on_index(self, node):
        dim = node.attrs["dim"]
        if dim in self.traced.units:
            return self.number(self.positions[dim], node)
        return self.number(np.arange(self.sizes[dim]).reshape(self.shape([dim])), node)

    def on_broadcast(self, node, x):
        return x

    on_partial = on_broadcast  # here one workgroup has the whole of each tiled dim

    def on_rename(self, node, x):
        names = dict(node.attrs["names"])
        sources = [self.axes.index(old) for old in node.inputs[0].dims]
        destinations = [self.axes.index(names.get(old, old)) for old in node.inputs[0].dims]
        return Bounded(*(np.moveaxis(part, sources, destinations) for part in x))

    def on_cast(self, node, x):
        return bounded.cast(x, node.result.dtype.name)

    def on_select(self, node, *inputs):
        return bounded.select(*inputs)

    def elementwise(self, node, *inputs):
        return bounded.elementwise(node.op, *inputs)

    def on_add(self, node, *inputs):
        result = bounded.elementwise(node.op, *inputs)
        for place, value in enumerate(node.inputs):
            if found := _narrow_product(value):  # `a * b + c` may fuse
                source, dtype, sign = found
                exact = Bounded(sign * self.values[source].value, self.values[source].error)
                fused = bounded.elementwise(node.op, *inputs[:place], exact, *inputs[place + 1 :])
                result = bounded.maybe_fused(inputs[place], exact, result, fused, dtype.name)
        return result

    on_sub = on_add

    def along(self, dim, total):
        """The kernel adds up a tiled dim in parts, which it joins to other terms one by one."""
        return total.settled() if dim in self.traced.whole else total

    # The rule for invalid positions.

    def masked(self, x, terms, fill):
        for term in terms:
            x = bounded.select(self.values[term], x, Bounded(np.asarray(fill, x.value.dtype)))
        return x

    def on_reduce(self, node, x, *init):
        kind, dim, dtype = node.attrs["kind"], node.attrs["dim"], node.result.dtype
        low, high = dtype.limits
        identity = {"add": 0, "max": low, "or": low, "min": high, "and": high}[kind]
        x = self.masked(x, [term for term in self.terms if dim in term.dims], identity)
        x = self.spread(x, [*node.result.dims, dim])
        if init:  # as one more element, since it may be added at any point
            first = self.spread(init[0], node.result.dims)
            x = Bounded(*(np.concatenate(parts, self.axes.index(dim)) for parts in zip(first, x)))
        return self.along(dim, bounded.reduce(kind, x, self.axes.index(dim), identity))

    def on_mma(self, node, a, b, *acc):
        dim = node.attrs["dim"]
        factors = [
            self.masked(x, [term for term in self.terms if dim in term.dims and {*term.dims} <= {*value.dims}], 0)
            for x, value in zip((a, b), node.inputs)
        ]
        product = bounded.contract(*factors, self.axes.index(dim))
        return self.along(dim, bounded.elementwise("add", product, *acc) if acc else product)

    # Memory.

    def locate(self, node, coordinates, dims):
        """Whether each position is in range, and its coordinates."""
        inside = np.ones(self.shape(dims), bool)
        for coordinate, size in zip(coordinates, self.memory[node.attrs["tensor"]].value.shape):
            inside = inside & (0 <= coordinate.value) & (coordinate.value < size)
        return inside, [np.broadcast_to(coordinate.value, inside.shape) for coordinate in coordinates]

    def on_read(self, node, *coordinates):
        inside, places = self.locate(node, coordinates, node.result.dims)
        parts = []
        for stored in self.memory[node.attrs["tensor"]][:2]:
            parts.append(np.zeros(inside.shape, stored.dtype))
            parts[-1][inside] = stored[tuple(place[inside] for place in places)]
        return Bounded(*parts)

    def on_write(self, node, x, *coordinates):
        dims = {dim for value in node.inputs for dim in value.dims}
        valid, places = self.locate(node, coordinates, dims)
        for term in self.terms:
            valid = valid & self.values[term].value
        memory = self.memory[node.attrs["tensor"]]
        numbers = np.broadcast_to(sum(place * step for place, step in zip(places, _steps(memory.value))), valid.shape)
        elements = Bounded(*(part[valid] for part in self.spread(x, dims)))
        if node.attrs.get("add"):
            bounded.add_at(memory, numbers[valid], elements)
        else:
            for stored, part in zip(memory[:2], elements):
                stored.flat[numbers[valid]] = part
