"""Products that no matrix instruction covers, as sums of outer products in registers."""

import re

import pytest
import torch
from accuracy import placed
from support import assert_equal, blank, whole_numbers

import wavegen as wg
from wavegen.kernels.gemm import K, M, N, gemm

T, E = wg.dims("T E")


def _stored(matrix, transposed):
    return matrix.T.contiguous().T if transposed else matrix


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64])
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
@pytest.mark.parametrize(("tiles", "sizes"), [((64, 32, 16), (68, 40, 72)), ((16, 48, 6), (19, 50, 21))])
def test_each_element_is_exact_however_the_operands_lie(machine, dtype, transposed, tiles, sizes):
    m, n, k = sizes
    a, b = torch.randint(-99, 99, (m, k)).to(dtype), torch.randint(-99, 99, (k, n)).to(dtype)
    left, right, c = (placed(x, machine.device) for x in (a, b, torch.full((m, n), -1, dtype=dtype)))
    kernel = wg.kernel(gemm, grid={M: tiles[0], N: tiles[1]}, loop={K: tiles[2]})
    kernel(_stored(left, "a" in transposed), _stored(right, "b" in transposed), c)
    assert torch.equal(c.cpu(), a @ b)


@pytest.mark.parametrize("transposed", ["", "ab"])
def test_48_wide_loads_feed_1024_fmas_from_a_ring(transposed):
    x = torch.empty(512, 512, device="meta")
    kernel = wg.kernel(gemm, grid={M: 128, N: 256}, loop={K: 32})
    compiled = kernel.compile(_stored(x, "a" in transposed), _stored(x, "b" in transposed), x.clone(), target="sm_90a")
    assert (compiled.schedule.producer, compiled.schedule.waves) == (True, 8)
    loads = re.findall(r"= load .* : (\S+)$", compiled.expanded, re.MULTILINE)
    assert loads == ["4xf32"] * 48
    assert len(re.findall(r"= fma .* : 4xf32$", compiled.expanded, re.MULTILINE)) == 1024 // 4


@wg.kernel(grid={M: 32}, loop={N: 32})
def two_layers(x: wg.Memory[T, K], rows: wg.Memory[N], w: wg.Memory[M, K], v: wg.Memory[N, E], out: wg.Memory[M, E]):
    @wg.iterate(N, init=(0.0, 0.0))
    def state(acc, total):
        hidden = wg.maximum(wg.mma(wg.read(w), wg.read(x, at={T: wg.read(rows)})), 0.0)
        return wg.mma(hidden, wg.read(v), acc), wg.sum(hidden, total, dim=N)

    wg.write(state[0] - state[1], out)


@pytest.mark.thinned
def test_a_gathered_operand_and_a_result_that_feeds_a_second_product(machine):
    x, w, v = whole_numbers(50, 32), whole_numbers(40, 32), whole_numbers(150, 16)
    rows, out = torch.randint(50, (150,)), blank(40, 16)
    machine.run(two_layers, x, rows, w, v, out)
    hidden = (w @ x[rows].T).relu()
    assert_equal(out, hidden @ v - hidden.sum(1, keepdim=True))
