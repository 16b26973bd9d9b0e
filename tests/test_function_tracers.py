"""`wg.function` under `torch.compile`, `torch.export` and the other tracers."""

import subprocess
import sys

import pytest
import torch
from small_functions import Layer, M, assert_alike, exact_softmax, leaves, linear, softmax
from support import assert_equal
from sweeps import sweeps
from torch.fx.experimental.proxy_tensor import make_fx

import wavegen as wg

SHIFT = 1.0
BACKENDS = ["eager", "aot_eager", *sweeps("inductor")]


@wg.function
def counted(x: wg.Memory[M], length: wg.Size[M], start: int, negated: bool, *, step=1) -> wg.Memory[M]:
    position = wg.index(M) * step + start + SHIFT
    return wg.read(x) * wg.where(negated, -position, position)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_graph_serves_every_length(hardware, backend):
    function = compiled(lambda x, weight: softmax(x, weight), backend, dynamic=True)
    for rows in (5, 7):
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_alike(function, exact_softmax, *leaves((rows, 8), 8, device=hardware.device))


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_scalars_sizes_and_changes_to_python_state(backend, monkeypatch):
    function = compiled(lambda x, start, negated: counted(x, len(x), start, negated, step=2), backend, dynamic=True)
    for length, start, negated, shift in [(7, 3, False, 1.0), (8, 5, True, 1.0), (8, 5, True, 2.0)]:
        monkeypatch.setitem(globals(), "SHIFT", shift)
        expected = (torch.arange(length) * 2 + start + shift) * (-1 if negated else 1)
        assert_equal(function(torch.ones(length), start, negated), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_graph_serves_every_value_of_a_float(backend):
    function = compiled(lambda x, weight, scale: softmax(x, weight, scale), backend)
    for call, scale in enumerate((0.5, 0.7, 2.0, -1.0)):
        with torch._dynamo.config.patch(error_on_recompile=call > 1):
            assert_alike(function, exact_softmax, *leaves((5, 8), 8), scale)


def test_a_change_that_leaves_the_formula_compiles_nothing(monkeypatch):
    function, x = compiled(lambda x: counted(x, 8, 5, True, step=2), "eager"), torch.ones(8)
    before = function(x)
    monkeypatch.setitem(globals(), "SHIFT", torch.tensor(1.0).numpy()[()])
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_equal(function(x), before)


def test_autocast_and_inference_mode_in_compiled_code():
    x, function = torch.randint(-3, 4, (8, 8)).float(), compiled(linear)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        torch.testing.assert_close(function(x, x + 1), x @ (x + 1).T)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_transforms_in_compiled_code(backend):
    def for_each_sample(f):
        return torch.vmap(torch.func.grad(lambda *args: f(*args).square().sum(), 1), (1, None))

    function = compiled(for_each_sample(softmax), backend)
    assert_alike(function, for_each_sample(exact_softmax), torch.randn(5, 3, 8), torch.randn(8))


@pytest.mark.sweep
@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_whole_step_is_compiled_with_a_float_that_changes(backend):
    @torch.compile(backend=backend, dynamic=True)
    def step(x, weight, scale, upstream):
        softmax(x, weight, scale).backward(upstream)

    for scale in (0.5, 2.0, -1.0):
        (x, weight), upstream = leaves((5, 8), 8), torch.randn(5, 8)
        step(x, weight, scale, upstream)
        expected = torch.autograd.grad(exact_softmax(x, weight, scale), [x, weight], upstream)
        torch.testing.assert_close((x.grad, weight.grad), expected)


@pytest.mark.sweep
def test_bad_calls_in_compiled_code():
    x, weight = torch.ones(5, 8), torch.ones(8)
    for call, complaint in [
        (lambda: softmax(x, 3), "weight must be a torch.Tensor"),
        (lambda: softmax(x, weight, fast=True), "no parameter fast"),
        (lambda: softmax(x, weight[1:]), "N is 8 in x, but 7 in weight"),
    ]:
        torch._dynamo.reset()
        with pytest.raises((wg.Error, torch._dynamo.exc.TorchRuntimeError), match=complaint):
            torch.compile(call, backend="eager")()


def exported(layer, x, **options):
    return torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}], **options)


TRACERS = {
    "export": lambda layer, x: exported(layer, x).module(),
    "strict export": lambda layer, x: exported(layer, x, strict=True).module(),
    "decomposed": lambda layer, x: exported(layer, x).run_decompositions().module(),
    "make_fx": lambda layer, x: make_fx(layer)(x),
    "jit": lambda layer, x: torch.jit.trace(layer, x, check_trace=False),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name != "export")) for name in TRACERS]
)
def test_a_recorded_program_trains(name):
    layer = Layer()
    program = TRACERS[name](layer, torch.randn(5, 8))
    assert_alike(program, lambda x: exact_softmax(x, layer.weight), *leaves((7, 8)))


@pytest.mark.sweep
def test_an_exported_program_runs_in_a_process_that_lacks_the_function(tmp_path):
    layer, x = Layer(), torch.randn(7, 8)
    torch.export.save(exported(layer, torch.randn(5, 8)), tmp_path / "layer.pt2")
    torch.save((x, exact_softmax(x, layer.weight)), tmp_path / "case.pt")
    program = """if True:
        import torch, wavegen
        x, expected = torch.load("case.pt")
        torch.testing.assert_close(torch.export.load("layer.pt2").module()(x), expected)
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.sweep
def test_an_export_to_iree(tmp_path):
    pytest.importorskip("iree.turbine")
    from test_turbine import compiled, export

    layer, x = Layer(), torch.randn(5, 8)
    torch.testing.assert_close(compiled(export(layer, (x,)), tmp_path)(x)[0], exact_softmax(x, layer.weight))
    with pytest.raises(wg.Error, match="only with static lengths"):
        export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
