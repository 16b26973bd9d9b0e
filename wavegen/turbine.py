"""Exports a torch module that calls wavegen kernels through `iree.turbine.aot`, as one module."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch.export.graph_signature import TensorArgument
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from .ir import Error
from .runtime.launching.devices import target_for
from .runtime.saving.placeholders import NAMESPACE, copy_unaligned_slices, recorded_calls
from .runtime.saving.splicing import splice
from .runtime.torch_link.internals import assumptions_of, schema_arguments, tree_leaves, tree_map_only
from .targets import find_target

if find_spec("iree.turbine") is None:
    raise ModuleNotFoundError("wavegen.turbine needs iree-turbine, which the extra of that name installs")

from iree.turbine import aot

__all__ = ["export"]

_EXPANDING = ("expand", "expand_as", "broadcast_to")
_REPEATING = (*_EXPANDING, "broadcast_tensors", "meshgrid", "unfold")


def export(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    target: str | None = None,
    **options: Any,
) -> aot.ExportOutput:
    """As `aot.export(module, args=args, ...)`, with each kernel compiled for `target` and put into the module.

    By default the target is that of the first tensor's device. `options`, such as `function_name`, go to turbine.
    """
    if not isinstance(module, torch.nn.Module):
        raise Error(f"export takes a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(args, tuple | list):
        raise Error(f"args must be a tuple of the module's arguments, not {type(args).__name__}")
    devices = [x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and not x.is_meta]
    chosen = target_for([*devices, torch.device("cpu")][0]) if target is None else find_target(target)
    # A collection knows the examples by identity.
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, tuple(args), kwargs)
    # torch would take a tensor that is given twice for one argument, and ignore the other.
    args, kwargs = tree_map_only(torch.Tensor, _dense_like, (tuple(args), kwargs))
    # Dynamo would look inside a kernel's call, so the trace is not strict.
    with torch.no_grad(), recorded_calls(chosen) as calls:
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    _check_assumptions(program, dynamic_shapes)
    _mend_written_views(program.graph)
    program.graph_module.recompile()
    program = program.run_decompositions(aot.current_aot_decompositions())
    _check_weights(program)
    _write_back_last(program)
    for node in program.graph.find_nodes(op="call_function", target=torch.sym_float):  # which turbine lacks
        node.target, node.args = operator.truediv, (*node.args, 1)
    if chosen.backend != "cpu":
        copy_unaligned_slices(program.graph)
    try:
        with _Bf16AsBits():
            exported = aot.export(program, **options)
    except (NotImplementedError, AssertionError) as error:
        raise Error(f"turbine cannot import the module: {str(error).partition(', {')[0]:.300}") from error
    splice(exported.mlir_module, NAMESPACE, calls, chosen)
    return exported


def _dense_like(example: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(example, memory_format=torch.contiguous_format)


class _Bf16AsBits(TorchFunctionMode):
    """Turbine takes a weight's bytes through NumPy, which has no bf16."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__array__ and args[0].dtype == torch.bfloat16:
            return args[0].view(torch.int16).numpy()
        return function(*args, **kwargs or {})


def _check_assumptions(program: torch.export.ExportedProgram, dynamic_shapes: Any) -> None:
    """IREE checks none of torch's guards. Those on a named `Dim` are no risk: torch proves them from its range."""
    unnamed = any(isinstance(dim, type(torch.export.Dim.AUTO)) for dim in tree_leaves(dynamic_shapes))
    if unnamed and assumptions_of(program):
        assumed = re.sub(r"L\['(\w+)'\]", r"\1", assumptions_of(program)[0])
        raise Error(
            f"torch assumed that {assumed}, which an IREE module cannot check; give each dynamic length as a named"
            " torch.export.Dim, and the same one to lengths that are equal"
        )


def _check_weights(program: torch.export.ExportedProgram) -> None:
    for name, weight in (program.state_dict | program.constants).items():
        is_fp8 = isinstance(weight, torch.Tensor) and weight.is_floating_point() and weight.itemsize == 1
        if is_fp8 and not aot.ExternalTensorTrait.get(weight):
            raise Error(f"IREE cannot store the fp8 weight {name}; keep it as int8, and view that as fp8 in forward")


def _mend_written_views(graph: torch.fx.Graph) -> None:
    """torch takes a write back through a view that may repeat elements by sums, which round and which spread a NaN."""
    for write in list(graph.nodes):
        for argument, value in zip(schema_arguments(write.target), write.args):
            if argument.is_write and isinstance(value, torch.fx.Node):
                for view in _views_behind(value):
                    _mend_view(view)


def _views_behind(node: torch.fx.Node) -> Iterator[torch.fx.Node]:
    def storages(node: torch.fx.Node) -> set[torch.UntypedStorage]:
        return {x.untyped_storage() for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)}

    own = storages(node)
    while source := next((each for each in node.all_input_nodes if own & storages(each)), None):
        yield node
        node = source


def _mend_view(view: Any) -> None:
    if not hasattr(view.target, "overloadpacket") or (name := view.target.overloadpacket.__name__) not in _REPEATING:
        return
    result = view.meta["val"]
    if name not in _EXPANDING or not statically_known_true(result.numel() == view.args[0].meta["val"].numel()):
        raise Error(f"the module writes through a view from `{name}`, which torch exports wrongly; use view or a slice")
    source = view.args[0]  # which gains nothing but leading axes of length 1
    with view.graph.inserting_before(view):
        for _ in range(result.dim() - source.meta["val"].dim()):
            source = view.graph.call_function(torch.ops.aten.unsqueeze.default, (source, 0))
    view.target, view.args, view.kwargs = torch.ops.aten.alias.default, (source,), {}


def _write_back_last(program: torch.export.ExportedProgram) -> None:
    """Gives the new value of each buffer and argument a node of its own, at the end.

    Turbine writes it back when it meets that node. It would miss a value that is an input or that two tensors share,
    and would read a buffer's new value for its old one.
    """
    graph, signature = program.graph, program.graph_signature
    inputs = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    nodes = {(spec.kind.name, spec.target or node.name): node for node, spec in inputs}
    output = graph.output_node()
    values = tree_leaves(output.args)
    for place, spec in enumerate(signature.output_specs):
        kind = spec.kind.name.removesuffix("_MUTATION")
        if (old := nodes.get((kind, spec.target))) is not None:
            _check_writable(kind, spec.target, old.meta["val"].dtype)
            with graph.inserting_before(output):
                new = values[place] = graph.call_function(torch.ops.aten.copy.default, (old, values[place]))
            new.meta, spec.arg = dict(old.meta), TensorArgument(new.name)
    output.args = (tuple(values),)


def _check_writable(kind: str, name: str | None, dtype: torch.dtype) -> None:
    if kind == "PARAMETER":
        raise Error(f"the module writes to its parameter {name}, which an export fixes; make it a buffer")
    if kind == "BUFFER" and dtype == torch.bool:
        raise Error(f"turbine cannot write to the bool buffer {name}; make it int8")
    if kind == "USER_INPUT" and not dtype.is_floating_point and dtype != torch.bool:
        raise Error(f"IREE cannot write to the integer argument {name}; write to a clone, and return that")
