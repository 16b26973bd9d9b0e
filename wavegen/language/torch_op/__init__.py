"""`kernel.as_op`: a user's kernel as a `torch.library` op, with a fake rule that follows from its dims."""

from __future__ import annotations

import importlib
import keyword
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from wavegen.ir import Error, boolean, f32, i32
from wavegen.ir.divided import divided_size, undivided
from wavegen.ir.source import Parameter
from wavegen.language.definition import Definition
from wavegen.ops.context import as_wavegen_dtype, refuse
from wavegen.runtime.block_mask import described
from wavegen.runtime.calling.arguments import check_arguments, check_rank, size_of
from wavegen.runtime.calling.marks import is_overwritten
from wavegen.runtime.memo import Memo
from wavegen.runtime.saving.exporting import EXPORTER
from wavegen.runtime.torch_link.eager import needs_gradient
from wavegen.runtime.torch_link.internals import assert_dtype_in_graph, break_graph, run_by_dynamo, traced_local

from .bare_kernel import deferred_change_to
from .base import Gradient, Op

Tensor = torch.Tensor
Returns = str | Sequence[str] | Mapping[str, Any]
Backward = Callable[..., Mapping[str, Tensor | None]]

_SCALARS = {f32: "float", i32: "SymInt", boolean: "bool", None: "SymInt"}
_REMEMBERED_DTYPES = 256
_BY_NAME: dict[str, KernelOp] = {}


