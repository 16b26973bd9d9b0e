"""The two kernels that the language was designed around."""

import pytest
import torch
from support import assert_close, assert_equal, blank, normal, whole_numbers

import examples.attention
import examples.gemm
from examples.attention import attention
from examples.gemm import gemm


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


@pytest.mark.parametrize(
    "dtype, depth, width, causal",
    [
        (torch.bfloat16, 128, 128, True), (torch.bfloat16, 64, 64, False), (torch.float16, 40, 72, True),
        (torch.float16, 96, 256, False), (torch.float32, 32, 17, True),
    ],
    ids=str,
)  # fmt: skip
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


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["attention.py", str(tmp_path)])
    examples.gemm.main()
    examples.attention.main()
    assert capsys.readouterr().out.count("matches torch") == 2
    assert "wgmma" in (tmp_path / "sm_90a" / "attention.asm").read_text()
