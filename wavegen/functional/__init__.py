"""torch functions over the library's kernels. Each works on CPU and CUDA tensors, with any strides."""

from wavegen.runtime.block_mask import BlockMask

from ._attention import attention
from ._matmul import matmul
from ._rows import rms_norm, softmax

__all__ = ["BlockMask", "attention", "matmul", "rms_norm", "softmax"]
