"""A few random programs on each machine. `python -m tests.random_programs` runs as many as are asked for."""

import inspect
import math
import operator
import random
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st
from random_programs.bounded import IllConditioned
from random_programs.check import MACHINES, check, expectation
from random_programs.eager import evaluate
from random_programs.generator import generate
from random_programs.worker import Worker

import wavegen as wg

# `print` has no result to compare, and runs in the simulator alone. Whatever else joins the API must be drawn.
_NOT_FOR_DRAWING = {"Error", "Value", "autotune", "function", "load", "print", "simulate"}


@pytest.mark.parametrize("name", [*MACHINES, pytest.param("gpu", marks=pytest.mark.gpu)])
@seed(1)  # under some seeds, one program keeps the simulator busy for most of a minute
@settings(
    max_examples=8,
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


@pytest.fixture(scope="module")
def programs():
    return [generate(random.Random(number)) for number in range(1000)]


def test_every_op_and_dtype_of_the_api_is_drawn(programs):
    drawn = {name for program in programs for name in re.findall(r"\bwg\.(\w+)", program.source)}
    drawn |= {"BlockMask" for program in programs for tensor in program.tensors.values() if tensor.block_mask}
    assert {*wg.__all__} - _NOT_FOR_DRAWING - drawn == set()


def test_every_operator_of_a_value_is_drawn(programs):
    def is_operator(name, method):
        known = name in vars(operator) or name.replace("__r", "__") in vars(operator)
        return known and callable(method) and "NoReturn" not in str(method.__annotations__.get("return"))

    operators = {name for name, method in vars(wg.Value).items() if is_operator(name, method)}
    assert {"__add__", "__rpow__", "__invert__"} <= operators
    drawn = set()

    def record(name):
        return lambda *_: drawn.add(name) or anything

    def call(*arguments, **keywords):
        """Any function of `wg`. It runs the functions that it is given, and decorates with itself."""
        for function in filter(inspect.isfunction, (*arguments, *keywords.values())):
            function(*[anything] * function.__code__.co_argcount)
        return anything

    methods = {"__call__": call, "__getattr__": lambda *_: anything, "__getitem__": lambda *_: anything}
    anything = type("Anything", (), {name: record(name) for name in operators} | methods | {"__hash__": lambda _: 0})()
    for program in programs:
        declaration, kernel = program.source.split("\n", 1)
        exec(kernel, dict.fromkeys(re.findall(r"\w+", declaration), anything))
    assert operators - drawn == set()


@pytest.mark.parametrize(
    "pattern",
    [
        r"Memory\[[^]]*\b[MN]/\d",
        r"Memory\[[^]]*\b[KL]/[48]",
        r"Memory\[[^]]*\b[DEF]/[48]",
        r"wg\.(sum|max|min)\(.*dim=[MNKL] % \d",
        r"wg\.(sum|max|min)\(.*dim=[DEF] % \d",
        r"wg\.mma\(.*dim=\w % \d",
        r"dim=\w/\d",
        r"Memory\[[^]]*\b[BT]/\d",
        r"some of \(nan",
        r"some of \(-?inf",
        r"# s\d+: \d{11}",
        r"at=.*\d{11}",
        r"where=.*\d{11}",
    ],
)
def test_divided_dims_and_extreme_values_are_drawn(programs, pattern):
    assert sum(bool(re.search(pattern, repr(program))) for program in programs) >= 5


def _bounds(source, **arguments):
    """The value of each element of `out`, and how far a right result may lie from it."""
    out = evaluate('M, N = wg.dims("M N")\n' + textwrap.dedent(source), arguments)["out"]
    return out.value.tolist(), out.error.tolist()


def test_a_bound_allows_for_tiles_whose_sums_are_large_and_cancel():
    total = """
    @wg.kernel(grid={N: 2}, loop={})
    def kernel(x: wg.Memory[M, N, wg.f32], out: wg.Memory[M, wg.f32]):
        wg.atomic_add(4 * wg.sum(wg.read(x), dim=N), out)
    """
    x = torch.tensor([[2.0**21, 2**21 - 1, -(2**21), 1 - 2**21], [5, 4, -5, -4]])
    values, errors = _bounds(total, x=x, out=torch.full((2,), 0.5))
    assert values == [0.5, 0.5]
    assert errors[0] >= 0.5 and errors[1] == 0


def test_a_bound_allows_for_a_large_value_that_a_loop_adds_to():
    total = """
    @wg.kernel(grid={}, loop={N: 2})
    def kernel(x: wg.Memory[M, N, wg.f32], out: wg.Memory[M, wg.f32]):
        @wg.iterate(N, init=[wg.read(out)])
        def result(acc):
            return [acc - wg.sum(wg.read(x), dim=N)]

        wg.write(result[0], out)
    """
    values, errors = _bounds(total, x=torch.tensor([[-1.0, 0, 1, 0]] * 2), out=torch.tensor([2.0**24, 7]))
    assert values == [2**24, 7]
    assert errors[0] >= 1 and errors[1] == 0


@pytest.mark.parametrize("dtype, fuses", [("bf16", True), ("f32", False)])
def test_a_bound_allows_for_a_fused_product_only_where_it_would_be_rounded(dtype, fuses):
    residual = f"""
    @wg.kernel(grid={{M: 2}}, loop={{}})
    def kernel(x: wg.Memory[M, wg.{dtype}], y: wg.Memory[M, wg.bf16], out: wg.Memory[M, wg.f32]):
        wg.write(-(wg.read(x) ** 2).to(wg.bf16) + wg.read(y), out)
    """
    values, errors = _bounds(residual, x=torch.tensor([17.0, 16]), y=torch.tensor([288.0, 255]), out=torch.zeros(2))
    assert values == [0, -1]  # 289 rounds to 288
    assert errors == [pytest.approx(1, abs=0.01) if fuses else 0, 0]


def test_an_infinity_is_open_only_where_a_skipped_step_would_hide_it():
    product = """
    @wg.kernel(grid={}, loop={N: 2})
    def kernel(keep: wg.Memory[M, N, wg.bool], x: wg.Memory[N, wg.f32], out: wg.Memory[M, wg.f32]):
        @wg.iterate(N, init=[0.0], where=lambda: wg.read(keep))
        def result(acc):
            return [wg.mma(wg.full([M, N], 1.0), wg.read(x), acc, dim=N)]

        wg.write(result[0], out)
    """
    x, out = torch.tensor([1, math.inf]), torch.zeros(1)
    assert _bounds(product, keep=torch.tensor([[False, True]]), x=x, out=out) == ([math.inf], [0])
    with pytest.raises(IllConditioned):
        _bounds(product, keep=torch.tensor([[True, False]]), x=x, out=out)


def test_a_hang_is_reported():
    assert Worker(timeout=0).run(0, "sm_80") == ("failed", "no result after 0 s")


@pytest.mark.sweep
def test_a_program_that_the_time_budget_ends_has_not_failed():
    assert Worker(timeout=60, deadline=0).run(0, "sm_80") == ("cut off", "")


@pytest.mark.sweep
def test_the_long_mode_counts_what_passed():
    command = [sys.executable, "-m", "tests.random_programs", "--count", "2", "--rotate", "--machines", "sm_80", "cpu"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    assert "sm_80: 1 passed, 0 failed" in finished.stdout and "cpu: 1 passed, 0 failed" in finished.stdout
    assert "2 programs ran" in finished.stdout
