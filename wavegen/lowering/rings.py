"""Rings as pairs of mbarriers: `full` counts a stage's bytes in, and `empty` counts its readers out."""

from __future__ import annotations

from collections import Counter

from wavegen.ir import Graph, Node, Value
from wavegen.layout.buffer import Ring
from wavegen.targets.instructions import (
    MbarrierArrive,
    MbarrierExpect,
    MbarrierInit,
    MbarrierInitFence,
    MbarrierWait,
    ProxyFence,
    WaveSync,
)

from .allocation import MBARRIER_BYTES
from .machine import MachineBuilder

Cursor = tuple[str, Ring]  # an op, and the ring that it walks


def cursors_in(node: Node) -> list[Cursor]:
    return list(
        dict.fromkeys(
            (inner.op, inner.attrs["ring"]) for inner in node.walk() if inner.op in ("acquire", "wait", "release")
        )
    )


class Rings:
    """A cursor counts visited stages modulo two laps, which gives both the stage and its barrier's parity."""

    def __init__(self, machine: MachineBuilder, graph: Graph) -> None:
        self.machine = machine
        self.bytes: Counter[Ring] = Counter()
        self.cluster: dict[Ring, int] = {}
        self.read_by_lanes: set[Ring] = set()  # and not by asynchronous MMAs alone
        loaded = {node.attrs["buffer"] for node in graph.walk() if node.op == "load"}
        for fill in (node for node in graph.walk() if node.op == "fill"):
            ring = fill.attrs["ring"]
            self.read_by_lanes.update([ring] if fill.attrs["buffer"] in loaded else [])
            self.bytes[ring] += fill.attrs["buffer"].tile_bytes
            self.cluster[ring] = max(self.cluster.get(ring, 1), fill.attrs["shared_by"])
        self.cursors = {cursor: machine.constant(0) for node in graph.body.nodes for cursor in cursors_in(node)}

    def full(self, ring: Ring, stage: Value | int) -> Value:
        return self.machine.mad(stage, MBARRIER_BYTES, self.machine.start_of(ring))

    def _empty(self, ring: Ring, stage: Value | int) -> Value:
        return self.machine.mad(stage, MBARRIER_BYTES, self.machine.start_of(ring) + ring.stages * MBARRIER_BYTES)

    def initialise(self) -> None:
        for ring, cluster in self.cluster.items():
            for stage in range(ring.stages):
                self.machine.instruction(MbarrierInit(1), [self.full(ring, stage)])
                self.machine.instruction(MbarrierInit(self.machine.job.waves * cluster), [self._empty(ring, stage)])
        self.machine.instruction(MbarrierInitFence())

    def _advance(self, node: Node, step: Value | int = 1) -> tuple[Value, Value]:
        """The stage and the lap's parity at the node's cursor, which then moves on."""
        machine, ring = self.machine, node.attrs["ring"]
        count = self.cursors[node.op, ring]
        following = machine.add(count, step)
        if ring.stages & (ring.stages - 1) == 0:
            self.cursors[node.op, ring] = machine.apply("and", following, 2 * ring.stages - 1)
            return machine.apply("urem", count, ring.stages), machine.apply("udiv", count, ring.stages)
        self.cursors[node.op, ring] = machine.select(machine.apply("eq", following, 2 * ring.stages), 0, following)
        lap = machine.cast(machine.apply("le", ring.stages, count), count.dtype)
        return machine.mad(lap, -ring.stages, count), lap

    def acquire(self, node: Node) -> Value:
        ring, (stage, lap) = node.attrs["ring"], self._advance(node)
        # On the first lap this waits for the phase before the first, which counts as complete.
        self.machine.instruction(MbarrierWait(), [self._empty(ring, stage), self.machine.apply("xor", lap, 1)])
        self.machine.instruction(MbarrierExpect(self.bytes[ring]), [self.full(ring, stage)])
        return stage

    def wait(self, node: Node) -> Value:
        stage, lap = self._advance(node)
        self.machine.instruction(MbarrierWait(), [self.full(node.attrs["ring"], stage), lap])
        return stage

    def release(self, node: Node, predicate: Value) -> None:
        ring, (stage, _) = (
            node.attrs["ring"],
            self._advance(node, self.machine.cast(predicate, self.machine.thread.dtype)),
        )
        if ring in self.read_by_lanes:
            # The arrival alone does not keep TMA's next write behind loads that are still under way.
            self.machine.instruction(ProxyFence())
            self.machine.instruction(WaveSync())
        self.machine.instruction(MbarrierArrive(self.cluster[ring]), [self._empty(ring, stage), predicate])
