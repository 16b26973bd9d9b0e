"""A compiled module in the IREE runtime."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

import torch

# `iree.runtime` is this and NumPy conveniences, whose import alone takes most of a second.
from iree._runtime.libs import _runtime as runtime

from wavegen.ir import Error

__all__ = ["SETUP_LOCK", "IreeModule", "runtime"]

SETUP_LOCK = threading.RLock()  # IREE's flags and its registry of types are global


@cache
def _instance() -> Any:
    # torch never frees an autograd.Function, nor so the kernels that it calls, and IREE would list them all at exit.
    runtime.disable_leak_checker()
    return runtime.VmInstance()


def _failure(what: str, error: Exception) -> Error:
    cause = str(error).partition("\n")[0][:400]
    return Error(f"the IREE runtime could not {what} the kernel: {cause}")


class IreeModule:
    """Runs one kernel on one argument block, for one thread at a time."""

    def __init__(self, vmfb: bytes, device: Any, block: torch.Tensor) -> None:
        try:
            self._block = device.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(block))
            with SETUP_LOCK:
                instance = _instance()
                module = runtime.VmModule.copy_buffer(instance, vmfb)
                self._context = runtime.VmContext(instance, [runtime.create_hal_module(instance, device), module])
        except (RuntimeError, ValueError) as error:
            raise _failure("load", error) from None
        self._function = module.lookup_function("run")
        self._results = runtime.VmVariantList(0)

    def run(self, workgroups: int) -> None:
        """Returns when the kernel has finished."""
        inputs = runtime.VmVariantList(2)
        inputs.push_ref(self._block)
        inputs.push_int(workgroups)
        try:
            self._context.invoke(self._function, inputs, self._results)
        except (RuntimeError, ValueError) as error:
            raise _failure("run", error) from None
