"""What an atomic found, and wg.atomic_max and wg.atomic_min."""

import math
import re

import pytest
import torch
from support import assert_equal, blank, guarded, meta, refused, whole_numbers

import wavegen as wg

B, M, N, K, P = wg.dims("B M N K P")


def assert_slots(slots, bins, first):
    """The slots of each bin count up from its first, in any order. A stray finds 0."""
    for number, start in enumerate(first.tolist()):
        taken = slots[bins == number].double().sort().values
        assert_equal(taken, start + torch.arange(len(taken)))
    assert_equal(slots[(bins < 0) | (bins >= len(first))], 0)


@wg.kernel(grid={M: 16})
def take_slots(bins: wg.Memory[M], counts: wg.Memory[P], slots: wg.Memory[M, N]):
    """Sixteen positions are far fewer than a workgroup's threads, and each thread needs the slot of its row."""
    wg.write(wg.atomic_add(1, counts, at={P: wg.read(bins)}), slots)


def check_slots(machine, dtype):
    bins, first = torch.randint(-1, 6, (40,)), whole_numbers(5, dtype=dtype)
    first += 2**40 if dtype == torch.int64 else 0
    counts, slots = guarded(first.clone()), blank(40, 64, dtype=dtype)
    machine.run(take_slots, bins, counts, slots)
    assert_slots(slots[:, 0], bins, first)
    assert_equal(slots, slots[:, :1].expand(40, 64))
    assert_equal(counts, first + (bins == torch.arange(5)[:, None]).sum(1))


def test_each_addition_finds_a_slot_of_its_own(machine):
    check_slots(machine, torch.int32)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_slots_of_every_width(machine, dtype):
    check_slots(machine, dtype)


@pytest.mark.sweep
def test_no_slot_is_given_twice_between_threads(hardware):
    bins, counts = torch.randint(0, 4, (2**16,)), guarded(torch.zeros(4, dtype=torch.int32))
    hardware.run(take_slots, bins, counts, slots := blank(2**16, 1, dtype=torch.int32))
    assert_slots(slots[:, 0], bins, torch.zeros(4))


@pytest.mark.sweep
def test_a_ticket_picks_the_operands_of_a_product(machine):
    """A producer that worked out the place for itself would draw a second ticket."""

    @wg.kernel(grid={B: 1}, loop={K: 64})
    def queue(
        a: wg.Memory[P, M, K], b: wg.Memory[N, K], drawn: wg.Memory[()], out: wg.Memory[P, M, N], jobs: wg.Size[B]
    ):
        ticket = {P: wg.atomic_add(1, drawn)}
        wg.write(wg.iterate(K, init=0.0)(lambda acc: wg.mma(wg.read(a, at=ticket), wg.read(b), acc)), out, at=ticket)

    a, b = whole_numbers(3, 64, 128, dtype=torch.float16), whole_numbers(64, 128, dtype=torch.float16)
    machine.run(queue, a, b, drawn := guarded(torch.zeros((), dtype=torch.int32)), out := blank(3, 64, 64), 3)
    assert_equal(out, a.double() @ b.double().T)
    assert_equal(drawn, 3)


@pytest.mark.sweep
def test_atomics_keep_their_order_and_an_invalid_position_finds_zero(machine):
    @wg.kernel(grid={B: 1}, loop={K: 1})
    def steps(state: wg.Memory[B, N], seen: wg.Memory[B, K, N]):
        @wg.iterate(K, init=0.0, where=lambda: wg.index(N) != 3)
        def last(_):
            wg.atomic_add(2, state, at={N: wg.size(N) - 1 - wg.index(N)})
            found = wg.atomic_max(5, state)
            wg.write(found, seen)
            return found

        wg.write(last, state)

    state, seen = whole_numbers(2, 200), guarded(torch.zeros(2, 3, 200))
    now, expected, valid = state.clone(), torch.zeros(2, 3, 200), torch.arange(200) != 3
    for step in range(3):
        now += 2 * valid.flip(0)
        expected[:, step] = now * valid
        now = now.clamp(min=5).where(valid, now)
    machine.run(steps, state, seen)
    assert_equal(seen, expected)
    assert_equal(state, expected[:, -1])


