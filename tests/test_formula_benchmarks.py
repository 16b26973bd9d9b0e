"""The formulas' benchmarks run, and pass their own checks, at small sizes on the CPU."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch

import wavegen as wg
from benchmarks import case as cases
from benchmarks.backward import backward_of, gradients_by_key_head
from benchmarks.formulas import (
    ATTENTION_CASES,
    CASES,
    TRAINING_CASES,
    attention,
    compiling,
    layers,
    library,
    memory,
    spellings,
)
from examples.formulas import references

pytestmark = pytest.mark.sweep


def _race(contenders):
    for call in contenders:
        call()
    return [1.0, *[2.0] * (len(contenders) - 1)]


def _named(case):
    return case.name + ", training" * getattr(case, "trains", False)


@pytest.fixture(autouse=True)
def traced_peers(monkeypatch):
    """Inductor has no backward pass of FlexAttention for the CPU. The peers are still traced whole, and then run."""
    traced = cache(lambda function: torch.compile(function, dynamic=False, fullgraph=True, backend="aot_eager"))
    monkeypatch.setattr(cases, "compiled", traced)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)


_SPELLINGS = ATTENTION_CASES[-len(spellings.FORMULAS) :]  # the other cases of attention differ only in size


@pytest.mark.parametrize(
    "case", [*CASES, *TRAINING_CASES, *_SPELLINGS, *library.CASES, *library.TRAINING_CASES], ids=_named
)
def test_each_row_is_right_and_its_peers_compute_the_same(case):
    case = replace(case, device="cpu", race=_race)
    assert case.measure()[0].ratio == 2
    ours, *peers = (call() for call in case.contenders(*case.prepared()))
    for theirs in peers if "sigmoid" not in case.name else ():
        for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (ours, theirs)), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            if a.is_floating_point():
                assert (a.double() - b.double()).norm() < 0.03 * a.double().norm()
            else:
                assert (a != b).float().mean() < 0.05  # torch rounds the products to bf16


def test_a_centroid_that_is_not_the_nearest_is_noticed():
    points, centroids = torch.randn(32, 8), torch.randn(5, 8)
    picks = torch.cdist(points, centroids).argmin(1)
    layers.check_nearest(picks, None, [points, centroids])
    picks[20] = (picks[20] + 1) % 5
    with pytest.raises(ValueError, match="1 points"):
        layers.check_nearest(picks, None, [points, centroids])


@pytest.mark.parametrize("case", memory.CASES[::2], ids=_named)
def test_each_peak(case, monkeypatch):
    monkeypatch.setattr(memory, "_DIM", 32)
    monkeypatch.setattr(memory, "_CHECKED_ROWS", 64)
    monkeypatch.setattr(memory, "peak_beyond_results", lambda call: len(call()))  # only CUDA counts its bytes
    assert replace(case, length=200, device="cpu").measure()[0].extra_bytes in (4, 5)


@pytest.mark.parametrize("case", attention.BACKWARD_CASES[:4:3], ids=_named)
def test_a_backward_pass_can_be_repeated(case):
    inputs = list(torch.randn(4, 2, 2, 200, 32).bfloat16())
    backward = backward_of(case.forward.ours, *inputs)
    for _ in range(2):
        cases.check(backward(), gradients_by_key_head(case.forward.reference), inputs)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_warm_call(requires_grad):
    case = replace(attention.warm_call(requires_grad, "cpu"), race=_race)
    case.warm()
    assert case.measure()[0].ratio == 2


@pytest.mark.parametrize("case", compiling.CASES, ids=_named)
def test_each_time_to_compile(case):
    assert all(result.seconds > 0 for result in case.measure())


@pytest.mark.parametrize(("scale", "waits"), [(0.3, True), (-0.3, False)])
def test_a_scale_joins_a_change_of_base_behind_a_mask(scale, waits):
    q, k, v = torch.randn(3, 1, 1, 40, 16).half()
    options = {"causal": True, "spelling": spellings.divided_last}
    with wg.simulate("sm_80"):
        out = spellings.spelled(q, k, v, scale, **options)
    expected = references.attention(q.double(), k.double(), v.double(), scale, causal=True)
    torch.testing.assert_close(out.double(), expected, atol=3e-3, rtol=2e-3)
    (kernel,) = spellings.spelled.compile(q, k, v, scale, target="sm_80", **options).kernels
    assert not waits or re.search(r"(%\d+) = mma .*\n.* = reduce \1,", kernel.graph)
