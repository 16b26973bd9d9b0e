"""`topk_attention` against plain attention under the mask that it never forms."""

from functools import partial
from unittest import mock

import pytest
import torch
from accuracy import assert_follows_its_stream, assert_replays, check, on_gpu, placed, poisoned_allocations
from attention_support import BF16, on, operands, plain_attention
from support import assert_equal

import wavegen as wg
from wavegen.functional import prepare_dynamic_mask, topk_attention

pytestmark = pytest.mark.thinned

EVERYTHING = (True,) * 4


def dynamic_mask(importance, keep, queries, causal):
    keys = importance.shape[2]
    allowed = torch.ones(queries, keys, dtype=torch.bool, device=importance.device).tril(keys - queries)
    return prepare_dynamic_mask(importance, keep, allowed if causal else None, queries=queries)[0]


def check_topk(device, q, k, v, importance, keep, causal=True, wanted=EVERYTHING, ordered=False, **options):
    """The output and the gradients that are wanted."""
    mask = dynamic_mask(placed(importance, device), keep, q.shape[2], causal)

    def both_passes(function, *inputs):
        leaves = [x.detach().requires_grad_(flag) for x, flag in zip(inputs, wanted)]
        out, leaves = function(*leaves), [x for x in leaves if x.requires_grad]
        return out.detach(), *(torch.autograd.grad(out, leaves, inputs[-1]) if leaves else ())

    def plain(q, k, v, importance):
        return plain_attention(q, k, v, mask, importance[:, :, None], **options)

    ours = partial(topk_attention, keep=keep, causal=causal, **options)
    d_out = torch.randn(*q.shape[:3], v.shape[3], dtype=q.dtype)
    # `check` turns torch's switch on to poison new tensors, which must not decide the path taken.
    with mock.patch("torch.are_deterministic_algorithms_enabled", lambda: ordered):
        return check(device, partial(both_passes, ours), partial(both_passes, plain), q, k, v, importance, d_out)


def small(queries, keys):
    return operands(queries, keys, 32, batch=2, heads=4, kv_heads=2)


def with_holes(*shape):
    importance = torch.randn(shape)
    importance[torch.rand(shape) < 0.3] = -torch.inf
    importance[torch.rand(shape) < 0.3] = torch.finfo(importance.dtype).min
    return importance


IMPORTANCE = {
    "random": torch.randn,
    "ties": lambda *shape: torch.randint(-1, 2, shape) * torch.randn(shape).sign(),
    "equal": torch.zeros,
    "rising": lambda *shape: torch.linspace(-2, 2, shape[2]).expand(shape).clone(),
    "falling": lambda *shape: torch.linspace(2, -2, shape[2]).expand(shape).clone(),
    "holes": with_holes,
    "none": lambda *shape: torch.full(shape, -torch.inf),
}


