"""torch functions over the library's kernels. Each works on CPU and CUDA tensors, with any strides."""

from wavegen.runtime.block_mask import BlockMask

from ._attention import attention
from ._dynamic_mask import prepare_dynamic_mask
from ._matmul import matmul
from ._rows import rms_norm, softmax

__all__ = ["BlockMask", "attention", "matmul", "prepare_dynamic_mask", "rms_norm", "softmax"]
