# RUN: %python %s | %filecheck %s
"""What IREE makes of it: PTX, and AMD's assembly."""

import torch
from cases import K, M, N, attention, gemm, show

show("sm_90a: gemm", gemm().asm, only=r"\.target|\.reqncta|mma_async")
# CHECK-LABEL: [sm_90a: gemm]
# CHECK-NEXT: in all: 6 lines
# CHECK: .target sm_90a
# CHECK: .reqnctapercluster 2, 1, 1
# CHECK-COUNT-4: wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16
# CHECK-NOT: wgmma.mma_async

show("sm_90a: the producer gives its registers up", gemm().asm, only="maxnreg")
# CHECK-LABEL: [sm_90a: the producer gives its registers up]
# CHECK-NEXT: in all: 3 lines
# CHECK: .maxnreg 168
# CHECK: setmaxnreg.dec.sync.aligned.u32 24;
# CHECK: setmaxnreg.inc.sync.aligned.u32 240;
# CHECK-NOT: setmaxnreg

# Two loads a step, one of them for both workgroups, and a store for each of four panels.
show("sm_90a: all memory goes through TMA", gemm().asm, only=r"(ld|st)\.global|bulk.tensor")
# CHECK-LABEL: [sm_90a: all memory goes through TMA]
# CHECK-NEXT: in all: 6 lines
# CHECK: cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [
# CHECK: cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [
# CHECK-COUNT-4: cp.async.bulk.tensor.2d.global.shared::cta
# CHECK-NOT: {{(ld|st)\.global|bulk.tensor}}

show("sm_90a: without producer or staged writes", gemm(producer=False, staged_writes=False).asm)
# CHECK-LABEL: [sm_90a: without producer or staged writes]
# CHECK-NOT: {{setmaxnreg|bulk|mbarrier|cluster|stmatrix}}
# CHECK-COUNT-4: wgmma.mma_async
# CHECK-NOT: {{setmaxnreg|bulk|mbarrier|cluster|stmatrix|wgmma.mma_async}}

# The pipelined loop holds a step, and so do its prologue and epilogue together.
show("sm_90a: attention's MMAs", attention().asm)
# CHECK-LABEL: [sm_90a: attention's MMAs]
# CHECK-COUNT-24: wgmma.mma_async
# CHECK-NOT: wgmma.mma_async

# One for each of a thread's 64 scores and 2 rows, twice.
show("sm_90a: attention's exponentials", attention().asm)
# CHECK-LABEL: [sm_90a: attention's exponentials]
# CHECK-COUNT-132: ex2.approx.ftz.f32
# CHECK-NOT: ex2.

# Each of four waves has 32 by 32 of the result.
ampere = gemm("sm_80", grid={M: 64, N: 64}, loop={K: 32}, waves=4, stages=3).asm
show("sm_80: mma.sync", ampere)
# CHECK-LABEL: [sm_80: mma.sync]
# CHECK: .target sm_80
# CHECK-COUNT-16: mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
# CHECK-NOT: mma.sync

show("sm_80: ldmatrix", ampere)
# CHECK-LABEL: [sm_80: ldmatrix]
# CHECK-NOT: ld.shared
# CHECK-COUNT-8: ldmatrix.sync.aligned.m8n8.x4.shared.b16
# CHECK-NOT: {{ldmatrix|ld.shared}}

# Four copies a stage: two stages before the loop, and one in it.
show("sm_80: cp.async", ampere)
# CHECK-LABEL: [sm_80: cp.async]
# CHECK-NOT: ld.global
# CHECK-COUNT-12: cp.async.cg.shared.global
# CHECK-NOT: {{cp.async.cg|ld.global}}

show("gfx942: 32x32x8", gemm("gfx942", grid={M: 64, N: 32}, loop={K: 32}, waves=1).asm, only="v_mfma")
# CHECK-LABEL: [gfx942: 32x32x8]
# CHECK-NEXT: in all: 8 lines
# CHECK-COUNT-8: v_mfma_f32_32x32x8_bf16
# CHECK-NOT: v_mfma

show("gfx942: 16x16x16", gemm("gfx942", torch.float16, grid={M: 48, N: 16}, loop={K: 32}, waves=1).asm, only="v_mfma")
# CHECK-LABEL: [gfx942: 16x16x16]
# CHECK-NEXT: in all: 6 lines
# CHECK-COUNT-6: v_mfma_f32_16x16x16_f16
# CHECK-NOT: v_mfma
