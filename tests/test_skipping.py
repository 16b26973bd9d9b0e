"""Users' kernels whose `where` reads a mask, given as a plain tensor or as a wg.BlockMask, frozen or not."""

from functools import cache

import pytest
import torch
from support import SIMULATED, assert_equal, blank, frozen, guarded, meta, whole_numbers

import wavegen as wg
from wavegen.ir import Summary
from wavegen.runtime.calling import variant

B, M, N, D = wg.dims("B M N D")

FORMS = pytest.mark.parametrize("form", [torch.as_tensor, wg.BlockMask, frozen], ids=["tensor", "BlockMask", "frozen"])


def masked_product(
    a: wg.Memory[M, D],
    b: wg.Memory[N, D],
    mask: wg.Memory[B, M, N],
    by_rows: wg.Memory[B, M, D],
    by_columns: wg.Memory[B, N, D],
):
    """`(a @ b.T * mask) @ b`, or the same for the transpose."""
    dim, held, walked, out = (N, a, b, by_rows) if by_columns is None else (M, b, a, by_columns)

    @wg.iterate(dim, init=0.0, where=lambda: wg.read(mask))
    def total(acc):
        return wg.mma(wg.mma(wg.read(held), wg.read(walked)).to(wg.f16), wg.read(walked), acc, dim=dim)

    wg.write(total, out)


@cache
def product_kernel(along, across, step):
    return wg.kernel(masked_product, grid={B: 1, M if along == N else N: across}, loop={along: step})


def check_product(run, form, mask, along, tiles=(64, 64)):
    batch, rows, columns = mask.shape
    a, b = (whole_numbers(count, 32, dtype=torch.float16) for count in (rows, columns))
    scores = a.double() @ b.double().T * mask
    expected = scores @ b.double() if along == N else scores.mT @ a.double()
    out = blank(batch, rows if along == N else columns, 32)
    run(product_kernel(along, *tiles), a, b, form(mask), *((out, None) if along == N else (None, out)))
    assert_equal(out, expected)


def in_blocks(kinds, size):
    """0 is an empty block, 1 a full one and 2 a mixed one."""
    kinds = torch.as_tensor(kinds).repeat_interleave(size, -2).repeat_interleave(size, -1)
    return torch.where(kinds == 2, torch.rand(kinds.shape) < 0.3, kinds == 1)


KINDS = [[[1, 0, 2, 1], [0, 0, 0, 0], [1, 1, 0, 1]], [[0, 0, 0, 2], [1, 1, 0, 0], [1, 1, 0, 0]]]


@pytest.mark.thinned
@FORMS
@pytest.mark.parametrize(("along", "tiles", "columns"), [(N, (64, 64), 240), (M, (128, 32), 203)], ids=str)
def test_products_along_either_dim(machine, form, along, tiles, columns):
    check_product(machine.run, form, in_blocks(KINDS, 64)[:, :150, :columns].contiguous(), along, tiles)


def masked_sum(x: wg.Memory[M, N], mask: wg.Memory[M, N], out: wg.Memory[M], *, causal):
    @wg.iterate(N, init=0.0, where=lambda: wg.read(mask) & ((wg.index(N) <= wg.index(M)) if causal else True))
    def total(so_far):
        return wg.sum(wg.read(x) + 1, so_far, dim=N)

    wg.write(total, out)


@pytest.mark.thinned
@FORMS
@pytest.mark.parametrize(("rows", "columns", "causal"), [(1, 100, False), (24, 1, False), (8, 2, True)], ids=str)
def test_sums_under_odd_tiles(machine, form, rows, columns, causal):
    mask = guarded(in_blocks(KINDS[0], 30)[:70, :110])
    x, out = whole_numbers(70, 110).masked_fill_(~mask, torch.nan), blank(70)
    kernel = wg.kernel(masked_sum, grid={M: rows}, loop={N: columns})
    kernel = kernel.configure(loop={N: columns})  # so that the tile is not rounded up
    machine.run(kernel, x, form(mask), out, causal=causal)
    assert_equal(out, (x + 1).where(mask.tril() if causal else mask, 0).sum(1))


@FORMS
@pytest.mark.parametrize("along", [M, N])
def test_a_mask_that_repeats_one_row(hardware, form, along):
    mask = in_blocks(KINDS, 64)[:1, :1, :200].expand(2, 150, 200)
    check_product(hardware.run, form, mask, along)


