"""Loops and conditions: which steps run, and which terms hold inside them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from wavegen.ir import Node, Value, boolean
from wavegen.ir.analysis import backward_slice, carried_values, defined_in
from wavegen.ir.attributes import DIM, PART_COUNT, TENSOR
from wavegen.ir.program import PART
from wavegen.job import Job

from .access import clipped_dims
from .bounds import StepBounds, Trend
from .crossing import Crossings, crosses_vectors
from .positions import Positions, Term, unbroadcast
from .ranges import Limit, find_limits, is_loop_constant
from .skipping import TileList, find_tile_list, scan_bounds, scan_tiles, trim_steps, visit_live_steps


class Control(Positions):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.terms: list[Term] = []

    def general_term(self, term: Value) -> Term:
        return Term(term.dims, self[term], self.builder.constant(True, boolean))

    def guarded(
        self, scalars: Sequence[Value], terms: Sequence[Term], body: Callable[[], list[Value]], skipped: list[Value]
    ) -> list[Value]:
        outer, self.terms = self.terms, [*self.terms, *terms]
        results = self.builder.branch(self.builder.all(self.all(scalars)), body, lambda: skipped)
        self.terms = outer
        return results

    def on_when(self, node: Node) -> None:
        terms = [self.general_term(term) for term in node.inputs if term.dims]
        self.guarded([term for term in node.inputs if not term.dims], terms, lambda: self.inline(node.blocks[0]), [])

    def on_iterate(self, node: Node) -> list[Value]:
        return _Loop(self, node).emit()

    def on_merge(self, node: Node) -> list[Value]:
        with self.builder.inside() as block:
            block.results = self.inline(node.blocks[0])
        types = [value.type for value in block.results]
        return self.builder.node("merge", self.all(node.inputs), types, [block], **node.attrs).results


class _Loop:
    """Each term of the loop's `where` bounds its range, lists its tiles, or is left to be tested in every step."""

    def __init__(self, control: Control, node: Node) -> None:
        self.control, self.builder, self.node, self.dim = control, control.builder, node, node[DIM]
        nodes, job, self.varying = node.blocks[0].nodes, control.job, defined_in(node)
        split = next((place for place, inner in enumerate(nodes) if inner.op == "where"), -1)
        self.condition, self.rest = nodes[: max(split, 0)], nodes[split + 1 :]

        self.constants: list[Value] = []
        self.limits: list[tuple[Value, Limit]] = []
        self.tiles: TileList | None = None
        self.others: list[Value] = []
        for term in nodes[split].inputs if split >= 0 else ():
            if is_loop_constant(term, self.varying):
                self.constants.append(term)
            elif job.allows("ranges") and (found := find_limits(control, term, self.dim, self.varying)):
                self.limits += [(term, limit) for limit in found]
                control.decisions.ranges = True
                if not all(limit.exact for limit in found):
                    self.others.append(term)
            elif (
                not self.tiles
                and job.allows("skip")
                and (tiles := find_tile_list(control, term, self.dim, self.varying))
            ):
                self.tiles, control.decisions.skip = tiles, True
            else:
                self.others.append(term)
        tiled, limited_ends = [term for term in self.others if term.dims], {limit.upper for _, limit in self.limits}
        # Where both ends have their limits, the little that is left to gain is not worth a reduction.
        self.bounds = StepBounds(control, self.dim, self.varying, tiled, reduces=len(limited_ends) < 2)
        limited, moving = dict(self.limits), [term for term, sample in self.bounds.samples.items() if sample.trend]
        # The terms whose bounds may show a step to be empty.
        self.bounded = [term for term in moving if not (term in limited or self.bounds.samples[term].high.constant)]
        self.crossing: list[Value] = []

    def emit(self) -> list[Value]:
        builder, control, job = self.builder, self.control, self.control.job
        start, stop = builder.constant(0, control.index_type), control.size(self.dim)
        for term in self.constants:
            stop = builder.select(control[term], stop, 0)
        for _, limit in self.limits:
            if limit.upper:
                stop = builder.apply("min", stop, limit.greatest)
            else:
                start = builder.apply("max", start, limit.least)
        extent, initial = job.extents[self.dim], control.all(self.node.inputs)
        first, last = builder.apply("udiv", start, extent), builder.ceil_div(stop, extent)
        trend = reduce(operator.or_, (self.bounds.samples[term].trend for term in self.bounded), Trend.STEADY)
        if trend and job.allows("ranges"):
            control.decisions.ranges = True
            first, last = trim_steps(control, self.dim, first, last, trend, self._may_hold)
        if self.tiles:
            first, last = self.tiles.rank(first), self.tiles.rank(last)
        stride = builder.constant(1, first.dtype)
        if PART_COUNT in self.node:
            first, last = self._own_part(first, last)
        scan: Callable[[Value, Value], list[Value]]
        if (loading := self._worth_scanning()) and self._only_cross(loading):
            self.crossing, crossings = loading, Crossings(control, self.dim, self.varying, loading, self._enter)
            (first, last), scan = crossings.trim(first, last), crossings.scan
        elif loading:
            scan = partial(scan_tiles, control, self.dim, enter=self._enter)
        elif trend == Trend.ERRATIC and job.allows("skip") and not self.tiles:
            scan = partial(scan_bounds, builder, self.dim, may_hold=self._may_hold)
        else:
            return builder.loop(first, last, stride, initial, self._step, dim=self.dim)
        control.decisions.skip = True
        return visit_live_steps(builder, self.dim, first, last, initial, scan, self._step)

    def _own_part(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The parts share the steps that ranges and lists have left, so that they have equal work."""
        builder, part = self.builder, self.control.part()
        steps = builder.apply("max", builder.sub(last, first), 0)
        if PART in self.control.job.traced.grid:  # so one binary serves any number of them
            parts = builder.cast(self.control.size(PART), steps.dtype)
            share = builder.apply("udiv", builder.add(steps, builder.sub(parts, 1)), parts)
        else:
            share = builder.ceil_div(steps, self.node[PART_COUNT])
        first = builder.mad(builder.cast(part, first.dtype), share, first)
        return first, builder.apply("min", builder.add(first, share), last)

    def _may_hold(self, first: Value, last: Value) -> Value:
        return self.builder.all([bounds.high for bounds in self.bounds.over(self.bounded, first, last)])

    def _worth_scanning(self) -> list[Value]:
        """The terms that load tiles, if their tensors keep still, so that they can be tested ahead of the steps."""
        job = self.control.job
        if not job.allows("skip") or any(inner.blocks or inner.op in ("write", "print") for inner in self.condition):
            return []
        if any(job.storage(inner[TENSOR]) in job.written for inner in self.condition if inner.op == "read"):
            return []

        def loads(term: Value) -> bool:
            sources = backward_slice([term], lambda node: not self.varying.isdisjoint(node.results))
            return any(value in self.varying and value.made_by("read") for value in sources)

        return [term for term in self.others if term.dims and loads(term)]

    def _only_cross(self, terms: list[Value]) -> bool:
        has_lanes = not (self.control.job.target.serial or self.tiles)
        return has_lanes and all(crosses_vectors(self.control, term, self.dim) for term in terms)

    def _enter(self, number: Value, edge: Value | None = None) -> list[Term]:
        """Move to a step, and give the terms with dims that hold in it. `edge` is what a scan says of `crossing`."""
        control, mixed = self.control, None
        if self.tiles:
            number, mixed = self.tiles.entry(number)
        control.steps[self.dim] = number
        for inner in self.condition:
            control.visit(inner)
        # A scalar term that became a limit holds in every step of the range.
        exact = [(term, limit) for term, limit in self.limits if term.dims and term not in self.others]
        terms = [self._limit_term(limit, term.dims) for term, limit in exact]
        if self.tiles and mixed and self.tiles.read.result.dims:
            terms.append(self._listed_term(self.tiles.read, mixed))
        if edge:
            terms.append(self._crossing_term(edge))
        return terms + [self._other_term(term) for term in self.others if term.dims and term not in self.crossing]

    def _crossing_term(self, edge: Value) -> Term:
        """A step that needs no mask loads no vector for it."""
        builder, control = self.builder, self.control
        made = [value for inner in self.condition for value in inner.results]
        outside, type = control.all(made), builder.all(control.all(self.crossing)).type

        def load() -> list[Value]:
            for inner in self.condition:
                control.visit(inner)
            return [builder.all(control.all(self.crossing))]

        (valid,) = builder.branch(edge, load, lambda: [builder.constant(True, type)])
        control.bind(made, outside)
        dims = tuple(dict.fromkeys(dim for term in self.crossing for dim in term.dims))
        return Term(dims, valid, edge, loads=True)

    def _other_term(self, term: Value) -> Term:
        general = replace(self.control.general_term(term), covers_tail=self._covered_tail(term))
        if not self.bounds.samples[term].trend or not self.control.job.allows("interior"):
            return general
        step = self.control.steps[self.dim]
        (bounds,) = self.bounds.over([term], step, self.builder.add(step, 1))
        return replace(general, edge=self.builder.negate(bounds.low))

    def _covered_tail(self, term: Value) -> str | None:
        read = term.made_by("read")
        return self.dim if read and self.dim in clipped_dims(read, self.control.job) else None

    def _step(self, number: Value, *carried: Value, edge: Value | None = None) -> list[Value]:
        control = self.control

        def rest_of_step() -> list[Value]:
            for inner in self.rest:
                control.visit(inner)
            return control.all(self.node.blocks[0].results)

        control.bind(carried_values(self.node), carried)
        terms = self._enter(number, edge)
        return control.guarded([term for term in self.others if not term.dims], terms, rest_of_step, list(carried))

    def _limit_term(self, limit: Limit, dims: tuple[str, ...]) -> Term:
        builder, control, dim = self.builder, self.control, self.dim
        if dim in control.job.traced.units:
            below = builder.apply("lt", control.origin(dim), limit.threshold)
        else:
            below = control.before(limit.threshold, dim)
        if limit.upper:
            return Term(dims, below, control.reaches(limit.least, dim), covers_tail=dim)
        return Term(dims, builder.negate(below), builder.apply("lt", control.origin(dim), limit.greatest))

    def _listed_term(self, read: Node, mixed: Value) -> Term:
        """A full tile loads no mask."""
        builder, control = self.builder, self.control
        outside = control[read.result]

        def load() -> list[Value]:
            control.visit(read)
            return [unbroadcast(control[read.result])]

        (valid,) = builder.branch(mixed, load, lambda: [builder.constant(True, unbroadcast(outside).type)])
        control.bind(read.results, [outside])
        return Term(read.result.dims, valid, mixed, self._covered_tail(read.result), loads=True)
