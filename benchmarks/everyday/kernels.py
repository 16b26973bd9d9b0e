"""Kernels as a Triton user would first write them. They measure the compiler, so they are never tuned to it."""

import wavegen as wg

B, C, D, E, G, H, I, J, K, M, N, P, R, T, V, X, Y = wg.dims("B C D E G H I J K M N P R T V X Y")  # noqa: E741
Chunk, Tap, Row = wg.dims("Chunk Tap Row")


@wg.kernel(grid={M: 64, N: 64})
def transpose(x: wg.Memory[M, N], out: wg.Memory[N, M]):
    wg.write(wg.read(x), out)


@wg.kernel(grid={M: 1})
def add_rms_norm_fp8(
    x: wg.Memory[M, N], residual: wg.Memory[M, N], weight: wg.Memory[N],
    new_residual: wg.Memory[M, N], out: wg.Memory[M, N, wg.f8e4m3], scale: wg.Memory[M],
):  # fmt: skip
    h = wg.read(x).to(wg.f32) + wg.read(residual)
    wg.write(h, new_residual)
    y = h * wg.rsqrt(wg.sum(h * h, dim=N) / wg.size(N) + 1e-6) * wg.read(weight)
    s = wg.max(wg.abs(y), 1e-10, dim=N) / 448
    wg.write(y / s, out)
    wg.write(s, scale)


@wg.kernel(grid={T: 1, H: 32})
def rope(
    x: wg.Memory[T, H, D], positions: wg.Memory[T], cos: wg.Memory[P, I], sin: wg.Memory[P, I], out: wg.Memory[T, H, D],
    *, interleaved: bool,
):  # fmt: skip
    i = wg.index(I)
    first, second = ({D: 2 * i}, {D: 2 * i + 1}) if interleaved else ({D: i}, {D: i + wg.size(I)})
    c, s = (wg.read(table, at={P: wg.read(positions)}) for table in (cos, sin))
    a, b = wg.read(x, at=first), wg.read(x, at=second)
    wg.write(a * c - b * s, out, at=first)
    wg.write(b * c + a * s, out, at=second)


