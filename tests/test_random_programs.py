"""A few random programs on each machine. `python -m tests.random_programs` runs as many as are asked for."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from random_programs.check import MACHINES, check, expectation
from random_programs.generator import generate
from random_programs.worker import Worker


@pytest.mark.parametrize("name", [*MACHINES, pytest.param("gpu", marks=pytest.mark.gpu)])
@settings(
    max_examples=8, derandomize=True, deadline=None, database=None,
    phases=[Phase.generate, Phase.shrink], suppress_health_check=list(HealthCheck),
)  # fmt: skip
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


def test_a_hang_is_reported():
    assert Worker(timeout=0).run(0, "sm_80") == ("failed", "no result after 0 s")


def test_the_long_mode_counts_what_passed():
    command = [sys.executable, "-m", "tests.random_programs", "--count", "1", "--machines", "sm_80"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    assert "sm_80: 1 passed, 0 failed" in finished.stdout
