# RUN: %python %s | %filecheck %s
"""The MLIR that IREE is given."""

import torch
from cases import CPU, K, M, N, attention, gemm, show, step, tiled_max

hopper = attention()
outline = "scf.for|mma_async|vector.(fma|reduction)|aligned 0|mulf.*<32x"
show("the vector dialect", step(hopper.mlir, "wgmma.mma_async"), only=outline)
# CHECK-LABEL: [the vector dialect]
# CHECK-NEXT: in all: 19 lines
# CHECK: scf.for {{.*}} iter_args
# CHECK-COUNT-12: llvm.inline_asm {{.*}}wgmma.mma_async
# CHECK-COUNT-2: vector.fma {{.*}} : vector<64xf32>
# CHECK-COUNT-2: vector.reduction <add>, {{.*}} into f32
# CHECK: wgmma.wait_group.sync.aligned 0
# CHECK: arith.mulf {{.*}} : vector<32xf32>
# CHECK-NOT: arith.mulf

# A thread has two rows, and four lanes share each: two butterflies for each row's max.
show("shuffles of a step", step(hopper.mlir, "wgmma.mma_async"))
# CHECK-LABEL: [shuffles of a step]
# CHECK-COUNT-4: gpu.shuffle xor
# CHECK-NOT: gpu.shuffle

show("twice as many without lane sums", step(attention(lane_sums=False).mlir, "wgmma.mma_async"))
# CHECK-LABEL: [twice as many without lane sums]
# CHECK-COUNT-8: gpu.shuffle xor
# CHECK-NOT: gpu.shuffle

show("shuffles of a narrow max", tiled_max(16, 16).mlir)
# CHECK-LABEL: [shuffles of a narrow max]
# CHECK-COUNT-4: gpu.shuffle xor
# CHECK-NOT: gpu.shuffle xor

show("shuffles of a wide max", tiled_max(16, 256).mlir)
# CHECK-LABEL: [shuffles of a wide max]
# CHECK-COUNT-4: gpu.shuffle xor
# CHECK-NOT: gpu.shuffle xor

show("python lines", tiled_max(16, 16).mlir_with_locations)
# CHECK-LABEL: [python lines]
# CHECK: mma.sync{{.*}} loc("{{.*}}cases.py":[[LINE:[0-9]+]]:0)
# CHECK: gpu.shuffle xor {{.*}} loc("{{.*}}cases.py":[[LINE]]:0)
# CHECK: st.global{{.*}} loc("{{.*}}cases.py":{{[0-9]+}}:0)

show("no lines unless asked", tiled_max(16, 16).mlir)
# CHECK-LABEL: [no lines unless asked]
# CHECK-NOT: loc(

# A window of 4 rows by 2 vectors, and 4 steps along K, however large the tile.
show("cpu: a small tile", gemm(CPU, torch.float32, grid={M: 32, N: 64}, loop={K: 32}).mlir, only="vector.fma")
# CHECK-LABEL: [cpu: a small tile]
# CHECK-NEXT: in all: 32 lines
# CHECK-COUNT-32: vector.fma {{.*}} : vector<8xf32>
# CHECK-NOT: vector.fma

show(
    "cpu: a large tile",
    gemm(CPU, torch.float32, grid={M: 256, N: 256}, loop={K: 256}).mlir,
    only="memref.alloc|vector.fma",
)
# CHECK-LABEL: [cpu: a large tile]
# CHECK-NEXT: in all: 33 lines
# CHECK: memref.alloc() {{.*}}#iree_codegen.workgroup_local>
# CHECK-COUNT-32: vector.fma {{.*}} : vector<8xf32>
# CHECK-NOT: vector.fma

# Two vectors of a, and a square of b. Each has a prefetch; those and c's two each have one comparison for their edge.
packing = gemm(CPU, torch.float32, grid={M: 256, N: 256}, loop={K: 256}).mlir
show("cpu: prefetches", packing, only="prefetch")
# CHECK-LABEL: [cpu: prefetches]
# CHECK-NEXT: in all: 10 lines

show("cpu: edges", packing, only="cmpi .*vector<")
# CHECK-LABEL: [cpu: edges]
# CHECK-NEXT: in all: 12 lines

show("gfx942: 32x32x8", gemm("gfx942", grid={M: 64, N: 32}, loop={K: 32}, waves=1).mlir, only="subgroup_size =|mfma")
# CHECK-LABEL: [gfx942: 32x32x8]
# CHECK-NEXT: in all: 9 lines
# CHECK: subgroup_size = 64
# CHECK-COUNT-8: amdgpu.mfma 32x32x8 {{.*}} : vector<4xbf16>, vector<4xbf16>, vector<16xf32>
# CHECK-NOT: amdgpu.mfma

show("gfx942: 16x16x16", gemm("gfx942", torch.float16, grid={M: 48, N: 16}, loop={K: 32}, waves=1).mlir, only="mfma")
# CHECK-LABEL: [gfx942: 16x16x16]
# CHECK-NEXT: in all: 6 lines
# CHECK-COUNT-6: amdgpu.mfma 16x16x16 {{.*}} : vector<4xf16>, vector<4xf16>, vector<4xf32>
# CHECK-NOT: amdgpu.mfma
