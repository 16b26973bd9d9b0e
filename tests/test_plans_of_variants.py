"""Formulas beyond the examples get the plan that an expert would write. They are planned at full size."""

import pytest
import torch
from support import meta
from test_plans import GIB, half, planned

import wavegen as wg
from examples.formulas.attention import Keys, Output, Queries, Values, causally, scores, weighted

B, C, D, K, L, M, N, S, T, V = wg.dims("B C D K L M N S T V")
HEADS = half(4, 16, 4096, 128)
Rows = wg.Memory[B, M, S]


def log_softmax(x, dim):
    return x - wg.logsumexp(x, dim=dim)


def with_its_total(s, v):
    return weighted(wg.softmax(causally(s), dim=N), v) + wg.logsumexp(causally(s), dim=N).to(v.dtype)


def masked_twice(s, v):
    return weighted(wg.where(wg.index(N) <= wg.index(M), wg.softmax(causally(s), dim=N), 0.0), v)


def differential(s, v):
    return weighted(wg.softmax(causally(s), dim=N) - 0.8 * wg.softmax(causally(wg.tanh(s)), dim=N), v)


@pytest.mark.parametrize("rest", [with_its_total, masked_twice, differential])
def test_no_scores_are_stored_and_products_are_skipped(rest):
    @wg.function
    def attention(q: Queries, k: Keys, v: Values, scale: float) -> Output:
        return rest(scores(q, k, scale), v)

    for each in planned(attention, HEADS, HEADS, HEADS, 0.1, wanted="qkv"):
        assert each.temporaries < 2 * HEADS.nbytes and "slice" not in each.text
        lines = [line for step, count in zip(each.steps, each.products) if count for line in step.describe()]
        passes = [line for line in lines if "pass over" in line]
        assert passes and all("where" in line for line in passes)


