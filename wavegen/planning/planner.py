"""The planner's steps, in order."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from wavegen.algebra.bounds import Bounds
from wavegen.algebra.extremes import products_beside_extremes
from wavegen.formula.formula import Formula, Sizes
from wavegen.formula.keeping import SPARE_BYTES
from wavegen.formula.normalising import normalised
from wavegen.formula.settling import Rounder
from wavegen.formula.takes import take_before_shifting
from wavegen.formula.tracing import unused_names
from wavegen.ir import CompilerError, Node, Value, i32
from wavegen.ir.attributes import DIMS, NAME, TENSOR
from wavegen.ir.source import Parameter
from wavegen.ir.verifier import verify

from .accesses import Slice, fresh
from .adding import with_added_sums
from .cancelling import with_dots
from .grouping import Storage, choose_storage, in_order, leanest_storage, merged
from .lookups import LookupResolver, exact_dims
from .plan import Plan, Slices
from .sketch import Limits, Sketch, Sketcher
from .slicing import ROUND_LENGTH, Run, inner_run, sliced
from .step import Step


def size_classes(formula: Formula, sizes: Mapping[str, int]) -> dict[str, int]:
    """Sizes that get one plan are rounded to the same. Where memory may run short, each size counts by itself."""
    known = formula.sizes(sizes)
    exact = exact_dims(formula, known)
    exact |= {dim for pair in formula.twins if not exact.isdisjoint(pair) for dim in pair}
    exact |= {twin for twin, root in formula.twins if root in exact}
    rounded = Sizes({dim: size if dim in exact else _rounded_up(size) for dim, size in known.items()})
    return dict(rounded if formula.traffic(rounded) <= SPARE_BYTES else known)


def _rounded_up(size: int) -> int:
    """Up to 1024, to a power of two or a multiple of 64, as whole dims are padded. Beyond, by at most a half."""
    power = 1 << max(size - 1, 0).bit_length()
    step = 64 if 64 < size <= 1024 else power // 4 if size > 1024 else power
    return math.ceil(size / step) * step


def plan(
    formula: Formula,
    sizes: Mapping[str, int],
    positive: Collection[str] = (),
    limits: Limits | None = None,
    trades_order: bool = False,
) -> Plan:
    """`positive` names the float parameters within `algebra.bounds.POSITIVE`, which let more steps be skipped."""
    known, facts, limits = formula.sizes(sizes), frozenset(positive), limits or Limits()
    allowed = max(SPARE_BYTES, formula.traffic(known))
    resolver = LookupResolver(formula, known, allowed)
    resolved = resolver.rewritten(take_before_shifting(formula.graph))
    graph = with_dots(normalised(resolved, facts), known, limits.side)
    prepared = replace(formula, graph=verify(graph))
    sketcher = Sketcher(prepared, known, Bounds(facts), limits)
    best = min(_finish(storage, allowed) for storage in choose_storage(prepared.graph, sketcher))
    if best.is_too_large or best.outgrows:
        lean = _finish(leanest_storage(prepared.graph, sketcher, min(sketcher.largest, allowed)), allowed)
        best = min(best, lean) if lean.running <= best.running or best.is_too_large else best
    runs, kernels = best.runs, best.kernels
    if best.time == math.inf:
        raise CompilerError(f"wavegen found no kernels for {formula.graph.name}")
    phases = {root: run for run in runs for root in run.roots}
    kernels = with_added_sums(kernels, sketcher, phases.get) if trades_order else kernels
    whole = {root for kernel in kernels for root in kernel.roots}
    whole = whole.difference(graph.body.results, *(run.local for run in runs))
    spare = min(SPARE_BYTES, allowed - sum(map(known.bytes, whole))) // max(len(runs), 1)
    assembler = _Assembler(prepared, sketcher, facts, runs, spare)
    steps, temporaries, zeroed = assembler.assemble(in_order(kernels, phases.get))
    return Plan(formula, steps, temporaries, zeroed, tuple(resolver.members.items()))


@dataclass(order=True)
class _Option:
    """The least is the best: one that keeps to the memory allowed, and then the quickest."""

    is_too_large: bool
    time: float  # with what its temporaries' bytes are worth
    running: float = field(compare=False)  # without that
    outgrows: bool = field(compare=False)  # whether a temporary is larger than any of the function's tensors
    runs: dict[Run, int] = field(compare=False)
    kernels: list[Sketch] = field(compare=False)


def _finish(storage: Storage, allowed: int) -> _Option:
    option = _sliced_and_merged(storage, allowed, is_thorough=False)
    if option.is_too_large and not (thorough := _sliced_and_merged(storage, allowed, is_thorough=True)).is_too_large:
        return thorough
    return option


def _sliced_and_merged(storage: Storage, allowed: int, is_thorough: bool) -> _Option:
    storage, runs = sliced(storage, allowed, SPARE_BYTES, is_thorough)
    sketcher, sizes = storage.sketcher, storage.sketcher.sizes
    phases = {root: run for run in runs for root in run.roots}

    def time_of(kernel: Sketch) -> float:
        """A slice may have too few workgroups where the whole has enough."""
        if not (run := phases.get(kernel.roots[0])) or kernel.time == math.inf:
            return kernel.time
        part = sketcher.resized(run.dim, runs[run]).sketch(kernel.roots, kernel.loads).time
        return max(kernel.time, part * sizes[run.dim] / runs[run] if part < math.inf else 0)

    kernels = merged(storage, phases.get, time_of)
    temporaries = [root for kernel in kernels for root in kernel.roots if root not in storage.results]
    # Joining kernels may have left a run with nothing to slice.
    runs = {run: length for run, length in runs.items() if not run.local.isdisjoint(temporaries)}
    phases = {root: run for root, run in phases.items() if run in runs}
    time = (running := sum(map(time_of, kernels))) + sketcher.storage_time(temporaries)
    shares = {root: min(length / sizes[run.dim], 1) for run, length in runs.items() for root in run.local}
    is_too_large = time == math.inf or sum(sizes.bytes(root) * shares.get(root, 1) for root in temporaries) > allowed
    outgrows = any(sizes.bytes(root) > sketcher.largest for root in temporaries)
    return _Option(is_too_large, time, running, outgrows, runs, kernels)


class _Extractor(Rounder):
    """Copies one kernel's part of a formula. What other kernels store, it reads."""

    def __init__(self, loads: Mapping[Value, Parameter], rounded: set[Value]) -> None:
        super().__init__(rounded)
        self._loads = loads

    def extract(self, nodes: Sequence[Node], values: Collection[Value]) -> None:
        for node in nodes:
            if any(result in values and result not in self._loads for result in node.results):
                self.visit(node)
            self.builder.location = node.location
            self.images |= {each: self.builder.read(self._loads[each]) for each in node.results if each in self._loads}

    def on_lookup(self, node: Node) -> Value | list[Value]:
        if node.inputs[0] not in self._loads:
            return self.default(node)
        return self.builder.read(self._loads[node.inputs[0]], dict(zip(node[DIMS], self.all(node.inputs[1:]))))


