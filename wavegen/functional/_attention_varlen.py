"""`attention_varlen`: attention on packed sequences."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.autograd.function import once_differentiable

import wavegen as wg
from wavegen.kernels import attention_varlen as kernels
from wavegen.kernels.attention import G, M, N, R
from wavegen.kernels.attention_varlen import Offset, Piece

from . import _attention_tiles as tiles
from ._attention import check_operands, checked_options
from ._attention_passes import Options
from ._common import check_indices, machine_for

Tensor = torch.Tensor
_Kernel = Callable[..., None]

_cut_pieces = wg.kernel(kernels.cut_pieces, grid={Piece: 32}, loop={Offset: 32})


def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    *, causal: bool = False, window: tuple[int | None, int | None] | None = None, scale: float | None = None,
    softcap: float | None = None, return_lse: bool = False,
) -> Any:  # fmt: skip
    """`attention` on each sequence of q `[total_q, H, D]`, k `[total_k, Hkv, D]` and v `[total_k, Hkv, E]`.

    Sequence i has the rows from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`, which are int32. Rows in no sequence give
    zeros. The longest lengths only choose the tiles. The log-sum-exp is `[H, total_q]`.
    """
    check_operands(q, k, v, ("total", "heads"), same_batch=False)
    check_indices(q, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    if cu_seqlens_q.dim() != 1 or cu_seqlens_q.shape != cu_seqlens_k.shape or not len(cu_seqlens_q):
        raise wg.Error(
            f"cu_seqlens_q {tuple(cu_seqlens_q.shape)} and cu_seqlens_k {tuple(cu_seqlens_k.shape)} must both be"
            " [sequences + 1]"
        )
    for name, length in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if type(length) is not int or length < 0:
            raise wg.Error(f"{name} must be a Python int that is not negative, not {length!r}")
    options = checked_options(q.shape[2], max(len(q), len(k)), causal, window, scale, softcap, return_lse)
    problem = tiles.Problem(
        machine_for(q)[0], max(q.shape[2], v.shape[2]), max_seqlen_q, max_seqlen_k, limited=True,
        heavy=softcap is not None,
    )  # fmt: skip
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        out, lse = _PackedAttention.apply(q, k, v, cu_seqlens_q, cu_seqlens_k, options, problem)
    else:
        out, lse = _Call(q, k, v, cu_seqlens_q, cu_seqlens_k, options, problem).forward(return_lse)
    return (out, lse) if return_lse else out


@cache
def _by_queries(body: _Kernel, rows: int, keys: int) -> _Kernel:
    return wg.kernel(body, grid={G: 1, Piece: 1, M: rows, R: 1}, loop={N: keys})


@cache
def _by_keys(keys: int, rows: int) -> _Kernel:
    return wg.kernel(kernels.packed_key_gradients, grid={G: 1, Piece: 1, N: keys}, loop={R: 1, M: rows})


def _heads_first(x: Tensor | None) -> Any:
    return None if x is None else x.transpose(0, 1)


def _pieces(offsets: Tensor, other_offsets: Tensor, rows: int, other_rows: int, block: int) -> Tensor:
    pieces = offsets.new_empty((len(kernels.FIELDS), -(-rows // block) + len(offsets)))
    _cut_pieces(offsets, other_offsets, pieces, rows, other_rows, block=block)
    return pieces


@dataclass(frozen=True)
class _Call:
    q: Tensor
    k: Tensor
    v: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    options: Options
    problem: tiles.Problem

    def grouped(self, x: Tensor | None) -> Any:
        """With its first axis, the heads, as `[key head, member]`."""
        groups = self.k.shape[1]
        return None if x is None else x.unflatten(0, (groups, len(x) // max(groups, 1)))

    def launch(self, kernel: _Kernel, *own: object) -> None:
        operands = self.grouped(_heads_first(self.q)), _heads_first(self.k), _heads_first(self.v)
        kernel(*operands, *own, *self.options.scalars, scoring=self.options.scoring())

    def launch_queries(self, body: _Kernel, block: int, step: int, *by_head: Tensor | None) -> None:
        pieces = _pieces(self.query_offsets, self.key_offsets, len(self.q), len(self.k), block)
        self.launch(_by_queries(body, block, step), *map(self.grouped, by_head), pieces, block)

    def launch_keys(self, by_head: list[Tensor], d_k: Tensor | None, d_v: Tensor | None) -> None:
        if d_k is None and d_v is None:
            return
        block, step = tiles.key_tiles(self.problem)
        pieces = _pieces(self.key_offsets, self.query_offsets, len(self.k), len(self.q), block)
        self.launch(_by_keys(block, step), *map(self.grouped, by_head), *map(_heads_first, (d_k, d_v)), pieces, block)

    def forward(self, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        rows, heads, _ = self.q.shape
        out = self.q.new_empty((rows, heads, self.v.shape[2]))
        lse = self.q.new_empty((heads, rows), dtype=torch.float32) if with_lse else None
        self.launch_queries(kernels.packed_attention, *tiles.forward_tiles(self.problem), _heads_first(out), lse)
        return out, lse


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        out, lse = _Call(*arguments).forward(with_lse=True)
        *tensors, context.options, context.problem = arguments
        context.save_for_backward(out, lse, *tensors)
        context.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, q, k, v, query_offsets, key_offsets = context.saved_tensors
        call = _Call(q, k, v, query_offsets, key_offsets, context.options, context.problem)
        d_out = torch.zeros_like(out) if d_out is None else d_out if tiles.suits_tma(d_out) else d_out.contiguous()
        # Rows start at multiples of 16 bytes, so that TMA can load them.
        shifts, deltas = lse.new_empty((2, len(lse), -(-len(q) // 4) * 4))[..., : len(q)]
        statistics = _heads_first(out), _heads_first(d_out), lse, d_lse, shifts, deltas
        tiles.statistics_kernel(*(None if x is None else call.grouped(x)[None] for x in statistics))

        rows = [_heads_first(d_out), shifts, deltas]
        d_q, d_k, d_v = (
            x.new_empty(x.shape) if wanted else None for x, wanted in zip((q, k, v), context.needs_input_grad)
        )
        if d_q is not None:
            block, step = tiles.query_tiles(call.problem)
            call.launch_queries(kernels.packed_query_gradients, block, step, *rows, _heads_first(d_q))
        for gradients in [(d_k, d_v)] if tiles.holds_both_gradients(call.problem) else [(d_k, None), (None, d_v)]:
            call.launch_keys(rows, *gradients)
        return d_q, d_k, d_v, None, None, None, None
