"""The compiler's work grows about linearly with the graph, and stops at its limits. Calls are counted, never time."""

import cProfile
import pstats
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import growing_kernels
import pytest
import torch
from support import SIMULATED, assert_equal, blank, meta, refused, whole_numbers

import wavegen as wg
from wavegen import pipeline
from wavegen.layout import layout
from wavegen.targets import TARGETS

M, K = wg.dims("M K")
DEEPEST, DEEPEST_LOOPS, MOST_OPS = 64, 16, 32768


def calls_made(kernel, args, target):
    """How often each of wavegen's functions runs. The memory is ample, so that each size tries the same schedules."""
    with cProfile.Profile() as profile:
        kernel.compile(*args, target=replace(TARGETS[target], shared_bytes=1 << 24))
    package = str(Path(wg.__file__).parent)
    cached = layout.__file__  # what runs there depends on earlier tests, and any growth shows in its callers
    rows = [(key, row) for key, row in pstats.Stats(profile).stats.items() if key[0] != cached]
    return Counter(
        {
            f"{file[len(package) :]}:{line}:{name}": row[1]
            for (file, line, name), row in rows
            if file.startswith(package)
        }
    )


@pytest.fixture
def schedules_tried():
    with mock.patch.object(pipeline, "_schedule_tiles", wraps=pipeline._schedule_tiles) as spy:
        yield lambda: spy.call_count


@pytest.mark.parametrize(
    ("make", "target"),
    [
        *((make, target) for make in growing_kernels.WITHOUT_MMAS for target in ("cpu", "sm_90a")),
        *((make, target) for make in growing_kernels.WITH_MMAS for target in SIMULATED),
        (growing_kernels.mmas, "cpu"),
    ],
)
@pytest.mark.thinned
def test_no_function_runs_more_often_than_in_proportion_to_the_graph(make, target):
    """Linear work grows as much in the second step as in the first; quadratic work, over twice as much."""
    small, medium, large = (calls_made(*make(n), target) for n in (2, 7, 12))
    steps = {key: (medium[key] - small[key], large[key] - medium[key]) for key in large}
    assert sum(first for first, _ in steps.values()) > 1000
    assert not [key for key, (first, second) in steps.items() if second > 1.5 * max(first, 0) + 10]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("make", "target"), [(growing_kernels.elementwise, "sm_80"), (growing_kernels.terms, "sm_90a")]
)
def test_a_chain_longer_than_pythons_stack_compiles(make, target):
    kernel, args = make(550)
    assert kernel.compile(*args, target=target).graph.count("\n") > 1100


@pytest.mark.parametrize(
    ("make", "target", "stages", "most_tried"),
    [
        (growing_kernels.mmas, "sm_90a", 2, 9),
        (growing_kernels.mmas_in_a_loop, "sm_90a", 1, 9),
        (growing_kernels.loops_of_mmas, "sm_80", 1, 3),
    ],
)
def test_operands_too_many_to_load_ahead_share_their_memory(make, target, stages, most_tried, schedules_tried):
    (kernel, _), small = make(12), replace(TARGETS[target], shared_bytes=5 * 1024)
    a, b = (whole_numbers(12, rows, 16, dtype=torch.bfloat16) for rows in (64, 16))
    schedule = kernel.compile(a, b, c := blank(64, 16), target=small).schedule
    assert (dict(schedule.grid), schedule.producer, schedule.stages) == ({"M": 64, "N": 16}, False, stages)
    assert schedules_tried() <= most_tried
    with wg.simulate(small):
        kernel(a, b, c)
    assert_equal(c, torch.einsum("lmk,lnk->mn", a.double(), b.double()))


def test_a_producer_that_was_asked_for_is_not_given_up(schedules_tried):
    kernel, args = growing_kernels.mmas(12)
    with pytest.raises(wg.Error, match=r"need \d+ bytes of shared memory"):
        kernel.configure(producer=True).compile(*args, target=replace(TARGETS["sm_90a"], shared_bytes=5 * 1024))
    assert schedules_tried() <= 6


