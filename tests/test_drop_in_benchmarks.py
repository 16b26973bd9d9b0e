"""The drop-ins' benchmarks run, and pass their own checks, at small sizes on the CPU."""

from dataclasses import replace

import pytest
from torch.nn.attention import SDPBackend

from benchmarks import drop_ins

pytestmark = pytest.mark.sweep


def _race(contenders):
    for call in contenders:
        call()
    return [1.0, *[2.0] * (len(contenders) - 1)]


_BACKENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH  # of which the CPU has one
CASES = [
    *drop_ins.against_our_own("cpu", batch=2, length=32),
    drop_ins.chunked_prefill(16, "cpu", chunk=20, keys=64, others=3, their_keys=32),
    *(drop_ins.from_fp8(2, 64, page, "cpu") for page in (None, 16)),
    drop_ins.AgainstBackends((2, 2, 32, 16), True, 0.1, backends=_BACKENDS, device="cpu"),
    drop_ins.AgainstBackends((2, 2, 32, 16), False, backward=False, backends=_BACKENDS, device="cpu"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_case(case):
    case = replace(case, race=_race)
    case.warm()
    assert case.measure()[0].ratio == 2
