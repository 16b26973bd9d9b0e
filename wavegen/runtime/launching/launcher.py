"""Launchers: a binary loaded on a device, ready to run on torch's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

# Launches on tensors, in slot order, with the shapes and strides that it was prepared for. It holds no tensor alive.
Prepared = Callable[[Sequence[torch.Tensor]], None]


class Launcher(Protocol):
    def prepare(self, tensors: Sequence[torch.Tensor], scalars: Sequence[float], workgroups: int) -> Prepared:
        """Do all that depends only on shapes, strides and scalars, which are in slot order."""
