# RUN: %python %s | %filecheck %s
"""What happens to a loop's steps: each transformation by default, and then switched off."""

from cases import attention, gemm, show, step

show("producer", gemm().scheduled)
# CHECK-LABEL: [producer]
# CHECK: roles {
# CHECK-NOT: {{mma_start|release}}
# CHECK: %[[FREE:[0-9]+]] = acquire ring=ring0
# CHECK-NEXT: fill %[[FREE]], {{.*}} access=a[
# CHECK-NEXT: fill %[[FREE]], {{.*}} access=b[
# CHECK-NOT: {{mma_start|release|acquire|fill}}
# CHECK: } else {
# CHECK-NOT: {{acquire|fill}}
# CHECK: %[[FULL:[0-9]+]] = wait ring=ring0
# CHECK-NEXT: mma_start %[[FULL]], %[[FULL]],
# CHECK-NOT: {{mma_start|acquire|fill}}

show("no producer", gemm(producer=False).scheduled)
# CHECK-LABEL: [no producer]
# CHECK-NOT: {{roles|acquire|fill}}
# CHECK: copy_wait pending=2
# CHECK-NEXT: proxy_fence
# CHECK-NEXT: barrier
# CHECK-NOT: {{roles|acquire|fill}}

show("pipeline of a gemm", gemm().scheduled)
# CHECK-LABEL: [pipeline of a gemm]
# CHECK: %[[STARTED:[0-9]+]] = mma_start {{.*}} in_flight=True
# CHECK-NEXT: %[[RUNNING:[0-9]+]] = mma_wait %[[STARTED]] pending=1
# CHECK-NOT: mma_
# CHECK: yield %[[RUNNING]]
# CHECK-NEXT: }
# CHECK-NEXT: mma_wait %{{[0-9]+}} pending=0
# CHECK-NOT: mma_

show("no pipeline of a gemm", gemm(pipeline=False).scheduled)
# CHECK-LABEL: [no pipeline of a gemm]
# CHECK-NOT: in_flight
# CHECK: %[[STARTED:[0-9]+]] = mma_start
# CHECK-NOT: in_flight
# CHECK: mma_wait %[[STARTED]] pending=0
# CHECK-NOT: mma_

# The softmax runs between the two waits, and so under the last step's second product.
show("pipeline of attention", step(attention().scheduled, "mma_start"), only="mma_|exp2|release")
# CHECK-LABEL: [pipeline of attention]
# CHECK-NEXT: in all: 8 lines
# CHECK: %[[SCORES:[0-9]+]] = mma_start {{.*}} buffers=(q0, k1)
# CHECK: %[[ACC:[0-9]+]] = mma_start {{.*}} buffers=(_, v2)
# CHECK: mma_wait %[[SCORES]] pending=1
# CHECK-NEXT: release {{.*}} ring=ring1
# CHECK-COUNT-2: = exp2
# CHECK: mma_wait %[[ACC]], %{{[0-9]+}} pending=0
# CHECK-NEXT: release {{.*}} ring=ring2
# CHECK-NOT: {{mma_|exp2|release}}

show("no pipeline of attention", step(attention(pipeline=False).scheduled, "mma_start"), only="mma_|exp2")
# CHECK-LABEL: [no pipeline of attention]
# CHECK-NEXT: in all: 6 lines
# CHECK: %[[SCORES:[0-9]+]] = mma_start {{.*}} buffers=(q0, k1)
# CHECK-NEXT: mma_wait %[[SCORES]] pending=0
# CHECK-COUNT-2: = exp2
# CHECK: %[[ACC:[0-9]+]] = mma_start {{.*}} buffers=(_, v2)
# CHECK-NEXT: mma_wait %[[ACC]]{{.*}} pending=0
# CHECK-NOT: {{mma_|exp2}}

