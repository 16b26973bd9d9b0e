"""Finds the kernel that `file.py:name` or `module:name` stands for."""

from __future__ import annotations

import difflib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import wavegen
from wavegen.functions.function import Function
from wavegen.ir import Error, Location
from wavegen.language.kernel import Kernel

_PACKAGE = os.path.join(os.path.dirname(wavegen.__file__), "")


def find_kernel(spec: str) -> tuple[Kernel | Callable[..., Any], ModuleType]:
    """A kernel, a `wg.function`, or a plain one that needs tiles; and its module. A lone one needs no name."""
    place, colon, name = spec.rpartition(":")
    if not colon or os.path.isfile(spec):
        place, name = spec, ""
    module = _load(place)
    kernels = {key: value for key, value in vars(module).items() if _is_kernel(value, key)}
    if not name and len(kernels) == 1:
        return kernels.popitem()[1], module
    found = vars(module).get(name)
    if isinstance(found, Kernel | Function) or inspect.isfunction(found):
        return found, module
    if name in vars(module):
        raise Error(f"{name} in {place} is not a kernel, but of the type {type(found).__name__}")
    if not kernels:
        raise Error(f"{place} has no kernel at its top level")
    if not name:
        raise Error(f"{place} has the kernels {', '.join(kernels)}; name one, as in {place}:{next(iter(kernels))}")
    close = difflib.get_close_matches(name, kernels, n=1)
    advice = f"did you mean {close[0]}?" if close else f"it has {', '.join(kernels)}"
    raise Error(f"{place} has no kernel {name}; {advice}")


@contextmanager
def users_code() -> Iterator[None]:
    """What is raised in here is the user's mistake, and what is printed stays out of the command's output."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Error:
        raise
    except SyntaxError as error:
        location = Location(error.filename, error.lineno) if error.filename and error.lineno else None
        raise Error(f"SyntaxError: {error.msg}", location) from error
    except SystemExit as error:
        message = 'it exits as it is loaded; put its script under `if __name__ == "__main__":`'
        raise Error(message, _users_line(error)) from error
    except Exception as error:
        raise Error(f"{type(error).__name__}: {error}", _users_line(error)) from error


def _users_line(error: BaseException) -> Location | None:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.lineno]
    frames = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<"))]
    own = [frame for frame in frames if not frame.filename.startswith((sys.prefix + "/lib", sys.base_prefix + "/lib"))]
    return Location(own[-1].filename, own[-1].lineno or 0) if own else None


def _is_kernel(value: object, name: str) -> bool:
    if isinstance(value, Kernel | Function):
        return True
    if not inspect.isfunction(value) or name.startswith("_"):
        return False
    annotations = list(map(str, value.__annotations__.values()))
    return any("Memory[" in annotation or "MemoryType(" in annotation for annotation in annotations)


def _load(place: str) -> ModuleType:
    _make_importable(Path.cwd())  # as `python -m` does
    if place.endswith(".py") or not all(part.isidentifier() for part in place.split(".")):
        return _run_file(place)
    with users_code():
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
            raise Error(f"there is no module {place}; a file's name ends in .py") from None


def _run_file(place: str) -> ModuleType:
    """Under a name of its own, so that its script does not run and no module is shadowed."""
    path = Path(os.path.abspath(place))
    try:
        source = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {place or 'a file with no name'}: {error.strerror}") from None
    root, packages = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    if not str(path).startswith(_PACKAGE):
        _make_importable(root)
        _make_importable(path.parent)  # as for a script
    module = ModuleType(".".join([*packages, "__wavegen_file__"]))
    module.__file__, module.__package__ = str(path), ".".join(packages)
    sys.modules[module.__name__] = module
    with users_code():
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
