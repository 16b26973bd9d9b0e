"""Functions for the tests of wg.function's surface, which share their few kernels."""

import torch

import wavegen as wg

M, N, K = wg.dims("M N K")


@wg.function
def softmax(x: wg.Memory[M, N], weight: wg.Memory[N], scale: float = 0.5) -> wg.Memory[M, N]:
    return wg.softmax(wg.read(x) * wg.read(weight) * scale, dim=N)


def exact_softmax(x, weight, scale=0.5):
    return (x * weight * scale).softmax(-1)


@wg.function
def linear(x: wg.Memory[M, K], weight: wg.Memory[N, K]) -> wg.Memory[M, N]:
    return wg.mma(wg.read(x), wg.read(weight)).to(x.dtype)


@wg.function
def three(a: wg.Memory[M], b: wg.Memory[M]) -> tuple[wg.Memory[M], wg.Memory[M], wg.Memory[M, wg.i32]]:
    return wg.read(a) * wg.read(b), wg.read(b) * 3, wg.read(a)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.function = torch.nn.Parameter(torch.randn(8)), softmax

    def forward(self, x):
        return self.function(x, self.weight)


def leaves(*shapes, device="cpu"):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def assert_alike(function, reference, *args):
    """In its result, and in the gradient of each argument that requires one."""
    actual, expected = function(*args), reference(*args)
    torch.testing.assert_close(actual, expected)
    if wanted := [x for x in args if getattr(x, "requires_grad", False)]:
        upstream = torch.randn_like(expected)
        torch.testing.assert_close(*(torch.autograd.grad(each, wanted, upstream) for each in (actual, expected)))
