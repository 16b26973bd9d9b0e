"""Masks and biases that are refused, and empty tensors."""

import re

import pytest
import torch
from attention_support import KEYS, QUERIES, check_gradients, grouped, on, operands

import wavegen as wg
from wavegen.functional import BlockMask, attention


def test_shapes_that_are_refused_name_both():
    q, k, v = grouped()
    for shape in [
        (3, 4, QUERIES, KEYS),
        (2, 3, QUERIES, KEYS),
        (2, 8, QUERIES, KEYS),
        (2, 4, 2, KEYS),
        (2, 4, QUERIES, 2),
        (KEYS, QUERIES),
        (2, KEYS),
        (KEYS + 1,),
        (1, 2, 4, QUERIES, KEYS),
        (),
    ]:
        mask = torch.ones(shape, dtype=torch.bool)
        for name, value in [("mask", mask), ("bias", mask.float()), *[("mask", BlockMask(mask))] * bool(shape)]:
            both = f"{name} has shape {shape}, but the scores have shape {(2, 4, QUERIES, KEYS)}"
            with pytest.raises(wg.Error, match=re.escape(both)):
                attention(q, k, v, **{name: value})


@pytest.mark.parametrize(
    "name, value, complaint",
    [
        ("mask", torch.zeros(KEYS), "must be bool.*`bias`"),
        ("mask", torch.ones(KEYS, dtype=torch.int32), "mask is torch.int32"),
        ("mask", [True] * KEYS, "mask must be a torch tensor"),
        ("mask", torch.ones(KEYS, dtype=torch.bool, device="meta"), "mask is on meta"),
        ("bias", torch.ones(KEYS, dtype=torch.bool), "bias is torch.bool"),
        ("bias", torch.zeros(KEYS, dtype=torch.float16), "bias is torch.float16"),
        ("bias", 1.0, "bias must be a torch tensor"),
        ("bias", torch.zeros(KEYS, device="meta"), "bias is on meta"),
    ],
)
def test_other_masks_and_biases_are_refused(name, value, complaint):
    with pytest.raises(wg.Error, match=complaint):
        attention(*grouped(), **{name: value})


@on("sm_90a")
def test_empty_tensors(machine):
    for change in [{"queries": 0}, {"keys": 0}, {"batch": 0}, {"heads": 0}]:
        sizes = {"queries": 8, "keys": 16, "depth": 32, "heads": 1, "kv_heads": 1} | change
        q, k, v = operands(**sizes, make=torch.randn)
        scores = (*q.shape[:3], k.shape[2])
        for shape in [scores] if machine.name != "cpu" else [scores[2:], (*scores[:2], 1, scores[3])]:
            check_gradients(machine.device, q, k, v, torch.rand(shape) < 0.5, torch.randn(shape))


@pytest.mark.sweep
def test_empty_head_dims():
    for depth, width in [(0, 8), (8, 0)]:
        q, k, v = torch.randn(1, 2, 5, depth), torch.randn(1, 1, 7, depth), torch.randn(1, 1, 7, width)
        check_gradients("cpu", q, k, v, bias=torch.randn(5, 7))
