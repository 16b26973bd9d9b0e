"""The examples' kernels with the tiles that large problems get, for tests of those tiles on small tensors."""

import examples.attention
import examples.gemm
import wavegen as wg

B, H, M, N, K = wg.dims("B H M N K")

gemm = wg.kernel(examples.gemm.gemm.__wrapped__, grid={M: 128, N: 256}, loop={K: 64})
attention = wg.kernel(examples.attention.attention.__wrapped__, grid={B: 1, H: 1, M: 128}, loop={N: 128})
