"""Masks run only in tiles at an edge.

A branch around each mask, and not a second copy of the loop, keeps the code small and the pipeline full: all waves
take it alike, and an interior step pays one comparison.
"""

from __future__ import annotations

from wavegen.ir import Graph, Node, Value
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.layout import layout_of

_WORTH_A_BRANCH = 8  # registers


def branch_around_masks(graph: Graph, job: Job) -> Graph:
    return _Brancher(job).run(graph)


class _Brancher(Rewriter):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def _recomputed(self, valid: Value) -> Value:
        """A private copy of the comparisons. Pinned bounds keep LLVM from lifting them out, to hold registers."""
        builder, node = self.builder, valid.made_by("and", "xor", "before")
        if node is None:
            return valid
        if node.op == "before" and not self.job.target.serial:
            inputs = builder.node("pin", node.inputs, [node.inputs[0].type]).results
        else:
            inputs = list(map(self._recomputed, node.inputs))
        return builder.node(node.op, inputs, [valid.type], **node.attrs).result

    def on_mask(self, node: Node) -> Value:
        builder, (value, valid, edge) = self.builder, self.all(node.inputs)
        small = layout_of(value.tile).registers < _WORTH_A_BRANCH
        if small or edge.constant is not None or not self.job.allows("interior"):
            return builder.select(valid, value, node.attrs["fill"])
        self.attrs["interior"] = True
        return builder.branch(
            edge, lambda: [builder.select(self._recomputed(valid), value, node.attrs["fill"])], lambda: [value]
        )[0]
