"""`@wg.function`: a formula on whole tensors, from which the compiler derives kernels and gradients."""

from __future__ import annotations

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing

from wavegen.ir import Error, Location
from wavegen.language.kernel import default_target
from wavegen.language.parameters import Parameters, evaluated, visible_names
from wavegen.language.snapshots import Snapshot, constant_key
from wavegen.language.torch_op.bare_kernel import arguments_like, deferred_change_to, example_of, plain_number
from wavegen.language.unchanging import Unchanging
from wavegen.ops.context import ACTIVE, as_wavegen_dtype, refuse
from wavegen.ops.memory import MemoryType
from wavegen.runtime.calling.arguments import check_arguments
from wavegen.runtime.calling.tape import Replay
from wavegen.runtime.memo import Memo
from wavegen.runtime.saving.exporting import EXPORTER
from wavegen.runtime.torch_link.eager import is_watched
from wavegen.runtime.torch_link.internals import (
    are_transforms_active,
    break_graph,
    has_pre_dispatch_mode,
    is_any_autocast_on,
    is_dual_level_open,
    run_by_dynamo,
    tie_to_attribute,
    traced_local,
    without_dispatch_modes,
)
from wavegen.targets import Target, find_target

from .autocast import autocast_dtype, autocast_state, mere_operands
from .compiled import CompiledFunction
from .geometry import Geometry
from .inlining import Returns, inline, trace_with_aliases
from .routine import Routine
from .running import dispatch, kind_of, run, shortcut
from .shapes import first_tensor

_REMEMBERED_TRACES = 256
_REMEMBERED_GEOMETRIES = 1024


class _Traced(NamedTuple):
    routine: Routine
    casts: tuple[int, ...]  # the places of the tensors that autocast changes before the call
    aliases: tuple[int, ...]  # and of those that the formula takes again


