"""wg.BlockMask: its tables, when they are made anew, and what it refuses."""

import copy
import itertools

import pytest
import torch
from support import assert_equal, blank, meta, needs_driver, refused

import wavegen as wg
from wavegen.ir import Summary

M, N = wg.dims("M N")


@wg.kernel(grid={M: 16, N: 32})
def duplicate(mask: wg.Memory[M, N], out: wg.Memory[M, N]):
    wg.write(wg.read(mask), out)


def patchy(*shape, device="cpu"):
    """Empty, full and mixed regions, whose edges meet few tiles' edges."""
    regions = torch.randint(3, (*shape[:-2], shape[-2] // 70 + 1, shape[-1] // 45 + 1))
    regions = regions.repeat_interleave(70, -2).repeat_interleave(45, -1)[..., : shape[-2], : shape[-1]]
    return torch.where(regions == 2, torch.rand(shape) < 0.01, regions == 1).to(device)


def check_table(block_mask, along, tile):
    table = block_mask._table(Summary("mask", along, tile)).cpu()
    mask = torch.atleast_2d(block_mask.tensor.cpu())
    mask, (height, width) = (mask, tile) if along == -1 else (mask.mT, tile[::-1])
    lines, tiles = -(-mask.shape[-2] // height), -(-mask.shape[-1] // width)
    assert table.shape == (*mask.shape[:-2], lines, 2 * (tiles + 1)) and table.dtype == torch.int32
    for *batch, line in itertools.product(*map(range, table.shape[:-1])):
        rows = mask[(*batch, slice(line * height, (line + 1) * height))]
        some, every = rows.any(0).tolist(), rows.all(0).tolist()
        counts, entries = [0], []
        for number in range(tiles):
            part = slice(number * width, (number + 1) * width)
            if any(some[part]):
                entries.append(2 * number + (sum(every[part]) < width))
            counts.append(len(entries))
        found = table[(*batch, line)].tolist()
        assert (found[::2], found[1::2][: len(entries)]) == (counts, entries), (batch, line)


@pytest.mark.parametrize("along", [-1, -2])
@pytest.mark.parametrize("tile", [(16, 16), (128, 176), (1, 1), (100, 100), (1, 32), (33, 7)], ids=str)
def test_tables_are_exact_for_any_tile(hardware, tile, along):
    check_table(wg.BlockMask(patchy(2, 210, 600, device=hardware.device)), along, tile)


VIEWS = {
    "odd": lambda mask: mask[..., :131, :203].contiguous(),
    "offset": lambda mask: mask[..., 3:, 1:],
    "strided": lambda mask: mask[..., ::2, ::3],
    "transposed": lambda mask: mask.mT,
    "one axis": lambda mask: mask[0, 0, 0],
    "one row": lambda mask: mask[..., :1, :],
    "same rows": lambda mask: mask[..., :1, :].expand(mask.shape),
    "same columns": lambda mask: mask[..., :1].expand(mask.shape),
    "same heads": lambda mask: mask[:, :1].expand(mask.shape),
    "five axes": lambda mask: mask.unflatten(2, (2, 80)).permute(2, 1, 0, 3, 4),
    "no rows": lambda mask: mask[..., :0, :],
    "no batch": lambda mask: mask[:0],
    "full": lambda mask: torch.ones_like(mask)[..., :150, :200],
    "any byte": lambda mask: (mask * torch.randint_like(mask, 1, 256, dtype=torch.uint8)).view(torch.bool),
}


@pytest.mark.parametrize("view", VIEWS)
def test_tables_of_views(hardware, view):
    block_mask = wg.BlockMask(VIEWS[view](patchy(2, 3, 160, 256, device=hardware.device)))
    for along in (-1, -2):
        check_table(block_mask, along, (32, 16))


def test_repeated_axes_take_no_memory_and_share_tables(hardware):
    block_mask, summary = wg.BlockMask(patchy(1, 256, device=hardware.device)[0]), Summary("mask", -1, (32, 16))
    table = block_mask._expanded((1000, 8, 1 << 20, 256))._table(summary)
    assert table.shape == (1000, 8, 1 << 15, 34) and table.untyped_storage().nbytes() == 34 * 4
    assert table.data_ptr() == block_mask._table(summary).data_ptr()
    for along in (-1, -2):
        check_table(block_mask._expanded((2, 70, 256)), along, (32, 16))


def test_a_change_in_place_is_noticed(hardware):
    mask, summary = patchy(160, 256, device=hardware.device), Summary("mask", -1, (32, 16))
    block_mask = wg.BlockMask(mask)
    expanded = block_mask._expanded((2, 160, 256))
    assert block_mask._table(summary) is block_mask._table(summary)
    for change in (mask[:40].logical_not_, lambda: duplicate(~mask, mask)):
        change()
        for each in (expanded, block_mask, copy.deepcopy(block_mask)):
            check_table(each, -1, (32, 16))


def test_masks_made_in_inference_mode(hardware):
    with torch.inference_mode():
        block_mask = wg.BlockMask(patchy(160, 256, device=hardware.device))
        check_table(block_mask, -1, (32, 16))
    check_table(block_mask._expanded((2, 160, 256)), -2, (32, 16))


def test_it_reads_as_its_tensor(machine):
    mask, out = patchy(40, 100), blank(40, 100, dtype=torch.bool)
    machine.run(duplicate, wg.BlockMask(mask), out)
    assert_equal(out, mask)


def test_summaries_stay_out_of_the_simulators_counts():
    with wg.simulate("sm_90a") as simulation:
        check_table(wg.BlockMask(patchy(160, 256)), -1, (32, 16))
    assert not simulation.counts


@pytest.mark.gpu
def test_streams_and_captures_make_their_own_tables():
    needs_driver()
    mask, summary = patchy(160, 256, device="cuda"), Summary("mask", -1, (32, 16))
    block_mask, side, graph = wg.BlockMask(mask), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    first = block_mask._table(summary)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        assert block_mask._table(summary) is not first
        check_table(block_mask, -1, (32, 16))
    with torch.cuda.graph(graph, stream=side):
        captured = block_mask._table(summary)
        assert block_mask._table(summary) is captured
    with torch.cuda.stream(side):
        check_table(block_mask, -1, (32, 16))
    mask.logical_not_()
    graph.replay()
    assert torch.equal(captured[:, ::2], block_mask._table(summary)[:, ::2])


def test_an_aligned_offset_keeps_loads_wide():
    @wg.kernel(grid={M: 1024})
    def shift(x: wg.Memory[N], out: wg.Memory[M], by: int, *, step: int):
        wg.write(wg.read(x, at={N: wg.index(M) + by * step}), out)

    for step in (4, 6):
        assert ("ld.global.nc.v4" in shift.compile(meta(64), meta(64), 1, step=step, target="sm_80").asm) == (step == 4)


def test_bad_masks_are_refused():
    mask = torch.ones(4, 4, dtype=torch.bool)
    with refused("bool torch.Tensor, not list"):
        wg.BlockMask([True])
    with refused("not one of torch.float32"):
        wg.BlockMask(mask.float())
    with refused("to_dense"):
        wg.BlockMask(mask.to_sparse())
    with refused(r"\(4, 4\) does not broadcast to \(4, 5\)"):
        wg.BlockMask(mask)._expanded((4, 5))
    with refused("mask must have rank 2"):
        duplicate(wg.BlockMask(mask[0]), mask.clone())
    with refused("out is a wg.BlockMask, but the kernel writes"):
        duplicate(mask.clone(), wg.BlockMask(mask))
    with refused("mask is a wg.BlockMask, but the kernel writes"):
        duplicate(wg.BlockMask(mask), mask)
    with refused("meta tensor"):
        duplicate(wg.BlockMask(mask.to("meta")), mask)
