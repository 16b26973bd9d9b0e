# RUN: %python %s | %filecheck %s
"""Rows that come in runs, as those of a paged tensor do, and rows that a loop's bounds make invalid."""

import torch
from cases import K, M, N, meta, show

import wavegen as wg

Page, Slot, Entry = wg.dims("Page Slot Entry")


@wg.kernel(grid={M: 64}, loop={K: 128})
def paged_product(
    a: wg.Memory[M, K], b: wg.Memory[Page, Slot, N], table: wg.Memory[Entry], c: wg.Memory[M, N], *, page: int
):
    @wg.iterate(K, init=0.0)
    def product(acc):
        at = {Page: wg.read(table, at={Entry: wg.index(K) // page}), Slot: wg.index(K) % page}
        return wg.mma(wg.read(a), wg.read(b, at=at), acc)

    wg.write(product, c)


def paged(page, **options):
    tensors = meta(64, 512), meta(9, page, 128), meta(9, dtype=torch.int32), meta(64, 128)
    return paged_product.configure(**options).compile(*tensors, page=page, target="sm_90a")


LOADS = r"(fill|copy|read) .*access=(b|table)\[|clear"

show("pages of 64", paged(64).scheduled, only=LOADS)
# CHECK-LABEL: [pages of 64]
# CHECK-NEXT: in all: 5 lines
# CHECK-NEXT: %[[FIRST:[0-9]+]] = read {{.*}} access=table[at?] : i32
# CHECK-NEXT: %[[SECOND:[0-9]+]] = read {{.*}} access=table[at?] : i32
# CHECK-NEXT: fill %[[STAGE:[0-9]+]], %[[FIRST]], {{.*}} access=b[at?,at+K?,N] row=0 rows=64
# CHECK-NEXT: fill %[[STAGE]], %[[SECOND]], {{.*}} access=b[at?,at+K?,N] row=64 rows=64
# CHECK-NEXT: clear %[[STAGE]]

# Four runs in each of two panels.
show("a box for each run and panel", paged(32).asm, only=r"cp.async.bulk.tensor.3d|cp.async.cg")
# CHECK-LABEL: [a box for each run and panel]
# CHECK-NEXT: in all: 8 lines
# CHECK-COUNT-8: cp.async.bulk.tensor.3d

show("a page of several tiles", paged(256).scheduled, only=LOADS)
# CHECK-LABEL: [a page of several tiles]
# CHECK-NEXT: in all: 3 lines
# CHECK-NEXT: read
# CHECK-NEXT: fill {{.*}} access=b[at?,at+K?,N] shared_by=1
# CHECK-NEXT: clear

show("small boxes", paged(16).scheduled, only=r"(fill|copy) .*access=b\[")
# CHECK-LABEL: [small boxes]
# CHECK-NEXT: in all: 4 lines
# CHECK-COUNT-4: copy

show("small boxes beside 8 waves", paged(16, waves=8).scheduled, only=r"(fill|copy) .*access=b\[")
# CHECK-LABEL: [small boxes beside 8 waves]
# CHECK-NEXT: in all: 8 lines
# CHECK-COUNT-8: fill {{.*}} rows=16

show("small boxes on demand", paged(16, producer=True).scheduled, only=r"(fill|copy) .*access=b\[")
# CHECK-LABEL: [small boxes on demand]
# CHECK-NEXT: in all: 8 lines
# CHECK-COUNT-8: fill {{.*}} rows=16

show("runs that a swizzle would not fit", paged(20, producer=True).scheduled, only=r"(fill|copy) .*access=b\[")
# CHECK-LABEL: [runs that a swizzle would not fit]
# CHECK-NEXT: in all: 4 lines
# CHECK-COUNT-4: copy


@wg.kernel(grid={M: 64}, loop={N: 64})
def bounded(q: wg.Memory[M, K], k: wg.Memory[N, K], out: wg.Memory[M, K], first: int, stop: int):
    @wg.iterate(N, init=0.0, where=lambda: (wg.index(N) >= first) & (wg.index(N) < stop))
    def total(acc):
        keys = wg.read(k)
        return wg.mma(wg.mma(wg.read(q), keys).to(k.dtype), keys, acc)

    wg.write(total, out)


x = meta(256, 64)
show("one stage for both", bounded.compile(x, x, x, 0, 1, target="sm_90a").scheduled, only=r"access=k\[|clear|store")
# CHECK-LABEL: [one stage for both]
# CHECK-NEXT: in all: 2 lines
# CHECK-NEXT: fill
# CHECK-NEXT: clear
