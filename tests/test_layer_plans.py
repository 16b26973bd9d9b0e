"""What keeps the backward passes of norms, MLPs, losses and recurrences short, and that they are still right."""

import re
from dataclasses import replace

import pytest
import torch
from accuracy import check
from support import assert_close, assert_equal, meta, normal, whole_numbers
from test_formula_examples import both_passes
from test_plans import half, planned

import wavegen as wg
from benchmarks.everyday import kernels
from examples.formulas import layers, linear_attention, norms, references
from wavegen.formula import keeping
from wavegen.planning import costs, planner
from wavegen.targets import TARGETS

M, N, K = wg.dims("M N K")
BF16 = torch.bfloat16


def check_passes(machine, function, reference, *tensors, others=()):
    calls = (lambda *x, each=each: both_passes(each, others, *x) for each in (function, reference))
    check(machine.device, *calls, *tensors)


@pytest.mark.parametrize("rows, width, hidden", [(8192, 4096, 14336), (131072, 256, 1024)])
def test_an_mlp_keeps_its_activation_and_its_slopes(rows, width, hidden):
    args = half(rows, width), *[half(hidden, width)] * 2, half(width, hidden)
    forward, backward = planned(layers.swiglu_mlp, *args, wanted=["x", "gate", "up", "down"])
    assert [each.dtype for each in forward.kept] == [wg.bf16] * 3
    assert all(len(step.roles.loops) == 1 for step in backward.steps)


def test_f16_has_no_range_for_slopes():
    args = (meta(*shape, dtype=torch.float16) for shape in ((8192, 4096), (14336, 4096), (14336, 4096), (4096, 14336)))
    forward, _ = planned(layers.swiglu_mlp, *args, wanted=["x", "gate", "up", "down"])
    assert [each.dtype for each in forward.kept] == [wg.f32] * 2


@pytest.mark.sweep
def test_gradients_from_rounded_slopes(machine):
    tensors = [normal(*shape, dtype=BF16) / 4 for shape in ((70, 256), (72, 256), (72, 256), (256, 72))]
    assert "kept2: bf16" in str(layers.swiglu_mlp.compile(*(x.clone().requires_grad_() for x in tensors)))
    check_passes(machine, layers.swiglu_mlp, references.swiglu_mlp, *tensors)


def test_tensors_that_are_added_share_a_gradient_but_not_its_memory():
    x, residual, weight = (torch.randn(shape, requires_grad=True) for shape in ((3, 8), (3, 8), 8))
    assert len(set(re.findall(r"gradient\d", str(norms.add_rms_norm.compile(x, residual, weight))))) == 2
    sum(each.square().sum() for each in norms.add_rms_norm(x, residual, weight)).backward()
    assert_equal(x.grad, residual.grad)
    assert x.grad.data_ptr() != residual.grad.data_ptr()


def test_a_large_sum_waits_for_several_slices():
    args = half(16384, 2048), half(128256, 2048), meta(16384, dtype=torch.int64)
    forward, _ = planned(layers.linear_cross_entropy, *args, wanted=["x", "weight"])
    assert "for each slice of 2048 along M:\n  for each slice of 1024 along M:\n" in forward.text


@pytest.mark.sweep
def test_slices_of_slices(hardware, monkeypatch, tmp_path):
    for module in (keeping, planner):
        monkeypatch.setattr(module, "SPARE_BYTES", 1 << 21)
    for name, value in {"_MULTIPROCESSORS": 1, "_PRODUCT": 2.5e-13, "_OPERATION": 7e-13}.items():  # a small device
        monkeypatch.setattr(costs, name, value)
    monkeypatch.setattr(keeping, "_DEPTH_OF_A_TRIP", 64)
    monkeypatch.setenv("WAVEGEN_CACHE_DIR", str(tmp_path))
    function = wg.function(layers.linear_cross_entropy.__wrapped__)
    labels = torch.randint(2000, (1500,)).masked_fill(torch.rand(1500) < 0.2, -100)
    tensors = normal(1500, 512, dtype=BF16) / 8, normal(2000, 512, dtype=BF16) / 8
    assert str(function.compile(*(x.clone().requires_grad_() for x in tensors), labels)).count("for each slice") == 2
    check_passes(hardware, function, references.linear_cross_entropy, *tensors, others=[labels])


