"""torch functions over the library's kernels. Each works on CPU and CUDA tensors, with any strides."""

from wavegen.runtime.block_mask import BlockMask

from ._attention import attention
from ._attention_decode import attention_decode
from ._attention_varlen import attention_varlen
from ._dynamic_mask import prepare_dynamic_mask
from ._matmul import matmul
from ._rows import rms_norm, softmax
from ._sparse import sparse_matmul
from ._sparse_format import SparseMatrix, compress_2_4, prune_2_4
from ._topk_attention import topk_attention

__all__ = [
    "BlockMask",
    "SparseMatrix",
    "attention",
    "attention_decode",
    "attention_varlen",
    "compress_2_4",
    "matmul",
    "prepare_dynamic_mask",
    "prune_2_4",
    "rms_norm",
    "softmax",
    "sparse_matmul",
    "topk_attention",
]
