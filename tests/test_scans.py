"""`wg.scan`, under every kind of layout."""

import pytest
import torch
from support import assert_close, assert_equal, blank, meta, normal, refused, whole_numbers

import wavegen as wg

M, N, K, Twin = wg.dims("M N K Twin")

PRIME = 10007


def compose(a, b, later_a, later_b):
    """Of the maps x -> a * x + b modulo a prime. It is exact, and does not commute."""
    return a * later_a % PRIME, (later_a * b + later_b) % PRIME


def in_turn(combine, *values, reverse=False, valid=None):
    """Along the last axis. Before the first valid position it gives 0."""
    results = [torch.zeros_like(value) for value in values]
    state, begun = [result[..., 0].clone() for result in results], torch.tensor(False)
    for at in range(values[0].shape[-1])[:: -1 if reverse else 1]:
        own, counts = [value[..., at] for value in values], torch.tensor(True) if valid is None else valid[..., at]
        state = [new.where(begun, x).where(counts, old) for new, x, old in zip(combine(*state, *own), own, state)]
        begun = begun | counts
        for result, value in zip(results, state):
            result[..., at] = value
    return results


@wg.kernel(grid={M: 4})
def composed(a: wg.Memory[M, N], b: wg.Memory[M, N], out_a: wg.Memory[M, N], out_b: wg.Memory[M, N], *, reverse):
    results = wg.scan(compose, wg.read(a), wg.read(b), dim=N, reverse=reverse)
    wg.write(results[0], out_a)
    wg.write(results[1], out_b)


def residues(*shape):
    return whole_numbers(*shape, dtype=torch.int32, low=1, high=PRIME)


@pytest.mark.thinned
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rows, length, transposed", [(2, 1500, False), (4, 100, False), (64, 41, True), (8, 1, False)])
def test_the_order_is_kept(machine, rows, length, transposed, reverse):
    shape = (length, 68) if transposed else (5, length)
    tensors = residues(*shape), residues(*shape), *(blank(*shape, dtype=torch.int32) for _ in range(2))
    a, b, *outs = (tensor.T if transposed else tensor for tensor in tensors)
    machine.run(composed.configure(grid={M: rows}, waves=4), a, b, *outs, reverse=reverse)
    for out, expected in zip(outs, in_turn(compose, a, b, reverse=reverse)):
        assert_equal(out, expected)


@pytest.mark.thinned
@pytest.mark.parametrize("reverse", [False, True])
def test_invalid_positions_are_left_out(machine, reverse):
    @wg.kernel()
    def masked(a: wg.Memory[N], b: wg.Memory[N], valid: wg.Memory[M, N], out: wg.Memory[M, N]):
        @wg.when(wg.read(valid))
        def _():
            wg.write(wg.scan(compose, wg.read(a), wg.read(b), dim=N, reverse=reverse)[1], out)

    a, b, valid, out = residues(700), residues(700), torch.rand(2, 700) < 0.5, whole_numbers(2, 700, dtype=torch.int32)
    valid[1, :300] = valid[1, 400:] = False
    expected = in_turn(compose, a.expand(2, -1), b.expand(2, -1), reverse=reverse, valid=valid)[1].where(valid, out)
    machine.run(masked, a, b, valid, out)
    assert_equal(out, expected)


@pytest.mark.thinned
def test_a_combiner_takes_functions_and_values_from_outside(machine):
    @wg.kernel(grid={M: 4})
    def soft_peaks(x: wg.Memory[M, N], sharpness: wg.Memory[M], out: wg.Memory[M, N]):
        def soft_maximum(a, b):
            peak, rate = wg.maximum(a, b), wg.read(sharpness)
            return peak + wg.log(wg.exp((a - peak) * rate) + wg.exp((b - peak) * rate)) / rate

        wg.write(wg.scan(soft_maximum, wg.read(x), dim=N), out)

    x, sharpness, out = normal(6, 50), torch.rand(6) + 1, blank(6, 50)
    machine.run(soft_peaks, x, sharpness, out)
    assert_close(out, (x.double() * sharpness[:, None]).logcumsumexp(1) / sharpness[:, None])


