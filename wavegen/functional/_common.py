"""Checks and device facts that the functions share."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy
import torch

from wavegen.ir import Error
from wavegen.runtime.calling.tape import new_tensor
from wavegen.runtime.launching.devices import multiprocessors, target_for
from wavegen.simulator import active_simulation
from wavegen.targets import Target

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
BYTES = (torch.int8, *FP8)


def check_tensors(dtypes: Collection[torch.dtype], **tensors: object) -> None:
    """All are dense tensors of these dtypes, on one device."""
    device = None
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise Error(f"{name} must be a torch tensor, not {type(x).__name__}")
        if x.layout != torch.strided or x.is_nested:
            raise Error(f"{name} must be a dense tensor, not a sparse or nested one")
        if x.dtype not in dtypes:
            raise Error(f"{name} is {x.dtype}, but must be one of {', '.join(map(str, dtypes))}")
        if x.device != (device := device or x.device):
            raise Error(f"{name} is on {x.device}, but {next(iter(tensors))} is on {device}")


def check_indices(q: torch.Tensor, **tensors: torch.Tensor) -> None:
    check_tensors((torch.int32,), **tensors)
    for name, x in tensors.items():
        if x.device != q.device:
            raise Error(f"{name} is on {x.device}, but q is on {q.device}")


def check_same_dtype(**tensors: torch.Tensor) -> None:
    (first_name, first), *others = tensors.items()
    for name, x in others:
        if x.dtype != first.dtype:
            raise Error(f"{name} is {x.dtype}, but {first_name} is {first.dtype}; cast one of them")


def check_number(name: str, value: object) -> float:
    if isinstance(value, numpy.ndarray) and value.ndim == 0:  # what torch.compile makes of a numpy scalar
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real | torch.SymFloat):
        raise Error(f"{name} must be a Python number, not {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise Error(f"{name} is too large for a float") from None


def machine_for(x: torch.Tensor) -> tuple[Target, int]:
    """The target that a call on this tensor compiles for, and how many workgroups run side by side."""
    device = torch.device("cpu") if x.is_meta else x.device  # only an export gets here with a meta tensor
    if device.type == "cpu" and (simulation := active_simulation()):
        return simulation.target, simulation.multiprocessors
    return target_for(device), multiprocessors(device)


def new_gradients(tensors: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(new_tensor(x, x.shape) if wants else None for x, wants in zip(tensors, wanted))


def is_count(value: object) -> bool:
    """Whether it is an int and no bool. A tracer's sizes count."""
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)


def rounded_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


def power_of_two_above(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()
