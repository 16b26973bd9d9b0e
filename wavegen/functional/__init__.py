"""torch functions over the library's kernels. Each works on CPU and CUDA tensors, with any strides."""

from wavegen.runtime.block_mask import BlockMask

from ._attention.decode import attention_decode
from ._attention.dense import attention
from ._attention.sdpa import scaled_dot_product_attention
from ._attention.varlen import attention_varlen
from ._matmul.dense import matmul
from ._matmul.sparse import sparse_matmul
from ._rows import rms_norm, softmax
from ._sparse_format import SparseMatrix, compress_2_4, prune_2_4
from ._topk.attention import topk_attention
from ._topk.dynamic_mask import prepare_dynamic_mask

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
    "scaled_dot_product_attention",
    "softmax",
    "sparse_matmul",
    "topk_attention",
]
