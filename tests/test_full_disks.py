"""Where wavegen cannot write, it carries on or says so."""

import resource
import tempfile
from contextlib import contextmanager

import pytest
import torch

import wavegen as wg
from wavegen.cli.report.registers import count_registers
from wavegen.targets import TARGETS

(N,) = wg.dims("N")


@pytest.fixture
def double(tmp_path, monkeypatch):
    """A kernel that is in no cache, and a temporary folder of its own."""
    monkeypatch.setenv("WAVEGEN_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    @wg.kernel(grid={N: 8})
    def double(x: wg.Memory[N]):
        wg.write(wg.read(x) * 2, x)

    return double


@contextmanager
def no_room():
    """Each file is cut off after a few bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_temporary_folder_that_has_vanished_is_made_again(double, tmp_path):
    double(x := torch.ones(9))
    assert x.tolist() == [2] * 9
    (tmp_path / "temporary").rmdir()
    double.compile(x).save(tmp_path / "double.vmfb")
    wg.load(tmp_path / "double.vmfb")(x)
    assert x.tolist() == [4] * 9 and not list((tmp_path / "temporary").iterdir())


def test_a_temporary_folder_that_cannot_be_made_is_named(double, tmp_path):
    (tmp_path / "temporary").write_text("a file is in the way")
    with pytest.raises(wg.Error, match=r"cannot write temporary files in .*temporary: File exists.*TMPDIR"):
        double(torch.ones(9))


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_a_full_disk_is_named_and_leaves_no_part_of_a_kernel(double, tmp_path, target):
    compiled = double.compile(torch.ones(9), target=target)
    assert compiled.mlir  # so that no import is left to write its bytecode
    with pytest.raises(wg.Error, match="cannot write temporary files .*free some space"), no_room():
        _ = compiled.asm
    assert not list(tmp_path.glob("*/*"))
    assert "ret" in compiled.asm


def test_a_report_on_a_full_disk_says_so(double, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    with pytest.raises(wg.Error, match="cannot write temporary files"), no_room():
        count_registers(" " * 1000, TARGETS["sm_80"])


def test_saving_into_a_working_folder_that_has_vanished_is_refused(double, tmp_path, monkeypatch):
    compiled = double.compile(torch.ones(9))
    monkeypatch.setattr("wavegen.runtime.saving.specialising.compile_standalone", lambda *_: b"")
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    with pytest.raises(wg.Error, match="cannot write double.vmfb: No such file"):
        compiled.save("double.vmfb")
