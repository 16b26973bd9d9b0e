# RUN: %python %s | %filecheck %s
"""A function's formula, its plan, and the kernels that are derived from it."""

import re
from collections import Counter

from cases import meta, show

from examples.demo import attention
from examples.formulas.layers import swiglu_mlp
from examples.formulas.norms import layer_norm


def count(label, graph):
    """The ops of the one loop's step that cost the most."""
    (step,) = re.findall(r"iterate .*\n((?: {4}.*\n)+)", graph)
    ops = Counter(re.findall(r"^ *(?:%\d+ = )?(\w+)", step.replace("exp2", "exp"), re.M))
    print(label + ":", ", ".join(f"{ops[op]} {op}" for op in ("where", "read", "mma", "reduce", "exp", "div", "write")))


x = meta(2, 4, 4096, 128)
planned = attention.compile(x, x, x, 0.125, target="sm_90a")

show("formula", planned.formula, only=r"= (?!index|constant)|formula|yield")
# CHECK-LABEL: [formula]
# CHECK-NEXT: in all: 18 lines
# CHECK-NEXT: formula attention(q: bf16[B, H, M, D], {{.*}}) -> (result0: bf16[B, H, M, E]) {
# CHECK-NEXT: %[[SCALE:[0-9]+]] = argument name=scale : f32
# CHECK-NEXT: %[[Q:[0-9]+]] = read {{.*}} tensor=q : bf16[B, D, H, M]
# CHECK-NEXT: %[[K:[0-9]+]] = read {{.*}} tensor=k : bf16[B, D, H, N]
# CHECK-NEXT: %[[QK:[0-9]+]] = mma %[[Q]], %[[K]] dim=D : f32[B, H, M, N]
# CHECK-NEXT: %[[SCALED:[0-9]+]] = mul %[[QK]], %[[SCALE]]
# CHECK-NEXT: %[[VISIBLE:[0-9]+]] = le {{.*}} : bool[M, N]
# CHECK-NEXT: %[[S:[0-9]+]] = select %[[VISIBLE]], %[[SCALED]],
# CHECK-NEXT: %[[PEAK:[0-9]+]] = reduce %[[S]] kind=max dim=N : f32[B, H, M]
# CHECK-NEXT: %[[SHIFTED:[0-9]+]] = sub %[[S]], %[[PEAK]]
# CHECK-NEXT: %[[WEIGHTS:[0-9]+]] = exp %[[SHIFTED]]
# CHECK-NEXT: %[[TOTAL:[0-9]+]] = reduce %[[WEIGHTS]] kind=add dim=N : f32[B, H, M]
# CHECK-NEXT: %[[P:[0-9]+]] = div %[[WEIGHTS]], %[[TOTAL]] : f32[B, H, M, N]
# CHECK-NEXT: %[[NARROW:[0-9]+]] = cast %[[P]] : bf16[B, H, M, N]
# CHECK-NEXT: %[[V:[0-9]+]] = read {{.*}} tensor=v : bf16[B, E, H, N]
# CHECK-NEXT: %[[PV:[0-9]+]] = mma %[[NARROW]], %[[V]] dim=N : f32[B, E, H, M]
# CHECK-NEXT: %[[OUT:[0-9]+]] = cast %[[PV]] : bf16[B, E, H, M]
# CHECK-NEXT: yield %[[OUT]]

show("plan", str(planned), only=".")
# CHECK-LABEL: [plan]
# CHECK-NEXT: in all: 8 lines
# CHECK-NEXT: forward:
# CHECK-NEXT: kernel attention: grid [B, H, M]; loop [N]; whole [D, E]
# CHECK-NEXT: reads q, k, v
# CHECK-NEXT: writes result0
# CHECK-NEXT: pass over N, where bool[M, N]
# CHECK-NEXT: carries max f32[B, H, M]
# CHECK-NEXT: carries sum f32[B, H, M], scaled by exp(rate * (old max - new max))
# CHECK-NEXT: carries mma f32[B, E, H, M], scaled by exp(rate * (old max - new max))

