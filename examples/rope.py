"""Rotary position embeddings, in which each element is turned together with its partner. Checked against torch."""

import torch

import wavegen as wg

T, H, D, P = wg.dims("T H D P")


@wg.kernel(grid={T: 1, H: 32})
def rope(
    x: wg.Memory[T, H, D],
    positions: wg.Memory[T, wg.i64],
    cos: wg.Memory[P, D / 2],
    sin: wg.Memory[P, D / 2],
    out: wg.Memory[T, H, D],
    *,
    interleaved,
):
    """Partners are neighbours, as in GPT-J, or half a head apart, as in Llama. A table has each pair's angle."""
    d, half = wg.index(D), wg.size(D) // 2
    partner, pair = (d ^ 1, d // 2) if interleaved else ((d + half) % wg.size(D), d % half)
    c, s = (wg.read(table, at={P: wg.read(positions), D / 2: pair}) for table in (cos, sin))
    own = wg.read(x)
    wg.write(own * c + wg.take(own, at={D: partner}) * wg.where(d < partner, -s, s), out)


def tables(length, depth, device):
    rates = 10000 ** -(torch.arange(0, depth, 2, device=device) / depth)
    angles = torch.arange(length, device=device)[:, None] * rates
    return angles.cos(), angles.sin()


def reference(x, positions, cos, sin, *, interleaved):
    c, s = cos[positions, None], sin[positions, None]
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([a * c - b * s, b * c + a * s], -1 if interleaved else -2).flatten(-2).to(x.dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, positions = torch.randn(100, 8, 128, device=device), torch.randint(4096, (100,), device=device)
    inputs, out = (x, positions, *tables(4096, 128, device)), torch.empty_like(x)
    for interleaved in (False, True):
        rope(*inputs, out, interleaved=interleaved)
        torch.testing.assert_close(out, reference(*inputs, interleaved=interleaved))
    print(f"rope on {device} matches torch")


if __name__ == "__main__":
    main()
