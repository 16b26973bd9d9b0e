"""A reduction gives the same result in parts, whether they merge in a cluster or through a workspace."""

import math

import pytest
import torch
from scheduled_kernels import check_gemm, gemm
from support import (
    assert_close,
    assert_equal,
    blank,
    frozen,
    guarded,
    meta,
    needs_driver,
    normal,
    refused,
    whole_numbers,
)

import wavegen as wg
from wavegen.codegen import Binary
from wavegen.runtime.calling import cache
from wavegen.runtime.calling.tape import Tape, recording

B, M, N, K = wg.dims("B M N K")

# On sm_90a the first is a cluster. All others are workspaces.
MEANS = pytest.mark.parametrize("options", [{"splits": 3}, {"splits": 5, "workspace": True}], ids=["3", "5-workspace"])


@wg.kernel(grid={M: 4}, loop={N: 32})
def statistics(
    x: wg.Memory[M, N],
    start: wg.Memory[M],
    sums: wg.Memory[M],
    peaks: wg.Memory[M],
    least: wg.Memory[M],
    counts: wg.Memory[M],
    any_large: wg.Memory[M],
):
    @wg.iterate(N, init=(wg.read(start), -math.inf, 3.0, 2**40, False), where=lambda: wg.index(N) >= wg.index(M))
    def state(total, peak, low, count, large):
        row = wg.read(x)
        return (
            total - wg.sum(row, dim=N),
            wg.max(row, peak, dim=N),
            wg.minimum(low, wg.min(row, dim=N)),
            wg.sum(row > 0, count, dim=N),
            large | wg.max(row > 90, dim=N),
        )

    for value, memory in zip(state, (sums, peaks, least, counts, any_large)):
        wg.write(value, memory)


@pytest.mark.thinned
@MEANS
def test_several_carried_values_with_their_starts(machine, options):
    for length in (0, 7, 300):  # none, one and all of the parts have a step
        x, start = whole_numbers(10, length, low=-99, high=100), whole_numbers(10)
        x[3, 200:201] = math.nan
        outs = [blank(10, dtype=dtype) for dtype in (*[torch.float32] * 3, torch.int64, torch.bool)]
        machine.run(statistics.configure(**options), x, start, *outs)
        kept = torch.arange(length) >= torch.arange(10)[:, None]

        def padded(fill, x=x, kept=kept):
            return torch.cat([x.where(kept, fill), torch.full((10, 1), fill)], 1)

        counts = (padded(0.0) > 0).sum(1) + 2**40
        expected = start - padded(0.0).sum(1), padded(-math.inf).amax(1), padded(3.0).amin(1), counts
        for out, wanted in zip(outs, (*expected, (padded(0.0) > 90).any(1))):
            assert_equal(out, wanted, f"length {length}")


@pytest.mark.thinned
@MEANS
def test_parts_write_along_the_groups_of_their_dim(machine, options):
    @wg.kernel(grid={M: 4}, loop={N: 16})
    def group_sums(x: wg.Memory[M, N], sums: wg.Memory[M, N / 32], peaks: wg.Memory[M]):
        @wg.iterate(N, init=-math.inf)
        def peak(old):
            wg.write(each := wg.sum(wg.read(x), dim=N % 32), sums)
            return wg.max(each, old, dim=N / 32)

        wg.write(peak, peaks)

    x, sums, peaks = whole_numbers(5, 200), blank(5, 7), blank(5)
    machine.run(group_sums.configure(**options), x, sums, peaks)
    assert_equal(sums, torch.stack([group.double().sum(1) for group in x.split(32, 1)], 1))
    assert_equal(peaks, sums.amax(1))


