"""The copies of kernels, of functions and of what they compile to."""

from __future__ import annotations

from typing import Self


class Unchanging:
    """As with a Python function, there is nothing in it to change. So its copy is itself."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __copy__(self) -> Self:
        return self
