# RUN: %python %s | %filecheck %s
"""An option that cannot be met is refused with its cause, and with the line that stands in the way."""

import linecache

import torch
from cases import attention, gemm, gemm_kernel, meta

import wavegen as wg


def refused(compile, *arguments, **options):
    try:
        compile(*arguments, **options)
    except wg.Error as error:
        place = error.location
        print(error.message, f"`{linecache.getline(place.file, place.line).strip()}`" if place else "(no line)")
    else:
        print("it was met")


def product(a, c, **options):
    return gemm_kernel.configure(**options).compile(a, meta(1024, 1024), c, target="sm_90a")


whole, shifted = meta(1024, 1024), meta(1024, 1032)[:, 1:1025]

refused(gemm, "sm_80", producer=True)
# CHECK: producer=True cannot be met: sm_80 has no TMA (no line)
refused(gemm_kernel.configure(producer=True).compile, shifted, shifted, whole, target="sm_90a")
# CHECK-NEXT: producer=True cannot be met: TMA cannot load a: the address or a stride of a is no multiple of 16 bytes
# CHECK-SAME: `return wg.mma(wg.read(a)
refused(gemm, dtype=torch.float32, pipeline=True)
# CHECK-NEXT: pipeline=True cannot be met: this product is not on the tensor cores: f32 operands need precision="tf32"
# CHECK-SAME: `return wg.mma(
refused(gemm, pipeline=True, waves=2)
# CHECK-NEXT: pipeline=True cannot be met: wgmma needs a multiple of 4 waves, not 2 `return wg.mma(
refused(gemm, pipeline=True, stages=1)
# CHECK-NEXT: pipeline=True cannot be met: with one stage, a step's MMAs must end before the next step's loads start
refused(gemm, turns=True)
# CHECK-NEXT: turns=True cannot be met: no loop has elementwise work that can run under its MMAs `return wg.mma(
refused(attention, turns=True, waves=4)
# CHECK-NEXT: turns=True cannot be met: 4 waves are a single warpgroup
refused(attention, turns=True, pipeline=False)
# CHECK-NEXT: turns=True cannot be met: it needs pipeline, which is False
refused(gemm, cluster=2, producer=False)
# CHECK-NEXT: cluster=2 cannot be met: it needs producer, which is False
refused(attention, causal=True, cluster=2)
# CHECK-NEXT: cluster=2 cannot be met: neighbouring tiles may take different steps of this loop `@wg.iterate(N
refused(product, whole, shifted, staged_writes=True)
# CHECK-NEXT: staged_writes=True cannot be met: TMA cannot store c: the address or a stride of c is no multiple of 16
# CHECK-SAME: `wg.write(
refused(gemm, ranges=True)
# CHECK-NEXT: ranges=True cannot be met: no loop has a `where`
refused(attention, causal=True, skip=True)
# CHECK-NEXT: skip=True cannot be met: no term of this `where` can be tested for a whole tile ahead of its step
refused(attention, causal=True, balance=True, ranges=False)
# CHECK-NEXT: balance=True cannot be met: it needs ranges, which is False
refused(gemm, interior=True)
# CHECK-NEXT: interior=True cannot be met: the kernel has no mask of 8 or more elements a thread that only some tiles
refused(gemm, lane_sums=True)
# CHECK-NEXT: lane_sums=True cannot be met: no loop has a reduction
