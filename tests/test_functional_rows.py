from functools import partial

import pytest
import torch
from accuracy import assert_follows_its_stream, assert_repeats, assert_replays, check, on_gpu
from support import FLOATS, assert_close, normal

from wavegen.functional import rms_norm, softmax

pytestmark = pytest.mark.thinned

BF16 = torch.bfloat16
WHOLE, LOOPED = 394, 16385  # a GPU holds a row of the first length whole, with padding. Hopper spreads the second


def plain_softmax(x, dim=-1):
    return x.softmax(dim)


def plain_rms_norm(x, weight=None, eps=1e-6):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scaled = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (scaled if weight is None else scaled * weight).to(x.dtype)


def check_softmax(device, x, dim=-1):
    """Probabilities in a long row are below the rule's 1e-4, so each is held to a relative error as well."""
    out = check(device, softmax, plain_softmax, x, dim=dim)
    info = torch.finfo(x.dtype)
    assert_close(out.to(x.device), x.double().softmax(dim), info.eps + 2e-5, info.tiny)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [WHOLE, LOOPED])
def test_softmax(machine, dtype, length):
    check_softmax(machine.device, normal(3, length, dtype=dtype).sub_(30))


@pytest.mark.parametrize("length", [1, 33, 197, 1000, 16384])
def test_softmax_of_any_length(machine, length):
    check_softmax(machine.device, normal(3, length, dtype=BF16))


def test_softmax_along_any_dim(machine):
    x = normal(3, 66, 5).contiguous()
    for dim in (0, 1, 2, -2):
        check_softmax(machine.device, x, dim)


def test_softmax_of_views(machine):
    x = normal(70, 2 * WHOLE + 1, dtype=BF16)
    for view in (x[:9, 1::2], x[:, :5].T, x[:1, :WHOLE].expand(3, -1)):
        check_softmax(machine.device, view)


@pytest.mark.parametrize("length", [WHOLE, LOOPED])
def test_softmax_treats_infinities_and_nan_as_torch_does(machine, length):
    x = normal(2, 5, length)
    x[0, 0, :-1] = -torch.inf
    x[0, 1, ::2] = -torch.inf
    x[0, 2] = -torch.inf
    x[0, 3, 5] = torch.nan
    x[0, 4, -1] = torch.inf
    x[1, 0] = torch.finfo(x.dtype).min
    x[1, 1, 7] = torch.finfo(x.dtype).max
    x[1, 2] -= 1e9
    x[1, 3] *= 1e4
    check_softmax(machine.device, x)


@pytest.mark.parametrize("dtype, length", [(BF16, 16387), (torch.float32, 20481)], ids=str)
def test_many_long_rows_at_odd_addresses(machine, dtype, length):
    """Neighbours share a vector, so a row of NaN must not reach the next."""
    x = normal(9 if machine.device == "cpu" else 200, length, dtype=dtype).contiguous()
    x[1], x[3, :-1], x[4], x[6, 0], x[7, -1] = torch.nan, -torch.inf, -torch.inf, 30, 30
    check_softmax(machine.device, x)

    def gradient(function, x, upstream):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x, upstream)

    upstream = 1e3 * torch.randn_like(x)
    check(machine.device, partial(gradient, softmax), partial(gradient, plain_softmax), x, upstream)


def test_softmax_of_nothing_and_of_a_scalar(machine):
    for shape in [(0, 5), (5, 0), ()]:
        check_softmax(machine.device, torch.ones(shape))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [WHOLE, LOOPED])
def test_rms_norm(machine, dtype, length):
    x, weight = normal(1, 4, length, dtype=dtype), normal(length, dtype=dtype)
    x[0, 0] = 0
    x[0, 1] *= 1000  # its squares overflow f16
    x[0, 2, -1] = torch.nan
    for eps in (1e-6, 0.5):
        check(machine.device, rms_norm, plain_rms_norm, x, weight, eps=eps)


def test_rms_norm_with_no_weight_or_a_wider_one(machine):
    check(machine.device, rms_norm, plain_rms_norm, normal(33, dtype=BF16))
    check(machine.device, rms_norm, plain_rms_norm, normal(128, 7, dtype=BF16).T, normal(256)[::2])


def test_rms_norm_of_nothing(machine):
    for shape in [(0, 5), (5, 0)]:
        check(machine.device, rms_norm, plain_rms_norm, torch.ones(shape))


@pytest.mark.gpu
@pytest.mark.parametrize("rows, length", [(4096, 8192), (100_001, 128), (1000, 16384), (300, 50_257), (70_000, 333)])
def test_large(rows, length):
    x, weight = on_gpu(rows, length), on_gpu(length)
    check_softmax("cuda", x)
    check_softmax("cuda", x, dim=0)
    check("cuda", rms_norm, plain_rms_norm, x, weight)
    assert_repeats(lambda: softmax(x))
    assert_repeats(lambda: rms_norm(x, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [softmax, rms_norm])
def test_graphs_and_streams(function):
    assert_replays(function, on_gpu(777, 1024))
    assert_follows_its_stream(function, on_gpu(777, 1024))
