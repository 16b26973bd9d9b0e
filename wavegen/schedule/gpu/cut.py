"""Cuts a loop's step in two by its dependences. The part after the cut runs one step *behind*.

The cut comes before the last MMAs if work leads up to them, as a softmax or a dequantisation does. Otherwise it comes
after them, and what is done with their results runs behind.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from wavegen.ir import Node, Value
from wavegen.ir.analysis import carried_values
from wavegen.ir.opcodes import PURE
from wavegen.job import Job
from wavegen.layout.buffer import RING
from wavegen.layout.layout import layout_of

from .dependences import is_asynchronous, keeps_its_order, left_registers
from .pressure import WARPGROUP

_FEW_REGISTERS = 4  # a read this small, such as a row's scale, is worth holding for a step to hide its latency
_WORTH_HIDING = 32  # elements of results in a thread. Work on fewer is over before an MMA has got going
FREE = ("constant", "broadcast", "iota")
_REPACKING = ("cast", "convert", "rename", "permute", "pin")


def is_work(node: Node) -> bool:
    """Whether a node keeps the waves busy for about as long as an MMA might run."""
    has_matrix = any(len(value.dims) > 1 for value in (*node.inputs, *node.results))
    return has_matrix and node.op not in FREE and not is_asynchronous(node)


class Cut:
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

    def downstream(self, origins: Iterable[Node]) -> set[Node]:
        """The nodes that must follow one of these."""
        origins, reached = set(origins), set()
        for node in self.nodes:
            if any(source in origins or source in reached for source in self.sources[node]):
                reached.add(node)
        return reached

    def _choose(self) -> set[Node]:
        after_work = self.downstream(filter(is_work, self.nodes))
        following = {mma: self.downstream([mma]) for mma in self.mmas}
        before_work = [mma for mma in self.mmas if any(map(is_work, following[mma]))]
        if after_work.isdisjoint(self.mmas) and not before_work:
            return set()
        last = [mma for mma in self.mmas if following[mma].isdisjoint(self.mmas)]
        late = [mma for mma in last if mma in after_work or mma not in before_work]
        is_brief = sum(layout_of(mma.result.tile).registers for mma in last) < _WORTH_HIDING
        if not late and is_brief:
            return set()
        if is_brief and late == self.mmas and self._crowds_out(late):
            return set()
        behind = {*late, *self.downstream(late)} or {node for node in self.downstream(last) if node.op != "release"}
        if late:  # the followers' MMAs then run beside those behind, and hide more of the next step's work
            behind.update(node for node in self.nodes if node.op == "send")
        given = set(self.loop.blocks[0].results)
        for node in reversed(self.nodes):
            takers = [taker for taker in self.takers[node] if taker.op != "release"]
            if takers and behind.issuperset(takers) and given.isdisjoint(node.results) and self._follows(node, takers):
                behind.add(node)
        return behind | self.downstream(behind)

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