class Function(Unchanging):
    """Call it with torch tensors, on the CPU or a CUDA device. It is planned and compiled on first use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise refuse(f"@wg.function takes a Python function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._parameters, self._returns = function, Parameters(function), _returns_of(function)
        self._is_tuple = isinstance(self._returns, tuple)
        self._geometry = Geometry(self._parameters.positional)
        self._traces: Memo[_Traced] = Memo(_REMEMBERED_TRACES)
        self._warm: Memo[tuple[Snapshot, Replay]] = Memo(_REMEMBERED_GEOMETRIES)

    def __repr__(self) -> str:
        return f"<function {self._function.__name__} of wavegen>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By its name, or else by that of its Python function."""
        name, named = self._function.__qualname__, sys.modules.get(self._function.__module__)
        for part in name.split("."):
            named = getattr(named, part, None)
        return name if named is self else (Function, (self._function,))

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if len(args) != len(self._parameters.positional):
            args, keywords = self._parameters.by_position(args, keywords)
        if is_watched() and (is_dynamo_compiling() or ACTIVE.get() is None):
            return self._call_in_graph(args, keywords)
        try:
            snapshot, replay = self._warm[self._key(args, keywords)]
            is_warm = snapshot.holds()
        except Exception:  # a new call or a bad one: the checks tell which
            is_warm = False
        if not is_warm:
            return self._call_anew(args, keywords)
        return replay(args) if self._is_tuple else replay(args)[0]

    def compile(self, /, *args: Any, target: str | Target | None = None, **keywords: Any) -> CompiledFunction:
        """The plan and its kernels for these arguments. It needs no GPU, and meta tensors will do."""
        args, keywords = self._parameters.by_position(args, keywords)
        device, autocast = check_arguments(self._parameters.positional, args).device, autocast_dtype(args)
        routine, casts, aliases = self._trace(self._examples(args), self._parameters.constants(keywords), autocast)
        chosen = default_target(device) if target is None else find_target(target)
        with torch.enable_grad():  # so that a cast keeps `requires_grad`
            return CompiledFunction(routine, _passed(args, autocast, casts, aliases), chosen)

    def _key(self, args: Sequence[Any], keywords: dict[str, Any]) -> Hashable:
        is_special = are_transforms_active() or is_dual_level_open() or ACTIVE.get() is not None
        key: list[Hashable] = [is_special, is_any_autocast_on() and autocast_state()]
        for name in keywords:
            key += name, constant_key(keywords[name])
        return self._geometry.of(args, key)

    def _call_anew(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        constants = self._parameters.constants(keywords)
        if ACTIVE.get() is not None:
            return inline(self._function, self._parameters.positional, args, constants, self._returns)
        autocast, snapshot = autocast_dtype(args), self._parameters.snapshots.current(constants)
        routine, casts, aliases = self._trace(self._examples(args), constants, autocast)
        results = run(routine, passed := _passed(args, autocast, casts, aliases))
        if replay := shortcut(routine, passed):
            self._warm.put(self._key(args, keywords), (snapshot, _passing(replay, autocast, casts, aliases)))
        return results if self._is_tuple else results[0]

    def _call_in_graph(self, given: Sequence[Any], given_keywords: dict[str, Any]) -> Any:
        """Dynamo traces this method. The function that it runs instead reads its variables from here."""
        args, keywords = [plain_number(x) for x in given], {**given_keywords}
        examples, autocast = self._examples(args), autocast_dtype(args)
        if is_dynamo_compiling():
            obstacle, text, kinds, casts, aliases = _traced_for_dynamo()
            if obstacle:
                break_graph(obstacle)
                return torch.compiler.disable(self._call_anew)(args, keywords)
        elif EXPORTER.get() or not (has_pre_dispatch_mode() or is_tracing()):  # other modes lie below autograd
            return torch.compiler.disable(self._call_anew)(args, keywords)
        else:
            text, kinds, casts, aliases = _plainly(
                self._trace(examples, self._parameters.constants(keywords), autocast)
            )
        results = dispatch(text, kinds, _passed(args, autocast, casts, aliases))
        return results if self._is_tuple else results[0]

    def _examples(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([example_of(parameter, x) for parameter, x in zip(self._parameters.positional, args)])

    def _trace(self, examples: tuple[Any, ...], constants: dict[str, Any], autocast: torch.dtype | None) -> _Traced:
        snapshots, declared = self._parameters.snapshots, self._parameters.positional
        snapshot = snapshots.current(constants)

        def trace(examples: Sequence[Any]) -> _Traced:
            dtype = as_wavegen_dtype(autocast) if autocast else None
            with without_dispatch_modes():
                arguments = arguments_like(declared, examples)
            first_tensor(list(arguments.tensors.values()))
            with snapshots.tracing(snapshot):
                formula, aliases = trace_with_aliases(
                    self._function, arguments.parameters, constants, self._returns, dtype
                )
            operands = mere_operands(formula, [*range(len(declared)), *aliases], dtype) if dtype else []
            casts = tuple(place for place in operands if not declared[place].dtype)
            return _Traced(Routine.of(formula), casts, aliases)

        def trace_with_casts() -> _Traced:
            first = trace(examples)
            cast = [autocast if place in first.casts else x for place, x in enumerate(examples)]
            return trace(cast)._replace(casts=first.casts) if first.casts else first

        try:
            key = examples, tuple(map(type, examples)), snapshot, autocast
            known = self._traces.get(key)
        except TypeError:  # an argument that has no hash is a bad one, which the trace refuses
            return trace_with_casts()
        return known or self._traces.get_or_make(key, trace_with_casts)


def _passed(args: Sequence[Any], autocast: Any, casts: Sequence[int], aliases: Sequence[int]) -> Sequence[Any]:
    """The formula's arguments."""
    if casts:
        args = [x.to(autocast) if place in casts else x for place, x in enumerate(args)]
    return [*args, *[args[place] for place in aliases]] if aliases else args


def _passing(replay: Replay, autocast: Any, casts: Sequence[int], aliases: Sequence[int]) -> Replay:
    """A cast's strides follow from its tensor's, so one geometry of the call is one of the formula's arguments."""
    return (lambda args: replay(_passed(args, autocast, casts, aliases))) if casts or aliases else replay


def _plainly(traced: _Traced) -> tuple[str, str, tuple[int, ...], tuple[int, ...]]:
    routine, casts, aliases = traced
    return routine.text, "".join(map(kind_of, routine.formula.parameters)), casts, aliases


@dataclass(eq=False)
class _Watch:
    """Compiled code holds a formula, so it is made anew when a change to Python's state changes that."""

    trace: Callable[[], _Traced]

    @property
    def text(self) -> str:
        return self.trace().routine.text


@run_by_dynamo
def _traced_for_dynamo() -> tuple[str, str, str, tuple[int, ...], tuple[int, ...]]:
    """Why the graph cannot hold the call, and then what `_plainly` gives."""
    try:
        function, keywords, examples, autocast = map(traced_local, ("self", "keywords", "examples", "autocast"))
        constants = function._parameters.constants(keywords)
        if not (obstacle := deferred_change_to(function, constants)):
            watch = _Watch(functools.partial(function._trace, examples, constants, autocast))
            traced = watch.trace()
            tie_to_attribute(watch, "text")
            return "", *_plainly(traced)
    except NotImplementedError:
        obstacle = "a function's constant is made in the compiled function; make it outside"
    except Error as error:  # which the call outside the graph raises again
        obstacle = str(error)
    return obstacle, "", "", (), ()


def _returns_of(function: Callable[..., Any]) -> Returns:
    defined = inspect.unwrap(function)
    location = Location(defined.__code__.co_filename, defined.__code__.co_firstlineno)
    names = visible_names(defined)
    annotation = evaluated(inspect.signature(function).return_annotation, "-> ", names, location)
    if isinstance(annotation, MemoryType):
        return annotation
    parts = typing.get_args(annotation) if typing.get_origin(annotation) is tuple else ()
    if parts and all(isinstance(part, MemoryType) for part in parts):
        return parts
    raise Error(
        f"annotate what {function.__name__} returns, as in `-> wg.Memory[M, N]`, or with a tuple[...] of those: that"
        " gives the order of each result's axes. A scalar is wg.Memory[()]",
        location,
    )


def function(function: Callable[..., Any], /) -> Function:
    """Make a formula on whole tensors a torch op with gradients. The compiler derives its kernels.

    Its parameters are annotated as a kernel's are, and what it returns with `wg.Memory[...]` or a tuple of those.
    """
    return Function(function)
