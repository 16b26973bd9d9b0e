"""A stand-in for `wg` that runs a function's source one op at a time in torch, as the manual says."""

import math
from functools import partial
from importlib import import_module

import torch

from .named import DTYPES, SHAKES, Dim, Group, Named, Unfit, aligned, finest, product, promoted

_FUNCTIONS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos")
philox = import_module(f"{__package__.removesuffix('formulas')}programs.philox")  # with or without `tests.` before it
_INTEGERS = torch.iinfo(torch.int64)


class Eager:
    def __init__(self, run):
        self.run = run
        vars(self).update({name: name for name in DTYPES})
        vars(self).update({name: partial(self._function, getattr(torch, name)) for name in _FUNCTIONS})

    def _function(self, function, x):
        dtype = promoted(x, 1.0)
        result = function(x.data.double())
        if self.run.shake and function in (torch.sigmoid, torch.tanh, torch.expm1):  # their slopes come from results
            result = result + (x.data - x.data.detach()).nan_to_num() * SHAKES[dtype] * self.run.noise(result)
        # exp is the less accurate the larger its argument.
        spread = result.detach().abs() * (1 + x.data.detach().abs() / 4 * (function is torch.exp and dtype == "f32"))
        return Named(self.run, self.run.rounded(result, dtype, spread * (x.data != 0)), x.dims, dtype)

    def index(self, dim):
        return Named(self.run, torch.arange(self.run.size(dim)), (dim,), "i64")

    def size(self, dim):
        return Named(self.run, torch.tensor(self.run.size(dim)), (), "i64")

    def full(self, dims, x):
        _, dims, (data,) = aligned(x, dims=dims)
        return Named(self.run, data, dims, x.dtype)

    def random(self, seed, *counters):
        _, dims, numbers = aligned(*counters)
        return Named(self.run, torch.as_tensor(philox.random(seed, *(x.numpy() for x in numbers))), dims, "f32")

    def detach(self, x):
        return Named(self.run, x.data.detach(), x.dims, x.dtype)

    def abs(self, x):
        self.run.kinks.append(x.data.sign())
        return Named(self.run, x.data.abs(), x.dims, x.dtype)

    def floor(self, x):
        self.run.choices.append(x.data.floor().nan_to_num())
        return Named(self.run, x.data.floor(), x.dims, x.dtype)

    def _extreme(self, function, a, b):
        _, dims, numbers = aligned(a, b, dtype=(dtype := promoted(a, b)))
        self.run.kinks += [numbers[0] < numbers[1], numbers[0] > numbers[1]]
        return Named(self.run, function(*numbers), dims, dtype)

    def maximum(self, a, b):
        return self._extreme(torch.maximum, a, b)

    def minimum(self, a, b):
        return self._extreme(torch.minimum, a, b)

    def where(self, condition, a, b):
        _, dims, (chosen, *arms) = aligned(condition, a, b, dtype=(dtype := promoted(a, b)))
        return Named(self.run, torch.where(chosen.bool(), *arms), dims, dtype)

    def read(self, x, at=None):
        at = {dim: (at or {}).get(dim, self.index(dim)) for dim in x.dims}
        if not at:
            return Named(self.run, x.data, (), x.dtype)
        _, dims, positions = aligned(*at.values(), self.size(x.dims[0]), dtype="i64")
        padded = torch.nn.functional.pad(x.data, [0, 1] * len(at))
        places = [torch.where((0 <= p) & (p < size), p, size) for p, size in zip(positions, x.data.shape)]
        return Named(self.run, padded[tuple(places)], dims, x.dtype)

    def take(self, x, at):
        return self.read(x, at)

    def rename(self, x, names):
        if any(dim not in x.dims for dim in names):
            raise Unfit
        return Named(self.run, x.data, tuple(names.get(dim, dim) for dim in x.dims), x.dtype)

    def _rows(self, x, dim, filler):
        """The elements, with what is folded as a last axis of at least one element, and the dims that are left."""
        own = next((each for each in x.dims if each.name == dim.name), None)
        is_group = isinstance(dim, Group)
        along = (own if own and own.divisor < dim.length else Dim(dim.name)) if is_group else dim
        if own and own.divisor < along.divisor:
            raise Unfit
        _, dims, (data,) = aligned(x, dims=[along])
        data, left = data.movedim(dims.index(along), -1), tuple(each for each in dims if each != along)
        length = dim.length // along.divisor if is_group else max(data.shape[-1], 1)
        count = self.run.size(Dim(*dim)) if is_group else 1
        filling = data.new_full([*data.shape[:-1], count * length - data.shape[-1]], filler)
        data = torch.cat([data, filling], -1).unflatten(-1, (count, length))
        return (data, (*left, Dim(*dim))) if is_group else (data.squeeze(-2), left)

    def _added(self, add, terms):
        """Short numbers add up exactly in any order."""
        if not terms.is_floating_point():
            return add(terms)
        spread = add(terms.detach().abs())
        is_exact = (add((terms.detach() * 256 % 1 != 0).double()) == 0) & (spread < 2**15)
        return self.run.rounded(add(terms), "f32", torch.where(is_exact, 0, spread))

    def sum(self, x, init=None, *, dim):
        dtype = "f32" if x.dtype in SHAKES else "i64"
        rows, dims = self._rows(x.to(dtype), dim, 0)
        total = Named(self.run, self._added(lambda terms: terms.sum(-1), rows), dims, dtype)
        return total if init is None else total + init

    def mean(self, x, *, dim):
        return self.sum(x.to("f32"), dim=dim) / self.sum(self.size(Dim(dim.name)) * 0 + 1.0, dim=dim)

    def mma(self, a, b, acc=None, *, dim):
        _, dims, numbers = aligned(a, b)
        terms = product(self.run, *numbers)
        total = self.sum(Named(self.run, terms, dims, "f32" if a.dtype in SHAKES else "i64"), dim=dim)
        return total if acc is None else total + acc

    def _peak(self, sign, x, dim):
        rows, dims = self._rows(x if sign > 0 else -x, dim, -math.inf if x.dtype in SHAKES else -_INTEGERS.max)
        self.run.kinks.append(rows == rows.amax(-1, keepdim=True))
        return Named(self.run, sign * rows.amax(-1), dims, x.dtype)

    def max(self, x, init=None, *, dim):
        return self._peak(1, x, dim) if init is None else self.maximum(self._peak(1, x, dim), init)

    def min(self, x, *, dim):
        return self._peak(-1, x, dim)

    def softmax(self, x, *, dim):
        weights = self.exp(x.to("f32") - self.detach(self._steady_peak(x, dim)))
        return weights / self.sum(weights, dim=dim)

    def logsumexp(self, x, *, dim):
        peak = self._steady_peak(x, dim)
        shift = Named(self.run, peak.data.detach().nan_to_num(math.nan, 0, 0), peak.dims, "f32")
        return self.log(self.sum(self.exp(x.to("f32") - shift), dim=dim)) + shift

    def _steady_peak(self, x, dim):
        """One whose ties do not matter."""
        peak = self.max(x.to("f32"), dim=dim)
        self.run.kinks.pop()
        return peak

    def argmax(self, x, *, dim):
        rows, dims = self._rows(x, dim, -math.inf if x.dtype in SHAKES else _INTEGERS.min)
        self.run.choices.append(rows.argmax(-1) if self.run.sizes[dim.name] else rows.argmax(-1) - 1)
        return Named(self.run, self.run.choices[-1], dims, "i64")

    def argmin(self, x, *, dim):
        return self.argmax(-x, dim=dim)

    def topk(self, x, *, dim, into):
        if not 0 < self.run.size(into) <= self.run.size(dim):
            raise Unfit
        rows, dims = self._rows(x, dim, 0)
        values, places = (each[..., : self.run.size(into)] for each in rows.sort(stable=True, descending=True))
        self.run.choices.append(places)
        return Named(self.run, values, (*dims, into), x.dtype), Named(self.run, places, (*dims, into), "i64")

    def cumsum(self, x, *, dim, reverse=False, decay=None):
        dtype = "f32" if promoted(x, decay) in SHAKES else "i64"
        _, dims, (terms, decays) = aligned(x, 1 if decay is None else decay, dtype=dtype, dims=[dim])
        turned = partial(_turned, _axis(dims, dim), reverse)
        terms, decays = turned(terms), turned(decays)
        if decay is None:
            result = self._added(lambda terms: terms.cumsum(-1), terms)
        else:
            spread = _decayed(self.run, terms.detach().abs(), decays.detach().abs())
            result = self.run.rounded(_decayed(self.run, terms, decays), "f32", spread)
        return Named(self.run, turned(result, back=True), dims, dtype)

    def scan(self, combine, x, *, dim, reverse=False):
        turned = partial(_turned, _axis(x.dims, dim), reverse)
        running = torch.cummax if combine == self.maximum else torch.cummin
        return Named(self.run, turned(running(turned(x.data), -1).values, back=True), x.dims, x.dtype)


def _axis(dims, dim):
    if dim not in finest(dims):
        raise Unfit
    return dims.index(dim)


def _turned(axis, reverse, x, back=False):
    """With the axis last, and in the scan's order; or back again."""
    if back:
        return (x.flip(-1) if reverse else x).movedim(-1, axis)
    return x.movedim(axis, -1).flip(-1) if reverse else x.movedim(axis, -1)


def _decayed(run, terms, decays):
    step = 1
    while step < terms.shape[-1]:
        later = terms[..., step:] + product(run, decays[..., step:], terms[..., :-step])
        terms = torch.cat([terms[..., :step], later], -1)
        decays = torch.cat([decays[..., :step], decays[..., step:] * decays[..., :-step]], -1)
        step *= 2
    return terms
