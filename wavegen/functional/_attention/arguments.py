"""The checks and the options that all forms of attention share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import wavegen as wg
from wavegen.functional._common import FLOATS, check_number, check_same_dtype, check_tensors, is_count
from wavegen.kernels.attention import MILD_SCALES, Scoring
from wavegen.runtime.block_mask import described
from wavegen.runtime.torch_link.eager import needs_gradient

Tensor = torch.Tensor

OPTIONS_SCHEMA = (
    "SymInt? left, SymInt? right, float? scale, float? softcap, float dropout_p, Tensor? seeds, Tensor? alibi_slopes,"
    " Tensor? k_scale, Tensor? v_scale"
)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_LARGEST_HEAD_DIM = 512
LARGEST_CACHED_HEAD_DIM = 576  # latent attention's keys
_WIDEST_WINDOW = 2**62


class Options(NamedTuple):
    """A side of the window may be negative here. The tensors broadcast to `[B, H]`, and the scales to `[B, Hkv]`."""

    left: int | None
    right: int | None
    scale: Any  # None until `resolved`
    softcap: float | None
    dropout_p: float = 0.0
    seeds: Tensor | None = None
    slopes: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @staticmethod
    def split(args: Sequence[Any]) -> tuple[Options, Sequence[Any]]:
        """From the front of an op's arguments. Also gives the others."""
        return Options(*args[: len(Options._fields)]), args[len(Options._fields) :]

    def resolved(self, head_dim: int, longest: int) -> Options:
        left, right = (None if side is None else min(side, longest) for side in self[:2])
        return Options(left, right, max(head_dim, 1) ** -0.5 if self.scale is None else self.scale, *self[3:])

    def seeded(self, q: Any, head_axes: int) -> Options:
        """With dropout's seeds, one for each head along q's first axes, which torch's generator draws on the device."""
        if not self.dropout_p or self.seeds is not None or not isinstance(q, Tensor) or q.is_nested:
            return self
        seeds = torch.randint(2**63 - 1, tuple(q.shape[2 - head_axes : 2]), device=q.device)
        return Options(*self[:5], seeds, *self[6:])

    @property
    def limited(self) -> bool:
        return self.left is not None or self.right is not None

    @property
    def scalars(self) -> tuple[float, float, int, int]:
        return self.scale, self.softcap or 1.0, self.left or 0, self.right or 0

    @property
    def heavy(self) -> bool:
        """Whether a score takes more work, and so more registers, than its exponential."""
        return self.softcap is not None or self.slopes is not None

    def scoring(self, biased: bool = False) -> Scoring:
        plain = not biased and self.slopes is None
        late_scale = plain and MILD_SCALES[0] < (self.softcap or self.scale) < MILD_SCALES[1]
        capped, limit_left, limit_right, sloped, drops = (
            x is not None for x in (self.softcap, self.left, self.right, self.slopes, self.seeds)
        )
        return Scoring(capped, limit_left, limit_right, late_scale, sloped, drops)

    def check_tensors(self, q: Tensor, k: Tensor, batch: int) -> None:
        for name, x, shape in (
            ("alibi_slopes", self.slopes, (batch, q.shape[1])),
            ("k_scale", self.k_scale, (batch, k.shape[1])),
            ("v_scale", self.v_scale, (batch, k.shape[1])),
        ):
            if x is None:
                continue
            check_tensors((torch.float32,), **{name: x})
            if x.device != q.device:
                raise wg.Error(f"{name} is on {x.device}, but q is on {q.device}")
            if x.dim() > 2 or any(size not in (1, full) for size, full in zip(reversed(x.shape), reversed(shape))):
                raise wg.Error(f"{name} has shape {tuple(x.shape)}, but must broadcast to {list(shape)}")
            if x is not self.slopes and k.dtype not in FP8:
                raise wg.Error(f"{name} is for fp8 keys and values, but k is {k.dtype}")


