"""The formulas of examples/formulas: results and gradients against torch."""

from functools import partial

import pytest
import torch
from accuracy import check
from support import assert_equal, normal, whole_numbers

from examples import learned_attention
from examples.formulas import attention, layers, linear_attention, norms
from examples.formulas import references as plain

BF16 = torch.bfloat16


def heads(dtype, queries=70, keys=150, groups=2, count=2):
    shapes = (2, count, queries, 32), (2, groups, keys, 32), (2, groups, keys, 48)
    return [normal(*shape, dtype=dtype) for shape in shapes]


def labels():
    return torch.randint(300, (70,)).masked_fill(torch.rand(70) < 0.3, -100)


def documents():
    return (torch.rand(2, 150) < 0.03).cumsum(1).int()


def scaled(dtype, *shapes):
    return [normal(*shape, dtype=dtype) * 0.25 for shape in shapes]


# Each gives the function, its float tensors, its other arguments and its constants.
CASES = {
    "attention": lambda dtype: (attention.attention, heads(dtype), [0.2], {}),
    "causal": lambda dtype: (attention.attention, heads(dtype), [0.2], {"causal": True}),
    "grouped": lambda dtype: (attention.grouped, heads(dtype, count=6), [0.2], {"causal": True}),
    "alibi": lambda dtype: (attention.alibi, [*heads(dtype), torch.tensor([0.25, 0.02])], [0.2], {}),
    "soft cap": lambda dtype: (attention.soft_capped, heads(dtype), [0.2, 2.0], {}),
    "sink": lambda dtype: (attention.with_sink, [*heads(dtype), normal(2, dtype=dtype)], [0.2], {}),
    "documents": lambda dtype: (attention.within_documents, heads(dtype, 150), [documents(), 0.2], {}),
    "relative": lambda dtype: (attention.relative, [*heads(dtype), torch.randn(2, 33)], [0.2], {}),
    "sigmoid": lambda dtype: (attention.sigmoid, heads(dtype), [0.2, -3.0], {"causal": True}),
    "pair bias": lambda dtype: (attention.pair_biased, [*heads(dtype), normal(2, 70, 150, dtype=dtype)], [0.2], {}),
    "layer norm": lambda dtype: (norms.layer_norm, scaled(dtype, (70, 200), (200,), (200,)), [], {}),
    "rms norm": lambda dtype: (norms.add_rms_norm, scaled(dtype, (70, 200), (70, 200), (200,)), [], {}),
    "cross-entropy": lambda dtype: (layers.linear_cross_entropy, scaled(dtype, (70, 64), (300, 64)), [labels()], {}),
    "mlp": lambda dtype: (layers.swiglu_mlp, scaled(dtype, (70, 64), (200, 64), (200, 64), (64, 200)), [], {}),
    "linear attention": lambda dtype: (
        linear_attention.linear_attention,
        [*scaled(dtype, *[(1, 2, 5, 16, 32)] * 3), torch.tensor([-0.02, -0.3])],
        [],
        {},
    ),
}
_IN_EVERY_RUN = {("causal", "sm_90a"), ("grouped", "cpu"), ("cross-entropy", "cpu"), ("linear attention", "cpu")}


def both_passes(function, others, *tensors, **constants):
    """The results, and the gradients of a fixed sum of them."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    others = [x.to(leaves[0].device) if isinstance(x, torch.Tensor) else x for x in others]
    results = function(*leaves, *others, **constants)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [
        (torch.arange(x.numel(), device=x.device) * 37 % 17 / 8 - 0.875).view_as(x).to(x.dtype) for x in results
    ]
    return *(x.detach() for x in results), *torch.autograd.grad(results, leaves, upstream)


def check_case(name, machine):
    function, tensors, others, constants = CASES[name](torch.float32 if machine.name == "cpu" else BF16)
    ours, theirs = (partial(both_passes, each, others) for each in (function, getattr(plain, function.__name__)))
    check(machine.device, ours, theirs, *tensors, **constants)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(machine, name):
    check_case(name, machine)


@pytest.mark.parametrize("name, machine", sorted(_IN_EVERY_RUN), indirect=["machine"])
def test_a_few_results_and_gradients(machine, name):
    check_case(name, machine)


@pytest.mark.thinned
def test_nearest_centroid(machine):
    x, centroids = whole_numbers(200, 32, dtype=BF16), whole_numbers(300, 32, dtype=BF16)
    expected = plain.nearest_centroid(x.double(), centroids.double())
    assert_equal(layers.nearest_centroid(x.to(machine.device), centroids.to(machine.device)).cpu(), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
@pytest.mark.parametrize("size", [1e3, 1e17])
def test_gradients_at_huge_scores(machine, size, dtype):
    """The reference computes in f32 whatever the inputs are, which is a far stricter bound than torch in 16 bits."""

    def in_f32(*tensors_and_scale, causal):
        *tensors, scale = tensors_and_scale
        wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors)
        return plain.attention(*wide, scale, causal).to(tensors[0].dtype)

    q, k, v = heads(torch.float32)
    size = min(size, 1e3) if dtype == torch.float16 else size
    ours, theirs = (partial(both_passes, each, [0.2]) for each in (attention.attention, in_f32))
    results = check(machine.device, ours, theirs, *(x.to(dtype) for x in (q * size, k * size, v)), causal=True)
    assert all(x.isfinite().all() for x in results)


@pytest.mark.sweep
def test_the_attention_that_is_trained(machine):
    def reference(q, k, v, focus, sharpness, sink):
        distance = -plain.distances(scores := q @ k.mT * learned_attention.HEAD_DIM**-0.5)
        miss = (distance - focus[:, None, None]) * sharpness[:, None, None]
        scores = plain.causally(scores - 2 * (miss * miss).log1p())
        return torch.cat([scores, sink[:, None, None].expand_as(scores[..., :1])], -1).softmax(-1)[..., :-1] @ v

    inputs = *torch.randn(3, 2, 2, 96, 16), *torch.tensor([[3.0, 12.0], [0.2, 0.5], [-2.0, 1.0]])
    ours, theirs = (partial(both_passes, each, []) for each in (learned_attention.focused_attention, reference))
    check(machine.device, ours, theirs, *inputs)
