"""Matrix products."""

from __future__ import annotations

from dataclasses import replace

import torch

from examples.gemm import gemm
from wavegen.functional import matmul

from .case import Contest, normal
from .timing import race_on_cpu, race_to_launch

_SIZES = [(2048,) * 3, (4096,) * 3, (8192,) * 3, (4096, 14336, 4096), (16, 8192, 8192), (5000, 3000, 4104)]


def _product(m: int, n: int, k: int, transposed: bool = False, device: str = "cuda") -> Contest:
    def inputs() -> tuple[torch.Tensor, torch.Tensor]:
        return normal(m, k, device=device), normal(n, k, device=device).T if transposed else normal(k, n, device=device)

    name = f"{m}x{n}x{k} a @ b{'.T' if transposed else ''}"
    return Contest(name, inputs, matmul, torch.matmul, torch.matmul, flops=2 * m * n * k)


def _own_kernel(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    gemm(a, b, c)
    return c


def _call_into_a_tensor() -> Contest:
    """The peer takes `b` as it lies, so that it pays for no view."""
    return Contest(
        "examples/gemm.py, against torch.mm with out=",
        lambda: [normal(128, 128) for _ in range(3)],
        _own_kernel,
        lambda a, b, c: torch.mm(a, b, out=c),
        lambda a, b, _: a @ b.T,
        race=race_to_launch,
    )


CASES = [_product(*sizes, transposed) for sizes in _SIZES for transposed in (False, True)]
CALL_CASES = [replace(_product(128, 128, 128), peer=torch.mm, flops=None, race=race_to_launch), _call_into_a_tensor()]
CPU_CASE = replace(_product(1024, 1024, 1024, device="cpu"), race=race_on_cpu)
