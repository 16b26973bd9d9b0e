"""Torch modules that call kernels, exported through iree-turbine into one module, and run by IREE's runtime."""

import re
from functools import cache
from pathlib import Path

import numpy
import pytest
import torch
from library_calls import CALLS, arguments_of
from support import assert_close, assert_equal, refused
from sweeps import sweeps

import wavegen as wg
from examples.gemm import gemm
from wavegen.functional import attention, matmul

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


class Stateful(torch.nn.Module):
    def __init__(self, function, weight, **buffers):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(weight, requires_grad=False)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.clone())

    def forward(self, *args):
        return self.function(self, *args)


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


def flipped(x):
    flip(x, out := torch.empty_like(x), torch.empty_like(x), x.new_zeros(()))
    return out


def compiled(exported, folder, driver="local-task"):
    """The module's function, on torch tensors. It gives its results, and then its arguments as they are afterwards."""
    path, cuda = Path(folder, "model.vmfb"), driver == "cuda"
    exported.session.set_flags("--iree-cuda-target=sm_80" if cuda else "--iree-llvmcpu-target-cpu=generic")
    exported.compile(path, target_backends="cuda" if cuda else "llvm-cpu")

    @cache
    def loaded():
        config = runtime.Config(driver)
        module = runtime.VmModule.copy_buffer(config.vm_instance, path.read_bytes())
        return config.device, runtime.load_vm_module(module, config)

    def run(*tensors):
        device, module = loaded()
        arrays = [runtime.asdevicearray(device, tensor.numpy()) for tensor in tensors]
        results = module.main(*arrays)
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
        y + 0.5 * x * (rows < 19),
        torch.nn.functional.pad(3 * x * (rows < 2), (2, 5)),
        2 * x * (1 + (rows < 3)),
        x.clone(),
        y.clone(),
        state + x,
    ]
    for number, (actual, right) in enumerate(zip(run(x, y, state), expected, strict=True)):
        assert_equal(actual, right, number)


@pytest.mark.parametrize(
    "name", ["matmul", "rms_norm", "attention_decode", *sweeps("mask and bias", "attention_varlen")]
)
def test_the_library_exports(name, tmp_path):
    args = [x.detach().float() if x.is_floating_point() else x for x in arguments_of(CALLS[name], "cpu", 19)]
    expected = CALLS[name].function(*args)
    actual = compiled(export(Forward(CALLS[name].function), args), tmp_path)(*args)
    for each, right in zip(actual, expected if isinstance(expected, tuple) else [expected]):
        torch.testing.assert_close(each, right)


def test_batched_products(tmp_path):
    def function(a, b):
        return matmul(a, b), matmul(a[0], b), matmul(a.transpose(0, 1), b[0]), matmul(a[:, None], b)

    a, b = torch.randint(-9, 9, (3, 4, 5)).float(), torch.randint(-9, 9, (3, 5, 6)).float()
    actual = compiled(export(Forward(function), (a, b)), tmp_path)(a, b)
    for each, right in zip(actual, (a @ b, a[0] @ b, a.transpose(0, 1) @ b[0], a[:, None] @ b)):
        assert_equal(each, right)


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_the_library_takes_meta_examples(target):
    example = torch.empty(64, 64, dtype=torch.half, device="meta")
    exported = export(Forward(lambda a: matmul(a, a)), (example,), target=target)
    assert str(exported.mlir_module).count("util.call") == 1


def test_a_write_through_an_expanded_view_owes_nothing_to_the_old_values(tmp_path):
    def function(x):
        outs = [torch.full((4,), old) for old in (1e8, torch.nan, torch.inf)]
        flip(x, outs[0].expand(4), outs[1].broadcast_to(1, 1, 4)[0, 0], x.new_zeros(()))
        outs[2].expand_as(x).copy_(x)
        copy = x[:1].expand(4).contiguous()
        flip(x, copy, torch.empty_like(x), x.new_zeros(()))
        return *outs, copy

    x = torch.arange(4.0)
    actual = compiled(export(Forward(function), (x,)), tmp_path)(x)
    for each, right in zip(actual, (x.flip(0), 3 * x, x, x.flip(0))):
        assert_equal(each, right)


