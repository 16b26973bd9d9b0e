"""Bare kernels, ops and the library under `torch.compile` and torch's other tracers."""

from dataclasses import dataclass
from functools import partial

import numpy
import pytest
import torch
from support import assert_equal
from sweeps import sweeps
from torch.fx.experimental.proxy_tensor import make_fx

import wavegen as wg
from wavegen import functional as F

(M,) = wg.dims("M")
SHIFT = 0.0
WRITES_BOTH = False


def _identity(x):
    return x


@wg.kernel(grid={M: 32})
def affine(x: wg.Memory[M], y: wg.Memory[M], scale: float = 2.0, bias: wg.Memory[M] = None, *, then=_identity):
    wg.write(then(wg.read(x) * scale + (SHIFT if bias is None else wg.read(bias))), y)
    if WRITES_BOTH:
        wg.write(wg.read(x) + 1, x)


@wg.kernel(grid={M: 32})
def count(y: wg.Memory[M], length: wg.Size[M], start: int, negated: bool, *, step=1):
    position = wg.index(M) * step + start
    wg.write(wg.where(negated, -position, position), y)


def _doubled(x, kernel=affine, **options):
    y = torch.empty_like(x)
    kernel(x, y, **options)
    return y


double = affine.as_op("tests::affine", returns="y", backward=lambda d_y, x, y, scale, bias: {"x": _doubled(d_y)})
double_into = affine.as_op("tests::affine_into", updates="y")


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return _doubled(x)

    @staticmethod
    def backward(context, d_y):
        return _doubled(d_y)


@dataclass
class Adder:
    amount: float
    __hash__ = object.__hash__

    def __call__(self, x):
        return x + self.amount


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def _compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def _whole(length=40, device="cpu"):
    return torch.randint(1, 9, (length,), device=device).float()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", *sweeps("inductor")])
