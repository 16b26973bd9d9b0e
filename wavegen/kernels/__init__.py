"""The library's kernels, written in the public language and nothing else. `wavegen.functional` picks their tiles."""

from .sparse import sparse_gemm

__all__ = ["sparse_gemm"]
