"""Launches on a CUDA device through the IREE runtime, whose stream is its own, so each call waits on both sides."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

from wavegen.codegen.binary import Binary, block_bytes
from wavegen.forking import never_freed, new_lock
from wavegen.ir import Error, Interface
from wavegen.runtime.torch_link.internals import current_raw_stream

from .cuda_context import check, check_driver, in_primary_context, on_device
from .iree_module import SETUP_LOCK, IreeModule, runtime
from .launcher import Prepared
from .packing import check_workgroups
from .tensor_maps import block_packer


@cache
def hal_device(index: int) -> Any:
    """IREE takes the device's primary context, as torch does, so torch's addresses are valid in it."""
    try:
        cuda = runtime.get_cached_hal_driver("cuda")
        return never_freed(cuda.create_device(cuda.query_available_devices()[index]))
    except (RuntimeError, ValueError, IndexError) as error:
        raise Error(f"the IREE runtime could not open CUDA device {index}: {error}") from None


def is_capturing(index: int) -> bool:
    stream = current_raw_stream(index)
    return bool(check(driver.cuStreamIsCapturing(stream), "ask whether the stream is capturing"))


def _refuse_capture(index: int) -> None:
    if is_capturing(index):
        raise Error("WAVEGEN_LAUNCHER=iree cannot be captured in a CUDA graph, as IREE has its own stream; unset it")


class IreeCudaLauncher:
    def __init__(self, binary: Binary, interface: Interface, index: int) -> None:
        self._interface, self._index = interface, index
        self._lock = new_lock()
        check_driver(binary.asm.encode(), "this kernel under WAVEGEN_LAUNCHER=iree")
        with on_device(index):
            _refuse_capture(index)
            self._block = torch.empty(block_bytes(interface), dtype=torch.int8, device=torch.device("cuda", index))
        with in_primary_context(index), SETUP_LOCK:
            self._module = IreeModule(binary.vmfb, hal_device(index), self._block)

    def prepare(self, tensors: Sequence[torch.Tensor], scalars: Sequence[float], workgroups: int) -> Prepared:
        check_workgroups(workgroups)
        pack = block_packer(self._interface, tensors, scalars, self._index)

        def launch(tensors: Sequence[torch.Tensor]) -> None:
            with on_device(self._index), self._lock:
                _refuse_capture(self._index)
                block = pack([tensor.data_ptr() for tensor in tensors])
                # On torch's stream, so that one wait covers the copy and all the work that torch queued before it.
                stream = current_raw_stream(self._index)
                check(driver.cuMemcpyHtoDAsync(self._block.data_ptr(), block, len(block), stream), "copy the arguments")
                check(driver.cuStreamSynchronize(stream), "finish the work that was queued before the kernel")
                with in_primary_context(self._index):
                    self._module.run(workgroups)

        return launch if workgroups else lambda tensors: None
