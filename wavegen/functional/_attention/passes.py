"""Runs attention's kernels, forward and backward, on checked arguments."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import wavegen as wg
from wavegen.functional._common import machine_for, rounded_up
from wavegen.kernels.attention import B, G, M, N, Scoring, draw_words
from wavegen.kernels.kv_cache import dequantise
from wavegen.runtime.calling.tape import derived, new_tensor

from . import tiles
from .arguments import FP8, Options, score_shape

Tensor = torch.Tensor
# The output, the log-sum-exp, and the peaks and the shifts from which the backward pass recomputes the weights.
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

_dequantise = wg.kernel(dequantise, grid={B: 1, G: 1, N: 32})
_draw_words = wg.kernel(draw_words, grid={B: 1, G: 1, M: 1024})


def new_rows(like: Tensor, batch: int, heads: int, queries: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A number for each query. Rows start at multiples of 16 bytes, so that TMA can load them."""
    pitch = rounded_up(queries, 4)
    return new_tensor(like, (batch, heads, queries), dtype, strides=(heads * pitch, pitch, 1))


def new_heads(like: Tensor, shape: Sequence[int], by_token: bool) -> Tensor:
    """`[B, H, S, dim]`. With `by_token`, it is its transpose `[B, S, H, dim]` that is contiguous."""
    _, heads, length, dim = shape
    return new_tensor(like, shape, strides=(length * heads * dim, dim, heads * dim, 1) if by_token else None)


def new_results(
    q: Tensor, v: Tensor, with_lse: bool = False, for_gradients: bool = False, by_token: bool = False
) -> Results:
    peaks, shifts = (new_rows(q, *q.shape[:3]) if for_gradients else None for _ in range(2))
    out = new_heads(q, (*q.shape[:3], v.shape[3]), by_token)
    return out, new_tensor(q, q.shape[:3], torch.float32) if with_lse else None, peaks, shifts


def loadable(d_out: Tensor | None, out: Tensor) -> Tensor:
    """The output's gradient, laid out for TMA."""
    if d_out is None:
        return new_tensor(out, out.shape, zeros=True)
    return d_out if tiles.suits_tma(d_out) else derived(Tensor.contiguous, d_out)


