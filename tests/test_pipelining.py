"""Loops of many shapes overlap their MMAs with other work, and still give exact results at every length."""

import re

import pytest
import torch
from pipelined_kernels import (
    STEPS,
    M,
    chained_scores,
    crowded,
    keeps_scores,
    label_margin,
    nearest,
    row_peaks,
    squares,
    stepwise,
    two_products,
)
from support import assert_equal, blank, meta, refused, whole_numbers

import wavegen as wg

LENGTHS = (0, 40, 128, 160, 256, 7 * 64)  # no step, each remainder of a loop that takes two, and two laps of the rings


def small(*shape, dtype=torch.float16):
    return whole_numbers(*shape, dtype=dtype, low=-1, high=2)


def scheduled(kernel, *shapes, **constants):
    tensors = [meta(*shape, dtype=torch.float16) for shape in shapes]
    return kernel.compile(*tensors, target="sm_90a", **constants).scheduled


@pytest.mark.thinned
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("options", [{}, {"waves": 4, "grid": {M: 64}, "stages": 3}, {"stages": 2}], ids=str)
def test_steps_of_a_product(hopper, name, options):
    step, factor = STEPS[name]
    for length in LENGTHS[1:] if options else LENGTHS:
        a, v = small(128, length), small(length, 64)
        hopper.run(stepwise.configure(**options), a, v, torch.full((128,), 2.0), out := blank(128, 64), step=step)
        assert_equal(out, factor * a.double() @ v.double(), f"{length} long")


@pytest.mark.parametrize("name", STEPS)
def test_each_step_overlaps_another(name):
    text = scheduled(stepwise, (256, 256), (256, 64), (256,), (256, 64), step=STEPS[name][0])
    assert ("rotated: True" in text) == (name != "a chain")
    assert re.search(r"pending=[12]|= pin .*\n.*= mma_wait", text)


def test_two_chained_score_products(hopper):
    for length in LENGTHS[1::2]:
        q, k, v, q2, k2 = small(128, 64), small(length, 64), small(length, 64), small(128, 32), small(length, 32)
        hopper.run(chained_scores, q, k, v, out := blank(128, 64), q2, k2)
        assert_equal(out, (q.double() @ k.double().T + q2.double() @ k2.double().T).relu() @ v.double())
    text = scheduled(chained_scores, *[(256, 64)] * 4, *[(256, 32)] * 2)
    assert "turns: True" in text and text.count("in_flight") == 2


@pytest.mark.parametrize("adds", [False, True])
def test_a_write_in_the_loop(hopper, adds):
    for length in LENGTHS[1::2]:
        q, k, v, scores = small(128, 64), small(length, 64), small(length, 64), torch.ones(128, length)
        hopper.run(keeps_scores, q, k, v, out := blank(128, 64), scores, adds=adds)
        assert_equal(scores, q.double() @ k.double().T + adds)
        assert_equal(out, q.double() @ k.double().T @ v.double())
    text = scheduled(keeps_scores, *[(256, 64)] * 4, (256, 256), adds=adds)
    assert "turns: True" in text and " barrier\n" not in text


@pytest.mark.parametrize("turns", [False, True])
def test_an_argmin_after_the_product(hopper, turns):
    for length in LENGTHS[1:]:
        q, k = small(128, 64), small(length, 64)
        hopper.run(nearest.configure(turns=turns), q, k, out := blank(128, dtype=torch.int32))
        assert_equal(out, (q.double() @ k.double().T).argmin(1))
    assert "rotated: True" in scheduled(nearest, (256, 64), (256, 64), (256,))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.float32], ids=str)
def test_a_result_becomes_a_left_operand_without_shared_memory(machine, dtype):
    q, k = (small(rows, 32, dtype=torch.float32) for rows in (128, 160))
    q[:, 16:] = 0  # f8e4m3 holds the whole numbers up to 16
    v = small(64, 160, dtype=torch.float32).T
    tensors = [x.to(dtype) for x in (q, k, v)]
    machine.run(two_products, *tensors, out := blank(128, 64))
    assert_equal(out, q.double() @ k.double().T @ v.double())
    if machine.name == "sm_90a":
        text = two_products.compile(*tensors, out, target="sm_90a").scheduled
        assert "turns: True" in text and text.count("= permute") == 2 and "exchange" not in text


def test_an_operand_that_is_needed_early_is_copied_after_the_wait(hopper):
    q, k, v = small(128, 64), small(160, 64), small(160, 64)
    hopper.run(two_products, q, k, v, out := blank(128, 64), sums=True)
    s = q.double() @ k.double().T
    assert_equal(out, s @ v.double() + s.sum(1, keepdim=True))
    assert scheduled(two_products, *[(256, 64)] * 4, sums=True).count("renews") == 1


@pytest.mark.parametrize("length", [300, *(pytest.param(each, marks=pytest.mark.sweep) for each in LENGTHS)])
def test_a_crowded_loop_is_rotated_in_the_lean_order(hopper, length):
    (a, b), (x, y), shifts = small(2, 128, 128), small(2, length, 128), small(length, dtype=torch.float32)
    tensors = a, b, x, y, shifts, (by_x := blank(128, 128)), (by_y := blank(128, 128))
    hopper.run(crowded, *tensors)
    s = a.double() @ x.double().T - shifts
    assert_equal(by_x, (s + b.double() @ y.double().T) @ x.double())
    assert_equal(by_y, s @ y.double())
    if length == 300:
        step = crowded.compile(*tensors, target="sm_90a").scheduled.partition("take_turn")[2].partition("pass_turn")[0]
        assert re.findall(r"= (mma_\w+|load|wait)", step) == (
            ["mma_start"] * 2 + ["wait", "load", "mma_start", "mma_wait", "wait", "mma_start"]
        )


def test_a_result_under_two_masks_is_held_once(machine):
    q, k, labels = small(70, 32), small(300, 32), torch.randint(310, (70,), dtype=torch.int32)
    machine.run(label_margin, q, k, labels, out := blank(70))
    s = q.double() @ k.double().T
    assert_equal(out, s.amax(1) - (s * (torch.arange(300) == labels[:, None])).sum(1))
    if machine.name == "sm_90a":
        assert label_margin.compile(q, k, labels, out, target="sm_90a").schedule.loop == (("N", 256),)


def test_a_left_operand_that_changes_waves_is_read_from_shared_memory(hopper):
    x, w, kernel = small(100, 32), small(64, 32), squares.configure(waves=8)
    hopper.run(kernel, x, w, out := blank(100, 64), gram := blank(100, 64))
    assert_equal(gram, x.double() @ w.double().T @ w.double() @ w.double().T)
    text = kernel.compile(x, w, out, gram, target="sm_90a").scheduled
    assert "buffers=(exchange0, " in text and "= load" not in text.partition("buffer=exchange0")[2]


def test_a_refusal_names_what_keeps_a_loop_from_rotating():
    def step(a, v, scale, acc):
        return wg.mma((a * 2).to(a.dtype), (v * 2).to(v.dtype), acc)

    with refused("turns=True cannot be met: this value passes between waves"):
        scheduled(stepwise.configure(turns=True), (256, 256), (256, 64), (256,), (256, 64), step=step)


def test_workgroups_share_the_loads_of_a_gemm_within_a_loop(hopper):
    a, b = small(300, 128), small(200, 128)
    hopper.run(row_peaks, a, b, out := blank(300))
    assert_equal(out, (a.double() @ b.double().T).amax(1))
    assert row_peaks.compile(a, b, out, target="sm_90a").schedule.cluster == 2
