"""A small call of each of the library's functions, at any length. They share what kernels they can."""

from typing import NamedTuple

import torch

from wavegen import functional as F

DIM = 32


class Call(NamedTuple):
    function: object
    arguments: object  # of a `Maker` and a length
    differentiable: bool = True


class Maker(NamedTuple):
    device: str
    tracked: bool = False

    def __call__(self, *shape):
        return torch.randn(shape).to(self.device, torch.bfloat16).requires_grad_(self.tracked)

    def heads(self, length):
        return self(2, 4, length, DIM), self(2, 2, length + 3, DIM), self(2, 2, length + 3, DIM)

    def mask(self, length):
        return (torch.rand(length, length + 3) < 0.7).to(self.device)

    def indices(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _dynamically_masked(q, k, v, importance, allowed):
    return F.attention(q, k, v, *F.prepare_dynamic_mask(importance, 5, allowed))


def _packed(q, k, v, offsets):
    return F.attention_varlen(q, k, v, offsets, offsets, q.shape[0], k.shape[0], causal=True, return_lse=True)


def _paged(q, k, v, lengths, table):
    return F.attention_decode(q, k, v, lengths, block_table=table)


CALLS = {
    "matmul": Call(F.matmul, lambda new, n: (new(3, n, 24), new(24, 48))),
    "softmax": Call(F.softmax, lambda new, n: (new(5, n),)),
    "rms_norm": Call(F.rms_norm, lambda new, n: (new(n, 48), new(48))),
    "attention": Call(lambda *qkv: F.attention(*qkv, causal=True), lambda new, n: new.heads(n)),
    "mask and bias": Call(
        lambda *args: F.attention(*args, return_lse=True),
        lambda new, n: (*new.heads(n), new.mask(n), new(4, n, n + 3)),
    ),
    "dynamic mask": Call(_dynamically_masked, lambda new, n: (*new.heads(n), new(2, 2, n + 3), new.mask(n))),
    "attention_varlen": Call(
        _packed, lambda new, n: (new(n, 4, DIM), new(n, 2, DIM), new(n, 2, DIM), new.indices(0, 7, n - 1))
    ),
    "topk_attention": Call(
        lambda *args: F.topk_attention(*args, 5, causal=True), lambda new, n: (*new.heads(n), new(2, 2, n + 3))
    ),
    "attention_decode": Call(
        _paged,
        lambda new, n: (
            new(2, 4, 1, DIM),
            new(n, 2, 16, DIM),
            new(n, 2, 16, DIM),
            new.indices(n, 5),
            new.indices((3, 1, 0), (2, 4, 5)),
        ),
        differentiable=False,
    ),
    "sparse_matmul": Call(
        lambda a, b: F.sparse_matmul(F.compress_2_4(F.prune_2_4(a)), b),
        lambda new, n: (new(24, 64), new(64, n)),
        differentiable=False,
    ),
}


def arguments_of(call, device, length):
    return call.arguments(Maker(device, call.differentiable), length)


def outcome(function, args):
    """The results, and the gradients under upstream ones that follow from their shapes."""
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    leaves = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    upstream = [torch.arange(x.numel(), device=x.device).view(x.shape).sin().to(x.dtype) for x in results]
    return *results, *(torch.autograd.grad(results, leaves, upstream) if leaves else ())


def assert_same(actual, expected):
    """Atomic additions may change a gradient's last bit."""
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-5)
