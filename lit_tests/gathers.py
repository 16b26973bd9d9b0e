# RUN: %python %s | %filecheck %s
"""A producer copies gathered rows into the ring that TMA fills, and scattered rows are stored 16 bytes at a time."""

import torch
from cases import K, M, N, meta, show

import wavegen as wg

E, P, T = wg.dims("E P T")


@wg.kernel(grid={P: 1, M: 128, N: 256}, loop={K: 64})
def experts(
    x: wg.Memory[T, K], weights: wg.Memory[E, N, K], slots: wg.Memory[P, M], chosen: wg.Memory[P],
    gates: wg.Memory[T], out: wg.Memory[T, N],
):  # fmt: skip
    at, expert = {T: wg.read(slots)}, wg.read(chosen)

    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(x, at=at), wg.read(weights, at={E: expert}), acc)

    wg.write(product * wg.read(gates, at=at), out, at=at)


def compiled(**options):
    x, slots, chosen = meta(1024, 1024), meta(8, 128, dtype=torch.int32), meta(8, dtype=torch.int32)
    return experts.configure(**options).compile(x, meta(4, 1024, 1024), slots, chosen, meta(1024), x, target="sm_90a")


show("copies and TMA share a ring", compiled().scheduled, only=r"ring=ring1|access=(slots|gates)|dim=K .*\{|// cluster")
# CHECK-LABEL: [copies and TMA share a ring]
# CHECK-NEXT: in all: 13 lines
# CHECK-NEXT: cluster: 1
# CHECK-NEXT: fill {{.*}} access=slots
# CHECK-NEXT: read {{.*}} access=slots[P,M?] : i32[M: 8r 4w@1 4l@8]
# CHECK-NEXT: for
# CHECK-NEXT: acquire
# CHECK-NEXT: fill {{.*}} access=weights
# CHECK-NEXT: copy {{.*}} access=x[at?,K?]
# CHECK-NEXT: copy_arrive
# CHECK-NEXT: read {{.*}} access=gates
# CHECK-NEXT: for
# CHECK-NEXT: wait
# CHECK-NEXT: release
# CHECK-NEXT: release

# Its 16 stores stand three times: in a later tile's steps, after a loop of too few steps, and after the last tile.
show("a lane writes 8 neighbours", compiled().asm, only=r"st\.global")
# CHECK-LABEL: [a lane writes 8 neighbours]
# CHECK-NEXT: in all: 48 lines
# CHECK-COUNT-16: st.global.v4.b32

show("or 2 from its own registers", compiled(staged_writes=False).asm, only=r"st\.global")
# CHECK-LABEL: [or 2 from its own registers]
# CHECK-NEXT: in all: 64 lines


@wg.kernel(grid={K: 64}, loop={M: 128})
def partial_products(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M, N]):
    @wg.iterate(M, init=0.0)
    def _(unused):
        wg.atomic_add(wg.mma(wg.read(a), wg.read(b)), out)
        return unused


adding = partial_products.configure(pipeline=False).compile(
    meta(1024, 1024), meta(64, 1024), meta(1024, 64, dtype=torch.float32), target="sm_90a"
)
show("TMA adds a panel at a time", adding.asm, only=r"cp\.reduce|\b(red|atom)\.")
# CHECK-LABEL: [TMA adds a panel at a time]
# CHECK-NEXT: in all: 2 lines
# CHECK-COUNT-2: cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group
