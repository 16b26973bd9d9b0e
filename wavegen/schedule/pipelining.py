"""Starts asynchronous MMAs early and waits for them late.

The *tails* of a loop are the MMAs whose results it only carries; the others are its *heads*.

- With no heads, a step's MMAs stay in flight while the next step's are started.
- With heads, the loop is rotated. A step starts its heads and then the tails of the step before, and does the
  elementwise work between the two while those tails run. Warpgroups may also take turns at starting MMAs, so that
  one's elementwise work falls under another's MMAs.

Every other MMA is waited for at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import carried_values, defined_in
from wavegen.ir.opcodes import PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

_MOVABLE = {*PURE, "reduce", "read", "mma_chain", "wait", "release"}


def pipeline_mmas(graph: Graph, job: Job) -> Graph:
    return _Pipeliner(graph, job).run(graph)


@dataclass(frozen=True)
class _Step:
    """A loop's body in the order in which a pipelined step runs it."""

    heads: list[Node]
    tails: list[Node]
    before: list[Node]  # what the heads need
    early: list[Node]  # runs under the tails
    late: list[Node]  # needs the tails' results, or their registers
    head_waits: list[Node]
    tail_waits: list[Node]


def _downstream(nodes: Iterable[Node], sources: Iterable[Value]) -> list[Node]:
    reached, found = set(sources), []
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.results)
            found.append(node)
    return found


def _dissect(loop: Node, users: dict[Value, list[Node]], job: Job) -> _Step | None:
    nodes, carried = loop.blocks[0].nodes, carried_values(loop)
    chains = [node for node in nodes if node.op == "mma_chain"]
    if any(node.op not in _MOVABLE for node in nodes) or not all(
        node.attrs["plan"].atom.asynchronous for node in chains
    ):
        return None
    if any(node.op == "read" and node.attrs["access"].tensor in job.written for node in nodes):
        return None
    tails = [node for node in chains if users[node.result] == [loop]]
    heads = [node for node in chains if node not in tails]
    waits = [node for node in nodes if node.op == "wait"]
    head_waits = [node for node in waits if all(user in heads for user in users[node.result])]
    tail_waits = [node for node in waits if all(user in tails for user in users[node.result])]
    if not tails or len(head_waits) + len(tail_waits) != len(waits) or job.stages < 2:
        return None

    work = [node for node in nodes if node.op not in ("wait", "release")]
    dependent = _downstream(work, [*carried, *(node.result for node in heads)])
    if any(node in dependent for node in heads):
        return None
    work = [node for node in work if node not in chains]
    results = loop.blocks[0].results
    late = set(_downstream(work, [carried[results.index(node.result)] for node in tails]))
    for node in reversed(work):
        if node.op in ("cast", "convert") and all(user in tails or user in late for user in users[node.result]):
            late.add(node)
    needed = {value for node in heads for value in node.inputs}
    for node in reversed(work):
        if node.result in needed:
            needed.update(node.inputs)
    before = [node for node in work if node.result in needed]
    early = [node for node in work if node not in late and node not in before]
    return _Step(heads, tails, before, early, [node for node in work if node in late], head_waits, tail_waits)