show("turns", step(attention().scheduled, "mma_start"))
# CHECK-LABEL: [turns]
# CHECK-NOT: {{mma_|pass_turn}}
# CHECK: take_turn
# CHECK-COUNT-2: mma_start
# CHECK-NEXT: pass_turn
# CHECK-NOT: {{mma_start|_turn}}

show("no turns", attention(turns=False).scheduled)
# CHECK-LABEL: [no turns]
# CHECK-NOT: _turn
# CHECK: mma_wait %{{[0-9]+}} pending=1
# CHECK-NOT: _turn

# With a range, a row's valid keys are those before a bound, and no two tiles of indices are compared.
plain_loop = {"causal": True, "pipeline": False, "producer": False, "balance": False}
show("ranges", attention(**plain_loop).scheduled)
# CHECK-LABEL: [ranges]
# CHECK: // ranges: True
# CHECK: %[[KEYS:[0-9]+]] = size dim=N
# CHECK: %[[SEEN:[0-9]+]] = min %[[KEYS]], %{{[0-9]+}} : i32
# CHECK-NEXT: %[[ROUNDED:[0-9]+]] = add %[[SEEN]],
# CHECK-NEXT: %[[STEPS:[0-9]+]] = udiv %[[ROUNDED]],
# CHECK: for %{{[0-9]+}}, %[[STEPS]], {{.*}} dim=N
# CHECK-NOT: = le {{.*}} : bool[M

show("no ranges", attention(**plain_loop, ranges=False).scheduled)
# CHECK-LABEL: [no ranges]
# CHECK-NOT: // ranges: True
# CHECK: %[[KEYS:[0-9]+]] = size dim=N
# CHECK-NOT: min %[[KEYS]],
# CHECK: for {{.*}} dim=N
# CHECK: = le {{.*}} : bool[M
# CHECK-NOT: = le {{.*}} : bool[M

# One select serves the max, the sum and the second product.
show("interior", step(attention(causal=True).scheduled, "mma_start"))
# CHECK-LABEL: [interior]
# CHECK-NOT: {{(select|before) .*N:}}
# CHECK: %[[MASKED:[0-9]+]] = if %{{[0-9]+}} : f32[M
# CHECK: %[[VALID:[0-9]+]] = before {{.*}} dim=N
# CHECK: %[[EDGE:[0-9]+]] = select %[[VALID]], %[[SCORES:[0-9]+]],
# CHECK-NEXT: yield %[[EDGE]]
# CHECK-NEXT: } else {
# CHECK-NEXT: yield %[[SCORES]]
# CHECK: reduce %[[MASKED]], {{.*}} kind=max
# CHECK-NOT: {{(select|before) .*N:}}

unbranched = step(attention(causal=True, interior=False).scheduled, "mma_start")
show("no interior", unbranched, only="if %|select .*N:|kind=max")
# CHECK-LABEL: [no interior]
# CHECK-NEXT: in all: 2 lines
# CHECK: %[[MASKED:[0-9]+]] = select
# CHECK-NEXT: reduce %[[MASKED]], {{.*}} kind=max
# CHECK-NOT: {{if %|select}}

# The loop carries a sum that still has a lane digit along N.
show("lane sums", attention(pipeline=False).scheduled, only="kind=add|= for .*dim=N|yield .*, ")
# CHECK-LABEL: [lane sums]
# CHECK-NEXT: in all: 4 lines
# CHECK: = for
# CHECK: kind=add dim=N : f32[M: 8w@1 2r 8l@4, N: 4l@1]
# CHECK: yield
# CHECK: reduce %{{[0-9]+}} kind=add dim=N : f32[M: 8w@1 2r 8l@4]
# CHECK-NOT: kind=add

show("no lane sums", attention(pipeline=False, lane_sums=False).scheduled, only="kind=add|= for .*dim=N|yield .*, ")
# CHECK-LABEL: [no lane sums]
# CHECK-NEXT: in all: 3 lines
# CHECK: = for
# CHECK: kind=add dim=N : f32[M: 8w@1 2r 8l@4]
# CHECK: yield
# CHECK-NOT: kind=add
