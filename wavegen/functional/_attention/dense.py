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
from .arguments import OPTIONS_SCHEMA, Options, check_mask_and_bias, check_operands, checked_options
from .decode_passes import decode_forward, suits_decoding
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
) -> Any:
    """`softmax(scale * q @ k.T + bias) @ v` for q `[B, H, Sq, D]`, k `[B, Hkv, Sk, D]` and v `[B, Hkv, Sk, E]`.

    `mask` keeps where it is True. It and `bias` are `[B or 1, H or Hkv or 1, Sq or 1, Sk]`. `causal` and
    `window=(left, right)` align the last query with the last key, where torch's `is_causal` aligns the first.
    `softcap=c` turns a score s into `c * tanh(s / c)`, before the bias. A row with no key gives zeros. With
    `return_lse`, the result is a pair whose second part is each row's log-sum-exp, in f32.
    """
    options = checked_options(causal, window, scale, softcap, return_lse)
    if is_sharded(q, k, v, mask, bias):
        q, k, v, bias = _AUTOCAST.applied(("q", "k", "v", "bias"), (q, k, v, bias))  # their checks come before the op
        out, lse = sharded_attention(_attend, q, k, v, mask, bias, options, return_lse)
    else:
        out, lse = _attend(q, k, v, mask, bias, options, return_lse)
    return (out, lse) if return_lse else out


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None, options: Options, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    tracked = needs_gradient(q, k, v, bias)
    if tracked and isinstance(mask, Tensor) and mask.dtype == torch.bool:
        mask = wg.BlockMask._of(mask)  # so that both passes share one summary
    return _forward(q, k, v, mask, bias, *options, return_lse, tracked)[:2]


def _new_results(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None, *rest: Any) -> passes.Results:
    check_operands(q, k, v)
    check_mask_and_bias(q, k, mask, bias)
    return passes.new_results(q, v, *rest[-2:])


def _run_forward(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None, *rest: Any) -> passes.Results:
    results = _new_results(q, k, v, mask, bias, *rest)
    call = passes.Call.of(q, k, v, mask, bias, Options(*rest[:-2]))
    if mask is None and bias is None and suits_decoding(q, k):
        decode_forward(q, k, v, call.options, results)
    else:
        passes.forward(call, results)
    return results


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
    call = passes.Call.of(q, k, v, mask, bias, Options(*rest[:4]))
    d_q, d_k, d_v = new_gradients((q, k, v), rest[4:])
    rows = passes.backward_rows(call, out, peaks, shifts, d_out, d_lse)
    passes.query_gradient(call, rows, d_q)
    return d_q, d_k, d_v, passes.key_gradients(call, rows, d_k, d_v, bias if rest[-1] else None)


def _gradients(
    wanted: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    *options, _, for_gradients, out, _, peaks, shifts, d_out, d_lse, _, _ = rest
    mask = None if mask is None else wg.BlockMask._of(mask)  # so that the kernels share one summary
    if not for_gradients:  # the graph was traced for inference
        peaks, shifts = _forward(q, k, v, mask, bias, *options, False, True)[2:]
    d_q, d_k, d_v, d_bias = _backward(
        q, k, v, mask, bias, out, peaks, shifts, d_out, d_lse, *options, *wanted[:3], bias is not None and wanted[4]
    )
    return d_q, d_k, d_v, None, d_bias


_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? bias"
_forward = LibraryOp(
    f"attention({_OPERANDS}, {OPTIONS_SCHEMA}, bool with_lse, bool for_gradients)"
    " -> (Tensor, Tensor?, Tensor?, Tensor?)",
    _run_forward,
    _new_results,
    Gradient(_gradients),
    _AUTOCAST,
)
_backward = LibraryOp(
    f"attention_backward({_OPERANDS}, Tensor out, Tensor peaks, Tensor shifts, Tensor? d_out, Tensor? d_lse,"
    f" {OPTIONS_SCHEMA}, bool for_q, bool for_k, bool for_v, bool for_bias) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _run_backward,
    lambda q, k, v, mask, bias, *rest: new_gradients((q, k, v, bias), rest[-4:]),
)