def test_rotated_heads_need_no_atomics_and_leave_the_loops_their_registers():
    def rotated(x, dim):
        partner = wg.read(x, at={D: (wg.index(D) + wg.size(D) // 2) % wg.size(D)})
        angle = wg.index(dim) * wg.exp(wg.index(D) * -0.1)
        return (wg.read(x) * wg.cos(angle) + partner * wg.sin(angle)).to(x.dtype)

    @wg.function
    def attention(q: Queries, k: Keys, v: Values) -> Output:
        return weighted(wg.softmax(wg.mma(rotated(q, M), rotated(k, N), dim=D), dim=N), v)

    _, backward = planned(attention, HEADS, HEADS, HEADS, wanted="qkv")
    assert "adds to" not in backward.text and sum(backward.products) == 7
    for step, count in zip(backward.steps, backward.products):
        assert not (count and any(node.op == "lookup" for node in step.formula.graph.walk()))
        assert "D" not in step.roles.grid


def test_a_take_of_a_log_softmax_takes_no_pass_of_its_own():
    @wg.function
    def losses(x: wg.Memory[M, V], labels: wg.Memory[M]) -> wg.Memory[M]:
        return -wg.take(log_softmax(wg.read(x), V), at={V: wg.read(labels)})

    args = half(16384, 128256), meta(16384, dtype=torch.int64)
    plans = planned(losses, *args), *planned(losses, *args, wanted="x")
    assert [each.text.count("pass over") for each in plans] == [1, 1, 0]


def test_a_slice_of_logits_gets_its_statistics_as_it_is_made():
    @wg.function
    def smoothed(x: wg.Memory[M, K], w: wg.Memory[V, K], labels: wg.Memory[M]) -> wg.Memory[()]:
        logs = log_softmax(wg.mma(wg.read(x), wg.read(w)), V)
        return -wg.mean(0.9 * wg.take(logs, at={V: wg.read(labels)}) + 0.1 * wg.mean(logs, dim=V), dim=M)

    forward, _ = planned(smoothed, half(16384, 2048), half(128256, 2048), meta(16384, dtype=torch.int64), wanted="xw")
    assert [len(step.roles.grid) for step, count in zip(forward.steps, forward.products) if count] == [1, 2, 2]


def test_scores_that_no_slice_can_hold_are_computed_again():
    @wg.function
    def contrastive(a: wg.Memory[M, K], b: wg.Memory[N, K]) -> wg.Memory[()]:
        s = wg.mma(wg.read(a), wg.read(b))
        rows, columns = (wg.mean(wg.softmax(s, dim=dim) * s, dim=dim) for dim in (N, M))
        return wg.sum(rows, dim=M) + wg.sum(columns, dim=N)

    x = half(32768, 2048)
    for each in (planned(contrastive, x, x), *planned(contrastive, x, x, wanted="ab")):
        assert each.temporaries <= GIB


def test_a_selective_scan_stores_no_states():
    @wg.function
    def scan(x: wg.Memory[B, L, C], a: wg.Memory[C, S], b: wg.Memory[B, L, S]) -> wg.Memory[B, L, C]:
        states = wg.cumsum(wg.read(x) * wg.read(b), dim=L, decay=wg.exp(wg.read(x) * wg.read(a)))
        return wg.sum(states * wg.read(b), dim=S)

    args = half(8, 4096, 2048), meta(2048, 16), half(8, 4096, 16)
    forward, backward = planned(scan, *args, wanted="xab")
    assert (len(forward.steps), forward.temporaries) == (1, 0)
    assert backward.temporaries <= GIB and "whole [L]" not in backward.text


def test_the_gradient_of_a_convolution_is_one():
    @wg.function
    def convolution(x: wg.Memory[B, L, C], w: wg.Memory[K, T, C]) -> wg.Memory[B, L, K]:
        return wg.sum(wg.mma(wg.read(x, at={L: wg.index(L) + wg.index(T) - 1}), wg.read(w), dim=C), dim=T)

    _, backward = planned(convolution, half(32, 4096, 256), half(256, 3, 256), wanted="x")
    assert (backward.products, backward.temporaries) == ([1], 0)


def test_a_loss_may_return_its_predictions():
    @wg.function
    def loss(x: wg.Memory[B, M, K], w: wg.Memory[V, K], y: wg.Memory[B, M]) -> tuple[wg.Memory[()], wg.Memory[B, M]]:
        s = 30 * wg.tanh(wg.mma(wg.read(x), wg.read(w)) / 30)
        each = wg.logsumexp(s, dim=V) - 0.9 * wg.take(s, at={V: wg.read(y)}) - 0.1 * wg.mean(s, dim=V)
        return wg.mean(wg.mean(each, dim=M), dim=B), wg.argmax(s, dim=V)

    args = half(4, 4096, 2048), half(128256, 2048), meta(4, 4096, dtype=torch.int64)
    forward, backward = planned(loss, *args, wanted="xw")
    assert "slice" not in forward.text and forward.temporaries < GIB // 1000 and backward.temporaries <= GIB


def test_values_that_are_projected_first_leave_attention_one_pass():
    @wg.function
    def attention(q: wg.Memory[B, M, D], k: wg.Memory[B, N, D], x: wg.Memory[N, C], w: wg.Memory[B, S, C]) -> Rows:
        v = wg.mma(wg.read(x), wg.read(w), dim=C).to(q.dtype)
        return wg.mma(wg.softmax(wg.mma(wg.read(q), wg.read(k), dim=D), dim=N).to(q.dtype), v, dim=N).to(q.dtype)

    heads = half(64, 8192, 128)
    assert planned(attention, heads, heads, half(8192, 2048), half(64, 128, 2048)).products == [1, 2]


def test_the_gradient_of_the_best_scores_stores_no_others():
    @wg.function
    def best(q: wg.Memory[M, D], keys: wg.Memory[N, D], count: wg.Size[K]) -> wg.Memory[M, K]:
        return wg.topk(wg.mma(wg.read(q), wg.read(keys)), dim=N, into=K)[0]

    for each in planned(best, half(8192, 256), half(262144, 256), 32, wanted=["q", "keys"]):
        assert each.temporaries <= GIB


def test_the_finalists_of_a_long_topk_are_sliced_with_its_scores():
    @wg.function
    def best(q: wg.Memory[B, M, D], keys: wg.Memory[B, N, D], count: wg.Size[K]) -> wg.Memory[B, M, K, wg.i32]:
        return wg.topk(wg.mma(wg.read(q), wg.read(keys), dim=D), dim=N, into=K)[1]

    x = half(16, 16384, 128)
    assert planned(best, x, x, 64).temporaries <= GIB


def test_the_scores_of_rows_with_each_other_are_sliced():
    @wg.function
    def hardest(x: wg.Memory[M, D]) -> wg.Memory[M]:
        s = wg.mma(wg.read(x), wg.rename(wg.read(x), {M: N}), dim=D)
        return wg.max(wg.where(wg.index(M) == wg.index(N), -torch.inf, s), dim=N)

    assert planned(hardest, half(65536, 512), wanted="x")[1].temporaries <= GIB
