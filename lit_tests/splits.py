# RUN: %python %s | %filecheck %s
"""What the parts of a reduction exchange, in a cluster and through a workspace."""

from cases import M, N, attention, gemm, meta, show

import wavegen as wg

EXCHANGE = r"cluster_barrier|buffer=part"

# The producer passes both barriers too. Peaks come first, since they weigh the other two.
show("attention in a cluster", attention(splits=2).scheduled, only=EXCHANGE)
# CHECK-LABEL: [attention in a cluster]
# CHECK-NEXT: in all: 10 lines
# CHECK-COUNT-2: cluster_barrier
# CHECK-NEXT: store {{.*}} buffer=part0
# CHECK-NEXT: store {{.*}} buffer=part1
# CHECK-NEXT: store {{.*}} buffer=part2
# CHECK-NEXT: cluster_barrier
# CHECK-NEXT: load {{.*}} buffer=part0 rank=1 : f32[M:
# CHECK-NEXT: load {{.*}} buffer=part1 rank=1 : f32[M:
# CHECK-NEXT: load {{.*}} buffer=part2 rank=1 : f32[E:
# CHECK-NEXT: cluster_barrier

parts = attention(splits=3, workspace=True)
show("attention's parts", parts.scheduled, only=r"// (rotated|turns)|access=(out|workspace)|cluster_barrier")
# CHECK-LABEL: [attention's parts]
# CHECK-NEXT: in all: 5 lines
# CHECK-NEXT: // rotated: True
# CHECK-NEXT: // turns: True
# CHECK-NEXT: write {{.*}} access=workspace.0.0[~part,B,H,M?]
# CHECK-NEXT: write {{.*}} access=workspace.0.1[~part,B,H,M?]
# CHECK-NEXT: staged_write {{.*}} access=workspace.0.2[~part,B,H,M?,E]

(merge,) = parts.merges
show("attention's merge", merge.scheduled, only=r"access=[qkv]\[|access=out|access=workspace.0.2|mma")
# CHECK-LABEL: [attention's merge]
# CHECK-NEXT: in all: 2 lines
# CHECK-NEXT: read {{.*}} access=workspace.0.2[~parts?,B,H,M?,E]
# CHECK-NEXT: write {{.*}} access=out[B,H,M?,E]

# Each thread adds up eight parts of eight neighbours by itself.
(merge,) = gemm(splits=7, workspace=True).merges
show("a product's merge", merge.asm, only=r"ld\.global|st\.global|bar\.|barrier|shfl\.sync\.bfly")
# CHECK-LABEL: [a product's merge]
# CHECK-NEXT: in all: 17 lines
# CHECK-COUNT-16: ld.global{{.*}}.v4
# CHECK-NEXT: st.global.v4


@wg.kernel(grid={M: 1})
def softmax(x: wg.Memory[M, N], out: wg.Memory[M, N]):
    row = wg.read(x).to(wg.f32)
    weights = wg.exp(row - wg.max(row, dim=N))
    wg.write(weights / wg.sum(weights, dim=N), out)


# Every workgroup loads every part, its own too, so that all get the same bits.
x = meta(8, 32768)
held = softmax.configure(splits=2).compile(x, x, target="sm_90a")
show("a held row", held.scheduled, only=EXCHANGE + "|access=")
# CHECK-LABEL: [a held row]
# CHECK-NEXT: in all: 11 lines
# CHECK-NEXT: read {{.*}} access=x[M,N?]
# CHECK-NEXT: store {{.*}} buffer=part0
# CHECK-NEXT: cluster_barrier
# CHECK-NEXT: load {{.*}} buffer=part0 rank=0
# CHECK-NEXT: load {{.*}} buffer=part0 rank=1
# CHECK-NEXT: store {{.*}} buffer=part1
# CHECK-NEXT: cluster_barrier
# CHECK-NEXT: load {{.*}} buffer=part1 rank=0
# CHECK-NEXT: load {{.*}} buffer=part1 rank=1
# CHECK-NEXT: cluster_barrier
# CHECK-NEXT: write {{.*}} access=out[M,N?]
