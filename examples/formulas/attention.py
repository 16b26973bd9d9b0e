"""Attention and its variants. Each differs from the textbook formula by a line or two."""

import math

import wavegen as wg

B, H, G, M, N, D, E, T = wg.dims("B H G M N D E T")

Queries, Keys, Values = wg.Memory[B, H, M, D], wg.Memory[B, H, N, D], wg.Memory[B, H, N, E]
Output = wg.Memory[B, H, M, E]


def scores(q, k, scale):
    return wg.mma(wg.read(q), wg.read(k), dim=D) * scale


def causally(s):
    return wg.where(wg.index(N) <= wg.index(M), s, -math.inf)


def weighted(p, v):
    return wg.mma(p.to(v.dtype), wg.read(v), dim=N).to(v.dtype)


@wg.function
def attention(q: Queries, k: Keys, v: Values, scale: float, *, causal: bool = False) -> Output:
    s = scores(q, k, scale)
    return weighted(wg.softmax(causally(s) if causal else s, dim=N), v)


@wg.function
def grouped(
    q: Queries, k: wg.Memory[B, G, N, D], v: wg.Memory[B, G, N, E], scale: float, *, causal: bool = False
) -> Output:
    """Several query heads share each key head."""
    at = {G: wg.index(H) // (wg.size(H) // wg.size(G))}
    s = wg.mma(wg.read(q), wg.read(k, at=at), dim=D) * scale
    p = wg.softmax(causally(s) if causal else s, dim=N)
    return wg.mma(p.to(v.dtype), wg.read(v, at=at), dim=N).to(v.dtype)


@wg.function
def alibi(q: Queries, k: Keys, v: Values, slopes: wg.Memory[H], scale: float) -> Output:
    s = scores(q, k, scale) + wg.read(slopes) * (wg.index(N) - wg.index(M))
    return weighted(wg.softmax(causally(s), dim=N), v)


@wg.function
def soft_capped(q: Queries, k: Keys, v: Values, scale: float, cap: float) -> Output:
    s = cap * wg.tanh(scores(q, k, scale / cap))
    return weighted(wg.softmax(causally(s), dim=N), v)


@wg.function
def with_sink(q: Queries, k: Keys, v: Values, sinks: wg.Memory[H], scale: float) -> Output:
    """Each head has one more score, which takes weight and has no value."""
    s, sink = causally(scores(q, k, scale)), wg.read(sinks).to(wg.f32)
    peak = wg.max(s, sink, dim=N)
    p = wg.exp(s - peak)
    return weighted(p / (wg.sum(p, dim=N) + wg.exp(sink - peak)), v)


@wg.function
def within_documents(q: Queries, k: Keys, v: Values, ids: wg.Memory[B, M], scale: float) -> Output:
    same = wg.read(ids) == wg.read(ids, at={M: wg.index(N)})
    return weighted(wg.softmax(causally(wg.where(same, scores(q, k, scale), -math.inf)), dim=N), v)


@wg.function
def relative(q: Queries, k: Keys, v: Values, table: wg.Memory[H, T], scale: float) -> Output:
    """A learned bias for each distance. The table's ends serve all that are further."""
    distance = wg.index(N) - wg.index(M) + wg.size(T) // 2
    bias = wg.read(table, at={T: wg.minimum(wg.maximum(distance, 0), wg.size(T) - 1)})
    return weighted(wg.softmax(scores(q, k, scale) + bias, dim=N), v)


@wg.function
def sigmoid(q: Queries, k: Keys, v: Values, scale: float, bias: float, *, causal: bool = False) -> Output:
    s = scores(q, k, scale) + bias
    return weighted(wg.sigmoid(causally(s) if causal else s), v)


@wg.function
def pair_biased(q: Queries, k: Keys, v: Values, bias: wg.Memory[H, M, N], scale: float) -> Output:
    """The whole batch shares one bias, as the rows of a sequence alignment do."""
    return weighted(wg.softmax(scores(q, k, scale) + wg.read(bias), dim=N), v)
