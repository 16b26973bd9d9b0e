"""Named dimensions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy

from wavegen.ops.context import dim_name, refuse


def dims(names: str) -> tuple[sympy.Symbol, ...]:
    """`M, N = wg.dims("M N")`. Equal names are equal dims."""
    words = names.replace(",", " ").split() if isinstance(names, str) else []
    if not words or not all(word.isidentifier() for word in words) or len(set(words)) < len(words):
        raise refuse(f'wg.dims takes distinct Python identifiers in one string, such as "M N", not {names!r}')
    return tuple(sympy.Symbol(word, integer=True, nonnegative=True) for word in words)


@dataclass(frozen=True)
class Size:
    """`rows: wg.Size[M]` annotates an int argument that gives a dim its size."""

    _dim: str

    def __class_getitem__(cls, dim: Any) -> Size:
        return cls(dim_name(dim))
