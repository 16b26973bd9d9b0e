"""The CUDA driver's errors, and the context that torch uses on a device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver

from wavegen.ir import Error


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
    """A fresh thread has no context, and torch's current device may be another."""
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


def load_module(ptx: str, index: int) -> Any:
    """Compile PTX for a device. It is never unloaded, since a CUDA graph may hold its kernel for any time."""
    # Loading touches no stream, so it is safe during a capture, but in the default mode the driver may forbid it.
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with on_device(index):
        mode = check(driver.cuThreadExchangeStreamCaptureMode(relaxed), "relax the capture mode")
        try:
            return check(driver.cuModuleLoadData(ptx.encode() + b"\0"), "load the kernel's PTX")
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
