"""The op that puts new keys and values into a cache, with rotary embeddings, and attends to the result."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache as remembered
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version

import wavegen as wg
from wavegen.functional._common import FLOATS, check_same_dtype, check_tensors
from wavegen.functional._op import LibraryOp
from wavegen.kernels.attention import B, G, R
from wavegen.kernels.kv_cache import Rotary, Token, append
from wavegen.runtime.calling.tape import inspected, new_tensor

from .arguments import OPTIONS_SCHEMA, Options
from .cache import Cache, table_loop
from .decode import cached_forward, check_cached, new_cached_results
from .passes import by_group, new_heads
from .positions import check_on_cpu, check_within

Tensor = torch.Tensor


class _New(NamedTuple):
    k: Tensor
    v: Tensor
    cos: Any
    sin: Any
    interleaved: bool

    def positions(self, q: Tensor, options: Options) -> int:
        """How many rows of `cos` a sequence needs, from its length on."""
        return max(self.k.shape[2], q.shape[2] if options.limited else 1)

    def check(self, q: Tensor, cache: Cache, options: Options) -> None:
        check_tensors(FLOATS, q=q, k=self.k, v=self.v)
        check_same_dtype(q=q, k=self.k, v=self.v)
        for name, x, cached in (("k", self.k, cache.k), ("v", self.v, cache.v)):
            batch, heads, length, dim = q.shape[0], cached.shape[1], self.k.shape[2], cached.shape[3]
            if x.shape != (batch, heads, length, dim):
                shape = tuple(x.transpose(1, 2).shape)
                raise wg.Error(f"{name} has shape {shape}, but must be {[batch, length, heads, dim]}")
        if self.k.shape[2] > cache.capacity:
            raise wg.Error(f"k has {self.k.shape[2]} new keys, but the cache holds {cache.capacity} for a sequence")
        if self.cos is not None or self.sin is not None:
            check_tensors(FLOATS, q=q, rotary_cos=self.cos, rotary_sin=self.sin)
            if self.cos.dim() != 2 or self.cos.shape != self.sin.shape or 2 * self.cos.shape[1] > q.shape[3]:
                raise wg.Error(
                    f"rotary_cos {tuple(self.cos.shape)} and rotary_sin {tuple(self.sin.shape)} must both be"
                    f" [positions, pairs], with at most {q.shape[3] // 2} pairs"
                )
            if (rows := self.cos.shape[0]) < (needed := self.positions(q, options)):
                raise wg.Error(f"rotary_cos has {rows} rows, but the new tokens alone have {needed} positions")


@remembered
def _kernel(tokens: int, paged: bool) -> Callable[..., None]:
    return wg.kernel(append, grid={B: 1, G: 1, Token: tokens}, loop={R: 1} | table_loop(paged))


def _parsed(args: tuple[Any, ...]) -> tuple[Tensor, Cache, _New, Options]:
    q, cache, new, options = args[0], Cache(*args[1:7]), _New(*args[7:12]), Options(*args[12:])
    check_cached(q, cache, options, by_token=True)
    new.check(q, cache, options)
    return q, cache, new, options


def _new_results(*args: Any) -> tuple[Tensor, Tensor]:
    return new_cached_results(args[0], _parsed(args)[1].v, with_lse=True, by_token=True)


def _check_elements(queries: int, left: int | None, added: int, last_position: int | None, *tensors: Any) -> None:
    cache = Cache(*tensors)
    cache.check_elements("cache_seqlens", queries, left, added)
    if last_position is not None and cache.lengths is not None:
        check_within("cache_seqlens", cache.lengths, last_position, "or rotary_cos has no row for a new position")


def _run(*args: Any) -> tuple[Tensor, Tensor]:
    q, cache, new, options = _parsed(args)
    (batch, _, queries, depth), (_, groups, added, _) = q.shape, new.k.shape
    options = options.resolved(depth, max(queries, cache.capacity))
    rotary = None if new.cos is None else Rotary(2 * new.cos.shape[1], new.interleaved, options.limited)
    last_position = None if rotary is None else len(new.cos) - new.positions(q, options)
    check_on_cpu(partial(_check_elements, queries, options.left, added, last_position), *cache)

    turned, ends = new_heads(q, q.shape, by_token=True) if rotary else None, new_tensor(q, (batch,), torch.int32)
    tokens = max(added, queries if rotary else 1, 1)
    _kernel(1 if tokens == 1 else 16, cache.page is not None)(
        *(by_group(q, groups), new.k, new.v, cache.k, cache.v, cache.lengths, cache.starts, cache.table),
        *(new.cos, new.sin, by_group(turned, groups), ends, tokens, cache.capacity),
        page=cache.page,
        rotary=rotary,
    )
    inspected(lambda *caches: increment_version(caches), cache.k, cache.v)  # which a replayed launch does not do
    q = q if turned is None else turned
    return cached_forward(q, cache._replace(lengths=ends), options, with_lse=True, by_token=True)


# torch.compile takes no optional result from an op that writes in place.
append_and_attend = LibraryOp(
    "attention_append(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor cache_seqlens, Tensor? cache_leftpad,"
    " Tensor? block_table, Tensor? cache_batch_idx, Tensor k, Tensor v, Tensor? rotary_cos, Tensor? rotary_sin,"
    f" bool rotary_interleaved, {OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
    _run,
    _new_results,
    mutated=("k_cache", "v_cache"),
)
