"""Functions that once failed. Each is checked as a random one is, with its dims held whole and in loops."""

import pytest
import torch
from random_formulas.case import Case, Tensor, namespace
from random_formulas.check import check, expectation
from random_formulas.eager import Eager
from random_formulas.named import Dim, Run

import wavegen as wg

SIZES = {"B": 2, "E": 3, "J": 0, "K": 6, "M": 5, "N": 21, "P": 21}
M, N, K = map(Dim, "MNK")
TENSORS = {"x": (M, N), "y": (M, N), "a": (M, K), "b": (N, K)}
WEIGHTS = "w = wg.exp(X - wg.max(X, dim=N))"
SMALL = {"functions.plans.Limits": (4, 2, 8), "planning.planner.SPARE_BYTES": 256, "planning.costs._LAUNCH": 0}
SMALL |= {"planning.lookups.LONGEST_RANKED": 8}

# The last line gives the result. `X` is `wg.read(x)`, and so on.
FAULTS = {
    "a weight in another factor": f"{WEIGHTS}; wg.sum(w * wg.tanh(w), dim=N)",
    "a weight in a condition": f"{WEIGHTS}; wg.sum(wg.where(w > 0.3, w, 0.0), dim=N)",
    "an empty row under a low floor": (
        "s = wg.where(wg.index(N) < wg.index(M), X, -inf); wg.sum(wg.exp(s - wg.max(s, -200.0, dim=N)), dim=N)"
    ),
    "a detached total": f"{WEIGHTS}; w / wg.detach(wg.sum(w, dim=N))",
    "a small multiple of a maximum": "wg.max(X, dim=N) * 1e-7",
    "a rounded maximum": "wg.max(X, dim=N).to(wg.bf16)",
    "a part that also divides": "t = wg.sigmoid(X) / (wg.sum(Y * Y, dim=N) + 1); wg.sum(wg.sigmoid(Y) * t / t, dim=N)",
    "a count under a mask": "wg.sum(wg.where(wg.index(N) < wg.index(M), X, -inf) - wg.max(A, dim=K) > 0, dim=N)",
    "a softmax over nothing": "wg.sum(wg.softmax(X * wg.index(J), dim=J) * Y, dim=J) + X",
    "a product that equals its maximum": "s = wg.mma(A, B) + X; wg.where(s == wg.max(s, dim=N), s, 0.0)",
    "a maximum of a ranking": "wg.max(wg.topk(X, dim=N, into=K)[0], dim=M)",
    "a softmax beside its total": "wg.softmax(X, dim=N) * wg.logsumexp(X, dim=N)",
    "a guarded maximum that counts": "m = wg.max(X, dim=N); wg.exp(X - wg.where(m == -inf, 0.0, m))",
    "a guarded total under a mask that its maximum lacks": (
        f"{WEIGHTS}; t = wg.sum(wg.where(wg.index(N) < wg.index(M), w, 0.0), dim=N); g = wg.where(t == 0, 1.0, t);"
        " wg.log(g) + wg.max(X, dim=N)"
    ),
    "a guarded total under a mask that its dividend lacks": (
        f"{WEIGHTS}; t = wg.sum(wg.where(wg.index(N) < wg.index(M), w, 0.0), dim=N); w / wg.where(t == 0, 1.0, t)"
    ),
    "a second mask": (
        "c = wg.index(N) <= wg.index(M); wg.sum(wg.where(c, wg.softmax(wg.where(c, X, -inf), dim=N), 0.0) * Y, dim=N)"
    ),
    "a second mask with dropout, on a row of only -inf": (
        "c = wg.index(N) < wg.index(M); kept = c & (wg.random(7, wg.index(M), wg.index(N)) < 0.7);"
        " wg.sum(wg.where(kept, wg.softmax(wg.where(c, X, -inf), dim=N), 0.0) * Y, dim=N)"
    ),
    "a random mask that leaves a row only -inf": (
        "c = wg.random(7, wg.index(M), wg.index(N)) < 0.03;"
        " wg.sum(wg.where(c, wg.softmax(wg.where(c, X, -inf), dim=N), 0.0) * Y, dim=N)"
    ),
    "a take of a log-softmax": "wg.take(1 - (X - wg.logsumexp(X, dim=N)), at={N: wg.index(M) * 7 - 2})",
    "a roll": "wg.read(x, at={N: (3 - wg.index(N)) % wg.size(N)}) * Y",
    "a roll before a product": "wg.mma(wg.read(x, at={N: (wg.index(N) + 25) % wg.size(N)}), wg.read(b), dim=N)",
    "one row of only -inf": (
        "s = wg.where(wg.index(N) < 0, wg.sum(X, dim=M), -inf); w = wg.exp(s - wg.max(s, dim=N));"
        " wg.sum(w * wg.tanh(w), dim=N)"
    ),
    "a sum over groups that a term lacks": "wg.sum(wg.sum(X, dim=N % 4) + wg.sum(Y, dim=N), dim=N / 4)",
    "a long scan of groups": "wg.cumsum(wg.sum(X, dim=N % 2), dim=N / 2, decay=0.5, reverse=True)",
    "a take along groups": "wg.take(wg.sum(X, dim=N % 2), at={N / 2: wg.index(K) + 2})",
}


