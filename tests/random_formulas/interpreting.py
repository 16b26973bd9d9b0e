"""The machine `traced`: runs a planned kernel's traced graph in torch, which is far quicker than compiling it.

It tests the planner alone. The whole grid runs at once, and loops take short steps, so small tensors need several.
"""

import operator

import torch

from wavegen.ir import Tile
from wavegen.ir.attributes import ATOMIC, DIM, GROUP, INTO, KIND, NAME, NAMES, REVERSE, TENSOR
from wavegen.ir.builder import TileBuilder
from wavegen.ir.combiner import COMBINER
from wavegen.ir.divided import divisor_of, grouped, undivided
from wavegen.ir.folding import identity
from wavegen.runtime.calling.arguments import check_arguments

from .eager import philox

_PLAIN = {"max": torch.maximum, "min": torch.minimum, "fma": lambda a, b, c: (a.double() * b + c).float()}
_PLAIN |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "select": torch.where}
_PLAIN |= {"floordiv": operator.floordiv, "mod": operator.mod, "broadcast": lambda x: x, "partial": lambda x: x}
_PLAIN |= {"ult": lambda a, b: (a < b) ^ ((a < 0) != (b < 0)), "shr": operator.rshift}
_FOLDS = {"add": torch.sum, "max": torch.amax, "min": torch.amin, "or": torch.any, "and": torch.all}


def launch(kernel, *args):
    arguments = check_arguments(kernel._parameters.positional, args)
    given = {parameter.name: x for parameter, x in zip(arguments.parameters, args)}
    with torch.no_grad():
        _Interpreter(kernel._trace(arguments, {}), given, arguments.sizes).run()


def _held_as(dtype):
    return torch.float32 if dtype.is_float else torch.bool if dtype.kind == "bool" else torch.int64


