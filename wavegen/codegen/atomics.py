"""Atomic changes of one element.

Where a GPU has none so narrow, LLVM swaps the aligned word around it. That swap fails and is tried again if any byte of
the word has changed, so it never undoes a write to a neighbour.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .writer import Ssa, Writer

# Cases of the LLVM dialect's enums.
_KINDS = {"add": 1, "max": 7, "min": 8, "umax": 9, "umin": 10, "fadd": 11}
_RELAXED = "2 : i64"


def combine_atomically(writer: Writer, kind: str, pointer: Ssa, element: Ssa, scope: Mapping[str, Any]) -> Ssa:
    """Gives what it found."""
    return writer.value(
        "llvm.atomicrmw", [pointer, element], bin_op=f"{_KINDS[kind]} : i64", ordering=_RELAXED, **scope
    )


def update_atomically(
    writer: Writer, pointer: Ssa, size: int, update: Callable[[Ssa], Ssa], scope: Mapping[str, Any], rarely: bool
) -> Ssa:
    """Replaces the integer of `size` bytes by `update` of it, in a loop of compare-and-swap, and gives what it found.

    Where it `rarely` changes, as a maximum does, an update that changes nothing is only a load.
    """
    bits, orderings = f"i{8 * size}", {"success_ordering": _RELAXED, "failure_ordering": _RELAXED}

    def swapped(old: Ssa, new: Ssa) -> Ssa:
        swap = writer.value("llvm.cmpxchg", [pointer, old, new], f"!llvm.struct<({bits}, i1)>", **orderings, **scope)
        return writer.value("llvm.extractvalue", [swap], bits, position="array<i64: 0>")

    def swapped_if_changed(old: Ssa, new: Ssa) -> Ssa:
        branch = writer.op("scf.if", [writer.compare("ne", old, new)], [bits], regions=2)
        with writer.inside(branch.regions[0]):
            writer.op("scf.yield", [swapped(old, new)])
        with writer.inside(branch.regions[1]):
            writer.op("scf.yield", [old])
        return branch.result

    first = writer.value("llvm.load", [pointer], bits, ordering=_RELAXED, alignment=f"{size} : i64", **scope)
    loop = writer.op("scf.while", [first], [bits], regions=2)
    with writer.inside(loop.regions[0], [first.type]) as (old,):
        seen = (swapped_if_changed if rarely else swapped)(old, update(old))
        writer.op("scf.condition", [writer.compare("ne", seen, old), seen])
    with writer.inside(loop.regions[1], [first.type]) as carried:
        writer.op("scf.yield", carried)
    return loop.result
