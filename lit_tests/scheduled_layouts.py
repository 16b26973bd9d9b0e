# RUN: %python %s | %filecheck %s
"""Layouts, and the trips through shared memory where they disagree."""

import torch
from cases import AVX512, CPU, K, M, N, attention, gemm, meta, show, step

import wavegen as wg

show("the accumulator of wgmma", gemm().scheduled)
# CHECK-LABEL: [the accumulator of wgmma]
# CHECK: mma_start {{.*}} plan=wgmma.m64n256k16(M,N,K) {{.*}} : f32[M: 8w@1 2r 8l@4, N: 32r 4l@1 2r]
# CHECK-NOT: mma_start


@wg.kernel()
def plus_transpose(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
    product = wg.mma(wg.read(a), wg.read(b), dim=K)
    wg.write(product + wg.rename(product, {M: N, N: M}), c)


square = meta(64, 64, dtype=torch.float32)
symmetric = plus_transpose.compile(meta(64, 32), meta(64, 32), square, target="sm_80").scheduled
show("two uses disagree", symmetric, only="mma_chain|rename|buffer=exchange|= add .*f32")
# CHECK-LABEL: [two uses disagree]
# CHECK-NEXT: in all: 5 lines
# CHECK: %[[PRODUCT:[0-9]+]] = mma_chain
# CHECK: %[[TRANSPOSE:[0-9]+]] = rename %[[PRODUCT]]
# CHECK: store %[[TRANSPOSE]], {{.*}} buffer=exchange0
# CHECK-NEXT: %[[MOVED:[0-9]+]] = load {{.*}} buffer=exchange0
# CHECK-NEXT: add %[[PRODUCT]], %[[MOVED]]
# CHECK-NOT: {{store|load}}

show("sm_90a: probabilities stay in registers", step(attention(pipeline=False).scheduled, "mma_start"))
# CHECK-LABEL: [sm_90a: probabilities stay in registers]
# CHECK: mma_start {{.*}} buffers=(q0, k1)
# CHECK-NOT: {{store|load|barrier}}
# CHECK: mma_start {{.*}} buffers=(_, v2)
# CHECK-NOT: {{mma_start|store|load|barrier}}

show("sm_80: probabilities stay in registers", step(attention("sm_80").scheduled, "mma_chain"))
# CHECK-LABEL: [sm_80: probabilities stay in registers]
# CHECK: mma_chain {{.*}} buffers=(q0, k1)
# CHECK-NOT: {{store|load|barrier}}
# CHECK: mma_chain {{.*}} buffers=(_, v2)
# CHECK-NOT: {{mma_chain|store|load|barrier}}


@wg.kernel(grid={M: 1})
def row_sums(x: wg.Memory[M, N], out: wg.Memory[M]):
    wg.write(wg.sum(wg.read(x), 1.0, dim=N), out)


show("a sum across waves", row_sums.configure(waves=4).compile(meta(8, 4096), meta(8), target="sm_80").scheduled)
# CHECK-LABEL: [a sum across waves]
# CHECK: %[[PARTS:[0-9]+]] = reduce %{{[0-9]+}} kind=add dim=N : f32[N: 4w@1]
# CHECK: store %[[PARTS]], {{.*}} buffer=exchange0
# CHECK-NEXT: barrier
# CHECK-NEXT: %[[ALL:[0-9]+]] = load {{.*}} buffer=exchange0 : f32[N: 4r]
# CHECK-NEXT: reduce %[[ALL]], %{{[0-9]+}} kind=add dim=N : f32
# CHECK-NOT: reduce

show("the cpu walks a window", step(gemm(CPU, torch.float32).scheduled, "fma"))
# CHECK-LABEL: [the cpu walks a window]
# CHECK-COUNT-4: fma {{.*}} : f32[M: 4r, N: 16r]
# CHECK-NOT: fma

for columns in (128, 32):
    scheduled = gemm(AVX512, torch.float32, grid={M: 64, N: columns}).scheduled
    show(f"32 registers, {columns} columns", step(scheduled, "fma"))
# CHECK-LABEL: [32 registers, 128 columns]
# CHECK-COUNT-4: fma {{.*}} : f32[M: 4r, N: 64r]
# CHECK-NOT: fma
# CHECK-LABEL: [32 registers, 32 columns]
# CHECK-COUNT-4: fma {{.*}} : f32[M: 8r, N: 32r]
# CHECK-NOT: fma
