"""`wg.function`: its parameters and results, inlining, bad input, and what makes a later call short."""

import copy
import io
import math
import pickle
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from small_functions import K, Layer, M, N, assert_alike, exact_softmax, leaves, linear, softmax, three
from support import assert_equal, meta, refused

import wavegen as wg
from wavegen.functions import plans
from wavegen.functions.routine import Routine
from wavegen.functions.serial import from_text, to_text
from wavegen.functions.sharding import shardable_dims
from wavegen.ir import ScheduleError
from wavegen.language.kernel import Kernel
from wavegen.planning import Limits
from wavegen.runtime.calling.cache import own_files
from wavegen.targets import TARGETS

S, D = wg.dims("S D")
SHIFT = 1.0


def _shifted(x: wg.Memory[M]) -> wg.Memory[M]:
    return wg.read(x) + SHIFT


shifted = wg.function(_shifted)


@wg.function
def scaled(scale: float, x: wg.Memory[M], bias: wg.Memory[M] = None, *, negated=False) -> wg.Memory[M]:
    y = wg.read(x) * scale if bias is None else wg.read(x) * scale + wg.read(bias)
    return -y if negated else y


@pytest.mark.thinned
def test_a_call_on_each_machine(machine):
    for _ in range(2):  # the second is warm
        assert_alike(softmax, exact_softmax, *leaves((5, 8), 8, device=machine.device))


@pytest.mark.sweep
@pytest.mark.parametrize("rows, columns", [(0, 8), (5, 0), (1, 1)])
def test_dims_that_are_empty_or_short(rows, columns):
    for _ in range(2):
        assert_alike(softmax, exact_softmax, *leaves((rows, columns), columns))


def test_a_plan_that_the_machine_refuses_gives_way_to_a_smaller_one():
    def refusing(plan):
        tried.append(plan)
        if not plan.steps[0].roles.loops:
            raise ScheduleError("too large")

    routine, args = softmax._trace((torch.float32, torch.float32, 1.0), {}, None).routine, (None, None, 1.0)
    for attempts in (2, 1):
        tried = []
        routine.plans.attempt(args, {"M": 512, "N": Limits().row}, replace(TARGETS["sm_80"], name="small"), refusing)
        assert len(tried) == attempts


def test_results_follow_their_annotations():
    @wg.function
    def parts(x: wg.Memory[M, N], rows: wg.Size[K]) -> "tuple[wg.Memory[N, M, wg.f16], wg.Memory[()]]":
        return wg.read(x), wg.size(K)

    x = torch.randn(5, 8)
    turned, count = parts(x, 7)
    assert turned.is_contiguous() and turned.dtype == torch.float16 and count.shape == ()
    assert_equal(turned, x.T.half())
    assert count.item() == 7


def test_scalars_constants_and_absent_tensors():
    x = torch.arange(1.0, 9.0)
    for _ in range(2):
        for scale in (2.0, 0.0, -0.0):
            assert_equal(1 / scaled(scale, x), 1 / (x * scale))
        assert_equal(scaled(2, bias=x, x=x, negated=True), -3 * x)
        assert_equal(scaled(2, x, x + 1, negated=True), -3 * x - 1)


def test_a_warm_call_only_replays(hardware):
    x, weight = torch.randn(5, 8, device=hardware.device), torch.randn(8, device=hardware.device)
    softmax(x, weight)
    x, gone = torch.randn_like(x), weakref.ref(x)
    with mock.patch.object(Kernel, "__call__", None), mock.patch.object(Routine, "launch", None):
        torch.testing.assert_close(softmax(x, weight), exact_softmax(x, weight))
    assert gone() is None
    assert softmax(x.requires_grad_(), weight).requires_grad


def test_it_follows_python_state_through_an_inlined_function(monkeypatch):
    @wg.function
    def outer(x: wg.Memory[M]) -> wg.Memory[M]:
        return shifted(x)

    x = torch.arange(8.0)
    for shift in (1.0, 1.0, 2.0):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        assert_equal(shifted(x), x + shift)
        assert_equal(outer(x), x + shift)


def test_inlining_matches_dims_by_position():
    @wg.function
    def turned(x: wg.Memory[N, M], weight: wg.Memory[M], scale: float) -> wg.Memory[N, M]:
        return softmax(x, weight, scale)

    x, weight = torch.randn(5, 8), torch.randn(8)
    assert len(turned.compile(x, weight, 3.0).kernels) == 1
    assert_alike(turned, exact_softmax, x, weight, 3.0)


