"""Dropout: that every pass drops the same weights, how many it drops, and that it follows torch's generator."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch._functorch.config
from accuracy import check, on_gpu, placed
from attention_support import BF16, operands, plain_attention
from flash_support import integers, plain_sequence, seeds
from support import assert_equal, needs_driver, normal
from torch.utils.checkpoint import checkpoint

from wavegen.flash_attn import flash_attn_func, flash_attn_varlen_func
from wavegen.functional import attention, attention_varlen, scaled_dot_product_attention

WIDTH = 32


def seeded(function, *args, **options):
    with torch.random.fork_rng(devices=[0] if torch.cuda.is_available() else []):
        torch.manual_seed(1)
        return function(*args, **options)


def weights_of(function, q, k, **options):
    """As the output under values that pick a key each."""
    picks = torch.eye(k.shape[2], -(-k.shape[2] // WIDTH) * WIDTH, dtype=k.dtype, device=k.device).split(WIDTH, 1)
    parts = [function(q, k, x.repeat(*k.shape[:2], 1, 1), **options) for x in picks]
    return torch.cat(parts, 3)[..., : k.shape[2]]


def check_dropout(device, ours, q, k, v, bias=None, mask=None, p=0.3, **options):
    """Against plain attention under the mask that the forward pass shows."""
    ours = partial(seeded, ours, dropout_p=p)
    zeros = [placed(torch.zeros_like(x), device) for x in (q, k)]
    stays = weights_of(ours, *zeros, **options, **{} if bias is None else {"bias": bias.to(device)}) != 0
    possible = weights_of(plain_attention, *zeros, mask=mask, **options) != 0
    assert abs(stays.sum() / possible.sum() - (1 - p)) < 0.03

    def plain(q, k, v, bias=None, **options):
        weights = weights_of(plain_attention, q, k, mask=mask, bias=bias, **options)
        return (weights * stays / (1 - p)) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)

    def trained(function, d_out, *inputs):
        leaves = [x.detach().requires_grad_() for x in inputs if x is not None]
        out = function(*leaves[:3], **dict(zip(["bias"], leaves[3:])), **options)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out)

    check(device, partial(trained, ours), partial(trained, plain), normal(*q.shape, dtype=q.dtype), q, k, v, bias)


@seeds(5, quick=[1])
def test_both_passes_drop_alike(machine, seed):
    inputs = operands(70, 90, WIDTH, batch=1 + (seed != 1), heads=2, kv_heads=1)
    check_dropout(machine.device, attention, *inputs, causal=seed % 2 == 1, softcap=2.0 if seed == 2 else None)


@seeds(2)
@pytest.mark.parametrize("deterministic", [False, True])
def test_with_the_gradient_of_a_shared_bias(machine, seed, deterministic):
    inputs = *operands(40, 64, WIDTH, batch=2, heads=4, kv_heads=2), normal(40, 64, dtype=BF16)
    with mock.patch("torch.are_deterministic_algorithms_enabled", lambda: deterministic):
        check_dropout(machine.device, attention, *inputs)


@seeds(5)
def test_packed_sequences(machine, seed):
    offsets, rows = integers([0, 21, 150], machine.device), torch.arange(150, device=machine.device) < 21

    def packed(*qkv, **options):
        return attention_varlen(*(x[0].transpose(0, 1) for x in qkv), offsets, offsets, 129, 129, **options).transpose(
            0, 1
        )[None]

    inputs = operands(150, 150, WIDTH, heads=2, kv_heads=1)
    check_dropout(machine.device, packed, *inputs, mask=rows[:, None] == rows, causal=seed % 2 == 1)


@pytest.mark.sweep
@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.999, 1.0])
def test_the_share_that_is_dropped(hardware, p):
    """Values of 1 under equal scores count the weights that stay."""
    q, k = (torch.zeros(2, 2, length, 16, device=hardware.device) for length in (2048, 1024))
    out = attention(q, k, k + 1, dropout_p=p)[..., 0].double()
    if p == 1:
        return assert_equal(out.cpu(), 0)
    stays = out * (1 - torch.tensor(p).item())
    assert abs(stays.mean() - (1 - p)) < 5 * (p * (1 - p) / (out.numel() * 1024)) ** 0.5
    assert len({tuple(head.tolist()) for head in out.flatten(0, 1)}) == 4


@pytest.mark.sweep
def test_no_two_rows_or_columns_drop_alike(hardware):
    """Nor do the four corners of a rectangle, whose products share their factors."""
    x = torch.zeros(1, 1, 512, WIDTH, device=hardware.device)
    signs = weights_of(partial(seeded, attention, dropout_p=0.5), x, x)[0, 0].sign().double().cpu() * 2 - 1
    for side in (signs, signs.T):
        overlaps = (side @ side.T)[~torch.eye(512, dtype=torch.bool)] / 512**0.5
        assert overlaps.abs().max() < 6 and abs(overlaps.square().mean() - 1) < 0.03


@pytest.mark.sweep
def test_flash_attns_signed_weights_explain_its_output(hardware):
    q, k, v = (torch.randn(2, length, 2, 16, device=hardware.device) for length in (20, 140, 140))
    offsets = integers([0, 20, 33], hardware.device), integers([0, 140, 270], hardware.device)
    options = {"dropout_p": 0.25, "causal": True, "return_attn_probs": True}
    out, _, weights = flash_attn_func(q, k, v, **options)
    packed, _, by_sequence = flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, 20, 140, **options)
    for result, signed, rows, keys in ((out[1], weights[1], 20, 140), (packed[20:33], by_sequence[1], 13, 130)):
        assert (
            not signed[:, rows:].any() and not signed[..., keys:].any() and 0.2 < (signed[:, :rows] < 0).float().mean()
        )
        signed, own = signed[:, :rows, :keys], (q[1, :rows], k[1, :keys], v[1, :keys])
        torch.testing.assert_close(torch.einsum("hij,jhd->ihd", signed.relu() / 0.75, own[2]), result)
        torch.testing.assert_close(
            torch.einsum("hij,jhd->ihd", signed.abs(), own[2]), plain_sequence(*own, causal=True)[0]
        )


def _trained(function, x):
    x = x.detach().requires_grad_()
    out = function(x)
    return out.detach(), *torch.autograd.grad(out, x, torch.ones_like(out))


def _dropped(x):
    return attention(x, x, x, dropout_p=0.5)


@pytest.mark.sweep
@torch._functorch.config.patch(graphsafe_rng_functionalization=False)  # which gives a checkpoint its own generator
def test_it_follows_the_generator(hardware):
    x = torch.randn(2, 4, 13, 16, device=hardware.device)
    expected = seeded(_trained, _dropped, x)
    for function in (
        _dropped,
        partial(checkpoint, _dropped, use_reentrant=False),
        torch.compile(_dropped, backend="aot_eager", fullgraph=True, dynamic=True),
        torch.compile(partial(checkpoint, _dropped, use_reentrant=False), backend="aot_eager", fullgraph=True),
        lambda x: scaled_dot_product_attention(x, x, x, None, 0.5),
        lambda x: flash_attn_func(*[x.transpose(1, 2)] * 3, 0.5).transpose(1, 2),
    ):
        torch.testing.assert_close(seeded(_trained, function, x), expected)
    assert not torch.equal(_dropped(x), _dropped(x))
    state = torch.get_rng_state()
    attention(x, x, x, dropout_p=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.sweep
def test_compiled_calls_each_draw_their_own(hardware):
    x = torch.randn(2, 4, 13, 16, device=hardware.device)
    twice = torch.compile(lambda x: (_dropped(x), _dropped(x)), fullgraph=True)
    first, again = seeded(twice, x), seeded(twice, x)
    assert all(map(torch.equal, first, again)) and not torch.equal(*first) and not torch.equal(twice(x)[0], twice(x)[0])


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew():
    needs_driver()
    x, graph = on_gpu(2, 4, 200, 64), torch.cuda.CUDAGraph()
    _dropped(x)
    with torch.cuda.graph(graph):
        captured = _dropped(x)
    outs = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        outs.append(captured.clone())
    assert torch.equal(outs[0], outs[2]) and not torch.equal(outs[0], outs[1])
