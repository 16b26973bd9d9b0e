"""`attention_decode`: its arguments and their checks."""

from __future__ import annotations

import torch

import wavegen as wg

from ._attention import check_operands, checked_options
from ._common import check_indices
from ._decode_passes import decode_forward

_PAGE_GRANULE = 16


def attention_decode(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, lengths: torch.Tensor, *,
    block_table: torch.Tensor | None = None, scale: float | None = None,
) -> torch.Tensor:  # fmt: skip
    """Causal attention of a few queries `[B, H, Sq, D]` on the first `lengths[b]` keys of a cache. It has no gradient.

    A cache is `[B, Hkv, S, D]`, or `[pages, Hkv, page, D]` with a `block_table` `[B, pages per sequence]`. `lengths`
    and the table are int32. The last query lies on the last key, and what is past that has no effect.
    """
    check_operands(q, k_cache, v_cache, same_batch=block_table is None)
    check_indices(q, lengths=lengths)
    if lengths.shape != q.shape[:1]:
        raise wg.Error(f"lengths has shape {tuple(lengths.shape)}, but must be [{len(q)}], one for each batch of q")
    if block_table is not None:
        check_indices(q, block_table=block_table)
        if block_table.dim() != 2 or len(block_table) != len(q):
            raise wg.Error(f"block_table has shape {tuple(block_table.shape)}, but must be [{len(q)}, pages for each]")
        if not k_cache.shape[2] or k_cache.shape[2] % _PAGE_GRANULE:
            raise wg.Error(f"k_cache has pages of {k_cache.shape[2]} keys, not a positive multiple of {_PAGE_GRANULE}")
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k_cache, v_cache)):
        raise wg.Error("attention_decode has no gradient; call it under torch.no_grad(), or use attention")
    options = checked_options(q.shape[3], longest=0, causal=True, window=None, scale=scale)
    return decode_forward(q, k_cache, v_cache, options, lengths, block_table)[0]
