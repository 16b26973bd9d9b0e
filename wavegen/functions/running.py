"""A routine's call, through whatever must see it: DTensor, torch.func, autograd, and torch's tracers and modes.

Tracers see one op for all functions, whose first argument is the routine's text. So torch's caches cannot confuse two
functions, and an exported program needs none of the Python that it was traced from.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling
from torch.func import debug_unwrap

from wavegen.ir import Error, boolean, f32
from wavegen.ir.source import Parameter
from wavegen.language.kernel import default_target
from wavegen.language.torch_op.base import bits_of, for_both_passes, mask_from, stand_in, tensor_to_save
from wavegen.ops.context import refuse
from wavegen.runtime.block_mask import BlockMask, described
from wavegen.runtime.calling.tape import Replay
from wavegen.runtime.saving.exporting import EXPORTER
from wavegen.runtime.torch_link.eager import has_elements, is_watched
from wavegen.runtime.torch_link.internals import (
    are_transforms_active,
    below_autograd,
    is_batched_now,
    is_dual_level_open,
    is_functionalizing,
)

from .routine import Gradients, Routine
from .shapes import first_tensor, likely, new_results, sizes_of
from .sharding import run_sharded

Tensor = torch.Tensor
Results = tuple[Tensor, ...]

_OP = "wavegen::function"


class Boxed:
    """A float that changes from call to call. A graph can pass one to an op only in a tensor, on the CPU."""

    def __init__(self, number: float | Tensor) -> None:
        is_tensor = isinstance(number, Tensor)
        self.tensor: Any = number if is_tensor else torch.ones((), dtype=torch.float64, device="cpu") * number


@dataclass(frozen=True)
class _Tracked:
    """What autograd's node is given beside the arguments."""

    forward: Routine  # which gives the results, and then what is kept
    gradients: Gradients | None  # None where only a transform must see the call
    sizes: Mapping[str, Any]
    replay: Replay | None = None  # of `forward`


def run(routine: Routine, args: Sequence[Any]) -> Results:
    formula, transformed = routine.formula, are_transforms_active()
    if not (transformed or is_dual_level_open() or is_watched()) and (replay := routine.replay_for(args)):
        return replay(args)
    if transformed and is_functionalizing():
        raise Error(f"{formula.graph.name} does not work under torch.func.functionalize; use torch.export or compile")
    tensors = {each.name: x for each, x in zip(formula.parameters, map(described, args)) if isinstance(x, Tensor)}
    if any(hasattr(x, "device_mesh") for x in tensors.values() if type(x) is not Tensor):
        return run_sharded(formula, partial(run, routine), args)
    # vmap's rule calls again, with the batched routine, and it is that one which is then differentiated.
    wanted = () if transformed and any(map(is_batched_now, tensors.values())) else _wanted(routine, args)
    if not (wanted or transformed or is_dual_level_open()):
        return _untracked(routine, args)
    apply = TransformedFormula.apply if transformed else Formula.apply
    return tuple(apply(_tracked(routine, wanted, args), *map(for_both_passes, args))[: len(formula.results)])


def shortcut(routine: Routine, args: Sequence[Any]) -> Replay | None:
    """After `run`, the quickest way to the results for arguments of the same geometry."""
    if is_watched() or are_transforms_active() or is_dual_level_open() or not _are_plain(args):
        return None
    if not (wanted := _wanted(routine, args)):
        return routine.replay_for(args)
    tracked, count = _tracked(routine, wanted, args), len(routine.formula.results)
    with torch.no_grad():
        tracked = replace(tracked, replay=tracked.forward.replay_for(args))
    if not tracked.replay or any(isinstance(x, BlockMask) for x in args):  # whose summaries both passes share
        return None
    return lambda args: Formula.apply(tracked, *args)[:count]


