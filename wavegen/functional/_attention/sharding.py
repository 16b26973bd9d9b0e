"""The sharding rule of `attention`: each rank runs it on its own batches and heads."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

import wavegen as wg
from wavegen.runtime.block_mask import described, unwrapped

from .arguments import Options, check_mask_and_bias, check_operands, score_shape

_BATCH, _HEADS = 0, 1


def is_sharded(*values: object) -> bool:
    """Whether one is a DTensor. Their module takes long to import."""
    for x in values:
        if x is not None and hasattr(x, "device_mesh"):
            return True
    return False


def sharded_attention(
    attend: Callable[..., Any], q: Any, k: Any, v: Any, mask: Any, bias: Any, options: Options, return_lse: bool
) -> tuple[Any, Any]:
    """q says how the work is split, and the others follow. The checks see whole shapes, so all ranks fail alike."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    for name, x in (("q", q), ("k", k), ("v", v), ("bias", bias)):
        if x is not None and not isinstance(x, DTensor):
            raise wg.Error(f"{name} must be a DTensor, since another argument is one; only the mask may be plain")
    mesh = q.device_mesh
    for name, x in (("k", k), ("v", v), ("mask", mask), ("bias", bias)):
        if isinstance(x, DTensor) and x.device_mesh != mesh:
            raise wg.Error(f"{name} is on another device mesh than q")
    check_operands(q, k, v)
    check_mask_and_bias(q, k, mask, bias)
    options.check_tensors(q, k, q.shape[0])
    axes = _split_axes(q, k)
    placements = [Replicate() if axis is None else placement for axis, placement in zip(axes, q.placements)]

    def local(x: Any) -> Any:
        """What is broadcast along a split axis stays whole, and each rank has a part of its gradient."""
        tensor: Any = described(x)
        shape = score_shape(tensor)
        follows = [axis is None or shape[axis] != 1 or q.shape[axis] == 1 for axis in axes]
        own = [placement if does else Replicate() for placement, does in zip(placements, follows)]
        if not isinstance(tensor, DTensor):
            if all(placement.is_replicate() for placement in own):
                return x
            tensor = DTensor.from_local(unwrapped(x), mesh, run_check=False)
        of_gradient = [placement if does else Partial() for placement, does in zip(placements, follows)]
        tensor = tensor if tensor.dim() == 4 else tensor.view(shape)
        return tensor.redistribute(mesh, own).to_local(grad_placements=of_gradient)

    def whole(part: torch.Tensor) -> Any:
        shape = torch.Size((*q.shape[:2], *part.shape[2:]))
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(part, mesh, placements, run_check=False, shape=shape, stride=strides)

    def by_head(x: Any) -> Any:
        return None if x is None else local(x.reshape(*(1,) * (2 - x.dim()), *x.shape, 1, 1))[:, :, 0, 0]

    options = Options(*options[:5], *map(by_head, options[5:]))
    out, lse = attend(*(None if x is None else local(x) for x in (q, k, v, mask, bias)), options, return_lse)
    return whole(out), None if lse is None else whole(lse)


def _split_axes(q: Any, k: Any) -> list[int | None]:
    """The axis of q that each dim of the mesh splits, if any."""
    from torch.distributed.tensor import Shard

    axes: list[int | None] = []
    for placement in q.placements:
        if placement.is_replicate() or placement.is_partial():
            axes.append(None)
        elif type(placement) is Shard and placement.dim in (_BATCH, _HEADS):
            axes.append(placement.dim)
        else:
            raise wg.Error(
                f"q is placed as {placement!r}, but attention splits by batch or head, Shard(0) or Shard(1);"
                " redistribute it, or merge the parts of a split sequence by their log-sum-exp"
            )
    heads, groups = q.shape[_HEADS], k.shape[_HEADS]
    ranks = math.prod([q.device_mesh.size(dim) for dim, axis in enumerate(axes) if axis == _HEADS])
    if groups not in (1, heads) and groups % ranks:
        raise wg.Error(
            f"q's {heads} heads are split over {ranks} ranks, which does not divide the {groups} heads of k and v;"
            " repeat those, or split by batch"
        )
    return axes
