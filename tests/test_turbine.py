"""Torch modules that call kernels, exported through iree-turbine into one module, and run by IREE's runtime."""

import re
from pathlib import Path

import numpy
import pytest
import torch
from library_calls import CALLS, arguments_of
from support import assert_close, assert_equal, refused

import wavegen as wg
from examples.gemm import gemm
from wavegen.functional import attention

pytest.importorskip("iree.turbine")

from iree import runtime  # noqa: E402

from wavegen.turbine import export  # noqa: E402

M, N = wg.dims("M N")
ROWS = torch.export.Dim("rows", max=4096)


@wg.kernel(grid={M: 16})
def accumulate(x: wg.Memory[M, N], bias: wg.Memory[N], total: wg.Memory[M, N], scale: float, rows: int, on: bool):
    @wg.when((wg.index(M) < rows) & on)
    def _():
        term = wg.read(x) * scale
        wg.write(wg.read(total) + (term if bias is None else term + wg.read(bias)), total)


@wg.kernel(grid={M: 16})
def sine(x: wg.Memory[M], out: wg.Memory[M]):
    wg.write(wg.sin(wg.read(x)), out)


@wg.kernel(grid={M: 16})
def flip(x: wg.Memory[M], flipped: wg.Memory[M], tripled: wg.Memory[M], total: wg.Memory[()]):
    wg.write(wg.read(x, at={M: wg.size(M) - 1 - wg.index(M)}), flipped)
    wg.write(wg.read(x) * 3, tripled)
    wg.atomic_add(wg.read(x), total)


