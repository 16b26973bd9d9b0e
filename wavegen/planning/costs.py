"""How long a kernel takes, roughly. That decides what is stored and what is computed again.

The rates are a Hopper GPU's on 16-bit operands, for every target and dtype. So a formula has one plan everywhere, and a
slower unit never trades its own time for memory that grows with the square of a length.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from wavegen.algebra.bounds import Bounds
from wavegen.formula.formula import Sizes
from wavegen.ir import Node, Value
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import DIM
from wavegen.ir.divided import undivided

from .nest import Pass, Scope
from .nodes import folded_dim, leaders, node_of, summed_dim
from .validity import find_validity

# Seconds for each.
_LAUNCH = 3e-6
_PRODUCT = 2 / 800e12  # a multiplication and an addition on the tensor cores
_OPERATION = 1 / 30e12
_BYTE = 1 / 4e12
_CACHED_BYTE = 1 / 12e12
_STEP = 1e-7  # of a loop, in one workgroup: a wait for the loads, and for the MMAs
_MULTIPROCESSORS = 132
_CACHE = 25 << 20  # bytes. Each half of the L2 cache holds its own copy of what its multiprocessors read
_OUTGROWING = 8
_LIVE = 0.6  # of the steps of a loop with a `where`, as under a causal mask
# A computed operand of two MMAs along different dims goes through shared memory. Attention's step then moves bytes
# there for about 3,000 cycles, beside 2,560 of products.
_TRANSPOSING = 1.2
_TRANSPOSING_LONG = 1.5  # if it is held whole beyond a tile, which leaves its other side short
# Registers hold this many f32 for each of an MMA's 64 rows, beside a step's own. With more, a tile has fewer rows, and
# goes without wgmma.
_WIDEST, _CROWDING = 320, 2

_OPERATIONS = {
    **dict.fromkeys(("constant", "argument", "size", "broadcast", "detach", "repeat", "index"), 0),
    **dict.fromkeys(("exp", "exp2", "rsqrt", "sqrt", "reciprocal", "div", "log", "log2", "tanh"), 8),
    **dict.fromkeys(("erf", "sin", "cos", "pow", "floordiv", "mod", "log1p", "expm1", "random"), 20),
}
_MATRIX_TILE, _LEAST_ROWS = 128, 64
_PLAIN_TILE = 8192  # elements, in a kernel without MMAs
_SHORTEST_PART, _MOST_PARTS = 512, 128  # of a loop that is split among workgroups
_FEWEST_ROWS = 32  # in a part that writes whole rows, which are then much more than the sums that it hands on


@dataclass(frozen=True)
class Walk:
    """How a loop goes along the dim of a scan."""

    dim: str
    width: int  # of a step. It is fixed, since a scan within a step needs a whole dim
    reverse: bool


@dataclass(frozen=True)
class Roles:
    """A kernel's dims. All others are held whole."""

    grid: tuple[str, ...]
    loops: tuple[str, ...]
    units: frozenset[str]  # those of them that are taken one position at a time
    walk: Walk | None = None


def matrix_dims(node: Node, sizes: Sizes, whole: Collection[str], units: Collection[str] = ()) -> list[str]:
    """Of an MMA: the depth, and the longest of each operand's own dims. One that is held whole has to be among them."""
    a, b = (leaders([operand]).difference(units) for operand in node.inputs[:2])
    owns = (own for own in (a - b, b - a) if own)
    return [undivided(node[DIM]), *(max(own, key=lambda dim: (dim in whole, sizes[dim], dim)) for own in owns)]


