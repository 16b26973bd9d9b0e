"""A persistent workgroup that scatters its rows writes each tile during the next one."""

import pytest
import torch
from support import assert_equal, blank, guarded, whole_numbers
from sweeps import sweeps

from benchmarks.everyday.kernels import moe_gemm


@pytest.mark.parametrize("depth", [192, *sweeps(8, 64, 1024)])
def test_each_row_arrives_whatever_the_number_of_steps(hopper, depth):
    blocks, columns = (5, 264) if hopper.simulated else (300, 520)
    rows = blocks * 128 - 70
    x, weights = (whole_numbers(*shape, depth, dtype=torch.bfloat16) for shape in ((rows // 2,), (3, columns)))
    slots, experts = torch.randperm(blocks * 128).view(blocks, 128), torch.randint(3, (blocks,))
    gates, out = whole_numbers(rows, dtype=torch.float32), blank(rows, columns, dtype=torch.bfloat16)
    tensors = x, weights, guarded(slots.int()), guarded(experts.int()), gates, out
    hopper.run(moe_gemm, *tensors, top=2)
    owners, row = experts[slots.flatten().argsort()[:rows] // 128], torch.arange(rows)
    assert_equal(out, ((x.double() @ weights.double().mT)[owners, row // 2] * gates[:, None]).bfloat16())
    assert "number=" in moe_gemm.compile(*tensors, top=2, target="sm_90a").scheduled
