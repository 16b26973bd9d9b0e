"""A mixture-of-experts layer: each run of rows is multiplied by its own expert's weights. Checked against torch."""

import itertools

import torch

import wavegen as wg

Piece, Cut, Expert, Row, M, N, K = wg.dims("Piece Cut Expert Row M N K")

BLOCK = 128


@wg.kernel(grid={Piece: 1, M: BLOCK, N: 256}, loop={K: 64})
def multiply_pieces(
    x: wg.Memory[Row, K],
    weights: wg.Memory[Expert, N, K],
    out: wg.Memory[Row, N],
    cuts: wg.Memory[Cut, wg.i32],
    experts: wg.Memory[Piece, wg.i32],
    block: wg.Size[M],
):
    """Piece p has the rows from `cuts[p]` up to `cuts[p + 1]`: at most `block`, and all of one expert."""
    first, end = (wg.read(cuts, at={Cut: wg.index(Piece) + side}) for side in (0, 1))
    rows, expert = first + wg.index(M), wg.read(experts)

    @wg.iterate(K, init=0.0, where=first < end)
    def product(acc):
        return wg.mma(wg.read(x, at={Row: rows}), wg.read(weights, at={Expert: expert}), acc)

    @wg.when(rows < end)
    def _():
        wg.write(product, out, at={Row: rows})


# A piece is one tile high, so it has no neighbour to share its weights with.
multiply_pieces = multiply_pieces.configure(cluster=1)


def grouped_gemm(x, weights, offsets):
    """`x[a:b] @ weights[e].T` with `a, b = offsets[e : e + 2]`, and 0 in other rows. The host never reads `offsets`."""
    blocks = torch.arange(0, len(x) + BLOCK, BLOCK, dtype=torch.int32, device=x.device)
    cuts = torch.cat([offsets, blocks]).clamp(0, len(x)).sort().values
    experts = torch.searchsorted(offsets, cuts[:-1], right=True, out_int32=True) - 1
    multiply_pieces(x, weights, out := x.new_empty(len(x), weights.shape[1]), cuts, experts, BLOCK)
    return out


def reference(x, weights, offsets):
    out = x.new_zeros(len(x), weights.shape[1])
    for weight, (first, end) in zip(weights, itertools.pairwise(offsets.tolist())):
        out[first:end] = x[first:end] @ weight.T
    return out


def main():
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    offsets = torch.tensor([0, 300, 300, 301, 1000], device=device, dtype=torch.int32)
    x = torch.randn(1000, 520, device=device, dtype=dtype)
    weights = torch.randn(4, 600, 520, device=device, dtype=dtype) * 520**-0.5
    out, expected = grouped_gemm(x, weights, offsets), reference(x.double(), weights.double(), offsets)
    torch.testing.assert_close(out.double(), expected, rtol=1e-2, atol=1e-3)
    print(f"grouped_gemm on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
