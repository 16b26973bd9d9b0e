"""Launches PTX through the CUDA driver on torch's current stream: ordered with torch's work, and open to capture."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence

import torch
from cuda.bindings import driver

from wavegen.codegen.binary import Binary, argument_offsets
from wavegen.forking import new_lock
from wavegen.ir import Interface
from wavegen.runtime.torch_link.internals import current_raw_stream

from .cuda_context import check, check_driver, in_primary_context, load_module, on_device, primary_context
from .launcher import Prepared
from .packing import check_workgroups
from .tensor_maps import block_packer


class DriverLauncher:
    def __init__(self, binary: Binary, interface: Interface, device: int) -> None:
        self.interface, self.device = interface, device
        (name,) = re.findall(r"\.entry (\w+)", binary.asm)
        check_driver(binary.asm.encode(), "this kernel")
        module = load_module(binary.asm, device)
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with in_primary_context(device):
            self.function = check(driver.cuModuleGetFunction(module, name.encode()), "find the kernel in its module")
            reserved = driver.cuFuncSetAttribute(self.function, limit, interface.shared_bytes)
        check(reserved, f"reserve {interface.shared_bytes} bytes of shared memory")

    def prepare(self, tensors: Sequence[torch.Tensor], scalars: Sequence[float], workgroups: int) -> Prepared:
        check_workgroups(workgroups)
        return _Launch(self, tensors, scalars, workgroups).run if workgroups else lambda tensors: None


class _Launch:
    """The hot path. The driver reads the parameters through a table of pointers into one block, made once."""

    def __init__(
        self, launcher: DriverLauncher, tensors: Sequence[torch.Tensor], scalars: Sequence[float], workgroups: int
    ) -> None:
        interface, self._device = launcher.interface, launcher.device
        self._context = int(primary_context(self._device))
        self._current_stream = current_raw_stream
        self._function, self._config = launcher.function, _config(interface, workgroups)
        self._pack = block_packer(interface, tensors, scalars, self._device)
        *starts, size = argument_offsets(interface)
        self._block = ctypes.create_string_buffer(size)
        self._table = (ctypes.c_void_p * len(starts))(*(ctypes.addressof(self._block) + start for start in starts))
        self._parameters = ctypes.addressof(self._table)
        self._addresses: list[int] | None = None
        self._stream: int | None = None
        self._lock = new_lock()  # the driver reads the block and the config with the GIL released

    def run(self, tensors: Sequence[torch.Tensor]) -> None:
        if int(driver.cuCtxGetCurrent()[1] or 0) == self._context:
            return self._launch(tensors)
        with on_device(self._device):
            self._launch(tensors)

    def _launch(self, tensors: Sequence[torch.Tensor]) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        stream = self._current_stream(self._device)
        with self._lock:
            if addresses != self._addresses:
                self._addresses = None  # an interrupt must not leave them out of step with the block
                self._block.raw = self._pack(addresses)
                self._addresses = addresses
            if stream != self._stream:
                self._stream = None
                self._config.hStream = stream
                self._stream = stream
            returned = driver.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
        if returned[0]:
            check(returned, "launch the kernel")


def _config(interface: Interface, workgroups: int) -> driver.CUlaunchConfig:
    """Made once, since the bindings convert each argument of `cuLaunchKernel` on every call."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = workgroups, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = interface.threads, 1, 1
    config.sharedMemBytes = interface.shared_bytes
    return config
