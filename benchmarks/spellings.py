"""The kernel of `examples/attention.py`, and the same as other authors would write it. None should be much slower."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

import wavegen as wg
from examples.attention import B, D, E, H, M, N, attention

from .attention import against_sdpa
from .case import Contest

_DIM, _LENGTH = 128, 8192
_State = tuple[wg.Value, wg.Value, wg.Value]
_kernel = wg.kernel(grid={B: 1, H: 1, M: 128}, loop={N: 128})


@_kernel
def textbook(
    q: wg.Memory[B, H, M, D],
    k: wg.Memory[B, H, N, D],
    v: wg.Memory[B, H, N, E],
    out: wg.Memory[B, H, M, E],
    scale: float,
    *,
    causal: bool,
) -> None:
    """The peak starts at -inf, and no reduction or MMA takes an accumulator."""
    queries = wg.read(q)

    @wg.iterate(N, init=(-math.inf, 0.0, 0.0), where=(lambda: wg.index(N) <= wg.index(M)) if causal else None)
    def state(peak: wg.Value, total: wg.Value, acc: wg.Value) -> _State:
        s = wg.mma(queries, wg.read(k)) * scale
        new_peak = wg.maximum(peak, wg.max(s, dim=N))
        p = wg.exp(s - new_peak)
        alpha = wg.exp(peak - new_peak)
        return new_peak, total * alpha + wg.sum(p, dim=N), acc * alpha + wg.mma(p.to(v.dtype), wg.read(v))

    _, total, acc = state
    wg.write(acc / total, out)


@_kernel
def swapped(
    q: wg.Memory[B, H, M, D],
    k: wg.Memory[B, H, N, D],
    v: wg.Memory[B, H, N, E],
    out: wg.Memory[B, H, M, E],
    scale: float,
    *,
    causal: bool,
) -> None:
    """Reads, operands and carried values come in the opposite order, and q is read inside the loop."""

    @wg.iterate(N, init=(0.0, 0.0, -1e30), where=(lambda: wg.index(M) >= wg.index(N)) if causal else None)
    def state(acc: wg.Value, total: wg.Value, peak: wg.Value) -> _State:
        values, keys, queries = wg.read(v), wg.read(k), wg.read(q)
        s = scale * wg.mma(keys, queries)
        new_peak = wg.maximum(wg.max(s, dim=N), peak)
        alpha = wg.exp(peak - new_peak)
        rescaled = alpha * acc
        p = wg.exp(s - new_peak)
        return wg.mma(values, p.to(v.dtype), rescaled), wg.sum(p, dim=N) + alpha * total, new_peak

    acc, total, _ = state
    wg.write((1 / total) * acc, out)


@_kernel
def base_two(
    q: wg.Memory[B, H, M, D],
    k: wg.Memory[B, H, N, D],
    v: wg.Memory[B, H, N, E],
    out: wg.Memory[B, H, M, E],
    scale: float,
    *,
    causal: bool,
) -> None:
    """The author has turned exp into exp2 by hand."""
    queries, rate = wg.read(q), scale * math.log2(math.e)

    @wg.iterate(N, init=(-math.inf, 0.0, 0.0), where=(lambda: wg.index(N) < wg.index(M) + 1) if causal else None)
    def state(peak: wg.Value, total: wg.Value, acc: wg.Value) -> _State:
        s = wg.mma(queries, wg.read(k)) * rate
        new_peak = wg.max(s, peak, dim=N)
        p, alpha = wg.exp2(s - new_peak), wg.exp2(peak - new_peak)
        acc = wg.mma(p.to(v.dtype), wg.read(v)) + acc * alpha
        return new_peak, wg.sum(p, total * alpha, dim=N), acc

    _, total, acc = state
    wg.write(acc / total, out)


@_kernel
def scaled_late(
    q: wg.Memory[B, H, M, D],
    k: wg.Memory[B, H, N, D],
    v: wg.Memory[B, H, N, E],
    out: wg.Memory[B, H, M, E],
    scale: float,
    *,
    causal: bool,
) -> None:
    """The peak is that of the bare products, and the author has spelled each exponent as an FMA."""
    queries, c = wg.read(q), scale * math.log2(math.e)

    @wg.iterate(N, init=(-1e30, 0.0, 0.0), where=(lambda: wg.index(N) <= wg.index(M)) if causal else None)
    def state(peak: wg.Value, total: wg.Value, acc: wg.Value) -> _State:
        s = wg.mma(queries, wg.read(k))
        new_peak = wg.max(s, peak, dim=N)
        p, alpha = wg.exp2(s * c - new_peak * c), wg.exp2(peak * c - new_peak * c)
        return new_peak, wg.sum(p, total * alpha, dim=N), wg.mma(p.to(v.dtype), wg.read(v), acc * alpha)

    _, total, acc = state
    wg.write(acc / total, out)


@_kernel
def guarded(
    q: wg.Memory[B, H, M, D],
    k: wg.Memory[B, H, N, D],
    v: wg.Memory[B, H, N, E],
    out: wg.Memory[B, H, M, E],
    scale: float,
    *,
    causal: bool,
) -> None:
    """The peak starts at -inf, and a row that has seen no key yet takes 0 off in its place."""
    queries = wg.read(q)

    @wg.iterate(N, init=(-math.inf, 0.0, 0.0), where=(lambda: wg.index(N) <= wg.index(M)) if causal else None)
    def state(peak: wg.Value, total: wg.Value, acc: wg.Value) -> _State:
        s = wg.mma(queries, wg.read(k)) * scale
        new_peak = wg.max(s, peak, dim=N)
        safe = wg.where(new_peak == -math.inf, 0.0, new_peak)
        p, alpha = wg.exp(s - safe), wg.exp(peak - safe)
        return new_peak, wg.sum(p, total * alpha, dim=N), wg.mma(p.to(v.dtype), wg.read(v), acc * alpha)

    _, total, acc = state
    wg.write(acc / total, out)


SPELLINGS = {
    "as in examples": attention,
    "textbook": textbook,
    "swapped": swapped,
    "base two": base_two,
    "scaled late": scaled_late,
    "guarded": guarded,
}


def _contest(name: str, kernel: Callable[..., None], causal: bool) -> Contest:
    def ours(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(q)
        kernel(q, k, v, out, _DIM**-0.5, causal=causal)
        return out

    library = against_sdpa(_DIM, _LENGTH, causal)
    return replace(library, name=f"{name}, {library.name}", ours=ours, counts_memory=False)


CASES = [_contest(name, kernel, causal) for causal in (False, True) for name, kernel in SPELLINGS.items()]
