"""Split-K: the workgroups of a cluster each take part of a loop of MMAs, and the first adds up their results."""

from __future__ import annotations

from wavegen.ir import Block, Graph, Node, ScheduleError, Tile, Value, i32
from wavegen.ir.analysis import carried_values
from wavegen.ir.attributes import SCANS
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import Buffer


def split_loop(graph: Graph, job: Job) -> Graph:
    splits = job.schedule.splits or 1
    if splits == 1:
        return graph
    loop = next((node for node in graph.body.nodes if node.op == "for" and SCANS not in node), None)
    if splits > job.target.max_cluster:
        raise ScheduleError(f"splits={splits} needs clusters of {splits} workgroups, which {job.target.name} lacks")
    if loop is None or not _only_accumulates(loop, graph):
        raise ScheduleError(
            f"splits={splits} needs a first loop that only accumulates MMAs, with no write before its end"
        )
    return _Splitter(loop, splits).run(graph)


def _only_accumulates(loop: Node, graph: Graph) -> bool:
    users, earlier = graph.users(), graph.body.nodes[: graph.body.nodes.index(loop) + 1]
    return not any(inner.op in ("write", "print") for node in earlier for inner in node.walk()) and all(
        (mma := result.made_by("mma"))
        and mma.inputs[2:] == [carried]
        and users[carried] == [mma]
        and users[result] == [loop]
        and result.dims
        and result.dtype.is_float
        for carried, result in zip(carried_values(loop), loop.blocks[0].results)
    )


class _Splitter(Rewriter):
    def __init__(self, loop: Node, splits: int) -> None:
        super().__init__()
        self.loop, self.splits = loop, splits
        self.decisions.splits = splits

    def emit_body(self, body: Block) -> None:
        builder, loop, place = self.builder, self.loop, body.nodes.index(self.loop)
        for node in body.nodes[:place]:
            self.visit(node)
        builder.location = loop.location
        rank = builder.apply("urem", builder.emit("workgroup_id", [], Tile(i32)), self.splits)
        is_first, zero = builder.apply("eq", rank, 0), builder.constant(0)
        start, stop, step, *initial = self.all(loop.inputs)
        share = builder.ceil_div(builder.apply("max", builder.sub(stop, start), 0), self.splits)
        start = builder.mad(builder.cast(rank, start.dtype), share, start)
        parts = builder.loop(
            start,
            builder.apply("min", builder.add(start, share), stop),
            step,
            [value if value.constant == 0 else builder.select(is_first, value, 0) for value in initial],
            lambda *state: self.inline(loop.blocks[0], state),
            **loop.attrs,
        )
        buffers = [Buffer.swizzled(f"part{number}", part.tile, part.dims[-1]) for number, part in enumerate(parts)]
        for part, buffer in zip(parts, buffers):
            builder.node("store", [part, zero], buffer=buffer)
        builder.node("cluster_barrier")

        def add_up() -> list[Value]:
            totals = list(parts)
            for other in range(1, self.splits):
                for number, buffer in enumerate(buffers):
                    theirs = builder.emit("load", [zero], parts[number].type, buffer=buffer, rank=other)
                    totals[number] = builder.add(totals[number], theirs)
            return totals

        def finish() -> None:
            for node in body.nodes[place + 1 :]:
                self.visit(node)

        self.bind(loop.results, builder.branch(is_first, add_up, lambda: parts))
        builder.node("cluster_barrier")  # the others' memory must outlive those loads
        builder.branch(is_first, finish)
