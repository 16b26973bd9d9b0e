"""A gated linear recurrence with one state a channel, as in Hawk or minGRU, checked against its definition.

    out[t] = decay[t] * out[t - 1] + x[t]

Each chunk of steps is one scan, and the loop carries the last state into the next. Memory is read and written once.
"""

import torch

import wavegen as wg

B, C, T, Chunk, Step = wg.dims("B C T Chunk Step")


@wg.kernel(grid={B: 1, C: 4}, loop={Chunk: 1})
def scan_chunks(
    x: wg.Memory[B, C, T],
    decay: wg.Memory[B, C, T],
    out: wg.Memory[B, C, T],
    chunks: wg.Size[Chunk],
    chunk: wg.Size[Step],
):
    step = wg.index(Step)

    @wg.iterate(Chunk, init=0.0)
    def _(state):
        at = {T: wg.index(Chunk) * chunk + step}
        inputs, decays = wg.read(x, at=at).to(wg.f32), wg.read(decay, at=at)
        states = wg.cumsum(wg.where(step == 0, decays * state + inputs, inputs), dim=Step, decay=decays)
        wg.write(states, out, at=at)
        return wg.sum(wg.where(step == chunk - 1, states, 0.0), dim=Step)


# A tile is long along the axis that is contiguous, so that it takes whole lines of the cache.
channels_last = scan_chunks.configure(grid={C: 64})


def gated_recurrence(x, decay):
    """Along the last axis. The steps or the channels may be contiguous."""
    kernel, chunk = (channels_last, 64) if x.stride(1) == 1 else (scan_chunks, 512)
    kernel(x, decay, out := torch.empty_like(x), -(-x.shape[2] // chunk), chunk)
    return out


def reference(x, decay):
    out, state = torch.empty_like(x), x.new_zeros(x.shape[:2], dtype=torch.promote_types(x.dtype, torch.float32))
    for t in range(x.shape[2]):
        out[..., t] = state = decay[..., t] * state + x[..., t]
    return out


def main():
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    x = torch.randn(2, 100, 1200, device=device, dtype=dtype)
    decay = torch.sigmoid(torch.randn_like(x) + 3)
    out, expected = gated_recurrence(x, decay), reference(x.double(), decay.double())
    torch.testing.assert_close(out.double(), expected, rtol=1e-2, atol=1e-4)
    print(f"gated_recurrence on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
