# RUN: %python %s | %filecheck %s
"""Where a step is cut, and the waits that follow from that. `scheduled_loops.py` has a GEMM and attention."""

import torch
from cases import K, M, N, meta, show, step

import wavegen as wg


@wg.kernel(grid={M: 128, N: 128}, loop={K: 64})
def product(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N], scale: float, *, body):
    @wg.iterate(K, init=0.0)
    def total(acc):
        return body(wg.read(a), wg.read(b), scale, acc)

    wg.write(total, c)


def loop_of(body, left=torch.bfloat16):
    x = meta(1024, 1024)
    return step(product.compile(x.to(left), x, x, 0.5, body=body, target="sm_90a").scheduled, "mma_start")


# Two steps take turns with two results, and each result is used under the other's MMA.
show("scaled result", loop_of(lambda a, b, scale, acc: acc + wg.mma(a, b) * scale), only="mma_|= add .*f32|release")
# CHECK-LABEL: [scaled result]
# CHECK-NEXT: in all: 8 lines
# CHECK-NEXT: %[[FIRST:[0-9]+]] = mma_start
# CHECK-NEXT: = add
# CHECK-NEXT: %[[SECOND:[0-9]+]] = mma_start
# CHECK-NEXT: mma_wait %[[FIRST]] pending=1
# CHECK-NEXT: release
# CHECK-NEXT: = add
# CHECK-NEXT: mma_wait %[[SECOND]] pending=0
# CHECK-NEXT: release

# Likewise with two left operands. The second MMA goes on from the first with no wait.
widened = loop_of(lambda a, b, scale, acc: wg.mma(a.to(b.dtype), b, acc), torch.int8)
show("computed operand", widened, only="mma_|= cast .*bf16")
# CHECK-LABEL: [computed operand]
# CHECK-NEXT: in all: 6 lines
# CHECK-NEXT: %[[FIRST:[0-9]+]] = mma_start %[[OLD:[0-9]+]],
# CHECK-NEXT: %[[NEW:[0-9]+]] = cast
# CHECK-NEXT: %[[SECOND:[0-9]+]] = mma_start %[[NEW]], %{{[0-9]+}}, %[[FIRST]] {{.*}} in_flight=True
# CHECK-NEXT: mma_wait %[[OLD]] pending=1
# CHECK-NEXT: = cast
# CHECK-NEXT: mma_wait %[[SECOND]], %[[NEW]] pending=0

# The work needs the sum of the step before, so nothing can overlap.
show("recurrence", loop_of(lambda a, b, scale, acc: wg.mma(a, b, acc * scale)), only="mma_")
# CHECK-LABEL: [recurrence]
# CHECK-NEXT: in all: 2 lines
# CHECK-NEXT: %[[ONLY:[0-9]+]] = mma_start
# CHECK-NEXT: mma_wait %[[ONLY]] pending=0
