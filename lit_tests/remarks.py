# RUN: %python %s | %filecheck %s
# RUN: %wavegen show "%S/../examples/gemm.py" -t sm_90a --dtype f32 --transpose b -s remarks --source \
# RUN:   | %filecheck --check-prefix=SHOW %s
"""Each missed fast path is one remark, with the line that causes it. A kernel that misses none has none."""

import linecache
import re

import torch
from cases import CPU, K, M, N, attention, gemm, meta

import wavegen as wg

B, T = wg.dims("B T")

# SHOW: {{^}}gemm.py:{{[0-9]+}}: no tensor cores: the product runs as FMAs: f32 operands need precision="tf32"
# SHOW-NEXT: {{^}}    return wg.mma(
# SHOW-NOT: gemm.py


def remarks(label, compiled):
    """With the source in place of the line's number, where that is in this file."""

    def quoted(place):
        return f"`{linecache.getline(__file__, int(place[1])).strip()}`:"

    text = re.sub(r"^remarks\.py:(\d+):", quoted, compiled.remarks, flags=re.MULTILINE)
    print(f"[{label}] {len(text.splitlines())} remarks\n{text}")


remarks("gemm", gemm())
remarks("attention", attention(causal=True))
remarks("cpu", gemm(CPU, dtype=torch.float32))
# CHECK: [gemm] 0 remarks
# CHECK: [attention] 0 remarks
# CHECK: [cpu] 0 remarks


@wg.kernel(grid={M: 8, N: 512})
def shift(x: wg.Memory[M, N], out: wg.Memory[M, N], offset: int, *, position=lambda n, offset: n):
    values = wg.read(x, at={N: position(wg.index(N), offset)})
    wg.write(values, out)


def shifted(x, **constants):
    return shift.compile(x, meta(64, 1024), 3, target="sm_90a", **constants)


remarks("aligned", shifted(meta(64, 1024)))
# CHECK: [aligned] 0 remarks
remarks("odd address", shifted(meta(64, 1032)[:, 1:1025]))
# CHECK: [odd address] 2 remarks
# CHECK-NEXT: `values = wg.read(x, {{.*}}`: narrow access: x is read 2 bytes at a time
# CHECK-SAME: since the address or a stride of x is no multiple of 16 bytes
# CHECK-NEXT: `wg.write(values, out)`: narrow access: out is written 2 bytes at a time
# CHECK-SAME: since it shares its layout with a narrow access to x
remarks("strided", shifted(meta(64, 3072)[:, ::3]))
# CHECK: [strided] 1 remarks
# CHECK-NEXT: `values = wg.read(x, {{.*}}`: narrow access: x is read 2 bytes at a time, since no axis of x has stride 1
remarks("any offset", shifted(meta(64, 1024), position=lambda n, offset: n + offset))
# CHECK: [any offset] 2 remarks
# CHECK-NEXT: since its position along N is not known to start and end at multiples of 16 bytes
remarks("permuted", shifted(meta(64, 1024), position=lambda n, offset: n ^ offset))
# CHECK: [permuted] 1 remarks
# CHECK-NEXT: since its positions do not count up by 1 along N, the axis with stride 1
remarks("pairs", gemm(staged_writes=False))
# CHECK: [pairs] 1 remarks
# CHECK-NEXT: narrow access: c is written 4 bytes at a time
# CHECK-SAME: since in the layout that the value needs, a thread holds only 2 neighbours along N


@wg.kernel(grid={M: 8, N: 512})
def difference(x: wg.Memory[M, N], out: wg.Memory[M, N]):
    wg.write(wg.read(x) - wg.read(x, at={N: wg.index(N) - 1}), out)


remarks("neighbours", difference.compile(meta(64, 1024), meta(64, 1024), target="sm_90a"))
# CHECK: [neighbours] 3 remarks
# CHECK-NEXT: x is read 2 bytes at a time, since it shares its layout with another narrow access to x


