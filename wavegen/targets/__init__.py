"""Targets as data: limits, matrix atoms and instruction records."""

from .atoms import Atom
from .target import TARGETS, Target, find_target

__all__ = ["TARGETS", "Atom", "Target", "find_target"]
