"""Inputs that have broken other kernel compilers."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_close, assert_equal, blank, guarded, normal, whole_numbers

import wavegen as wg
from examples.gemm import gemm

B, M, N, K, E, P = wg.dims("B M N K E P")
HALF = torch.float16


@pytest.mark.parametrize("depth", [32, 8])
def test_scores_stored_from_inside_the_loop(machine, depth):
    @wg.kernel(grid={M: 64}, loop={N: 32})
    def scores(q: wg.Memory[M, K], k: wg.Memory[N, K], out: wg.Memory[M, N]):
        queries = wg.read(q)

        @wg.iterate(N)
        def _():
            wg.write(wg.mma(queries, wg.read(k)), out)

    out = blank(70, 100)
    machine.run(scores, guarded(torch.ones(70, depth, dtype=HALF)), guarded(torch.ones(100, depth, dtype=HALF)), out)
    assert_equal(out, depth)


@pytest.mark.parametrize("width", [32, 17])
def test_chained_products_with_a_whole_output_dim(machine, width):
    @wg.kernel(grid={M: 16}, loop={N: 16})
    def chain(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[N, E], out: wg.Memory[M, E]):
        @wg.iterate(N, init=0.0)
        def total(acc):
            return wg.mma(wg.mma(wg.read(a), wg.read(b)).to(c.dtype), wg.read(c), acc)

        wg.write(total, out)

    a, b, c = (whole_numbers(16, columns, dtype=HALF) for columns in (16, 16, width))
    out = blank(16, width)
    machine.run(chain, a, b, c, out)
    assert_equal(out, a.double() @ b.double().T @ c.double())


def test_one_read_is_a_left_and_a_right_operand(machine):
    @wg.kernel
    def both(x: wg.Memory[M, K], a: wg.Memory[K, N], b: wg.Memory[E, M], xa: wg.Memory[M, N], bx: wg.Memory[E, K]):
        shared = wg.read(x)
        wg.write(wg.mma(shared, wg.read(a)), xa)
        wg.write(wg.mma(wg.read(b), shared), bx)

    x, a, b = (whole_numbers(*shape, dtype=HALF) for shape in [(64, 48), (48, 24), (72, 64)])
    xa, bx = blank(64, 24), blank(72, 48)
    machine.run(both, x, a, b, xa, bx)
    assert_equal(xa, x.double() @ a.double())
    assert_equal(bx, b.double() @ x.double())


@pytest.mark.parametrize("grid", [{}, {M: 32, N: 32}], ids=["whole", "tiled"])
def test_transpose(machine, grid):
    @wg.kernel(grid=grid)
    def transpose(x: wg.Memory[M, N], out: wg.Memory[N, M]):
        wg.write(wg.read(x), out)

    x, out = normal(33, 65), blank(65, 33)
    machine.run(transpose, x, out)
    assert_equal(out, x.T)


def test_two_pass_softmax_of_negative_values(machine):
    @wg.kernel(grid={M: 4}, loop={N: 256})
    def softmax(x: wg.Memory[M, N], out: wg.Memory[M, N]):
        @wg.iterate(N, init=(-math.inf, 0.0))
        def state(peak, total):
            value = wg.read(x)
            new_peak = wg.max(value, peak, dim=N)
            return new_peak, wg.sum(wg.exp(value - new_peak), total * wg.exp(peak - new_peak), dim=N)

        @wg.iterate(N)
        def _():
            wg.write(wg.exp(wg.read(x) - state[0]) / state[1], out)

    x, out = guarded(-200 - 5 * torch.rand(8, 4097)), blank(8, 4097)
    machine.run(softmax, x, out)
    assert_close(out, x.double().softmax(1), rtol=1e-4, atol=0)


def test_init_is_added_once_across_waves(machine):
    @wg.kernel(grid={M: 1})
    def total(x: wg.Memory[M, N], out: wg.Memory[M]):
        wg.write(wg.sum(wg.read(x), 1000.0, dim=N), out)

    x, out = whole_numbers(3, 1024), blank(3)
    machine.run(total.configure(waves=2), x, out)
    assert_equal(out, x.sum(1) + 1000)


def test_prefix_sum_through_a_condition(machine):
    @wg.kernel(grid={M: 32}, loop={N: 16})
    def prefix(x: wg.Memory[N], out: wg.Memory[M]):
        @wg.iterate(N, init=0.0, where=lambda: wg.index(N) <= wg.index(M))
        def total(acc):
            return wg.sum(wg.read(x), acc, dim=N)

        wg.write(total, out)

    x, out = whole_numbers(101), blank(101)
    machine.run(prefix, x, out)
    assert_equal(out, x.cumsum(0))


@pytest.mark.parametrize("tile", [256, 768, 16384])
def test_long_bf16_sums_and_a_nan_in_a_max(machine, tile):
    @wg.kernel(grid={M: 1}, loop={N: tile})
    def reduce(x: wg.Memory[M, N], totals: wg.Memory[M], peaks: wg.Memory[M]):
        @wg.iterate(N, init=(0.0, -math.inf))
        def results(total, peak):
            return wg.sum(wg.read(x), total, dim=N), wg.max(wg.read(x), peak, dim=N)

        wg.write(results[0], totals)
        wg.write(results[1], peaks)

    x = guarded(torch.ones(4, 16384, dtype=torch.bfloat16))
    x[1, 0] = x[2, 7777] = x[3, -1] = math.nan
    totals, peaks = guarded(torch.zeros(4)), guarded(torch.zeros(4))
    machine.run(reduce, x, totals, peaks)
    assert_equal(totals, [16384, math.nan, math.nan, math.nan])
    assert_equal(peaks, [1, math.nan, math.nan, math.nan])


VIEWS = {
    "transposed": lambda make, rows, columns: make(columns, rows).T,
    "sliced": lambda make, rows, columns: make(2 * rows, columns + 24)[::2, 8:-16],
    "strided": lambda make, rows, columns: make(rows, 3 * columns)[:, 1::3],
    "odd offset": lambda make, rows, columns: make(rows, columns + 8)[:, 1:-7],
    "same rows": lambda make, rows, columns: make(1, columns).expand(rows, columns),
    "same columns": lambda make, rows, columns: make(rows, 1).expand(rows, columns),
}


@pytest.mark.thinned
@pytest.mark.parametrize("view", VIEWS)
def test_views(machine, view):
    a, b = (VIEWS[view](lambda *shape: whole_numbers(*shape, dtype=HALF), rows, 72) for rows in (80, 40))
    c = blank(80, 40) if view.startswith("same") else VIEWS[view](blank, 80, 40)
    machine.run(gemm.configure(grid={M: 64, N: 32}, loop={K: 32}), a, b, c)
    assert_equal(c, a.double() @ b.double().T)


@wg.kernel(grid={M: 64, N: 64}, loop={K: 32})
def accumulate(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(a), wg.read(b), acc)

    wg.write(wg.read(c) + product, c)


def check_accumulate(machine, kernel, m, n, k):
    a, b, c = whole_numbers(m, k, dtype=HALF), whole_numbers(n, k, dtype=HALF), whole_numbers(m, n)
    expected = c + a.float() @ b.float().T
    machine.run(kernel, a, b, c)
    assert_equal(c, expected, f"{m}x{n}x{k}")


@pytest.mark.thinned
@pytest.mark.parametrize("band, persistent", [(1, False), (3, True), (8, False)])
def test_each_tile_is_computed_once_in_any_order(machine, band, persistent):
    for m, n, k in [(256, 256, 256), (128, 1280, 2048), (1, 1, 1), (300, 136, 8)]:
        depth = min(k, 32) if machine.simulated else k
        check_accumulate(machine, accumulate.configure(band=band, persistent=persistent), m, n, depth)


@pytest.mark.sweep
def test_rows_that_are_not_aligned(machine):
    size = 4097 if machine.name == "gpu" else 257
    a, b = (torch.randint(-4, 5, (size, size)).half() for _ in range(2))
    c = blank(size, size)
    machine.run(gemm, a, b, c)
    assert_equal(c, a.float() @ b.float().T)


@pytest.mark.parametrize("stages, persistent", [(2, False), (3, True), (4, False)])
def test_loops_about_as_long_as_the_ring(machine, stages, persistent):
    kernel = accumulate.configure(grid={M: 64, N: 64}, loop={K: 32}, stages=stages, persistent=persistent)
    rows = 64 * (300 if machine.name == "gpu" else 6) if persistent else 64
    for steps in sorted({0, 1, stages - 1, stages, stages + 1}):
        check_accumulate(machine, kernel, rows, 64, 32 * steps)


def test_short_loops_inside_an_outer_loop(machine):
    @wg.kernel(grid={M: 64}, loop={B: 1, K: 32})
    def ragged(a: wg.Memory[M, K], b: wg.Memory[B, N, K], steps: wg.Memory[B], c: wg.Memory[B, M, N]):
        @wg.iterate(B)
        def _():
            length = 32 * wg.read(steps)

            @wg.iterate(K, init=0.0, where=lambda: wg.index(K) < length)
            def product(acc):
                return wg.mma(wg.read(a), wg.read(b), acc)

            wg.write(product, c)

    steps = torch.tensor([0, 1, 2, 0, 3, 4, 1, 4], dtype=torch.int32)
    a, b, c = whole_numbers(64, 128, dtype=HALF), whole_numbers(8, 32, 128, dtype=HALF), blank(8, 64, 32)
    machine.run(ragged.configure(stages=3), a, b, steps, c)
    assert_equal(c, a.float() @ (b.float() * (torch.arange(128) < 32 * steps[:, None, None])).mT)


@pytest.mark.thinned
@pytest.mark.parametrize(
    "m, n, k, waves", [(40, 64, 32, None), (64, 20, 32, None), (64, 64, 24, None), (96, 48, 48, None), (64, 64, 32, 3)]
)
def test_tiles_that_atoms_or_waves_do_not_divide(machine, m, n, k, waves):
    check_accumulate(machine, wg.kernel(grid={M: m, N: n}, loop={K: k})(accumulate.__wrapped__), 100, 72, 80)
    try:
        check_accumulate(machine, accumulate.configure(grid={M: m, N: n}, loop={K: k}, waves=waves), 100, 72, 80)
    except wg.Error as error:
        assert isinstance(error, ValueError) and re.search(r"\b[MNK]\b.*\d+", error.message), error


PROGRAM = """
import sys, torch, wavegen as wg

