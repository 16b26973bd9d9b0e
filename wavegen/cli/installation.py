"""`wavegen info` and `wavegen cache clear`."""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from wavegen.ir import Error
from wavegen.runtime.calling.cache import FILE_KINDS, cache_folder, own_files, size_limit
from wavegen.runtime.launching.devices import multiprocessors, target_for
from wavegen.targets import TARGETS, Target

from .show import printable

_PACKAGES = ("wavegen", "torch", "iree-base-compiler", "iree-base-runtime", "cuda-bindings")


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def info() -> str:
    files = _own_files()
    sections = {
        "Versions": [
            *((package, version(package)) for package in _PACKAGES),
            ("python", platform.python_version()),
            ("ptxas", shutil.which("ptxas") or "not on the PATH; only the report's register counts need it"),
        ],
        "Devices": list(_devices()),
        "Targets": [(name, _limits(target)) for name, target in TARGETS.items()],
        "Cache": [
            ("folder", str(cache_folder())),
            ("limit", f"{size_limit() // 2**20} MiB"),
            *((f"{kind}s", f"{len(paths)} ({_size(paths)})") for kind, paths in files.items()),
        ],
        "Environment": sorted(item for item in os.environ.items() if item[0].startswith("WAVEGEN_")),
    }
    return "\n".join(
        f"{title}\n" + "".join(f"  {printable(name):<19} {printable(text)}\n" for name, text in rows)
        for title, rows in sections.items()
        if rows
    )


def clear_cache() -> str:
    files = _own_files()
    paths = [path for group in files.values() for path in group]
    size, failures = _size(paths), []
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            failures.append(error.strerror)
    if failures:
        raise Error(f"cannot remove {len(failures)} of {len(paths)} files from {cache_folder()}: {failures[0]}")
    counts = ", ".join(f"{len(group)} {kind}{'s' * (len(group) != 1)}" for kind, group in files.items())
    return printable(f"Removed {counts} ({size}) from {cache_folder()}") + "\n"


def _own_files() -> dict[str, list[Path]]:
    """Plans are mentioned only to those who have used a function."""
    return {kind: files for kind in FILE_KINDS if (files := own_files(kind)) or kind != "plan"}


def _size(paths: Sequence[Path]) -> str:
    total = 0
    for path in paths:
        with suppress(OSError):  # another process may have removed it
            total += path.stat().st_size
    return f"{total / 2**20:.1f} MiB" if total >= 2**20 else f"{total / 2**10:.0f} KiB"


def _devices() -> Iterator[tuple[str, str]]:
    cores = multiprocessors(torch.device("cpu"))
    yield "cpu", f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {cores} cores; target cpu"
    if not torch.cuda.is_available():
        yield "cuda", "none found" if torch.version.cuda else "none; this build of torch has no CUDA"
        return
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        try:
            target = f"target {target_for(torch.device('cuda', index)).name}"
        except Error as error:
            target = error.message
        size = f"{card.multi_processor_count} multiprocessors, {card.total_memory / 2**30:.0f} GiB"
        yield f"cuda:{index}", f"{card.name}, {size}; {target}"


def _limits(target: Target) -> str:
    memory = f"{target.shared_bytes // 1024} KiB"
    if target.serial:
        return f"vectors of {target.vector_bytes} bytes, {memory} of scratch"
    copies = "TMA" if target.tma else "cp.async" if target.copy_async else "plain loads"
    return f"{target.lanes} lanes, {memory} of shared memory, {target.atoms[0]}, {copies}"
