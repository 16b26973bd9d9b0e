"""Reverse mode: from a formula, one that also gives what is kept, and one that gives the gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from wavegen.algebra.extremes import products_beside_extremes
from wavegen.algebra.shifts import are_independent
from wavegen.ir import Block, Error, Graph, Node, Value, bf16, f16, f32
from wavegen.ir.attributes import KIND, NAME, TENSOR
from wavegen.ir.divided import undivided
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.source import Parameter
from wavegen.ir.verifier import verify
from wavegen.ops.promotion import convert

from .builder import FormulaRewriter, Wrapper, needed_nodes
from .factored import Gradient, building, total
from .formula import Formula, Sizes
from .keeping import Choice, choose_kept
from .normalising import normalised
from .rules import RULES, scattered, sources
from .settling import Rounder
from .tracing import unused_names


def differentiate(formula: Formula, wanted: Sequence[str], sizes: Mapping[str, int]) -> Differentiated:
    """`wanted` names the tensors that need a gradient. Only a size of 0 binds; the others guide what is kept."""
    return Differentiated(formula, wanted, formula.sizes(sizes))


class Differentiated:
    """`forward` gives the formula's results, and then what is kept. No gradient may flow back into those."""

    def __init__(self, formula: Formula, wanted: Sequence[str], sizes: Sizes) -> None:
        self._formula, self._wanted, self._sizes = formula, wanted, sizes
        graph = normalised(formula.graph, empty=[dim for dim, size in sizes.items() if not size])
        self._joint = Wrapper("detach", _idle_shifts(graph))
        self._results = self._joint.copy(graph.body.results, graph.body.nodes)
        self._nodes = needed_nodes(self._results, self._joint.builder.block.nodes)
        self._rounded = products_beside_extremes(Block([], self._nodes, self._results))
        names = unused_names("upstream", formula.parameters)
        self._upstream = [replace(result, name=next(names)) for result in formula.results]
        self._scales_last = False
        choice = self._choose_kept()
        # A scalar's gradient only scales the others, so the forward pass can make those while it has the products.
        # The scale is what keeps f16 gradients from underflowing, so there it must come first.
        is_half = any(node.op == "mma" and node.inputs[0].dtype == f16 for node in self._nodes)
        if choice.repeats_product and [result.dims for result in self._results] == [()] and not is_half:
            self._scales_last = True
            choice = self._choose_kept()
        self._stand_ins, names = choice.stand_ins, unused_names("kept", formula.parameters)
        stored = [self._joint.builder.cast(value, bf16) if value in choice.rounded else value for value in choice.kept]
        self._kept = {value: formula.tensor_for(next(names), each) for value, each in zip(choice.kept, stored)}
        graph = _extracted(formula.graph.name, [*self._results, *stored], self._joint, FormulaRewriter())
        self.forward = replace(formula, graph=graph, results=(*formula.results, *self._kept.values()))

    def backward(self, got: Sequence[bool], *, from_inputs: bool = False) -> Formula:
        """Its results are the wanted gradients, in their order. `got` says which results have a gradient.

        Its parameters are those that it uses of the formula's own, of the results of `forward` and of `upstream`, by
        their names, and a size for each dim. With `from_inputs` it uses no result, so it can be differentiated again.
        """
        formula, gradients, rewriter = self._formula, self._gradients(got), Rounder(self._rounded)
        saved = {value: formula.results[place] for value, place in self._stand_ins.items()} | self._kept
        for value, tensor in () if from_inputs else saved.items():
            rewriter.builder.location = value.node.location if value.node else None
            rewriter.images[value] = convert(rewriter.builder, rewriter.builder.read(tensor), value.dtype)
        graph = _extracted(f"{formula.graph.name}_backward", gradients, self._joint, rewriter)
        used = {node[TENSOR if node.op == "read" else NAME] for node in graph.walk() if node.op in ("read", "argument")}
        offered = (*formula.parameters, *self.forward.results, *self._upstream)
        dims = {undivided(dim) for each in formula.parameters if each.dtype or each.kind == "size" for dim in each.dims}
        sizes = zip(unused_names("size", offered), sorted({*dims, *dict(formula.twins)}))
        parameters = (
            *(each for each in offered if each.name in used),
            *(Parameter(name, "size", (dim,)) for name, dim in sizes),
        )
        names = unused_names("gradient", offered)
        results = tuple(replace(formula.tensors[name], name=next(names)) for name in self._wanted)
        return Formula(graph, parameters, results, formula.twins)

    @property
    def upstream(self) -> list[str]:
        """The name of each result's gradient."""
        return [each.name for each in self._upstream]

    def _choose_kept(self) -> Choice:
        gradients = self._gradients([True] * len(self._results))
        with self._joint.builder.tracing():
            return choose_kept(gradients, self._results, self._upstream, self._formula, self._sizes)

    def _gradients(self, got: Sequence[bool]) -> list[Value]:
        builder, tensors = self._joint.builder, self._formula.tensors
        with builder.tracing():
            seeds = [
                (result, convert(builder, builder.read(upstream), f32))
                for result, upstream, has in zip(self._results, self._upstream, got)
                if has and result.dtype.is_float
            ]
            one, scales = builder.constant(1, f32), [seed for _, seed in seeds if self._scales_last]
            starts = [(result, Gradient(one if self._scales_last else seed)) for result, seed in seeds]
            found, values = _reverse(self._nodes, starts, tensors, self._wanted, self._sizes), []
            for tensor in map(tensors.__getitem__, self._wanted):
                parts = found[tensor.name]
                value = total(parts).times(*scales).value() if parts else builder.constant(0, f32)
                assert tensor.dtype
                values.append(builder.spread(convert(builder, value, tensor.dtype), tensor.dims))
        return values