@pytest.mark.parametrize(
    ("name", "view"),
    [
        ("unfold", lambda out: out.unfold(0, 2, 2)[0]),
        ("expand", lambda out: out.expand(3, 4)[1, :2]),
        ("broadcast_tensors", lambda out: torch.broadcast_tensors(out, out[None])[0][0, :2]),
    ],
)
def test_a_write_through_a_view_that_repeats_elements_is_refused(name, view):
    def function(x):
        sine(x, view(out := torch.ones(4)))
        return out

    with pytest.raises(wg.Error, match=f"through a view from `{name}`"):
        export(Forward(function), (torch.ones(2),))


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


@pytest.mark.sweep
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


def test_scalars_arrive_as_in_eager_and_one_example_may_stand_for_two(tmp_path):
    def function(x, y):
        rows, totals = x.shape[0], [torch.zeros_like(x) for _ in range(4)]
        for total, scale, on in zip(totals, [0.1, 1e300, rows, 0.5 * rows], [True, True, True, rows > 10]):
            accumulate(x - y, None, total, scale, rows, on)
        return tuple(totals)

    example, any_length = torch.ones(20, 5), {0: ROWS}
    run = compiled(export(Forward(function), (example,) * 2, dynamic_shapes={"args": (any_length,) * 2}), tmp_path)
    for rows in (20, 4):
        x, y = torch.full((rows, 5), 3.0), torch.full((rows, 5), 2.0)
        for number, (actual, right) in enumerate(zip(run(x, y), [0.1, torch.inf, rows, rows / 2 * (rows > 10)])):
            assert torch.equal(actual, torch.full_like(x, right)), number


def test_what_a_model_overwrites_keeps_its_old_value_for_those_who_need_it(tmp_path):
    def function(self, x, y):
        results = y.clone(), flipped(flipped(x)) + y, self.last.clone(), self.earlier + self.reset
        self.earlier.copy_(results[2])
        self.last.copy_(y)
        self.reset.copy_(self.weight)
        y.copy_(x)
        x.zero_()
        return results

    zeros = torch.zeros(50_000)
    model = Stateful(function, zeros + 7, last=zeros, earlier=zeros, reset=zeros)
    run = compiled(export(model, (zeros, zeros)), tmp_path)
    for _ in range(3):
        x, y = (torch.randint(-9, 9, zeros.shape).float() for _ in range(2))
        for number, (actual, right) in enumerate(zip(run(x, y), [*model(x, y), x, y], strict=True)):
            assert_equal(actual, right, number)


def test_bf16_weights_export_and_a_flag_that_widens_them_is_noticed(tmp_path):
    weight = torch.randn(2000, dtype=torch.bfloat16)
    exported = export(Stateful(lambda self: flipped(self.weight).float(), weight), ())
    assert_equal(compiled(exported, tmp_path)()[0], weight.flip(0))
    exported.session.set_flags("--iree-input-promote-bf16-to-f32")
    with pytest.raises(RuntimeError, match="flip: it takes bf16, so compile the model with no flag that promotes"):
        compiled(exported, tmp_path)()


def test_what_would_be_lost_or_fail_in_iree_is_refused():
    x = torch.zeros(4)
    for function, weight, message in [
        (lambda self, x, count: self.weight.add_(x) + x, x, "writes to its parameter weight"),
        (lambda self, x, count: count.add_(1) + x, x, "cannot write to the integer argument"),
        (lambda self, x, count: self.seen.copy_(x > 0) + x, x, "cannot write to the bool buffer seen"),
        (lambda self, x, count: x + 1, x.to(torch.float8_e4m3fn), "cannot store the fp8 weight"),
        (lambda self, x, count: None, x, "turbine cannot import the module: .*None"),
    ]:
        with pytest.raises(wg.Error, match=message):
            export(Stateful(function, weight, seen=x > 0), (x, x.int()))
    model = Forward(lambda x, y: accumulate(x[:4], None, x[y.shape[0] - 5 : y.shape[0] - 1], 1.0, 4, True))
    with refused("total and x are one view in the example, but may not be at other lengths"):
        export(model, (torch.zeros(40, 5), torch.zeros(5)), dynamic_shapes={"args": (None, {0: torch.export.Dim.AUTO})})


