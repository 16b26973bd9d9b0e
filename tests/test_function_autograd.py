"""`wg.function` under autograd, autocast and torch.func."""

import pytest
import torch
from accuracy import assert_replays
from small_functions import M, N, assert_alike, exact_softmax, leaves, linear, softmax, three
from support import assert_equal, needs_driver
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import wavegen as wg


def saved_by(call):
    saved = []
    with saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        call()
    return saved


def test_only_what_a_gradient_needs_is_kept():
    a, b = torch.randn(8, requires_grad=True), torch.randn(8)
    assert [x.data_ptr() for x in saved_by(lambda: three(a, b))] == [b.data_ptr()]
    with torch.no_grad():
        assert saved_by(lambda: three(a, b)) == []


def test_results_that_get_no_gradient():
    a, b = leaves(8, 8)
    product, triple, whole = three(a, b)
    assert not whole.requires_grad
    triple.sum().backward(retain_graph=True)
    assert a.grad is None
    assert_equal(b.grad, 3)
    upstream = torch.randn(16)[::2]
    d_a, d_b = torch.autograd.grad([product, triple], [a, b], [upstream, torch.ones(1).expand(8)])
    torch.testing.assert_close((d_a, d_b), (upstream * b, upstream * a + 3))


def test_a_gradient_of_zeros():
    @wg.function
    def rounded(x: wg.Memory[M]) -> wg.Memory[M]:
        return wg.round(wg.read(x))

    assert_alike(rounded, torch.round, *leaves(8))


def test_a_change_to_a_kept_tensor_is_noticed():
    x, weight = leaves((5, 8), 8)
    out = softmax(x, weight)
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_second_derivatives():
    def slopes(function):
        def penalty(x, weight):
            d_x, d_weight = torch.autograd.grad(function(x, weight).square().sum(), [x, weight], create_graph=True)
            return d_x * d_weight

        return penalty

    assert_alike(slopes(softmax), slopes(exact_softmax), *leaves((5, 8), 8))


@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_checkpointing(kind):
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = lambda: create_selective_checkpoint_contexts([torch.ops.wavegen.function.default])
    (x, weight), upstream = leaves((5, 8), 8), torch.randn(5, 8)
    checkpoint(lambda x, weight: softmax(x.sin(), weight), x, weight, **options).backward(upstream)
    expected = torch.autograd.grad(exact_softmax(x.sin(), weight), [x, weight], upstream)
    torch.testing.assert_close((x.grad, weight.grad), expected)


def test_autocast_casts_the_operands_of_products(hardware):
    x, weight = (torch.randint(-3, 4, (8, 8), device=hardware.device).float().requires_grad_() for _ in range(2))
    with torch.autocast(x.device.type, torch.bfloat16):
        for _ in range(2):
            assert_alike(linear, lambda x, weight: x @ weight.T, x, weight.detach())
        assert linear(x.bfloat16().detach(), weight.detach()).dtype == torch.bfloat16
        assert softmax(x.detach(), weight[0].detach()).dtype == torch.float32
    assert linear(x.to("meta"), weight.to("meta")).dtype == torch.float32


def test_autocast_casts_a_computed_operand_in_the_kernel():
    @wg.function
    def gram(x: wg.Memory[M, N], y: wg.Memory[N]) -> wg.Memory[M]:
        return wg.mma(wg.exp(wg.read(x)), wg.read(y))

    with torch.autocast("cpu", torch.float16):
        formula = gram.compile(torch.ones(5, 8), torch.ones(8)).formula
    assert formula.startswith("formula gram(x: f32[M, N], y: f16[N]) -> (result0: f32[M])")


@pytest.mark.sweep
def test_a_mask_in_each_form(hardware):
    @wg.function
    def kept(x: wg.Memory[M], mask: wg.Memory[M]) -> wg.Memory[M]:
        return wg.where(wg.read(mask), wg.read(x), 0.0)

    (x,) = leaves(40, device=hardware.device)
    torch._dynamo.reset()
    compiled = torch.compile(kept, backend="aot_eager", fullgraph=True)
    for mask in (wg.BlockMask(x > 0), wg.BlockMask(x > 0).frozen()):
        for function in (kept, compiled):
            assert_alike(function, lambda x, mask: x * mask.tensor, x, mask)