class Forward(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Layers(torch.nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.first = torch.nn.Linear(24, 64, dtype=dtype)
        self.weights = torch.nn.Parameter(torch.randn(2, 64, 64, dtype=dtype) / 8)

    def forward(self, x, product=gemm):
        x = self.first(x)
        for weight in self.weights.unbind():
            out = torch.empty_like(x)
            product(x.relu(), weight.T, out)
            x = x + out
        return x


def reference(model, x):
    with torch.no_grad():
        return model(x, lambda a, b, out: out.copy_(a @ b.T))


def compiled(exported, folder, driver="local-task"):
    """The module's function, on torch tensors. It gives its results, and then its arguments as they are afterwards."""
    path, cuda = Path(folder, "model.vmfb"), driver == "cuda"
    exported.session.set_flags("--iree-cuda-target=sm_80" if cuda else "--iree-llvmcpu-target-cpu=generic")
    exported.compile(path, target_backends="cuda" if cuda else "llvm-cpu")

    def run(*tensors):
        config = runtime.Config(driver)
        module = runtime.VmModule.copy_buffer(config.vm_instance, path.read_bytes())
        arrays = [runtime.asdevicearray(config.device, tensor.numpy()) for tensor in tensors]
        results = runtime.load_vm_module(module, config).main(*arrays)
        results = results if isinstance(results, tuple) else (results,)
        return [torch.from_numpy(numpy.array(each.to_host())) for each in (*results, *arrays)]

    return run


def test_a_model_becomes_one_module_for_any_batch(tmp_path):
    model = Layers()
    exported = export(model, (torch.randn(8, 24),), dynamic_shapes=({0: ROWS},))
    text = str(exported.mlir_module)
    assert (text.count("hal.executable.export"), text.count("util.call"), text.count("torch.operator")) == (1, 2, 0)
    run = compiled(exported, tmp_path)
    for rows in (1, 8, 301):
        x = torch.randn(rows, 24)
        assert_close(run(x)[0], reference(model, x), 1e-4, 1e-4)


def test_writes_mean_what_they_do_in_torch(tmp_path):
    """Of a copy, of a slice, in place, and of an argument; with scalars that follow from a dynamic length."""

    def function(x, y, state):
        copy, wide, twice = y.clone(), torch.zeros(x.shape[0], 12), x * 2
        accumulate(x, None, copy, 0.5, x.shape[0] - 1, True)
        accumulate(x, None, wide[:, 2:7], 3, 2, True)
        accumulate(twice, None, twice, 1.0, 3, True)
        accumulate(x, None, state, 1.0, 99, True)
        accumulate(x, None, state, 1.0, 99, False)
        return copy, wide, twice

    examples = [torch.randn(6, 5) for _ in range(3)]
    run = compiled(export(Forward(function), examples, dynamic_shapes={"args": ({0: ROWS},) * 3}), tmp_path)
    x, y, state = (torch.randint(-9, 9, (20, 5)).float() for _ in range(3))
    rows = torch.arange(20)[:, None]
    expected = [
        y + 0.5 * x * (rows < 19), torch.nn.functional.pad(3 * x * (rows < 2), (2, 5)), 2 * x * (1 + (rows < 3)),
        x.clone(), y.clone(), state + x,
    ]  # fmt: skip
    for number, (actual, right) in enumerate(zip(run(x, y, state), expected, strict=True)):
        assert_equal(actual, right, number)


@pytest.mark.parametrize("name", ["matmul", "rms_norm", "mask and bias", "attention_varlen", "attention_decode"])
def test_the_library_exports(name, tmp_path):
    args = [x.detach().float() if x.is_floating_point() else x for x in arguments_of(CALLS[name], "cpu", 19)]
    expected = CALLS[name].function(*args)
    actual = compiled(export(Forward(CALLS[name].function), args), tmp_path)(*args)
    for each, right in zip(actual, expected if isinstance(expected, tuple) else [expected]):
        torch.testing.assert_close(each, right)


def test_what_the_library_cannot_export():
    for name in ("dynamic mask", "topk_attention", "sparse_matmul"):
        with pytest.raises(wg.Error, match="cannot be exported to IREE"):
            export(Forward(CALLS[name].function), arguments_of(CALLS[name], "cpu", 19))
    with pytest.raises(wg.Error, match="only with static lengths"):
        export(Forward(CALLS["softmax"].function), (torch.zeros(6, 5),), dynamic_shapes={"args": ({0: ROWS},)})


def test_an_op_of_a_kernel_exports_for_any_length(tmp_path):
    product = gemm.as_op("tests::exported", returns="c")
    exported = export(Forward(lambda a: product(a, a) + 1), (torch.ones(6, 5),), dynamic_shapes={"args": ({0: ROWS},)})
    a = torch.randint(-9, 9, (20, 5)).float()
    assert_equal(compiled(exported, tmp_path)(a)[0], a @ a.T + 1)


def test_iree_does_not_narrow_the_f64_inside_a_kernel(tmp_path):
    model, x = Forward(sine.as_op("tests::sine", returns="out")), torch.logspace(-2, 30, 40)
    assert_close(compiled(export(model, (x,)), tmp_path)(x)[0], x.double().sin(), 1e-6, 1e-6)


@pytest.mark.parametrize("shapes", [None, {"args": ({0: ROWS},)}])
def test_equal_tensors_stay_apart(shapes, tmp_path):
    def function(x):
        first, second, *doubles, copy = torch.empty_like(x), torch.empty_like(x), x * 2, x * 2, x * 2, x.clone()
        count = x.new_zeros(())
        flip(x, first, second, count)
        flip(*doubles, x.new_zeros(()))
        flip(x, copy, x.clone(), count)
        return first, second, *doubles, copy, count

    x = torch.arange(400.0)
    expected = x.flip(0), 3 * x, 2 * x, 2 * x.flip(0), 6 * x, x.flip(0), 2 * x.sum(), x.clone()
    run = compiled(export(Forward(function), (x,), dynamic_shapes=shapes), tmp_path)
    for number, (actual, right) in enumerate(zip(run(x), expected, strict=True)):
        assert_equal(actual, right, number)


def test_bad_calls_are_refused_as_in_eager():
    x = torch.zeros(6, 5)
    with refused("N is 5 in x, but 4 in total"):
        export(Forward(lambda x: accumulate(x, None, torch.zeros(6, 4), 1.0, 1, True)), (x,))
    with refused("total is written, but it overlaps x"):
        export(Forward(lambda x: accumulate(x[1:], None, x[:-1], 1.0, 1, True)), (x,))
    with pytest.raises(wg.Error, match="takes a torch.nn.Module, not Kernel"):
        export(gemm, (x,))
    with pytest.raises(wg.Error, match="args must be a tuple"):
        export(Layers(), x)


def test_a_dim_that_is_compiled_in_cannot_be_dynamic():
    model = Forward(lambda x: accumulate(x, None, torch.zeros_like(x), 1.0, 1, True))
    with pytest.raises(Exception, match="specialized it to be a constant"):
        export(model, (torch.zeros(6, 5),), dynamic_shapes={"args": ({1: ROWS},)})


def test_a_model_compiles_for_hopper(tmp_path):
    class OnWeights(Layers):
        """A kernel that needs no argument tempts IREE to run it while compiling."""

        def forward(self, x):
            square = torch.empty_like(self.weights[0])
            gemm(self.weights[0], self.weights[1], square)
            return self.first(x) @ square

    compiled(export(OnWeights(torch.float16), (torch.randn(32, 24).half(),), target="sm_90a"), tmp_path, "cuda")
    content = (tmp_path / "model.vmfb").read_bytes()
    assert set(re.findall(rb"\.target (\w+)", content)) == {b"sm_80", b"sm_90a"} and b"wgmma.mma_async" in content


def test_attention_that_would_share_its_loads_exports_for_hopper():
    q = torch.empty(1, 1, 8192, 128, dtype=torch.float16)
    text = str(export(Forward(attention), (q, q, q), target="sm_90a").mlir_module)
    assert (text.count("hal.executable.export"), text.count("torch.operator")) == (1, 0)


@pytest.mark.gpu
def test_a_model_runs_on_the_gpu(tmp_path):
    model, x = Layers(torch.float16), torch.randn(300, 24).half()
    target = "sm_90a" if torch.cuda.get_device_capability() == (9, 0) else "sm_80"
    run = compiled(export(model, (x,), target=target), tmp_path, "cuda")
    assert_close(run(x)[0], reference(model.float(), x.float()), 2e-2, 2e-2)
