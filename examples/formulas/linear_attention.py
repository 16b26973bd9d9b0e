"""Causal linear attention with a decay for each head. The sequence comes in chunks: C counts them, and M is within one.

state[t] = exp(log_decay) * state[t - 1] + outer(k[t], v[t])
out[t] = q[t] @ state[t]
"""

import wavegen as wg

B, H, C, M, N, D, E = wg.dims("B H C M N D E")


@wg.function
def linear_attention(
    q: wg.Memory[B, H, C, M, D], k: wg.Memory[B, H, C, M, D], v: wg.Memory[B, H, C, M, E], log_decay: wg.Memory[H]
) -> wg.Memory[B, H, C, M, E]:
    queries, keys, values = wg.read(q), wg.rename(wg.read(k), {M: N}), wg.rename(wg.read(v), {M: N})
    rate, row, column, length = wg.read(log_decay).to(wg.f32), wg.index(M), wg.index(N), wg.size(M)

    weights = wg.mma(queries, keys, dim=D) * wg.exp(wg.where(column <= row, rate * (row - column), -float("inf")))
    added = wg.mma(keys, (values * wg.exp(rate * (length - 1 - column))).to(k.dtype), dim=N)
    states = wg.cumsum(added, dim=C, decay=wg.exp(rate * length))
    earlier = wg.take(states, at={C: wg.index(C) - 1}).to(q.dtype)
    from_earlier = wg.mma(queries, earlier, dim=D) * wg.exp(rate * (row + 1))
    return wg.mma(weights.to(v.dtype), values, from_earlier, dim=N).to(v.dtype)
