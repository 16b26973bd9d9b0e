"""`WAVEGEN_DUMP=folder`: each stage of each kernel, as files."""

from __future__ import annotations

import hashlib
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

_FILES = {
    "graph": "1-graph.txt",
    "scheduled": "2-scheduled.txt",
    "expanded": "3-expanded.txt",
    "machine": "4-machine.txt",
    "mlir": "5-module.mlir",
    "asm": "6-asm.txt",
    "error": "error.txt",
}


def dump(root: str, kernel: str, target: str, key: list[str], texts: Iterable[tuple[str, str]]) -> None:
    """It raises nothing, so a program does the same with and without it."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", kernel)[:64]
    # Unlike the cache's key, this leaves out the compiler, so that dumps from before and after a change line up.
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:12]
    folder = Path(os.path.expanduser(root), f"{name}.{target}.{digest}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in _FILES.values():
            (folder / file).unlink(missing_ok=True)
        for stage, text in texts:
            (folder / _FILES[stage]).write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        warnings.warn(f"wavegen cannot write to {root}, which WAVEGEN_DUMP names ({error.strerror})", stacklevel=1)