def checked_options(
    causal: bool,
    window: Any,
    scale: float | None,
    softcap: float | None = None,
    return_lse: bool = False,
    dropout_p: float = 0.0,
) -> Options:
    for name, flag in (("causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise wg.Error(f"{name} must be True or False, not {flag!r}")
    left, right = (None, None) if window is None else _window_sides(window)
    if softcap is not None and not 1e-30 <= (softcap := check_number("softcap", softcap)) <= 1e30:
        raise wg.Error(f"softcap must be from 1e-30 to 1e30, as kernels scale by it in f32, not {softcap}")
    if not 0 <= (dropout_p := check_number("dropout_p", dropout_p)) <= 1:
        raise wg.Error(f"dropout_p must be from 0 to 1, not {dropout_p}")
    scale = None if scale is None else check_number("scale", scale)
    return Options(left, 0 if causal else right, scale, softcap, dropout_p)


def unwrapped(x: Any) -> Any:
    """torch's and FlashAttention's functions take a tensor with no dims for a number."""
    return x.item() if isinstance(x, Tensor) and not x.dim() and not x.requires_grad else x


def with_scales(options: Options, q: Tensor, k: Tensor, v: Tensor, k_scale: Any, v_scale: Any) -> Options:
    """For fp8 keys and values, whose scales are numbers or tensors."""
    if k_scale is None and v_scale is None and getattr(k, "dtype", None) not in FP8:
        return options
    scales = []
    for name, x, scale in (("k", k, k_scale), ("v", v, v_scale)):
        if needs_gradient(x, scale) and getattr(x, "dtype", None) in FP8:
            raise wg.Error(f"{name} is fp8, so neither it nor {name}_scale gets a gradient; detach them")
        if scale is not None and not isinstance(scale, Tensor):
            check_tensors(FLOATS, q=q)
            scale = torch.full((), check_number(f"{name}_scale", scale), dtype=torch.float32, device=q.device)
        scales.append(scale)
    return Options(*options[:7], *scales)


def _window_sides(window: Any) -> list[Any]:
    if (
        not isinstance(window, tuple | list)
        or len(window) != 2
        or not all(side is None or (is_count(side) and side >= 0) for side in window)
    ):
        raise wg.Error(f"window must be (left, right), each None or an int that is not negative, not {window!r}")
    return [side if side is None or side < _WIDEST_WINDOW else None for side in window]


def check_operands(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    axes: tuple[str, ...] = ("batch", "heads", "length"),
    same_batch: bool = True,
    largest_head_dim: int = _LARGEST_HEAD_DIM,
    narrow: tuple[torch.dtype, ...] = FP8,
    names: tuple[str, str] = ("k", "v"),
) -> None:
    """`axes` names those before the head dim. k and v have the dtype of q, or both one of the `narrow` ones."""
    shared = dict(zip(names, (k, v)))
    operands = {"q": q} | shared
    check_tensors(FLOATS, q=q)
    check_tensors((*FLOATS, *narrow), **operands)
    check_same_dtype(**(shared if k.dtype in narrow else operands))
    for name, x in operands.items():
        if x.dim() != len(axes) + 1:
            raise wg.Error(f"{name} must be [{', '.join(axes)}, dim], but has shape {tuple(x.shape)}")
        if x.shape[-1] > largest_head_dim:
            raise wg.Error(f"{name} has head dim {x.shape[-1]}, but the largest is {largest_head_dim}")

    def sized(name: str) -> str:
        """With each axis named, since a drop-in's caller has them in another order."""
        sizes = (f"{axis} {size}" for axis, size in zip((*axes, "dim"), operands[name].shape))
        return f"{name} ({', '.join(sizes)})"

    if k.shape[:-1] != v.shape[:-1]:
        raise wg.Error(f"{sized(names[0])} and {sized(names[1])} must agree in {', '.join(axes[:-1])} and {axes[-1]}")
    if q.shape[-1] != k.shape[-1] or (same_batch and q.shape[0] != k.shape[0]):
        raise wg.Error(f"{sized('q')} and {sized(names[0])} must agree in {'batch and ' * same_batch}head dim")
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise wg.Error(
            f"q has {q.shape[1]} heads, which is no multiple of the {k.shape[1]} that {' and '.join(names)} have"
        )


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
    allowed = [(1, batch), (1, heads, k.shape[1]), (1, queries), (1, k.shape[2])]
    if not 1 <= x.dim() <= 4 or any(size not in sizes for size, sizes in zip(score_shape(x), allowed)):
        expected = ", ".join(" or ".join(dict.fromkeys(map(str, (*sizes[1:], sizes[0])))) for sizes in allowed)
        raise wg.Error(
            f"{name} has shape {tuple(x.shape)}, but the scores have shape {(batch, heads, queries, k.shape[2])},"
            f" so it must be [{expected}]"
        )