@wg.kernel(grid={M: 64, N: 64}, loop={K: 32})
def masked_product(a: wg.Memory[M, K], b: wg.Memory[N, K], kept: wg.Memory[K], bias: wg.Memory[N], c: wg.Memory[M, N]):
    @wg.iterate(K, init=(wg.read(bias).to(wg.f32), 0.0), where=lambda: wg.read(kept))
    def state(acc, sums):
        left = wg.read(a)
        return acc + wg.mma(left * 2, wg.read(b).to(a.dtype)), wg.sum(left, sums, dim=K)

    wg.write(state[0] - state[1], c)


@pytest.mark.thinned
@pytest.mark.parametrize("mask", [torch.clone, wg.BlockMask, frozen], ids=["scanned", "listed", "frozen"])
@MEANS
def test_computed_operands_under_a_mask(machine, options, mask):
    depth = 32 * 95 + 8 if mask is torch.clone else 328  # a scan takes 30 steps at a time
    a, b = whole_numbers(70, depth, dtype=torch.float16), whole_numbers(40, depth, dtype=torch.int8)
    kept = (torch.rand(depth) < 0.7) & (torch.arange(depth) // 32 % (11 if mask is torch.clone else 2) == 0)
    bias, c = whole_numbers(40), blank(70, 40)
    machine.run(masked_product.configure(**options), a, b, mask(kept), bias, c)
    left = a.double() * kept
    assert_equal(c, 2 * left @ b.double().T + bias - left.sum(1, keepdim=True))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"splits": 40}, marks=pytest.mark.sweep),  # more than one step of the merge takes
        pytest.param({"splits": 2, "persistent": True}, marks=pytest.mark.sweep),
        pytest.param({"splits": 7, "workspace": False}, marks=pytest.mark.sweep),
        {"splits": 2, "cluster": 2},
    ],
    ids=str,
)
def test_a_workspace_serves_where_a_cluster_cannot(hopper, options):
    kernel, x = gemm.configure(grid={M: 128, N: 64}, loop={K: 32}, **options), meta(256, 256, dtype=torch.bfloat16)
    compiled = kernel.compile(x, x, x, 1, target="sm_90a")
    assert (compiled.schedule.splits, compiled.schedule.workspace) == (options["splits"], "workspace" not in options)
    assert len(compiled.merges) == compiled.schedule.workspace
    check_gemm(hopper, kernel, 136, 56, 32 * options["splits"] + 8)


@wg.kernel(grid={B: 1}, loop={M: 1, N: 64})
def guarded_total(
    x: wg.Memory[B, M, N], wanted: wg.Memory[B], doubled: wg.Memory[B, M, N], out: wg.Memory[B], calls: wg.Memory[()]
):
    @wg.when(wg.read(wanted))
    def _():
        wg.atomic_add(1, calls)

        @wg.iterate(M, init=10.0)
        def total(outer):
            @wg.iterate(N, init=outer)
            def inner(acc):
                wg.write(wg.read(x) * 2, doubled)
                return wg.sum(wg.read(x), acc, dim=N)

            return inner

        wg.write(total, out)


@pytest.mark.thinned
@MEANS
def test_nested_loops_that_write_under_a_condition(machine, options):
    x, wanted = whole_numbers(3, 7, 70), guarded(torch.tensor([True, False, True]))
    doubled, out, calls = guarded(torch.zeros(3, 7, 70)), guarded(torch.zeros(3)), torch.zeros((), dtype=torch.int32)
    machine.run(guarded_total.configure(**options), x, wanted, doubled, out, calls)
    assert_equal(out, (x.sum((1, 2)) + 10) * wanted)
    assert_equal(doubled, 2 * x * wanted[:, None, None])
    assert_equal(calls, 2)


@wg.kernel(grid={M: 2}, loop={N: 64})
def three_pass_softmax(x: wg.Memory[M, N], out: wg.Memory[M, N], totals: wg.Memory[M]):
    @wg.iterate(N, init=-math.inf)
    def peak(so_far):
        return wg.max(wg.read(x), so_far, dim=N)

    @wg.iterate(N, init=0.0)
    def total(so_far):
        return wg.sum(wg.exp(wg.read(x) - peak), so_far, dim=N)

    @wg.iterate(N)
    def _():
        wg.write(wg.exp(wg.read(x) - peak) / total, out)

    wg.atomic_add(total, totals)


