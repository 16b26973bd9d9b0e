"""Gives each access that is left to the waves the widest vectors that its addresses allow.

`find_access` knows the case that copies and TMA need: an index plus a multiple, in rows of whole 16 bytes. Here a
vector may be shorter, its coordinates may be any expression that counts up, and they may count in small steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import backward_slice
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

from .access import ACCESS, Access, Stride
from .progressions import Progression, Progressions

_LONGEST_STEP = 4  # as of a pixel's channels; a read that stands alone moves this many times what it needs
_WAVES_IN_A_LONG_ROW = 2  # a vector for each of their lanes; the one that holds the row's end goes element by element


def widen_accesses(graph: Graph, job: Job) -> Graph:
    widener = _Widener(graph, job)
    return widener.run(graph) if widener.widened else graph


def _is_range(valid: Value, known: Progressions) -> bool:
    """Whether a condition only compares positions, and so changes at few places in a row."""
    for term in backward_slice([valid], lambda node: node.op in ("and", "or", "xor")):
        bound = term.made_by("before", "lt", "le")
        if not (term.made_by("and", "or", "xor") or known[term] or (bound and all(known[x] for x in bound.inputs))):
            return False
    return True


class _Widener(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.progressions = job, cache(partial(Progressions, job))
        self.widened: dict[Node, Access] = {}
        for node in graph.walk():
            if node.op in ("read", "write") and not node[ACCESS].whole_vectors:
                choices = [choice for dim in self._dims(node) for choice in self._choices(node, dim)]
                if choices:
                    self.widened[node] = max(choices, key=lambda access: (access.whole_vectors, access.vector))

    def _dims(self, node: Node) -> list[str]:
        """Those along which only the unit axis may move."""
        axes, signature = node[ACCESS].axes, self.job.signature(node[ACCESS].tensor)
        if (unit := signature.unit_axis) is None or signature.packed_axis is not None:
            return []
        dims = [walk] if (walk := axes[unit].walk) else node.inputs[unit - len(axes)].dims
        return [dim for dim in dims if all(axis.walk != dim for axis in (*axes[:unit], *axes[unit + 1 :]))]

    def _coordinate(self, node: Node, known: Progressions) -> Progression | None:
        """Along the unit axis, if all others stay."""
        axes, unit = node[ACCESS].axes, self.job.signature(node[ACCESS].tensor).unit_axis
        assert unit is not None
        others = node.inputs[-len(axes) :]
        base = known[others.pop(unit)]
        if base is None or not all(map(known.is_steady, others)):
            return None
        return base.plus(known.iota) if axes[unit].walk else base

    def _choices(self, node: Node, dim: str) -> Iterator[Access]:
        job, access, value = self.job, node[ACCESS], (node.results or node.inputs)[0]
        signature, extent, size = job.signature(access.tensor), value.tile.shape[dim], value.dtype.bytes
        widest = job.target.vector_bytes // size
        for length in (1 << bits for bits in range(1, math.gcd(extent, widest).bit_length())):
            known = self.progressions(dim, length)
            if not (coordinate := self._coordinate(node, known)):
                continue
            step, all_or_none = coordinate.slope, node.op == "read" or known.is_steady(node.inputs[1])
            for phase in range(step if all_or_none and signature.vector_bytes and step <= _LONGEST_STEP else 0):
                vector = math.gcd(signature.vector_bytes // size, step * length, coordinate.multiple(phase))
                if vector > 1 and (width := vector // (step & -step)):
                    stride = Stride(step, phase) if step > 1 else None
                    yield replace(access, along=dim, width=width, whole_vectors=True, stride=stride)
            is_long = extent >= _WAVES_IN_A_LONG_ROW * job.target.lanes * widest
            cut_at_edges = all_or_none or _is_range(node.inputs[1], known)
            if signature.aligned and is_long and cut_at_edges and step == 1 and coordinate.multiple() >= length:
                yield replace(access, along=dim, width=length)

    def default(self, node: Node) -> list[Value]:
        if node not in self.widened:
            return super().default(node)
        attrs, types = node.attrs | {"access": self.widened[node]}, [value.type for value in node.results]
        return self.builder.node(node.op, self.all(node.inputs), types, **attrs).results