def test_two_dims_of_an_inlined_function_may_be_one_of_its_caller():
    @wg.function
    def earlier(a: wg.Memory[M], b: wg.Memory[N]) -> wg.Memory[M]:
        return wg.sum(wg.where(wg.index(N) <= wg.index(M), wg.read(a) * wg.read(b), 0.0), dim=N)

    @wg.function
    def both(x: wg.Memory[S]) -> wg.Memory[S]:
        return earlier(x, x) + wg.read(x)

    for _ in range(2):
        assert_alike(both, lambda x: x * x.cumsum(0) + x, *leaves(8))


@pytest.mark.sweep
def test_inlining_with_groups_sizes_constants_and_several_results():
    @wg.function
    def inner(
        x: wg.Memory[M, N], steps: wg.Memory[M, N / 4], k: wg.Size[K], *, depth=1
    ) -> tuple[wg.Memory[M, K], wg.Memory[M]]:
        if depth:
            return inner(x, steps, k, depth=depth - 1)
        sums = wg.cumsum(wg.read(x) * wg.read(steps), dim=N)
        return wg.topk(sums, dim=N, into=K)[0], wg.mean(wg.max(sums, dim=N % 4), dim=N / 4) + k

    @wg.function
    def outer(x: wg.Memory[N, M], steps: wg.Memory[N, M / 4], k: wg.Size[S]) -> tuple[wg.Memory[N, S], wg.Memory[N]]:
        return inner(x, steps, k)

    x, steps = torch.randn(5, 8), torch.randn(5, 2)
    sums = (x * steps.repeat_interleave(4, 1)).cumsum(1)
    torch.testing.assert_close(outer(x, steps, 2), (sums.topk(2).values, sums.view(5, 2, 4).amax(2).mean(1) + 2))


def test_arguments_that_were_one_tensor_at_first():
    a, b = torch.randn(8), torch.randn(8)
    for pair in ((a, a), (a, b), (b, b)):
        assert_equal(three(*pair)[0], pair[0] * pair[1])


def test_bad_inlining():
    def traced(body):
        def outer(x: wg.Memory[S, D], row: wg.Memory[S]) -> wg.Memory[S, D]:
            return body(x, row)

        wg.function(outer)(meta(5, 8), meta(5))

    for body, complaint in [
        (lambda x, row: softmax(wg.read(x), row), "x takes one of its wg.Memory parameters"),
        (lambda x, row: softmax(row, row), r"x must have rank 2"),
        (lambda x, row: softmax(x, row), "dim N is D in x, but S in weight"),
        (lambda x, row: scaled(wg.read(row), row), r"scale must be a float, not f32\[S\]"),
        (lambda x, row: linear(x, x), "two dims that are both S"),
    ]:
        with refused(complaint, "lambda x, row"):
            traced(body)

    @wg.kernel(grid={M: 32})
    def kernel(x: wg.Memory[M]):
        wg.write(shifted(x), x)

    with refused("a kernel cannot call the function _shifted", "shifted(x)"):
        kernel(torch.ones(8))


BAD_BODIES = {
    "wg.write": lambda x: wg.write(wg.read(x), x),
    "atomics": lambda x: wg.atomic_add(wg.read(x), x),
    "wg.iterate": lambda x: wg.iterate(M, init=0.0)(abs),
    "wg.when": lambda x: wg.when(wg.size(M) > 1)(int),
    r"has dims \[\], but its annotation says \[M\]": lambda x: wg.sum(wg.read(x), dim=M),
    "torch's functions and tensors cannot be traced": lambda x: torch.exp(wg.read(x)),
    "cannot be traced": lambda x: torch.ones(8) * wg.read(x),
    "read a wg.Memory with wg.read": lambda x: torch.exp(x),
    "use wg's functions": lambda x: torch.nn.functional.softmax(wg.read(x), 0),
}


@pytest.mark.parametrize("complaint", BAD_BODIES)
def test_bad_bodies(complaint):
    @wg.function
    def bad(x: wg.Memory[M], *, body) -> wg.Memory[M]:
        return body(x)

    with refused(complaint, "lambda x:"):
        bad(torch.ones(8), body=BAD_BODIES[complaint])


def test_bad_definitions():
    def bare(x: wg.Memory[M]):
        return wg.read(x)

    def tensor(x: wg.Memory[M]) -> tuple[torch.Tensor]:
        return wg.read(x)

    def untyped(x) -> wg.Memory[M]:
        return wg.read(x)

    for function, complaint in [
        (bare, "annotate what"),
        (tensor, "annotate what"),
        (untyped, "annotate the parameter x"),
    ]:
        with refused(complaint, f"def {function.__name__}"):
            wg.function(function)
    with refused("takes a Python function, not int"):
        wg.function(3)


