"""Groups along a dim: repeats, and reductions and products within groups, under every kind of tile."""

import pytest
import torch
from support import assert_close, assert_equal, blank, meta, normal, refused, whole_numbers

import benchmarks.block_fp8
import wavegen as wg
from examples import block_fp8 as example
from examples.block_fp8 import block_fp8

M, N, K, P, J = wg.dims("M N K P J")


def groups(size, length):
    return -(-size // length)


def spread(x, length, size, axis=-1):
    return x.repeat_interleave(length, axis).narrow(axis, 0, size)


def in_groups(x, length, fill=0):
    """With a new last axis for the positions within a group."""
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % length), value=fill).unflatten(-1, (-1, length))


def over_k(kind, body, where=None):
    if kind == "loop":
        wg.iterate(K, where=where)(body)
    elif where:
        wg.when(where())(body)
    else:
        body()


def schedule(kind, tile):
    return {"grid": {M: 8, K: tile} if kind == "grid" else {M: 8}, "loop": {K: tile} if kind == "loop" else {}}


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("kind", "tile"),
    [("grid", 8), sweep("grid", 96), sweep("grid", 1), sweep("loop", 16), sweep("loop", 64), sweep("whole", 0)],
)
def test_a_value_repeats_over_its_groups(machine, kind, tile):
    @wg.kernel(**schedule(kind, tile))
    def scale(x: wg.Memory[M, K], fine: wg.Memory[M, K / 4], coarse: wg.Memory[M / 2, K / 32], out: wg.Memory[M, K]):
        def body():
            both = wg.read(fine) * wg.read(coarse) + wg.index(K / 4) + wg.size(K / 32)
            wg.write(wg.read(x) * both, out)

        over_k(kind, body)

    x, fine, coarse, out = whole_numbers(11, 101), whole_numbers(11, 26), whole_numbers(6, 4), blank(11, 101)
    machine.run(scale, x, fine, coarse, out)
    both = spread(fine, 4, 101) * spread(spread(coarse, 32, 101), 2, 11, 0) + torch.arange(101) // 4 + 4
    assert_equal(out, x * both)


@pytest.mark.parametrize(
    ("kind", "tile"), [("grid", 128), sweep("grid", 8), sweep("loop", 96), sweep("loop", 1024), sweep("whole", 0)]
)
def test_reductions_within_groups(machine, kind, tile):
    @wg.kernel(**schedule(kind, tile))
    def fold(x: wg.Memory[M, K], peaks: wg.Memory[M, K / 32], sums: wg.Memory[M, K / 32], out: wg.Memory[M, K]):
        def body():
            tile = wg.read(x)
            wg.write(wg.max(tile, dim=K % 32), peaks)
            wg.write(wg.sum(wg.sum(tile, dim=K % 2), wg.index(K / 32), dim=K % 32), sums)
            wg.write(tile - wg.min(tile, dim=K % 8), out)

        over_k(kind, body)

    x, peaks, sums, out = whole_numbers(11, 165, low=-90, high=-1), blank(11, 6), blank(11, 6), blank(11, 165)
    machine.run(fold, x, peaks, sums, out)
    assert_equal(peaks, in_groups(x, 32, -100).amax(-1))
    assert_equal(sums, in_groups(x, 32).sum(-1) + torch.arange(6))
    assert_equal(out, x - spread(in_groups(x, 8, 0).amin(-1), 8, 165))


@pytest.mark.parametrize("tiles", [(64, 64, 128), sweep((128, 256, 256))])
def test_a_product_within_groups(machine, tiles):
    a, b = (whole_numbers(rows, 272, dtype=torch.float8_e4m3fn, low=-2, high=3) for rows in (20, 140))
    a_scales, b_scales, out = whole_numbers(20, 3), whole_numbers(2, 3), blank(20, 140)
    kernel = block_fp8.configure(grid={M: tiles[0], N: tiles[1]}, loop={K: tiles[2]})
    machine.run(kernel, a, b, a_scales, b_scales, out)
    left, right = a.float() * spread(a_scales, 128, 272), b.float() * spread(spread(b_scales, 128, 272), 128, 140, 0)
    assert_equal(out, left @ right.T)


