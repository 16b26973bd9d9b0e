"""The fused kernels of examples/."""

from functools import partial

import pytest
import torch
from accuracy import assert_repeats, check, on_gpu
from support import normal

from examples import gemm_bias_gelu, sigmoid_attention, swiglu


def allocating(kernel):
    def layer(x, weight, other):
        kernel(x, weight, other, out := x.new_empty(len(x), len(weight)))
        return out

    return layer


def sigmoid(q, k, v, **options):
    sigmoid_attention.sigmoid_attention(q, k, v, out := torch.empty_like(q), **options)
    return out


def check_layer(device, example, make, m, n, k):
    x, weight, up = (make(rows, k, dtype=torch.bfloat16) for rows in (m, n, n))
    inputs = x.mul_(k**-0.5), weight, up if example is swiglu else make(n, dtype=torch.bfloat16)
    check(device, allocating(KERNELS[example]), example.reference, *inputs)
    return partial(allocating(KERNELS[example]), *inputs)


KERNELS = {gemm_bias_gelu: gemm_bias_gelu.gemm_bias_gelu, swiglu: swiglu.swiglu}
LAYERS = pytest.mark.parametrize("example", KERNELS, ids=lambda example: example.__name__)


@LAYERS
def test_layers(machine, example):
    check_layer(machine.device, example, normal, 140, 264, 136)


@pytest.mark.parametrize("causal", [False, True])
def test_sigmoid_attention(machine, causal):
    q, k, v = (normal(1, 2, length, 64, dtype=torch.bfloat16) for length in (140, 203, 203))
    check(machine.device, sigmoid, sigmoid_attention.reference, q, k, v, scale=0.125, bias=-3.0, causal=causal)


@pytest.mark.gpu
@LAYERS
def test_large_layers(example):
    for sizes in [(4096, 4096, 1024), (5000, 3000, 520)]:
        assert_repeats(check_layer("cuda", example, on_gpu, *sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_large_sigmoid_attention(causal):
    inputs, options = on_gpu(3, 2, 16, 2100, 128), {"scale": 128**-0.5, "bias": -5.0, "causal": causal}
    check("cuda", sigmoid, sigmoid_attention.reference, *inputs, **options)
    assert_repeats(partial(sigmoid, *inputs, **options))


@pytest.mark.parametrize("example", [gemm_bias_gelu, swiglu, sigmoid_attention], ids=lambda example: example.__name__)
def test_each_runs(example, capsys):
    example.main()
    assert "matches torch" in capsys.readouterr().out
