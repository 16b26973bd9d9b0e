# RUN: %python %s | %filecheck %s
"""One thread's fragments: chains of MMAs, and reductions."""

from cases import K, M, N, attention, scaled_gemm, show, step, tiled_max

CHAINS = "for %|= mul .*f32|mma|yield"

show("one scaled chain", step(scaled_gemm("sm_90a").expanded, "= mma "), only=CHAINS)
# CHECK-LABEL: [one scaled chain]
# CHECK-NEXT: in all: 10 lines
# CHECK: for {{.*}} dim=K : 32xf32 (%{{[0-9]+}}: i32, %[[ACC:[0-9]+]]: 32xf32) {
# CHECK: %[[SCALED:[0-9]+]] = mul %[[ACC]], %{{[0-9]+}} : 32xf32
# CHECK: %[[READY:[0-9]+]] = mma_fence %[[SCALED]] : 32xf32
# CHECK: %[[L0:[0-9]+]] = mma {{.*}}, %[[READY]] atom=wgmma views=(a0[0,0], b1[0,0])
# CHECK-NEXT: %[[L1:[0-9]+]] = mma {{.*}}, %[[L0]] atom=wgmma views=(a0[0,16], b1[0,16])
# CHECK-NEXT: %[[L2:[0-9]+]] = mma {{.*}}, %[[L1]] atom=wgmma views=(a0[0,32], b1[0,32])
# CHECK-NEXT: %[[L3:[0-9]+]] = mma {{.*}}, %[[L2]] atom=wgmma views=(a0[0,48], b1[0,48])
# CHECK-NEXT: mma_commit
# CHECK-NEXT: %[[DONE:[0-9]+]] = mma_wait %[[L3]] pending=0
# CHECK: yield %[[DONE]]

# Two fragments of 16 by 8, each a chain of three links.
two_chains = scaled_gemm("sm_80", grid={M: 16, N: 16}, loop={K: 48}, waves=1)
show("two scaled chains", step(two_chains.expanded, "= mma "), only=CHAINS)
# CHECK-LABEL: [two scaled chains]
# CHECK-NEXT: in all: 10 lines
# CHECK: for {{.*}} dim=K : 4xf32, 4xf32 (%{{[0-9]+}}: i32, %[[LEFT:[0-9]+]]: 4xf32, %[[RIGHT:[0-9]+]]: 4xf32) {
# CHECK: %[[SCALED_LEFT:[0-9]+]] = mul %[[LEFT]], %{{[0-9]+}} : 4xf32
# CHECK-NEXT: %[[SCALED_RIGHT:[0-9]+]] = mul %[[RIGHT]], %{{[0-9]+}} : 4xf32
# CHECK: %[[L0:[0-9]+]] = mma {{.*}}, %[[SCALED_LEFT]] atom=mma.sync
# CHECK: %[[R0:[0-9]+]] = mma {{.*}}, %[[SCALED_RIGHT]] atom=mma.sync
# CHECK: %[[L1:[0-9]+]] = mma {{.*}}, %[[L0]] atom=mma.sync
# CHECK: %[[R1:[0-9]+]] = mma {{.*}}, %[[R0]] atom=mma.sync
# CHECK: %[[L2:[0-9]+]] = mma {{.*}}, %[[L1]] atom=mma.sync
# CHECK: %[[R2:[0-9]+]] = mma {{.*}}, %[[R1]] atom=mma.sync
# CHECK-NEXT: yield %[[L2]], %[[R2]]

