"""Unsigned and 16-bit integers, f8e5m2 and f8e8m0: arithmetic, casts, bits, reductions, atomics and products."""

import math
import operator

import pytest
import torch
from accuracy import placed
from command import GEMM, complaint, output
from support import assert_close, assert_equal, blank, guarded, meta, refused, whole_numbers
from two_of_four import random_sparse

import wavegen as wg
from wavegen import functional
from wavegen.ir import DTYPES
from wavegen.ir.folding import as_dtype
from wavegen.kernels import sparse_gemm

M, N, K = wg.dims("M N K")
E5M2, E8M0 = torch.float8_e5m2, torch.float8_e8m0fnu
INTEGERS = [torch.uint8, torch.int16, torch.uint32]
ALL_INTEGERS = [*INTEGERS, torch.int8, torch.int32, torch.int64]


@wg.kernel(grid={M: 256})
def tabulate(x: wg.Memory[M], y: wg.Memory[M], out: wg.Memory[N, M], *, function):
    for row, result in enumerate(function(wg.read(x), wg.read(y))):
        wg.write(result, out, at={N: row})


def wrapped(number, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return (number - low) % (high - low + 1) + low


def pairs_of_edges(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    edges = sorted({low, low + 1, 0, 1, 2, 7, 8, 15, 16, 31, 32, 100, high // 2, high // 2 + 1, high - 1, high})
    return torch.cartesian_prod(*[torch.tensor(edges)] * 2).T.contiguous().to(dtype)


def exact_results(a, b, dtype):
    """In Python's integers, before they wrap."""
    count = b if 0 <= b < 8 * dtype.itemsize else 64
    plain = [a + b, a - b, a * b, a & b, a | b, a ^ b, -a, ~a, abs(a), a**3, a // 3, a % 10, a >> 3]
    return [*plain, a << count, a >> count, a // b if b else 0, a % b if b else 0, max(a, b), min(a, b), a < b, a >= b]


def traced_results(a, b):
    plain = [a + b, a - b, a * b, a & b, a | b, a ^ b, -a, ~a, abs(a), a**3, a // 3, a % 10, a >> 3]
    return [*plain, a << b, a >> b, a // b, a % b, wg.maximum(a, b), wg.minimum(a, b), a < b, a >= b]


def test_no_i16_is_negated_in_16_bits():
    """ptxas would not wrap -32768."""

    def negations(a, b):
        return [-a, abs(a), a * -1, -b.to(wg.i32) << 16 >> 16, (-b.to(wg.i64)).to(wg.i16)]

    x, out = torch.zeros(64, dtype=torch.int16), blank(5, 64, dtype=torch.int64)
    ptx = tabulate.compile(x, x, out, function=negations, target="sm_90a").asm
    assert "neg.s32" in ptx and "neg.s16" not in ptx and "abs.s16" not in ptx


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_arithmetic_wraps(machine, dtype):
    x, y = pairs_of_edges(dtype)
    expected = [[wrapped(each, dtype) for each in exact_results(a, b, dtype)] for a, b in zip(x.tolist(), y.tolist())]
    machine.run(tabulate, x, y, out := blank(21, len(x), dtype=torch.int64), function=traced_results)
    assert_equal(out, torch.tensor(expected).T)


def dtype_of(function, *dtypes):
    seen = []
    tensors = [meta(4, dtype=dtype) for dtype in dtypes]
    with pytest.raises(StopIteration):
        tabulate.compile(*tensors, meta(1, 4), function=lambda *x: next(iter(seen.append(function(*x).dtype) or ())))
    return seen[0]


def test_promotion():
    for a in ALL_INTEGERS:
        for b in ALL_INTEGERS:
            if torch.uint32 not in (a, b):
                expected = torch.promote_types(a, b)
            else:
                expected = torch.int64 if a.is_signed or b.is_signed else torch.uint32
            assert dtype_of(operator.add, a, b) == expected, (a, b)
    assert dtype_of(operator.mul, torch.bfloat16, E8M0) == dtype_of(operator.mul, E8M0, E8M0) == wg.f32
    assert dtype_of(lambda x, _: x * 0xFFFF_FFFF, torch.uint32, torch.uint32) == wg.u32
    with refused("-1 does not fit in u32; widen that value first, with .to.wg.i64"):
        dtype_of(lambda x, _: x == -1, torch.uint32, torch.uint32)


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_casts(machine, dtype):
    x, _ = pairs_of_edges(dtype)
    y = torch.tensor([math.nan, math.inf, -math.inf, -0.9, -1, 255.9, 256, -32769, 32767.5, 2**31, 2**32 - 256, 2**32])
    y = y.repeat(len(x))[: len(x)]

    def casts(x, y):
        there_and_back = [x.to(other).to(dtype) for other in ALL_INTEGERS]
        return [*(x.to(other) for other in ALL_INTEGERS), *there_and_back, x.to(wg.f32), y.to(dtype)]

    machine.run(tabulate, x, y, out := blank(14, len(x), dtype=torch.int64), function=casts)
    there = [x.long().to(other).long() for other in ALL_INTEGERS]
    saturated = y.double().nan_to_num().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    expected = [*there, *(each.to(dtype) for each in there), x.float(), saturated]
    assert_equal(out, torch.stack([each.long() for each in expected]))


def test_an_index_that_wraps_is_not_taken_for_one_that_counts_up(machine):
    @wg.kernel(grid={M: 256})
    def kernel(table: wg.Memory[K], out: wg.Memory[N, M]):
        m = wg.index(M)
        below = (m - 5).to(wg.u32)
        places = (m + 200).to(wg.u8), below, below.to(wg.i64) - (2**32 - 5), below + 7, (m * 200).to(wg.i16)
        for row, place in enumerate(places):
            wg.write(wg.read(table, at={K: place}), out, at={N: row})

    table, m = guarded(torch.arange(1.0, 513)), torch.arange(400)
    machine.run(kernel, table, out := blank(5, 400))
    below = wrapped(m - 5, torch.uint32)
    places = torch.stack([(m + 200) % 256, below, below - (2**32 - 5), m + 2, wrapped(m * 200, torch.int16)])
    assert_equal(out, torch.where((places >= 0) & (places < 512), places + 1, 0))


def hard_to_round(dtype):
    steps = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    steps = steps[steps.isfinite() & (steps >= 0)].unique()
    ties = steps / 2 + torch.cat([steps[1:] / 2, steps[-1:] if dtype == E8M0 else torch.tensor([2.0**15])])
    x = torch.cat([steps, ties, torch.tensor([0, 1e-42, 3e38, math.inf, math.nan])])
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2)])
    return torch.cat([x, -x])


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", [E5M2, E8M0], ids=str)
def test_fp8_casts_as_in_torch(machine, dtype):
    x = hard_to_round(dtype)
    codes = torch.arange(len(x)).to(torch.uint8).view(dtype)
    machine.run(tabulate, x, codes, out := blank(3, len(x)), function=lambda x, y: [x.to(dtype), y, y.to(wg.f16)])
    assert_equal(out, torch.stack([x.to(dtype).float(), codes.float(), codes.float().half().float()]))


@pytest.mark.parametrize("dtype", [E5M2, E8M0], ids=str)
def test_constants_are_cast_as_values_are(dtype):
    x, own = hard_to_round(dtype), next(each for each in DTYPES.values() if each == dtype)
    assert_equal(torch.tensor([as_dtype(number, own) for number in x.tolist()]), x.to(dtype).float())


def test_the_tail_of_f8e8m0_adds_nothing(hardware):
    """Its zero bits are 2^-127."""

    @wg.kernel(grid={M: 4}, loop={N: 64})
    def kernel(x: wg.Memory[M, N], out: wg.Memory[M]):
        wg.write(wg.iterate(N, init=0.0)(lambda total: wg.sum(wg.read(x), total, dim=N)), out)

    hardware.run(kernel, guarded(torch.full((4, 3), 2.0**-126).to(E8M0)), out := blank(4))
    assert_equal(out, 3 * 2.0**-126)


def test_bitcast(machine):
    def views(x, y):
        word, half = wg.bitcast(x, wg.u32), wg.bitcast(y, wg.i16)
        made = wg.bitcast(word + 1, wg.f32) > x, wg.bitcast(half, wg.f16), wg.bitcast(half.to(wg.u8), wg.f8e5m2)
        return word, wg.bitcast(word, wg.i32), half, made[0], *(wg.bitcast(z.to(wg.f32), wg.i32) for z in made[1:])

    x, y = torch.randn(300), (torch.randint(120, (300,)) + 0x3F00).short().view(torch.bfloat16)
    machine.run(tabulate, x, y, out := blank(6, 300, dtype=torch.int64), function=views)
    half = y.view(torch.int16)
    made = [z.float().view(torch.int32) for z in (y.view(torch.float16), half.to(torch.uint8).view(E5M2))]
    expected = x.view(torch.uint32), x.view(torch.int32), half, x > 0, *made
    assert_equal(out, torch.stack([each.long() for each in expected]))


def test_bad_bitcasts_and_tensors():
    with refused("f32 has 32 bits and i16 has 16", line="wg.bitcast"):
        dtype_of(lambda x, _: wg.bitcast(x, wg.i16), torch.float32, torch.float32)
    with refused("not bools", line="wg.bitcast"):
        dtype_of(lambda x, _: wg.bitcast(x, wg.bool), torch.uint8, torch.uint8)
    for dtype in (torch.float64, torch.complex64, torch.uint16):
        with refused(f"x is {dtype}", line="tabulate("):
            tabulate(torch.zeros(4, dtype=dtype), torch.zeros(4), torch.zeros(1, 4), function=max)


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_reductions_and_atomics(machine, dtype):
    @wg.kernel(grid={M: 16})
    def kernel(x: wg.Memory[M, K], out: wg.Memory[N, M], totals: wg.Memory[K]):
        rows = wg.read(x)
        for row, reduce in enumerate((wg.sum, wg.max, wg.min)):
            wg.write(reduce(rows, dim=K), out, at={N: row})
        wg.atomic_add(rows, totals)

    x = whole_numbers(40, 50, dtype=dtype, low=torch.iinfo(dtype).min, high=torch.iinfo(dtype).max)
    machine.run(kernel, x, out := blank(3, 40, dtype=torch.int64), totals := guarded(torch.zeros(50, dtype=dtype)))
    assert_equal(out, torch.stack([x.long().sum(1), x.long().amax(1), x.long().amin(1)]))
    assert_equal(totals, wrapped(x.long().sum(0), dtype))


@wg.kernel(grid={M: 64, N: 32}, loop={K: 64})
def gemm(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
    wg.write(wg.iterate(K, init=0)(lambda acc: wg.mma(wg.read(a), wg.read(b), acc)), c)


@pytest.mark.thinned
@pytest.mark.parametrize(
    "left, right, result",
    [
        (torch.uint8, torch.uint8, torch.int32),
        (E5M2, E5M2, torch.float32),
        (torch.uint8, torch.int8, torch.int16),
        (torch.int16, torch.int16, torch.uint32),
        (torch.uint32, torch.uint32, torch.int64),
    ],
    ids=str,
)
def test_products(machine, left, right, result):
    def operand(rows, dtype):
        high = 5 if dtype == E5M2 else min(torch.iinfo(dtype).max, 2**32 if rows == 16 else 2**20)
        return whole_numbers(rows, 80, dtype=dtype, low=-high * dtype.is_signed, high=high)

    a, b = operand(80, left), operand(16, right)
    machine.run(gemm, a, b, c := blank(80, 16, dtype=result))
    assert_equal(c, (a.long() @ b.long().T).to(result))


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", [torch.uint8, E5M2], ids=str)
def test_sparse_products(machine, dtype):
    if machine.name == "gfx942":
        pytest.skip("it refuses wg.sparse_mma")
    values, metadata, dense = random_sparse(72, 160, torch.int8)
    if dtype == torch.uint8:
        dense %= 256
    b, c = whole_numbers(40, 160, dtype=dtype), blank(72, 40)
    machine.run(sparse_gemm.configure(grid={M: 64, N: 32}, loop={K: 64}), guarded(values.to(dtype)), metadata, b, c)
    assert_equal(c, dense @ b.double().T)


@pytest.mark.sweep
def test_the_library_multiplies_f8e5m2(machine):
    a, b = (placed(whole_numbers(*shape, dtype=E5M2), machine.device) for shape in ((9, 64), (64, 13)))
    pruned = functional.prune_2_4(a)
    assert_equal(functional.matmul(a, b), a.double() @ b.double())
    if machine.name != "gfx942":
        assert_equal(functional.sparse_matmul(functional.compress_2_4(pruned), b), pruned.double() @ b.double())


def test_rounding(machine):
    def roundings(x, n):
        assert wg.round(n).dtype == wg.i64 and wg.ceil(x.to(wg.bf16)).dtype == wg.bf16
        return wg.round(x), wg.floor(x), wg.ceil(x), wg.floor(n) % 4, wg.log1p(x), wg.expm1(x)

    x = torch.cat([torch.arange(-3, 3, 0.25), torch.tensor([-0.0, 1e-40, 0.49999997, 2**23 - 0.5, math.nan])])
    x, n = torch.cat([x, -x, x * 1e-9, x / 0]), torch.arange(4 * len(x)) + 2**60
    machine.run(tabulate, x, n, out := blank(6, len(x)), function=roundings)
    expected = torch.stack([x.round(), x.floor(), x.ceil(), n % 4, x.log1p(), x.expm1()])
    assert_equal(out[:4], expected[:4])
    assert_close(out, expected, rtol=3e-7, atol=0)
    assert torch.equal(out.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_expm1_is_a_polynomial_near_0(target):
    """A plain `exp(x) - 1` in their place would pass in the simulator."""
    compiled = tabulate.compile(meta(4), meta(4), meta(1, 4), function=lambda x, _: [wg.expm1(x)], target=target)
    assert "fma" in compiled.asm


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_extremes_by_atomics_and_rankings(machine, dtype):
    @wg.kernel(grid={M: 16})
    def kernel(x: wg.Memory[M, K], peaks: wg.Memory[K], troughs: wg.Memory[K], out: wg.Memory[N, M]):
        rows = wg.read(x)
        wg.atomic_max(rows, peaks)
        wg.atomic_min(rows, troughs)
        for row, result in enumerate((wg.argmax(rows, dim=K), wg.take(wg.cumsum(rows, dim=K), at={K: 9}))):
            wg.write(result, out, at={N: row})

    x = whole_numbers(40, 20, dtype=dtype, low=torch.iinfo(dtype).min, high=torch.iinfo(dtype).max)
    peaks, troughs = guarded(x[0]), guarded(x[0])
    machine.run(kernel, x, peaks, troughs, out := blank(2, 40, dtype=torch.int64))
    assert_equal(peaks, x.long().amax(0))
    assert_equal(troughs, x.long().amin(0))
    assert_equal(out, torch.stack([x.long().argmax(1), x.long()[:, :10].sum(1)]))


@wg.kernel(grid={M: 16})
def add_up(a: wg.Memory[M], b: wg.Memory[M], c: wg.Memory[M], d: wg.Memory[M], e: wg.Memory[M], out: wg.Memory[M]):
    wg.write(sum(wg.read(each).to(wg.i64) for each in (a, b, c, d, e)), out)


def addends():
    terms = [
        torch.tensor(numbers).to(dtype)
        for numbers, dtype in zip(([255, 1], [-300, 2], [2**32 - 999, 3], [7, 4], [64, 8]), (*INTEGERS, E5M2, E8M0))
    ]
    return terms, sum(term.double().long() for term in terms)


def test_a_saved_kernel_takes_them(tmp_path):
    (terms, expected), out = addends(), blank(2, dtype=torch.uint32)
    add_up.compile(*terms, out).save(tmp_path / "kernel.vmfb")
    loaded = wg.load(tmp_path / "kernel.vmfb")
    loaded(*terms, out)
    assert_equal(out, expected)
    with refused("a must be u8, not torch.int8"):
        loaded(terms[0].view(torch.int8), *terms[1:], out)


@pytest.mark.sweep
def test_a_tuned_kernel_takes_them():
    (terms, expected), out = addends(), blank(2, dtype=torch.uint32)
    wg.autotune(add_up, candidates=[{"grid": {M: 32}}])(*terms, out)
    assert_equal(out, expected)


def test_the_command_names_them():
    graph = output("show --stage graph --target sm_80 --dtype a=f8e5m2,b=float8_e5m2,c=u32", GEMM)
    assert "f8e5m2[K, M]" in graph and "u32[M, N]" in graph
    assert "unknown dtype 'u4'" in complaint("show --dtype u4", GEMM)
