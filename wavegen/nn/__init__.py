"""torch modules over the library's kernels."""

from ._sparse_linear import SparseLinear

__all__ = ["SparseLinear"]