def test_one_graph_launches_kernels_at_every_length(hardware, backend):
    def several(x, out):
        y = _doubled(x, bias=x)
        affine(y, y, scale=3.0)
        affine(y[1:], out[:-1])
        return y

    compiled = _compiled(several, backend, dynamic=True)
    for length in (40, 77):
        x, out = _whole(length, hardware.device), torch.zeros(length, device=hardware.device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_equal(compiled(x, out), 9 * x)
        assert_equal(out, torch.cat([18 * x[1:], x.new_zeros(1)]))


def test_a_mask_in_each_form(hardware):
    @wg.kernel(grid={M: 32})
    def select(x: wg.Memory[M], mask: wg.Memory[M], y: wg.Memory[M]):
        wg.write(wg.where(wg.read(mask), wg.read(x), 0.0), y)

    def selected(x, mask):
        select(x, mask, y := torch.empty_like(x))
        return y

    x = _whole(40, hardware.device)
    for mask in (x > 4, wg.BlockMask(x > 4), wg.BlockMask(x > 4).frozen()):
        assert_equal(_compiled(selected)(x, mask), x * (x > 4))


def test_scalars_and_sizes():
    def counted(y, start, negated):
        count(y, y.shape[0], start, negated, step=y.shape[0])
        return _doubled(y.float(), scale=1 / numpy.sqrt(4))

    compiled = _compiled(counted, dynamic=True)
    for length, start, negated in [(40, 3, False), (41, 5, True), (41, 2**40, False)]:
        y, expected = torch.zeros(length).long(), (torch.arange(length) * length + start) * (-1 if negated else 1)
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            assert_equal(compiled(y, start, negated), expected.float() / 2)
        assert_equal(y, expected)


@pytest.mark.parametrize("function", [double, Double.apply], ids=["as_op", "Function"])
def test_a_backward_pass_launches_a_kernel(hardware, function):
    x, d_y = _whole(40, hardware.device).requires_grad_(), _whole(40, hardware.device)
    y = _compiled(lambda x: function(x * 3))(x)
    assert_equal(y, 6 * x)
    assert_equal(torch.autograd.grad(y, x, d_y)[0], 6 * d_y)


def test_each_kernel_and_constant_gets_its_own_call():
    def adding(amount):
        return lambda x: x + amount

    x, compiled = _whole(), _compiled(lambda x, kernel, then: _doubled(x, kernel, then=then))
    tuned = wg.autotune(affine, [{"grid": {M: 16}}])
    for make in (adding, Adder, lambda amount: Adder(amount).__call__, lambda amount: partial(Adder(amount))):
        torch._dynamo.reset()
        for amount in (1.0, 2.0):
            assert_equal(compiled(x, affine, make(amount)), 2 * x + amount)
    assert_equal(compiled(x, tuned, _identity), 2 * x)


def test_a_schedule_and_a_constant_made_in_compiled_code():
    def inline(x, amount):
        return _doubled(x, affine.configure(grid={M: 16}), then=lambda y: y + amount)

    x, compiled = _whole(), _compiled(inline)
    for amount in (1, 2):
        assert_equal(compiled(x, amount), 2 * x + amount)


@pytest.mark.parametrize("function", [_doubled, double], ids=["bare", "as_op"])
def test_compiled_code_sees_a_global_change(function, monkeypatch):
    def shifting(x, shift):
        global SHIFT
        SHIFT = shift
        return function(x)

    x, compiled = _whole(), _compiled(lambda x: function(x))
    for shift in (1.0, 2.0):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        assert_equal(compiled(x), 2 * x + shift)
    with pytest.raises(Exception, match=r"what the compiled function changes \(SHIFT\)"):
        _compiled(shifting)(x, 0.0)
    for shift in (0.0, 1.0):
        assert_equal(torch.compile(shifting, backend="aot_eager")(x, shift), 2 * x + shift)


def test_compiled_code_that_changes_or_makes_a_constant():
    def changing(x, adder, amount):
        adder.amount = amount
        return _doubled(x, then=adder)

    def counting(x, adder):
        adder.calls = 1
        return _doubled(x, then=adder)

    x, adder = _whole(), Adder(0.0)
    for amount in (1.0, 2.0):
        assert_equal(torch.compile(changing, backend="aot_eager")(x, adder, amount), 2 * x + amount)
    assert_equal(torch.compile(lambda x: _doubled(x, then=Adder(1.0)), backend="aot_eager")(x), 2 * x + 1)
    assert_equal(_compiled(counting)(x, adder), 2 * x + 2)


def test_a_graph_refuses_a_kernel_that_has_begun_to_write_elsewhere(monkeypatch):
    x, compiled = _whole(), _compiled(_doubled)
    compiled(x)
    monkeypatch.setitem(globals(), "WRITES_BOTH", True)
    with pytest.raises(wg.Error, match="now writes to x"):
        compiled(x)


def test_bad_calls_in_compiled_code():
    x = _whole()
    for call, complaint in [
        (lambda: affine(x, x[1:]), "M is 40 in x, but 39 in y"),
        (lambda: affine(x, 3), "y must be a torch.Tensor"),
        (lambda: affine(x, x, "two"), "scale must be a float"),
        (lambda: affine(x, x, fast=True), "no parameter fast"),
        (lambda: affine(x, torch.ones(40, requires_grad=True)), "y requires grad"),
    ]:
        torch._dynamo.reset()
        with pytest.raises(wg.Error, match=complaint):
            torch.compile(call, backend="aot_eager")()


def _exported(function, x, **options):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    return torch.export.export(module, (x,), **options).module()


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "pre_dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "symbolic": lambda function, x: make_fx(function, tracing_mode="symbolic")(x),
    "export": _exported,
    "strict export": partial(_exported, strict=True),
    "jit": lambda function, x: torch.jit.trace(function, x, check_trace=False),
}
TRACED = {
    "bare": (lambda x: _doubled(x), lambda x: 2 * x),
    "returns": (lambda x: double(x), lambda x: 2 * x),
    "updates": (lambda x: _doubled(x, double_into), lambda x: 2 * x),
    "library": (lambda x: F.matmul(x[:, None], x[None]), lambda x: x[:, None] * x),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("name", TRACED)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_records_the_call(tracer, name):
    (function, reference), x, other = TRACED[name], _whole(), _whole()
    function(x)  # a warm call takes the shortest way
    if (tracer, name) == ("jit", "bare"):
        with pytest.raises(wg.Error, match="torch.jit.trace cannot record"):
            TRACERS[tracer](function, x)
    else:
        assert_equal(TRACERS[tracer](function, x)(other), reference(other))
