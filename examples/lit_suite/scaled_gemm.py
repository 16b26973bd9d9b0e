"""A kernel with its own lit tests. Each RUN line prints a stage, and holds it to the comments with its prefix."""

import wavegen as wg

M, N, K = wg.dims("M N K")


@wg.kernel(grid={M: 128, N: 128}, loop={K: 64})
def scaled_gemm(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N], scale: float):
    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(a), wg.read(b), acc)

    wg.write(product * scale, c)


# The scale is applied once, after the loop.
# RUN: %wavegen show "%s" --target sm_90a --stage graph | %filecheck "%s" --check-prefix=GRAPH
# GRAPH: %[[SCALE:[0-9]+]] = argument name=scale
# GRAPH: %[[PRODUCT:[0-9]+]] = iterate
# GRAPH: yield
# GRAPH-NEXT: }
# GRAPH-NEXT: mul %[[PRODUCT]], %[[SCALE]] : f32[M, N]
# GRAPH-NOT: mul

# On Hopper, a step of 32 is two wgmma. A count alone is a lower bound, so the last line rules out more.
# RUN: %wavegen show "%s" --target sm_90a --stage asm --dtype f16 --loop K=32 | %filecheck "%s" --check-prefix=PTX
# PTX-COUNT-2: wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16
# PTX-NOT: wgmma.mma_async
