"""Raises for a wrong length, offset or page on the CPU, where the host can read those without waiting for a device."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

import wavegen as wg
from wavegen.runtime.calling.tape import inspected
from wavegen.runtime.torch_link.eager import has_elements
from wavegen.simulator import active_simulation

Tensor = torch.Tensor


def check_on_cpu(check: Callable[..., None], first: Tensor, *others: Tensor | None) -> None:
    """A simulated GPU gives NaN instead, as a real one does. So does an exported program."""
    if first.is_cpu and has_elements(first) and not active_simulation():
        inspected(check, first, *others)


def check_offsets(name: str, rows: int | None, offsets: Tensor) -> None:
    values = offsets.tolist()
    for place, value in enumerate(values if rows is not None else ()):
        if not 0 <= value <= rows:
            raise wg.Error(f"{name}[{place}] is {value}, but must be from 0 to the {rows} rows of its tensor")
    for place, (before, value) in enumerate(pairwise(values), 1):
        if value < before:
            raise wg.Error(f"{name}[{place}] is {value}, below the {before} before it; offsets must not descend")


def check_within(name: str, values: Tensor, most: Any, limit: str, used: Any = True) -> None:
    """`limit` says what `most` is. Only the `used` values count."""
    wrong = ((values < 0) | (values > most)) & used
    if wrong.any():
        place = wrong.nonzero()[0].tolist()
        bound = int(torch.as_tensor(most).expand(values.shape)[tuple(place)])
        raise wg.Error(f"{name}{place} is {int(values[tuple(place)])}, but must be from 0 to {bound}, {limit}")
