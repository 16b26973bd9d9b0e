"""Kernels saved for CUDA. With no GPU, their programs are simulated and their PTX is assembled."""

import re
import shutil
import subprocess

import pytest
import torch
from saved_kernels import M, N, manifest_of, run_module, update, update_arguments, with_manifest
from support import Machine, assert_close, assert_equal, blank, meta, refused, whole_numbers
from tiled_examples import attention, gemm

import wavegen as wg
from wavegen import simulator
from wavegen.runtime.saving import specialising
from wavegen.targets import TARGETS

HALF = torch.float16
TARGET_NAMES = ["sm_90a", "sm_80"]


def gemm_examples(m=256, n=256, k=256):
    return meta(m, k, dtype=HALF), meta(n, k, dtype=HALF), meta(m, n, dtype=HALF)


@pytest.fixture
def program_of(tmp_path, monkeypatch):
    """The program that `save` would compile."""
    programs = []
    monkeypatch.setattr(specialising, "compile_standalone", lambda program, *rest: programs.append(program) or b"")

    def lowered(compiled):
        compiled.save(tmp_path / "kernel.vmfb")
        return programs[-1]

    return lowered


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_the_ptx_takes_pointers_and_words_and_assembles_cleanly(tmp_path, target):
    q = meta(2, 4, 512, 64, dtype=HALF)
    attention.compile(q, q, q, q, 0.1, causal=True, target=target).save(path := tmp_path / "attention.vmfb")
    (ptx,) = re.findall(rb"\.version [^\0]*", path.read_bytes())
    assert re.findall(rb"\.param \.\w(\d+)", ptx) == [b"64"] * 4 + [b"32"] * 17
    assert b"cp.async.cg" in ptx and b"cp.async.bulk" not in ptx and (b"wgmma" in ptx) == (target == "sm_90a")
    assert b"hal.command_buffer.dispatch" in path.read_bytes()
    assert not re.search(rb"alloca\b|allocate|copy_buffer", path.read_bytes()), "wg.load counts on writes in place"
    if shutil.which("ptxas"):
        (tmp_path / "kernel.ptx").write_bytes(ptx)
        command = ["ptxas", "-v", f"-arch={target}", "kernel.ptx"]
        report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        assert " 0 bytes spill stores" in report and "C75" not in report


@pytest.mark.parametrize("example, multiples", [((256, 256, 256), {"K": 8, "N": 8}), ((256, 257, 1), {})])
def test_hopper_programs_are_right_in_the_simulator(program_of, tmp_path, example, multiples):
    program = program_of(gemm.compile(*gemm_examples(*example), target="sm_90a"))
    assert manifest_of(tmp_path / "kernel.vmfb")["contract"]["multiples"] == multiples
    sizes = {"M": 130, "N": 40, "K": 136} if multiples else {"M": 130, "N": 37, "K": 67}
    a, b = (whole_numbers(sizes[dim], sizes["K"], dtype=HALF).contiguous() for dim in "MN")
    tensors = {"a": a, "b": b, "c": torch.full((sizes["M"], sizes["N"]), torch.nan, dtype=HALF)}
    interface = program.interface
    scalars = [sizes[x.name] if x.kind == "size" else tensors[x.name].stride(x.axis) for x in interface.scalars]
    slots = [tensors[slot.name] for slot in interface.tensors]
    simulator.run(program, TARGETS["sm_90a"], slots, scalars, interface.workgroups(sizes, 1))
    assert_equal(tensors["c"], a.double() @ b.double().T)


@pytest.mark.parametrize("option, value", [("producer", True), ("cluster", 2), ("persistent", True)])
def test_a_schedule_that_needs_the_host_is_refused(tmp_path, option, value):
    compiled = gemm.configure(**{option: value}).compile(*gemm_examples(), target="sm_90a")
    with refused(rf"cannot meet {option}={value}: .*save kernel.configure\({option}=None\)"):
        compiled.save(tmp_path / "gemm.vmfb")


