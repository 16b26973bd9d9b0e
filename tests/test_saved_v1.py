"""Files of the format's version 1, as an earlier wavegen saved them, still load and run."""

import platform
from pathlib import Path

import pytest
import torch
from support import assert_equal, refused, whole_numbers

import wavegen as wg

FOLDER = Path(__file__).with_name("saved_v1")
_ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it was saved for x86-64")


@pytest.mark.parametrize(
    "target, device", [pytest.param("cpu", "cpu", marks=_ON_X86), pytest.param("sm_80", "cuda", marks=pytest.mark.gpu)]
)
def test_it_computes_and_checks_its_arguments_as_it_did(target, device):
    kernel, before = wg.load(FOLDER / f"{target}.vmfb"), whole_numbers(70, 8)
    x, pairs = before.contiguous().to(device), torch.zeros(4, device=device)
    count = torch.tensor(100, dtype=torch.int32, device=device)
    assert (
        repr(kernel) == f"<kernel step(x, out, pairs, absent, count, rows, shift, on, scale=0.5), saved for {target}>"
    )

    kernel(x, x, pairs, None, count, 50, -3, True)
    kernel(x, x, pairs, None, count, 1, 2**33, True, scale=2.0**12)
    kernel(x, x, pairs, None, count, 70, 9, False)
    with refused("pairs"):
        kernel(x, x, pairs[:3], None, count, 70, 9, True)
    with refused("N in x must be 8, which is compiled in"):
        kernel(x[:, :7], x[:, :7], pairs, None, count, 70, 9, True)
    with refused("out and x were one view when the kernel was saved"):
        kernel(x, x.clone(), pairs, None, count, 70, 9, True)
    with refused("absent was None when the kernel was saved"):
        kernel(x, x, pairs, x[0].clone(), count, 70, 9, True)

    expected = torch.where(torch.arange(70)[:, None] < 50, before.double() / 2 - 3, before)
    expected[0] = expected[0] * 2**12 + 2**33
    assert_equal(x.cpu(), expected)
    assert count.item() == 151
