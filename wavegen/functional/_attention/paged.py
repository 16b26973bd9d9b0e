"""Packed queries on a cache of keys, as chunked prefill has them. There is no gradient."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache as remembered
from functools import partial
from typing import Any

import torch

import wavegen as wg
from wavegen.functional._autocast import Autocast
from wavegen.functional._common import machine_for
from wavegen.functional._op import LibraryOp
from wavegen.kernels.attention import G, M, N, R
from wavegen.kernels.attention_varlen import packed_on_cache
from wavegen.kernels.pieces import Offset, Piece, Rival, cut_pieces_on_cache, sort_pieces
from wavegen.runtime.calling.tape import derived, new_tensor

from . import tiles
from .arguments import LARGEST_CACHED_HEAD_DIM, OPTIONS_SCHEMA, Options, check_operands
from .cache import Cache, table_loop
from .decode_passes import MOST_QUERIES, decode_forward
from .passes import by_group, for_each
from .positions import check_offsets, check_on_cpu
from .varlen import check_packing, new_pieces

Tensor = torch.Tensor

_MANY_PAGES = 8  # in a step. They are slow to arrive, so a third stage is worth more than wide writes

_sort = wg.kernel(sort_pieces, grid={Piece: 1}, loop={Rival: 128})


@remembered
def _cut(paged: bool) -> Callable[..., None]:
    return wg.kernel(cut_pieces_on_cache, grid={Piece: 1}, loop={Offset: 128} | table_loop(paged))


@remembered
def _kernel(rows: int, keys: int, by_piece: bool, short_pages: bool) -> Callable[..., None]:
    outer = (Piece, G) if by_piece else (G, Piece)
    kernel = wg.kernel(packed_on_cache, grid=dict.fromkeys(outer, 1) | {M: rows, R: 1}, loop={N: keys})
    return kernel.configure(staged_writes=False) if short_pages else kernel


def prefill(
    q: Tensor,
    cache: Cache,
    offsets: Tensor,
    most_queries: int,
    options: Options,
    out: Tensor,
    lse: Tensor | None,
    decoded: int = 0,
) -> None:
    """q and `out` are `[1, H, rows, dim]`. It skips the sequences of up to `decoded` queries, unless they are wrong."""
    (_, heads, rows, depth), (pages, groups, _, width) = q.shape, cache.v.shape
    capacity, paged = cache.capacity, cache.page is not None
    block, step = tiles.forward_tiles(
        tiles.Problem(machine_for(q)[0], max(depth, width), most_queries, capacity, True, options.heavy)
    )
    step = 1 << step.bit_length() - 1 if paged else step  # so that pages of a power of two fill it
    pieces, left = new_pieces(offsets, rows, block), capacity if options.left is None else options.left
    sizes = pages, rows, capacity, left, decoded
    _cut(paged)(offsets, cache.lengths, cache.starts, cache.table, pieces, *sizes, block=block, page=cache.page)
    # Among many sequences that decode, most pieces are empty, and no long one must wait for those to be passed over.
    if is_sparse := bool(decoded) and len(offsets) > 2 * -(-rows // block):
        unsorted, pieces = pieces, new_pieces(offsets, rows, block)
        _sort(unsorted, pieces, pieces.shape[1])
    q, out, lse = (None if x is None else by_group(x, groups)[0] for x in (q, out, lse))  # type: ignore[assignment]
    _kernel(block, step, is_sparse, (cache.page or step) * _MANY_PAGES <= step)(
        *(q, cache.k, cache.v, cache.table, out, lse, pieces, block, capacity),
        *options.scalars,
        by_group(for_each(options.slopes, len(offsets) - 1, heads), groups),
        scoring=options.scoring(),
        page=cache.page,
    )


def _new_results(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, block_table: Tensor, _: int, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    options, (with_lse,) = Options.split(rest)
    check_operands(q.transpose(0, 1)[None], k, v, same_batch=False, largest_head_dim=LARGEST_CACHED_HEAD_DIM, narrow=())
    check_packing(q, cu_q, cu_k)
    Cache(k, v, block_table=block_table).check_shapes(q, cu_q.shape[0] - 1, "")
    options.check_tensors(q, k, cu_q.shape[0] - 1)
    rows, heads, _ = q.shape
    return new_tensor(q, (rows, heads, v.shape[3])), new_tensor(q, (heads, rows), torch.float32) if with_lse else None


def _check_elements(left: int | None, q: Tensor, k: Tensor, cu_q: Tensor, cu_k: Tensor, table: Tensor) -> None:
    check_offsets("cu_seqlens_q", len(q), cu_q)
    check_offsets("cu_seqlens_k", None, cu_k)
    Cache(k, k, cu_k.diff(), block_table=table).check_elements("cu_seqlens_k.diff()", cu_q.diff(), left)


def _run(*args: Any) -> tuple[Tensor, Tensor | None]:
    out, lse = results = _new_results(*args)
    q, k, v, cu_q, cu_k, table, most_queries, *rest = args
    options = Options.split(rest)[0].resolved(q.shape[2], max(len(q), k.shape[2] * table.shape[1]))
    check_on_cpu(partial(_check_elements, options.left), q, k, cu_q, cu_k, table)
    cache = Cache(k, v, derived(torch.diff, cu_k), block_table=table)
    q, out, lse = q.transpose(0, 1)[None], out.transpose(0, 1)[None], None if lse is None else lse[None]
    # The host does not know which sequences decode, so both kernels are launched, and each takes its own.
    decoded = max(most_queries, 1) if most_queries <= MOST_QUERIES else 1
    decode_forward(q, cache, options, (out, lse, None, None), cu_q, decoded)
    prefill(q, cache, cu_q, most_queries, options, out, lse, decoded)
    return results


attend_paged = LibraryOp(
    "attention_paged(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor block_table,"
    f" SymInt max_seqlen_q, {OPTIONS_SCHEMA}, bool with_lse) -> (Tensor, Tensor?)",
    _run,
    _new_results,
    autocast=Autocast(("q", "k", "v")),
)
