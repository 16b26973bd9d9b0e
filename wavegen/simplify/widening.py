"""Gives each access that is left to the waves the widest vectors that its addresses allow.

`find_access` knows the case that copies and TMA need: an index plus a multiple, in rows of whole 16 bytes. Here a
vector may be shorter, its coordinates may be any expression that counts up, and they may count in small steps.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from wavegen.ir import Graph, Node, Tile, Value, i32
from wavegen.ir.analysis import backward_slice
from wavegen.ir.rewrite import Rewriter
from wavegen.ir.source import LONGEST_STEP, Records
from wavegen.job import Job

from .access import ACCESS, Access, Stride
from .atomics import goes_singly
from .progressions import Progression, Progressions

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


def _fields(node: Node, job: Job) -> Records | None:
    """The tensor's short records, if the access takes one of their fields."""
    signature = job.signature(node[ACCESS].tensor)
    if signature.records is None or signature.unit_axis is None:
        return None
    field = node.inputs[signature.unit_axis - len(node[ACCESS].axes)].constant
    return signature.records if field in range(signature.records.length) else None


class _Widener(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.progressions = job, cache(partial(Progressions, job))
        self.writes = Counter(node[ACCESS].tensor for node in graph.walk() if node.op == "write")
        self.widened: dict[Node, Access] = {}
        for node in graph.walk():
            if node.op in ("read", "write") and not node[ACCESS].whole_vectors and not goes_singly(node):
                best = max(self._choices(node), key=lambda access: (access.whole_vectors, access.vector), default=None)
                if best and best != node[ACCESS]:
                    self.widened[node] = best

    def _choices(self, node: Node) -> Iterator[Access]:
        """For each dim along which only one axis moves, and each length of a stretch."""
        job, axes, value = self.job, node[ACCESS].axes, (node.results or node.inputs)[0]
        signature, records = job.signature(node[ACCESS].tensor), _fields(node, job)
        if signature.unit_axis is None or signature.packed_axis is not None:
            return
        moving, bases = records.axis if records else signature.unit_axis, node.inputs[-len(axes) :]
        walk, others = axes[moving].walk, [number for number in range(len(axes)) if number != moving]
        for dim in [walk] if walk else bases[moving].dims:
            longest = math.gcd(value.tile.shape[dim], job.target.vector_bytes // value.dtype.bytes)
            for known in (self.progressions(dim, 1 << bits) for bits in range(1, longest.bit_length())):
                place = known[bases[moving]]
                if place is None or not all(axes[each].walk != dim and known.is_steady(bases[each]) for each in others):
                    continue
                place = place.plus(known.iota) if walk else place
                if not records:
                    yield from self._vectors(node, known, place, range(place.slope), signature.vector_bytes)
                elif place.slope == 1:
                    field = bases[signature.unit_axis].constant
                    place = place.times(records.length).plus(Progression.constant(field))
                    yield from self._vectors(node, known, place, [field], records.vector_bytes)

    def _vectors(
        self, node: Node, known: Progressions, place: Progression, phases: Iterable[int], vector_bytes: int
    ) -> Iterator[Access]:
        """`place` counts the elements of a row of memory."""
        job, access, value = self.job, replace(node[ACCESS], along=known.dim), (node.results or node.inputs)[0]
        step, size, is_write = place.slope, value.dtype.bytes, node.op == "write"
        if not 0 < abs(step) <= LONGEST_STEP:
            return
        yield access  # single elements, which neighbouring lanes had better take
        all_or_none = not is_write or known.is_steady(node.inputs[1])
        if vector_bytes and all_or_none and not (is_write and self.writes[access.tensor] < step):
            for phase in phases:
                vector = math.gcd(vector_bytes // size, step * known.length, place.multiple(phase))
                if vector > 1 and (width := vector // (step & -step)):
                    stride = Stride(step, phase) if step > 1 else None
                    yield replace(access, width=width, whole_vectors=True, stride=stride)
        is_long = (
            value.tile.shape[known.dim] * size >= _WAVES_IN_A_LONG_ROW * job.target.lanes * job.target.vector_bytes
        )
        is_aligned = job.signature(access.tensor).aligned and step == 1 and place.multiple() >= known.length
        if is_long and is_aligned and (all_or_none or _is_range(node.inputs[1], known)):
            yield replace(access, width=known.length)

    def _spell_out_fields(self, access: Access, inputs: list[Value], tile: Tile, records: Records) -> Access:
        """Gives both axes of the records a coordinate for each element, as those of a strided access have."""
        builder, axes, unit = self.builder, list(access.axes), self.job.signature(access.tensor).unit_axis
        assert access.along is not None and unit is not None
        row = Tile.shaped(i32, {access.along: tile.shape[access.along]})
        inputs[unit - len(axes)] = builder.broadcast(inputs[unit - len(axes)], row)
        if axes[records.axis].walk:
            base, iota = inputs[records.axis - len(axes)], builder.emit("iota", [], row, dim=access.along)
            inputs[records.axis - len(axes)] = builder.add(builder.cast(iota, base.dtype), base)
            axes[records.axis] = replace(axes[records.axis], walk=None, plain=False, checked=True)
        return replace(access, axes=tuple(axes))

    def default(self, node: Node) -> list[Value]:
        if node not in self.widened:
            return super().default(node)
        access, inputs, types = self.widened[node], self.all(node.inputs), [value.type for value in node.results]
        if access.stride and (records := _fields(node, self.job)):
            access = self._spell_out_fields(access, inputs, (node.results or node.inputs)[0].tile, records)
        return self.builder.node(node.op, inputs, types, **node.attrs | {"access": access}).results
