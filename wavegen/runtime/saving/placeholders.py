"""While torch traces a module, turns each kernel's call into a placeholder: an op that gives what the kernel writes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from wavegen.ir import Program, f32
from wavegen.ir.source import Parameter, Schedule, Traced
from wavegen.ops.context import refuse
from wavegen.runtime.block_mask import unwrapped
from wavegen.runtime.calling.arguments import Arguments, check_arguments
from wavegen.runtime.calling.overlap import View, find_aliases
from wavegen.runtime.calling.signature import ALIGNMENT
from wavegen.runtime.torch_link.internals import tree_leaves, without_dispatch_modes
from wavegen.simulator import simulate
from wavegen.simulator.context import unsimulated
from wavegen.targets import Target

from .contract import Contract
from .exporting import EXPORTER
from .specialising import Example, lowered, specialised

NAMESPACE = "wavegen_export"
Call = tuple[Program, Contract]

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_STORAGE_BYTES = 2**48  # fake tensors have no addresses, so each storage gets a range this long


@contextmanager
def recorded_calls(target: Target) -> Iterator[list[Call]]:
    """A placeholder's first argument is its place in this list."""
    recorder = _Recorder(target)
    token = EXPORTER.set(recorder.record)
    try:
        # The library chooses its tiles for the simulated target.
        with unsimulated(), nullcontext() if target.serial else simulate(target):
            yield recorder.calls
    finally:
        EXPORTER.reset(token)


