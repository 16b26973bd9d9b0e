"""Tiles to fragments, along parallel and reduction dims, in one forward walk and with no branch on the target."""

from .walk import expand

__all__ = ["expand"]