class KernelOp:
    _replaced: bool

    def __init__(
        self,
        kernel: Definition,
        name: str,
        returns: Returns,
        updates: str | Sequence[str],
        backward: Backward | None,
        constants: Mapping[str, Any],
    ) -> None:
        self._kernel, self._name, self._backward = kernel, name, backward
        self._module = _running_module()
        self._all = {parameter.name: parameter for parameter in kernel._parameters.positional}
        self._constants = kernel._parameters.constants(constants)
        self._updates = _names(updates)
        given = returns if isinstance(returns, Mapping) else dict.fromkeys(_names(returns))
        self._check_roles(list(given))
        self._dtypes = {each: _result_dtype(self._all[each], dtype) for each, dtype in given.items()}
        self._inputs = tuple(each for each in self._all.values() if each.name not in given)
        self._check_sizes()
        self._needs_zeros: Memo[frozenset[str]] = Memo(_REMEMBERED_DTYPES)
        gradient = Gradient(self._gradients, self._keep) if backward else None
        if backward:
            torch.compiler.allow_in_graph(_trace_backward_anew)
        # torch unregisters an op of the same name, and may crash on a call of it. A notebook's cell must run twice.
        if name in _BY_NAME:
            _BY_NAME[name]._replaced = True
        _BY_NAME[name], self._replaced = self, False
        try:
            self._op = Op(name, self._schema(), self._run, self._fake, gradient, self._updates)
        except (RuntimeError, AttributeError) as error:
            del _BY_NAME[name]
            raise refuse(f"torch cannot register an op as {name}; choose another name") from error

    def __repr__(self) -> str:
        return repr(self._op)

    def __reduce__(self) -> tuple[Callable[..., KernelOp], tuple[str, str | None]]:
        """By name, as a function is, so that a module which holds it can be copied and saved."""
        self._check_current()
        return _named, (self._name, self._module)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        self._check_current()
        if keywords or len(args) != len(self._inputs):
            args, left = self._kernel._parameters.by_position(args, keywords, self._inputs)
            for name in left:
                raise Error(f"{self._name} has no argument {name} left; constants are fixed by as_op(constants=...)")
        for parameter, x in zip(self._inputs, args if self._updates else ()):
            if needs_gradient(x):
                raise Error(
                    f"{parameter.name} requires grad, and autograd cannot follow {self._name}'s writes in place;"
                    " detach it, or call the op under torch.no_grad()"
                )
        if is_dynamo_compiling() and (obstacle := _obstacle_in_graph()):
            break_graph(obstacle)
        results = self._op(*args)
        if is_dynamo_compiling():
            self._tell_caches(results)
        return results

    def _tell_caches(self, results: Any) -> None:
        """torch keeps compiled graphs on disk and knows an op there by name, though its definition may have changed."""
        for x in _unpacked(results):
            if type(x) is Tensor:  # a subclass may have no rule for it
                assert_dtype_in_graph(x)
            if self._backward and x.requires_grad:
                _trace_backward_anew(x)

    def _check_current(self) -> None:
        if self._replaced:
            raise Error(f"a later as_op has replaced this {self._name}; give each op a name of its own")

    def _check_roles(self, returns: list[str]) -> None:
        if not isinstance(self._name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", self._name, re.ASCII):
            raise refuse(f'an op\'s name is two identifiers, as in "my_library::gemm", not {self._name!r}')
        if any(map(keyword.iskeyword, self._name.split("::"))):
            raise refuse(f"compiled code could not name {self._name}, since a part of it is a Python keyword")
        if self._name.split("::")[0] in ("wavegen", "aten", "prim", "prims"):
            raise refuse(f"the namespace of {self._name} is taken; use one of your own")
        named = [*returns, *self._updates]
        for name in named:
            if name not in self._all or self._all[name].kind != "memory" or named.count(name) > 1:
                raise refuse(f"`returns` and `updates` name wg.Memory parameters, each once, but they have {name!r}")
        if not named:
            raise refuse("as_op needs the tensors that the kernel writes, in `returns` or `updates`")
        if self._backward is not None and (self._updates or not callable(self._backward)):
            raise refuse("`backward` is a function, for an op that updates nothing in place")
        for name in self._all:
            if not name.isascii():
                raise refuse(f"torch takes only ASCII names for an op's arguments, not {name}")

    def _check_sizes(self) -> None:
        if not any(parameter.kind == "memory" for parameter in self._inputs):
            raise refuse("an op needs a tensor among its arguments, which says on what device it runs")
        known = {dim for parameter in self._inputs for dim in parameter.dims}
        for name in self._dtypes:
            for dim in self._all[name].dims:
                if not {dim, undivided(dim)} & known:
                    raise refuse(f"no argument gives the size of {name}'s dim {dim}; add a wg.Size[{dim}] parameter")

    def _schema(self) -> str:
        def kind(place: int, parameter: Parameter) -> str:
            if parameter.kind != "memory":
                return _SCALARS[parameter.dtype]
            return f"Tensor(a{place}!)?" if parameter.name in self._updates else "Tensor?"

        arguments = ", ".join(f"{kind(place, each)} {each.name}" for place, each in enumerate(self._inputs))
        return f"({arguments}) -> ({', '.join(['Tensor'] * len(self._dtypes))})"

    def _new_results(self, args: Sequence[Any]) -> dict[str, Tensor]:
        sizes: dict[str, Any] = {}
        tensors = []
        for parameter, x in zip(self._inputs, args):
            if parameter.kind == "size":
                sizes.setdefault(parameter.dims[0], x if isinstance(x, torch.SymInt) else size_of(parameter.name, x))
            elif parameter.kind == "memory" and isinstance(x, Tensor):
                check_rank(parameter, x)
                tensors.append(x)
                sizes = dict(zip(parameter.dims, x.shape)) | sizes

        def size(name: str, dim: str) -> Any:
            if dim not in sizes and undivided(dim) not in sizes:
                raise Error(f"the size of {name}'s dim {dim} is unknown, since the arguments that have it are None")
            return sizes[dim] if dim in sizes else divided_size(dim, sizes[undivided(dim)])

        if not tensors:
            raise Error(f"{self._name} needs a tensor among its arguments, which says on what device it runs")
        return {
            name: tensors[0].new_empty([size(name, dim) for dim in self._all[name].dims], dtype=dtype)
            for name, dtype in self._dtypes.items()
        }

    def _fake(self, *args: Any) -> Any:
        return _packed(self._new_results(args))

    def _run(self, *args: Any) -> Any:
        plain = [described(x) for x in args]
        if EXPORTER.get():  # whose tensors have no memory to check
            results = {name: x.zero_() for name, x in self._new_results(plain).items()}
            self._kernel(*self._complete(args, results), **self._constants)
            return _packed(results)
        snapshot = self._kernel._parameters.snapshots.current(self._constants)
        key: Any = snapshot, *[x.dtype if isinstance(x, Tensor) else type(x) for x in plain]
        if key not in self._needs_zeros:
            check_arguments(self._inputs, args)
        results = self._new_results(plain)
        complete = self._complete(args, results)
        for name in self._needs_zeros.get_or_make(key, lambda: self._not_overwritten(complete)):
            results[name].zero_()
        self._kernel(*complete, **self._constants)
        return _packed(results)

    def _complete(self, args: Sequence[Any], results: Mapping[str, Any]) -> list[Any]:
        """The kernel's arguments."""
        given = iter(args)
        return [results[name] if name in results else next(given) for name in self._all]

    def _not_overwritten(self, complete: list[Any]) -> frozenset[str]:
        traced = self._kernel._trace(check_arguments(list(self._all.values()), complete), self._constants)
        for name in sorted(traced.written - {*self._dtypes, *self._updates}):
            raise Error(f"the kernel of {self._name} writes to {name}, so name that in `returns` or `updates`")
        return frozenset(name for name in self._dtypes if not is_overwritten(traced, name))

    def _keep(self, wanted: Sequence[bool], args: Sequence[Any], results: Any) -> Sequence[Any]:
        return self._complete(args, dict(zip(self._dtypes, _unpacked(results))))

    def _gradients(self, wanted: Sequence[bool], *rest: Any) -> list[Tensor | None]:
        assert self._backward is not None
        kept = dict(zip(self._all, rest))
        upstream = zip(self._dtypes, rest[len(kept) :])
        d_results = [torch.zeros_like(kept[name]) if given is None else given for name, given in upstream]
        found = self._backward(*d_results, *kept.values())
        needed = [parameter.name for parameter, wants in zip(self._inputs, wanted) if wants]
        for name in needed:
            if not isinstance(found, Mapping) or name not in found:
                raise Error(f"{name} requires grad, so the `backward` of {self._name} must give a dict with {name!r}")
        return [found[parameter.name] if parameter.name in needed else None for parameter in self._inputs]


@run_by_dynamo
def _obstacle_in_graph() -> str:
    op = traced_local("self")
    return deferred_change_to(op._kernel, op._constants)


def _running_module() -> str | None:
    """The innermost one whose own statements are running."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    return next((frame.f_globals.get("__name__") for frame in frames), None)


def _named(name: str, module: str | None = None) -> KernelOp:
    if name not in _BY_NAME and module:
        with suppress(ModuleNotFoundError):
            importlib.import_module(module)
    if name not in _BY_NAME:
        raise Error(f"the op {name} is not defined; import the module that calls as_op first")
    return _BY_NAME[name]


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise refuse(f"`returns` and `updates` take a parameter's name, or a list of names, not {names!r}")
    return (names,) if isinstance(names, str) else tuple(names)


def _result_dtype(parameter: Parameter, given: object) -> torch.dtype | None:
    """None stands for that of the first tensor argument."""
    dtype = parameter.dtype if given is None else as_wavegen_dtype(given)
    return None if dtype is None else getattr(torch, dtype.torch_name)


def _packed(results: dict[str, Tensor]) -> Any:
    tensors = tuple(results.values())
    return tensors if len(tensors) > 1 else tensors[0] if tensors else None


def _unpacked(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else () if results is None else (results,)


def _trace_backward_anew(result: Tensor) -> None:
    """AOTAutograd keeps no graph that calls an unknown function. Inductor still keeps the code made of it."""
