"""A maximum sees a product rounded. Fused with the subtraction of that maximum, the product would not cancel."""

from functools import partial

import pytest
import torch
from support import assert_close, assert_equal, blank, normal

import wavegen as wg
from wavegen.functions import plans
from wavegen.planning import Limits

pytestmark = pytest.mark.thinned

M, N = wg.dims("M N")
FORMS = {
    "softmax": (lambda x: wg.softmax(x, dim=N), lambda x: x.softmax(1)),
    "negated": (lambda x: wg.exp(-(wg.max(x, dim=N) - x)), lambda x: (x - x.amax(1, True)).exp()),
    "both ways": (
        lambda x: (x - wg.min(x, dim=N)) * (x - wg.min(x, dim=M)),
        lambda x: (x - x.amin(1, True)) * (x - x.amin(0)),
    ),
    "of negatives": (lambda x: wg.max(-x, dim=N) - -x, lambda x: x - x.amin(1, True)),
    "of magnitudes": (lambda x: x - wg.max(wg.abs(x), dim=N), lambda x: x - x.abs().amax(1, True)),
    "running": (lambda x: x - wg.scan(wg.maximum, x, dim=N), lambda x: x - x.cummax(1)[0]),
}


def huge(*shape):
    return normal(*shape).mul_(1e5), normal(*shape).mul_(1e4)


@pytest.mark.parametrize("longest_row", [8, 16384])
@pytest.mark.parametrize("form", FORMS)
def test_in_a_function(hardware, monkeypatch, tmp_path, form, longest_row):
    monkeypatch.setattr(plans, "Limits", partial(Limits, row=longest_row))
    monkeypatch.setenv("WAVEGEN_CACHE_DIR", str(tmp_path))
    ours, plain = FORMS[form]

    @wg.function
    def of_products(a: wg.Memory[M, N], b: wg.Memory[M, N]) -> wg.Memory[M, N]:
        return ours(wg.read(a) * wg.read(b))

    a, b = huge(30, 50)
    assert_close(of_products(a.to(hardware.device), b.to(hardware.device)).cpu(), plain(a * b), 1e-6, 0)


def test_in_a_backward_pass(hardware):
    @wg.function
    def least(a: wg.Memory[M, N], b: wg.Memory[M, N], values: wg.Memory[M, N]) -> wg.Memory[M]:
        x = -(wg.read(a) * wg.read(b))
        weights = wg.exp(wg.min(x, dim=N) - x)
        return wg.sum(weights / wg.sum(weights, dim=N) * wg.read(values), dim=N)

    a, b = huge(5, 100)
    values = torch.zeros(5, 100, device=hardware.device, requires_grad=True)
    least(a.to(hardware.device), b.to(hardware.device), values).sum().backward()
    assert_equal(values.grad.cpu(), (a * b).softmax(1))


@wg.kernel(grid={M: 4}, loop={N: 32})
def below_peak(a: wg.Memory[M, N], b: wg.Memory[M, N], out: wg.Memory[M, N]):
    @wg.iterate(N, init=-torch.inf)
    def peak(earlier):
        return wg.max(wg.read(a) * wg.read(b), earlier, dim=N)

    @wg.iterate(N)
    def _():
        wg.write(wg.read(a) * wg.read(b) - peak, out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_in_a_kernels_second_loop(machine, dtype):
    a, b = (x.to(dtype) for x in huge(6, 70))
    machine.run(below_peak, a, b, out := blank(6, 70))
    assert_equal(out.amax(1), 0)
