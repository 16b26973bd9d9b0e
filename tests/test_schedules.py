"""Every option of `configure` leaves results as they are, and is met or refused. Defaults fit any device."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
from scheduled_kernels import (
    K,
    M,
    N,
    assert_attention_close,
    attention,
    attention_schedule,
    check_attention,
    check_gemm,
    gemm,
    gemm_schedule,
    visible,
)
from shipped import launches
from support import Machine, assert_equal, blank, normal, whole_numbers

import examples.attention
import examples.gemm
import wavegen as wg
from wavegen import functional
from wavegen.runtime.launching.devices import target_for
from wavegen.targets import TARGETS

small_gemm = gemm.configure(grid={M: 128, N: 64}, loop={K: 32}, stages=3)
small_attention = attention.configure(stages=2)


def _named(value):
    return ",".join(f"{name}={setting}" for name, setting in value.items()) if isinstance(value, dict) else None


@pytest.fixture(params=["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)])
def hopper(request):
    """Simulated with two multiprocessors, so that each workgroup gets several tiles; and real."""
    if request.param == "gpu":
        if target_for(torch.device("cuda")).name != "sm_90a":
            pytest.skip("needs Hopper")
        yield Machine("gpu")
        return
    with wg.simulate("sm_90a") as simulation:
        simulation.multiprocessors = 2
        yield Machine("sm_90a")


def _assert_met(schedule, options):
    assert {name: getattr(schedule, name) for name in options} == options


def _on_and_off(*names):
    """All on, which is one program however it is asked for, and then each off."""
    return [dict.fromkeys(names, True), *({name: False} for name in names)]


GEMM_OPTIONS = [
    *_on_and_off("producer", "pipeline", "persistent", "staged_writes"),
    {"band": 1},
    {"band": 2},
    {"cluster": 1},
    {"cluster": 2},
    {"splits": 2},
    {"splits": 4},
    {"stages": 1},
    {"stages": 2},
    {"waves": 4},
    {"waves": 2},
    {"cluster": 2, "persistent": False, "pipeline": False},
    {"cluster": 2, "band": 2, "stages": 2, "staged_writes": False},
    {"producer": False, "persistent": True, "staged_writes": True},
    {"splits": 2, "producer": False, "pipeline": False},
]


@pytest.mark.parametrize("options", GEMM_OPTIONS, ids=_named)
def test_gemm(hopper, options):
    kernel = small_gemm.configure(**options)
    schedule = gemm_schedule(kernel)
    _assert_met(schedule, options)
    for steps in range(schedule.stages + 2):
        check_gemm(hopper, kernel, 300, 56, max(32 * steps - 8, 0))
    check_gemm(hopper, kernel, *((380, 136, 64) if hopper.simulated else (4200, 2104, 328)))


_SWITCHES = "producer pipeline turns ranges interior lane_sums persistent balance staged_writes".split()
ATTENTION_OPTIONS = [
    *(("causal", options) for options in _on_and_off(*_SWITCHES)),
    ("causal", {"producer": False, "persistent": True, "balance": True}),
    ("causal", {"stages": 3, "waves": 4, "persistent": True}),
    ("causal", {"ranges": False, "interior": False, "lane_sums": False, "pipeline": False}),
    *(("window", options) for options in _on_and_off("ranges", "pipeline")),
    ("window", {"interior": False, "persistent": False}),
    ("window", {"producer": False, "stages": 3}),
    *(("plain", options) for options in _on_and_off("turns")),
    ("plain", {"cluster": 2}),
    ("plain", {"cluster": 2, "pipeline": False, "persistent": False}),
    ("plain", {"stages": 1}),
]


@pytest.mark.parametrize("mask, options", ATTENTION_OPTIONS, ids=_named)
def test_attention(hopper, mask, options):
    kernel = small_attention.configure(**options)
    schedule = attention_schedule(kernel, mask)
    _assert_met(schedule, options)
    for steps in range(1, schedule.stages + 2):
        check_attention(hopper, kernel, mask, 1, 100, 64 * steps - 9)
    # With more queries than keys, the first tiles under a mask have no step, and are followed by some that have.
    check_attention(hopper, kernel, mask, *((2, 380, 200) if hopper.simulated else (70, 1100, 700)))


def test_eight_splits_of_three_steps(hopper):
    check_gemm(hopper, small_gemm.configure(splits=8), 100, 72, 88)


def test_attention_over_no_keys(hopper):
    check_attention(hopper, small_attention.configure(persistent=True), "plain", 2, 380, 0)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("mask", ["causal", "window"])
def test_steps_outside_a_range_issue_nothing(mask, ranges):
    with wg.simulate("sm_90a") as simulation:
        check_attention(Machine("sm_90a"), small_attention.configure(ranges=ranges), mask, 1, 384, 384)
    tiles, every_step = 3, 3 * 6
    needed = visible(384, 384, mask).view(3, 128, 6, 64).any(3).any(1).sum().item()
    assert needed < every_step
    steps = needed if ranges else every_step
    assert simulation.counts["Wgmma"] == steps * 2 * (32 // 16 + 64 // 16)  # two warpgroups, two chains each
    assert simulation.counts["TmaLoad"] == tiles + 2 * steps


@pytest.mark.parametrize(
    "target, options, message",
    [
        *(("sm_90a", {name: True}, f"{name}=True cannot be met") for name in ("turns", "balance", "ranges")),
        *(("sm_90a", {name: True}, f"{name}=True cannot be met") for name in ("interior", "lane_sums")),
        *(("sm_80", {name: True}, f"{name}=True cannot be met") for name in ("producer", "pipeline", "staged_writes")),
        ("sm_90a", {"pipeline": True, "stages": 1}, "pipeline=True cannot be met"),
        ("sm_90a", {"cluster": 2, "producer": False}, "cluster=2 cannot be met"),
        ("sm_90a", {"cluster": 2, "splits": 2, "workspace": False}, "cluster=2 cannot be met"),
        ("sm_80", {"cluster": 2}, "cluster=2 cannot be met"),
        ("sm_80", {"splits": 2, "workspace": False}, "splits=2 needs clusters"),
        ("sm_90a", {"splits": 2, "persistent": True, "workspace": False}, "persistent=True cannot be combined"),
        ("sm_90a", {"waves": 33}, "waves=33.*at most 32"),
        ("gfx942", {"waves": 17}, "waves=17.*at most 16"),
        ("sm_90a", {"stages": 40}, r"in 40 stages need \d+ bytes.*limit on sm_90a is 232448"),
        ("sm_90a", {"loop": {K: 24}}, "tile of K is 24.*32 would work"),
        ("sm_90a", {"splits": 1025}, "splits must be at most 1024"),
        ("sm_90a", {"band": 0}, "band must be a positive int"),
        ("sm_90a", {"producer": 1}, "producer must be True, False or None"),
        ("sm_90a", {"unroll": 2}, "no option unroll"),
    ],
    ids=_named,
)
def test_a_gemm_refuses_by_name(target, options, message):
    with pytest.raises(wg.Error, match=message):
        gemm_schedule(small_gemm.configure(**options), target)


@pytest.mark.parametrize(
    "mask, options, message",
    [
        ("plain", {"turns": True, "waves": 4}, "turns=True cannot be met"),
        ("plain", {"turns": True, "pipeline": False}, "turns=True cannot be met"),
        ("plain", {"ranges": True}, "ranges=True cannot be met"),
        ("causal", {"cluster": 2}, "cluster=2 cannot be met"),
        ("causal", {"balance": True, "ranges": False}, "balance=True cannot be met"),
        ("window", {"balance": True}, "balance=True cannot be met: no grid dim with a tile above 1"),
        ("causal", {"balance": True, "splits": 2}, "balance=True cannot be met: with splits"),
        ("causal", {"balance": True, "splits": 2, "workspace": True}, "balance=True cannot be met: with splits"),
    ],
    ids=_named,
)
def test_attention_refuses_by_name(mask, options, message):
    with pytest.raises(wg.Error, match=message):
        attention_schedule(small_attention.configure(**options), mask)


def test_none_hands_a_choice_back():
    assert gemm_schedule(gemm.configure(producer=False).configure(producer=None)) == gemm_schedule(gemm)


def test_the_cpu_ignores_a_gpus_options():
    check_gemm(Machine("cpu"), small_gemm.configure(producer=True, splits=4, waves=64, stages=40), 130, 72, 40)


_LIMITS = [
    pytest.param((target, kib), marks=[pytest.mark.sweep] * (kib > 99))  # most other tests have about that much
    for target, kib in product(("sm_90a", "sm_80"), (64, 99, 163, 227))
]


@pytest.fixture(params=_LIMITS, ids=lambda limit: "{}-{}KiB".format(*limit))
def limited(request):
    """A simulated device with this much shared memory."""
    name, kib = request.param
    with wg.simulate(replace(TARGETS[name], shared_bytes=kib * 1024)) as simulation:
        simulation.multiprocessors = 1  # so that matmul picks its largest tile
        yield simulation.target


def _assert_fits(target, call):
    ((kernel, args, flags),) = launches(call)
    header = kernel.compile(*args, target=target, **flags).scheduled.partition("// shared_bytes: ")[2]
    assert 0 < int(header.partition("\n")[0]) <= target.shared_bytes


def test_gemms_fit_the_device(limited):
    a, b = whole_numbers(120, 136, dtype=torch.bfloat16), whole_numbers(504, 136, dtype=torch.bfloat16)
    c, expected = blank(120, 504, dtype=torch.bfloat16), (a.double() @ b.double().T).bfloat16()
    _assert_fits(limited, lambda: examples.gemm.gemm(a, b, c))
    examples.gemm.gemm(a, b, c)
    assert_equal(c, expected, "the example")
    _assert_fits(limited, lambda: functional.matmul(a, b.T))
    assert_equal(functional.matmul(a, b.T), expected, "the library")


@pytest.mark.thinned
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_librarys_attention_fits_the_device(limited, dim):
    q, k, v = (normal(1, 1, 140, dim, dtype=torch.bfloat16) for _ in range(3))
    _assert_fits(limited, lambda: functional.attention(q, k, v, causal=True))
    assert_attention_close(functional.attention(q, k, v, causal=True), q, k, v, visible(140, 140, "causal"))


def test_the_example_of_attention_fits_the_device(limited):
    q, k, v = (normal(1, 1, 140, 128, dtype=torch.bfloat16) for _ in range(3))
    out = blank(1, 1, 140, 128, dtype=torch.bfloat16)
    _assert_fits(limited, lambda: examples.attention.attention(q, k, v, out, 128**-0.5))
    examples.attention.attention(q, k, v, out, 128**-0.5)
    assert_attention_close(out, q, k, v, visible(140, 140, "plain"))


def test_stages_go_before_tiles_shrink():
    def fitted(kib):
        schedule = gemm_schedule(target=replace(TARGETS["sm_90a"], shared_bytes=kib * 1024))
        return dict(schedule.grid + schedule.loop), schedule.stages

    asked = {"M": 128, "N": 256, "K": 64}
    assert [fitted(kib) for kib in (227, 163, 99)] == [(asked, 4), (asked, 2), (asked, 2)]
    assert fitted(64)[0] != asked


_PRINT_STAGES = """
import torch
from examples.attention import attention
from examples.swiglu import swiglu

q, x = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((2, 2, 256, 64), (256, 256)))
programs = [attention.compile(q, q, q, q, 1.0, causal=True, target=name) for name in ("sm_90a", "gfx942", "cpu")]
programs += [swiglu.compile(x, x, x, x, target=name) for name in ("sm_90a", "sm_80")]
for each in programs:
    print(each.schedule, each.graph, each.scheduled, each.expanded, each.mlir)
print(programs[0].asm)
"""


@pytest.mark.sweep
def test_stages_do_not_depend_on_the_hash_seed(tmp_path):
    def printed(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed, "WAVEGEN_CACHE_DIR": str(tmp_path / seed)}
        command, root = [sys.executable, "-c", _PRINT_STAGES], Path(__file__).parent.parent
        return subprocess.run(command, env=environment, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout

    first, second = printed("1").splitlines(), printed("2").splitlines()
    assert len(first) == len(second) > 1000
    assert next((pair for pair in zip(first, second) if pair[0] != pair[1]), None) is None
