"""examples/rope.py and examples/dropout.py, and their benchmarks at a small size."""

import numpy as np
import pytest
import torch
from random_programs import philox
from support import assert_close, assert_equal, blank, normal

from benchmarks.takes import CASES
from examples import dropout, rope

pytestmark = pytest.mark.thinned


@pytest.mark.parametrize("machine", ["cpu", "sm_90a"], indirect=True)
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.sweep) for case in CASES], ids=lambda case: case.name
)
def test_each_benchmark_matches_its_reference(case, machine):
    case.build("cpu", True).check()


@pytest.mark.parametrize(
    ("interleaved", "depth"), [(False, 128), (True, 128), pytest.param(False, 80, marks=pytest.mark.sweep)]
)
def test_rope(machine, interleaved, depth):
    x, out = normal(3, 40, depth, dtype=torch.bfloat16), blank(3, 40, depth, dtype=torch.bfloat16)
    others = torch.tensor([7, 0, 99]), *rope.tables(100, depth, "cpu")
    machine.run(rope.rope, x, *others, out, interleaved=interleaved)
    assert_close(out, rope.reference(x.double(), *others, interleaved=interleaved), rtol=2**-8)


def test_dropout_keeps_what_the_manual_says(machine):
    x, out = normal(5000, dtype=torch.bfloat16), blank(5000, dtype=torch.bfloat16)
    machine.run(dropout.drop, x, out, 2**40, 128)
    kept = torch.from_numpy(philox.random(2**40, np.arange(5000), dtype="u8") >= 128)
    assert_equal(out, dropout.reference(x, kept, 0.5))


def test_dropout_and_its_gradient_drop_the_same_share_of_the_same_elements():
    x = torch.rand(100, 400).add_(1).requires_grad_()
    out = dropout.Dropout.apply(x, 0.25, 3)
    out.backward(x.detach())
    assert_equal(x.grad, out.detach())
    assert abs((out == 0).double().mean() - 0.25) < 0.01
    assert_equal(dropout.Dropout.apply(x.detach(), 0, 3), x.detach())
    assert_equal(dropout.Dropout.apply(x.detach(), 1, 3), 0)


@pytest.mark.sweep
@pytest.mark.parametrize("example", [rope, dropout], ids=lambda example: example.__name__)
def test_each_runs(example, capsys):
    example.main()
    assert "matches torch" in capsys.readouterr().out
