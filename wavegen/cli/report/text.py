"""Code as rows of coloured HTML."""

from __future__ import annotations

import ast
import itertools
import linecache
from collections.abc import Collection, Iterable

from markupsafe import Markup, escape
from pygments.lexer import Lexer
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

_CLASSES = (
    (Comment, "c"),
    (String, "s"),
    (Number, "n"),
    (Keyword.Type, "t"),
    (Keyword.Pseudo, "c"),
    (Keyword, "k"),
    (Operator.Word, "k"),
    (Name.Variable, "v"),
    (Name.Attribute, "c"),
    (Name.Label, "f"),
    (Name.Function, "f"),
    (Name.Decorator, "f"),
)


def coloured(lines: Iterable[str], lexer: Lexer) -> list[Markup]:
    """One row for each line."""
    classes: dict[object, str] = {}

    def class_of(piece: tuple[int, object, str]) -> str:
        if piece[1] not in classes:
            classes[piece[1]] = next((name for family, name in _CLASSES if piece[1] in family), "")
        return classes[piece[1]]

    rows = [""]
    for name, run in itertools.groupby(lexer.get_tokens_unprocessed("".join(f"{line}\n" for line in lines)), class_of):
        for place, part in enumerate("".join(text for _, _, text in run).split("\n")):
            rows += [""] * (place > 0)
            rows[-1] += f'<span class="{name}">{escape(part)}</span>' if name and part else str(escape(part))
    return list(map(Markup, rows[:-1]))


def excerpt(file: str, used: Collection[int]) -> list[tuple[int, Markup]]:
    """The numbered rows of each outermost function that holds a line in use."""
    lines = [line.rstrip("\r\n") for line in linecache.getlines(file)]
    shown = set(used)
    try:
        functions = [node for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.FunctionDef)]
    except (SyntaxError, ValueError):
        functions = []
    for function in functions:
        first = function.decorator_list[0].lineno if function.decorator_list else function.lineno
        span = range(first, (function.end_lineno or first) + 1)
        shown.update(span if any(line in span for line in used) else ())
    rows = dict(enumerate(coloured(lines, PythonLexer()), 1))
    return [(number, rows.get(number, Markup('<span class="c">(no source)</span>'))) for number in sorted(shown)]