def test_each_gradient_of_linear_attention_carries_a_state():
    x = half(4, 16, 64, 64, 128)
    _, backward = planned(linear_attention.linear_attention, x, x, x, meta(16), wanted="qkv")
    assert (backward.temporaries, backward.text.count("carries cumsum")) == (0, 3)


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_the_gradients_of_the_state_before(hardware, reverse):
    @wg.function
    def before(x: wg.Memory[M, N], decay: wg.Memory[M, N]) -> wg.Memory[M, N]:
        states = wg.cumsum(wg.read(x), dim=N, decay=wg.read(decay), reverse=reverse)
        return wg.take(states, at={N: wg.index(N) + (1 if reverse else -1)})

    def plain(x, decay):
        states = [x[:, 0] * 0]
        for term, factor in list(zip(x.T, decay.T))[:: -1 if reverse else 1][:-1]:
            states.append(states[-1] * factor + term)
        return torch.stack(states[:: -1 if reverse else 1], 1)

    check_passes(hardware, before, plain, torch.randn(3, 9), torch.rand(3, 9))


@pytest.mark.parametrize("shift", [0, pytest.param(1, marks=pytest.mark.sweep)])
def test_a_merge_spreads_a_long_row_unless_it_is_crossed(hopper, shift):
    @wg.kernel(loop={M: 1})
    def column_sums(x: wg.Memory[M, N], out: wg.Memory[N]):
        total = wg.iterate(M, init=0.0)(lambda total: total + wg.read(x))
        wg.write(total - wg.max(total, dim=N) if shift else total, out)

    kernel, x = column_sums.configure(splits=5, workspace=True), whole_numbers(11, 300, dtype=torch.float32)
    (merge,) = kernel.compile(x, x[0].clone(), target="sm_90a").merges
    assert ("N" in merge.schedule.tiles) != shift
    kernel(x.to(hopper.device), out := torch.empty(300, device=hopper.device))
    assert_equal(out.cpu(), x.sum(0) - shift * x.sum(0).max())


def test_a_chain_frees_each_ring_by_itself(hopper):
    @wg.kernel(grid={M: 64, N: 64}, loop={K: 64})
    def two(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, K], d: wg.Memory[N, K], out: wg.Memory[M, N]):
        @wg.iterate(K, init=0.0)
        def total(acc):
            return wg.mma(wg.read(c), wg.read(d), wg.mma(wg.read(a), wg.read(b), acc))

        wg.write(total, out)

    kernel = two.configure(stages=2)
    for depth in (64, 320):
        a, b, c, d = operands = [whole_numbers(64, depth, dtype=BF16).to(hopper.device) for _ in range(4)]
        kernel(*operands, out := torch.empty(64, 64, device=hopper.device))
        assert_equal(out, (a.double() @ b.double().T + c.double() @ d.double().T).float())
    assert kernel.compile(*operands, out, target="sm_90a").scheduled.count("pending=1") == 2


def test_rows_that_outgrow_the_cache_get_a_split_whatever_their_number():
    def splits(rows, width):
        args = half(rows, width), half(128256, width), meta(rows, dtype=torch.int64), meta(rows)
        return kernels.linear_cross_entropy.compile(*args, target="sm_90a").schedule.splits

    assert [splits(16384, 512), splits(16384, 2048), splits(128, 2048)] == [1, 8, 8]


def test_a_split_for_the_cache():
    hopper = TARGETS["sm_90a"]
    x, weight = (whole_numbers(count, 64, dtype=BF16) / 8 for count in (20, 520))
    labels, loss = torch.randint(520, (20,)), torch.empty(20)
    kernel = kernels.linear_cross_entropy.configure(loop={kernels.V: 16})
    small = replace(hopper, rates=replace(hopper.rates, cache_bytes=1 << 22))
    assert kernel.compile(x, weight, labels, loss, target=small).schedule.splits == 4
    with wg.simulate(small):
        kernel(x, weight, labels, loss)
    expected = torch.nn.functional.cross_entropy(x.double() @ weight.double().T, labels, reduction="none")
    assert_close(loss, expected, 1e-5, 1e-5)
