"""Finds the largest tiles and the most stages that fit the device, by trying them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from wavegen.ir import Graph, ScheduleError
from wavegen.ir.divided import divisor_of, undivided
from wavegen.ir.source import Schedule, Signature, Traced
from wavegen.job import Job
from wavegen.targets import Target

from .pressure import register_budget, register_pressure
from .tiles import check_sparse_tiles, choose_waves, first_extents, granules, largest_tile, matrix_products, whole_sizes

_LARGEST_TILE = 1 << 17  # elements
_REGISTERS_FOR_SCALARS = 16
_MOST_REGISTERS = 1024  # a thread's, spilled ones included; past this, compiling takes minutes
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
    if target.serial:  # a GPU's schedule means nothing here, and binds nothing
        schedule = Schedule(
            schedule.grid, schedule.loop, ranges=schedule.ranges, skip=schedule.skip, interior=schedule.interior
        )
    if schedule.waves and schedule.waves > target.max_waves:
        raise ScheduleError(f"waves={schedule.waves}, but a workgroup of {target.name} has at most {target.max_waves}")
    check_sparse_tiles(traced, schedule, target)
    sizes = whole_sizes(traced, dict(signature.sizes))
    extents = first_extents(traced, sizes, schedule, target)
    spilling: list[tuple[Job, Graph]] = []
    while True:
        job = _first_job(traced, signature, schedule, target, sizes, extents)
        elements, node = largest_tile(traced, job.extents)
        if elements > _LARGEST_TILE * (2 if target.serial else 1):
            assert node is not None
            extents = _shrunk(job, node.results[0].dims) or _refuse_unrolling(job)
            continue
        job, graph = _within_memory(job, build)
        needed = graph.attrs["shared_bytes"]
        if needed > target.shared_bytes:
            extents = _shrunk(job, tuple(extents)) or _refuse_memory(job, needed)
            continue
        if graph.attrs.get("rotated") and not schedule.turns and _spills(graph, job):
            job = replace(job, rotates=False)
            graph = build(job)
        if _spills(graph, job):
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


def _spills(graph: Graph, job: Job) -> int:
    """How many registers of a thread do not fit."""
    if job.target.serial:
        return 0
    return max(register_pressure(graph) + _REGISTERS_FOR_SCALARS - register_budget(graph, job), 0)


def _largest_of_least_spilling(tried: list[tuple[Job, Graph]]) -> tuple[Job, Graph]:
    """Where the smallest tiles spill too, they are not the cause. Each halving doubles the steps, so it must pay."""
    spills = [_spills(graph, job) for job, graph in tried]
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
    extents = roots | {twin: roots[root] for twin, root in traced.twins.items() if root in roots}
    for dim in (dim for tensor in traced.tensors.values() for dim in tensor.dims if undivided(dim) in extents):
        extents[dim] = max(extents[undivided(dim)] // divisor_of(dim), 1)
    waves = schedule.waves or choose_waves(traced, tensors, extents, target)
    # Where several workgroups share a multiprocessor, they hide each other's loads, and memory is better spent on that.
    stages = 4 if target.tma else 3 if len(matrix_products(traced, target)) == 1 else 2
    write_stages = 2 if target.tma and schedule.staged_writes is not False else 0
    outer_stages = 2 if target.tma and (waves >= 8 or schedule.persistent) else 1
    return Job(
        traced, target, schedule, tensors, sizes, extents, waves, schedule.stages or stages, outer_stages, write_stages
    )


def _within_memory(job: Job, build: Callable[[Job], Graph]) -> tuple[Job, Graph]:
    """The job with as many stages as fit, or with the fewest."""
    graph = build(job)
    if job.outer_stages > 1 and not graph.attrs["persistent"]:  # there is no next tile to load for
        graph = build(job := replace(job, outer_stages=1))
    for thriftier in _thriftier(job) if matrix_products(job.traced, job.target) else ():
        if graph.attrs["shared_bytes"] <= job.target.shared_bytes:
            break
        job, graph = thriftier, build(thriftier)
    return job, graph


def _thriftier(job: Job) -> list[Job]:
    """Versions of a job that need less shared memory, the fastest first."""
    counts = [job.stages] if job.schedule.stages else list(range(job.stages, 1, -1))
    jobs = [
        replace(job, stages=count, outer_stages=outer) for count in counts for outer in range(job.outer_stages, 0, -1)
    ]
    writes = range(job.write_stages, bool(job.schedule.staged_writes) - 1, -1)
    jobs += [replace(jobs[-1], write_stages=count) for count in writes[1:]]
    if job.target.tma and not job.schedule.stages:  # one stage is enough for what goes to registers at once
        jobs += [replace(jobs[-1], rider_stages=1, write_stages=count) for count in writes]
    return jobs[1:]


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


def _refuse_unrolling(job: Job) -> dict[str, int]:
    elements, node = largest_tile(job.traced, job.extents)
    assert node is not None
    raise ScheduleError(
        f"a tile of {elements} elements is too large to unroll; {_advice(job, node.results[0].dims)}", node.location
    )


def _refuse_memory(job: Job, needed: int) -> dict[str, int]:
    stages = f" in {job.stages} stages" if job.schedule.stages else ""
    raise ScheduleError(
        f"tiles {_tiles(job)}{stages} need {needed} bytes of shared memory, but the limit on {job.target.name} is"
        f" {job.target.shared_bytes}; {'use fewer stages, or ' if stages else ''}{_advice(job, tuple(job.extents))}"
    )


def _check_demands(job: Job, graph: Graph) -> None:
    for option in () if job.target.serial else _SWITCHES:
        if getattr(job.schedule, option) and not graph.attrs.get(option):
            raise ScheduleError(
                f"{option}=True cannot be met: on {job.target.name}, nothing in this kernel and its arguments suits it"
            )
    if job.schedule.cluster == 2 and graph.attrs["cluster"] != 2:
        raise ScheduleError(
            "cluster=2 cannot be met: it needs a loop whose TMA loads are the same in two neighbouring tiles"
        )


def resolved_schedule(job: Job, graph: Graph) -> Schedule:
    """The schedule with every choice filled in."""
    return replace(
        job.schedule,
        grid=tuple((dim, job.extents[dim]) for dim in job.traced.grid),
        loop=tuple((dim, job.extents[dim]) for dim in job.traced.loops),
        waves=job.waves,
        stages=job.stages,
        **{option: graph.attrs.get(option, 1) for option in ("cluster", "splits", "band")},
        **{option: graph.attrs.get(option, False) for option in _SWITCHES},
    )
