"""What each attention allocates in both passes, beyond inputs, outputs and gradients. It should grow linearly."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial

import torch

from ..case import Result, check, peak_beyond_results
from ..timing import Call
from . import attention
from .case import Setup

_KEY_HEADS, _DIM = 2, 128
_CHECKED_ROWS = 256  # plain torch cannot hold the scores of them all


@dataclass(frozen=True)
class Peak:
    title: str
    variant: attention.Variant
    length: int
    sharing: int = 1
    device: str = "cuda"

    @property
    def name(self) -> str:
        return f"{self.title}, length {self.length}"

    def warm(self) -> None:
        self._both_passes(*self._prepared())()

    def measure(self) -> list[Result]:
        setup, upstream = self._prepared()
        call, (q, *others) = cache(self._both_passes(setup, upstream)), setup.tensors
        extra_bytes = peak_beyond_results(call)
        out, d_q, first_q, first_upstream = (x[:, :, :_CHECKED_ROWS] for x in (*call()[:2], q, upstream))
        reference = setup.both_passes(setup.reference)
        check((out, d_q), lambda *inputs: reference(*inputs)[:2], [first_q, *others, first_upstream])
        return [Result(self.name, extra_bytes=extra_bytes)]

    def _prepared(self) -> tuple[Setup, torch.Tensor]:
        torch.manual_seed(0)
        shape = 1, _KEY_HEADS * self.sharing, self.length, _DIM
        setup = self.variant(*attention.heads(self.device, shape, self.sharing))
        return setup, setup.upstream()[0]

    def _both_passes(self, setup: Setup, upstream: torch.Tensor) -> Call:
        return partial(setup.both_passes(setup.function), *setup.tensors, upstream)


_VARIANTS = {
    "causal": attention.softmax,
    "grouped": attention.softmax,
    "sigmoid": attention.sigmoid,
    "ALiBi": attention.alibi,
    "soft cap": attention.soft_cap,
    "sink": attention.sink,
    "documents": attention.documents,
    "relative positions": attention.relative,
}
CASES = [
    Peak(title, variant, length, attention.SHARING if title == "grouped" else 1)
    for title, variant in _VARIANTS.items()
    for length in (8192, 81920)
]
