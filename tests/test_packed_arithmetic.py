"""The cheaper forms of division, of narrow casts and of narrow arithmetic give the bits of the plain ones."""

import re
from dataclasses import replace

import pytest
import torch
from support import assert_equal, blank, guarded, meta

import wavegen as wg
from wavegen.targets import TARGETS

M, N, P = wg.dims("M N P")
F8 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)


@wg.kernel(grid={M: 1})
def divide(x: wg.Memory[M, N], divisors: wg.Memory[M], y: wg.Memory[M, N]):
    wg.write(wg.read(x) / wg.read(divisors), y)


@wg.kernel(grid={N: 1024})
def each(x: wg.Memory[N], other: wg.Memory[N], y: wg.Memory[M, N], *, forms):
    for row, value in enumerate(forms(wg.read(x), wg.read(other), lambda x, dtype=y.dtype: x.to(dtype))):
        wg.write(value, y, at={M: row})


def assert_same_bits(actual, expected):
    actual, expected = actual.float(), expected.float()
    assert_equal(actual, expected)
    assert torch.equal(actual.signbit() & ~actual.isnan(), expected.signbit() & ~expected.isnan())


def check_forms(machine, forms, x, other, dtype, kernel=each):
    expected = torch.stack([y.to(dtype) for y in forms(x, other, lambda x, dtype=dtype: x.to(dtype))])
    machine.run(kernel, guarded(x), guarded(other), y := blank(*expected.shape, dtype=dtype), forms=forms)
    assert_same_bits(y, expected)


def any_bits(count, dtype):
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def instructions(kernel, *args, target="sm_90a", **constants):
    return re.findall(r"^\s+([a-z][\w.]+)\s", kernel.compile(*args, target=target, **constants).asm, re.M)


@pytest.mark.parametrize("dtype", [torch.float32, F8, torch.int8], ids=str)
def test_a_rows_quotients_are_correctly_rounded(machine, dtype):
    """Each row has one scale, or a single extreme dividend would send all the others the plain way too."""
    usual = [3.0, -7.0, 448.0, 0.1, 2 - 2**-23, 1 + 2**-23, 2.0**60, -(2.0**-60), 1e-17, 3e17]
    extreme = [0.0, -0.0, torch.inf, torch.nan, 1e-45, 3e-39, 3e38, 1e-30]
    scales = torch.tensor([1.0, 100, 1e-44, 1e-38, 1e-29, 1e-21, 1e18, 1e38])
    divisors, scales = torch.cartesian_prod(torch.tensor(usual + extreme), scales).T.contiguous()
    x = (torch.rand(len(scales), 256) + 1) * (torch.randint(2, (256,)) * 2 - 1) * scales[:, None]
    x[::8] = torch.arange(-128, 128) / 2 * divisors[::8, None]  # exact quotients, and ties
    x[:, 5:7], x[1::16, 9], x[9::32, 9] = torch.tensor([0.0, -0.0]), -torch.inf, torch.nan
    machine.run(divide, guarded(x), guarded(divisors), y := blank(*x.shape, dtype=dtype))
    expected = x / divisors[:, None]
    narrowed = {F8: expected.clamp(-448, 448), torch.int8: expected.nan_to_num().clamp(-128, 127)}
    assert_same_bits(y, narrowed.get(dtype, expected).to(dtype))


def half_forms(a, b, to):
    return a + b, a - b, a * b, a * b + a, (a - 3) * 0.5, 2 - a, a * a * b


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_arithmetic_on_halves_rounds_each_step(machine, dtype):
    a, b = (torch.cat([any_bits(2048, dtype), torch.randn(2048).to(dtype)]) for _ in range(2))
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.finfo(dtype).tiny / 4, 0.75, 3], dtype=dtype)
    a[:49], b[:49] = torch.cartesian_prod(special, special).T
    check_forms(machine, half_forms, a, b, dtype)


def test_a_number_that_a_half_cannot_hold_is_not_rounded_first(machine):
    x = torch.randn(1024).bfloat16()
    check_forms(machine, lambda a, b, to: [to(to(a, torch.float32) * 0.1), a * 257], x, x, x.dtype)


def byte_forms(q, other, to):
    unsigned = to(q, torch.int32) & 255
    fields = q, q & 15, (q >> 4) & 15, q >> 4, (q << 4) >> 4, (q >> 2) & 3, q & 127, q >> 1, q >> 7, unsigned
    biased = (q & 15) - 8, (q >> 4) + 100, unsigned - 128, unsigned + 3, q - 1, (q & 127) + 1, ((q & 15) ^ 8) - 8
    mixed = (q & 15) | (other << 4), (q & 0x70) | 5, q & 0x3C, (q & 7) * 4 + (other & 3), (q & 7) + (other & 7), q * 6
    return *fields, *biased, *mixed, q >> (other & 7), to(q > 0, torch.int8)


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.int8], ids=str)
def test_every_byte_under_masks_and_shifts(machine, dtype):
    q = torch.randperm(1024).to(torch.int8)
    check_forms(machine, byte_forms, q, any_bits(1024, torch.int8), dtype)


