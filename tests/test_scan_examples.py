"""The gated recurrence and the mixture of experts, under the checks that their benchmarks get."""

import pytest
import torch
from accuracy import check
from support import needs_driver

from benchmarks.scans import CASES
from examples import gated_recurrence, mixture_of_experts


@pytest.mark.thinned
@pytest.mark.parametrize("case", CASES, ids=["steps", "channels", "experts"])
def test_each_case_matches_its_reference(case, machine):
    case.build(machine.device, True).check()


@pytest.mark.sweep
def test_all_tokens_may_choose_the_same_experts(machine):
    x, router, *weights = mixture_of_experts.random_layer(130, 3, 64, 32, "cpu", torch.bfloat16)
    layer, reference = mixture_of_experts.mixture_of_experts, mixture_of_experts.reference
    check(machine.device, lambda *x: layer(*x, 2), lambda *x: reference(*x, 2), x, router.zero_(), *weights)


@pytest.mark.gpu
def test_the_layer_is_captured_in_a_graph_and_so_never_synchronises():
    needs_driver()
    x, *weights = mixture_of_experts.random_layer(1000, 16, 256, 128, "cuda", torch.bfloat16)
    expected = mixture_of_experts.mixture_of_experts(x.flip(0), *weights, 4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = mixture_of_experts.mixture_of_experts(x, *weights, 4)
    x.copy_(x.flip(0))
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.sweep
@pytest.mark.parametrize("example", [gated_recurrence, mixture_of_experts], ids=lambda module: module.__name__)
def test_the_example_runs(example, capsys):
    example.main()
    assert "matches torch" in capsys.readouterr().out
