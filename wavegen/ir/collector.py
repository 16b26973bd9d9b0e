"""Keeps Python's cycle collector out of work that makes graphs by the thousand nodes."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Every few compilations, it would otherwise walk the whole heap, torch's included, and find next to nothing.

    Where threads overlap here, the one that paused it lets it go on, so it is never left off.
    """
    was_running = gc.isenabled()
    if was_running:
        gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()
