"""Attention's formula in three more spellings than the examples' `wg.softmax`. None should be slower."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

import wavegen as wg
from examples.formulas.attention import B, D, E, G, H, Keys, N, Output, Queries, Values, causally, scores

from . import attention
from .case import Setup

Spelling = Callable[[wg.Value, wg.Value], wg.Value]


def by_hand(s: wg.Value, values: wg.Value) -> wg.Value:
    weights = wg.exp(s - wg.max(s, dim=N))
    return wg.mma((weights / wg.sum(weights, dim=N)).to(values.dtype), values, dim=N)


def divided_last(s: wg.Value, values: wg.Value) -> wg.Value:
    """In base two, as a kernel's author would write it."""
    s = s * math.log2(math.e)
    weights = wg.exp2(s - wg.max(s, dim=N))
    return wg.mma(weights.to(values.dtype), values, dim=N) * (1 / wg.sum(weights, dim=N))


def by_logsumexp(s: wg.Value, values: wg.Value) -> wg.Value:
    return wg.mma(wg.exp(s - wg.logsumexp(s, dim=N)).to(values.dtype), values, dim=N)


@wg.function
def spelled(q: Queries, k: Keys, v: Values, scale: float, *, causal: bool, spelling: Spelling) -> Output:
    s = scores(q, k, scale)
    return spelling(causally(s) if causal else s, wg.read(v)).to(v.dtype)


@wg.function
def spelled_grouped(
    q: Queries, k: wg.Memory[B, G, N, D], v: wg.Memory[B, G, N, E], scale: float, *, causal: bool, spelling: Spelling
) -> Output:
    at = {G: wg.index(H) // (wg.size(H) // wg.size(G))}
    s = wg.mma(wg.read(q), wg.read(k, at=at), dim=D) * scale
    return spelling(causally(s) if causal else s, wg.read(v, at=at)).to(v.dtype)


def _variant(spelling: Spelling, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = True) -> Setup:
    function = spelled if q.shape == k.shape else spelled_grouped
    return replace(attention.softmax(q, k, v, causal), function=partial(function, spelling=spelling))


SPELLINGS = {"by hand": by_hand, "divided last": divided_last, "by logsumexp": by_logsumexp}
FORMULAS = [
    formula
    for name, variant in ((name, partial(_variant, spelling)) for name, spelling in SPELLINGS.items())
    for formula in (
        *attention.plain_and_causal(f"{name}, dim 128, length 4096", variant),
        attention.formula(f"{name}, 32 heads over 8, causal", variant, attention.GROUPED_SHAPE, 0.5, attention.SHARING),
    )
]
