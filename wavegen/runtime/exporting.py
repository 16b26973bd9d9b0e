"""How `wavegen.turbine` meets the kernels that a module calls."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

# While it is set, a kernel hands itself, its arguments and its keywords to it, and launches nothing.
EXPORTER: ContextVar[Callable[..., None] | None] = ContextVar("exporter", default=None)
