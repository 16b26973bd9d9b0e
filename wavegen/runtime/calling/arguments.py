"""Checks a call's arguments against the kernel's parameters."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy
import torch

from wavegen.ir import DTYPES, DType, boolean, f32, i32, i64
from wavegen.ir.divided import divided_size, divisor_of, undivided
from wavegen.ir.source import Parameter
from wavegen.ops.context import listed, refuse
from wavegen.runtime.block_mask import BlockMask
from wavegen.runtime.torch_link.addressable import check_tensor
from wavegen.runtime.torch_link.eager import needs_gradient

from .marks import check_markable

_TORCH_DTYPES = {getattr(torch, dtype.torch_name): dtype for dtype in DTYPES.values()}


@dataclass(frozen=True)
class Arguments:
    parameters: tuple[Parameter, ...]  # with this call's dtypes, and none for a tensor passed as None
    tensors: dict[str, torch.Tensor]  # what the kernel addresses: for a frozen mask, its bits
    sizes: dict[str, int]
    device: torch.device  # meta only if every tensor is
    block_masks: dict[str, int | None]  # the tensors that were passed as such, each with its packed axis if any


def check_arguments(parameters: Sequence[Parameter], args: Sequence[Any]) -> Arguments:
    typed, tensors, block_masks = [], {}, {}
    sources: dict[str, tuple[int, str]] = {}
    for parameter, value in zip(parameters, args, strict=True):
        name, dtype = parameter.name, None
        sizes: Sequence[int] = ()
        if parameter.kind == "scalar":
            dtype = _scalar_dtype(parameter, value)
        elif parameter.kind == "size":
            sizes = [size_of(name, value)]
        elif value is not None:
            tensors[name] = value
            if type(value) is BlockMask:
                block_masks[name], tensors[name], value = value._packed_axis, value._stored, value._like
            dtype, sizes = _tensor_dtype(parameter, value), value.shape
        for dim, size in zip(parameter.dims, sizes):
            known, source = sources.setdefault(dim, (size, name))
            if size != known:
                raise refuse(
                    f"{dim} is {known} in {source}, but {size} in {name}; if they may differ, give each its own dim"
                )
        typed.append(Parameter(name, parameter.kind, parameter.dims, dtype))
    known_sizes = {dim: size for dim, (size, _) in sources.items()}
    _check_divided_dims(sources)
    return Arguments(tuple(typed), tensors, known_sizes, _device(tensors), block_masks)


def _check_divided_dims(sources: dict[str, tuple[int, str]]) -> None:
    for dim, (size, name) in sources.items():
        full, source = sources.get(undivided(dim), (size * divisor_of(dim), name))
        if size != (expected := divided_size(dim, full)):
            raise refuse(f"{undivided(dim)} is {full} in {source}, so {dim} must be {expected} in {name}, not {size}")


def check_runnable(arguments: Arguments) -> None:
    """What a call needs beyond what `compile` does."""
    for name, tensor in arguments.tensors.items():
        if tensor.is_meta:
            raise refuse(f"{name} is a meta tensor, which has no elements; only .compile() takes those")


def check_no_gradient(arguments: Arguments, written: frozenset[str]) -> None:
    """Before anything is compiled."""
    if needs_gradient(*arguments.tensors.values()):
        check_markable({name: arguments.tensors[name] for name in sorted(written)})


def _scalar_dtype(parameter: Parameter, value: Any) -> DType:
    name = parameter.name
    if parameter.dtype == boolean:
        if not isinstance(value, bool | numpy.bool_):
            raise refuse(f"{name} must be a bool, not {type(value).__name__}")
        return boolean
    if parameter.dtype == f32:
        if not isinstance(value, Real):
            raise refuse(f"{name} must be a float, not {type(value).__name__}")
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise refuse(f"{name} is too large for a float")
        return f32
    return i32 if i32.limits[0] <= _integer(name, value) <= i32.limits[1] else i64


def _integer(name: str, value: object) -> int:
    if not isinstance(value, Integral):
        raise refuse(f"{name} must be an int, not {type(value).__name__}")
    if not i64.limits[0] <= int(value) <= i64.limits[1]:
        raise refuse(f"{name} does not fit in 64 bits with a sign")
    return int(value)


def size_of(name: str, value: object) -> int:
    size = _integer(name, value)
    if size < 0 or isinstance(value, bool):
        raise refuse(f"{name} is the size of a dim, so it cannot be {value}")
    return size


def _tensor_dtype(parameter: Parameter, tensor: object) -> DType:
    name = parameter.name
    if not isinstance(tensor, torch.Tensor):
        raise refuse(f"{name} must be a torch.Tensor or None, not {type(tensor).__name__}")
    check_tensor(name, tensor)
    check_rank(parameter, tensor)
    dtype = _TORCH_DTYPES.get(tensor.dtype)
    if parameter.dtype is not None and dtype != parameter.dtype:
        raise refuse(f"{name} must be {parameter.dtype}, not {tensor.dtype}")
    if dtype is None:
        advice = "; view it as uint8, and use wg.unpack" if "float4" in str(tensor.dtype) else ""
        raise refuse(f"{name} is {tensor.dtype}; the dtypes are {', '.join(DTYPES)}{advice}")
    return dtype


def check_rank(parameter: Parameter, tensor: torch.Tensor) -> None:
    name, dims = parameter.name, parameter.dims
    if tensor.dim() != len(dims):
        raise refuse(f"{name} must have rank {len(dims)}, {listed(dims)}, but its shape is {tuple(tensor.shape)}")


def _device(tensors: dict[str, torch.Tensor]) -> torch.device:
    real = [(name, tensor.device) for name, tensor in tensors.items() if not tensor.is_meta]
    if not real:
        return torch.device("meta" if tensors else "cpu")
    first, device = real[0]
    for name, other in real:
        if other != device:
            raise refuse(f"{first} is on {device}, but {name} is on {other}; a call's tensors must share a device")
    return device
