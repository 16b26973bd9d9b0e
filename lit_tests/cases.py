"""The kernels that the lit tests compile, and ways to print parts of a stage.

`CHECK-COUNT` is a lower bound, so a `CHECK-NOT` follows each. One cannot also stand before it, since filecheck, unlike
LLVM's, holds a `CHECK-NOT` against the next match too. Such cases print only the lines in question, and their number.
"""

import re
from dataclasses import replace

import torch

import examples.attention
import examples.gemm
import wavegen as wg
from wavegen.targets import TARGETS

M, N, K = wg.dims("M N K")

CPU = replace(TARGETS["cpu"], vector_bytes=32)  # whatever the host has
AVX512 = replace(CPU, vector_bytes=64)

# The examples' kernels, with the tiles that large problems get.
gemm_kernel = wg.kernel(examples.gemm.gemm.__wrapped__, grid={M: 128, N: 256}, loop={K: 64})
attention_kernel = wg.kernel(
    examples.attention.attention.__wrapped__, grid={**dict.fromkeys(wg.dims("B H"), 1), M: 128}, loop={N: 128}
)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def gemm(target="sm_90a", dtype=torch.bfloat16, **options):
    x = meta(1024, 1024, dtype=dtype)
    return gemm_kernel.configure(**options).compile(x, x, x, target=target)


def attention(target="sm_90a", causal=False, **options):
    """At head dim 64, in tiles of 128 queries by 128 keys unless configured."""
    x = meta(2, 4, 1024, 64)
    return attention_kernel.configure(**options).compile(x, x, x, x, 0.125, causal=causal, target=target)


@wg.kernel(grid={M: 64, N: 64}, loop={K: 64})
def decaying_gemm(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N], decay: float):
    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(a), wg.read(b), acc * decay)

    wg.write(product, c)


def scaled_gemm(target, **options):
    x = meta(1024, 1024)
    return decaying_gemm.configure(**options).compile(x, x, x, 0.5, target=target)


@wg.kernel(grid={M: 16}, loop={N: 32})
def largest_product(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M]):
    rows = wg.read(a)

    @wg.iterate(N, init=-1e30)
    def peak(so_far):
        return wg.max(wg.mma(rows, wg.read(b)), so_far, dim=N)

    wg.write(peak, out)


def tiled_max(rows, columns):
    """One wave of sm_80, whose fragments are 16 rows by 8 columns. Masks stay in line, so that sources can be named."""
    kernel = largest_product.configure(grid={M: rows}, loop={N: columns}, waves=1, interior=False)
    return kernel.compile(meta(256, 16), meta(256, 16), meta(256), target="sm_80")


def show(label, text, only=None):
    if only:
        lines = [line for line in text.splitlines() if re.search(only, line)]
        text = "\n".join([f"in all: {len(lines)} lines", *lines])
    print(f"[{label}]\n{text}")


def step(text, op):
    """The innermost loop that holds this op, from its first line to its last."""
    lines, loops = text.splitlines(), []
    for first, line in enumerate(lines):
        if re.search(r"\bfor %", line):
            closing = line[: len(line) - len(line.lstrip())] + "}"
            last = next(place for place in range(first, len(lines)) if lines[place].startswith(closing))
            loops.append("\n".join(lines[first : last + 1]))
    return min((loop for loop in loops if op in loop), key=len)