@pytest.mark.thinned
@pytest.mark.parametrize("tile", [32, 64], ids=["one a thread", "two a thread"])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_short_vectors(machine, dtype, tile):
    def forms(q, f8, to):
        return q, to(q & 15) * to(f8), to(f8), to(q >> 4) - to(q)

    q, short = torch.arange(256).to(torch.int8), each.configure(grid={N: tile}, waves=1)
    check_forms(machine, forms, q, q.flip(0).view(F8), dtype, short)


@wg.kernel(grid={M: 4, N: 256})
def dequantise(packed: wg.Memory[M, P], scales: wg.Memory[M], y: wg.Memory[M, N], *, bits, count):
    n = wg.index(N)
    q = (wg.read(packed, at={P: n // count}) >> (n % count * bits)) & (2**bits - 1)
    wg.write((q.to(y.dtype) - 3) * wg.read(scales), y)


@pytest.mark.thinned
@pytest.mark.parametrize(("word", "bits"), [(torch.int8, 4), (torch.int8, 2), (torch.int32, 4), (torch.int64, 3)])
def test_fields_at_shifts_that_follow_the_index(machine, word, bits):
    count, n = 8 * word.itemsize // bits, torch.arange(512)
    packed, scales = any_bits(5 * 256, word).view(5, -1), torch.randn(5).bfloat16()
    machine.run(dequantise, guarded(packed), scales, y := blank(5, 512, dtype=scales.dtype), bits=bits, count=count)
    q = (packed[:, n // count] >> (n % count * bits)) & (2**bits - 1)
    assert_same_bits(y, (q.bfloat16() - 3) * scales[:, None])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_both_nibbles_of_a_threads_only_byte(machine, dtype):
    @wg.kernel(grid={N: 64})
    def unpack(packed: wg.Memory[P], y: wg.Memory[M, N]):
        n = wg.index(N)
        byte = wg.read(packed, at={P: n // 2})
        for row, shift in enumerate((n % 2 * 4, (n + 1) % 2 * 4, 4 - n % 2 * 3)):
            wg.write((byte >> shift) & 15, y, at={M: row})

    packed, n = torch.arange(256).to(torch.int8), torch.arange(512)
    machine.run(unpack.configure(waves=1), guarded(packed), y := blank(3, 512, dtype=dtype))
    assert_equal(y, (packed[n // 2] >> torch.stack([n % 2 * 4, (n + 1) % 2 * 4, 4 - n % 2 * 3])) & 15)


def test_nibbles_are_scaled_in_pairs():
    def forms(q, scale, to):
        return [(to(nibble) - 8) * scale for nibble in (q & 15, (q >> 4) & 15)]

    args = meta(1024, dtype=torch.int8), meta(1024, dtype=torch.bfloat16), meta(2, 1024, dtype=torch.bfloat16)
    found = instructions(each.configure(waves=4), *args, forms=forms)
    assert not [name for name in found if name.startswith("cvt") and "f" in name]
    assert found.count("mul.rn.bf16x2") == found.count("lop3.b32") == 8


def test_equal_distances_are_computed_once():
    @wg.kernel(grid={M: 64}, loop={N: 128})
    def biased(a: wg.Memory[M, P], b: wg.Memory[N, P], out: wg.Memory[M]):
        @wg.iterate(N, init=0.0)
        def peak(so_far):
            return wg.max(wg.mma(wg.read(a), wg.read(b)) + (wg.index(N) - wg.index(M)), so_far, dim=N)

        wg.write(peak, out)

    x = meta(1024, 64, dtype=torch.bfloat16)
    assert instructions(biased.configure(pipeline=False), x, x, meta(1024)).count("cvt.rn.f32.s32") == 34


@pytest.mark.parametrize(("feature", "name"), [("float8_casts", "f32x2.to.f8x2"), ("packed_arithmetic", "llvm.fmul")])
def test_a_target_may_lack_the_instructions(feature, name):
    args = meta(1024, dtype=torch.float16), meta(1024, dtype=torch.float16), meta(7, 1024, dtype=F8)
    targets = TARGETS["sm_90a"], replace(TARGETS["sm_90a"], **{feature: False})
    assert [name in each.compile(*args, target=target, forms=half_forms).mlir for target in targets] == [True, False]
