"""Every shape of bias."""

import itertools

import pytest
from attention_support import BF16, KEYS, QUERIES, SHAPES, by_tiles, check_gradients, grouped
from support import normal


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_shape_of_bias(hardware, shape):
    """Only a mask's heads choose between paths, and only a sum across workgroups has a deterministic one."""
    summed = shape[2] > 1 and (shape[0] == 1 or shape[1] == 1)
    for mask_heads, deterministic in itertools.product((4, 2), (False, True) if summed else (False,)):
        mask, bias = by_tiles(2, mask_heads, QUERIES, KEYS), normal(*shape, dtype=BF16)
        check_gradients(hardware.device, *grouped(), mask, bias, deterministic=deterministic)
