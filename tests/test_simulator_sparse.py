"""The simulator's sparse instructions, against the metadata layouts in the form that CuTe gives them."""

import itertools

import numpy as np
import pytest
import torch
from support import blank, whole_numbers
from two_of_four import random_sparse

import wavegen as wg
from wavegen.expansion import mma as expansion
from wavegen.ir import bf16, i8
from wavegen.kernels.sparse import K, M, N, sparse_gemm
from wavegen.simulator.errors import Fault
from wavegen.simulator.matrix_ops import multiply

# (size, stride) pairs, the fastest first, into a column-major matrix of 64 rows: for a warp's lanes, and for the
# columns that each lane's 32 bits describe.
LAYOUTS = {
    bf16: ([(2, 1024), (2, 0), (8, 1)], [(16, 64), (2, 8)]),
    i8: ([(2, 8), (2, 2048), (8, 1)], [(32, 64)]),
}


def offsets(modes):
    return [sum(parts) for parts in itertools.product(*([i * stride for i in range(n)] for n, stride in modes[::-1]))]


@pytest.mark.parametrize("dtype", LAYOUTS, ids=str)
def test_each_lane_describes_its_own_columns(dtype):
    depth, (lanes, bits) = 64 // dtype.bytes, map(offsets, LAYOUTS[dtype])
    values, words, dense = (x.numpy() for x in random_sparse(16, depth, torch.int8))
    metadata = np.zeros(32, np.int64)
    for (lane, start), bit in itertools.product(enumerate(lanes), range(32)):
        column, row = divmod(start + bits[bit], 64)
        metadata[lane] |= (int(words[row, column // 32]) >> column % 32 & 1) << bit
    assert np.array_equal(multiply(values, np.eye(depth), dtype, metadata.astype(np.int32)), dense)


def test_an_undefined_code_is_a_fault():
    metadata = np.full(32, 0x44444444, np.int32)
    metadata[5] = 0x44440444
    with pytest.raises(Fault, match="code 0x0 in lane 5"):
        multiply(np.ones((16, 16)), np.eye(32), bf16, metadata)


def test_metadata_in_use_may_not_be_overwritten(monkeypatch):
    def without_its_waits(builder, node, inputs):
        start = len(builder.block.nodes)
        result = expansion.expand_mma(builder, node, inputs)
        builder.block.nodes[start:] = [each for each in builder.block.nodes[start:] if each.op != "mma_wait"]
        return result

    monkeypatch.setattr("wavegen.expansion.walk.expand_mma", without_its_waits)
    kernel = wg.kernel(sparse_gemm.__wrapped__, grid={M: 64, N: 16}, loop={K: 64})
    (values, metadata, _), b = random_sparse(64, 256, torch.bfloat16), whole_numbers(16, 256, dtype=torch.bfloat16)
    with wg.simulate("sm_90a"), pytest.raises(wg.Error, match="its last run may still be reading"):
        kernel(values, metadata, b, blank(64, 16))
