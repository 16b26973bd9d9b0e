"""`attention`, and its ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import wavegen as wg
from wavegen.functional._autocast import Autocast
from wavegen.functional._common import new_gradients
from wavegen.functional._op import LibraryOp
from wavegen.language.torch_op.base import Gradient
from wavegen.runtime.torch_link.eager import needs_gradient

from . import passes
from .arguments import (
    FP8,
    OPTIONS_SCHEMA,
    Options,
    check_mask_and_bias,
    check_operands,
    checked_options,
    score_shape,
    with_scales,
)
from .cache import Cache
from .decode_passes import decode_forward, masked_forward, suits_decoding
from .sharding import is_sharded, sharded_attention

Tensor = torch.Tensor

_AUTOCAST = Autocast(("q", "k", "v"), ("bias",))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | wg.BlockMask | None = None,
    bias: Tensor | None = None,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    dropout_p: float = 0.0,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> Any:
    """`softmax(scale * q @ k.T + bias) @ v` for q `[B, H, Sq, D]`, k `[B, Hkv, Sk, D]` and v `[B, Hkv, Sk, E]`.

    `mask` keeps where it is True. It and `bias` are `[B or 1, H or Hkv or 1, Sq or 1, Sk or 1]`. `causal` and
    `window=(left, right)` align the last query with the last key, where torch's `is_causal` aligns the first.
    `softcap=c` turns a score s into `c * tanh(s / c)`, before the bias. A row with no key gives zeros. With
    `return_lse`, the result is a pair whose second part is each row's log-sum-exp, in f32. k and v may be fp8, and
    are then multiplied by `k_scale` and `v_scale`, which broadcast to `[B, Hkv]`.
    """
    options = with_scales(
        checked_options(causal, window, scale, softcap, return_lse, dropout_p), q, k, v, k_scale, v_scale
    )
    out, lse = attend(q, k, v, mask, bias, options, return_lse)
    return (out, lse) if return_lse else out


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    bias: Tensor | None,
    options: Options,
    with_lse: bool = False,
    by_token: bool = False,
) -> tuple[Tensor, Any]:
    """`attention` with checked options. With `by_token`, the output and the gradients lie as `[B, S, H, dim]`."""
    options = options.seeded(q, head_axes=2)
    if is_sharded(q, k, v, mask, bias):
        q, k, v, bias = _AUTOCAST.applied(("q", "k", "v", "bias"), (q, k, v, bias))  # their checks come before the op
        return sharded_attention(_attend, q, k, v, mask, bias, options, with_lse)
    return _attend(q, k, v, mask, bias, options, with_lse, by_token)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    bias: Tensor | None,
    options: Options,
    with_lse: bool,
    by_token: bool = False,
) -> tuple[Tensor, Tensor | None]:
    tracked = needs_gradient(q, k, v, bias)
    if tracked and isinstance(mask, Tensor) and mask.dtype == torch.bool:
        mask = wg.BlockMask._of(mask)  # so that both passes share one summary
    return _forward(q, k, v, mask, bias, *options, with_lse, tracked, by_token)[:2]


def _new_results(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None, *rest: Any) -> passes.Results:
    options, flags = Options.split(rest)
    check_operands(q, k, v)
    check_mask_and_bias(q, k, mask, bias)
    options.check_tensors(q, k, q.shape[0])
    return passes.new_results(q, v, *flags)


def _run_forward(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None, *rest: Any) -> passes.Results:
    results = _new_results(q, k, v, mask, bias, *rest)
    options, (_, for_gradients, _) = Options.split(rest)
    # The backward pass reads dequantised keys, and both passes must round a score alike.
    plain = mask is None and bias is None and options.seeds is None and not (for_gradients and k.dtype in FP8)
    if not suits_decoding(q, k):
        passes.forward(passes.Call.of(q, k, v, mask, bias, options), results)
    elif plain:
        decode_forward(q, Cache(k, v), options.resolved(q.shape[3], max(q.shape[2], k.shape[2])), results)
    else:
        masked_forward(q, k, v, mask, bias, options, results)
    return results


def _new_gradients(operands: Sequence[Tensor], wanted: Sequence[bool], by_token: bool) -> tuple[Any, ...]:
    return tuple(passes.new_heads(x, x.shape, by_token) if wants else None for x, wants in zip(operands, wanted))


def _run_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    bias: Tensor | None,
    out: Tensor,
    peaks: Tensor,
    shifts: Tensor,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    options, (by_token, *wanted) = Options.split(rest)
    call = passes.Call.of(q, k, v, mask, bias, options)
    d_q, d_k, d_v = _new_gradients((q, k, v), wanted, by_token)
    rows = passes.backward_rows(call, out, peaks, shifts, d_out, d_lse)
    passes.query_gradient(call, rows, d_q)
    return d_q, d_k, d_v, passes.key_gradients(call, rows, d_k, d_v, bias if rest[-1] else None)


def _gradients(
    wanted: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    *options, _, for_gradients, by_token, out, _, peaks, shifts, d_out, d_lse, _, _ = rest
    mask = None if mask is None else wg.BlockMask._of(mask)  # so that the kernels share one summary
    if not for_gradients:  # the graph was traced for inference
        peaks, shifts = _forward(q, k, v, mask, bias, *options, False, True, False)[2:]
    for_bias = bias is not None and wanted[4]
    for_keys = bias is not None and for_bias and bias.shape[-1] == k.shape[2]
    d_q, d_k, d_v, d_bias = _backward(
        q, k, v, mask, bias, out, peaks, shifts, d_out, d_lse, *options, by_token, *wanted[:3], for_keys
    )
    return d_q, d_k, d_v, None, _row_bias_gradient(bias, shifts, d_lse) if for_bias and not for_keys else d_bias


def _row_bias_gradient(bias: Any, shifts: Tensor, d_lse: Tensor | None) -> Tensor:
    """What is added to all of a row's scores moves only its log-sum-exp. An empty row's shift is infinite."""
    if d_lse is None:
        return torch.zeros_like(bias)
    batch, heads, queries, _ = score_shape(bias)
    by_head = d_lse.masked_fill(shifts == torch.inf, 0).unflatten(1, (heads, -1)).sum(2)
    return by_head.sum_to_size(batch, heads, queries).to(bias.dtype).view(bias.shape)


_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? bias"
_forward = LibraryOp(
    f"attention({_OPERANDS}, {OPTIONS_SCHEMA}, bool with_lse, bool for_gradients, bool by_token)"
    " -> (Tensor, Tensor?, Tensor?, Tensor?)",
    _run_forward,
    _new_results,
    Gradient(_gradients),
    _AUTOCAST,
)
_backward = LibraryOp(
    f"attention_backward({_OPERANDS}, Tensor out, Tensor peaks, Tensor shifts, Tensor? d_out, Tensor? d_lse,"
    f" {OPTIONS_SCHEMA}, bool by_token, bool for_q, bool for_k, bool for_v, bool for_bias)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _run_backward,
    lambda q, k, v, mask, bias, *rest: (
        *_new_gradients((q, k, v), rest[-4:], rest[-5]),
        *new_gradients([bias], rest[-1:]),
    ),
)
