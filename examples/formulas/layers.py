"""Linear layers, with what follows them."""

import wavegen as wg

M, K, V, F = wg.dims("M K V F")

IGNORED = -100


@wg.function
def linear_cross_entropy(x: wg.Memory[M, K], weight: wg.Memory[V, K], labels: wg.Memory[M]) -> wg.Memory[()]:
    """The mean loss of the rows that have a label. The logits are never held all at once."""
    logits, label = wg.mma(wg.read(x), wg.read(weight)), wg.read(labels)
    losses = wg.logsumexp(logits, dim=V) - wg.take(logits, at={V: label})
    return wg.sum(wg.where(label != IGNORED, losses, 0.0), dim=M) / wg.sum(label != IGNORED, dim=M)


@wg.function
def swiglu_mlp(
    x: wg.Memory[M, K], gate: wg.Memory[F, K], up: wg.Memory[F, K], down: wg.Memory[K, F]
) -> wg.Memory[M, K]:
    gates = wg.mma(wg.read(x), wg.read(gate))
    hidden = gates * wg.sigmoid(gates) * wg.mma(wg.read(x), wg.read(up))
    return wg.mma(hidden.to(x.dtype), wg.read(down)).to(x.dtype)


@wg.function
def nearest_centroid(x: wg.Memory[M, K], centroids: wg.Memory[V, K]) -> wg.Memory[M]:
    """A point's own length is the same for all centroids, and is left out."""
    wide = wg.read(centroids).to(wg.f32)
    return wg.argmin(wg.sum(wide * wide, dim=K) - 2 * wg.mma(wg.read(x), wg.read(centroids)), dim=V)
