"""`wavegen show`: one stage of a kernel."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Iterator

from pygments import highlight
from pygments.formatters import TerminalFormatter
from pygments.token import Comment, Keyword, Name, Number, String, Token

from wavegen.ir import Location
from wavegen.runtime.calling.variant import Variant

from .lexer import StageLexer
from .listings import REMARKS, Listing, listing, stage_text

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


def show(variant: Variant, stage: str, with_source: bool, color: str) -> str:
    if stage == REMARKS:
        return "".join(f"{printable(line)}\n" for line in _remarks(variant, with_source))
    if with_source:
        comment = {"cpu": "#", "rocm": ";"}.get(variant.target.backend, "//") if stage == "asm" else "//"
        text = "".join(f"{line}\n" for line in _interleaved(listing(variant, stage), comment))
    else:
        text = stage_text(variant, stage)
    on_terminal = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if color == "always" or (color == "auto" and on_terminal):
        return highlight(text, StageLexer(stripnl=False), TerminalFormatter(colorscheme=_SCHEME))
    return text


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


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
