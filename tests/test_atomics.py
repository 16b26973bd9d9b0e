"""wg.atomic_add, and sums and products along a grid dim."""

import math
import re

import pytest
import torch
from support import FLOATS, INTEGERS, assert_equal, blank, guarded, meta, refused, whole_numbers

import wavegen as wg

B, M, N, K, P = wg.dims("B M N K P")


@wg.kernel(grid={B: 1, M: 16, N: 32})
def add_batches(x: wg.Memory[B, M, N], out: wg.Memory[M, N]):
    wg.atomic_add(wg.read(x), out)


@wg.kernel(grid={M: 64})
def scatter(x: wg.Memory[M], places: wg.Memory[M], out: wg.Memory[P]):
    wg.atomic_add(wg.read(x), out, at={P: wg.read(places)})


@wg.kernel(grid={M: 64, N: 64, K: 32})
def split_gemm(a: wg.Memory[M, K], b: wg.Memory[N, K], bias: wg.Memory[N], c: wg.Memory[M, N], scale: float):
    wg.atomic_add(wg.mma(wg.read(a), wg.read(b), dim=K) * scale, c)
    wg.atomic_add(wg.read(bias), c)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_every_dtype_adds_to_what_is_there(machine, dtype):
    for columns in (40, 37)[: 1 + (dtype.itemsize == 2)]:
        x, out = whole_numbers(3, 20, columns, dtype=dtype), whole_numbers(20, columns, dtype=dtype)
        x *= 2**40 if dtype == torch.int64 else 1
        expected = out + x.sum(0)
        machine.run(add_batches, x, out)
        assert_equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_duplicate_places_all_count_and_strays_are_dropped(machine, dtype):
    x, places, out = whole_numbers(150, dtype=dtype), torch.randint(-2, 9, (150,)), whole_numbers(7, dtype=dtype)
    inside = (places >= 0) & (places < 7)
    expected = out.double().index_add(0, places[inside], x[inside].double())
    machine.run(scatter, x, places, out)
    assert_equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32], ids=str)
def test_no_addition_is_lost_between_threads(hardware, dtype):
    count, bins = 2048 * 256, 256
    out = guarded(torch.zeros(bins, dtype=dtype))
    hardware.run(scatter, torch.ones(count, dtype=dtype), torch.arange(count) % bins, out)
    assert_equal(out, 2048)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_bytes_add_at_every_alignment_and_spare_their_neighbours(machine, dtype):
    x, out = whole_numbers(3, 20, 37, dtype=dtype), whole_numbers(20, 37, dtype=dtype)
    expected = out.float() + x.float().sum(0)  # no sum is beyond 16, so all are exact
    machine.run(add_batches, x, out)
    assert_equal(out, expected)


def test_int8_wraps_and_fp8_rounds_and_saturates_at_each_addition(machine):
    places = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2, 2])
    x = guarded(torch.tensor([100, -100, 1], dtype=torch.int8)[places])
    machine.run(scatter, x, places, out := guarded(torch.tensor([0, 0, 127], dtype=torch.int8)))
    assert_equal(out, [44, -44, -126])
    x = guarded(torch.tensor([256, 0.5, 1])[places].to(torch.float8_e4m3fn))
    machine.run(scatter, x, places, out := guarded(torch.tensor([0, 16, math.nan]).to(torch.float8_e4m3fn)))
    assert_equal(out, [448, 16, math.nan])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_bytes_of_one_word_are_added_to_and_stored_by_many_threads(hardware, dtype):
    @wg.kernel(grid={B: 1, M: 256})
    def count_and_mark(x: wg.Memory[M], counts: wg.Memory[M], marks: wg.Memory[M], rounds: wg.Size[B]):
        wg.atomic_add(1, counts)
        wg.when(wg.index(B) == 7)(lambda: wg.write(wg.read(x), marks))

    x, both = whole_numbers(2**16, dtype=dtype), guarded(torch.zeros(2**17).to(dtype)).view(-1, 2)
    hardware.run(count_and_mark, x, both[:, 0], both[:, 1], 15)
    assert_equal(both, torch.stack([torch.full((2**16,), 15), x.float()], 1))


