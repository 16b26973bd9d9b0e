"""Each feature of a target stands by itself. The simulator faults at an instruction whose feature is not listed."""

from dataclasses import replace

import pytest
import torch
from scheduled_kernels import K, M, N, attention, check_attention, check_gemm, gemm
from support import Machine, meta

import wavegen as wg
from wavegen.targets import TARGETS
from wavegen.targets.atoms import MMA_SYNC

HOPPER = TARGETS["sm_90a"]
small_gemm = gemm.configure(grid={M: 128, N: 128}, loop={K: 32})


def mlir_of(kernel, target, *args):
    return kernel.compile(*args, target=target).mlir


@pytest.mark.parametrize(
    ("changes", "instruction"),
    [
        ({"store_matrix": False}, "stmatrix"),
        ({"tma": False, "mbarriers": False}, "mbarrier"),
        ({"tma": False, "copy_async": False}, "cp.async"),
        ({"max_cluster": 1}, "multicast"),
        ({"moves_registers": False}, "setmaxnreg"),
        ({"atoms": MMA_SYNC, "load_matrix": False}, "wgmma"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_feature_can_be_left_out(changes, instruction):
    target, x = replace(HOPPER, **changes), meta(256, 256, dtype=torch.bfloat16)
    assert instruction in mlir_of(small_gemm, HOPPER, x, x, x, 1)
    assert instruction not in mlir_of(small_gemm, target, x, x, x, 1)
    with wg.simulate(target):
        check_gemm(Machine("sm_90a"), small_gemm, 136, 120, 72)
        check_attention(Machine("sm_90a"), attention, "causal", 1, 70, 70)


def test_atomics_on_vectors_can_be_left_out():
    @wg.kernel(grid={M: 1024})
    def add(x: wg.Memory[M], y: wg.Memory[M]):
        wg.atomic_add(wg.read(x), y)

    targets = HOPPER, replace(HOPPER, vector_atomics=False)
    assert [".add.v4.f32" in mlir_of(add, target, meta(1024), meta(1024)) for target in targets] == [True, False]


@pytest.mark.parametrize(("largest", "option"), [(2, {"splits": 4, "workspace": False}), (1, {"cluster": 2})])
def test_a_cluster_larger_than_the_targets_is_refused(largest, option):
    x = meta(256, 256, dtype=torch.bfloat16)
    with pytest.raises(wg.Error, match="needs clusters.* which sm_90a lacks"):
        small_gemm.configure(**option).compile(x, x, x, 1, target=replace(HOPPER, max_cluster=largest))


def test_tma_needs_mbarriers():
    with pytest.raises(wg.Error, match="needs mbarriers"):
        replace(HOPPER, mbarriers=False)