class _Interpreter:
    """Each value has an axis for each of the kernel's dims."""

    def __init__(self, traced, given, sizes):
        self.traced, self.given, self.values, self.terms = traced, given, {}, []
        self.sizes = sizes | {twin: sizes[root] for twin, root in traced.twins.items()}
        dims = {dim for node in traced.graph.walk() for value in node.results for dim in value.dims}
        self.axes = sorted({*map(undivided, dims), *traced.grid, *traced.loops})
        self.spans = {dim: (0, self.sizes[dim]) for dim in self.axes}
        self.step = max([4, *map(divisor_of, dims)])

    def run(self):
        if all(self.sizes[dim] for dim in self.traced.grid):
            self.block(self.traced.graph.body, [])

    def block(self, block, arguments):
        self.values.update(zip(block.arguments, arguments))
        for node in block.nodes:
            inputs = [self.values[value] for value in node.inputs]
            if rule := getattr(self, f"on_{node.op}", None):
                made = rule(node, *inputs)
            else:
                made = (_PLAIN.get(node.op) or getattr(torch, node.op))(*inputs)
            for result, x in zip(node.results, [made] if isinstance(made, torch.Tensor) else made or ()):
                self.values[result] = self.spread(x.to(_held_as(result.dtype)), result.dims)
        return [self.values[value] for value in block.results]

    def axis(self, dim):
        return self.axes.index(undivided(dim))

    def positions(self, dim):
        (first, end), divisor = self.spans[undivided(dim)], divisor_of(dim)
        shape = [-1 if each == undivided(dim) else 1 for each in self.axes]
        return torch.arange(first // divisor, -(-end // divisor)).view(shape)

    def spread(self, x, dims):
        shape = list(x.shape or [1] * len(self.axes))
        for dim in dims:
            first, end = self.spans[undivided(dim)]
            shape[self.axis(dim)] = -(-(end - first) // divisor_of(dim))
        return x.expand(shape)

    def on_constant(self, node):
        return torch.tensor(node.result.constant, dtype=_held_as(node.result.dtype))

    def on_argument(self, node):
        return torch.tensor(self.given[node[NAME]])

    def on_size(self, node):
        return torch.tensor(self.sizes[node[DIM]])

    def on_index(self, node):
        return self.positions(node[DIM])

    def on_random(self, node, low, high, *counters):
        """The generator draws only f32, which takes a word."""
        seed = (high << 32 | low & 0xFFFFFFFF).numpy()
        return torch.as_tensor(philox.random(seed, *(x.numpy() for x in counters), dtype="i32"))

    def on_cast(self, node, x):
        return x.to(getattr(torch, node.result.dtype.torch_name))

    def on_rename(self, node, x):
        ((old, new),) = node[NAMES]
        return x.transpose(self.axis(old), self.axis(new))

    def on_repeat(self, node, x):
        ((coarse, fine),) = node[NAMES]
        places = self.positions(fine).flatten() * divisor_of(fine) - self.spans[undivided(fine)][0]
        return x.index_select(self.axis(fine), places // divisor_of(coarse))

    def _addressed(self, node, coordinates, *others):
        tensor = self.given[node[TENSOR]]
        inside = torch.tensor(True)
        for coordinate, size in zip(coordinates, tensor.shape):
            inside = inside & (coordinate >= 0) & (coordinate < size)
        inside, *spread = torch.broadcast_tensors(inside, *coordinates, *others)
        return tensor if tensor.dim() else tensor[None], inside, [each[inside] for each in spread]

    def on_read(self, node, *coordinates):
        tensor, inside, places = self._addressed(node, coordinates)
        found = torch.zeros(inside.shape, dtype=_held_as(node.result.dtype))
        found[inside] = tensor.to(found.dtype)[tuple(places) or 0]
        return found

    def on_write(self, node, x, *coordinates):
        x = self.spread(x, self.traced.units.intersection(self.traced.grid))
        tensor, _, (*places, x) = self._addressed(node, coordinates, x)
        held = tensor.to(x.dtype, copy=True)
        tensor.copy_(held.index_put(places or [torch.zeros(len(x), dtype=int)], x, accumulate=ATOMIC in node))

    def on_take(self, node, x, places):
        axis, outside = self.axis(node[DIM]), x.shape[self.axis(node[DIM])]
        padded = torch.cat([x, x.new_zeros(x.shape[:axis] + (1,) + x.shape[axis + 1 :])], axis)
        return padded.take_along_dim(torch.where((places >= 0) & (places < outside), places, outside), axis)

    def _masked(self, x, dim, filler, dims=None):
        for term in self.terms:
            if dim in term.dims and (dims is None or set(term.dims) <= set(dims)):
                x = torch.where(self.values[term], x, filler)
        return x

    def _rows(self, node, x, filler):
        """With one more axis, the last, for what is folded."""
        axis, group = self.axis(node[DIM]), node.get(GROUP)
        x = self._masked(self.spread(x, [node[DIM]]), node[DIM], filler).movedim(axis, -1)
        length = group or max(x.shape[-1], 1)
        count = self.positions(grouped(node[DIM], group)).numel() if group and x.shape[-1] else int(not group)
        x = torch.cat([x, x.new_full([*x.shape[:-1], count * length - x.shape[-1]], filler)], -1)
        return x.unflatten(-1, (count, length)).movedim(-2, axis)

    def on_reduce(self, node, x, start=None):
        kind = node[KIND]
        folded = _FOLDS[kind](self._rows(node, x, identity(kind, node.result.dtype)), -1)
        return folded if start is None else _PLAIN.get(kind, torch.add)(folded, start)

    def on_mma(self, node, a, b, start=0):
        a, b = (self._masked(x, node[DIM], 0, value.dims) for x, value in zip((a, b), node.inputs))
        terms, self.terms = self.terms, []
        total = self._rows(node, a * b, 0).sum(-1) + start
        self.terms = terms
        return total

    def on_argmax(self, node, x, *start):
        kind, dim = node.op.removeprefix("arg"), node[DIM]
        best, place = getattr(torch, kind)(self._rows(node, x, identity(kind, node.results[0].dtype)), -1)
        if GROUP in node:
            place = place + self.positions(grouped(dim, node[GROUP])) * node[GROUP]
        else:
            place = place + self.spans[undivided(dim)][0] // divisor_of(dim) - int(self.sizes[undivided(dim)] == 0)
        if not start:
            return best, place
        wins = (best > start[0] if kind == "max" else best < start[0]) | (best.isnan() & ~start[0].isnan())
        return [torch.where(wins | (start[1] < 0), new, old) for new, old in zip((best, place), start)]

    on_argmin = on_argmax

    def on_topk(self, node, x):
        axis = self.axis(node[DIM])
        ranked = x.sort(dim=axis, stable=True, descending=True)
        return [each.narrow(axis, 0, self.sizes[node[INTO]]).transpose(axis, self.axis(node[INTO])) for each in ranked]

    def _scanned(self, node, inputs, combine):
        axis, states = self.axis(node[DIM]), []
        inputs = torch.broadcast_tensors(*inputs)
        count = inputs[0].shape[axis]
        for at in range(count)[:: -1 if REVERSE in node else 1]:
            later = [x.narrow(axis, at, 1) for x in inputs]
            states.append(combine(states[-1], later) if states else later[: len(node.results)])
        return [torch.cat(each[:: -1 if REVERSE in node else 1], axis) for each in zip(*states)] or inputs

    def on_cumsum(self, node, x, decay=1):
        return self._scanned(node, [x, torch.as_tensor(decay)], lambda state, later: [state[0] * later[1] + later[0]])

    def on_scan(self, node, *inputs):
        builder, count = TileBuilder(), len(node.results)
        with builder.inside([Tile(value.dtype) for value in (*node.results, *node.inputs)]) as block:
            given = block.arguments
            block.results = list(node[COMBINER](builder, given[:count], given[count : 2 * count], given[2 * count :]))
        return self._scanned(node, inputs, lambda state, later: self.block(block, [*state, *later]))

    def on_where(self, node, *terms):
        self.terms = [*self.terms, *node.inputs]

    def on_iterate(self, node, *carried):
        dim, outer = node[DIM], self.terms
        step = 1 if dim in self.traced.units else max(self.step, 1 << (self.sizes[dim] // 8).bit_length())
        for first in range(0, self.sizes[dim], step):
            self.spans[dim] = first, min(first + step, self.sizes[dim])
            later = self.block(node.blocks[0], carried)
            own, self.terms = self.terms[len(outer) :], outer
            # A scalar term skips the step. Any other may, where nothing in it is valid.
            for term in (term for term in own if not term.dims or self.sizes[dim] % 2):
                runs = self.values[term].any(self.axis(dim), keepdim=True)
                later = [torch.where(runs, new, old) for new, old in zip(later, carried)]
            carried = later
        return carried
