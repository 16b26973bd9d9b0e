"""Colours for the compiler's texts. Pygments knows neither the graphs nor MLIR, and all of them are much alike."""

from __future__ import annotations

from pygments.lexer import RegexLexer, bygroups
from pygments.token import Comment, Keyword, Name, Number, String, Text


class StageLexer(RegexLexer):
    """For graphs, MLIR, PTX, and the assembly of AMD GPUs and of CPUs."""

    tokens = {
        "root": [
            (r"(//|(?<!\S)[#;](?!\S)|^[ \t]*;).*", Comment),
            (r"^[\w.$^]+:", Name.Label),
            (r"^([ \t]*)(\.[\w.]+)", bygroups(Text, Keyword.Pseudo)),
            (r"^([ \t]*)([a-z][\w.]*(?:::[\w.]+)*)", bygroups(Text, Keyword)),
            (r"(?<== )[a-z][\w.]*(?=\s|$)(?!.*\bat \d)|(?<=\} )else", Keyword),
            (r"(@!?%\w+)([ \t]+)([a-z][\w.:]*)", bygroups(Name.Variable, Text, Keyword)),
            (r'"(\\.|[^"\\\n])*"', String),
            (r"%[\w.#]+|\b[vsa](\d+\b|\[\d+:\d+\])", Name.Variable),
            (r"!llvm\.struct<\([\w, ]*\)>|(vector|memref)<[^<>\n]*>|![\w.]+", Keyword.Type),
            (r"\b(\d+x)?(bf16|f[48]e\dm\d|[ifu]\d+|bool)\b", Keyword.Type),
            (r"\b\w+(?==)", Name.Attribute),
            (r"-?\b(0[xfd][0-9A-Fa-f]+|\d+(\.\d+)?([eE][-+]?\d+)?|inf)\b", Number),
            (r"[\w.$]+|\n|[^\n]", Text),
        ]
    }