class _Estimate:
    def __init__(self, roles: Roles, sizes: Sizes, whole: Collection[str], has_products: bool) -> None:
        self.roles, self.sizes, self.whole, self.has_products = roles, sizes, whole, has_products
        tiled = sorted(
            {*roles.grid, *roles.loops} - roles.units - {roles.walk and roles.walk.dim},
            key=lambda dim: (sizes[dim], dim),
        )
        self.steps: dict[str, float] = {dim: sizes[dim] for dim in roles.units}
        self.steps |= {roles.walk.dim: math.ceil(sizes[roles.walk.dim] / roles.walk.width)} if roles.walk else {}
        room = max(_PLAIN_TILE / max(sizes.count(whole), 1), 1)
        for at, dim in enumerate(tiled):
            tile = max(min(sizes[dim], _MATRIX_TILE if has_products else room ** (1 / (len(tiled) - at))), 1)
            self.steps[dim], room = math.ceil(sizes[dim] / tile), room / tile

    def elements(self, values: Sequence[Value], open: Iterable[str]) -> float:
        """How many are computed in all, those that several workgroups or steps repeat included."""
        present = leaders(values)
        repeats = math.prod(self.steps[dim] for dim in (*self.roles.grid, *open) if dim not in present)
        return self.sizes.count({dim for value in values for dim in value.dims}) * repeats

    def work(self, node: Node, open: Iterable[str]) -> float:
        if node.op != "mma":
            return self.elements([*node.inputs, *node.results], open) * _OPERATIONS.get(node.op, 1) * _OPERATION
        dims = matrix_dims(node, self.sizes, self.whole, self.roles.units)
        is_plain = len(dims) == 3 and leaders(node.inputs) - self.roles.units <= set(dims)
        return self.elements(node.inputs, open) * (_PRODUCT if is_plain else _OPERATION)

    def is_crowded(self, top: Scope, each: Pass, loaded: Collection[Value]) -> bool:
        """Whether the work in and around a loop of MMAs takes the room that its accumulators leave."""

        def width(value: Value) -> float:
            held = [dim for dim in value.dims if undivided(dim) in self.whole]
            has_rows = leaders([value]).difference(self.whole, self.roles.units)
            return self.sizes.count(held) * value.dtype.bytes / 4 if has_rows and held else 0

        if not (sums := sum(width(node.result) for node in each.carriers() if node.op == "mma")):
            return False
        # Each tile that a step writes takes room from the stages. An MLP's kernel took twice as long with three.
        tiles = [value for value in each.writes if len(leaders([value]).difference(self.whole, self.roles.units)) > 1]
        if sums > _MATRIX_TILE and len(tiles) > 1:
            return True
        computed = {value for value in top.values if value not in loaded and not value.made_by("read")}
        before = computed.intersection(backward_slice(each.body.imports, lambda node: node.results[0] in computed))
        waiting = before.intersection(source for value in computed - before for source in node_of(value).inputs)
        taken = [x for x in computed - before if (take := x.made_by("lookup")) and take.inputs[0] in computed]
        # After the loop, each of those comes with a result of its own.
        others = sum(map(width, before.intersection(each.body.imports))) + 2 * sum(map(width, [*waiting, *taken]))
        return others > max(_WIDEST - sums, sums / 4)

    def occupancy(self, top: Scope, shared_row: int) -> float:
        roles, sizes = self.roles, self.sizes
        least = _LEAST_ROWS if self.has_products else 1
        count = math.prod(sizes[dim] if dim in roles.units else math.ceil(sizes[dim] / least) for dim in roles.grid)
        if len(top.passes) == 1 and not roles.walk:
            (only,) = top.passes
            if not only.writes or (shared_row and self._folds_what_it_writes(only)):
                count *= min(max(sizes[only.dim] // _SHORTEST_PART, 1), _MOST_PARTS)
            elif self._sums_beside_rows(only, shared_row):
                count *= min(max(sizes[only.dim] // _FEWEST_ROWS, 1), _MOST_PARTS)
        return min(max(count, 1) / _MULTIPROCESSORS, 1)

    def _folds_what_it_writes(self, each: Pass) -> bool:
        """Whether a loop writes the tiles of a product, and carries only their rows' statistics. It can be split."""
        inner = [node for nested in each.body.passes for node in nested.reductions if not nested.writes]
        is_written = {node.result for node in inner if node.op == "mma"}.issuperset(each.writes)
        return is_written and bool(each.reductions) and all(node.op == "reduce" for node in each.reductions)

    def _sums_beside_rows(self, each: Pass, longest: int) -> bool:
        """Whether a loop only writes whole rows and sums them, in few enough registers. It can then be split."""
        row = self.sizes.count(self.whole)
        is_plain = not (self.has_products or self.roles.grid or each.body.passes or each.rescaled)
        is_plain &= all(map(summed_dim, each.reductions)) and not any(x.made_by("scatter") for x in each.writes)
        return is_plain and bool(each.reductions) and 1 < row * max(len(each.reductions) / 2, 1) <= longest


def kernel_time(
    top: Scope,
    roles: Roles,
    whole: Collection[str],
    loaded: Collection[Value],
    extents: Mapping[Value, int],
    sizes: Sizes,
    bounds: Bounds,
    shared_row: int,
) -> float:
    """`extents` has the bytes of the tensor behind each read."""
    products = [
        node for scope in top.walk() for value in scope.values if value not in loaded and (node := value.made_by("mma"))
    ]
    estimate, fetched = _Estimate(roles, sizes, whole, bool(products)), dict[Value, float]()

    def is_evicted(value: Value, scope: Scope) -> bool:
        """Whether each step of an outer loop reads it again, from beyond the cache. A split would keep it there."""
        if len(scope.open) < 2 or scope.open[0] in leaders([value]) or len(top.passes) == 1:
            return False
        workgroups = math.prod(estimate.steps[dim] for dim in roles.grid)
        return fetched[value] * _MULTIPROCESSORS > _CACHE * max(workgroups, _MULTIPROCESSORS)

    def time_of(scope: Scope, carried: Sequence[Node]) -> float:
        time = sum(sizes.bytes(value) * _BYTE for value in scope.writes)
        for value in (value for value in scope.writes if folded_dim(node_of(value)) in roles.grid):
            # Its tensor is zeroed and read, and the cache adds up each workgroup's part.
            time += _LAUNCH + sizes.bytes(value) * 2 * _BYTE
            time += estimate.elements([value], scope.open) * value.dtype.bytes * _CACHED_BYTE
        time += sum(estimate.work(node, scope.open) for node in carried)
        for each in scope.passes:
            time += time_of(each.body, each.reductions) * (_LIVE if find_validity(each, bounds).terms else 1)
        inner = {node for each in scope.passes for node in each.reductions}
        for value in scope.values:
            node = node_of(value)
            if value in loaded or node.op == "read" or (node.op == "lookup" and node.inputs[0] in loaded):
                fetched[value] = min(sizes.bytes(value), extents.get(value, math.inf))
                rate = _BYTE if is_evicted(value, scope) else _CACHED_BYTE
                time += estimate.elements([value], scope.open) * value.dtype.bytes * rate
            elif value is node.results[0] and node not in inner:
                time += estimate.work(node, scope.open)
        if len(scope.open) > 1:  # the pipeline drains whenever an inner loop ends
            time += math.prod(estimate.steps[dim] for dim in (*roles.grid, *scope.open[:-1])) * _STEP / _MULTIPROCESSORS
        return time

    time = time_of(top, []) + sum(fetched.values()) * _BYTE
    passes = Counter(value for each in top.passes for value in fetched.keys() & {*each.body.values})
    time += sum(fetched[value] * (count - 1) * _BYTE for value, count in passes.items() if fetched[value] > _CACHE)
    depths = {(operand, node[DIM]) for node in products for operand in node.inputs if operand not in fetched}
    transposed = [operand for operand, count in Counter(operand for operand, _ in depths).items() if count > 1]
    if transposed:
        held = max(sizes.count(leaders([operand]).intersection(whole)) for operand in transposed)
        time *= _TRANSPOSING_LONG if held > _MATRIX_TILE else _TRANSPOSING
    time *= _CROWDING if any(estimate.is_crowded(top, each, loaded) for each in top.passes) else 1
    return _LAUNCH + time / estimate.occupancy(top, shared_row)


def storage_time(count: int, largest: int) -> float:
    """What a temporary's bytes are worth, beyond the time that they take. `largest` has those of the largest tensor.

    One that outgrows the tensors, as scores do, must save much time: memory is what limits the lengths that can run.
    """
    return count * _BYTE * (_OUTGROWING if count > largest else 1)
