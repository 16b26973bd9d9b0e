"""Formulas and plans as text, for torch's graphs and for the disk. Reading makes nothing but wavegen's own records."""

from __future__ import annotations

import importlib
import itertools
import json
from dataclasses import fields, is_dataclass
from typing import Any

from wavegen.ir import DTYPES, Block, DType, Graph, Node, Value

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, frozenset)}


def to_text(record: object) -> str:
    """Equal records give equal texts, in any process."""
    return json.dumps(_Writer().write(record), separators=(",", ":"))


def from_text(text: str) -> Any:
    return _Reader().read(json.loads(text))


class _Writer:
    """All but a plain value becomes a list that starts with its kind. Values are numbered as they are made."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}
        self._count = itertools.count()

    def write(self, x: Any) -> Any:
        kind = type(x)
        if kind in (type(None), bool, int, float, str):
            return x
        if kind in (tuple, list):
            return [kind.__name__, *map(self.write, x)]
        if kind is frozenset:
            return ["frozenset", *sorted(map(self.write, x), key=repr)]
        if kind is dict:
            return ["dict", *(self.write(part) for pair in x.items() for part in pair)]
        if kind is DType:
            return ["dtype", x.name]
        if kind is Value:
            return ["value", self._numbers[x]]
        if kind is Block:
            return ["block", self._define(x.arguments), list(map(self._node, x.nodes)), self._used(x.results)]
        if kind is Graph:  # nothing has been decided about a formula
            parts: Any = [x.name, x.level, x.body]
        elif is_dataclass(kind):
            parts = [getattr(x, field.name) for field in fields(kind)]
        else:
            parts = x.__reduce__()[1] if isinstance(x, str) else tuple(x)
        assert _is_record(kind), f"a {kind} has no text"
        return [f"{kind.__module__}:{kind.__name__}", *map(self.write, parts)]

    def _node(self, node: Node) -> list[Any]:
        described = map(self.write, (node.attrs, node.blocks, node.location))
        return [node.op, self._used(node.inputs), *described, self._define(node.results)]

    def _used(self, values: list[Value]) -> list[int]:
        return [self._numbers[value] for value in values]

    def _define(self, values: list[Value]) -> list[Any]:
        for value in values:
            self._numbers[value] = next(self._count)
        return [self.write(value.type) for value in values]


class _Reader:
    def __init__(self) -> None:
        self._values: list[Value] = []

    def read(self, x: Any) -> Any:
        if not isinstance(x, list):
            return x
        kind, *parts = x
        if kind == "dtype":
            return DTYPES[parts[0]]
        if kind == "value":
            return self._values[parts[0]]
        if kind == "block":
            return Block(self._define(parts[0]), list(map(self._node, parts[1])), self._used(parts[2]))
        parts = list(map(self.read, parts))
        if kind == "dict":
            return dict(zip(parts[::2], parts[1::2]))
        return _COLLECTIONS[kind](parts) if kind in _COLLECTIONS else _record_named(kind)(*parts)

    def _node(self, parts: list[Any]) -> Node:
        op, inputs, *described, types = parts
        attrs, blocks, location = map(self.read, described)
        node = Node(op, self._used(inputs), attrs, [], blocks, location)
        node.results = self._define(types, node)
        return node

    def _used(self, numbers: list[int]) -> list[Value]:
        return [self._values[number] for number in numbers]

    def _define(self, types: list[Any], node: Node | None = None) -> list[Value]:
        values = [Value(self.read(type), node) for type in types]
        self._values += values
        return values


def _is_record(kind: Any) -> bool:
    is_own = isinstance(kind, type) and kind.__module__.startswith("wavegen.")
    return is_own and (is_dataclass(kind) or issubclass(kind, str | tuple))


def _record_named(path: str) -> Any:
    module, name = path.split(":")
    if module.split(".")[:2] in (["wavegen", folder] for folder in ("ir", "algebra", "formula", "planning")):
        kind = getattr(importlib.import_module(module), name)
        if _is_record(kind):
            return kind
    raise ValueError(f"{path} is no record of a formula or a plan")
