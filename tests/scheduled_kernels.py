"""A GEMM and an attention under any schedule, each run on a machine and compared with torch."""

import torch
from support import assert_close, assert_equal, blank, meta, normal, whole_numbers

import wavegen as wg

B, H, M, N, K, D, E = wg.dims("B H M N K D E")


@wg.kernel(grid={M: 128, N: 256}, loop={K: 64})
def gemm(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N], runs: int):
    """TMA cannot take an empty tensor, so a loop of no steps needs a condition."""

    @wg.iterate(K, init=0.0, where=lambda: runs > 0)
    def product(acc):
        return wg.mma(wg.read(a), wg.read(b), acc)

    wg.write(product, c)


@wg.kernel(grid={B: 1, H: 1, M: 128}, loop={N: 64})
def attention(
    q: wg.Memory[B, H, M, D],
    k: wg.Memory[B, H, N, D],
    v: wg.Memory[B, H, N, E],
    out: wg.Memory[B, H, M, E],
    scale: float,
    *,
    mask: str,
):
    queries, (left, right) = wg.read(q), MASKS[mask]

    def kept():
        ahead = wg.index(N) - (wg.index(M) + wg.size(N) - wg.size(M))
        return (True if left is None else ahead >= -left) & (True if right is None else ahead <= right)

    @wg.iterate(N, init=(-1e30, 0.0, 0.0), where=kept)
    def state(peak, total, acc):
        s = wg.mma(queries, wg.read(k)) * scale
        new_peak = wg.max(s, peak, dim=N)
        p, alpha = wg.exp(s - new_peak), wg.exp(peak - new_peak)
        return new_peak, wg.sum(p, total * alpha, dim=N), wg.mma(p.to(v.dtype), wg.read(v), acc * alpha)

    _, total, acc = state
    wg.write(acc * wg.where(total == 0, 0.0, 1 / total), out)


# How far a query sees to the left and to the right of its diagonal.
MASKS = {"plain": (None, None), "causal": (None, 0), "window": (70, 10)}


def check_gemm(machine, kernel, m, n, k):
    a, b = (whole_numbers(rows, k or 8, dtype=torch.bfloat16) for rows in (m, n))
    c = blank(m, n, dtype=torch.bfloat16)
    machine.run(kernel, a, b, c, k)
    assert_equal(c, (a[:, :k].double() @ b[:, :k].double().T).bfloat16(), f"{m}x{n}x{k}")


def gemm_schedule(kernel=gemm, target="sm_90a"):
    x = meta(512, 512, dtype=torch.bfloat16)
    return kernel.compile(x, x, x, 1, target=target).schedule


def visible(queries, keys, mask):
    left, right = MASKS[mask]
    ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + keys - queries)
    return (ahead >= (-torch.inf if left is None else -left)) & (ahead <= (torch.inf if right is None else right))


def exact_attention(q, k, v, kept):
    scores = (q.double() @ k.double().mT * q.shape[-1] ** -0.5).masked_fill(~kept, -torch.inf)
    return scores.softmax(-1).nan_to_num(0) @ v.double()


def assert_attention_close(out, q, k, v, kept):
    assert_close(out, exact_attention(q, k, v, kept), 2**-7, 1e-2, f"q {tuple(q.shape)}, k {tuple(k.shape)}")


def check_attention(machine, kernel, mask, heads, queries, keys):
    q, k, v = (normal(1, heads, length, 32, dtype=torch.bfloat16) for length in (queries, keys, keys))
    out = blank(1, heads, queries, 32, dtype=torch.bfloat16)
    machine.run(kernel, q, k, v, out, 32**-0.5, mask=mask)
    assert_attention_close(out, q, k, v, visible(queries, keys, mask))


def attention_schedule(kernel, mask, target="sm_90a"):
    x = meta(1, 2, 512, 32, dtype=torch.bfloat16)
    return kernel.compile(x, x, x, x, 1.0, mask=mask, target=target).schedule
