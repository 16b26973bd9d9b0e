"""A few queries on a cache of keys, flat and paged."""

import re

import pytest
import torch
from accuracy import assert_repeats, assert_replays, check, on_gpu, placed
from attention_support import BF16, on, operands, plain_attention, spread
from shipped import launches
from support import guarded, meta

import wavegen as wg
from wavegen.functional import attention, attention_decode
from wavegen.simulator.context import active_simulation

pytestmark = pytest.mark.thinned


def integers(values):
    return guarded(torch.as_tensor(values).int())


def paged(page, *caches):
    """The caches as shuffled pages, and their table."""
    batch, _, slots, _ = caches[0].shape
    table = torch.randperm(batch * slots // page, device=caches[0].device)
    pages = (x.unflatten(2, (-1, page)).transpose(1, 2).flatten(0, 1)[table.argsort()] for x in caches)
    return *pages, table.view(batch, -1).int()


def check_decode(device, q, k, v, lengths, page=None, **options):
    """All that lies past a length is NaN, and the table's entries for it are wrong."""
    for x in (k, v):
        for batch, length in enumerate(lengths):
            x[batch, :, length:] = torch.nan

    def ours(q, k, v):
        counts, table = integers(lengths).to(device), None
        if page:
            k, v, table = paged(page, k, v)
            table[torch.arange(table.shape[1], device=device) * page >= counts[:, None]] = 2**31 - 1
        return attention_decode(q, k, v, counts, block_table=table, **options)

    def plain(q, k, v):
        each = ((q[[b]], k[[b], :, :n], v[[b], :, :n]) for b, n in enumerate(lengths))
        return torch.cat([plain_attention(*one, causal=True, **options) for one in each])

    return check(device, ours, plain, q, k, v)


@pytest.mark.parametrize("page", [None, 16])
def test_lengths_from_none_to_all(machine, page):
    lengths = [0, 1, 131, 160]
    check_decode(machine.device, *operands(1, 160, batch=4, heads=4, kv_heads=2), lengths, page)


@spread("page", [None, 48, 16, 32])
def test_keys_in_parts_and_several_queries(machine, page):
    for length in (1000, 2):
        check_decode(machine.device, *operands(3, 1056, 128, heads=4, kv_heads=1), [length], page)


@on("sm_90a")
def test_large_pages_come_by_tma(machine):
    check_decode(machine.device, *operands(1, 320, 128, batch=3, heads=4, kv_heads=1), [1, 300, 128], page=32)
    simulation = active_simulation()
    assert not simulation or (simulation.counts["TmaLoad"] and not simulation.counts["CopyAsync"])


SHAPES = {
    "rows beyond a tile": (9, 8, 64, 64, BF16),
    "wide": (5, 4, 256, 256, torch.float16),
    "unequal dims, unaligned rows": (2, 2, 72, 20, BF16),
}


@pytest.mark.parametrize("name", SHAPES)
@on("sm_90a")
def test_shapes(machine, name):
    queries, heads, depth, width, dtype = SHAPES[name]
    inputs = operands(queries, 96, depth, width, batch=2, heads=heads, kv_heads=1, dtype=dtype)
    check_decode(machine.device, *inputs, [90, 33], page=32, scale=-0.1)


def test_f32_on_the_cpu():
    check_decode("cpu", *operands(2, 96, 17, 9, batch=2, heads=3, kv_heads=1, dtype=torch.float32), [90, 33], page=32)


@on("sm_80")
def test_empty_inputs(machine):
    check_decode(machine.device, *operands(1, 0), [0])
    check_decode(machine.device, *operands(0, 16), [5])


@pytest.mark.parametrize("page", [None, 16])
def test_keys_and_values_are_copied_ahead_even_from_a_huge_cache(page):
    q, table = torch.empty(1, 4, 1, 128, dtype=BF16), integers([[0]]) if page else None
    cache = torch.empty(1, 1, 16, 128, dtype=BF16)
    with wg.simulate("sm_90a"):
        [(kernel, args, flags)] = launches(lambda: attention_decode(q, cache, cache, integers([9]), block_table=table))
    huge = meta(*((2**21, 1, 16) if page else (1, 1, 2**25)), 128, dtype=BF16)
    args = [huge if x is cache else x.to("meta") if isinstance(x, torch.Tensor) else x for x in args]
    scheduled = kernel.compile(*args, target="sm_90a", **flags).scheduled
    assert set(re.findall(r"(copy|read) .*access=([kv])\[", scheduled)) == {("copy", "k"), ("copy", "v")}


OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "return_lse": True},
    "window": {"window": (100, 1), "softcap": 3.0, "return_lse": True},
}


@spread("name", OPTIONS, ("gfx942", "sm_90a", "sm_80"))
def test_attention_decodes_few_queries_by_itself(machine, name):
    q, k, v = (placed(x, machine.device) for x in operands(4, 1030, heads=2, kv_heads=1))
    assert launches(lambda: attention(q, k, v, **OPTIONS[name]))[0][0].__name__ == "decode"
    check(machine.device, attention, plain_attention, q, k, v, **OPTIONS[name])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"lengths": torch.tensor([3])}, "lengths is torch.int64"),
        ({"lengths": integers([3, 3])}, r"lengths has shape \(2,\)"),
        ({"lengths": [3]}, "lengths must be a torch tensor"),
        ({"q": torch.empty(2, 1, 1, 64, dtype=BF16)}, "must agree in batch"),
        ({"block_table": integers([0])}, r"block_table has shape \(1,\)"),
        ({"lengths": None}, "lengths must be a torch tensor"),
        ({"k_scale": 2.0}, "k_scale is for fp8 keys and values"),
        ({"q": torch.empty(1, 1, 1, 64, dtype=BF16, requires_grad=True)}, "has no gradient"),
    ],
)
def test_refusals(change, message):
    arguments = dict(zip(("q", "k_cache", "v_cache"), operands(1, 24)), lengths=integers([3]))
    with pytest.raises(wg.Error, match=message):
        attention_decode(**arguments | change)


@pytest.mark.gpu
@pytest.mark.parametrize("page", [None, 16, 64])
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_long_caches(depth, page):
    for capacity, lengths in ((32768, [32001]), (1024, torch.randint(1025, (70,)).tolist())):
        inputs = operands(1, capacity, depth, batch=len(lengths), heads=16, kv_heads=4, make=on_gpu)
        check_decode("cuda", *inputs, lengths, page)


@pytest.mark.gpu
def test_calls_repeat_and_replay():
    inputs, lengths = operands(1, 8192, 128, heads=8, kv_heads=2, make=on_gpu), integers([8000]).cuda()
    assert_repeats(lambda: attention_decode(*inputs, lengths))
    assert_replays(lambda *x: attention_decode(*x, lengths), *inputs)
