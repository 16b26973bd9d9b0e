"""Runs the kernels for a few queries on many keys, on checked arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch

import wavegen as wg
from wavegen.functional._common import machine_for, power_of_two_above
from wavegen.kernels.attention import B, G, M, N, R, attention
from wavegen.kernels.attention_decode import Part, decode, merge_parts
from wavegen.runtime.calling.tape import new_tensor

from .arguments import Options, score_shape
from .cache import Cache, table_loop
from .passes import Call, Results, by_group, for_each

Tensor = torch.Tensor

MOST_QUERIES, _FEWEST_KEYS = 16, 512
# Three stages of this many bytes of keys, and as many of values, let two workgroups share a multiprocessor.
_STEP_BYTES, _STAGES, _WORKGROUPS_EACH = 16384, 3, 2
_OVERHEAD_KEYS = 256  # what starting and ending a part costs, in keys

_merge = wg.kernel(merge_parts, grid={B: 1, G: 1, M: 1}, loop={Part: 32})
_dense = wg.kernel(attention, grid={B: 1, G: 1, M: None, R: 1}, loop={N: None})


def suits_decoding(q: Tensor, k: Tensor) -> bool:
    """Whether the dense kernel would leave most of a GPU's tile empty, for many steps."""
    return q.shape[2] <= MOST_QUERIES and k.shape[2] >= _FEWEST_KEYS and not machine_for(q)[0].serial


@cache
def _kernel(rows: int | None, keys: int, stages: int | None, paged: bool) -> Callable[..., None]:
    """With no tile of rows they are held whole, and then a converted cache goes to the MMAs from registers."""
    grid = {B: 1, Part: 1, G: 1} | ({M: rows} if rows else {})
    kernel = wg.kernel(decode, grid=grid, loop={N: keys} | table_loop(paged))
    return kernel.configure(stages=stages, waves=None if rows else 4)


@lru_cache(maxsize=1024)
def _count_parts(tiles: int, keys: int, side_by_side: int) -> int:
    """The count that ends soonest, where workgroups run in rounds."""
    counts = range(1, max(1, min(keys // _OVERHEAD_KEYS, side_by_side)) + 1)
    return min(counts, key=lambda parts: -(-tiles * parts // side_by_side) * (keys / parts + _OVERHEAD_KEYS))


def decode_forward(
    q: Tensor, cache: Cache, options: Options, results: Results, offsets: Tensor | None = None, most_queries: int = 0
) -> None:
    """With `offsets`, q and the results are one pack, of whose sequences this takes those of up to `most_queries`."""
    (batch, heads, queries, depth), (_, groups, _, width) = q.shape, cache.v.shape
    if not batch * heads * queries:
        return
    if offsets is not None:
        batch, queries = len(offsets) - 1, most_queries
    if queries == 1 and (options.right or 0) >= 0:  # it lies on the last key
        options = options._replace(right=None)
    target, multiprocessors = machine_for(q)
    rows, capacity = heads // groups * queries, cache.capacity
    padded_dim = power_of_two_above(max(depth, width, 64))
    height = min(power_of_two_above(max(rows, 16)), 64 if padded_dim <= 128 else 32)
    is_fp8 = cache.k.dtype != q.dtype
    whole = is_fp8 and q.itemsize == 2 and rows <= 16 and padded_dim <= 256 and not target.serial
    step = min(max(_STEP_BYTES // (padded_dim * (1 if whole else q.itemsize)), 16), 128)
    kernel = _kernel(None if whole else height, step, _STAGES if target.copy_async else None, cache.page is not None)
    scoring = options.scoring(biased=is_fp8)  # whose scale is not the host's
    seen = capacity if options.left is None else min(capacity, options.left + queries)
    # Rounded, so that a cache that grows by a key a call seldom needs a new count.
    parts = _count_parts(batch * groups * -(-rows // height), seen - seen % 64, multiprocessors * _WORKGROUPS_EACH)

    def launch(*own: Tensor | None) -> None:
        kernel(
            by_group(q, groups),
            cache.k,
            cache.v,
            offsets,
            cache.lengths,
            cache.starts,
            cache.table,
            *(for_each(x, batch, groups) for x in (options.k_scale, options.v_scale)),
            *own,
            *(batch, parts, rows, queries, capacity),
            *options.scalars,
            by_group(for_each(options.slopes, batch, heads), groups),
            scoring=scoring,
            page=cache.page,
        )

    out, lse, *for_gradients = (by_group(x, groups) for x in results)
    if parts == 1 and for_gradients[0] is None:
        launch(out, lse, None, None, None)
    else:
        sums = new_tensor(q, (batch, groups, parts, rows, width), torch.float32)
        by_part = sums, new_tensor(sums, sums.shape[:4]), new_tensor(sums, sums.shape[:4])
        launch(None, None, *by_part)
        _merge(*by_part, offsets, out, lse, *for_gradients, queries, *options.scalars[:2], scoring=scoring)


def masked_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None, options: Options, results: Results
) -> None:
    """What `decode` does not take goes to the dense kernel, whose keys the compiler splits.

    With one query, a group's heads stand in for the queries, so that each key is loaded once.
    """
    (_, heads, queries, _), groups = q.shape, k.shape[1]
    knows_its_row = options.left is not None or (options.right or 0) < 0 or options.slopes is not None
    by_head = options.seeds is not None or (mask is not None and score_shape(mask)[1] > groups)
    if queries == 1 and heads > groups and not (knows_its_row or by_head):

        def folded(x: Tensor | None) -> Any:
            return None if x is None else by_group(x, groups).squeeze(3)

        q, out, lse, peaks, shifts = map(folded, (q, *results))
        options, results = options._replace(right=None), (out, lse, peaks, shifts)
        if bias is not None and score_shape(bias)[1] == heads:
            bias = folded(bias.view(score_shape(bias)))
    call = Call.of(q, k, v, mask, bias, options)
    call.launch(_dense, *map(call.grouped, results))
