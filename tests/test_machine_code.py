"""No shipped schedule loses its speed in ptxas, which tells of that in mere notes and still succeeds."""

import os
import re
import shutil
import subprocess

import pipelined_kernels
import pytest
import torch
from shipped import CALLS, shipped
from support import meta
from tiled_examples import gemm

from examples.formulas import attention
from wavegen import functional
from wavegen.planning.order import trading_order

# C75xx: serialised wgmma, or an ignored setmaxnreg.
_COMPLAINT = re.compile(r"^.*(?:C75\d\d|\b[1-9]\d* bytes spill).*$", re.MULTILINE)
# The most bytes that any one kernel of a family is known to spill.
_SPILLS = {
    "sm_90a": {"masked gradients": 8, "examples": 12},
    "sm_80": {
        "sparse_matmul": 36,
        "scaled_dot_product_attention": 4,
        "masked gradients": 16,
        "topk_attention": 4,
        "examples": 16,
    },
}


@pytest.fixture
def complaints(tmp_path):
    """The lines in which ptxas reports lost speed."""
    if shutil.which("ptxas") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no ptxas; nvidia-cuda-nvcc has one")

    def assemble(ptx, target):
        (tmp_path / "kernel.ptx").write_text(ptx)
        command = ["ptxas", "-v", f"-arch={target}", "kernel.ptx"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and "bytes spill stores" in done.stderr, done.stderr
        return [line.strip() for line in _COMPLAINT.findall(done.stderr)]

    return assemble


def assert_clean(complaints, target, programs, spill=0):
    def counts(line):
        return not (stored := re.search(r"(\d+) bytes spill stores", line)) or not 0 < int(stored[1]) <= spill

    assert programs
    found = {name: [*filter(counts, complaints(each.asm, target))] for name, each in programs.items()}
    faults = [f"{name}: {lines}" for name, lines in found.items() if lines]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "target, family", [*(("sm_90a", family) for family in CALLS), ("sm_80", "matmul"), ("sm_80", "attention")]
)
def test_shipped_schedules_assemble_cleanly(complaints, target, family):
    assert_clean(complaints, target, shipped(target, family, every_signature=False))


@pytest.mark.sweep
@pytest.mark.parametrize("family", CALLS)
@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_so_does_each_for_every_signature(complaints, target, family):
    spill = _SPILLS[target].get(family, 0)
    assert_clean(complaints, target, shipped(target, family, every_signature=True), spill)


def test_each_shape_of_rotated_loop_assembles_cleanly(complaints):
    x, bytes_wide = meta(256, 64, dtype=torch.float16), meta(256, 64, dtype=torch.float8_e4m3fn)
    calls = [
        *(
            (pipelined_kernels.stepwise, (meta(256, 256, dtype=x.dtype), x, meta(256), x), {"step": step})
            for step, _ in pipelined_kernels.STEPS.values()
        ),
        (pipelined_kernels.chained_scores, [x] * 6, {}),
        (pipelined_kernels.keeps_scores, [*[x] * 4, meta(256, 256)], {"adds": True}),
        (pipelined_kernels.nearest, (x, x, meta(256, dtype=torch.int32)), {}),
        (pipelined_kernels.two_products, [x] * 4, {"sums": True}),
        (pipelined_kernels.two_products, (bytes_wide, bytes_wide, bytes_wide.view(64, 256).T, x), {}),
    ]
    programs = {
        f"{number} {kernel.__name__}": kernel.compile(*args, target="sm_90a", **constants)
        for number, (kernel, args, constants) in enumerate(calls)
    }
    assert_clean(complaints, "sm_90a", programs)


@pytest.mark.parametrize(
    "depth, causal", [(128, True), *(pytest.param(*x, marks=pytest.mark.sweep) for x in [(128, 0), (64, 0), (64, 1)])]
)
def test_five_products_assemble_cleanly(complaints, depth, causal):
    x = meta(4, 16, 4096, depth, dtype=torch.bfloat16).requires_grad_()
    with trading_order():
        compiled = attention.attention.compile(x, x, x, 0.1, causal=bool(causal), target="sm_90a")
        _, joined, _ = compiled.backward_kernels
    assert joined.schedule.tiles["N"] == 128 and "ldmatrix" not in joined.asm
    assert_clean(complaints, "sm_90a", {"joined": joined})


def test_every_public_function_is_covered():
    in_plain_torch = {"prepare_dynamic_mask", "SparseMatrix", "compress_2_4", "prune_2_4"}
    assert set(functional.__all__) - set(CALLS) <= in_plain_torch


def _gemm_ptx(target):
    x = meta(512, 512, dtype=torch.bfloat16)
    return gemm.compile(x, x, x, target=target).asm


def test_an_ignored_setmaxnreg_is_noticed(complaints):
    ptx = re.sub(r"\.(maxnreg|maxntid|reqntid|minnctapersm) .*", "", _gemm_ptx("sm_90a"))
    assert any("setmaxnreg" in line for line in complaints(ptx, "sm_90a"))


def test_spills_are_noticed(complaints):
    ptx = re.sub(r"\.(maxntid|reqntid) .*", ".maxnreg 64", _gemm_ptx("sm_80"))
    assert any("spill" in line for line in complaints(ptx, "sm_80"))
