"""Formulas that reach each rewrite of the planner. Results and gradients are compared with torch in float64."""

import math

import pytest
import torch
from support import assert_close, assert_equal

import wavegen as wg
from examples.formulas import layers
from wavegen.formula import keeping
from wavegen.planning import planner

M, N, K, J, T, E = wg.dims("M N K J T E")
INF = math.inf
Rows, Row = wg.Memory[M, N], wg.Memory[M]
LONG = 20_000  # more than a workgroup holds


def check(device, function, reference, *args, tolerance=1e-4, gradients=True):
    def both_passes(function, cast):
        given = [cast(x) if isinstance(x, torch.Tensor) else x for x in args]
        leaves = [
            x.requires_grad_() for x in given if isinstance(x, torch.Tensor) and x.is_floating_point() and gradients
        ]
        results = function(*given)
        results = list(results) if isinstance(results, tuple) else [results]
        floats = [x for x in results if x.is_floating_point()]
        upstream = [(torch.arange(x.numel()) * 5 % 7 - 2.5).view_as(x).to(x) for x in floats]
        return [
            x.detach().cpu() for x in (*results, *(torch.autograd.grad(floats, leaves, upstream) if leaves else ()))
        ]

    ours = both_passes(function, lambda x: x.to(device, copy=True))
    exact = both_passes(reference, lambda x: x.double() if x.is_floating_point() else x)
    for actual, expected in zip(ours, exact, strict=True):
        size = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        assert_close(actual, expected, *((tolerance, tolerance * size) if expected.is_floating_point() else (0, 0)))


