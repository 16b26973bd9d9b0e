"""A pytest plugin. Under `--complete`, a run fails unless its kernels have used every op and pass on every target.

Only what is compiled for a launch counts, and a pass only if it has changed the graph.
"""

import functools
import traceback

import pytest
from random_programs.verifying import PASSES

from wavegen import pipeline
from wavegen.ir.combiner import COMBINER
from wavegen.ir.opcodes import LEVELS
from wavegen.runtime.calling.plans import Plan
from wavegen.simplify.random import STRETCH
from wavegen.targets import TARGETS

OPS = {op for name, level in LEVELS.items() if name != "formula" for op in level}

# The ops and passes that only some targets have any use for, and those targets. All others must run on all.
ONLY_ON = {
    "cpu": "prefetch walk_serially",
    "cpu sm_90a sm_80": "decompress",
    "sm_90a sm_80 gfx942": """
        assign_layouts barrier branch_around_choices convert deinterleave fma_chain insert_barriers instruction
        interleave join_strided_accesses keep_sums_per_lane lane pin_narrow_loads
        mma_chain permute pin print rare_sub read_ahead read_repeats_once reuse_masked_values route_through_shared
        read_run relay shuffle skip_rare_work stage_operands thread_id uniform vote wave widen_accesses workgroup_count
    """,
    "sm_90a sm_80": "and_xor copy copy_commit copy_wait packed pick_bytes reinterpret",
    "sm_90a": """
        acquire clear cluster_barrier copy_arrive draw fetch fill gather_before_loops join_vectors merge_nests
        mma_commit mma_fence mma_start mma_wait multiply_where_exchanged pass_turn place_waits post proxy_fence receive
        release renew_operands roles rotate_loops send share share_prefixes shared_base split_leader split_roles
        stage_writes staged_write merge merge_in_cluster part peer scale_in_exponents hand_round spread_column_reads
        take_turn wait wave_sync write_late
    """,
}


def _required(target):
    others = {name for targets, names in ONLY_ON.items() if target not in targets.split() for name in names.split()}
    return (OPS | PASSES) - others


def _outline(graph):
    nodes = [
        (node.op, [value.type for value in node.results], str(node.get(COMBINER)), node.get(STRETCH))
        for node in graph.walk()
    ]
    return nodes, list(graph.decisions.made())


class Completeness:
    def __init__(self):
        self.missing = {target: _required(target) for target in TARGETS}

    def watch(self, patch):
        patch.setattr(pipeline, "lower", self._watched_lowering(pipeline.lower))
        for name in PASSES:
            patch.setattr(pipeline, name, self._watched_pass(name, getattr(pipeline, name)))

    def _launching(self):
        """What the target lacks for which this thread is preparing a launch."""
        plans = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is Plan.__init__.__code__]
        return self.missing.get(plans[0].f_locals["variant"].target.name, set()) if plans else set()

    def _watched_lowering(self, lower):
        @functools.wraps(lower)
        def watched(traced, *args, **options):
            stages = lower(traced, *args, **options)
            if missing := self._launching():
                graphs = traced.graph, stages.scheduled, stages.expanded, stages.program.graph
                missing -= {node.op for graph in graphs for node in graph.walk()}
            return stages

        return watched

    def _watched_pass(self, name, run):
        @functools.wraps(run)
        def watched(graph, *args, **options):
            if missing := self._launching():
                missing -= {node.op for node in graph.walk()}
            if name not in missing:
                return run(graph, *args, **options)
            before, result = _outline(graph), run(graph, *args, **options)
            if _outline(result) != before:
                missing.discard(name)
            return result

        return watched

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        for target, names in getattr(node, "workeroutput", {}).get("missing", {}).items():
            self.missing[target] &= set(names)

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["missing"] = self.missing
        elif any(self.missing.values()) and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for target, names in self.missing.items():
            if names:
                terminalreporter.line(f"INCOMPLETE: no test ran these on {target}: {' '.join(sorted(names))}", red=True)


def pytest_addoption(parser):
    parser.addoption("--complete", action="store_true", help="fail unless every op and pass runs on every target")


def pytest_configure(config):
    if config.getoption("complete"):
        plugin, patch = Completeness(), pytest.MonkeyPatch()
        plugin.watch(patch)
        config.add_cleanup(patch.undo)
        config.pluginmanager.register(plugin)
