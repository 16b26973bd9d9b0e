"""One warpgroup, the *leader*, computes what all need for their parts of a wide result. The others *follow*.

Where a tile has one warpgroup's rows, the warpgroups split its columns: in attention with 64 rows and values that are
512 wide, each of two holds 256 columns of the sums. Both need all the probabilities. To split the scores too would make
wgmmas so narrow that they wait for shared memory, and the row maxima would cross between the warpgroups. So the leader
computes the scores alone, and each side gets a loop of its own:

    leader                            followers
    S = Q @ K, P = softmax(S)
    send P and the rescaling     ->   receive them
    acc = acc * rescaling + P @ V     the same, for their columns

They take turns at the buffers, so the leader never waits for the followers' work.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from wavegen.ir import Graph, Node, Tile, Value, i32
from wavegen.ir.analysis import backward_slice, carried_values
from wavegen.ir.attributes import OVER
from wavegen.ir.opcodes import COMBINING, ELEMENTWISE, PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import RING, Buffer
from wavegen.layout.layout import Layout, layout_of
from wavegen.layout.mma_plan import PLAN, choose_atom, is_matrix_product, orient
from wavegen.simplify.access import ACCESS

from .pressure import WARPGROUP

# No barrier stands between such ops, so the two sides may run different ones.
_WITHOUT_EFFECT = {*PURE, *COMBINING, "permute", "read", "load", "pin", "if", "mma_chain"}


def leading_products(graph: Graph, job: Job) -> set[Node]:
    """The MMAs to plan for one warpgroup: those from which a loop's step computes the left operand of a wider one."""
    found: set[Node] = set()
    if job.waves > WARPGROUP and job.allows("turns") and job.allows("producer"):
        for loop in graph.walk():
            if loop.op == "for" and not any(node.op in ("for", "write") for node in loop.blocks[0].walk()):
                found |= _leading_in(loop, job)
    return found


def _leading_in(loop: Node, job: Job) -> set[Node]:
    step, shapes = set(loop.blocks[0].walk()), {}
    for node in loop.blocks[0].nodes:
        if node.op == "mma" and is_matrix_product(node, job.target):
            shape = orient(node, job.traced, job.tensors, job.extents, job.target)
            atom = choose_atom(shape, job.extents, job.waves)
            if atom.waves == WARPGROUP and job.extents[shape.rows] == atom.m:
                shapes[node] = shape
    lefts = [value for node, shape in shapes.items() for value in node.inputs[:2] if shape.rows in value.dims]
    sources: set[Value] = set()
    while lefts:  # through branches too
        fresh = set(backward_slice(lefts, step.__contains__)) - sources
        sources |= fresh
        lefts = [result for value in fresh if value.node in step for arm in value.node.blocks for result in arm.results]
    leading = {node for node in shapes if node.result in sources}
    widths = {node: job.extents[shape.columns] for node, shape in shapes.items()}
    widest = max((widths[node] for node in shapes.keys() - leading), default=0)
    return leading if all(widths[node] < widest for node in leading) else set()


def split_leader(graph: Graph, job: Job) -> Graph:
    """Decides `turns`, unless a loop that was planned for a leader cannot have one, and all would repeat its work."""
    if not graph.decisions.leader:
        return graph
    loops = (node for node in graph.walk() if node.op == "for" and OVER not in node)
    steps = {loop: _plan_step(loop, job) for loop in loops if any(map(_is_repeated, loop.blocks[0].nodes))}
    planned = {loop: step for loop, step in steps.items() if step}
    return _Splitter(graph, planned).run(graph) if planned and len(planned) == len(steps) else graph


def without_leader(job: Job) -> Job:
    return replace(job, schedule=replace(job.schedule, turns=False))


def _is_divided(value: Value) -> bool:
    """Whether warpgroups hold different elements."""
    digits = itertools.chain(*layout_of(value.tile).digits)
    return any(digit.owner == "wave" and digit.size * digit.stride > WARPGROUP for digit in digits)


def _is_repeated(node: Node) -> bool:
    return node.op == "mma_chain" and node[PLAN].atom.waves == WARPGROUP and not _is_divided(node.result)


@dataclass(frozen=True)
class _Step:
    led: set[Value]  # what only the leader computes
    sent: list[Value]  # those of them that the followers take
    leader: tuple[list[Node], list[Node]]  # its nodes before these change hands, and after
    follower: tuple[list[Node], list[Node]]


