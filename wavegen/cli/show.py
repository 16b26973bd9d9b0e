"""`wavegen show`: one stage of a kernel, or of each that is derived from a function."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Iterator

from pygments import highlight
from pygments.formatters import TerminalFormatter
from pygments.token import Comment, Keyword, Name, Number, String, Token

from wavegen.ir import Error, Location
from wavegen.runtime.calling.variant import Variant

from .call import Call
from .lexer import StageLexer
from .listings import PLAN, REMARKS, Listing, formula_listing, listing, plan_listings, stage_text

_COLOURS = {
    Token: "",
    Comment: "brightblack",
    Keyword: "magenta",
    Keyword.Pseudo: "brightblack",
    Keyword.Type: "cyan",
    Name.Variable: "brightblue",
    Name.Label: "*blue*",
    Name.Attribute: "brightblack",
    Number: "yellow",
    String: "green",
}
_SCHEME = {token: (colour, colour) for token, colour in _COLOURS.items()}  # for light and for dark terminals


def show(call: Call, stage: str, with_source: bool, color: str) -> str:
    if stage == REMARKS:
        return "".join(f"{printable(line)}\n" for each in call.variants for line in _remarks(each, with_source))
    if stage == PLAN:
        text = _plan(call, with_source)
    else:
        text = "\n".join(_stage(each, stage, with_source, len(call.variants) > 1) for each in call.variants)
    on_terminal = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if color == "always" or (color == "auto" and on_terminal):
        return highlight(text, StageLexer(stripnl=False), TerminalFormatter(colorscheme=_SCHEME))
    return text


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _stage(variant: Variant, stage: str, with_source: bool, with_name: bool) -> str:
    comment = {"cpu": "#", "rocm": ";"}.get(variant.target.backend, "//") if stage == "asm" else "//"
    heading = f"{comment} {printable(variant.traced.graph.name)}\n" if with_name else ""
    return heading + (_text(listing(variant, stage), comment) if with_source else stage_text(variant, stage))


def _plan(call: Call, with_source: bool) -> str:
    if not call.planned:
        raise Error(f"only a wg.function has a plan, and {call.function.__name__} is a kernel; try --stage graph")
    listings = [formula_listing(call.planned), *plan_listings(call.planned, call.variants)]
    return "\n".join(_text([(line, at if with_source else None) for line, at in lines], "//") for lines in listings)


def _text(lines: Listing, comment: str) -> str:
    return "".join(f"{line}\n" for line in _interleaved(lines, comment))


def _remarks(variant: Variant, with_source: bool) -> Iterator[str]:
    for remark in variant.stages().remarks:
        yield str(remark)
        if with_source and remark.location:
            yield f"    {_source(remark.location)}"


def _interleaved(lines: Listing, comment: str) -> Iterator[str]:
    last = None
    for text, origin in lines:
        if origin != last and (op := re.match(r"(\s+)(?!yield)[a-z%@]", text)):
            yield f"{op[1]}{comment} {_quoted(origin) if origin else 'no line of its own'}"
            last = origin
        yield text


def _source(origin: Location) -> str:
    return linecache.getline(origin.file, origin.line).strip()


def _quoted(origin: Location) -> str:
    return printable(f"{os.path.basename(origin.file)}:{origin.line}: {_source(origin)}")