def test_what_else_cannot_be_saved(tmp_path):
    @wg.kernel(grid={M: 16})
    def idle(x: wg.Memory[M, N]):
        wg.read(x)

    with refused("a kernel for gfx942 cannot be saved"):
        update.compile(*update_arguments(), target="gfx942").save(tmp_path / "kernel.vmfb")
    with refused("idle writes no tensor"):
        idle.compile(meta(4, 4), target="sm_80").save(tmp_path / "kernel.vmfb")
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module", params=["default", "sm_80"])
def gemm_file(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "gemm.vmfb"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WAVEGEN_TARGET", request.param.replace("default", ""))
        gemm.compile(*gemm_examples()).save(path)
    return path


@pytest.mark.gpu
def test_the_stock_tool_runs_it(gemm_file):
    a, b = whole_numbers(300, 136, dtype=HALF, low=-2, high=3), whole_numbers(520, 136, dtype=HALF, low=-2, high=3)
    (c,) = run_module(gemm_file, a, b, "300x520xf16=7", device="cuda")
    assert_equal(c, a.double() @ b.double().T)
    assert run_module(gemm_file, "0x8xf16", "8x8xf16", "0x8xf16", device="cuda")[0].shape == (0, 8)
    assert "K in a must be a multiple of 8" in run_module(gemm_file, "8x9xf16", "8x9xf16", "8x8xf16", device="cuda")


@pytest.mark.gpu
def test_a_loaded_kernel_takes_any_view(gemm_file):
    kernel = wg.load(gemm_file)
    for m, n, k in [(300, 520, 136), (1, 8, 8), (40, 8, 0), (0, 8, 8)]:
        a, b = whole_numbers(m, k, dtype=HALF, low=-2, high=3), whole_numbers(k, n, dtype=HALF, low=-2, high=3).T
        for c in blank(m, n, dtype=HALF), torch.full((m, n), torch.nan, dtype=HALF):
            Machine("gpu").run(kernel, a, b, c)
            assert_equal(c, a.double() @ b.double().T, f"{m}x{n}x{k}")


@pytest.mark.gpu
def test_it_is_ordered_with_a_side_stream_and_refuses_a_capture(gemm_file):
    kernel = wg.load(gemm_file)
    with torch.cuda.stream(torch.cuda.Stream()):
        a, b, c = (torch.zeros(256, 256, dtype=HALF, device="cuda") for _ in range(3))
        kernel(a, b, c)
        torch.cuda._sleep(50_000_000)
        kernel(a.fill_(1), b.fill_(2), c)
        assert c.unique().tolist() == [512]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        c.zero_()
        with refused("cannot be captured in a CUDA graph"):
            kernel(a, b, c)


@pytest.mark.gpu
def test_another_device_is_refused(gemm_file, tmp_path, monkeypatch):
    tensors = [torch.zeros(8, 8, dtype=HALF) for _ in range(3)]
    with refused("so it cannot run on cpu"):
        wg.load(gemm_file)(*tensors)
    with refused("needs 1000000 bytes of shared memory"):
        wg.load(with_manifest(gemm_file, tmp_path / "large.vmfb", shared_bytes=10**6))(*(x.cuda() for x in tensors))
    kernel = wg.load(with_manifest(gemm_file, tmp_path / "hopper.vmfb", target="sm_90a"))
    tensors = [x.cuda() for x in tensors]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 9))
    with refused(r"sm_90a, which .* \(compute capability 8.9\) does not run"):
        kernel(*tensors)


@pytest.mark.gpu
def test_scalars_of_each_kind_reach_the_gpu(tmp_path):
    x, _, out, count, *_ = update_arguments(device="cuda")
    update.compile(x, None, out, count, 35, 0.5, 2**40, True).save(tmp_path / "update.vmfb")
    wg.load(tmp_path / "update.vmfb")(x, None, out, count, 35, 2.0**12, -(2**33), True)
    assert_equal(out.cpu(), torch.where(torch.arange(40)[:, None] < 35, x.cpu() * 2**12 - 2**33, 77))
    assert count.item() == 135


@pytest.mark.gpu
def test_attention_on_the_gpu(tmp_path):
    example = meta(2, 4, 512, 64, dtype=HALF)
    attention.compile(example, example, example, example, 0.1, causal=True).save(tmp_path / "attention.vmfb")
    q, k, v = (torch.randn(3, 2, 333, 64, dtype=HALF) for _ in range(3))
    out = torch.full_like(q, torch.nan)
    Machine("gpu").run(wg.load(tmp_path / "attention.vmfb"), q, k, v, out, 0.125)
    scores = (q.double() @ k.double().mT / 8).masked_fill(torch.ones(333, 333, dtype=torch.bool).triu(1), -torch.inf)
    assert_close(out, scores.softmax(-1) @ v.double(), 2e-3, 2e-3)
