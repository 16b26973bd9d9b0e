"""Finds the largest tiles and the most stages that fit the device, by trying them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from wavegen.ir import Graph, ScheduleError
from wavegen.ir.divided import Extents, divisor_of, undivided
from wavegen.ir.source import Schedule, Signature, Traced
from wavegen.job import Job
from wavegen.schedule.gpu.leader import without_leader
from wavegen.schedule.gpu.pressure import SLACK_FOR_THE_MODEL, register_pressure, spilled
from wavegen.targets import Target

from .refusals import refusal
from .stages import (
    excess,
    fit_stages,
    is_far_from_fitting,
    with_first_stages,
    with_less_memory,
    without_loading_ahead,
)
from .tiles import check_sparse_tiles, choose_waves, first_extents, granules, largest_tile, unrolled_ops, whole_sizes

_LARGEST_TILE = 1 << 17  # elements; in f32 that is twice a multiprocessor's registers
_MOST_UNROLLED_OPS = 1 << 19  # a thread's, counted by the element: 512 ops on `_MOST_REGISTERS` each
_MOST_REGISTERS = 1024  # a thread's, spilled ones included; past this, compiling takes minutes
_BESIDE_RUNNING_MMAS = 24  # a thread's first registers, which ptxas gives to no wgmma
_SWITCHES = (
    "producer",
    "pipeline",
    "turns",
    "persistent",
    "balance",
    "staged_writes",
    "ranges",
    "skip",
    "interior",
    "lane_sums",
)


def fit(
    traced: Traced, signature: Signature, schedule: Schedule, target: Target, build: Callable[[Job], Graph]
) -> tuple[Job, Graph]:
    choice = signature.choice
    schedule = schedule.retiled(dict.fromkeys(schedule.open_dims, 1) | dict(choice.tiles))
    if options := dict[str, Any](choice.options):
        with suppress(ScheduleError):  # the model sees only the traced graph, and the passes have the last word
            return _fit_schedule(traced, signature, replace(schedule, **options), target, build)
    return _fit_schedule(traced, signature, schedule, target, build)


def _fit_schedule(
    traced: Traced, signature: Signature, schedule: Schedule, target: Target, build: Callable[[Job], Graph]
) -> tuple[Job, Graph]:
    if target.serial:  # a GPU's schedule means nothing here, and binds nothing
        schedule = Schedule(
            schedule.grid, schedule.loop, ranges=schedule.ranges, skip=schedule.skip, interior=schedule.interior
        )
    if schedule.waves and schedule.waves > target.max_waves:
        raise ScheduleError(f"waves={schedule.waves}, but a workgroup of {target.name} has at most {target.max_waves}")
    check_sparse_tiles(traced, schedule, target)
    sizes = whole_sizes(traced, dict(signature.sizes))
    extents = first_extents(traced, sizes, schedule, target)

    slack = SLACK_FOR_THE_MODEL if signature.choice.tiles else 0

    def search(schedule: Schedule) -> tuple[Job, Graph]:
        return _fit_tiles(partial(_first_job, traced, signature, schedule, target, sizes), extents, build, slack)

    job, graph = search(schedule)
    if excess(job, graph) <= 1:
        return job, graph
    for fallback in without_loading_ahead(schedule, graph):
        with suppress(ScheduleError):  # the user is told of the schedule that was asked for
            if excess(*(found := search(fallback))) <= 1:
                return found
    _refuse_memory(job, graph.decisions.shared_bytes)


def _fit_tiles(
    job_for: Callable[[dict[str, int]], Job], extents: dict[str, int], build: Callable[[Job], Graph], slack: int
) -> tuple[Job, Graph]:
    """The first that fits. If shared memory is short even for the smallest tiles, then those."""
    spilling: list[tuple[Job, Graph]] = []
    smallest_fit = False
    while True:
        job = job_for(extents)
        elements, node = largest_tile(job.traced, job.extents)
        if elements > _LARGEST_TILE * (2 if job.target.serial else 1):
            assert node is not None
            extents = _shrunk(job, node.results[0].dims) or _refuse_unrolling(job)
            continue
        if not job.target.serial and (count := unrolled_ops(job)) > _MOST_UNROLLED_OPS:
            extents = _shrunk(job, _dims_in_registers(job)) or _refuse_length(job, count)
            continue
        job, graph = fit_stages(job, build)
        if excess(job, graph) > 1:
            if not (smaller := _shrunk(job, tuple(extents))):
                return job, graph
            extents = smaller
            if is_far_from_fitting(job, graph) and not smallest_fit:
                while smaller:
                    smaller = _shrunk(job := job_for(smaller), tuple(extents))
                job = with_less_memory(job, graph)[-1]
                if not (smallest_fit := excess(job, graph := build(job)) <= 1):
                    return job, graph
            continue
        if graph.decisions.rotated and spilled(graph, job, _BESIDE_RUNNING_MMAS):
            if (lean := build(replace(job, lean=True))).decisions.rotated:
                job, graph = replace(job, lean=True), lean
        if graph.decisions.rotated and not job.schedule.turns and spilled(graph, job) > SLACK_FOR_THE_MODEL * job.lean:
            job = replace(job, rotates=False, lean=False)
            graph = build(job)
        if graph.decisions.leader and not job.schedule.turns and spilled(graph, job):
            if excess(equals := without_leader(job), split := build(equals)) <= 1:
                job, graph = equals, split
        if spilled(graph, job) > (SLACK_FOR_THE_MODEL if job.lean else slack):
            if register_pressure(graph) <= _MOST_REGISTERS:
                spilling.append((job, graph))
            if smaller := _shrunk(job, _dims_in_registers(job)):
                extents = smaller
                continue
            if not spilling:
                _refuse_unrolling(job)
            job, graph = _largest_of_least_spilling(spilling)
        _check_demands(job, graph)
        return job, graph


def _largest_of_least_spilling(tried: list[tuple[Job, Graph]]) -> tuple[Job, Graph]:
    """Where the smallest tiles spill too, they are not the cause. Each halving doubles the steps, so it must pay."""
    spills = [spilled(graph, job) for job, graph in tried]
    return next(each for each, count in zip(tried, spills) if count <= 1.5 * min(spills))


def _first_job(
    traced: Traced,
    signature: Signature,
    schedule: Schedule,
    target: Target,
    sizes: dict[str, int],
    roots: dict[str, int],
) -> Job:
    tensors = dict(signature.tensors)
    extents = Extents({dim: extent for dim, extent in roots.items() if divisor_of(dim) == 1})
    extents |= {twin: roots[root] for twin, root in traced.twins.items() if root in roots}
    extents |= {dim: extents[dim] for each in traced.tensors.values() for dim in each.dims if undivided(dim) in extents}
    waves = schedule.waves or choose_waves(traced, tensors, extents, target)
    job = Job(traced, target, schedule, tensors, sizes, signature.index_dtype, extents, waves)
    return with_first_stages(job)


def _dims_in_registers(job: Job) -> tuple[str, ...]:
    """All but the dims that only operands in shared memory have."""
    nodes = list(job.traced.graph.walk())
    return tuple(
        {
            dim: None
            for node in nodes
            if node.op not in ("read", "index", "decompress")
            for value in node.results
            for dim in value.dims
        }
        or job.extents
    )


def _shrunk(job: Job, dims: tuple[str, ...]) -> dict[str, int] | None:
    """The extents with the largest free tile among these dims halved. A shorter step costs less than a smaller tile."""
    traced, least = job.traced, granules(job.traced, job.target)
    floors = {dim: least.get(dim, 1) for dim in map(traced.leader, dims)}
    free = [
        dim
        for dim in (*traced.loops, *traced.grid)
        if dim in floors and dim not in job.schedule.bound and job.extents[dim] > floors[dim]
    ]
    if not free:
        return None
    dim = max(free, key=lambda dim: job.extents[dim] * (2 if dim in traced.loops else 1))
    power_below = 1 << (job.extents[dim] - 1).bit_length() - 1
    return {name: extent for name, extent in job.extents.items() if name not in traced.twins} | {dim: power_below}


def _tiles(job: Job) -> str:
    return ", ".join(f"{dim}={extent}" for dim, extent in job.extents.items() if dim not in job.traced.units)


def _advice(job: Job, dims: tuple[str, ...]) -> str:
    dim = job.traced.leader(max(dims, key=job.extents.__getitem__))
    if dim in job.sizes:
        return f"{dim} is held whole, with {job.sizes[dim]} elements: loop over it, with @wg.iterate({dim})"
    return f"configure a smaller tile for {dim}"


def _refuse_unrolling(job: Job) -> NoReturn:
    elements, node = largest_tile(job.traced, job.extents)
    assert node is not None
    raise ScheduleError(
        f"a tile of {elements} elements is too large to unroll; {_advice(job, node.results[0].dims)}", node.location
    )


def _refuse_length(job: Job, count: int) -> NoReturn:
    raise ScheduleError(
        f"with tiles {_tiles(job)}, the kernel unrolls to {count} ops in each thread, and the limit is"
        f" {_MOST_UNROLLED_OPS}; turn Python loops into @wg.iterate, or {_advice(job, _dims_in_registers(job))}"
    )


def _refuse_memory(job: Job, needed: int) -> NoReturn:
    stages = f" in {job.stages} stages" if job.schedule.stages else ""
    raise ScheduleError(
        f"tiles {_tiles(job)}{stages} need {needed} bytes of shared memory, but the limit on {job.target.name} is"
        f" {job.target.shared_bytes}; {'use fewer stages, or ' if stages else ''}{_advice(job, tuple(job.extents))}"
    )


def _check_demands(job: Job, graph: Graph) -> None:
    for option in () if job.target.serial else _SWITCHES:
        if getattr(job.schedule, option) and not getattr(graph.decisions, option):
            raise refusal(option, job, graph)
    if job.schedule.cluster == 2 and graph.decisions.cluster != 2:
        raise refusal("cluster", job, graph)


def resolved_schedule(job: Job, graph: Graph) -> Schedule:
    """The schedule with every choice filled in."""
    return replace(
        job.schedule,
        grid=tuple((dim, job.tile(dim)) for dim in job.traced.grid),
        loop=tuple((dim, job.tile(dim)) for dim in job.traced.loops),
        waves=job.waves,
        stages=job.stages,
        **{option: getattr(graph.decisions, option) for option in ("cluster", "splits", "band", *_SWITCHES)},
    )
