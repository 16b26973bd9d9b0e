"""A compiled module in the IREE runtime."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

# `iree.runtime` is this and NumPy conveniences, whose import alone takes most of a second.
from iree._runtime.libs import _runtime as runtime
from iree._runtime_libs.version import VERSION as RUNTIME_VERSION

from wavegen.codegen.binary import ELEMENT_TYPES
from wavegen.forking import new_lock
from wavegen.ir import Error

__all__ = ["RUNTIME_VERSION", "SETUP_LOCK", "IreeMain", "IreeModule", "runtime"]

SETUP_LOCK = new_lock(reentrant=True)  # IREE's flags and its registry of types are global


@cache
def _instance() -> Any:
    # torch never frees an autograd.Function, nor so the kernels that it calls, and IREE would list them all at exit.
    runtime.disable_leak_checker()
    return runtime.VmInstance()


def _failure(what: str, error: Exception) -> Error:
    return Error(f"the IREE runtime could not {what} the kernel: {_cause(error)}")


def _cause(error: Exception) -> str:
    """Without the place in IREE's source."""
    return re.sub(r"^.*?:\d+: ", "", str(error).partition("\n")[0])[:400].rstrip("; ")


def _instantiate(vmfb: bytes, device: Any, function: str) -> tuple[Any, Any]:
    """A context, and the function in it."""
    with SETUP_LOCK:
        instance = _instance()
        module = runtime.VmModule.copy_buffer(instance, vmfb)
        context = runtime.VmContext(instance, [runtime.create_hal_module(instance, device), module])
    return context, module.lookup_function(function)


def _invoke(context: Any, function: Any, inputs: Any, results: Any) -> None:
    """Once woken, a caller spins until the worker that woke it has gone on.

    If it has taken that worker's core, this lasts for a tick of the scheduler. Linux lets no batch thread do so.
    """
    switched = hasattr(os, "SCHED_BATCH") and _switch_policy(os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        context.invoke(function, inputs, results)
    finally:
        if switched:
            _switch_policy(os.SCHED_BATCH, os.SCHED_OTHER)


def _switch_policy(old: int, new: int) -> bool:
    """Of this thread alone."""
    try:
        if os.sched_getscheduler(0) != old:
            return False
        os.sched_setscheduler(0, new, os.sched_param(0))
    except OSError:  # as in some sandboxes
        return False
    return True


class IreeModule:
    """Runs one kernel on one argument block, for one thread at a time."""

    def __init__(self, vmfb: bytes, device: Any, block: torch.Tensor) -> None:
        try:
            self._block = device.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(block))
            self._context, self._function = _instantiate(vmfb, device, "run")
        except (RuntimeError, ValueError) as error:
            raise _failure("load", error) from None
        self._results = runtime.VmVariantList(0)

    def run(self, workgroups: int) -> None:
        """Returns when the kernel has finished."""
        inputs = runtime.VmVariantList(2)
        inputs.push_ref(self._block)
        inputs.push_int(workgroups)
        try:
            _invoke(self._context, self._function, inputs, self._results)
        except (RuntimeError, ValueError) as error:
            raise _failure("run", error) from None


class IreeMain:
    """Runs a saved kernel, for any number of threads."""

    def __init__(self, vmfb: bytes, device: Any) -> None:
        self._device, self._lock = device, new_lock()
        try:
            self._context, self._function = _instantiate(vmfb, device, "main")
        except (RuntimeError, ValueError) as error:
            raise _failure("load", error) from None

    def run(self, inputs: Sequence[torch.Tensor | float]) -> None:
        """Returns when the kernel has finished. The tensors are dense and aligned, and it writes them in place."""
        values = runtime.VmVariantList(len(inputs))
        try:
            for value in inputs:
                if isinstance(value, torch.Tensor):
                    values.push_ref(self._buffer_view(value))
                else:
                    (values.push_float if isinstance(value, float) else values.push_int)(value)
            with self._lock:
                _invoke(self._context, self._function, values, runtime.VmVariantList(1))
        except (RuntimeError, ValueError) as error:
            raise _failure("run", error) from None

    def _buffer_view(self, tensor: torch.Tensor) -> Any:
        """IREE imports neither every dtype nor an empty tensor, so it gets bytes."""
        memory = tensor.detach().as_strided([tensor.numel()], [1]) if tensor.numel() else tensor.new_empty(1)
        imported = self._device.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(memory.view(torch.int8)))
        element = next(name for dtype, (_, name) in ELEMENT_TYPES.items() if dtype == tensor.dtype)
        return runtime.HalBufferView(imported.get_buffer(), tensor.shape, getattr(runtime.HalElementType, element))
