"""A sum that only the loop's end looks at stays in parts, one for each lane and wave, until then."""

from __future__ import annotations

from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import carried_values, initial_values
from wavegen.ir.attributes import DIM, KIND
from wavegen.ir.folding import identity
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.conversion import partial_layout
from wavegen.layout.layout import Layout, layout_of


def keep_sums_per_lane(graph: Graph, job: Job) -> Graph:
    return _LaneSums(graph).run(graph) if job.allows("lane_sums") else graph


class _LaneSums(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.users = graph.users()
        self.partial: dict[Node, Layout] = {}

    def _chain(self, loop: Node, own: set[Node], value: Value, initial: Value, result: Value) -> list[Node]:
        """The nodes from a carried value to its next: factors, then the reduction that takes it as `init`."""
        chain = []
        while len(self.users[value]) == 1 and (node := self.users[value][0]) in own:
            chain.append(node)
            if node.op == "reduce" and node.inputs[1:] == [value]:
                kind, source = node[KIND], layout_of(node.inputs[0].tile)
                legal = (kind == "add" or len(chain) == 1) and initial.constant == identity(kind, value.dtype)
                closes = node.result is result and self.users[node.result] == [loop]
                spread = any(digit.owner != "register" for digit in source[node[DIM]])
                return chain if legal and closes and spread else []
            if node.op != "mul" or node.result.type != value.type:
                break
            value = node.result
        return []

    def on_for(self, node: Node) -> list[Value]:
        builder, (start, stop, step, *initial) = self.builder, self.all(node.inputs)
        reductions, own = {}, set(node.blocks[0].nodes)
        states = zip(initial, carried_values(node), initial_values(node), node.blocks[0].results)
        for place, (value, *state) in enumerate(states):
            if chain := self._chain(node, own, *state):
                reductions[place] = last = chain[-1]
                layout = partial_layout(layout_of(last.inputs[0].tile), last[DIM], ("lane", "wave"))
                self.partial.update(dict.fromkeys(chain, layout))
                initial[place] = builder.constant(value.constant, layout.tile(value.dtype))
                self.decisions.lane_sums = True
        results = list(
            builder.loop(start, stop, step, initial, lambda *state: self.inline(node.blocks[0], state), **node.attrs)
        )
        for place, last in reductions.items():
            builder.location = last.location
            results[place] = builder.emit("reduce", [results[place]], last.result.type, **last.attrs)
        return results

    def default(self, node: Node) -> list[Value]:
        if node not in self.partial:
            return super().default(node)
        return [
            self.builder.emit(node.op, self.all(node.inputs), self.partial[node].tile(node.result.dtype), **node.attrs)
        ]
