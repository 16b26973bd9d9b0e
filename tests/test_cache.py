"""The disk cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from machine_graphs import Machine

from wavegen.codegen import Binary, build
from wavegen.ir import Error, Interface, ScalarSlot, TensorMap, TensorSlot, bf16, i32, i64
from wavegen.ir.source import Schedule
from wavegen.runtime.calling import cache
from wavegen.runtime.calling.cache import cached
from wavegen.targets import TARGETS
from wavegen.tuning import store

ENTRY = (
    Interface(
        (TensorSlot("é\n", bf16, True),),
        (ScalarSlot("stride", "é\n", i64, 1),),
        (TensorMap(0, (1, 0), (64, 8), 128),),
        384,
        1024,
        (("M", 128),),
        cluster=2,
        persistent=True,
    ),
    Binary("line\nline", bytes(range(256)) * 1000),
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVEGEN_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def builds(*key):
    """Whether a call under this key has to make its entry."""
    calls = []
    assert cached(key, lambda: calls.append(key) or ENTRY) == ENTRY
    return bool(calls)


def test_an_entry_is_made_once_for_each_key():
    keys = [("ab", "c"), ("a", "bc"), ("abc",), ("abc", ""), ("../\udc80\0",)]
    assert [builds(*key) for key in keys * 2] == [True] * len(keys) + [False] * len(keys)


@pytest.mark.parametrize("changed", ["source", "iree", "cpu"])
def test_another_compiler_or_host_has_other_entries(changed, tmp_path, monkeypatch):
    source = tmp_path / "package" / "passes" / "fold.py"
    source.parent.mkdir(parents=True)
    source.write_text("rule = 1")
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path / "package")
    monkeypatch.setattr(cache, "compiler_identity", cache.compiler_identity.__wrapped__)
    assert builds("key") and not builds("key")
    if changed == "source":
        source.write_text("rule = 2")
    elif changed == "iree":
        assert b"3." in cache._iree_version()
        monkeypatch.setattr(cache, "_iree_version", lambda: b"4.0")
    else:
        monkeypatch.setattr(cache, "_cpu_features", lambda: "sse2")
    assert builds("key")


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:5000] + b"?" + content[5001:],
        lambda content: content.replace(b"384", b"128", 1),
        lambda content: content.replace(b"kernel 1", b"kernel 2", 1),
    ],
)
def test_a_damaged_entry_is_rebuilt(damage, folder):
    builds("key")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert builds("key") and not builds("key")


def test_an_entry_under_the_wrong_name_is_rebuilt(folder):
    builds("first")
    (first,) = folder.iterdir()
    builds("second")
    (second,) = set(folder.iterdir()) - {first}
    first.replace(second)
    assert builds("second")


def test_a_folder_that_cannot_be_made_only_warns(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="WAVEGEN_CACHE_DIR"):
        assert builds("key")


def test_a_refused_write_warns_and_leaves_nothing(folder, monkeypatch):
    def refuse(*paths):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.warns(UserWarning, match="Permission denied"):
        assert builds("key")
    assert not list(folder.iterdir())


def aged(folder):
    """Makes each file an hour older, so that no order depends on the resolution of the file system's clock."""
    for path in folder.iterdir():
        then = path.stat().st_mtime - 3600
        os.utime(path, (then, then))


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setenv("WAVEGEN_CACHE_MIB", "1")  # four entries
    made = ""
    for key in "abcdaeacdbe":
        made += key * builds(key)
        aged(folder)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 2**20
    assert made == "abcdebe"


def test_only_wavegens_own_files_make_room(folder, monkeypatch):
    monkeypatch.setenv("WAVEGEN_CACHE_MIB", "1")
    folder.mkdir()
    others = [folder / "notes.kernel", folder / f"{'a' * 64}.kernel", folder / f"{'a' * 64}.json"]
    abandoned, being_written = folder / "wavegen-aaaaaaaa.draft", folder / "wavegen-bbbbbbbb.draft"
    for path in (*others, abandoned):
        path.write_bytes(bytes(2**20))
    store.save(["key"], "a call", Schedule((), (), ()))
    aged(folder)
    being_written.write_bytes(bytes(2**20))
    assert all(map(builds, "abcde"))
    assert all(path.exists() for path in (*others, being_written)) and not abandoned.exists()
    assert store.load(["key"]) is None and len(cache.own_files("kernel")) == 4


def test_a_limit_of_zero_keeps_nothing_and_a_bad_one_is_refused(folder, monkeypatch):
    monkeypatch.setenv("WAVEGEN_CACHE_MIB", "0")
    assert builds("key") and builds("key")
    monkeypatch.setenv("WAVEGEN_CACHE_MIB", "1G")
    with pytest.raises(Error, match="WAVEGEN_CACHE_MIB is '1G'"):
        builds("key")


def test_the_default_folder_is_the_users(tmp_path, monkeypatch):
    monkeypatch.delenv("WAVEGEN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds("key")
    assert len(list((tmp_path / "wavegen").iterdir())) == 1


def test_threads_that_race_leave_whole_entries(folder):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(builds, [str(call // 8) for call in range(80)]))
    assert len(list(folder.iterdir())) == 10
    assert not any(builds(str(key)) for key in range(10))


def test_a_new_process_runs_a_hit_without_the_compiler():
    m = Machine()
    m.store(m.id("workgroup_id"), m.tensor(i32, True), m.id("workgroup_id"))
    cached(["key"], lambda: (m.program().interface, build(m.program(), TARGETS["cpu"], "iree")))
    script = """if True:
        import sys, torch
        from wavegen.runtime.calling import cache
        from wavegen.runtime.launching import devices
        from wavegen.runtime.launching import loading
        interface, binary = cache.cached(["key"], None)
        out = torch.zeros(3, dtype=torch.int32)
        launcher = loading.load(binary, interface, devices.target_for(out.device), "iree", out.device)
        launcher.prepare([out], [], 3)([out])
        print(out.tolist(), [name for name in sys.modules if name.startswith(("iree.compiler", "ml_dtypes"))])"""
    root = Path(cache.__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[0, 1, 2] []\n", "")
