"""2:4 sparse and 8-bit products. Operations are counted as if the matrix were dense."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from functools import partial

import torch

from wavegen.functional import compress_2_4, matmul, prune_2_4, sparse_matmul

from .case import Result, check, normal
from .timing import Call, race_on_device

_DTYPES = {"bf16": torch.bfloat16, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_PROFILED_CALLS = 10


@dataclass(frozen=True)
class _Product:
    """`a @ b.T` of square matrices. int8 gives int32, and the others bf16."""

    dtype: str
    size: int
    sparse: bool

    @property
    def name(self) -> str:
        return f"{'2:4' if self.sparse else 'dense'} {self.dtype} {self.size}^3"

    def warm(self) -> None:
        for call in self._contenders(*self._inputs()):
            call()

    def measure(self) -> list[Result]:
        a, b = self._inputs()
        contenders = self._contenders(a, b)
        _check(contenders[0](), a, b)
        seconds, peer_seconds, *rest = race_on_device(contenders)
        others = dict(zip(["use_fast_accum"], rest))
        if self.sparse and self.dtype == "bf16" and torch.backends.cusparselt.is_available():
            others["cuSPARSELt"] = _kernel_seconds(partial(torch._cslt_sparse_mm, torch._cslt_compress(a), b))
        return [Result(self.name, seconds, peer_seconds, flops=2 * self.size**3, others=others)]

    def _inputs(self) -> tuple[torch.Tensor, torch.Tensor]:
        torch.manual_seed(0)
        scale = 24 if self.dtype == "int8" else 1
        a, b = ((normal(self.size, self.size) * scale).clamp(-127, 127).to(_DTYPES[self.dtype]) for _ in range(2))
        return prune_2_4(a) if self.sparse else a, b.T

    def _contenders(self, a: torch.Tensor, b: torch.Tensor) -> list[Call]:
        ours = partial(sparse_matmul, compress_2_4(a), b) if self.sparse else partial(matmul, a, b)
        if self.dtype != "fp8":
            return [ours, partial(torch._int_mm if self.dtype == "int8" else torch.matmul, a, b)]
        one = torch.ones((), device=a.device)
        peer = partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16)
        return [partial(ours, out_dtype=torch.bfloat16), peer, partial(peer, use_fast_accum=True)]


def _check(actual: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """int8 is exact. fp8, with its short accumulator, may be off by two bf16 steps of the largest element."""
    if a.dtype == torch.bfloat16:
        return check(actual, torch.matmul, [a, b])
    exact = a.double() @ b.double()
    allowed = 0 if a.dtype == torch.int8 else 2 * torch.finfo(torch.bfloat16).eps * exact.abs().max()
    if (wrong := ~((actual - exact).abs() <= allowed)).any():
        raise ValueError(f"wrong result: {int(wrong.sum())} elements are off")


def _kernel_seconds(call: Call) -> float:
    """Of a call's longest kernel, without the host's time around it."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    longest = sorted(event.device_time for event in profile.events())[-_PROFILED_CALLS:]
    return statistics.median(longest) / 1e6


CASES = [
    *(_Product(dtype, size, sparse=True) for dtype in _DTYPES for size in (4096, 8192)),
    *(_Product(dtype, 8192, sparse=False) for dtype in ("int8", "fp8")),
]
