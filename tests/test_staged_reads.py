"""Reads in loops that are no MMA's operand as they stand: staged, read ahead, or read once where they repeat."""

import pytest
import torch
from support import assert_equal, blank, guarded, whole_numbers

import wavegen as wg

G, J, K, M, N, P, Q = wg.dims("G J K M N P Q")
F16 = torch.float16


def padded_take(x, *indices):
    """Zeros where an index is out of range."""
    indices = torch.broadcast_tensors(*map(torch.as_tensor, indices))
    inside = torch.stack([(0 <= index) & (index < size) for index, size in zip(indices, x.shape)]).all(0)
    return x[tuple(index * inside for index in indices)] * inside


@wg.kernel(grid={M: 16, N: 64}, loop={K: 64})
def four_bits(x: wg.Memory[M, K], packed: wg.Memory[N, P], scales: wg.Memory[N, G], out: wg.Memory[M, N], *, group):
    @wg.iterate(K, init=0.0)
    def product(acc):
        k = wg.index(K)
        q = (wg.read(packed, at={P: k // 2}) >> (k % 2 * 4)) & 15
        return wg.mma(wg.read(x), (q.to(x.dtype) - 8) * wg.read(scales, at={G: k // group}), acc)

    wg.write(product, out)


@pytest.mark.parametrize("group, k", [(128, 352), (16, 157)])
def test_weights_of_four_bits(machine, group, k):
    x, packed = whole_numbers(19, k, dtype=F16), whole_numbers(70, -(-k // 2), dtype=torch.int8, low=-128, high=128)
    scales, out = whole_numbers(70, -(-k // group), dtype=F16), blank(19, 70)
    machine.run(four_bits, x, packed, scales, out, group=group)
    q = torch.stack([packed & 15, packed >> 4 & 15], -1).flatten(1)
    assert_equal(out, x.double() @ ((q[:, :k] - 8.0) * scales.repeat_interleave(group, 1)[:, :k]).double().T)


def test_scales_past_the_end_stay_out_of_the_product(machine):
    x, packed, scales = whole_numbers(16, 40, dtype=F16), guarded(torch.full((64, 32), 0x19).char()), blank(64, 8)
    scales[:, :5], out = 2, blank(16, 64)
    machine.run(four_bits, x, packed, guarded(scales.half()), out, group=8)
    assert_equal(out, x.double() @ torch.tensor([2.0, -14.0]).repeat(64, 20).double().T)


@wg.kernel(grid={M: 32, N: 64})
def repeated(table: wg.Memory[P, Q], out: wg.Memory[M, N], *, place):
    row, column = place(wg.index(M), wg.index(N))
    wg.write(wg.read(table, at={P: row, Q: column}), out)


PLACES = {
    "blocks": lambda m, n: (m // 4, n // 16),
    "whole_tiles": lambda m, n: (m // 64, n >> 6),
    "shifted": lambda m, n: (m, (n - 12) // 8),
    "shifted_by_rows": lambda m, n: (m, (n + 4 * m) // 4),
    "two_periods": lambda m, n: (n // 4, n // 6 + m // 32),
    "after_the_quotient": lambda m, n: (m // 2 * 3 % 7, 40 - n // 2),
    "with_the_remainder": lambda m, n: (n // 8 + m // 8, n % 8),
    "odd_shift": lambda m, n: (m // 3, (n + 1) // 2),
}


@pytest.mark.thinned
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_repeated_positions(machine, place):
    table, out = guarded(torch.arange(1.0, 1 + 37 * 48).view(37, 48)), blank(70, 150)
    machine.run(repeated, table, out, place=place)
    assert_equal(out, padded_take(table, *place(torch.arange(70)[:, None], torch.arange(150))))


def test_a_sum_that_wraps_is_not_taken_apart(machine):
    def place(m, n):
        return m, (n.to(wg.i32) + (2**31 - 8)) // 4 + (2**29 + 2)

    table, out = whole_numbers(32, 16, low=1), blank(32, 64)
    machine.run(repeated, table, out, place=place)
    assert_equal(out[:, :8], 0)
    assert_equal(out[:, 8:], table[:, 2:].repeat_interleave(4, 1))


@wg.kernel(grid={M: 64}, loop={G: 1})
def in_groups(x: wg.Memory[M, K], w: wg.Memory[N, G, J], scales: wg.Memory[M, G], out: wg.Memory[M, N], *, shift):
    @wg.iterate(G, init=(0.0, 0.0))
    def state(acc, total):
        rows = wg.read(x, at={K: wg.index(G) * 32 + wg.index(J) + shift})
        return acc + wg.mma(rows, wg.read(w).to(x.dtype)) * wg.read(scales), wg.sum(rows.to(wg.f32), total, dim=J)

    wg.write(state[0] + state[1], out)


@pytest.mark.parametrize("shift", [-8, 3])
def test_an_operand_at_an_offset_that_a_sum_takes_too(machine, shift):
    x, w = whole_numbers(70, 160, dtype=F16), whole_numbers(32, 6, 32, dtype=torch.int8)
    scales, out = whole_numbers(70, 6), blank(70, 32)
    machine.run(in_groups, x, w, scales, out, shift=shift)
    rows = padded_take(x, torch.arange(70)[:, None], torch.arange(192) + shift).double().view(70, 6, 32)
    assert_equal(out, torch.einsum("mgi,ngi,mg->mn", rows, w.double(), scales.double()) + rows.sum((1, 2))[:, None])


@wg.kernel(grid={M: 4}, loop={G: 1})
def chosen_rows(x: wg.Memory[P, N], choices: wg.Memory[M, G], out: wg.Memory[M, N], first: int, stop: int):
    @wg.iterate(G, init=0.0, where=lambda: (wg.index(G) >= first) & (wg.index(G) < stop))
    def total(so_far):
        return 2 * so_far + wg.read(x, at={P: wg.read(choices)})

    wg.write(total, out)


@pytest.mark.parametrize("first, stop", [(0, 9), (8, 9), (2, 4), (9, 9), (30, 2)])
def test_reading_ahead_keeps_to_the_steps_that_run(machine, first, stop):
    x, choices, out = whole_numbers(11, 40), torch.randint(11, (6, 9)), blank(6, 40)
    machine.run(chosen_rows, x, choices, out, first, stop)
    assert_equal(out, sum(x[choices[:, step]] * 2 ** (stop - 1 - step) for step in range(first, stop)))


@wg.kernel(grid={M: 4}, loop={G: 1})
def running_sums(x: wg.Memory[M, G]):
    @wg.iterate(G, init=0.0)
    def _(unused):
        wg.write(wg.read(x, at={G: wg.index(G) - 1}) + wg.read(x), x)
        return unused


def test_a_written_tensor_is_not_read_ahead(machine):
    expected = (x := whole_numbers(6, 9)).cumsum(1)
    machine.run(running_sums, x)
    assert_equal(x, expected)


@wg.kernel(loop={G: 1})
def cubes(x: wg.Memory[G, M, N], out: wg.Memory[M, N], *, dtype, flipped):
    def times(a, b):
        return wg.mma(
            wg.rename(a, {N: J}), wg.rename(b, {M: J}), dim=J, precision="tf32" if dtype == torch.float32 else None
        )

    @wg.iterate(G, init=0.0)
    def total(so_far):
        a = wg.read(x)
        square = times(a, a)
        other = (wg.rename(square, {M: N, N: M}) if flipped else square + 1).to(dtype)
        return so_far + times(other, square.to(dtype)) + times((square + 2).to(dtype), other)

    wg.write(total, out)


@pytest.mark.thinned
@pytest.mark.parametrize("dtype, flipped, size", [(F16, True, 64), (F16, False, 56), (torch.float32, False, 64)])
def test_operands_under_other_names(machine, dtype, flipped, size):
    x, out = whole_numbers(3, size, size, dtype=dtype, low=-2, high=3), blank(size, size)
    machine.run(cubes.configure(waves=8), x, out, dtype=dtype, flipped=flipped)
    square = x.double() @ x.double()
    other = square.mT if flipped else square + 1
    assert_equal(out, (other @ square + (square + 2) @ other).sum(0))


@wg.kernel(grid={M: 32}, loop={K: 32})
def in_live_blocks(x: wg.Memory[M, K], live: wg.Memory[P, Q], out: wg.Memory[M], *, side):
    @wg.iterate(K, init=0.0, where=lambda: wg.read(live, at={P: wg.index(M) // side, Q: wg.index(K) // side}))
    def total(so_far):
        return wg.sum(wg.read(x), so_far, dim=K)

    wg.write(total, out)


@pytest.mark.parametrize("side", [8, 64])
def test_a_condition_that_repeats(machine, side):
    x, live, out = whole_numbers(70, 200), torch.rand(-(-70 // side), -(-200 // side)) < 0.5, blank(70)
    machine.run(in_live_blocks, x, live, out, side=side)
    assert_equal(out, (x * live[torch.arange(70)[:, None] // side, torch.arange(200) // side]).sum(1))


@wg.kernel(grid={M: 16, N: 64}, loop={K: 48})
def byte_weights(x: wg.Memory[M, K], weights: wg.Memory[K, N], scales: wg.Memory[N], out: wg.Memory[M, N]):
    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(x), wg.read(weights).to(x.dtype), acc)

    wg.write(product * wg.read(scales), out)


@pytest.mark.thinned
@pytest.mark.parametrize("dtype, n, waves", [(torch.int8, 80, 4), (torch.float8_e4m3fn, 80, 2), (torch.int8, 70, 4)])
def test_bytes_that_lie_along_the_rows_of_an_operand(machine, dtype, n, waves):
    x, weights, scales = whole_numbers(19, 104, dtype=F16), whole_numbers(104, n, dtype=dtype), whole_numbers(n)
    machine.run(byte_weights.configure(waves=waves), x, weights, scales, out := blank(19, n))
    assert_equal(out, x.double() @ weights.double() * scales)
