"""Flash attention. G counts key heads, and R the query heads that share each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import wavegen as wg

B, G, R, M, N, D, E, MaskHead, BiasHead = wg.dims("B G R M N D E MaskHead BiasHead")

MILD_SCALES = 1e-20, 1e6
LEAST_FINITE = -3.4028234663852886e38
LOG2_E = 1.4426950408889634
# Below this, rounding a row's log-sum-exp to f32 changes its weights by far less than 16 bits do.
_MILD_PEAK = 512.0


@dataclass(frozen=True)
class Scoring:
    capped: bool
    limit_left: bool
    limit_right: bool
    # With no bias and a mild positive scale, the scale can wait until after the max, and join the exponential's own.
    late_scale: bool
    sloped: bool = False  # ALiBi: in the place of a bias, each head's scores fall with the distance from the diagonal
    drops: bool = False


def draw_words(seeds: wg.Memory[B, G], words: wg.Memory[B, G, M], *, side: int) -> None:
    """For dropout, a random odd word for each query, or on the other side for each key."""
    wg.write(wg.random(wg.read(seeds), side, wg.index(M), dtype=wg.i32) | 1, words)


@dataclass(frozen=True)
class Dropout:
    """One head's. A weight stays if the product of its query's word and its key's, wrapped to 32 bits, is large enough.

    An odd factor only permutes the odd words. So the products along any row or column are uniform and independent, and
    each takes one instruction, whichever way round a kernel holds the scores.
    """

    query_words: wg.Memory | None  # None drops nothing
    key_words: wg.Memory | None
    p: Any

    def thinning(self, query_at: Any = None, key_at: Any = None) -> Callable[..., wg.Value]:
        """A function that replaces the dropped elements of a tile, by default with zeros."""
        if self.query_words is None or self.key_words is None:
            return lambda x, dropped=0.0: x
        least = ((self.p - 0.5) * 2.0**32).to(wg.i32)
        stays = wg.read(self.query_words, at=query_at) * wg.read(self.key_words, at=key_at) >= least
        return lambda x, dropped=0.0: wg.where(stays, x, dropped)

    def restored(self, x: Any) -> Any:
        """Scaled up by what is dropped on average."""
        return x if self.query_words is None else x * wg.where(self.p < 1, 1 / (1 - self.p), 0.0)


@dataclass(frozen=True)
class Scores:
    """From `q . k` to the scores, and which of them count. The true score is `rate * biased(...)`."""

    scoring: Scoring
    mask: wg.Memory | None
    bias: wg.Memory | None
    scale: float
    softcap: float
    left: int
    right: int
    slopes: wg.Memory | None = None

    @property
    def factor(self) -> float:
        """From what `capped` gives to the score."""
        return self.softcap if self.scoring.capped else self.scale

    @property
    def rate(self) -> wg.Value | float:
        # The clamp changes nothing, but shows the compiler that a masked score stays -inf.
        return wg.minimum(wg.maximum(self.factor, MILD_SCALES[0]), MILD_SCALES[1]) if self.scoring.late_scale else 1.0

    def capped(self, products: wg.Value) -> wg.Value:
        return wg.tanh(products * (self.scale / self.softcap)) if self.scoring.capped else products

    def biased(self, capped: wg.Value, bias: wg.Value | None) -> wg.Value:
        """Every pass must round a score alike. A bare product might fuse with the subtraction of the peak in one."""
        return capped if self.scoring.late_scale else capped * self.factor + (0.0 if bias is None else bias)

    def statistics(self, peak: wg.Value, total: wg.Value, dtype: object) -> tuple[wg.Value, wg.Value, wg.Value]:
        """A row's log-sum-exp, and the `peak` and `shift` that give its weights as `2^(rate2 * (s - peak) - shift)`.

        Here `rate2` is `rate * LOG2_E`. A mild peak moves into the shift and leaves 0, which needs no subtraction.
        """
        scaled, log_total = peak * self.rate, wg.log(total)
        lse = log_total + scaled
        mild = wg.abs(scaled) < (_MILD_PEAK if self.scoring.late_scale and dtype != wg.f32 else 0.0)
        shift = wg.where(total == 0, float("inf"), wg.where(mild, lse, log_total) * LOG2_E)
        return lse, wg.where(mild | (total == 0), 0.0, peak), shift

    def read_bias(self, member: wg.Value) -> wg.Value | None:
        if self.scoring.sloped:
            return self.slope_bias(_ahead(), {R: member})
        return None if self.bias is None else wg.read(self.bias, at={BiasHead: head_of(BiasHead, member)})

    def slope_bias(self, ahead: wg.Value, at: Any) -> wg.Value | None:
        if self.slopes is None or not self.scoring.sloped:
            return None
        return wg.abs(ahead.to(wg.i32).to(wg.f32)) * -wg.read(self.slopes, at=at)

    def in_window(self, ahead: wg.Value) -> wg.Value | bool:
        """A row keeps the keys from `left` before its diagonal to `right` after it, on the sides that are limited."""
        return (ahead >= -self.left if self.scoring.limit_left else True) & (
            ahead <= self.right if self.scoring.limit_right else True
        )

    def kept(self, member: wg.Value) -> Callable[[], wg.Value | bool]:
        def condition() -> wg.Value | bool:
            kept = self.in_window(_ahead())
            return kept if self.mask is None else kept & wg.read(self.mask, at={MaskHead: head_of(MaskHead, member)})

        return condition


def _ahead() -> wg.Value:
    """How far a key lies past its row's diagonal."""
    return wg.index(N) - (wg.index(M) + wg.size(N) - wg.size(M))


