"""All that wavegen needs of torch's private names.

Importing this module relies on none of them, so one that torch renames fails only the call that needs it.
"""

from __future__ import annotations

import pkgutil
import types
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from wavegen.ir import Error

_Function = TypeVar("_Function", bound=Callable[..., Any])
HANDED_TO_DYNAMO = types.ModuleType("handed_to_dynamo")
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # where a torch.nn.Module keeps some of its attributes


def _find(path: str) -> Any:
    def lacking(*args: object, **keywords: object) -> None:
        raise Error(f"this needs {path.replace(':', '.')}, which torch {torch.__version__} lacks; use another torch")

    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return lacking


dispatch_mode_count = _find("torch._C:_len_torch_dispatch_stack")
has_pre_dispatch_mode = partial(
    _find("torch._C:_dispatch_tls_is_dispatch_key_included"), _find("torch._C:DispatchKey.PreDispatch")
)
are_transforms_active = _find("torch._C:_are_functorch_transforms_active")
is_batched_by_autograd = _find("torch._C:_functorch.is_legacy_batchedtensor")
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
is_any_autocast_on = _find("torch._C:_is_any_autocast_enabled")
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
without_subclass_overrides = _find("torch._C:DisableTorchFunctionSubclass")
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
sleep_on_device = _find("torch.cuda:_sleep")
# torch.compile's own code uses these two. The public ways to a stream and to a tensor take as long as a launch.
current_raw_stream = _find("torch._C:_cuda_getCurrentRawStream")
empty_strided_cuda = _find("torch._C:_dynamo.guards._empty_strided_cuda")


def is_dual_level_open() -> bool:
    return forward_ad._current_level >= 0


def is_batched_now(x: torch.Tensor) -> bool:
    """Whether the innermost of torch.func's transforms is a `vmap` over this tensor."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(x) and functorch.maybe_get_level(x) == functorch.current_level()


def is_functionalizing() -> bool:
    functorch = torch._C._functorch
    return any(each.key() == functorch.TransformType.Functionalize for each in functorch.get_interpreter_stack() or ())


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or itself."""
    return x if x._base is None else x._base


def allow_changes_to_base(x: torch.Tensor) -> None:
    """torch refuses to use a view from `chunk`, say, once its base has changed and requires a gradient."""
    if x._base is not None:
        torch._C._autograd._set_creation_meta(x, torch._C._autograd.CreationMeta.DEFAULT)


def schema_arguments(target: Any) -> Sequence[Any]:
    """Those of an op's overload. Any other target of a graph's node has none."""
    return target._schema.arguments if isinstance(target, torch._ops.OpOverload) else ()


def assumptions_of(program: Any) -> list[str]:
    """What an exported program takes for granted of its arguments' sizes, as Python."""
    return program._guards_code


def assert_dtype_in_graph(x: torch.Tensor) -> None:
    torch.ops.aten._assert_tensor_metadata.default(x, dtype=x.dtype)


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(reason)


def run_by_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import all of dynamo now."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def hand_to_dynamo(value: object) -> str:
    """A function that dynamo runs can give it only plain values, such as this object's name in `HANDED_TO_DYNAMO`."""
    setattr(HANDED_TO_DYNAMO, name := f"object_{id(value)}", value)
    return name


def tie_to_attribute(owner: object, attribute: str) -> None:
    """For a function that dynamo runs: the compiled code serves only while this attribute keeps its plain value."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    source = _dynamo_output().current_tx.import_source(__name__)
    for name in ("HANDED_TO_DYNAMO", hand_to_dynamo(owner), attribute):
        source = AttrSource(source, name)
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def traced_local(name: str) -> Any:
    """For a function that dynamo runs: the value of its caller's variable, to which the compiled code is then tied.

    It raises NotImplementedError for a value that exists only when the compiled code runs.
    """
    from torch._dynamo.exc import Unsupported
    from torch._dynamo.guards import GuardBuilder, install_guard

    frame, variables = _dynamo_output().current_tx, pkgutil.resolve_name("torch._dynamo.variables")

    def tie(tracker: Any) -> None:
        """Dynamo's own guard on a function lets through any other closure of the same code."""
        if tracker.source and type(tracker) is variables.UserFunctionVariable:
            install_guard(tracker.source.make_guard(GuardBuilder.ID_MATCH))
        elif tracker.source and tracker.python_type() in (dict, list, set):
            raise NotImplementedError("a copy would miss its later changes")

    def value_of(tracker: Any) -> Any:
        tracker = tracker.realize()
        if isinstance(tracker, variables.SymNodeVariable):
            return tracker.evaluate_expr(frame.output)
        if type(tracker) is variables.TupleVariable:
            return tuple(map(value_of, tracker.items))
        if type(tracker) is variables.ConstDictVariable and not tracker.source:
            return {value_of(key.vt): value_of(entry) for key, entry in tracker.items.items()}
        if isinstance(tracker, variables.UserDefinedObjectVariable) and tracker.source:
            install_guard(tracker.source.make_guard(GuardBuilder.ID_MATCH))
            return tracker.value
        if isinstance(tracker, variables.UserMethodVariable):
            return types.MethodType(tracker.fn, value_of(tracker.obj))
        if isinstance(tracker, variables.FunctoolsPartialVariable):
            keywords = {key: value_of(entry) for key, entry in tracker.keywords.items()}
            return partial(value_of(tracker.func), *map(value_of, tracker.args), **keywords)
        if isinstance(tracker, variables.NestedUserFunctionVariable):
            cells = tracker.closure.items if tracker.closure else ()
            closure = tuple(types.CellType(value_of(frame.output.side_effects.load_cell(cell))) for cell in cells)
            function = types.FunctionType(tracker.get_code(), tracker.f_globals, closure=closure)
            function.__defaults__ = value_of(tracker.defaults) if tracker.defaults else None
            function.__kwdefaults__ = value_of(tracker.kwdefaults) if tracker.kwdefaults else None
            return function
        value = tracker.as_python_constant()
        variables.VariableTracker.visit(tie, tracker)
        return value

    try:
        return value_of(frame.symbolic_locals[name])
    except (Unsupported, RecursionError) as error:
        raise NotImplementedError(name) from error


def deferred_changes() -> list[tuple[object, Collection[str]]]:
    """For a function that dynamo runs: the objects that the code so far changes, with the attributes that it sets.

    Compiled code makes those changes only once its whole graph has run.
    """
    from torch._dynamo.variables import NewGlobalVariable

    output = _dynamo_output()
    effects = output.side_effects
    return [
        (
            output.global_scope if isinstance(tracker, NewGlobalVariable) else owner,
            effects.store_attr_mutations.get(tracker, ()),
        )
        for owner in effects.keepalive
        if (tracker := effects.id_to_variable.get(id(owner))) is not None and effects.is_modified(tracker)
    ]


def _dynamo_output() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output
