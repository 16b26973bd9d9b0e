"""Bad input gets a wg.Error that names the argument."""

import pytest
import torch

import wavegen as wg
from wavegen.functional import attention, matmul, rms_norm, softmax

MATRIX, HEADS = torch.ones(4, 4), torch.ones(1, 2, 3, 8)
CALLS = [
    (matmul, {"a": MATRIX, "b": MATRIX}),
    (softmax, {"x": MATRIX}),
    (rms_norm, {"x": MATRIX, "weight": MATRIX[0]}),
    (attention, {"q": HEADS, "k": HEADS, "v": HEADS}),
]
SPOILERS = {
    "must be a torch tensor": torch.Tensor.tolist,
    "must be a dense tensor": torch.Tensor.to_sparse,
    "is torch.float64": torch.Tensor.double,
    "is torch.bool": torch.Tensor.bool,
}


@pytest.mark.parametrize("complaint", SPOILERS)
@pytest.mark.parametrize("function, tensors", CALLS, ids=lambda each: getattr(each, "__name__", ""))
def test_each_tensor_is_checked(function, tensors, complaint):
    for name, tensor in tensors.items():
        with pytest.raises(wg.Error, match=rf"\b{name} {complaint}"):
            function(**tensors | {name: SPOILERS[complaint](tensor)})


def test_meta_tensors_give_a_shape_but_do_not_mix():
    assert matmul(MATRIX[:3].to("meta"), MATRIX.to("meta")).shape == (3, 4)
    with pytest.raises(wg.Error, match="b is on meta, but a is on cpu"):
        matmul(MATRIX, MATRIX.to("meta"))


@pytest.mark.gpu
def test_mixed_devices():
    with pytest.raises(wg.Error, match="b is on cpu, but a is on cuda"):
        matmul(MATRIX.cuda(), MATRIX)


def test_tensors_that_require_grad_are_taken_where_none_is_expected():
    with torch.no_grad():
        assert (softmax(MATRIX.clone().requires_grad_()) == 0.25).all()


@pytest.mark.parametrize(
    "a, b, complaint",
    [
        (MATRIX, MATRIX.half(), "b is torch.float16, but a is torch.float32"),
        (MATRIX, MATRIX[:3], r"cannot multiply a of shape \(4, 4\) by b of shape \(3, 4\)"),
        (MATRIX[0], MATRIX[0, :3], "cannot multiply"),
        (MATRIX[0, 0], MATRIX, "cannot multiply"),
        (MATRIX, MATRIX[0, 0], "cannot multiply"),
        (torch.ones(2, 4, 4), torch.ones(3, 4, 4), "do not broadcast"),
    ],
)
def test_matmul(a, b, complaint):
    with pytest.raises(wg.Error, match=complaint):
        matmul(a, b)


@pytest.mark.parametrize("dim", [2, -3, 1.0, True, None])
def test_softmax(dim):
    with pytest.raises(wg.Error, match="dim is"):
        softmax(MATRIX, dim)


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ({"x": MATRIX[0, 0]}, "x must have at least one dim"),
        ({"weight": MATRIX}, "weight has shape"),
        ({"weight": MATRIX[0, :1]}, "weight has shape"),
        ({"eps": None}, "eps must be a Python number"),
        ({"eps": 10**400}, "eps is too large"),
    ],
)
def test_rms_norm(arguments, complaint):
    with pytest.raises(wg.Error, match=complaint):
        rms_norm(**{"x": MATRIX} | arguments)


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ({"q": HEADS[0]}, r"q must be \[batch, heads, length, dim\]"),
        ({"v": HEADS.half()}, "v is torch.float16, but q is torch.float32"),
        ({"v": torch.ones(1, 2, 3, 513)}, "v has head dim 513"),
        ({"v": HEADS[:, :, :2]}, "k .* and v .* must agree"),
        ({"k": HEADS[..., :4]}, "q .* and k .* must agree"),
        ({"q": HEADS.expand(2, -1, -1, -1)}, "q .* and k .* must agree"),
        ({"q": torch.ones(1, 3, 3, 8)}, "q has 3 heads, which is no multiple of the 2"),
        ({"k": HEADS[:, :0], "v": HEADS[:, :0]}, "no multiple of the 0"),
        ({"causal": 1}, "causal must be True or False"),
        ({"return_lse": "yes"}, "return_lse must be True or False"),
        *(({"window": window}, "window must be") for window in (3, (1,), (-1, 0), (0, -1), (1.0, 1), (True, 1))),
        *(({"softcap": softcap}, "softcap must be") for softcap in (0, -1.0, 1e-40, 3e38, torch.inf, torch.nan, "30")),
        ({"scale": torch.tensor(1.0)}, "scale must be a Python number"),
    ],
)
def test_attention(arguments, complaint):
    with pytest.raises(wg.Error, match=complaint):
        attention(**{"q": HEADS, "k": HEADS, "v": HEADS} | arguments)