def test_dims_that_the_destination_lacks_are_summed_and_copies_add_once(machine):
    @wg.kernel(grid={M: 32}, loop={N: 64})
    def totals(x: wg.Memory[M, N], rows: wg.Memory[M], columns: wg.Memory[N], total: wg.Memory[()]):
        wg.atomic_add(1000, total)

        @wg.iterate(N)
        def _():
            for out in (rows, columns, total):
                wg.atomic_add(wg.read(x) + 1, out)

    x, outs = whole_numbers(70, 100), [guarded(torch.zeros(shape)) for shape in (70, 100, ())]
    machine.run(totals, x, *outs)
    for out, expected in zip(outs, [(x + 1).sum(1), (x + 1).sum(0), (x + 1).sum() + 1000]):
        assert_equal(out, expected)


def test_terms_mask_the_sum_and_lend_it_their_dims(machine):
    @wg.kernel(grid={M: 32})
    def positives(x: wg.Memory[M, N], sums: wg.Memory[N], counts: wg.Memory[M], reduced: wg.Memory[M]):
        @wg.when((wg.read(x) > 0) & (wg.index(N) != 2) & (wg.index(M) != 3))
        def _():
            wg.atomic_add(wg.read(x), sums)
            wg.atomic_add(1, counts)
            wg.atomic_add(wg.sum(wg.read(x), dim=N), reduced)

    x = whole_numbers(70, 9)
    x[5, 2] = x[3, 4] = x[6, 6] = math.nan
    kept = (x > 0) & (torch.arange(9) != 2) & (torch.arange(70)[:, None] != 3)
    outs = [guarded(torch.zeros(9)), guarded(torch.zeros(70, dtype=torch.int32)), guarded(torch.zeros(70))]
    machine.run(positives, x, *outs)
    for out, expected in zip(outs, [x.where(kept, 0).sum(0), kept.sum(1), x.where(kept, 0).sum(1)]):
        assert_equal(out, expected)


@pytest.mark.parametrize("tile", [1, 16])
def test_a_sum_along_a_grid_dim_may_be_scaled_and_cast(machine, tile):
    @wg.kernel(grid={M: tile})
    def scaled_sums(x: wg.Memory[M, N], weights: wg.Memory[N], out: wg.Memory[N]):
        wg.atomic_add((-wg.sum(wg.read(x) + 1, dim=M) * wg.read(weights) / 2).to(wg.f16), out)

    x, weights, out = whole_numbers(37, 5), whole_numbers(5), whole_numbers(5)
    expected = out - (x + 1).sum(0) * weights / 2
    machine.run(scaled_sums, x, weights, out)
    assert_equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_product_along_a_grid_dim(machine, dtype):
    a, b = (whole_numbers(rows, 72, dtype=torch.float16, low=-2, high=3) for rows in (70, 80))
    bias, c = whole_numbers(80), whole_numbers(70, 80, dtype=dtype)
    expected = c + 2 * a.double() @ b.double().T + bias
    machine.run(split_gemm, a, b, bias, c, 2.0)
    assert_equal(c, expected)


def test_a_partial_product_in_a_causal_loop(machine):
    @wg.kernel(grid={N: 64}, loop={M: 64})
    def causal(q: wg.Memory[M, K], k: wg.Memory[N, K], out: wg.Memory[M, K]):
        keys = wg.read(k)

        @wg.iterate(M, where=lambda: wg.index(N) <= wg.index(M))
        def _():
            wg.atomic_add(wg.mma(wg.mma(wg.read(q), keys).to(wg.f16), keys, dim=N), out)

    q, k, out = whole_numbers(150, 32, dtype=torch.float16), whole_numbers(100, 32, dtype=torch.float16), blank(150, 32)
    machine.run(causal, q, k, out.zero_())
    assert_equal(out, (q.double() @ k.double().T).tril() @ k.double())


def test_a_clusters_tile_past_the_end_adds_nothing():
    @wg.kernel(grid={M: 64}, loop={K: 64})
    def column_sums(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[N], scale: float):
        @wg.iterate(K, init=1.0)
        def product(acc):
            return wg.mma(wg.read(a), wg.read(b), acc)

        wg.atomic_add(wg.sum(product, dim=M) * scale, out)

    a, b = (whole_numbers(rows, 128, dtype=torch.float16, low=0) for rows in (150, 64))
    for scale in (1.0, math.inf):
        out = guarded(torch.zeros(64))
        with wg.simulate("sm_90a"):
            column_sums.configure(cluster=2)(a, b, out, scale)
        assert_equal(out, (a.double() @ b.double().T + 1).sum(0) * scale)


