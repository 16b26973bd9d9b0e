"""Dims, arguments, reads and writes."""

import pytest
import sympy
import torch
from support import DTYPES, SIMULATED, assert_equal, blank, guarded, whole_numbers

import wavegen as wg

B, H, G, M, N, K, P, R, S = wg.dims("B H G M N K P R S")


@wg.kernel(grid={M: 16, N: 32})
def copy(x: wg.Memory[M, N], out: wg.Memory[M, N]):
    wg.write(wg.read(x), out)


def test_equal_names_are_equal_dims():
    assert wg.dims("M, N") == (M, N)
    assert isinstance(M, sympy.Symbol)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_copy(machine, dtype):
    for shape in [(33, 65), (32, 64), (1, 1), (0, 5), (5, 0)]:
        x, out = whole_numbers(*shape, dtype=dtype), blank(*shape, dtype=dtype)
        machine.run(copy, x, out)
        assert_equal(out, x)


def test_values_broadcast_and_transpose_by_name(machine):
    @wg.kernel(grid={M: 8, N: 32})
    def combine(
        x: wg.Memory[N, K, M],
        row: wg.Memory[M],
        column: wg.Memory[N],
        one: wg.Memory[()],
        out: wg.Memory[M, K, N],
        spread: wg.Memory[M, N],
    ):
        wg.write(wg.read(x) * wg.read(row) + wg.read(column) - wg.read(one), out)
        wg.write(wg.read(row), spread)

    x, row, column, one = whole_numbers(37, 3, 19), whole_numbers(19), whole_numbers(37), torch.tensor(2.0)
    out, spread = blank(19, 3, 37), blank(19, 37)
    machine.run(combine, x, row, column, one, out, spread)
    assert_equal(out, x.permute(2, 1, 0) * row[:, None, None] + column - 2)
    assert_equal(spread, row[:, None])


def test_a_kernel_without_a_grid(machine):
    @wg.kernel
    def total(x: wg.Memory[M, N, torch.float16], out: wg.Memory[wg.f32]):
        wg.write(wg.sum(wg.sum(wg.read(x), dim=N), dim=M), out)

    x, out = whole_numbers(5, 23, dtype=torch.float16), blank()
    machine.run(total, x, out)
    assert_equal(out, x.double().sum())


def test_index_size_and_full(machine):
    @wg.kernel(grid={B: 1, M: 16})
    def positions(out: wg.Memory[B, M, N], counts: wg.Memory[B, M], rounded: wg.Memory[B, M, N]):
        sizes = wg.size(B) + wg.size(M) + wg.size(N)
        wg.write(wg.index(B) * 10000 + wg.index(M) * 100 + wg.index(N) - sizes, out)
        wg.write(wg.sum(wg.full([M, N], 2), dim=N), counts)
        wg.write(wg.full(N, 257.0, wg.bf16), rounded)

    for batch, rows in [(2, 19), (3, 40)]:
        out, counts, rounded = blank(batch, rows, 7, dtype=torch.int32), blank(batch, rows), blank(batch, rows, 7)
        machine.run(positions, out, counts, rounded)
        b, m, n = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
        assert_equal(out, b * 10000 + m * 100 + n - sum(out.shape))
        assert_equal(counts, 14)
        assert_equal(rounded, 256)


def test_run_time_scalars(machine):
    @wg.kernel(grid={N: 32})
    def affine(x: wg.Memory[N], out: wg.Memory[N], counted: wg.Memory[N], scale: float, shift: int, negate: bool):
        scaled = wg.read(x) * scale
        assert scaled.dtype == x.dtype
        wg.write(wg.where(negate, -scaled, scaled), out)
        wg.write(wg.index(N) + shift, counted)

    x = whole_numbers(40, dtype=torch.float16)
    for scale, shift, negate in [(0.5, 3, False), (2, -(2**31), True), (-1.5, 2**31, False), (1e39, -(2**62), True)]:
        out, counted = blank(40), blank(40, dtype=torch.int64)
        machine.run(affine, x, out, counted, scale, shift, negate)
        assert_equal(out, x.float() * torch.tensor(scale, dtype=torch.float64).float() * (-1 if negate else 1))
        assert_equal(counted, torch.arange(40) + shift)


def test_size_parameters_size_grid_loop_and_whole_dims(machine):
    @wg.kernel(grid={M: 16}, loop={K: 8})
    def triangle(out: wg.Memory[P], rows: wg.Size[M], steps: wg.Size[K], width: wg.Size[N]):
        @wg.iterate(K, init=0)
        def total(acc):
            return wg.sum(wg.index(K), acc, dim=K)

        wg.write(total + wg.sum(wg.index(N), dim=N) + rows + steps * width, out, at={P: wg.index(M)})

    for rows, steps in [(20, 11), (3, 0), (0, 4)]:
        out = blank(30)
        machine.run(triangle, out, rows, steps, 5)
        assert_equal(out[:rows], sum(range(steps)) + 10 + rows + steps * 5)
        assert out[rows:].isnan().all()