@pytest.mark.thinned
def test_segments_of_a_product_with_flags_and_narrow_values(machine):
    def restarting(total, started, later, starts):
        return wg.where(starts, later, wg.maximum(total, later)), started | starts

    @wg.kernel(grid={M: 64})
    def segments(a: wg.Memory[M, K], b: wg.Memory[N, K], starts: wg.Memory[N], out: wg.Memory[M, N]):
        product = wg.mma(wg.read(a), wg.read(b)).to(wg.f16)
        wg.write(wg.scan(restarting, product, wg.read(starts), dim=N)[0], out)

    a, b = whole_numbers(70, 16, dtype=torch.float16), whole_numbers(40, 16, dtype=torch.float16)
    starts, out = torch.rand(40) < 0.2, blank(70, 40, dtype=torch.float16)
    machine.run(segments, a, b, starts, out)
    step = lambda total, _, later, starts: (later.where(starts, total.maximum(later)), starts)  # noqa: E731
    assert_equal(out, in_turn(step, a.float() @ b.float().T, starts.expand(70, -1))[0])


def test_combiners_that_differ_in_a_constant_are_different_kernels():
    @wg.kernel()
    def modular(x: wg.Memory[N], out: wg.Memory[N], *, modulus):
        wg.write(wg.scan(lambda a, b: (a + b) % modulus, wg.read(x), dim=N), out)

    x, out = torch.ones(9, dtype=torch.int32), blank(9, dtype=torch.int32)
    for modulus in (3, 5):
        modular(x, out, modulus=modulus)
        assert_equal(out, x.cumsum(0) % modulus)


def test_a_long_combiner_counts_against_the_limit_on_a_threads_code():
    @wg.kernel()
    def endless(x: wg.Memory[N]):
        wg.write(wg.scan(lambda a, b: sum([a] * 500, b), wg.read(x), dim=N), x)

    with pytest.raises(wg.Error, match="unrolls to"):
        endless.configure(waves=1).compile(meta(16384), target="sm_80")


BAD_SCANS = {
    "takes f16 and returns f32": lambda x, out: wg.scan(lambda a, b: a.to(wg.f32) + b, x, dim=N),
    "takes i32 and returns f32": lambda x, out: wg.scan(lambda a, b: 0.5, x.to(wg.i32), dim=N),
    "cannot write": lambda x, out: wg.scan(lambda a, b: (wg.write(a, out), b)[1], x, dim=N),
    "cannot write, add": lambda x, out: wg.scan(lambda a, b: (wg.atomic_add(1, out), b)[1], x, dim=N),
    "element by element": lambda x, out: wg.scan(lambda a, b: wg.read(out, at={N: a.to(wg.i32)}), x, dim=N),
    "varies along N": lambda x, out: wg.scan(lambda a, b: a + b * x, x, dim=N),
    "has no truth": lambda x, out: wg.scan(max, x, dim=N),
    "must take 4 values": lambda x, out: wg.scan(lambda a, b: a, x, x, dim=N),
    "has 1 values, but `combine` returns 2": lambda x, out: wg.scan(lambda a, b: (a, b), x, dim=N),
    "the limit is 512": lambda x, out: wg.scan(lambda a, b: sum([a] * 600, b), x, dim=N),
    "give a function": lambda x, out: wg.scan(x, dim=N),
    "M is split into tiles": lambda x, out: wg.scan(wg.maximum, x, dim=M),
    "a twin of M": lambda x, out: wg.scan(wg.maximum, wg.rename(x, {M: Twin}), dim=Twin),
    "True or False": lambda x, out: wg.scan(wg.maximum, x, dim=N, reverse=x > 0),
}


@pytest.mark.parametrize("pattern", BAD_SCANS)
def test_bad_scans_are_refused(pattern):
    @wg.kernel(grid={M: 8})
    def wrong(x: wg.Memory[M, N], out: wg.Memory[M, N]):
        BAD_SCANS[pattern](wg.read(x), out)

    with refused(pattern, "wg.scan"):
        wrong.compile(meta(4, 4, dtype=torch.float16), meta(4, 4, dtype=torch.float16), target="cpu")
