"""Sums that workgroups add to memory: the kernels that do so, the plans that have them, and torch's switch."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import assert_equal, blank, normal, refused, whole_numbers
from test_formula_examples import CASES, both_passes
from test_plans import half
from torch.nn.attention import SDPBackend

import wavegen as wg
from benchmarks.case import check
from benchmarks.formulas import plans
from examples.formulas import attention, norms, references
from wavegen.functions.plans import Plans
from wavegen.planning import Plan
from wavegen.planning.order import trading_order

M, N, D, T, Twin = wg.dims("M N D T Twin")
BF16 = torch.bfloat16


@wg.kernel(grid={N: 128}, loop={M: 64})
def both_ways(x: wg.Memory[M, D], y: wg.Memory[N, D], by_m: wg.Memory[M, D], by_n: wg.Memory[N, D], *, causal: bool):
    columns = wg.read(y)

    @wg.iterate(M, init=0.0, where=(lambda: wg.index(N) <= wg.index(M)) if causal else None)
    def total(acc):
        rows = wg.read(x)
        weights = (wg.mma(rows, columns) + 1).to(x.dtype)  # not 0 past either end
        wg.atomic_add(wg.mma(weights, columns, dim=N), by_m)
        return wg.mma(weights, rows, acc)

    wg.write(total, by_n)


def check_both_ways(machine, kernel, depth, causal):
    x, y = (whole_numbers(length, depth, dtype=BF16, low=-1, high=2) for length in (200, 300))
    weights = x.double() @ y.double().T + 1
    weights = weights.tril() if causal else weights
    by_m, by_n = blank(200, depth).zero_(), blank(300, depth)
    machine.run(kernel, x, y, by_m, by_n, causal=causal)
    assert_equal(by_m, weights @ y.double())
    assert_equal(by_n, weights.T @ x.double())


@pytest.mark.thinned
@pytest.mark.parametrize("depth, causal", [(128, True), (64, False)])
def test_an_operand_that_is_summed_both_ways(machine, depth, causal):
    check_both_ways(machine, both_ways, depth, causal)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {"loop": {M: 128}},
        {"loop": {M: 48}},
        {"grid": {N: 64}},
        {"grid": {N: 192}},
        {"producer": False},
        {"pipeline": False},
        {"stages": 1},
        {"staged_writes": False},
    ],
    ids=str,
)
def test_the_same_under_other_schedules(hopper, options):
    check_both_ways(hopper, both_ways.configure(**options), 64, True)


@wg.kernel(grid={M: 64})
def diagonal(x: wg.Memory[M, D], y: wg.Memory[M, D], out: wg.Memory[M]):
    products = wg.mma(wg.read(x), wg.rename(wg.read(y), {M: Twin}))
    wg.write(products, out, at={M: wg.where(wg.index(M) == wg.index(Twin), wg.index(M), -1)})


@pytest.mark.thinned
def test_a_diagonal_is_all_that_is_written(machine):
    x, y, out = whole_numbers(150, 32, dtype=BF16), whole_numbers(150, 32, dtype=BF16), blank(150)
    x[3, 0], y[70, 1] = torch.nan, torch.inf  # these fill a row and a column of the products
    machine.run(diagonal, x, y, out)
    assert_equal(out, (x.double() * y.double()).sum(1))


def _backward_plan(depth=128):
    """The products that each loop carries, and how many tensors are added to."""
    x = half(4, 16, 4096, depth).requires_grad_()
    text = str(attention.attention.compile(x, x, x, 0.1, causal=True, target="sm_90a")).split("\nbackward:")[1]
    return [loop.count("carries mma") for loop in text.split("where bool[M, N]")[1:]], text.count("adds to")


@pytest.fixture
def deterministic():
    yield partial(torch.use_deterministic_algorithms, True)
    torch.use_deterministic_algorithms(False)


def test_five_products_only_where_order_may_be_traded(deterministic, monkeypatch):
    monkeypatch.setattr(Plan, "compile", lambda *args: [])
    seven = [1, 2], 0
    assert _backward_plan() == seven
    with trading_order():
        assert _backward_plan() == ([2], 1)
        assert _backward_plan(256) == seven
        deterministic()
        assert _backward_plan() == seven


@pytest.fixture
def long_plans(monkeypatch):
    """Small calls get the plans of long ones. Gives the text of each plan that runs."""
    classes, run, texts = Plans.classes, Plan.run, []

    def longer(self, sizes):
        return classes(self, {dim: 4096 if dim in ("M", "N") else size for dim, size in sizes.items()} | {"B": 64})

    def noted(self, args, sizes, like):
        texts.append(self.describe(sizes))
        return run(self, args, sizes, like)

    monkeypatch.setattr(Plans, "classes", longer)
    monkeypatch.setattr(Plan, "run", noted)
    return texts


def check_added(machine, name, texts):
    function, tensors, others, constants = CASES[name](torch.float32 if machine.name == "cpu" else BF16)
    tensors = [x.to(machine.device) for x in tensors]
    with trading_order():
        actual = both_passes(function, others, *tensors, **constants)
    assert re.search("adds to .*(temporary|gradient0)", texts[-1])
    check(actual, partial(both_passes, getattr(references, function.__name__), others, **constants), tensors)


def test_gradients_with_five_products(hopper, long_plans):
    check_added(hopper, "attention", long_plans)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["causal", "alibi", "sink", "documents", "relative", "sigmoid", "pair bias"])
def test_those_of_each_variant(machine, name, long_plans):
    check_added(machine, name, long_plans)


def test_a_norm_sums_its_weights_gradients_in_parts(hopper):
    tensors = [normal(*shape).to(hopper.device) for shape in ((4100, 72), (72,), (72,))]
    leaves = [x.detach().requires_grad_() for x in tensors]
    (kernel,) = norms.layer_norm.compile(*leaves, target="sm_90a").backward_kernels
    assert kernel.schedule.splits > 1
    assert len(norms.layer_norm.compile(*leaves, target="cpu").backward_kernels) == 2  # whose cores share no loop
    check(both_passes(norms.layer_norm, [], *tensors), partial(both_passes, references.layer_norm, []), tensors)


@wg.function
def embedding(table: wg.Memory[T, D], ids: wg.Memory[M]) -> wg.Memory[M, D]:
    return wg.read(table, at={T: wg.read(ids)})


def test_a_scatter_is_refused_under_torch_s_switch(deterministic):
    table, ids = whole_numbers(5000, 8).requires_grad_(), torch.randint(20, (40,))
    expected = ids.bincount(minlength=5000)[:, None].expand(5000, 8)

    def gradient():
        return torch.autograd.grad(embedding(table, ids), table, torch.ones(40, 8))[0]

    assert_equal(gradient(), expected)
    deterministic(warn_only=True)
    with pytest.warns(UserWarning, match="embedding_backward adds floats in no fixed order"):
        assert_equal(gradient(), expected)
    deterministic()
    assert_equal(embedding(table, ids), table[ids])
    with refused("use_deterministic_algorithms", "wg.read(ids)"):
        gradient()


@pytest.mark.sweep
def test_the_race_of_the_plans():
    def race(contenders):
        return [float(len(call())) + place for place, call in enumerate(contenders)]

    case = plans.CASES[3]
    small = replace(case.forward, inputs=lambda: [normal(1, 2, 200, 32, dtype=BF16) for _ in range(3)])
    case = replace(case, forward=small, race=race, backend=SDPBackend.MATH)
    case.warm()
    (result,) = case.measure()
    assert (len(plans.CASES), result.ratio, result.others) == (18, 2, {"seven products": 4, "the library": 5})
