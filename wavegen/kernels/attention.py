"""Flash attention."""

import wavegen as wg

B, H, G, M, N, D, E = wg.dims("B H G M N D E")

_BELOW_ALL_SCORES = -1e30  # finite, so that a row with nothing kept gives 0 and not NaN
MILD_SCALES = 1e-20, 1e6


def attention(
    q: wg.Memory[B, H, M, D], k: wg.Memory[B, G, N, D], v: wg.Memory[B, G, N, E],
    out: wg.Memory[B, H, M, E], lse: wg.Memory[B, H, M],
    scale: float, softcap: float, left: int, right: int,
    *, mild_scale: bool, capped: bool, limit_left: bool, limit_right: bool,
) -> None:  # fmt: skip
    """Row i keeps the keys from `left` before its diagonal to `right` after it, on the sides that are limited."""
    queries = wg.read(q)
    head = {G: wg.index(H) // (wg.size(H) // wg.size(G))}

    def visible() -> wg.Value | bool:
        ahead = wg.index(N) - (wg.index(M) + wg.size(N) - wg.size(M))
        return (ahead >= -left if limit_left else True) & (ahead <= right if limit_right else True)

    # A positive factor can wait until after the max, where it joins the exponential's own. The clamp changes nothing,
    # but shows the compiler that the factor keeps a masked score at -inf.
    rate = wg.minimum(wg.maximum(softcap if capped else scale, MILD_SCALES[0]), MILD_SCALES[1]) if mild_scale else 1.0

    @wg.iterate(N, init=(_BELOW_ALL_SCORES, 0.0, 0.0), where=visible)
    def state(peak: wg.Value, total: wg.Value, acc: wg.Value) -> tuple[wg.Value, ...]:
        s = wg.mma(queries, wg.read(k, at=head))
        s = wg.tanh(s * (scale / softcap)) if capped else s
        s = s if mild_scale else s * (softcap if capped else scale)
        new_peak = wg.max(s, peak, dim=N)
        p, alpha = wg.exp((s - new_peak) * rate), wg.exp((peak - new_peak) * rate)
        return new_peak, wg.sum(p, total * alpha, dim=N), wg.mma(p.to(v.dtype), wg.read(v, at=head), acc * alpha)

    peak, total, acc = state
    wg.write(acc * wg.where(total == 0, 0.0, 1 / total), out)
    if lse is not None:
        wg.write(peak * rate + wg.log(total), lse)
