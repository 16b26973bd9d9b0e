"""Dims are names, and `K/4` names the groups of `K`."""

from typing import NamedTuple


def undivided(dim):
    return dim.partition("/")[0]


def is_divided(dim):
    return "/" in dim


def divisor_of(dim):
    return int(dim.partition("/")[2] or 1)


def relative(dim, dims):
    """The one among these that is the same dim, divided or not."""
    return next((other for other in dims if undivided(other) == undivided(dim)), None)


class Sizes(dict):
    def __missing__(self, dim):
        return -(-dict(self)[undivided(dim)] // divisor_of(dim))


class Dim(str):
    """Of the eager evaluation. It knows its size, so that a coarser value can be repeated along it."""

    def __new__(cls, name, sizes):
        dim = super().__new__(cls, name)
        dim.sizes = sizes
        return dim

    def __truediv__(self, divisor):
        return Dim(f"{self}/{divisor}", self.sizes)

    def __mod__(self, length):
        return Within(self, length)


class Within(NamedTuple):
    dim: Dim
    length: int