@wg.kernel(grid={M: 128, N: 128}, loop={K: 64})
def int8_weights(x: wg.Memory[M, K], w: wg.Memory[N, K], out: wg.Memory[M, N]):
    @wg.iterate(K, init=0.0)
    def total(acc):
        return wg.mma(wg.read(x), wg.read(w).to(x.dtype), acc)

    wg.write(total, out)


for k in (208, 200):
    x, w = meta(256, k), meta(256, k, dtype=torch.int8)
    remarks(f"rows of {k}", int8_weights.compile(x, w, meta(256, 256), target="sm_90a"))
# CHECK: [rows of 208] 0 remarks
# CHECK: [rows of 200] 1 remarks
# CHECK-NEXT: narrow access: w is read 2 bytes at a time, since in the layout that the value needs
# CHECK-SAME: and the address or a stride of w is no multiple of 16 bytes


@wg.kernel(grid={M: 128}, loop={N: 128})
def k_means(points: wg.Memory[M, K], centres: wg.Memory[N, K], norms: wg.Memory[N], sums: wg.Memory[B, K]):
    tile = wg.read(points)

    @wg.iterate(N, init=(torch.inf, 0))
    def best(least, label):
        distance = wg.read(norms) - 2 * wg.mma(tile, wg.read(centres))
        low = wg.min(distance, dim=N)
        first = wg.min(wg.where(distance == low, wg.index(N), 2**30), dim=N)
        return wg.minimum(least, low), wg.where(low < least, first, label)

    wg.atomic_add(tile, sums, at={B: best[1]})


arguments = meta(4096, 128), meta(4096, 128), meta(4096, dtype=torch.float32), meta(4096, 128, dtype=torch.float32)
remarks("long steps", k_means.compile(*arguments, target="sm_90a"))
# CHECK: [long steps] 1 remarks
# CHECK-NEXT: `distance = {{.*}}`: product not overlapped: each step along N waits for it
# CHECK-SAME: since a second step in flight would spill registers
remarks("short steps", k_means.configure(loop={N: 64}, pipeline=True).compile(*arguments, target="sm_90a"))
# CHECK: [short steps] 0 remarks


@wg.kernel(grid={M: 128}, loop={N: 128, K: 64})
def best_score(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M]):
    @wg.iterate(N, init=0.0)
    def best(so_far):
        @wg.iterate(K, init=0.0)
        def scores(acc):
            return wg.mma(wg.read(a), wg.read(b), acc)

        return wg.max(wg.abs(scores), so_far, dim=N)

    wg.write(best, out)


remarks("nested", best_score.compile(meta(512, 512), meta(512, 512), meta(512), target="sm_90a"))
# CHECK: [nested] 1 remarks
# CHECK-NEXT: `return wg.mma({{.*}}`: product not overlapped: each step along N waits for it
# CHECK-SAME: since it holds a loop along K
remarks("few stages", k_means.configure(loop={N: 64}, stages=1).compile(*arguments, target="sm_90a"))
# CHECK: [few stages]
# CHECK: product not overlapped: each step along N waits for it, since there is only 1 stage


@wg.kernel(grid={M: 512}, loop={T: 1})
def running_sum(x: wg.Memory[T, M], out: wg.Memory[T, M]):
    @wg.iterate(T, init=0.0)
    def _(total):
        total += wg.read(x)
        wg.write(total, out)
        return total


x, out = meta(64, 1024, dtype=torch.float32), meta(64, 1024, dtype=torch.float32)
remarks("read ahead", running_sum.compile(x, out, target="sm_90a"))
# CHECK: [read ahead] 0 remarks
remarks("one stage", running_sum.configure(stages=1).compile(x, out, target="sm_90a"))
# CHECK: [one stage] 1 remarks
# CHECK-NEXT: `total += wg.read(x)`: load not overlapped: each step along T waits for x, since stages is 1
x = torch.empty(64, 1024)
remarks("in place", running_sum.compile(x, x, target="sm_90a"))
# CHECK: [in place] 1 remarks
# CHECK-NEXT: load not overlapped: each step along T waits for x, since the kernel also writes it


@wg.kernel(grid={M: 128}, loop={T: 1})
def follow(links: wg.Memory[N], out: wg.Memory[M], steps: wg.Size[T]):
    @wg.iterate(T, init=wg.index(M))
    def end(place):
        return wg.read(links, at={N: place})

    wg.write(end, out)


