"""The simulator can fail: real kernels pass as compiled, and are caught once a safeguard is taken out of them."""

from dataclasses import replace

import pytest
import torch
from support import SIMULATED, Machine, assert_close, assert_equal, blank, normal, whole_numbers

import wavegen as wg
from wavegen import pipeline
from wavegen.layout.layout import Layout
from wavegen.simulator.errors import SimulationError, name_of
from wavegen.targets import TARGETS
from wavegen.targets.instructions import Pin

M, N, K, D, E = wg.dims("M N K D E")


def gemm(target):
    @wg.kernel(grid={M: 128, N: 64}, loop={K: 64})
    def kernel(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
        @wg.iterate(K, init=0.0)
        def product(acc):
            return wg.mma(wg.read(a), wg.read(b), acc)

        wg.write(product, c)

    a, b = (whole_numbers(rows, 360, dtype=torch.float16, low=-2, high=3) for rows in (100, 56))
    c = blank(100, 56, dtype=torch.float16)
    run(target, kernel, a, b, c)
    assert_equal(c, a.double() @ b.double().T)


def attention(target):
    @wg.kernel(grid={M: 128}, loop={N: 64})
    def kernel(q: wg.Memory[M, D], k: wg.Memory[N, D], v: wg.Memory[N, E], out: wg.Memory[M, E]):
        queries = wg.read(q)

        @wg.iterate(N, init=(-1e30, 0.0, 0.0), where=lambda: wg.index(N) <= wg.index(M) + 200)
        def state(peak, total, acc):
            s = wg.mma(queries, wg.read(k)) * 0.125
            new_peak = wg.max(s, peak, dim=N)
            p, alpha = wg.exp(s - new_peak), wg.exp(peak - new_peak)
            return new_peak, wg.sum(p, total * alpha, dim=N), wg.mma(p.to(v.dtype), wg.read(v), acc * alpha)

        _, total, acc = state
        wg.write(acc / total, out)

    q, k, v = (normal(rows, 64, dtype=torch.float16) for rows in (120, 320, 320))
    out = blank(120, 64)
    run(target, kernel, q, k, v, out)
    scores = (q.double() @ k.double().T / 8).masked_fill(torch.ones(120, 320).triu(201).bool(), -torch.inf)
    assert_close(out, scores.softmax(1) @ v.double(), atol=2e-3)


def weighted_products(target):
    """Lanes read the weights from a ring, which goes round more than once."""

    @wg.kernel(grid={M: 64}, loop={N: 32})
    def kernel(a: wg.Memory[M, K], b: wg.Memory[N, K], weights: wg.Memory[M, N], out: wg.Memory[M]):
        rows = wg.read(a)

        @wg.iterate(N, init=0.0)
        def total(before):
            return wg.sum(wg.mma(rows, wg.read(b)) * wg.read(weights), before, dim=N)

        wg.write(total, out)

    a, b, weights = (whole_numbers(*shape, dtype=torch.float16) for shape in ((64, 32), (96, 32), (64, 96)))
    run(target, kernel.configure(stages=2), a, b, weights, out := blank(64))
    assert_equal(out, (a.double() @ b.double().T * weights).sum(1))


def bounded_gemm(target):
    """The producer zeroes the rows past the bound."""

    @wg.kernel(grid={M: 64}, loop={K: 32})
    def kernel(a: wg.Memory[K, M], b: wg.Memory[K, N], c: wg.Memory[M, N]):
        @wg.iterate(K, init=0.0, where=lambda: wg.index(K) < 40)
        def product(acc):
            return wg.mma(wg.read(a), wg.read(b), acc)

        wg.write(product, c)

    a, b = (whole_numbers(64, 64, dtype=torch.float16) for _ in range(2))
    run(target, kernel.configure(staged_writes=False), a, b, c := blank(64, 64))
    assert_equal(c, a[:40].double().T @ b[:40].double())


def row_maxima(target):
    """Each row spans the waves, so its maximum goes through shared memory."""

    @wg.kernel(grid={M: 1}, loop={N: 1024})
    def kernel(x: wg.Memory[M, N], out: wg.Memory[M]):
        @wg.iterate(N, init=-100.0)
        def peak(before):
            return wg.max(wg.read(x), before, dim=N)

        wg.write(peak, out)

    x, out = whole_numbers(2, 2500, low=-90, high=-1), blank(2)
    run(target, kernel.configure(waves=4), x, out)
    assert_equal(out, x.amax(1))


def run(target, kernel, *args):
    with wg.simulate(target):
        Machine(target).run(kernel, *args)


@pytest.fixture
def mutate(monkeypatch):
    """From now on, `change(node)` gives the nodes that take each machine node's place."""

    def install(change):
        lower = pipeline.lower_to_machine

        def lower_and_change(*args):
            program = lower(*args)
            for block in (program.graph.body, *(block for node in program.graph.walk() for block in node.blocks)):
                block.nodes = [new for node in block.nodes for new in change(node)]
            return program

        monkeypatch.setattr(pipeline, "lower_to_machine", lower_and_change)

    return install


def assert_caught(case, target, pattern):
    with pytest.raises(SimulationError, match=pattern) as caught:
        case(target)
    assert caught.value.location.file == __file__
    assert "wg." in str(caught.value.location)


@pytest.mark.parametrize("target", SIMULATED)
@pytest.mark.parametrize("case", [gemm, attention, weighted_products, bounded_gemm, row_maxima])
def test_kernels_pass_as_compiled(case, target):
    case(target)


@pytest.mark.parametrize(
    "case, target, removed, pattern",
    [
        (gemm, "sm_80", "barrier", "race"),
        (gemm, "gfx942", "barrier", "race|written"),
        (attention, "sm_80", "barrier", "race|written"),
        (row_maxima, "sm_90a", "barrier", "race|written"),
        (gemm, "sm_80", "CopyWait", "race"),
        (attention, "sm_80", "CopyCommit", "race"),
        (gemm, "sm_90a", "MbarrierWait", "race|phase|written"),
        (attention, "sm_90a", "MbarrierWait", "race|phase|written"),
        (gemm, "sm_90a", "MbarrierArrive", "eadlock"),
        (gemm, "sm_90a", "ProxyFence", "no ProxyFence"),
        (weighted_products, "sm_90a", "ProxyFence", r"TmaLoad .* no ProxyFence since the LoadMatrix \(.*py:\d+\)"),
        (bounded_gemm, "sm_90a", "ProxyFence", "Wgmma .* no ProxyFence since the store_shared"),
        (bounded_gemm, "sm_90a", "WaveSync", "Wgmma .* store_shared"),
        (gemm, "sm_90a", "MbarrierInitFence", "no MbarrierInitFence"),
        (gemm, "sm_90a", "WgmmaCommit", "wait|commit|race"),
    ],
)
def test_missing_synchronisation_is_caught(mutate, case, target, removed, pattern):
    mutate(lambda node: [] if name_of(node) == removed else [node])
    assert_caught(case, target, pattern)


def test_zeros_that_do_not_wait_for_their_load_are_caught(mutate):
    def change(node):
        for block in node.blocks:
            if "WaveSync" in map(name_of, block.nodes):
                block.nodes = [inner for inner in block.nodes if name_of(inner) != "MbarrierWait"]
        return [node]

    mutate(change)
    assert_caught(bounded_gemm, "sm_90a", "store_shared .* race.* TmaLoad")


@pytest.mark.parametrize("case", [gemm, attention])
@pytest.mark.parametrize("weakened", [lambda wait: Pin(), lambda wait: replace(wait, pending=wait.pending + 1)])
def test_a_missing_or_lax_wait_for_wgmma_is_caught(mutate, case, weakened):
    def change(node):
        if name_of(node) == "WgmmaWait":
            node.attrs["record"] = weakened(node.attrs["record"])
        return [node]

    mutate(change)
    assert_caught(case, "sm_90a", "wait|race")


@pytest.mark.parametrize(
    "case, target, op, inputs",
    [
        (gemm, "gfx942", "load", 1),
        (gemm, "gfx942", "store", 2),
        (row_maxima, "sm_80", "load", 1),
        (attention, "sm_80", "store", 2),
    ],
)
def test_a_missing_predicate_is_caught(mutate, case, target, op, inputs):
    def change(node):
        if node.op == op:
            del node.inputs[inputs:]
        return [node]

    mutate(change)
    assert_caught(case, target, "out of bounds")


@pytest.mark.parametrize("target", SIMULATED)
@pytest.mark.parametrize("case", [attention, row_maxima])
def test_a_missing_mask_gives_a_wrong_result(mutate, case, target):
    def change(node):
        if node.op == "select" and node.result.dtype.is_float:
            node.inputs[2] = node.inputs[1]
        return [node]

    mutate(change)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        case(target)


def with_digits_swapped(layout, dim):
    *upper, second, last = layout[dim]
    return Layout.of(dict(zip(layout.dims, layout.digits)) | {dim: [*upper, last, second]}, layout.fragment)


@pytest.mark.parametrize(
    "name, operand, dim",
    [
        ("sm_90a", "result", "m"),
        ("sm_90a", "result", "n"),
        ("sm_80", "result", "m"),
        ("sm_80", "left", "k"),
        ("sm_80", "right", "k"),
        ("gfx942", "result", "n"),
        ("gfx942", "left", "k"),
    ],
)
def test_swapped_layout_digits_give_a_wrong_result(name, operand, dim):
    best, *others = TARGETS[name].atoms
    mistaken = replace(best, **{operand: with_digits_swapped(getattr(best, operand), dim)})
    with pytest.raises(AssertionError, match="Mismatched elements"):
        gemm(replace(TARGETS[name], atoms=(mistaken, *others)))
