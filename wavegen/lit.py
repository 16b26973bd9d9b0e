"""Sets up lit, so that tests can hold the stages of a kernel to FileCheck patterns. It needs the `lit` extra."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import Any

__all__ = ["configure"]

_TOOLS = ("wavegen", "filecheck")


def configure(config: Any, file: str, *, build: str | os.PathLike[str] = "Output") -> None:
    """In a `lit.cfg.py`, call `configure(config, __file__)`. Every other `.py` file in and below its folder is a test.

    `RUN:` lines may use `%wavegen`, `%filecheck` and `%python`. What the tests write, compiled kernels included, goes
    to `build`, which is relative to that folder.
    """
    from lit.formats import ShTest

    folder = Path(file).resolve().parent
    config.name = folder.name
    config.test_format = ShTest()
    config.suffixes = [".py"]
    config.excludes = ["lit.cfg.py", "__init__.py"]
    config.test_source_root = str(folder)
    config.test_exec_root = os.path.normpath(folder / build)
    config.environment["WAVEGEN_CACHE_DIR"] = os.path.join(config.test_exec_root, "kernels")
    if paths := os.environ.get("PYTHONPATH"):  # lit drops it, and runs each test in another folder
        config.environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))

    # All come from the Python that runs lit, whatever the path holds.
    python = shlex.quote(sys.executable)
    config.substitutions += [("%python", python), *((f"%{name}", f"{python} -m {name}") for name in _TOOLS)]