def nest(loops, whens=0, init=0.0, traces=None):
    """A kernel that sums x over `loops` dims, under `whens` conditions. Its innermost body appends to `traces`."""
    dims = [wg.dims(f"D{level}")[0] for level in range(loops)]

    def summed(x, level):
        if level < loops:
            return wg.iterate(dims[level], init)(lambda total: total + summed(x, level + 1))
        (traces if traces is not None else []).append(level)
        return wg.read(x)

    def kernel(x: wg.Memory[(*dims, M)], y: wg.Memory[M]):
        def guarded(level):
            if level == whens:
                return wg.write(summed(x, 0), y)
            return wg.when(wg.size(M) + 100 > level)(lambda: guarded(level + 1))

        guarded(0)

    return wg.kernel(kernel, grid={M: 32}, loop=dict.fromkeys(dims, 1))


@pytest.mark.parametrize(("init", "dtype"), [(0.0, torch.float32), (0, torch.float32), (0, torch.float16)])
def test_each_level_of_loops_adds_one_trace(init, dtype):
    traces = []
    nest(10, init=init, traces=traces).compile(meta(*[1] * 10, 40, dtype=dtype), meta(40), target="cpu")
    assert len(traces) == 11


def test_no_pass_doubles_its_work_with_each_level_of_loops():
    shallow, deep = (calls_made(nest(loops), (meta(*[1] * loops, 40), meta(40)), "sm_90a") for loops in (6, 12))
    assert {key: (shallow[key], count) for key, count in deep.items() if count > 8 * shallow[key] + 10} == {}


def test_an_inner_loop_narrows_again_with_the_outer_one():
    """While the outer value is still an integer, its half is an f32, and so is the inner value."""
    seen = []

    @wg.kernel(loop={M: 1, K: 1})
    def kernel(x: wg.Memory[M, K], y: wg.Memory[M]):
        @wg.iterate(M, init=0)
        def _(outer):
            inner = wg.iterate(K, init=0)(lambda inner: inner + outer / 2)
            seen.append((outer.dtype, inner.dtype))
            wg.write(inner, y)
            return wg.read(x, at={K: 0})

    kernel.compile(meta(4, 4, dtype=torch.float16), meta(4), target="cpu")
    assert seen == [(wg.i32, wg.f32), (wg.f16, wg.f16)]


def test_the_deepest_nest_runs(machine):
    x, y = whole_numbers(2, *[1] * (DEEPEST_LOOPS - 2), 3, 40), blank(40)
    machine.run(nest(DEEPEST_LOOPS, DEEPEST - DEEPEST_LOOPS), x, y)
    assert_equal(y, x.reshape(6, 40).sum(0))


@pytest.mark.parametrize(
    ("loops", "whens", "message"),
    [
        (0, 200, f"nested at most {DEEPEST} deep"),
        (1, DEEPEST, f"nested at most {DEEPEST} deep"),
        (DEEPEST_LOOPS + 1, 0, f"loops may be nested at most {DEEPEST_LOOPS} deep"),
    ],
)
def test_a_deeper_one_is_refused(loops, whens, message):
    with refused(message):
        nest(loops, whens).compile(meta(*[1] * loops, 40), meta(40), target="cpu")


def test_tracing_stops_at_the_most_ops():
    steps = []

    @wg.kernel(grid={M: 32})
    def endless(x: wg.Memory[M]):
        def step():
            steps.append([wg.read(x) for _ in range(100)].clear())

        while True:
            wg.when(wg.size(M) > 0)(step)

    with refused(f"more than {MOST_OPS} ops"):
        endless.compile(meta(40), target="cpu")
    assert 100 * len(steps) <= MOST_OPS <= 103 * len(steps)


def test_code_too_long_to_unroll_is_refused_before_any_schedule_is_tried(schedules_tried):
    @wg.kernel
    def long(x: wg.Memory[M]):
        value = wg.read(x)
        for _ in range(600):
            value = value * value
        wg.write(value, x)

    with pytest.raises(wg.Error, match=r"unrolls to \d+ ops in each thread, and the limit is 524288.*M is held whole"):
        long.configure(waves=4).compile(meta(1 << 17), target="sm_80")
    assert schedules_tried() == 0
