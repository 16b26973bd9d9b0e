# RUN: %python %s | %filecheck %s
"""Groups are a matter of layout: within a thread or a wave, nothing goes through shared memory."""

import torch
from cases import K, M, N, meta, show, step

import wavegen as wg
from examples.block_fp8 import block_fp8, quantise

FP8, F32 = torch.float8_e4m3fn, torch.float32
MOVES = r"shfl.sync.bfly|(ld|st)\.shared|\bbar\."


@wg.kernel(grid={M: 1, K: 1024})
def centre(x: wg.Memory[M, K], out: wg.Memory[M, K], *, length: int):
    values = wg.read(x)
    wg.write(values - wg.max(values, dim=K % length), out)


def centred(length):
    """Four waves, in which each thread holds eight neighbours."""
    return centre.configure(waves=4).compile(meta(8, 4096), meta(8, 4096), length=length, target="sm_90a")


show("within a thread", centred(8).asm, only=MOVES)
# CHECK-LABEL: [within a thread]
# CHECK-NEXT: in all: 0 lines

show("within four lanes", centred(32).asm, only=MOVES)
# CHECK-LABEL: [within four lanes]
# CHECK-NEXT: in all: 2 lines
# CHECK-COUNT-2: shfl.sync.bfly

show("the layouts", centred(32).scheduled, only=r"= (split|reduce|repeat)")
# CHECK-LABEL: [the layouts]
# CHECK-NEXT: in all: 3 lines
# CHECK-NEXT: split {{.*}} : f32[K%32: 4l@1 8r, K/32: 4w@1 8l@4]
# CHECK-NEXT: reduce {{.*}} dim=K%32 : f32[K/32: 4w@1 8l@4]
# CHECK-NEXT: repeat {{.*}} : f32[K: 4w@1 32l@1 8r]

show("within a wave", centred(256).asm, only=MOVES)
# CHECK-LABEL: [within a wave]
# CHECK-NEXT: in all: 5 lines
# CHECK-COUNT-5: shfl.sync.bfly

show("across two waves", centred(512).scheduled, only=r"\b(store|load|barrier)\b")
# CHECK-LABEL: [across two waves]
# CHECK-NEXT: in all: 3 lines
# CHECK-NEXT: store
# CHECK-NEXT: barrier
# CHECK-NEXT: load


@wg.kernel(grid={M: 64, N: 128})
def block_peaks(a: wg.Memory[M, K], b: wg.Memory[N, K], peaks: wg.Memory[M, N / 32]):
    wg.write(wg.max(wg.mma(wg.read(a), wg.read(b)), dim=N % 32), peaks)


# A thread holds parts of two rows in each of four groups, and four lanes share each part.
peaks = block_peaks.compile(meta(64, 64), meta(128, 64), meta(64, 4, dtype=F32), target="sm_90a")
show("of a product", peaks.asm, only=r"shfl.sync.bfly|(ld|st)\.shared")
# CHECK-LABEL: [of a product]
# CHECK-NEXT: in all: 16 lines
# CHECK-COUNT-16: shfl.sync.bfly


@wg.kernel(grid={M: 16, N: 16})
def whole_parts(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M, N]):
    wg.write(wg.max(wg.mma(wg.read(a), wg.read(b), dim=K % 32), dim=K / 32), out)


show("of a whole dim", whole_parts.compile(meta(64, 64), meta(64, 64), meta(64, 64), target="sm_90a").remarks)
# CHECK-LABEL: [of a whole dim]
# CHECK: it keeps the groups of K apart, and K is held whole; loop over K

values, scales = meta(4096, 4096, dtype=FP8), meta(32, 4096, dtype=F32).T

# A thread has eight elements of each of four groups, and 16 lanes share a group.
show("quantising", quantise.compile(meta(4096, 4096), values, scales, target="sm_90a").asm, only=MOVES + "|ld.global")
# CHECK-LABEL: [quantising]
# CHECK-NEXT: in all: 20 lines
# CHECK-COUNT-4: ld.global.nc.v4.b32
# CHECK-COUNT-16: shfl.sync.bfly

# Two steps at a time. Each scales the last one's product under its own, by one multiplication and one addition.
product = block_fp8.compile(values, values, scales, meta(32, 32, dtype=F32), meta(4096, 4096), target="sm_90a")
show("block-scaled", step(product.scheduled, "mma_start"), only=r"= (mma_\w+|mul|add|repeat|split|reduce) .*f32")
# CHECK-LABEL: [block-scaled]
# CHECK-NEXT: in all: 10 lines
# CHECK-NEXT: mma_start {{.*}} plan=wgmma.m64n128k32(M,N,K)
# CHECK-NEXT: mul {{.*}} : f32[M: 8w@1 2r 8l@4]
# CHECK-NEXT: mul {{.*}} N: 16r
# CHECK-NEXT: add
# CHECK-NEXT: mma_start
# CHECK-NEXT: mul {{.*}} : f32[M: 8w@1 2r 8l@4]
# CHECK-NEXT: mma_wait {{.*}} pending=1
# CHECK-NEXT: mul {{.*}} N: 16r
# CHECK-NEXT: add
# CHECK-NEXT: mma_wait {{.*}} pending=0
