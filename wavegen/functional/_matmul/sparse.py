"""`sparse_matmul`, and a tile for each shape."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import torch

from wavegen.functional._autocast import Autocast
from wavegen.functional._common import check_same_dtype, check_tensors, machine_for, power_of_two_above
from wavegen.functional._op import LibraryOp
from wavegen.functional._sparse_format import SPARSE_DTYPES, SparseMatrix
from wavegen.ir import Error
from wavegen.kernels.sparse import K, M, N, sparse_gemm
from wavegen.runtime.calling.tape import new_tensor
from wavegen.runtime.torch_link.eager import needs_gradient
from wavegen.targets import Target

from .dense import along_depth, check_out_dtype, result_dtype

Tensor = torch.Tensor

# With the share of the best one's speed that each reaches.
_HOPPER_TILES = {(256, 192): 1.0, (128, 256): 0.99, (256, 128): 0.95, (128, 128): 0.8, (128, 64): 0.55, (64, 64): 0.4}
_HOPPER_STEP = 128  # of K
_RING_BYTES = 208 << 10  # what leaves room for staged writes


def sparse_matmul(a: SparseMatrix, b: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """`a.to_dense() @ b`, for a matrix `b`. int8 gives int32 and fp8 gives f32, unless `out_dtype` says otherwise."""
    if not isinstance(a, SparseMatrix):
        raise Error(f"a must be a SparseMatrix, as compress_2_4 returns, not {type(a).__name__}")
    check_out_dtype(out_dtype)
    check_no_gradient(a.values, b)
    return sparse_product(a.values, a.metadata, b, None, out_dtype, False)


def check_no_gradient(*operands: object) -> None:
    if needs_gradient(*operands):
        raise Error("an operand requires grad, and a sparse product has no gradient; call it under torch.no_grad()")


def _new_product(
    values: Tensor, metadata: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, transposed: bool
) -> Tensor:
    check_tensors(SPARSE_DTYPES, a=values, b=b)
    check_same_dtype(a=values, b=b)
    rows, depth = values.shape[0], 2 * values.shape[1]
    if b.dim() != 2 or b.shape[0] != depth:
        raise Error(f"cannot multiply a of shape {(rows, depth)} by b of shape {tuple(b.shape)}")
    return new_tensor(b, (b.shape[1], rows) if transposed else (rows, b.shape[1]), result_dtype(b.dtype, out_dtype))


def _multiply(
    values: Tensor, metadata: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, transposed: bool
) -> Tensor:
    result = _new_product(values, metadata, b, bias, out_dtype, transposed)
    b, c = along_depth(b.T, len(values)) if b.itemsize == 1 else b.T, result.T if transposed else result
    _kernel_for(*c.shape, b.itemsize, *machine_for(b))(values, metadata, b, c, bias)
    return result


sparse_product = LibraryOp(
    "sparse_matmul(Tensor values, Tensor metadata, Tensor b, Tensor? bias, ScalarType? out_dtype, bool transposed)"
    " -> Tensor",
    _multiply,
    _new_product,
    autocast=Autocast(("values", "b", "bias")),
)


@lru_cache(maxsize=1024)
def _kernel_for(m: int, n: int, element_size: int, target: Target, parallel: int) -> Callable[..., None]:
    def at_most(size: int, tile: int) -> int:
        return min(tile, max(16, power_of_two_above(size)))

    if target.serial:
        return sparse_gemm.configure(grid={M: at_most(m, 256), N: at_most(n, 256)}, loop={K: 256})
    if not target.tma:
        return sparse_gemm.configure(grid={M: at_most(m, 128), N: at_most(n, 128)}, loop={K: 64})

    def count(tile: tuple[int, int]) -> int:
        return -(-m // tile[0]) * -(-n // tile[1])

    def time(tile: tuple[int, int]) -> float:
        return -(-count(tile) // parallel) * tile[0] * tile[1] / _HOPPER_TILES[tile]

    if n <= 32:  # memory bound: many narrow tiles, with deep steps so that much is in flight
        return sparse_gemm.configure(grid={M: 64, N: at_most(n, 32)}, loop={K: 4 * _HOPPER_STEP // element_size})
    rows, columns = tile = min(_HOPPER_TILES, key=time)

    def stages(step: int) -> int:
        return _RING_BYTES // (step * (rows // 2 + columns) * element_size + step * rows // 8)

    step = _HOPPER_STEP if stages(_HOPPER_STEP) > 2 else _HOPPER_STEP // 2
    return sparse_gemm.configure(
        grid={M: rows, N: columns},
        loop={K: step},
        stages=min(stages(step), 5),
        cluster=None if count(tile) > parallel else 1,
    )
