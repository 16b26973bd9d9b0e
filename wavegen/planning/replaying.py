"""Writes a kernel's body in the language, from its formula and its loop nest. This runs while the kernel is traced."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy

from wavegen.algebra.bounds import Bounds
from wavegen.algebra.rescaling import Rescaling, Weight
from wavegen.ir import Node, Tile, Value
from wavegen.ir.analysis import backward_slice, derive
from wavegen.ir.attributes import DIM, DIMS, GROUP, KIND, TF32
from wavegen.ir.folding import identity
from wavegen.ir.opcodes import POINTWISE
from wavegen.ops.context import current
from wavegen.ops.control import iterate
from wavegen.ops.expression import Expression, operand
from wavegen.ops.mma import product
from wavegen.ops.ranking import best_along_unit
from wavegen.ops.reduce import reduce_value
from wavegen.ops.shape import position

from .accesses import Accessor
from .nest import Pass, Scope, weight_needs, written_values
from .nodes import FOLDS, node_of, scan_before
from .scans import scan_step
from .validity import Validity, Witness, find_validity

Carried = dict[Node, list[Value]]

_OPPOSITES = {"lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}


@dataclass
class _Finish:
    """What a carried value still needs once its loop has ended."""

    carried: Value
    rescaling: Rescaling | None = None
    shift: Value | None = None
    witnesses: Sequence[Witness] = ()

    def needs(self) -> list[Value]:
        weights = self.rescaling.weights if self.rescaling else ()
        steps = ((before, node_of(made)) for each in weights for before, made in zip(each.path, each.path[1:]))
        offsets = [value for before, node in steps for value in node.inputs if value is not before]
        return [
            *offsets,
            *(value for witness in self.witnesses for value in witness.inputs if isinstance(value, Value)),
        ]


@dataclass
class _Frame:
    """What one scope knows."""

    images: dict[Value, Value] = field(default_factory=dict)
    finishes: dict[Value, _Finish] = field(default_factory=dict)
    starts: dict[Node, Value] = field(default_factory=dict)  # of the sums that go on from an outer loop's
    states: dict[Node | None, list[Value]] = field(default_factory=dict)  # of the scans, before this step
    next_states: dict[Node, list[Value]] = field(default_factory=dict)


class Replayer:
    def __init__(self, top: Scope, accessor: Accessor, bounds: Bounds) -> None:
        self._top, self._accessor, self._bounds = top, accessor, bounds
        self._trace = current()
        self._builder = self._trace.builder
        values = {value for scope in top.walk() for value in scope.values}
        roots = (root for scope in top.walk() for root in scope.writes)
        self._uses = Counter([*roots, *(source for value in values for source in node_of(value).inputs)])

    def run(self) -> None:
        self._trace.locates = False
        self._scope(self._top, _Frame())

    def _scope(self, scope: Scope, frame: _Frame) -> None:
        for each in scope.passes:
            self._pass(each, frame)
        self._write(scope.writes, frame)

    def _write(self, roots: Sequence[Value], frame: _Frame) -> None:
        """What follows elementwise from values at hand is made before a write, which then need not hold those."""
        for at, root in enumerate(roots):
            for value in written_values(root) if roots[at + 1 :] else ():
                self._value(value, frame)
            for later in roots[at + 1 :]:
                missing = backward_slice([later], lambda node: node.results[0] not in frame.images)
                if all(value in frame.images or value.made_by(*POINTWISE) for value in missing):
                    self._value(later, frame)
            self._accessor.write(root, lambda value: self._value(value, frame))

    def _type(self, value: Value) -> Tile:
        return self._trace.tile(value.dtype, value.dims)

    def _value(self, value: Value, frame: _Frame) -> Value:
        def sources(each: Value) -> Sequence[Value]:
            node = node_of(each)
            if each in frame.finishes:
                return frame.finishes[each].needs()
            if scan_before(node) in frame.states:
                return ()
            return self._accessor.computed_coordinates(node) if node.op == "read" else node.inputs

        def rule(each: Value, inputs: list[Value]) -> Value:
            node = node_of(each)
            self._builder.location = node.location
            if each in frame.finishes:
                return self._finished(frame.finishes[each], frame)
            if (scan := scan_before(node)) in frame.states:
                return frame.states[scan][0]
            made = self._scan(node, inputs, frame) if node in frame.states else self._node(node, inputs)
            frame.images.update(zip(node.results, made))
            return frame.images[each]

        return derive(value, sources, rule, frame.images)

    def _scan(self, node: Node, inputs: list[Value], frame: _Frame) -> list[Value]:
        interface = self._accessor.interface
        assert interface.roles.walk
        is_first = self._builder.apply("eq", position(interface.loop_dim(node[DIM])), 0)
        results, frame.next_states[node] = scan_step(node, inputs, frame.states[node], is_first, interface.roles.walk)
        return results

    def _node(self, node: Node, inputs: list[Value]) -> list[Value]:
        builder, types = self._builder, [self._type(value) for value in node.results]
        if node.op in ("read", "index", "size"):
            return [self._accessor.replayed(node, inputs)]
        if node.op in FOLDS:
            return self._reduction(node, inputs, [])
        if node.op == "settled":
            return inputs
        if node.op == "lookup":
            return [builder.emit("take", inputs, types[0], dim=node[DIMS][0])]
        if node.op == "select" and inputs[0].constant is not None:
            return [builder.broadcast(inputs[1 if inputs[0].constant else 2], types[0])]
        if len(types) == 1:
            return [builder.emit(node.op, inputs, types[0], **node.attrs)]
        return builder.node(node.op, inputs, types, **node.attrs).results

    def _reduction(self, node: Node, inputs: Sequence[Value], start: Sequence[Value]) -> list[Value]:
        self._builder.location, dim, group = node.location, node[DIM], node.get(GROUP, 0)
        if node.op == "reduce":
            return [reduce_value(node[KIND], inputs[0], start[0] if start else None, dim, group)]
        if node.op == "mma":
            accumulator, attrs = Expression(start[0]) if start else None, {"tf32": True} if TF32 in node else {}
            return [operand(product(inputs[0], inputs[1], accumulator, dim, group, **attrs)).value]
        if dim in self._trace.units:
            return list(best_along_unit(node.op, inputs[0], start, dim))
        return self._builder.node(node.op, [*inputs, *start], list(map(self._type, node.results)), **node.attrs).results

    def _start(self, node: Node, outer: _Frame) -> list[Value]:
        """What a loop first carries for a reduction or a scan."""
        if node in outer.starts:
            return [outer.starts[node]]
        kind = node.get(KIND, node.op.removeprefix("arg") if node.op.startswith("arg") else "add")
        numbers = [identity(kind, node.results[0].dtype), *[-1 if node.op in FOLDS else 0] * len(node.results[1:])]
        types = (self._trace.tile(value.dtype, set(value.dims) - {node[DIM]}) for value in node.results)
        return list(map(self._builder.constant, numbers, types))

    def _pass(self, each: Pass, outer: _Frame) -> None:
        builder, validity = self._builder, find_validity(each, self._bounds)
        imports = {value: self._value(value, outer) for value in each.body.imports}
        carriers = each.carriers()

        def by_node(values: Sequence[Any]) -> dict[Node, list[Value]]:
            flat = (operand(value).value for value in values)
            return {node: [next(flat) for _ in node.results] for node in carriers}

        def where() -> Expression:
            frame = _Frame(dict(imports))
            return Expression(builder.all([self._term(*pair, frame) for pair in validity.terms.items()]))

        def step(*carried: Any) -> list[Expression]:
            later = self._step(each, validity, _Frame(dict(imports)), by_node(carried))
            return [Expression(value) for node in carriers for value in later[node]]

        builder.location = (carriers or [node_of(root) for root in each.writes])[0].location
        initial = [Expression(value) for node in carriers for value in self._start(node, outer)]
        dim = sympy.Symbol(self._accessor.interface.loop_dim(each.dim))
        last = by_node(iterate(dim, initial, where if validity.terms else None)(step) or ())
        last |= {
            node: [builder.constant(-0.0 if node.result.dtype.is_float else 0, self._type(node.result))]
            for node in each.joined
        }
        for node in each.reductions:
            rescaling, witnesses = each.rescaled.get(node), validity.witnesses.get(node, ())
            shift = self._last_shift(node_of(rescaling.peak), last) if rescaling else None
            outer.finishes |= {
                result: _Finish(value, rescaling, shift, witnesses) for result, value in zip(node.results, last[node])
            }

    def _term(self, term: Value, holds: bool, frame: _Frame) -> Value:
        """A comparison is turned round and not negated, so that it can still bound the loop."""
        node = node_of(term)
        if holds or node.op not in _OPPOSITES or node.inputs[0].dtype.is_float:
            return self._value(term, frame) if holds else self._builder.negate(self._value(term, frame))
        return self._builder.apply(_OPPOSITES[node.op], *(self._value(side, frame) for side in reversed(node.inputs)))

    def _step(self, each: Pass, validity: Validity, frame: _Frame, earlier: Carried) -> Carried:
        builder, later = self._builder, dict[Node, list[Value]]()
        for term, holds in validity.terms.items():
            frame.images[term] = builder.constant(holds, self._type(term))
        continued = {node: inner for node in each.reductions if (inner := self._continued_by(node, each))}
        frame.starts = {inner: earlier[node][0] for node, inner in continued.items()}
        frame.states = {node: earlier[node] for node in each.body.scans}
        for nested in each.body.passes:
            self._pass(nested, frame)
        # Written first, a product need not stay in registers beside what the reductions make of it.
        finished = [root for root in each.body.writes if root in frame.finishes]
        self._write(finished, frame)
        for value in () if each.body.scans else each.body.values:
            if value.made_by("mma") and value not in each.added:  # these go first, so that they run together
                self._value(value, frame)
        # A peak goes first, since other reductions can then use its masked operand in place of a copy of their own.
        peaks_of_sums = {node_of(rescaling.peak) for rescaling in each.rescaled.values()}
        for node in sorted(each.reductions, key=lambda node: node not in peaks_of_sums and node not in each.rescaled):
            carrier = each.joined.get(node, node)
            start = later.get(carrier) or earlier[node]
            if rescaling := each.rescaled.get(node):
                peaks = *earlier[node_of(rescaling.peak)], *later[node_of(rescaling.peak)]
                for weight in rescaling.weights:
                    start = [builder.mul(start[0], self._weigh(weight, rescaling, frame, *peaks))]
            if node in continued:
                later[node] = [frame.finishes[continued[node].result].carried]
            else:
                later[carrier] = self._reduction(node, [self._value(value, frame) for value in node.inputs], start)
        self._write([root for root in each.body.writes if root not in finished], frame)
        for node in each.body.scans:
            self._value(node.results[0], frame)
        return later | frame.next_states

    def _continued_by(self, node: Node, each: Pass) -> Node | None:
        """A sum of an inner loop's sums needs no accumulator of its own."""
        inner = node_of(node.inputs[0])
        if each.dim not in self._trace.units or node.op != "reduce" or self._uses[node.inputs[0]] > 1:
            return None
        is_plain = any(inner in other.reductions and not (other.rescaled or other.joined) for other in each.body.passes)
        return (
            inner if is_plain and node[KIND] == inner.get(KIND, "add") == "add" and node not in each.rescaled else None
        )

    def _guarded(self, peak: Value) -> Value:
        builder = self._builder
        return builder.select(builder.apply("eq", builder.apply("abs", peak), math.inf), 0.0, peak)

    def _last_shift(self, peak: Node, last: Carried) -> Value:
        """Where all elements are the peak's identity, the weight at 0 may overflow, so the sum gets their own."""
        builder, (value,) = self._builder, last[peak]
        return builder.select(builder.apply("eq", value, -identity(peak[KIND], value.dtype)), 0.0, value)

    def _weigh(self, weight: Weight, rescaling: Rescaling, frame: _Frame, old: Value, new: Value) -> Value:
        """Puts the weight under the new peak into the frame, and gives the factor for what was summed before."""
        builder, node = self._builder, node_of(weight.value)
        x, *rates = (self._value(value, frame) for value in weight_needs(rescaling)[weight.value])
        builder.location, shift = node.location, self._guarded(new)
        slope = builder.constant(-1 if weight.negated else 1, x.dtype)
        for (op, _), rate in zip(weight.rates, rates):
            slope = builder.apply(op, slope, rate)

        def power(value: Value) -> Value:
            return builder.apply(node.op, builder.mul(builder.sub(value, shift), slope))

        frame.images[weight.value] = builder.broadcast(power(x), self._type(weight.value))
        if weight.falls:
            return power(old)
        return builder.select(builder.apply("eq", builder.apply("abs", old), math.inf), 1.0, power(old))

    def _finished(self, finish: _Finish, frame: _Frame) -> Value:
        builder, total = self._builder, finish.carried
        for weight in finish.rescaling.weights if finish.rescaling else ():
            assert finish.shift
            exponent = finish.shift
            for before, made in zip(weight.path, weight.path[1:]):
                node = node_of(made)
                inputs = [exponent if value is before else frame.images[value] for value in node.inputs]
                if node.op == "mul":  # rounded, as the offset's own product was, so that the two cancel
                    exponent = builder.apply("fma", *inputs, -0.0)
                elif node.op != "broadcast":
                    exponent = builder.emit(node.op, inputs, builder.joined_type(inputs).of(made.dtype), **node.attrs)
            total = builder.mul(total, builder.apply(node_of(weight.value).op, exponent))
        for op, given in finish.witnesses:
            masked = builder.apply(op, *(frame.images[x] if isinstance(x, Value) else x for x in given))
            is_lost = builder.all([builder.apply("ne", masked, masked), builder.apply("eq", total, 0)])
            total = builder.select(is_lost, math.nan, total)
        return total