@wg.kernel(grid={M: 128, N: 128}, loop={K: 128})
def w4a16(
    x: wg.Memory[M, K], packed: wg.Memory[N, P], scales: wg.Memory[N, G], zeros: wg.Memory[N, G], out: wg.Memory[M, N]
):
    """The checkpoint's own layout: byte p holds weights 2p and 2p + 1."""

    @wg.iterate(K, init=0.0)
    def product(acc):
        k = wg.index(K)
        q = (wg.read(packed, at={P: k // 2}) >> (k % 2 * 4)) & 15
        w = (q.to(x.dtype) - wg.read(zeros, at={G: k // 128})) * wg.read(scales, at={G: k // 128})
        return wg.mma(wg.read(x), w, acc)

    wg.write(product, out)


@wg.kernel(grid={M: 128, N: 128}, loop={G: 1})
def w4a16_repacked(
    x: wg.Memory[M, K],
    packed: wg.Memory[N, G, I],
    scales: wg.Memory[G, N],
    zeros: wg.Memory[G, N],
    out: wg.Memory[M, N],
):
    """Repacked so that nothing is gathered: byte i of a group holds its weights i and i + 64."""

    @wg.iterate(G, init=0.0)
    def product(acc):
        byte, scale, zero = wg.read(packed), wg.read(scales), wg.read(zeros)
        for half, q in enumerate((byte & 15, (byte >> 4) & 15)):
            rows = wg.read(x, at={K: wg.index(G) * 128 + half * 64 + wg.index(I)})
            acc = wg.mma((q.to(x.dtype) - zero) * scale, rows, acc)
        return acc

    wg.write(product, out)


@wg.kernel(grid={M: 128, N: 128}, loop={G: 1})
def block_fp8(
    a: wg.Memory[M, G, K],
    b: wg.Memory[N, G, K],
    a_scales: wg.Memory[M, G],
    b_scales: wg.Memory[P, G],
    out: wg.Memory[M, N],
):
    """The contracted axis is viewed as G groups of K = 128."""

    @wg.iterate(G, init=0.0)
    def product(acc):
        scale = wg.read(a_scales) * wg.read(b_scales, at={P: wg.index(N) // 128})
        return acc + wg.mma(wg.read(a), wg.read(b)) * scale

    wg.write(product, out)


@wg.kernel(grid={P: 1, M: 128, N: 256}, loop={K: 64})
def moe_gemm(
    x: wg.Memory[T, K], weights: wg.Memory[E, N, K], slots: wg.Memory[P, M], experts: wg.Memory[P],
    gates: wg.Memory[Row], out: wg.Memory[Row, N], *, top: int,
):  # fmt: skip
    """Block p gathers the (token, choice) pairs `slots[p]`, all of one expert. Padding is out of range."""
    slot, expert = wg.read(slots), wg.read(experts)

    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(x, at={T: slot // top}), wg.read(weights, at={E: expert}), acc)

    wg.write(product * wg.read(gates, at={Row: slot}), out, at={Row: slot})


@wg.kernel(grid={M: 128, N: 256}, loop={Tap: 1, C: 64})
def conv3x3(x: wg.Memory[B, Y, X, C], weight: wg.Memory[N, Tap, C], out: wg.Memory[M, N]):
    """Implicit GEMM over output pixels. Reads out of range give the zero padding."""
    pixel, height, width = wg.index(M), wg.size(Y), wg.size(X)
    image, row, column = pixel // (height * width), pixel // width % height, pixel % width

    @wg.iterate(Tap, init=0.0)
    def total(outer):
        at = {B: image, Y: row + wg.index(Tap) // 3 - 1, X: column + wg.index(Tap) % 3 - 1}

        @wg.iterate(C, init=outer)
        def product(acc):
            return wg.mma(wg.read(x, at=at), wg.read(weight), acc)

        return product

    wg.write(total, out)


@wg.kernel(grid={M: 128}, loop={V: 256, K: 64})
def linear_cross_entropy(x: wg.Memory[M, K], weight: wg.Memory[V, K], labels: wg.Memory[M], loss: wg.Memory[M]):
    label = wg.read(labels)

    @wg.iterate(V, init=(-1e30, 0.0, 0.0))
    def state(peak, total, picked):
        @wg.iterate(K, init=0.0)
        def s(acc):
            return wg.mma(wg.read(x), wg.read(weight), acc)

        new_peak = wg.max(s, peak, dim=V)
        new_total = wg.sum(wg.exp(s - new_peak), total * wg.exp(peak - new_peak), dim=V)
        return new_peak, new_total, wg.sum(wg.where(wg.index(V) == label, s, 0.0), picked, dim=V)

    peak, total, picked = state
    wg.write(peak + wg.log(total) - picked, loss)


def online_softmax(s, values, peak, total, acc):
    new_peak = wg.max(s, peak, dim=N)
    p, shrink = wg.exp(s - new_peak), wg.exp(peak - new_peak)
    return new_peak, wg.sum(p, total * shrink, dim=N), wg.mma(p.to(values.dtype), values, acc * shrink, dim=N)


@wg.kernel(grid={B: 1, H: 1, M: 128}, loop={N: 128})
def attention(
    q: wg.Memory[B, H, M, D], k: wg.Memory[B, H, N, D], v: wg.Memory[B, H, N, E], out: wg.Memory[B, H, M, E],
    slopes: wg.Memory[H], sinks: wg.Memory[H], scale: float, *, visible,
):  # fmt: skip
    queries = wg.read(q)
    init = (-1e30, 0.0, 0.0) if sinks is None else (wg.read(sinks), 1.0, 0.0)

    @wg.iterate(N, init=init, where=lambda: visible(wg.index(M), wg.index(N)))
    def state(*carried):
        s = wg.mma(queries, wg.read(k)) * scale
        if slopes is not None:
            s += wg.read(slopes) * (wg.index(N) - wg.index(M))
        return online_softmax(s, wg.read(v), *carried)

    wg.write(state[2] / state[1], out)


def causal(m, n):
    return n <= m


@wg.kernel(grid={B: 1, H: 64}, loop={N: 64})
def mla_decode(
    q_latent: wg.Memory[B, H, D], q_rope: wg.Memory[B, H, R], latent: wg.Memory[B, N, D], k_rope: wg.Memory[B, N, R],
    lengths: wg.Memory[B], out: wg.Memory[B, H, D], scale: float,
):  # fmt: skip
    """The 512 latent channels are read once, and serve as keys and as values."""
    q, q_r, length = wg.read(q_latent), wg.read(q_rope), wg.read(lengths)

    @wg.iterate(N, init=(-1e30, 0.0, 0.0), where=lambda: wg.index(N) < length)
    def state(*carried):
        c = wg.read(latent)
        return online_softmax(wg.mma(q, c, wg.mma(q_r, wg.read(k_rope))) * scale, c, *carried)

    wg.write(state[2] / state[1], out)


@wg.kernel(grid={B: 1, H: 1, E: 64}, loop={Chunk: 1})
def gated_linear_attention(
    q: wg.Memory[B, H, Chunk, M, D], k: wg.Memory[B, H, Chunk, M, D], v: wg.Memory[B, H, Chunk, M, E],
    log_gate: wg.Memory[B, H, Chunk, M, D], out: wg.Memory[B, H, Chunk, M, E],
):  # fmt: skip
    """A gate for each key channel, as in GLA. The gates must be mild enough for exp(-sum over a chunk)."""

    @wg.iterate(Chunk, init=wg.full((D, E), 0.0))
    def _(state):
        gates = wg.read(log_gate)
        # A product with a triangle of ones leaves the sums in the layout that the next products want.
        earlier = wg.rename(gates, {M: N})
        so_far = wg.mma(wg.where(wg.index(N) <= wg.index(M), 1.0, 0.0), earlier, precision="tf32")
        total = wg.sum(gates, dim=M)
        queries = (wg.read(q) * wg.exp(so_far)).to(q.dtype)
        keys = wg.rename((wg.read(k) * wg.exp(-so_far)).to(k.dtype), {M: N})
        values = wg.rename(wg.read(v), {M: N})
        weights = wg.where(wg.index(N) <= wg.index(M), wg.mma(queries, keys), 0.0)
        wg.write(wg.mma(weights.to(v.dtype), values, wg.mma(queries, state.to(q.dtype))), out)
        return wg.mma(keys, values, state) * wg.exp(total)


def square_product(a, b):
    """a @ b for two values of dims (M, N)."""
    return wg.mma(wg.rename(a, {N: J}), wg.rename(b, {M: J}), dim=J, precision="tf32")


@wg.kernel(grid={B: 1, H: 1, E: 64}, loop={Chunk: 1})
def gated_delta_rule(
    q: wg.Memory[B, H, Chunk, M, D], k: wg.Memory[B, H, Chunk, M, D], v: wg.Memory[B, H, Chunk, M, E],
    log_gate: wg.Memory[B, H, Chunk, M], beta: wg.Memory[B, H, Chunk, M], out: wg.Memory[B, H, Chunk, M, E],
):  # fmt: skip
    """The triangular solve inverts diagonal blocks of 2, 4, ... 64. With no slices, each product is 64 wide."""

    @wg.iterate(Chunk, init=wg.full((D, E), 0.0))
    def _(state):
        queries, keys, gates, rate = wg.read(q), wg.read(k), wg.read(log_gate), wg.read(beta)
        so_far, total, old = wg.cumsum(gates, dim=M), wg.sum(gates, dim=M), state.to(k.dtype)
        other_keys, decay = wg.rename(keys, {M: N}), wg.exp(so_far - wg.rename(so_far, {M: N}))
        m, n = wg.index(M), wg.index(N)

        lower = wg.where(n < m, -rate * wg.mma(keys, other_keys) * decay, 0.0)
        inverse = wg.where(n == m, 1.0, wg.where((m ^ n) == 1, lower, 0.0))
        for level in range(1, 6):
            corners = wg.where((m ^ n) >> level == 1, lower, 0.0)
            inverse += square_product(square_product(inverse, corners), inverse)

        wanted = rate * (wg.read(v) - wg.mma(keys, old) * wg.exp(so_far))
        new = wg.mma(inverse.to(v.dtype), wg.rename(wanted.to(v.dtype), {M: N}))
        weights = wg.where(n <= m, wg.mma(queries, other_keys) * decay, 0.0).to(v.dtype)
        wg.write(wg.mma(weights, wg.rename(new.to(v.dtype), {M: N}), wg.mma(queries, old) * wg.exp(so_far)), out)
        return wg.mma(keys, (new * wg.exp(total - so_far)).to(k.dtype), state * wg.exp(total))