links = meta(1024, dtype=torch.int64)
remarks("chain", follow.compile(links, meta(1024, dtype=torch.int64), 5, target="sm_90a"))
# CHECK: [chain] 2 remarks
# CHECK-NEXT: narrow access: links is read 8 bytes at a time
# CHECK-NEXT: `return wg.read(links, at={N: place})`: load not overlapped: each step along T waits for links
# CHECK-SAME: since its position depends on what the loop carries


@wg.kernel(grid={M: 64, N: 64})
def batched(a: wg.Memory[B, M, K], b: wg.Memory[B, N, K], c: wg.Memory[B, M, N]):
    wg.write(wg.mma(wg.read(a), wg.read(b), dim=K), c)


def product(kernel, dtype=torch.bfloat16):
    a = meta(2, 256, 64, dtype=dtype)
    return kernel.compile(a, a, meta(2, 256, 256, dtype=torch.float32), target="sm_90a")


remarks("whole batch", product(batched))
# CHECK: [whole batch] 1 remarks
# CHECK-NEXT: `wg.write(wg.mma({{.*}}`: no tensor cores: the product runs as FMAs
# CHECK-SAME: the result has 3 dims; make B a grid or loop dim with a tile of 1
remarks("i32", product(batched.configure(grid={B: 1}), torch.int32))
# CHECK: [i32] 2 remarks
# CHECK-NEXT: narrow access: c is written 4 bytes at a time, {{.*}} a thread holds no neighbours along N
# CHECK-NEXT: no tensor cores: the product runs as FMAs: sm_90a has no matrix instruction for i32
remarks("two waves", product(batched.configure(grid={B: 1}, waves=2)))
# CHECK: [two waves] 1 remarks
# CHECK-NEXT: no wgmma: the product runs on mma.sync: wgmma needs a multiple of 4 waves, not 2
remarks("short tiles", product(batched.configure(grid={B: 1, M: 32, N: 32})))
# CHECK: [short tiles] 1 remarks
# CHECK-NEXT: no wgmma: the product runs on mma.sync: wgmma needs a multiple of 64 rows, and the tile of M is 32

remarks("spill", product(batched.configure(grid={B: 1, M: 256, N: 256}, waves=8)))
# CHECK: [spill] 1 remarks
# CHECK-NEXT: `wg.write(wg.mma({{.*}}`: spill: a thread needs about 272 registers and has 240
# CHECK-SAME: this tile of M=256 x N=256 takes 256, since M is configured and N is configured


@wg.kernel(grid={M: None})
def shares(x: wg.Memory[M, N], out: wg.Memory[M, N]):
    wg.write(wg.softmax(wg.read(x), dim=N), out)


remarks("held by a cluster", shares.compile(*[meta(1, 1 << 19, dtype=torch.float32)] * 2, target="sm_90a"))
# CHECK: [held by a cluster] 1 remarks
# CHECK-NEXT: spill: {{.*}} this tile of N=65536 takes {{[0-9]+}}, since N is held whole


@wg.kernel(grid={M: 16, N: 64}, loop={K: 64})
def scaled(x: wg.Memory[M, K], words: wg.Memory[N, K / 8], scales: wg.Memory[N, K / 64], out: wg.Memory[M, N]):
    @wg.iterate(K, init=0.0)
    def total(acc):
        parts = wg.mma(wg.read(x), wg.unpack(wg.read(words), wg.i4).to(wg.i8), dim=K % 64)
        return wg.sum(parts * wg.read(scales), acc, dim=K / 64)

    wg.write(total, out)


operands = meta(16, 4096, dtype=torch.int8), meta(64, 512, dtype=torch.int32), meta(64, 64, dtype=torch.float32)
remarks("a column of scales", scaled.compile(*operands, meta(16, 64, dtype=torch.float32), target="sm_90a"))
# CHECK: [a column of scales]
# CHECK-NEXT: scales is read 4 bytes at a time, since a step takes one position along K/64, the axis with stride 1
