"""Attention's gradients on a GPU in f16, by head dim and length."""

import pytest
import torch
from attention_support import LONG_DEPTHS, check_long


@pytest.mark.gpu
@pytest.mark.parametrize("depth", LONG_DEPTHS)
def test_long(depth):
    check_long(depth, torch.float16, causal=False)
