"""The casts under autocast belong to the ops, so a graph follows the autocast that it runs under."""

import pytest
import torch
from library_calls import CALLS, arguments_of, assert_same, outcome
from support import assert_equal

from wavegen import functional as F
from wavegen.nn import SparseLinear


class Model(torch.nn.Module):
    """Its first argument passes one of torch's products, and so has autocast's dtype where the others do not."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, *rest):
        return self.function(x @ torch.eye(x.shape[-1], device=x.device, dtype=x.dtype), *rest)


@pytest.mark.thinned
@pytest.mark.parametrize("name", [name for name in CALLS if name != "sparse_matmul"])
def test_an_exported_call_casts_as_an_eager_one(hardware, name):
    model, args = Model(CALLS[name].function), arguments_of(CALLS[name], hardware.device, 19)
    # Exported in a dtype that each device takes, and run under another.
    args = tuple(x.detach().half().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in args)
    exported = torch.export.export(model, args).module()
    with torch.autocast(hardware.device, torch.bfloat16):
        actual, expected = outcome(exported, args), outcome(model, args)
    assert actual[0].dtype == torch.bfloat16
    assert_same(actual, expected)


def test_a_sparse_layer(hardware):
    layer = SparseLinear.from_dense(torch.nn.Linear(64, 24).to(hardware.device, torch.float16), prune=True)
    x = torch.randn(19, 64, device=hardware.device).half()
    exported = torch.export.export(Model(layer), (x,)).module()
    with torch.autocast(hardware.device, torch.bfloat16):
        actual, eager = exported(x), layer(x.float())
    expected = layer.bfloat16()(x.bfloat16())
    assert_same((actual, eager), (expected, expected))


@pytest.mark.parametrize("exported_under", [False, True])
@pytest.mark.parametrize("run_under", [False, True])
def test_matmul_has_the_dtype_of_torchs(hardware, exported_under, run_under):
    a, b = (torch.randint(-3, 4, shape, device=hardware.device).float() for shape in [(19, 24), (24, 48)])
    with torch.autocast(hardware.device, torch.bfloat16, enabled=exported_under):
        exported = torch.export.export(Model(F.matmul), (a, b)).module()
    with torch.autocast(hardware.device, torch.bfloat16, enabled=run_under):
        torch.testing.assert_close(exported(a, b), a @ b, rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_product_outside_autocast_keeps_its_dtype_in_the_backward_pass(hardware, compiled):
    def exact(a, b):
        with torch.autocast(hardware.device, enabled=False):
            return F.matmul(a, b)

    a = torch.ones(19, 24, device=hardware.device, requires_grad=True)
    b = torch.full((24, 48), 1025.0, device=hardware.device)  # which bf16 would round
    torch._dynamo.reset()
    with torch.autocast(hardware.device, torch.bfloat16):
        (torch.compile(exact, backend="aot_eager", fullgraph=True) if compiled else exact)(a, b).sum().backward()
    assert_equal(a.grad.cpu(), 1025 * 48)
