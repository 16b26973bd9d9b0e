"""Faults that random programs, or variations on them, have found."""

import pytest
import torch
from support import assert_equal, blank, whole_numbers

import wavegen as wg
import wavegen.functional

M, N, K, P = wg.dims("M N K P")


def test_an_mma_operand_may_be_a_diagonal(machine):
    @wg.kernel(grid={M: 64}, loop={K: 64})
    def kernel(a: wg.Memory[M, P, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
        @wg.iterate(K, init=0.0)
        def product(acc):
            return wg.mma(wg.read(a, at={P: wg.index(M)}), wg.read(b), acc)

        wg.write(product, c)

    a, b, c = whole_numbers(40, 40, 72, dtype=torch.float16), whole_numbers(16, 72, dtype=torch.float16), blank(40, 16)
    machine.run(kernel, a, b, c)
    assert_equal(c, a.diagonal().T.double() @ b.double().T)


def test_workgroups_that_skip_different_steps_share_no_loads(machine):
    """The scan's result passes through shared memory, which once hid that it differs along M."""

    @wg.kernel(grid={M: 128, N: 128}, loop={K: 16})
    def kernel(a: wg.Memory[M, K], b: wg.Memory[N, K], keep: wg.Memory[K, M], c: wg.Memory[M, N]):
        @wg.iterate(K, init=0.0, where=lambda: wg.read(keep))
        def product(acc):
            return wg.mma(wg.read(a), wg.read(b), acc)

        wg.write(product, c)

    a, b = whole_numbers(256, 96, dtype=torch.float16), whole_numbers(128, 96, dtype=torch.float16)
    keep, c = torch.ones(96, 256, dtype=torch.bool), blank(256, 128)
    keep[16:, :128] = False
    machine.run(kernel, a, b, keep, c)
    assert_equal(c, (a * keep.T).double() @ b.double().T)


@pytest.mark.parametrize(
    ("chain", "steps"), [("sum", 60), ("position", 600), ("terms", 1100), ("bound", 60), ("peak", 60), ("scale", 1100)]
)
def test_long_chains_with_shared_values_compile(chain, steps):
    """Analyses once followed every path, and by recursion."""

    @wg.kernel(grid={M: 16}, loop={N: 16})
    def kernel(x: wg.Memory[M, N], out: wg.Memory[M], shift: int):
        def repeated(name, value, step):
            for _ in range(steps if name == chain else 0):
                value = step(value)
            return value

        def kept():
            bound = repeated("bound", wg.index(M), lambda b: wg.maximum(b, wg.minimum(b, shift)))
            return repeated("terms", wg.index(N) <= bound, lambda c: c & c)

        @wg.iterate(N, init=0.0, where=kept if chain != "sum" else None)
        def total(acc):
            s = wg.read(x, at={M: repeated("position", wg.index(M), lambda i: i + i - i)})
            if chain == "sum":
                return wg.sum(repeated("sum", s, lambda v: v + v - v), acc, dim=N)
            s = repeated("scale", s, lambda v: v * -1.0)
            peak = repeated("peak", wg.max(s, 0.0, dim=N), lambda p: wg.maximum(p, wg.minimum(p, 1.0)))
            return wg.sum(wg.exp(s - peak), acc, dim=N)

        wg.write(total, out)

    out = blank(16)
    with wg.simulate("sm_80"):
        kernel(torch.ones(16, 20), out, 3)
    assert_equal(out, 20 if chain == "sum" else torch.arange(16) + 1)


@pytest.mark.parametrize(("begin", "end"), [(17 * 10**17, 17 * 10**17 + 5), (-(2**63), 5 - 2**63), (-(2**40), 2**62)])
def test_large_integers_in_a_loop_bound_may_cancel(hardware, begin, end):
    @wg.kernel(grid={M: 16}, loop={N: 16})
    def kernel(x: wg.Memory[M, N], out: wg.Memory[M], begin: int, end: int):
        @wg.iterate(N, init=0.0, where=lambda: wg.index(N) < wg.index(M) + end - begin)
        def total(acc):
            return wg.sum(wg.read(x), acc, dim=N)

        wg.write(total, out)

    out = blank(16)
    hardware.run(kernel, torch.ones(16, 64), out, begin, end)
    assert_equal(out, (torch.arange(16) + (end - begin)).clamp(max=64))


def test_a_nan_row_stays_out_of_the_columns_that_it_does_not_keep(hardware):
    @wg.kernel(grid={P: 1}, loop={N: 32})
    def kernel(x: wg.Memory[P, M, N], out: wg.Memory[P, N]):
        @wg.iterate(N, where=lambda: wg.index(N) <= wg.index(M))
        def _():
            s = wg.read(x)
            wg.atomic_add(wg.sum(wg.exp(s - wg.max(s, -1e30, dim=N)), dim=M), out)

    x, out = torch.zeros(1, 32, 32), torch.zeros(1, 32)
    x[0, 0, 0] = torch.nan
    hardware.run(kernel, x, out)
    assert_equal(out, [torch.nan, *range(31, 0, -1)])


def test_huge_scores_pick_their_key(machine):
    """Scores near 1e11, where the rounding of `peak * rate` alone would overflow the exponential."""
    q, k = (torch.randn(1, 1, length, 64).mul(1e5).bfloat16() for length in (64, 200))
    v = torch.randn(1, 1, 200, 64).bfloat16()
    out = wavegen.functional.attention(*(x.to(machine.device) for x in (q, k, v)))
    assert_equal(out.cpu(), v[:, :, (q.double() @ k.double().mT).argmax(-1)[0, 0]])


def test_a_repeated_attention_call_sees_its_own_arguments(hardware):
    """The second call of one geometry skips the checks and the views."""
    for wrap in (lambda mask: mask, lambda mask: mask, wg.BlockMask):
        q, bias = torch.randn(2, 40, 4, 16).transpose(1, 2), torch.randn(4, 1, 56)
        (k, v), mask = torch.randn(2, 2, 2, 56, 16), torch.rand(40, 56) < 0.7
        q, k, v = (x.half().to(hardware.device) for x in (q, k, v))
        arguments = q, k, v, wrap(mask.to(hardware.device)), bias.to(hardware.device)
        checked, _ = wavegen.functional.attention(*arguments, return_lse=True)
        assert_equal(wavegen.functional.attention(*arguments).cpu(), checked.cpu())


def test_a_stage_that_lanes_read_is_fenced_before_its_release():
    """TMA may otherwise overwrite a bias while it is being loaded. Only hardware shows that, and rarely."""
    x, bias = torch.randn(1, 1, 64, 64).bfloat16(), torch.randn(64, 64).bfloat16()
    fences = []
    for given in (None, bias):
        with wg.simulate("sm_90a") as simulation:
            wavegen.functional.attention(x, x, x, bias=given)
        fences.append(simulation.counts["ProxyFence"])
    assert fences[1] - fences[0] == 4  # one step, in each of four waves


def test_copies_of_a_maximum_agree_on_the_sign_of_zero(machine):
    @wg.kernel(grid={M: 64})
    def kernel(x: wg.Memory[M, K], a: wg.Memory[M, N], b: wg.Memory[P, N], out: wg.Memory[M, P]):
        wg.write(wg.mma(wg.read(a), wg.read(b)) + wg.max(wg.read(x), dim=K), out)

    x, a, b = torch.randn(64, 32).sign() * 0, whole_numbers(64, 16, dtype=torch.float16), torch.eye(16).half()
    machine.run(kernel, x, a, b, out := blank(64, 16))
    assert_equal(out, a.double())


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_tiles_do_not_shrink_for_spills_that_a_whole_dim_causes(target):
    """They once went down to 1, so that the loop took 32 times the steps and spilled as much."""

    @wg.kernel(loop={K: 32})
    def kernel(table: wg.Memory[M, N], x: wg.Memory[K], out: wg.Memory[M, N]):
        held = wg.read(table)

        @wg.iterate(K, init=0)
        def total(acc):
            return wg.sum(wg.read(x), acc, dim=K)

        wg.write(held * total, out)

    table, x, out = torch.randint(-9, 9, (128, 128)), torch.arange(100).int(), torch.zeros(128, 128).long()
    kernel = kernel.configure(waves=4)
    assert kernel.compile(table, x, out, target=target).schedule.loop == (("K", 32),)
    with wg.simulate(target):
        kernel(table, x, out)
    assert torch.equal(out, table * 4950)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_a_product_of_divided_dims_gets_tiles_that_hold_whole_instructions(machine, dtype):
    """Along a grid, a whole and a loop dim. Each tile would be too short once it is divided."""

    @wg.kernel(grid={M: 16}, loop={K: 16})
    def kernel(
        a: wg.Memory[M / 2, K / 4],
        b: wg.Memory[N / 8, K / 4],
        c: wg.Memory[M / 2, N / 8],
        m: wg.Size[M],
        n: wg.Size[N],
        k: wg.Size[K],
    ):
        @wg.iterate(K, init=0)
        def product(acc):
            return wg.mma(wg.read(a), wg.read(b), acc)

        wg.write(product, c)

    a, b, c = whole_numbers(21, 43, dtype=dtype), whole_numbers(3, 43, dtype=dtype), blank(21, 3)
    machine.run(kernel, a, b, c, 41, 20, 170)
    assert_equal(c, a.double() @ b.double().T)


@pytest.mark.parametrize("tile", [1, 8])
def test_the_extremes_of_no_int8_values_are_the_limits_of_int8(machine, tile):
    """Those of i32 once wrapped to 0 and -1, in each step in which a row had no valid position."""

    @wg.kernel(grid={M: 4}, loop={N: tile})
    def kernel(x: wg.Memory[M, N], lengths: wg.Memory[M], highest: wg.Memory[M], lowest: wg.Memory[M]):
        @wg.iterate(N, init=(-128, 127), where=lambda: wg.index(N) < wg.read(lengths))
        def extremes(high, low):
            return wg.maximum(high, wg.max(-wg.read(x), dim=N)), wg.minimum(low, wg.min(wg.read(x), dim=N))

        wg.write(extremes[0], highest)
        wg.write(extremes[1], lowest)

    x, highest, lowest = torch.arange(30, 10, -1, dtype=torch.int8).repeat(3, 1), blank(3), blank(3)
    machine.run(kernel, x, torch.tensor([0, 3, 20]), highest, lowest)
    assert highest.tolist() == [-128, -28, -11] and lowest.tolist() == [127, 28, 11]


@pytest.mark.parametrize("machine", ["sm_80"], indirect=True)
def test_lanes_that_fold_nans_of_both_signs_do_not_race(machine):
    @wg.kernel(grid={M: 1})
    def kernel(x: wg.Memory[M, N], out: wg.Memory[M]):
        row = wg.read(x)
        wg.write(wg.max(row, dim=N) + wg.sum(row, dim=N), out)

    x = torch.full((1, 2048), torch.nan).copysign(torch.randn(2048))
    machine.run(kernel, x, out := torch.zeros(1))
    assert out.isnan()
