"""The checks and the options that all forms of attention share."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

import wavegen as wg
from wavegen.functional._common import FLOATS, check_number, check_same_dtype, check_tensors, is_count
from wavegen.kernels.attention import MILD_SCALES, Scoring
from wavegen.runtime.block_mask import described

Tensor = torch.Tensor

OPTIONS_SCHEMA = "SymInt? left, SymInt? right, float? scale, float? softcap"
_LARGEST_HEAD_DIM = 256
_WIDEST_WINDOW = 2**62


class Options(NamedTuple):
    left: int | None
    right: int | None
    scale: Any  # None until `resolved`
    softcap: float | None

    def resolved(self, head_dim: int, longest: int) -> Options:
        left, right = (None if side is None else min(side, longest) for side in self[:2])
        return Options(left, right, max(head_dim, 1) ** -0.5 if self.scale is None else self.scale, self.softcap)

    @property
    def limited(self) -> bool:
        return self.left is not None or self.right is not None

    @property
    def scalars(self) -> tuple[float, float, int, int]:
        return self.scale, self.softcap or 1.0, self.left or 0, self.right or 0

    def scoring(self, biased: bool = False) -> Scoring:
        late_scale = not biased and MILD_SCALES[0] < (self.softcap or self.scale) < MILD_SCALES[1]
        return Scoring(self.softcap is not None, self.left is not None, self.right is not None, late_scale)


def checked_options(
    causal: bool, window: Any, scale: float | None, softcap: float | None = None, return_lse: bool = False
) -> Options:
    for name, flag in (("causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise wg.Error(f"{name} must be True or False, not {flag!r}")
    left, right = (None, None) if window is None else _window_sides(window)
    if softcap is not None and not 1e-30 <= (softcap := check_number("softcap", softcap)) <= 1e30:
        raise wg.Error(f"softcap must be from 1e-30 to 1e30, as kernels scale by it in f32, not {softcap}")
    return Options(left, 0 if causal else right, None if scale is None else check_number("scale", scale), softcap)


def _window_sides(window: Any) -> list[Any]:
    if (
        not isinstance(window, tuple | list)
        or len(window) != 2
        or not all(side is None or (is_count(side) and side >= 0) for side in window)
    ):
        raise wg.Error(f"window must be (left, right), each None or an int that is not negative, not {window!r}")
    return [side if side is None or side < _WIDEST_WINDOW else None for side in window]


def check_operands(
    q: Tensor, k: Tensor, v: Tensor, axes: tuple[str, ...] = ("batch", "heads", "length"), same_batch: bool = True
) -> None:
    """`axes` names those before the head dim."""
    check_tensors(FLOATS, q=q, k=k, v=v)
    check_same_dtype(q=q, k=k, v=v)
    if q.dtype == torch.float32 and q.is_cuda:
        raise wg.Error("q is float32, which attention takes on the CPU only; cast q, k and v to bfloat16 or float16")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != len(axes) + 1:
            raise wg.Error(f"{name} must be [{', '.join(axes)}, dim], but has shape {tuple(x.shape)}")
        if x.shape[-1] > _LARGEST_HEAD_DIM:
            raise wg.Error(f"{name} has head dim {x.shape[-1]}, but the largest is {_LARGEST_HEAD_DIM}")
    if k.shape[:-1] != v.shape[:-1]:
        raise wg.Error(f"k {tuple(k.shape)} and v {tuple(v.shape)} must agree in {', '.join(axes[:-1])} and {axes[-1]}")
    if q.shape[-1] != k.shape[-1] or (same_batch and q.shape[0] != k.shape[0]):
        raise wg.Error(f"q {tuple(q.shape)} and k {tuple(k.shape)} must agree in {'batch and ' * same_batch}head dim")
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise wg.Error(f"q has {q.shape[1]} heads, which is no multiple of the {k.shape[1]} that k and v have")


def check_mask_and_bias(q: Tensor, k: Tensor, mask: Any, bias: Tensor | None) -> None:
    if bias is not None:
        check_tensors((q.dtype, torch.float32), q=q, bias=bias)
        _check_score_shape("bias", bias, q, k)
    if mask is None:
        return
    mask = described(mask)
    if isinstance(mask, Tensor) and mask.is_floating_point():
        raise wg.Error(f"mask is {mask.dtype}, but must be bool; pass a float mask that is added to scores as `bias`")
    check_tensors((torch.bool,), mask=mask)
    if mask.device != q.device:
        raise wg.Error(f"mask is on {mask.device}, but q is on {q.device}")
    _check_score_shape("mask", mask, q, k)


def score_shape(x: Tensor | wg.BlockMask) -> tuple[int, ...]:
    """The shape of a mask or a bias, with the leading dims that it left out."""
    return (1,) * (4 - len(x.shape)) + tuple(x.shape)


def _check_score_shape(name: str, x: Tensor, q: Tensor, k: Tensor) -> None:
    batch, heads, queries, _ = q.shape
    allowed = [(1, batch), (1, heads, k.shape[1]), (1, queries), (k.shape[2],)]
    if not 1 <= x.dim() <= 4 or any(size not in sizes for size, sizes in zip(score_shape(x), allowed)):
        expected = ", ".join(" or ".join(dict.fromkeys(map(str, (*sizes[1:], sizes[0])))) for sizes in allowed)
        raise wg.Error(
            f"{name} has shape {tuple(x.shape)}, but the scores have shape {(batch, heads, queries, k.shape[2])},"
            f" so it must be [{expected}]"
        )
