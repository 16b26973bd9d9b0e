"""Takes a loop out of the `when` around it, so that what comes before it and what comes after can be parted."""

from __future__ import annotations

from dataclasses import replace

from wavegen.ir import Node, Value
from wavegen.ir.rewrite import Rewriter, has_effect
from wavegen.ir.source import Traced


def with_loop_at_top(traced: Traced) -> Traced:
    nodes = traced.graph.body.nodes
    if any(node.op == "iterate" for node in nodes) or not (when := next(filter(_can_open, nodes), None)):
        return traced
    return with_loop_at_top(replace(traced, graph=_Opener(when).run(traced.graph)))


def _can_open(when: Node) -> bool:
    """A scalar condition masks nothing, and reads are safe anywhere. So only loops and effects need it."""
    if when.op != "when" or any(term.dims for term in when.inputs):
        return False
    inside = list(when.walk())
    return any(node.op == "iterate" for node in inside) and not any(has_effect(x) and x.results for x in inside)


class _Opener(Rewriter):
    def __init__(self, when: Node) -> None:
        super().__init__()
        self.when = when

    def on_when(self, when: Node) -> list[Value]:
        if when is not self.when:
            return self.default(when)
        builder, terms = self.builder, self.all(when.inputs)
        for node in when.blocks[0].nodes:
            if has_effect(node):
                with builder.inside() as block:
                    self.visit(node)
                builder.node("when", terms, [], [block])
                continue
            self.visit(node)
            if node.op == "when":
                builder.block.nodes[-1].inputs += terms
            elif node.op == "iterate":
                step = builder.block.nodes[-1].blocks[0].nodes
                if not any(inner.op == "where" for inner in step):
                    step.insert(0, Node("where", [], location=node.location))
                next(inner for inner in step if inner.op == "where").inputs += terms
        return []
