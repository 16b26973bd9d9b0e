"""The mixture-of-experts example."""

from functools import partial

import pytest
import torch
from accuracy import check, on_gpu, poisoned_allocations
from support import normal

from examples import grouped_gemm


def check_groups(device, make, offsets, rows, columns, depth):
    x, weights = (make(*shape, depth, dtype=torch.bfloat16) for shape in ([rows], [len(offsets) - 1, columns]))
    offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
    ours, plain = (
        partial(function, offsets=offsets) for function in (grouped_gemm.grouped_gemm, grouped_gemm.reference)
    )
    check(device, ours, plain, x.mul_(depth**-0.5), weights)


def test_each_run_of_rows_meets_its_expert(machine):
    check_groups(machine.device, normal, [2, 140, 140, 141, 150], 160, 40, 72)


def test_wrong_offsets_leave_no_row_unwritten(machine):
    x, weights = (normal(*shape, dtype=torch.bfloat16).to(machine.device) for shape in ((20, 72), (3, 40, 72)))
    offsets = torch.tensor([2**31 - 1, 9, -(2**31), 15], dtype=torch.int32, device=machine.device)
    with poisoned_allocations():
        assert grouped_gemm.grouped_gemm(x, weights, offsets).isfinite().all()


def test_the_example_runs(capsys):
    grouped_gemm.main()
    assert "matches torch" in capsys.readouterr().out


@pytest.mark.gpu
def test_large_groups():
    check_groups("cuda", on_gpu, [0, 1000, 1024, 1024, 5000, 8192], 8192, 1000, 2048)
