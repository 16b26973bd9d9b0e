"""Starts each asynchronous MMA where it stands, and waits for it as late as can be.

The wait comes before the first node that takes the MMA's result or disturbs its operands, and the release of a stage
follows the wait for the MMAs that read it. MMAs finish in the order of their starts, so a wait only counts those that
may run on. A loop that does nothing with its MMAs' sums but carry them leaves them in flight from step to step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from wavegen.ir import Block, Graph, Node, Value, boolean
from wavegen.ir.analysis import carried_values
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import BUFFER, RING, Buffer, Ring, buffers_of

from .dependences import continued_by, is_asynchronous, left_registers, may_overlap

_NOT_WORK = ("constant", "broadcast", "read", "load")
_MOST_RUNNING = 4  # MMAs. Each holds its stages and its registers, and two already keep the tensor cores busy


def place_waits(graph: Graph, job: Job) -> Graph:
    return _Waiter(graph, job).run(graph)


@dataclass
class _Running:
    mma: Node
    releases: list[Node] = field(default_factory=list)  # that wait for it


class _Waiter(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.users, self.reordered = job, graph.users(), graph.decisions.rotated
        self.rings = {node[BUFFER]: node[RING] for node in graph.walk() if RING in node and BUFFER in node}
        self.continued = {
            node: following
            for node in graph.walk()
            if is_asynchronous(node) and job.allows("pipeline") and (following := continued_by(node, self.users))
        }

    def _frees(self, node: Node, mma: Node) -> bool:
        return node.op == "release" and node[RING] in map(self.rings.get, buffers_of(mma))

    def _unguarded(self, mmas: Iterable[Node]) -> tuple[Buffer, ...]:
        """Their operands that lie in no ring."""
        return tuple(dict.fromkeys(each for mma in mmas for each in buffers_of(mma) if each not in self.rings))

    def _start(self, mma: Node, *, in_flight: bool) -> None:
        self.builder.location = mma.location
        attrs = mma.attrs | ({"in_flight": True} if in_flight else {})
        self.bind(mma.results, [self.builder.emit("mma_start", self.all(mma.inputs), mma.result.type, **attrs)])

    def _wait(self, mmas: Iterable[Node], values: Sequence[Value], pending: int) -> list[Value]:
        """The wait names the buffers that no ring guards, so that they count as read until here."""
        unguarded = self._unguarded(mmas)
        attrs = {"pending": pending} | ({"buffers": unguarded} if unguarded else {})
        return self.builder.node("mma_wait", values, [value.type for value in values], **attrs).results

    def _needed(self, node: Node, running: list[_Running]) -> int:
        """How many of the running MMAs must be done before a node."""
        # In the program's own order a load waits with its user, so that it does not hold registers meanwhile.
        used = set((self.users[node.result][0] if node.op == "load" and not self.reordered else node).uses())

        def holds_up(mma: Node) -> bool:
            if node.op == "mma_wait":
                return not used.isdisjoint([mma.result, *left_registers(mma)])
            if is_asynchronous(node):
                return mma.result in used and self.continued.get(mma) is not node
            return mma.result in used or not may_overlap(node, guarded=not self._unguarded([mma]))

        return max((count for count, each in enumerate(running, 1) if holds_up(each.mma)), default=0)

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        self.bind(block.arguments, arguments)
        running: list[_Running] = []
        work: list[Node] = []  # since the last MMA was started or waited for
        for node in block.nodes:
            if running:
                self._finish(running, self._needed(node, running), work)
            if is_asynchronous(node):
                self._start(node, in_flight=any(self.continued.get(each.mma) is node for each in running))
                running.append(_Running(node))
                work.clear()
                if not self.job.allows("pipeline") or len(running) > _MOST_RUNNING:
                    self._finish(running, 1, work)
            elif readers := [each for each in running if self._frees(node, each.mma)]:
                readers[-1].releases.append(node)
            elif node.op != "mma_wait":
                self.visit(node)
                work.append(node)
        self._finish(running, len(running), work)
        return self.all(block.results)

    def _finish(self, running: list[_Running], count: int, work: list[Node]) -> None:
        """Wait for the first few of the running MMAs."""
        if not count:
            return
        started = {each.mma for each in running}
        done, running[:] = running[:count], running[count:]
        if len(started) > 1:
            self.decisions.pipeline = True
        mmas = [each.mma for each in done]
        if not _ends_early(mmas, work):
            self._pin(work)
        work.clear()
        results = [mma.result for mma in mmas if self.continued.get(mma) not in started]
        registers = dict.fromkeys(value for mma in mmas for value in left_registers(mma))
        self.bind(results, self._wait(mmas, self.all([*results, *registers]), len(running)))
        for release in (release for each in done for release in each.releases):
            self.visit(release)

    def _pin(self, work: list[Node]) -> None:
        """Keep this work above the next wait, which is what makes it overlap the MMAs in flight."""
        inside = {inner for node in work for inner in node.walk()}
        values = [value for node in work for value in node.results if not inside.issuperset(self.users[value])]
        tiles = [value for value in values if _is_worth_pinning(value)]
        if images := self.all(tiles):
            self.bind(tiles, self.builder.node("pin", images, [image.type for image in images]).results)

    def _only_carries(self, loop: Node, mmas: list[Node], releases: list[Node]) -> bool:
        """Whether each MMA of a step is continued by another, in this step or the next, and nothing disturbs it."""
        body, heads = loop.blocks[0], set(mmas) - {self.continued.get(mma) for mma in mmas}
        carried = dict(zip(carried_values(loop), body.results))
        guarded = not self._unguarded(mmas)

        def comes_round(head: Node) -> bool:
            last = head
            while last in self.continued:
                last = self.continued[last]
            sums = head.inputs[2] if len(head.inputs) > 2 else last.result
            return carried.get(sums) is last.result and self.users[sums] == [head] and self.users[last.result] == [loop]

        return (
            bool(mmas)
            and all(map(comes_round, heads))
            and not any(map(left_registers, mmas))
            and all(release[RING].stages > 1 for release in releases)
            and all(is_asynchronous(node) or may_overlap(node, guarded=guarded) for node in body.nodes)
        )

    def on_for(self, loop: Node) -> list[Value]:
        builder, body = self.builder, loop.blocks[0]
        mmas = list(filter(is_asynchronous, body.nodes))
        readers: dict[Ring | None, list[Node]] = defaultdict(list)
        for mma in mmas:
            for ring in set(map(self.rings.get, buffers_of(mma))):
                readers[ring].append(mma)
        releases = [node for node in body.nodes if node.op == "release" and node[RING] in readers]
        if not (self.job.allows("pipeline") and self._only_carries(loop, mmas, releases)):
            return self.default(loop)
        self.decisions.pipeline = True
        start, stop, stride, *initial = self.all(loop.inputs)
        sums = [mma.result for mma in mmas if mma not in self.continued]

        freed: dict[Node, list[Node]] = {mma: [] for mma in mmas}
        for release in releases:
            for mma in readers[release[RING]]:
                freed[mma].append(release)
        # A chain whose MMAs have rings of their own frees each as soon as the next runs, and so needs fewer stages.
        one_by_one = len(sums) == 1 < len(mmas) and sum(map(len, freed.values())) == len(releases)
        one_by_one &= not self._unguarded(mmas)
        carried_over = freed[mmas[-1]] if one_by_one else releases

        def finish_step_before(values: list[Value], pending: int, index: Value) -> list[Value]:
            values = self._wait(mmas, values, pending)
            for release in carried_over:
                builder.node("release", [builder.apply("lt", start, index)], **release.attrs)
            return values

        def finish_mma_before(mma: Node, index: Value) -> None:
            if mma is mmas[0]:
                return self.bind(mma.results, finish_step_before(self.all(mma.results), 1, index))
            self.bind(mma.results, self._wait(mmas, self.all(mma.results), 1))
            for release in freed[mmas[mmas.index(mma) - 1]]:
                builder.node("release", [builder.constant(True, boolean)], **release.attrs)

        def run_step(index: Value, *carried: Value) -> list[Value]:
            self.bind(body.arguments, [index, *carried])
            for node in body.nodes:
                if is_asynchronous(node):
                    self._start(node, in_flight=True)
                    if one_by_one:
                        finish_mma_before(node, index)
                elif node not in releases:
                    self.visit(node)
            if not one_by_one:
                self.bind(sums, finish_step_before(self.all(sums), len(mmas), index))
            return self.all(body.results)

        results = builder.loop(start, stop, stride, initial, run_step, **loop.attrs)
        pending = [results[body.results.index(value)] for value in sums]
        finished = dict(zip(pending, finish_step_before(pending, 0, stop)))
        return [finished.get(result, result) for result in results]


def _ends_early(mmas: list[Node], work: list[Node]) -> bool:
    """Whether the MMAs are over by the work's last branch, above which ptxas cannot lift their wait.

    8-bit ones take no longer than a softmax needs for its maximum. With no pin, ptxas can then mix the exponentials
    with the work that follows the wait.
    """
    is_quick = all(buffer.dtype.bytes == 1 for mma in mmas for buffer in buffers_of(mma))
    return is_quick and any(node.op in ("rare_sub", "vote") for node in work)


def _is_worth_pinning(value: Value) -> bool:
    """Positions are cheap to make again, and would hold registers."""
    is_data = value.dtype.is_float or value.dtype.is_narrow or value.made_by("reduce") is not None
    return bool(value.dims) and is_data and value.dtype.kind != "bool" and not value.made_by(*_NOT_WORK)
