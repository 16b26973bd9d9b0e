"""A kernel's parameters, from its function's annotations."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

from wavegen.ir import Error, Location, boolean, f32, i32
from wavegen.ir.source import Parameter
from wavegen.ops.context import refuse
from wavegen.ops.memory import MemoryType

from .dims import Size
from .snapshots import Snapshots, constant_key

_SCALARS = ((float, f32), (int, i32), (bool, boolean))


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise refuse(f"@wg.kernel takes a Python function, not {type(function).__name__}; name grid= and loop=")
        self._kernel_name = function.__name__
        self.snapshots = Snapshots(function)
        declared = inspect.signature(function).parameters.values()
        defined = inspect.unwrap(function)
        location = Location(defined.__code__.co_filename, defined.__code__.co_firstlineno)
        names = visible_names(defined)
        self.positional = tuple(
            _parameter(each, names, location) for each in declared if each.kind != each.KEYWORD_ONLY
        )
        self._constants = tuple(each.name for each in declared if each.kind == each.KEYWORD_ONLY)
        self._defaults = {each.name: each.default for each in declared if each.default is not each.empty}
        if "target" in self._constants:
            raise Error("a constant cannot be named `target`, since .compile() takes that keyword", location)

    def by_position(
        self, args: Sequence[Any], keywords: Mapping[str, Any], among: Sequence[Parameter] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A value for each positional parameter, or each of `among`, and the keywords that are left."""
        parameters = self.positional if among is None else among
        if len(args) > len(parameters):
            names = ", ".join(parameter.name for parameter in parameters)
            hint = f"; pass {', '.join(self._constants)} by keyword" if self._constants and among is None else ""
            raise refuse(f"{self._kernel_name} takes {len(parameters)} arguments ({names}), not {len(args)}{hint}")
        left = dict(keywords)
        return (*args, *[self._take(parameter.name, left) for parameter in parameters[len(args) :]]), left

    def constants(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """A value for each keyword-only parameter, from the keywords that `by_position` left."""
        for name in keywords:
            if any(parameter.name == name for parameter in self.positional):
                raise refuse(f"{self._kernel_name} got the argument {name} twice, by position and by keyword")
            if name not in self._constants:
                raise refuse(f"{self._kernel_name} has no parameter {name}")
        constants = {name: self._take(name, dict(keywords)) for name in self._constants}
        for name, value in constants.items():
            try:
                hash(constant_key(value))
            except TypeError:
                raise refuse(
                    f"{name} is a compile-time constant, so it must be hashable and not a tensor (a number, string,"
                    f" tuple, dtype or function, say), but it is this {type(value).__name__}: {value!r:.80}"
                ) from None
        return constants

    def plain_defaults(self) -> dict[str, Any]:
        """Those that a file can hold, of as many of the last positional parameters as all have one."""
        defaults = ((each.name, self._defaults.get(each.name, ...)) for each in reversed(self.positional))
        return dict(takewhile(lambda pair: isinstance(pair[1], int | float | None), defaults))

    def _take(self, name: str, keywords: dict[str, Any]) -> Any:
        if name in keywords:
            return keywords.pop(name)
        if name not in self._defaults:
            raise refuse(f"{self._kernel_name} is missing the argument {name}")
        return self._defaults[name]


def visible_names(function: Any) -> dict[str, Any]:
    """What an annotation could name. One kept as a string captures nothing, so enclosing frames are searched too."""
    names: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if _encloses(frame.f_code, function.__code__):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            names[name] = cell.cell_contents
        except ValueError:  # assigned only after the kernel is defined
            continue
    return {**function.__globals__, **names}


def _encloses(outer: CodeType, inner: CodeType) -> bool:
    if outer.co_filename != inner.co_filename:
        return False
    return any(code is inner or _encloses(code, inner) for code in outer.co_consts if isinstance(code, CodeType))


def evaluated(annotation: Any, label: str, names: dict[str, Any], location: Location) -> Any:
    """An annotation may have been kept as a string. `label` is what stands before it."""
    try:
        return eval(annotation, names) if isinstance(annotation, str) else annotation
    except Exception as error:
        reason = error.message if isinstance(error, Error) else error
        raise Error(f"cannot evaluate `{label}{annotation}`: {reason}", location) from None


def _parameter(declared: inspect.Parameter, names: dict[str, Any], location: Location) -> Parameter:
    name, annotation = declared.name, declared.annotation
    if declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
        raise Error(f"a kernel names each of its parameters, so it cannot take {declared}", location)
    annotation = evaluated(annotation, f"{name}: ", names, location)
    if typing.get_origin(annotation) is typing.Union:
        options = [option for option in typing.get_args(annotation) if option is not type(None)]
        annotation = options[0] if len(options) == 1 and isinstance(options[0], MemoryType) else annotation
    if isinstance(annotation, MemoryType):
        return Parameter(name, "memory", annotation.dims, annotation.dtype)
    if isinstance(annotation, Size):
        return Parameter(name, "size", (annotation._dim,))
    for kind, dtype in _SCALARS:
        if annotation is kind:
            return Parameter(name, "scalar", (), dtype)
    raise Error(
        f"annotate the parameter {name} with wg.Memory[...], wg.Size[...], float, int or bool; or put it after a `*`,"
        " which makes it a compile-time constant",
        location,
    )
