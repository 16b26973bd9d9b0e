"""Groups along a dim: repeats, and reductions and products within groups, under every kind of tile."""

import pytest
import torch
from support import assert_equal, blank, whole_numbers

import wavegen as wg

M, N, K, P, J = wg.dims("M N K P J")


def groups(size, length):
    return -(-size // length)


def spread(x, length, size, axis=-1):
    return x.repeat_interleave(length, axis).narrow(axis, 0, size)


def in_groups(x, length, fill=0):
    """With a new last axis for the positions within a group."""
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % length), value=fill).unflatten(-1, (-1, length))


def over_k(kind, body, where=None):
    if kind == "loop":
        wg.iterate(K, where=where)(body)
    elif where:
        wg.when(where())(body)
    else:
        body()


def schedule(kind, tile):
    return {"grid": {M: 8, K: tile} if kind == "grid" else {M: 8}, "loop": {K: tile} if kind == "loop" else {}}


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("kind", "tile"),
    [("grid", 8), sweep("grid", 96), sweep("grid", 1), sweep("loop", 16), sweep("loop", 64), sweep("whole", 0)],
)
def test_a_value_repeats_over_its_groups(machine, kind, tile):
    @wg.kernel(**schedule(kind, tile))
    def scale(x: wg.Memory[M, K], fine: wg.Memory[M, K / 4], coarse: wg.Memory[M / 2, K / 32], out: wg.Memory[M, K]):
        def body():
            both = wg.read(fine) * wg.read(coarse) + wg.index(K / 4) + wg.size(K / 32)
            wg.write(wg.read(x) * both, out)

        over_k(kind, body)

    x, fine, coarse, out = whole_numbers(11, 101), whole_numbers(11, 26), whole_numbers(6, 4), blank(11, 101)
    machine.run(scale, x, fine, coarse, out)
    both = spread(fine, 4, 101) * spread(spread(coarse, 32, 101), 2, 11, 0) + torch.arange(101) // 4 + 4
    assert_equal(out, x * both)


@pytest.mark.parametrize(
    ("kind", "tile"), [("grid", 128), sweep("grid", 8), sweep("loop", 96), sweep("loop", 1024), sweep("whole", 0)]
)
def test_reductions_within_groups(machine, kind, tile):
    @wg.kernel(**schedule(kind, tile))
    def fold(x: wg.Memory[M, K], peaks: wg.Memory[M, K / 32], sums: wg.Memory[M, K / 32], out: wg.Memory[M, K]):
        def body():
            tile = wg.read(x)
            wg.write(wg.max(tile, dim=K % 32), peaks)
            wg.write(wg.sum(wg.sum(tile, dim=K % 2), wg.index(K / 32), dim=K % 32), sums)
            wg.write(tile - wg.min(tile, dim=K % 8), out)

        over_k(kind, body)

    x, peaks, sums, out = whole_numbers(11, 165, low=-90, high=-1), blank(11, 6), blank(11, 6), blank(11, 165)
    machine.run(fold, x, peaks, sums, out)
    assert_equal(peaks, in_groups(x, 32, -100).amax(-1))
    assert_equal(sums, in_groups(x, 32).sum(-1) + torch.arange(6))
    assert_equal(out, x - spread(in_groups(x, 8, 0).amin(-1), 8, 165))


@wg.kernel(grid={M: 128, N: 128}, loop={K: 128})
def block_fp8(
    a: wg.Memory[M, K],
    b: wg.Memory[N, K],
    a_scales: wg.Memory[M, K / 128],
    b_scales: wg.Memory[N / 128, K / 128],
    out: wg.Memory[M, N],
):
    @wg.iterate(K, init=0.0)
    def product(acc):
        parts = wg.mma(wg.read(a), wg.read(b), dim=K % 128) * wg.read(a_scales) * wg.read(b_scales)
        return wg.sum(parts, acc, dim=K / 128)

    wg.write(product, out)


@pytest.mark.parametrize("tiles", [(64, 64, 128), sweep((128, 256, 256))])
def test_a_product_within_groups(machine, tiles):
    a, b = (whole_numbers(rows, 272, dtype=torch.float8_e4m3fn, low=-2, high=3) for rows in (20, 140))
    a_scales, b_scales, out = whole_numbers(20, 3), whole_numbers(2, 3), blank(20, 140)
    kernel = block_fp8.configure(grid={M: tiles[0], N: tiles[1]}, loop={K: tiles[2]})
    machine.run(kernel, a, b, a_scales, b_scales, out)
    left, right = a.float() * spread(a_scales, 128, 272), b.float() * spread(spread(b_scales, 128, 272), 128, 140, 0)
    assert_equal(out, left @ right.T)


@pytest.mark.parametrize(("kind", "length"), [("whole", 16), sweep("loop", 4), sweep("grid", 16), sweep("whole", 64)])
def test_each_groups_product_is_a_value(machine, kind, length):
    @wg.kernel(**schedule(kind, 32))
    def parts(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M, N, K / length]):
        over_k(kind, lambda: wg.write(wg.mma(wg.read(a), wg.read(b), wg.index(K / length), dim=K % length), out))

    a, b = (whole_numbers(rows, 41, dtype=torch.float16) for rows in (11, 7))
    machine.run(parts, a, b, out := blank(11, 7, groups(41, length)))
    expected = torch.einsum("mgk,ngk->mng", in_groups(a.float(), length), in_groups(b.float(), length))
    assert_equal(out, expected + torch.arange(groups(41, length)))
