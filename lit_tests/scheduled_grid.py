# RUN: %python %s | %filecheck %s
"""How workgroups share the grid: each transformation on, and then switched off."""

from cases import attention, gemm, show

# One loop over tiles in each role.
show("persistent", gemm().scheduled)
# CHECK-LABEL: [persistent]
# CHECK: // persistent: True
# CHECK: workgroup_count
# CHECK: over=tiles
# CHECK-NOT: over=tiles
# CHECK: } else {
# CHECK: workgroup_count
# CHECK: over=tiles
# CHECK-NOT: over=tiles

show("not persistent", gemm(persistent=False).scheduled)
# CHECK-LABEL: [not persistent]
# CHECK: // persistent: False
# CHECK-NOT: {{workgroup_count|over=tiles}}

# A band is as tall as asked, or as what is left of the grid.
one_role = {"producer": False, "persistent": False}
show("band", gemm(**one_role, band=5).scheduled)
# CHECK-LABEL: [band]
# CHECK: // band: 5
# CHECK: %[[FIVE:[0-9]+]] = constant value=5 : i32
# CHECK: %[[TALLEST:[0-9]+]] = min %{{[0-9]+}}, %[[FIVE]]
# CHECK: %[[HEIGHT:[0-9]+]] = min %{{[0-9]+}}, %[[TALLEST]]
# CHECK: urem %[[WITHIN:[0-9]+]], %[[HEIGHT]]
# CHECK: udiv %[[WITHIN]], %[[HEIGHT]]
# CHECK-NOT: = min

show("no band", gemm(**one_role, band=1).scheduled)
# CHECK-LABEL: [no band]
# CHECK: // band: 1
# CHECK-NOT: = min

# A piece of work spans two tiles of 128: a long one, and then its short mirror image.
show("balance", attention(causal=True).scheduled)
# CHECK-LABEL: [balance]
# CHECK: // grid: ((B, 1), (H, 1), (M, 256))
# CHECK: // balance: True
# CHECK: over=tiles
# CHECK: %[[MIDDLE:[0-9]+]] = eq %[[LOW:[0-9]+]], %[[HIGH:[0-9]+]] : bool
# CHECK: %[[TILES:[0-9]+]] = select %[[MIDDLE]],
# CHECK: for %{{[0-9]+}}, %[[TILES]], {{.*}} over=tiles
# CHECK: select %{{[0-9]+}}, %[[HIGH]], %[[LOW]] : i32
# CHECK-NOT: over=tiles
# CHECK: } else {
# CHECK-COUNT-2: over=tiles
# CHECK-NOT: over=tiles

show("no balance", attention(causal=True, balance=False).scheduled)
# CHECK-LABEL: [no balance]
# CHECK: // grid: ((B, 1), (H, 1), (M, 128))
# CHECK: // balance: False
# CHECK-COUNT-2: over=tiles
# CHECK-NOT: over=tiles

show("staged writes", gemm().scheduled, only="c_out|access=c")
# CHECK-LABEL: [staged writes]
# CHECK-NEXT: in all: 2 lines
# CHECK: // shared: {{.*}}c_out = 16 x bf16[M:16, N:64] swizzle 128
# CHECK: staged_write {{.*}} buffer=c_out access=c[
# CHECK-NOT: access=c[

show("no staged writes", gemm(staged_writes=False).scheduled, only="c_out|access=c")
# CHECK-LABEL: [no staged writes]
# CHECK-NEXT: in all: 1 lines
# CHECK: {{^ +}}write {{.*}} access=c[
# CHECK-NOT: {{c_out|access=c}}

# Two tiles along M read the same tile of b, which is the larger operand.
show("cluster", gemm().scheduled)
# CHECK-LABEL: [cluster]
# CHECK: // grid: ((M, 256), (N, 256))
# CHECK: // cluster: 2
# CHECK: access=a[M?,K?] shared_by=1
# CHECK-NEXT: access=b[N?,K?] shared_by=2
# CHECK-NOT: shared_by

show("no cluster", gemm(cluster=1).scheduled)
# CHECK-LABEL: [no cluster]
# CHECK: // grid: ((M, 128), (N, 256))
# CHECK: // cluster: 1
# CHECK: access=a[M?,K?] shared_by=1
# CHECK-NEXT: access=b[N?,K?] shared_by=1
# CHECK-NOT: shared_by

show("splits", gemm(splits=4).scheduled)
# CHECK-LABEL: [splits]
# CHECK: // splits: 4
# CHECK: } else {
# CHECK: %[[PART:[0-9]+]] = mma_wait %{{[0-9]+}} pending=0
# CHECK: store %[[PART]], {{.*}} buffer=part0
# CHECK-NEXT: cluster_barrier
# CHECK-NEXT: = if %[[FIRST:[0-9]+]]
# CHECK-NEXT: load {{.*}} buffer=part0 rank=1
# CHECK-NEXT: = add %[[PART]],
# CHECK-NEXT: load {{.*}} buffer=part0 rank=2
# CHECK-NEXT: = add
# CHECK-NEXT: load {{.*}} buffer=part0 rank=3
# CHECK-NOT: {{load|write}}
# CHECK: cluster_barrier
# CHECK-NEXT: if %[[FIRST]] {
# CHECK: access=c[
# CHECK-NOT: {{cluster_barrier|access=c}}

show("no splits", gemm(splits=1).scheduled)
# CHECK-LABEL: [no splits]
# CHECK-NOT: {{splits|part0|cluster_barrier}}
# CHECK: access=c[
