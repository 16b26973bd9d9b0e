"""Reads the command line, and turns errors into one line."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from wavegen.ir import Error

from .call import add_options, make_call
from .installation import clear_cache, info, version
from .listings import PLAN, REMARKS, STAGES
from .show import printable, show

_EXAMPLES = """examples:
  wavegen show gemm.py:gemm --target sm_90a --stage asm --dtype f16
  wavegen show attention.py --size D=128,E=128 --set causal=True --source
  wavegen show wavegen.kernels.gemm:gemm --grid M=128,N=128 --loop K=32
  wavegen show model.py:attention --stage plan --grad q,k,v --source
  wavegen report attention.py --target sm_90a -o attention.html"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"wavegen: error: {printable(message)}; see {self.prog} --help\n")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        text = options.run(options)
    except Error as error:
        if getattr(options, "traceback", False):
            raise
        print(f"wavegen: error: {_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return _write(text)


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = _Parser("wavegen", description="Look inside kernels. It needs no GPU.", epilog=_EXAMPLES, **style)
    parser.add_argument("--version", action="version", version=f"wavegen {version('wavegen')}")
    parser.set_defaults(run=lambda options: parser.format_help())
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", **style)

    shown, reported = command("show", "print one stage of a kernel"), command("report", "write a page about a kernel")
    shown.add_argument("-s", "--stage", choices=(PLAN, *STAGES, REMARKS), default="graph", help="(default: graph)")
    shown.add_argument("--source", action="store_true", help="put each line of Python above what it became")
    shown.add_argument("--color", choices=("auto", "always", "never"), default="auto", help="(default: on a terminal)")
    shown.set_defaults(run=_show)
    reported.add_argument("-o", "--output", metavar="FILE", help="- for standard output (default: KERNEL.TARGET.html)")
    reported.set_defaults(run=_report)
    for each in (shown, reported):
        add_options(each)
        each.add_argument("--traceback", action="store_true", help="show all of an error")

    command("info", "show versions, devices, targets and the cache").set_defaults(run=lambda options: info())
    cache = command("cache", "manage compiled kernels, plans and tuning results on disk")
    cache.add_argument("action", choices=["clear"], help="remove wavegen's own files, and no others")
    cache.set_defaults(run=lambda options: clear_cache())
    return parser


def _show(options: argparse.Namespace) -> str:
    return show(make_call(options), options.stage, options.source, options.color)


def _report(options: argparse.Namespace) -> str:
    from .report.page import render  # only this command needs Jinja

    call = make_call(options)
    name = re.sub(r"\W+", "_", call.function.__name__)[:64]
    path = Path(options.output or f"{name}.{call.variants[0].target.name}.html")
    if path.suffix == ".py":
        raise Error(f"the report is HTML, and will not overwrite the Python file {path}")
    page = render(call)
    if options.output == "-":
        return page
    try:
        path.write_text(page, encoding="ascii")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    return printable(f"Wrote {path}") + "\n"


def _one_line(error: Error) -> str:
    """An error that the options caused has this package as its location, which would tell the user nothing."""
    location, message = error.location, " ".join(error.message.split())
    if location and not location.file.startswith(os.path.join(os.path.dirname(__file__), "")):
        message = f"{location.file.removeprefix(os.path.join(os.getcwd(), ''))}:{location.line}: {message}"
    return printable(message)


def _write(text: str) -> int:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush again as it exits
        if not isinstance(error, BrokenPipeError):
            print(f"wavegen: error: cannot write the output: {error.strerror}", file=sys.stderr)
            return 1
    return 0
