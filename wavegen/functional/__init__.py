"""torch functions over the library's kernels. Each works on CPU and CUDA tensors, with any strides."""

from wavegen.runtime.block_mask import BlockMask

from ._attention import attention
from ._dynamic_mask import prepare_dynamic_mask
from ._matmul import matmul
from ._rows import rms_norm, softmax
from ._sparse import sparse_matmul
from ._sparse_format import SparseMatrix, compress_2_4, prune_2_4

__all__ = ["BlockMask", "attention", "matmul", "prepare_dynamic_mask", "rms_norm", "softmax"]
__all__ += ["SparseMatrix", "compress_2_4", "prune_2_4", "sparse_matmul"]
