"""Loops of many shapes, each of which should overlap its MMAs with other work."""

import wavegen as wg

M, N, D, R, E, J, K = wg.dims("M N D R E J K")
TILES = {"grid": {M: 128}, "loop": {N: 64}}


@wg.kernel(**TILES)
def chained_scores(
    q: wg.Memory[M, D],
    k: wg.Memory[N, D],
    v: wg.Memory[N, E],
    out: wg.Memory[M, E],
    q2: wg.Memory[M, R],
    k2: wg.Memory[N, R],
):
    first, second = wg.read(q), wg.read(q2)

    @wg.iterate(N, init=0.0)
    def total(acc):
        s = wg.mma(first, wg.read(k), wg.mma(second, wg.read(k2)))
        return wg.mma(wg.maximum(s, 0).to(v.dtype), wg.read(v), acc)

    wg.write(total, out)


@wg.kernel(**TILES)
def keeps_scores(
    q: wg.Memory[M, D],
    k: wg.Memory[N, D],
    v: wg.Memory[N, E],
    out: wg.Memory[M, E],
    scores: wg.Memory[M, N],
    *,
    adds: bool = False,
):
    queries = wg.read(q)

    @wg.iterate(N, init=0.0)
    def total(acc):
        s = wg.mma(queries, wg.read(k))
        (wg.atomic_add if adds else wg.write)(s, scores)
        return wg.mma(s.to(v.dtype), wg.read(v), acc)

    wg.write(total, out)


@wg.kernel(**TILES)
def nearest(q: wg.Memory[M, D], k: wg.Memory[N, D], out: wg.Memory[M]):
    queries = wg.read(q)

    @wg.iterate(N, init=(float("inf"), 0))
    def best(least, place):
        s = wg.mma(queries, wg.read(k))
        new = wg.min(s, dim=N)
        first = wg.min(wg.where(s == new, wg.index(N), 1 << 30), dim=N)
        return wg.minimum(least, new), wg.where(new < least, first, place)

    wg.write(best[1], out)


@wg.kernel(grid={M: 128, E: 64}, loop={N: 64})
def stepwise(a: wg.Memory[M, N], v: wg.Memory[N, E], scales: wg.Memory[M], out: wg.Memory[M, E], *, step):
    @wg.iterate(N, init=0.0)
    def total(acc):
        return step(wg.read(a), wg.read(v), wg.read(scales), acc)

    wg.write(total, out)


# Each step, with what the loop makes of `a @ v` if the scales are all 2.
STEPS = {
    "scaled result": (lambda a, v, scale, acc: acc + wg.mma(a, v) * scale, 2),
    "scaled operand": (lambda a, v, scale, acc: wg.mma((a * scale).to(v.dtype), v, acc), 2),
    "both": (lambda a, v, scale, acc: acc + wg.mma((a * scale).to(v.dtype), v) * scale, 4),
    "two operands": (
        lambda a, v, scale, acc: wg.mma((a * scale).to(v.dtype), v, wg.mma((a * 3).to(v.dtype), v, acc)),
        5,
    ),
    "a chain": (lambda a, v, scale, acc: wg.mma(a, v, wg.mma(a, v, acc)), 2),
}


@wg.kernel(**TILES)
def two_products(
    q: wg.Memory[M, D], k: wg.Memory[N, D], v: wg.Memory[N, E], out: wg.Memory[M, E], *, sums: bool = False
):
    queries, precision = wg.read(q), {"precision": "tf32"} if q.dtype == wg.f32 else {}

    @wg.iterate(N, init=(0, 0) if q.dtype == wg.i8 else (0.0, 0.0))
    def state(acc, total):
        p = wg.mma(queries, wg.read(k), **precision).to(v.dtype)
        return wg.mma(p, wg.read(v), acc, **precision), wg.sum(p.to(total.dtype), total, dim=N)

    wg.write(state[0] + state[1] if sums else state[0], out)


@wg.kernel(grid={M: 128}, loop={N: 256})
def label_margin(q: wg.Memory[M, D], k: wg.Memory[N, D], labels: wg.Memory[M], out: wg.Memory[M]):
    queries, label = wg.read(q), wg.read(labels)

    @wg.iterate(N, init=(-1e30, 0.0))
    def state(peak, picked):
        s = wg.mma(queries, wg.read(k))
        return wg.max(s, peak, dim=N), wg.sum(wg.where(wg.index(N) == label, s, 0.0), picked, dim=N)

    wg.write(state[0] - state[1], out)


@wg.kernel(grid={M: 64})
def squares(x: wg.Memory[M, D], w: wg.Memory[N, D], out: wg.Memory[M, N], gram: wg.Memory[M, K]):
    s = wg.mma(wg.read(x), wg.read(w)).to(x.dtype)
    other = wg.rename(wg.read(w), {N: K})
    wg.write(wg.mma(wg.rename(s, {N: J}), wg.rename(wg.mma(wg.read(w), other).to(x.dtype), {N: J})), gram)
    wg.write(s, out)


@wg.kernel(grid={M: 128}, loop={N: 64, K: 64})
def row_peaks(a: wg.Memory[M, K], b: wg.Memory[N, K], out: wg.Memory[M]):
    @wg.iterate(N, init=-1e30)
    def peaks(peak):
        @wg.iterate(K, init=0.0)
        def product(acc):
            return wg.mma(wg.read(a), wg.read(b), acc)

        return wg.max(product, peak, dim=N)

    wg.write(peaks, out)


@wg.kernel(**TILES)
def crowded(
    a: wg.Memory[M, D],
    b: wg.Memory[M, E],
    x: wg.Memory[N, D],
    y: wg.Memory[N, E],
    shifts: wg.Memory[N],
    by_x: wg.Memory[M, D],
    by_y: wg.Memory[M, E],
):
    """With 128 columns of each sum, two results and two operands do not fit beside them."""
    first, second = wg.read(a), wg.read(b)

    @wg.iterate(N, init=(0.0, 0.0))
    def totals(of_x, of_y):
        xs, ys = wg.read(x), wg.read(y)
        s, t = wg.mma(first, xs), wg.mma(second, ys)
        s = s - wg.read(shifts)
        return wg.mma((s + t).to(x.dtype), xs, of_x), wg.mma(s.to(y.dtype), ys, of_y)

    wg.write(totals[0], by_x)
    wg.write(totals[1], by_y)
