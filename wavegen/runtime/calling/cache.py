"""Compiled kernels on disk.

An entry is a format line, a SHA-256 of its key and of the rest, one line of JSON, and the IREE module.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from wavegen.codegen import Binary
from wavegen.ir import DTYPES, Error, Interface, ScalarSlot, Summary, TensorMap, TensorSlot
from wavegen.ir.divided import divisor_of, grouped, undivided
from wavegen.ir.program import Workspace

_FORMAT = b"wavegen kernel 1\n"
_DIGEST_BYTES = 32
_PACKAGE = Path(__file__).parents[2]
_DEFAULT_MIB = 512  # some thousands of kernels
_ABANDONED_SECONDS = 3600  # a draft that is younger may still have its writer

# Patterns for the name of each kind of file in the folder, and for its start.
FILE_KINDS = {
    "kernel": (r"[0-9a-f]{64}\.kernel", rb"wavegen kernel \d+\n"),
    "plan": (r"[0-9a-f]{64}\.plan", rb"wavegen plan \d+\n"),
    "tuning result": (r"[0-9a-f]{64}\.json", rb'\{"format": \d+, "call": ".*", "winner": \{"grid": '),
    "temporary file": (r"wavegen-\w{8}\.draft", b""),
}


def cached(key_parts: Sequence[str], make: Callable[[], tuple[Interface, Binary]]) -> tuple[Interface, Binary]:
    """What `make` gives, or gave to any earlier call with these parts, this compiler and this kind of CPU."""
    return _decode(cached_bytes(key_parts, "kernel", _FORMAT, lambda: _encode(*make())))


def cached_bytes(key_parts: Sequence[str], suffix: str, format_line: bytes, make: Callable[[], bytes]) -> bytes:
    """The same for any kind of entry."""
    key = entry_key(key_parts)
    path = cache_folder() / f"{key.hex()}.{suffix}"
    content = read_whole(path)
    payload = content[len(format_line) + _DIGEST_BYTES :]
    if not content.startswith(format_line + _digest([key, payload])):
        payload = make()
        write_whole(path, format_line + _digest([key, payload]) + payload)
    return payload


def entry_key(parts: Sequence[str]) -> bytes:
    return _digest([compiler_identity(), *(part.encode(errors="surrogatepass") for part in parts)])


def cache_folder() -> Path:
    if chosen := os.environ.get("WAVEGEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default), "wavegen")


def size_limit() -> int:
    """In bytes."""
    setting = os.environ.get("WAVEGEN_CACHE_MIB") or str(_DEFAULT_MIB)
    if not re.fullmatch(r"[0-9]{1,18}", setting):
        raise Error(f"WAVEGEN_CACHE_MIB is {setting!r}; it must be a whole number of MiB, such as {_DEFAULT_MIB}")
    return int(setting) * 2**20


def own_files(kind: str) -> list[Path]:
    """Of any version."""
    return sorted(path for path in cache_folder().glob("*") if _is_own(path, kind))


def _is_own(path: Path, kind: str) -> bool:
    """The folder may be anyone's, so only a plain file counts, whose name and start both match."""
    name, start = FILE_KINDS[kind]
    try:
        if not re.fullmatch(name, path.name) or path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            return bool(re.match(start, file.read(4096)))
    except OSError:
        return False


def read_whole(path: Path) -> bytes:
    """Nothing if there is no such entry. Its time of modification is that of its last use."""
    content = b""
    with suppress(OSError):  # a folder that cannot be written still serves
        content = path.read_bytes()
        os.utime(path)
    return content