def extreme_rows(length):
    """Ordinary; only -inf; -inf at first; an inf; a NaN; huge; the least finite number."""
    x = torch.randn(7, length)
    x[1], x[2, : length - 3], x[3, length // 2], x[4, -1], x[6] = -INF, -INF, INF, math.nan, torch.finfo().min
    x[5] *= 1e30
    return x


@wg.function
def softmax_and_logsumexp(x: Rows) -> tuple[Rows, Row]:
    return wg.softmax(wg.read(x), dim=N), wg.logsumexp(wg.read(x), dim=N)


@pytest.mark.thinned
@pytest.mark.parametrize("length", [50, LONG])
def test_infinities_are_torchs(machine, length):
    x = extreme_rows(length)
    check(machine.device, softmax_and_logsumexp, lambda x: (x.softmax(1), x.logsumexp(1)), x, gradients=False)


def _under_exp(s):
    return wg.exp(s - wg.max(s, dim=N))


def _in_base_two(s):
    p = wg.exp2(s * math.log2(math.e) - wg.max(s, dim=N) * math.log2(math.e))
    return p * (1 / wg.sum(p, dim=N))


def _from_the_least(s):
    p = wg.exp(wg.min(-s, dim=N) - -s)
    return p / wg.sum(p, dim=N)


SPELLINGS = {
    "softmax": lambda s: wg.softmax(s, dim=N),
    "by hand": lambda s: _under_exp(s) / wg.sum(_under_exp(s), dim=N),
    "logsumexp": lambda s: wg.exp(s - wg.logsumexp(s, dim=N)),
    "base two": _in_base_two,
    "from the least": _from_the_least,
}


@wg.function
def masked_mean(x: Rows, keep: Rows, v: wg.Memory[N, E], *, spelling) -> wg.Memory[M, E]:
    return wg.mma(SPELLINGS[spelling](wg.where(wg.read(keep), wg.read(x), -INF)), wg.read(v), dim=N)


@pytest.mark.thinned
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_row_with_nothing_kept_is_nan_and_no_other(hardware, spelling):
    keep = torch.rand(5, 3000) < 0.5
    keep[1], keep[2, :2900] = False, False
    args = torch.randn(5, 3000) * 30, keep, torch.randn(3000, 8)

    def reference(x, keep, v):
        return x.masked_fill(~keep, -INF).softmax(1) @ v

    check(hardware.device, lambda *x: masked_mean(*x, spelling=spelling), reference, *args, gradients=False)
    assert str(masked_mean.compile(*args, spelling=spelling)).count("pass over") == 1


def test_a_second_mask_gives_an_empty_row_zeros(hardware):
    @wg.function
    def zeroed(x: Rows, keep: Rows, v: wg.Memory[N, E]) -> wg.Memory[M, E]:
        p = wg.softmax(wg.where(wg.read(keep), wg.read(x), -INF), dim=N)
        return wg.mma(wg.where(wg.read(keep), p, 0.0), wg.read(v), dim=N)

    def reference(x, keep, v):
        return x.masked_fill(~keep, -INF).softmax(1).masked_fill(~keep, 0) @ v

    keep = (torch.rand(4, 3000) < 0.5) & torch.tensor([[True], [False], [True], [True]])
    check(hardware.device, zeroed, reference, torch.randn(4, 3000), keep, torch.randn(3000, 8))


@wg.function
def scaled(q: wg.Memory[M, K], k: wg.Memory[N, K], v: wg.Memory[N, E], scale: float, *, late) -> wg.Memory[M, E]:
    s = wg.mma(wg.read(q), wg.read(k))
    p = wg.exp((s - wg.max(s, dim=N)) * scale) if late else _under_exp(s * scale)
    return wg.mma(p / wg.sum(p, dim=N), wg.read(v), dim=N)


@pytest.mark.sweep
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("scale", [0.5, 0.0, -0.5, 1e-35])
def test_a_scale_of_any_sign(hardware, late, scale):
    args = torch.randn(20, 16), torch.randn(700, 16), torch.randn(700, 8), scale
    check(hardware.device, lambda *x: scaled(*x, late=late), lambda q, k, v, s: (q @ k.T * s).softmax(1) @ v, *args)


def test_a_factor_stays_inside_a_cast_that_it_keeps_in_range(hardware):
    @wg.function
    def quantised(x: Rows) -> Row:
        return wg.sum((wg.read(x) / wg.max(wg.abs(wg.read(x)), dim=N)).to(wg.f8e4m3), dim=N)

    x = torch.randn(3, LONG) * 1e4
    expected = (x / x.abs().amax(1, keepdim=True)).to(torch.float8_e4m3fn).double().sum(1)
    assert_close(quantised(x.to(hardware.device)).cpu(), expected, 1e-5, 1e-3)


def test_ties_share_the_gradient_of_a_maximum(hardware):
    @wg.function
    def best(a: wg.Memory[M, K], b: wg.Memory[N, K]) -> Row:
        return wg.max(wg.mma(wg.read(a), wg.read(b)) * 0.1, dim=N)

    b = torch.randn(20, 70).repeat(3, 1)
    leaf = b.to(hardware.device).requires_grad_()
    (gradient,) = torch.autograd.grad(best(a := torch.randn(9, 70, device=hardware.device), leaf).sum(), leaf)
    winners = (a.cpu().double() @ b[:20].double().T).argmax(1)
    expected = torch.zeros(20, 70).double().index_add(0, winners, a.cpu().double() * 0.1 / 3).repeat(3, 1)
    assert_close(gradient.cpu(), expected, 1e-5, 1e-6)


POSITIONS = {
    "shifted": lambda j, n, given: j + 3,
    "flipped": lambda j, n, given: n - 1 - j,
    "paired": lambda j, n, given: j ^ 1,
    "repeated": lambda j, n, given: j // 3,
    "clamped": lambda j, n, given: (wg.minimum(j * 2, 9) if isinstance(j, wg.Value) else (j * 2).clamp(max=9)) + 1,
    "given": lambda j, n, given: given,
}


@pytest.mark.thinned
@pytest.mark.parametrize("source", ["tensor", "value"])
@pytest.mark.parametrize("kind", POSITIONS)
def test_positions(hardware, kind, source):
    @wg.function
    def picked(x: Rows, given: wg.Memory[J]) -> wg.Memory[M, J]:
        at = {N: POSITIONS[kind](wg.index(J), wg.size(N), wg.read(given))}
        return wg.read(x, at=at) if source == "tensor" else wg.take(wg.softmax(wg.read(x), dim=N), at=at)

    def reference(x, given):
        at = POSITIONS[kind](torch.arange(len(given)), x.shape[1], given)
        return (x if source == "tensor" else x.softmax(1))[:, at.clamp(0, x.shape[1] - 1)] * (
            (0 <= at) & (at < x.shape[1])
        )

    check(hardware.device, picked, reference, torch.randn(5, 21), torch.randint(-2, 23, (40,)))


def test_a_dim_meets_itself(hardware):
    @wg.function
    def self_attention(x: wg.Memory[M, K], w: wg.Memory[E, K]) -> wg.Memory[M, E]:
        y = wg.mma(wg.read(x), wg.read(w))
        others = wg.rename(y, {M: N})
        return wg.mma(wg.softmax(wg.mma(y, others, dim=E), dim=N), others, dim=N)

    def reference(x, w):
        return (x @ w.T @ w @ x.T).softmax(1) @ x @ w.T

    check(hardware.device, self_attention, reference, torch.randn(90, 8), torch.randn(16, 8) / 4)


def recurrence(x, decay, reverse):
    states, state = [], 0
    for at in reversed(range(x.shape[1])) if reverse else range(x.shape[1]):
        states.append(state := decay[:, at] * state + x[:, at])
    return torch.stack(states[::-1] if reverse else states, 1)


@pytest.mark.thinned
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(2, 30, 3), (2, 700, 3)])
def test_a_decayed_scan(machine, shape, reverse):
    @wg.function
    def scanned(x: wg.Memory[M, T, E], decay: wg.Memory[M, T, E]) -> wg.Memory[M, T, E]:
        return wg.cumsum(wg.read(x), dim=T, decay=wg.read(decay), reverse=reverse)

    check(machine.device, scanned, lambda *x: recurrence(*x, reverse), torch.randn(shape), torch.rand(shape))


