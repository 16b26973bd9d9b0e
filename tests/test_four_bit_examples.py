"""examples/gptq.py and examples/mxfp4.py, and their benchmarks."""

import re
from collections import Counter

import pytest
import torch
from support import assert_close, assert_equal, blank, guarded, meta, normal, whole_numbers

from benchmarks import four_bit
from examples import gptq, mxfp4

BF16 = torch.bfloat16


def test_the_references_read_the_checkpoints_layouts():
    qweight, qzeros = torch.tensor([[0x76543210] * 8], dtype=torch.int32), torch.tensor([[0x70]], dtype=torch.int32)
    weights = gptq.dequantised(qweight, qzeros, torch.full((1, 8), 0.5), torch.float32)
    assert_equal(weights[:, :2], (torch.arange(8)[:, None] - torch.tensor([1, 8])) / 2)
    blocks, scales = torch.tensor([[[0xF1, 0x2B]]], dtype=torch.uint8), torch.tensor([[129]], dtype=torch.uint8)
    assert_equal(mxfp4.dequantised(blocks, scales, torch.float32), [[2, -24, -6, 4]])


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_gptq(machine, dtype):
    weights, x = list(map(guarded, gptq.checkpoint(296, 96))), normal(70, 296, dtype=dtype)
    machine.run(gptq.gptq_linear, x, *weights, out := blank(70, 96))
    assert_close(out, x.double() @ gptq.dequantised(*weights, dtype).double(), 1e-4, 1e-4)


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_gptq_repacked(machine, dtype):
    weights, x = gptq.checkpoint(552, 96), normal(5, 552, dtype=dtype)
    machine.run(gptq.gptq_decode, x, *map(guarded, gptq.repacked(*weights)), out := blank(5, 96))
    assert_close(out, x.double() @ gptq.dequantised(*weights, torch.float64), 1e-4, 1e-4)


@pytest.mark.thinned
@pytest.mark.parametrize("dtype, repacks", [(BF16, True), (BF16, False), (torch.float16, False)], ids=str)
def test_mxfp4(machine, dtype, repacks):
    blocks, scales = (
        whole_numbers(72, 288 // count, dtype=torch.uint8, low=low, high=high)
        for count, low, high in ((2, 0, 256), (32, 120, 131))
    )
    scales[3, 2], x = 255, normal(5, 288, dtype=dtype)
    tensors = mxfp4.repacked(blocks.view(72, 9, 16), scales) if repacks else (blocks, scales)
    machine.run(mxfp4.mxfp4_decode if repacks else mxfp4.mxfp4_linear, x, *tensors, out := blank(5, 72))
    expected = x.double() @ mxfp4.dequantised(blocks.view(72, 9, 16), scales, dtype).double().T
    expected[:, 3] = torch.nan
    assert_close(out, expected, 1e-4, 1e-3)


@pytest.mark.thinned
def test_the_quantiser_takes_the_nearest_value(machine):
    weight = guarded(torch.randn(20, 320) * torch.logspace(-30, 30, 20)[:, None])
    blocks, scales = blank(20, 160, dtype=torch.uint8), blank(20, 10, dtype=torch.uint8)
    machine.run(mxfp4.quantise, weight, blocks, scales)
    exponents = weight.reshape(20, 10, 32).abs().amax(-1).double().log2().floor() - 2
    assert_equal(scales, exponents + 127)
    choices = torch.tensor(mxfp4.VALUES) * exponents.exp2().repeat_interleave(32, 1)[..., None]
    nearest = choices.gather(-1, (choices - weight.abs()[..., None]).abs().argmin(-1, True))[..., 0].copysign(weight)
    assert_equal(mxfp4.dequantised(blocks.view(20, 10, 16), scales, torch.float32), nearest)


def stand_ins(example, m, n=4096, k=4096):
    if example is gptq:
        words = (meta(*shape, dtype=torch.int32) for shape in ((k // 8, n), (k // 128, n // 8)))
        weights = *words, meta(k // 128, n, dtype=torch.float16)
    else:
        weights = (meta(n, k // count, dtype=torch.uint8) for count in (2, 32))
    return meta(m, k, dtype=BF16), *weights, meta(m, n, dtype=BF16)


@pytest.mark.parametrize(
    "example, kernel, for_each_pair",
    [
        (gptq, gptq.gptq_linear, {"prmt.b32": 1, "lop3.b32": 1, "sub.rn.bf16x2": 1, "mul.rn.bf16x2": 1}),
        (mxfp4, mxfp4.mxfp4_linear, {"lop3.b32": 2, "mul.rn.bf16x2": 2}),
    ],
    ids=["gptq", "mxfp4"],
)
def test_weights_are_unpacked_in_pairs(example, kernel, for_each_pair):
    """A thread has 32 pairs in a step. Scales and zero points take a few instructions more."""
    thin = kernel.configure(grid={gptq.M: 16, gptq.N: 64}, pipeline=False)
    asm = thin.compile(*stand_ins(example, 16), target="sm_90a").asm
    counts = Counter(re.findall(r"^\s+((?:prmt|lop3|cvt\.rn|\w+\.rn\.bf16x2|\w+\.f32)[\w.]*)\s", asm, re.M))
    assert {name: count // 32 for name, count in counts.items() if count >= 32} == for_each_pair


@pytest.mark.thinned
@pytest.mark.parametrize("machine", ["cpu", "sm_90a"], indirect=True)
@pytest.mark.parametrize("case", four_bit.CASES, ids=lambda case: case.name)
def test_each_benchmark_matches_its_reference(case, machine):
    setup = case.build("cpu", True)
    setup.check()
    assert_equal(setup.peer(), setup.reference(*setup.inputs))


@pytest.mark.sweep
@pytest.mark.parametrize("example", [gptq, mxfp4], ids=lambda example: example.__name__)
def test_each_runs(example, capsys):
    example.main()
    assert "matches torch" in capsys.readouterr().out