@pytest.mark.sweep
@pytest.mark.parametrize("length", [torch.export.Dim.AUTO, torch.export.Dim.DYNAMIC], ids=["auto", "dynamic"])
def test_an_unnamed_length_exports_only_if_torch_assumed_nothing_of_it(length, tmp_path):
    examples, shapes = (torch.ones(20), torch.ones(20)), {"args": ({0: length},) * 2}
    for holds, assumed in [
        (lambda x, y: x.shape[0] > 10, "> 10"),
        (lambda x, y: x.shape[0] % 4 == 0, "% 4"),
        (lambda x, y: x.shape[0] == y.shape[0], r"== args\[1\]"),
    ]:
        model = Forward(lambda x, y, holds=holds: flipped(x) if holds(x, y) else x + 1)
        with pytest.raises(wg.Error, match=f"torch assumed that .*{assumed}.*named torch.export.Dim"):
            export(model, examples, dynamic_shapes=shapes)
    run = compiled(export(Forward(lambda x, y: flipped(x) + y.sum()), examples, dynamic_shapes=shapes), tmp_path)
    x = torch.arange(7.0)
    assert_equal(run(x, torch.ones(3))[0], x.flip(0) + 3)


def test_lengths_that_further_examples_make_dynamic_are_unnamed():
    further = torch.export.AdditionalInputs()
    further.add((torch.ones(30),))
    with pytest.raises(wg.Error, match="torch assumed that .*> 10"):
        export(Forward(lambda x: flipped(x) if x.shape[0] > 10 else x + 1), (torch.ones(20),), dynamic_shapes=further)


def sliced_weights(self):
    return flipped(self.weight[1:2001].clone()) + flipped(self.weight[4:2004])


def test_a_gpu_kernel_gets_a_copy_of_a_slice_that_is_not_aligned():
    text = str(export(Stateful(sliced_weights, torch.zeros(2004)), (), target="sm_80").mlir_module)
    assert re.findall(r"util.call @wavegen_(helper|0)", text) == ["helper", "0", "0"]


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


@pytest.mark.sweep
def test_a_frozen_mask_is_exported_as_its_tensor(tmp_path):
    q, mask = torch.randn(1, 1, 20, 16), torch.rand(20, 20) < 0.8
    kept = wg.BlockMask(mask).frozen()
    run = compiled(export(Forward(lambda q: attention(q, q, q, kept)), (q,)), tmp_path)
    assert_close(run(q)[0], (q @ q.mT / 4).masked_fill(~mask, -torch.inf).softmax(-1) @ q)


@pytest.mark.parametrize("keys_are_global", [False, True])
def test_attention_that_would_share_its_loads_exports_for_hopper(keys_are_global):
    q, k = (torch.zeros(1, 1, 8192, 128, dtype=torch.float16) for _ in range(2))
    model = Forward(lambda q, given: attention(q, *[k if keys_are_global else given] * 2))
    text = str(export(model, (q, k.clone()), target="sm_90a").mlir_module)
    assert (text.count("hal.executable.export"), text.count("torch.operator")) == (1, 0)


@pytest.mark.gpu
def test_a_model_runs_on_the_gpu(tmp_path):
    model, x = Layers(torch.float16), torch.randn(300, 24).half()
    target = "sm_90a" if torch.cuda.get_device_capability() == (9, 0) else "sm_80"
    run = compiled(export(model, (x,), target=target), tmp_path, "cuda")
    assert_close(run(x)[0], reference(model.float(), x.float()), 2e-2, 2e-2)


@pytest.mark.gpu
def test_a_slice_that_is_not_aligned_reaches_the_gpu(tmp_path):
    model = Stateful(sliced_weights, torch.arange(2004.0))
    assert_equal(compiled(export(model, (), target="sm_80"), tmp_path, "cuda")()[0], model())