@wg.kernel(grid={M: 32})
def extremes(x: wg.Memory[M, N], bins: wg.Memory[M], highs: wg.Memory[P, N], lows: wg.Memory[N]):
    wg.atomic_max(wg.read(x), highs, at={P: wg.read(bins)})
    wg.when(wg.read(bins) != 0)(lambda: wg.atomic_min(wg.read(x), lows))


def check_extremes(machine, dtype):
    x, bins = whole_numbers(70, 9, low=-9, high=9), torch.randint(0, 12, (70,))
    highs, lows = whole_numbers(12, 9), whole_numbers(9)
    x[:, 0], x[:, 1], lows[0] = x[:, 0].abs() + 1, -x[:, 1].abs() - 1, 15
    if dtype.is_floating_point:
        x[5, 2], x[6, 3], highs[:, 4], highs[:, 5], lows[4], lows[5] = [math.nan, -math.nan] * 3
    expected_highs = highs.scatter_reduce(0, bins[:, None].expand(70, 9), x, "amax")
    expected_lows = torch.minimum(lows, x[bins != 0].amin(0))
    highs, lows = guarded(highs.to(dtype)), guarded(lows.to(dtype))
    machine.run(extremes, x.to(dtype), bins, highs, lows)
    assert_equal(highs, expected_highs)
    assert_equal(lows, expected_lows)


@pytest.mark.thinned
def test_maxima_and_minima_keep_nans_of_either_sign(machine):
    check_extremes(machine, torch.float32)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", "int8 int32 int64 float8_e4m3fn float16 bfloat16".split())
def test_maxima_and_minima_of_every_dtype(machine, dtype):
    check_extremes(machine, getattr(torch, dtype))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint32], ids=str)
def test_the_top_bit_counts_as_the_dtype_says(machine, dtype):
    limits = torch.iinfo(dtype)
    x, start = (torch.randint(limits.min, limits.max + 1, (rows, 9)) for rows in (3, 1))
    highs, lows = guarded(start.to(dtype)), guarded(start[0].to(dtype))
    machine.run(extremes, x.to(dtype), torch.tensor([0, 1, 0]), highs, lows)
    assert_equal(highs, torch.maximum(start, x[::2].amax(0)))
    assert_equal(lows, torch.minimum(start[0], x[1]))


def test_only_a_result_that_is_used_costs_a_round_trip():
    @wg.kernel(grid={M: 1024})
    def count(bins: wg.Memory[M], counts: wg.Memory[P], slots: wg.Memory[M]):
        found = wg.atomic_add(1, counts, at={P: wg.read(bins)})
        if slots is not None:
            wg.write(found, slots)

    words = meta(4096, dtype=torch.int32)
    for slots, instruction in ((None, "red"), (words, "atom")):
        asm = count.compile(words, words.clone(), slots if slots is None else slots.clone(), target="sm_90a").asm
        assert set(re.findall(r"(\w+)\.global\.add\.u32", asm)) == {instruction}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, out: wg.atomic_add(x, out) + 1, "gives no value, since it first reduces along M"),
        (lambda x, out: wg.atomic_max(1, out) + 1, "made once for all tiles of grid dim M"),
        (lambda x, out: wg.atomic_min(wg.sum(x, dim=M), out), "covers only one workgroup's part"),
    ],
)
def test_results_that_would_depend_on_tiles_are_refused(misuse, message):
    @wg.kernel(grid={M: 16})
    def kernel(x: wg.Memory[M, N], out: wg.Memory[N]):
        misuse(wg.read(x), out)

    with refused(message, line="wg.atomic_"):
        kernel.compile(meta(32, 8), meta(8), target="cpu")
