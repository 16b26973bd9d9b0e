"""Wide heads, small pages, masks of one column, f32 on a GPU, and fp8 keys and values."""

import pytest
import torch
from accuracy import check, placed
from attention_support import BF16, check_gradients, operands, plain_attention
from flash_support import integers, seeds
from support import frozen, normal
from test_attention_decode import check_decode, paged

import wavegen as wg
from wavegen.functional import attention, attention_decode, attention_varlen

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@seeds(5)
def test_head_dims_up_to_512(machine, seed):
    depth, width = [(512, 512), (512, 512), (320, 384), (512, 512), (512, 64)][seed]
    check_gradients(machine.device, *operands(70, 50, depth, width), causal=seed % 2 == 0)


@seeds(5)
def test_latent_attention_decodes(machine, seed):
    q, k, _ = operands(1, 96, 576, batch=2, heads=[16, 128][seed == 1], kv_heads=1)
    check_decode(machine.device, q, k, k[..., :512], [90, 33], page=[32, None][seed % 3 == 2])


@seeds(5)
def test_pages_of_any_size(machine, seed):
    check_decode(machine.device, *operands(2, 120, batch=2, heads=2, kv_heads=1), [120, 33], [1, 1, 24, 3, 8][seed])


@seeds(5)
def test_a_mask_and_a_bias_of_one_column(machine, seed):
    mask, bias = torch.rand(150, 1) < 0.6, normal(*[(2, 1, 150, 1), (2, 1, 1)][seed % 2])
    mask[64:128] = False
    inputs = operands(150, 70, 32, batch=2, heads=4, kv_heads=2)
    check_gradients(machine.device, *inputs, frozen(mask) if seed > 1 else mask, bias)


@seeds(5)
def test_f32(machine, seed):
    q, k, v = operands(70, 90, 32, heads=2, kv_heads=1, dtype=torch.float32)
    check_gradients(machine.device, q * (1e5 if seed == 2 else 1), k, v, causal=True)


def _quantised(x, dtype, scales):
    """The stored tensor, and its meaning."""
    stored = (x.float() / scales).to(dtype)
    return stored, stored.float() * scales


def _plain(q, k, v, **options):
    return plain_attention(q, k.to(q.dtype), v.to(q.dtype), **options)


@seeds(10, quick=[1])
def test_decoding_from_fp8(machine, seed):
    """What lies past a length is NaN. A bf16 query may lie far outside the range of f16."""
    dtype, page = [BF16, torch.float16][seed % 3 == 2], [None, 16, 1][seed % 3]
    lengths, narrow = [[300, 0, 77], [1000, 1, 640]][seed > 4], [E4M3, E5M2][seed % 4 == 3]
    q, k, v = operands(1 + seed // 7 * 8, 1008, 64, batch=3, heads=4, kv_heads=2, dtype=dtype)
    k_scale, huge = torch.rand(3, 2, 1, 1) * 0.05 + 0.02, 2.0**40 if dtype == BF16 else 1.0
    (k, keys), (v, values) = _quantised(k, narrow, k_scale), _quantised(v, narrow, 0.03)
    for x in (k, v):
        for batch, length in enumerate(lengths):
            x[batch, :, length:] = torch.nan
    *caches, table = paged(page, k.view(torch.int8), v.view(torch.int8)) if page else (k, v, None)

    def ours(q, *_):
        given = (placed(x, q.device.type) for x in (*(x.view(narrow) for x in caches), integers(lengths)))
        scales = {"k_scale": k_scale[..., 0, 0].to(q.device) / huge, "v_scale": 0.03}
        return attention_decode(q * huge, *given, block_table=placed(table, q.device.type), **scales)

    def plain(q, k, v):
        return torch.cat([_plain(q[[b]], k[[b], :, :n], v[[b], :, :n], causal=True) for b, n in enumerate(lengths)])

    check(machine.device, ours, plain, q, keys, values)


@seeds(5)
def test_fp8_in_the_forward_pass(machine, seed):
    q, k, v = operands([70, 3][seed == 2], 600, 32, heads=4, kv_heads=2)
    v_scale, offsets = torch.tensor([0.02, 0.05]), [integers([0, x.shape[2]], machine.device) for x in (q, k)]
    (k, keys), (v, values) = _quantised(k, E4M3, 0.03), _quantised(v, E4M3, v_scale[:, None, None])
    k, v, scales = k.to(machine.device), v.to(machine.device), {"k_scale": 0.03, "v_scale": v_scale.to(machine.device)}

    def packed(q):
        return attention_varlen(*(x[0].transpose(0, 1) for x in (q, k, v)), *offsets, 70, 600, **scales).transpose(
            0, 1
        )[None]

    def with_gradient(function):
        def both(q, *others):
            out = function(q := q.detach().requires_grad_(), *others)
            return out.detach(), function(q.detach(), *others), *torch.autograd.grad(out, q, torch.ones_like(out))

        return both

    for ours in (lambda q, *_: attention(q, k, v, **scales), lambda q, *_: packed(q)):
        check(machine.device, with_gradient(ours), with_gradient(_plain), q, keys, values)


X = torch.zeros(1, 2, 3, 8)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"v": X}, "v is torch.float32, but k is torch.float8_e4m3fn"),
        ({"q": X.to(E4M3)}, "q is torch.float8_e4m3fn"),
        ({"k_scale": torch.ones(3)}, r"k_scale has shape \(3,\), but must broadcast to \[1, 2\]"),
        ({"v_scale": torch.ones(2).half()}, "v_scale is torch.float16"),
        ({"v_scale": "1"}, "v_scale must be a Python number"),
        ({"k_scale": torch.ones(2, requires_grad=True)}, "neither it nor k_scale gets a gradient"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(wg.Error, match=message):
        attention(**{"q": X, "k": X.to(E4M3), "v": X.to(E4M3)} | change)
