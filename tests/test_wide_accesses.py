"""Accesses are as wide as their addresses allow, and right at every edge."""

import itertools
import operator
import random
import re
from collections import Counter

import pytest
import torch
from support import assert_equal, blank, meta, whole_numbers

import wavegen as wg
from wavegen.simulator import memory_ops

D, P, M, N, K = wg.dims("D P M N K")
BF16 = torch.bfloat16


def widths(kernel, *args, **constants):
    """The bytes that the kernel's loads move, and those that its stores do."""
    moved = {"ld": set(), "st": set()}
    ptx = kernel.compile(*args, target="sm_90a", **constants).asm
    for op, count, bits in re.findall(r"\b(ld|st)\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", ptx):
        moved[op].add(int(count or 1) * int(bits) // 8)
    return moved["ld"], moved["st"]


def gathered(x, columns):
    inside = (columns >= 0) & (columns < x.shape[-1])
    return torch.where(inside, x[..., columns.clamp(0, x.shape[-1] - 1)], 0)


@wg.kernel(grid={M: 16, N: 64})
def gather(x: wg.Memory[M, D], out: wg.Memory[M, N], *, column):
    wg.write(wg.read(x, at={D: column(wg.index(N), wg.size(N), wg.where)}), out)


@wg.kernel(grid={M: 16, N: 64})
def scatter(x: wg.Memory[M, N], out: wg.Memory[M, D], *, column):
    wg.write(wg.read(x), out, at={D: column(wg.index(N), wg.size(N), wg.where)})


# With the bytes of a read of bf16 there, and of a write; none where several positions meet.
COLUMNS = {
    "a size": (lambda n, size, where: n + size, 16, 16),
    "half a size": (lambda n, size, where: n + size // 2, 8, 8),
    "four back": (lambda n, size, where: n - 4, 8, 8),
    "two on": (lambda n, size, where: n + 2, 4, 4),
    "one on": (lambda n, size, where: n + 1, 2, 2),
    "rotated": (lambda n, size, where: (n + 64) % 128, 16, 16),
    "rotated by where": (lambda n, size, where: where(n < 32, n + 64, n - 32), 16, 16),
    "parted within a vector": (lambda n, size, where: where(n <= 32, n, n + 64), 2, 2),
    "parted at half a vector": (lambda n, size, where: where(n > 35, n + 64, n), 8, 8),
    "rotated in thirds": (lambda n, size, where: (n + 48) % 96, 16, 16),
    "flipped halves": (lambda n, size, where: n ^ 16, 16, 16),
    "flipped pairs": (lambda n, size, where: n ^ 2, 4, 4),
    "blocks": (lambda n, size, where: n // 16 * 32 + n % 16, 16, 16),
    "shifted blocks": (lambda n, size, where: (n + 2) // 16 * 32 + (n + 2) % 16, 4, 4),
    "odd ones": (lambda n, size, where: 2 * n + 1, 16, 2),
    "every third": (lambda n, size, where: 3 * n - 7, 16, 2),
    "backwards": (lambda n, size, where: size - n, 2, 2),
    "wrapped": (lambda n, size, where: n % 4, 8, None),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", COLUMNS)
def test_coordinates_that_count_up(name):
    column, read_bytes, written_bytes = COLUMNS[name]
    columns = column(torch.arange(72), 72, torch.where)
    x, out = whole_numbers(19, 136, dtype=BF16, low=-99, high=99), blank(19, 72, dtype=BF16)
    with wg.simulate("sm_90a"):
        gather(x, out, column=column)
    assert_equal(out, gathered(x, columns))
    assert widths(gather, x, out, column=column)[0] == {read_bytes}
    if written_bytes:
        values, expected, inside = whole_numbers(19, 72, dtype=BF16), x.clone(), (columns >= 0) & (columns < 136)
        expected[:, columns[inside]] = values[:, inside]
        with wg.simulate("sm_90a"):
            scatter(values, x, column=column)
        assert_equal(x, expected)
        assert widths(scatter, values, x, column=column)[1] == {written_bytes}


def random_column(chance, depth):
    """An expression that means the same to torch and to a kernel."""
    if not depth:
        return chance.choice([lambda n, size, where: n] * 4 + [lambda n, size, where: n * 0 + size])
    a, b = random_column(chance, depth - 1), random_column(chance, chance.randrange(depth))
    k, small = chance.choice([1, 2, 3, 4, 6, 7, 8, 12, 15, 16, 24, 31, 32, 48, 64]), chance.choice([1, 2, 3, 4])
    compare = chance.choice([operator.lt, operator.le, operator.gt, operator.ge])
    op = chance.choice(
        [operator.add, operator.sub, operator.floordiv, operator.mod, operator.and_, operator.or_, operator.xor]
    )
    return chance.choice(
        [
            lambda *args: op(a(*args), k),
            lambda *args: op(a(*args), k),
            lambda *args: a(*args) * small,
            lambda *args: a(*args) + b(*args) // 16 * k,
            lambda *args: a(*args) - b(*args),
            lambda *args: args[2](compare(b(*args), k), a(*args), a(*args) + 4 * k),
        ]
    )


def test_random_coordinates():
    x = torch.arange(1.0, 137).repeat(2, 1).bfloat16()
    for seed in range(40):
        column, out = random_column(random.Random(seed), 1 + seed % 3), blank(2, 72, dtype=BF16)
        with wg.simulate("sm_90a"):
            gather(x, out, column=column)
        assert_equal(out, gathered(x, column(torch.arange(72), 72, torch.where)), f"seed {seed}")


@wg.kernel(grid={M: 16, N: 64})
def copy(x: wg.Memory[M, N], out: wg.Memory[M, N]):
    wg.write(wg.read(x), out)


@pytest.mark.parametrize(
    ("dtype", "length", "size"),
    [(BF16, 76, 8), (BF16, 74, 4), (BF16, 73, 2), (torch.float32, 74, 8), (torch.int8, 76, 4)],
)
def test_rows_that_are_less_aligned(machine, dtype, length, size):
    x, out = whole_numbers(19, length, dtype=dtype), blank(19, length, dtype=dtype)
    machine.run(copy, x, out)
    assert_equal(out, x)
    if machine.name == "sm_90a":
        assert widths(copy, x, out) == ({size}, {size})


@wg.kernel(grid={M: 16})
def triple_rows(x: wg.Memory[M, N], out: wg.Memory[M, N]):
    wg.write(wg.read(x) * 3, out)


@pytest.mark.parametrize(("dtype", "length"), [(BF16, 197), (BF16, 198), (torch.int8, 197), (torch.float32, 197)])
def test_narrow_loads_are_all_issued_before_the_first_is_used(machine, dtype, length):
    x, out = whole_numbers(19, length, dtype=dtype), blank(19, length, dtype=dtype)
    machine.run(triple_rows, x, out)
    assert_equal(out, x * 3)
    if machine.name == "sm_90a":
        above, below = triple_rows.compile(x, out, target="sm_90a").asm.split("bra.uni again")
        assert "ld.global" in above and "ld.global" not in below and not re.search(r"\b(mul|fma)[.\w]*f", above)


@wg.kernel(grid={N: 1024})
def copy_between(x: wg.Memory[N], out: wg.Memory[N], first: int, stop: int, *, store):
    @wg.when((wg.index(N) >= first) & (wg.index(N) < stop))
    def _():
        store(wg.read(x), out)


@pytest.mark.parametrize("store", [wg.write, wg.atomic_add])
def test_long_rows_are_narrow_only_at_their_edges(machine, store):
    for first, stop in [(0, 9999), (3, 5), (517, 1029)]:
        x, out = whole_numbers(2053, dtype=BF16, low=1), whole_numbers(2053, dtype=BF16, low=0, high=1)
        machine.run(copy_between, x, out, first, stop, store=store)
        assert_equal(out, x * ((torch.arange(2053) >= first) & (torch.arange(2053) < stop)))


def test_a_long_row_of_odd_length_takes_few_accesses():
    x, out = whole_numbers(4099, dtype=BF16), blank(4099, dtype=BF16)
    with wg.simulate("sm_90a") as simulation:
        copy_between(x, out, 0, 4099, store=wg.write)
    assert simulation.counts["load"] == simulation.counts["store"] == 4096 // 256 + 3 + 8


@wg.kernel(grid={M: 16})
def rotate(x: wg.Memory[M, D], out: wg.Memory[M, D], count: wg.Size[P], *, step):
    places = [{D: step * wg.index(P) + phase} for phase in range(step)]
    parts = [wg.read(x, at=at) for at in places]
    for part, at in zip(parts, places[1:] + places[:1]):
        wg.write(part, out, at=at)


@pytest.mark.parametrize(("step", "count", "length"), [(2, 64, 128), (3, 128, 376), (4, 124, 504), (2, 37, 74)])
def test_strided_accesses_are_joined(machine, step, count, length):
    x = whole_numbers(19, length, dtype=BF16, low=-99, high=99)
    expected = torch.nn.functional.pad(x, (0, step * count))[:, : step * count].view(19, -1, step).roll(1, 2)
    expected = torch.cat([expected.flatten(1), x[:, step * count :]], 1)[:, :length]
    if machine.name == "sm_90a" and length % 8 == 0:
        assert widths(rotate, x, x, count, step=step) == ({16}, {16})
    machine.run(rotate, x, x, count, step=step)
    assert_equal(x, expected)


@wg.kernel(grid={M: 16, N: 128})
def rotate_fields(x: wg.Memory[M, N, P], out: wg.Memory[M, N, P], *, fields):
    parts = [wg.read(x, at={P: field}) for field in range(fields)]
    for field, part in enumerate(parts):
        wg.write(part, out, at={P: (field + 1) % fields})


@pytest.mark.parametrize(("count", "length", "fields"), [(132, 2, 2), (136, 3, 3), (67, 2, 2), (72, 2, 3), (72, 4, 3)])
def test_the_fields_of_short_records_are_joined(machine, count, length, fields):
    x = whole_numbers(19, count * length, dtype=BF16, low=-99, high=99).unflatten(1, (count, length))
    out = whole_numbers(19, count * length, dtype=BF16).unflatten(1, (count, length))
    expected = out.clone()
    expected[..., :fields] = torch.nn.functional.pad(x, (0, 1))[..., :fields].roll(1, 2)[..., :length]
    machine.run(rotate_fields, x, out, fields=fields)
    assert_equal(out, expected)
    if machine.name == "sm_90a" and count > 128:
        assert widths(rotate_fields, x, out, fields=fields) == ({16}, {16})


def test_strided_accesses_keep_their_order(machine):
    @wg.kernel(grid={M: 16})
    def chain(x: wg.Memory[M, D], count: wg.Size[P]):
        even, odd = ({D: 2 * wg.index(P) + phase} for phase in (0, 1))
        wg.write(wg.read(x, at=odd) + 1, x, at=even)
        wg.write(wg.read(x, at=even) * 2, x, at=odd)
        wg.write(7, x, at={D: 2 * wg.index(P) + 2})

    x = whole_numbers(19, 64)
    expected = torch.stack([x[:, 1::2] + 1, 2 * x[:, 1::2] + 2], -1).flatten(1)
    expected[:, 2::2] = 7
    machine.run(chain, x, 32)
    assert_equal(x, expected)


@wg.kernel(grid={M: 64, N: 64})
def transpose(x: wg.Memory[M, N], out: wg.Memory[N, M]):
    wg.write(wg.read(x), out)


@wg.kernel(grid={M: 64, N: 64})
def add_transposed(x: wg.Memory[M, N], y: wg.Memory[N, M], out: wg.Memory[M, N]):
    wg.write(wg.read(x) + wg.read(y), out)


@wg.kernel(grid={M: 64, N: 128})
def product(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
    wg.write(wg.mma(wg.read(a), wg.read(b)), c)


SHAPES = [(80, 144), (67, 144), (80, 69), (67, 69), (68, 70)]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [*zip(SHAPES, [BF16, torch.float32, torch.int8, BF16, torch.int64]), (SHAPES[0], torch.int8)],
    ids=str,
)
def test_transposes(machine, shape, dtype):
    x, out = whole_numbers(*shape, dtype=dtype, low=-99, high=99), blank(*shape[::-1], dtype=dtype)
    machine.run(transpose, x, out)
    assert_equal(out, x.T)


def test_a_read_across_the_rows(machine):
    x, y, out = whole_numbers(72, 136, dtype=BF16), whole_numbers(136, 72, dtype=BF16), blank(72, 136, dtype=BF16)
    machine.run(add_transposed, x, y, out)
    assert_equal(out, x + y.T)
    if machine.name == "sm_90a":
        assert widths(add_transposed, x, y, out) == ({16}, {16})


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_a_product_with_rows_of_odd_length(machine, dtype):
    a, b, c = whole_numbers(70, 16, dtype=BF16), whole_numbers(197, 16, dtype=BF16), blank(70, 197, dtype=dtype)
    machine.run(product, a, b, c)
    assert_equal(c, a.float() @ b.float().T)


@pytest.mark.thinned
@pytest.mark.parametrize("name", ["a size", "four back", "flipped halves", "blocks", "pairs", "in part"])
def test_a_product_at_other_columns(machine, name):
    columns = {"pairs": [lambda n, *_: 2 * n, lambda n, *_: 2 * n + 1], "in part": [lambda n, *_: n]}
    columns = columns.get(name) or [COLUMNS[name][0]]
    stop = 40 if name == "in part" else 96

    @wg.kernel(grid={M: 64, N: 128})
    def placed(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, D]):
        result = wg.mma(wg.read(a), wg.read(b))

        @wg.when(wg.index(N) < stop)
        def _():
            for number, column in enumerate(columns):
                wg.write(result + number, c, at={D: column(wg.index(N), wg.size(N), wg.where) + 8})

    a, b, c = whole_numbers(70, 16, dtype=BF16), whole_numbers(96, 16, dtype=BF16), whole_numbers(70, 208, dtype=BF16)
    expected = c.clone()
    for number, column in enumerate(columns):
        expected[:, column(torch.arange(stop), 96, torch.where) + 8] = (a @ b.T + number)[:, :stop]
    machine.run(placed, a, b, c)
    assert_equal(c, expected)


@pytest.fixture
def traffic(monkeypatch):
    """The worst bank conflict of the simulated kernels, and the most sectors that one store has touched."""
    worst = Counter()
    aligned, addressed = memory_ops.check_aligned, memory_ops._addressed

    def count_conflicts(offsets, size):
        together = 32 // max(size // 4, 1)
        for lanes in offsets.reshape(-1, together):
            words = {(start + byte) // 4 for start in lanes.tolist() for byte in range(size)}
            worst["conflicts"] = max(worst["conflicts"], *Counter(word % 32 for word in words).values())
        aligned(offsets, size)

    def count_sectors(wave, node, value, *rest):
        tensor, offsets, active = addressed(wave, node, value, *rest)
        sectors = len({offset * value.dtype.bytes // 32 for offset in offsets.tolist()})
        worst["spare sectors"] = max(worst["spare sectors"], sectors - value.length * value.dtype.bytes)
        return tensor, offsets, active

    monkeypatch.setattr(memory_ops, "check_aligned", count_conflicts)
    monkeypatch.setattr(memory_ops, "_addressed", count_sectors)
    return worst


@pytest.mark.parametrize(
    ("shape", "dtype"), [*itertools.product(SHAPES[:4], [BF16, torch.float32]), ((96, 160), torch.int8)], ids=str
)
def test_a_transpose_is_coalesced_and_has_no_bank_conflicts(traffic, shape, dtype):
    with wg.simulate("sm_90a"):
        transpose(torch.zeros(shape, dtype=dtype), torch.zeros(shape[::-1], dtype=dtype))
    assert traffic["conflicts"] == 1
    assert traffic["spare sectors"] == any(length % 2 for length in shape)  # an odd row straddles one more


def test_a_product_is_written_along_its_rows(traffic):
    with wg.simulate("sm_90a"):
        product(*(torch.zeros(shape, dtype=BF16) for shape in [(64, 16), (197, 16), (64, 197)]))
    assert traffic["spare sectors"] == 1


def test_an_exchange_gives_way_to_the_stages_that_were_asked_for():
    @wg.kernel(grid={M: 128, N: 256}, loop={K: 64})
    def gemm(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
        wg.write(wg.iterate(K, init=0.0)(lambda acc: wg.mma(wg.read(a), wg.read(b), acc)), c)

    tensors = [meta(*shape, dtype=BF16) for shape in [(512, 512), (511, 512), (512, 511)]]
    assert "exchange" in gemm.compile(*tensors, target="sm_90a").scheduled
    bound = gemm.configure(grid={M: 128, N: 256}, loop={K: 64}, stages=4)
    assert "exchange" not in bound.compile(*tensors, target="sm_90a").scheduled


@pytest.mark.parametrize("length", [768, 7168])
def test_no_wave_repeats_the_work_of_another(length):
    @wg.kernel(grid={M: 1})
    def rows(x: wg.Memory[M, N], out: wg.Memory[M, N]):
        wg.write(wg.read(x), out)

    x, out = torch.zeros(2, 1, length, dtype=BF16)
    compiled = rows.compile(x, out, target="sm_90a")
    (waves,) = set(re.findall(r"read .* (\d+)w@1", compiled.scheduled))
    assert int(waves) == compiled.schedule.waves
