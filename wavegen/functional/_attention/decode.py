"""`attention_decode`, and the op behind it: equally many queries for each sequence of a cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import wavegen as wg
from wavegen.functional._autocast import Autocast
from wavegen.functional._op import LibraryOp
from wavegen.runtime.calling.tape import derived, new_tensor
from wavegen.runtime.torch_link.eager import needs_gradient

from .arguments import (
    FP8,
    LARGEST_CACHED_HEAD_DIM,
    OPTIONS_SCHEMA,
    Options,
    check_operands,
    checked_options,
    with_scales,
)
from .cache import Cache
from .decode_passes import MOST_QUERIES, decode_forward
from .paged import prefill
from .passes import new_heads
from .positions import check_on_cpu

Tensor = torch.Tensor


def attention_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    block_table: Tensor | None = None,
    scale: float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> Tensor:
    """Causal attention of a few queries `[B, H, Sq, D]` on the first `lengths[b]` keys of a cache. It has no gradient.

    A cache is `[B, Hkv, S, D]`, or `[pages, Hkv, page, D]` with a `block_table` `[B, pages per sequence]`. `lengths`
    and the table are int32. The last query lies on the last key, and what is past that has no effect. An fp8 cache is
    multiplied by `k_scale` and `v_scale`, which broadcast to `[B, Hkv]`.
    """
    if needs_gradient(q, k_cache, v_cache):
        raise wg.Error("attention_decode has no gradient; call it under torch.no_grad(), or use attention")
    if lengths is None:
        raise wg.Error("lengths must be a torch tensor, not NoneType")
    options = with_scales(checked_options(True, None, scale), q, k_cache, v_cache, k_scale, v_scale)
    return attend_cached(q, k_cache, v_cache, lengths, None, block_table, None, *options, False, False)[0]


def _lengths_name(by_token: bool) -> str:
    return "cache_seqlens" if by_token else "lengths"


def check_cached(q: Tensor, cache: Cache, options: Options, by_token: bool) -> None:
    own_pages = cache.block_table is None and cache.batches is None
    check_operands(
        q,
        cache.k,
        cache.v,
        same_batch=own_pages and not by_token,
        largest_head_dim=LARGEST_CACHED_HEAD_DIM,
        names=("k_cache", "v_cache"),
    )
    if own_pages and cache.k.shape[0] < q.shape[0]:
        raise wg.Error(f"q has a batch of {q.shape[0]}, but the cache has only {cache.k.shape[0]}")
    cache.check_shapes(q, q.shape[0], _lengths_name(by_token))
    options.check_tensors(q, cache.k, q.shape[0])


def new_cached_results(q: Tensor, v: Tensor, with_lse: bool, by_token: bool) -> tuple[Tensor, Any]:
    out = new_heads(q, (*q.shape[:3], v.shape[3]), by_token)
    return out, new_tensor(q, q.shape[:3], torch.float32) if with_lse else None


def cached_forward(q: Tensor, cache: Cache, options: Options, with_lse: bool, by_token: bool) -> tuple[Tensor, Any]:
    """Many queries are packed, if their output lies as a pack does. The options are resolved."""
    batch, heads, queries, depth = q.shape
    if not by_token or queries <= MOST_QUERIES or cache.k.dtype in FP8 or not q.numel():
        results = new_cached_results(q, cache.v, with_lse, by_token)
        decode_forward(q, cache, options, (*results, None, None))
        return results

    def packed(x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]

    out = new_cached_results(q, cache.v, False, by_token)[0]
    lse = new_tensor(q, (1, heads, batch * queries), torch.float32) if with_lse else None
    offsets = derived(_multiples(queries, batch + 1), q)
    prefill(derived(packed, q), cache, offsets, queries, options, packed(out), lse)
    return out, None if lse is None else derived(partial(_by_batch, batch), lse)


def _multiples(step: int, count: int) -> Callable[[Tensor], Tensor]:
    return lambda like: torch.arange(0, step * count, step, dtype=torch.int32, device=like.device)


def _by_batch(batch: int, lse: Tensor) -> Tensor:
    return lse[0].unflatten(1, (batch, -1)).transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _parsed(args: tuple[Any, ...]) -> tuple[Tensor, Cache, Options, bool, bool]:
    q, cache, (options, (with_lse, by_token)) = args[0], Cache(*args[1:7]), Options.split(args[7:])
    check_cached(q, cache, options, by_token)
    return q, cache, options, with_lse, by_token


def _new_results(*args: Any) -> tuple[Tensor, Any]:
    q, cache, _, with_lse, by_token = _parsed(args)
    return new_cached_results(q, cache.v, with_lse, by_token)


def _run(*args: Any) -> tuple[Tensor, Any]:
    q, cache, options, with_lse, by_token = _parsed(args)
    options = options.resolved(q.shape[3], max(q.shape[2], cache.capacity))
    given = _lengths_name(by_token), q.shape[2], options.left
    check_on_cpu(lambda *tensors: Cache(*tensors).check_elements(*given), *cache)
    return cached_forward(q, cache, options, with_lse, by_token)


attend_cached = LibraryOp(
    "attention_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? lengths, Tensor? cache_leftpad,"
    f" Tensor? block_table, Tensor? cache_batch_idx, {OPTIONS_SCHEMA}, bool with_lse, bool by_token)"
    " -> (Tensor, Tensor?)",
    _run,
    _new_results,
    autocast=Autocast(("q", "k_cache", "v_cache")),
)
