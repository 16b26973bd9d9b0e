"""`attention`: its arguments and their checks."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

import wavegen as wg
from wavegen.runtime.memo import Memo
from wavegen.simulator import active_simulation

from ._attention_passes import Attention, Options, forward, replay_of
from ._common import FLOATS, check_number, check_same_dtype, check_tensors, geometry
from ._decode_passes import decode_forward, suits_decoding

_LARGEST_HEAD_DIM = 256
_REPLAYS: Memo[Callable[..., torch.Tensor]] = Memo(1024)  # a short call takes less time than its checks


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | wg.BlockMask | None = None,
    bias: torch.Tensor | None = None, *, causal: bool = False, window: tuple[int | None, int | None] | None = None,
    scale: float | None = None, softcap: float | None = None, return_lse: bool = False,
) -> Any:  # fmt: skip
    """`softmax(scale * q @ k.T + bias) @ v` for q `[B, H, Sq, D]`, k `[B, Hkv, Sk, D]` and v `[B, Hkv, Sk, E]`.

    `mask` keeps where it is True. It and `bias` are `[B or 1, H or Hkv or 1, Sq or 1, Sk]`. `causal` and
    `window=(left, right)` align the last query with the last key, where torch's `is_causal` aligns the first.
    `softcap=c` turns a score s into `c * tanh(s / c)`, before the bias. A row with no key gives zeros. With
    `return_lse`, the result is a pair whose second part is each row's log-sum-exp, in f32.
    """
    key = _call_key(q, k, v, mask, bias, causal, window, scale, softcap, return_lse)
    if replay := _REPLAYS.get(key):
        return replay(q, k, v, mask, bias)
    check_operands(q, k, v)
    options = checked_options(q.shape[3], max(q.shape[2], k.shape[2]), causal, window, scale, softcap, return_lse)
    if bias is not None:
        check_tensors((q.dtype, torch.float32), q=q, bias=bias)
        bias = bias.view(_score_shape("bias", bias, q, k))
    summary = None if mask is None else _summarised(mask, q, k)

    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, bias)):
        out, lse = Attention.apply(q, k, v, bias, summary, options)
    elif mask is None and bias is None and suits_decoding(q, k):
        out, lse = decode_forward(q, k, v, options, with_lse=return_lse)
    else:
        out, lse, _ = forward(q, k, v, bias, summary, options, return_lse)
        if key and not return_lse:
            _REPLAYS.get_or_make(key, lambda: replay_of(q, k, v, bias, summary, options, out))
    return (out, lse) if return_lse else out


def _call_key(q: Any, k: Any, v: Any, mask: Any, bias: Any, *options: object) -> Hashable:
    """None for a call that is not to be replayed: a simulated one, or one whose arguments the checks will refuse."""
    try:
        tensors = (q, k, v, mask.tensor if isinstance(mask, wg.BlockMask) else mask, bias)
        key = *(None if x is None else geometry(x) for x in tensors), options, *map(type, options)
        hash(key)
    except Exception:
        return None
    return None if active_simulation() else key


def checked_options(
    head_dim: int, longest: int, causal: bool, window: object, scale: float | None, softcap: float | None = None,
    return_lse: bool = False,
) -> Options:  # fmt: skip
    for name, flag in (("causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise wg.Error(f"{name} must be True or False, not {flag!r}")
    left, right = _window_sides(window, longest)
    scale = max(head_dim, 1) ** -0.5 if scale is None else check_number("scale", scale)
    if softcap is not None and not 0 < check_number("softcap", softcap) < math.inf:
        raise wg.Error(f"softcap must be positive and finite, not {softcap}")
    return Options(scale, softcap and float(softcap), left, 0 if causal else right)


def _summarised(mask: object, q: torch.Tensor, k: torch.Tensor) -> wg.BlockMask:
    tensor = mask.tensor if isinstance(mask, wg.BlockMask) else mask
    if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
        raise wg.Error(f"mask is {tensor.dtype}, but must be bool; pass a float mask that is added to scores as `bias`")
    check_tensors((torch.bool,), mask=tensor)
    assert isinstance(tensor, torch.Tensor)
    if tensor.device != q.device:
        raise wg.Error(f"mask is on {tensor.device}, but q is on {q.device}")
    heads = _score_shape("mask", tensor, q, k)[1]
    summary = mask if isinstance(mask, wg.BlockMask) else wg.BlockMask(tensor)
    return summary._expanded((q.shape[0], heads, q.shape[2], k.shape[2]))


def _score_shape(name: str, x: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> tuple[int, ...]:
    """The shape of a mask or a bias, with the leading dims that it left out."""
    shape, (batch, heads, queries, _) = (1,) * (4 - x.dim()) + tuple(x.shape), q.shape
    allowed = [(batch, 1), (heads, k.shape[1], 1), (queries, 1), (k.shape[2],)]
    if not 1 <= x.dim() <= 4 or any(size not in sizes for size, sizes in zip(shape, allowed)):
        expected = ", ".join(" or ".join(map(str, dict.fromkeys(sizes))) for sizes in allowed)
        raise wg.Error(
            f"{name} has shape {tuple(x.shape)}, but the scores have shape {(batch, heads, queries, k.shape[2])},"
            f" so it must be [{expected}]"
        )
    return shape


def check_operands(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, axes: tuple[str, ...] = ("batch", "heads", "length"),
    same_batch: bool = True,
) -> None:  # fmt: skip
    """`axes` names those before the head dim."""
    check_tensors(FLOATS, q=q, k=k, v=v)
    check_same_dtype(q=q, k=k, v=v)
    if q.dtype == torch.float32 and not q.is_cpu:
        raise wg.Error("q is float32, which attention takes on the CPU only; cast q, k and v to bfloat16 or float16")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != len(axes) + 1:
            raise wg.Error(f"{name} must be [{', '.join(axes)}, dim], but has shape {tuple(x.shape)}")
        if x.shape[-1] > _LARGEST_HEAD_DIM:
            raise wg.Error(f"{name} has head dim {x.shape[-1]}, but the largest is {_LARGEST_HEAD_DIM}")
    if k.shape[:-1] != v.shape[:-1]:
        raise wg.Error(f"k {tuple(k.shape)} and v {tuple(v.shape)} must agree in {', '.join(axes[:-1])} and {axes[-1]}")
    if q.shape[-1] != k.shape[-1] or (same_batch and len(q) != len(k)):
        raise wg.Error(f"q {tuple(q.shape)} and k {tuple(k.shape)} must agree in {'batch and ' * same_batch}head dim")
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise wg.Error(f"q has {q.shape[1]} heads, which is no multiple of the {k.shape[1]} that k and v have")


def _window_sides(window: object, longest: int) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2 or not all(
        side is None or (type(side) is int and side >= 0) for side in window
    ):  # fmt: skip
        raise wg.Error(f"window must be (left, right), each None or an int that is not negative, not {window!r}")
    left, right = (None if side is None else min(side, longest) for side in window)
    return left, right
