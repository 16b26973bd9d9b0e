"""Autograd cannot follow a bare kernel. So what one writes from a tensor that requires a gradient gets a *mark*: a node
of autograd's graph that raises when a backward pass reaches it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import torch

from wavegen.ir import Error, Location
from wavegen.ir.attributes import ATOMIC, DIM, TENSOR
from wavegen.ir.source import Traced
from wavegen.ops.context import refuse, user_location
from wavegen.runtime.torch_link.eager import needs_gradient
from wavegen.runtime.torch_link.internals import allow_changes_to_base, base_of

Tensor = torch.Tensor

# A compiled graph may hold marks, but is one node.
_MARKS = ("KernelMarkBackward", "GeneratedBackwardFor_wavegen_mark_defaultBackward", "CompiledFunctionBackward")


def mark_writes(kernel: str, tensors: Mapping[str, Any], written: Collection[str], whole: Collection[str] = ()) -> None:
    """Before the launch. `whole` are the written tensors of which no old element is used or left."""
    if not needs_gradient(*tensors.values()):
        return
    floats = {name: tensors[name] for name in sorted(written) if tensors[name].is_floating_point()}
    check_markable(floats)
    sources = [x for name, x in tensors.items() if name not in whole and needs_gradient(x)]
    for name, x in floats.items():
        base = base_of(x)
        if name in whole and base is x and not any(base_of(source) is x for source in sources):
            x.detach_()  # or a buffer that is reused would keep the graph of every step alive
        if sources:
            allow_changes_to_base(x)
            KernelMark.apply(base, f"{kernel} wrote to {name}", user_location(), *sources)


def check_markable(written: Mapping[str, Tensor]) -> None:
    for name, x in written.items():
        if x.requires_grad and not _is_only_marked(base_of(x)):
            raise refuse(requires_grad_message(name))
        if x.is_inference() and x.is_floating_point():
            raise refuse(f"{name} is an inference tensor, and another requires grad; call under torch.no_grad()")


def mark_in_graph(what: str, x: Tensor, sources: Sequence[Tensor]) -> None:
    """A mark for a tracer, which needs an op that writes to nothing."""
    x.copy_(torch.ops.wavegen.mark(x.detach(), sources, what))


def requires_grad_message(name: str) -> str:
    return (
        f"{name} requires grad, and autograd cannot follow a kernel's writes to it; call the kernel under"
        " torch.no_grad(), or from a torch.autograd.Function"
    )


def is_overwritten(traced: Traced, name: str) -> bool:
    """Whether the kernel surely writes each element before it looks at any, even where the dims it sums are empty."""
    accesses = [node for node in traced.graph.walk() if node.get(TENSOR) == name]
    dims = traced.tensors[name].dims
    if not accesses or accesses[0] not in traced.graph.body.nodes or not set(traced.grid) <= set(dims):
        return False
    first = accesses[0]
    places = [(node := coordinate.made_by("index")) and node[DIM] for coordinate in first.inputs[1:]]
    return first.op == "write" and not first.get(ATOMIC) and tuple(places) == dims


def _is_only_marked(x: Tensor) -> bool:
    """Whether each way from it back to a leaf meets a mark."""
    pending, seen = [x.grad_fn], set[Any]()
    while pending:
        node = pending.pop()
        if node is None or not node.next_functions:
            return False
        if node.name() not in _MARKS:
            earlier = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= earlier
            pending += earlier
    return True


def _stop(what: str, location: Location | None = None) -> NoReturn:
    raise Error(
        f"the backward pass has reached a tensor with no gradient: the kernel {what}, and was given a tensor that"
        " requires grad. Write it as a wg.function, which derives its gradients, or give it a `backward` with as_op."
        " If no gradient is meant to pass, call it under torch.no_grad()",
        location,
    )


class KernelMark(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, what: str, location: Location | None, *sources: Tensor) -> Tensor:
        context.mark_dirty(x)
        context.cause = what, location
        return x

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> NoReturn:
        _stop(*context.cause)


@torch.library.custom_op("wavegen::mark", mutates_args=())
def _mark(x: Tensor, sources: Sequence[Tensor], what: str) -> Tensor:
    return x.clone()


@torch.library.custom_op("wavegen::mark_backward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _mark_backward(upstream: Tensor, what: str) -> Tensor:
    """A compiled backward pass runs whole, with zeros for the results that were not used. Only those may pass."""
    if upstream.float().any():
        _stop(what)
    return upstream.new_zeros((), dtype=torch.float32)


def _keep(ctx: Any, inputs: tuple[Tensor, Sequence[Tensor], str], output: Tensor) -> None:
    ctx.sources, ctx.what = [(x.shape, x.dtype) for x in inputs[1]], inputs[2]


def _gradients(context: Any, upstream: Tensor) -> tuple[None, list[Tensor], None]:
    zero = _mark_backward(upstream, context.what)
    return None, [zero.to(dtype).expand(shape) for shape, dtype in context.sources], None


_mark.register_fake(lambda x, sources, what: torch.empty_like(x))
_mark.register_autograd(_gradients, setup_context=_keep)
_mark_backward.register_fake(lambda upstream, what: upstream.new_empty((), dtype=torch.float32))
