"""wg.take, against indexing in torch."""

import pytest
import torch
from support import assert_equal, blank, guarded, meta, refused, whole_numbers

import wavegen as wg

M, N, K, D, E, I, J = wg.dims("M N K D E I J")  # noqa: E741


def distinct(*shape, dtype=torch.float32):
    """No element is 0, and no two of a row are equal unless the dtype is too narrow."""
    numbers = torch.rand(shape).argsort(-1) % (120 if dtype.itemsize < 4 else 2**20) + 1
    return guarded(
        (numbers % 2 if dtype == torch.bool else numbers * (2**33 + 1 if dtype == torch.int64 else 1)).to(dtype)
    )


def taken(x, positions):
    """Along the last axis."""
    x, positions = x.long() if x.dtype == torch.int64 else x.double(), positions.expand(len(x), -1).long()
    inside = (positions >= 0) & (positions < x.shape[-1])
    return x.gather(-1, positions.where(inside, 0)).where(inside, 0)


# Each takes an index and the source's size, and says how long its result is.
PATTERNS = {
    "partner": (lambda e, size: e ^ 1, 1),
    "flip": (lambda e, size: size - 1 - e, 1),
    "roll": (lambda e, size: (e - 3) % size, 1),
    "shift": (lambda e, size: e - 1, 1),
    "halves": (lambda e, size: (e + size // 2) % size, 1),
    "upper half": (lambda e, size: e + size // 2, 0.5),
    "odd": (lambda e, size: 2 * e + 1, 0.5),
    "each twice": (lambda e, size: e // 2, 2),
    "padded": (lambda e, size: e - size // 2, 2),
    "scrambled": (lambda e, size: (e * e * 7 + 3) % (size + 2) - 1, 0.75),
}


@wg.kernel(grid={M: 16})
def rearrange(x: wg.Memory[M, D], out: wg.Memory[M, E], *, pattern):
    wg.write(wg.take(wg.read(x), at={D: PATTERNS[pattern][0](wg.index(E), wg.size(D))}), out)


def check_pattern(machine, pattern, size, dtype=torch.float32, rows=20, kernel=rearrange, order=lambda x: x):
    positions, length = PATTERNS[pattern][0], int(size * PATTERNS[pattern][1])
    x, out = order(distinct(rows, size, dtype=dtype)), order(blank(rows, length, dtype=dtype))
    machine.run(kernel, x, out, pattern=pattern)
    assert_equal(out, taken(x, positions(torch.arange(length), size)))


def test_a_roll_between_lanes_and_a_flip_between_waves(machine):
    @wg.kernel(grid={M: 1})
    def both(x: wg.Memory[M, D], out: wg.Memory[M, D], y: wg.Memory[M, E], rolled: wg.Memory[M, E]):
        wg.write(wg.take(wg.read(x), at={D: wg.size(D) - 1 - wg.index(D)}), out)
        wg.write(wg.take(wg.read(y), at={E: (wg.index(E) - 3) % wg.size(E)}), rolled)

    x, y = distinct(2, 2000), distinct(2, 64, dtype=torch.bfloat16)
    machine.run(both, x, out := blank(2, 2000), y, rolled := blank(2, 64, dtype=y.dtype))
    assert_equal(out, x.flip(1))
    assert_equal(rolled, y.roll(3, 1))


@pytest.mark.sweep
@pytest.mark.parametrize("size", [6, 96, 128])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_known_positions(machine, pattern, size):
    check_pattern(machine, pattern, size)


@pytest.mark.sweep
@pytest.mark.parametrize("pattern", ["roll", "halves", "scrambled"])
def test_known_positions_across_waves(machine, pattern):
    check_pattern(machine, pattern, 2048, torch.float16, 2, rearrange.configure(grid={M: 2}))
    check_pattern(
        machine, pattern, 32, order=lambda x: x.T.contiguous().T, rows=64, kernel=rearrange.configure(grid={M: 128})
    )


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", "bool int8 uint8 int16 uint32 int64 float8_e4m3fn float16".split())
def test_every_width(machine, dtype):
    check_pattern(machine, "shift", 64, getattr(torch, dtype))


@wg.kernel(grid={M: 16})
def gather(x: wg.Memory[M, D], positions: wg.Memory[M, E], out: wg.Memory[M, E]):
    rows = wg.read(x)
    wg.write(wg.take(rows - wg.max(rows, dim=D), at={D: wg.read(positions)}), out)


def check_gather(machine, size, count, dtype):
    x, positions, out = distinct(20, size), torch.randint(-2, size + 3, (20, count), dtype=dtype), blank(20, count)
    positions[0, 0] += 2**32 if dtype == torch.int64 else 0
    machine.run(gather, x, positions, out)
    assert_equal(out, taken(x - x.amax(1, keepdim=True), positions))


@pytest.mark.thinned
def test_run_time_positions(machine):
    check_gather(machine, 60, 8, torch.int64)


@pytest.mark.sweep
@pytest.mark.parametrize(("size", "count"), [(1, 5), (16, 100), (512, 512)])
def test_run_time_positions_of_other_sizes(machine, size, count):
    check_gather(machine, size, count, torch.int32)


@pytest.mark.sweep
def test_a_table_is_looked_up_along_a_grid_dim_and_at_a_scalar(machine):
    @wg.kernel(grid={N: 1024})
    def look_up(table: wg.Memory[D], codes: wg.Memory[N], out: wg.Memory[N], place: int):
        entries = wg.read(table)
        wg.write(wg.take(entries, at={D: wg.read(codes)}) + wg.take(entries, at={D: place}), out)

    table, codes, out = distinct(16), torch.randint(16, (1500,), dtype=torch.uint8), blank(1500)
    for place, entry in ((5, table[5]), (16, 0)):
        machine.run(look_up, table, codes, out, place)
        assert_equal(out, table[codes.long()] + entry)


@wg.kernel(grid={M: 64})
def gated(x: wg.Memory[M, K], w: wg.Memory[N, K], out: wg.Memory[M, E], joined: wg.Memory[M, N]):
    product, e, n = wg.mma(wg.read(x), wg.read(w)), wg.index(E), wg.index(N)
    even, odd = (wg.take(product, at={N: 2 * e + phase}) for phase in (0, 1))
    wg.write(even * wg.take(product, at={N: e + wg.size(E)}), out)
    wg.write(wg.where(n < wg.size(E), wg.take(even, at={E: n}), wg.take(odd, at={E: n - wg.size(E)})), joined)


@pytest.mark.thinned
def test_slices_of_a_product_and_their_concatenation(machine):
    x, w = whole_numbers(70, 16, dtype=torch.float16), whole_numbers(64, 16, dtype=torch.float16)
    machine.run(gated, x, w, out := blank(70, 32), joined := blank(70, 64))
    product = x.double() @ w.double().T
    assert_equal(out, product[:, ::2] * product[:, 32:])
    assert_equal(joined, torch.cat([product[:, ::2], product[:, 1::2]], 1))


@pytest.mark.sweep
def test_taken_operands_and_a_carried_value(machine):
    @wg.kernel(grid={M: 64}, loop={N: 64})
    def kernel(q: wg.Memory[M, D], k: wg.Memory[N, D], out: wg.Memory[M, D], state: wg.Memory[D]):
        flipped = {D: wg.size(D) - 1 - wg.index(D)}

        @wg.iterate(N, init=(0.0, wg.index(D)))
        def results(acc, turned):
            scores = wg.mma(wg.take(wg.read(q), at=flipped), wg.take(wg.read(k), at={D: wg.index(D) ^ 1}))
            return wg.mma(scores.to(wg.f16), wg.read(k), acc, dim=N), wg.take(turned, at=flipped)

        wg.write(results[0], out)
        wg.write(results[1], state)

    q, k = whole_numbers(64, 32, dtype=torch.float16), whole_numbers(192, 32, dtype=torch.float16)
    machine.run(kernel.configure(loop={N: 64}), q, k, out := blank(64, 32), state := blank(32))
    assert_equal(out, q.double().flip(1) @ k.double()[:, torch.arange(32) ^ 1].T @ k.double())
    assert_equal(state, torch.arange(32).flip(0))


@pytest.mark.sweep
def test_several_dims_at_once_a_reshape_and_a_diagonal(machine):
    @wg.kernel
    def kernel(
        x: wg.Memory[I, J], swapped: wg.Memory[I, J], flat: wg.Memory[D], again: wg.Memory[I, J], diagonal: wg.Memory[I]
    ):
        tile, i, j, d = wg.read(x), wg.index(I), wg.index(J), wg.index(D)
        wg.write(wg.take(tile, at={I: j, J: i}), swapped)
        wg.write(row := wg.take(tile, at={I: d // 16, J: d % 16}), flat)
        wg.write(wg.take(row, at={D: 16 * i + j}), again)
        wg.write(wg.take(tile, at={J: i}), diagonal)

    x, outs = distinct(12, 16), [blank(12, 16), blank(192), blank(12, 16), blank(12)]
    machine.run(kernel, x, *outs)
    for out, expected in zip(outs, [torch.cat([x[:, :12].T, torch.zeros(12, 4)], 1), x.flatten(), x, x.diagonal()]):
        assert_equal(out, expected)


@pytest.mark.sweep
def test_divided_dims(machine):
    @wg.kernel(grid={M: 8})
    def kernel(x: wg.Memory[M, D / 4], y: wg.Memory[M, D], spread: wg.Memory[M, D], firsts: wg.Memory[M, D / 4]):
        wg.write(wg.take(wg.read(x), at={D / 4: wg.index(D) % 8}), spread)
        wg.write(wg.take(wg.read(y), at={D: 4 * wg.index(D / 4)}), firsts)

    x, y = distinct(9, 8), distinct(9, 30)
    machine.run(kernel, x, y, spread := blank(9, 30), firsts := blank(9, 8))
    assert_equal(spread, x[:, torch.arange(30) % 8])
    assert_equal(firsts, y[:, ::4])


@pytest.mark.parametrize("tile", [1, 16])
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: wg.take(x, at={M: 0}), "wg.take works along a whole dim, but M is split into tiles"),
        (lambda x: wg.take(x, at={D: 0.5}), "the position along D must be an integer"),
        (lambda x: wg.take(x, at=[D]), "`at` takes a dict"),
        (lambda x: wg.take(x, at={D / 2: 0}), "`at` names D/2, but the value has dims"),
        (lambda x: wg.take(x, at={E: 0}), "nothing gives E a size"),
    ],
)
def test_bad_takes_are_refused(tile, misuse, message):
    @wg.kernel(grid={M: tile})
    def kernel(x: wg.Memory[M, D], out: wg.Memory[M, D]):
        wg.write(misuse(wg.read(x)), out)

    with refused(message, line="wg.take("):
        kernel.compile(meta(32, 8), meta(32, 8), target="cpu")
