"""Each case of the `everyday` benchmark at a small size, under the check that it gets before it is timed."""

import pytest

from benchmarks import report
from benchmarks.case import Result
from benchmarks.everyday import CASES

pytestmark = pytest.mark.thinned


@pytest.mark.parametrize("machine", ["cpu", "sm_90a"], indirect=True)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.partition(",")[0])
def test_each_case_matches_its_reference(case, machine):
    case.build("cpu", True).check()


def test_a_case_without_a_peer_still_shows_its_rate():
    table = report.table("", "", [Result("alone", 1e-3, flops=5e11), Result("raced", 1e-3, 2e-3, flops=5e11)])
    assert [line.split()[1:] for line in table.splitlines()[3:]] == [
        ["1", "ms", "500", "TFLOP/s"],
        ["1", "ms", "2", "ms", "2.000", "500", "/", "250", "TFLOP/s"],
    ]