TRANSFORMS = {
    "vmap": lambda f: torch.vmap(f, (1, None)),
    "vmap of the other": lambda f: lambda x, weight: torch.vmap(f, (None, 0))(x[:, 0], x[0] * weight),
    "vmap twice": lambda f: lambda x, weight: torch.vmap(lambda w: torch.vmap(f, (1, None))(x, w))(x[0] * weight),
    "grad": lambda f: lambda x, weight: torch.func.grad(lambda x: f(x, weight).square().sum())(x[:, 0]),
    "vmap of grad": lambda f: torch.vmap(torch.func.grad(lambda *args: f(*args).square().sum(), 1), (1, None)),
    "grad of vmap": lambda f: torch.func.grad(lambda *args: torch.vmap(f, (1, None))(*args).square().sum()),
    "grad of grad": lambda f: (
        lambda x, weight: torch.func.grad(
            lambda w: torch.func.grad(lambda x: f(x, w).square().sum())(x[:, 0]).square().sum()
        )(weight)
    ),
    "jacrev": lambda f: lambda x, weight: torch.func.jacrev(f, 1)(x[:, 0], weight),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name != "vmap")) for name in TRANSFORMS]
)
def test_transforms_and_their_gradients(name):
    assert_alike(*map(TRANSFORMS[name], (softmax, exact_softmax)), *leaves((5, 3, 8), 8))


def test_gradients_for_each_sample():
    x, weight = torch.randn(5, 3, 8), torch.randn(8)
    assert_alike(*map(TRANSFORMS["vmap of grad"], (softmax, exact_softmax)), x, weight)


@pytest.mark.sweep
@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap_of_each_kind_of_op(axes):
    @wg.function
    def ops(
        x: wg.Memory[M, N], y: wg.Memory[N], at: wg.Memory[N]
    ) -> tuple[wg.Memory[M, N], wg.Memory[M], wg.Memory[M]]:
        running = wg.cumsum(wg.read(x), dim=N, decay=wg.read(y))
        taken = wg.take(running, at={N: wg.read(at)}) + wg.read(y, at={N: wg.read(at)})
        return taken, wg.mma(wg.read(x), wg.read(y)), wg.argmax(wg.read(x), dim=N)

    def stacked(*args):
        parts = [ops(*(x if axis is None else x[at] for x, axis in zip(args, axes))) for at in range(3)]
        return torch.cat([torch.stack(each).flatten() for each in zip(*parts)])

    given = *leaves((3, 5, 8), (3, 8)), torch.randint(0, 8, (3, 8))
    args = [x[0] if axis is None else x for x, axis in zip(given, axes)]
    assert_alike(lambda *args: torch.cat([*map(torch.flatten, torch.vmap(ops, axes)(*args))]), stacked, *args)


def test_forward_mode_is_refused():
    x, weight = torch.randn(5, 8), torch.randn(8)
    softmax(x, weight)
    with pytest.raises(wg.Error, match="no forward-mode AD"), forward_ad.dual_level():
        softmax(forward_ad.make_dual(x, x), weight)
    with pytest.raises(wg.Error, match="no forward-mode AD"):
        torch.func.jvp(softmax, (x, weight), (x, weight))
    with pytest.raises(wg.Error, match="does not work under torch.func.functionalize"):
        torch.func.functionalize(softmax)(x, weight)


@pytest.mark.gpu
def test_both_passes_are_captured_in_a_graph():
    def step(x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return torch.cat([each.flatten() for each in torch.autograd.grad(softmax(x, weight), [x, weight], x.detach())])

    needs_driver()
    assert_replays(step, torch.randn(500, 80, device="cuda"), torch.randn(80, device="cuda"))


def test_a_batch_of_upstream_gradients_needs_vmap():
    a, b = leaves(5, 5)
    product, upstream = three(a, b)[0], torch.eye(5)
    (rows,) = torch.vmap(lambda row: torch.autograd.grad(product, a, row, retain_graph=True))(upstream)
    assert torch.equal(rows, b.diag())
    with pytest.raises(wg.Error, match=r"is_grads_batched.*torch\.vmap over"):
        torch.autograd.grad(product, a, upstream, is_grads_batched=True)
