"""prepare_dynamic_mask, against a sort of each row in Python."""

import itertools
import math

import pytest
import torch
from support import FLOATS

import wavegen as wg
from wavegen.functional import prepare_dynamic_mask
from wavegen.functional._topk import dynamic_mask


def reference(importance, keep, allowed):
    mask, least = torch.zeros(allowed.shape, dtype=torch.bool), torch.finfo(importance.dtype).min
    for batch, head, row in itertools.product(*map(range, allowed.shape[:3])):
        scores, permitted = importance[batch, head].tolist(), allowed[batch, head, row].tolist()
        ranked = sorted((-score, key) for key, score in enumerate(scores) if permitted[key] and score > least)
        mask[batch, head, row, [key for _, key in ranked[:keep]]] = True
    return mask


def tied_scores(dtype=torch.float32):
    values = torch.tensor([-math.inf, torch.finfo(dtype).min, -1, -0.0, 0, 1, math.inf], dtype=dtype)
    return values[torch.randint(len(values), (2, 3, 20))]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [None, (20,), (7, 20), (7, 1), (2, 1, 1, 20), (2, 3, 7, 20)], ids=str)
def test_ties_filler_and_broadcasts(hardware, dtype, shape):
    importance = tied_scores(dtype)
    allowed = torch.rand(shape) < 0.6 if shape else torch.tensor(True)
    for keep in (0, 1, 6, 20, 2**40):
        given = allowed.to(hardware.device) if shape else None
        mask, _ = prepare_dynamic_mask(importance.to(hardware.device), keep, given, queries=7)
        assert torch.equal(mask.cpu(), reference(importance, keep, allowed.expand(2, 3, 7, 20)))


def test_rows_come_from_allowed_and_are_counted_in_parts(hardware, monkeypatch):
    monkeypatch.setattr(dynamic_mask, "_COUNTED_AT_ONCE", 400)
    importance, causal = tied_scores(), torch.ones(20, 20, dtype=torch.bool).triu().T
    mask, _ = prepare_dynamic_mask(importance.to(hardware.device), 4, causal.to(hardware.device))
    assert torch.equal(mask.cpu(), reference(importance, 4, causal.expand(2, 3, 20, 20)))


def test_equal_rows_take_no_memory_and_the_bias_has_a_gradient():
    importance, upstream = torch.randn(2, 3, 20, requires_grad=True), torch.randn(2, 3, 1, 20)
    for allowed in (None, torch.ones(20, dtype=torch.bool)):
        mask, bias = prepare_dynamic_mask(importance, 5, allowed, queries=10**9)
        assert mask.shape == (2, 3, 10**9, 20) and mask.untyped_storage().nbytes() == 120
    assert torch.equal(bias, importance.view(2, 3, 1, 20))
    assert torch.equal(torch.autograd.grad(bias, importance, upstream)[0], upstream[:, :, 0])
    assert prepare_dynamic_mask(importance, 5)[0].shape == (2, 3, 1, 20)


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)], ids=str)
def test_empty_dims(hardware, shape):
    allowed = torch.ones(shape, dtype=torch.bool, device=hardware.device)
    importance = torch.ones((*shape[:2], shape[3]), device=hardware.device)
    assert prepare_dynamic_mask(importance, 2, allowed)[0].shape == shape


@pytest.mark.gpu
def test_it_can_be_captured():
    importance, allowed, graph = tied_scores().cuda(), torch.rand(7, 20, device="cuda") < 0.6, torch.cuda.CUDAGraph()
    prepare_dynamic_mask(importance, 4, allowed)
    with torch.cuda.graph(graph):
        mask, _ = prepare_dynamic_mask(importance, 4, allowed)
    importance.normal_()
    graph.replay()
    assert torch.equal(mask.cpu(), reference(importance, 4, allowed.expand(2, 3, 7, 20)))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"importance": torch.ones(3, 20)}, r"importance must be \[batch, heads, keys\]"),
        ({"importance": torch.ones(2, 3, 20).int()}, "importance is torch.int32"),
        ({"keep": -1}, "keep must be an int"),
        ({"keep": 0.5}, "keep must be an int"),
        ({"queries": 2**70}, "more elements than torch can count"),
        ({"queries": True}, "queries must be an int"),
        ({"allowed": torch.ones(7, 20)}, "allowed is torch.float32"),
        ({"allowed": torch.ones(7, 20, device="meta").bool()}, "allowed is on meta"),
        ({"allowed": torch.ones(7, 21).bool()}, r"\(7, 21\), which does not broadcast to \(2, 3, 7, 20\)"),
        ({"allowed": torch.ones(7, 20).bool(), "queries": 8}, r"does not broadcast to \(2, 3, 8, 20\)"),
    ],
)
def test_bad_arguments(change, complaint):
    with pytest.raises(wg.Error, match=complaint):
        prepare_dynamic_mask(**{"importance": torch.ones(2, 3, 20), "keep": 4} | change)