def write_whole(path: Path, content: bytes) -> None:
    """Readers see a whole entry or none, as it gets its name last."""
    draft, room = None, size_limit() - len(content)
    if room < 0:
        return
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _shrink(path.parent, room)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix="wavegen-", suffix=".draft", delete=False) as file:
            draft = file.name
            file.write(content)
        os.replace(draft, path)
    except OSError as error:
        advice = "free some space, or set WAVEGEN_CACHE_DIR to a folder that can be written"
        warnings.warn(f"wavegen cannot keep kernels in {path.parent} ({error.strerror}); {advice}", stacklevel=1)
        if draft is not None:
            with suppress(OSError):
                os.unlink(draft)


def _shrink(folder: Path, room: int) -> None:
    """Drops the least recently used files until the rest fit. Other processes may be doing the same."""
    files, names = [], re.compile("|".join(name for name, _ in FILE_KINDS.values()))
    for entry in list(os.scandir(folder)):
        with suppress(OSError):
            if names.fullmatch(entry.name):
                status = entry.stat(follow_symlinks=False)
                if not entry.name.endswith(".draft") or status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    files.append((status.st_mtime_ns, status.st_size, entry.name))
    excess = sum(size for _, size, _ in files) - room
    for _, size, name in sorted(files):
        if excess <= 0:
            return
        excess -= size
        if any(_is_own(folder / name, kind) for kind in FILE_KINDS):
            with suppress(OSError):
                (folder / name).unlink()


def _digest(parts: Iterable[bytes]) -> bytes:
    """Each part is hashed by itself, so no two ways of cutting the same bytes agree."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


@cache
def compiler_identity() -> bytes:
    files = sorted(_PACKAGE.rglob("*.py"))
    source = [part for file in files for part in (file.relative_to(_PACKAGE).as_posix().encode(), file.read_bytes())]
    return _digest([*source, _iree_version(), _cpu_features().encode()])


def _iree_version() -> bytes:
    """Read as files, since importing either package costs more than a hit may."""
    specs = [find_spec(package) for package in ("iree.compiler", "iree.runtime")]
    return b"".join(Path(spec.origin).with_name("version.py").read_bytes() for spec in specs if spec and spec.origin)


def _cpu_features() -> str:
    """CPU kernels use all that the host has, and hosts may share a folder."""
    features = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    try:
        with open("/proc/cpuinfo") as lines:
            return features + next((line for line in lines if re.match(r"(flags|Features)\s*:", line)), "")
    except OSError:
        return features + platform.processor()


def _encode(interface: Interface, binary: Binary) -> bytes:
    fields = {
        **vars(interface),
        "tensors": [
            (slot.name, slot.dtype.name, slot.written, slot.summary and astuple(slot.summary))
            for slot in interface.tensors
        ],
        "scalars": [{**vars(slot), "dtype": slot.dtype.name} for slot in interface.scalars],
        "maps": [astuple(map) for map in interface.maps],
        "workspaces": [
            (space.name, space.dtype.name, [(undivided(dim), divisor_of(dim)) for dim in space.dims])
            for space in interface.workspaces
        ],
    }
    return json.dumps([fields, binary.asm]).encode() + b"\n" + binary.vmfb


def _decode(payload: bytes) -> tuple[Interface, Binary]:
    header, _, vmfb = payload.partition(b"\n")
    fields, asm = json.loads(header)
    fields.update(
        tensors=tuple(
            TensorSlot(name, DTYPES[dtype], written, summary and Summary(summary[0], summary[1], tuple(summary[2])))
            for name, dtype, written, summary in fields["tensors"]
        ),
        scalars=tuple(ScalarSlot(**slot | {"dtype": DTYPES[slot["dtype"]]}) for slot in fields["scalars"]),
        maps=tuple(TensorMap(slot, tuple(axes), tuple(box), swizzle) for slot, axes, box, swizzle in fields["maps"]),
        grid=tuple(map(tuple, fields["grid"])),
        workspaces=tuple(
            Workspace(name, DTYPES[dtype], tuple(grouped(*dim) for dim in dims))
            for name, dtype, dims in fields["workspaces"]
        ),
    )
    return Interface(**fields), Binary(asm, vmfb)