class _Assembler:
    def __init__(
        self, formula: Formula, sketcher: Sketcher, positive: frozenset[str], runs: Mapping[Run, int], spare: int
    ) -> None:
        self._spare = spare  # bytes that the temporaries of each run may take
        self._formula, self._sketcher, self._positive, self._runs = formula, sketcher, positive, runs
        self._names = unused_names("temporary", (*formula.parameters, *formula.results))
        self._tensors: dict[Value, list[Parameter]] = {}
        for result, value in zip(formula.results, formula.values):
            self._tensors.setdefault(value, []).append(result)

    def assemble(
        self, groups: Sequence[Sequence[Sketch]]
    ) -> tuple[tuple[Step | Slices, ...], tuple[Parameter, ...], frozenset[str]]:
        kernels, name = [kernel for group in groups for kernel in group], self._formula.graph.name
        roots = [root for kernel in kernels for root in kernel.roots]
        temporaries = tuple(self._temporary(root) for root in roots if root not in self._tensors)
        names = (f"{name}_{at}" if kernels[1:] else name for at in range(len(kernels)))
        steps: list[Step | Slices] = []
        for group in groups:
            run = next((run for run in self._runs if group[0].roots[0] in run.roots), None)
            made = tuple(self._step(next(names), kernel, run) for kernel in group)
            steps += [self._slices(run, group, made)] if run else made
        added = [root for root in roots if root.made_by("scatter") or any(root in run.sums for run in self._runs)]
        added += (root for kernel in kernels for root in kernel.added)
        return tuple(steps), temporaries, frozenset(each.name for root in added for each in self._tensors[root])

    def _slices(self, run: Run, kernels: Sequence[Sketch], steps: tuple[Step, ...]) -> Slices:
        def names(values: Iterable[Value]) -> frozenset[str]:
            return frozenset(self._tensors[value][0].name for value in run.local.intersection(values))

        length, local = self._runs[run], names(root for kernel in kernels for root in kernel.roots)
        count, several = inner_run(run, length, kernels, self._sketcher.sizes, self._spare)
        if several == 1:
            return Slices(run.dim, length, local, steps)
        waiting = names(value for kernel in kernels[count:] for value in (*kernel.roots, *kernel.loads))
        inner = Slices(run.dim, length, local - waiting, steps[:count])
        return Slices(run.dim, several * length, waiting, (inner, *steps[count:]))

    def _temporary(self, value: Value) -> Parameter:
        self._tensors[value] = [self._formula.tensor_for(next(self._names), value)]
        return self._tensors[value][0]

    def _step(self, name: str, kernel: Sketch, run: Run | None) -> Step:
        formula = self._formula
        # The kernel's own passes see the extremes that it computes, but not those that it loads.
        rounded = products_beside_extremes(formula.graph.body, ignored=kernel.values - kernel.loads)
        extractor = _Extractor({value: self._tensors[value][0] for value in kernel.loads}, rounded)
        extractor.extract(formula.graph.body.nodes, kernel.values)
        written = [(tensor, extractor[root]) for root in kernel.roots for tensor in self._tensors[root]]
        graph = verify(extractor.graph(name, [value for _, value in written]))
        used = {node[TENSOR if node.op == "read" else NAME] for node in graph.walk() if node.op in ("read", "argument")}
        offered = (*formula.parameters, *(tensors[0] for tensors in self._tensors.values()))
        parameters, slice = [each for each in offered if each.name in used], None
        if run:
            start = fresh("first", {each.name for each in offered})
            unit = math.gcd(self._runs[run], ROUND_LENGTH)
            slice = Slice(run.dim, start, unit, fresh(f"{run.dim}_all", set(self._sketcher.sizes)))
            parameters.append(Parameter(start, "scalar", (), i32))
        sums = run.sums.intersection(kernel.roots) if run else kernel.added
        added = frozenset(each.name for root in sums for each in self._tensors[root])
        part = Formula(graph, tuple(parameters), tuple(tensor for tensor, _ in written), formula.twins)
        assert kernel.roles
        return Step(part, kernel.roles, self._positive, added, slice)
