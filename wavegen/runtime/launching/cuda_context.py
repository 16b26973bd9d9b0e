"""The CUDA driver's errors and version, and the context that torch uses on a device."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from cuda.bindings import driver

from wavegen.ir import Error

# The first release of CUDA that reads each version of PTX from 8.0 on, and its driver. Torch itself needs 12.0.
_FIRST_READERS = {"8.0": ((12, 0), 525), "8.1": ((12, 1), 530), "8.2": ((12, 2), 535), "8.3": ((12, 3), 545)}


def check(returned: tuple[Any, ...], doing: str) -> Any:
    """The result of a driver call, if it has one."""
    status, *results = returned
    if status:
        _, description = driver.cuGetErrorString(status)
        raise Error(f"CUDA failed to {doing}: {status.name} ({(description or b'no description').decode()})")
    return results[0] if results else None


@cache
def cuda_device(index: int) -> Any:
    check(driver.cuInit(0), "start")
    return check(driver.cuDeviceGet(index), f"find device {index}")


def device_limit(index: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return check(driver.cuDeviceGetAttribute(attribute, cuda_device(index)), f"ask device {index} for its limits")


@cache
def primary_context(index: int) -> Any:
    return check(driver.cuDevicePrimaryCtxRetain(cuda_device(index)), f"open device {index}")


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """In the context that torch's own work on this device would go to, which decides what the default stream is.

    That is the current one, which may be green. But a fresh thread has none, and it may be another device's.
    """
    status, current = driver.cuCtxGetDevice()
    with nullcontext() if not status and int(current) == int(cuda_device(index)) else in_primary_context(index):
        yield


@contextmanager
def in_primary_context(index: int) -> Iterator[None]:
    """For all that must outlive a green context. What is loaded here serves the device's green contexts too."""
    context = primary_context(index)
    previous = check(driver.cuCtxGetCurrent(), "find the current context")
    check(driver.cuCtxSetCurrent(context), f"switch to device {index}")
    try:
        yield
    finally:
        driver.cuCtxSetCurrent(previous)


def capture_number(stream: int, index: int) -> int:
    """That of the graph capture in which a stream takes part, or -1."""
    with on_device(index):
        returned = driver.cuStreamGetCaptureInfo(stream)
    return int(returned[2]) if check(returned, "ask whether the stream is capturing") else -1


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """For a call that touches no capturing stream. It is safe, but in the default mode the driver may forbid it."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = check(driver.cuThreadExchangeStreamCaptureMode(relaxed), "relax the capture mode")
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)


def check_driver(code: bytes, what: str) -> None:
    """That it reads the PTX in `code`, which may be a whole IREE module."""
    installed = divmod(check(driver.cuDriverGetVersion(), "tell its version") // 10, 100)
    for version in map(bytes.decode, re.findall(rb"\.version (\d+\.\d+)\n\.target sm_", code)):
        cuda, release = _FIRST_READERS.get(version, _FIRST_READERS["8.0"])
        if installed < cuda:
            raise Error(
                f"{what} needs NVIDIA driver {release} or later (CUDA {cuda[0]}.{cuda[1]}, for PTX {version}), but this"
                f" machine's driver is for CUDA {installed[0]}.{installed[1]}; update the driver"
            )


def load_module(ptx: str, index: int) -> Any:
    """Compile PTX for a device. It is never unloaded, since a CUDA graph may hold its kernel for any time."""
    with in_primary_context(index), relaxed_capture():
        return check(driver.cuModuleLoadData(ptx.encode() + b"\0"), "load the kernel's PTX")
