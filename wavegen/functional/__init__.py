"""torch functions over the library's kernels. Each works on CPU and CUDA tensors, with any strides."""

from wavegen.runtime.block_mask import BlockMask

from ._attention import attention
from ._attention_decode import attention_decode
from ._attention_varlen import attention_varlen
from ._dynamic_mask import prepare_dynamic_mask
from ._matmul import matmul
from ._rows import rms_norm, softmax
from ._topk_attention import topk_attention

__all__ = [
    "BlockMask",
    "attention",
    "attention_decode",
    "attention_varlen",
    "matmul",
    "prepare_dynamic_mask",
    "rms_norm",
    "softmax",
    "topk_attention",
]
