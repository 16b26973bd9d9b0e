# RUN: %python %s | %filecheck %s
"""Every read in a loop is staged or made a step ahead, whatever is computed from it."""

import torch
from cases import K, M, N, meta, show

import wavegen as wg

G, P = wg.dims("G P")
MOVES = r" (fill|copy|store) %| = (read|load|repeat) "


@wg.kernel(grid={M: 128, N: 128}, loop={K: 128})
def four_bits(x: wg.Memory[M, K], packed: wg.Memory[N, P], scales: wg.Memory[N, G], out: wg.Memory[M, N]):
    @wg.iterate(K, init=0.0)
    def product(acc):
        k = wg.index(K)
        q = (wg.read(packed, at={P: k // 2}) >> (k % 2 * 4)) & 15
        return wg.mma(wg.read(x), q.to(x.dtype) * wg.read(scales, at={G: k // 128}), acc)

    wg.write(product, out)


def dequantising(target):
    x = meta(1024, 1024)
    return four_bits.configure(stages=2).compile(x, meta(1024, 512, dtype=torch.int8), meta(1024, 8), x, target=target)


# The scales are read before the loop for its first four steps, and then for each next four.
show("a computed operand comes from its stage", dequantising("sm_90a").scheduled, only=MOVES)
# CHECK-LABEL: [a computed operand comes from its stage]
# CHECK-NEXT: in all: 6 lines
# CHECK-NEXT: fill {{.*}} access=packed[N?,at+K/2?]
# CHECK-NEXT: fill {{.*}} access=x[M?,K?]
# CHECK-NEXT: read {{.*}} access=scales[N?,at+(steps)?] : bf16[(steps): 4l@1, N: 8w@1 2r 8l@4]
# CHECK-NEXT: read {{.*}} access=scales[N?,at+(steps)?] : bf16[(steps): 4l@1, N: 8w@1 2r 8l@4]
# CHECK-NEXT: load {{.*}} buffer=packed0 : i8[K/2: 16r 4l@1, N: 8w@1 2r 8l@4]
# CHECK-NEXT: repeat {{.*}} : i8[K: 16r 4l@1 2r, N: 8w@1 2r 8l@4]

show("both tiles share a ring", dequantising("sm_90a").scheduled, only=r"= wait|release")
# CHECK-LABEL: [both tiles share a ring]
# CHECK-NEXT: in all: 2 lines

show("without TMA it is copied ahead", dequantising("sm_80").scheduled, only="access=packed")
# CHECK-LABEL: [without TMA it is copied ahead]
# CHECK-NEXT: in all: 2 lines
# CHECK-COUNT-2: copy


@wg.kernel(grid={M: 1}, loop={G: 1})
def chosen_rows(x: wg.Memory[P, N], choices: wg.Memory[M, G], out: wg.Memory[M, N]):
    @wg.iterate(G, init=0.0)
    def total(so_far):
        return so_far + wg.read(x, at={P: wg.read(choices)})

    wg.write(total, out)


def summing(**options):
    x = meta(1024, 1024, dtype=torch.float32)
    return chosen_rows.configure(**options).compile(x, meta(1024, 8, dtype=torch.int32), x, target="sm_90a").scheduled


show("a row runs one step ahead, and its position two", summing(), only=r" = (read|for) ")
# CHECK-LABEL: [a row runs one step ahead, and its position two]
# CHECK-NEXT: in all: 6 lines
# CHECK-NEXT: access=choices
# CHECK-NEXT: access=x
# CHECK-NEXT: access=choices
# CHECK-NEXT: for {{.*}} %[[POSITION:[0-9]+]]: i32) {
# CHECK-NEXT: access=choices
# CHECK-NEXT: read %[[POSITION]], {{.*}} access=x

show("with one stage nothing runs ahead", summing(stages=1), only=r" = read ")
# CHECK-LABEL: [with one stage nothing runs ahead]
# CHECK-NEXT: in all: 2 lines


@wg.kernel(grid={M: 16, N: 64}, loop={K: 64})
def byte_weights(x: wg.Memory[M, K], weights: wg.Memory[K, N], out: wg.Memory[M, N]):
    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(x), wg.read(weights).to(x.dtype), acc)

    wg.write(product, out)


x, weights = meta(16, 1024), meta(1024, 1024, dtype=torch.int8)
thin = byte_weights.configure(pipeline=False).compile(x, weights, x, target="sm_90a")
show("bytes along an operand's rows are transposed in pairs", thin.asm, only=r"ldmatrix|ld\.shared")
# CHECK-LABEL: [bytes along an operand's rows are transposed in pairs]
# CHECK-NEXT: in all: 2 lines
# CHECK-COUNT-2: ldmatrix.sync.aligned.m8n8.x4.trans