def _plan_step(loop: Node, job: Job) -> _Step | None:
    body = loop.blocks[0]
    for node in body.nodes:
        if node.op not in ("wait", "release") and any(_needs_order(inner, job) for inner in node.walk()):
            return None
    led, count = {node.result for node in body.nodes if _is_repeated(node)}, 0
    while count < (count := len(led)):  # what a step carries on leads to more in the next
        for node in body.nodes:
            if not led.isdisjoint(node.uses()) and not any(map(_is_divided, node.results)):
                led.update(node.results)
        led.update(carried for carried, result in zip(carried_values(loop), body.results) if result in led)
    shared = [node for node in body.nodes if led.isdisjoint(node.results)]
    sent = list(dict.fromkeys(value for node in shared for value in node.uses() if value in led))
    end = max((place for place, node in enumerate(body.nodes, 1) if not led.isdisjoint(node.results)), default=0)

    # A follower frees at once the stages that it has no use for.
    taken = {value for node in shared for value in node.uses()}
    unused = {node[RING] for node in shared if node.op == "wait" and node.result not in taken}
    early = dict.fromkeys(node for node in shared if node.op == "constant" or node.get(RING) in unused)
    follower = list(early), [node for node in shared if node not in early]
    return _Step(led, sent, (body.nodes[:end], body.nodes[end:]), follower) if sent else None


def _needs_order(node: Node, job: Job) -> bool:
    return node.op not in _WITHOUT_EFFECT or (ACCESS in node and job.storage(node[ACCESS].tensor) in job.written)


def _work_on(operand: Value, step: _Step) -> dict[Node, Layout]:
    """The elementwise nodes that make it, with its layout. In that, each link's fragment can be made by itself."""
    layout = layout_of(operand.tile)

    def is_alike(node: Node) -> bool:
        is_elementwise = node.op in ELEMENTWISE or node.op == "convert"
        return is_elementwise and node.result in step.led and layout_of(node.result.tile).digits == layout.digits

    return {node: layout for value in backward_slice([operand], is_alike) if (node := value.node) and is_alike(node)}


class _Splitter(Rewriter):
    def __init__(self, graph: Graph, steps: dict[Node, _Step]) -> None:
        super().__init__()
        self.steps, self.users, self.numbers = steps, graph.users(), itertools.count()
        self.decisions.turns = True
        self.layouts: dict[Node, Layout] = {}
        for step in steps.values():
            for value in step.sent:
                self.layouts |= _work_on(value, step)

    def default(self, node: Node) -> list[Value]:
        if node not in self.layouts or (tile := self.layouts[node].tile(node.result.dtype)) == node.result.type:
            return super().default(node)
        pieces = self.builder.emit(node.op, self.all(node.inputs), tile, **node.attrs)
        return [self.builder.emit("convert", [pieces], node.result.type)]

    def _buffers(self, values: Iterable[Value]) -> tuple[Buffer, ...]:
        return tuple(
            Buffer.swizzled(f"sent{next(self.numbers)}", value.tile, max(value.dims, key=layout_of(value.tile).run))
            for value in values
        )

    def _hand_over(self, values: Sequence[Value], buffers: tuple[Buffer, ...], *, leads: bool) -> None:
        if leads:
            self.builder.node("send", self.all(values), buffers=buffers)
        else:
            types = [value.type for value in values]
            self.bind(values, self.builder.node("receive", [], types, buffers=buffers).results)

    def on_for(self, loop: Node) -> list[Value]:
        if not (step := self.steps.get(loop)):
            return self.default(loop)
        builder, body, (start, stop, stride, *initial) = self.builder, loop.blocks[0], self.all(loop.inputs)
        finals = [result for result, last in zip(loop.results, body.results) if last in step.led and self.users[result]]
        in_step, at_end = self._buffers(step.sent), self._buffers(finals)

        def play(*, leads: bool) -> list[Value]:
            (before, after), skipped = (step.leader, set()) if leads else (step.follower, step.led)

            def run_step(*arguments: Value) -> list[Value]:
                self.bind(body.arguments, arguments)
                for node in before:
                    self.visit(node)
                self._hand_over(step.sent, in_step, leads=leads)
                for node in after:
                    self.visit(node)
                return [same if last in skipped else self[last] for same, last in zip(arguments[1:], body.results)]

            self.bind(loop.results, builder.loop(start, stop, stride, initial, run_step, **loop.attrs))
            if finals:
                self._hand_over(finals, at_end, leads=leads)
            return self.all(loop.results)

        is_leader = builder.apply("lt", builder.emit("wave", [], Tile(i32)), WARPGROUP)
        return builder.branch(is_leader, lambda: play(leads=True), lambda: play(leads=False))
