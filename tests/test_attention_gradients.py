"""Attention's gradients at each head dim, under each option, and from each kind of upstream gradient."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accuracy import placed
from attention_support import BF16, EVERYTHING, check_gradients, on, operands, spread, upstream_for
from support import normal

import wavegen as wg
from wavegen.functional import attention

pytestmark = pytest.mark.thinned


def test_causal(machine):
    check_gradients(machine.device, *operands(256, 256), causal=True)


@spread("depth", [128, 32, 40, 72, 256, 96, 80, 192], ["sm_90a", "cpu", "gfx942", "sm_80"])
def test_head_dims(machine, depth):
    dtype = BF16 if depth % 32 == 0 else torch.float16
    check_gradients(machine.device, *operands(113, 203, depth, dtype=dtype), causal=depth % 64 != 0)


@on("cpu", "sm_90a")
def test_lengths(machine):
    for queries, keys in [(1, 1), *([(300, 70)] if machine.simulated else [(300, 70), (1023, 1023), (1024, 1024)])]:
        out, _, d_q, *_ = check_gradients(machine.device, *operands(queries, keys), causal=True)
        assert not out[:, :, : queries - keys].any() and not d_q[:, :, : queries - keys].any()


OPTIONS = {
    "window": {"window": (70, 17)},
    "capped and causal": {"softcap": 1.5, "scale": 0.5, "causal": True},
    "left side and a negative scale": {"window": (20, None), "scale": -0.3},
}


@pytest.mark.sweep
@spread("options", OPTIONS, ["sm_90a", "sm_80", "cpu"])
def test_options_under_a_bias(machine, options):
    bias = normal(136, 208, dtype=torch.float16)
    check_gradients(machine.device, *operands(136, 208, 24, 40, dtype=torch.float16), bias=bias, **OPTIONS[options])


@pytest.mark.sweep
def test_f32_on_the_cpu():
    inputs = operands(113, 203, 17, 3, batch=2, heads=6, kv_heads=2, dtype=torch.float32)
    for scale in (None, 0):
        check_gradients("cpu", *inputs, scale=scale, softcap=2.0, window=(90, 5))


def test_upstream_gradients(hardware):
    q, k, v = operands(256, 256, batch=2, heads=4, kv_heads=2)
    d_out, d_lse = upstream_for(q, v)
    for upstream in [
        (d_out, None),
        (None, d_lse),
        (normal(2, 256, 4, 64, dtype=BF16).transpose(1, 2), normal(2, 256, 4).transpose(1, 2)),
        (normal(2, 4, 256, 129, dtype=BF16)[..., 1::2], d_lse),
        (d_out.new_ones(()).expand_as(d_out), d_lse.new_ones(()).expand_as(d_lse)),  # as from `.sum()`
    ]:
        check_gradients(hardware.device, q, k, v, upstream=upstream, causal=True)


def test_inputs_that_are_views(hardware):
    q, k, v = normal(2, 256, 3, 2, 64, dtype=BF16).permute(2, 0, 3, 1, 4)  # of one [batch, length, 3, heads, dim]
    check_gradients(hardware.device, q, k, v, causal=True)


@pytest.mark.sweep
@pytest.mark.parametrize("count", [1, 2, 3])
def test_only_some_inputs_need_gradients(count):
    for wanted in itertools.combinations(EVERYTHING, count):
        check_gradients("cpu", *operands(70, 80, 32), bias=normal(70, 80, dtype=BF16), wanted=wanted)


def test_gradients_that_are_not_wanted_cost_no_mma():
    def mmas(*wanted):
        with wg.simulate("sm_90a") as simulation:
            check_gradients("cpu", *operands(64, 64), bias=normal(64, 64, dtype=BF16), wanted=wanted)
        return simulation.counts["Wgmma"]

    assert mmas("v") == mmas("bias") < mmas("k") == mmas("q")


def test_the_backward_pass_may_run_on_a_thread_outside_the_simulation():
    q, k, v = operands(256, 256)
    upstream = upstream_for(q, v)
    expected = check_gradients("cpu", q, k, v, upstream=upstream, causal=True)[2:]
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    with wg.simulate("sm_90a"), ThreadPoolExecutor(1) as pool:
        results = attention(*leaves, causal=True, return_lse=True)
        actual = pool.submit(torch.autograd.grad, results, leaves, upstream).result()
    torch.testing.assert_close(actual, tuple(expected), rtol=2e-2, atol=2e-2)


def test_second_derivatives_are_refused(hardware):
    q, k, v = (placed(x, hardware.device).detach().requires_grad_() for x in operands(256, 256))
    (d_q,) = torch.autograd.grad(attention(q, k, v, causal=True).square().sum(), q, create_graph=True)
    with pytest.raises(wg.Error, match="attention has no second derivative"):
        d_q.sum().backward()
