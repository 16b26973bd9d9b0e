"""Parts that are positions along a grid dim of their own. They leave their results in *workspaces*, which are tensors
that last for one call, and the next launch merges those and goes on with the kernel.

Each launch is an ordinary kernel. It computes again what it needs from before its own stretch of the program.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wavegen.ir import Block, Node, ScheduleError, Tile, Value
from wavegen.ir.attributes import DIM, PART_COUNT, TENSOR
from wavegen.ir.divided import divisor_of
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.program import PART, PARTS, Workspace
from wavegen.ir.rewrite import has_effect
from wavegen.ir.source import Choice, Parameter, Schedule, Signature, TensorSignature, Traced

from .launch import Launch
from .merging import Sharer, merged_type
from .split import Split

_FEW_PARTS, _MOST_PARTS_A_STEP = 8, 32
# What a workgroup reads in a step. A thread then has 8 parts of 8 neighbours, and adds them up without another's help.
_MERGED_ELEMENTS, _MERGING_WAVES = 8192, 4
_MERGED_ROW = 128  # elements along a dim: whole lines of the cache
_SPREAD_ROW = 32  # the same along a dim that was held whole: one line
_VECTOR = 4  # elements in 16 bytes


def in_workspace(split: Split, signature: Signature, schedule: Schedule, count: int) -> Launch:
    """The launch whose number the signature holds."""
    if split.held:
        raise ScheduleError(
            f"workspace=True cannot be met: {split.dim} is held whole, which takes a cluster; loop over it, with"
            f" @wg.iterate({split.dim})"
        )
    merges, number = [node for node in split.shared if node.results], signature.launch
    spaces = {
        value: _workspace(f"workspace.{order}.{place}", value.tile, split.traced, signature)
        for order, node in enumerate(merges)
        for place, value in enumerate(node.results)
    }
    builder = _Launcher(split, count, merges[:number], spaces, Tile(signature.index_dtype))
    traced = replace(split.traced, graph=builder.run(split.traced.graph))
    accesses = {node[TENSOR]: node.op for node in traced.graph.walk() if TENSOR in node}
    used = {space.name: space for space in spaces.values() if space.name in accesses}
    tensors = {
        name: Parameter(name, "memory", (PART if accesses[name] == "write" else PARTS, *space.dims), space.dtype)
        for name, space in used.items()
    }
    written = {node[TENSOR] for node in traced.graph.walk() if node.op == "write"}
    traced = replace(traced, tensors=traced.tensors | tensors, written=frozenset(written))
    described = tuple((name, _signature_of(space, split.traced, signature)) for name, space in used.items())
    signature = replace(signature, tensors=(*signature.tensors, *described))
    schedule = replace(schedule, splits=1)
    if number:
        states = [value.tile for node in merges[:number] for value in node.results]
        if dim := _row_to_spread(traced, signature):
            traced = replace(
                traced, grid=(*traced.grid, dim), whole=tuple(each for each in traced.whole if each != dim)
            )
            signature = replace(signature, sizes=tuple(each for each in signature.sizes if each[0] != dim))
            schedule = replace(schedule, grid=(*schedule.grid, (dim, _SPREAD_ROW)))
        schedule = _merging_schedule(traced, signature, schedule, states, count, is_spread=dim is not None)
        traced, signature = replace(traced, loops=(*traced.loops, PARTS)), replace(signature, choice=Choice())
    if builder.is_shared:
        # As a rule, workgroups of one part load the same operands, and so run together. But what each step reads again
        # stays in the L2 cache only if few tiles run at once, with all their parts.
        is_last = not number and bool(split.repeated_reads)
        grid = (*schedule.grid, (PART, 1)) if is_last else ((PART, 1), *schedule.grid)
        traced = replace(traced, grid=tuple(dim for dim, _ in grid), units=traced.units | {PART})
        schedule = replace(schedule, grid=grid)
    return Launch(traced, signature, schedule, count, len(merges) + 1, tuple(spaces.values()))


def _contiguous_dims(traced: Traced, signature: Signature) -> dict[str, str]:
    """Of each tensor that has one, the written ones first."""
    tensors = sorted(signature.tensors, key=lambda each: each[0] not in traced.written)
    return {
        name: traced.tensors[name].dims[each.unit_axis]
        for name, each in tensors
        if each.unit_axis is not None and each.packed_axis is None
    }


def _axes(tile: Tile, traced: Traced, signature: Signature) -> list[str]:
    """A workspace lies as the kernel's results do."""
    inner = next((dim for dim in _contiguous_dims(traced, signature).values() if dim in tile.dims), None)
    return [*(dim for dim in traced.grid if dim in traced.units), *sorted(tile.dims, key=lambda dim: dim == inner)]


