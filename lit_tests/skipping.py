# RUN: %python %s | %filecheck %s
"""The two ways of skipping the tiles that a mask leaves empty."""

import torch
from cases import K, M, N, meta, show, step

import wavegen as wg


@wg.kernel(grid={M: 128}, loop={N: 128})
def masked_sum(a: wg.Memory[M, K], b: wg.Memory[N, K], mask: wg.Memory[M, N], out: wg.Memory[M]):
    @wg.iterate(N, init=0.0, where=lambda: wg.read(mask))
    def total(so_far):
        return wg.sum(wg.mma(wg.read(a), wg.read(b)), so_far, dim=N)

    wg.write(total, out)


def compiled(form):
    x = meta(1024, 64)
    return masked_sum.compile(x, x, form(meta(1024, 1024, dtype=torch.bool)), meta(1024), target="sm_90a")


plain, listed = compiled(lambda mask: mask), compiled(wg.BlockMask)

# The read gives False past each end, so the scan needs no mask of its own. It runs a step ahead.
show("a scan sets a bit for each step", step(plain.scheduled, "scans=N"))
# CHECK-LABEL: [a scan sets a bit for each step]
# CHECK: scans=N {{.*}}, %[[TILE:[0-9]+]]: bool[
# CHECK: read {{.*}} access=mask[M?,N?]
# CHECK-NEXT: sub
# CHECK-NEXT: %[[BIT:[0-9]+]] = shl
# CHECK-NEXT: %[[BITS:[0-9]+]] = select %[[TILE]], %[[BIT]],
# CHECK-NEXT: reduce %[[BITS]], {{.*}} kind=or dim=N

# A thread holds eight neighbours in each of eight rows.
show("neighbours are tested together", plain.mlir, only=r"vector.reduction <or>, .* vector<8xi1>")
# CHECK-LABEL: [neighbours are tested together]
# CHECK-NEXT: in all: 8 lines

show("a BlockMask is not scanned", listed.scheduled, only="scans=")
# CHECK-LABEL: [a BlockMask is not scanned]
# CHECK-NEXT: in all: 0 lines
