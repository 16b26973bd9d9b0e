"""FlashAttention-2's documented meanings in plain torch, one sequence at a time, and seeded draws of its options."""

import random

import pytest
import torch
from support import SIMULATED, guarded


def plain_sequence(q, k, v, slopes=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """`[length, heads, dim]`. Gives the output and the log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    i, j = torch.arange(len(q), device=q.device)[:, None] + len(k) - len(q), torch.arange(len(k), device=q.device)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32))
    if slopes is not None:
        scores = scores - slopes[:, None, None] * (i - j).abs()
    left, right = window_size
    dropped = (causal & (j > i)) | ((left >= 0) & (j < i - left)) | ((right >= 0) & (j > i + right))
    empty = dropped.all(-1, keepdim=True)
    scores = scores.masked_fill(dropped & ~empty, -torch.inf)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1).masked_fill(empty, 0).to(v.dtype), v)
    return out, scores.logsumexp(-1).masked_fill(empty[:, 0], -torch.inf)


def slopes_of(slopes, sequence):
    return slopes if slopes is None or slopes.dim() == 1 else slopes[sequence]


def plain_rotary(x, positions, cos, sin, interleaved):
    """`[length, heads, dim]`, in which each pair of channels is a complex number."""
    pairs = cos.shape[1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turn = torch.complex(cos[positions].double(), sin[positions].double())[:, None]
    turned, x = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turn, x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def integers(values, device="cpu"):
    return guarded(torch.as_tensor(values).int()) if device == "cpu" else torch.as_tensor(values).int().to(device)


class Draw(random.Random):
    def dtype(self):
        return self.choice([torch.bfloat16, torch.float16])

    def heads(self):
        return self.choice([(2, 2), (4, 2), (3, 1)])

    def options(self, batch, heads, device):
        slopes = self.choice([None, torch.rand(heads) * 0.3, torch.rand(batch, heads) * 0.3])
        return None if slopes is None else slopes.to(device), {
            "softmax_scale": self.choice([None, 0.2]),
            "causal": self.random() < 0.5,
            "window_size": self.choice(
                [(-1, -1), (-1, -1), (self.randrange(70), self.randrange(20)), (33, -1), (-1, 5)]
            ),
            "softcap": self.choice([0.0, 0.0, 2.0]),
        }


def seeds(count, quick=()):
    """Each seed on the next machine, as a sweep unless it is `quick`, and on a real GPU."""
    names = ("cpu", "sm_90a", *SIMULATED)
    cases = [
        pytest.param(names[seed % len(names)], seed, marks=() if seed in quick else pytest.mark.sweep)
        for seed in range(count)
    ]
    cases += [pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(count)]
    return pytest.mark.parametrize("machine, seed", cases, indirect=["machine"])
