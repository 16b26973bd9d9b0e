"""Runs the kernels for a few queries on many keys, on checked arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache

import torch

import wavegen as wg
from wavegen.functional._common import machine_for, power_of_two_above
from wavegen.kernels.attention import B, G, M, N
from wavegen.kernels.attention_decode import Part, decode, merge_parts
from wavegen.runtime.calling.tape import new_tensor

from .arguments import Options
from .passes import Results, by_group

Tensor = torch.Tensor

_MOST_QUERIES, _FEWEST_KEYS = 16, 512
# Three stages of this many elements of keys, and as many of values, let two workgroups share a multiprocessor.
_STEP_ELEMENTS, _STAGES, _WORKGROUPS_EACH = 8192, 3, 2
_OVERHEAD_KEYS = 256  # what starting and ending a part costs, in keys

_merge = wg.kernel(merge_parts, grid={B: 1, G: 1, M: 1}, loop={Part: 32})


def suits_decoding(q: Tensor, k: Tensor) -> bool:
    """Whether the dense kernel would leave most of a GPU's tile empty, for many steps."""
    return q.shape[2] <= _MOST_QUERIES and k.shape[2] >= _FEWEST_KEYS and not machine_for(q)[0].serial


@cache
def _kernel(rows: int, keys: int, stages: int | None) -> Callable[..., None]:
    return wg.kernel(decode, grid={B: 1, Part: 1, G: 1, M: rows}, loop={N: keys}).configure(stages=stages)


@lru_cache(maxsize=1024)
def _count_parts(tiles: int, keys: int, side_by_side: int) -> int:
    """The count that ends soonest, where workgroups run in rounds."""
    counts = range(1, max(1, min(keys // _OVERHEAD_KEYS, side_by_side)) + 1)
    return min(counts, key=lambda parts: -(-tiles * parts // side_by_side) * (keys / parts + _OVERHEAD_KEYS))


def decode_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    results: Results,
    lengths: Tensor | None = None,
    table: Tensor | None = None,
) -> None:
    (batch, heads, queries, depth), (_, groups, slots, width) = q.shape, v.shape
    if not batch * heads * queries:
        return
    if queries == 1:  # it lies on the last key
        options = options._replace(right=None)
    target, multiprocessors = machine_for(q)
    rows, capacity = heads // groups * queries, slots * (1 if table is None else table.shape[1])
    padded_dim = power_of_two_above(max(depth, width, 64))
    height = min(power_of_two_above(max(rows, 16)), 64 if padded_dim <= 128 else 32)
    kernel = _kernel(height, _STEP_ELEMENTS // padded_dim, _STAGES if target.copy_async else None)
    seen = capacity if options.left is None else min(capacity, options.left + queries)
    # Rounded, so that a cache that grows by a key a call seldom needs a new count.
    parts = _count_parts(batch * groups * -(-rows // height), seen - seen % 64, multiprocessors * _WORKGROUPS_EACH)

    def launch(*own: Tensor | None) -> None:
        kernel(
            q.unflatten(1, (groups, -1)),
            k,
            v,
            lengths,
            table,
            capacity,
            *own,
            *options.scalars,
            scoring=options.scoring(),
            page=None if table is None else slots,
        )

    (out, lse, *for_gradients), shape = results, (batch, groups, parts, rows)
    if parts == 1 and for_gradients[0] is None:
        launch(out.view(*shape, width), None if lse is None else lse.view(shape), None, None)
    else:
        sums = new_tensor(q, (*shape, width), torch.float32)
        peaks, totals = new_tensor(sums, shape), new_tensor(sums, shape)
        launch(sums, None, peaks, totals)
        merged = (batch, groups, rows)
        finished = out.view(*merged, width), None if lse is None else lse.view(merged)
        statistics = (by_group(x, groups) for x in for_gradients)
        _merge(sums, peaks, totals, *finished, *statistics, *options.scalars[:2], scoring=options.scoring())
