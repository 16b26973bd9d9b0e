# RUN: %python %s | %filecheck %s
"""The traced graph: whole tiles with named dims, as the kernel was written."""

from cases import attention, gemm, scaled_gemm, show

show("gemm", gemm().graph)
# CHECK-LABEL: [gemm]
# CHECK: %[[ZERO:[0-9]+]] = constant value=0.0 : f32[M, N]
# CHECK: %[[PRODUCT:[0-9]+]] = iterate %[[ZERO]] dim=K : f32[M, N] (%[[ACC:[0-9]+]]: f32[M, N]) {
# CHECK: %[[A:[0-9]+]] = read {{.*}} tensor=a : bf16[K, M]
# CHECK: %[[B:[0-9]+]] = read {{.*}} tensor=b : bf16[K, N]
# CHECK-NEXT: %[[NEXT:[0-9]+]] = mma %[[A]], %[[B]], %[[ACC]] dim=K : f32[M, N]
# CHECK-NEXT: yield %[[NEXT]]
# CHECK: %[[ROUNDED:[0-9]+]] = cast %[[PRODUCT]] : bf16[M, N]
# CHECK: write %[[ROUNDED]], {{.*}} tensor=c
# CHECK-NOT: {{mma|read|write}}

show("an accumulator is any value", scaled_gemm("sm_90a").graph)
# CHECK-LABEL: [an accumulator is any value]
# CHECK: %[[DECAY:[0-9]+]] = argument name=decay : f32
# CHECK: iterate {{.*}} (%[[ACC:[0-9]+]]: f32[M, N]) {
# CHECK: %[[SCALED:[0-9]+]] = mul %[[ACC]], %[[DECAY]] : f32[M, N]
# CHECK-NEXT: mma %{{[0-9]+}}, %{{[0-9]+}}, %[[SCALED]] dim=K
# CHECK-NOT: {{mma|mul}}

outline = "index dim=[MN]|tensor=q|iterate|= le|where|mma|reduce|select|yield"
show("causal attention", attention(causal=True).graph, only=outline)
# CHECK-LABEL: [causal attention]
# CHECK-NEXT: in all: 11 lines
# CHECK: %[[ROW:[0-9]+]] = index dim=M : i64[M]
# CHECK: %[[Q:[0-9]+]] = read {{.*}} tensor=q : bf16[D, M]
# CHECK: iterate {{.*}} dim=N : f32[M], f32[M], f32[E, M]
# CHECK: %[[COLUMN:[0-9]+]] = index dim=N : i64[N]
# CHECK: %[[VISIBLE:[0-9]+]] = le %[[COLUMN]], %[[ROW]] : bool[M, N]
# CHECK-NEXT: where %[[VISIBLE]]
# CHECK: mma %[[Q]], %{{[0-9]+}} dim=D : f32[M, N]
# CHECK: %[[PEAK:[0-9]+]] = reduce {{.*}} kind=max dim=N : f32[M]
# CHECK: %[[TOTAL:[0-9]+]] = reduce {{.*}} kind=add dim=N : f32[M]
# CHECK: %[[ACC:[0-9]+]] = mma {{.*}} dim=N : f32[E, M]
# CHECK-NEXT: yield %[[PEAK]], %[[TOTAL]], %[[ACC]]
# CHECK-NOT: {{mma|reduce|select}}

show("plain attention has no condition", attention().graph)
# CHECK-LABEL: [plain attention has no condition]
# CHECK-NOT: where
# CHECK: tensor=out
