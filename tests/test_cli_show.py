"""`wavegen show`."""

import os
import re
import subprocess
import sys

import pytest
import torch
from command import ATTENTION, GEMM, ROOT, complaint, line_of, output, run
from support import meta

import wavegen as wg
from examples.gemm import K, M, gemm
from wavegen.cli.listings import STAGES

KERNELS = """\
import wavegen as wg

M, N = wg.dims("M N")


def twice(x):
    return x + x


@wg.kernel(grid={M: 32})
def scale(x: wg.Memory[M, N], out: wg.Memory[M, N], bias: wg.Memory[N] = None, n: int = 2, *, f=None, flag=False):
    value = wg.read(x) * n if bias is None else wg.read(x) + wg.read(bias)
    print("constants:", getattr(f, "__name__", repr(f)), flag)
    wg.write(value, out)


@wg.kernel(grid={M: 32}, loop={N: 32})
def masked(x: wg.Memory[M, N], keep: wg.Memory[M, N], out: wg.Memory[M], unused: wg.Size[M], *, start):
    @wg.iterate(N, init=start, where=None if keep is None else lambda: wg.read(keep))
    def total(so_far):
        return wg.sum(wg.read(x), so_far, dim=N)

    wg.write(total, out)


@wg.kernel(grid={M: 32})
def branching(x: wg.Memory[M]):
    if wg.read(x) > 0:
        pass


@wg.kernel(grid={M: 32})
def misspelt(x: wg.Memory[M]):
    wg.write(twise(wg.read(x)), x)


if __name__ == "__main__":
    raise AssertionError("the script ran")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_is_what_compile_gives(stage):
    x = meta(1024, 1024, dtype=torch.bfloat16)
    assert output(f"show -t sm_80 --stage {stage}", GEMM) == getattr(gemm.compile(x, x, x, target="sm_80"), stage)


def test_options_make_the_call_and_the_schedule():
    a, b, c = (
        meta(100, 72, dtype=torch.float16),
        meta(72, 40, dtype=torch.float16).T,
        meta(100, 40, dtype=torch.float32),
    )
    kernel = gemm.configure(grid={M: 64}, loop={K: 32}, stages=2, producer=False)
    options = (
        "--size M=100,N=40 --size K=72 --dtype float16,c=f32 --transpose b --grid M=64 --loop K=32"
        " --configure stages=2,producer=False"
    )
    shown = output(f"show -t sm_90a -s expanded {options}", f"{GEMM}:gemm")
    assert shown == kernel.compile(a, b, c, target="sm_90a").expanded
    assert shown != output(f"show -t sm_90a -s expanded {options.replace('--transpose b', '')}", GEMM)


def test_the_default_dtype_suits_the_target():
    assert "tensor=a : f32" in output("show -t cpu", GEMM) and "tensor=a : bf16" in output("show -t gfx942", GEMM)


@pytest.mark.parametrize(
    "options, printed",
    [
        ("", "None False"),
        ("--set flag=true --set f=twice", "twice True"),
        ("--set flag=False --set f=tf32", "'tf32' False"),
        ("--set 'f=(1, wg.f16)'", "(1, f16) False"),
    ],
)
def test_constants_are_set_and_prints_stay_out_of_the_output(options, printed):
    done = run(f"show mine.py:scale {options}")
    assert (done.status, done.err) == (0, f"constants: {printed}\n") and done.out.startswith("kernel scale(")


def test_scalars_and_absent_tensors():
    assert "name=n : i32" in run("show mine.py:scale").out
    assert "name=n : i64" in run("show mine.py:scale --set n=2**40").out
    assert "tensor=bias" not in run("show mine.py:scale").out
    assert "tensor=bias : f16" in run("show mine.py:scale --dtype bias=f16").out
    command = "show mine.py:masked -t sm_80 -s scheduled --set start=0.0"
    assert "keep" not in output(f"{command} --without keep")
    assert "keep[" in (plain := output(f"{command} --dtype keep=bool")) and "keep.columns" not in plain
    assert "keep.columns" in output(f"{command} --block-mask keep")


def test_the_librarys_kernels_are_found_by_module():
    shown = output("show wavegen.kernels.gemm:gemm -t sm_80 -s scheduled --grid M=64,N=32 --loop K=16")
    assert "grid: ((M, 64), (N, 32))" in shown
    assert "decompress" in output("show wavegen.kernels.sparse -t sm_90a")
    options = "--grid B=1,G=1,M=128,R=1 --loop N=64 --without mask,bias --set scoring=Scoring(True,False,False,False)"
    assert "tanh" in output(f"show wavegen.kernels.attention:attention {options}")


def test_a_file_anywhere_imports_its_neighbours(folder):
    package = folder / "a b: c" / "some_package"
    package.mkdir(parents=True)
    for name, text in {"__init__": "", "inner": "TILE = 48", "nearby_module": "DIMS = 'M N'"}.items():
        (package / f"{name}.py").write_text(text)
    source = KERNELS.replace('"M N"', "DIMS").replace("M: 32", "M: TILE")
    (package / "json.py").write_text("from .inner import TILE\nfrom nearby_module import DIMS\n" + source)
    assert "((M, 48))" in run("show -t sm_80 -s scheduled", package / "json.py:scale").out
    assert hasattr(sys.modules["json"], "dumps")


def test_a_graph_shows_even_if_it_cannot_be_scheduled():
    assert "mma" in output("show -t sm_80 --configure stages=99 --grid M=128,N=256 --loop K=64", GEMM)


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("", "required: KERNEL; see wavegen show --help"),
        ("mine.py:scale --stage ptx", "invalid choice: 'ptx'"),
        ("mine.py:scale -t sm_70", "^unknown target 'sm_70'; the targets are cpu, "),
        ("nowhere.py:k", "^cannot read nowhere.py: No such file"),
        ("./:k", "^cannot read ./: Is a directory"),
        ("no_such.module:k", "^there is no module no_such.module"),
        ("mine.py", "^mine.py has the kernels scale, masked, branching, misspelt; name one"),
        ("mine.py:scal", "did you mean scale"),
        ("mine.py:M", "not a kernel, but of the type Symbol"),
        ("mine.py:twice", "^mine.py:6: annotate the parameter x"),
        ("json", "^json has no kernel"),
        ("mine.py:branching", r"^mine.py:28: .*wg\.where"),
        ("mine.py:misspelt", "^mine.py:34: NameError: name 'twise' is not defined$"),
        ("mine.py:masked", "^the constant start has no default; give it one with --set start=VALUE$"),
        ("wavegen.kernels.gemm:gemm", "give tiles among M, K, N with --grid and --loop"),
        ("mine.py:scale --size Q=1", "^--size: the kernel has no dim 'Q'; it has M, N$"),
        ("mine.py:scale --size M", "^--size takes NAME=VALUE, not 'M'$"),
        ("mine.py:scale --size M=-1", "M must be a whole number"),
        ("mine.py:scale --size M=9999999999999999999", "too large for a tensor"),
        ("mine.py:scale --dtype f64", "unknown dtype 'f64'; the dtypes are bool, "),
        ("mine.py:scale --dtype y=f16", "no tensor 'y'; it has x, out, bias$"),
        ("wavegen.kernels.sparse --dtype metadata=f16", "^metadata must be i32"),
        ("mine.py:scale --without y", "^--without: the kernel has no tensor 'y'"),
        ("mine.py:scale --without x", "^mine.py:12: "),
        ("mine.py:scale --dtype bias=f32 --transpose bias", "bias has fewer than two axes"),
        ("mine.py:scale --set x=1", "no constant or scalar 'x'; it has n, f, flag$"),
        ("mine.py:scale --set flag=Flase", "name 'Flase' is not defined"),
        ("mine.py:scale --set f=(", "cannot evaluate f=\\("),
        ("mine.py:scale --set f=[]", "^f is a compile-time constant, so it must be hashable"),
        ("mine.py:scale --set n=0.5", "^n must be an int, not float$"),
        ("mine.py:scale --grid M=0", "^the tile of M must be a positive int"),
        ("mine.py:scale --loop M=4", "^M cannot be both"),
        ("mine.py:scale --configure speed=11", "^configure has no option speed"),
        ("mine.py:scale --configure grid=1", "give tiles with --grid"),
        ("mine.py:masked --set start=0. --without keep -t sm_80 -s asm --configure waves=64", "^waves=64, but"),
    ],
)
def test_a_mistake_gets_one_line(arguments, expected):
    assert re.search(expected, complaint(f"show {arguments}"))


@pytest.mark.parametrize(
    "source, expected",
    [
        ("\ndef (", "bad.py:2: SyntaxError: invalid syntax"),
        ("import no_such_module", "bad.py:1: ModuleNotFoundError: No module named 'no_such_module'"),
        ("import json\njson.loads('')", "bad.py:2: JSONDecodeError: "),
        ("raise SystemExit(0)", "bad.py:1: it exits as it is loaded"),
        ("raise ValueError('a\\n\\x1b[2J')", "bad.py:1: ValueError: a \\x1b[2J"),
    ],
)
def test_a_file_that_does_not_load_gets_one_line(source, expected, folder):
    (folder / "bad.py").write_text(source)
    assert complaint("show bad.py:k").startswith(expected)


def test_an_error_in_code_generation_has_the_users_line(folder):
    (folder / "mine.py").write_text(KERNELS.replace("wg.write(twise(wg.read(x)), x)", "wg.print(wg.read(x))"))
    assert complaint("show mine.py:misspelt -t sm_80 -s mlir --source").startswith("mine.py:34: wg.print cannot")


def test_a_traceback_can_be_asked_for():
    with pytest.raises(wg.Error) as raised:
        run("show mine.py:misspelt --traceback")
    assert isinstance(raised.value.__cause__, NameError)


@pytest.mark.parametrize("stage", ["expanded", "mlir", "asm"])
def test_a_terminal_gets_the_same_text_in_colour(stage, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    plain, coloured = (output(f"show -t sm_80 -s {stage}", GEMM, terminal=terminal) for terminal in (False, True))
    assert "\x1b" not in plain and len(set(re.findall("\x1b\\[[0-9;]*m", coloured))) > 3
    assert re.sub("\x1b\\[[0-9;]*m", "", coloured) == plain


def test_colour_can_be_switched(monkeypatch):
    assert "\x1b" not in output("show --color never", GEMM, terminal=True)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in output("show", GEMM, terminal=True)
    assert "\x1b" in output("show --color always", GEMM)


@pytest.mark.parametrize(
    "target, stage, op, count, source",
    [
        ("sm_90a", "graph", "kind=max", 1, "wg.max("),
        ("sm_90a", "mlir", "stmatrix", 4, "wg.write("),
        ("sm_90a", "asm", "wgmma.mma_async.sync.aligned.m64n128k16", 8, "wg.read(k)"),
        ("gfx942", "asm", "global_store", None, "wg.write("),
    ],
)
def test_source_stands_above_what_it_became(target, stage, op, count, source):
    command = f"show -t {target} -s {stage} --grid M=64 --loop N=128"
    kept, origins, origin = [], [], None
    for line in output(f"{command} --source", ATTENTION).splitlines(keepends=True):
        if found := re.match(r"\s+(?://|;) (?:attention.py:(\d+): |no line of its own)", line):
            origin = found[1] and int(found[1])
            continue
        kept.append(line)
        origins += [origin] * bool(re.search(op, line))
    assert "".join(kept) == output(command, ATTENTION)
    assert origins == [line_of(source, ATTENTION)] * (count or max(len(origins), 1))


@pytest.mark.sweep
def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "wavegen", "show", "examples.gemm"]
    done = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