@pytest.mark.thinned
@pytest.mark.parametrize("in_place", [False, True])
@MEANS
def test_later_loops_over_the_same_dim(machine, options, in_place):
    x, totals = normal(3, 300), torch.zeros(3)
    out, expected, sums = x if in_place else blank(3, 300), x.softmax(1), (x - x.amax(1, keepdim=True)).exp().sum(1)
    machine.run(three_pass_softmax.configure(**options), x, out, totals)
    assert_close(out, expected)
    assert_close(totals, sums)


@wg.kernel(grid={M: 1})
def held_softmax(x: wg.Memory[M, N], out: wg.Memory[M, N], totals: wg.Memory[M]):
    row = wg.read(x)
    weights = wg.exp(row - wg.max(row, dim=N))
    wg.write(weights / wg.sum(weights, dim=N), out)
    wg.atomic_add(wg.sum(weights, 5.0, dim=N), totals)


@pytest.mark.parametrize(
    ("length", "splits", "rows"),
    [(1001, 4, 1), *(pytest.param(*case, marks=pytest.mark.sweep) for case in [(32, 8, 1), (600, 3, 4)])],
)
def test_a_cluster_holds_a_row(hopper, length, splits, rows):
    x, totals = normal(3, length), torch.zeros(3)
    x[1, : length // 2] = -math.inf
    expected, sums = x.softmax(1), (x - x.amax(1, keepdim=True)).exp().sum(1)
    hopper.run(held_softmax.configure(grid={M: rows}, splits=splits), x, x, totals)
    assert_close(x, expected)
    assert_close(totals, sums + 5)


@pytest.mark.sweep
def test_a_cluster_holds_the_depth_of_a_product(hopper):
    @wg.kernel(grid={M: 64, N: 64})
    def product(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
        wg.write(wg.mma(wg.read(a), wg.read(b), wg.read(c)), c)

    a, b, c = whole_numbers(70, 200, dtype=torch.int8), whole_numbers(64, 200, dtype=torch.int8), blank(70, 64)
    with refused("c is written here, and another part may access it"):
        product.configure(splits=2).compile(a, b, c.int(), target="sm_90a")

    @wg.kernel(grid={M: 64, N: 64})
    def biased(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
        wg.write(wg.mma(wg.read(a), wg.read(b), 7), c)

    hopper.run(biased.configure(splits=4), a, b, c)
    assert_equal(c, a.long() @ b.long().T + 7)


@wg.kernel(grid={M: 4}, loop={N: 32})
def looped_argmin(x: wg.Memory[M, N], out: wg.Memory[M]):
    @wg.iterate(N, init=(math.inf, -1))
    def best(value, position):
        return wg.argmin(wg.read(x), (value, position), dim=N)

    wg.write(best[1], out)


@wg.kernel(grid={M: 1})
def held_argmin(x: wg.Memory[M, N], out: wg.Memory[M]):
    wg.write(wg.argmin(wg.read(x), dim=N), out)


@pytest.mark.parametrize(
    "kernel",
    [
        looped_argmin.configure(splits=5, workspace=True),
        pytest.param(looped_argmin.configure(splits=8), marks=pytest.mark.sweep),
        pytest.param(held_argmin.configure(splits=8), marks=pytest.mark.sweep),
    ],
)
def test_the_first_of_equals_wins_across_parts(hopper, kernel):
    x, out = whole_numbers(6, 170, low=0, high=60), blank(6, dtype=torch.int64)
    x[0], x[1, [90, 160]], x[2, [70, 140]] = math.inf, math.nan, -1
    hopper.run(kernel, x, out)
    assert_equal(out, x.argmin(1))


@wg.kernel(grid={M: 4}, loop={N: 32})
def row_sums(x: wg.Memory[M, N], out: wg.Memory[M]):
    @wg.iterate(N, init=0.0)
    def total(so_far):
        return wg.sum(wg.read(x), so_far, dim=N)

    wg.write(total, out)


def test_a_tape_makes_a_workspace_for_each_replay():
    kernel, (x, y), out = row_sums.configure(splits=3), whole_numbers(2, 5, 100), torch.empty(5)
    with wg.simulate("sm_80"):
        with recording(tape := Tape([x, out])):
            kernel(x, out)
        assert_equal(tape.replay(out)([y, torch.empty(5)]), y.sum(1))
    assert_equal(out, x.sum(1))


@pytest.mark.gpu
def test_streams_and_graphs_share_no_workspace():
    kernel, xs = row_sums.configure(splits=64), torch.randn(4, 8, 1 << 20, device="cuda")
    expected, outs = torch.empty(2, 4, 8, device="cuda")
    for x, out in zip(xs, expected):
        kernel(x, out)
    torch.testing.assert_close(expected, xs.double().sum(2).float(), rtol=0, atol=0.05)
    torch.cuda.synchronize()
    for x, out in zip(xs, outs):
        with torch.cuda.stream(torch.cuda.Stream()):
            kernel(x, out)
    torch.cuda.synchronize()
    assert torch.equal(outs, expected)
    needs_driver()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(xs[0], outs[0])
    xs[0] = xs[1]
    graph.replay()
    assert torch.equal(outs[0], expected[1])


def test_a_saved_kernel_refuses_a_workspace(tmp_path):
    for options, cause in (({"splits": 9}, "needs clusters of 9"), ({"splits": 2, "workspace": True}, "one launch")):
        with pytest.raises(wg.Error, match=cause):
            row_sums.configure(**options).compile(meta(8, 64), meta(8), target="sm_90a").save(tmp_path / "sums.vmfb")


@pytest.mark.sweep
def test_a_saved_kernel_may_hold_a_row_in_a_cluster(tmp_path):
    compiled = held_softmax.configure(splits=2).compile(meta(8, 64), meta(8, 64), meta(8), target="sm_90a")
    compiled.save(tmp_path / "softmax.vmfb")
    assert b".reqnctapercluster 2" in (tmp_path / "softmax.vmfb").read_bytes()


def test_carried_groups_and_their_workspace_on_disk():
    @wg.kernel(loop={M: 4})
    def group_peaks(x: wg.Memory[M, N], out: wg.Memory[N]):
        @wg.iterate(M, init=-math.inf)
        def peaks(so_far):
            return wg.max(wg.max(wg.read(x), dim=N % 4), so_far, dim=M)

        wg.write(wg.read(x, {M: 0}) - peaks, out)

    kernel, x, out = group_peaks.configure(splits=3), whole_numbers(30, 22, low=-99, high=100), blank(22)
    with wg.simulate("sm_80"):
        kernel(x, out)
    peaks = torch.stack([group.max() for group in x.split(4, 1)])
    assert_equal(out, x[0] - peaks.repeat_interleave(4)[:22])
    interface = kernel.compile(x, out, target="sm_80")._stages.program.interface
    stored, _ = cache._decode(cache._encode(interface, Binary("", b"")))
    assert stored == interface and stored.workspaces[0].dims[0].divisor == 4


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ("sm_80", {"splits": 2}, "needs clusters of 2 workgroups, which .* lacks: N is held whole"),
        ("sm_90a", {"splits": 9}, "needs clusters of 9 workgroups, which .* lacks: N is held whole"),
        ("sm_90a", {"splits": 2, "workspace": True}, "N is held whole, which takes a cluster"),
        ("sm_90a", {"workspace": True}, "needs splits of 2 or more"),
    ],
)
def test_only_a_cluster_holds_a_row(target, options, cause):
    with pytest.raises(wg.Error, match=cause):
        held_softmax.configure(**options).compile(meta(8, 64), meta(8, 64), meta(8), target=target)
