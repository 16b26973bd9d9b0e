"""`scaled_dot_product_attention`: torch's signature and meaning, on the kernels of `attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

import wavegen as wg
from wavegen.functional._autocast import autocast_dtype
from wavegen.functional._common import FLOATS, check_tensors

from .arguments import Options, checked_options, unwrapped
from .dense import attend

Tensor = torch.Tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch's, for query `[..., L, E]`, key `[..., S, E]` and value `[..., S, Ev]`, whose leading dims broadcast.

    A bool `attn_mask` keeps where it is True, and a float one is added to the scores. `is_causal` aligns the first
    query with the first key. With `enable_gqa`, the heads of key and value may divide those of query.
    """
    check_tensors(FLOATS, query=query, key=key, value=value)
    for name, flag in (("is_causal", is_causal), ("enable_gqa", enable_gqa)):
        if not isinstance(flag, bool):
            raise wg.Error(f"{name} must be True or False, not {flag!r}")
    leading, key_heads = _leading_dims(query, key, value, enable_gqa)
    queries, keys = query.shape[-2], key.shape[-2]
    right = queries - keys if is_causal else None
    if type(attn_mask).__name__ == "CausalBias":  # from torch.nn.attention.bias, which is slow to import
        right, attn_mask = _right_of(attn_mask, queries, keys, is_causal), None
    options = Options(None, right, *checked_options(False, None, unwrapped(scale), dropout_p=unwrapped(dropout_p))[2:])

    batches, heads = leading[:-1], leading[-1] if leading else 1
    mask = None if attn_mask is None else _as_scores(attn_mask, (*leading, queries, keys))
    is_bool = mask is not None and mask.dtype == torch.bool
    if (
        mask is not None
        and not is_bool
        and autocast_dtype(mask) != autocast_dtype(query)
        and mask.dtype != torch.float32
    ):
        raise wg.Error(f"attn_mask is {mask.dtype}, but must be bool, float32 or {query.dtype}, as query is")
    operands = (
        _as_heads(query, batches, heads),
        _as_heads(key, batches, key_heads),
        _as_heads(value, batches, key_heads),
    )
    # As in torch, the output lies as the query does, so that merging its heads takes no copy.
    by_token = query.dim() == 4 and not query.is_contiguous() and query.transpose(1, 2).stride(1) > query.stride(1)
    out = attend(*operands, mask if is_bool else None, None if is_bool else mask, options, by_token=by_token)[0]
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])


def _leading_dims(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[tuple[int, ...], int]:
    """Those of the result, whose last are the heads. Also gives how many heads key and value need."""
    shapes = query.shape, key.shape, value.shape

    def refusal(demand: str) -> wg.Error:
        return wg.Error(f"query {tuple(shapes[0])}, key {tuple(shapes[1])} and value {tuple(shapes[2])} {demand}")

    if min(len(shape) for shape in shapes) < 2 + enable_gqa:
        raise refusal(
            "must be [..., heads, length, dim] under enable_gqa" if enable_gqa else "must be [..., length, dim]"
        )
    if shapes[0][-1] != shapes[1][-1] or shapes[1][-2] != shapes[2][-2]:
        raise refusal("must be [..., L, E], [..., S, E] and [..., S, Ev]")
    rank = max(len(shape) for shape in shapes) - 2
    if not rank:
        return (), 1
    *batches, (heads, *shared) = zip(*[(1,) * (rank + 2 - len(shape)) + tuple(shape[:-2]) for shape in shapes])
    if enable_gqa and heads and any(not count or heads % count for count in shared):
        raise refusal("cannot be grouped: the heads of key and value must divide those of query")
    leading = [_broadcast(sizes) for sizes in (*batches, (heads,) if enable_gqa else (heads, *shared))]
    if any(size is None for size in leading):
        raise refusal("have leading dims that do not broadcast" + "; pass enable_gqa=True" * (leading[-1] is None))
    key_heads = _broadcast(shared)
    return tuple(leading), math.lcm(*shared) if key_heads is None else key_heads


def _broadcast(sizes: Sequence[int]) -> Any:
    """None if the sizes do not."""
    others = [size for size in sizes if size != 1]
    return 1 if not others else others[0] if all(size == others[0] for size in others) else None


def _as_heads(x: Tensor, batches: tuple[int, ...], heads: int) -> Tensor:
    """`[batch, heads, rows, columns]`. It is a view, unless the batch dims do not merge into one stride."""
    if x.dim() == 4 and x.shape[:2] == (*batches, heads):
        return x
    if x.dim() > 2 and x.shape[-3] not in (1, heads):
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    return x.expand(*batches, heads, -1, -1).reshape(math.prod(batches), heads, *x.shape[-2:])


def _as_scores(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    check_tensors((torch.bool, *FLOATS), attn_mask=mask)
    if mask.dim() > len(shape) or any(size not in (1, full) for size, full in zip(mask.shape[::-1], shape[::-1])):
        raise wg.Error(f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to the scores' {shape}")
    if mask.dim() <= 3 or len(shape) == 4:
        return mask if mask.dim() else mask[None]
    shared = all(size == 1 for size in mask.shape[:-3])
    return _as_heads(mask, mask.shape[:-3] if shared else shape[:-3], mask.shape[-3])


def _right_of(bias: Any, queries: int, keys: int, is_causal: bool) -> int:
    if is_causal or (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise wg.Error(f"a CausalBias as attn_mask must be for {queries} queries and {keys} keys, without is_causal")
    return 0 if bias.variant.name == "LOWER_RIGHT" else queries - keys
