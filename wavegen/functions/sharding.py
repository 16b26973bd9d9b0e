"""DTensors: each rank runs the formula on its own part of a dim along which positions never meet."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from wavegen.formula import Formula
from wavegen.ir import Node
from wavegen.ir.attributes import DIM, TENSOR
from wavegen.ir.divided import undivided
from wavegen.ops.context import refuse
from wavegen.runtime.block_mask import described, unwrapped

from .shapes import result_shapes

Tensor = torch.Tensor


def shardable_dims(formula: Formula) -> set[str]:
    """Those that every result has, and that are not reduced, scanned, addressed, renamed, grouped, indexed or sized."""
    axes = {each.name: each.dims for each in formula.parameters}
    pinned = {dim for each in formula.parameters if each.kind == "size" for dim in each.dims}
    pinned |= {undivided(dim) for dims in axes.values() for dim in dims if undivided(dim) != dim}
    pinned.update(*formula.twins)
    used = list(formula.values)
    for node in formula.graph.walk():
        if node.op == "read":
            for dim, coordinate in zip(axes[node[TENSOR]], node.inputs):
                if not (index := coordinate.made_by("index")) or index[DIM] != dim:
                    pinned.add(dim)
                    used.append(coordinate)
        elif node.op != "index":
            pinned.update(_named_dims(node))
            used += node.uses()
        pinned |= {undivided(dim) for value in node.results for dim in value.dims if undivided(dim) != dim}
    pinned |= {index[DIM] for value in used if (index := value.made_by("index"))}
    everywhere = set.intersection(*[set(each.dims) for each in formula.results])
    return {dim for dim in everywhere if undivided(dim) not in pinned}


def _named_dims(node: Node) -> Iterator[str]:
    pending = [value for name, value in node.attrs.items() if name not in ("name", "kind", "tensor")]
    while pending:
        if isinstance(value := pending.pop(), tuple):
            pending += value
        elif isinstance(value, str):
            yield undivided(value)


def run_sharded(formula: Formula, run: Callable[[Sequence[Any]], Sequence[Tensor]], args: Sequence[Any]) -> Any:
    """On each dim of the mesh, the first argument that is sharded along a shardable dim leads. The others follow."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    given = [(each, x) for each, x in zip(formula.parameters, map(described, args)) if isinstance(x, Tensor)]
    first, mesh = next((each.name, x.device_mesh) for each, x in given if isinstance(x, DTensor))
    for each, x in given:
        if isinstance(x, DTensor) and x.device_mesh != mesh:
            raise refuse(f"{each.name} is on another device mesh than {first}")
        if not isinstance(x, DTensor) and x.dtype != torch.bool:
            raise refuse(f"{each.name} must be a DTensor, since {first} is one; only a bool mask may be plain")
    shapes, allowed = result_shapes(formula, args), shardable_dims(formula)  # whole, so that all ranks fail alike

    def split_dim(mesh_dim: int) -> str | None:
        placed = [(each.dims, x.placements[mesh_dim]) for each, x in given if isinstance(x, DTensor)]
        sharded = [dims[placement.dim] for dims, placement in placed if type(placement) is Shard]
        return next((dim for dim in sharded if dim in allowed), None)

    split = [split_dim(mesh_dim) for mesh_dim in range(mesh.ndim)]

    def placements(dims: Sequence[str], shared: Any) -> list[Any]:
        return [Replicate() if dim is None else Shard(dims.index(dim)) if dim in dims else shared for dim in split]

    def local(dims: Sequence[str], x: Any) -> Any:
        """An input that ranks share stays whole, and each has a part of its gradient."""
        if not isinstance(described(x), DTensor):
            if not isinstance(described(x), Tensor) or set(dims).isdisjoint(split):
                return x
            x = DTensor.from_local(unwrapped(x), mesh, run_check=False)
        x, needed = unwrapped(x), placements(dims, Replicate())
        if list(x.placements) != needed:  # even a redistribution that moves nothing would sum the gradient's parts
            x = x.redistribute(mesh, needed)
        part = x.to_local(grad_placements=placements(dims, Partial()))
        return part.wait() if hasattr(part, "wait") else part  # a collective may still be writing it

    def whole(dims: Sequence[str], shape: Sequence[int], part: Tensor) -> Any:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        placed = placements(dims, Replicate())
        return DTensor.from_local(part, mesh, placed, run_check=False, shape=torch.Size(shape), stride=strides)

    parts = run([local(each.dims, x) for each, x in zip(formula.parameters, args)])
    return tuple(map(whole, [each.dims for each in formula.results], shapes, parts))
