"""`WAVEGEN_DUMP`."""

import pytest
import torch

import wavegen as wg
from wavegen import pipeline
from wavegen.codegen import toolchain
from wavegen.ir import CompilerError
from wavegen.runtime.calling import variant

(M,) = wg.dims("M")
FILES = ["1-graph.txt", "2-scheduled.txt", "3-expanded.txt", "4-machine.txt", "5-module.mlir", "6-asm.txt"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVEGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("WAVEGEN_DUMP", str(tmp_path / "dumps" / "here"))
    return tmp_path / "dumps" / "here"


def doubling(name="double", shown=False):
    """A new kernel, with nothing remembered in memory."""

    def body(x: wg.Memory[M]):
        if shown:
            wg.print(wg.read(x))
        wg.write(wg.read(x) * 2, x)

    body.__name__ = name
    return wg.kernel(body, grid={M: 32})


def doubles(kernel):
    x = torch.ones(3)
    kernel(x)
    return x.tolist() == [2, 2, 2]


def dumped(root):
    (folder,) = root.iterdir()
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(folder.iterdir())}


def fail(*args, **keywords):
    raise CompilerError("it broke")


def test_a_call_writes_every_stage_even_on_a_cache_hit(root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("WAVEGEN_DUMP")
        assert doubles(doubling()) and not root.exists()
    monkeypatch.setattr(variant.Variant, "_build", fail)
    assert doubles(kernel := doubling())
    files, stages = dumped(root), kernel.compile(torch.ones(3))
    assert list(files) == FILES and "store" in files.pop("4-machine.txt")
    assert list(files.values()) == [stages.graph, stages.scheduled, stages.expanded, stages.mlir, stages.asm]


@pytest.mark.parametrize(
    "module, step, written",
    [
        (pipeline, "make_explicit", 1),
        (pipeline, "expand", 2),
        (pipeline, "lower_to_machine", 3),
        (toolchain, "emitted", 4),
        (toolchain, "iree_compile", 5),
    ],
)
def test_a_failure_leaves_what_exists(module, step, written, root, monkeypatch):
    monkeypatch.setattr(module, step, fail)
    with pytest.raises(CompilerError, match="it broke"):
        doubles(doubling())
    files = dumped(root)
    assert list(files) == [*FILES[:written], "error.txt"] and "it broke" in files["error.txt"]


def test_a_later_success_replaces_the_error(root, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(CompilerError):
        patch.setattr(pipeline, "expand", fail)
        doubles(doubling())
    assert doubles(doubling()) and list(dumped(root)) == FILES


def test_a_stage_that_no_one_needs_may_fail(root, capsys):
    with wg.simulate("sm_80"):
        assert doubles(doubling(shown=True))
    assert list(dumped(root)) == [*FILES[:4], "error.txt"]


def test_each_variant_has_a_folder_inside_whatever_its_name(root):
    kernel = doubling("../../up\0/é")
    for dtype in (torch.float32, torch.float16):
        kernel.compile(torch.ones(3, dtype=dtype), target="sm_80")
    assert [folder.name.rpartition(".")[0] for folder in root.iterdir()] == ["_up_.sm_80"] * 2
    assert list(root.parent.iterdir()) == [root]


def test_a_folder_that_cannot_be_made_only_warns(root):
    root.parent.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="WAVEGEN_DUMP"):
        assert doubles(doubling())
