"""`kernel.as_op`."""

import copy
import pickle
from functools import partial

import pytest
import torch
from support import assert_equal

import wavegen as wg

M, N, K, Bin = wg.dims("M N K Bin")


@wg.kernel(grid={M: 16, N: 16}, loop={K: 16})
def gemm(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N], scale: float = 1.0):
    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(a), wg.read(b), acc)

    wg.write(product * scale, c)


@wg.kernel(grid={M: 32})
def axpy(x: wg.Memory[M], y: wg.Memory[M], times: int, *, negated: bool = False):
    wg.write(wg.read(y) + wg.read(x) * (-times if negated else times), y)


@wg.kernel(grid={M: 32})
def histogram(
    x: wg.Memory[M], bins: wg.Size[Bin], weights: wg.Memory[M], counts: wg.Memory[Bin, wg.f32], large: wg.Memory[M]
):
    value = wg.read(x)
    wg.atomic_add(wg.full([M], 1.0, wg.f32) if weights is None else wg.read(weights), counts, at={Bin: value})

    @wg.when(value > 2)
    def _():
        wg.write(value, large)


def _gemm_gradients(d_c, a, b, c, scale):
    return {"a": product(d_c, b.T, scale), "b": product(d_c.T, a.T, scale)}


product = gemm.as_op("tests::product", returns="c", backward=_gemm_gradients)
subtract = axpy.as_op("tests::subtract", updates="y", constants={"negated": True})
count = histogram.as_op("tests::count", returns={"counts": None, "large": torch.int64})


def _whole(device, *shape):
    return torch.randint(-3, 4, shape, device=device).float()


def _compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def test_results_and_gradients(hardware):
    compiled = _compiled(lambda a, b: product(a, b=b, scale=2.0))
    for function, rows in ((lambda a, b: product(a, b, 2.0), 19), (compiled, 19), (compiled, 37)):
        a, b = (_whole(hardware.device, size, 21).requires_grad_() for size in (rows, 5))
        c, d_c = function(a, b), _whole(hardware.device, rows, 5)
        assert_equal(c, 2 * a @ b.T)
        for actual, expected in zip(torch.autograd.grad(c, (a, b), d_c), (2 * d_c @ b, 2 * d_c.T @ a)):
            assert_equal(actual, expected)
    torch.library.opcheck(torch.ops.tests.product, (a, b, 2.0))


def test_an_update_in_place(hardware):
    def twice(x, y):
        subtract(x, y, x.shape[0])
        subtract(x, y, 1)
        return y + 1

    for function in (twice, _compiled(twice)):
        x, y = _whole(hardware.device, 2, 40)
        x, y, expected = x.clone(), y.clone(), y - 41 * x
        assert_equal(function(x, y), expected + 1)
        assert_equal(y, expected)
    torch.library.opcheck(torch.ops.tests.subtract, (x, y, 3))


def test_what_a_kernel_leaves_unwritten_is_zero(hardware, monkeypatch):
    new_empty = torch.Tensor.new_empty
    x = torch.randint(6, (50,), device=hardware.device, dtype=torch.int32)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", lambda *args, **options: new_empty(*args, **options).fill_(7))
        eager = count(x, 8, None)
        assert_equal(product(_whole(hardware.device, 19, 0), _whole(hardware.device, 5, 0)).cpu(), 0)
    for counts, large in (eager, _compiled(count)(x, 8, None)):
        assert (counts.dtype, large.dtype) == (torch.float32, torch.int64)
        assert_equal(counts, x.bincount(minlength=8))
        assert_equal(large, x * (x > 2))


def test_an_op_that_another_replaced_refuses_to_run():
    x, y = torch.ones(40), torch.zeros(40)
    first = axpy.as_op("tests::twice", updates="y")
    compiled = torch.compile(lambda x, y: first(x, y, 1), backend="aot_eager")
    compiled(x, y)
    second = axpy.as_op("tests::twice", updates="y", constants={"negated": True})
    for stale in (compiled, lambda x, y: first(x, y, 1)):
        with pytest.raises(wg.Error, match="has replaced this tests::twice"):
            stale(x, y)
    second(x, y, 3)
    assert_equal(y, -2)


