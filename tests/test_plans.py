"""What the planner makes of the examples at full size. Nothing is compiled."""

import math
import re

import pytest
import torch
from support import meta

import wavegen as wg
from benchmarks.formulas import library
from examples.formulas import attention, layers, linear_attention, norms
from wavegen.formula import differentiate, trace_formula
from wavegen.planning import plan, size_classes
from wavegen.planning.plan import Slices, flattened
from wavegen.runtime.calling.arguments import check_arguments

GIB = 1 << 30


def half(*shape):
    return meta(*shape, dtype=torch.bfloat16)


class Planned:
    def __init__(self, formula, sizes):
        self.plan, self.sizes = plan(formula, size_classes(formula, sizes), ["scale"]), formula.sizes(sizes)
        self.steps = [step for step in flattened(self.plan.steps) if not isinstance(step, Slices)]
        self.text, self.temporaries = self.plan.describe(sizes), sum(self.plan.temporary_bytes(sizes).values())
        self.products = [sum(node.op == "mma" for node in step.formula.graph.walk()) for step in self.steps]
        self.kept = [each for each in formula.results if each.name.startswith("kept")]


def planned(function, *args, wanted=(), **constants):
    """The forward pass, and the backward one if gradients are wanted."""
    arguments = check_arguments(function._parameters.positional, args)
    formula = trace_formula(function.__wrapped__, arguments.parameters, constants, function._returns)
    if not wanted:
        return Planned(formula, arguments.sizes)
    both = differentiate(formula, wanted, arguments.sizes)
    return [Planned(each, arguments.sizes) for each in (both.forward, both.backward([True] * len(formula.results)))]


@pytest.mark.parametrize("length", [1000, 81920])
@pytest.mark.parametrize("depth, dtype", [(64, torch.float32), (128, torch.bfloat16), (256, torch.bfloat16)])
def test_attention_stores_no_scores(length, depth, dtype):
    x = meta(1, 8, length, depth, dtype=dtype)
    forward, backward = planned(attention.attention, x, x, x, 0.1, causal=True, wanted="qkv")
    assert (forward.products, forward.temporaries, forward.text.count("pass over N, where")) == ([2], 0, 1)
    assert [(each.dtype.name, each.dims) for each in forward.kept] == [("f32", ("B", "H", "M"))] * 2
    assert (sorted(backward.products), backward.temporaries) == ([0, 3, 4], 8 * length * 4)


def test_only_what_is_wanted_is_computed():
    x = half(4, 16, 4096, 128)
    assert planned(attention.attention, x, x, x, 0.1, wanted="v")[1].products == [2]
    assert planned(attention.attention, x, x, x, 0.1, wanted="q")[1].products == [0, 3]


def test_heads_that_share_keys_are_a_loop():
    q, k = half(4, 32, 4096, 128), half(4, 8, 4096, 128)
    _, backward = planned(attention.grouped, q, k, k, 0.1, causal=True, wanted="qkv")
    assert "grid [B, G, N]; loop [H_member, M]" in backward.text and "adds to" not in backward.text


def test_every_kernel_under_a_causal_mask_skips():
    x = half(4, 16, 4096, 128)
    _, backward = planned(attention.with_sink, x, x, x, half(16), 0.1, wanted=["q", "k", "v", "sinks"])
    assert len(re.findall(r"pass over [MN], where", backward.text)) == 2


def test_a_norm_reads_its_rows_once():
    x, weight = half(16384, 4096), half(4096)
    forward, backward = planned(norms.layer_norm, x, weight, weight, 1e-5, wanted=["x", "weight", "bias"])
    assert "grid [M]; loop []; whole [N]" in forward.text and (len(forward.steps), len(backward.steps)) == (1, 1)
    assert "grid []; loop [M]; whole [N]" in backward.text


def test_a_result_is_read_only_in_place_of_its_operands():
    rows = half(16384, 8192)
    _, backward = planned(library.softmax, rows, wanted=["x"])
    assert "reads result0, upstream0\n" in backward.text and len(backward.steps) == 1
    _, backward = planned(norms.add_rms_norm, rows, rows, half(8192), 1e-6, wanted=["x", "residual", "weight"])
    assert "reads weight, result1, kept0, upstream0, upstream1\n" in backward.text


@pytest.mark.parametrize("fill, with_lse", [(-math.inf, True), (-1e4, True), (None, False)])
def test_a_guarded_total_costs_no_stored_scores(fill, with_lse):
    M, N, D, E = wg.dims("M N D E")

    @wg.function
    def guarded(q: wg.Memory[M, D], k: wg.Memory[N, D], v: wg.Memory[N, E]) -> wg.Memory[M, E]:
        visible, scores = wg.index(N) < wg.index(M), wg.mma(wg.read(q), wg.read(k))
        scores = scores if fill is None else wg.where(visible, scores, fill)
        peak = wg.max(scores, dim=N)
        weights = wg.where(visible, wg.exp(scores - peak), 0.0)
        total = wg.where(wg.sum(weights, dim=N) == 0, 1.0, wg.sum(weights, dim=N))
        return wg.mma(weights.to(v.dtype), wg.read(v)) / total + (wg.log(total) + peak if with_lse else 0)

    _, backward = planned(guarded, *[half(65536, 128)] * 3, wanted=["q", "k", "v"])
    assert backward.products == [3, 4]


def test_two_huge_temporaries_that_wait_for_each_other():
    M, N, K = wg.dims("M N K")

    @wg.function
    def crossed(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[N, K]) -> tuple[wg.Memory[N], wg.Memory[N]]:
        first, second = wg.mma(wg.read(a), wg.read(b)), wg.mma(wg.read(a), wg.read(c))
        return tuple(wg.sum(x * wg.sum(wg.tanh(y), dim=N), dim=M) for x, y in ((first, second), (second, first)))

    assert planned(crossed, *[half(65536, 8192)] * 3).temporaries <= 3 * GIB


def test_cross_entropy_takes_three_products_in_slices():
    args = half(16384, 2048), half(128256, 2048), meta(16384, dtype=torch.int64)
    assert planned(layers.linear_cross_entropy, *args).temporaries == 16384 * 4
    forward, backward = planned(layers.linear_cross_entropy, *args, wanted=["x", "weight"])
    assert (sum(forward.products), sum(backward.products)) == (3, 0)
    gradients = sum(x.nbytes for x in args[:2])
    assert forward.temporaries < GIB
    assert forward.temporaries + sum(map(forward.sizes.bytes, forward.kept)) < 2 * GIB + gradients


def test_only_a_wide_mlp_stores_its_hidden_values():
    def mlp(rows, width, hidden):
        return planned(layers.swiglu_mlp, half(rows, width), *[half(hidden, width)] * 2, half(width, hidden))

    wide, narrow, huge = mlp(8192, 4096, 14336), mlp(131072, 256, 1024), mlp(131072, 1024, 16384)
    assert (wide.products, wide.temporaries) == ([2, 1], 8192 * 14336 * 2)
    assert (narrow.products, narrow.temporaries) == ([3], 0)
    assert huge.products == [2, 1] and huge.temporaries <= GIB


def test_a_loop_carries_the_state_of_linear_attention():
    x = half(4, 16, 64, 64, 128)
    forward = planned(linear_attention.linear_attention, x, x, x, meta(16))
    assert (forward.products, forward.temporaries, forward.text.count("carries cumsum")) == ([4], 0, 1)
