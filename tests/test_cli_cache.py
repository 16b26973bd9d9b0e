"""`wavegen info` and `wavegen cache clear`."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from command import ROOT, complaint, output

from wavegen.cli import installation
from wavegen.codegen import Binary
from wavegen.ir import Error, Interface
from wavegen.ir.source import Schedule
from wavegen.runtime.calling.cache import cached, write_whole
from wavegen.targets import TARGETS
from wavegen.tuning import store

HASH = "0123456789abcdef" * 4


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVEGEN_CACHE_DIR", str(tmp_path / "a [cache]*"))
    return tmp_path / "a [cache]*"


def fill(folder):
    """Two kernels, a tuning result, and what a process that died while writing leaves."""
    for key in "ab":
        cached([key], lambda: (Interface((), (), (), 1, 0, ()), Binary("", b"")))
    store.save(["key"], 'a "title"\n', Schedule(grid=(("M", 1),)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: None)
        write_whole(folder / "never", b"half")


def test_clear_removes_only_its_own(folder, tmp_path):
    fill(folder)
    kernel = next(folder.glob("*.kernel")).read_bytes()
    (folder / "sub").mkdir()
    (folder / f"{'d' * 64}.kernel").mkdir()
    others = {
        folder / "notes.txt": b"mine",
        folder / "settings.json": b'{"format": 1}',
        folder / "letter.draft": b"Dear",
        folder / "saved.kernel": kernel,
        folder / "sub" / f"{HASH}.kernel": kernel,
        tmp_path / "outside": kernel,
        folder / f"{HASH}.kernel": b"another program's",
        folder / f"{HASH}.json": b'{"format": 1, "call": "mine"}',
    }
    for path, content in others.items():
        path.write_bytes(content)
    (folder / f"{'e' * 64}.kernel").symlink_to(tmp_path / "outside")
    (folder / f"{'f' * 64}.kernel").write_bytes(b"wavegen kernel 99\nof a later version")
    before = set(tmp_path.rglob("*"))

    assert output("cache clear").startswith("Removed 3 kernels, 1 tuning result, 1 temporary file (")
    assert len(before - set(tmp_path.rglob("*"))) == 5
    assert all(path.read_bytes() == content for path, content in others.items())
    assert (folder / f"{'e' * 64}.kernel").is_symlink() and (folder / f"{'d' * 64}.kernel").is_dir()


def test_a_missing_folder_is_an_empty_cache(folder):
    assert output("cache clear").startswith("Removed 0 kernels") and not folder.exists()
    folder.write_text("a file is in the way")
    assert output("cache clear").startswith("Removed 0 kernels") and folder.is_file()


def test_a_file_that_stays_is_reported(folder, monkeypatch):
    def refuse(path, missing_ok):
        raise PermissionError(13, "Permission denied")

    fill(folder)
    monkeypatch.setattr(Path, "unlink", refuse)
    assert complaint("cache clear") == f"cannot remove 4 of 4 files from {folder}: Permission denied"


def test_cache_alone_clears_nothing(folder):
    fill(folder)
    assert "required" in complaint("cache") and len(list(folder.iterdir())) == 4


def rows():
    return dict(re.findall(r"^  (\S+(?: \w+)?) +(.*)", output("info"), re.MULTILINE))


def test_info(folder):
    fill(folder)
    found = rows()
    assert found["torch"].startswith(torch.__version__.partition("+")[0]) and found["iree-base-compiler"][:2] == "3."
    assert found["folder"] == found["WAVEGEN_CACHE_DIR"] == str(folder)
    assert [found[kind][:3] for kind in ("kernels", "tuning results", "temporary files")] == ["2 (", "1 (", "1 ("]
    assert set(TARGETS) <= set(found) and found["sm_90a"] == "32 lanes, 227 KiB of shared memory, wgmma, TMA"


def test_info_lists_cards_that_it_cannot_use(monkeypatch):
    def target_for(device):
        if device.index:
            raise Error("it is too old")
        return TARGETS["sm_90a"]

    card = SimpleNamespace(name="Card", multi_processor_count=132, total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(installation, "target_for", target_for)
    found = rows()
    assert found["cuda:0"] == "Card, 132 multiprocessors, 80 GiB; target sm_90a"
    assert found["cuda:1"].endswith("; it is too old")


@pytest.mark.gpu
def test_info_names_the_gpu():
    assert re.fullmatch(rf"{re.escape(torch.cuda.get_device_name(0))}, .*; target sm_\w+", rows()["cuda:0"])


def test_every_variable_is_in_the_manual():
    used = {name for file in (ROOT / "wavegen").rglob("*.py") for name in re.findall(r"WAVEGEN_\w+", file.read_text())}
    assert used == set(re.findall(r"^\| `(WAVEGEN_\w+)`", (ROOT / "docs" / "debugging.md").read_text(), re.MULTILINE))


def test_no_command_gives_the_help():
    assert re.search("show.*report.*info.*cache", output(""), re.DOTALL)
