"""The sizes of a call's dims and results. They may be a tracer's symbols."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wavegen.formula import Formula
from wavegen.ops.context import refuse
from wavegen.runtime.block_mask import described
from wavegen.runtime.calling.arguments import check_rank
from wavegen.runtime.torch_link.addressable import check_tensor

_UNKNOWN_SIZE = 1024  # stands for one that depends on a tensor's elements


def first_tensor(args: Sequence[Any]) -> torch.Tensor:
    for x in map(described, args):
        if isinstance(x, torch.Tensor):
            return x
    raise refuse("a function needs a tensor among its arguments, which says on what device it runs")


def sizes_of(formula: Formula, args: Sequence[Any]) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for parameter, x in zip(formula.parameters, map(described, args)):
        name, shape = parameter.name, [x] if parameter.kind == "size" else []
        if isinstance(x, torch.Tensor):
            if x.is_nested:  # which has no shape
                check_tensor(name, x)
            check_rank(parameter, x)
            shape = list(x.shape)
        for dim, size in zip(parameter.dims, shape):
            sources.setdefault(dim, name)
            if _differ(known := sizes.setdefault(dim, size), size):
                raise refuse(
                    f"{dim} is {known} in {sources[dim]}, but {size} in {name}; if they may differ, give each its own"
                    " dim"
                )
    return sizes


def likely(sizes: Mapping[str, Any]) -> dict[str, int]:
    """For choices that are right at any size, so that a graph is not tied to the example's."""
    return {dim: _likely(size) for dim, size in sizes.items()}


def result_shapes(formula: Formula, args: Sequence[Any]) -> list[list[Any]]:
    sizes = formula.sizes(sizes_of(formula, args))
    return [[sizes[dim] for dim in each.dims] for each in formula.results]


def new_results(formula: Formula, args: Sequence[Any], like: torch.Tensor) -> list[torch.Tensor]:
    dtypes = [getattr(torch, value.dtype.torch_name) for value in formula.values]
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in zip(result_shapes(formula, args), dtypes)]


def _differ(a: Any, b: Any) -> bool:
    if type(a) is type(b) is int:
        return a != b
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, but a tracer has done so

    return guard_or_false(a != b)


def _likely(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return int(size)
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)
