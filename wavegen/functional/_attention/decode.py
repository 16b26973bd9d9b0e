"""`attention_decode`: its arguments and their checks."""

from __future__ import annotations

import torch

import wavegen as wg
from wavegen.functional._autocast import Autocast
from wavegen.functional._common import check_indices
from wavegen.functional._op import LibraryOp
from wavegen.runtime.torch_link.eager import needs_gradient

from .arguments import Options, check_operands, checked_options
from .decode_passes import decode_forward
from .passes import new_results

Tensor = torch.Tensor

_PAGE_GRANULE = 16


def attention_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    block_table: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Causal attention of a few queries `[B, H, Sq, D]` on the first `lengths[b]` keys of a cache. It has no gradient.

    A cache is `[B, Hkv, S, D]`, or `[pages, Hkv, page, D]` with a `block_table` `[B, pages per sequence]`. `lengths`
    and the table are int32. The last query lies on the last key, and what is past that has no effect.
    """
    if needs_gradient(q, k_cache, v_cache):
        raise wg.Error("attention_decode has no gradient; call it under torch.no_grad(), or use attention")
    return _decode(q, k_cache, v_cache, lengths, block_table, checked_options(True, None, scale).scale)


def _new_output(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, block_table: Tensor | None, scale: float | None
) -> Tensor:
    check_operands(q, k_cache, v_cache, same_batch=block_table is None)
    check_indices(q, lengths=lengths)
    if lengths.shape != q.shape[:1]:
        raise wg.Error(f"lengths has shape {tuple(lengths.shape)}, but must be [{len(q)}], one for each batch of q")
    if block_table is not None:
        check_indices(q, block_table=block_table)
        if block_table.dim() != 2 or block_table.shape[0] != q.shape[0]:
            raise wg.Error(f"block_table has shape {tuple(block_table.shape)}, but must be [{len(q)}, pages for each]")
        if not k_cache.shape[2] or k_cache.shape[2] % _PAGE_GRANULE:
            raise wg.Error(f"k_cache has pages of {k_cache.shape[2]} keys, not a positive multiple of {_PAGE_GRANULE}")
    return new_results(q, v_cache)[0]


def _run(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, block_table: Tensor | None, scale: float | None
) -> Tensor:
    out = _new_output(q, k_cache, v_cache, lengths, block_table, scale)
    options = Options(None, 0, scale, None).resolved(q.shape[3], longest=0)
    decode_forward(q, k_cache, v_cache, options, (out, None, None, None), lengths, block_table)
    return out


_decode = LibraryOp(
    "attention_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? block_table, float? scale)"
    " -> Tensor",
    _run,
    _new_output,
    autocast=Autocast(("q", "k_cache", "v_cache")),
)
