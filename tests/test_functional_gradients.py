"""The gradients of matmul, softmax and rms_norm."""

import pytest
import torch
from accuracy import assert_repeats, check
from support import normal

from wavegen.functional import matmul, rms_norm, softmax

pytestmark = pytest.mark.thinned


def plain_rms_norm(x, weight=None):
    scaled = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return scaled if weight is None else (scaled * weight).to(x.dtype)


def gradients_of(function, wanted=None):
    """A function of the upstream gradient and the inputs."""

    def gradients(upstream, *inputs, **options):
        leaves = [x.detach().requires_grad_(wanted is None or place in wanted) for place, x in enumerate(inputs)]
        return torch.autograd.grad(function(*leaves, **options), [x for x in leaves if x.requires_grad], upstream)

    return gradients


def check_gradients(machine, function, reference, *inputs, upstream=None, wanted=None, **options):
    if upstream is None:
        upstream = torch.randn_like(reference(*inputs, **options))
    pair = (gradients_of(each, wanted) for each in (function, reference))
    check(machine.device, *pair, upstream, *inputs, **options)


def test_matmul(machine):
    a, b = normal(40, 72, dtype=torch.bfloat16), normal(72, 48, dtype=torch.bfloat16)
    check_gradients(machine, matmul, torch.matmul, a, b)


@pytest.mark.parametrize(
    ("left", "right"),
    [((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((2, 1, 4, 5), (3, 5, 6)), ((0, 5), (5, 3)), ((4, 0), (0, 3))],
    ids=str,
)
def test_matmul_of_vectors_and_batches(hardware, left, right):
    check_gradients(hardware, matmul, torch.matmul, normal(*left), normal(*right))


@pytest.mark.parametrize(("shape", "dim"), [((5, 256), -1), ((2, 70, 9), 1)], ids=str)
def test_softmax(machine, shape, dim):
    check_gradients(machine, softmax, torch.softmax, normal(*shape, dtype=torch.float16), dim=dim)


@pytest.mark.parametrize("shape", [(3, 7, 256), (50, 77), (1, 16385)], ids=str)
def test_rms_norm(machine, shape):
    check_gradients(machine, rms_norm, plain_rms_norm, normal(*shape, dtype=torch.bfloat16), normal(shape[-1]))


@pytest.mark.parametrize("shape", [(9,), (3000, 9), (0, 9), (3, 0)], ids=str)
def test_rows_of_odd_shapes(hardware, shape):
    check_gradients(hardware, softmax, torch.softmax, normal(*shape), dim=-1)
    check_gradients(hardware, rms_norm, plain_rms_norm, normal(*shape), normal(shape[-1]))


CALLS = {
    "matmul": (matmul, torch.matmul, lambda: (normal(6, 4, 9).transpose(0, 1), normal(9, 9))),
    "softmax": (softmax, lambda x: x.softmax(-1), lambda: (normal(4, 6, 9),)),
    "rms_norm": (rms_norm, plain_rms_norm, lambda: (normal(4, 6, 9), normal(9))),
    "unweighted": (rms_norm, plain_rms_norm, lambda: (normal(4, 6, 9),)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CALLS)
def test_upstream_gradients_with_any_strides(hardware, name):
    function, reference, inputs = CALLS[name]
    for upstream in (normal(4, 6, 18)[..., ::2], torch.tensor(0.5).expand(4, 6, 9)):
        check_gradients(hardware, function, reference, *inputs(), upstream=upstream)


@pytest.mark.parametrize("name", ["matmul", "rms_norm"])
@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_alone(hardware, name, wanted):
    function, reference, inputs = CALLS[name]
    check_gradients(hardware, function, reference, *inputs(), wanted=[wanted])


@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives(hardware, name):
    def penalised(function):
        def gradients(upstream, *inputs):
            leaves = [x.detach().requires_grad_() for x in inputs]
            first = torch.autograd.grad(function(*leaves), leaves, upstream, create_graph=True)
            return *first, *torch.autograd.grad(sum(x.square().mean() for x in first), leaves)

        return gradients

    function, reference, inputs = CALLS[name]
    check(hardware.device, penalised(function), penalised(reference), normal(4, 6, 9), *inputs())


def test_a_product_may_be_changed_in_place(hardware):
    for shapes in [((2, 4, 5), (5, 3)), ((4, 5), (5,))]:
        pair = (lambda a, b: matmul(a, b).mul_(2)), (lambda a, b: a @ b * 2)
        check_gradients(hardware, *pair, *(normal(*shape) for shape in shapes))


def test_the_weights_gradient_repeats_bit_for_bit(hardware):
    tensors = [x.to(hardware.device) for x in (normal(3000, 9), normal(3000, 9), normal(9))]
    assert_repeats(lambda: gradients_of(rms_norm)(*tensors)[1])
