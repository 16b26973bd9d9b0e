"""A *routine* is a formula that can be run: it has plans, tapes and gradients, and a text that stands for it."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import torch

from wavegen.forking import new_lock
from wavegen.formula import Formula, differentiate
from wavegen.formula.builder import needed_nodes
from wavegen.ir import Block, Error, Location, i32, i64
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import TENSOR
from wavegen.language.kernel import default_target
from wavegen.ops.context import refuse
from wavegen.planning import Plan
from wavegen.runtime.calling.arguments import Arguments, check_arguments, check_runnable
from wavegen.runtime.calling.cache import compiler_identity
from wavegen.runtime.calling.tape import Replay, Tape, recording
from wavegen.runtime.memo import Memo
from wavegen.simulator import active_simulation

from .batching import batched
from .geometry import Geometry
from .plans import Plans
from .serial import from_text, to_text
from .shapes import first_tensor

_FORMAT = "formula1"
_REMEMBERED_ROUTINES = 4096
_REMEMBERED_GEOMETRIES = 1024


class Routine:
    _known: Memo[Routine] = Memo(_REMEMBERED_ROUTINES)

    def __init__(self, formula: Formula, text: str) -> None:
        self.formula, self.text, self.plans = formula, text, Plans(formula, text)
        self._geometry = Geometry(formula.parameters)
        self._replays: Memo[Replay] = Memo(_REMEMBERED_GEOMETRIES)
        self._gradients: Memo[Gradients] = Memo(_REMEMBERED_GEOMETRIES)
        self._batched: Memo[Routine] = Memo(_REMEMBERED_GEOMETRIES)

    @staticmethod
    def of(formula: Formula) -> Routine:
        """torch's caches know an op by its arguments. So the text names the compiler too, whose gradients they hold."""
        packed = base64.b64encode(zlib.compress(to_text(formula).encode())).decode()
        text = ":".join([formula.graph.name, _FORMAT, compiler_identity().hex()[:8], packed])
        return Routine._known.get_or_make(text, lambda: Routine(formula, text))

    @staticmethod
    def named(text: str) -> Routine:
        return Routine._known.get(text) or Routine._known.get_or_make(text, lambda: Routine(_formula_in(text), text))

    def launch(self, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        """On tensors that have elements, and that autograd need not follow."""
        if replay := self.replay_for(args):
            return replay(args)
        check_runnable(arguments := self.checked(args))
        sizes, target = arguments.sizes, default_target(arguments.device)
        for shown, location in self.formula.prints:
            _print(shown, location, args)
        results, replay = self.plans.attempt(args, sizes, target, partial(_recorded, args, sizes))
        if not self.formula.prints:
            self._replays.put(self._geometry.of(args, []), replay)
        return results

    def replay_for(self, args: Sequence[Any]) -> Replay | None:
        """What a launch just like this one has left. There is none for a call that autograd or a subclass must see."""
        try:
            return self._replays[self._geometry.of(args, [])]
        except Exception:  # a new call or a bad one: the checks tell which
            return None

    def checked(self, args: Sequence[Any]) -> Arguments:
        """A graph that holds the text may be run on anything."""
        arguments = check_arguments(self.formula.parameters, args)
        for traced, given in zip(self.formula.parameters, arguments.parameters):
            if (traced.dtype, given.dtype) == (i32, i64):
                raise refuse(f"{traced.name} needs 64 bits, as it did not when the graph was made; make that anew")
        return arguments

    def gradients(self, wanted: tuple[str, ...], sizes: dict[str, int]) -> Gradients:
        classes = self.plans.classes(sizes)
        return self._gradients.get_or_make((wanted, classes), lambda: Gradients(self, wanted, dict(classes)))

    def batched(self, names: tuple[str, ...]) -> Routine:
        return self._batched.get_or_make(names, lambda: Routine.of(batched(self.formula, names)))


class Backward(NamedTuple):
    routine: Routine
    reached: dict[str, int]  # the tensors whose gradients it gives, each with its place among the results

    def arguments(self, known: Mapping[str, Any], sizes: Mapping[str, Any]) -> list[Any]:
        parameters = self.routine.formula.parameters
        return [sizes[each.dims[0]] if each.kind == "size" else known[each.name] for each in parameters]


class Gradients:
    """The two passes of a routine, for the tensors that `wanted` names."""

    def __init__(self, routine: Routine, wanted: tuple[str, ...], sizes: dict[str, int]) -> None:
        self.routine, self._wanted = routine, wanted
        self._passes, self._lock = differentiate(routine.formula, wanted, sizes), new_lock()
        self._backward: dict[Hashable, Backward | None] = {}
        self.forward, self.upstream = Routine.of(self._passes.forward), self._passes.upstream
        results = self.forward.formula.results
        # The names of the forward pass's arguments, and then of its results.
        self.names = [each.name for each in (*routine.formula.parameters, *results)]
        self.floats = tuple(bool(each.dtype and each.dtype.is_float) for each in routine.formula.results)
        self.constant = [place for place in range(len(results)) if not any(self.floats[place : place + 1])]

    def backward(self, got: tuple[bool, ...], *, differentiable: bool = False) -> Backward | None:
        """`got` says which results have a gradient. None if no wanted tensor has a part in those."""
        if (got, differentiable) not in self._backward:
            with self._lock:
                self._backward[got, differentiable] = self._derived(got, differentiable)
        return self._backward[got, differentiable]

    @cached_property
    def saved(self) -> list[int]:
        """The places among `names` that a backward pass may need. One that is differentiated again uses only inputs."""
        passes = filter(None, [self.backward(self.floats, differentiable=again) for again in (False, True)])
        used = {each.name for backward in passes for each in backward.routine.formula.parameters}
        return [place for place, name in enumerate(self.names) if name in used]

    def _derived(self, got: tuple[bool, ...], differentiable: bool) -> Backward | None:
        """As in torch, a tensor that is not reached gets no gradient, and not one of zeros."""
        primal = self.routine.formula
        sources = backward_slice(compress(primal.values, got), lambda node: node.op != "detach")
        read = {node[TENSOR] for value in sources if (node := value.made_by("read"))}
        if not any(is_reached := [name in read for name in self._wanted]):
            return None
        whole = self._passes.backward(got, from_inputs=differentiable)
        # Tensors that are only added to each other share one gradient, as in torch.
        gradients = [(value, result.dims) for value, result in zip(whole.values, whole.results)]
        results = dict(compress(zip(gradients, whole.results), is_reached))
        places = {name: [*results].index(each) for name, each in compress(zip(self._wanted, gradients), is_reached)}
        values = [value for value, _ in results]
        graph = replace(whole.graph, body=Block([], needed_nodes(values, whole.graph.body.nodes), values))
        formula = replace(whole, graph=graph, results=tuple(results.values()))
        if not formula.tensors:  # its gradients are zeros, but it needs a device
            upstream = replace(primal.results[got.index(True)], name=self.upstream[got.index(True)])
            formula = replace(formula, parameters=(upstream, *formula.parameters))
        return Backward(Routine.of(formula), places)


def _print(shown: Formula, location: Location | None, args: Sequence[Any]) -> None:
    """The whole value, from kernels of its own."""
    if not active_simulation():
        raise Error("wg.print works only under `with wg.simulate(target):`", location)
    (x,), (result,) = Routine.of(shown).launch(args), shown.results
    ranges = ", ".join(f"{dim}=0:{size}" for dim, size in zip(result.dims, x.shape))
    print(f"{result.dtype}[{ranges}], {location}\n{(x.float() if x.is_floating_point() else x).cpu().numpy()}")


def _recorded(args: Sequence[Any], sizes: dict[str, int], plan: Plan) -> tuple[tuple[torch.Tensor, ...], Replay]:
    """The results, and the quickest way to those of a later call."""

    def run(args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        return plan.run(args, sizes, first_tensor(args))

    if active_simulation():
        return run(args), run
    # A tape allocates beside its first value.
    first = () if isinstance(args[0], torch.Tensor) else (first_tensor(args).new_empty(0),)
    parameters = enumerate(plan.formula.parameters, len(first))
    scalars = {each.name: place for place, each in parameters if each.kind == "scalar"}
    with recording(tape := Tape([*first, *args], scalars)):
        results = run(args)
    replay = tape.replay(results)
    return results, (lambda args: replay([*first, *args])) if replay and first else replay or run


def _formula_in(text: str) -> Formula:
    try:
        _, format, _, packed = text.rsplit(":", 3)
        formula = from_text(zlib.decompress(base64.b64decode(packed)).decode()) if format == _FORMAT else None
    except (ValueError, TypeError, LookupError, AttributeError, ImportError, zlib.error):
        formula = None
    if not isinstance(formula, Formula):
        raise Error("the graph holds a wg.function that is damaged, or of another version of wavegen; export it again")
    return formula
