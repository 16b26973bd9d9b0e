"""The compiler's stages, in order."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

from .expansion import expand
from .ir import Graph, Program
from .ir.collector import collector_paused
from .ir.source import Schedule, Signature, Traced
from .ir.verifier import verify
from .job import Job
from .layout.conversion import route_through_shared
from .layout.inference import assign_layouts
from .layout.interleaving import join_strided_accesses
from .lowering import lower_to_machine
from .lowering.allocation import allocate_shared
from .lowering.hazards import insert_barriers
from .remarks import Remark, find_remarks
from .schedule.cpu.serial import walk_serially
from .schedule.fitting.fit import fit, resolved_schedule
from .schedule.fma import widen_fma_operands
from .schedule.gpu.choices import branch_around_choices
from .schedule.gpu.column_reads import spread_column_reads
from .schedule.gpu.early_reads import gather_before_loops
from .schedule.gpu.exchanged import multiply_where_exchanged
from .schedule.gpu.lane_sums import keep_sums_per_lane
from .schedule.gpu.late_scales import scale_in_exponents
from .schedule.gpu.late_writes import write_late
from .schedule.gpu.leader import split_leader, without_leader
from .schedule.gpu.narrow_loads import pin_narrow_loads
from .schedule.gpu.nests import merge_nests
from .schedule.gpu.pipelining import rotate_loops
from .schedule.gpu.prefixes import share_prefixes
from .schedule.gpu.rare_work import skip_rare_work
from .schedule.gpu.read_ahead import read_ahead
from .schedule.gpu.renewal import renew_operands
from .schedule.gpu.roles import split_roles
from .schedule.gpu.split import merge_in_cluster
from .schedule.gpu.staging import stage_operands
from .schedule.gpu.vectors import join_vectors
from .schedule.gpu.waits import place_waits
from .schedule.gpu.writes import drop_regrouping, stage_writes, write_over_stages
from .schedule.interior import branch_around_masks
from .schedule.order import order_tiles
from .schedule.rankings import loop_over_ranks
from .simplify.accumulators import fuse_accumulators
from .simplify.combining import simplify_combiners
from .simplify.division import lower_division
from .simplify.erf import simplify_erf
from .simplify.explicit import make_explicit
from .simplify.groups import drop_single_groups, one_group_a_step
from .simplify.hoist import hoist_invariants
from .simplify.masked import reuse_masked_values
from .simplify.narrowing import narrow_integers
from .simplify.random import share_random_blocks
from .simplify.repeats import read_repeats_once
from .simplify.scales import join_scales
from .simplify.softmax import simplify_exponentials
from .simplify.widening import widen_accesses
from .splitting.attempts import fit_launch
from .splitting.launch import Launch
from .targets import Target


@dataclass(frozen=True)
class Stages:
    schedule: Schedule
    scheduled: Graph
    expanded: Graph
    program: Program
    job: Job

    @cached_property
    def remarks(self) -> list[Remark]:
        return find_remarks(self.job, self.scheduled, self.expanded)


@collector_paused()
def lower(
    traced: Traced, signature: Signature, schedule: Schedule, target: Target, made: dict[str, Graph] | None = None
) -> Stages:
    """Each graph goes into `made` before it is verified, and so outlives a failure."""

    def keep(stage: str, graph: Graph) -> Graph:
        if made is not None:
            made[stage] = graph
        return graph

    def fitted(launch: Launch) -> tuple[Job, Graph]:
        verify(launch.traced.graph)
        return fit(
            launch.traced,
            launch.signature,
            launch.schedule,
            target,
            lambda job: keep("scheduled", _schedule_tiles(job)),
        )

    verify(traced.graph)
    traced = narrow_integers(traced, signature)
    traced = one_group_a_step(traced, signature)
    launch, (job, scheduled) = fit_launch(traced, signature, schedule, target, fitted)
    verify(keep("scheduled", scheduled))
    expanded = verify(keep("expanded", expand(scheduled, job)))
    program = launch.described(lower_to_machine(expanded, job))
    verify(keep("machine", program.graph))
    return Stages(launch.reported(resolved_schedule(job, scheduled)), scheduled, expanded, program, job)


def _simplify_arithmetic(graph: Graph, job: Job) -> Graph:
    graph = simplify_exponentials(graph, job)
    graph = simplify_erf(graph)
    graph = lower_division(graph)
    return share_random_blocks(graph, job)


def _schedule_tiles(job: Job) -> Graph:
    graph = drop_single_groups(job.traced.graph, job)
    graph = hoist_invariants(graph, job)
    graph = read_repeats_once(graph, job)
    graph = make_explicit(graph, job)
    graph = fuse_accumulators(graph)
    graph = join_scales(graph)
    graph = _simplify_arithmetic(graph, job)
    graph = simplify_combiners(graph, partial(_simplify_arithmetic, job=job))
    graph = widen_fma_operands(graph, job)
    if job.target.serial:
        graph = loop_over_ranks(graph, job)
        graph = walk_serially(graph, job)
        graph = branch_around_masks(graph, job)
    else:
        graph = reuse_masked_values(graph)
        graph = branch_around_choices(graph, job)
        graph = branch_around_masks(graph, job)
        graph = merge_in_cluster(graph, job)
        graph = share_prefixes(graph, job)
        graph = stage_operands(graph, job)
        graph = join_vectors(graph)
        graph = widen_accesses(graph, job)
        graph = assign_layouts(graph, job)
        graph = join_strided_accesses(graph, job)
        graph = keep_sums_per_lane(graph, job)
        graph = loop_over_ranks(graph, job)
        graph = route_through_shared(graph, job)
        graph = multiply_where_exchanged(graph)
        graph = skip_rare_work(graph, job)
        graph = scale_in_exponents(graph)
        graph = stage_writes(graph, job)
        graph = gather_before_loops(graph, job)
    graph = order_tiles(graph, job)
    graph = split_roles(graph)
    graph = merge_nests(graph)
    graph = split_leader(graph, job)
    if graph.decisions.leader and not graph.decisions.turns:
        return _schedule_tiles(without_leader(job))
    graph = spread_column_reads(graph, job)
    graph = renew_operands(graph)
    graph = rotate_loops(graph, job)
    graph = place_waits(graph, job)
    graph = write_late(graph, job)
    graph = read_ahead(graph, job)
    graph = pin_narrow_loads(graph, job)
    graph = allocate_shared(graph)
    if graph.decisions.shared_bytes > job.target.shared_bytes and write_over_stages(graph):
        graph = allocate_shared(graph)
    if graph.decisions.shared_bytes > job.target.shared_bytes and drop_regrouping(graph, job):
        graph = allocate_shared(graph)
    return graph if job.target.serial else insert_barriers(graph)