def unchanged(x: wg.Value) -> wg.Value:
    return x


def head_of(heads: object, member: wg.Value | int) -> wg.Value:
    """A mask or a bias has one head, one for each key head, or one for each query head."""
    return (wg.index(G) * wg.size(R) + member) // (wg.size(G) * wg.size(R) // wg.size(heads))


def online_softmax(
    keys: Any,
    scores: Callable[[], wg.Value],
    values: Callable[[], wg.Value],
    kept: Callable[[], wg.Value | bool],
    rate: wg.Value | float,
    thinned: Callable[[wg.Value], wg.Value] = unchanged,
) -> tuple[wg.Value, wg.Value, wg.Value]:
    """Each row's peak score, the sum of its weights `exp(rate * (score - peak))`, and the weighted sum of values."""

    # A finite start, so that a row with nothing kept gives 0 and not NaN.
    @wg.iterate(keys, init=(LEAST_FINITE, 0.0, 0.0), where=kept)
    def state(peak: wg.Value, total: wg.Value, acc: wg.Value) -> tuple[wg.Value, ...]:
        s = scores()
        new_peak = wg.max(s, peak, dim=keys)
        p, alpha, v = wg.exp((s - new_peak) * rate), wg.exp((peak - new_peak) * rate), values()
        return new_peak, wg.sum(p, total * alpha, dim=keys), wg.mma(thinned(p).to(v.dtype), v, acc * alpha)

    return state


def normalised(acc: wg.Value, total: wg.Value) -> wg.Value:
    return acc * wg.where(total == 0, 0.0, 1 / total)


def write_each(values: Sequence[wg.Value], memories: Sequence[wg.Memory | None], at: Any = None) -> None:
    for value, memory in zip(values, memories):
        if memory is not None:
            wg.write(value, memory, at=at)


def attention(
    q: wg.Memory[B, G, R, M, D],
    k: wg.Memory[B, G, N, D],
    v: wg.Memory[B, G, N, E],
    out: wg.Memory[B, G, R, M, E],
    lse: wg.Memory[B, G, R, M],
    peaks: wg.Memory[B, G, R, M],
    shifts: wg.Memory[B, G, R, M],
    mask: wg.Memory[B, MaskHead, M, N],
    bias: wg.Memory[B, BiasHead, M, N],
    scale: float,
    softcap: float,
    left: int,
    right: int,
    slopes: wg.Memory[B, G, R],
    query_words: wg.Memory[B, G, R, M],
    key_words: wg.Memory[B, G, R, N],
    dropout_p: float,
    *,
    scoring: Scoring,
) -> None:
    """`lse` may be None. So may `peaks` and `shifts`, which are for the gradients."""
    scores, queries = Scores(scoring, mask, bias, scale, softcap, left, right, slopes), wg.read(q)
    dropout = Dropout(query_words, key_words, dropout_p)

    def scored() -> wg.Value:
        return scores.biased(scores.capped(wg.mma(queries, wg.read(k))), scores.read_bias(wg.index(R)))

    def thinned(p: wg.Value) -> wg.Value:
        return dropout.thinning()(p)

    peak, total, acc = online_softmax(N, scored, lambda: wg.read(v), scores.kept(wg.index(R)), scores.rate, thinned)
    wg.write(dropout.restored(normalised(acc, total)), out)
    write_each(scores.statistics(peak, total, q.dtype), (lse, peaks, shifts))
