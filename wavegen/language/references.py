"""Finds the Python state that a kernel's body can read, from its bytecode.

The walk starts at the body and its constants. From a function it goes to the globals that the code names, the closure
and the defaults. From a container it goes to all the items. From an object, a class or a module it goes to those
attributes that any function on the way names, so the rest of a large object costs nothing.
"""

from __future__ import annotations

import dis
import functools
import gc
import os
import re
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from numbers import Number
from typing import Any, NamedTuple

import numpy
import torch

from wavegen.runtime.torch_link.internals import MODULE_TABLES

MISSING = object()

_OPAQUE = frozenset({"wavegen", "sympy"})  # never entered
# Their functions are followed to the attributes that they read, but not to their own globals.
# pytest is one, since it makes each `assert` in a body call its own functions.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "_pytest"}) - {"__main__"}
# Code that names one of these may read any attribute.
_REFLECTION = frozenset("getattr hasattr vars dir __dict__ attrgetter methodcaller asdict astuple".split())
_GLOBAL_REFLECTION = frozenset({"globals", "eval", "exec"})
# The methods that Python calls on a library's object though no code names them. Of a user's class, all such count.
_IMPLICIT = frozenset("__getattr__ __getitem__ __iter__ __len__ __contains__ __missing__ __get__ __wrapped__".split())
_WRAPPERS: tuple[type, ...] = (
    *(tuple, frozenset, slice, partial, property, staticmethod, classmethod, types.MappingProxyType),
    *(types.MethodType, types.MethodWrapperType, type({}.keys()), type({}.values()), type({}.items())),
)
_METHODS = (types.FunctionType, staticmethod, classmethod)
_CONSTRUCTORS = frozenset("__new__ __init__ __init_subclass__ __setstate__ __setattr__ __delattr__".split())
_HEAP_TYPE = 1 << 9  # of `type.__flags__`
_LONGEST_CALL = 12  # instructions
_MOST_OBJECTS = 10_000  # checking more takes about as long as tracing again
_REMEMBERED_CODE = 1024


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]


class _Namespace(NamedTuple):
    entries: Mapping[str, Any]
    is_users: bool
    wanted: set[str]
    followed: set[str]  # so far


