"""Finds, from its dependences, the order in which a loop's step hides the most work under MMAs.

A step's own MMAs and its other work wait for each other, so the work must run under MMAs of another step. The step is
cut in two, and the part after the cut runs one step *behind*. In attention that part is `P @ V`:

    start S[i] = Q @ K[i]        start acc = P[i - 1] @ V[i - 1]
    P[i] = softmax(S[i])         while the second runs

The cut comes before the last MMAs if work leads up to them, as a softmax or a dequantisation does. Otherwise it comes
after them, and what is done with their results runs behind. Both parts are then ordered together: start every MMA that
can start, do all work that needs none which is running, and only then wait for the oldest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from wavegen.ir import Node, Value
from wavegen.ir.analysis import carried_values
from wavegen.ir.attributes import DIM
from wavegen.ir.opcodes import POINTWISE, PURE
from wavegen.job import Job
from wavegen.layout.buffer import RING
from wavegen.layout.layout import layout_of
from wavegen.layout.mma_plan import PLAN

from .dependences import continued_by, is_asynchronous, keeps_its_order, keeps_waves_apart, left_registers
from .pressure import WARPGROUP

_MOST_MMAS = 8  # a step with more has enough of its own to overlap
_FEW_REGISTERS = 4  # a read this small, such as a row's scale, is worth holding for a step to hide its latency
_WORTH_HIDING = 32  # elements of results in a thread. Work on fewer is over before an MMA has got going
_FREE = ("constant", "broadcast", "iota")
_REPACKING = ("cast", "convert", "rename", "permute", "pin")


class Task(NamedTuple):
    node: Node
    behind: bool  # it belongs to the step before


@dataclass(frozen=True)
class Step:
    order: list[Task]
    first_starts: range  # the places in the order of the MMAs that start together, with the waits for their stages
    handed: list[Value]  # what a step leaves for the next, and for its own part behind
    # Whether a step fills registers while their last contents are in use. Two steps then take turns with two sets.
    doubled: bool
    copied: list[Value]  # left operands that are made while their last contents are in use, and so are copied after


def plan_step(loop: Node, users: dict[Value, list[Node]], job: Job) -> Step | None:
    """None if running a part behind would hide no work."""
    nodes = loop.blocks[0].nodes
    mmas = list(filter(is_asynchronous, nodes))
    if not 0 < len(mmas) <= _MOST_MMAS or not all(is_asynchronous(node) or keeps_waves_apart(node) for node in nodes):
        return None
    cut = _Cut(loop, users, job)
    if not cut.behind or not cut.has_stages():
        return None
    if cut.doubled and any(mma[PLAN].metadata for mma in mmas):  # ptxas would let one's metadata overwrite another's
        return None
    order = _Order(cut)
    return Step(order.tasks, order.first_starts, cut.handed, cut.doubled, cut.copied()) if order.hides_work else None


def against_rotation(loop: Node, job: Job) -> str | None:
    """In the words of a remark, what made `plan_step` leave this finished loop alone, unless it had nothing to gain."""
    nodes = loop.blocks[0].nodes
    if inner := next((node for node in loop.blocks[0].walk() if node.op == "for" and DIM in node), None):
        return f"it holds a loop along {inner[DIM]}"
    mmas = [node for node in nodes if node.op == "mma_start"]
    if not mmas:
        return "it runs under a condition"
    if len(mmas) > _MOST_MMAS:
        return f"a step has more than {_MOST_MMAS} products"
    if any(node.op == "store" for node in loop.walk()):
        return "the step passes tiles through shared memory"
    stages = min((node[RING].stages for node in nodes if node.op == "wait"), default=job.stages)
    return f"there {'is only 1 stage' if stages == 1 else 'are only 2 stages'}" if stages < 3 else None


def _is_work(node: Node) -> bool:
    """Whether a node keeps the waves busy for about as long as an MMA might run."""
    has_matrix = any(len(value.dims) > 1 for value in (*node.inputs, *node.results))
    return has_matrix and node.op not in _FREE and not is_asynchronous(node)


class _Cut:
    """The dependences within a step, and the nodes that run behind."""

    def __init__(self, loop: Node, users: dict[Value, list[Node]], job: Job) -> None:
        self.loop, self.users, self.job = loop, users, job
        self.nodes = loop.blocks[0].nodes
        self.mmas = list(filter(is_asynchronous, self.nodes))
        self.makers = {value: node for node in self.nodes for value in node.results}
        self.ordered = [node for node in self.nodes if keeps_its_order(node, job)]
        self.sources = self._find_sources()
        self.takers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for source in self.sources[node]:
                self.takers[source].append(node)
        self.behind = self._choose()
        self.doubled = len({mma in self.behind for mma in self.mmas}) == 1
        self.repeated = self._find_repeated()
        self.handed = self._find_handed()

    def _find_sources(self) -> dict[Node, list[Node]]:
        """The nodes that each must follow. A release follows all that take its ring's stage."""
        sources = {node: [self.makers[value] for value in node.uses() if value in self.makers] for node in self.nodes}
        for earlier, later in zip(self.ordered, self.ordered[1:]):
            sources[later].append(earlier)
        waits = {node[RING]: node for node in self.nodes if node.op == "wait"}
        releases = {waits[node[RING]]: node for node in self.nodes if node.op == "release"}
        for node in self.nodes:
            for wait in (node, *sources[node]):
                if wait in releases and node.op != "release":
                    sources[releases[wait]].append(node)
        return sources

    def _downstream(self, origins: Iterable[Node]) -> set[Node]:
        """The nodes that must follow one of these."""
        origins, reached = set(origins), set()
        for node in self.nodes:
            if any(source in origins or source in reached for source in self.sources[node]):
                reached.add(node)
        return reached

    def _choose(self) -> set[Node]:
        after_work = self._downstream(filter(_is_work, self.nodes))
        following = {mma: self._downstream([mma]) for mma in self.mmas}
        before_work = [mma for mma in self.mmas if any(map(_is_work, following[mma]))]
        if after_work.isdisjoint(self.mmas) and not before_work:
            return set()
        last = [mma for mma in self.mmas if following[mma].isdisjoint(self.mmas)]
        late = [mma for mma in last if mma in after_work or mma not in before_work]
        is_brief = sum(layout_of(mma.result.tile).registers for mma in last) < _WORTH_HIDING
        if not late and is_brief:
            return set()
        if is_brief and late == self.mmas and self._crowds_out(late):
            return set()
        behind = {*late, *self._downstream(late)} or {node for node in self._downstream(last) if node.op != "release"}
        if late:  # the followers' MMAs then run beside those behind, and hide more of the next step's work
            behind.update(node for node in self.nodes if node.op == "send")
        given = set(self.loop.blocks[0].results)
        for node in reversed(self.nodes):
            takers = [taker for taker in self.takers[node] if taker.op != "release"]
            if takers and behind.issuperset(takers) and given.isdisjoint(node.results) and self._follows(node, takers):
                behind.add(node)
        return behind | self._downstream(behind)

    def _crowds_out(self, mmas: list[Node]) -> bool:
        """Whether a second set of left operands would cost small workgroups their neighbours, which hide far more."""
        operands = (value for mma in mmas for value in left_registers(mma))
        registers = sum(layout_of(value.tile).registers * value.dtype.bytes // 4 for value in operands)
        return registers >= _WORTH_HIDING and self.job.waves == WARPGROUP and not self.job.schedule.pipeline

    def _follows(self, node: Node, takers: list[Node]) -> bool:
        """Whether a node that only serves the part behind goes with it, and so holds no registers between steps."""
        if node.op == "wait":
            return True
        if any(map(is_asynchronous, takers)):  # their operands are the work that the cut is meant to hide
            return False
        if node.op == "load":  # unless that would hold up the release of an MMA's stage
            return not any(map(is_asynchronous, self.users[node.inputs[0]]))
        if node.op == "read":
            return layout_of(node.result.tile).registers > _FEW_REGISTERS
        return node.op in PURE or node.op == "if"

    def _find_repeated(self) -> set[Node]:
        """Nodes that follow from the index alone. The part behind computes them again."""
        carried = set(carried_values(self.loop))
        repeated: set[Node] = set()
        for node in self.nodes:
            if node.op in PURE and carried.isdisjoint(node.inputs) and repeated.issuperset(self.sources[node]):
                repeated.add(node)
        return repeated - self.behind

    def _find_handed(self) -> list[Value]:
        body = self.loop.blocks[0]
        taken = [value for node in self.nodes if node in self.behind for value in node.uses()]
        wanted = [*body.results, *(value for value in taken if self.makers.get(value) not in self.repeated)]
        own = {*body.arguments, *(value for value, node in self.makers.items() if node not in self.behind)}
        return [value for value in dict.fromkeys([*wanted, body.arguments[0]]) if value in own]

    def has_stages(self) -> bool:
        """Whether each ring has a stage to load into, beside those that the steps hold at once."""
        for node in self.nodes:
            if node.op == "release":
                wait = next(source for source in self.sources[node] if source.op == "wait")
                spans_steps = (wait in self.behind) != (node in self.behind)
                outlasts_step = self.doubled and any(map(is_asynchronous, self.sources[node]))
                if node[RING].stages < (3 if spans_steps or outlasts_step else 1 + (node in self.behind)):
                    return False
            elif node in self.behind and any(RING in inner and inner[RING].stages < 2 for inner in node.walk()):
                return False
        if any(node.op == "send" for node in self.nodes):  # followers hold a step's stages until they get its tiles
            return all(node[RING].stages > 1 for node in self.nodes if node.op == "wait")
        return self.job.stages > 1

    def refilling(self) -> dict[Node, list[Node]]:
        """Nodes that fill a left operand's registers, with the MMAs behind that must first be done with them."""
        found: dict[Node, list[Node]] = {}
        for node in () if self.doubled else reversed(self.nodes):
            if node.op in _REPACKING and node.result.dims and node not in self.behind:
                takers = self.takers[node]
                readers = [taker for taker in takers if taker in self.behind and taker.op in ("mma_chain", "send")]
                if takers and all(taker in found or taker in readers for taker in takers):
                    found[node] = [mma for taker in takers for mma in found.get(taker, [taker])]
        return found

    def copied(self) -> list[Value]:
        refilling, found = self.refilling(), []
        for operand in (value for mma in self.mmas if mma in self.behind for value in left_registers(mma)):
            node = self.makers.get(operand)
            while node in refilling and node.op in ("convert", "rename"):  # these are no instructions
                node = self.makers.get(node.inputs[0])
            if not self.doubled and operand in self.handed and node not in refilling:
                found.append(operand)
        return found


class _Order:
    """A list schedule of one step's first part with the part behind of the step before."""

    def __init__(self, cut: _Cut) -> None:
        self.cut, self.handed = cut, set(cut.handed)
        behind = [Task(node, True) for node in cut.nodes if node in cut.behind or node in cut.repeated]
        self.all = [*behind, *(Task(node, False) for node in cut.nodes if node not in cut.behind)]
        self.mmas = sorted((task for task in self.all if is_asynchronous(task.node)), key=lambda task: task.behind)
        self.sources: dict[Task, list[Task]] = {}
        self.after_start: dict[Task, set[Task]] = {}  # the MMAs that must have started before each task,
        self.after_end: dict[Task, set[Task]] = {}  # and those that must be done
        self._link()

        self.tasks: list[Task] = []
        self.placed: set[Task] = set()
        self.running: list[Task] = []
        self.done: set[Task] = set()
        self.first_starts = range(0)
        self.hides_work = False
        self._place_all(self._scalars())
        while True:
            while self._start_mmas():
                pass
            self._do_work()
            if not self.running:
                break
            self._await_oldest()
        self._place_all(self.all)

    def _link(self) -> None:
        cut, refilling = self.cut, self.cut.refilling()
        carried = dict(zip(carried_values(cut.loop), cut.loop.blocks[0].results))
        last_behind = [Task(node, True) for node in cut.ordered if node in cut.behind][-1:]
        known = set(self.all)
        for task in self.all:
            node = task.node
            sources = [Task(source, task.behind) for source in cut.sources[node]]
            if not task.behind:
                makers = (cut.makers.get(carried[value]) for value in node.uses() if value in carried)
                sources += [Task(maker, True) for maker in makers if maker in cut.behind]
                sources += [Task(mma, True) for mma in refilling.get(node, ())]
                sources += last_behind if keeps_its_order(node, cut.job) else []
            self.sources[task] = sources = [source for source in sources if source in known]
            mmas = [source for source in sources if is_asynchronous(source.node)]
            awaited = [mma for mma in mmas if node.op != "release" and not self._continues(task, mma, carried)]
            self.after_start[task] = set(mmas).union(*map(self.after_start.__getitem__, sources))
            self.after_end[task] = set(awaited).union(*map(self.after_end.__getitem__, sources))

    def _continues(self, task: Task, mma: Task, carried: dict[Value, Value]) -> bool:
        if task.behind == mma.behind:
            return continued_by(mma.node, self.cut.users) is task.node
        return is_asynchronous(task.node) and [*map(carried.get, task.node.inputs[2:3])] == mma.node.results

    def _scalars(self) -> list[Task]:
        """Those that need nothing else."""
        found: dict[Task, None] = {}
        for task in self.all:
            node = task.node
            is_scalar = node.op in (*PURE, "read") and not any(value.dims for value in (*node.inputs, node.result))
            if is_scalar and all(source in found for source in self.sources[task]):
                found[task] = None
        return list(found)

    def _is_ready(self, task: Task) -> bool:
        return task not in self.placed and self.after_start[task] <= self.placed and self.after_end[task] <= self.done

    def _with_sources(self, tasks: Iterable[Task]) -> list[Task]:
        """These and all that they need, but for what is placed already."""
        wanted, pending = set(), list(tasks)
        while pending:
            if (task := pending.pop()) not in wanted and task not in self.placed:
                wanted.add(task)
                pending += self.sources[task]
        return [task for task in self.all if task in wanted]

    def _place_all(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task not in self.placed:
                self.placed.add(task)
                self.tasks.append(task)
                self.hides_work |= _is_work(task.node) and any(mma.behind != task.behind for mma in self.running)

    def _start_mmas(self) -> bool:
        """Make the operands of all that are ready, and then start them back to back, with those that continue them."""
        operands = (source for mma in filter(self._is_ready, self.mmas) for source in self.sources[mma])
        self._place_all(self._with_sources(source for source in operands if source.node.op != "wait"))
        first = len(self.tasks)

        def needs_no_work(mma: Task) -> bool:
            return self._is_ready(mma) and all(
                task.node.op in ("wait", *_FREE) for task in self._with_sources([mma])[:-1]
            )

        while mma := next(filter(needs_no_work, self.mmas), None):
            self._place_all(self._with_sources([mma]))
            self.running.append(mma)
        self.first_starts = self.first_starts or range(first, len(self.tasks))
        return len(self.tasks) > first

    def _is_urgent(self, task: Task) -> bool:
        """Elementwise work that starts from no MMA's result waits for its user: done early, it would hold registers."""
        node = task.node
        if node.op == "release" or (task.behind and node in self.cut.repeated):
            return False
        can_wait = (node.op in POINTWISE or node.op in ("if", "rename", "convert")) and node.results
        return not can_wait or task.behind or bool(self.after_end[task]) or not self.handed.isdisjoint(node.results)

    def _do_work(self) -> None:
        ready = list(filter(self._is_ready, self.all))
        chosen = set(self._with_sources(filter(self._is_urgent, ready)))
        for task in ready:
            if task in chosen or (task.node.op == "release" and self.placed.issuperset(self.sources[task])):
                self._place_all([task])

    def _await_oldest(self) -> None:
        """MMAs of one part that started together are waited for together, as those of the other part run on."""
        behind = self.running[0].behind
        count = next((count for count, mma in enumerate(self.running) if mma.behind != behind), len(self.running))
        mmas, self.running = self.running[:count], self.running[count:]
        self.done.update(mmas)
        if not self.cut.doubled:
            nodes = [mma.node for mma in mmas]
            results = [node.result for node in nodes if not self._is_continued(Task(node, behind))]
            registers = [value for node in nodes if node.result not in results for value in left_registers(node)]
            self.tasks.append(Task(Node("mma_wait", [*results, *registers], {"pending": 0}), behind))

    def _is_continued(self, mma: Task) -> bool:
        return any(mma in self.sources[other] and mma not in self.after_end[other] for other in self.mmas)
