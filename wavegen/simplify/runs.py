"""Finds the stretches of a gather that are contiguous all the same, as `//` and `%` by a constant make them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from wavegen.ir import DType, Node, Value
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import TENSOR
from wavegen.ir.opcodes import POINTWISE
from wavegen.job import Job

from .access import Access, Run
from .linear import Sums, may_wrap_within, without_index

Pattern = tuple[int, int]  # in each stretch of this length, from the tile's start on, a value has this slope
_IRREGULAR = (1, 0)


class RunFinder:
    def __init__(self, job: Job, sums: Sums) -> None:
        self.job, self.sums = job, sums
        self.patterns: dict[tuple[str, DType], dict[Value, Pattern]] = defaultdict(dict)

    def __call__(self, read: Node, access: Access) -> Run | None:
        """For a traced read of a matrix whose rows are contiguous."""
        if access.along is None or len(read.result.dims) != 2:
            return None
        (dim,) = set(read.result.dims) - {access.along}
        if any(access.along in coordinate.dims and dim in coordinate.dims for coordinate in read.inputs):
            return None
        patterns = (_pattern(each, dim, self.job, self.sums, self.patterns[dim, each.dtype]) for each in read.inputs)
        lengths, slopes = zip(*patterns)
        if math.gcd(*lengths) == 1 or [slope for slope in slopes if slope] != [1]:
            return None
        return Run(dim, math.gcd(*lengths), slopes.index(1))


def _pattern(coordinate: Value, dim: str, job: Job, sums: Sums, known: dict[Value, Pattern]) -> Pattern:
    extent = job.extents[dim]

    def sources(value: Value) -> Sequence[Value]:
        node = value.made_by(*POINTWISE, "read")
        return node.inputs if node and dim in value.dims else []

    def rule(value: Value, patterns: list[Pattern]) -> Pattern:
        node = value.made_by(*POINTWISE, "read")
        if dim not in value.dims:
            return extent, 0
        if node is None or (node.op == "read" and job.storage(node[TENSOR]) in job.written):
            return _IRREGULAR
        if node.op == "index":
            return extent, 1
        length, slopes = math.gcd(extent, *(length for length, _ in patterns)), [slope for _, slope in patterns]
        if not any(slopes):
            return length, 0
        if may_wrap_within(value, coordinate.dtype):
            return _IRREGULAR
        if node.op in ("add", "sub"):
            return length, slopes[0] + slopes[1] * (1 if node.op == "add" else -1)
        if node.op == "broadcast" or (node.op == "cast" and value.dtype.kind == "int"):
            return length, slopes[0]
        if node.op in ("floordiv", "mod") and (divisor := node.inputs[1].constant or 0) > 0:
            slope, rest = without_index(sums.linear(node.inputs[0], value.dtype), dim)
            if slope == 1 and not any(leaf and leaf.dims for leaf in rest):
                period = 1 << 32 if rest else 0  # a sum may wrap, and is then a multiple only of powers of two
                steps = (factor * (sums.power_of_two_in(leaf) if leaf else 1) for leaf, factor in rest.items())
                return math.gcd(extent, divisor, period, *steps), int(node.op == "mod")
        return _IRREGULAR

    return derive(coordinate, sources, rule, known)
