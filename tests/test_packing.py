"""Values of four bits, and several elements in one integer."""

import math

import pytest
import torch
from support import assert_equal, blank, guarded, meta, refused

import wavegen as wg
from wavegen.ir.folding import as_dtype

R, M, K = wg.dims("R M K")
NIBBLES = (wg.u4, wg.i4, wg.f4e2m1)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
HALVES = (torch.bfloat16, torch.float16)


def any_words(*shape, dtype):
    return guarded(torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype))


def elements_of(words, dtype):
    """By way of the bytes in memory, which hold the lowest bits first."""
    octets = words.contiguous().view(torch.uint8)
    if dtype == wg.bool:
        return (octets[..., None] >> torch.arange(8) & 1).flatten(-2).bool()
    if dtype not in NIBBLES:
        return octets.view(getattr(torch, dtype.torch_name))
    codes = torch.stack([octets % 16, octets // 16], -1).flatten(-2).long()
    return {wg.u4: codes, wg.i4: (codes + 8) % 16 - 8, wg.f4e2m1: E2M1[codes]}[dtype]


def assert_same_signs(actual, expected):
    assert_equal(actual, expected)
    assert torch.equal(actual.float().signbit(), expected.float().signbit())


def unpacking(count, dtypes, **tiles):
    @wg.kernel(**tiles)
    def unpack(words: wg.Memory[M, K / count], out: wg.Memory[R, M, K]):
        for row, dtype in enumerate(dtypes):
            wg.write(wg.unpack(wg.read(words), dtype).to(out.dtype), out, at={R: row})

    return unpack


@pytest.mark.thinned
@pytest.mark.parametrize("result", [*HALVES, torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("word", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_unpacking_nibbles(machine, word, result):
    count = 2 * word.itemsize
    words, out = any_words(5, 320 // count, dtype=word), blank(3, 5, 320, dtype=result)
    machine.run(unpacking(count, NIBBLES, grid={M: 4, K: 256}), words, out)
    assert_same_signs(out, torch.stack([elements_of(words, dtype).to(result) for dtype in NIBBLES]))


@pytest.mark.thinned
@pytest.mark.parametrize("tile", [2, 32, 64], ids=["less than a word", "one a thread", "two a thread"])
@pytest.mark.parametrize("word", [torch.int8, torch.uint32], ids=str)
def test_a_thread_may_hold_part_of_a_word(machine, word, tile):
    count = 2 * word.itemsize
    words, out = any_words(1, -(-75 // count), dtype=word), blank(3, 1, 75, dtype=torch.bfloat16)
    machine.run(unpacking(count, NIBBLES, grid={M: 1, K: tile}).configure(waves=1), words, out)
    assert_same_signs(out, torch.stack([elements_of(words, dtype)[:, :75].float() for dtype in NIBBLES]))


@pytest.mark.thinned
@pytest.mark.parametrize(
    "element, word",
    [
        (wg.u4, torch.int32),
        (wg.i4, torch.uint8),
        (wg.f4e2m1, torch.int16),
        (wg.bool, torch.uint32),
        (wg.i8, torch.int64),
        (wg.f8e4m3, torch.int32),
        (wg.bf16, torch.int32),
        (wg.f32, torch.int64),
    ],
    ids=str,
)
def test_packing_undoes_unpacking_and_pads_with_zeros(machine, element, word):
    count = 8 * word.itemsize // element.bits

    @wg.kernel(grid={M: 4, K: 64})
    def repack(words: wg.Memory[M, K / count], elements: wg.Memory[M, K], again: wg.Memory[M, K / count]):
        unpacked = wg.unpack(wg.read(words), element)
        wg.write(unpacked.to(wg.f32), elements)
        wg.write(wg.pack(unpacked, word, dim=K), again)

    words = any_words(5, 160 // count, dtype=word)
    machine.run(repack, words, elements := blank(5, 159), again := blank(*words.shape, dtype=word))
    assert_equal(elements, elements_of(words, element)[:, :159].float())
    expected = elements_of(words, wg.bool)
    expected[:, -element.bits :] = False
    assert_equal(elements_of(again, wg.bool), expected)


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_zero_points_come_off_exactly(machine, dtype):
    """With a number that is not whole, or too large, a carrier would lose digits."""

    def forms(q, signed, z, byte):
        fused = [q - z, q + z, signed - z, q - (z + 1), q - 8 - z, z - q, q - 8, signed + 100 + 100 + 100]
        return [*fused, q - 0.5, q - 129, q + 2049, q - byte, byte - z]

    @wg.kernel(grid={M: 16, K: 64})
    def kernel(words: wg.Memory[M, K / 8], zeros: wg.Memory[M / 2], octets: wg.Memory[M], out: wg.Memory[R, M, K]):
        parts = *(wg.unpack(wg.read(words), each) for each in (wg.u4, wg.i4)), wg.unpack(wg.read(zeros), wg.u4)
        for row, result in enumerate(forms(*(part.to(dtype) for part in (*parts, wg.read(octets))))):
            wg.write(result, out, at={R: row})

    words, zeros = any_words(32, 8, dtype=torch.int32), any_words(16, dtype=torch.uint8)
    octets = torch.arange(255, 0, -8, dtype=torch.uint8)
    machine.run(kernel, words, zeros, octets, out := blank(13, 32, 64, dtype=dtype))
    parts = elements_of(words, wg.u4), elements_of(words, wg.i4), elements_of(zeros, wg.u4)[:, None], octets[:, None]
    parts = [part.to(dtype) for part in torch.broadcast_tensors(*parts)]
    expected = forms(*parts)
    expected[10] = (parts[0].float() + 2049).to(dtype)  # torch's CPU rounds the number first
    assert_same_signs(out, torch.stack(expected))


def test_a_condition_packs_zeros(hardware):
    @wg.kernel(grid={M: 4}, loop={K: 16})
    def pack_lower(x: wg.Memory[M, K], out: wg.Memory[M, K / 2]):
        @wg.iterate(K, where=lambda: wg.index(K) % 4 != 1)
        def _():
            wg.write(wg.pack(wg.read(x).to(wg.u4), wg.u8, dim=K), out)

    x = torch.randint(16, (3, 40))
    hardware.run(pack_lower, x, out := blank(3, 20, dtype=torch.uint8))
    assert_equal(elements_of(out, wg.u4), x * (torch.arange(40) % 4 != 1))


def test_either_of_two_dims_is_unpacked(hardware):
    @wg.kernel(grid={M: 16, K: 16})
    def both(words: wg.Memory[M / 2, K / 2], down: wg.Memory[M, K / 2], across: wg.Memory[M / 2, K]):
        wg.write(wg.unpack(wg.read(words), wg.u4, dim=M).to(wg.i32), down)
        wg.write(wg.unpack(wg.read(words), wg.u4, dim=K).to(wg.i32), across)

    words = any_words(10, 12, dtype=torch.uint8)
    hardware.run(both, words, down := blank(20, 12), across := blank(10, 24))
    assert_equal(down, elements_of(words.T, wg.u4).T)
    assert_equal(across, elements_of(words, wg.u4))


def nearest_e2m1(x):
    """Each step is a power of two, and `round` takes a tie to the even multiple."""
    magnitude = x.abs().clamp(max=6)
    step = torch.where(magnitude < 2, 0.5, torch.where(magnitude < 4, 1.0, 2.0))
    return torch.where(x.isnan(), 6, ((magnitude / step).round() * step).copysign(x))


def hard_to_round():
    x = torch.cat([torch.arange(0, 20, 0.25), torch.tensor([1e-40, 1e30, math.inf, math.nan])])
    x = torch.cat([x, x.nextafter(x + 1), x.nextafter(x - 1)])
    return torch.cat([x, -x])


def test_casts_to_nibbles(machine):
    @wg.kernel(grid={K: 256})
    def casts(floats: wg.Memory[K], integers: wg.Memory[K], out: wg.Memory[R, K]):
        x, n = wg.read(floats), wg.read(integers)
        results = [value.to(dtype) for value in (x, n) for dtype in NIBBLES]
        results += [wg.bitcast(n.to(wg.i4), wg.f4e2m1), wg.bitcast(x.to(wg.f4e2m1), wg.u4), n.to(wg.u4).to(wg.i4)]
        assert [result.dtype for result in results[:3]] == list(NIBBLES)
        for row, result in enumerate(results):
            wg.write(result.to(wg.f32), out, at={R: row})

    x = hard_to_round()
    n, whole = torch.arange(len(x)) - 40, x.nan_to_num().trunc() + 0
    machine.run(casts, x, n, out := blank(9, len(x)))
    codes = (nearest_e2m1(x).view(torch.int32)[:, None] == E2M1.view(torch.int32)).int().argmax(1)
    expected = [whole.clamp(0, 15), whole.clamp(-8, 7), nearest_e2m1(x), n % 16, (n + 8) % 16 - 8]
    expected += [nearest_e2m1(n.float()), E2M1[n % 16], codes, (n + 8) % 16 - 8]
    assert_same_signs(out, torch.stack([each.float() for each in expected]))


def test_constants_round_as_values_do():
    x = hard_to_round()
    assert_same_signs(torch.tensor([as_dtype(number, wg.f4e2m1) for number in x.tolist()]), nearest_e2m1(x))


@wg.kernel(grid={M: 16, K: 64})
def misuse(words: wg.Memory[M, K / 8], squares: wg.Memory[M / 8, K / 8], out: wg.Memory[M, K], *, body):
    body(wg.read(words), wg.read(squares), out)


def nibbles(words):
    return wg.unpack(words, wg.u4)


@pytest.mark.parametrize(
    "message, body",
    [
        ("u4 has four bits, and can only be cast or packed", lambda x, _, out: wg.write(nibbles(x), out)),
        ("u4 has four bits", lambda x, _, out: wg.atomic_add(nibbles(x), out)),
        ("u4 has four bits", lambda x, *_: nibbles(x) - 8),
        ("u4 has four bits", lambda x, *_: wg.sum(nibbles(x), dim=K)),
        ("u4 has four bits", lambda x, *_: wg.mma(nibbles(x), nibbles(x), dim=K)),
        ("i4 has four bits", lambda x, *_: x < x.to(wg.i4)),
        ("f4e2m1 has four bits", lambda x, *_: wg.where(x > 0, x.to(wg.f4e2m1), 0.0)),
        ("only .to.. and wg.unpack give u4", lambda *_: wg.full([K], 1, wg.u4)),
        ("a tensor holds it packed", lambda *_: wg.Memory[K, wg.f4e2m1]),
        (r"holds 4 of u8, so they must lie along a dim like K/4, .* \[K/8, M\]", lambda x, *_: wg.unpack(x, wg.u8)),
        ("holds 2 of u4, so they must lie along K/2", lambda x, *_: wg.unpack(x.to(wg.u8), wg.u4, dim=K)),
        ("must lie along M/8", lambda x, *_: wg.unpack(x, wg.u4, dim=M)),
        (r"fits each of \[K, M\]; name the one", lambda _, x, out: wg.unpack(x, wg.u4)),
        ("needs integers .* not f32", lambda x, *_: wg.unpack(x.to(wg.f32), wg.u4)),
        ("i32 is no wider than f32", lambda x, *_: wg.unpack(x, wg.f32)),
        ("needs integers .* not bf16", lambda x, *_: wg.pack(nibbles(x), wg.bf16, dim=K)),
        ("u8 is no wider than i32", lambda x, *_: wg.pack(x, wg.u8, dim=K)),
        ("which is K, not K/8", lambda x, *_: wg.pack(nibbles(x), wg.i32, dim=K / 8)),
        ("u4 has 4 bits and u8 has 8", lambda x, *_: wg.bitcast(nibbles(x), wg.u8)),
    ],
)
def test_misuse_is_refused_at_the_users_line(message, body):
    with refused(message, line="lambda"):
        misuse.compile(meta(16, 8, dtype=torch.int32), meta(2, 8, dtype=torch.int32), meta(16, 64), body=body)
