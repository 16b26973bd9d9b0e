"""Finds, from its dependences, the order in which a loop's step hides the most work under MMAs.

A step's own MMAs and its other work wait for each other, so the work must run under MMAs of another step. The step is
cut in two, and the part after the cut runs one step *behind*. In attention that part is `P @ V`:

    start S[i] = Q @ K[i]        start acc = P[i - 1] @ V[i - 1]
    P[i] = softmax(S[i])         while the second runs

Both parts are ordered together: start every MMA that can start, do all work that needs none which is running, and only
then wait for the oldest.

That holds the operands behind beside all of the step's results. A *lean* order starts the part behind first, and only
one MMA of its own before that part is done. It takes no more registers than the plain loop. Its work runs under the
MMAs of another warpgroup, and each warpgroup's turn is one unbroken run of MMAs.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import NamedTuple

from wavegen.ir import Node, Value
from wavegen.ir.analysis import carried_values
from wavegen.ir.attributes import DIM
from wavegen.ir.opcodes import POINTWISE, PURE
from wavegen.job import Job
from wavegen.layout.buffer import RING
from wavegen.layout.layout import layout_of
from wavegen.layout.mma_plan import PLAN

from .cut import FREE, Cut, is_work
from .dependences import continued_by, is_asynchronous, keeps_its_order, keeps_waves_apart, left_registers
from .pressure import WARPGROUP

_MOST_MMAS = 8  # a step with more has enough of its own to overlap
_MOST_EARLY = 32  # registers: what is left beside three tiles of 64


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
    lean: bool = False


def plan_step(loop: Node, users: dict[Value, list[Node]], job: Job) -> Step | None:
    """None if running a part behind would hide no work."""
    nodes = loop.blocks[0].nodes
    mmas = list(filter(is_asynchronous, nodes))
    if not 0 < len(mmas) <= _MOST_MMAS or not all(is_asynchronous(node) or keeps_waves_apart(node) for node in nodes):
        return None
    cut = Cut(loop, users, job)
    if not cut.behind or not cut.has_stages():
        return None
    if cut.doubled and any(mma[PLAN].metadata for mma in mmas):  # ptxas would let one's metadata overwrite another's
        return None
    if job.lean:
        return _lean_step(cut)
    order = _Order(cut)
    return Step(order.tasks, order.first_starts, cut.handed, cut.doubled, cut.copied()) if order.hides_work else None


def _lean_step(cut: Cut) -> Step | None:
    """None unless the step starts with several MMAs, and only MMAs run behind."""
    own = _with_late_work([node for node in cut.nodes if node not in cut.behind], cut)
    ahead = list(filter(is_asynchronous, takewhile(lambda node: not is_work(node), own)))
    if cut.doubled or len(ahead) < 2 or any(map(is_work, cut.behind)) or cut.job.waves == WARPGROUP:
        return None
    first, behind = own.index(ahead[0]), [mma for mma in cut.mmas if mma in cut.behind]
    early = _early_loads(own[first:], own[:first], cut)
    awaited = [value for mma in behind for value in (mma.result, *left_registers(mma))]
    order = [
        *(Task(node, True) for node in cut.nodes if node in cut.behind or node in cut.repeated),
        *(Task(node, False) for node in (*own[:first], *early, ahead[0])),
        Task(Node("mma_wait", awaited, {"pending": 0}), True),
        *(Task(node, False) for node in own[first + 1 :] if node not in early),
    ]
    starts = range(order.index(Task(behind[0], True)), order.index(Task(ahead[-1], False)) + 1)
    return Step(order, starts, cut.handed, doubled=False, copied=[], lean=True)


def _with_late_work(nodes: list[Node], cut: Cut) -> list[Node]:
    """Loads and elementwise work that need no MMA wait for their user: done early, they would hold registers."""
    after_mmas, placed = cut.downstream(cut.mmas), dict[Node, None]()
    waiting = {node for node in nodes if node.op in (*POINTWISE, "load") and node.result.dims} - after_mmas

    def place(node: Node) -> None:
        sources = [source for source in cut.sources[node] if source in waiting and source not in placed]
        awaited = [source.result for source in cut.sources[node] if is_asynchronous(source)]
        if awaited and node.op in POINTWISE and any(map(is_work, sources)):  # or a tile would be held across the wait
            placed[Node("mma_wait", awaited, {"pending": 0})] = None
        for source in sources:
            place(source)
        placed[node] = None

    for node in sorted(nodes, key=waiting.__contains__):
        place(node)
    return list(placed)


def _early_loads(nodes: list[Node], known: list[Node], cut: Cut) -> list[Node]:
    """An MMA with both operands in shared memory takes all its bandwidth. So a step's first loads come before that."""
    opening = set(takewhile(lambda node: not is_work(node), cut.nodes))
    loads = [node for node in nodes if node.op == "load" and node in opening and cut.sources[node][0] in known]
    held = accumulate(layout_of(load.result.tile).registers for load in loads)
    return [load for load, registers in zip(loads, held) if registers <= _MOST_EARLY]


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


class _Order:
    """A list schedule of one step's first part with the part behind of the step before."""

    def __init__(self, cut: Cut) -> None:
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
        self._place_all(self._with_sources(self._addends()))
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

    def _addends(self) -> list[Task]:
        """Loads of what meets the step's products, such as a bias. Later, MMAs would take their bandwidth."""
        shapes = [set(mma.node.result.dims) for mma in self.mmas if not mma.behind]
        loads = (task for task in self.all if task.node.op == "load" and not task.behind and self._is_ready(task))
        return [load for load in loads if set(load.node.result.dims) in shapes]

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
                self.hides_work |= is_work(task.node) and any(mma.behind != task.behind for mma in self.running)

    def _start_mmas(self) -> bool:
        """Make the operands of all that are ready, and then start them back to back, with those that continue them."""
        operands = (source for mma in filter(self._is_ready, self.mmas) for source in self.sources[mma])
        self._place_all(self._with_sources(source for source in operands if source.node.op != "wait"))
        first = len(self.tasks)

        def needs_no_work(mma: Task) -> bool:
            return self._is_ready(mma) and all(
                task.node.op in ("wait", *FREE) for task in self._with_sources([mma])[:-1]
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
