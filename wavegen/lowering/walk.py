"""The walk over an expanded graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from wavegen.expansion.fragments import PICKS
from wavegen.expansion.memory import SPOTS
from wavegen.ir import Block, Graph, Interface, Node, Program, ScalarSlot, Value
from wavegen.ir.attributes import DIM, NAME, PENDING
from wavegen.ir.program import DRAWS
from wavegen.ir.rewrite import Walker
from wavegen.job import Job
from wavegen.layout.buffer import BUFFER, RING
from wavegen.schedule.gpu.pressure import WARPGROUP, producer_waves, register_split
from wavegen.targets import instructions as hardware

from . import shared, tensors, tma
from .differences import subtract_positions
from .machine import MachineBuilder
from .matrix import lower_mma
from .narrow import NarrowArithmetic
from .reduce import lower_reduce
from .rings import Rings, cursors_in

_CONSUMER_BARRIER = 1
_SHARING_BARRIER = 2
_FIRST_TURN_BARRIER = 3

# Ops that are one instruction, made from the node's attributes.
_INSTRUCTIONS = {
    "mma_fence": hardware.WgmmaFence,
    "mma_commit": hardware.WgmmaCommit,
    "pin": hardware.Pin,
    "copy_commit": hardware.CopyCommit,
    "copy_wait": hardware.CopyWait,
    "wave_sync": hardware.WaveSync,
    "proxy_fence": hardware.ProxyFence,
    "cluster_barrier": hardware.ClusterSync,
}


def lower_to_machine(graph: Graph, job: Job) -> Program:
    lowerer = _Lowerer(graph, job)
    lowered, machine, decisions = lowerer.run(graph, "machine"), lowerer.builder, graph.decisions
    waves = job.waves + (producer_waves(job) if decisions.producer else 0)
    interface = Interface(
        tuple(machine.tensors),
        tuple(machine.scalars),
        tuple(machine.maps),
        waves * job.target.lanes,
        decisions.shared_bytes,
        decisions.grid,
        decisions.cluster * decisions.splits,
        decisions.persistent,
    )
    return Program(lowered, interface)


class _Lowerer(Walker[Value]):
    builder: MachineBuilder

    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.graph, self.builder = job, graph, MachineBuilder(job, graph)
        self.rings, self.narrow = Rings(self.builder, graph), NarrowArithmetic(self.builder)

    def default(self, node: Node) -> Value | list[Value]:
        inputs, types = self.all(node.inputs), [result.type for result in node.results]
        if node.op in _INSTRUCTIONS:
            return self.builder.instruction(_INSTRUCTIONS[node.op](**node.attrs), inputs, types)
        if not types:
            return self.builder.node(node.op, inputs, **node.attrs).results
        return self.builder.emit(node.op, inputs, types[0], **node.attrs)

    def on_argument(self, node: Node) -> Value:
        return self.builder.scalar(ScalarSlot("value", node[NAME], node.result.dtype))

    def on_size(self, node: Node) -> Value:
        return self.builder.size(node[DIM])

    def on_lane(self, node: Node) -> Value:
        return self.builder.lane

    def on_wave(self, node: Node) -> Value:
        return self.builder.wave

    def on_cast(self, node: Node) -> Value | list[Value]:
        packs = self.job.target.packed_arithmetic
        return (packs and self.narrow.cast(self[node.inputs[0]], node.result.dtype)) or self.default(node)

    def on_sub(self, node: Node) -> Value | list[Value]:
        return subtract_positions(self.builder, *self.all(node.inputs)) or self.default(node)

    def on_gather(self, node: Node) -> Value:
        sources = self.all(node.inputs)
        return self.builder.build([self.builder.extract(sources[source], index) for source, index in node[PICKS]])

    def on_reduce(self, node: Node) -> Value:
        return lower_reduce(self.builder, node, self.all(node.inputs))

    def on_vote(self, node: Node) -> Value:
        machine = self.builder
        own = [element for vector in self.all(node.inputs) for element in machine.elements(vector)]
        return machine.emit("vote", [reduce(partial(machine.apply, "or"), own)], node.result.type)

    def on_mma(self, node: Node) -> list[Value]:
        return lower_mma(self.builder, node, self.all(node.inputs))

    # Memory.

    def on_read(self, node: Node) -> list[Value]:
        return tensors.lower_read(self.builder, node, self.all(node.inputs))

    def on_read_run(self, node: Node) -> list[Value]:
        return tensors.lower_read_run(self.builder, node, self.all(node.inputs))

    def on_write(self, node: Node) -> list[Value]:
        return tensors.lower_write(self.builder, node, self.all(node.inputs))

    def on_load(self, node: Node) -> Value:
        return shared.lower_load(self.builder, node, self.all(node.inputs))

    def on_store(self, node: Node) -> None:
        value, stage, *place = self.all(node.inputs)
        shared.store(self.builder, node[BUFFER], value, stage, place, node[SPOTS])

    def on_copy(self, node: Node) -> None:
        shared.lower_copy(self.builder, node, self.all(node.inputs))

    def on_fill(self, node: Node) -> None:
        self.rings.lead(
            lambda: tma.lower_fill(self.builder, node, self.all(node.inputs), self.rings.counting[node[RING]])
        )

    def on_staged_write(self, node: Node) -> None:
        tma.lower_staged_write(self.builder, node, self.all(node.inputs))

    # Synchronisation.

    def on_mma_wait(self, node: Node) -> list[Value]:
        types = [result.type for result in node.results]
        return self.builder.instruction(hardware.WgmmaWait(node[PENDING]), self.all(node.inputs), types)

    def on_acquire(self, node: Node) -> Value:
        return self.rings.acquire(node, *self.all(node.inputs))

    def on_clear(self, node: Node) -> None:
        self.rings.clear(node, self.all(node.inputs))

    def on_copy_arrive(self, node: Node) -> None:
        self.rings.arrive_after_copies(node, self[node.inputs[0]])

    def on_post(self, node: Node) -> list[Value]:
        return self.rings.post(node, *self.all(node.inputs))

    def on_fetch(self, node: Node) -> list[Value]:
        return self.rings.fetch(node, self[node.inputs[0]])

    def on_draw(self, node: Node) -> Value:
        machine, place = self.builder, {"tensor": self.builder.tensor(DRAWS), "shift": 0, "align": 4}
        inputs = [machine.constant(1), machine.constant(0), machine.apply("eq", machine.lane, 0)]
        return machine.emit(
            "uniform", [machine.emit("atomic", inputs, node.result.type, kind="add", **place)], node.result.type
        )

    def on_wait(self, node: Node) -> Value:
        return self.rings.wait(node)

    def on_release(self, node: Node) -> None:
        self.rings.release(node, self[node.inputs[0]])

    def on_barrier(self, node: Node) -> None:
        if self.graph.decisions.producer:
            self.builder.instruction(hardware.NamedBarrier(self.job.waves * self.job.target.lanes), [_CONSUMER_BARRIER])
        else:
            self.builder.node("barrier")

    def on_share(self, node: Node) -> Value:
        machine, place = self.builder, {"shift": self.builder.start_of(node[BUFFER]), "align": 4}
        meeting = hardware.NamedBarrier((self.job.waves + self.rings.workers) * self.job.target.lanes)
        if node.inputs:
            machine.node("store_shared", [self[node.inputs[0]], machine.constant(0)], **place)
        machine.instruction(meeting, [_SHARING_BARRIER])
        word = machine.emit("load_shared", [machine.constant(0)], node.result.type, **place)
        machine.instruction(meeting, [_SHARING_BARRIER])
        return machine.emit("uniform", [word], word.type)

    def _turn(self, *, wait: bool) -> None:
        """Each warpgroup waits at a barrier of its own, at which the one before it arrives."""
        machine = self.builder
        group = machine.apply("udiv", machine.wave, WARPGROUP)
        whose = group if wait else machine.apply("urem", machine.add(group, 1), self.job.waves // WARPGROUP)
        record = hardware.NamedBarrier(2 * WARPGROUP * self.job.target.lanes, wait)
        machine.instruction(record, [machine.add(whose, _FIRST_TURN_BARRIER)])

    def on_take_turn(self, node: Node) -> None:
        self._turn(wait=True)

    def on_pass_turn(self, node: Node) -> None:
        self._turn(wait=False)

    # Control. Loops and branches carry the cursors that they move, so these survive outer loops.

    def _threaded(self, node: Node, block: Block, *arguments: Value) -> list[Value]:
        cursors, count = cursors_in(node), len(block.arguments)
        self.rings.cursors.update(zip(cursors, arguments[count:]))
        return [*self.inline(block, arguments[:count]), *(self.rings.cursors[cursor] for cursor in cursors)]

    def _cursors(self, node: Node) -> list[Value]:
        return [self.rings.cursors[cursor] for cursor in cursors_in(node)]

    def _unthreaded(self, node: Node, results: Sequence[Value]) -> list[Value]:
        self.rings.cursors.update(zip(cursors_in(node), results[len(node.results) :]))
        return list(results[: len(node.results)])

    def on_for(self, node: Node) -> list[Value]:
        start, stop, step, *initial = self.all(node.inputs)
        body = partial(self._threaded, node, node.blocks[0])
        return self._unthreaded(node, self.builder.loop(start, stop, step, [*initial, *self._cursors(node)], body))

    def on_if(self, node: Node) -> list[Value]:
        then, otherwise = (partial(self._threaded, node, block, *self._cursors(node)) for block in node.blocks)
        return self._unthreaded(node, self.builder.branch(self[node.inputs[0]], then, otherwise))

    def emit_body(self, body: Block) -> None:
        if self.graph.decisions.producer:
            self.inline(body)
        else:
            self._consume(body)

    def _consume(self, block: Block) -> None:
        machine, decisions = self.builder, self.graph.decisions
        if decisions.turns:
            machine.branch(
                machine.apply("le", self.job.waves - WARPGROUP, machine.wave), lambda: self._turn(wait=False)
            )
        self.inline(block)
        if decisions.turns:  # the last turn passed on is still to be taken
            machine.branch(machine.apply("lt", machine.wave, WARPGROUP), lambda: self._turn(wait=True))
        if any(node.op == "staged_write" for node in block.walk()):
            machine.instruction(hardware.TmaStoreWait(0))

    def on_roles(self, node: Node) -> None:
        """The producer's waves come last. Unless there are rows to copy, only the first of them works."""
        machine, job, (producer, consumers) = self.builder, self.job, node.blocks
        is_worker, clustered = machine.apply("eq", machine.wave, job.waves), self.graph.decisions.cluster > 1

        def prepare() -> None:
            for inner in node.walk():
                if inner.op in ("fill", "staged_write"):
                    tma.tensor_map(machine, inner)
            for number in range(len(machine.maps)):
                machine.instruction(hardware.PrefetchMap(number))
            self.rings.initialise()

        def idle() -> None:
            for inner in producer.nodes:
                if inner.op == "cluster_barrier":
                    self.visit(inner)

        def produce() -> None:
            machine.wave = machine.sub(machine.wave, job.waves)
            self.inline(producer)
            if self.rings.copied:  # no thread may exit with copies under way
                machine.instruction(hardware.CopyCommit())
                machine.instruction(hardware.CopyWait(0))

        def play(is_producer: bool) -> None:
            if producer_waves(job) == WARPGROUP:
                few, many = register_split(self.graph, job)
                machine.instruction(hardware.SetRegisters(few if is_producer else many, more=not is_producer))
            if is_producer:
                machine.branch(is_worker if self.rings.workers == 1 else machine.all([]), produce, idle)
            else:
                # Afresh, or ptxas may spill it for being live where registers change hands.
                machine.identify_wave(*machine.instruction(hardware.Pin(), [machine.thread], [machine.thread.type]))
                self._consume(consumers)
            if clustered:  # a workgroup must outlive the other's arrivals at its barriers
                machine.instruction(hardware.ClusterSync())

        machine.branch(is_worker, prepare)
        if clustered:
            machine.instruction(hardware.ClusterSync())
        else:
            machine.node("barrier")
        machine.branch(machine.apply("le", job.waves, machine.wave), partial(play, True), partial(play, False))
