"""How many stages each kind of buffer gets: at first, and where shared memory is short."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from wavegen.ir import Graph
from wavegen.ir.source import Schedule
from wavegen.job import Job

from .tiles import LARGE_WORKGROUP, matrix_products


def with_first_stages(job: Job) -> Job:
    """Four with TMA, and fewer without.

    There several workgroups share a multiprocessor and hide each other's loads, and memory is better spent on that.
    """
    schedule, tma = job.schedule, job.target.tma
    return replace(
        job,
        stages=schedule.stages or (4 if tma else 3 if len(matrix_products(job.traced, job.target)) == 1 else 2),
        outer_stages=2 if tma and (job.waves >= LARGE_WORKGROUP or schedule.persistent) else 1,
        write_stages=2 if tma and schedule.staged_writes is not False else 0,
    )


def excess(job: Job, graph: Graph) -> float:
    """The shared memory that is needed, as a multiple of what there is."""
    return graph.decisions.shared_bytes / job.target.shared_bytes


def is_far_from_fitting(job: Job, graph: Graph) -> bool:
    """Whether half of all memory would still be too much. The least choice is then tried before those in between."""
    return excess(job, graph) > 2


def fit_stages(job: Job, build: Callable[[Job], Graph]) -> tuple[Job, Graph]:
    """The job with as many stages as fit, or with the fewest."""
    graph = build(job)
    if job.outer_stages > 1 and not graph.decisions.persistent:  # there is no next tile to load for
        graph = build(job := replace(job, outer_stages=1))
    if excess(job, graph) <= 1:
        return job, graph
    choices, built = with_less_memory(job, graph), {0: graph}
    if len(choices) > 1 and is_far_from_fitting(job, graph):
        built[len(choices) - 1] = graph = build(choices[-1])
        if excess(job, graph) > 1:
            return choices[-1], graph
    for number, job in enumerate(choices):
        if excess(job, graph := built.get(number) or build(job)) <= 1:
            break
    return job, graph


def with_less_memory(job: Job, graph: Graph) -> list[Job]:
    """The job, and then versions of it that need less shared memory, the fastest first."""
    jobs = _with_fewer_stages(job)
    return [*jobs, replace(jobs[-1], exchanges=False)] if graph.decisions.exchanges else jobs


def _with_fewer_stages(job: Job) -> list[Job]:
    if not any(node.op == "mma" for node in job.traced.graph.walk()):
        return [job]
    counts = [job.stages] if job.schedule.stages else list(range(job.stages, 1, -1))
    jobs = [
        replace(job, stages=count, outer_stages=outer) for count in counts for outer in range(job.outer_stages, 0, -1)
    ]
    writes = range(job.write_stages, bool(job.schedule.staged_writes) - 1, -1)
    jobs += [replace(jobs[-1], write_stages=count) for count in writes[1:]]
    if job.target.tma and not job.schedule.stages:  # one stage is enough for what goes to registers at once
        jobs += [replace(jobs[-1], auxiliary_stages=1, write_stages=count) for count in writes]
    return jobs


def without_loading_ahead(schedule: Schedule, graph: Graph) -> Iterator[Schedule]:
    """The last resorts of a kernel with many operands, as an unrolled loop has.

    What is loaded ahead keeps its memory for the whole kernel, while what is loaded at its use shares it.
    """
    if graph.decisions.producer and schedule.producer is None:
        yield (schedule := replace(schedule, producer=False))
    # Tiles that the user chose are better refused than run this slowly.
    if schedule.stages is None and not schedule.bound and any(node.op in ("fill", "copy") for node in graph.walk()):
        yield replace(schedule, stages=1)
