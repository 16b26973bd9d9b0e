# RUN: %python %s | %filecheck %s
"""What folds, scans and rankings cost: shuffles for each bit of the lanes, and one total for each wave."""

import re
from collections import Counter

import torch
from cases import K, M, N, meta, show

import wavegen as wg

(D,) = wg.dims("D")


@wg.kernel(grid={M: 4})
def along_rows(x: wg.Memory[M, N], out: wg.Memory[M, N], *, op):
    wg.write(op(wg.read(x)), out)


@wg.kernel(grid={M: 64})
def router(a: wg.Memory[M, D], b: wg.Memory[N, D], out: wg.Memory[M, K]):
    wg.write(wg.topk(wg.mma(wg.read(a), wg.read(b)), dim=N, into=K)[1], out)


def compiled(op, rows, length, target="sm_90a", transposed=False):
    x = meta(length, 256, dtype=torch.float32).T if transposed else meta(256, length, dtype=torch.float32)
    return along_rows.configure(grid={M: rows}, waves=4).compile(x, x, op=op, target=target)


def count(label, kernel, *ops):
    """Of one thread. Arithmetic counts only on floats."""
    lines = [line for line in kernel.expanded.splitlines() if not re.search(r"= (add|mul|select) .*i32$", line)]
    counts = Counter(match[1] for line in lines if (match := re.match(r"\s*(?:%\d+ = )?(\w+)", line)))
    show(label, " ".join(f"{op}={counts[op]}" for op in ("shuffle", "store", "barrier", *ops)) + ".")


def argmax(x):
    return wg.argmax(x, dim=N)


def cumsum(x):
    return wg.cumsum(x, dim=N)


def decayed(x):
    return wg.cumsum(x, dim=N, decay=x, reverse=True)


show("the traced ops", compiled(lambda x: decayed(x) + argmax(x), 4, 128).graph, only="cumsum|argmax")
# CHECK-LABEL: [the traced ops]
# CHECK-NEXT: in all: 2 lines
# CHECK-NEXT: = cumsum %[[X:[0-9]+]], %[[X]] dim=N reverse=True : f32[M, N]
# CHECK-NEXT: = argmax %[[X]] dim=N : f32[M], i64[M]

# A value and a position for each of five bits, however long the row is.
count("argmax in a wave", compiled(argmax, 4, 128))
count("argmax of a longer row", compiled(argmax, 4, 1024))
count("argmax in 64 lanes", compiled(argmax, 4, 1024, "gfx942"))
count("argmax across waves", compiled(argmax, 1, 4096))
count("argmax in groups of 8", compiled(lambda x: wg.argmax(x, dim=N % 8), 4, 128))
# CHECK-LABEL: [argmax in a wave]
# CHECK-NEXT: shuffle=10 store=0 barrier=0.
# CHECK-LABEL: [argmax of a longer row]
# CHECK-NEXT: shuffle=10 store=0 barrier=0.
# CHECK-LABEL: [argmax in 64 lanes]
# CHECK-NEXT: shuffle=12 store=0 barrier=0.
# CHECK-LABEL: [argmax across waves]
# CHECK-NEXT: shuffle=10 store=2 barrier=1.
# CHECK-LABEL: [argmax in groups of 8]
# CHECK-NEXT: shuffle=2 store=0 barrier=0.

# Five shuffles for each run of four neighbours. The waves' totals come from the same shuffles, and the last decay
# needs none.
count("cumsum in a wave", compiled(cumsum, 4, 128))
count("cumsum with a decay", compiled(decayed, 4, 128))
count("cumsum of 4096", long := compiled(cumsum, 1, 4096), "add")
count("cumsum of 8192", compiled(cumsum, 1, 8192), "add")
# CHECK-LABEL: [cumsum in a wave]
# CHECK-NEXT: shuffle=5 store=0 barrier=0.
# CHECK-LABEL: [cumsum with a decay]
# CHECK-NEXT: shuffle=9 store=0 barrier=0.
# CHECK-LABEL: [cumsum of 4096]
# CHECK-NEXT: shuffle=40 store=1 barrier=1 add=192.
# CHECK-LABEL: [cumsum of 8192]
# CHECK-NEXT: shuffle=80 store=1 barrier=1 add=384.

show("each wave holds one stretch", long.scheduled, only="= scan|store|load")
# CHECK-LABEL: [each wave holds one stretch]
# CHECK-NEXT: in all: 4 lines
# CHECK-NEXT: %[[TOTALS:[0-9]+]] = scan %[[X:[0-9]+]] dim=N combiner=add totals=True : f32[N: 4w@1]
# CHECK-NEXT: store %[[TOTALS]]
# CHECK-NEXT: %[[ALL:[0-9]+]] = load {{.*}} : f32[N: 4r]
# CHECK-NEXT: = scan %[[X]], %[[ALL]] dim=N combiner=add : f32[N: 4w@1 8r 32l@1 4r]

count("across the contiguous dim, a thread holds neighbours", compiled(cumsum, 128, 64, transposed=True))
# CHECK-LABEL: [across the contiguous dim, a thread holds neighbours]
# CHECK-NEXT: shuffle=0 store=1 barrier=1.

# One round for two rows, each of which four lanes share.
top = router.compile(meta(256, 64), meta(64, 64), meta(256, 8, dtype=torch.int32), target="sm_90a")
count("topk stays in a product's layout", top, "load")
# CHECK-LABEL: [topk stays in a product's layout]
# CHECK-NEXT: shuffle=8 store=0 barrier=0 load=0.

sort = compiled(lambda x: wg.topk(x, dim=N, into=N)[0], 1, 4096)
show("a sort has one step, in two loops", sort.scheduled, only="for %|fold|load_at")
# CHECK-LABEL: [a sort has one step, in two loops]
# CHECK-NEXT: in all: 5 lines
# CHECK-NEXT: = for
# CHECK-NEXT: = for
# CHECK-COUNT-3: = load_at
