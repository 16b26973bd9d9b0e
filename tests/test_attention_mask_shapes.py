"""Masks that broadcast, leave out dims or are views, and their summaries."""

import pytest
import torch
from accuracy import placed
from attention_support import BF16, KEYS, QUERIES, SHAPES, by_tiles, check_gradients, grouped, operands, spread
from support import normal
from sweeps import sweeps

from wavegen.functional import BlockMask, attention

pytestmark = pytest.mark.thinned


@pytest.mark.parametrize("shape", [*SHAPES[::3], *sweeps(*SHAPES[1::3], *SHAPES[2::3])], ids=str)
def test_each_shape_of_mask(hardware, shape):
    check_gradients(hardware.device, *grouped(), by_tiles(*shape, side=32))


@pytest.mark.sweep
def test_leading_dims_may_be_left_out():
    for shape in [(2, QUERIES, KEYS), (KEYS,)]:
        check_gradients("cpu", *grouped(), torch.rand(shape) < 0.5, normal(*shape, dtype=BF16))


VIEWS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "stepped from an odd offset": lambda x: x.repeat_interleave(2, -1)[..., 1::2],
    "expanded along the keys": lambda x: x[..., :1].expand(x.shape),
}


@pytest.mark.sweep
@spread("view", VIEWS, ["sm_90a", "sm_80", "cpu"])
def test_views(machine, view):
    mask, bias = (VIEWS[view](x) for x in (by_tiles(72, 80, side=16), torch.randn(72, 80)))
    check_gradients(machine.device, *operands(72, 80, 32), mask, bias)


def test_a_block_mask_serves_many_layers(hardware):
    mask = BlockMask(by_tiles(2, 2, QUERIES, KEYS).to(hardware.device))
    q, k, v = (placed(x, hardware.device) for x in grouped())
    for _ in range(2):
        out, *_ = check_gradients(hardware.device, q, k, v, mask)
        assert torch.equal(attention(q, k, v, mask, return_lse=True)[0], out)
        mask.tensor.logical_not_()


def test_a_mask_that_changed_since_the_forward_pass_is_refused():
    (q, k, v), mask = grouped(), by_tiles(2, 2, QUERIES, KEYS)
    out = attention(q.detach().requires_grad_(), k, v, mask)
    mask.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