@pytest.mark.parametrize("tracked", [False, True])
def test_bad_arguments(tracked):
    x, weight = torch.ones(5, 8, requires_grad=tracked), torch.ones(8)
    for args, complaint in [
        ((x, weight[1:]), "N is 8 in x, but 7 in weight"),
        ((x, x), "weight must have rank 1"),
        ((x, [1.0]), "weight must be a torch.Tensor"),
        ((x, weight.double()), "weight is torch.float64"),
        ((x, weight.to("meta")), "must share a device"),
        ((x, weight.to_sparse()), "weight has the layout"),
        ((x, weight, "half"), "scale must be a float"),
        ((x,), "missing the argument weight"),
        ((None, None), "needs a tensor"),
    ]:
        with refused(complaint, "softmax(*args)"):
            softmax(*args)


def test_compile_gives_both_passes_and_the_plan():
    x, weight = meta(5, 8), meta(8)
    inference = softmax.compile(x, weight, target="sm_90a")
    assert len(inference.kernels) == 1 and inference.backward_kernels == [] and "backward" not in str(inference)
    training = softmax.compile(x.requires_grad_(), weight, target="sm_90a")
    assert "softmax_backward" in training.backward_kernels[0].graph and training.formula.startswith("formula softmax")
    assert "kept for the backward pass:\n  x: f32[M, N], 160 bytes\n" in str(training)
    assert "grid [M]" in str(training)


def test_a_formula_and_its_plan_survive_as_text():
    @wg.function
    def odd(x: wg.Memory[M, N], steps: wg.Memory[M, N / 4]) -> wg.Memory[M, N]:
        running = wg.scan(lambda a, b: wg.maximum(a, b), wg.read(x) * wg.read(steps), dim=N)
        return wg.where(running > -0.0, wg.take(running, at={N: wg.index(N) ^ 1}), -math.inf)

    plan = odd.compile(meta(5, 8), meta(5, 2))._passes["forward"].plan
    again = from_text(text := to_text(plan))
    assert to_text(again) == text and str(again.formula) == str(plan.formula)
    with pytest.raises(ValueError, match="no record"):
        from_text('["os:system", "true"]')
    with pytest.raises(wg.Error, match="damaged, or of another version"):
        torch.ops.wavegen.function("odd:formula0:0:AAAA", [torch.ones(1)], [], [], [], [])


def test_plans_are_kept_on_disk(monkeypatch, tmp_path):
    def planned():
        with mock.patch.dict(Routine._known, clear=True), mock.patch.object(plans, "plan", wraps=plans.plan) as plan:
            return str(wg.function(_shifted).compile(meta(8))), plan.call_count

    monkeypatch.setenv("WAVEGEN_CACHE_DIR", str(tmp_path))
    text, count = planned()
    assert count == 1 and planned() == (text, 0)
    (entry,) = own_files("plan")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert planned() == (text, 1)


def test_a_module_that_holds_one_is_copied_and_saved():
    layer, x, file = Layer(), torch.randn(5, 8), io.BytesIO()
    layer.others = [shifted, three]
    torch.save(layer, file)
    file.seek(0)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), torch.load(file, weights_only=False)):
        with torch.no_grad():
            assert_equal(other(x), layer(x))
        assert other.function is softmax and other.others[0].__wrapped__ is _shifted


def test_meta_tensors_launch_nothing():
    x, weight = meta(50, 80).requires_grad_(), meta(80).requires_grad_()
    with mock.patch.object(Kernel, "__call__", None):
        (out := softmax(x, weight)).sum().backward()
    assert out.is_meta and out.shape == x.grad.shape == (50, 80) and weight.grad.shape == (80,)


SHARDABLE = {
    "plain": (lambda x: wg.exp(wg.read(x)), "MN"),
    "reduced": (lambda x: wg.softmax(wg.read(x), dim=N), "M"),
    "contracted": (lambda x: wg.read(x) * wg.mma(wg.read(x), wg.read(x), dim=M), "N"),
    "scanned": (lambda x: wg.cumsum(wg.read(x), dim=N), "M"),
    "addressed": (lambda x: wg.read(x) + wg.read(x, at={M: 0}), "N"),
    "taken": (lambda x: wg.read(x) + wg.take(wg.read(x), at={N: 0}), "M"),
    "renamed": (lambda x: wg.rename(wg.read(x), {M: N, N: M}), ""),
    "grouped": (lambda x: wg.read(x) / wg.max(wg.read(x), dim=N % 4), "M"),
    "indexed": (lambda x: wg.read(x) + wg.index(M), "N"),
    "sized": (lambda x: wg.read(x) / wg.size(N), "M"),
}


@pytest.mark.parametrize("name", SHARDABLE)
def test_which_dims_can_be_sharded(name):
    body, expected = SHARDABLE[name]

    @wg.function
    def function(x: wg.Memory[M, N]) -> wg.Memory[M, N]:
        return body(x)

    assert shardable_dims(function._trace((torch.float32,), {}, None).routine.formula) == set(expected)