class _Pipeliner(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.users = job, graph.users()
        self.following = {
            node: block.nodes[place + 1 :]
            for block in (graph.body, *(block for node in graph.walk() for block in node.blocks))
            for place, node in enumerate(block.nodes)
            if node.op == "for"
        }
        self.moved: set[Node] = set()

    def _start(self, node: Node, *, in_flight: bool = False) -> Value:
        self.builder.location = node.location
        attrs = node.attrs | ({"in_flight": True} if in_flight else {})
        return self.builder.emit("mma_start", self.all(node.inputs), node.result.type, **attrs)

    def _wait(self, values: Sequence[Value], pending: int) -> list[Value]:
        return self.builder.node("mma_wait", values, [value.type for value in values], pending=pending).results

    def _release(self, waits: Iterable[Node], predicate: Value | None = None) -> None:
        for wait in waits:
            self.builder.node("release", [predicate or self.builder.all([])], **wait.attrs)

    def _visit_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.visit(node)

    def on_mma_chain(self, node: Node) -> list[Value]:
        return self._wait([self._start(node)], 0) if node.attrs["plan"].atom.asynchronous else self.default(node)

    def on_release(self, node: Node) -> list[Value]:
        return [] if node in self.moved else self.default(node)

    def on_for(self, loop: Node) -> list[Value]:
        step = _dissect(loop, self.users, self.job) if self.job.allows("pipeline") else None
        if step and step.heads:
            self.attrs["pipeline"] = True
            return self._rotate(loop, step)
        carried = dict(zip(loop.blocks[0].results, carried_values(loop)))
        if (
            step
            and not step.late
            and all(
                node.inputs[2:] == [carried[node.result]]
                and len(self.users[node.inputs[2]]) == 1
                and node.attrs["buffers"][0]
                for node in step.tails
            )
        ):
            self.attrs["pipeline"] = True
            return self._overlap_steps(loop, step)
        return self.default(loop)

    def _overlap_steps(self, loop: Node, step: _Step) -> list[Value]:
        builder, body = self.builder, loop.blocks[0]
        start, stop, stride, *initial = self.all(loop.inputs)

        def run_step(index: Value, *carried: Value) -> list[Value]:
            self.bind(body.arguments, [index, *carried])
            self._visit_all([*step.early, *step.tail_waits])
            running = [self._start(node, in_flight=True) for node in step.tails]
            self.bind([node.result for node in step.tails], self._wait(running, len(running)))
            self._release(step.tail_waits, builder.apply("lt", start, index))
            return self.all(body.results)

        results = list(builder.loop(start, stop, stride, initial, run_step, **loop.attrs))
        places = [body.results.index(node.result) for node in step.tails]
        for place, value in zip(places, self._wait([results[place] for place in places], 0)):
            results[place] = value
        self._release(step.tail_waits, builder.apply("lt", start, stop))
        return results

    def _rotate(self, loop: Node, step: _Step) -> list[Value]:
        builder, body, inside = self.builder, loop.blocks[0], defined_in(loop)
        start, stop, stride, *initial = self.all(loop.inputs)
        turns = self.job.allows("turns") and self.job.waves > 4
        self.attrs["turns"] = turns
        # The rotated loop carries the tails' operands in place of their results.
        accumulators = [carried_values(loop)[body.results.index(node.result)] for node in step.tails]
        others = {old: new for old, new in zip(carried_values(loop), body.results) if old not in accumulators}
        operands = list(
            dict.fromkeys(value for node in step.tails for value in node.inputs if value in inside and value.dims)
        )
        state = [*others.values(), *operands]
        idle = self._releases_after(loop, step)

        def start_tails(handed: Sequence[Value]) -> list[Value]:
            self.bind(operands, handed)
            self._visit_all(step.tail_waits)
            return [self._start(node) for node in step.tails]

        def finish_tails(running: list[Value], registers: list[Value]) -> list[Value]:
            results = self._wait([*running, *registers], 0)[: len(running)]
            self._release(step.tail_waits)
            return results

        def left_registers() -> list[Value]:
            return self.all(dict.fromkeys(node.inputs[0] for node in step.tails if node.inputs[0] in operands))

        def run_step(index: Value, *carried: Value, first: bool = False) -> list[Value]:
            self.bind([body.arguments[0], *others], [index, *carried])
            self._visit_all(step.before)
            if turns and not first:
                builder.node("take_turn")
            self._visit_all(step.head_waits)
            heads = [self._start(node) for node in step.heads]
            kept = dict(self.images)
            tails = [] if first else start_tails(carried[len(others) :])
            registers = [] if first else left_registers()
            self.images = kept
            if turns and not first:
                builder.node("pass_turn")
            self.bind([node.result for node in step.heads], self._wait(heads, len(tails)))
            self._release(step.head_waits)
            self._visit_all(step.early)
            if not first:
                self._pin(step, state)
                self.bind(accumulators, finish_tails(tails, registers))
            self._visit_all(step.late)
            return self.all(state)

        def run_all() -> list[Value]:
            self.bind(carried_values(loop), initial)
            first = run_step(start, *self.all(others), first=True)
            last = builder.loop(builder.add(start, stride), stop, stride, first, run_step, **loop.attrs)
            self._release(idle)
            running = start_tails(last[len(others) :])
            finished = dict(zip(accumulators, finish_tails(running, left_registers()))) | dict(zip(others, last))
            return [finished[value] for value in carried_values(loop)]

        def run_none() -> list[Value]:
            self._release(idle)
            return initial

        return builder.branch(builder.apply("lt", start, stop), run_all, run_none)

    def _pin(self, step: _Step, state: list[Value]) -> None:
        """Keep the early work above the wait for the tails, which is what makes the two overlap."""
        wanted = {*state, *(value for node in step.late for value in node.inputs)}
        early = [node.result for node in step.early if node.result in wanted and node.result.dims]
        images = self.all(early)
        self.bind(early, self.builder.node("pin", images, [image.type for image in images]).results)

    def _releases_after(self, loop: Node, step: _Step) -> list[Node]:
        """Releases that need not wait for the last tails, so that the producer can go on to the next tile."""
        held = {
            source.attrs["ring"] for node in step.tails for value in node.inputs if (source := value.made_by("wait"))
        }
        releases = []
        for node in self.following[loop]:
            if node.op == "release" and node.attrs["ring"] not in held:
                releases.append(node)
            elif node.op not in (*PURE, "reduce", "release"):
                break
        self.moved.update(releases)
        return releases
