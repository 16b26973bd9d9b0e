"""A plan: the kernels that compute a formula, and the temporaries between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from wavegen.formula.formula import Formula, Sizes
from wavegen.ir import Node
from wavegen.ir.source import Parameter
from wavegen.language.compiled import Compiled
from wavegen.language.kernel import Kernel
from wavegen.runtime.block_mask import BlockMask
from wavegen.runtime.calling.tape import derived, new_tensor
from wavegen.targets import Target

from .accesses import View
from .step import Step

Tensor = torch.Tensor
Call = tuple[Kernel, list[Any]]
_ROW_BYTES = 16  # a temporary's rows are padded to whole vectors


@dataclass(frozen=True, eq=False)
class Slices:
    """Steps that run once for each slice of a dim."""

    dim: str
    length: int
    local: frozenset[str]  # the temporaries that hold one slice
    steps: tuple[Step | Slices, ...]  # an inner run takes thinner slices of each one

    def describe(self) -> list[str]:
        inner = (f"  {line}" for step in self.steps for line in step.describe())
        return [f"for each slice of {self.length} along {self.dim}:", *inner]

    def calls(self, values: Mapping[str, Any], sizes: Sizes, span: range, starts: Mapping[str, int]) -> Iterator[Call]:
        """`starts` has the position at which each local temporary of the runs around this one starts."""
        for start in span[:: self.length]:
            own, firsts = (
                range(start, min(start + self.length, span.stop)),
                {**starts, **dict.fromkeys(self.local, start)},
            )
            for step in self.steps:
                if isinstance(step, Slices):
                    yield from step.calls(values, sizes, own, firsts)
                    continue
                assert step.slice
                scalars = {**values, step.slice.start: start // step.slice.unit}
                lengths = Sizes({**sizes, self.dim: len(own), step.slice.size: sizes[self.dim]})
                yield step.kernel, step.arguments(partial(_sliced, values, self.dim, own, firsts), scalars, lengths)


def flattened(steps: Sequence[Step | Slices]) -> Iterator[Step | Slices]:
    for step in steps:
        yield step
        yield from flattened(step.steps if isinstance(step, Slices) else ())


@dataclass(frozen=True, eq=False)
class Plan:
    """It is right at all sizes of the classes that it was made for."""

    formula: Formula
    steps: tuple[Step | Slices, ...]
    temporaries: tuple[Parameter, ...]
    zeroed: frozenset[str]  # the temporaries and results that are added to
    members: tuple[tuple[str, int], ...]  # the dims that planning made, with their sizes

    def run(self, args: Sequence[Any], sizes: Mapping[str, int], like: Tensor) -> tuple[Tensor, ...]:
        """`args` are those of the formula's parameters, and have been checked. The results go on `like`'s device."""
        values = self._allocated(args, self._sizes(sizes), partial(new_tensor, like))
        for kernel, arguments in self._calls(values, self._sizes(sizes)):
            kernel(*arguments)
        return tuple(values[result.name] for result in self.formula.results)

    def compile(self, args: Sequence[Any], sizes: Mapping[str, int], target: str | Target | None) -> list[Compiled]:
        """Each kernel once. Meta tensors will do."""
        values = self._allocated(args, self._sizes(sizes), partial(new_tensor, torch.empty((), device="meta")))
        first: dict[Kernel, Sequence[Any]] = {}
        for kernel, arguments in self._calls(values, self._sizes(sizes)):
            first.setdefault(kernel, arguments)
        return [kernel.compile(*arguments, target=target) for kernel, arguments in first.items()]

    def scatters(self) -> list[Node]:
        """Those of floats."""
        steps = (step for step in flattened(self.steps) if isinstance(step, Step))
        values = (value for step in steps for value in step.formula.values if value.dtype.is_float)
        return [node for value in values if (node := value.made_by("scatter"))]

    def temporary_bytes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        known = self._sizes(sizes)
        return {each.name: math.prod(self._shape(each, known)) * _dtype(each).itemsize for each in self.temporaries}

    def describe(self, sizes: Mapping[str, int]) -> str:
        taken = self.temporary_bytes(sizes)
        lines = [
            f"temporary {each.name}: {each.dtype}[{', '.join(each.dims)}], {taken[each.name]} bytes"
            for each in self.temporaries
        ]
        lines += (line for step in self.steps for line in step.describe())
        return "".join(f"{line}\n" for line in lines)

    def _sizes(self, given: Mapping[str, int]) -> Sizes:
        return self.formula.sizes({**given, **dict(self.members)})

    def _shape(self, tensor: Parameter, sizes: Sizes) -> list[int]:
        runs = (each for each in flattened(self.steps) if isinstance(each, Slices))
        lengths = {run.dim: run.length for run in runs if tensor.name in run.local}
        return [min(sizes[dim], lengths.get(dim, sizes[dim])) for dim in tensor.dims]

    def _allocated(self, args: Sequence[Any], sizes: Sizes, make: Callable[..., Tensor]) -> dict[str, Any]:
        values = {parameter.name: value for parameter, value in zip(self.formula.parameters, args, strict=True)}
        for tensor in (*self.formula.results, *self.temporaries):
            shape, dtype, is_zeroed = self._shape(tensor, sizes), _dtype(tensor), tensor.name in self.zeroed
            strides = None if is_zeroed or tensor in self.formula.results else _padded_strides(shape, dtype)
            values[tensor.name] = make(shape, dtype, strides=strides, zeros=is_zeroed)
        return values

    def _calls(self, values: dict[str, Any], sizes: Sizes) -> Iterator[Call]:
        for step in self.steps:
            if isinstance(step, Step):
                yield step.kernel, step.arguments(lambda view: values[view.tensor], values, sizes)
            else:
                yield from step.calls(values, sizes, range(sizes[step.dim]), {})


def _dtype(tensor: Parameter) -> torch.dtype:
    assert tensor.dtype
    return getattr(torch, tensor.dtype.torch_name)


def _padded_strides(shape: Sequence[int], dtype: torch.dtype) -> list[int] | None:
    vector = _ROW_BYTES // dtype.itemsize
    if len(shape) < 2 or shape[-1] % vector == 0 or shape[-1] < vector:
        return None
    padded = [*shape[:-1], math.ceil(shape[-1] / vector) * vector]
    return [math.prod(padded[axis + 1 :]) for axis in range(len(shape))]


def _sliced(values: Mapping[str, Any], dim: str, span: range, starts: Mapping[str, int], view: View) -> Any:
    if dim not in view.dims:
        return values[view.tensor]
    axis, first, length = view.dims.index(dim), span.start - starts.get(view.tensor, 0), len(span)
    return derived(
        lambda x: (x.tensor if isinstance(x, BlockMask) else x).narrow(axis, first, length), values[view.tensor]
    )
