"""Runs the `wavegen` command in this process."""

import contextlib
import io
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from wavegen.cli.main import main

ROOT = Path(__file__).resolve().parent.parent
GEMM, ATTENTION = ROOT / "examples" / "gemm.py", ROOT / "examples" / "attention.py"


def run(command, *paths, terminal=False):
    """`paths` follow the words of `command`, unsplit."""
    out, err = io.StringIO(), io.StringIO()
    out.isatty = lambda: terminal
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), mock.patch.object(sys, "path", sys.path[:]):
        try:
            status = main([*shlex.split(command), *map(str, paths)])
        except SystemExit as exit:
            status = exit.code
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def output(command, *paths, **options):
    done = run(command, *paths, **options)
    assert (done.status, done.err) == (0, "")
    return done.out


def complaint(command, *paths):
    done = run(command, *paths)
    assert done.status in (1, 2) and not done.out
    assert done.err.startswith("wavegen: error: ") and done.err.count("\n") == 1, done.err
    return done.err.removeprefix("wavegen: error: ").strip()


def line_of(text, file):
    (number,) = (number for number, line in enumerate(file.read_text().splitlines(), 1) if text in line)
    return number
