"""Launches on the CPU, through the IREE runtime."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from wavegen.codegen.binary import Binary, block_bytes
from wavegen.forking import delaying_forks, never_freed, new_lock
from wavegen.ir import Interface
from wavegen.targets import TARGETS

from .devices import multiprocessors
from .iree_module import SETUP_LOCK, IreeModule, runtime
from .launcher import Prepared
from .packing import address_format, check_workgroups, pack_scalars

_MAX_WORKERS = 64  # of one IREE executor


@cache
def workers(process: int) -> Any:
    """A pool of our own, since one made by others would lack the scratch memory. A forked process needs another."""
    # With a count, IREE pins no worker, so they keep to the cores that the process may use.
    count = min(multiprocessors(torch.device("cpu")), _MAX_WORKERS)
    flags = {"--task_topology_group_count": count, "--task_worker_local_memory": TARGETS["cpu"].shared_bytes}
    runtime.parse_flags(*(f"{flag}={value}" for flag, value in flags.items()))
    try:
        return never_freed(runtime.create_hal_driver("local-task").create_default_device())
    finally:
        runtime.parse_flags(*(f"{flag}=0" for flag in flags))


class _Loaded:
    """The kernel and its argument block in one process."""

    def __init__(self, binary: Binary, interface: Interface, process: int) -> None:
        block = torch.empty(block_bytes(interface), dtype=torch.uint8, device="cpu")
        self._block, self._lock = block.numpy().data, new_lock()
        with delaying_forks(), SETUP_LOCK:
            self._module = IreeModule(binary.vmfb, workers(process), block)

    def run(self, arguments: bytes, workgroups: int) -> None:
        with self._lock:
            self._block[: len(arguments)] = arguments
            self._module.run(workgroups)


class CpuLauncher:
    def __init__(self, binary: Binary, interface: Interface) -> None:
        self._interface = interface
        self._loaded = cache(lambda process: _Loaded(binary, interface, process))
        self._loaded(os.getpid())

    def prepare(self, tensors: Sequence[torch.Tensor], scalars: Sequence[float], workgroups: int) -> Prepared:
        check_workgroups(workgroups)
        words, pack = pack_scalars(self._interface, scalars), address_format(self._interface).pack

        def launch(tensors: Sequence[torch.Tensor]) -> None:
            self._loaded(os.getpid()).run(pack(*[tensor.data_ptr() for tensor in tensors]) + words, workgroups)

        return launch if workgroups else lambda tensors: None
