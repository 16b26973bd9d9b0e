"""Picks the launcher for a binary and a device."""

from __future__ import annotations

import torch

from wavegen.codegen import Binary, LauncherName
from wavegen.ir import Error, Interface
from wavegen.targets import Target

from .launcher import Launcher


def load(
    binary: Binary, interface: Interface, target: Target, launcher: LauncherName, device: torch.device
) -> Launcher:
    """Each launcher is imported here, as a process seldom needs more than one runtime."""
    if target.backend != device.type:
        raise Error(f"a kernel for the target {target.name} cannot run on the device {device}")
    if target.backend == "cpu":
        from .cpu_launcher import CpuLauncher

        return CpuLauncher(binary, interface)
    index = torch.cuda.current_device() if device.index is None else device.index
    if launcher == "iree":
        from .iree_cuda_launcher import IreeCudaLauncher

        return IreeCudaLauncher(binary, interface, index)
    from .driver_launcher import DriverLauncher

    return DriverLauncher(binary, interface, index)
