"""Launches on the CPU, through the IREE runtime."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from wavegen.codegen.binary import Binary, block_bytes
from wavegen.ir import Interface
from wavegen.targets import Target

from .devices import multiprocessors
from .iree_module import SETUP_LOCK, IreeModule, runtime
from .launch import Prepared
from .packing import address_format, check_workgroups, pack_scalars

_MAX_WORKERS = 64  # of one IREE executor


@cache
def _device(scratch_bytes: int) -> Any:
    """A pool of our own: one that others in this process made would lack the scratch memory."""
    cores = multiprocessors(torch.device("cpu"))
    # With a count, IREE pins no worker, so they keep to the cores that the process may use.
    runtime.parse_flags(
        f"--task_topology_group_count={min(cores, _MAX_WORKERS)}", f"--task_worker_local_memory={scratch_bytes}"
    )
    try:
        return runtime.create_hal_driver("local-task").create_default_device()
    finally:
        runtime.parse_flags("--task_topology_group_count=0", "--task_worker_local_memory=0")


class CpuLauncher:
    def __init__(self, binary: Binary, interface: Interface, target: Target) -> None:
        self._interface = interface
        self._lock = threading.Lock()
        size = block_bytes(interface)
        self._block = mmap.mmap(-1, size)  # aligned, as IREE wants it
        with SETUP_LOCK:
            device = _device(target.shared_bytes)
        view = device.from_dlpack_capsule(torch.frombuffer(self._block, dtype=torch.int8).__dlpack__())
        self._module = IreeModule(binary.vmfb, device, view)

    def prepare(self, tensors: Sequence[torch.Tensor], scalars: Sequence[float], workgroups: int) -> Prepared:
        check_workgroups(workgroups)
        words, pack = pack_scalars(self._interface, scalars), address_format(self._interface).pack
        inputs = self._module.inputs(workgroups)

        def launch(tensors: Sequence[torch.Tensor]) -> None:
            block = pack(*[tensor.data_ptr() for tensor in tensors]) + words
            with self._lock:
                self._block[: len(block)] = block
                self._module.run(inputs)

        return launch if workgroups else lambda tensors: None
