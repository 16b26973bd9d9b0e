"""Causal top-k attention, selection included, against dense causal attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from wavegen.functional import prepare_dynamic_mask, topk_attention

from .backward import backward_of, gradients_by_key_head, split_by_key_head
from .case import Case, Result, check, normal, peak_beyond_results
from .masked import DIM, HEADS, KEY_HEADS, plain_attention
from .timing import Call, race_on_device

Tensor = torch.Tensor

_LENGTH, _KEEP = 32768, 2048
_ROWS_AT_ONCE = 2048  # plain torch cannot hold the scores of them all

_ours = partial(topk_attention, keep=_KEEP, causal=True)
_dense = partial(scaled_dot_product_attention, is_causal=True)


@dataclass(frozen=True)
class AgainstDense:
    backward: bool

    @property
    def name(self) -> str:
        return f"forward{' and backward' if self.backward else ''}, length {_LENGTH}"

    def warm(self) -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            for call in self._contenders(*_inputs(_LENGTH)):
                call()

    def measure(self) -> list[Result]:
        inputs = _inputs(_LENGTH)
        ours, dense = self._contenders(*inputs)
        check(ours(), _plain_gradients if self.backward else _plain_output, inputs if self.backward else inputs[:4])
        extra_bytes = peak_beyond_results(ours)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            seconds, dense_seconds = race_on_device([ours, dense])
        return [Result(self.name, seconds, dense_seconds, extra_bytes=extra_bytes)]

    def _contenders(self, q: Tensor, k: Tensor, v: Tensor, importance: Tensor, d_out: Tensor) -> list[Call]:
        repeated = [x.repeat_interleave(HEADS // KEY_HEADS, dim=1) for x in (k, v)]
        if not self.backward:
            return [partial(_ours, q, k, v, importance), partial(_dense, q, *repeated)]
        return [
            lambda: backward_of(_ours, q, k, v, importance, d_out)(),
            lambda: backward_of(_dense, q, *repeated, d_out)(),
        ]


class Longer:
    """Its peer is our own call at a quarter of the length, so linear time gives a ratio of 0.25."""

    name = f"forward, length {4 * _LENGTH} against ours at {_LENGTH}"

    def warm(self) -> None:
        _ours(*_inputs(4 * _LENGTH)[:4])

    def measure(self) -> list[Result]:
        q, *others = _inputs(4 * _LENGTH)[:4]
        longer, shorter = partial(_ours, q, *others), partial(_ours, *_inputs(_LENGTH)[:4])
        check(longer()[:, :, -512:], _plain_output, [q[:, :, -512:], *others])
        seconds, shorter_seconds = race_on_device([longer, shorter])
        return [Result(self.name, seconds, shorter_seconds, extra_bytes=peak_beyond_results(longer))]


def _inputs(length: int) -> list[Tensor]:
    torch.manual_seed(0)
    q, k, v, d_out = (normal(1, heads, length, DIM) for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS))
    return [q, k, v, normal(1, KEY_HEADS, length), d_out]


def _parts(q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice]]:
    """Runs of rows, each with the keys up to its last row's."""
    for first in range(0, q.shape[2], _ROWS_AT_ONCE):
        stop = min(first + _ROWS_AT_ONCE, q.shape[2])
        yield slice(first, stop), slice(stop + k.shape[2] - q.shape[2])


def _plain_part(q: Tensor, k: Tensor, v: Tensor, importance: Tensor) -> Tensor:
    allowed = q.new_ones((q.shape[2], k.shape[2]), dtype=torch.bool).tril_(k.shape[2] - q.shape[2])
    return plain_attention(q, k, v, *prepare_dynamic_mask(importance, _KEEP, allowed))


def _plain_output(q: Tensor, *others: Tensor) -> Tensor:
    parts = [[q[:, :, rows], *(x[:, :, keys] for x in others)] for rows, keys in _parts(q, others[0])]
    return torch.cat([torch.cat([_plain_part(*head) for head in split_by_key_head(part)], 1) for part in parts], 2)


def _plain_gradients(*inputs: Tensor) -> tuple[Tensor, ...]:
    sums = [torch.zeros_like(x, dtype=torch.float32) for x in inputs[:4]]
    for rows, keys in _parts(*inputs[:2]):
        spans = rows, keys, keys, keys, rows
        gradients = gradients_by_key_head(_plain_part)(*(x[:, :, span] for x, span in zip(inputs, spans)))
        for total, span, gradient in zip(sums, spans, gradients):
            total[:, :, span] += gradient
    return tuple(total.to(inputs[0].dtype) for total in sums)


CASES: list[Case] = [AgainstDense(backward=False), AgainstDense(backward=True), Longer()]
