"""Torch modules that call kernels, exported through iree-turbine into one module, and run by IREE's runtime."""

import re
from pathlib import Path

import numpy
import pytest
import torch
from support import assert_close, assert_equal, refused

import wavegen as wg
from examples.gemm import gemm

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


@pytest.mark.gpu
def test_a_model_runs_on_the_gpu(tmp_path):
    model, x = Layers(torch.float16), torch.randn(300, 24).half()
    target = "sm_90a" if torch.cuda.get_device_capability() == (9, 0) else "sm_80"
    run = compiled(export(model, (x,), target=target), tmp_path, "cuda")
    assert_close(run(x)[0], reference(model.float(), x.float()), 2e-2, 2e-2)