def _extracted(name: str, values: Sequence[Value], source: FormulaRewriter, rewriter: FormulaRewriter) -> Graph:
    return verify(rewriter.graph(name, rewriter.copy(values, source.builder.block.nodes)))


def _reverse(
    nodes: Sequence[Node],
    starts: Sequence[tuple[Value, Gradient]],
    tensors: Mapping[str, Parameter],
    wanted: Collection[str],
    sizes: Sizes,
) -> dict[str, list[Gradient]]:
    """The parts of each tensor's gradient."""
    active: set[Value] = set()
    for node in nodes:
        if node[TENSOR] in wanted if node.op == "read" else node.op != "detach" and not active.isdisjoint(node.uses()):
            active.update(result for result in node.results if result.dtype.is_float)
    parts: dict[Value, list[Gradient]] = defaultdict(list)
    for value, gradient in starts:
        parts[value].append(gradient)
    found: dict[str, list[Gradient]] = defaultdict(list)
    for node in reversed(nodes):
        if not any(result in active and parts[result] for result in node.results):
            continue
        building().location = node.location
        if node.op != "read" and node.op not in RULES:
            what = "wg.sparse_mma" if node.op == "decompress" else f"wg.{node.op}"
            raise Error(f"no gradient flows through {what}; pass what it takes through wg.detach", node.location)
        gradient = total(parts[node.results[0]])
        if node.op == "read":
            dims = tensors[node[TENSOR]].dims
            found[node[TENSOR]].append(scattered(gradient, dict(zip(dims, node.inputs)), dims))
            continue
        for place, source in enumerate(sources(node)):
            if source in active and (part := RULES[node.op](node, gradient, place, sizes)):
                spread = set(node.result.dims) - set(source.dims) if node.op in POINTWISE else set()
                for dim in sorted(spread, key=lambda dim: -sizes[dim]):
                    part = part.summed(dim)
                parts[source].append(part)
    return found


def _idle_shifts(graph: Graph) -> set[Value]:
    """The extremes that no result depends on, as they only shift exponentials. A guard counts as part of one."""
    users, idle = graph.users(), set()
    for node in graph.body.nodes:
        pending = [node.result] if node.op == "reduce" and node[KIND] in ("max", "min") else []
        seen = set(pending)
        while pending and (shift := pending.pop()).dtype.is_float:
            if are_independent(graph.body.results, shift, graph.body.nodes):
                idle.add(shift)
            else:
                later = {user.result for user in users[shift] if user.op in ("select", "max", "min")} - seen
                later |= {user.result for user in users[shift] if user.op == "cast"} - seen
                seen |= later
                pending += [value for value in later if value.dims == shift.dims or value.made_by("max", "min")]
    return idle