def case_of(text, settings):
    tensors = {
        name: Tensor(dims, "f32", seed, "smooth", needs_gradient=True)
        for seed, (name, dims) in enumerate(TENSORS.items())
    }
    *lines, last = text.replace("wg.mma(A, B)", "wg.mma(A, wg.read(b), dim=K)").split("; ")
    lines = [*(f"{name.upper()} = wg.read({name})" for name in "xya"), *lines, f"result = {last}"]
    names = namespace(Eager(Run(SIZES))) | {name: x.stored(x.elements(SIZES)) for name, x in tensors.items()}
    exec("\n".join(lines), names)
    results = (("result", names["result"].dims, names["result"].dtype),)
    return Case(f"regression_{len(settings)}", tuple(lines), results, SIZES, tensors, {"j": 0}, settings)


@pytest.mark.parametrize("name", ["traced", pytest.param("cpu", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("fault", FAULTS)
def test_it_equals_its_eager_evaluation(fault, name):
    for case in (case_of(FAULTS[fault], {}), case_of(FAULTS[fault], SMALL)):
        expected = expectation(case)
        assert ("x" in expected or "only -inf" in fault) and check(case, expected, name)


def test_a_whole_ranking_fits_whatever_the_class_of_its_size():
    N, K = wg.dims("N K")

    @wg.function
    def ranked(x: wg.Memory[N], count: wg.Size[K]) -> wg.Memory[K]:
        return wg.topk(wg.read(x, at={N: wg.index(N) // 2}), dim=N, into=K)[0]

    x = torch.tensor([3.0, 1, 2, 0, 0], requires_grad=True)
    (best := ranked(x, 5)).sum().backward()
    assert (best.tolist(), x.grad.tolist()) == ([3, 3, 2, 1, 1], [2, 2, 1, 0, 0])
    with pytest.raises(wg.Error, match=r"cannot take 7 \(K\) of 5 \(N\)"):
        ranked(x, 7)


def test_a_function_prints_whole_values_in_each_simulated_call(capsys):
    (M,) = wg.dims("M")

    @wg.function
    def shown(x: wg.Memory[M]) -> wg.Memory[()]:
        wg.print(wg.read(x) * 2)
        return wg.sum(wg.read(x), dim=M)

    with wg.simulate("sm_80"):
        assert [shown(torch.arange(3.0)).item() for _ in range(2)] == [3, 3]
    printed = capsys.readouterr().out
    assert [printed.count(text) for text in ("f32[M=0:3]", "wg.print(wg.read(x) * 2)", "[0. 2. 4.]")] == [2, 2, 2]
    with pytest.raises(wg.Error, match=r"only under `with wg.simulate(.|\n)*wg.print\(wg.read"):
        shown(torch.arange(3.0))
