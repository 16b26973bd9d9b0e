"""wg.BlockMask: its tables, when they are made anew, and what it refuses."""

import copy
import itertools

import pytest
import torch
from support import assert_equal, blank, frozen, meta, needs_driver, refused

import wavegen as wg
from wavegen.ir import Summary

M, N = wg.dims("M N")

FORMS = pytest.mark.parametrize("form", [wg.BlockMask, frozen])


@wg.kernel(grid={M: 16, N: 32})
def duplicate(mask: wg.Memory[M, N], out: wg.Memory[M, N]):
    wg.write(wg.read(mask), out)


def patchy(*shape, device="cpu"):
    """Empty, full and mixed regions, whose edges meet few tiles' edges."""
    regions = torch.randint(3, (*shape[:-2], shape[-2] // 70 + 1, shape[-1] // 45 + 1))
    regions = regions.repeat_interleave(70, -2).repeat_interleave(45, -1)[..., : shape[-2], : shape[-1]]
    return torch.where(regions == 2, torch.rand(shape) < 0.01, regions == 1).to(device)


def check_table(block_mask, along, tile):
    table = block_mask._slot(Summary("mask", along, tile)).cpu()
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


@pytest.mark.parametrize("tile", [(1, 1), (100, 100)], ids=str)
def test_a_frozen_masks_tables_for_odd_tiles(hardware, tile):
    check_table(frozen(patchy(210, 300, device=hardware.device)), -1, tile)


VIEWS = {
    "odd": lambda mask: mask[..., :131, :203].contiguous(),
    "offset": lambda mask: mask[..., 3:, 1:],
    "strided": lambda mask: mask[..., ::2, ::3],
    "transposed": lambda mask: mask.mT,
    "one axis": lambda mask: mask[0, 0, 0],
    "one row": lambda mask: mask[..., :1, :],
    "five rows": lambda mask: mask[..., 68:73, :],
    "one value": lambda mask: mask[..., :1, :1].expand(mask.shape),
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
@FORMS
def test_tables_of_views(hardware, form, view):
    mask = VIEWS[view](patchy(2, 3, 160, 256, device=hardware.device))
    block_mask = form(mask)
    assert block_mask.shape == mask.shape and torch.equal(
        block_mask.tensor.view(torch.uint8) != 0, mask.view(torch.uint8) != 0
    )
    for along in (-1, -2):
        check_table(block_mask, along, (32, 16))


def test_repeated_axes_take_no_memory_and_share_tables(hardware):
    block_mask, summary = frozen(patchy(1, 256, device=hardware.device)[0]), Summary("mask", -1, (32, 16))
    table = block_mask._expanded((1000, 8, 1 << 20, 256))._slot(summary)
    assert table.shape == (1000, 8, 1 << 15, 34) and table.untyped_storage().nbytes() == 34 * 4
    assert table.data_ptr() == block_mask._slot(summary).data_ptr()
    for along in (-1, -2):
        check_table(block_mask._expanded((2, 70, 256)), along, (32, 16))


CHANGES = {
    "in place": torch.Tensor.logical_not_,
    "by a kernel": lambda mask: duplicate(~mask, mask),
    "through data": lambda mask: mask.data.logical_not_(),
    "through its storage": lambda mask: mask.untyped_storage().copy_((~mask).untyped_storage()),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_any_change_reaches_a_plain_mask_and_none_a_frozen_one(hardware, change, inference):
    with torch.inference_mode(inference):
        mask = patchy(160, 256, device=hardware.device)
        plain, kept, before = wg.BlockMask(mask), frozen(mask), mask.clone()
        for _ in range(2):
            for each in (plain, kept, plain._expanded((2, 160, 256)), *copy.deepcopy((plain, kept))):
                check_table(each, -1, (32, 16))
            CHANGES[change](mask)
            CHANGES[change](kept.tensor)
            assert plain.tensor is mask and torch.equal(kept.tensor, before)
    check_table(kept, -2, (32, 16))


def test_it_reads_as_its_tensor(machine):
    mask, out = patchy(40, 100), blank(40, 100, dtype=torch.bool)
    machine.run(duplicate, wg.BlockMask(mask), out)
    assert_equal(out, mask)


def test_summaries_stay_out_of_the_simulators_counts():
    with wg.simulate("sm_90a") as simulation:
        check_table(wg.BlockMask(patchy(160, 256)), -1, (32, 16))
    assert not simulation.counts


def _keep_busy():
    """So that what the current stream does next is still undone when the test goes on."""
    torch.cuda._sleep(200_000_000)


@pytest.mark.gpu
def test_a_frozen_mask_serves_a_stream_that_did_not_wait():
    needs_driver()
    mask, summary, side = patchy(160, 256, device="cuda"), Summary("mask", -1, (32, 16)), torch.cuda.Stream()
    expected, out = frozen(mask)._slot(summary).clone(), torch.zeros_like(mask)
    duplicate(frozen(~mask), out)  # compiles; and memory that is used again now holds other bits and tables
    frozen(~mask)._slot(summary)
    torch.cuda.synchronize()
    _keep_busy()
    kept = frozen(mask)
    with torch.cuda.stream(side):
        duplicate(kept, out)
        _keep_busy()
        table = kept._slot(summary)
    assert kept._slot(summary) is table
    assert torch.equal(table[:, ::2], expected[:, ::2]) and torch.equal(out, mask)


@pytest.mark.gpu
def test_what_a_capture_summarises_stays_with_it():
    needs_driver()
    mask, side, graph = patchy(160, 256, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    rows, columns = (Summary("mask", along, (32, 16)) for along in (-1, -2))
    plain, kept = wg.BlockMask(mask), frozen(mask)
    for each, summary in itertools.product((plain, frozen(mask)), (rows, columns)):
        each._slot(summary)  # compiles
    before = kept._slot(rows)
    with torch.cuda.graph(graph, stream=side):
        assert kept._slot(rows) is before
        inside = frozen(mask)
        captured = [each._slot(columns) for each in (plain, kept, inside)]
        assert kept._slot(columns) is captured[1] and inside._slot(columns) is captured[2]
    with torch.cuda.stream(side):
        check_table(kept, -2, (32, 16))
    for _ in range(2):
        mask.logical_not_()
        graph.replay()
        assert torch.equal(inside.tensor, mask)
        check_table(inside, -2, (32, 16))
        for each, table in zip((plain, kept, plain), captured):
            assert torch.equal(table[:, ::2], each._slot(columns)[:, ::2])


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
    with refused("out is a wg.BlockMask, but the kernel writes"):
        duplicate(mask, frozen(mask))
    with refused("N is 4 in mask, but 16 in out"):
        duplicate(frozen(mask), mask.new_empty(4, 16))
    with refused("meta tensor"):
        duplicate(frozen(mask.to("meta")), mask)
    with refused("meta tensor"):
        duplicate(wg.BlockMask(mask.to("meta")), mask)
