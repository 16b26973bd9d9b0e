"""Attention's gradients on a GPU at each head dim and length, plain and under each kind of mask."""

import pytest
import torch
from accuracy import on_gpu
from attention_support import BF16, by_documents, by_tiles, check_gradients, operands

from wavegen.functional import prepare_dynamic_mask

pytestmark = pytest.mark.gpu

_F16 = torch.float16
CASES = [(32, _F16, True), (64, BF16, False), (96, _F16, False), (128, BF16, False), (256, BF16, True)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [BF16, _F16], ids=str)
@pytest.mark.parametrize("depth", [32, 64, 96, 128, 256])
def test_no_mask(depth, dtype, causal):
    for batch, queries, keys in [(2, 128, 128), (2, 301, 177), (20, 512, 512), (2, 1023, 2049), (1, 4096, 4096)]:
        inputs = operands(queries, keys, depth, batch=batch, heads=4, kv_heads=2, dtype=dtype, make=on_gpu)
        check_gradients("cuda", *inputs, causal=causal)


@pytest.mark.parametrize("depth, dtype, causal", CASES, ids=str)
def test_a_bias_of_full_size(depth, dtype, causal):
    for length in (128, 1040, 4096):
        inputs = operands(length, length, depth, heads=4, kv_heads=2, dtype=dtype, make=on_gpu)
        bias, full = on_gpu(1, 2, length, length, dtype=dtype), torch.ones(1, 2, length, length, dtype=torch.bool)
        for mask in (~full, full, by_tiles(*full.shape, side=200), full & by_documents(length)):
            check_gradients("cuda", *inputs, mask, bias, causal=causal)


@pytest.mark.parametrize("depth, dtype, length", [(64, _F16, 1023), (128, BF16, 4096), (256, _F16, 2048)], ids=str)
def test_a_dynamic_mask(depth, dtype, length):
    inputs = operands(length, length, depth, heads=4, kv_heads=2, dtype=dtype, make=on_gpu)
    allowed = torch.ones(length, length, dtype=torch.bool, device="cuda").tril()
    check_gradients("cuda", *inputs, *prepare_dynamic_mask(on_gpu(1, 2, length, dtype=dtype), length // 8, allowed))
