"""A bare kernel's call as an op, for `torch.compile` and the other tracers, which see nothing but ops.

The op's first argument names a kernel and its constants in this process. Its schema says which tensors are written,
so the kernel is traced before the op is called. That takes only the arguments' dtypes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any

import numpy
import torch
from torch.compiler import is_dynamo_compiling

from wavegen.forking import new_lock
from wavegen.ir import Error, i32
from wavegen.ir.printer import print_graph
from wavegen.ir.source import Parameter
from wavegen.language.definition import Definition
from wavegen.language.references import References
from wavegen.language.snapshots import Snapshot, constant_key
from wavegen.ops.context import refuse
from wavegen.runtime.block_mask import described
from wavegen.runtime.calling.arguments import Arguments, check_arguments
from wavegen.runtime.calling.marks import mark_in_graph, requires_grad_message
from wavegen.runtime.torch_link.eager import is_watched, needs_gradient
from wavegen.runtime.torch_link.internals import (
    HANDED_TO_DYNAMO,
    base_of,
    break_graph,
    deferred_changes,
    hand_to_dynamo,
    run_by_dynamo,
    traced_local,
    without_dispatch_modes,
)

from .base import Op

Tensor = torch.Tensor
_Written = tuple[tuple[int, str], ...]  # the place of each written tensor, with words for its mark

_SCHEMA_TYPES = {"r": "Tensor?", "w": "Tensor(a{}!)", "s": "Scalar"}
_DIGEST_LENGTH = 16


@dataclass
class _Call:
    kernel: Definition
    constants: dict[str, Any]
    arguments: Arguments
    written: frozenset[str]
    checked_in: Snapshot | None = None

    def launch(self, args: Sequence[Any]) -> None:
        kernel = self.kernel
        if (snapshot := kernel._parameters.snapshots.current(self.constants)) is not self.checked_in:
            for name in sorted(kernel._trace(self.arguments, self.constants).written - self.written):
                raise Error(f"{kernel!r} now writes to {name}, as it did not when the graph was made; make that anew")
            self.checked_in = snapshot
        kernel(*args, **self.constants)


_CALLS: dict[str, _Call] = {}
_NAMES: dict[object, str] = {}
_REGISTERING = new_lock()


def launch_as_op(kernel: Definition, args: Sequence[Any], given: dict[str, Any]) -> None:
    """Dynamo traces this function. Those that it runs instead read their variables from here."""
    parameters, keywords = kernel._parameters.positional, {**given}
    args = [plain_number(x) for x in args]
    examples = tuple(example_of(parameter, x) for parameter, x in zip(parameters, args))
    leaves = tuple(each.name for each, x in zip(parameters, args) if needs_gradient(x) and base_of(x).is_leaf)
    if is_dynamo_compiling():
        obstacle, handed, name, written = _op_in_graph()
        if obstacle:
            break_graph(obstacle)
            return torch.compiler.disable(kernel.__call__)(*args, **keywords)
        op = getattr(HANDED_TO_DYNAMO, handed)
    elif not is_watched():  # dynamo has given up on this frame
        return torch.compiler.disable(kernel.__call__)(*args, **keywords)
    elif torch.jit.is_tracing():
        raise refuse("torch.jit.trace cannot record a kernel; use torch.export or torch.compile")
    else:
        op, name, written = _op_for(kernel, keywords, examples, leaves)
    sources = [x for x in args if needs_gradient(x)]
    op(name, *[x.detach() if needs_gradient(x) else x for x in args])
    for place, what in written if sources else ():
        if args[place].is_floating_point():
            mark_in_graph(what, args[place], sources)


def plain_number(x: Any) -> Any:
    """Dynamo makes an array of a numpy scalar."""
    return x.item() if isinstance(x, (numpy.generic, numpy.ndarray)) and x.ndim == 0 else x


def example_of(parameter: Parameter, x: Any) -> Any:
    """What a trace depends on: a tensor's dtype, or a number of the scalar's type. A bad argument stays as it is."""
    x = described(x)
    if parameter.kind == "memory":
        return x.dtype if isinstance(x, Tensor) else x
    if isinstance(x, bool | torch.SymBool):
        return True
    if isinstance(x, Integral | torch.SymInt):
        return 2**31 if parameter.dtype is i32 and _is_wide(x) else 1
    return 1.0 if isinstance(x, Real | torch.SymFloat) else x


def _is_wide(x: Any) -> bool:
    if not is_watched():
        return not -(2**31) <= x < 2**31
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, but a tracer has done so

    return guard_or_false(x >= 2**31) or guard_or_false(x < -(2**31))


@run_by_dynamo
def _op_in_graph() -> tuple[str, str, str, _Written]:
    """Why the graph cannot hold the call, or else what `_op_for` gives."""
    try:
        kernel, keywords, examples, leaves = map(traced_local, ("kernel", "keywords", "examples", "leaves"))
        if obstacle := deferred_change_to(kernel, kernel._parameters.constants(keywords)):
            return obstacle, "", "", ()
        op, name, written = _op_for(kernel, keywords, examples, leaves)
    except NotImplementedError:
        return "a kernel's constant is made in the compiled function; make it outside", "", "", ()
    except Error as error:  # which the call outside the graph raises again
        return str(error), "", "", ()
    return "", hand_to_dynamo(op), name, written


def deferred_change_to(kernel: Definition, constants: dict[str, Any]) -> str:
    """Why the kernel would miss a change that the function which dynamo traces has made, if it would."""
    references = References([kernel._function, *constants.values()])
    for owner, names in deferred_changes():
        if references.include(owner, names):
            changed = ", ".join(names) or f"a {type(owner).__name__}"
            return f"{kernel!r} refers to what the compiled function changes ({changed}); pass that as an argument"
    return ""


def _op_for(
    kernel: Definition, keywords: dict[str, Any], examples: Sequence[Any], leaves: Sequence[str]
) -> tuple[Op, str, _Written]:
    """With the call's name. `leaves` are the tensors that require a gradient, and are not computed from another."""
    parameters, constants = kernel._parameters.positional, kernel._parameters.constants(keywords)
    with without_dispatch_modes():
        arguments = arguments_like(parameters, examples)
        traced = kernel._trace(arguments, constants)
    for name in sorted(traced.written.intersection(leaves)):
        raise refuse(requires_grad_message(name))
    written = tuple(
        (place, f"{traced.graph.name} wrote to {each.name}")
        for place, each in enumerate(parameters)
        if each.name in traced.written
    )
    roles = "".join(
        "w" if each.name in traced.written else "r" if each.kind == "memory" else "s" for each in parameters
    )
    key = kernel, traced.graph, *map(constant_key, constants.values())
    with _REGISTERING:
        if key not in _NAMES:
            # torch's cache on disk then serves another process, and a loaded graph never finds another kernel.
            digest = hashlib.sha256(print_graph(traced.graph).encode()).hexdigest()[:_DIGEST_LENGTH]
            _NAMES[key] = f"{digest}_{sum(name.startswith(digest) for name in _CALLS)}"
            _CALLS[_NAMES[key]] = _Call(kernel, constants, arguments, traced.written)
        return _op(roles), _NAMES[key], written


def arguments_like(parameters: Sequence[Parameter], examples: Sequence[Any]) -> Arguments:
    args = [
        torch.empty([1] * len(parameter.dims), dtype=x, device="meta") if isinstance(x, torch.dtype) else x
        for parameter, x in zip(parameters, examples)
    ]
    return check_arguments(parameters, args)


@cache
def _op(roles: str) -> Op:
    """For arguments that are each a tensor that is read (r), one that is written (w), or a scalar (s)."""
    arguments = "".join(f", {_SCHEMA_TYPES[role].format(place)} a{place}" for place, role in enumerate(roles))
    written = [f"a{place}" for place, role in enumerate(roles) if role == "w"]
    return Op(f"wavegen::launch_{roles}", f"(str call{arguments}) -> ()", _launch, lambda *args: None, None, written)


def _launch(name: str, *args: Any) -> None:
    if name not in _CALLS:
        raise Error("the graph calls a bare kernel of another process; to save a graph, call an op from as_op")
    _CALLS[name].launch(args)
