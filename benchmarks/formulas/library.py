"""The library's `softmax`, `rms_norm` and `matmul` as formulas, each against its hand-written kernels."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

import wavegen as wg
from wavegen import functional

from ..case import Function
from ..everyday.case import randn
from ..timing import race_on_device
from .case import Formula, Row, Setup

M, N, K = wg.dims("M N K")
_EPS = 1e-6


@wg.function
def softmax(x: wg.Memory[M, N]) -> wg.Memory[M, N]:
    return wg.softmax(wg.read(x), dim=N).to(x.dtype)


@wg.function
def rms_norm(x: wg.Memory[M, N], weight: wg.Memory[N]) -> wg.Memory[M, N]:
    rows = wg.read(x).to(wg.f32)
    return (rows * wg.rsqrt(wg.mean(rows * rows, dim=N) + _EPS) * wg.read(weight)).to(x.dtype)


@wg.function
def matmul(a: wg.Memory[M, K], b: wg.Memory[K, N]) -> wg.Memory[M, N]:
    return wg.mma(wg.read(a), wg.read(b)).to(a.dtype)


def _plain_rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, _EPS)


def _against_library(function: Any, reference: Function, *shapes: tuple[int, ...]) -> Formula:
    def build(device: str, small: bool) -> Setup:
        tensors = [randn(device, *(min(size, 70) if small else size for size in shape)) for shape in shapes]
        return Setup(function, reference, tensors, {"library": getattr(functional, function.__name__)})

    name = f"{function.__name__} of {' and '.join('x'.join(map(str, shape)) for shape in shapes)}"
    return Formula(name, build, training_race=partial(race_on_device, graph_below=1.0))


_FORMULAS = [
    *(_against_library(softmax, partial(torch.softmax, dim=-1), shape) for shape in ((16384, 8192), (262144, 197))),
    _against_library(rms_norm, _plain_rms_norm, (16384, 8192), (8192,)),
    *(_against_library(matmul, torch.matmul, (rows, 4096), (4096, 4096)) for rows in (4096, 16)),
]
CASES = [Row(formula) for formula in _FORMULAS]
TRAINING_CASES = [Row(formula, trains=True) for formula in _FORMULAS]
