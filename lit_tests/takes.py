# RUN: %python %s | %filecheck %s
"""What a take costs a thread: other names for registers, shuffles, or a trip through shared memory."""

import re

import torch
from cases import K, M, N, meta

import wavegen as wg

D, E = wg.dims("D E")


def count(label, compiled):
    text = compiled.expanded
    found = {op: len(re.findall(rf"(?:= |^ *){op}\b", text, re.M)) for op in ("read", "permute", "store", "load")}
    print(label + ":", ", ".join(f"{number} {op}" for op, number in found.items()))
    print(*(line + "\n" for line in compiled.remarks.splitlines() if "take through" in line), sep="", end="")


@wg.kernel(grid={M: 32})
def add_partner(x: wg.Memory[M, D], out: wg.Memory[M, D], *, positions):
    own = wg.read(x)
    wg.write(own + wg.take(own, at={D: positions(wg.index(D))}), out)


def partners(label, positions, size=128, rows=32):
    kernel = add_partner.configure(grid={M: rows}, waves=4)
    count(label, kernel.compile(meta(64, size), meta(64, size), positions=positions, target="sm_90a"))


# A thread holds four vectors of eight 16-bit numbers, and a shuffle moves two numbers.
partners("neighbours", lambda d: d ^ 1)
partners("halves", lambda d: d ^ 64)
partners("flip", lambda d: 127 - d)
partners("roll", lambda d: (d - 1) % 128)
partners("flip of a row that four waves share", lambda d: 4095 - d, size=4096, rows=1)
# CHECK: neighbours: 4 read, 0 permute, 0 store, 0 load
# CHECK-NEXT: halves: 4 read, 16 permute, 0 store, 0 load
# CHECK-NEXT: flip: 4 read, 16 permute, 0 store, 0 load
# CHECK-NEXT: roll: 4 read, 2 permute, 0 store, 0 load
# CHECK-NEXT: flip of a row that four waves share: 4 read, 0 permute, 2 store, 4 load
# CHECK-NEXT: takes.py:{{[0-9]+}}: take through memory: elements along D go through shared memory, since no layout


@wg.kernel(grid={M: 64})
def multiply_parts(x: wg.Memory[M, D], w: wg.Memory[N, D] | None, out: wg.Memory[M, E], *, positions):
    source, dim = (wg.read(x), D) if w is None else (wg.mma(wg.read(x), wg.read(w)), N)
    first, second = (wg.take(source, at={dim: each}) for each in positions(wg.index(E)))
    wg.write(first * second, out)


for source, w in (("a read", None), ("a product", meta(128, 128))):
    for name, positions in (("halves", lambda e: (e, e + 64)), ("even and odd", lambda e: (2 * e, 2 * e + 1))):
        kernel = multiply_parts.configure(staged_writes=False)
        count(
            f"{name} of {source}", kernel.compile(meta(64, 128), w, meta(64, 64), positions=positions, target="sm_90a")
        )
# CHECK-NEXT: halves of a read: 4 read, 0 permute, 0 store, 0 load
# CHECK-NEXT: even and odd of a read: 4 read, 0 permute, 0 store, 0 load
# CHECK-NEXT: halves of a product: 0 read, 0 permute, 0 store, 0 load
# CHECK-NEXT: even and odd of a product: 0 read, 0 permute, 0 store, 0 load


@wg.kernel(grid={N: 4096})
def look_up(table: wg.Memory[D], codes: wg.Memory[N], out: wg.Memory[N]):
    wg.write(wg.take(wg.read(table), at={D: wg.read(codes)}), out)


# Each of sixteen lanes holds an entry, and each of a thread's 32 elements is one shuffle.
floats = meta(16, dtype=torch.float32), meta(8192, dtype=torch.int32), meta(8192, dtype=torch.float32)
count("a table", look_up.compile(*floats, target="sm_90a"))
# CHECK-NEXT: a table: 9 read, 32 permute, 0 store, 0 load


@wg.kernel(grid={M: 32})
def chosen_weights(scores: wg.Memory[M, D], weights: wg.Memory[M, D], out: wg.Memory[M, K]):
    _, positions = wg.topk(wg.read(scores), dim=D, into=K)
    wg.write(wg.take(wg.read(weights), at={D: positions}), out)


# A thread holds sixteen positions, and four elements along D that each may name.
floats = (meta(64, size, dtype=torch.float32) for size in (64, 64, 8))
count("by topk", chosen_weights.compile(*floats, target="sm_90a"))
# CHECK-NEXT: by topk: 8 read, 64 permute, 0 store, 0 load
