"""A backward pass through what a bare kernel wrote raises, where it would have missed a gradient."""

import gc
import weakref

import pytest
import torch
from support import assert_equal, refused
from sweeps import sweeps

import wavegen as wg

(M,) = wg.dims("M")
STOPPED = "double wrote to y.*wg.function.*as_op"


@wg.kernel(grid={M: 32})
def double(x: wg.Memory[M], y: wg.Memory[M]):
    wg.write(wg.read(x) * 2, y)


@pytest.fixture
def x():
    return torch.arange(40.0).requires_grad_()


def doubled(x):
    double(x, y := torch.empty_like(x))
    return y


def test_the_backward_pass_names_the_call(x):
    for _ in range(2):  # the second call is warm
        y = doubled(x)
        assert_equal(y.detach(), 2 * x.detach())
        with refused(STOPPED, "double(x, y :="):
            (y + x).sum().backward()
    with refused(STOPPED):
        torch.autograd.grad((doubled(x * 3) + x).sum(), x)


def test_nothing_is_marked_where_no_gradient_is_lost(x):
    with torch.no_grad():
        assert not doubled(x).requires_grad
    assert not doubled(x.detach()).requires_grad
    (x * doubled(x).detach()).sum().backward()
    assert_equal(x.grad, 2 * x.detach())


def test_a_marked_tensor_may_be_written_again(x):
    y = doubled(x)
    double(x, y.zero_())
    double(y, y)
    assert_equal(y.detach(), 4 * x.detach())
    with refused(STOPPED):
        torch.autograd.grad(y.sum(), x)
    double(x.detach(), y)
    assert not y.requires_grad
    for tracked in (doubled(x).add_(x), x * 1, x[:], x):
        before = tracked.detach().clone()
        with refused("y requires grad"):
            double(x * 1, tracked)
        assert_equal(tracked.detach(), before)


def test_views_mark_their_base(x):
    out = torch.zeros(80)
    halves = out.chunk(2)
    for half in halves:
        double(x, half)
    for result in (out, *halves):
        with refused(STOPPED):
            result.sum().backward()
    assert_equal(out.detach(), 2 * x.detach().repeat(2))


def test_a_reused_buffer_lets_earlier_graphs_go():
    y, first = torch.empty(40), torch.ones(40, requires_grad=True)
    double(first, y)
    first = weakref.ref(first)
    double(torch.ones(40, requires_grad=True), y)
    gc.collect()
    assert first() is None


@pytest.mark.sweep
def test_a_loaded_kernel_marks_too(x, tmp_path):
    double.compile(x, torch.empty(40)).save(tmp_path / "double.vmfb")
    wg.load(tmp_path / "double.vmfb")(x, y := torch.empty(40))
    with refused(STOPPED):
        y.sum().backward()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", *sweeps("inductor")])
def test_compiled_code_raises_only_in_a_backward_pass_that_needs_the_kernel(x, backend):
    def both(x, out):
        y = doubled(x)
        double(y, out)
        double(y, y)
        return y, x * 3

    torch._dynamo.reset()
    compiled, out = torch.compile(both, backend=backend, fullgraph=True), torch.empty(40)
    compiled(x, torch.empty(40))[1].sum().backward()
    assert_equal(x.grad, 3)
    for _ in range(2):
        y, _ = compiled(x, out)
    assert_equal(torch.stack([y, out]).detach(), 4 * x.detach())
    with pytest.raises(wg.Error, match=STOPPED):
        y.sum().backward()
    double(x, out)
