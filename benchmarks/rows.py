"""Functions along rows, which memory bounds."""

from __future__ import annotations

import torch

from wavegen.functional import rms_norm, softmax

from .case import Contest, normal

_ROWS, _LENGTH = 16384, 8192
_BYTES_MOVED = 2 * _ROWS * _LENGTH * torch.bfloat16.itemsize


def _plain_rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps=1e-6)


CASES = [
    Contest(
        f"softmax {_ROWS}x{_LENGTH}",
        lambda: [normal(_ROWS, _LENGTH)],
        softmax,
        torch.clone,
        lambda x: x.softmax(-1),
        bytes_moved=_BYTES_MOVED,
    ),
    Contest(
        f"rms_norm {_ROWS}x{_LENGTH}",
        lambda: [normal(_ROWS, _LENGTH), normal(_LENGTH)],
        rms_norm,
        lambda x, _: x.clone(),
        _plain_rms_norm,
        bytes_moved=_BYTES_MOVED,
    ),
]
