import pytest
import torch
from accuracy import (
    assert_follows_its_stream,
    assert_repeats,
    assert_replays,
    check,
    on_gpu,
    placed,
    poisoned_allocations,
)
from support import FLOATS, INTEGERS, assert_equal, normal, whole_numbers

import wavegen as wg
from wavegen.functional import matmul
from wavegen.functional._matmul import dense
from wavegen.targets import TARGETS

pytestmark = pytest.mark.thinned

BF16 = torch.bfloat16


def stored(matrix, transposed):
    return matrix.mT.contiguous().mT if transposed else matrix


def check_exact(device, a, b):
    """Sums of small whole numbers are exact in any order, so only the result's rounding remains."""
    a, b = placed(a, device), placed(b, device)
    with poisoned_allocations():
        c = matmul(a, b)
    expected = (a.double() @ b.double()).to(a.dtype)
    assert (c.shape, c.dtype) == (expected.shape, expected.dtype)
    assert_equal(c, expected, f"{tuple(a.shape)} {a.stride()} @ {tuple(b.shape)} {b.stride()}")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(machine, dtype):
    check(machine.device, matmul, torch.matmul, normal(70, 136, dtype=dtype), normal(136, 72, dtype=dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_keep_every_bit(machine, dtype):
    most = 2 ** (dtype.itemsize * 4 - 4)
    a, b = (whole_numbers(*shape, dtype=dtype, low=-most, high=most) for shape in ((19, 40), (40, 23)))
    c = matmul(placed(a, machine.device), placed(b, machine.device))
    assert c.dtype == dtype
    assert_equal(c.cpu(), a @ b)


@pytest.mark.parametrize("a_transposed, b_transposed", [(False, True), (True, False), (True, True)])
def test_either_storage(machine, a_transposed, b_transposed):
    a, b = whole_numbers(72, 136, dtype=BF16), whole_numbers(136, 80, dtype=BF16)
    check_exact(machine.device, stored(a, a_transposed), stored(b, b_transposed))


def test_odd_strides_and_offsets(machine):
    a, b = whole_numbers(133, 135, dtype=BF16), whole_numbers(135, 141, dtype=BF16)
    check_exact(machine.device, a[1:67, 1:68], b[3:70, 5:74])
    check_exact(machine.device, a[::2, ::2], b[:1, ::2].expand(68, -1))


def test_vectors(machine):
    vector, matrix = whole_numbers(40, dtype=BF16), whole_numbers(40, 40, dtype=BF16)
    for a, b in [(vector, vector), (vector, matrix), (matrix, vector)]:
        check_exact(machine.device, a, b)


@pytest.mark.parametrize(
    "left, right",
    [((3,), (3,)), ((2, 1), (3,)), ((), (2, 3)), ((2, 1, 2), (3, 1)), ((3,), ())],
    ids=str,
)
def test_batches_broadcast(machine, left, right):
    check_exact(machine.device, whole_numbers(*left, 40, 24, dtype=BF16), whole_numbers(*right, 24, 48, dtype=BF16))


def test_a_batch_against_a_matrix_or_a_vector(machine):
    batch = whole_numbers(2, 3, 12, 40, dtype=BF16).contiguous()
    check_exact(machine.device, batch, whole_numbers(40, 72, dtype=BF16))
    check_exact(machine.device, batch, whole_numbers(40, dtype=BF16))
    check_exact(machine.device, whole_numbers(12, dtype=BF16), batch)


@pytest.mark.sweep
@pytest.mark.parametrize("m, n, k", [(8, 64, 8200), (120, 16, 4104), (64, 64, 2056)], ids=str)
def test_skinny_and_deep(machine, m, n, k):
    check_exact(machine.device, whole_numbers(m, k, dtype=BF16), whole_numbers(k, n, dtype=BF16))


def test_a_deep_product_is_shared_between_workgroups():
    a, b = whole_numbers(8, 8200, dtype=BF16), whole_numbers(8200, 64, dtype=BF16)
    with wg.simulate("sm_90a") as simulation:
        check_exact("cpu", a, b)
    assert simulation.counts["ClusterSync"]


def test_several_tiles_for_each_multiprocessor(machine):
    check_exact(machine.device, whole_numbers(500, 72, dtype=BF16), whole_numbers(72, 1016, dtype=BF16))


def test_empty(machine):
    for left, right in [((0, 8), (8, 8)), ((8, 8), (8, 0)), ((8, 0), (0, 8)), ((0, 8, 8), (0, 8, 8)), ((0,), (0,))]:
        check_exact(machine.device, torch.ones(left, dtype=BF16), torch.ones(right, dtype=BF16))


def test_nan_stays_in_its_row_and_column(machine):
    a, b = whole_numbers(70, 136, dtype=BF16), whole_numbers(136, 72, dtype=BF16)
    a[69, 135], b[0, 3] = torch.nan, torch.inf
    check_exact(machine.device, a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "m, n, k",
    [
        (4096, 4096, 4096),
        (8192, 8192, 200),
        (8320, 7936, 64),
        (5000, 3000, 4104),
        (2048, 2048, 2048),
        (16, 8192, 8192),
        (8192, 16, 8192),
        (1, 4096, 14336),
        (256, 256, 32768),
        (4097, 4097, 4097),
    ],
    ids=str,
)
def test_large(m, n, k, transposed):
    a, b = (torch.randint(-4, 5, shape, device="cuda").to(BF16) for shape in ((m, k), (k, n)))
    b = stored(b, transposed)
    check_exact("cuda", a, b)
    check("cuda", matmul, torch.matmul, a.normal_(), b.normal_())
    assert_repeats(lambda: matmul(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("batch, size", [((6, 16), 520), ((70_000,), 16)], ids=str)
def test_large_batches(batch, size):
    check("cuda", matmul, torch.matmul, on_gpu(*batch, size, size), on_gpu(*batch, size, size).mT)


@pytest.mark.gpu
@pytest.mark.parametrize("m, n, k", [(4096, 4096, 256), (16, 1024, 8192)], ids=str)
def test_graphs_and_streams(m, n, k):
    a, b = on_gpu(m, k), on_gpu(k, n)
    assert_replays(matmul, a, b)
    assert_follows_its_stream(matmul, a, b)


@pytest.mark.parametrize(("m", "n", "cores"), [(250, 255, 2), (500, 510, 16), (3, 2000, 16), (1000, 1020, 64)])
def test_each_core_of_a_cpu_gets_a_tile(m, n, cores, monkeypatch):
    monkeypatch.setattr("wavegen.language.kernel.multiprocessors", lambda device: cores)
    kernel = dense._kernel_for(False, 1, m, n, torch.float32, None, TARGETS["cpu"], cores)
    a, b, c = whole_numbers(m, 130), whole_numbers(130, n), torch.full((m, n), torch.nan)
    (_, rows), (_, columns) = kernel.compile(a, b, c).schedule.grid
    assert -(-m // rows) * -(-n // columns) in (cores, 2 * cores)
    kernel(a, b, c, precision=None)
    assert_equal(c, a.double() @ b.double())
