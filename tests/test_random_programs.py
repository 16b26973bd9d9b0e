"""A few random programs on each machine. `python -m tests.random_programs` runs as many as are asked for."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from random_programs.check import MACHINES, check, expectation
from random_programs.eager import evaluate
from random_programs.generator import generate
from random_programs.worker import Worker

import wavegen as wg
from wavegen.runtime.arguments import check_arguments

M, N = wg.dims("M N")


@pytest.mark.parametrize("name", [*MACHINES, pytest.param("gpu", marks=pytest.mark.gpu)])
@settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(note_method_calls=False).map(generate))
def test_random_programs_equal_their_eager_evaluation(name, program):
    expected = expectation(program)
    assume(expected is not None)
    assume(check(program, expected, name))


def test_one_wrong_element_is_noticed():
    program = generate(random.Random(0))
    expected = expectation(program)
    next(tensor.value for tensor in expected.values() if tensor.value.size).flat[-1] += 1
    with pytest.raises(AssertionError, match=r" 1 of \d+ elements are wrong"):
        check(program, expected, "sm_80")


def _bounds(kernel, **arguments):
    """The value of each element of `out`, and how far a right result may lie from it."""
    checked = check_arguments(kernel._parameters.positional, list(arguments.values()))
    out = evaluate(kernel._trace(checked, {}), arguments, dict(checked.sizes))["out"]
    return out.value.tolist(), out.error.tolist()


def test_a_bound_allows_for_tiles_whose_sums_are_large_and_cancel():
    @wg.kernel(grid={N: 2})
    def total(x: wg.Memory[M, N], out: wg.Memory[M]):
        wg.atomic_add(4 * wg.sum(wg.read(x), dim=N), out)

    x = torch.tensor([[2.0**21, 2**21 - 1, -(2**21), 1 - 2**21], [5, 4, -5, -4]])
    values, errors = _bounds(total, x=x, out=torch.full((2,), 0.5))
    assert values == [0.5, 0.5]
    assert errors[0] >= 0.5 and errors[1] == 0


def test_a_bound_allows_for_a_large_value_that_a_loop_adds_to():
    @wg.kernel(loop={N: 2})
    def total(x: wg.Memory[M, N], out: wg.Memory[M]):
        @wg.iterate(N, init=wg.read(out))
        def result(acc):
            return acc - wg.sum(wg.read(x), dim=N)

        wg.write(result, out)

    values, errors = _bounds(total, x=torch.tensor([[-1.0, 0, 1, 0]] * 2), out=torch.tensor([2.0**24, 7]))
    assert values == [2**24, 7]
    assert errors[0] >= 1 and errors[1] == 0


@pytest.mark.parametrize("dtype, fuses", [(torch.bfloat16, True), (torch.float32, False)])
def test_a_bound_allows_for_a_fused_product_only_where_it_would_be_rounded(dtype, fuses):
    @wg.kernel(grid={M: 2})
    def residual(x: wg.Memory[M], y: wg.Memory[M], out: wg.Memory[M]):
        wg.write(-(wg.read(x) ** 2).to(wg.bf16) + wg.read(y), out)

    x, y = torch.tensor([17, 16], dtype=dtype), torch.tensor([288, 255], dtype=torch.bfloat16)
    values, errors = _bounds(residual, x=x, y=y, out=torch.zeros(2))
    assert values == [0, -1]  # 289 rounds to 288
    assert errors == [pytest.approx(1, abs=0.01) if fuses else 0, 0]


def test_a_hang_is_reported():
    assert Worker(timeout=0).run(0, "sm_80") == ("failed", "no result after 0 s")


def test_the_long_mode_counts_what_passed():
    command = [sys.executable, "-m", "tests.random_programs", "--count", "1", "--machines", "sm_80"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    assert "sm_80: 1 passed, 0 failed" in finished.stdout