# One factor scales both sums, the mask is the loop's condition, and the division comes last.
(kernel,) = planned.kernels
show("rescaling", kernel.graph)
count("forward", kernel.graph)
# CHECK-LABEL: [rescaling]
# CHECK: iterate {{.*}} (%[[OLD:[0-9]+]]: f32[M], %[[TOTAL:[0-9]+]]: f32[M], %[[ACC:[0-9]+]]: f32[E, M]) {
# CHECK: %[[VISIBLE:[0-9]+]] = le {{.*}} : bool[M, N]
# CHECK-NEXT: where %[[VISIBLE]]
# CHECK: %[[S:[0-9]+]] = mma {{.*}} dim=D : f32[M, N]
# CHECK-NEXT: %[[NEW:[0-9]+]] = reduce %[[S]], %[[OLD]] kind=max dim=N : f32[M]
# CHECK: %[[SHIFT:[0-9]+]] = select {{.*}}, %[[NEW]] : f32[M]
# CHECK-NEXT: %[[BELOW:[0-9]+]] = sub %[[S]], %[[SHIFT]] : f32[M, N]
# CHECK-NEXT: %[[EXPONENT:[0-9]+]] = mul %[[BELOW]], %[[RATE:[0-9]+]] : f32[M, N]
# CHECK-NEXT: %[[WEIGHTS:[0-9]+]] = exp %[[EXPONENT]]
# CHECK-NEXT: %[[DROP:[0-9]+]] = sub %[[OLD]], %[[SHIFT]] : f32[M]
# CHECK-NEXT: %[[SCALED_DROP:[0-9]+]] = mul %[[DROP]], %[[RATE]] : f32[M]
# CHECK-NEXT: %[[FACTOR:[0-9]+]] = exp %[[SCALED_DROP]]
# CHECK-NEXT: %[[SCALED_TOTAL:[0-9]+]] = mul %[[TOTAL]], %[[FACTOR]]
# CHECK-NEXT: %[[NEXT_TOTAL:[0-9]+]] = reduce %[[WEIGHTS]], %[[SCALED_TOTAL]] kind=add dim=N
# CHECK-NEXT: %[[SCALED_ACC:[0-9]+]] = mul %[[ACC]], %[[FACTOR]]
# CHECK-NEXT: %[[NARROW:[0-9]+]] = cast %[[WEIGHTS]] : bf16[M, N]
# CHECK: %[[NEXT_ACC:[0-9]+]] = mma %[[NARROW]], %{{[0-9]+}}, %[[SCALED_ACC]] dim=N
# CHECK-NEXT: yield %[[NEW]], %[[NEXT_TOTAL]], %[[NEXT_ACC]]
# CHECK: div {{.*}} : f32[E, M]
# CHECK: tensor=result0
# CHECK: forward: 1 where, 2 read, 2 mma, 2 reduce, 2 exp, 0 div, 0 write

trained = meta(2, 4, 4096, 128).requires_grad_()
planned = attention.compile(trained, trained, trained, 0.125, target="sm_90a")

show("both passes", str(planned), only=r"kernel|bytes|backward|carries")
# CHECK-LABEL: [both passes]
# CHECK-NEXT: in all: 19 lines
# CHECK-NEXT: kernel attention: grid [B, H, M]; loop [N]; whole [D, E]
# CHECK: kept for the backward pass:
# CHECK-NEXT: q: bf16[B, H, M, D], 8388608 bytes
# CHECK-NEXT: k: bf16[B, H, N, D], 8388608 bytes
# CHECK-NEXT: v: bf16[B, H, N, E], 8388608 bytes
# CHECK-NEXT: result0: bf16[B, H, M, E], 8388608 bytes
# CHECK-NEXT: kept0: f32[B, H, M], 131072 bytes
# CHECK-NEXT: kept1: f32[B, H, M], 131072 bytes
# CHECK-NEXT: backward:
# CHECK-NEXT: temporary temporary0: f32[B, H, M], 131072 bytes
# CHECK-NEXT: kernel attention_backward_0: grid [B, H, M]; loop []; whole [E]
# CHECK-NEXT: kernel attention_backward_1: grid [B, H, M]; loop [N]; whole [D, E]
# CHECK-NEXT: carries mma f32[B, D, H, M]{{$}}
# CHECK-NEXT: kernel attention_backward_2: grid [B, H, N]; loop [M]; whole [D, E]
# CHECK-NEXT: carries mma f32[B, D, H, N]{{$}}
# CHECK-NEXT: carries mma f32[B, E, H, N]{{$}}

