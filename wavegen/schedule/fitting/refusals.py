"""Why an option that `configure` demanded did not come about."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from wavegen.ir import Graph, Node, ScheduleError
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import ATOMIC, DIM, TENSOR
from wavegen.ir.program import PART
from wavegen.job import Job
from wavegen.layout.mma_plan import PLAN
from wavegen.schedule.gpu.pressure import WARPGROUP
from wavegen.schedule.obstacles import against_best_atom, against_tensor_cores, against_tma
from wavegen.simplify.access import ACCESS

# Each function below yields causes, with the node that each is about. The first one is the one to tell.
Causes = Iterator[tuple[str | None, Node | None]]


def refusal(option: str, job: Job, graph: Graph) -> ScheduleError:
    cause, node = next(each for each in _CAUSES[option](job, graph) if each[0])
    message = f"{option}={getattr(job.schedule, option)} cannot be met: {cause}"
    return ScheduleError(message, node.location if node else None)


def _nodes(graph: Graph, *ops: str) -> list[Node]:
    return [node for node in graph.walk() if node.op in ops]


def _switched_off(job: Job, option: str) -> Causes:
    if not job.allows(option):
        yield f"it needs {option}, which is False", None


def _products(job: Job) -> Causes:
    """If none of them is on the tensor cores."""
    causes = [(against_tensor_cores(node, job), node) for node in _nodes(job.traced.graph, "mma")]
    if not causes:
        yield "the kernel has no wg.mma", None
    elif all(cause for cause, _ in causes):
        yield f"this product is not on the tensor cores: {causes[0][0]}", causes[0][1]


def _producer(job: Job, graph: Graph) -> Causes:
    if not job.target.tma:
        yield f"{job.target.name} has no TMA", None
    yield from _switched_off(job, "producer")
    if job.waves >= job.target.max_waves:
        yield f"{job.waves} waves leave no room for a producer", None
    reads = [node for node in _nodes(graph, "read", "copy") if node.op == "copy" or len(node.result.dims) > 1]
    for read in reads if _nodes(job.traced.graph, "mma") else ():
        name = read[ACCESS].tensor
        cause = "the kernel also writes it" if name in job.written else against_tma(read[ACCESS], job)
        yield cause and f"TMA cannot load {name}: {cause}", read
    yield from _products(job)
    yield "no operand is a box of a tensor, at a place that is known before the MMAs", next(iter(reads), None)


def _against_rotation(graph: Graph) -> Causes:
    for loop in (loop for loop in _nodes(graph, "for") if DIM in loop):
        if any(node.op == "mma_start" for node in loop.blocks[0].nodes):
            for node in loop.blocks[0].walk():
                if node.op == "store":
                    yield "this value passes between waves through shared memory, so its loop cannot be rotated", node
                elif node.op == "for":
                    yield "this loop lies in another, which so cannot be rotated", node


def _pipeline(job: Job, graph: Graph) -> Causes:
    if not job.target.atoms[0].reads_shared:
        yield f"{job.target.name} has no asynchronous MMA", None
    yield from _switched_off(job, "pipeline")
    yield from _products(job)
    products = [node for node in graph.walk() if PLAN in node]
    if not any(node[PLAN].atom.reads_shared for node in products):
        yield against_best_atom(products[0][PLAN], job), products[0]
    if not graph.decisions.producer:
        yield from _producer(job, graph)
    if job.stages == 1:
        yield "with one stage, a step's MMAs must end before the next step's loads start", None
    if not job.rotates:
        yield "a second step in flight would spill registers", products[0]
    yield from _against_rotation(graph)
    yield "the result of this MMA is needed before another can start", products[0]


def _turns(job: Job, graph: Graph) -> Causes:
    if not graph.decisions.pipeline:
        yield from _pipeline(job, graph)
    if job.waves <= WARPGROUP:
        yield f"{job.waves} waves are a single warpgroup", None
    if not job.rotates:
        yield "rotating the loop would spill registers", None
    yield from _against_rotation(graph)
    yield "no loop has elementwise work that can run under its MMAs", _nodes(job.traced.graph, "mma")[0]


def _cluster(job: Job, graph: Graph) -> Causes:
    if graph.decisions.splits > 1:
        yield "with splits, it needs a workspace", None
    if not graph.decisions.producer:
        yield from _producer(job, graph)
    if not (loops := [loop for loop in _nodes(graph, "for") if DIM in loop]):
        yield "only a loop's loads are shared, and the kernel has no loop", None
    if graph.decisions.ranges or graph.decisions.skip:
        yield "neighbouring tiles may take different steps of this loop", loops[0]
    yield "no TMA load of this loop is the same in two neighbouring tiles", loops[0]


def _staged_writes(job: Job, graph: Graph) -> Causes:
    if not job.target.tma:
        yield f"{job.target.name} has no TMA", None
    yield from _products(job)
    accessed = [job.storage(node[TENSOR]) for node in _nodes(job.traced.graph, "read", "write")]
    writes = [node for node in _nodes(graph, "write") if len(node.inputs[0].dims) == 2]
    for write in writes:
        (value, valid, *_), access = write.inputs, write[ACCESS]
        cause = against_tma(access, job)
        if accessed.count(access.tensor) > 1:
            cause = "the kernel has another access to it"
        elif value.dtype.bytes not in (2, 4):
            cause = f"{value.dtype} has neither 16 nor 32 bits"
        elif not cause and valid.dims:
            cause = "its condition differs within a tile"
        elif not (cause or write.get(ATOMIC)) and any(
            write in loop.walk() for loop in _nodes(graph, "for") if DIM in loop
        ):
            cause = "a loop's steps may write the same elements"
        yield cause and f"TMA cannot store {access.tensor}: {cause}", write
    yield "no write is of an MMA's result that all waves share", next(iter(writes), None)


def _conditions(job: Job) -> Causes:
    if not _nodes(job.traced.graph, "where"):
        yield "no loop has a `where`", None


def _ranges(job: Job, graph: Graph) -> Causes:
    yield from _conditions(job)
    yield "no term of this `where` bounds the loop's index", _nodes(job.traced.graph, "where")[0]


def _skip(job: Job, graph: Graph) -> Causes:
    yield from _conditions(job)
    conditions = _nodes(job.traced.graph, "where")
    for value in backward_slice(term for condition in conditions for term in condition.inputs):
        if (read := value.made_by("read")) and job.storage(read[TENSOR]) in job.written:
            yield f"the `where` reads {read[TENSOR]}, which the kernel also writes", read
    yield "no term of this `where` can be tested for a whole tile ahead of its step", conditions[0]


def _balance(job: Job, graph: Graph) -> Causes:
    yield from _switched_off(job, "ranges")
    if not graph.decisions.ranges:
        yield from _ranges(job, graph)
    conditions = _nodes(job.traced.graph, "where")
    if graph.decisions.splits > 1 or PART in job.traced.grid:
        yield "with splits, a tile's place moves both bounds of each part's steps", conditions[0]
    yield "no grid dim with a tile above 1 moves just one of this loop's bounds", conditions[0]


def _interior(job: Job, graph: Graph) -> Causes:
    yield "the kernel has no mask of 8 or more elements a thread that only some tiles need", None


def _lane_sums(job: Job, graph: Graph) -> Causes:
    sums = [node for loop in _nodes(job.traced.graph, "iterate") for node in loop.walk() if node.op == "reduce"]
    if not sums:
        yield "no loop has a reduction", None
    yield "this reduction must be carried from its identity, cross lanes, and have no other user in the loop", sums[0]


_CAUSES: dict[str, Callable[[Job, Graph], Causes]] = {
    "producer": _producer,
    "pipeline": _pipeline,
    "turns": _turns,
    "cluster": _cluster,
    "staged_writes": _staged_writes,
    "ranges": _ranges,
    "skip": _skip,
    "balance": _balance,
    "interior": _interior,
    "lane_sums": _lane_sums,
}
