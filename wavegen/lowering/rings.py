"""Rings as pairs of mbarriers: `full` counts a stage's bytes in, and `empty` counts its readers out.

A stage with rows to clear takes a detour. Its bytes count at the ring's `landing` barrier, for which the producer waits
itself, to store the zeros and then arrive at `full`. The consumers see no difference.

Gathered rows are copied by all of the producer's waves. Each of their lanes arrives at `full` once its copies have
landed. Everything else is left to the first wave, which *leads*.

A stage may also hold a few words that the producer *posts* by ordinary stores.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from wavegen.ir import Graph, Node, Value, i32
from wavegen.ir.attributes import ROWS, SHARED_BY
from wavegen.layout.buffer import BUFFER, BUFFERS, RING, Ring
from wavegen.schedule.gpu.pressure import producer_waves
from wavegen.targets.instructions import (
    CopyArrive,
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
from .shared import zero_rows

Cursor = tuple[str, Ring]  # an op, and the ring that it walks
_WITH_CURSORS = ("acquire", "clear", "wait", "release")


def cursors_in(node: Node) -> list[Cursor]:
    return list(dict.fromkeys((inner.op, inner[RING]) for inner in node.walk() if inner.op in _WITH_CURSORS))


class Rings:
    """A cursor counts visited stages modulo two laps, which gives both the stage and its barrier's parity."""

    def __init__(self, machine: MachineBuilder, graph: Graph) -> None:
        self.machine = machine
        self.bytes: Counter[Ring] = Counter()
        self.cluster: dict[Ring, int] = {}
        self.read_by_lanes: set[Ring] = set()  # and not by asynchronous MMAs alone
        self.counting: dict[Ring, Value] = {}  # the barrier for the bytes of the stage that was acquired last
        loaded = {node[BUFFER] for node in graph.walk() if node.op == "load"}
        for fill in (node for node in graph.walk() if node.op == "fill"):
            ring, buffer = fill[RING], fill[BUFFER]
            self.bytes[ring] += buffer.tile_bytes // buffer.rows * fill.get(ROWS, buffer.rows)
            self.cluster[ring] = max(self.cluster.get(ring, 1), fill[SHARED_BY])
        self.copied = {node[RING]: None for node in graph.walk() if node.op == "copy_arrive"}
        self.posted = {node[RING]: None for node in graph.walk() if node.op == "post"}
        for ring in (*self.copied, *self.posted):
            self.cluster.setdefault(ring, 1)
        self.read_by_lanes.update(node[RING] for node in graph.walk() if RING in node and node.get(BUFFER) in loaded)
        self.workers = producer_waves(machine.job) if self.copied else 1  # of the producer's waves
        self.cursors = {cursor: machine.constant(0) for node in graph.body.nodes for cursor in cursors_in(node)}

    def _full(self, ring: Ring, stage: Value | int) -> Value:
        return self.machine.mad(stage, MBARRIER_BYTES, self.machine.start_of(ring))

    def _empty(self, ring: Ring, stage: Value | int) -> Value:
        return self.machine.mad(stage, MBARRIER_BYTES, self.machine.start_of(ring) + ring.stages * MBARRIER_BYTES)

    def _landing(self, ring: Ring) -> Value:
        return self._empty(ring, ring.stages)

    def lead(self, work: Callable[[], None]) -> None:
        machine = self.machine
        machine.branch(machine.apply("eq", machine.wave, 0) if self.workers > 1 else machine.all([]), work)

    def initialise(self) -> None:
        for ring, cluster in self.cluster.items():
            arrivals = int(self.bytes[ring] > 0 or ring in self.posted)
            arrivals += (ring in self.copied) * self.workers * self.machine.job.target.lanes
            for stage in range(ring.stages):
                self.machine.instruction(MbarrierInit(arrivals), [self._full(ring, stage)])
                self.machine.instruction(MbarrierInit(self.machine.job.waves * cluster), [self._empty(ring, stage)])
            if ("clear", ring) in self.cursors:
                self.machine.instruction(MbarrierInit(1), [self._landing(ring)])
        self.machine.instruction(MbarrierInitFence())

    def _advance(self, node: Node, step: Value | int = 1) -> tuple[Value, Value]:
        """The stage and the lap's parity at the node's cursor, which then moves on."""
        machine, ring = self.machine, node[RING]
        count = self.cursors[node.op, ring]
        following = machine.add(count, step)
        if ring.stages & (ring.stages - 1) == 0:
            self.cursors[node.op, ring] = machine.apply("and", following, 2 * ring.stages - 1)
            return machine.apply("urem", count, ring.stages), machine.apply("udiv", count, ring.stages)
        self.cursors[node.op, ring] = machine.select(machine.apply("eq", following, 2 * ring.stages), 0, following)
        lap = machine.cast(machine.apply("le", ring.stages, count), count.dtype)
        return machine.mad(lap, -ring.stages, count), lap

    def acquire(self, node: Node, edge: Value | None = None) -> Value:
        ring, (stage, lap) = node[RING], self._advance(node)

        def wait() -> None:
            # On the first lap this waits for the phase before the first, which counts as complete.
            self.machine.instruction(MbarrierWait(), [self._empty(ring, stage), self.machine.apply("xor", lap, 1)])

        def expect() -> None:
            self.machine.instruction(MbarrierExpect(self.bytes[ring]), [self.counting[ring]])

        if ring in self.copied:
            wait()
        else:
            self.lead(wait)
        if ring.fenced_by_producer:
            self.machine.instruction(ProxyFence())
        full = self._full(ring, stage)
        self.counting[ring] = self.machine.select(edge, self._landing(ring), full) if edge else full
        if self.bytes[ring]:
            self.lead(expect)
        return stage

    def _word(self, node: Node, stage: Value, number: int) -> tuple[Value, dict[str, int]]:
        place = {"shift": self.machine.start_of(node[BUFFER]) + number * i32.bytes, "align": i32.bytes}
        return self.machine.mul(stage, node[BUFFER].stage_bytes), place

    def post(self, node: Node, stage: Value, *words: Value) -> list[Value]:
        machine = self.machine

        def store() -> None:
            for number, word in enumerate(words):
                offset, place = self._word(node, stage, number)
                machine.node("store_shared", [word, offset, machine.apply("eq", machine.lane, 0)], **place)
            machine.instruction(WaveSync())
            machine.instruction(MbarrierArrive(), [self._full(node[RING], stage), machine.all([])])

        self.lead(store)
        return list(words)

    def fetch(self, node: Node, stage: Value) -> list[Value]:
        machine, places = self.machine, (self._word(node, stage, number) for number in range(len(node.results)))
        words = [machine.emit("load_shared", [offset], stage.type, **place) for offset, place in places]
        machine.instruction(WaveSync())
        return [machine.emit("uniform", [word], word.type) for word in words]

    def arrive_after_copies(self, node: Node, stage: Value) -> None:
        self.machine.instruction(CopyArrive(), [self._full(node[RING], stage)])

    def clear(self, node: Node, inputs: Sequence[Value]) -> None:
        """Its cursor is the parity of the landing barrier."""
        (stage, edge, *limits), machine, ring = inputs, self.machine, node[RING]
        parity = self.cursors["clear", ring]

        def detour() -> None:
            machine.instruction(MbarrierWait(), [self._landing(ring), parity])
            for buffer, first, stop in zip(node[BUFFERS], limits[::2], limits[1::2]):
                assert buffer
                zero_rows(machine, buffer, stage, machine.constant(0), first)
                zero_rows(machine, buffer, stage, stop, machine.constant(buffer.rows))
            machine.instruction(ProxyFence())
            machine.instruction(WaveSync())
            machine.instruction(MbarrierArrive(), [self._full(ring, stage), machine.all([])])

        machine.branch(edge, lambda: self.lead(detour))
        self.cursors["clear", ring] = machine.apply("xor", parity, machine.cast(edge, parity.dtype))

    def wait(self, node: Node) -> Value:
        stage, lap = self._advance(node)
        self.machine.instruction(MbarrierWait(), [self._full(node[RING], stage), lap])
        if node[RING] in self.copied:  # unlike TMA, copies write as ordinary stores do
            self.machine.instruction(ProxyFence())
        return stage

    def release(self, node: Node, predicate: Value) -> None:
        ring, (stage, _) = (
            node[RING],
            self._advance(node, self.machine.cast(predicate, self.machine.thread.dtype)),
        )
        if ring in self.read_by_lanes:
            if not ring.fenced_by_producer:  # the arrival alone lets TMA's next write overtake loads under way
                self.machine.instruction(ProxyFence())
            self.machine.instruction(WaveSync())
        self.machine.instruction(MbarrierArrive(self.cluster[ring]), [self._empty(ring, stage), predicate])
