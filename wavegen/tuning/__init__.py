"""`wg.autotune`: the fastest of several schedules, found by timing them on a call's own arguments."""

from .tuned import autotune

__all__ = ["autotune"]
