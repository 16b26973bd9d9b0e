"""Gives each lookup and each scatter its cheapest form, once the sizes are known.

A lookup of what is cheap becomes that expression at other positions, and a pick of one element a row becomes a masked
sum. A scatter whose positions can be inverted becomes a lookup, so that it needs no atomics.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping

from wavegen.formula.builder import FormulaRewriter, dims_of, indexed, tile
from wavegen.formula.formula import Formula, Sizes
from wavegen.ir import Error, Node, Value, boolean, i64
from wavegen.ir.analysis import backward_slice, derive
from wavegen.ir.attributes import DIM, DIMS, INTO, KIND, TENSOR
from wavegen.ir.divided import divisor_of, undivided
from wavegen.ir.folding import identity
from wavegen.ops.promotion import convert, working_dtype

from .nodes import SCANS, folded_dim, leaders, node_of
from .ranks import LONGEST_RANKED, Ranker
from .substitution import Substitution, varies

_LONGEST_SHUFFLED = 256  # up to here, a fixed permutation of a row is quicker in registers than as a second read
_SHORTEST_SIDE = 16  # of an MMA. A shorter dim, as a convolution's taps are, goes one position at a time
_MOST_COMPARED = 16  # positions that are each compared with a whole row, in place of atomics
_MOST_COMPARED_FOR_ROOM = 512  # the same, where the atomics would need a huge temporary
_ON_SIZES = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "floordiv": operator.floordiv}


def exact_dims(formula: Formula, sizes: Sizes) -> set[str]:
    """Those whose very size decides how a scatter, a `topk` or a scan is made."""
    scatters = [node for node in formula.graph.body.nodes if node.op == "scatter"]
    positions = backward_slice(position for node in scatters for position in node.inputs[1:])
    named = (node[DIM] for value in positions if (node := value.made_by("size", "index")))
    ranked = [(node[DIM], node[INTO]) for node in formula.graph.body.nodes if node.op == "topk"]
    odd = [dim for dim, into in ranked if not sizes[into] <= sizes[dim] <= LONGEST_RANKED]
    axes = (dim for node in scatters for dim in node[DIMS])
    odd += [node[DIM] for node in formula.graph.body.nodes if _scans_many_groups(node, sizes)]
    return set(map(undivided, (*named, *odd, *(into for _, into in ranked), *axes)))


def _scans_many_groups(node: Node, sizes: Sizes) -> bool:
    return node.op in SCANS and divisor_of(node[DIM]) > 1 and sizes[node[DIM]] > LONGEST_RANKED


class LookupResolver(FormulaRewriter):
    """It also removes what only gradients cared about, and what is empty. `members` has the dims that it makes."""

    def __init__(self, formula: Formula, sizes: Sizes, allowed: int) -> None:
        super().__init__()
        self._allowed = allowed  # bytes of temporaries
        self._formula, self._sizes, self._twins = formula, sizes, dict(formula.twins)
        self.members: dict[str, int] = {}

    def on_detach(self, node: Node) -> Value:
        return self[node.inputs[0]]

    def on_reduce(self, node: Node) -> Value | list[Value]:
        if folded_dim(node) and not self._sizes[node[DIM]]:
            return self.builder.constant(identity(node.get(KIND, "add"), node.result.dtype), node.result.type)
        return self.default(node)

    on_mma = on_reduce

    def on_topk(self, node: Node) -> list[Value]:
        dim, into = node[DIM], node[INTO]
        if self._sizes[into] > self._sizes[dim]:
            raise Error(
                f"wg.topk cannot take {self._sizes[into]} ({into}) of {self._sizes[dim]} ({dim})", node.location
            )
        return Ranker(self.builder, self._sizes, self._new_dim, self._looked_up).topk(self[node.inputs[0]], dim, into)

    def on_cumsum(self, node: Node) -> Value | list[Value]:
        """A loop cannot walk groups, so many of them get a dim of their own."""
        if not _scans_many_groups(node, self._sizes):
            return self.default(node)
        builder, groups = self.builder, node[DIM]
        dim = self._new_dim(f"{undivided(groups)}_group", self._sizes[groups])
        at = {groups: builder.index(dim)}
        inputs = [self._looked_up(x, at) if groups in x.dims else x for x in self.all(node.inputs)]
        types = [tile(result.dtype, {*result.dims, dim} - {groups}) for result in node.results]
        scanned = builder.node(node.op, inputs, types, **{**node.attrs, "dim": dim}).results
        return [builder.lookup(result, {dim: builder.index(groups)}) for result in scanned]

    on_scan = on_cumsum

    def on_lookup(self, node: Node) -> Value:
        source, *positions = self.all(node.inputs)
        return self._looked_up(source, dict(zip(node[DIMS], positions)))

    def _looked_up(self, source: Value, at: Mapping[str, Value]) -> Value:
        builder, location = self.builder, self.builder.location
        source = builder.spread(source, at)
        dims, substitution = set(source.dims) - at.keys() | dims_of(at.values()), Substitution(builder, at)
        inner = backward_slice([source], lambda node: node.op != "lookup" and varies(node.results[0], at))
        (dim, position), *others = at.items()
        if (cast := source.made_by("cast")) and node_of(cast.inputs[0]).op in ("cast", *SCANS) and dim in position.dims:
            if all(each.dtype.is_float and each.dtype.bytes > 1 for each in (source, *cast.inputs)):
                return builder.cast(self._looked_up(cast.inputs[0], at), source.dtype)  # where a loop may have it
        if not others and self._is_shuffle(dim, position):
            return builder.lookup(source, at)
        if all(substitution.enters(value) for value in inner if varies(value, at)):
            moved = builder.spread(substitution(source), dims)
            builder.location = location
            unchecked = {dim: position for dim, position in at.items() if not self._reads_zero_outside(source, dim)}
            return self._zero_outside(moved, unchecked)
        if others or not set(position.dims) <= set(source.dims) - {dim}:
            return builder.lookup(source, at)
        wide = convert(builder, source, working_dtype(source.dtype))
        picked = builder.select(self._is_at(dim, position), wide, 0)
        return convert(builder, builder.reduce("or" if wide.dtype == boolean else "add", picked, dim), source.dtype)

    def _is_shuffle(self, dim: str, position: Value) -> bool:
        return position.dims == (dim,) and self._sizes[dim] <= _LONGEST_SHUFFLED and _is_fixed(position)

    def _is_at(self, dim: str, position: Value) -> Value:
        return self.builder.apply("eq", self.builder.index(dim), self.builder.cast(position, i64))

    def _same_size(self, a: str | None, b: str) -> bool:
        return a is not None and self._twins.get(a, a) == self._twins.get(b, b)

    def _reads_zero_outside(self, value: Value, dim: str) -> bool:
        while cast := value.made_by("cast"):
            value = cast.inputs[0]
        read = value.made_by("read")
        axes = zip(self._formula.tensors[read[TENSOR]].dims, read.inputs) if read else ()
        return any(indexed(coordinate) == dim and self._same_size(axis, dim) for axis, coordinate in axes)

    def _zero_outside(self, value: Value, at: Mapping[str, Value]) -> Value:
        builder = self.builder
        for dim, position in at.items():
            if not self._same_size(indexed(position), dim):
                first = builder.mul(builder.cast(position, i64), divisor_of(dim))
                inside = builder.all(
                    [builder.apply("le", 0, first), builder.apply("lt", first, builder.size(undivided(dim)))]
                )
                value = builder.select(inside, value, 0)
        return value

    def on_scatter(self, node: Node) -> Value:
        builder, (value, *positions) = self.builder, self.all(node.inputs)
        left, settled = dict(zip(node[DIMS], positions)), set(node.result.dims) - set(node[DIMS])
        most = _MOST_COMPARED_FOR_ROOM if self._is_huge(node.result) else _MOST_COMPARED
        for axis in node[DIMS]:
            if found := self._gathered(value, axis, left, settled, most):
                value, left = found
                settled.add(axis)
        for dim in sorted(set(value.dims) - settled - dims_of(left.values()), key=lambda dim: -self._sizes[dim]):
            value = builder.reduce("add", value, dim) if self._sizes[dim] else builder.constant(0, node.result.type)
        return builder.scatter(value, left, node.result.dims) if left else builder.spread(value, node.result.dims)

    def _is_huge(self, scattered: Value) -> bool:
        """A scatter cannot be sliced. It must leave room for other temporaries, unless a tensor is as large."""
        sizes, tensors = self._sizes, (*self._formula.tensors.values(), *self._formula.results)
        outgrows = all(sizes.count(scattered.dims) > sizes.count(each.dims) for each in tensors)
        return outgrows and 2 * sizes.bytes(scattered) > self._allowed

    def _gathered(
        self, value: Value, axis: str, at: Mapping[str, Value], settled: set[str], most_compared: int
    ) -> tuple[Value, dict[str, Value]] | None:
        """The value along the axis itself, and the other positions. Summing its other dims finishes the scatter."""
        builder, position = self.builder, at[axis]
        others = {dim: each for dim, each in at.items() if dim != axis}
        summed = set(position.dims) - settled
        for dim in sorted(summed, key=lambda dim: -self._sizes[dim]):
            is_free = undivided(axis) not in leaders([value]) - {dim} and undivided(dim) == dim
            if is_free and (inverse := self._inverse(position, dim, axis)):
                return self._inverted(value, dim, inverse, {position: builder.index(axis)}, others)
        if undivided(axis) not in leaders([value]) and self._sizes.count(summed) <= most_compared:
            return builder.select(self._is_at(axis, position), value, 0), others
        return None

    def _inverted(
        self, value: Value, dim: str, inverse: tuple[Value, bool], known: dict[Value, Value], others: dict[str, Value]
    ) -> tuple[Value, dict[str, Value]]:
        (position, is_in_range), builder, location = inverse, self.builder, self.builder.location
        # Where the position varies with a side of an MMA, that would no longer be a product of two matrices.
        is_product = all(self._sizes[each] < _SHORTEST_SIDE for each in set(position.dims) & set(value.dims) - {dim})
        substitution = Substitution(
            builder, {dim: position}, through_sums=is_product and not self._is_shuffle(dim, position)
        )
        substitution.images.update(known)
        moved, others = substitution(value), {axis: substitution(each) for axis, each in others.items()}
        builder.location = location
        moved = builder.spread(moved, position.dims)
        return moved if is_in_range else self._zero_outside(moved, {dim: position}), others

    def _inverse(self, position: Value, dim: str, axis: str) -> tuple[Value, bool] | None:
        """The position along `dim` that lands at the axis' index, and whether it is known to be in range."""
        builder, sizes = self.builder, self._sizes
        target, is_plain, invertible = builder.index(axis), True, ["add", "sub", "xor", "floordiv"]
        if roll := position.made_by("mod"):
            if not self._number(roll.inputs[1]) == sizes[dim] == sizes[axis] > 0:
                return None
            position, invertible = roll.inputs[0], ["add", "sub"]
        while indexed(position) != dim:
            node = node_of(position)
            varying = [at for at, each in enumerate(node.inputs) if dim in each.dims]
            if node.op not in invertible or len(varying) != 1 or position.dtype != i64:
                return None
            position, other = node.inputs[varying[0]], node.inputs[1 - varying[0]]
            if node.op == "floordiv":
                count = self._number(other)
                if varying != [0] or indexed(position) != dim or not count or not 0 < count <= sizes[dim]:
                    return None
                member = builder.index(self._new_dim(f"{dim}_member", count)) if count > 1 else 0
                return builder.mad(target, count, member), is_plain and sizes[axis] * count <= sizes[dim]
            if node.op == "sub":
                target = builder.sub(other, target) if varying[0] else builder.add(target, other)
            else:
                target = builder.apply("sub" if node.op == "add" else "xor", target, other)
            is_plain = False
        if roll:
            return builder.apply("mod", target, roll.inputs[1]), True
        return target, is_plain and sizes[axis] <= sizes[dim]

    def _new_dim(self, name: str, count: int) -> str:
        while self.members.get(name) != count and name in self._sizes:
            name += "_"
        self.members[name] = self._sizes[name] = count
        return name

    def _number(self, value: Value) -> int | None:
        """Of an integer that is made from sizes and constants."""

        def rule(each: Value, inputs: list[int | None]) -> int | None:
            node = node_of(each)
            if node.op in ("constant", "size"):
                return int(each.constant) if node.op == "constant" else self._sizes[node[DIM]]
            is_known = node.op in _ON_SIZES and None not in inputs and (node.op != "floordiv" or inputs[1])
            return _ON_SIZES[node.op](*inputs) if is_known else None

        return derive(value, lambda each: node_of(each).inputs if each.made_by(*_ON_SIZES) else (), rule)


def _is_fixed(position: Value) -> bool:
    return not any(value.made_by("read", "argument") for value in backward_slice([position]))