@pytest.mark.parametrize(
    ("kind", "length"), [("whole", 16), sweep("loop", 4), sweep("loop", 8), sweep("grid", 16), sweep("whole", 64)]
)
def test_each_groups_product_is_a_value(machine, kind, length):
    @wg.kernel(**schedule(kind, 8 if length == 8 else 32))
    def parts(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M, N, K / length]):
        over_k(kind, lambda: wg.write(wg.mma(wg.read(a), wg.read(b), wg.index(K / length), dim=K % length), out))

    a, b = (whole_numbers(rows, 41, dtype=torch.float16) for rows in (11, 7))
    machine.run(parts, a, b, out := blank(11, 7, groups(41, length)))
    expected = torch.einsum("mgk,ngk->mng", in_groups(a.float(), length), in_groups(b.float(), length))
    assert_equal(out, expected + torch.arange(groups(41, length)))


@pytest.mark.sweep
def test_a_step_of_one_group_gives_way_to_a_product_that_needs_more(machine):
    @wg.kernel(grid={K: 64})
    def both(a: wg.Memory[M, K], b: wg.Memory[K / 2, M], parts: wg.Memory[M, K / 16], out: wg.Memory[K / 2, N]):
        wg.write(wg.mma(wg.read(a), wg.read(a), dim=K % 16), parts)
        wg.write(wg.mma(wg.read(b), wg.full([M, N], 1, wg.f16), dim=M), out)

    a, b = whole_numbers(16, 75, dtype=torch.float16), whole_numbers(38, 16, dtype=torch.float16)
    machine.run(both, a, b, parts := blank(16, 5), out := blank(38, 16))
    assert_equal(parts, in_groups(a * a, 16).sum(-1))
    assert_equal(out, b.sum(1, keepdim=True))


@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "size"), [("whole", 9), ("loop", 100)])
def test_a_product_meets_groups_that_are_larger_than_its_own(machine, kind, size):
    @wg.kernel(**schedule(kind, 16))
    def parts(a: wg.Memory[M, K], b: wg.Memory[N, K], scales: wg.Memory[M, K / 64], out: wg.Memory[M, N, K / 16]):
        def body():
            wg.write(wg.mma(wg.read(a), wg.read(b), dim=K % 16) * wg.read(scales), out)

        over_k(kind, body, lambda: wg.read(scales) < 9)

    a, b = (whole_numbers(rows, size, dtype=torch.float16) for rows in (11, 7))
    count, scales = groups(size, 16), whole_numbers(11, groups(size, 64))
    machine.run(parts, a, b, scales, out := blank(11, 7, count))
    expected = torch.einsum("mgk,ngk->mng", in_groups(a.float(), 16), in_groups(b.float(), 16))
    assert_equal(out, expected * spread(scales, 4, count)[:, None])


@pytest.mark.parametrize(
    ("kind", "tile"), [("loop", 16), sweep("loop", 64), sweep("grid", 16), sweep("grid", 64), sweep("whole", 0)]
)
def test_a_group_is_valid_where_one_of_its_positions_is(machine, kind, tile):
    @wg.kernel(**schedule(kind, tile))
    def fold(x: wg.Memory[M, K], sums: wg.Memory[M, K / 16], counts: wg.Memory[M], end: int):
        def body():
            total = wg.sum(wg.read(x), dim=K % 16)
            wg.write(total, sums)
            wg.atomic_add(total * 0 + 1, counts)

        over_k(kind, body, lambda: (wg.index(K) >= 7 * wg.index(M)) & (wg.index(K) < end))

    x, sums, counts = whole_numbers(11, 101), blank(11, 7), blank(11).zero_()
    machine.run(fold, x, sums, counts, 70)
    valid = (torch.arange(101) >= 7 * torch.arange(11)[:, None]) & (torch.arange(101) < 70)
    live = in_groups(valid, 16, False).any(-1)
    assert_equal(sums, torch.where(live, in_groups(x * valid, 16).sum(-1), torch.nan))
    assert_equal(counts, live.sum(1))


