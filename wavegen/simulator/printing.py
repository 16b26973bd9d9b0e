"""Puts the waves' parts of a printed tile back together."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict

import numpy as np

from wavegen.ir import Node
from wavegen.ir.attributes import DIMS

from .registers import Register, widen


class Printer:
    """One workgroup's prints, in the order in which they were first reached."""

    def __init__(self, workgroup: int) -> None:
        self.workgroup = workgroup
        self.executions: Counter[tuple[Node, int]] = Counter()
        self.parts: dict[tuple[Node, int], list[list[np.ndarray]]] = defaultdict(list)

    def add(self, wave: int, node: Node, values: Register, valid: Register, *positions: Register) -> None:
        dtype = node.inputs[0].dtype
        valid, *columns = np.broadcast_arrays(valid, widen(values, dtype) if dtype.is_float else values, *positions)
        self.executions[node, wave] += 1
        self.parts[node, self.executions[node, wave]].append([column[valid] for column in columns])

    def flush(self) -> None:
        for (node, _), parts in self.parts.items():
            values, *positions = (np.concatenate(column) for column in zip(*parts))
            if len(values):
                print(self._format(node, values, positions))

    def _format(self, node: Node, values: np.ndarray, positions: list[np.ndarray]) -> str:
        axes = [np.unique(along) for along in positions]
        ranges = [
            f"{dim}={axis[0]}" + (f":{axis[-1] + 1}" if len(axis) > 1 else "") for dim, axis in zip(node[DIMS], axes)
        ]
        # Which of the values stands at each position of the tile, or -1.
        sources = np.full([1, *map(len, axes)], -1)
        sources[(np.zeros(len(values), int), *map(np.searchsorted, axes, positions))] = np.arange(len(values))
        title = (
            f"{node.inputs[0].dtype}" + (f"[{', '.join(ranges)}]" if ranges else "") + f" in workgroup {self.workgroup}"
        )
        return f"{title}{f', {node.location}' if node.location else ''}\n{_as_text(values, sources.squeeze())}"


def _as_text(values: np.ndarray, sources: np.ndarray) -> str:
    if sources.min() >= 0:
        return np.array2string(np.asarray(values[sources]), threshold=sys.maxsize)
    texts = [*map(str, values), "--"]
    width = max(map(len, texts))
    return np.array2string(sources, threshold=sys.maxsize, formatter={"int": lambda index: texts[index].rjust(width)})