def test_additions_keep_their_order_with_reads_and_writes(machine):
    @wg.kernel
    def mixed(x: wg.Memory[N], scratch: wg.Memory[N], out: wg.Memory[N]):
        mirrored = {N: wg.size(N) - 1 - wg.index(N)}
        wg.write(wg.read(x), scratch)
        wg.atomic_add(wg.read(x) * 2, scratch, mirrored)
        wg.atomic_add(1, scratch)
        wg.write(wg.read(scratch), out)
        wg.atomic_add(1, scratch, mirrored)

    x, scratch, out = whole_numbers(1024), blank(1024), blank(1024)
    machine.run(mixed, x, scratch, out)
    assert_equal(out, x + 2 * x.flip(0) + 1)
    assert_equal(scratch, out + 1)
    assert len(re.findall(r"^\s*barrier", mixed.compile(x, scratch, out, target="sm_80").scheduled, re.M)) == 3


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("sm_90a", torch.float32, "red.global.add.v4.f32"),
        ("sm_90a", torch.bfloat16, "red.global.add.noftz.v4.bf16x2"),
        ("sm_90a", torch.int64, "red.global.add.u64"),
        ("sm_80", torch.float32, "red.global.add.f32"),
        ("sm_80", torch.float16, "red.global.add.noftz.f16x2"),
        ("sm_80", torch.bfloat16, ".cas.b32"),
        ("gfx942", torch.float32, "global_atomic_"),
        ("gfx942", torch.bfloat16, "global_atomic_"),
    ],
)
def test_each_target_uses_its_widest_instruction(target, dtype, instruction):
    x, out = meta(2, 64, 64, dtype=dtype), meta(64, 64, dtype=dtype)
    assert instruction in add_batches.compile(x, out, target=target).asm


def carried(part, out):
    @wg.iterate(K, init=0.0)
    def last(_):
        return part


def added_under_a_later_condition(part, out):
    @wg.when(wg.index(M) > 0)
    def _():
        wg.atomic_add(part, out)


MISUSES = [
    lambda part, out: wg.write(part, out),
    lambda part, out: wg.atomic_add(wg.sqrt(part), out),
    lambda part, out: wg.atomic_add(part + 1, out),
    lambda part, out: wg.atomic_add(part * part, out),
    lambda part, out: wg.atomic_add(1 / part, out),
    lambda part, out: wg.atomic_add(part * wg.index(M), out),
    lambda part, out: wg.atomic_add(wg.max(part, dim=N), out),
    lambda part, out: wg.atomic_add(1, out, at={N: part.to(wg.i32)}),
    lambda part, out: wg.atomic_add(part, out, at={N: wg.index(M)}),
    carried,
]


@pytest.mark.parametrize(
    ("tile", "misuse"),
    [*((tile, misuse) for tile in (1, 16) for misuse in MISUSES), (16, added_under_a_later_condition)],
)
def test_any_other_use_of_a_partial_sum_is_refused(tile, misuse):
    @wg.kernel(grid={M: tile}, loop={K: 16})
    def kernel(x: wg.Memory[M, N], out: wg.Memory[N], steps: wg.Size[K]):
        misuse(wg.sum(wg.read(x), dim=M), out)

    with refused(r"wg.sum along M covers only one workgroup's part"):
        kernel.compile(meta(32, 8), meta(8), 4, target="cpu")


def test_bools_and_half_applied_conditions_are_refused():
    @wg.kernel
    def kernel(x: wg.Memory[N], out: wg.Memory[()]):
        @wg.when(wg.index(N) > 0)
        def _():
            total = wg.sum(wg.read(x), dim=N)

            @wg.when(wg.index(N) < 5)
            def _():
                wg.atomic_add(total, out)

    with refused("out holds bools", line="wg.atomic_add("):
        kernel.compile(meta(8), meta(dtype=torch.bool), target="cpu")
    with refused("reduced along N, but outside an enclosing condition", line="wg.atomic_add("):
        kernel.compile(meta(8), meta(), target="cpu")
