"""How long a process's first call takes, on two cores. Run as a module, it makes that call and prints its seconds."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from wavegen.functional import attention

from .attention import against_sdpa
from .case import Result, check, normal

_CORES = 2
_DIM, _LENGTH = 128, 256


@dataclass(frozen=True)
class FirstCall:
    module: str = __name__  # which makes the call, and prints its seconds
    name = "cold, and from the disk cache"

    def warm(self) -> None:
        """Being cold is the point."""

    def measure(self) -> list[Result]:
        with tempfile.TemporaryDirectory() as folder:
            states = "cold", "from the disk cache"
            return [Result(f"{device_name()}, {state}", _in_new_process(self.module, folder)) for state in states]


def device_name() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _in_new_process(module: str, folder: str) -> float:
    """The CUDA driver keeps the PTX that it has assembled in a cache of its own, which must start empty too."""
    caches = {"WAVEGEN_CACHE_DIR": f"{folder}/wavegen", "CUDA_CACHE_PATH": f"{folder}/driver"}
    command, root = [sys.executable, "-m", module], Path(__file__).parent.parent
    return float(subprocess.check_output(command, env=os.environ | caches, cwd=root))


def keep_to_two_cores() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:_CORES])


def _time_first_call() -> float:
    inputs = [normal(1, 2, _LENGTH, _DIM, device=device_name()) for _ in range(3)]
    keep_to_two_cores()
    start = time.perf_counter()
    out = attention(inputs[0], inputs[1], inputs[2], causal=True).cpu()
    seconds = time.perf_counter() - start
    check(out, against_sdpa(_DIM, _LENGTH, causal=True).reference, [x.cpu() for x in inputs])
    return seconds


if __name__ == "__main__":
    print(_time_first_call())
