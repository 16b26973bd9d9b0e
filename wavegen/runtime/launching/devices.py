"""What a torch device is to the compiler: its target with its real limits, and the launcher that serves it."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from wavegen.codegen import LauncherName
from wavegen.ir import Error
from wavegen.targets import TARGETS, Target


def target_for(device: torch.device) -> Target:
    if device.type == "cpu":
        return TARGETS["cpu"]
    return _cuda_target(_cuda_index(device), os.environ.get("WAVEGEN_TARGET", ""))


def multiprocessors(device: torch.device) -> int:
    """How many workgroups run side by side, at one to each multiprocessor or core."""
    if device.type == "cpu":
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _properties(_cuda_index(device)).multi_processor_count


def launcher_for(device: torch.device) -> LauncherName:
    name = os.environ.get("WAVEGEN_LAUNCHER") or "driver"
    if name not in ("driver", "iree"):
        raise Error(f"WAVEGEN_LAUNCHER is {name!r}; it must be 'driver' or 'iree'")
    return "driver" if name == "driver" and device.type == "cuda" else "iree"


def _cuda_index(device: torch.device) -> int:
    if device.type != "cuda":
        raise Error(f"kernels run on CPU and CUDA tensors, not on the device {device}")
    return torch.cuda.current_device() if device.index is None else device.index


@cache
def _properties(index: int) -> Any:
    return torch.cuda.get_device_properties(index)


@cache
def _cuda_target(index: int, wanted: str) -> Target:
    if torch.version.hip:
        raise Error("wavegen has not run on AMD hardware; it can compile for gfx942, and simulate it with wg.simulate")
    properties = _properties(index)
    capability = properties.major, properties.minor
    card = f"{properties.name} (compute capability {properties.major}.{properties.minor})"
    if capability < (8, 0):
        raise Error(f"{card} is too old: kernels need compute capability 8.0 or later")
    names = ["sm_90a", "sm_80"] if capability == (9, 0) else ["sm_80"]
    if wanted and wanted not in names:
        raise Error(f"WAVEGEN_TARGET is {wanted!r}, but {card} runs only {' and '.join(names)}")

    from .cuda_context import device_limit  # the bindings are slow to import, and missing on macOS

    shared_bytes = device_limit(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    registers = device_limit(index, "MAX_REGISTERS_PER_BLOCK")
    return replace(TARGETS[wanted or names[0]], shared_bytes=shared_bytes, registers=registers)
