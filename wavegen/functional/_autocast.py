"""The casts of the library's ops under `torch.autocast`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ._common import FLOATS


class Autocast(NamedTuple):
    """Names an op's arguments."""

    operands: tuple[str, ...]  # of a product, which get autocast's dtype
    biases: tuple[str, ...] = ()  # which may be in that dtype or in f32, which holds every value of the other
    unless: str | None = None  # if this one is given, nothing is cast

    def applied(self, names: Sequence[str], args: Sequence[Any]) -> Sequence[Any]:
        if not autocast_device(args[0]) or (self.unless and args[names.index(self.unless)] is not None):
            return args
        cast = list(args)
        for place, (name, x) in enumerate(zip(names, args)):
            if name in (*self.operands, *self.biases) and isinstance(x, torch.Tensor) and autocast_dtype(x) != x.dtype:
                cast[place] = x.to(autocast_dtype(x) if name in self.operands else torch.float32)
        return cast


def autocast_device(x: object) -> str | None:
    """The type of this tensor's device, if autocast is on there."""
    device = "cuda" if getattr(x, "is_cuda", False) else "cpu"
    return device if torch.is_autocast_enabled(device) else None


def autocast_dtype(x: torch.Tensor) -> torch.dtype:
    """The one that it has as an operand."""
    device = autocast_device(x)
    return torch.get_autocast_dtype(device) if device and x.dtype in FLOATS and not x.is_meta else x.dtype