class _Recorder:
    def __init__(self, target: Target) -> None:
        self.calls: list[Call] = []
        self._target, self._numbers = target, dict[object, int]()

    def record(self, kernel: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        parameters = kernel._parameters
        args = [unwrapped(arg) for arg in args]
        values = {each.name: arg for each, arg in zip(parameters.positional, args)}
        arguments = check_arguments(parameters.positional, _examples(args))
        traced = kernel._trace_for(arguments, parameters.constants(keywords), self._target)
        same_as = find_aliases(_views({name: values[name] for name in arguments.tensors}), traced)
        for name, root in same_as.items():
            if not _always_one_view(values[name], values[root]):
                raise refuse(f"{name} and {root} are one view in the example, but may not be at other lengths")
        example = Example(arguments.parameters, _example_sizes(arguments, traced, values), same_as)
        number = self._number(traced, kernel._schedule, example)
        _, contract = self.calls[number]
        kinds = ["w" if each in contract.results else "r" if each.kind == "memory" else "s" for each in contract.inputs]
        results = _placeholder("".join(kinds))(number, *(_operand(each, values[each.name]) for each in contract.inputs))
        for each, result in zip(contract.results, results if isinstance(results, tuple) else [results]):
            values[each.name].copy_(result)

    def _number(self, traced: Traced, schedule: Schedule, example: Example) -> int:
        """Calls that need the same program share it, whatever their lengths."""
        signature, contract = specialised(traced, schedule, self._target, example)
        key = traced.graph, signature
        if key not in self._numbers:
            self.calls.append((lowered(traced, signature, schedule, self._target), contract))
            self._numbers[key] = len(self.calls) - 1
        return self._numbers[key]


def copy_unaligned_slices(graph: torch.fx.Graph) -> None:
    """IREE may bind a slice where it lies, and a GPU's kernel counts on aligned tensors.

    IREE also drops a clone, a factor of 1 and so on, so whatever follows from such a slice is copied for a kernel.
    """
    suspects = set[torch.fx.Node]()
    for node in list(graph.nodes):
        if getattr(node.target, "namespace", None) != NAMESPACE:
            if suspects.intersection(node.all_input_nodes) or _may_be_unaligned(node):
                suspects.add(node)
            continue
        for place, kind in enumerate(node.target.overloadpacket.__name__, 1):
            if kind == "r" and (tensor := node.args[place]) in suspects:
                with graph.inserting_before(node):
                    node.update_arg(place, graph.call_function(_placeholder("w").default, (-1, tensor)))
                node.args[place].meta = dict(tensor.meta)


def _may_be_unaligned(node: torch.fx.Node) -> bool:
    """torch's offset is also IREE's only in a contiguous source."""
    view = node.meta.get("val")
    if not isinstance(view, torch.Tensor) or statically_known_true(view.storage_offset() == 0):
        return False
    sources = tree_leaves([each.meta.get("val") for each in node.all_input_nodes])
    aligned = statically_known_true(view.storage_offset() * view.itemsize % ALIGNMENT == 0)
    return not aligned or not all(each.is_contiguous() for each in sources if isinstance(each, torch.Tensor))


@cache
def _placeholder(kinds: str) -> Any:
    """For arguments that are each a tensor that is read (r), one that is written (w), or a scalar (s)."""

    def fake(call: int, *args: Any) -> Any:
        results = tuple(arg.new_empty(arg.shape) for kind, arg in zip(kinds, args) if kind == "w")
        return results if len(results) > 1 else results[0]

    arguments = ", ".join(f"{'Scalar' if kind == 's' else 'Tensor'} a{place}" for place, kind in enumerate(kinds))
    name, results = f"{NAMESPACE}::{kinds}", ", ".join(["Tensor"] * kinds.count("w"))
    torch.library.define(name, f"(int call, {arguments}) -> ({results})")
    torch.library.register_fake(name, fake)
    return getattr(getattr(torch.ops, NAMESPACE), kinds)


def _operand(parameter: Parameter, value: Any) -> Any:
    if parameter.kind == "memory" or isinstance(value, _SYMBOLIC):
        return value
    # IREE would round a double towards zero.
    return ctypes.c_float(value).value if parameter.dtype == f32 else int(value)


def _hint(number: Any) -> Any:
    """A symbolic number's value in the example, without tying the export to it."""
    if not isinstance(number, _SYMBOLIC):
        return number
    if number.node.hint is None:
        raise refuse("a kernel cannot be exported with a length or a scalar that depends on a tensor's elements")
    return number.node.hint


def _examples(args: Sequence[Any]) -> list[Any]:
    """Meta tensors and plain numbers, for the checks of any call."""
    with without_dispatch_modes():
        return [
            torch.empty([*map(_hint, x.shape)], dtype=x.dtype, device="meta") if torch.is_tensor(x) else _hint(x)
            for x in args
        ]


def _example_sizes(arguments: Arguments, traced: Traced, values: dict[str, Any]) -> dict[str, int]:
    """A dynamic length is a multiple only of what torch can prove, whatever its example's was."""
    sizes = dict(arguments.sizes)
    for parameter in arguments.parameters:
        value = values[parameter.name]
        lengths = [value] if parameter.kind == "size" else value.shape if isinstance(value, torch.Tensor) else []
        for dim, length in zip(parameter.dims, lengths):
            if dim in traced.whole:
                int(length)  # compiled in, so torch must know that it is not dynamic
            elif isinstance(length, torch.SymInt):
                factor = next(each for each in (ALIGNMENT, 8, 4, 1) if statically_known_true(length % each == 0))
                sizes[dim] = arguments.sizes[dim] // ALIGNMENT * ALIGNMENT + factor
    return sizes


def _always_one_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    def placement(x: torch.Tensor) -> list[Any]:
        return [x.storage_offset(), *x.shape, *(stride for size, stride in zip(x.shape, x.stride()) if _hint(size) > 1)]

    return a is b or all(statically_known_true(x == y) for x, y in zip(placement(a), placement(b)))


def _views(tensors: dict[str, torch.Tensor]) -> dict[str, View]:
    storages: dict[object, int] = {}
    views = {}
    for name, tensor in tensors.items():
        shape, width = [*map(_hint, tensor.shape)], tensor.itemsize
        if all(shape):
            start = storages.setdefault(tensor.untyped_storage(), len(storages) + 1) * _STORAGE_BYTES
            axes = tuple((size, _hint(stride) * width) for size, stride in zip(shape, tensor.stride()) if size > 1)
            views[name] = View(start + _hint(tensor.storage_offset()) * width, width, axes)
    return views
