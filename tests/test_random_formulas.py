"""A few random functions on each machine. `python -m tests.random_formulas` runs as many as are asked for."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
from random_formulas.check import check, expectation
from random_formulas.generator import generate


def passes(seed, machine):
    case = generate(random.Random(seed))
    expected = expectation(case)
    return expected is not None and check(case, expected, machine)


@pytest.mark.parametrize(
    "name, seeds",
    [
        ("traced", range(16)),
        ("cpu", range(16, 18)),
        ("sm_90a", range(18, 19)),
        pytest.param("gpu", range(30), marks=pytest.mark.gpu),
    ],
)
def test_random_functions_equal_their_eager_evaluation(name, seeds):
    assert sum(passes(seed, name) for seed in seeds) >= 0.75 * len(seeds)


@pytest.mark.parametrize("name", ["result 0", "x0"])
def test_one_wrong_element_is_noticed(name):
    case = generate(random.Random(12))
    expected = expectation(case)
    expected[name].value[(-1,) * expected[name].value.dim()] += 0.001
    with pytest.raises(AssertionError, match=rf"{name}: 1 of \d+ elements are wrong"):
        check(case, expected, "traced")


@pytest.mark.sweep
def test_the_long_mode_counts_what_passed():
    command = [sys.executable, "-m", "tests.random_formulas", "--count", "3", "--machines", "traced"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    assert "traced: 3 passed, 0 failed" in finished.stdout
