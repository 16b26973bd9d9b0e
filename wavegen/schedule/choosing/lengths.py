"""Lengths in classes, so that new ones rarely compile."""

_SHORT = (16, 64)
_LONG = 256


def length_class(length: int) -> int:
    return next((short for short in _SHORT if length <= short), _LONG)