def test_a_long_scan_by_a_combiner_has_no_gradient(hardware):
    @wg.function
    def peaks(x: Rows) -> Rows:
        return wg.scan(wg.maximum, wg.read(x), dim=N)

    x = torch.randn(2, LONG) - 9
    check(hardware.device, peaks, lambda x: x.cummax(1).values, x, gradients=False)
    with pytest.raises(wg.Error, match=r"no gradient flows through wg.scan(.|\n)*wg.scan\(wg.maximum"):
        peaks(x.requires_grad_())


@pytest.mark.thinned
@pytest.mark.parametrize("length, count", [(40, 4), (5000, 4), (2100, 600)])
def test_topk(hardware, length, count):
    @wg.function
    def best(x: Rows, count: wg.Size[K]) -> tuple[wg.Memory[M, K], wg.Memory[M, K]]:
        return wg.topk(wg.read(x), dim=N, into=K)

    def reference(x, count):
        return tuple(each[:, :count] for each in x.sort(dim=1, descending=True, stable=True))

    x = torch.randint(300, (3, length)).float()
    x[1, 2:] = -INF
    check(hardware.device, best, reference, x, count)


def test_groups(hardware):
    @wg.function
    def normalised(x: Rows, scales: wg.Memory[M, N / 8]) -> Rows:
        return wg.read(x) / wg.max(wg.abs(wg.read(x)), dim=N % 8) * wg.read(scales) - wg.mean(wg.read(x), dim=N % 4)

    def reference(x, scales):
        peaks, means = (torch.cat([f(part).expand_as(part) for part in x.split(n, 1)], 1) for n, f in parts)
        return x / peaks * scales.repeat_interleave(8, 1)[:, : x.shape[1]] - means

    parts = (8, lambda x: x.abs().amax(1, keepdim=True)), (4, lambda x: x.mean(1, keepdim=True))
    check(hardware.device, normalised, reference, torch.randn(5, 43), torch.randn(5, 6))


def test_dropout_draws_its_mask_again(hardware):
    @wg.function
    def dropped(x: Rows, seed: int) -> Rows:
        return wg.where(wg.random(seed, wg.index(M), wg.index(N)) < 0.5, wg.read(x) * 2, 0.0)

    x = (torch.rand(30, 50, device=hardware.device) + 1).requires_grad_()
    out = dropped(x, 7)
    assert_equal(torch.autograd.grad(out.sum(), x)[0], (out != 0) * 2.0)
    assert 0.4 < (out != 0).float().mean() < 0.6 and "kept0" not in str(dropped.compile(x, 7))


@pytest.mark.parametrize("rows, columns", [(0, 5), (5, 0)])
def test_empty_dims(hardware, rows, columns):
    check(hardware.device, softmax_and_logsumexp, lambda x: (x.softmax(1), x.logsumexp(1)), torch.randn(rows, columns))


def test_huge_logits_are_made_in_slices(hardware, monkeypatch, tmp_path):
    for module in (keeping, planner):
        monkeypatch.setattr(module, "SPARE_BYTES", 1 << 24)
    monkeypatch.setattr(keeping, "_DEPTH_OF_A_TRIP", 64)
    monkeypatch.setenv("WAVEGEN_CACHE_DIR", str(tmp_path))
    function = wg.function(layers.linear_cross_entropy.__wrapped__)
    labels = torch.randint(4000, (2100,)).masked_fill(torch.rand(2100) < 0.2, -100)
    args = torch.randn(2100, 640) / 8, torch.randn(4000, 640) / 8, labels
    assert "for each slice of" in str(
        function.compile(args[0].clone().requires_grad_(), args[1].clone().requires_grad_(), labels)
    )
    check(hardware.device, function, lambda x, w, y: torch.nn.functional.cross_entropy(x @ w.T, y), *args)
