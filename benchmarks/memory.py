"""What attention allocates beyond its inputs, outputs and gradients. It should grow linearly with the length."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch

from wavegen.functional import attention

from .backward import backward_of, gradients_by_key_head
from .case import Result, check, normal, peak_beyond_results
from .masked import DIM, HEADS, KEY_HEADS, plain_attention

_CHECKED_ROWS = 256  # plain torch cannot hold the scores of them all


@dataclass(frozen=True)
class Peak:
    length: int

    @property
    def name(self) -> str:
        return f"length {self.length}"

    def warm(self) -> None:
        backward_of(_biased, *self._inputs())()

    def measure(self) -> list[Result]:
        q, k, v, bias, d_out = self._inputs()
        backward = backward_of(_biased, q, k, v, bias, d_out)
        d_q, last_q, last_d_out = (x[:, :, -_CHECKED_ROWS:] for x in (backward()[0], q, d_out))
        inputs = last_q, k, v, torch.ones_like(bias, dtype=torch.bool), bias, last_d_out
        check(d_q, lambda *inputs: gradients_by_key_head(plain_attention)(*inputs)[0], inputs)
        forward = partial(_biased, *(x.detach().requires_grad_() for x in (q, k, v, bias)))
        return [
            Result(f"{direction}, {self.name}", extra_bytes=peak_beyond_results(call))
            for direction, call in (("forward", forward), ("backward", backward))
        ]

    def _inputs(self) -> list[torch.Tensor]:
        torch.manual_seed(0)
        q, k, v, d_out = (normal(1, heads, self.length, DIM) for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS))
        return [q, k, v, normal(1, KEY_HEADS, 1, self.length), d_out]


def _biased(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return attention(q, k, v, bias=bias)


CASES = [Peak(8192), Peak(81920)]
