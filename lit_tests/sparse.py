# RUN: %python %s | %filecheck %s
"""2:4 and 8-bit products at each stage."""

from cases import K, M, N, gemm, meta, show, step, torch

from wavegen.kernels import sparse_gemm


def sparse(target="sm_90a", dtype=torch.bfloat16, **options):
    values, metadata = meta(1024, 512, dtype=dtype), meta(32, 1024, dtype=torch.int32).T
    kernel = sparse_gemm.configure(**options)
    return kernel.compile(values, metadata, meta(1024, 1024, dtype=dtype), meta(1024, 1024), target=target)


hopper = sparse(stages=3)
show("an ordinary mma of a decompressed matrix", hopper.graph)
# CHECK-LABEL: [an ordinary mma of a decompressed matrix]
# CHECK: %[[VALUES:[0-9]+]] = read {{.*}} tensor=values : bf16[K/2, M]
# CHECK: %[[WORDS:[0-9]+]] = read {{.*}} tensor=metadata : i32[K/32, M]
# CHECK: %[[A:[0-9]+]] = decompress %[[VALUES]], %[[WORDS]] dim=K : bf16[K, M]
# CHECK: mma %[[A]],

show("the metadata shares the ring and the multicast of the values", step(hopper.scheduled, "fill"))
# CHECK-LABEL: [the metadata shares the ring and the multicast of the values]
# CHECK: fill {{.*}} ring=ring0 buffer=values{{.*}} shared_by=2
# CHECK-NEXT: fill {{.*}} ring=ring0 buffer=metadata{{.*}} shared_by=2
# CHECK-NEXT: fill {{.*}} ring=ring0 buffer=b{{.*}} shared_by=1

# Each group's metadata is loaded while only the other group runs, and nothing waits for both.
show("a step is two groups", step(hopper.expanded, "mma_commit"))
# CHECK-LABEL: [a step is two groups]
# CHECK: load {{.*}} buffer=metadata
# CHECK: mma_fence
# CHECK-COUNT-2: atom=wgmma.sp
# CHECK-NEXT: mma_commit
# CHECK-NEXT: mma_wait pending=1
# CHECK: load {{.*}} buffer=metadata
# CHECK: mma_fence
# CHECK-COUNT-6: atom=wgmma.sp
# CHECK-NEXT: mma_commit
# CHECK-NEXT: mma_wait pending=1
# CHECK-NOT: pending=0

show("sm_90a: bf16", hopper.asm)
# CHECK-LABEL: [sm_90a: bf16]
# CHECK-COUNT-8: wgmma.mma_async.sp.sync.aligned.m64n128k32.f32.bf16.bf16
# CHECK-NOT: {{wgmma.mma_async|ld.global}}

show("sm_90a: int8", sparse(dtype=torch.int8).asm)
# CHECK-LABEL: [sm_90a: int8]
# CHECK-COUNT-4: wgmma.mma_async.sp.sync.aligned.m64n128k64.s32.s8.s8
# CHECK-NOT: wgmma.mma_async

show("sm_90a: dense fp8", gemm(dtype=torch.float8_e4m3fn, loop={K: 128}).asm)
# CHECK-LABEL: [sm_90a: dense fp8]
# CHECK-COUNT-4: wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3
# CHECK-NOT: wgmma.mma_async

one_wave = {"grid": {M: 32, N: 16}, "loop": {K: 64}, "waves": 1}
show("sm_80: int8", sparse("sm_80", torch.int8, **one_wave).asm)
# CHECK-LABEL: [sm_80: int8]
# CHECK-COUNT-4: mma.sp.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32
# CHECK-NOT: mma.s

show("sm_80: fp8 goes through f16", sparse("sm_80", torch.float8_e4m3fn, **one_wave).asm)
# CHECK-LABEL: [sm_80: fp8 goes through f16]
# CHECK-COUNT-8: mma.sp.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32
# CHECK-NOT: mma.s
