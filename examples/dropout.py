"""Dropout that stores no mask: the backward pass draws the same numbers again. Checked against torch."""

import torch

import wavegen as wg

(N,) = wg.dims("N")


@wg.kernel(grid={N: 4096})
def drop(x: wg.Memory[N], out: wg.Memory[N], seed: int, dropped: int):
    """Of every 256 elements, about `dropped` become 0. A byte for each lets sixteen share one block of random bits."""
    scaled, n = wg.read(x).to(wg.f32) * (256 / (256 - dropped)), wg.index(N)
    kept = wg.random(seed, n >> 32, n, dtype=wg.u8) >= dropped  # a counter has 32 bits
    wg.write(wg.where(kept, scaled, 0), out)


class Dropout(torch.autograd.Function):
    """`Dropout.apply(x, p, seed)`, where `p` is rounded to a multiple of 1/256."""

    @staticmethod
    def forward(context, x, p, seed):
        context.options, out = (p, seed), x.new_empty(x.shape)
        drop(x.reshape(-1), out.view(-1), seed, round(256 * p))
        return out

    @staticmethod
    def backward(context, d_out):
        return Dropout.apply(d_out, *context.options), None, None


def reference(x, kept, p):
    return x * kept / (1 - round(256 * p) / 256)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, d_out = torch.randn(1000, 300, device=device, requires_grad=True), torch.randn(1000, 300, device=device)
    kept = Dropout.apply(torch.ones_like(x), 0.25, 7) != 0
    out = Dropout.apply(x, 0.25, 7)
    out.backward(d_out)
    torch.testing.assert_close(out, reference(x, kept, 0.25))
    torch.testing.assert_close(x.grad, reference(d_out, kept, 0.25))
    print(f"dropout on {device} matches torch, and keeps {kept.float().mean():.1%}")


if __name__ == "__main__":
    main()