def test_none_tensors_and_constants(machine):
    @wg.kernel(grid={M: 16})
    def layer(x: wg.Memory[M, N], bias: wg.Memory[N] | None, out: wg.Memory[M, N], *, activation=None):
        value = wg.read(x) if bias is None else wg.read(x) + wg.read(bias)
        wg.write(activation(value) if activation else value, out)

    x, bias, out = whole_numbers(20, 12), whole_numbers(12), blank(20, 12)
    machine.run(layer, x, bias, out)
    assert_equal(out, x + bias)
    machine.run(layer, x, None, out, activation=wg.abs)
    assert_equal(out, x.abs())


def gathered(table, positions):
    inside = (positions >= 0) & (positions < len(table))
    return torch.where(inside[:, None], table[positions.clamp(0, len(table) - 1)], 0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_gather_and_scatter_out_of_range(machine, dtype):
    @wg.kernel(grid={M: 16})
    def move(table: wg.Memory[P, N], rows: wg.Memory[M], out: wg.Memory[M, N], placed: wg.Memory[P, N]):
        row = wg.read(rows)
        values = wg.read(table, at={P: row}) + 1
        wg.write(values, out)
        wg.write(values, placed, at={P: row})

    # The last two would land on rows 3 and 4 if they were cut to 32 bits.
    far = [2**31 - 1, -(2**31)] if dtype == torch.int32 else [2**32 + 3, -(2**32) + 4]
    rows = torch.cat([torch.randperm(20)[:18] + 5, torch.tensor([0, -1, 25, -25, 1000, *far])]).to(dtype)
    table, out, placed = whole_numbers(25, 24), blank(len(rows), 24), blank(25, 24)
    machine.run(move, table, guarded(rows), out, placed)
    assert_equal(out, gathered(table, rows) + 1)
    assert_equal(placed, torch.where(torch.isin(torch.arange(25), rows)[:, None], table + 1, torch.nan))


def test_gather_along_the_unit_stride_axis_and_along_two_axes(machine):
    @wg.kernel(grid={M: 8})
    def pick(x: wg.Memory[M, P], columns: wg.Memory[M, N], out: wg.Memory[M, N], diagonal: wg.Memory[M]):
        wg.write(wg.read(x, at={P: wg.read(columns)}), out)
        wg.write(wg.read(x, at={M: wg.size(M) - 1 - wg.index(M), P: wg.index(M)}), diagonal)

    x, columns, out, diagonal = whole_numbers(19, 40), torch.randint(40, (19, 12)), blank(19, 12), blank(19)
    machine.run(pick, x, columns, out, diagonal)
    assert_equal(out, x.gather(1, columns))
    assert_equal(diagonal, x.flip(0).diagonal())


def test_offsets_read_valid_zeros_and_drop_writes(machine):
    @wg.kernel(grid={M: 16})
    def shift(x: wg.Memory[M, N], out: wg.Memory[M, N], peak: wg.Memory[M], moved: wg.Memory[M, N], by: int):
        values = wg.read(x, at={M: wg.index(M) + by, N: wg.index(N) + by})
        wg.write(values, out)
        wg.write(wg.max(values, dim=N), peak)
        wg.write(wg.read(x), moved, at={M: wg.index(M) - by, N: wg.index(N) - by})

    x = whole_numbers(35, 24, dtype=torch.float16, high=0)
    for by in (0, 3, -5, 8, 40):
        out, peak, moved = blank(35, 24, dtype=torch.float16), blank(35), blank(35, 24, dtype=torch.float16)
        machine.run(shift, x, out, peak, moved, by)
        window = (slice(40 + by, 75 + by), slice(40 + by, 64 + by))
        assert_equal(out, torch.nn.functional.pad(x, [40] * 4)[window])
        assert_equal(peak, out.amax(1))
        assert_equal(moved, torch.nn.functional.pad(x, [40] * 4, value=torch.nan)[window])


def test_grouped_heads_and_pages_feed_a_product(machine):
    @wg.kernel(grid={H: 1, M: 64}, loop={N: 32})
    def scores(q: wg.Memory[H, M, K], pages: wg.Memory[P, G, S, K], table: wg.Memory[R], out: wg.Memory[H, M, N]):
        @wg.iterate(N)
        def _():
            page = wg.read(table, at={R: wg.index(N) // wg.size(S)})
            keys = wg.read(pages, at={P: page, G: wg.index(H) // 2, S: wg.index(N) % wg.size(S)})
            wg.write(wg.mma(wg.read(q), keys), out)

    q, pages = whole_numbers(4, 20, 32, dtype=torch.float16), whole_numbers(6, 2, 16, 32, dtype=torch.float16)
    table, out = torch.tensor([4, 0, 5], dtype=torch.int32), blank(4, 20, 43)
    machine.run(scores, q, pages, table, out)
    keys = pages[table].transpose(0, 1).flatten(1, 2)[:, :43].repeat_interleave(2, 0)
    assert_equal(out, q.double() @ keys.double().mT)


def test_a_position_made_of_two_dims(machine):
    @wg.kernel(grid={N: 32})
    def convolve(x: wg.Memory[P], taps: wg.Memory[K], out: wg.Memory[N]):
        window = wg.read(x, at={P: 2 * wg.index(N) + wg.index(K) - 2})
        wg.write(wg.sum(window * wg.read(taps), dim=K), out)

    x, taps, out = whole_numbers(99), whole_numbers(5), blank(50)
    machine.run(convolve, x, taps, out)
    assert_equal(out, torch.nn.functional.conv1d(x[None], taps[None, None], stride=2, padding=2)[0])


def test_rename_swaps_whole_dims(machine):
    @wg.kernel
    def symmetrise(x: wg.Memory[M, N], out: wg.Memory[M, N]):
        value = wg.read(x)
        wg.write(value + 10 * wg.rename(value, {M: N, N: M}), out)

    x, out = whole_numbers(19, 19), blank(19, 19)
    machine.run(symmetrise, x, out)
    assert_equal(out, x + 10 * x.T)


def test_rename_to_a_new_dim(machine):
    @wg.kernel(grid={M: 4})
    def rank(x: wg.Memory[M, N], out: wg.Memory[M, N]):
        value = wg.read(x)
        wg.write(wg.sum(wg.rename(value, {N: K}) < value, dim=K), out)

    x, out = whole_numbers(9, 21, low=1, high=30), blank(9, 21, dtype=torch.int32)
    machine.run(rank, x, out)
    assert_equal(out, (x[:, None, :] < x[:, :, None]).sum(2))


def test_the_twin_of_a_loop_dim_shares_its_tile_and_tail(machine):
    @wg.kernel(loop={N: 16})
    def scan(x: wg.Memory[N], out: wg.Memory[N], total: wg.Memory[()]):
        @wg.iterate(N, init=0.0)
        def end(before):
            earlier = wg.rename(wg.read(x) + 1, {N: K})
            wg.write(wg.sum(wg.where(wg.index(K) <= wg.index(N), earlier, 0), before, dim=K), out)
            return wg.sum(earlier, before, dim=K)

        wg.write(end, total)

    x, out, total = whole_numbers(41), blank(41), blank()
    machine.run(scan, x, out, total)
    assert_equal(out, (x + 1).cumsum(0))
    assert_equal(total, (x + 1).sum())


def test_the_same_view_may_be_read_and_written(machine):
    @wg.kernel(grid={M: 16})
    def update(x: wg.Memory[M, N], out: wg.Memory[M, N], seen: wg.Memory[M, N]):
        before = wg.read(x)
        wg.write(before * 2, out)
        wg.write(wg.read(x) * 100 + before, seen)

    x, seen = whole_numbers(35, 20), blank(35, 20)
    original = x.clone()
    machine.run(update, x, x, seen)
    assert_equal(x, original * 2)
    assert_equal(seen, original * 201)


def test_accesses_to_one_argument_keep_program_order(machine):
    @wg.kernel(grid={B: 1})
    def shuffle(x: wg.Memory[B, M, N]):
        mirrored = {M: wg.size(M) - 1 - wg.index(M), N: wg.size(N) - 1 - wg.index(N)}
        wg.write(wg.read(x, at=mirrored) + 1, x)
        wg.write(wg.read(x, at={M: wg.index(N), N: wg.index(M)}) * 2, x)
        wg.write(-7, x, at={N: 3})

    x = whole_numbers(3, 40, 40, high=99)
    expected = (x.flip(1, 2) + 1).mT * 2
    expected[:, :, 3] = -7
    machine.run(shuffle, x)
    assert_equal(x, expected)


def test_a_loop_reads_what_its_last_step_wrote(machine):
    @wg.kernel(loop={S: 1})
    def powers(step: wg.Memory[N, K], history: wg.Memory[S, M, N]):
        @wg.iterate(S, where=lambda: wg.index(S) > 0)
        def _():
            last = wg.read(history, at={S: wg.index(S) - 1, N: wg.index(K)})
            wg.write(wg.mma(last, wg.read(step)), history)

    step, history = torch.eye(32)[torch.randperm(32)].half(), blank(6, 64, 32, dtype=torch.float16)
    history[0] = whole_numbers(64, 32)
    machine.run(powers, step, history)
    assert_equal(history, torch.stack([history[0].float() @ step.T.float().matrix_power(n) for n in range(6)]))


@pytest.mark.parametrize("target", SIMULATED)
def test_print_shows_a_tile_under_the_simulator(capsys, target):
    @wg.kernel(grid={N: 4})
    def show(x: wg.Memory[N]):
        wg.print(wg.read(x) * 2)

    with wg.simulate(target):
        show(torch.arange(6))
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("N=0:4", "[0 2 4 6]", "N=4:6", "[ 8 10]", "wg.print(wg.read(x) * 2)"))
