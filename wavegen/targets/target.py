"""Each target as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from wavegen.ir import Error

from .atoms import MFMA_16, MFMA_32, MMA_SYNC, WGMMA, Atom
from .rates import AMPERE, CDNA3, CORE, HOPPER, Rates


@dataclass(frozen=True)
class Target:
    """The limits here are the architecture's; a call on a real device replaces them with that device's."""

    name: str
    backend: Literal["cpu", "cuda", "rocm"]
    lanes: int  # in a wave
    max_waves: int  # in a workgroup
    shared_bytes: int  # that a workgroup may use; scratch on the CPU
    registers: int  # 32-bit, that a workgroup may use
    vector_bytes: int  # the widest access to memory
    atoms: tuple[Atom, ...] = ()  # the best first
    copy_async: bool = False  # a thread's copies from a tensor to shared memory, as cp.async
    load_matrix: bool = False  # ldmatrix
    store_matrix: bool = False  # stmatrix
    mbarriers: bool = False  # barriers in shared memory that count bytes and arrivals
    tma: bool = False  # copies of whole boxes between a tensor and shared memory
    max_cluster: int = 1  # workgroups that start together, and can reach each other's shared memory
    multiprocessors: int = 108  # or cores, of a typical device
    rates: Rates = AMPERE
    moves_registers: bool = False  # between warpgroups, by setmaxnreg
    vector_atomics: bool = False  # atomic adds of up to 16 bytes of floats, bf16 among them
    packed_arithmetic: bool = False  # on pairs of 16-bit floats, and an instruction that picks bytes from two words
    float8_casts: bool = False  # an instruction casts a pair of f8e4m3 or f8e5m2

    def __post_init__(self) -> None:
        if self.tma and not self.mbarriers:
            raise Error(f"target {self.name} has tma, so it needs mbarriers: they tell when a load has landed")

    @property
    def serial(self) -> bool:
        """Whether one thread walks the whole tile."""
        return self.lanes == 1


_KIB = 1024
_HOST_VECTOR_BYTES = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)

TARGETS = {
    target.name: target
    for target in (
        Target("cpu", "cpu", 1, 1, 2048 * _KIB, 0, _HOST_VECTOR_BYTES, multiprocessors=8, rates=CORE),
        Target(
            "sm_80",
            "cuda",
            32,
            32,
            163 * _KIB,
            64 * _KIB,
            16,
            MMA_SYNC,
            copy_async=True,
            load_matrix=True,
            packed_arithmetic=True,
        ),
        Target(
            "sm_90a",
            "cuda",
            32,
            32,
            227 * _KIB,
            64 * _KIB,
            16,
            (*WGMMA, *MMA_SYNC),
            copy_async=True,
            load_matrix=True,
            store_matrix=True,
            mbarriers=True,
            tma=True,
            max_cluster=8,
            multiprocessors=132,
            rates=HOPPER,
            moves_registers=True,
            vector_atomics=True,
            packed_arithmetic=True,
            float8_casts=True,
        ),
        Target(
            "gfx942", "rocm", 64, 16, 64 * _KIB, 128 * _KIB, 16, (MFMA_32, MFMA_16), multiprocessors=304, rates=CDNA3
        ),
    )
}


def find_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in TARGETS:
        raise Error(f"unknown target {target!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[target]