def _workspace(name: str, tile: Tile, traced: Traced, signature: Signature) -> Workspace:
    return Workspace(name, merged_type(tile).dtype, tuple(map(traced.root, _axes(tile, traced, signature))))


def _signature_of(space: Workspace, traced: Traced, signature: Signature) -> TensorSignature:
    """Its rows are whole vectors if a tensor's rows along the same dim show that."""
    sizes, tensors, inner = dict(signature.sizes), dict(signature.tensors), (None, *space.dims)[-1]
    multiples = [
        tensors[name].vector_bytes // dtype.bytes
        for name, dim in _contiguous_dims(traced, signature).items()
        if dim == inner and (dtype := traced.tensors[name].dtype)
    ]
    is_even = any(size and size % _VECTOR == 0 for size in (*multiples, sizes.get(inner or "")))
    is_even &= all(sizes.get(dim, 1) for dim in space.dims)
    return TensorSignature(len(space.dims), aligned=is_even, vector_bytes=16 * is_even, wide=True)


def _only_merges(traced: Traced) -> bool:
    """Whether nothing in a launch asks for the tiles of the first."""
    nodes = list(traced.graph.walk())
    has_groups = any(divisor_of(dim) > 1 for node in nodes for value in node.results for dim in value.dims)
    return not (has_groups or traced.steps or any(node.op == "mma" or PART_COUNT in node for node in nodes))


def _row_to_spread(traced: Traced, signature: Signature) -> str | None:
    """A long whole dim that can become the grid of a merge that has none, since each position goes by itself."""
    nodes = list(traced.graph.walk())
    size, dim = max(((size, dim) for dim, size in signature.sizes), default=(0, ""))
    if size * _MOST_PARTS_A_STEP <= _MERGED_ELEMENTS or set(traced.grid) - traced.units or not _only_merges(traced):
        return None
    storage = {name: each.same_as or name for name, each in signature.tensors}
    accesses = Counter(storage[node[TENSOR]] for node in nodes if TENSOR in node)

    def goes_by_itself(node: Node) -> bool:
        if has_effect(node) and not node.blocks:
            places = (index[DIM] for place in node.inputs[1:] if (index := place.made_by("index")))
            return node.op == "write" and dim in places and accesses[storage[node[TENSOR]]] == 1
        is_elementwise = node.op in (*POINTWISE, "read", "index", "size") or node.get(DIM) == PARTS
        return is_elementwise or not any(dim in value.dims for value in (*node.inputs, *node.results))

    is_renamed = dim in (*traced.twins, *traced.twins.values())
    return dim if not is_renamed and all(map(goes_by_itself, nodes)) else None