@pytest.mark.sweep
def test_inductor_forgets_an_op_that_is_defined_anew():
    a, b, d_c = _whole("cpu", 19, 21).requires_grad_(), _whole("cpu", 5, 21), _whole("cpu", 19, 5)
    for factor in (1.0, 2.0):
        torch._dynamo.reset()
        backward = partial(lambda factor, d_c, a, b, c, scale: {"a": product(d_c, b.T, factor)}, factor)
        op = gemm.as_op("tests::edited", returns="c", backward=backward)
        assert_equal(torch.autograd.grad(torch.compile(op)(a, b), a, d_c)[0], factor * d_c @ b)
    for dtype in (torch.float32, torch.int32):
        torch._dynamo.reset()
        op = gemm.as_op("tests::edited", returns={"c": dtype})
        assert_equal(torch.compile(lambda a, op=op: op(a, b).flip(0))(a.detach()), (a.detach() @ b.T).flip(0))


def test_an_op_is_copied_by_name():
    assert copy.deepcopy(product) is pickle.loads(pickle.dumps(product)) is product


def test_a_warm_kernel_refuses_a_view_of_freed_memory():
    x, y = torch.ones(48)[8:], torch.ones(40)
    axpy(x, y, 1, negated=True)
    x.untyped_storage().resize_(0)
    with pytest.raises(wg.Error, match="has no memory"):
        axpy(x, y, 1, negated=True)


@pytest.mark.parametrize(
    "name, options, complaint",
    [
        ("product", {"returns": "c"}, "two identifiers"),
        ("tests::a(b", {"returns": "c"}, "two identifiers"),
        ("wavegen::matmul", {"returns": "c"}, "namespace of wavegen::matmul is taken"),
        ("quantized::add", {"returns": "c"}, "choose another name"),
        ("tests::name", {"returns": "c"}, "choose another name"),
        ("tests::lambda", {"returns": "c"}, "Python keyword"),
        ("tests::bad", {}, "needs the tensors that the kernel writes"),
        ("tests::bad", {"returns": "scale"}, "they have 'scale'"),
        ("tests::bad", {"returns": "c", "updates": "c"}, "each once"),
        ("tests::bad", {"returns": 2}, "a parameter's name"),
        ("tests::bad", {"returns": {"c": torch.float64}}, "unsupported dtype"),
        ("tests::bad", {"returns": ["b", "c"]}, "no argument gives the size of b's dim N"),
        ("tests::bad", {"updates": "c", "backward": _gemm_gradients}, "updates nothing in place"),
        ("tests::bad", {"returns": "c", "constants": {"fast": True}}, "has no parameter fast"),
    ],
)
def test_bad_definitions(name, options, complaint):
    with pytest.raises(wg.Error, match=complaint):
        gemm.as_op(name, **options)


def test_bad_calls():
    a, tracked, x = _whole("cpu", 19, 21), _whole("cpu", 19, 21).requires_grad_(), torch.zeros(50, dtype=torch.int32)
    undeclared = gemm.as_op("tests::undeclared", updates="a")
    lacking = gemm.as_op("tests::lacking", returns="c", backward=lambda d_c, a, b, c, scale: {"a": a})
    count(x, 8, None)
    for call, complaint in [
        (lambda: product(a, a[0]), "b must have rank 2"),
        (lambda: product(a, a.T), "K is 21 in a, but 19 in b"),
        (lambda: product(a, 3), "b must be a torch.Tensor"),
        (lambda: product(a), "missing the argument b"),
        (lambda: product(a, None), "the size of c's dim N is unknown"),
        (lambda: count(x, -1, None), "bins is the size of a dim"),
        (lambda: subtract(a[0], a[1], 1, negated=False), "constants are fixed"),
        (lambda: subtract(a[0], tracked[0], 1), "y requires grad"),
        (lambda: subtract(tracked[0], a[0], 1), "x requires grad"),
        (lambda: product(a, a.to("meta")), "b is on meta, but a is on cpu"),
        (lambda: undeclared(a, a.clone(), torch.zeros(19, 19)), "writes to c, so name that"),
        (lambda: lacking(a, tracked).sum().backward(), "must give a dict with 'b'"),
        (lambda: gemm.as_op("tests::plain", returns="c")(a, tracked).sum().backward(), "tests::plain has no gradient"),
    ]:
        with pytest.raises(wg.Error, match=complaint):
            call()
