# RUN: %python %s | %filecheck %s
"""Latent attention with 64 rows, keys of 576 channels, and their first 512 as the values."""

import torch
from cases import M, N, meta, show, step

import wavegen as wg

D, E = wg.dims("D E")


@wg.kernel(grid={M: 64}, loop={N: 64})
def latent(q: wg.Memory[M, D], cache: wg.Memory[N, D], out: wg.Memory[M, E]):
    queries = wg.read(q)

    @wg.iterate(N, init=(-1e30, 0.0, 0.0))
    def state(peak, total, acc):
        s = wg.mma(queries, wg.read(cache))
        new_peak = wg.max(s, peak, dim=N)
        p, shrink = wg.exp(s - new_peak), wg.exp(peak - new_peak)
        values = wg.read(cache, at={D: wg.index(E)})
        return new_peak, wg.sum(p, total * shrink, dim=N), wg.mma(p.to(torch.bfloat16), values, acc * shrink)

    wg.write(state[2] / state[1], out)


def compiled(depth, width, **options):
    kernel = latent.configure(**options)
    return kernel.compile(meta(128, depth), meta(4096, depth), meta(128, width), target="sm_90a")


WORK = r"mma_start|send|receive|barrier$"

# One load of 576 channels serves both products. The scores are computed once, and no barrier stops both sides.
show("leader", compiled(576, 512).scheduled, only=f"shared:|fill|{WORK}")
# CHECK-LABEL: [leader]
# CHECK-NEXT: in all: 10 lines
# CHECK-NEXT: cache1 = 2 x bf16[N:64, D:576] swizzle 128
# CHECK-NEXT: fill {{.*}} buffer=q0
# CHECK-NEXT: fill {{.*}} buffer=cache1
# CHECK-NEXT: plan=wgmma.m64n64k16(M,N,D) buffers=(q0, cache1)
# CHECK-NEXT: send {{.*}} buffers=(sent0, sent1)
# CHECK-NEXT: plan=wgmma.m64n256k16(M,E,N) buffers=(_, cache1)
# CHECK-NEXT: send {{.*}} buffers=(sent2)
# CHECK-NEXT: receive buffers=(sent0, sent1)
# CHECK-NEXT: plan=wgmma.m64n256k16(M,E,N) buffers=(_, cache1)
# CHECK-NEXT: receive buffers=(sent2)

# With a third stage the leader's loop is rotated, and sends a step's weights once both its MMAs have started.
show("rotated", compiled(384, 320).scheduled, only=WORK)
# CHECK-LABEL: [rotated]
# CHECK-NEXT: in all: 10 lines
# CHECK-NEXT: plan=wgmma.m64n64k16(M,N,D)
# CHECK-NEXT: plan=wgmma.m64n64k16(M,N,D)
# CHECK-NEXT: plan=wgmma.m64n160k16(M,E,N)
# CHECK-NEXT: send {{.*}} buffers=(sent0, sent1)

show("no leader", compiled(576, 512, turns=False).scheduled, only="mma_start|send")
# CHECK-LABEL: [no leader]
# CHECK-NEXT: in all: 2 lines
# CHECK-NEXT: plan=wgmma.m64n32k16(M,N,D)
# CHECK-NEXT: plan=wgmma.m64n256k16(M,E,N)

# Half of the weights are enough to start on the values. The others are computed under those links.
leader = step(compiled(576, 512).expanded, "exp2")
show("halves", leader, only=r"exp2 .*8xf32|mma .*\.T|pass_turn")
# CHECK-LABEL: [halves]
# CHECK-NEXT: in all: 9 lines
# CHECK-COUNT-2: exp2
# CHECK-NEXT: cache1[0,0].T
# CHECK-NEXT: cache1[0,16].T
# CHECK-COUNT-2: exp2
# CHECK-NEXT: pass_turn
# CHECK-NEXT: cache1[0,32].T
# CHECK-NEXT: cache1[0,48].T
