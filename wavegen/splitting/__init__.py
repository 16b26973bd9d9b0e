"""Shares a reduction among workgroups, each of which takes a *part* of it, and merges the parts in a fixed order."""

from .folds import Obstacle
from .split import Split, find_split

__all__ = ["Obstacle", "Split", "find_split"]