def dispatch(text: str, kinds: str, args: Sequence[Any]) -> Results:
    """Calls the op. Dynamo traces this function. `kinds` has a letter for each argument: see `kind_of`."""
    given = [x for kind, x in zip(kinds, args) if kind == "t"]
    masks = [place for place, x in enumerate(given) if isinstance(x, BlockMask)]
    integers = [x if kind == "i" else int(x) for kind, x in zip(kinds, args) if kind in "ib"]
    floats = [x for kind, x in zip(kinds, args) if kind == "f"]
    tensors, bits = [stand_in(x) for x in given], [bits_of(given[place]) for place in masks]
    if any(map(_changes, floats)):
        boxes = [(x if isinstance(x, Boxed) else Boxed(x)).tensor for x in floats]
        return tuple(torch.ops.wavegen.function.boxed(text, tensors, integers, boxes, masks, bits))
    return tuple(torch.ops.wavegen.function.default(text, tensors, integers, list(map(float, floats)), masks, bits))


def _changes(number: Any) -> bool:
    """Dynamo makes a symbol of a float once it has seen two values. torch.func's transforms would not see a box."""
    if not is_dynamo_compiling() or are_transforms_active():
        return isinstance(number, Boxed)
    return isinstance(number, float) and not torch.fx.experimental.symbolic_shapes.has_static_value(number)


def kind_of(parameter: Parameter) -> str:
    """A tensor, None, a float, a bool or an integer."""
    if parameter.kind == "memory":
        return "t" if parameter.dtype else "n"
    return "f" if parameter.dtype is f32 else "b" if parameter.dtype is boolean else "i"


def _untracked(routine: Routine, args: Sequence[Any]) -> Results:
    if EXPORTER.get():
        return _exported(routine, args)
    if not is_watched() and _are_plain(args):
        return routine.launch(args)
    with below_autograd():
        return dispatch(routine.text, "".join(map(kind_of, routine.formula.parameters)), args)


def _are_plain(args: Sequence[Any]) -> bool:
    return all(has_elements(x) if isinstance(x, Tensor) else not isinstance(x, Boxed) for x in map(described, args))


def _exported(routine: Routine, args: Sequence[Any]) -> Results:
    """IREE knows no op of ours, so the exporter is shown the kernels."""
    sizes = sizes_of(routine.formula, args)
    if not all(isinstance(size, int) for size in sizes.values()):
        raise refuse(
            f"{routine.formula.graph.name} is planned by shape, so it exports to IREE only with static lengths"
        )
    # torch leaves a global's tensor real until an op takes it, but the module will not run on that address.
    traced = [x.detach() if isinstance(x, Tensor) and has_elements(x) else x for x in args]
    like = first_tensor(traced)
    target = default_target(like.device)
    return routine.plans.attempt(args, sizes, target, lambda plan: plan.run(traced, sizes, like), is_exported=True)


def _wanted(routine: Routine, args: Sequence[Any]) -> tuple[str, ...]:
    given = zip(routine.formula.parameters, args) if torch.is_grad_enabled() else ()
    return tuple(each.name for each, x in given if isinstance(x, Tensor) and _requires_grad(x))


def _requires_grad(x: Tensor) -> bool:
    """One node serves all levels of torch.func's transforms, so it keeps what any of them needs."""
    return x.requires_grad or ((inner := debug_unwrap(x, recurse=False)) is not x and _requires_grad(inner))


def _tracked(routine: Routine, wanted: tuple[str, ...], args: Sequence[Any]) -> _Tracked:
    sizes = sizes_of(routine.formula, args)
    gradients = routine.gradients(wanted, likely(sizes)) if wanted else None
    return _Tracked(gradients.forward if gradients else routine, gradients, routine.formula.sizes(sizes))


