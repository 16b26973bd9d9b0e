"""Of the threads that hold copies of the same elements, the *original* has 0 in every digit that its layout ignores."""

from __future__ import annotations

from wavegen.ir import Value, i32
from wavegen.ir.builder import Builder

from .layout import Layout, Owner


def original_id(builder: Builder, layout: Layout, owner: Owner) -> Value:
    """The id of the lane, or the wave, that holds the originals of this thread's elements."""
    told = builder.constant(0)
    for digit in (digit for digits in layout.digits for digit in digits if digit.owner == owner):
        own = builder.emit(owner, [], builder.scalar_type(i32))
        told = builder.mad(builder.digit(own, digit.stride, digit.size), digit.stride, told)
    return told
