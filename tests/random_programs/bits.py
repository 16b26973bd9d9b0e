"""Bitcasts, packing and the dtypes that are only cast: how they are drawn, and their evaluation."""

import numpy as np
import torch

from . import accesses
from .bounded import E2M1, FLOATS, NUMPY, Bounded, IllConditioned
from .dims import divisor_of, is_divided, undivided
from .values import dims_of, made

_WORDS = {"i8": 8, "u8": 8, "i16": 16, "i32": 32, "u32": 32, "i64": 64}
_ELEMENTS = {"bool": 1, "i4": 4, "u4": 4, "f4e2m1": 4, "i8": 8, "u8": 8, "i16": 16, "u32": 32}
_PAIRS = [(word, element) for word in _WORDS for element in _ELEMENTS if 2 <= _WORDS[word] // _ELEMENTS[element] <= 32]
_TORCH = FLOATS | {"f8e8m0": torch.float8_e8m0fnu}

# The dtype of an operand, and a small whole number or simple fraction made from it. None shows the sign of a zero.
_FORMS = (
    ("f32", "({0} * 0.75).to(wg.f4e2m1)"),
    ("f32", "({0} * 2.5).to(wg.i4)"),
    ("i32", "({0} * 3).to(wg.u4)"),
    ("i8", "wg.bitcast(({0} * 5).to(wg.i4), wg.f4e2m1)"),
    ("f32", "wg.minimum(wg.abs({0}) + 0.25, 9).to(wg.f8e8m0)"),
    ("u8", "wg.bitcast(({0} & 3) + 126, wg.f8e8m0)"),
    ("u8", "wg.bitcast({0} & 0x87 | 0x40, wg.f8e5m2)"),
    ("i16", "wg.bitcast(({0} << 6) & -0x7F40 | 0x4000, wg.bf16)"),
    ("u32", "wg.bitcast(({0} << 21) & 0x80E00000 | 0x40000000, wg.f32)"),
    ("i32", "wg.bitcast({0}, wg.u32) >> 29"),
    ("f32", "wg.bitcast(wg.abs({0}) + 1, wg.u32) % 11"),
    ("i8", "wg.bitcast({0}.to(wg.f16), wg.i16) >> 12"),
)


def _count(word, element):
    return _WORDS[word] // _ELEMENTS[element]


def choices(generator, dims, dtype):
    """The ways to make a value with these dims, and their weights."""
    draft = generator.draft
    if not draft.packs:
        return {}
    found = {lambda *wanted: _reinterpreted(generator, *wanted): 3}
    if dims:
        found[lambda *wanted: _unpacked(generator, *wanted)] = 8
    if generator.budget > 0 and any(map(is_divided, dims)):
        found[lambda *wanted: _packed(generator, *wanted)] = 25
    return found


def _reinterpreted(generator, dims, dtype, depth, exact):
    source, form = generator.draft.pick(*_FORMS)
    return form.format(generator.value(dims, source, depth))


def _unpacked(generator, dims, dtype, depth, exact):
    draft = generator.draft
    dim = draft.pick(*sorted(dims))
    word, element = draft.pick(*_PAIRS, *[pair for pair in _PAIRS if "4" in pair[1]] * 2)
    length = divisor_of(dim) * _count(word, element)
    own = dims - {dim} | {draft.divided(undivided(dim), length)}
    if length <= min(draft.tiles.get(undivided(dim), 32), 32) and draft.chance(0.3):
        words = f"{generator.value(own, word, depth)} * {0x4B9E3779B97F4A7D >> 64 - _WORDS[word]}"
    else:
        words = accesses.read(draft, own, word, range(-(2 ** (_WORDS[word] - 1)), 2 ** (_WORDS[word] - 1) - 1))
    is_clear = not is_divided(dim) and sum(divisor_of(each) == length for each in own) == 1
    elements = f"wg.unpack({words}, wg.{element}{'' if is_clear and draft.chance(0.5) else f', dim={dim}'})"
    if _ELEMENTS[element] > 4:
        return f"{elements} % 5"
    if dtype not in FLOATS or draft.chance(0.4):
        return elements
    zero = draft.pick("8", f"{generator.value(draft.some(dims - {dim}), 'i32', 0)}.to(wg.u4).to(wg.{dtype})")
    return f"{elements}.to(wg.{dtype}) {draft.pick('-', '-', '+')} {zero}"


def _packed(generator, dims, dtype, depth, exact):
    draft = generator.draft
    coarse = draft.pick(*sorted(filter(is_divided, dims)))
    full, length, others = undivided(coarse), divisor_of(coarse), dims - {coarse}
    dim = draft.divided(full, length // 2) if length > 2 and draft.chance(0.2) else full
    pairs = [pair for pair in _PAIRS if _count(*pair) * divisor_of(dim) == length]
    lent = {each for term in draft.terms_on(dim) for each in term if undivided(each) != full}
    if not (pairs and draft.fits({*others, dim}) and lent <= others):
        return None
    generator.budget -= 1
    word, element = draft.pick(*pairs)
    return f"wg.pack({generator.value(others | {dim}, 'i32', depth)}.to(wg.{element}), wg.{word}, dim={dim}) % 11"


def _width(dtype):
    return (_WORDS | _ELEMENTS).get(dtype) or 8 * _TORCH[dtype].itemsize


def _codes(x):
    """Each element's bits, as a uint64."""
    value = x.data.value
    if np.any(x.data.error) or np.isnan(value).any():
        raise IllConditioned
    if x.dtype == "f4e2m1":
        value = np.searchsorted(E2M1, np.abs(value)) + 8 * np.signbit(value)
    elif x.dtype in _TORCH:
        integers = getattr(torch, f"int{_width(x.dtype)}")
        value = torch.tensor(value).float().to(_TORCH[x.dtype]).view(integers).numpy()
    return np.asarray(value).astype(np.uint64) & np.uint64(2 ** _width(x.dtype) - 1)


def _spelled_by(codes, dtype):
    """The elements that the low bits stand for."""
    width = _width(dtype)
    codes = np.asarray(codes & np.uint64(2**width - 1)).astype(np.int64)
    if dtype == "f4e2m1":
        return Bounded(np.where(codes < 8, 1, -1) * E2M1[codes % 8])
    if dtype in _TORCH:
        return Bounded(torch.tensor(codes.astype(f"int{width}")).view(_TORCH[dtype]).double().numpy())
    return Bounded(np.asarray((codes ^ 8) - 8 if dtype == "i4" else codes).astype(NUMPY[dtype]))


class EagerBits:
    """The part of the stand-in for `wg` that looks at bits."""

    def bitcast(self, x, dtype):
        return made(_spelled_by(_codes(x), dtype), x.dims, dtype, [x])

    def unpack(self, x, dtype, dim=None):
        count = _count(x.dtype, dtype)
        (dim,) = [dim] if dim else self.dims(" ".join(undivided(each) for each in x.dims if divisor_of(each) == count))
        dims = dims_of([x], dim)
        words, places = self._spread(x, dims).value.astype(np.uint64), self.index(dim).on(dims).value % count
        return made(_spelled_by(words >> (places * _width(dtype)).astype(np.uint64), dtype), dims, dtype, [x])

    def pack(self, x, dtype, *, dim):
        count, (full,) = _count(dtype, x.dtype), self.dims(undivided(dim))
        codes = self._masked(made(Bounded(_codes(x)), x.dims, "i64", [x]), self._terms_along(dim), 0)
        codes = self._covering(codes, dim, full / (divisor_of(dim) * count), 0)
        words = (codes.data.value << np.arange(count) * _width(x.dtype)).sum(-1)
        return made(Bounded(words), codes.dims[:-1], dtype, [codes])
