"""Runs the selection for causal `topk_attention`. `kernels/topk_selection.py` explains its terms."""

from __future__ import annotations

from typing import NamedTuple

import torch

import wavegen as wg
from wavegen.functional._common import rounded_up
from wavegen.kernels import topk_selection as kernels
from wavegen.kernels.attention import B, G
from wavegen.kernels.topk_attention import BLOCK
from wavegen.kernels.topk_selection import Best, Chunk, Earlier, Halving, KeyChunk, Slot, Within
from wavegen.language.torch_op.base import Op
from wavegen.runtime.calling.tape import new_tensor

from .dynamic_mask import by_importance, is_never_kept

Tensor = torch.Tensor

_merge_best = wg.kernel(kernels.merge_best, grid={B: 1, G: 1, KeyChunk: 1, Best: 128}, loop={Halving: 1})
_mark_entries = wg.kernel(
    kernels.mark_entries, grid={B: 1, G: 1, KeyChunk: 1, Within: 128}, loop={Halving: 1, Earlier: 64}
)
_assign_slots = wg.kernel(kernels.assign_slots, grid={B: 1, G: 1, Chunk: 1, Slot: 128}, loop={Halving: 1})
_bound_rows = wg.kernel(kernels.bound_rows, grid={B: 1, G: 1, Chunk: 1, Within: 128}, loop={Halving: 1})
_fill_slots = wg.kernel(kernels.fill_slots, grid={B: 1, G: 1, Slot: 32})


class Selection(NamedTuple):
    keep: int
    # For each slot, as `[B, Hkv, chunks, slots]`:
    keys: Tensor
    biases: Tensor
    starts: Tensor
    ends: Tensor
    # For each row, as `[B, Hkv, chunks, rows of a chunk]`:
    firsts: Tensor
    stops: Tensor

    def gathered(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        slot_k, slot_v = (new_tensor(x, (*self.keys.shape, x.shape[3])) for x in (k, v))
        _fill_slots(k, v, self.keys.flatten(2), slot_k.flatten(2, 3), slot_v.flatten(2, 3))
        return slot_k, slot_v


def select(importance: Tensor, keep: int, queries: int) -> Selection:
    """`keep` is from 1 to the number of keys."""
    return Selection(keep, *_select(importance, keep, queries))


def _new_tables(importance: Tensor, keep: int, queries: int) -> tuple[Tensor, ...]:
    length = rounded_up(keep, 2 * BLOCK)  # with at least `keep` rows to a chunk, there are about two slots to a row
    by_chunk = *importance.shape[:2], (queries + length - 1) // length
    by_slot, by_row = (*by_chunk, rounded_up(keep + length, BLOCK)), (*by_chunk, length)
    dtypes = torch.int32, torch.float32, *[torch.int32] * 4
    return tuple(importance.new_empty(shape, dtype=dtype) for shape, dtype in zip([by_slot] * 4 + [by_row] * 2, dtypes))


def _fill_tables(importance: Tensor, keep: int, queries: int) -> tuple[Tensor, ...]:
    tables = slot_keys, biases, starts, ends, firsts, stops = _new_tables(importance, keep, queries)
    (batch, groups, chunks, length), keys = firsts.shape, importance.shape[2]
    padding = (queries - keys) % length
    chunks_before = (keys + padding - queries) // length
    places = (chunks_before + chunks) * length

    ordered, order = by_importance(importance)
    ranked = torch.arange(keys, 0, -1, dtype=torch.int32, device=order.device) * ~is_never_kept(ordered)
    merits = ranked.new_zeros((batch, groups, places))
    merits[..., padding : padding + keys].scatter_(-1, order, ranked)
    merits = merits.unflatten(2, (-1, length))
    best = _best_so_far(merits, keep)

    marks = merits.new_zeros((2, batch, groups, places + 4))
    _mark_entries(merits, merits, best, *marks, keep.bit_length())
    # One long scan is much faster than a few side by side. No row's first element is marked.
    counts = marks.view(-1).cumsum(0, dtype=torch.int32).view_as(marks)
    entered, up_to_merit = counts - counts[..., :1]

    _assign_slots(
        importance,
        order,
        merits,
        best,
        entered,
        up_to_merit,
        slot_keys,
        biases,
        starts,
        ends,
        chunks_before,
        padding,
        entered.shape[2].bit_length(),
    )
    _bound_rows(entered, ends, firsts, stops, keep, chunks_before, keep.bit_length())
    return tables


def _best_so_far(merits: Tensor, keep: int) -> Tensor:
    """The `keep` highest merits up to the end of each chunk but the last, ascending."""
    best, distance = merits.sort().values[..., -keep:].contiguous(), 1
    spare = torch.empty_like(best)
    while distance < merits.shape[2] - 1:
        _merge_best(best, spare, distance, keep.bit_length())
        best, spare, distance = spare, best, 2 * distance
    return best


_select = Op(
    "wavegen::topk_selection",
    f"(Tensor importance, SymInt keep, SymInt queries) -> ({', '.join(['Tensor'] * 6)})",
    _fill_tables,
    _new_tables,
)
