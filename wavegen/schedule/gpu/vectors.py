"""Lets the vectors that a step loads, such as a statistic of each column, travel in the ring of an MMA's operands.

A ring of their own costs each step a wait and a release, and a proxy fence between the loads and that release. An
operand's ring is released once its last MMA is done. If that MMA has needed the vectors, their loads are over by then.
So the fence is left to the producer, which has the time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from wavegen.ir import Block, Graph, Node, Value
from wavegen.layout.buffer import BUFFER, RING, Ring

from .dependences import is_asynchronous, left_registers

_PLAIN_OPS = {"acquire", "fill", "wait", "release"}


def join_vectors(graph: Graph) -> Graph:
    for loop in [node for node in graph.walk() if node.op == "for"]:
        if not any(node.op == "for" for node in loop.blocks[0].walk()):
            _Joiner(loop.blocks[0]).run()
    return graph


def _with_branches(block: Block) -> Iterator[Block]:
    return iter((block, *(child for node in block.walk() for child in node.blocks)))


class _Joiner:
    def __init__(self, body: Block) -> None:
        self.body, self.nodes = body, body.nodes
        self.rings: dict[Ring, list[Node]] = defaultdict(list)
        for node in body.walk():
            if RING in node:
                self.rings[node[RING]].append(node)
        self.loads = [node for node in body.walk() if node.op == "load"]
        self.places = {inner: place for place, node in enumerate(body.nodes) for inner in node.walk()}

    def run(self) -> None:
        plain = [ring for ring, nodes in self.rings.items() if {node.op for node in nodes} == _PLAIN_OPS]
        hosts = [ring for ring in plain if not self._loads(ring) and self._one(ring, "wait") in self.nodes]
        for ring in plain:
            loads = self._loads(ring)
            if loads and all(len(load.result.dims) == 1 for load in loads) and self._is_placed_outside(ring):
                first, last = self.places[self._one(ring, "wait")], max(map(self._needed_by, loads))
                for host in hosts:
                    if self.places[self._one(host, "wait")] < first and last < self.places[self._one(host, "release")]:
                        self._join(ring, host)
                        break

    def _one(self, ring: Ring, op: str) -> Node:
        return next(node for node in self.rings[ring] if node.op == op)

    def _fills(self, ring: Ring) -> list[Node]:
        return [node for node in self.rings[ring] if node.op == "fill"]

    def _loads(self, ring: Ring) -> list[Node]:
        buffers = {fill[BUFFER] for fill in self._fills(ring)}
        return [load for load in self.loads if load[BUFFER] in buffers]

    def _is_placed_outside(self, ring: Ring) -> bool:
        """Whether its coordinates are known outside any branch. It is then filled whether or not that is taken."""
        makers = (value.node for fill in self._fills(ring) for value in fill.inputs[1:] if value.node in self.places)
        return all(node in self.nodes for node in makers)

    def _needed_by(self, load: Node) -> int:
        """The place of the first MMA whose left operand is computed from a load, or else the step's end."""
        first = self.places[load]
        derived: set[Value] = set(self.nodes[first].results)
        for place, node in enumerate(self.nodes[first:], first):
            if is_asynchronous(node) and not derived.isdisjoint(left_registers(node)):
                return place
            if not derived.isdisjoint(node.uses()):
                derived.update(node.results)
        return len(self.nodes)

    def _join(self, ring: Ring, host: Ring) -> None:
        fills, own = self._fills(ring), set(self.rings[ring])
        for fill in fills:
            fill.inputs[0] = self._one(host, "acquire").result
        for load in self._loads(ring):
            load.inputs[0] = self._one(host, "wait").result
        place = self.places[self._one(ring, "wait")]
        for block in _with_branches(self.body):
            block.nodes = [node for node in block.nodes if node not in own]
        self.places |= dict.fromkeys(fills, place - 1)
        self.body.nodes = sorted([*self.body.nodes, *fills], key=self.places.__getitem__)
        self.rings[host] += fills
        for node in self.rings[host]:
            node.attrs[RING.name] = replace(host, fenced_by_producer=True)
