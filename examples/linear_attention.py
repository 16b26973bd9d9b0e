"""Causal linear attention with a decay, in chunks, checked against its recurrence.

    state[t] = exp(log_decay[t]) * state[t - 1] + outer(k[t], v[t])
    out[t] = q[t] @ state[t]

Within a chunk that is a masked product. Between chunks, the loop carries the state.
"""

import torch

import wavegen as wg

B, H, T, Chunk, M, N, D, E = wg.dims("B H T Chunk M N D E")

CHUNK = 64


@wg.kernel(grid={B: 1, H: 1, E: 64}, loop={Chunk: 1})
def linear_attention(
    q: wg.Memory[B, H, T, D],
    k: wg.Memory[B, H, T, D],
    v: wg.Memory[B, H, T, E],
    log_decay: wg.Memory[B, H, T],
    out: wg.Memory[B, H, T, E],
    state: wg.Memory[B, H, D, E],
    chunks: wg.Size[Chunk],
    chunk: wg.Size[M],
):
    """Starts from `state`, and leaves the last one there, so that another call can go on with the sequence."""
    twin = wg.rename(wg.index(M), {M: N})

    @wg.iterate(Chunk, init=wg.read(state).to(wg.f32))
    def last(carried):
        # Past the end, reads give 0: no key, and no decay.
        rows, columns = ({T: wg.index(Chunk) * chunk + within} for within in (wg.index(M), twin))
        queries, keys, values = wg.read(q, at=rows), wg.read(k, at=columns), wg.read(v, at=columns)
        steps = wg.read(log_decay, at=rows)
        at_row, at_end = wg.cumsum(steps, dim=M), wg.sum(steps, dim=M)
        at_column = wg.rename(at_row, {M: N})

        weights = wg.where(twin <= wg.index(M), wg.mma(queries, keys) * wg.exp(at_row - at_column), 0.0)
        from_state = wg.mma(queries, carried.to(q.dtype)) * wg.exp(at_row)
        wg.write(wg.mma(weights.to(v.dtype), values, from_state), out, at=rows)
        return wg.mma(keys, (values * wg.exp(at_end - at_column)).to(k.dtype), carried * wg.exp(at_end))

    wg.write(last, state)


linear_attention = linear_attention.configure(waves=8)  # with 4, a chunk and the state outgrow the registers


def chunked(q, k, v, log_decay, state):
    out, state = torch.empty_like(v), state.clone()
    linear_attention(q, k, v, log_decay, out, state, -(-q.shape[2] // CHUNK), CHUNK)
    return out, state


def recurrent(q, k, v, log_decay, state):
    out = torch.empty_like(v)
    for t in range(q.shape[2]):
        state = log_decay[:, :, t, None, None].exp() * state + k[:, :, t, :, None] * v[:, :, t, None]
        out[:, :, t] = (q[:, :, t, :, None] * state).sum(2)
    return out, state


def main():
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    q, k, v = torch.randn(3, 2, 4, 200, 64, device=device, dtype=dtype) / 4
    inputs = q, k, v, -0.1 * torch.rand(2, 4, 200, device=device), torch.zeros(2, 4, 64, 64, device=device)
    results, expected = chunked(*inputs), recurrent(*(x.double() for x in inputs))
    for ours, exact in zip(results, expected):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=3e-2 if device == "cuda" else 1e-4)
    error = (results[0] - expected[0]).abs().max()
    print(f"linear_attention on {device} matches torch: the largest error is {error:.1e}")


if __name__ == "__main__":
    main()