# Two rows of four fragments, each masked at the end of N. A row's max takes its own four, and its `init` once.
show("a tiled max", step(tiled_max(32, 32).expanded, "= mma "))
# CHECK-LABEL: [a tiled max]
# CHECK: for {{.*}} dim=N : 2xf32, 2xf32 (%{{[0-9]+}}: i32, %[[TOP:[0-9]+]]: 2xf32, %[[LOW:[0-9]+]]: 2xf32) {
# CHECK-COUNT-8: = mma {{.*}} : 4xf32
# CHECK-NOT: {{= (mma|reduce) }}
# CHECK: %[[T0:[0-9]+]] = select {{.*}} : 4xf32
# CHECK: %[[T1:[0-9]+]] = select {{.*}} : 4xf32
# CHECK: %[[T2:[0-9]+]] = select {{.*}} : 4xf32
# CHECK: %[[T3:[0-9]+]] = select {{.*}} : 4xf32
# CHECK: %[[L0:[0-9]+]] = select {{.*}} : 4xf32
# CHECK: %[[L1:[0-9]+]] = select {{.*}} : 4xf32
# CHECK: %[[L2:[0-9]+]] = select {{.*}} : 4xf32
# CHECK: %[[L3:[0-9]+]] = select {{.*}} : 4xf32
# CHECK-NEXT: %[[NEW_TOP:[0-9]+]] = reduce %[[T0]], %[[T1]], %[[T2]], %[[T3]], %[[TOP]] kind=max sources=4
# CHECK-NEXT: %[[NEW_LOW:[0-9]+]] = reduce %[[L0]], %[[L1]], %[[L2]], %[[L3]], %[[LOW]] kind=max sources=4
# CHECK-NEXT: yield %[[NEW_TOP]], %[[NEW_LOW]]

show("a wider max has more sources", tiled_max(32, 128).expanded, only="= reduce")
# CHECK-LABEL: [a wider max has more sources]
# CHECK-NEXT: in all: 2 lines
# CHECK-COUNT-2: = reduce {{.*}} kind=max sources=16 {{.*}} lanes=(1, 2) : 2xf32
# CHECK-NOT: = reduce

hopper = step(attention().expanded, "= mma ")
show("sm_90a: the MMAs of a step", hopper, only="= mma ")
# CHECK-LABEL: [sm_90a: the MMAs of a step]
# CHECK-NEXT: in all: 12 lines
# CHECK-COUNT-4: = mma {{.*}} views=(q0[{{.*}}], k1[{{.*}}]) : 64xf32
# CHECK-COUNT-8: = mma {{.*}} views=(_, v2[{{.*}}].T) : 32xf32
# CHECK-NOT: {{= mma }}

show("sm_90a: only the max crosses lanes", hopper, only="= reduce")
# CHECK-LABEL: [sm_90a: only the max crosses lanes]
# CHECK-NEXT: in all: 2 lines
# CHECK: = reduce {{.*}} kind=max {{.*}} lanes=(1, 2) : 2xf32
# CHECK: = reduce {{.*}} kind=add {{.*}} lanes=() : 2xf32
# CHECK-NOT: = reduce

show("sm_90a: one rescale for eight links", hopper, only="pending=0|= mul .* 32xf32")
# CHECK-LABEL: [sm_90a: one rescale for eight links]
# CHECK-NEXT: in all: 2 lines
# CHECK: %[[ACC:[0-9]+]], {{.*}} = mma_wait {{.*}} pending=0 : 32xf32
# CHECK: = mul %[[ACC]], %{{[0-9]+}} : 32xf32
# CHECK-NOT: = mul {{.*}} : 32xf32

# A wave has 16 rows. Scores: 4 chains of 4 links. Output: 8 chains of 2 links.
ampere = step(attention("sm_80", grid={M: 64}, loop={N: 32}, waves=4).expanded, "= mma ")
show("sm_80: the MMAs of a step", ampere)
# CHECK-LABEL: [sm_80: the MMAs of a step]
# CHECK-COUNT-16: = mma {{.*}} atom=mma.sync
# CHECK-NOT: {{= mma }}
# CHECK: kind=max sources=4
# CHECK-COUNT-16: = mma {{.*}} atom=mma.sync
# CHECK-NOT: {{= mma }}

show("sm_80: one rescale for each chain", ampere)
# CHECK-LABEL: [sm_80: one rescale for each chain]
# CHECK: kind=max
# CHECK-COUNT-8: = mul {{.*}} : 4xf32
# CHECK-NOT: = mul {{.*}} : 4xf32