@pytest.mark.parametrize("kind", IMPORTANCE)
def test_each_row_keeps_exactly_its_keys(hardware, kind):
    """With one-hot values, the output shows which keys have a weight."""
    for queries, keys, keep in [(520, 520, 1), (1030, 1030, 70), (300, 760, 257), (600, 300, 256), (90, 70, 1000)]:
        importance = IMPORTANCE[kind](1, 2, keys).to(hardware.device)
        q, k = (torch.zeros(1, 2, length, 32, dtype=BF16, device=hardware.device) for length in (queries, keys))
        one_hot = torch.eye(keys, -(-keys // 256) * 256, dtype=BF16, device=hardware.device).repeat(1, 2, 1, 1)
        weights = [topk_attention(q, k, v, importance, keep, causal=True) for v in one_hot.split(256, 3)]
        kept = torch.cat(weights, 3)[..., :keys] != 0
        assert_equal(kept, dynamic_mask(importance, keep, queries, True), f"{queries} by {keys}, keep {keep}")


def test_results_and_gradients(machine):
    """Enough keys are kept that some steps need no mask."""
    heads = 2 if machine.name == "sm_90a" else 1
    inputs = operands(270, 520, 32, heads=heads, kv_heads=1) if machine.simulated else small(270, 520)
    check_topk(machine.device, *inputs, with_holes(*inputs[1].shape[:3]), 200)


@pytest.mark.parametrize(
    "queries, keys, keep, kind",
    [
        (530, 530, 130, "rising"),
        (400, 150, 20, "ties"),
        (70, 90, 1000, "holes"),
        (9, 900, 600, "ties"),
        (9, 9, 2, "none"),
    ],
)
def test_shapes(hardware, queries, keys, keep, kind):
    check_topk(hardware.device, *small(queries, keys), IMPORTANCE[kind](2, 2, keys), keep, ordered=kind == "rising")


@pytest.mark.parametrize("kind", ["ties", "holes", "none"])
def test_without_causal(hardware, kind):
    for keep in (48, 1000):
        check_topk(hardware.device, *small(70, 96), IMPORTANCE[kind](2, 2, 96), keep, causal=False)


@pytest.mark.sweep
@on("cpu")
def test_strides_and_dtypes(machine):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in operands(270, 270, 40, 17, heads=2))
    check_topk(machine.device, q, k, v, torch.randn(1, 270, 2).to(BF16).mT, 33, wanted=(False, True) * 2, scale=-0.3)


def test_a_huge_importance_loses_nothing(hardware):
    q, k, v = small(300, 300)
    check_topk(hardware.device, q, k, v, torch.full((2, 2, 300), -1e30), 50)


@pytest.mark.parametrize("causal", [False, True])
def test_keys_that_are_never_kept_have_no_effect(hardware, causal):
    q, k, v = (x.to(hardware.device) for x in small(300, 300))
    importance = with_holes(2, 2, 300).to(hardware.device)
    unused = ~dynamic_mask(importance, 200, 300, causal).any(2)
    run = partial(topk_attention, importance=importance, keep=200, causal=causal)
    assert_equal(run(q, k.masked_fill(unused[..., None], torch.nan), v), run(q, k, v))


@pytest.mark.parametrize("batch, queries, keys", [(0, 5, 5), (2, 0, 5), (2, 5, 0), (2, 1, 90)])
def test_nothing_or_one_query(hardware, batch, queries, keys):
    inputs = *operands(queries, keys, 32, batch=batch, heads=4, kv_heads=2), torch.randn(batch, 2, keys)
    check_topk(hardware.device, *inputs, 7, wanted=(False,) * 4)


@pytest.mark.parametrize(
    "change, pattern",
    [
        ({"keep": 0}, "keep must be"),
        ({"keep": 2.0}, "keep must be"),
        ({"keep": True}, "keep must be"),
        ({"importance": torch.zeros(1, 2, 9)}, "importance has shape"),
        ({"importance": None}, "importance must be"),
        ({"importance": torch.zeros(1, 1, 9, dtype=torch.int32)}, "importance is torch.int32"),
        ({"causal": 1}, "causal must be"),
        ({"scale": "1"}, "scale must be"),
        ({"v": torch.zeros(9)}, "v is"),
    ],
)
def test_bad_input(change, pattern):
    arguments = dict(zip("qkv", operands(9, 9))) | {"importance": torch.zeros(1, 1, 9), "keep": 2}
    with pytest.raises(wg.Error, match=pattern):
        topk_attention(**arguments | change)


@pytest.mark.gpu
@pytest.mark.parametrize("depth, dtype", [(64, torch.float16), (128, BF16), (256, BF16)], ids=str)
def test_long(depth, dtype):
    for queries, keys, keep, kind in [
        (8192, 8192, 512, "random"),
        (3001, 5003, 700, "rising"),
        (4000, 2100, 9, "ties"),
    ]:
        inputs = operands(queries, keys, depth, heads=4, kv_heads=2, dtype=dtype, make=on_gpu)
        check_topk("cuda", *inputs, IMPORTANCE[kind](1, 2, keys), keep)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_graphs_and_streams(causal):
    inputs = *operands(3000, 3000, heads=4, kv_heads=2, make=on_gpu), on_gpu(1, 2, 3000)
    run = partial(topk_attention, keep=300, causal=causal)
    assert_replays(run, *inputs)
    assert_follows_its_stream(run, *inputs)


@pytest.mark.gpu
def test_gradients_repeat_when_asked_to():
    q, k, v = operands(3000, 3000, heads=4, kv_heads=2, make=on_gpu)
    out = topk_attention(q, k, v, importance := on_gpu(1, 2, 3000).float().requires_grad_(), 300, causal=True)
    with poisoned_allocations():
        first = torch.autograd.grad(out, importance, q, retain_graph=True)[0]
        for _ in range(10):
            assert torch.equal(torch.autograd.grad(out, importance, q, retain_graph=True)[0], first)
