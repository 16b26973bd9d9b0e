"""How `wavegen.turbine` meets the kernels that a module calls."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from torch.compiler import is_dynamo_compiling

from wavegen.ir import Error

# While it is set, a kernel hands itself, its arguments and its keywords to it, and launches nothing.
EXPORTER: ContextVar[Callable[..., None] | None] = ContextVar("exporter", default=None)


def check_not_exporting(what: str, reason: str) -> None:
    if not is_dynamo_compiling() and EXPORTER.get():
        raise Error(f"{what} cannot be exported to IREE, since {reason}")
