"""Joins kernels with different grids, where one of them can add the other's sums to memory.

A kernel may walk a dim in a loop that another spreads over its grid, with the same work in each step. The second can
then do that work for both. Each of its workgroups adds its part of the first one's sums to a tensor of zeros, and what
is left of the first kernel finishes those *added sums*. The parts arrive in no fixed order.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import permutations

from wavegen.ir import Value, f32

from .grouping import can_be_ordered
from .nodes import is_anchor, node_of, summed_dim
from .sketch import Sketch, Sketcher

_MOST_KERNELS = 20  # of a plan whose pairs are tried, so that planning stays quick


def with_added_sums(kernels: list[Sketch], sketcher: Sketcher, phase_of: Callable[[Value], Hashable]) -> list[Sketch]:
    """The kernels, joined for as long as that saves time. Those that run in slices stay as they are."""
    while len(kernels) <= _MOST_KERNELS:
        stored, options = {root for kernel in kernels for root in kernel.roots}, []
        for giver, taker in permutations([each for each in kernels if not phase_of(each.roots[0])], 2):
            others = [kernel for kernel in kernels if kernel is not giver and kernel is not taker]
            for time, joined in _joined(giver, taker, stored, sketcher):
                if (gain := giver.time + taker.time - time) > 0:
                    options.append((gain, sorted([*others, *joined], key=lambda each: sketcher.order[each.roots[0]])))
        options.sort(key=lambda option: -option[0])
        if not (better := next((each for _, each in options if can_be_ordered(each, phase_of)), None)):
            break
        kernels = better
    return kernels


def _joined(
    giver: Sketch, taker: Sketch, stored: Collection[Value], sketcher: Sketcher
) -> Iterator[tuple[float, Sequence[Sketch]]]:
    """For each dim along which the taker might add the giver's sums: the time, and the kernels that replace the two."""
    own = giver.values - giver.loads
    if giver.added or not (giver.roles and taker.roles):
        return
    if not any(is_anchor(node_of(value)) for value in own & (taker.values - taker.loads)):
        return
    for dim in (dim for dim in giver.roles.loops if dim in taker.roles.grid):
        sums = {value for value in own if summed_dim(node_of(value)) == dim and value.dtype == f32}
        # One that outgrows the tensors by more than its wider dtype would take the memory that fusing is to save.
        if not sums or any(sketcher.sizes.bytes(value) > 2 * sketcher.largest for value in sums):
            continue
        roots, left = {*taker.roots, *sums}, [root for root in giver.roots if root not in sums]
        kernels = [sketcher.sketch(sorted(roots, key=sketcher.order.__getitem__), stored, added=taker.added | sums)]
        kernels += [sketcher.sketch(left, {*stored, *sums})] if left else []
        yield sum(kernel.time for kernel in kernels), kernels
