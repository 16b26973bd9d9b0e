"""Masks run only in tiles at an edge.

A branch around each mask, and not a second copy of the loop, keeps the code small and the pipeline full: all waves
take it alike, and an interior step pays one comparison.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from wavegen.ir import Graph, Node, Value, i32, i64
from wavegen.ir.attributes import FILL
from wavegen.ir.opcodes import ARITHMETIC
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

_WORTH_A_BRANCH = 8  # elements for each thread; fewer selects cost about as much as the branch around them
_CONDITIONS = "and", "or", "xor", "lt", "le", "eq", "ne", "before"
_MOST_RECOMPUTED = 256  # ops of a condition. Each mask has a copy, so the code would otherwise grow as their product


def branch_around_masks(graph: Graph, job: Job) -> Graph:
    return _Brancher(graph, job).run(graph)


def is_worth_a_branch(value: Value, job: Job) -> bool:
    return math.prod(value.tile.extents) >= _WORTH_A_BRANCH * job.waves * job.target.lanes


def _whole_tile_of_integers(value: Value) -> Node | None:
    """The op behind one such as `index(M) - index(N)`, which takes as many registers as the tile that it masks."""
    node = value.made_by(*ARITHMETIC, "cast")
    is_integer = node and all(x.dtype in (i32, i64) for x in (value, *node.inputs))
    return node if is_integer and len(value.dims) > 1 else None


class _Brancher(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.users = job, graph.users()
        self.blocks = {node: block for parent in graph.walk() for block in parent.blocks for node in block.nodes}
        self.places = {node: place for place, node in enumerate(graph.walk()) if node.op == "mask"}
        self.ready: dict[tuple[object, ...], set[Node]] = defaultdict(set)  # masks whose value is there, by `_kind`

    def _kind(self, mask: Node) -> tuple[object, ...]:
        return self.blocks.get(mask), *mask.inputs[1:]

    def bind(self, values: Sequence[Value], images: Sequence[Value]) -> None:
        super().bind(values, images)
        for value in values:
            for user in self.users[value]:
                if user.op == "mask" and user.inputs[0] is value:
                    self.ready[self._kind(user)].add(user)

    def _recomputed(self, valid: Value, allowance: Iterator[int]) -> Value:
        """A private copy of the comparisons. Pinned bounds keep LLVM from lifting them out, to hold registers."""
        builder = self.builder
        node = valid.made_by(*_CONDITIONS) if valid.dtype.kind == "bool" else _whole_tile_of_integers(valid)
        if node is None or next(allowance, None) is None:
            return valid
        inputs = list(node.inputs)
        if node.op != "before":
            inputs = list(map(partial(self._recomputed, allowance=allowance), inputs))
        spans = node.op == "before" or (valid.dtype.kind == "int" and len(inputs[0].dims) == 1)
        spans |= inputs[0].made_by("pin") is not None
        if spans and not self.job.target.serial:
            inputs[:1] = builder.node("pin", inputs[:1], [inputs[0].type]).results
        return builder.node(node.op, inputs, [valid.type], **node.attrs).result

    def _at_edge(self, valid: Value, edge: Value, masks: list[Node]) -> Value:
        """A mask tile that is loaded under this very edge, for these masks alone, is loaded where it is used."""
        loading = valid.made_by("if")
        beside = loading and self.blocks.get(loading) is self.blocks.get(masks[0])
        if loading and beside and loading.inputs == [edge] and set(self.users[valid]) <= set(masks):
            return self.inline(loading.blocks[0])[0]
        copy = self._recomputed(self[valid], iter(range(_MOST_RECOMPUTED)))
        self.builder.block.nodes.sort(key=lambda node: node.op != "pin")  # or comparisons would be held across one
        return copy

    def on_if(self, node: Node) -> list[Value]:
        """A mask tile that an inner loop uses is held as integers. A thread has too few predicates for it."""
        builder, results = self.builder, self.default(node)
        for place, (old, new) in enumerate(zip(node.results, results.copy())):
            masks = (user for user in self.users[old] if user.op == "mask" and user.inputs[0] is not old)
            if not self.job.target.serial and len(old.dims) > 1 and any(self._is_deeper(x, node) for x in masks):
                held = builder.node("pin", [builder.cast(new, i32)], [new.type.of(i32)]).result
                results = [*results[:place], builder.apply("ne", held, 0), *results[place + 1 :]]
        return results

    def _is_deeper(self, mask: Node, branch: Node) -> bool:
        block = self.blocks.get(branch)
        return block is not None and any(mask in loop.walk() for loop in block.nodes if loop.op == "for")

    def on_mask(self, node: Node) -> Value:
        if node.result in self.images:
            return self[node.result]
        # Later masks under the same conditions share the branch, if what they mask is there already.
        waiting = (mask for mask in self.ready.pop(self._kind(node)) if mask.result not in self.images)
        masks = sorted(waiting, key=self.places.__getitem__)
        job, values = self.job, self.all(mask.inputs[0] for mask in masks)
        small = not is_worth_a_branch(node.result, job)

        def selected(valid: Value) -> list[Value]:
            return [self.builder.select(valid, value, mask[FILL]) for value, mask in zip(values, masks)]

        def at_edge(valid: Value, edge: Value) -> list[Value]:
            return selected(self._at_edge(valid, edge, masks))

        for valid, edge in zip(node.inputs[1::2], node.inputs[2::2]):
            if small or edge.constant is not None or not job.allows("interior"):
                values = selected(self[valid])
            else:
                self.decisions.interior = True
                values = self.builder.branch(self[edge], partial(at_edge, valid, edge), values.copy)
        self.bind([mask.result for mask in masks], values)
        return self[node.result]