def _merging_schedule(
    traced: Traced, signature: Signature, asked: Schedule, states: list[Tile], count: int, *, is_spread: bool
) -> Schedule:
    """A merge waits for memory, so it gets small tiles, which keep many multiprocessors at it."""
    tiles = dict.fromkeys(asked.open_dims, 1) | asked.tiles | dict(signature.choice.tiles)
    tiles[PARTS] = min(1 << (count - 1).bit_length(), _FEW_PARTS if count <= 2 * _FEW_PARTS else _MOST_PARTS_A_STEP)
    if is_spread:  # there are about as many parts as multiprocessors, or more
        tiles[PARTS] = _MERGED_ELEMENTS // _SPREAD_ROW
    options: dict[str, Any] = {name: False for name, value in vars(asked).items() if value is False}
    if _only_merges(traced):
        sizes = {traced.root(dim): max(size, 1) for dim, size in signature.sizes}

        def elements(tile: Tile, extents: Mapping[str, int]) -> int:
            return math.prod(extents.get(traced.root(dim), 1) for dim in tile.dims)

        largest = max(states, key=lambda tile: elements(tile, sizes | tiles))
        room = _MERGED_ELEMENTS // tiles[PARTS] // elements(largest, sizes)
        for dim in reversed(_axes(largest, traced, signature)):
            if dim in traced.grid and dim not in traced.units:
                tiles[dim] = max(min(tiles[dim], _MERGED_ROW, 1 << max(room, 1).bit_length() - 1), 2)
                room //= tiles[dim]
        if sum(node.op == "iterate" for node in traced.graph.walk()) == 1:  # as a rule it has one step
            options |= {"stages": 1, "waves": _MERGING_WAVES if room == 1 else None}
    return replace(Schedule(asked.grid, (*asked.loop, (PARTS, None))).retiled(tiles), **options)


class _Launcher(Sharer):
    def __init__(
        self, split: Split, count: int, merged: list[Node], spaces: dict[Value, Workspace], index_type: Tile
    ) -> None:
        super().__init__(split, count)
        self.merged, self.spaces, self.index_type = merged, spaces, index_type
        self.is_shared = not (merged and split.ends_in_one and merged[-1] is [*split.shared][-1])
        self.writes_once = self.is_shared

    def _index(self, dim: str) -> Value:
        dims = () if dim == PART or dim in self.split.traced.units else (dim,)
        return self.builder.emit("index", [], replace(self.index_type, dims=dims), dim=dim)

    def is_first(self) -> Value:
        return self.builder.apply("eq", self._index(PART), 0)

    def _coordinates(self, part: str, state: Value) -> list[Value]:
        """Twins have the same root, so each axis takes the first dim that is left."""
        dims, root = [*self.split.traced.units, *state.dims], self.split.traced.root
        axes = [dims.pop(list(map(root, dims)).index(axis)) for axis in self.spaces[state].dims]
        return list(map(self._index, (part, *axes)))

    def emit_body(self, body: Block) -> None:
        start = body.nodes.index(self.merged[-1]) + 1 if self.merged else 0
        for node in body.nodes[:start]:
            if node in self.merged:
                self._merge(node)
            elif not any(has_effect(inner) and inner.op != "where" for inner in node.walk()):
                self.visit(node)
        for node in body.nodes[start:]:
            if node not in self.split.shared:
                self.visit(node)
                continue
            for state, value in zip(node.results, self.part_of(node)):
                inputs = [self.widened(value), *self._coordinates(PART, state)]
                self.builder.node("write", inputs, tensor=self.spaces[state].name)
            if node.results:
                return

    def _merge(self, node: Node) -> None:
        builder, folds = self.builder, self.split.shared[node]
        builder.location = node.location
        types = [merged_type(value.tile) for value in node.results]
        initial = [
            builder.constant(0, type) if fold.kind == "add" else self.widened(self[first])
            for fold, type, first in zip(folds, types, node.inputs)
        ]

        def others(place: int) -> list[Value]:
            state = node.results[place]
            type = Tile(types[place].dtype, tuple(sorted((PARTS, *state.dims))))
            return [builder.emit("read", self._coordinates(PARTS, state), type, tensor=self.spaces[state].name)]

        with builder.inside(types) as block:
            block.results = self.merge(folds, block.arguments, others)
        self.bind_merged(node, builder.node("iterate", initial, types, [block], dim=PARTS).results)
