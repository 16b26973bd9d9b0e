# RUN: %python %s | %filecheck %s
"""No bit of a random block is wasted, in any of the usual layouts.

A block takes 20 wide products at most, and fewer where a thread's blocks share words of their counters.
"""

import re

from cases import K, M, N, meta

import wavegen as wg


def count(label, compiled):
    products, shuffles = compiled.asm.count("mul.hi.u32"), len(re.findall(r"= permute ", compiled.expanded))
    print(f"{label}: {products} products, {shuffles} shuffles")


@wg.kernel(grid={M: 8, N: 512})
def along_rows(x: wg.Memory[M, N], seed: int, start: int, *, dtype):
    column = wg.index(N) if dtype else wg.index(N) + start
    wg.write(wg.read(x) * wg.random(seed, wg.index(M), column, dtype=dtype or wg.u8), x)


# A thread has 32 elements: two blocks of bytes, or eight of f32. An unknown start doubles that.
for label, dtype in (("u8", wg.u8), ("f32", wg.f32), ("u8 from any start", None)):
    count(label, along_rows.configure(waves=4).compile(meta(64, 512), 1, 1, dtype=dtype, target="sm_90a"))
# CHECK: u8: 35 products, 4 shuffles
# CHECK-NEXT: f32: 134 products, 0 shuffles
# CHECK-NEXT: u8 from any start: 68 products, 4 shuffles


@wg.kernel(grid={N: 1024})
def in_steps(out: wg.Memory[N]):
    wg.write(wg.random(1, 2 * wg.index(N)), out)


print(in_steps.compile(meta(4096), target="sm_90a").remarks, end="")
# CHECK-NEXT: philox.py:{{[0-9]+}}: random bits wasted: each element takes a whole block, since the last counter


@wg.kernel(grid={M: 64, N: 128})
def in_accumulator(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M, N], seed: int, *, counters):
    kept = wg.random(seed, *map(wg.index, counters), dtype=wg.u8) >= 26
    wg.write(wg.where(kept, wg.mma(wg.read(a), wg.read(b)), 0), out)


# A thread has 64 elements, or four blocks. Four lanes share a block along a row, and eight along a column.
for target in ("sm_90a", "sm_80"):
    for label, counters in (("plain", (M, N)), ("transposed", (N, M))):
        arguments = meta(256, 64), meta(256, 64), meta(256, 256), 1
        count(f"{target}, {label}", in_accumulator.compile(*arguments, counters=counters, target=target))
# CHECK-NEXT: sm_90a, plain: 73 products, 24 shuffles
# CHECK-NEXT: sm_90a, transposed: 67 products, 40 shuffles
# CHECK-NEXT: sm_80, plain: 68 products, 24 shuffles
# CHECK-NEXT: sm_80, transposed: 68 products, 40 shuffles
