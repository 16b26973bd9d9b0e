"""`prepare_dynamic_mask`: each row's most important keys, as a mask and a bias."""

from __future__ import annotations

import torch

import wavegen as wg

from ._common import FLOATS, check_tensors

_COUNTED_AT_ONCE = 1 << 24  # elements, of four bytes each


def prepare_dynamic_mask(
    importance: torch.Tensor, keep: int, allowed: torch.Tensor | None = None, *, queries: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A mask `[B, Hkv, Sq, Sk]` and a bias `[B, Hkv, 1, Sk]` for `attention`, from `importance` `[B, Hkv, Sk]`.

    Each row keeps its `keep` allowed keys of highest importance, and on a tie the earlier key. A key whose importance
    is `-inf` or its dtype's minimum is never kept. `Sq` comes from `queries`, or else from `allowed`, or is 1.
    """
    shape = _checked_shape(importance, keep, allowed, queries)
    bias, keys = importance[:, :, None], shape[3]
    scores, keep = bias.detach(), min(keep, keys)
    order = by_importance(scores)[1]
    ranks = order.argsort(dim=-1).int().masked_fill_(is_never_kept(scores), keys)
    if allowed is None:
        return (ranks < keep).expand(shape), bias
    allowed = allowed.expand(shape)
    if allowed.stride(2) == 0:
        allowed = allowed[:, :, :1]
    rows = max(1, _COUNTED_AT_ONCE // max(order.numel(), 1))
    cutoffs = torch.cat([_cutoffs(part, order, keep) for part in allowed.split(rows, dim=2)], dim=2)
    return (ranks < cutoffs).logical_and_(allowed).expand(shape), bias


def by_importance(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The scores from the highest down, and their keys. On a tie the earlier key comes first."""
    return (scores + 0).sort(dim=-1, descending=True, stable=True)  # a radix sort may tell -0 from 0


def is_never_kept(scores: torch.Tensor) -> torch.Tensor:
    return scores <= torch.finfo(scores.dtype).min


def _cutoffs(allowed: torch.Tensor, order: torch.Tensor, keep: int) -> torch.Tensor:
    """For each row, the rank of the first allowed key that is one too many."""
    counts = allowed.gather(-1, order.expand(allowed.shape)).int().cumsum_(-1)
    return torch.searchsorted(counts, counts.new_full((*counts.shape[:-1], 1), keep), right=True, out_int32=True)


def _checked_shape(
    importance: torch.Tensor, keep: int, allowed: torch.Tensor | None, queries: int | None
) -> tuple[int, int, int, int]:
    check_tensors(FLOATS, importance=importance)
    if importance.dim() != 3:
        raise wg.Error(f"importance must be [batch, heads, keys], but has shape {tuple(importance.shape)}")
    for name, count in (("keep", keep), ("queries", 0 if queries is None else queries)):
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise wg.Error(f"{name} must be an int that is not negative, not {count!r}")
    batch, heads, keys = importance.shape
    if allowed is None:
        return batch, heads, 1 if queries is None else queries, keys
    check_tensors([torch.bool], allowed=allowed)
    if allowed.device != importance.device:
        raise wg.Error(f"allowed is on {allowed.device}, but importance is on {importance.device}")
    shape = batch, heads, torch.atleast_2d(allowed).shape[-2] if queries is None else queries, keys
    if allowed.dim() > 4 or any(size not in (1, full) for size, full in zip(allowed.shape[::-1], shape[::-1])):
        raise wg.Error(f"allowed has shape {tuple(allowed.shape)}, which does not broadcast to {shape}")
    return shape