def by_group(x: Tensor | None, groups: int) -> Any:
    """With the heads as `[key head, member]`."""
    return None if x is None else x.unflatten(1, (groups, x.shape[1] // max(groups, 1)))


def for_each(x: Tensor | None, batch: int, heads: int) -> Any:
    return None if x is None else x.expand(batch, heads)


def dequantised(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Options]:
    """fp8 keys and values in the dtype of q. Each tile of queries would otherwise convert them all again."""
    if k.dtype not in FP8:
        return k, v, options
    wide = new_tensor(q, k.shape), new_tensor(q, v.shape)
    for x, scales, out in zip((k, v), (options.k_scale, options.v_scale), wide):
        _dequantise(x, for_each(scales, *x.shape[:2]), out)
    return *wide, options._replace(k_scale=None, v_scale=None)


def dropout_words(seeds: Tensor | None, queries: int, keys: int) -> tuple[Tensor | None, ...]:
    """Those of the queries and those of the keys, from seeds of `[B, H]`."""
    if seeds is None:
        return None, None
    sides = tuple(new_rows(seeds, len(seeds), seeds.shape[1], length, torch.int32) for length in (queries, keys))
    for side, words in enumerate(sides):
        _draw_words(seeds, words, side=side)
    return sides


def row_deltas(out: Tensor, d_out: Tensor, d_lse: Tensor | None, groups: int) -> tuple[Tensor, Tensor | None]:
    """Also gives `d_lse`, unless it went into the deltas. Only f32 results would show that rounding."""
    deltas, (inside, apart) = new_rows(out, *out.shape[:3]), (None, d_lse) if out.itemsize == 4 else (d_lse, None)
    tiles.deltas_kernel(machine_for(out)[0].serial)(*(by_group(x, groups) for x in (out, d_out, inside, deltas)))
    return deltas, apart


def peaked_heads(peaks: Tensor, groups: int, scoring: Scoring) -> Tensor | None:
    """Which key heads need their peaks. None where all do, or where a branch would save nothing."""
    if not scoring.late_scale or machine_for(peaks)[0].serial:
        return None
    peaked = new_tensor(peaks, (len(peaks), groups), torch.int32)
    tiles.peaks_kernel(by_group(peaks, groups), peaked)
    return peaked


@dataclass(frozen=True)
class Call:
    """What all the kernels of one call share."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: wg.BlockMask | None
    bias: Tensor | None
    options: Options
    words: Sequence[Tensor | None]

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None, options: Options) -> Call:
        (batch, heads, queries, head_dim), keys = q.shape, k.shape[2]
        k, v, options = dequantised(q, k, v, options._replace(slopes=for_each(options.slopes, batch, heads)))
        if mask is not None:
            mask = wg.BlockMask._of(mask)
            mask = mask._expanded((batch, score_shape(mask)[1], queries, keys))
        bias = None if bias is None else bias.view(score_shape(bias))
        words = dropout_words(options.seeds, queries, keys)
        return Call(q, k, v, mask, bias, options.resolved(head_dim, max(queries, keys)), words)

    @property
    def problem(self) -> tiles.Problem:
        q, k, v, bias = self.q, self.k, self.v, self.bias
        return tiles.Problem(
            machine_for(q)[0],
            max(q.shape[3], v.shape[3]),
            q.shape[2],
            k.shape[2],
            self.options.limited,
            heavy=self.mask is not None or bias is not None or self.options.heavy,
            drops=self.options.seeds is not None,
        )

    def grouped(self, x: Tensor | None) -> Any:
        return by_group(x, self.k.shape[1])

    def launch(self, kernel: Any, *own: object, **constants: bool) -> None:
        q, options, bias = self.q, self.options, self.bias
        kernel(
            self.grouped(q),
            self.k,
            self.v,
            *own,
            self.mask,
            None if bias is None else bias.expand(q.shape[0], -1, q.shape[2], self.k.shape[2]),
            *options.scalars,
            self.grouped(options.slopes),
            *map(self.grouped, self.words),
            options.dropout_p,
            scoring=options.scoring(bias is not None),
            **constants,
        )


def forward(call: Call, results: Results) -> None:
    call.launch(tiles.forward_kernel(call.problem, call.q, call.k, call.v), *map(call.grouped, results))


def backward_rows(
    call: Call, out: Tensor, peaks: Tensor, shifts: Tensor, d_out: Tensor | None, d_lse: Tensor | None
) -> list[Any]:
    """What the kernels of the backward pass need of each query, and then of each key head."""
    d_out, groups = loadable(d_out, out), call.k.shape[1]
    peaked = peaked_heads(peaks, groups, call.options.scoring(call.bias is not None))
    return [d_out, peaks, shifts, *row_deltas(out, d_out, d_lse, groups), peaked]


def query_gradient(call: Call, rows: list[Any], d_q: Tensor | None) -> None:
    if d_q is not None:
        call.launch(tiles.query_kernel(call.problem), *map(call.grouped, rows[:-1]), rows[-1], call.grouped(d_q))


def key_gradients(
    call: Call, rows: list[Any], d_k: Tensor | None, d_v: Tensor | None, given_bias: Tensor | None
) -> Tensor | None:
    """Fills `d_k` and `d_v`, and gives the gradient of the bias, in the shape that it was given in, if any."""
    if d_v is not None and not tiles.holds_both_gradients(call.problem):
        _launch_keys(call, rows, None, d_v)
        d_v = None
    bias, (batch, heads, _, _), (_, groups, keys, _) = call.bias, call.q.shape, call.k.shape
    if bias is None or given_bias is None:
        _launch_keys(call, rows, d_k, d_v)
        return None
    shape, given_shape, dtype = bias.shape, given_bias.shape, bias.dtype
    if shape[2] == 1:
        by_head, sharing = new_tensor(bias, (batch, heads, keys), torch.float32), heads // max(shape[1], 1)
        _launch_keys(call, rows, d_k, d_v, d_key_bias=by_head)

        def summed(by_head: Tensor) -> Tensor:
            by_bias_head = by_head.view(batch, shape[1], sharing, keys).sum(2, keepdim=True)
            return by_bias_head.sum_to_size(shape).to(dtype).view(given_shape)

        return derived(summed, by_head)

    heads_inside = shape[1] < heads and heads > groups and (call.mask is None or call.mask.shape[1] < heads)
    across_workgroups = shape[0] != batch or shape[1] < groups
    if not across_workgroups and (shape[1] == heads or heads_inside):
        d_bias = new_tensor(bias, given_shape, zeros=call.options.limited or call.mask is not None)
        _launch_keys(call, rows, d_k, d_v, d_bias.view(shape), heads_inside=heads_inside)
        return d_bias
    total = new_tensor(bias, shape, torch.float32, zeros=True)
    if across_workgroups and torch.are_deterministic_algorithms_enabled():
        # One launch for each key head of each batch puts their additions in order.
        whole_mask = call.mask and call.mask.tensor
        for place in itertools.product(range(batch), range(groups)):
            q, k, v, part, mask, *own = (
                _part(x, *place, groups) for x in (call.q, call.k, call.v, bias, whole_mask, d_k, d_v, total, *rows)
            )
            words = [_part(x, *place, groups) for x in call.words]
            one = Call(q, k, v, None if mask is None else wg.BlockMask._of(mask), part, call.options, words)
            _launch_keys(one, own[3:], *own[:3], heads_inside=heads_inside, adds_bias=True)
    else:
        _launch_keys(call, rows, d_k, d_v, total, heads_inside=heads_inside, adds_bias=True)
    return derived(lambda total: total.to(dtype).view(given_shape), total)


def _part(x: Tensor | None, batch: int, group: int, groups: int) -> Any:
    """What one key head of one batch uses of a tensor."""
    if x is None:
        return None
    members = x.shape[1] // groups
    x = x.narrow(0, batch % x.shape[0], 1)
    return x.narrow(1, group * members, members) if members else x


def _launch_keys(
    call: Call,
    rows: list[Any],
    d_k: Tensor | None,
    d_v: Tensor | None,
    d_bias: Tensor | None = None,
    d_key_bias: Tensor | None = None,
    *,
    heads_inside: bool = False,
    adds_bias: bool = False,
) -> None:
    if d_k is None and d_v is None and d_bias is None and d_key_bias is None:
        return
    members = call.q.shape[1] // max(call.k.shape[1], 1)
    call.launch(
        tiles.key_kernel(call.problem, heads_inside),
        *map(call.grouped, rows[:-1]),
        rows[-1],
        d_k,
        d_v,
        d_bias,
        call.grouped(d_key_bias),
        *((1, members) if heads_inside else (members, 1)),
        heads_inside=heads_inside,
        adds_bias=adds_bias,
    )
