"""The kernels and programs of examples/."""

import re
from functools import partial

import pytest
import torch
from accuracy import assert_repeats, check, on_gpu, poisoned_allocations
from support import assert_close, assert_equal, blank, normal, whole_numbers

import examples.attention
import examples.gemm
from examples import demo, gemm_bias_gelu, grouped_gemm, learned_attention, learned_mask, sigmoid_attention, swiglu
from examples.attention import attention
from examples.gemm import gemm

pytestmark = pytest.mark.thinned

# The two kernels that the language was designed around.


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gemm(machine, dtype):
    for m, n, k in [(128, 256, 128), (130, 264, 72), (1, 8, 8), (40, 8, 0), (0, 8, 8)]:
        a, b, c = whole_numbers(m, k, dtype=dtype), whole_numbers(n, k, dtype=dtype), blank(m, n, dtype=dtype)
        machine.run(gemm, a, b, c)
        assert_equal(c, (a.double() @ b.double().T).to(dtype), f"{m}x{n}x{k}")


def softmax_attention(q, k, v, scale, causal):
    scores = q @ k.mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v


@pytest.mark.sweep
@pytest.mark.parametrize(
    "dtype, depth, width, causal",
    [
        (torch.bfloat16, 128, 128, True),
        (torch.bfloat16, 64, 64, False),
        (torch.float16, 40, 72, True),
        (torch.float16, 96, 256, False),
        (torch.float32, 32, 17, True),
    ],
    ids=str,
)
def test_attention(machine, dtype, depth, width, causal):
    for batch, heads, queries, keys in [(2, 2, 1, 1), (1, 1, 113, 203), (1, 1, 260, 256)]:
        q, k = normal(batch, heads, queries, depth, dtype=dtype), normal(batch, heads, keys, depth, dtype=dtype)
        v, out = normal(batch, heads, keys, width, dtype=dtype), blank(batch, heads, queries, width, dtype=dtype)
        machine.run(attention, q, k, v, out, depth**-0.5, causal=causal)
        exact = softmax_attention(q.double(), k.double(), v.double(), depth**-0.5, causal)
        plain_error = (softmax_attention(q, k, v, depth**-0.5, causal) - exact).abs().max().item()
        assert_close(out, exact, torch.finfo(dtype).eps, 2 * plain_error + 1e-4, f"{queries} by {keys}")


def test_attention_takes_any_scale(machine):
    q, k, v = (normal(1, 1, 70, 64, dtype=torch.bfloat16) for _ in range(3))
    for scale in (0.0, -0.25, 30.0):
        out = blank(1, 1, 70, 64)
        machine.run(attention, q, k, v, out, scale, causal=True)
        assert_close(out, softmax_attention(q.double(), k.double(), v.double(), scale, True), 0, 2e-2, scale)


def test_gemm_and_attention_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["attention.py", str(tmp_path)])
    examples.gemm.main()
    examples.attention.main()
    assert capsys.readouterr().out.count("matches torch") == 2
    assert "wgmma" in (tmp_path / "sm_90a" / "attention.asm").read_text()


# Fused kernels.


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


# A mixture of experts.


def check_groups(device, make, offsets, rows, columns, depth):
    x, weights = (make(*shape, depth, dtype=torch.bfloat16) for shape in ([rows], [len(offsets) - 1, columns]))
    offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
    ours, plain = (
        partial(function, offsets=offsets) for function in (grouped_gemm.grouped_gemm, grouped_gemm.reference)
    )
    check(device, ours, plain, x.mul_(depth**-0.5), weights)


def test_each_run_of_rows_meets_its_expert(machine):
    check_groups(machine.device, normal, [2, 140, 140, 141, 150], 160, 40, 72)


def test_wrong_offsets_leave_no_row_unwritten(machine):
    x, weights = (normal(*shape, dtype=torch.bfloat16).to(machine.device) for shape in ((20, 72), (3, 40, 72)))
    offsets = torch.tensor([2**31 - 1, 9, -(2**31), 15], dtype=torch.int32, device=machine.device)
    with poisoned_allocations():
        assert grouped_gemm.grouped_gemm(x, weights, offsets).isfinite().all()


@pytest.mark.gpu
def test_large_groups():
    check_groups("cuda", on_gpu, [0, 1000, 1024, 1024, 5000, 8192], 8192, 1000, 2048)


# Whole programs.


@pytest.mark.parametrize(
    "example", [gemm_bias_gelu, swiglu, sigmoid_attention, grouped_gemm], ids=lambda example: example.__name__
)
def test_each_runs(example, capsys):
    example.main()
    assert "matches torch" in capsys.readouterr().out


def test_the_loss_falls_and_the_marked_tokens_are_found(capsys):
    learned_mask.main()
    first, *_, last = (tuple(map(float, x)) for x in re.findall(r"loss (\S+), and (\d+)%", capsys.readouterr().out))
    assert last[0] < first[0] / 20
    assert first[1] < 50 and last[1] > 75


@pytest.mark.sweep  # `make demo` runs it too
def test_the_demo_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo.py", str(tmp_path)])
    demo.main()
    assert "matches torch, gradients included" in capsys.readouterr().out
    assert ["wgmma" in path.read_text() for path in (tmp_path / "sm_90a").glob("*.asm")] == [True] * 4


def test_an_attention_of_its_own_learns_its_distance(capsys):
    learned_attention.main()
    first, *_, last = re.findall(r"loss (\S+), and the heads look (.+) back", capsys.readouterr().out)
    assert float(last[0]) < float(first[0]) / 100
    assert all(abs(float(distance) - learned_attention.LAG) < 1 for distance in last[1].split())
