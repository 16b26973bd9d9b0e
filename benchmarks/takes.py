"""The examples that move or drop elements, RoPE and dropout, which memory should bound."""

from __future__ import annotations

from functools import partial

import torch

from examples import dropout, rope

from .everyday.case import Everyday, Setup, giving, nbytes, randn, unwritten

_SEED, _DROPPED = 2024, 26  # of 256


def _rope(device: str, small: bool, interleaved: bool) -> Setup:
    shape = (3, 5, 32) if small else (16384, 32, 128)
    x, out, copy = randn(device, *shape), unwritten(device, *shape), unwritten(device, *shape)
    inputs = x, torch.arange(len(x), device=device) % 4096, *rope.tables(4096, shape[-1], device)
    ours = giving(out, rope.rope, *inputs, out, interleaved=interleaved)
    reference = partial(rope.reference, interleaved=interleaved)
    return Setup(ours, reference, inputs, partial(copy.copy_, x), bytes_moved=nbytes(x, out))


def _dropout(device: str, small: bool) -> Setup:
    length = 5000 if small else 16384 * 8192
    x, out, copy = randn(device, length), unwritten(device, length), unwritten(device, length)
    kept = dropout.Dropout.apply(torch.ones_like(x), _DROPPED / 256, _SEED) != 0
    ours = giving(out, dropout.drop, x, out, _SEED, _DROPPED)
    reference = partial(dropout.reference, p=_DROPPED / 256)
    return Setup(ours, reference, [x, kept], partial(copy.copy_, x), bytes_moved=nbytes(x, out))


CASES = [
    Everyday("rope by halves 16384x32x128", partial(_rope, interleaved=False)),
    Everyday("rope interleaved 16384x32x128", partial(_rope, interleaved=True)),
    Everyday("dropout 16384x8192", _dropout),
]
