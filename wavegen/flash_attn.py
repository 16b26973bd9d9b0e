"""FlashAttention-2's functions, with its signatures, layouts and meanings, on wavegen's kernels.

Tensors are `[batch, length, heads, dim]`, or `[total, heads, dim]` where sequences are packed. `causal` and
`window_size` align the last query with the last key, and a negative side of the window is no limit. `alibi_slopes` is
f32 `[heads]` or `[batch, heads]`. Gradients always repeat bit for bit, whatever `deterministic` says.
"""

from __future__ import annotations

from typing import Any

import numpy
import torch
from torch import Tensor

from wavegen import Error
from wavegen.functional._attention.append import append_and_attend
from wavegen.functional._attention.arguments import Options, checked_options, unwrapped, with_scales
from wavegen.functional._attention.decode import attend_cached
from wavegen.functional._attention.dense import attend
from wavegen.functional._attention.paged import attend_paged
from wavegen.functional._attention.varlen import attend_packed, check_longest
from wavegen.functional._attention.weights import padded, positions_in_sequences, signed_weights
from wavegen.functional._autocast import autocast_device, autocast_dtype
from wavegen.functional._common import FLOATS, check_number, check_tensors, is_count
from wavegen.runtime.torch_link.eager import needs_gradient

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Window = tuple[int, int]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `return_attn_probs`, it also gives the log-sum-exp `[batch, heads, length]` and a third tensor.

    That is empty without dropout. With it, it holds the weights, negative where they are dropped, as tests need them.
    """
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k, v = _heads_first("q", q), _heads_first("k", k), _heads_first("v", v)
    options = with_scales(options, q, k, v, None, None).seeded(q, head_axes=2)
    out, lse = attend(q, k, v, None, None, options, bool(return_attn_probs), by_token=True)
    if lse is None or not dropout_p:
        return _results(out.transpose(1, 2), lse)

    def again(v: Tensor, options: Options) -> Tensor:
        return attend(q, k, v.transpose(1, 2), None, None, options)[0]

    positions = torch.arange(k.shape[2], device=k.device)
    return out.transpose(1, 2), lse, signed_weights(again, k.transpose(1, 2), positions, k.shape[2], options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv `[batch, length, 3, heads, dim]`."""
    q, k, v = _unstacked("qkv", qkv, "batch, length")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on kv `[batch, length, 2, heads, dim]`."""
    k, v = _unstacked("kv", kv, "batch, length")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences. The log-sum-exp is `[heads, total]`.

    With a `block_table`, k and v are `[pages, page, heads, dim]`, a sequence has as many keys as its offsets in
    `cu_seqlens_k` are apart, and there is no gradient.
    """
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    max_q, max_k, with_lse = _plain(max_seqlen_q), _plain(max_seqlen_k), bool(return_attn_probs)
    _check_rank("q", q, "total, heads, dim")
    if block_table is not None:
        if dropout_p:
            raise Error("dropout_p is not supported with a block_table")
        check_longest(max_q, max_k)
        k, v = _heads_first("k", k), _heads_first("v", v)
        return _results(*attend_paged(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, max_q, *options, with_lse))
    packing = cu_seqlens_q, cu_seqlens_k, max_q, max_k
    options = with_scales(options, q, k, v, None, None).seeded(q, head_axes=1)
    out, lse = attend_packed(q, k, v, *packing, options, with_lse)
    if lse is None or not dropout_p:
        return _results(out, lse)

    def again(v: Tensor, options: Options) -> Tensor:
        return attend_packed(q, k, v, *packing, options, False)[0]

    weights = signed_weights(again, k, positions_in_sequences(cu_seqlens_k, k.shape[0]), max_k, options)
    return out, lse, padded(weights, cu_seqlens_q, max_q).transpose(1, 2)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv `[total, 3, heads, dim]`."""
    q, k, v = _unstacked("qkv", qkv, "total")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on kv `[total, 2, heads, dim]`."""
    k, v = _unstacked("kv", kv, "total")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches from slot `cache_seqlens` on, and attends to all keys up to the last of those.

    `cache_seqlens` counts the left padding, and not the new keys. It is also the rotary position of the first new key
    and of the first query. Later queries have the same one, unless there is a window or `causal`. There is no gradient.
    """
    options = _options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if not is_count(num_splits) or num_splits < 0:
        raise Error(f"num_splits must be an int that is not negative, not {num_splits!r}")
    q, k_cache, v_cache = _heads_first("q", q), _heads_first("k_cache", k_cache), _heads_first("v_cache", v_cache)
    lengths: Any = cache_seqlens if isinstance(cache_seqlens, Tensor) else _plain(cache_seqlens)
    if is_count(lengths):
        is_paged = isinstance(block_table, Tensor) and block_table.dim() == 2
        room = k_cache.shape[2] * (block_table.shape[1] if block_table is not None and is_paged else 1)
        room = room if k is None else max(room - _heads_first("k", k).shape[2], 0)
        if not 0 <= lengths <= room:
            raise Error(f"cache_seqlens is {lengths}, but must be from 0 to {room}, or the keys overrun the cache")
        lengths = torch.full((q.shape[0],), lengths, dtype=torch.int32, device=q.device)
    cache = k_cache, v_cache, lengths, cache_leftpad, block_table, cache_batch_idx
    if k is None and v is None:
        if rotary_cos is not None or rotary_sin is not None:
            raise Error("rotary_cos and rotary_sin are supported only with new keys and values, k and v")
        out, lse = attend_cached(q, *cache, *options, bool(return_softmax_lse), True)
    else:
        if lengths is None:
            raise Error("k and v are appended at cache_seqlens, so that must be given")
        if needs_gradient(k_cache, v_cache):
            raise Error("the cache requires grad, and autograd cannot follow an append; call under torch.no_grad()")
        q, k, v = (_cast_for(k_cache, x) for x in (q, _heads_first("k", k), _heads_first("v", v)))
        out, lse = append_and_attend(q, *cache, k, v, rotary_cos, rotary_sin, bool(rotary_interleaved), *options)
    return (out.transpose(1, 2), lse) if return_softmax_lse else out.transpose(1, 2)


def _options(dropout_p: float, scale: float | None, causal: bool, window: Any, softcap: float, slopes: Any) -> Options:
    window = [_plain(side) for side in window] if isinstance(window, tuple | list) else _plain(window)
    if not isinstance(window, list) or len(window) != 2 or not (is_count(window[0]) and is_count(window[1])):
        raise Error(f"window_size must be two ints (left, right), with -1 for no limit, not {window!r}")
    if needs_gradient(slopes):
        raise Error("alibi_slopes requires grad, but gets no gradient; detach it")
    sides = None if window[0] < 0 else window[0], None if window[1] < 0 else window[1]
    scale, softcap, dropout_p = unwrapped(scale), unwrapped(softcap), unwrapped(dropout_p)
    scale = None if scale is None else check_number("softmax_scale", scale)
    cap = None if check_number("softcap", softcap) <= 0 else softcap
    return Options(*checked_options(bool(causal), sides, scale, cap, dropout_p=dropout_p)[:6], slopes)


def _cast_for(cache: Tensor, x: Tensor) -> Tensor:
    """Autocast cannot cast a cache that is written, so the other operands take its dtype."""
    if not autocast_device(x) or x.dtype not in FLOATS:
        return x
    return x.to(cache.dtype if cache.dtype in FLOATS else autocast_dtype(x))


def _check_rank(name: str, x: Any, axes: str) -> None:
    if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
        check_tensors(FLOATS, **{name: x})
    if x.dim() != axes.count(",") + 1:
        raise Error(f"{name} must be [{axes}], but has shape {tuple(x.shape)}")


def _heads_first(name: str, x: Any) -> Tensor:
    _check_rank(name, x, "batch, length, heads, dim")
    return x.transpose(1, 2)


def _unstacked(name: str, x: Tensor, leading: str) -> tuple[Tensor, ...]:
    _check_rank(name, x, axes := f"{leading}, {len(name)}, heads, dim")
    if x.shape[-3] != len(name):
        raise Error(f"{name} must be [{axes}], but has shape {tuple(x.shape)}")
    return x.unbind(-3)


def _plain(x: Any) -> Any:
    """FlashAttention takes an int from torch or NumPy too, such as `lengths.max()`."""
    return x.tolist() if isinstance(x, Tensor | numpy.ndarray | numpy.integer) else x


def _results(out: Tensor, lse: Tensor | None) -> Any:
    return out if lse is None else (out, lse, out.new_empty(0))
