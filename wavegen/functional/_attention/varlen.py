"""`attention_varlen`: attention on packed sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

import wavegen as wg
from wavegen.functional._autocast import Autocast
from wavegen.functional._common import check_indices, is_count, machine_for, new_gradients
from wavegen.functional._op import LibraryOp
from wavegen.kernels import attention_varlen as kernels
from wavegen.kernels.attention import G, M, N, R
from wavegen.kernels.pieces import FIELDS, Offset, Piece, cut_pieces
from wavegen.language.torch_op.base import Gradient
from wavegen.runtime.calling.tape import new_tensor
from wavegen.runtime.torch_link.eager import needs_gradient

from . import tiles
from .arguments import OPTIONS_SCHEMA, Options, check_operands, checked_options, with_scales
from .passes import (
    Results,
    by_group,
    dequantised,
    dropout_words,
    for_each,
    loadable,
    new_rows,
    peaked_heads,
    row_deltas,
)
from .positions import check_offsets, check_on_cpu

Tensor = torch.Tensor
_Kernel = Callable[..., None]

_cut_pieces = wg.kernel(cut_pieces, grid={Piece: 32}, loop={Offset: 32})


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    dropout_p: float = 0.0,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> Any:
    """`attention` on each sequence of q `[total_q, H, D]`, k `[total_k, Hkv, D]` and v `[total_k, Hkv, E]`.

    Sequence i has the rows from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`, which are int32. Rows in no sequence give
    zeros. The longest lengths only choose the tiles. The log-sum-exp is `[H, total_q]`.
    """
    options = with_scales(
        checked_options(causal, window, scale, softcap, return_lse, dropout_p), q, k, v, k_scale, v_scale
    )
    out, lse = attend_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, options, return_lse)
    return (out, lse) if return_lse else out


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    max_q: int,
    max_k: int,
    options: Options,
    with_lse: bool,
) -> tuple[Tensor, Any]:
    check_longest(max_q, max_k)
    options = options.seeded(q, head_axes=1)
    return _forward(q, k, v, cu_q, cu_k, max_q, max_k, *options, with_lse, needs_gradient(q, k, v))[:2]


def check_longest(max_seqlen_q: int, max_seqlen_k: int) -> None:
    for name, length in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        # A tracer cannot compare a length that comes from `item()`.
        if not is_count(length) or not (torch.compiler.is_compiling() or 0 <= length < 2**63):
            raise wg.Error(f"{name} must be a Python int that is not negative, not {length!r}")


def check_packing(q: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
    check_indices(q, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    if cu_seqlens_q.dim() != 1 or cu_seqlens_q.shape != cu_seqlens_k.shape or cu_seqlens_q.shape[0] == 0:
        raise wg.Error(
            f"cu_seqlens_q {tuple(cu_seqlens_q.shape)} and cu_seqlens_k {tuple(cu_seqlens_k.shape)} must both be"
            " [sequences + 1]"
        )


@cache
def _by_queries(body: _Kernel, rows: int, keys: int) -> _Kernel:
    return wg.kernel(body, grid={G: 1, Piece: 1, M: rows, R: 1}, loop={N: keys})


@cache
def _by_keys(keys: int, rows: int, stages: int | None) -> _Kernel:
    kernel = wg.kernel(kernels.packed_key_gradients, grid={G: 1, Piece: 1, N: keys}, loop={R: 1, M: rows})
    return kernel.configure(stages=stages)


def _heads_first(x: Tensor | None) -> Any:
    return None if x is None else x.transpose(0, 1)


def new_pieces(offsets: Tensor, rows: int, block: int) -> Tensor:
    return new_tensor(offsets, (len(FIELDS), -(-rows // block) + len(offsets)))


def _pieces(
    offsets: Tensor, other_offsets: Tensor, rows: int, other_rows: int, block: int, by_sequence: bool
) -> Tensor:
    pieces = new_pieces(offsets, rows, block)
    _cut_pieces(offsets, other_offsets, pieces, rows, other_rows, block=block, by_sequence=by_sequence)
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
    words: Sequence[Tensor | None]

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, query_offsets: Tensor, key_offsets: Tensor, *rest: Any) -> _Call:
        most_queries, most_keys, *given = rest
        *wide, options = dequantised(q, _heads_first(k)[None], _heads_first(v)[None], Options(*given))
        (k, v), options = (_heads_first(x[0]) for x in wide), options.resolved(q.shape[2], max(len(q), len(k)))
        problem = tiles.Problem(
            machine_for(q)[0],
            max(q.shape[2], v.shape[2]),
            most_queries,
            most_keys,
            limited=True,
            heavy=options.heavy,
            drops=options.seeds is not None,
        )
        words = dropout_words(None if options.seeds is None else options.seeds[None], len(q), len(k))
        return _Call(q, k, v, query_offsets, key_offsets, options, problem, [x if x is None else x[0] for x in words])

    def grouped(self, x: Tensor | None) -> Any:
        """With its first axis, the heads, as `[key head, member]`."""
        groups = self.k.shape[1]
        return None if x is None else x.unflatten(0, (groups, len(x) // max(groups, 1)))

    def launch(self, kernel: _Kernel, *own: object) -> None:
        operands = self.grouped(_heads_first(self.q)), _heads_first(self.k), _heads_first(self.v)
        options = self.options
        slopes = by_group(for_each(options.slopes, len(self.query_offsets) - 1, self.q.shape[1]), self.k.shape[1])
        by_head = slopes, *map(self.grouped, self.words), options.dropout_p
        kernel(*operands, *own, *options.scalars, *by_head, scoring=options.scoring())

    def launch_queries(self, body: _Kernel, block: int, step: int, *own: Tensor | None) -> None:
        by_sequence = kernels.keys_by_sequence(self.options.scoring())
        pieces = _pieces(self.query_offsets, self.key_offsets, len(self.q), len(self.k), block, by_sequence)
        self.launch(_by_queries(body, block, step), *own, pieces, block)

    def launch_keys(self, rows: list[Any], d_k: Tensor | None, d_v: Tensor | None) -> None:
        if d_k is None and d_v is None:
            return
        # Without TMA, the addresses of a sequence's rows take as many registers as a mask does.
        block, step = tiles.key_tiles(self.problem if self.problem.target.tma else self.problem._replace(heavy=True))
        pieces = _pieces(self.key_offsets, self.query_offsets, len(self.k), len(self.q), block, False)
        kernel = _by_keys(block, step, tiles.key_stages(self.problem))
        self.launch(kernel, *rows, *map(_heads_first, (d_k, d_v)), pieces, block)


def _new_results(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *rest: Any) -> Results:
    check_operands(q, k, v, ("total", "heads"), same_batch=False)
    check_packing(q, cu_seqlens_q, cu_seqlens_k)
    options = Options.split(rest[2:])[0]
    options._replace(k_scale=None, v_scale=None).check_tensors(q, k, cu_seqlens_q.shape[0] - 1)
    options._replace(slopes=None).check_tensors(q, k, 1)  # keys are dequantised as one batch
    (rows, heads, _), (with_lse, for_gradients) = q.shape, rest[-2:]
    lse = new_tensor(q, (heads, rows), torch.float32) if with_lse else None
    peaks, shifts = (new_rows(q, 1, heads, rows) if for_gradients else None for _ in range(2))
    return new_tensor(q, (rows, heads, v.shape[2])), lse, peaks, shifts


def _run_forward(*args: Any) -> Results:
    out, lse, *statistics = results = _new_results(*args)
    for name, x, offsets in (("cu_seqlens_q", args[0], args[3]), ("cu_seqlens_k", args[1], args[4])):
        check_on_cpu(partial(check_offsets, name, len(x)), offsets)
    call = _Call.of(*args[:-2])
    by_head = _heads_first(out), lse, *(None if x is None else x[0] for x in statistics)
    call.launch_queries(kernels.packed_attention, *tiles.forward_tiles(call.problem), *map(call.grouped, by_head))
    return results


def _run_backward(
    out: Tensor, peaks: Tensor, shifts: Tensor, d_out: Tensor | None, d_lse: Tensor | None, *args: Any
) -> tuple[Tensor | None, ...]:
    call, d_out = _Call.of(*args[:-3]), _heads_first(loadable(d_out, out))
    groups, (d_q, d_k, d_v) = call.k.shape[1], new_gradients(args, args[-3:])
    # To these two, the pack is a batch of one.
    by_row = row_deltas(_heads_first(out)[None], d_out[None], None if d_lse is None else d_lse[None], groups)
    peaked = peaked_heads(peaks, groups, call.options.scoring())
    statistics = [None if x is None else call.grouped(x[0]) for x in (peaks, shifts, *by_row)]
    rows = [call.grouped(d_out), *statistics, None if peaked is None else peaked[0]]
    if d_q is not None:
        block, step = tiles.query_tiles(call.problem)
        call.launch_queries(kernels.packed_query_gradients, block, step, *rows, call.grouped(_heads_first(d_q)))
    for gradients in [(d_k, d_v)] if tiles.holds_both_gradients(call.problem) else [(d_k, None), (None, d_v)]:
        call.launch_keys(rows, *gradients)
    return d_q, d_k, d_v


def _gradients(wanted: Sequence[bool], *kept: Any) -> tuple[Tensor | None, ...]:
    *args, _, for_gradients, out, _, peaks, shifts, d_out, d_lse, _, _ = kept
    if not for_gradients:  # the graph was traced for inference
        peaks, shifts = _forward(*args, False, True)[2:]
    return _backward(out, peaks, shifts, d_out, d_lse, *args, *wanted[:3])


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k,"
    f" {OPTIONS_SCHEMA}"
)
_forward = LibraryOp(
    f"attention_varlen({_ARGUMENTS}, bool with_lse, bool for_gradients) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    _run_forward,
    _new_results,
    Gradient(_gradients),
    Autocast(("q", "k", "v")),
)
_backward = LibraryOp(
    f"attention_varlen_backward(Tensor out, Tensor peaks, Tensor shifts, Tensor? d_out, Tensor? d_lse, {_ARGUMENTS},"
    " bool for_q, bool for_k, bool for_v) -> (Tensor?, Tensor?, Tensor?)",
    _run_backward,
    lambda out, peaks, shifts, d_out, d_lse, *args: new_gradients(args, args[-3:]),
)
