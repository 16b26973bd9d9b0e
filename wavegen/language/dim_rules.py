"""The rules for dims that can be checked only once the whole kernel is traced."""

from __future__ import annotations

from itertools import combinations

from wavegen.ir import Block, Error, Graph, Node, Value
from wavegen.ir.analysis import tainted
from wavegen.ir.attributes import ATOMIC, DIM, GROUP, INTO, NAMES, TENSOR
from wavegen.ir.divided import divisor_of, undivided
from wavegen.ir.source import Traced

from .partials import check_partials


def find_twins(graph: Graph, sized: set[str], tiled: set[str]) -> dict[str, str]:
    """Map each dim that `rename` ties to another to the root of its family, which has a size if any of them does."""
    twins: dict[str, str] = {}
    for node in graph.walk():
        for old, new in node[NAMES] if node.op == "rename" else ():
            root, other = sorted((twins.get(old, old), twins.get(new, new)), key=lambda dim: dim not in sized)
            if root == other:
                continue
            if other in sized and {root, other} & tiled:
                raise Error(
                    f"cannot rename {old} to {new}: their tiles lie at different positions. A grid or loop dim can be"
                    " renamed only to a new dim, one that no parameter has",
                    node.location,
                )
            twins = {dim: root if twin == other else twin for dim, twin in twins.items()} | {other: root}
    return twins


def check_dims(traced: Traced, sized: set[str]) -> None:
    _check_scopes(traced, traced.graph.body, sized, set())
    for dim in traced.grid:
        varying = _varying_along(traced, dim)
        check_partials(traced, dim, varying)
        _check_one_writer(traced, dim, varying)


def _check_scopes(traced: Traced, block: Block, sized: set[str], open_loops: set[str]) -> None:
    for node in block.nodes:
        named = [node[DIM]] if DIM in node else []
        held = [dim for value in node.results for dim in value.dims]
        for dim in (*named, *held):
            if traced.leader(dim) not in sized:
                raise Error(f"nothing gives {dim} a size: no wg.Memory or wg.Size parameter has it", node.location)
        if node.op == "take" and (leader := traced.leader(node[DIM])) in (*traced.grid, *traced.loops):
            raise Error(
                f"wg.take works along a whole dim, but {leader} is split into tiles; leave it out of grid= and loop=,"
                " or pick the positions from the tensor, with wg.read(memory, at=...)",
                node.location,
            )
        for dim in held:
            if traced.leader(dim) in traced.loops and traced.leader(dim) not in open_loops:
                raise Error(
                    f"a value with dim {dim} exists only within one step of @wg.iterate({traced.leader(dim)}), and"
                    f" cannot be carried by it; reduce along {dim}, or write the value, inside the loop",
                    node.location,
                )
        if (
            node.op in ("reduce", "argmax", "argmin", "mma")
            and GROUP not in node
            and (leader := traced.leader(named[0])) in traced.grid
        ):
            if leader != undivided(named[0]):
                raise Error(f"cannot reduce along {named[0]}, a twin of grid dim {leader}", node.location)
        _check_divided(traced, node)
        _check_found(traced, node)
        _check_whole(traced, node)
        for inner in node.blocks:
            _check_scopes(traced, inner, sized, open_loops | set(named))


def _check_divided(traced: Traced, node: Node) -> None:
    """A twin of K does not repeat over K/2. Its tile meets only one tile of that, so the result would depend on it."""
    values = node.inputs if node.op == "write" else node.results
    dims = sorted({dim for value in values for dim in value.dims}) if not node.blocks else []
    for a, b in combinations(dims, 2):
        leader = traced.leader(a)
        if leader == traced.leader(b) and leader in (*traced.grid, *traced.loops) and divisor_of(a) != divisor_of(b):
            raise Error(
                f"{a} and {b} cannot meet in one value, write or condition: {leader} is split into tiles, and each"
                " would meet only a part of the other",
                node.location,
            )


def _check_whole(traced: Traced, node: Node) -> None:
    for dim in filter(None, (node[DIM], node.get(INTO)) if node.op in ("cumsum", "scan", "topk") else ()):
        if (leader := traced.leader(dim)) in (*traced.grid, *traced.loops):
            raise Error(
                f"wg.{node.op} needs a whole dim, but {dim} is a twin of {leader}, which is split into tiles",
                node.location,
            )


def _check_found(traced: Traced, node: Node) -> None:
    """Along a grid dim that an atomic lacks, only the first workgroup makes it."""
    for found in node.results if ATOMIC in node else ():
        for dim in sorted(set(traced.grid) - traced.units - set(map(traced.leader, found.dims))):
            raise Error(
                f"this wg.atomic_{node[ATOMIC]} is made once for all tiles of grid dim {dim}, so only one workgroup"
                f" could see what it found; give {dim} a tile of 1, or give `at` a position that has {dim}",
                node.location,
            )


def _varying_along(traced: Traced, dim: str) -> set[Value]:
    def differs(value: Value) -> bool:
        index = value.made_by("index")
        return traced.leader(index[DIM]) == dim if index else value.made_by("write") is not None

    return tainted(traced.graph.body, differs)


def _check_one_writer(traced: Traced, dim: str, varying: set[Value]) -> None:
    """Refuse a write that workgroups along a grid dim would all make to one place, each with its own value."""

    def check(block: Block) -> None:
        for node in block.nodes:
            if node.op == "where" and varying.intersection(node.inputs):
                return
            if _is_racing(node, varying):
                raise Error(
                    f"the value differs along grid dim {dim}, but {node[TENSOR]} is not written along {dim}",
                    node.location,
                )
            if node.op == "iterate" or (node.op == "when" and not varying.intersection(node.inputs)):
                check(node.blocks[0])

    check(traced.graph.body)


def _is_racing(node: Node, varying: set[Value]) -> bool:
    overwrites = node.op == "write" and not node.get(ATOMIC)
    return overwrites and node.inputs[0] in varying and not varying.intersection(node.inputs[1:])
