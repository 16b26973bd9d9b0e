"""`compiled.save` and `wg.load` on the CPU, and the same files under IREE's own `iree-run-module`."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from iree._runtime import libs
from saved_kernels import M, N, manifest_of, run_module, update, update_arguments, with_manifest
from support import Machine, assert_close, assert_equal, blank, meta, refused, whole_numbers

import wavegen as wg
from examples import deploy
from examples.gemm import gemm
from wavegen.codegen import host
from wavegen.targets import TARGETS


@pytest.fixture(scope="module")
def gemm_file(tmp_path_factory):
    """From examples that are transposed, broadcast and of length 1, none of which the file may count on."""
    path = tmp_path_factory.mktemp("saved") / "a gemm; 'é' $HOME.vmfb"
    gemm.compile(meta(8, 1).T, meta(1, 8).expand(5, 8), meta(5, 1).T, target="cpu").save(path)
    return path


@pytest.fixture(scope="module")
def update_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "update.vmfb"
    update.compile(*update_arguments(0), sign=-1).save(str(path))
    return path


def saved(folder, kernel, *args):
    kernel.compile(*args).save(folder / "kernel.vmfb")
    return wg.load(folder / "kernel.vmfb")


@pytest.mark.parametrize("device", ["local-task", "local-sync"])
def test_the_stock_tool_runs_any_lengths(gemm_file, device):
    for m, n, k in [(1, 1, 1), (700, 530, 70), (5, 3, 0), (0, 3, 4)]:
        a, b = whole_numbers(m, k), whole_numbers(n, k)
        inputs = [x if x.numel() else f"{len(x)}x{k}xf32" for x in (a, b)]
        (c,) = run_module(gemm_file, *inputs, f"{m}x{n}xf32=nan" if m else f"0x{n}xf32", device=device)
        assert c.shape == (m, n)
        assert_equal(c, a.double() @ b.double().T, f"{m}x{n}x{k}")


def test_the_stock_tool_passes_scalars_and_keeps_what_is_not_written(update_file):
    x = whole_numbers(40, 8)
    out, count = run_module(update_file, x, "40x8xf32=77", "i32=100", 35, 0.5, -3, 1, results=2)
    assert_equal(out, torch.where(torch.arange(40)[:, None] < 35, -0.5 * x - 3, 77))
    assert count.item() == 135


@pytest.mark.parametrize(
    "place, value, message",
    [
        (0, "4x8xf16", "x element type mismatch"),
        (0, "4x8xi32", "x element type mismatch"),
        (0, "32xf32", "update: x must have rank 2"),
        (1, "1x4x8xf32", "out must have rank 2"),
        (2, "1xi32", "count must have rank 0"),
        (1, "5x8xf32", "M must be the same in x and out"),
        (1, "4x9xf32", "N must be the same in x and out"),
        (3, -1, "R in rows must be from 0 to 1073741823"),
        (3, 2**30, "R in rows must be from 0"),
        (5, 2**31, "shift must fit in 32 bits"),
        (5, -(2**31) - 1, "shift must fit in 32 bits"),
    ],
)
def test_the_module_refuses_wrong_inputs(update_file, place, value, message):
    inputs = ["4x8xf32", "4x8xf32", "i32=0", 4, 1.0, 0, 1]
    inputs[place] = value
    assert message in run_module(update_file, *inputs)


def on_this_thread(file):
    """The module under the driver that has no workers, and two matrices of ones for it."""
    from iree import runtime

    config = runtime.Config("local-sync")
    module = runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, file.read_bytes()), config)
    return module, *(runtime.asdevicearray(config.device, torch.ones(4, 4).numpy()) for _ in range(2))


def test_the_module_leaves_its_callers_arithmetic_alone(gemm_file):
    module, x, y = on_this_thread(gemm_file)
    module.main(x, x, y)
    assert numpy.longdouble(1) + numpy.longdouble(2) == 3


def test_the_module_refuses_one_buffer_for_an_input_and_an_output(gemm_file):
    module, x, y = on_this_thread(gemm_file)
    assert module.main(x, x, y).to_host().tolist() == [[4.0] * 4] * 4
    with pytest.raises(ValueError, match="c is written, so it cannot share its buffer with b"):
        module.main(x, y, y)


def test_loading_needs_no_compiler(gemm_file):
    program = """if True:
        import sys
        sys.modules["iree.compiler"] = None
        import torch, wavegen as wg
        c = torch.empty(3, 2)
        wg.load(sys.argv[1])(torch.ones(3, 5), torch.ones(2, 5), c)
        print(c.tolist(), [name for name in sys.modules if name.startswith(("iree.compiler.", "wavegen.pipeline"))])
    """
    done = subprocess.run([sys.executable, "-c", program, gemm_file], capture_output=True, text=True)
    assert done.stdout == f"{[[5.0, 5.0]] * 3} []\n", done.stderr


def test_any_view_will_do(gemm_file):
    kernel = wg.load(gemm_file)
    for a, b, c in [
        (torch.ones(300, 40), torch.ones(270, 40), torch.empty(300, 270)),
        (whole_numbers(40, 33).T, whole_numbers(1, 40).expand(9, 40), blank(9, 33).T),
        (whole_numbers(25)[1:].view(4, 6), whole_numbers(6, 12)[:, ::2], blank(25)[1:].view(4, 6)),
        (torch.ones(4, 0), torch.ones(6, 0), blank(4, 6)),
        (torch.ones(0, 3), torch.ones(6, 3), torch.ones(0, 6)),
    ]:
        Machine("cpu").run(kernel, a, b, c)
        assert_equal(c, a.double() @ b.double().T)


def test_threads_share_a_loaded_kernel(gemm_file):
    kernel = wg.load(gemm_file)

    def product(number):
        c = torch.empty(200, 300)
        kernel(torch.full((200, 50), float(number)), torch.ones(300, 50), c)
        return c.unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(product, range(16))) == [[50.0 * number] for number in range(16)]


def test_torch_compile_goes_round_a_loaded_kernel(gemm_file):
    kernel = wg.load(gemm_file)

    @torch.compile(backend="eager")
    def product(a):
        kernel(a + 1, a, c := torch.empty(3, 3))
        return c + 1

    assert product(torch.ones(3, 5)).unique().tolist() == [11]


def test_a_loaded_kernel_is_called_as_the_kernel_was(update_file):
    kernel, (x, _, out, count, *_) = wg.load(update_file), update_arguments()
    with torch.no_grad():
        kernel(x.requires_grad_(), None, out, count, 35, 2, on=True, shift=-(2**20))
    kernel(x.detach(), None, out, count, 40, 9.0, 9, False)
    assert_equal(out, torch.where(torch.arange(40)[:, None] < 35, -2 * x - 2**20, 77))
    assert count.item() == 135 and out._version == 2
    assert repr(kernel) == "<kernel update(x, bias, out, count, rows, scale, shift, on), saved for cpu>"


def test_defaults_are_kept(tmp_path):
    @wg.kernel(grid={M: 16})
    def affine(x: wg.Memory[M], out: wg.Memory[M], factor: float = 3.0, bias: wg.Memory[M] = None):
        wg.write(wg.read(x) * factor + (0 if bias is None else wg.read(bias)), out)

    x, out = whole_numbers(20), blank(20)
    affine.compile(x, out).save(tmp_path / "affine.vmfb")
    loaded = wg.load(tmp_path / "affine.vmfb")
    loaded(x, out)
    assert_equal(out, 3 * x)
    loaded(x, out, factor=2.0)
    assert_equal(out, 2 * x)

    wg.load(with_manifest(tmp_path / "affine.vmfb", tmp_path / "bare.vmfb", without="defaults"))(x, out, 4.0, None)
    assert_equal(out, 4 * x)


def test_bad_calls_are_refused_before_anything_is_written(update_file):
    kernel, good = wg.load(update_file), update_arguments()
    x, _, out, count, *scalars = good
    for changes, message in [
        ({0: x.half()}, "x must be f32, not torch.float16"),
        ({0: None}, "x was a tensor when the kernel was saved"),
        ({1: x[0]}, "bias was None when the kernel was saved"),
        ({0: x[:9]}, "M is 9 in x, but 40 in out"),
        ({0: x[:, :4], 2: out[:, :4]}, "N in x must be 8, which is compiled in. This call has M=40, N=4"),
        ({0: out}, "out and x are one view, but were apart"),
        ({0: out[1:], 2: out[:-1]}, "out is written, but it overlaps x"),
        ({0: x.to("meta")}, "x is a meta tensor"),
        ({2: torch.zeros(40, 8, requires_grad=True)}, "out requires grad"),
        ({5: "2"}, "scale must be a float"),
        ({6: 2**40}, "shift must fit in 32 bits"),
    ]:
        with refused(message):
            kernel(*[changes.get(place, value) for place, value in enumerate(good)])
    with refused("called wrongly: .*'sign'"):
        kernel(*good, sign=1)
    assert (out == 77).all() and count.item() == 100


def test_an_update_in_place_and_wide_numbers(tmp_path):
    x, _, _, count, *_ = update_arguments()
    kernel = saved(tmp_path, update, x, x[0].clone(), x, count, 2**40, 1.0, 2**40, True)
    expected = x * 2**12 + 2**33 + 2**20
    kernel(x, torch.full([8], 2.0**20), x, count, 2**32, 2.0**12, 2**33, True)
    assert_equal(x, expected)
    with refused("out and x were one view when the kernel was saved"):
        kernel(x, x[0].clone(), x.clone(), count, 1, 1.0, 1, True)
    out, _ = run_module(tmp_path / "kernel.vmfb", "2x8xf32=1", "8xf32=2", "i32=0", 1, 3.0, 4, 1, results=2)
    assert out.tolist() == [[9.0] * 8, [1.0] * 8]


def test_each_dtype_a_block_mask_and_odd_names(tmp_path):
    (odd,) = wg.dims("é")

    def total_of(
        keep: wg.Memory[M, N],
        a: wg.Memory[M, N],
        b: wg.Memory[N],
        c: wg.Memory[N],
        d: wg.Memory[N],
        e: wg.Memory[N],
        unused: wg.Memory[odd],
        out: wg.Memory[M],
    ):
        @wg.iterate(N, init=0.0, where=lambda: wg.read(keep))
        def total(acc):
            return wg.sum(sum(wg.read(each).to(wg.f32) for each in (a, b, c, d, e)), acc, dim=N)

        wg.write(total, out)

    total_of.__name__ = 'größe "} \\ %0\n'
    kernel = wg.kernel(total_of, grid={M: 4}, loop={N: 16})

    dtypes = torch.int8, torch.int64, torch.float16, torch.bfloat16
    keep, a, out = torch.rand(9, 50) < 0.5, whole_numbers(9, 50).to(torch.float8_e4m3fn), blank(9)
    rest = [whole_numbers(50, dtype=dtype) for dtype in dtypes]
    args = wg.BlockMask(keep), a, *rest, torch.ones(3), out
    saved(tmp_path, kernel, *args)(*args)
    assert_close(out, ((a.float() + sum(each.float() for each in rest)) * keep).sum(1))


def test_functions_that_compute_in_f64_keep_their_precision(tmp_path):
    @wg.kernel(grid={M: 16})
    def functions(x: wg.Memory[M], sines: wg.Memory[M], logs: wg.Memory[M]):
        wg.write(wg.sin(wg.read(x)), sines)
        wg.write(wg.log(wg.read(x)), logs)

    args = x, sines, logs = torch.logspace(-2, 30, 40), blank(40), blank(40)
    saved(tmp_path, functions, *args)(*args)
    assert_close(torch.stack([sines, logs]), torch.stack([x.double().sin(), x.double().log()]), 1e-6, 1e-6)


def test_a_kernel_with_no_grid_and_a_divided_dim(tmp_path):
    @wg.kernel
    def first(x: wg.Memory[N], halves: wg.Memory[N / 2], out: wg.Memory[()]):
        wg.write(wg.read(x, at={N: 0}), out)

    first.compile(meta(6), meta(3), meta(), target="cpu").save(path := tmp_path / "first.vmfb")
    assert run_module(path, "7xf32=4", "4xf32", "f32=0")[0].item() == 4
    assert "N/2 in halves must be N over 2, rounded up" in run_module(path, "7xf32", "3xf32", "f32=0")


def test_a_file_that_is_cut_short_or_damaged(gemm_file, tmp_path):
    content, path = gemm_file.read_bytes(), tmp_path / "bad.vmfb"
    trailer = content.rindex(b"\nwavegen module")
    places = [*range(0, len(content), 499), *range(trailer, trailer + 24), *range(len(content) - 70, len(content))]
    for length in places:
        path.write_bytes(content[:length])
        with refused("bad.vmfb .*cut short"):
            wg.load(path)
    for place in places:
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x10]) + content[place + 1 :])
        with refused("damaged|no wavegen trailer|not a saved wavegen kernel"):
            wg.load(path)


def test_a_foreign_file(gemm_file, tmp_path):
    torch.save({}, tmp_path / "weights.pt")
    (tmp_path / "plain.vmfb").write_bytes(gemm_file.read_bytes().rpartition(b"\nwavegen module")[0])
    for path, message in [
        (__file__, "is not a saved wavegen kernel"),
        (tmp_path / "weights.pt", "was not written by compiled.save"),
        (tmp_path / "plain.vmfb", "was not written by compiled.save"),
        (tmp_path / "absent", "No such file"),
        (tmp_path, "Is a directory"),
        (3, "expected the path of a file"),
        ("a\0b", "expected the path of a file"),
    ]:
        with refused(message):
            wg.load(path)


def test_a_file_for_another_version_or_machine(gemm_file, tmp_path, monkeypatch):
    path, manifest = tmp_path / "other.vmfb", manifest_of(gemm_file)
    path.write_bytes(gemm_file.read_bytes().replace(b"wavegen module 1", b"wavegen module 12"))
    with refused("has version 12 of the format, but this wavegen reads version 1"):
        wg.load(path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for changes, message in [
        ({"iree": "3.2"}, f"saved with IREE 3.2, but this is IREE {manifest['iree']}"),
        ({"architecture": "riscv64"}, "saved for the architecture riscv64"),
        ({"target": "sm_90a"}, "saved for the target sm_90a, but there is no CUDA device"),
        ({"contract": {}}, "its manifest cannot be read"),
    ]:
        with refused(message):
            wg.load(with_manifest(gemm_file, path, **changes))


@pytest.mark.skipif(host.architecture() != "x86_64", reason="only x86-64 has levels")
def test_a_cpu_that_lacks_a_feature(tmp_path, monkeypatch):
    level, features = host.portable_cpu(TARGETS["cpu"])
    monkeypatch.setitem(host._X86_LEVELS, TARGETS["cpu"].vector_bytes, (level, (*features, "xop")))  # of no CPU today
    update.compile(*update_arguments()).save(path := tmp_path / "update.vmfb")
    with pytest.raises(wg.Error, match=f"saved for {level}, and this CPU has no xop"):
        wg.load(path)
    assert "this CPU has no xop" in run_module(path)


def test_the_manifest_of_version_1(update_file):
    manifest = manifest_of(update_file)
    assert list(manifest) == ["iree", "target", "architecture", "shared_bytes", "contract", "defaults"]
    parameters = [tuple(each.values()) for each in manifest["contract"].pop("parameters")]
    assert parameters == [
        ("x", "memory", ["M", "N"], "f32"),
        ("bias", "memory", ["N"], None),
        ("out", "memory", ["M", "N"], "f32"),
        ("count", "memory", [], "i32"),
        ("rows", "size", ["R"], None),
        ("scale", "scalar", [], "f32"),
        ("shift", "scalar", [], "i32"),
        ("on", "scalar", [], "bool"),
    ]
    assert manifest["contract"] == {
        "name": "update",
        "written": ["count", "out"],
        "same_as": {},
        "sizes": {"N": 8},
        "multiples": {},
        "size_limit": 2**30,
        "element_limits": dict.fromkeys(["x", "out", "count"], 2**31 - 2**24),
    }


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    compiled, path = update.compile(*update_arguments()), tmp_path / "kernel.vmfb"
    monkeypatch.setattr("wavegen.runtime.saving.specialising.compile_standalone", lambda *args: b"new")
    with refused("cannot write .*absent/kernel.vmfb: No such file"):
        compiled.save(tmp_path / "absent" / "kernel.vmfb")
    with refused("cannot write .*is not a plain file"):
        compiled.save(tmp_path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with refused("cannot write .*No space left"):
        compiled.save(path)
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == b"old"


def test_the_example_and_the_command_that_it_prints(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["deploy.py", str(tmp_path)])
    deploy.main()
    tool, *flags = shlex.split(capsys.readouterr().out.splitlines()[-1])
    printed = subprocess.run([Path(libs.library_path, tool), *flags], capture_output=True, text=True).stdout
    numbers = [float(word) for word in printed.partition("1x4xf32=[")[2].rstrip("]\n").split()]
    assert_close(torch.tensor(numbers), torch.tensor([2.0, 4, 6, 8]).softmax(0))
