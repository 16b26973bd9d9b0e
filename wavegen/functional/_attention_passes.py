"""Runs attention's kernels, forward and backward, on checked arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

import wavegen as wg
from wavegen.kernels.attention import MILD_SCALES, Scoring

from . import _attention_tiles as tiles
from ._common import machine_for

Tensor = torch.Tensor


@dataclass(frozen=True)
class Options:
    scale: float
    softcap: float | None
    left: int | None
    right: int | None

    @property
    def scalars(self) -> tuple[float, float, int, int]:
        return self.scale, self.softcap or 1.0, self.left or 0, self.right or 0

    def scoring(self, biased: bool = False) -> Scoring:
        late_scale = not biased and MILD_SCALES[0] < (self.softcap or self.scale) < MILD_SCALES[1]
        return Scoring(self.softcap is not None, self.left is not None, self.right is not None, late_scale)


@dataclass(frozen=True)
class _Call:
    """What all the kernels of one call share."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    mask: wg.BlockMask | None
    options: Options

    @property
    def limited(self) -> bool:
        return self.options.left is not None or self.options.right is not None

    @property
    def problem(self) -> tiles.Problem:
        q, k, v, bias = self.q, self.k, self.v, self.bias
        return tiles.Problem(
            machine_for(q)[0], max(q.shape[3], v.shape[3]), q.shape[2], k.shape[2], self.limited,
            heavy=self.mask is not None or bias is not None or self.options.softcap is not None,
        )  # fmt: skip

    def grouped(self, x: Tensor | None) -> Any:
        """With the heads as `[key head, member]`."""
        groups = self.k.shape[1]
        return None if x is None else x.unflatten(1, (groups, x.shape[1] // max(groups, 1)))

    def new_rows(self) -> Tensor:
        """A float for each query. Rows start at multiples of 16 bytes, so that TMA can load them."""
        batch, heads, queries, _ = self.q.shape
        return self.q.new_empty((batch, heads, -(-queries // 4) * 4), dtype=torch.float32)[..., :queries]

    def launch(self, kernel: Any, *own: object, **constants: bool) -> Any:
        q, options, bias = self.q, self.options, self.bias
        return kernel(
            self.grouped(q), self.k, self.v, *own,
            self.mask, None if bias is None else bias.expand(q.shape[0], -1, q.shape[2], -1),
            *options.scalars, scoring=options.scoring(bias is not None), **constants,
        )  # fmt: skip


def replay_of(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: wg.BlockMask | None, options: Options, out: Tensor
) -> Callable[..., Tensor]:
    """A forward pass with no log-sum-exp and no checks, for later arguments of the same geometry."""
    call, shape, mask_shape = _Call(q, k, v, bias, mask, options), tuple(out.shape), mask and mask.tensor.shape
    kernel: Any = tiles.forward_kernel(call.problem, k, v)
    launch = call.launch(kernel._unchecked, call.grouped(out), None, None)

    def replay(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None) -> Tensor:
        out = q.new_empty(*shape)
        if mask_shape:
            mask = (mask if isinstance(mask, wg.BlockMask) else wg.BlockMask(mask))._expanded(mask_shape)
        launch((q, k, v, out, None, None, mask, bias))
        return out

    return replay


def forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: wg.BlockMask | None, options: Options, with_lse: bool
) -> tuple[Tensor, Tensor | None, tuple[Tensor | None, Tensor | None]]:
    """The output, the log-sum-exp, and its two parts: under a bias, the peak may be too large to add to."""
    call, out = _Call(q, k, v, bias, mask, options), q.new_empty((*q.shape[:3], v.shape[3]))
    log_totals = q.new_empty(q.shape[:3], dtype=torch.float32) if with_lse else None
    peaks = call.new_rows() if with_lse and bias is not None else None
    call.launch(tiles.forward_kernel(call.problem, k, v), *map(call.grouped, (out, peaks, log_totals)))
    return out, log_totals if peaks is None or log_totals is None else peaks + log_totals, (peaks, log_totals)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: wg.BlockMask | None, options: Options
    ) -> tuple[Tensor, Tensor | None]:
        out, lse, parts = forward(q, k, v, bias, mask, options, with_lse=True)
        # The mask is saved too, so that autograd refuses to go back through one that has changed since.
        guard = None if mask is None or mask.tensor.is_inference() else mask.tensor
        context.save_for_backward(q, k, v, bias, out, *parts, guard)
        context.mask, context.options = mask, options
        context.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, bias, out, peaks, log_totals, _ = context.saved_tensors
        call = _Call(q, k, v, bias, context.mask, context.options)
        d_out = torch.zeros_like(out) if d_out is None else d_out if tiles.suits_tma(d_out) else d_out.contiguous()
        shifts, deltas = call.new_rows(), call.new_rows()
        tiles.statistics_kernel(*map(call.grouped, (out, d_out, log_totals, d_lse, shifts, deltas)))

        rows = [d_out, peaks, shifts, deltas]
        d_q, d_k, d_v = (
            x.new_empty(x.shape) if wanted else None for x, wanted in zip((q, k, v), context.needs_input_grad)
        )
        if d_q is not None:
            call.launch(tiles.query_kernel(call.problem), *map(call.grouped, (*rows, d_q)))
        d_bias = _key_gradients(call, rows, d_k, d_v, context.needs_input_grad[3])
        return d_q, d_k, d_v, d_bias, None, None


def _key_gradients(
    call: _Call, rows: list[Any], d_k: Tensor | None, d_v: Tensor | None, for_bias: bool
) -> Tensor | None:
    """Fills `d_k` and `d_v`, and gives the bias' gradient if it is asked for."""
    if d_v is not None and not tiles.holds_both_gradients(call.problem):
        _launch_keys(call, rows, None, d_v)
        d_v = None
    bias, (batch, heads, _, _), (_, groups, keys, _) = call.bias, call.q.shape, call.k.shape
    if bias is None or not for_bias:
        _launch_keys(call, rows, d_k, d_v)
        return None
    if bias.shape[2] == 1:
        by_head = bias.new_empty((batch, heads, keys), dtype=torch.float32)
        _launch_keys(call, rows, d_k, d_v, d_key_bias=by_head)
        by_head = by_head.view(batch, bias.shape[1], heads // max(bias.shape[1], 1), keys).sum(2, keepdim=True)
        return by_head.sum_to_size(bias.shape).to(bias.dtype)

    heads_inside = bias.shape[1] < heads and heads > groups and (call.mask is None or call.mask.tensor.shape[1] < heads)
    across_workgroups = bias.shape[0] != batch or bias.shape[1] < groups
    if not across_workgroups and (bias.shape[1] == heads or heads_inside):
        d_bias = (bias.new_zeros if call.limited or call.mask is not None else bias.new_empty)(bias.shape)
        _launch_keys(call, rows, d_k, d_v, d_bias, heads_inside=heads_inside)
        return d_bias
    total = bias.new_zeros(bias.shape, dtype=torch.float32)
    if across_workgroups and torch.are_deterministic_algorithms_enabled():
        # One launch for each key head of each batch puts their additions in order.
        for place in itertools.product(range(batch), range(groups)):
            q, k, v, part, mask, *own = (
                _part(x, *place, groups)
                for x in (call.q, call.k, call.v, bias, call.mask and call.mask.tensor, d_k, d_v, total, *rows)
            )
            one = _Call(q, k, v, part, None if mask is None else wg.BlockMask(mask), call.options)
            _launch_keys(one, own[3:], *own[:3], heads_inside=heads_inside, adds_bias=True)
    else:
        _launch_keys(call, rows, d_k, d_v, total, heads_inside=heads_inside, adds_bias=True)
    return total.to(bias.dtype)


def _part(x: Tensor | None, batch: int, group: int, groups: int) -> Any:
    """What one key head of one batch uses of a tensor."""
    if x is None:
        return None
    members = x.shape[1] // groups
    x = x.narrow(0, batch % x.shape[0], 1)
    return x.narrow(1, group * members, members) if members else x


def _launch_keys(
    call: _Call, rows: list[Any], d_k: Tensor | None, d_v: Tensor | None, d_bias: Tensor | None = None,
    d_key_bias: Tensor | None = None, *, heads_inside: bool = False, adds_bias: bool = False,
) -> None:  # fmt: skip
    if d_k is None and d_v is None and d_bias is None and d_key_bias is None:
        return
    members = call.q.shape[1] // max(call.k.shape[1], 1)
    call.launch(
        tiles.key_kernel(call.problem, heads_inside), *map(call.grouped, rows), d_k, d_v, d_bias,
        call.grouped(d_key_bias), *((1, members) if heads_inside else (members, 1)),
        heads_inside=heads_inside, adds_bias=adds_bias,
    )  # fmt: skip