# The maximum's gradient has cancelled, and what was kept makes the weights with one exponential. Nothing is rescaled.
rows, queries, keys = planned.backward_kernels
show("the queries' gradient", queries.graph)
count("queries", queries.graph)
count("keys and values", keys.graph)
# CHECK-LABEL: [the queries' gradient]
# CHECK: %[[DELTA:[0-9]+]] = read {{.*}} tensor=temporary0 : f32[M]
# CHECK: %[[D_OUT:[0-9]+]] = read {{.*}} tensor=upstream0 : bf16[E, M]
# CHECK: %[[SUM:[0-9]+]] = iterate {{.*}} dim=N : f32[D, M] (%[[ACC:[0-9]+]]: f32[D, M]) {
# CHECK: %[[K:[0-9]+]] = read {{.*}} tensor=k
# CHECK: %[[D_P:[0-9]+]] = mma %[[D_OUT]], %{{[0-9]+}} dim=E : f32[M, N]
# CHECK: %[[P:[0-9]+]] = exp2 {{.*}} : f32[M, N]
# CHECK-NEXT: %[[CENTRED:[0-9]+]] = sub %[[D_P]], %[[DELTA]]
# CHECK-NEXT: %[[D_S:[0-9]+]] = mul %[[CENTRED]], %[[P]]
# CHECK-NEXT: %[[NARROW:[0-9]+]] = cast %[[D_S]] : bf16[M, N]
# CHECK-NEXT: %[[NEXT:[0-9]+]] = mma %[[NARROW]], %[[K]], %[[ACC]] dim=N
# CHECK-NEXT: yield %[[NEXT]]
# CHECK: mul %[[SUM]], {{.*}} : f32[D, M]
# CHECK: queries: 1 where, 2 read, 3 mma, 0 reduce, 1 exp, 0 div, 0 write
# CHECK-NEXT: keys and values: 1 where, 5 read, 4 mma, 0 reduce, 1 exp, 0 div, 0 write

(values,) = attention.compile(x, x, trained, 0.125, target="sm_90a").backward_kernels
count("values alone", values.graph)
# CHECK-NEXT: values alone: 1 where, 4 read, 2 mma, 0 reduce, 1 exp, 0 div, 0 write

# A variance depends on its mean in a way that no factor mends, so the row is held whole, or else read again.
for length in (4096, 1 << 20):
    planned = layer_norm.compile(meta(16384, length), meta(length), meta(length), target="sm_90a")
    show(f"layer norm of {length}", str(planned), only="kernel|pass|carries|temporary")
# CHECK-LABEL: [layer norm of 4096]
# CHECK-NEXT: in all: 1 lines
# CHECK-NEXT: kernel layer_norm: grid [M]; loop []; whole [N]
# CHECK-LABEL: [layer norm of 1048576]
# CHECK-NEXT: in all: 6 lines
# CHECK-NEXT: kernel layer_norm: grid [M]; loop [N]; whole []
# CHECK-NEXT: pass over N
# CHECK-NEXT: carries sum f32[M]{{$}}
# CHECK-NEXT: pass over N
# CHECK-NEXT: carries sum f32[M]{{$}}
# CHECK-NEXT: pass over N

for rows, width, hidden in ((131072, 256, 1024), (8192, 4096, 14336)):
    weights = meta(hidden, width), meta(hidden, width), meta(width, hidden)
    planned = swiglu_mlp.compile(meta(rows, width), *weights, target="sm_90a")
    show(f"MLP of width {width}", str(planned), only="kernel|bytes")
# CHECK-LABEL: [MLP of width 256]
# CHECK-NEXT: in all: 1 lines
# CHECK-NEXT: kernel swiglu_mlp: grid [M]; loop [F]; whole [K]
# CHECK-LABEL: [MLP of width 4096]
# CHECK-NEXT: in all: 3 lines
# CHECK-NEXT: temporary temporary0: bf16[M, F], 234881024 bytes
# CHECK-NEXT: kernel swiglu_mlp_0: grid [M, F]; loop [K]; whole []
# CHECK-NEXT: kernel swiglu_mlp_1: grid [M, K]; loop [F]; whole []
