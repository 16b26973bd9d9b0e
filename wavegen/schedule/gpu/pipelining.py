"""Rotates loops, so that a part of each step runs one step behind, in the order that `step.py` finds.

The first step runs before the loop without that part, and the last step's part runs after it. Warpgroups may also take
turns at starting MMAs, so that one's elementwise work falls under another's MMAs.

Only the order changes here, and `waits.py` derives the waits from it. An `mma_wait` with no results tells that pass to
wait no later than there for the MMAs that make or read its values.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import carried_values
from wavegen.ir.attributes import OVER
from wavegen.ir.opcodes import COMBINING, PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import RING
from wavegen.layout.mma_plan import PLAN

from .dependences import is_asynchronous, left_registers
from .pressure import WARPGROUP
from .step import Step, plan_step

Images = ChainMap[Value, Value]


def rotate_loops(graph: Graph, job: Job) -> Graph:
    if not (job.allows("pipeline") and job.rotates and any(map(is_asynchronous, graph.walk()))):
        return graph
    rotator = _Rotator(graph, job)
    return rotator.run(graph) if rotator.steps else graph


class _Rotator(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, users = job, graph.users()
        self.steps: dict[Node, Step] = {}
        self.early: dict[Node, list[Node]] = {}  # the releases after each loop that need not wait for its last part
        for block in (graph.body, *(block for node in graph.walk() for block in node.blocks)):
            for place, node in enumerate(block.nodes):
                if node.op == "for" and OVER not in node and (step := plan_step(node, users, job)):
                    self.steps[node], self.early[node] = step, _early_releases(step, block.nodes, place + 1)
        self.moved = {release for releases in self.early.values() for release in releases}

    def on_release(self, node: Node) -> list[Value]:
        return [] if node in self.moved else self.default(node)

    def on_for(self, loop: Node) -> list[Value]:
        if not (step := self.steps.get(loop)):
            return self.default(loop)
        builder, (start, stop, stride, *initial) = self.builder, self.all(loop.inputs)
        wanted = self.job.schedule.turns
        turns = self.job.waves > WARPGROUP and (not _only_scales(step) if wanted is None else wanted)
        turns &= not any(task.node.op == "send" for task in step.order)  # a leader is alone in its loop
        self.decisions.pipeline = self.decisions.rotated = True
        if turns:
            self.decisions.turns = True
        copier = _StepCopier(self, loop, step, turns)

        def release_early() -> None:
            for release in self.early[loop]:
                builder.node("release", [builder.all([])], **release.attrs)

        def run_all() -> list[Value]:
            handed, second = copier.first(start, initial), builder.add(start, stride)
            if step.doubled:
                handed = self._in_pairs(copier, second, stop, stride, handed)
            else:
                handed = builder.loop(second, stop, stride, handed, copier.next, **loop.attrs)
            release_early()
            return copier.last(handed)

        def run_none() -> list[Value]:
            release_early()
            return initial

        return builder.branch(builder.apply("lt", start, stop), run_all, run_none)

    def _in_pairs(
        self, copier: _StepCopier, start: Value, stop: Value, stride: Value, handed: list[Value]
    ) -> list[Value]:
        """Two steps in each pass of the loop, and then the odd one."""
        builder, double = self.builder, self.builder.mul(stride, 2)

        def run_pair(index: Value, *carried: Value) -> list[Value]:
            following, between = builder.add(index, stride), copier.next(index, *carried[1:])
            between = copier.next(following, *copier.pinned(between), earlier=carried[1:])
            return [builder.add(index, double), *between]

        odd, *handed = builder.loop(
            start, builder.sub(stop, stride), double, [start, *handed], run_pair, **copier.loop.attrs
        )
        return builder.branch(builder.apply("lt", odd, stop), lambda: copier.next(odd, *handed), lambda: handed)


def _only_scales(step: Step) -> bool:
    """Whether all that runs behind is an FMA for each result. Turns then cost more than they gain."""
    behind = (node for node, is_behind in step.order if is_behind and any(len(each.dims) > 1 for each in node.results))
    return all(node.op in ("mul", "add") for node in behind)


def _early_releases(step: Step, nodes: list[Node], first: int) -> list[Node]:
    """With these, the producer can go on to the next tile."""
    taken = (value for task in step.order if task.behind for value in task.node.uses())
    held, releases = {wait[RING] for value in taken if (wait := value.made_by("wait"))}, []
    for node in map(nodes.__getitem__, range(first, len(nodes))):
        if node.op == "release" and node[RING] not in held:
            releases.append(node)
        elif node.op not in (*PURE, *COMBINING, "release"):
            break
    return releases


class _StepCopier(Rewriter):
    """Emits steps. Each value has an image in this step, and another in the step before."""

    def __init__(self, outer: Rewriter, loop: Node, step: Step, turns: bool) -> None:
        super().__init__()
        self.builder, self.outer, self.loop, self.step, self.turns = outer.builder, outer.images, loop, step, turns
        self.index, self.results = loop.blocks[0].arguments[0], loop.blocks[0].results
        self.becomes: dict[Value, list[Value]] = defaultdict(list)  # the carried values that each is in the next step
        for carried, result in zip(carried_values(loop), self.results):
            self.becomes[result].append(carried)
        self.operands = [
            value
            for task in step.order
            if task.behind and is_asynchronous(task.node)
            for value in left_registers(task.node)
        ]

    def _images(self, pairs: Iterable[tuple[Value, Value]]) -> Images:
        return ChainMap(dict(pairs), self.outer)

    def _emit(self, node: Node, images: Images) -> None:
        self.images = images  # type: ignore[assignment]
        self.visit(node)

    def on_mma_chain(self, node: Node) -> Value | list[Value]:
        if not self.step.lean:
            return self.default(node)
        attrs = node.attrs | {PLAN.name: replace(node[PLAN], keeps_descriptors=False)}  # no register is left for them
        return self.builder.emit(node.op, self.all(node.inputs), node.result.type, **attrs)

    def _carry_on(self, values: Iterable[Value], before: Images, now: Images) -> None:
        now.update((carried, before[value]) for value in values if value in before for carried in self.becomes[value])

    def first(self, index: Value, initial: Sequence[Value]) -> list[Value]:
        now = self._images(zip(self.loop.blocks[0].arguments, [index, *initial]))
        for node, behind in self.step.order:
            if not behind:
                self._emit(node, now)
        return [now[value] for value in self.step.handed]

    def next(self, index: Value, *handed: Value, earlier: Sequence[Value] = ()) -> list[Value]:
        """`earlier` is what the step before was handed, if its MMAs may still read that. This step refills it."""
        step, starts = self.step, self.step.first_starts
        before, now = self._images(zip(step.handed, handed)), self._images([(self.index, index)])
        self._carry_on(self.results, before, now)
        for place, (node, behind) in enumerate(step.order):
            if self.turns and place == starts[0]:
                self.builder.node("take_turn")
            self._emit(node, before if behind else now)
            if behind:
                self._carry_on(node.results, before, now)
            if place == starts[-1]:
                if self.turns:
                    self.builder.node("pass_turn")
                if refilled := [image for value, image in zip(step.handed, earlier) if value in self.operands]:
                    self.builder.node("mma_wait", refilled, pending=0)
        for value in step.copied:  # ptxas sees through a plain copy, and then runs all MMAs one by one
            now[value] = self.builder.emit("pin", [now[value]], value.type, renews=True)
        return [now[value] for value in step.handed]

    def last(self, handed: Sequence[Value]) -> list[Value]:
        before = self._images(zip(self.step.handed, handed))
        for node, behind in self.step.order:
            if behind:
                self._emit(node, before)
        return [before[value] for value in self.results]

    def pinned(self, handed: list[Value]) -> list[Value]:
        """Ends the work behind, whose registers the next MMA is to take."""
        carried = set(carried_values(self.loop))
        tiles = [
            image
            for value, image in zip(self.step.handed, handed)
            if value in carried and value.dims and value.dtype.kind != "bool" and not image.made_by("mma_chain")
        ]
        if not tiles:
            return handed
        pins = dict(zip(tiles, self.builder.node("pin", tiles, [tile.type for tile in tiles]).results))
        return [pins.get(image, image) for image in handed]
