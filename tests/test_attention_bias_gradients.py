"""Each way in which the gradients of the keys and the bias are summed, and every shape of bias."""

import itertools

import pytest
import torch
from accuracy import on_gpu, poisoned_allocations
from attention_support import (
    BF16,
    KEYS,
    QUERIES,
    SHAPES,
    by_tiles,
    check_gradients,
    grouped,
    on,
    operands,
    spread,
    upstream_for,
    with_gradients,
)
from support import frozen, normal

from wavegen.functional import attention

# The batch, heads and key heads; the mask's heads; the bias' batch and heads.
PATHS = {
    "written": ((1, 2, 1), 1, (1, 2)),
    "written, heads inside": ((1, 2, 1), 1, (1, 1)),
    "added": ((1, 2, 1), 2, (1, 1)),
    "added, heads inside": ((2, 2, 1), 1, (1, 1)),
    "added in order": ((1, 4, 2), 2, (1, 1)),
    "per key": ((1, 2, 1), 1, (1, 1)),
}


def check_path(machine, path, form=torch.as_tensor):
    (batch, heads, kv_heads), mask_heads, leading = PATHS[path]
    queries, keys = (70, 80) if machine.simulated else (700, 912)
    inputs = operands(queries, keys, 32, batch=batch, heads=heads, kv_heads=kv_heads)
    mask = by_tiles(mask_heads, queries, keys, side=queries // 4)
    bias = normal(*leading, 1 if path == "per key" else queries, keys, dtype=BF16)
    check_gradients(machine.device, *inputs, form(mask), bias, deterministic=path == "added in order")


@on("sm_90a")
@pytest.mark.parametrize("path", PATHS)
def test_paths(machine, path):
    check_path(machine, path)


@pytest.mark.sweep
@pytest.mark.parametrize("machine, path", list(zip(["sm_80", "gfx942"] * 3, PATHS)), indirect=["machine"])
def test_paths_without_tma(machine, path):
    check_path(machine, path)


@spread("path", ["written, heads inside", "added in order"], ["sm_90a", "sm_80"])
def test_paths_under_a_frozen_mask(machine, path):
    check_path(machine, path, frozen)


@pytest.mark.sweep
@spread("depth", [256], ["sm_90a"])
def test_wide_heads_take_a_pass_for_each_gradient(machine, depth):
    queries, keys = (70, 80) if machine.simulated else (700, 912)
    inputs = operands(queries, keys, depth, heads=2, kv_heads=1)
    check_gradients(machine.device, *inputs, by_tiles(queries, keys, side=16), normal(queries, keys, dtype=BF16))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "shape", [pytest.param(each, marks=[pytest.mark.sweep] * (at % 3 > 0)) for at, each in enumerate(SHAPES)], ids=str
)
def test_each_shape_of_bias(hardware, shape):
    """Only a mask's heads choose between paths, and only a sum across workgroups has a deterministic one."""
    summed = shape[2] > 1 and (shape[0] == 1 or shape[1] == 1)
    for mask_heads, deterministic in itertools.product((4, 2), (False, True) if summed else (False,)):
        mask, bias = by_tiles(2, mask_heads, QUERIES, KEYS), normal(*shape, dtype=BF16)
        check_gradients(hardware.device, *grouped(), mask, bias, deterministic=deterministic)


@pytest.mark.sweep
def test_deterministic_gradients_repeat(hardware):
    make, length, times = (on_gpu, 1024, 6) if hardware.name == "gpu" else (normal, 144, 3)
    q, k, v = operands(length, length, 32, batch=3, heads=4, kv_heads=2, make=make)
    upstream = upstream_for(q, v)
    for mask_heads, shape in [(2, (1, 1, length)), (4, (3, 2, length)), (2, (3, 2, 1))]:
        both_passes = with_gradients(attention, by_tiles(3, mask_heads, length, length).to(hardware.device))
        bias = make(*shape, length, dtype=torch.float32)  # so that no rounding hides another order
        with poisoned_allocations():
            first, *others = (both_passes(q, k, v, bias, *upstream) for _ in range(times))
        assert all(torch.equal(*pair) for other in others for pair in zip(first, other)), (mask_heads, shape)
