"""Attention's gradients at each head dim."""

import torch
from attention_support import BF16, check_gradients, operands, spread


@spread("depth", [128, 32, 40, 72, 256, 96, 80, 192], ["sm_90a", "cpu", "gfx942", "sm_80"])
def test_head_dims(machine, depth):
    dtype = BF16 if depth % 32 == 0 else torch.float16
    check_gradients(machine.device, *operands(113, 203, depth, dtype=dtype), causal=depth % 64 != 0)
