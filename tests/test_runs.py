"""MMA operands whose rows come in runs, or are valid between two bounds. On sm_90a, TMA loads them."""

import pytest
import torch
from attention_support import on
from support import assert_equal, blank, guarded, whole_numbers

import wavegen as wg
from wavegen.runtime.launching.devices import target_for
from wavegen.simulator.context import active_simulation

M, N, K, Page, Slot, Entry = wg.dims("M N K Page Slot Entry")
F16 = torch.float16


@wg.kernel(grid={M: 64}, loop={K: 64})
def gathered_product(
    a: wg.Memory[M, K],
    b: wg.Memory[Page, Slot, N],
    table: wg.Memory[Entry],
    c: wg.Memory[M, N],
    first: int,
    stop: int,
    *,
    place,
):
    @wg.iterate(K, init=0.0, where=lambda: (wg.index(K) >= first) & (wg.index(K) < stop))
    def product(acc):
        page, slot = place(wg.index(K), lambda entry: wg.read(table, at={Entry: entry}), first)
        return wg.mma(wg.read(a), wg.read(b, at={Page: page, Slot: slot}), acc)

    wg.write(product, c)


def padded_take(x, *indices):
    """Zeros where an index is out of range."""
    indices = torch.broadcast_tensors(*map(torch.as_tensor, indices))
    inside = torch.stack([(0 <= index) & (index < size) for index, size in zip(indices, x.shape)]).all(0)
    taken = x[tuple(index * inside for index in indices)]
    return taken.masked_fill(~inside.view(-1, *[1] * (taken.dim() - 1)), 0), inside


def check(machine, place, slots, first=37, stop=293, width=64, **options):
    """Rows that no valid position reads are NaN. The table has wrong entries, and too few for the last keys."""
    a, b = whole_numbers(296, 48, dtype=F16).T, whole_numbers(7, slots, width, dtype=F16)
    table = torch.randint(7, (max(280 // slots, 4),))
    table[1::5], table[3::7], table[6::7], table[7::9] = -1, 7, 2**31 - 1, -(2**31)
    keys = torch.arange(296)[max(first, 0) : max(stop, 0)]
    page, slot = torch.broadcast_tensors(*map(torch.as_tensor, place(keys, lambda x: padded_take(table, x)[0], first)))
    rows, inside = padded_take(b, page, slot) if len(keys) else (b[0, :0], keys.bool())
    unread = torch.ones(b.shape[:2], dtype=torch.bool)
    unread[page[inside], slot[inside]] = False
    b[unread], c = torch.nan, blank(48, width)
    machine.run(gathered_product.configure(**options), a, b, guarded(table.int()), c, first, stop, place=place)
    assert_equal(c, a[:, keys].double() @ rows.double())


def paged(page):
    return lambda key, table, _: (table(key // page), key % page)


# The slots of a page, and the boxes that TMA takes for a tile of 64 rows.
PLACES = {
    "pages of 8": (paged(8), 8, 8),
    "pages of 48": (paged(48), 48, 4),
    "pages of 128": (paged(128), 128, 1),
    "pages of 12": (paged(12), 12, 0),
    "shifted by whole runs": (lambda key, table, _: (table((key - 48) // 32), (key - 48) % 32), 32, 4),
    "shifted by anything": (lambda key, table, first: (table((key + first) // 32), (key + first) % 32), 32, 0),
    "slots past the page": (lambda key, table, _: (table(key // 32), key % 32 + 5), 32, 2),
    "on one axis": (lambda key, table, _: (2, table(key // 16) % 7 * 16 + key % 16 - 3), 100, 4),
    "a page for each run": (lambda key, table, first: (key // 32 % 3, key - first), 200, 2),
    "an offset": (lambda key, table, first: (table(0), key - 2 * first), 200, 1),
    "descending": (lambda key, table, _: (table(key // 32), 31 - key % 32), 32, 0),
    "every other": (lambda key, table, _: (table(key // 16), key % 16 * 2), 32, 0),
    "repeated": (lambda key, table, _: (table(key // 32), key // 16), 32, 0),
}


@pytest.mark.parametrize("name", PLACES)
@on("sm_90a")
def test_each_run_is_a_box(machine, name):
    place, slots, boxes = PLACES[name]
    has_tma = machine.simulated or target_for(torch.device("cuda")).tma
    check(machine, place, slots, producer=has_tma)
    assert not machine.simulated or active_simulation().counts["TmaLoad"] == 5 * (1 + boxes)  # steps x both operands


@pytest.mark.parametrize("name", ["pages of 48", "an offset"])
def test_runs_on_every_machine(machine, name):
    check(machine, *PLACES[name][:2])


@on("sm_90a")
def test_a_dividend_that_wraps(machine):
    """It wraps 32 keys into the first tile, which is then no run of 96."""

    def place(key, table, _):
        shifted = key.to(torch.int32) + 2**31 // 96 * 96
        return table(shifted // 96 % 3), shifted % 96

    check(machine, place, 96, first=0, loop={K: 96})


@pytest.mark.parametrize("width, options", [(64, {"stages": 1}), (96, {"waves": 2}), (16, {}), (128, {"stages": 2})])
@on("sm_90a")
def test_any_bounds_under_each_swizzle(machine, width, options):
    place = PLACES["pages of 128"][0]
    for first, stop in ((-5, 2**31 - 1), (64, 256), (70, 71), (63, 257), (90, 80)):
        check(machine, place, 128, first, stop, width, **options)


@on("sm_90a")
def test_a_persistent_workgroup_clears_rows_tile_after_tile(machine):
    @wg.kernel(grid={M: 128, N: 64}, loop={K: 32})
    def kernel(a: wg.Memory[M, K], b: wg.Memory[K, N], c: wg.Memory[M, N], first: int, stop: int):
        @wg.iterate(K, init=0.0, where=lambda: (wg.index(K) >= first) & (wg.index(K) < stop))
        def product(acc):
            return wg.mma(wg.read(a), wg.read(b), acc)

        wg.write(product, c)

    a, b, c = whole_numbers(128, 384, dtype=F16).T, whole_numbers(128, 192, dtype=F16), blank(384, 192)
    a[:, :5] = a[:, 96:] = b[:5] = b[96:] = torch.nan
    machine.run(kernel, a, b, c, 5, 96)
    assert_equal(c, a[:, 5:96].double() @ b[5:96].double())
