"""A gather whose rows come in runs, as the boxes of TMA: one for each run, and then zeros over the invalid rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from wavegen.ir import Node, Tile, Value
from wavegen.ir.analysis import backward_slice, derive
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import Buffer
from wavegen.schedule.fitting.tiles import LARGE_WORKGROUP
from wavegen.simplify.access import ACCESS, Access, Run
from wavegen.simplify.positions import scalar_bounds

_SMALLEST_BOX = 4096  # bytes; one lane issues all boxes, so smaller ones are left to the copies that all lanes make
_SMALLEST_BOX_IF_BUSY = 2048  # a large workgroup has longer steps, and loses issue slots to a producer that copies


@dataclass(frozen=True)
class Boxes:
    access: Access  # of one box
    run: Run
    bases: Sequence[Value]  # as tiles, and whether or not a row is valid
    bounds: Sequence[tuple[Value, bool]]  # on the valid rows

    @property
    def scalars(self) -> list[Value]:
        """All that the boxes' places follow from."""
        sources = backward_slice(self.bases, lambda node: bool(node.results[0].dims))
        return [*(value for value in sources if not value.dims), *(bound for bound, _ in self.bounds)]

    def corner(self, rewriter: Rewriter, row: int) -> list[Value]:
        builder = rewriter.builder

        def at_row(value: Value, inputs: list[Value]) -> Value:
            if not (value.dims and value.node):
                return rewriter[value]
            if value.node.op == "iota":
                return builder.constant(row)
            return builder.emit(value.node.op, inputs, Tile(value.dtype), **value.node.attrs)

        def sources(value: Value) -> list[Value]:
            return value.node.inputs if value.dims and value.node else []

        corner = [derive(base, sources, at_row) for base in self.bases]
        if not self.bases[self.run.axis].dims:  # the axis walks the dim already
            corner[self.run.axis] = builder.add(corner[self.run.axis], row)
        return corner

    def valid_rows(self, rewriter: Rewriter, rows: int) -> tuple[Value, Value]:
        """The first, and the one after the last."""
        builder = rewriter.builder
        first, stop = builder.constant(0), builder.constant(rows)
        for bound, upper in self.bounds:
            row = builder.clamp(rewriter[bound], 0, rows)
            if upper:
                stop = builder.apply("min", stop, row)
            else:
                first = builder.apply("max", first, row)
        return first, stop


def find_boxes(read: Node, buffer: Buffer, job: Job) -> Boxes | None:
    access, bases = read[ACCESS], list(read.inputs)
    if (run := access.run) is None or not any(base.dims for base in bases):
        return None
    if run.length < buffer.rows:
        run = replace(run, length=math.gcd(run.length, buffer.box_rows()))
        size = run.length * buffer.row_bytes
        smallest = _SMALLEST_BOX_IF_BUSY if job.waves >= LARGE_WORKGROUP else _SMALLEST_BOX
        if size % buffer.alignment or (size < smallest and not job.schedule.producer):
            return None
    bounds: list[tuple[Value, bool]] = []
    if run.guard is not None:
        guard = bases[run.guard].made_by("select")
        if guard is None or not (bounds := scalar_bounds(guard.inputs[0])):
            return None
        bases[run.guard] = guard.inputs[1]
    axes = list(access.axes)
    axes[run.axis] = replace(axes[run.axis], walk=run.dim)
    return Boxes(replace(access, axes=tuple(axes)), run, bases, bounds)