class Formula(torch.autograd.Function):
    """Autograd's node. Its errors show this name."""

    @staticmethod
    def forward(context: Any, tracked: _Tracked, *args: Any) -> Results:
        results = tracked.replay(args) if tracked.replay else _untracked(tracked.forward, args)
        _keep(context, tracked, args, results)
        return results

    @staticmethod
    def backward(context: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # a compiled function has called backward()
            return torch.compiler.disable(Formula.backward)(context, *upstream)
        gradients: Gradients = context.gradients
        got = tuple(each is not None for each in upstream[: len(gradients.upstream)])
        if not (backward := gradients.backward(got, differentiable=torch.is_grad_enabled())):
            return (None,) * len(context.needs_input_grad)
        known = {name: x.resolve_neg() for name, x in zip(gradients.upstream, upstream) if x is not None}
        for place, x, other in zip(gradients.saved, context.saved_tensors, context.others):
            known[gradients.names[place]] = other if x is None else getattr(x, "_block_mask", x)
        results = run(backward.routine, backward.arguments(known, context.sizes))
        found = {name: results[place] for name, place in backward.reached.items()}
        return None, *[found.get(each.name) for each in gradients.routine.formula.parameters]

    @staticmethod
    def jvp(context: Any, *tangents: Tensor | None) -> NoReturn:
        raise Error("a wg.function has no forward-mode AD; use reverse mode, as torch.func.grad and jacrev do")


class TransformedFormula(Formula):
    """The same in the form that torch.func needs, whose every call takes torch longer than a launch."""

    @staticmethod
    def forward(tracked: _Tracked, *args: Any) -> Results:  # type: ignore[override]
        return _untracked(tracked.forward, args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
        _keep(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], tracked: _Tracked, *args: Any) -> Any:
        routine = tracked.forward
        given = list(zip(routine.formula.parameters, args, axes[1:]))
        batched = routine.batched(tuple(each.name for each, _, axis in given if axis is not None))
        results = run(batched, [x if axis is None else x.movedim(axis, 0) for _, x, axis in given])
        grew = zip(batched.formula.results, routine.formula.results)
        return results, tuple(None if new.dims == old.dims else 0 for new, old in grew)


def _keep(context: Any, tracked: _Tracked, args: Sequence[Any], results: Results) -> None:
    if gradients := tracked.gradients:
        values = *args, *results
        saved = [tensor_to_save(values[place]) for place in gradients.saved]
        context.others = [values[place] if x is None else None for place, x in zip(gradients.saved, saved)]
        context.gradients, context.sizes = gradients, tracked.sizes
        context.save_for_backward(*saved)
        context.mark_non_differentiable(*[results[place] for place in gradients.constant])
        context.set_materialize_grads(False)


def _received(
    text: str, tensors: list[Any], integers: list[int], floats: list[Any], masks: list[int], bits: list[Tensor]
) -> tuple[Routine, list[Any]]:
    """The reverse of `dispatch`."""
    routine, tensors = Routine.named(text), list(tensors)
    for place, own in zip(masks, bits):
        tensors[place] = mask_from(tensors[place], own)
    whole = iter(integers)
    if floats and isinstance(floats[0], Tensor):
        floats = [Boxed(x) if is_watched() or not has_elements(x) else x.item() for x in floats]
    sources = {"t": iter(tensors), "i": whole, "b": map(bool, whole), "f": iter(floats), "n": iter(())}
    return routine, [next(sources[kind_of(each)], None) for each in routine.formula.parameters]


def _from_dispatcher(*received: Any) -> list[Tensor]:
    return list(run(*_received(*received)))


def _launch(*received: Any) -> list[Tensor]:
    routine, args = _received(*received)
    return list(routine.launch([x.tensor.item() if isinstance(x, Boxed) else x for x in args]))


def _fake(*received: Any) -> list[Tensor]:
    routine, args = _received(*received)
    like = first_tensor(args)
    for each, x in zip(routine.formula.parameters, map(described, args)):
        if isinstance(x, Tensor) and x.device != like.device:  # one meta tensor is enough to get here
            raise refuse(f"{each.name} is on {x.device}, but another on {like.device}; tensors must share a device")
    return new_results(routine.formula, args, like)


def _define(name: str, floats: str, *tags: torch.Tag) -> None:
    schema = f"(str formula, Tensor[] tensors, SymInt[] integers, {floats}[] floats, int[] masks, Tensor[] bits)"
    torch.library.define(name, f"{schema} -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag, *tags])
    torch.library.impl(name, ["Autograd", "FuncTorchDynamicLayerFrontMode"], _from_dispatcher)
    torch.library.impl(name, "default", _launch)
    torch.library.register_fake(name, _fake)


_define(_OP, "float")
_define(f"{_OP}.boxed", "Tensor", torch.Tag.cudagraph_unsafe)  # a captured launch would keep the first value
