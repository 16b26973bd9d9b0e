"""The ops that are compositions of others: how they are drawn, along whole dims, and what they give."""

import math

from . import values
from .bounded import FLOATS
from .dims import undivided


def choices(generator, dims, dtype, exact):
    """The ways to make a value with these dims, and their weights."""
    found = {lambda *wanted: f"wg.detach({generator.value(*wanted)})": 1}
    if generator.budget > 0 and dtype in FLOATS and not exact:
        found[lambda *wanted: _summary(generator, *wanted)] = 3
        found[lambda *wanted: _softmax(generator, *wanted)] = 3 * any(undivided(dim) in "DEF" for dim in dims)
    return found


def _operand(generator, dims, dtype, depth):
    generator.budget -= 1
    return generator.value(dims, generator.draft.pick(dtype, dtype, "i32"), depth)


def _summary(generator, dims, dtype, depth, _):
    if dim := generator.whole_dim(dims, dims):
        name = generator.draft.pick("logsumexp", "mean")
        return f"wg.{name}({_operand(generator, dims | {dim}, dtype, depth)}, dim={dim})"
    return None


def _softmax(generator, dims, dtype, depth, _):
    draft = generator.draft
    dim = draft.pick(*sorted(dim for dim in dims if undivided(dim) in "DEF"))
    if all(term <= dims for term in draft.terms_on(dim)):
        return f"wg.softmax({_operand(generator, dims, dtype, depth)}, dim={dim})"
    return None


class EagerComposed:
    """A part of the stand-in for `wg`."""

    def detach(self, x):
        return x

    def mean(self, x, *, dim):
        return self.sum(x.to("f32"), dim=dim) / self.sum(self.full([dim], 1.0), dim=dim)

    def softmax(self, x, *, dim):
        weights = values.function("exp", x.to("f32") - self.max(x.to("f32"), dim=dim))
        return weights / self.sum(weights, dim=dim)

    def logsumexp(self, x, *, dim):
        peak = self.max(x.to("f32"), dim=dim)
        finite = values.function("log", self.sum(values.function("exp", x.to("f32") - peak), dim=dim)) + peak
        return self.where(abs(peak) == math.inf, peak, finite)