class References:
    """Each of `bindings` gives one object. Each of `collections` gives several, and each of `facts` a plain value."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.bindings: list[Callable[[], object]] = []
        self.collections: list[Callable[[], Iterable[object]]] = []
        self.facts: list[Callable[[], object]] = []
        self._reached: dict[int, object] = {}
        self._scopes: set[int] = set()  # the dicts of modules
        self._pending = list(roots)
        self._attributes, self._globals, self._reflects = set(_IMPLICIT), set[str](), False
        self._users_attributes = {"__getattr__"}  # those that the user's own code names
        self._classes: set[type] = set()
        self._namespaces: list[_Namespace] = []
        self._bound: set[tuple[int, str]] = set()
        self.complete = True
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
                if len(self._reached) > _MOST_OBJECTS:
                    self.complete = False
                    return
            for namespace in self._namespaces:
                self._follow_attributes(namespace)
        for entries, is_users, _, _ in self._namespaces:
            if is_users and self._reflects:
                self.facts.append(partial(len, entries))
            if is_users:  # a new attribute may hide that of a class
                self.facts.append(partial(entries.keys().isdisjoint, self._users_attributes - entries.keys()))

    def include(self, owner: object, names: Iterable[str]) -> bool:
        """Whether the body may read one of these attributes or globals of `owner`; or its items, if none is named."""
        if not self.complete:
            return True
        owner = vars(owner) if isinstance(owner, types.ModuleType) else owner
        if id(owner) not in {*self._reached, *self._scopes, *map(id, self._classes)}:
            return False
        read = self._attributes | self._globals | {"cell_contents"}
        return self._reflects or not names or not read.isdisjoint(names)

    def _visit(self, value: Any) -> None:
        kind = type(value)  # which, unlike `isinstance`, runs no code of a proxy
        if id(value) in self._reached:
            return
        if _package(kind) in _OPAQUE:
            if "__wrapped__" in getattr(value, "__dict__", ()):  # a wg.function, whose body may be inlined
                self._pending.append(value.__wrapped__)
            return
        self._reached[id(value)] = value
        if kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, types.ModuleType):
            self._visit_module(value)
        elif issubclass(kind, type):
            self._visit_class(value, constructed=True)
        elif not issubclass(kind, torch.Tensor):  # the trace sees which tensors it reads
            self._visit_contents(value, kind)
            if not _is_builtin(kind) and not (issubclass(kind, Number) and _package(kind) in _LIBRARIES):
                self._visit_instance(value, kind)

    def _visit_function(self, function: types.FunctionType) -> None:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        if package in _OPAQUE:
            return
        names = _names_in(function.__code__)
        self._attributes |= names.attributes
        for cell in function.__closure__ or ():
            if id(cell) not in self._reached:
                self._reached[id(cell)] = cell
                self._bind(partial(_contents, cell))
        if function is os.getenv:  # whose global is the user's state
            self._pending.append(os.environ)
        if package in _LIBRARIES:
            return
        self._users_attributes |= names.attributes
        self._bind(partial(getattr, function, "__code__"))
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                self._bind(partial(getattr, function, defaults))
        if vars(function):
            self._add_namespace(vars(function), True)
        scope = function.__globals__
        self._scopes.add(id(scope))
        self._reflects |= not _REFLECTION.isdisjoint(names.globals | names.attributes)
        self._globals |= (read := names.globals if _GLOBAL_REFLECTION.isdisjoint(names.globals) else set(scope))
        for name in read:
            self._bind_entry(scope, name)
        parents = (scope.get("__package__") or "").split(".")
        for name in names.imports:
            relative = [".".join(filter(None, [*parents[: depth + 1], name])) for depth in range(len(parents))]
            for module in {name, name.partition(".")[0], *relative}:
                self._bind_entry(sys.modules, module)

    def _visit_module(self, module: types.ModuleType) -> None:
        package = str(vars(module).get("__name__")).partition(".")[0]
        if package not in _OPAQUE:
            self._scopes.add(id(vars(module)))
            is_users = package not in _LIBRARIES
            self._namespaces.append(_Namespace(vars(module), is_users, self._users_attributes, set()))

    def _visit_class(self, kind: type, *, constructed: bool) -> None:
        """The constructors count only where the code has the class itself: they name much that an object holds."""
        for base in (*kind.__mro__, *type.mro(type(kind))):
            if _is_builtin(base) or _package(base) in _OPAQUE:
                continue
            entries, is_users = vars(base), _package(base) not in _LIBRARIES
            if base not in self._classes:
                self._classes.add(base)
                # Its lookup in all of a module's children is replaced by one in those that are named.
                hidden = {"__getattr__"} if base is torch.nn.Module else set[str]()
                self._namespaces.append(_Namespace(entries, is_users, self._attributes, hidden))
            for name, member in entries.items() if is_users else ():
                if (
                    name.startswith("__")
                    and (constructed or name not in _CONSTRUCTORS)
                    and isinstance(member, _METHODS)
                ):
                    self._pending.append(member)

    def _visit_contents(self, value: Any, kind: type) -> None:
        if issubclass(kind, dict):
            ordered: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            self._collect(partial(ordered.keys, value))
            self._collect(partial(ordered.values, value))
        elif container := next((each for each in (list, set, deque) if issubclass(kind, each)), None):
            self._collect(partial(container.__iter__, value))
        elif issubclass(kind, _WRAPPERS):
            self._pending += gc.get_referents(value)
        elif kind is types.BuiltinFunctionType and not isinstance(value.__self__, types.ModuleType):
            self._pending.append(value.__self__)
        elif kind is functools.cached_property:
            self._pending.append(value.func)
        elif kind is ContextVar:
            self._bind(partial(value.get, MISSING))
        elif kind is weakref.ref:
            self._bind(value)
        elif issubclass(kind, numpy.ndarray):
            self.facts.append(lambda: (value.shape, value.dtype, value.tobytes()))
        elif kind.__name__ in ("bytearray", "array", "memoryview") and _package(kind) in _LIBRARIES:
            self.facts.append(partial(bytes, value))

    def _visit_instance(self, value: Any, kind: type) -> None:
        self._visit_class(kind, constructed=False)
        for base in kind.__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    self._bind(partial(_slot, slot, value))
        # A thread's local has a dict for each thread, which only its own lookup finds.
        lookup: Any = kind.__getattribute__
        read = partial(lookup if isinstance(lookup, types.WrapperDescriptorType) else object.__getattribute__, value)
        try:
            entries = read("__dict__")
        except (AttributeError, TypeError):
            return
        if read("__dict__") is entries:  # an alias such as `list[int]` gives a new view each time
            self.bindings.append(partial(read, "__dict__"))
        self._add_namespace(entries, True)
        for table in MODULE_TABLES if issubclass(kind, torch.nn.Module) else ():
            if table in entries:
                self._add_namespace(entries[table], True)

    def _add_namespace(self, entries: Mapping[str, Any], is_users: bool) -> None:
        self._namespaces.append(_Namespace(entries, is_users, self._attributes, set()))

    def _follow_attributes(self, namespace: _Namespace) -> None:
        entries, is_users, wanted, followed = namespace
        every = self._reflects and is_users
        for name in list(entries):
            if name not in followed and (name in wanted or (every and not str(name).startswith("__"))):
                followed.add(name)
                self._bind_entry(entries, name)

    def _bind_entry(self, entries: Mapping[str, Any], name: str) -> None:
        if (key := (id(entries), name)) not in self._bound:
            self._bound.add(key)
            self._bind(partial(entries.get, name, MISSING))

    def _bind(self, read: Callable[[], object]) -> None:
        self.bindings.append(read)
        self._pending.append(read())

    def _collect(self, read: Callable[[], Iterable[object]]) -> None:
        self.collections.append(read)
        self._pending += read()


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_builtin(kind: type) -> bool:
    """A class that `exec` makes may name that module too."""
    return kind.__module__ == "builtins" and not kind.__flags__ & _HEAP_TYPE


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return MISSING


def _slot(slot: types.MemberDescriptorType, value: object) -> object:
    try:
        return slot.__get__(value)
    except AttributeError:
        return MISSING


def _is_by_literal(call: list[dis.Instruction]) -> bool:
    """Whether it starts as `getattr(a.b, "name")` does, with or without a literal default. That reads no other."""
    steps = " ".join(f"CALL{each.arg}" if each.opname == "CALL" else each.opname for each in call[1:_LONGEST_CALL])
    pattern = r"LOAD_(FAST|DEREF|GLOBAL) (LOAD_ATTR )*LOAD_CONST (CALL2|LOAD_CONST CALL3)\b"
    return re.match(pattern, steps) is not None


@lru_cache(maxsize=_REMEMBERED_CODE)
def _names_in(code: types.CodeType) -> _Names:
    """Those that it loads, in the functions inside it too. A string may be an attribute's name."""
    names: dict[str, set[str]] = {field: set() for field in _Names._fields}
    instructions = [each for each in dis.get_instructions(code) if each.opname != "PRECALL"]
    for place, instruction in enumerate(instructions):
        operation, operand = instruction.opname, instruction.argval
        if operation == "LOAD_GLOBAL" and operand in ("getattr", "hasattr") and _is_by_literal(instructions[place:]):
            continue
        if operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names["globals"].add(operand)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            names["attributes"].add(operand)
        elif operation == "IMPORT_NAME":
            names["imports"].add(operand)
        elif operation == "MATCH_CLASS":
            names["attributes"].add("__dict__")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, inner in zip(names.values(), _names_in(constant)):
                own |= inner
        elif isinstance(constant, str) and constant.isidentifier():
            names["attributes"].add(constant)
    return _Names(*map(frozenset, names.values()))
