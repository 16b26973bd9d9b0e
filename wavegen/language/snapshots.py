"""Tells whether what a kernel's body read while it was traced has changed since."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Number
from operator import is_
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from wavegen.runtime.memo import Memo
from wavegen.runtime.torch_link.eager import has_elements

from .references import References

_REMEMBERED_CONSTANTS = 256
_PLAIN = frozenset({bool, int, str, type(None)})
_GEOMETRY = frozenset({"__get__", "__len__", "dim", "size", "numel", "stride", "element_size", "is_floating_point"})


class Snapshot:
    """The values of all that a body can read. Traces are kept under the snapshot that they were made in.

    One of too much to check has no roots, and never holds, so the body is traced on every call.
    """

    def __init__(self, roots: Sequence[object] | None) -> None:
        self.roots = roots
        self._tensors: dict[tuple[int, bool], Callable[[], object]] = {}
        self.retake()

    def retake(self) -> None:
        references = References(self.roots or ())
        if not references.complete:
            self.roots, references = None, References(())
        self._bindings = [(read, read()) for read in references.bindings]
        self._collections = [(read, tuple(read())) for read in references.collections]
        self._facts = [(read, read()) for read in (*references.facts, *self._tensors.values())]

    def holds(self) -> bool:
        """Each call of a kernel asks."""
        for read, old in self._bindings:
            if read() is not old and not _is_same(read(), old):
                return False
        for read_items, old_items in self._collections:
            items = tuple(read_items())
            if len(items) != len(old_items):
                return False
            if not all(map(is_, items, old_items)) and not all(map(_is_same, items, old_items)):
                return False
        for read, old in self._facts:
            if read() != old:
                return False
        return self.roots is not None

    def add_tensor(self, tensor: torch.Tensor, with_elements: bool) -> None:
        if (key := (id(tensor), with_elements)) not in self._tensors:
            read = self._tensors[key] = partial(_described, tensor, with_elements)
            self._facts.append((read, read()))


class Snapshots:
    """Those of one function, for each set of constants. All its schedules share them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._by_constants: Memo[Snapshot] = Memo(_REMEMBERED_CONSTANTS)

    def current(self, constants: Mapping[str, object]) -> Snapshot:
        """The same object for as long as nothing changes."""
        key = tuple(map(constant_key, constants.values()))
        snapshot = self._by_constants.get(key)
        if snapshot is None or not snapshot.holds():
            roots = None if snapshot and snapshot.roots is None else [self._function, *constants.values()]
            self._by_constants.put(key, snapshot := Snapshot(roots))
        return snapshot

    @contextmanager
    def tracing(self, snapshot: Snapshot) -> Iterator[None]:
        """What the body itself changes, such as a cache or a count of its traces, is no reason to trace it again."""
        holding = [each for each in list(self._by_constants.values()) if each.holds()]
        with _TensorReads(snapshot):
            yield
        for each in holding:
            if not each.holds():
                each.retake()


class _TensorReads(TorchFunctionMode):
    """A body may reach a whole model's weights, so only the tensors that it does look at are compared."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        with_elements = isinstance(result, torch.Tensor) or getattr(function, "__name__", "") not in _GEOMETRY
        for given in (*args, *(kwargs or {}).values()):
            for x in given if isinstance(given, list | tuple) else [given]:
                if isinstance(x, torch.Tensor) and has_elements(x):
                    self._snapshot.add_tensor(x, with_elements)
        return result


def constant_key(value: Any) -> tuple[Any, ...]:
    """Equal only for constants that trace alike. Python's == holds for 1, 1.0 and True, and for 0.0 and -0.0."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, Number):
        return kind, repr(value)
    if isinstance(value, tuple):
        return kind, *map(constant_key, value)
    if isinstance(value, frozenset):
        return kind, frozenset(map(constant_key, value))
    if isinstance(value, torch.Tensor):
        raise TypeError("a tensor hashes by its identity, and may change")
    if kind.__hash__ is object.__hash__ or not hasattr(value, "__dict__") and not is_dataclass(kind):
        return kind, value
    # Its == may pass over attributes that the body reads.
    declared = fields(kind) if is_dataclass(kind) else ()
    attributes = {field.name: getattr(value, field.name, None) for field in declared} | getattr(value, "__dict__", {})
    compared = [constant_key(attributes.pop(field.name)) for field in declared if field.compare]
    return kind, value, *compared, *map(_attribute_key, attributes.values())


def _attribute_key(value: object) -> object:
    if isinstance(value, tuple):
        return (*map(_attribute_key, value),)
    return constant_key(value) if type(value) in _PLAIN or isinstance(value, Number) else id(value)


def _described(tensor: torch.Tensor, with_elements: bool) -> object:
    """Not its version, which a write through `.data` or under inference mode leaves as it was."""
    return tensor.shape, tensor.dtype, with_elements and repr(tensor.tolist())


def _is_same(new: object, old: object) -> bool:
    """A number that is assigned anew is another object."""
    if type(new) is not type(old) or new is old:
        return new is old
    if isinstance(new, tuple) and isinstance(old, tuple):
        return len(new) == len(old) and all(map(_is_same, new, old))
    return type(new) in (int, float, str) and repr(new) == repr(old)
