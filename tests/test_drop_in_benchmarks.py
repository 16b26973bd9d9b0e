"""The drop-ins' benchmarks run, and pass their own checks, at small sizes on the CPU."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch.nn.attention import SDPBackend

from benchmarks import drop_ins, masked, varlen
from wavegen import flash_attn

pytestmark = pytest.mark.sweep


def _race(contenders):
    for call in contenders:
        call()
    return [1.0, *[2.0] * (len(contenders) - 1)]


_BACKENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH  # of which the CPU has one
CASES = [
    *drop_ins.against_our_own("cpu", batch=2, length=32),
    varlen.against_dense([5, 40, 17], 32, "cpu"),
    drop_ins.chunked_prefill(16, "cpu", chunk=20, keys=64, others=3, their_keys=32),
    *(drop_ins.from_fp8(2, 64, page, "cpu") for page in (None, 16)),
    drop_ins.AgainstBackends((2, 2, 32, 16), True, 0.1, backends=_BACKENDS, device="cpu"),
    drop_ins.AgainstBackends((2, 2, 32, 16), False, backward=False, backends=_BACKENDS, device="cpu"),
    drop_ins.AgainstBackends((1, 2, 32, 512), True, backends=_BACKENDS, device="cpu"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_case(case):
    case = replace(case, race=_race)
    case.warm()
    assert case.measure()[0].ratio == 2


def test_each_function_has_a_case():
    assert {case.name.split(",")[0] for case in drop_ins.CASES} >= {*flash_attn.__all__, "scaled_dot_product_attention"}


@pytest.mark.parametrize(
    "case",
    [masked.Forward(256, "cpu", _race, SDPBackend.MATH), masked.Backward(256, "cpu", _race)],
    ids=lambda case: case.name,
)
def test_a_mask_with_a_bias(case, monkeypatch):
    """Inductor has no backward pass of FlexAttention for the CPU. That peer is still traced whole, and then run."""
    monkeypatch.setattr(masked, "_compiled", cache(partial(torch.compile, dynamic=False, backend="aot_eager")))
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    case.warm()
    assert {result.ratio for result in case.measure()} == {2}
