"""int8, fp8 and tf32: casts, arithmetic and products."""

import pytest
import torch
from accuracy import placed
from support import assert_close, assert_equal, blank, guarded, meta, normal, refused, whole_numbers
from two_of_four import F8, sums_of

import wavegen as wg
from wavegen.functional import matmul

M, N, K = wg.dims("M N K")
OPERANDS = (torch.int8, F8, torch.float32)


def precision_of(dtype):
    return "tf32" if dtype == torch.float32 else None


@wg.kernel(grid={M: 256})
def apply(x: wg.Memory[M], y: wg.Memory[M], *, function=lambda x: x):
    wg.write(function(wg.read(x)), y)


@wg.kernel(grid={M: 64, N: 32}, loop={K: 64})
def gemm(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
    @wg.iterate(K, init=0)
    def product(acc):
        return wg.mma(wg.read(a), wg.read(b), acc, precision=precision_of(a.dtype))

    wg.write(product, c)


def test_every_fp8_widens(machine):
    x = torch.arange(256, dtype=torch.uint8).view(F8)
    machine.run(apply, x, y := blank(256))
    assert_equal(y, x.float())
    assert torch.equal(y.signbit()[~y.isnan()], x.float().signbit()[~y.isnan()])


def test_fp8_rounds_to_even_and_saturates(machine):
    steps = torch.arange(127, dtype=torch.uint8).view(F8).float()
    ties = (steps[1:] + steps[:-1]) / 2
    beyond = torch.tensor([449, 464, 480, 1e30, torch.inf, torch.nan, 1e-40])
    x = torch.cat([steps, ties, ties.nextafter(steps[1:]), ties.nextafter(steps[:-1]), beyond])
    x = torch.cat([x, -x])
    machine.run(apply, x, y := blank(len(x), dtype=F8))
    assert_equal(y, x.clamp(-448, 448).to(F8).float())


def test_fp8_arithmetic_and_constants(machine):
    x = normal(70, dtype=F8)
    machine.run(apply, x, y := blank(70), function=lambda x: wg.where(x > 0, x * x, 0.3))
    assert_equal(y, torch.where(x.float() > 0, x.float() ** 2, 0.3).to(F8).float())


def test_int8_wraps_and_float_casts_saturate(machine):
    x = guarded(torch.arange(-128, 128, dtype=torch.int8))
    machine.run(apply, x, y := blank(256, dtype=torch.int32), function=lambda x: (x * x - (x >> x)) // (x | 1))
    assert_equal(y, (x * x - (x >> x)).int() // (x | 1))
    machine.run(apply, x * 1.7, y := blank(256, dtype=torch.int8))
    assert_equal(y, (x * 1.7).clamp(-128, 127).trunc())


def test_int8_reduces_and_addresses(machine):
    @wg.kernel(grid={M: 16})
    def kernel(x: wg.Memory[M, K], table: wg.Memory[N], y: wg.Memory[M]):
        wg.write(wg.read(table, at={N: wg.max(wg.read(x), dim=K)}) + wg.sum(wg.read(x), dim=K), y)

    x, table = whole_numbers(20, 9, dtype=torch.int8, low=0, high=128), whole_numbers(300)
    machine.run(kernel, x, table, y := blank(20))
    assert_equal(y, table[x.amax(1).long()] + x.sum(1))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", OPERANDS, ids=str)
def test_products_with_a_tail_along_every_dim(machine, dtype, transposed):
    a, b = (
        whole_numbers(80, rows, dtype=dtype).T if transposed else whole_numbers(rows, 80, dtype=dtype)
        for rows in (80, 16)
    )
    machine.run(gemm, a, b, c := blank(80, 16, dtype=sums_of(dtype)))
    assert_equal(c, a.double() @ b.double().T)


@pytest.mark.parametrize("dtype", OPERANDS, ids=str)
def test_a_result_feeds_a_product_that_takes_one_read_the_other_way(machine, dtype):
    @wg.kernel(grid={M: 64}, loop={N: 32})
    def kernel(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, K]):
        @wg.iterate(N, init=0)
        def out(acc):
            right, precision = wg.read(b), precision_of(dtype)
            scores = wg.minimum(wg.abs(wg.mma(wg.read(a), right, precision=precision)), 9)
            return acc + wg.mma(scores.to(dtype), right, dim=N, precision=precision)

        wg.write(out, c)

    a, b = (whole_numbers(rows, 32, dtype=dtype, low=-1, high=2) for rows in (64, 40))
    machine.run(kernel, a, b, c := blank(64, 32))
    assert_equal(c, (a.double() @ b.double().T).abs().clamp(max=9) @ b.double())


@pytest.mark.parametrize("dtype", OPERANDS, ids=str)
def test_matmul(machine, dtype):
    most = 128 if dtype == torch.int8 else 4
    a, b = (whole_numbers(*shape, dtype=dtype, low=-most, high=most) for shape in ((2, 9, 40), (40, 13)))
    c = matmul(placed(a, machine.device), placed(b, machine.device), precision=precision_of(dtype))
    assert c.dtype == sums_of(dtype)
    assert_equal(c.cpu(), a.double() @ b.double())


def test_tf32_is_taken_only_on_request(machine):
    a, b = (placed(x, machine.device) for x in (torch.full((16, 16), 1 + 2**-10 + 2**-12), torch.eye(16)))
    has_tf32 = machine.name not in ("cpu", "gfx942")
    assert_equal(matmul(a, b), a)
    assert_equal(matmul(a, b, precision="tf32").cpu(), 1 + 2**-10 if has_tf32 else a)


def test_out_dtype(hardware):
    a = placed(normal(20, 32, dtype=torch.bfloat16), hardware.device)
    assert matmul(a, a.T).dtype == torch.bfloat16
    c = matmul(a, a.T, out_dtype=torch.float32)
    assert c.dtype == torch.float32
    assert_close(c, a.double() @ a.double().T)


def test_tf32_has_gradients_and_another_result_dtype_has_none(hardware):
    a, b = (placed(whole_numbers(20, 20), hardware.device).requires_grad_() for _ in range(2))
    assert_equal(torch.autograd.grad(matmul(a, b, precision="tf32").sum(), a)[0], b.sum(1))
    with pytest.raises(wg.Error, match="into torch.float16 has no gradient"):
        matmul(a, b, out_dtype=torch.float16)


def test_bad_options():
    x = torch.ones(4, 4)
    for call, message in (
        (lambda: matmul(x.half(), x.half(), precision="tf32"), "here it is 'tf32' for torch.float16"),
        (lambda: matmul(x, x, precision="high"), "here it is 'high'"),
        (lambda: matmul(x, x, out_dtype=torch.int32), "out_dtype is torch.int32"),
    ):
        with pytest.raises(wg.Error, match=message):
            call()
    with refused("here it is 'tf32' for bf16"):
        half = meta(4, dtype=torch.bfloat16)
        apply.compile(half, half, function=lambda x: wg.mma(x, x, precision="tf32"), target="cpu")


def test_a_k_tile_below_the_8_bit_atom_is_refused():
    x = meta(64, 96, dtype=torch.int8)
    with pytest.raises(ValueError, match="the tile of K is 48.*multiple of 32; 64 would work"):
        gemm.configure(loop={K: 48}).compile(x, x, meta(64, 64), target="sm_90a")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", OPERANDS, ids=str)
def test_large_products(dtype):
    a, b = (torch.randint(-1, 2, shape, device="cuda").to(dtype) for shape in ((3000, 2064), (2064, 4112)))
    assert_equal(matmul(a, b, precision=precision_of(dtype)), a.double() @ b.double())
