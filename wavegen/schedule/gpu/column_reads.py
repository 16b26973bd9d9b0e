"""A *column read* takes one element from each of a tensor's rows, and the next in the next step, as for scales.

Each row costs the cache a cycle, and the four lanes that hold a row of an MMA's operand would all read the same. So
they read the elements of four steps, in every fourth step, and hand them round.
"""

from __future__ import annotations

from dataclasses import replace

from wavegen.ir import Graph, Node, Tile, Value, i32
from wavegen.ir.analysis import defined_in
from wavegen.ir.attributes import DIM
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.layout import Digit, Layout, layout_of
from wavegen.simplify.access import ACCESS

from .dependences import is_asynchronous, left_registers
from .prefetch import predictable_reads

STEPS = "(steps)"  # the dim along which the lanes differ
_LANES = Digit(4, "lane", 1)
_MOST_ROWS = 4  # of a thread. Each takes a register all through the loop


def spread_column_reads(graph: Graph, job: Job) -> Graph:
    loops = (node for node in graph.walk() if node.op == "for" and DIM in node and _computes_operands(node))
    chosen = {loop: reads for loop in loops if (reads := _column_reads(loop, job))}
    return _Spreader(chosen, job).run(graph) if chosen else graph


def _computes_operands(loop: Node) -> bool:
    """Whether its MMAs all wait for operands that it computes, and so for each instruction that this takes."""
    mmas = list(filter(is_asynchronous, loop.blocks[0].nodes))
    return bool(mmas) and all(map(left_registers, mmas)) and loop.inputs[2].constant == 1


def _column_reads(loop: Node, job: Job) -> list[Node]:
    inside, index, found = defined_in(loop), loop.blocks[0].arguments[0], []
    for read in predictable_reads(loop, job):
        access, layout = read[ACCESS], layout_of(read.result.tile)
        signature = job.signature(access.tensor)
        if (unit := signature.unit_axis) is None or signature.packed_axis is not None:
            continue
        moving = [number for number, base in enumerate(read.inputs) if base in inside]
        is_column = moving == [unit] and read.inputs[unit] is index and not access.axes[unit].walk
        strides = [digit.stride for digits in layout.digits for digit in digits if digit.owner == "lane"]
        if is_column and min(strides, default=0) >= _LANES.size and layout.registers <= _MOST_ROWS:
            found.append(read)
    return found


def _spread(column: Value) -> Tile:
    layout = layout_of(column.tile)
    return Layout.of({**dict(zip(layout.dims, layout.digits)), STEPS: [_LANES]}).tile(column.dtype)


class _Spreader(Rewriter):
    def __init__(self, chosen: dict[Node, list[Node]], job: Job) -> None:
        super().__init__()
        self.chosen, self.job = chosen, job

    def _four_steps(self, read: Node, first: Value) -> Value:
        """The range is checked, since the last of them may never run."""
        access = read[ACCESS]
        unit, axes = self.job.signature(access.tensor).unit_axis, list(access.axes)
        assert unit is not None
        axes[unit] = replace(axes[unit], walk=STEPS, plain=False, checked=True)
        bases = [first if number == unit else self[base] for number, base in enumerate(read.inputs)]
        self.builder.location = read.location
        return self.builder.emit("read", bases, _spread(read.result), access=replace(access, axes=tuple(axes)))

    def on_for(self, loop: Node) -> list[Value]:
        if loop not in self.chosen:
            return self.default(loop)
        builder, body, reads, count = self.builder, loop.blocks[0], self.chosen[loop], len(loop.results)
        start, stop, stride, *initial = self.all(loop.inputs)

        def step(index: Value, *carried: Value) -> list[Value]:
            self.bind(body.arguments, [index, *carried])
            held, lane = (
                carried[count:],
                builder.apply("and", builder.cast(builder.sub(index, start), i32), _LANES.size - 1),
            )
            for read, tile in zip(reads, held):
                builder.location = read.location
                self.bind(read.results, [builder.emit("hand_round", [tile, lane], read.result.type, dim=STEPS)])
            following = builder.branch(
                builder.apply("eq", lane, _LANES.size - 1),
                lambda: [self._four_steps(read, builder.add(index, 1)) for read in reads],
                lambda: held,
            )
            for node in body.nodes:
                if node not in reads:
                    self.visit(node)
            return [*self.all(body.results), *following]

        first = builder.branch(  # only steps that run have valid positions
            builder.apply("lt", start, stop),
            lambda: [self._four_steps(read, start) for read in reads],
            lambda: [builder.constant(0, _spread(read.result)) for read in reads],
        )
        builder.location = loop.location
        return builder.loop(start, stop, stride, [*initial, *first], step, **loop.attrs)[:count]
