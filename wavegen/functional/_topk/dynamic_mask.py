"""`prepare_dynamic_mask`: each row's most important keys, as a mask and a bias."""

from __future__ import annotations

import torch

import wavegen as wg
from wavegen.functional._common import FLOATS, check_tensors, is_count
from wavegen.language.torch_op.base import Op
from wavegen.runtime.saving.exporting import check_not_exporting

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
    scores, kept = bias.detach(), torch.sym_min(keep, keys)
    order = by_importance(scores)[1]
    ranks = order.argsort(dim=-1).int().masked_fill_(is_never_kept(scores), keys)
    if allowed is None:
        return (ranks < kept).expand(shape), bias
    allowed = allowed.expand(shape)
    if allowed.stride(2) == 0:
        allowed = allowed[:, :, :1]
    return (ranks < _cutoffs(allowed, order, kept)).logical_and_(allowed).expand(shape), bias


def by_importance(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The scores from the highest down, and their keys. On a tie the earlier key comes first."""
    check_not_exporting("a choice of keys by importance", "IREE has no stable sort")
    return (scores + 0).sort(dim=-1, descending=True, stable=True)  # a radix sort may tell -0 from 0


def is_never_kept(scores: torch.Tensor) -> torch.Tensor:
    return scores <= torch.finfo(scores.dtype).min


def _find_cutoffs(allowed: torch.Tensor, order: torch.Tensor, keep: int) -> torch.Tensor:
    """For each row, the rank of the first allowed key that is one too many."""

    def of(rows: torch.Tensor) -> torch.Tensor:
        counts = rows.gather(-1, order.expand(rows.shape)).int().cumsum_(-1)
        return torch.searchsorted(counts, counts.new_full((*counts.shape[:-1], 1), keep), right=True, out_int32=True)

    return torch.cat([of(rows) for rows in allowed.split(max(1, _COUNTED_AT_ONCE // max(order.numel(), 1)), dim=2)], 2)


# An op, since a tracer would unroll its loop, and so fix the lengths.
_cutoffs = Op(
    "wavegen::dynamic_mask_cutoffs",
    "(Tensor allowed, Tensor order, SymInt keep) -> Tensor",
    _find_cutoffs,
    lambda allowed, order, keep: order.new_empty((*allowed.shape[:3], 1), dtype=torch.int32),
)


def _checked_shape(
    importance: torch.Tensor, keep: int, allowed: torch.Tensor | None, queries: int | None
) -> tuple[int, int, int, int]:
    check_tensors(FLOATS, importance=importance)
    if importance.dim() != 3:
        raise wg.Error(f"importance must be [batch, heads, keys], but has shape {tuple(importance.shape)}")
    for name, count in (("keep", keep), ("queries", 0 if queries is None else queries)):
        if not is_count(count) or count < 0:
            raise wg.Error(f"{name} must be an int that is not negative, not {count!r}")
    batch, heads, keys = importance.shape
    if queries is not None and queries * max(importance.numel(), 1) >= 2**63:
        raise wg.Error(f"queries is {queries}, so the mask would have more elements than torch can count")
    if allowed is None:
        return batch, heads, 1 if queries is None else queries, keys
    check_tensors([torch.bool], allowed=allowed)
    if allowed.device != importance.device:
        raise wg.Error(f"allowed is on {allowed.device}, but importance is on {importance.device}")
    shape = batch, heads, torch.atleast_2d(allowed).shape[-2] if queries is None else queries, keys
    if allowed.dim() > 4 or any(size not in (1, full) for size, full in zip(allowed.shape[::-1], shape[::-1])):
        raise wg.Error(f"allowed has shape {tuple(allowed.shape)}, which does not broadcast to {shape}")
    return shape
