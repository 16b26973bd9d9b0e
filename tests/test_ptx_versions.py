"""Each kernel asks for the oldest version of PTX that serves it."""

import re
import shutil
import subprocess

import pytest
import torch
from support import meta
from tiled_examples import gemm

import wavegen as wg
from wavegen.codegen import build
from wavegen.runtime.launching import cuda_context
from wavegen.targets import TARGETS

M, N, K = wg.dims("M N K")
HALF = torch.bfloat16


@wg.kernel(grid={N: 1024})
def accumulate(x: wg.Memory[N], total: wg.Memory[N]):
    wg.atomic_add(wg.read(x), total)


@wg.kernel(grid={M: 64, N: 64})
def sparse(kept: wg.Memory[M, K / 2], metadata: wg.Memory[M, K / 32], b: wg.Memory[N, K], c: wg.Memory[M, N]):
    wg.write(wg.sparse_mma(wg.read(kept), wg.read(metadata), wg.read(b)), c)


CALLS = {
    "dense": (gemm, *[meta(256, 256, dtype=HALF) for _ in range(3)]),
    "atomic": (accumulate, meta(1024), meta(1024)),
    "sparse": (
        sparse,
        meta(64, 32, dtype=HALF),
        meta(64, 2, dtype=torch.int32),
        meta(64, 64, dtype=HALF),
        meta(64, 64),
    ),
}


@pytest.mark.parametrize(
    ("call", "target", "launcher", "version", "too_old"),
    [
        ("dense", "sm_80", "driver", "7.0", "6.5"),
        ("sparse", "sm_80", "driver", "7.1", "7.0"),
        ("dense", "sm_90a", "driver", "8.0", "7.8"),
        ("atomic", "sm_90a", "driver", "8.1", "8.0"),
        ("sparse", "sm_90a", "driver", "8.2", "8.1"),
        ("dense", "sm_90a", "iree", "8.3", "8.2"),
    ],
)
def test_the_version_serves_and_the_one_before_does_not(call, target, launcher, version, too_old, tmp_path):
    kernel, *arguments = CALLS[call]
    ptx = build(kernel.compile(*arguments, target=target)._stages.program, TARGETS[target], launcher).asm
    assert re.findall(r"\.version (\S+)", ptx) == [version]
    if shutil.which("ptxas") is None:
        pytest.skip("no ptxas")
    for tried in (version, too_old):
        (tmp_path / "kernel.ptx").write_text(ptx.replace(f".version {version}", f".version {tried}"))
        done = subprocess.run(["ptxas", "-O0", f"-arch={target}", "kernel.ptx"], cwd=tmp_path, capture_output=True)
        assert (done.returncode == 0) == (tried == version), done.stderr


def test_a_saved_kernel_is_refused_by_a_driver_that_is_too_old(tmp_path, monkeypatch):
    kernel, *arguments = CALLS["sparse"]
    kernel.compile(*arguments, target="sm_90a").save(tmp_path / "sparse.vmfb")
    monkeypatch.setattr(cuda_context.driver, "cuDriverGetVersion", lambda: (0, 12010))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Card")
    with pytest.raises(wg.Error, match=r"sparse.vmfb needs NVIDIA driver 535 or later .* is for CUDA 12.1"):
        wg.load(tmp_path / "sparse.vmfb")._check_card(0)