def test_one_block_mask_through_changes_and_from_the_disk(hardware, monkeypatch):
    mask, x = in_blocks(KINDS[0], 32).to(hardware.device), whole_numbers(96, 128).to(hardware.device)
    block_mask, out = wg.BlockMask(mask), x.new_empty(96)
    for _ in range(2):
        kernel = wg.kernel(masked_sum, grid={M: 32}, loop={N: 32})
        for given in (block_mask, mask, block_mask):
            mask.logical_not_()
            kernel(x, given, out, causal=False)
            assert_equal(out, ((x + 1) * mask).sum(1))
        monkeypatch.setattr(variant, "build", None)  # so the second kernel can only come from the disk


def test_a_meta_block_mask_compiles():
    kernel, mask = wg.kernel(masked_sum, grid={M: 32}, loop={N: 32}), meta(96, 128, dtype=torch.bool)
    plain, listed = (
        kernel.compile(meta(96, 128), each, meta(96), causal=False, target="sm_90a")
        for each in (mask, wg.BlockMask(mask))
    )
    assert listed.schedule.skip and ".entry" in listed.asm and listed.scheduled != plain.scheduled


def counted(target, form, along, kinds):
    """The MMAs and the loads from tensors of one workgroup, whose line of tiles has these kinds."""
    mask = in_blocks([[kinds]], 64)
    with wg.simulate(target) as simulation:
        check_product(lambda kernel, *args: kernel(*args), form, mask if along == N else mask.mT.contiguous(), along)
    groups = ("Wgmma", "MmaSync", "Mfma"), ("load", "TmaLoad", "CopyAsync")
    return tuple(sum(simulation.counts[name] for name in names) for names in groups)


@pytest.mark.parametrize("along", [M, N])
@pytest.mark.parametrize("target", SIMULATED)
def test_a_block_masks_empty_tiles_cost_nothing_and_its_full_ones_load_no_mask(target, along):
    none, full, padded, mixed = (
        counted(target, wg.BlockMask, along, kinds) for kinds in ([0, 0], [1, 1], [0, 1, 0, 0, 1, 0], [2, 2])
    )
    assert none[0] == 0 < full[0] == mixed[0]
    assert padded == full and full[1] < mixed[1]


@pytest.mark.parametrize("along", [M, N])
@pytest.mark.parametrize("target", SIMULATED)
def test_a_plain_masks_empty_tiles_cost_only_their_scan(target, along):
    two, four, live, padded = (
        counted(target, torch.as_tensor, along, kinds) for kinds in ([0, 0], [0, 0, 0, 0], [1, 2], [0, 1, 0, 2])
    )
    assert two[0] == four[0] == 0 < live[0] == padded[0]
    assert padded[1] - live[1] == four[1] - two[1] and padded[1] > four[1]


@pytest.mark.parametrize(
    ("along", "tiles"), [(N, (128, 32)), pytest.param(M, (64, 32), marks=pytest.mark.sweep)], ids=str
)
def test_lines_with_more_live_tiles_go_first(along, tiles):
    live = torch.tensor([[1, 0, 2, 0, 1, 1, 0, 2, 1], [0, 0, 1, 0, 0, 0, 0, 0, 2], [0] * 9])
    mask = (torch.arange(2) < live[..., None]).repeat_interleave(tiles[0], 1).repeat_interleave(32, 2)[:, :-5]
    mask = frozen(mask if along == N else mask.mT.contiguous())
    with wg.simulate("sm_90a"):
        check_product(lambda kernel, *args: kernel(*args), lambda _: mask, mask.tensor, along, tiles)
    table = mask._slot(Summary("mask", -1, tiles) if along == N else Summary("mask", -2, tiles[::-1]))
    assert_equal(table[..., -1] + torch.arange(9), live.argsort(descending=True, stable=True))


def test_a_step_within_the_affine_side_of_an_or_needs_no_mask(machine):
    @wg.kernel(grid={M: 64}, loop={N: 64})
    def band_or_mask(x: wg.Memory[M, N], mask: wg.Memory[M, N], out: wg.Memory[M], stop: int):
        def kept():
            return ((wg.index(N) >= wg.index(M)) & (wg.index(N) < stop)) | wg.read(mask)

        @wg.iterate(N, init=0.0, where=kept)
        def total(acc):
            return wg.sum(wg.read(x) + 1, acc, dim=N)

        wg.write(total, out)

    x, mask, columns = whole_numbers(100, 300), torch.rand(100, 300) < 0.3, torch.arange(300)
    for stop in (-5, 191, 192, 193, 1000):
        machine.run(band_or_mask, x, mask, out := blank(100), stop)
        kept = ((columns >= torch.arange(100)[:, None]) & (columns < stop)) | mask
        assert_equal(out, ((x + 1) * kept).sum(1), stop)
    assert band_or_mask.compile(x, mask, out, 0, target="sm_80").schedule.interior
