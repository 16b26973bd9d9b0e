"""The tensors in which the parts of a split kernel leave their results for its next launch."""

from __future__ import annotations

from dataclasses import replace

import torch

from wavegen.ir import Interface
from wavegen.ir.divided import divided_size, undivided
from wavegen.ir.program import PART, PARTS
from wavegen.ir.source import Parameter

from .arguments import Arguments
from .tape import new_tensor


def with_workspaces(arguments: Arguments, interface: Interface) -> Arguments:
    """As further arguments, for which meta tensors stand."""
    parameters, tensors = list(arguments.parameters), dict(arguments.tensors)
    sizes = arguments.sizes | dict.fromkeys((PART, PARTS), arguments.sizes.get(PART, interface.parts))
    for space in interface.workspaces:
        sizes |= {dim: divided_size(dim, sizes[undivided(dim)]) for dim in space.dims if dim not in sizes}
        parameters.append(Parameter(space.name, "memory", dims := (PART, *space.dims), space.dtype))
        dtype = getattr(torch, space.dtype.torch_name)
        tensors[space.name] = torch.empty([sizes[dim] for dim in dims], dtype=dtype, device="meta")
    return replace(arguments, parameters=tuple(parameters), tensors=tensors, sizes=sizes)


class Workspaces:
    """Each call makes its own, with torch's allocator. So streams share none, and a CUDA graph keeps those it took."""

    def __init__(self, arguments: Arguments, interface: Interface) -> None:
        self._like = torch.empty(0, device=arguments.device)
        self._kinds = [(x.shape, x.dtype) for space in interface.workspaces for x in [arguments.tensors[space.name]]]

    def new(self) -> list[torch.Tensor]:
        return [new_tensor(self._like, shape, dtype) for shape, dtype in self._kinds]
