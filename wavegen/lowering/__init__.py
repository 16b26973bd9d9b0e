"""Fragments to machine ops, by each target's rules; and the layout and hazards of shared memory."""

from .walk import lower_to_machine

__all__ = ["lower_to_machine"]
