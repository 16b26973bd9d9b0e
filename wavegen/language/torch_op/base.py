"""A function that launches kernels, as a `torch.library` op that plain eager calls go round."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting

from wavegen.ir import Error
from wavegen.runtime.block_mask import BlockMask, described, unwrapped
from wavegen.runtime.saving.exporting import EXPORTER
from wavegen.runtime.torch_link.eager import has_elements, is_watched, needs_gradient
from wavegen.runtime.torch_link.internals import are_transforms_active, is_dual_level_open, schema_arguments

Tensor = torch.Tensor

_MARKER = torch.uint8  # a dtype that no bits have
_MOST_ARGUMENTS = 64  # that the dispatcher takes


def _keep_everything(wanted: Sequence[bool], args: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
    return *args, *results


class Gradient(NamedTuple):
    """`wanted` says of each argument whether it needs a gradient."""

    # (wanted, *kept, *the results' gradients, each None if unused): the gradients of the first arguments
    compute: Callable[..., Sequence[Tensor | None]]
    # (wanted, args, results): the tensors and other values that `compute` needs
    keep: Callable[[Sequence[bool], Sequence[Any], Any], Sequence[Any]] = _keep_everything
    # (*args): raises for a call that has no gradient
    check: Callable[..., None] | None = None


class Op:
    """`run` checks its arguments and launches. `fake` only makes the results, and must work on symbolic sizes.

    The dispatcher costs more than a launch, so a call takes it only if something there has to see the call.

    It takes only tensors. So a frozen mask passes it as a stand-in of the mask's shape, with its bits in an argument
    that is added to the end of the schema. For any other BlockMask, that argument is a mere marker.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        gradient: Gradient | None = None,
        mutated: Sequence[str] = (),
    ) -> None:
        self._name, self._run, self._gradient = name, run, gradient
        schema = self._with_bits(schema)
        definition = torch.library.custom_op(name, self._from_dispatcher, mutates_args=mutated, schema=schema)
        definition.register_fake(lambda *args: fake(*args[: self._count]))
        if not mutated:
            definition.register_autograd(self._backward, setup_context=self._keep)
        namespace, short_name = name.split("::")
        self.overload = getattr(getattr(torch.ops, namespace), short_name).default
        self._tensors = tuple(
            (place, argument.name, str(argument.type) != "Tensor")
            for place, argument in enumerate(schema_arguments(self.overload)[: self._count])
            if "Tensor" in str(argument.type)
        )
        # A class for each op, so that autograd's graph and errors show its name. Compiled autograd takes no method.
        backward = staticmethod(lambda context, *d_results: self._backward(context, *d_results))
        methods = {"forward": staticmethod(self._forward), "backward": backward}
        self._apply = type(short_name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<op {self._name}>"

    def __call__(self, *args: Any) -> Any:
        tensors = [x for x in map(described, args) if isinstance(x, Tensor)]
        tracked = needs_gradient(*tensors)
        if tracked and self._gradient and self._gradient.check:
            self._gradient.check(*args)
        if are_transforms_active() or (is_dual_level_open() and any(map(_has_tangent, tensors))):
            raise Error(f"{self._name} supports neither torch.func's transforms, such as vmap, nor forward-mode AD")
        if is_dynamo_compiling():
            return self._dispatch(args)
        if EXPORTER.get():
            return self._export(args)
        if is_watched() or not all(map(has_elements, tensors)):
            return self._dispatch(args)
        return self._apply(*map(for_both_passes, args)) if tracked else self._launch(args)

    def _may_be_mask(self, name: str) -> bool:
        return True

    def _bits_of(self, mask: BlockMask) -> Tensor | None:
        return bits_of(mask)

    def _with_bits(self, schema: str) -> str:
        given, results = schema[1:].split(") -> ")
        arguments = given.split(", ")
        inputs = {
            place: found[1] for place, each in enumerate(arguments) if (found := re.match(r"Tensor\?? (\w+)", each))
        }
        self._count = len(arguments)
        self._masks = [place for place in inputs if self._may_be_mask(inputs[place])][
            : max(_MOST_ARGUMENTS - self._count, 0)
        ]
        prefix = "bits_of_"
        while prefix in given:
            prefix += "_"
        arguments += [f"Tensor? {prefix}{inputs[place]}=None" for place in self._masks]
        return f"({', '.join(arguments)}) -> {results}"

    def _launch(self, args: Sequence[Any]) -> Any:
        return self._run(*args)

    def _export(self, args: Sequence[Any]) -> Any:
        """IREE knows no op of ours, so the exporter is shown the kernels inside."""
        return self._run(*args)

    def _dispatch(self, args: Sequence[Any]) -> Any:
        bits = [self._bits_of(args[place]) if isinstance(args[place], BlockMask) else None for place in self._masks]
        args = [stand_in(x) if place in self._masks else unwrapped(x) for place, x in enumerate(args)]
        given = [(name, args[at]) for at, name, optional in self._tensors if args[at] is not None or not optional]
        for name, x in given:
            if not isinstance(x, Tensor):
                raise Error(f"{name} must be a torch tensor, not {type(x).__name__}")
            if x.is_nested:
                raise Error(f"{name} must be a dense tensor, not a nested one")
            if hasattr(x, "device_mesh") and self._name.startswith("wavegen::"):  # a user's op may have a sharding rule
                raise Error(f"{self._name} takes no DTensor, as only attention does; pass each rank's to_local()")
            if x.device != given[0][1].device:  # one meta tensor would send the call to `fake`
                raise Error(f"{name} is on {x.device}, but {given[0][0]} is on {given[0][1].device}")
        return self.overload(*args, *bits) if any(each is not None for each in bits) else self.overload(*args)

    def _from_dispatcher(self, *args: Any) -> Any:
        return self._launch([self._received(x) for x in self._with_masks(args)])

    def _with_masks(self, args: Sequence[Any]) -> list[Any]:
        """The op's own arguments, from the dispatcher's."""
        own = list(args[: self._count])
        for place, bits in zip(self._masks, args[self._count :]):
            if bits is not None:
                own[place] = mask_from(own[place], bits)
        return own

    def _received(self, x: Any) -> Any:
        return x

    def _forward(self, context: Any, *args: Any) -> Any:
        results = self._launch(args)
        self._keep(context, args, results)
        return results

    def _keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        wanted, args = ctx.needs_input_grad[: self._count], self._with_masks(inputs)
        kept = self._gradient.keep(wanted, args, output) if self._gradient else ()
        saved = [tensor_to_save(x) for x in kept]
        ctx.others = [x if tensor is None else None for x, tensor in zip(kept, saved)]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)

    def _backward(self, context: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        if self._gradient is None:
            what = "second derivative" if self._name.endswith("_backward") else "gradient"
            raise Error(f"{self._name.removesuffix('_backward')} has no {what}")
        wanted = context.needs_input_grad
        if all(each is None for each in d_results):
            return (None,) * len(wanted)
        saved = [getattr(x, "_block_mask", x) for x in context.saved_tensors]
        kept = [other if x is None else x for x, other in zip(saved, context.others)]
        gradients = self._gradient.compute(wanted[: self._count], *kept, *d_results)
        return *gradients, *[None] * (len(wanted) - len(gradients))


def bits_of(mask: BlockMask) -> Tensor:
    return mask._like.new_empty(0, dtype=_MARKER) if mask._bits is None else mask._bits


def mask_from(like: Tensor, bits: Tensor) -> BlockMask:
    """From what `stand_in` and `bits_of` gave."""
    return BlockMask._of(like) if bits.dtype == _MARKER else BlockMask._from_dispatcher(like, bits)


def stand_in(x: Any) -> Any:
    """An exported program makes its own for a frozen mask, since torch does not save an expanded constant well."""
    if isinstance(x, BlockMask) and x._bits is not None and is_exporting():
        x = BlockMask._of_bits(x._bits, x.shape)
    return described(x)


def for_both_passes(x: Any) -> Any:
    """Autograd cannot tell when a tensor from `torch.inference_mode` has changed, so it gets a copy of such a mask."""
    if not isinstance(x, BlockMask):
        return x
    return BlockMask._of(x.frozen() if x._like.is_inference() else x)


def tensor_to_save(x: object) -> Tensor | None:
    """A BlockMask rides on its tensor, so autograd checks and frees it, and drops it where a hook replaces that.

    A frozen one cannot change, and is kept as it is.
    """
    if isinstance(x, BlockMask) and x._bits is None:
        carrier: Any = x.tensor.detach()
        carrier._block_mask = x
        return carrier
    return x if isinstance(x, Tensor) else None


def _has_tangent(x: Tensor) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None
