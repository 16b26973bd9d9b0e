"""`wavegen show` and `wavegen report` on a `wg.function`."""

import re
from pathlib import Path

import pytest
from command import GEMM, complaint, line_of, output

FILE = Path(__file__).with_name("small_functions.py")
SOFTMAX, LONG_ROWS = f"{FILE}:softmax", "-t cpu --size M=64,N=65536"


def test_the_plan_has_the_formula_and_each_kernel_with_its_lines():
    formula, plan, *kernels = output(f"show -s plan --source --grad x {LONG_ROWS}", SOFTMAX).split("\n\n")
    line = f"// small_functions.py:{line_of('return wg.softmax', FILE)}: return wg.softmax("
    assert formula.startswith("formula softmax(x: f32[M, N], weight: f32[N])") and line in formula
    assert re.search(r"carries sum .*, scaled by exp", plan) and "kept for the backward pass" in plan
    assert [re.match(r"kernel (\w+)", each)[1] for each in kernels] == re.findall(r"kernel (\w+):", plan)
    assert len(kernels) > 1 and all(line in each and "step.py" not in each for each in kernels)


def test_another_stage_of_all_the_kernels_or_of_one():
    command = "show -s scheduled -t cpu --grad x --size M=5,N=8"
    assert re.findall(r"^// (\w+)$", output(command, SOFTMAX), re.M) == ["softmax", "softmax_backward"]
    assert output(f"{command} --only softmax_backward", SOFTMAX).startswith("kernel softmax_backward(")


@pytest.mark.parametrize(
    "options, kernel, expected",
    [
        ("-s plan", GEMM, "only a wg.function has a plan"),
        ("--grad a", GEMM, "--grad is for a wg.function"),
        ("--grid M=4", SOFTMAX, "--grid is for a kernel"),
        ("--grad y", SOFTMAX, "no tensor 'y'"),
        ("--grad x --dtype x=i32", SOFTMAX, "only a float tensor"),
        ("--only other --size M=5,N=8", SOFTMAX, "no derived kernel 'other'; it has softmax"),
    ],
)
def test_mistakes(options, kernel, expected):
    assert expected in complaint(f"show -t cpu {options}", kernel)


def test_the_report_links_the_formula_and_the_plan_to_the_source():
    page = output("report -t cpu --size M=5,N=8 -o -", SOFTMAX)
    origin = re.search(rf'data-line="{line_of("return wg.softmax", FILE)}" (data-at="\d+")', page)[1]
    views = dict(re.findall(r'<section data-view="(\w+)"(.*?)</section>', page, re.S))
    assert all(origin in views[name] for name in ("formula", "plan", "graph"))
    assert "forward" in views["plan"]