N, = wg.dims("N")
FACTOR = {factor}

def helper(x):
    return x + {addend}

@wg.kernel(grid={{N: 8}})
def scaled(x: wg.Memory[N], first: wg.Memory[N], second: wg.Memory[N], third: wg.Memory[N]):
    for out in (first, second, third):
        wg.write(wg.read(x) * FACTOR, out)

@wg.kernel(grid={{N: 8}})
def helped(x: wg.Memory[N], out: wg.Memory[N]):
    wg.write(helper(wg.read(x)), out)

@wg.kernel(grid={{N: 8}})
def copied(x: wg.Memory[N], out: wg.Memory[N]):
    wg.write(wg.read(x), out)

x, outputs = torch.ones(20), torch.zeros(5, 20)
scaled(x, *outputs[:3])
helped(x, outputs[3])
copied.configure(grid={{N: {tile}}})(x, outputs[4])
print(*outputs.mean(1)[2:].tolist(), "wavegen.pipeline" in sys.modules)
"""


@pytest.mark.sweep
def test_the_disk_cache_serves_only_the_same_kernel(tmp_path):
    def run(seed, **source):
        script = tmp_path / "program.py"
        script.write_text(PROGRAM.format(**source))
        paths = os.pathsep.join(filter(None, [str(Path(wg.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        settings = {"WAVEGEN_CACHE_DIR": str(tmp_path / "cache"), "PYTHONHASHSEED": str(seed), "PYTHONPATH": paths}
        printed = subprocess.check_output([sys.executable, script], env=os.environ | settings, text=True)
        return printed.strip(), len(list((tmp_path / "cache").iterdir()))

    assert run(1, factor=2, addend=3, tile=16) == ("2.0 4.0 1.0 True", 3)
    assert run(2, factor=2, addend=3, tile=16) == ("2.0 4.0 1.0 False", 3)
    assert run(3, factor=5, addend=6, tile=32) == ("5.0 7.0 1.0 True", 6)


@wg.kernel(grid={M: 2, N: 1024})
def invert(x: wg.Memory[M, N]):
    wg.write(~wg.read(x), x)


def test_offsets_beyond_32_bits(machine):
    # On the CPU, the pages between the rows are never touched and so cost nothing.
    x = torch.empty(2**32 + 64, dtype=torch.bool, device=machine.device).as_strided((5, 64), (2**30, 1))
    before = torch.rand(5, 64) < 0.5
    invert(x.copy_(before))
    assert_equal(x.cpu(), ~before)


def test_positions_beyond_32_bits(machine):
    @wg.kernel(grid={N: 16})
    def last(x: wg.Memory[P], out: wg.Memory[N]):
        position = wg.size(P) - 10 + wg.index(N)
        wg.write(wg.read(x, at={P: position}) * position, out)

    length, out = 2**33 + 3, blank(20, dtype=torch.int64).to(machine.device)
    last(torch.ones(1, dtype=torch.int32, device=machine.device).expand(length), out)
    assert_equal(out.cpu(), [*range(length - 10, length), *[0] * 10])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**21 + 3, 1024), (1, 2**31 + 5)], ids=str)
def test_more_than_two_billion_elements_on_the_gpu(shape):
    x = torch.zeros(shape, dtype=torch.bool, device="cuda")
    invert(x)
    assert x.all()


def test_more_than_65535_tiles_along_each_grid_dim(hardware):
    @wg.kernel(grid={B: 1, M: 1, N: 2})
    def count(out: wg.Memory[B, M, N]):
        wg.write((wg.index(B) * wg.size(M) + wg.index(M)) * wg.size(N) + wg.index(N), out)

    for shape in [(70000, 2, 3), (2, 70000, 3), (2, 2, 140001)]:
        out = blank(*shape, dtype=torch.int32)
        hardware.run(count, out)
        assert_equal(out, torch.arange(out.numel()).view(shape))