@pytest.mark.parametrize("tile", [16, sweep(32), sweep(64)])
def test_a_term_along_groups_masks_their_positions(machine, tile):
    @wg.kernel(grid={M: 16}, loop={K: tile})
    def fold(x: wg.Memory[M, K], y: wg.Memory[N, K], keep: wg.Memory[M / 4, K / 32], out: wg.Memory[M, N]):
        @wg.iterate(K, init=(0.0, -9.0), where=lambda: wg.read(keep) & (wg.index(K / 32) != 1))
        def state(acc, peak):
            return wg.mma(wg.read(x), wg.read(y), acc), wg.max(wg.read(x), peak, dim=K)

        wg.write(state[0] + state[1], out)

    x, y = (whole_numbers(rows, 141, dtype=torch.float16) for rows in (19, 7))
    machine.run(fold, x, y, keep := torch.rand(5, 5) > 0.4, out := blank(19, 7))
    valid = spread(spread(keep & (torch.arange(5) != 1), 32, 141), 4, 19, 0)
    assert_equal(out, (x * valid).float() @ y.float().T + torch.where(valid, x, -9).amax(1, keepdim=True))


@pytest.mark.parametrize("tile", [8, sweep(64)])
def test_atomics_sum_within_groups_and_repeat_over_them(machine, tile):
    @wg.kernel(grid={K: tile})
    def add(
        x: wg.Memory[K], sums: wg.Memory[K / 8], counts: wg.Memory[K / 8], fine: wg.Memory[K], total: wg.Memory[()]
    ):
        wg.atomic_add(wg.read(x), sums)
        wg.atomic_add(wg.max(wg.read(x), dim=K % 8), total)
        wg.when(wg.read(x) > 0)(lambda: wg.atomic_add(1, counts))
        wg.when(wg.index(K / 4) != 2)(lambda: wg.atomic_add(wg.index(K / 8), fine))

    x, k = whole_numbers(101), torch.arange(101)
    sums, counts, fine, total = (blank(*shape).zero_() for shape in ([13], [13], [101], []))
    machine.run(add, x, sums, counts, fine, total)
    assert_equal(sums, in_groups(x, 8).sum(1))
    assert_equal(counts, in_groups(x > 0, 8, False).sum(1))
    assert_equal(fine, k // 8 * (k // 4 != 2))
    assert_equal(total, in_groups(x, 8, -9).amax(1).sum())


@pytest.mark.sweep
@pytest.mark.parametrize("tile", [4, 64])
def test_groups_are_addressed_as_any_dim_is(machine, tile):
    @wg.kernel(grid={K: tile})
    def shift(scales: wg.Memory[K / 16], table: wg.Memory[P, J], rows: wg.Memory[K / 16], out: wg.Memory[K]):
        next_scale = wg.read(scales, at={K / 16: wg.index(K / 16) + 1})
        wg.write(next_scale * wg.read(table, at={P: wg.read(rows), J: wg.index(K) % 16}), out)

    scales, table, rows, k = whole_numbers(7), whole_numbers(5, 16), torch.randint(5, [7]), torch.arange(101)
    machine.run(shift, scales, table, rows, out := blank(101))
    assert_equal(out, torch.cat([scales, torch.zeros(1)])[k // 16 + 1] * table[rows[k // 16], k % 16])


@pytest.mark.parametrize(("columns", "length"), [sweep(64, 16), sweep(96, 32), sweep(384, 128)])
def test_a_products_result_is_reduced_and_scaled_in_groups(machine, columns, length):
    """Two or four waves share 96 columns, and then no digit of the layout ends where a group does."""

    @wg.kernel(grid={M: 32, N: columns})
    def project(a: wg.Memory[M, K], b: wg.Memory[N, K], scales: wg.Memory[N / length], out: wg.Memory[M, N]):
        product = wg.mma(wg.read(a), wg.read(b)) * wg.read(scales)
        wg.write(product - wg.max(product, dim=N % length), out)

    a, b = (whole_numbers(rows, 16, dtype=torch.float16) for rows in (20, 410))
    machine.run(project, a, b, scales := whole_numbers(groups(410, length)), out := blank(20, 410))
    product = a.float() @ b.float().T * spread(scales, length, 410)
    assert_equal(out, product - spread(in_groups(product, length, -1e9).amax(-1), length, 410))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, half: wg.sum(wg.read(x), dim=K % 3), r"a power of two, as in K % 32, not 3"),
        (lambda x, half: wg.sum(wg.read(x), dim=K % N), r"a power of two, as in K % 32, not N"),
        (lambda x, half: wg.sum(wg.read(x), dim=K / 2), r"lies along K. Reduce within its groups first"),
        (lambda x, half: wg.sum(wg.read(x), wg.read(half), dim=K % 4), r"cannot have the reduced dim K/2"),
        (lambda x, half: wg.mma(wg.read(x), wg.read(x), wg.read(half), dim=K % 4), r"the contracted dim K/2"),
        (lambda x, half: wg.max(wg.read(half), dim=K / 2), r"one workgroup's part"),
        (lambda x, half: wg.write(wg.read(x), half), r"reduce each group first, with dim=K % 2"),
        (lambda x, half: wg.index(K % 2), r"K % 2 only says where to reduce"),
    ],
)
def test_bad_groups_are_refused(body, message):
    @wg.kernel(grid={K: 32})
    def kernel(x: wg.Memory[K], half: wg.Memory[K / 2]):
        body(x, half)

    with refused(message, line="lambda x, half"):
        kernel.compile(meta(100), meta(50), target="cpu")


