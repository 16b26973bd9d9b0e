# RUN: %python %s | %filecheck %s
"""A product along a grid dim, from the traced graph to PTX."""

import torch
from cases import K, M, N, meta, show

import wavegen as wg


@wg.kernel(grid={M: 64, N: 64, K: 64})
def split_gemm(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
    wg.atomic_add(wg.mma(wg.read(a), wg.read(b), dim=K), c)


def compiled(target, dtype, **options):
    kernel = split_gemm.configure(**options)
    return kernel.compile(meta(256, 256), meta(256, 256), meta(256, 256, dtype=dtype), target=target)


show("traced", compiled("sm_90a", torch.float32).graph)
# CHECK-LABEL: [traced]
# CHECK: %[[PRODUCT:[0-9]+]] = mma {{.*}} dim=K
# CHECK-NEXT: %[[PART:[0-9]+]] = partial %[[PRODUCT]] dim=K
# CHECK: write %[[PART]], {{.*}} tensor=c atomic=add

# A thread holds 32 results, in pairs.
show("sm_90a: f32 pairs", compiled("sm_90a", torch.float32, staged_writes=False).asm, only=r"(red|st)\.global")
# CHECK-LABEL: [sm_90a: f32 pairs]
# CHECK-NEXT: in all: 16 lines
# CHECK-COUNT-16: red.global.add.v2.f32

show("sm_90a: by TMA", compiled("sm_90a", torch.bfloat16).asm, only=r"(red|st)\.global|global.shared")
# CHECK-LABEL: [sm_90a: by TMA]
# CHECK-NEXT: in all: 1 lines
# CHECK-NEXT: cp.reduce.async.bulk.tensor.2d.global.shared::cta.add

show("sm_90a: bf16 pairs", compiled("sm_90a", torch.bfloat16, staged_writes=False).asm, only=r"(red|st)\.global")
# CHECK-LABEL: [sm_90a: bf16 pairs]
# CHECK-NEXT: in all: 16 lines
# CHECK-COUNT-16: red.global.add.noftz.bf16x2
