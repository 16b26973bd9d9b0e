"""Finds what a kernel's workgroups can share: its first loop, or else a dim that it holds whole and reduces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from wavegen.ir import Block, Node, Tile, Value
from wavegen.ir.analysis import backward_slice, defined_in
from wavegen.ir.attributes import ATOMIC, DIM, KIND, NAMES, TENSOR
from wavegen.ir.divided import undivided
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.rewrite import has_effect
from wavegen.ir.source import MOST_SPLITS, Schedule, Signature, Traced
from wavegen.targets import Target

from .folds import KINDS_OF_BOOLS, RANKINGS, Fold, Obstacle, find_folds
from .opening import with_loop_at_top

_REDUCTIONS = {"reduce", "mma", *RANKINGS}
# These take the positions along a dim one by one, unless that dim is their own.
_LOCAL = {*POINTWISE, *_REDUCTIONS, *"read write when where iterate rename repeat partial cumsum scan".split()}


@dataclass(frozen=True)
class Split:
    traced: Traced
    dim: str
    held: bool  # the dim is held whole, and a cluster's workgroups hold a stretch of it each
    shared: dict[Node, list[Fold]]  # the loops or reductions that are taken in parts, with a fold for each result

    @property
    def merges(self) -> list[tuple[Tile, ...]]:
        """The values of each merge. One costs a cluster a barrier, and a workspace a launch."""
        return [tuple(value.tile for value in node.results) for node in self.shared if node.results]

    @property
    def ends_in_one(self) -> bool:
        """Whether the first part is alone after the last merge."""
        return not self.held and bool([*self.shared][-1].results)

    @property
    def repeated_reads(self) -> list[tuple[Node, Node]]:
        """The MMA operands that an inner loop reads, if they vary with the grid but not with the first loop."""
        found, inner = [], (node for node in next(iter(self.shared)).walk() if node.op == "iterate")
        for loop in (loop for loop in inner if loop not in self.shared):
            operands = (value for node in loop.blocks[0].nodes if node.op == "mma" for value in node.inputs[:2])
            for read in dict.fromkeys(node for value in operands if (node := value.made_by("read"))):
                indices = (index for value in backward_slice(read.inputs) if (index := value.made_by("index")))
                dims = {self.traced.leader(index[DIM]) for index in indices}
                if loop[DIM] in dims and self.dim not in dims and not dims.isdisjoint(self.traced.grid):
                    found.append((loop, read))
        return found

    def most(self, target: Target, schedule: Schedule) -> int:
        """The greatest number of parts."""
        return 1 if target.serial else target.max_cluster if self.held or schedule.workspace is False else MOST_SPLITS


def find_split(traced: Traced, signature: Signature) -> Split | Obstacle:
    traced = with_loop_at_top(traced)
    loops = [node for node in traced.graph.body.nodes if node.op == "iterate"]
    try:
        return _split_loops(traced, signature, loops) if loops else _split_row(traced, signature)
    except Obstacle as obstacle:
        return obstacle


def _split_loops(traced: Traced, signature: Signature, loops: list[Node]) -> Split:
    """The first, and as many later ones over its dim as allow it."""
    dim, found = loops[0][DIM], None
    for loop in (loop for loop in loops if loop[DIM] == dim):
        try:
            _check_states(traced, loop)
            split = Split(traced, dim, False, (found.shared if found else {}) | {loop: find_folds(loop)})
            _check_effects(split, signature)
        except Obstacle:
            if found:
                break
            raise
        found = split
    assert found
    return found


def _check_states(traced: Traced, loop: Node) -> None:
    """Tiles that differ only along a dim which a carried value lacks must take the same steps for it."""
    terms = (term for node in loop.walk() if node.op == "where" for term in node.inputs)
    steering = {traced.leader(dim) for term in terms for dim in term.dims} & set(traced.grid)
    if grouped := set(traced.steps) & set(traced.grid):
        raise Obstacle(f"an MMA keeps the groups of the grid dim {min(grouped)} apart", loop)
    for value in loop.results:
        if lacking := steering - set(value.dims):
            raise Obstacle(f"the loop's `where` varies along {min(lacking)}, which a carried value lacks", loop)
        for dim in value.dims:
            if dim in traced.twins and traced.leader(dim) in traced.grid:
                raise Obstacle(f"a carried value lies along {dim}, which renames a grid dim", loop)


def _split_row(traced: Traced, signature: Signature) -> Split:
    sizes, body = {dim: size for dim, size in signature.sizes if traced.leader(dim) == dim}, traced.graph.body
    reductions = [node for node in body.walk() if node.op in _REDUCTIONS and sizes.get(node[DIM])]
    if not reductions:
        raise Obstacle("the kernel has no loop outside a condition, and reduces no whole dim that has elements")
    dim = max((node[DIM] for node in reductions), key=sizes.__getitem__)
    shared = {node: _folds_of(node) for node in body.nodes if node in reductions and node[DIM] == dim}
    for node in body.walk():
        dims = {name for value in (*node.inputs, *node.results) for name in value.dims}
        if {name for name in dims if traced.leader(name) == traced.leader(dim)} - {dim}:
            raise Obstacle(f"this needs all of {dim} in one workgroup, since it renames or divides it", node)
        if node.get(DIM) == dim and node.op not in ("index", "size") and node not in shared:
            cause = "lies inside a loop or a condition" if node in reductions else "is no sum, maximum, minimum or MMA"
            raise Obstacle(f"this op along {dim} {cause}", node)
        if dim in dims and (node.op not in _LOCAL or dim in sum(node.get(NAMES, ()), ())):
            raise Obstacle(f"this needs all of {dim} in one workgroup", node)
    split = Split(traced, dim, True, shared)
    _check_effects(split, signature)
    return split


def _folds_of(reduction: Node) -> list[Fold]:
    if reduction.op in RANKINGS:
        return [Fold(RANKINGS[reduction.op]), Fold("position")]
    kind = reduction.get(KIND, "add")
    return [Fold(KINDS_OF_BOOLS.get(kind, kind))]


def _check_effects(split: Split, signature: Signature) -> None:
    """Parts run in no order, so while there are several, what one writes must not concern another."""
    nodes = split.traced.graph.body.nodes
    storage = {name: each.same_as or name for name, each in signature.tensors}
    accesses = defaultdict(list)
    for node in split.traced.graph.walk():
        if TENSOR in node:
            accesses[storage[node[TENSOR]]].append(node)
    for outer in nodes[: nodes.index([*split.shared][-1]) + 1] if split.ends_in_one else nodes:
        for node, terms in _effects(Block(nodes=[outer])):
            if node.op != "write" or node.results:
                raise Obstacle("this must run once, and in its order", node)
            name, others = node[TENSOR], accesses[storage[node[TENSOR]]]
            if split.held and not is_spread(node, split.dim) and any(split.dim in term.dims for term in terms):
                raise Obstacle(f"the condition of this write varies along {split.dim}, and its place does not", node)
            if outer.results and outer not in split.shared:
                raise Obstacle(f"every part needs this loop's result, and would write {name} again", outer)
            if ATOMIC in node and all(other.get(ATOMIC) == node[ATOMIC] and not other.results for other in others):
                continue
            by_all = is_spread(node, split.dim) if split.held else outer in split.shared
            if by_all and not any(_counts_along(place, split.dim, outer) for place in node.inputs[1:]):
                raise Obstacle(f"two parts may write the same element of {name}", node)
            place = node.inputs[1:]
            if others != [node] and not (by_all and all(other.inputs[-len(place) :] == place for other in others)):
                raise Obstacle(f"{name} is written here, and another part may access it meanwhile", node)


def _effects(block: Block, terms: tuple[Value, ...] = ()) -> Iterator[tuple[Node, tuple[Value, ...]]]:
    """Each with the terms of the conditions around it."""
    for node in block.nodes:
        if node.op == "where":
            terms = (*terms, *node.inputs)
        elif node.blocks:
            yield from _effects(node.blocks[0], (*terms, *node.inputs) if node.op == "when" else terms)
        elif has_effect(node):
            yield node, terms


def is_spread(write: Node, dim: str) -> bool:
    return any(dim in value.dims for value in write.inputs)


def _counts_along(place: Value, dim: str, outer: Node) -> bool:
    """Whether a coordinate is the dim's index or its groups', plus what is the same all along it.

    No tile cuts a group that is written, so no two parts share one.
    """
    varying = defined_in(outer) if outer.op == "iterate" else set()
    while node := place.made_by("add", "sub", "cast"):
        moving = [x for x in node.inputs if x.dims or (x in varying and x.constant is None)]
        if len(moving) != 1 or place.dtype.is_narrow:
            return False
        (place,) = moving
    return (index := place.made_by("index")) is not None and undivided(index[DIM]) == dim
