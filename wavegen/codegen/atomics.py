"""Atomic changes of one element.

Where a GPU has none so narrow, LLVM swaps the aligned word around it. That swap fails and is tried again if any byte of
the word has changed, so it never undoes a write to a neighbour.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from iree.compiler import ir

from .writer import Ssa, Writer

_ADD, _FLOAT_ADD, _RELAXED = "1 : i64", "11 : i64", "2 : i64"  # cases of the LLVM dialect's enums


def add_atomically(writer: Writer, pointer: Ssa, element: Ssa, scope: Mapping[str, Any]) -> None:
    kind = _FLOAT_ADD if isinstance(element.type, ir.FloatType) else _ADD
    writer.value("llvm.atomicrmw", [pointer, element], bin_op=kind, ordering=_RELAXED, **scope)


def update_atomically(
    writer: Writer, pointer: Ssa, size: int, update: Callable[[Ssa], Ssa], scope: Mapping[str, Any]
) -> None:
    """Replaces the integer of `size` bytes by `update` of it, in a loop of compare-and-swap."""
    bits, orderings = f"i{8 * size}", {"success_ordering": _RELAXED, "failure_ordering": _RELAXED}
    first = writer.value("llvm.load", [pointer], bits, ordering=_RELAXED, alignment=f"{size} : i64", **scope)
    attempt, again = writer.op("scf.while", [first], [bits], regions=2).regions
    with writer.inside(attempt, [first.type]) as (old,):
        operands = [pointer, old, update(old)]
        swap = writer.value("llvm.cmpxchg", operands, f"!llvm.struct<({bits}, i1)>", **orderings, **scope)
        seen = writer.value("llvm.extractvalue", [swap], bits, position="array<i64: 0>")
        writer.op("scf.condition", [writer.compare("ne", seen, old), seen])
    with writer.inside(again, [first.type]) as carried:
        writer.op("scf.yield", carried)
