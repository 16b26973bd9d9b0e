"""Starts asynchronous MMAs early and waits for them late.

- In a loop with only accumulations (see `step.py`), a step's MMAs stay in flight while the next step's are started.
- With intermediates, the loop is rotated. A step starts those and then the accumulations of the step before, and does
  the elementwise work on the first while the second run. Warpgroups may also take turns at starting MMAs, so that
  one's elementwise work falls under another's MMAs.

Every other MMA starts where it stands, and is waited for when its result, or its memory, is needed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from wavegen.ir import Block, Graph, Node, Value
from wavegen.ir.analysis import carried_values, defined_in
from wavegen.ir.opcodes import PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import BUFFERS, RING, Ring
from wavegen.layout.mma_plan import PLAN

from .pressure import WARPGROUP
from .step import Step, dissect, is_movable

_NOT_WORK = ("constant", "broadcast", "read", "load")


def pipeline_mmas(graph: Graph, job: Job) -> Graph:
    return _Pipeliner(graph, job).run(graph)


def _rings_of(mma: Node) -> set[Ring]:
    return {wait[RING] for value in mma.inputs if (wait := value.made_by("wait"))}


class _Pipeliner(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.users = job, graph.users()
        self.following = {
            node: (block.nodes, place + 1)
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

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        self.bind(block.arguments, arguments)
        running: list[Node] = []  # MMAs, and the releases that have to wait for them
        work: list[Node] = []  # since the last MMA was started or waited for
        for node in block.nodes:
            is_mma = node.op == "mma_chain" and node[PLAN].atom.asynchronous
            # A load waits with its user, so that it does not hold registers meanwhile.
            used = set((self.users[node.result][0] if node.op == "load" else node).uses() if running else ())
            needed = [place for place, other in enumerate(running, 1) if not used.isdisjoint(other.results)]
            if needed or (running and not is_mma and not is_movable(node, self.job)):
                self._finish(running, max(needed) if is_mma or is_movable(node, self.job) else len(running), work)
            if is_mma:
                self.bind(node.results, [self._start(node)])
                running.append(node)
                work.clear()
                stages = [value for value in node.inputs if not value.dims]
                # Only a ring keeps its stage safe for an MMA in flight.
                if not self.job.allows("pipeline") or not all(stage.made_by("wait") for stage in stages):
                    self._finish(running, len(running), work)
            elif node.op == "release" and any(node[RING] in _rings_of(other) for other in running):
                last = max(place for place, other in enumerate(running) if node[RING] in _rings_of(other))
                running.insert(last + 1, node)
            else:
                self.visit(node)
                work.append(node)
        self._finish(running, len(running), work)
        return self.all(block.results)

    def _finish(self, running: list[Node], count: int, work: list[Node]) -> None:
        """Wait for the first few of what is running."""
        while count < len(running) and running[count].op == "release":
            count += 1
        done, running[:] = running[:count], running[count:]
        mmas = [node for node in done if node.op == "mma_chain"]
        if not mmas:
            return
        pending = sum(node.op == "mma_chain" for node in running)
        if pending or len(mmas) > 1:
            self.decisions.pipeline = True
        inside = {inner for node in work for inner in node.walk()}
        self._pin([value for node in work for value in node.results if not inside.issuperset(self.users[value])])
        work.clear()
        results = [node.result for node in mmas]
        registers = dict.fromkeys(node.inputs[0] for node in mmas if node.inputs[0].dims)
        self.bind(results, self._wait(self.all([*results, *registers]), pending))
        self._visit_all(node for node in done if node.op == "release")

    def on_release(self, node: Node) -> list[Value]:
        return [] if node in self.moved else self.default(node)

    def on_for(self, loop: Node) -> list[Value]:
        step = dissect(loop, self.users, self.job) if self.job.allows("pipeline") else None
        if step and step.intermediates and self.job.rotates:
            self.decisions.pipeline = self.decisions.rotated = True
            return self._rotate(loop, step)
        carried = dict(zip(loop.blocks[0].results, carried_values(loop)))
        if (
            step
            and not step.intermediates
            and not step.late
            and all(
                node.inputs[2:3] == [carried[node.result]] and len(self.users[node.inputs[2]]) == 1 and node[BUFFERS][0]
                for node in step.accumulations
            )
        ):
            self.decisions.pipeline = True
            return self._overlap_steps(loop, step)
        return self.default(loop)

    def _overlap_steps(self, loop: Node, step: Step) -> list[Value]:
        builder, body = self.builder, loop.blocks[0]
        start, stop, stride, *initial = self.all(loop.inputs)

        def run_step(index: Value, *carried: Value) -> list[Value]:
            self.bind(body.arguments, [index, *carried])
            self._visit_all([*step.before, *step.loads, *step.early, *step.accumulation_waits])
            running = [self._start(node, in_flight=True) for node in step.accumulations]
            self.bind([node.result for node in step.accumulations], self._wait(running, len(running)))
            self._release(step.accumulation_waits, builder.apply("lt", start, index))
            return self.all(body.results)

        results = list(builder.loop(start, stop, stride, initial, run_step, **loop.attrs))
        places = [body.results.index(node.result) for node in step.accumulations]
        for place, value in zip(places, self._wait([results[place] for place in places], 0)):
            results[place] = value
        self._release(step.accumulation_waits, builder.apply("lt", start, stop))
        return results

    def _rotate(self, loop: Node, step: Step) -> list[Value]:
        builder, body, inside = self.builder, loop.blocks[0], defined_in(loop)
        start, stop, stride, *initial = self.all(loop.inputs)
        turns = self.job.allows("turns") and self.job.waves > WARPGROUP
        self.decisions.turns = turns
        # The rotated loop carries the accumulations' operands in place of their results.
        accumulators = [carried_values(loop)[body.results.index(node.result)] for node in step.accumulations]
        others = {old: new for old, new in zip(carried_values(loop), body.results) if old not in accumulators}
        handed = (
            value for node in step.accumulations for value in node.inputs if value.node not in step.accumulation_waits
        )
        operands = list(dict.fromkeys(value for value in handed if value in inside))
        state = [*others.values(), *operands]
        idle = self._releases_after(loop, step)

        def start_accumulations(handed: Sequence[Value]) -> list[Value]:
            self.bind(operands, handed)
            self._visit_all(step.accumulation_waits)
            return [self._start(node) for node in step.accumulations]

        def finish_accumulations(running: list[Value], registers: list[Value]) -> list[Value]:
            results = self._wait([*running, *registers], 0)[: len(running)]
            self._release([*step.shared_waits, *step.accumulation_waits])
            return results

        def left_registers() -> list[Value]:
            lefts = dict.fromkeys(node.inputs[0] for node in step.accumulations)
            return self.all(left for left in lefts if left.dims and left in operands)

        def run_step(index: Value, *carried: Value, first: bool = False) -> list[Value]:
            self.bind([body.arguments[0], *others], [index, *carried])
            self._visit_all(step.before)
            if turns and not first:
                builder.node("take_turn")
            intermediates, waiting = [], [*step.intermediate_waits, *step.shared_waits]
            for node in step.intermediates:
                self._visit_all(wait for wait in waiting if wait.result in node.inputs)
                waiting = [wait for wait in waiting if wait.result not in node.inputs]
                intermediates.append(self._start(node))
            kept = {value: self[value] for value in operands if value in self.images}
            accumulations = [] if first else start_accumulations(carried[len(others) :])
            registers = [] if first else left_registers()
            self.images.update(kept)
            if turns and not first:
                builder.node("pass_turn")
            self._visit_all(step.loads)
            self.bind([node.result for node in step.intermediates], self._wait(intermediates, len(accumulations)))
            self._release(step.intermediate_waits)
            self._visit_all(step.early)
            if not first:
                wanted = {*state, *(value for node in step.late for value in node.uses())}
                self._pin([value for node in step.early for value in node.results if value in wanted])
                self.bind(accumulators, finish_accumulations(accumulations, registers))
            self._visit_all(step.late)
            return self.all(state)

        def run_all() -> list[Value]:
            self.bind(carried_values(loop), initial)
            first = run_step(start, *self.all(others), first=True)
            last = builder.loop(builder.add(start, stride), stop, stride, first, run_step, **loop.attrs)
            self._release(idle)
            running = start_accumulations(last[len(others) :])
            finished = dict(zip(accumulators, finish_accumulations(running, left_registers()))) | dict(
                zip(others, last)
            )
            return [finished[value] for value in carried_values(loop)]

        def run_none() -> list[Value]:
            self._release(idle)
            return initial

        return builder.branch(builder.apply("lt", start, stop), run_all, run_none)

    def _pin(self, values: list[Value]) -> None:
        """Keep the work on these above the next wait, which is what makes it overlap the MMAs in flight."""
        tiles = [value for value in values if value.dims and value.dtype.is_float and not value.made_by(*_NOT_WORK)]
        if images := self.all(tiles):
            self.bind(tiles, self.builder.node("pin", images, [image.type for image in images]).results)

    def _releases_after(self, loop: Node, step: Step) -> list[Node]:
        """Releases that need not wait for the last accumulations, so that the producer can go on to the next tile."""
        held = {ring for node in step.accumulations for ring in _rings_of(node)}
        releases, (nodes, first) = [], self.following[loop]
        for node in map(nodes.__getitem__, range(first, len(nodes))):
            if node.op == "release" and node[RING] not in held:
                releases.append(node)
            elif node.op not in (*PURE, "reduce", "release"):
                break
        self.moved.update(releases)
        return releases