def test_a_configured_tile_cuts_no_group_that_is_reduced_and_straddles_none():
    arguments = *[meta(256, 256, dtype=torch.float8_e4m3fn)] * 2, meta(256, 2), meta(2, 2), meta(256, 256)
    with pytest.raises(ValueError, match="tile of K is 64, but its groups need a multiple of 128; 128 would work"):
        block_fp8.configure(loop={K: 64}).compile(*arguments, target="sm_90a")
    with pytest.raises(ValueError, match="tile of N is 96, but it must hold whole groups, or .*; 128 would work"):
        block_fp8.configure(grid={N: 96}).compile(*arguments, target="sm_90a")
    with pytest.raises(ValueError, match="K tile size 1 cannot be divided"):
        block_fp8.configure(loop={K: 1}).compile(*arguments, target="cpu")


# The example.


def test_activations_are_quantised_as_torch_does(machine):
    x = normal(11, 600, dtype=torch.bfloat16)
    x[3, 128:256], x[4] = 0, x[4] * 1e30
    values, scales = blank(11, 600, dtype=torch.float8_e4m3fn), blank(5, 11).T
    machine.run(example.quantise, x, values, scales)
    for actual, expected in zip((values, scales), example.plain_quantised(x)):
        assert_equal(actual, expected)


@pytest.mark.sweep
def test_a_layer_takes_a_checkpoints_tensors(machine):
    x, weight = normal(70, 320, dtype=torch.bfloat16), whole_numbers(136, 320, dtype=torch.float8_e4m3fn)
    tensors = x, weight, torch.rand(2, 3) / 40
    out = example.linear(*(tensor.to(machine.device) for tensor in tensors))
    assert_close(out.cpu(), example.reference(*tensors), rtol=1e-2, atol=5e-3)


@pytest.mark.sweep
def test_the_example_runs(capsys):
    example.main()
    assert "matches torch" in capsys.readouterr().out


@pytest.mark.sweep
@pytest.mark.parametrize("machine", ["cpu", "sm_90a"], indirect=True)
@pytest.mark.parametrize("case", benchmarks.block_fp8.CASES, ids=lambda case: case.name.split()[0])
def test_each_benchmark_matches_its_reference(case, machine):
    case.build("cpu", True).check()


def test_a_configured_tile_of_several_groups_multiplies_each_once():
    @wg.kernel(grid={K: 32})
    def by_groups(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M, N, K / 32]):
        wg.write(wg.mma(wg.read(a), wg.read(b), dim=K % 32), out)

    (a, b), counts = (whole_numbers(16, 160, dtype=torch.float16) for _ in range(2)), []
    for tile in (32, 64):
        with wg.simulate("sm_80") as simulation:
            by_groups.configure(grid={K: tile}, waves=1)(a, b, out := blank(16, 16, 5))
        assert_equal(out, in_groups(a[:, None].float() * b, 32).sum(-1))
        counts.append(simulation.counts["MmaSync"])
    assert counts == [20, 20]
