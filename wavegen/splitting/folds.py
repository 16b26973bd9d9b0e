"""How each value that a loop carries *folds* the steps into one. That says how the loop's parts merge."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from wavegen.ir import Block, DType, Node, Value, bf16, boolean, f16, f32, i32, i64
from wavegen.ir.analysis import carried_values, defined_in
from wavegen.ir.attributes import EXACT, KIND
from wavegen.ir.rewrite import has_effect

from .scaling import Factor, Scaling, find_scaling

_KINDS = {"add": "add", "sub": "add", "mma": "add", "max": "max", "min": "min"}
RANKINGS = {"argmax": "max", "argmin": "min"}
KINDS_OF_BOOLS = {"or": "max", "and": "min"}


class Obstacle(Exception):
    """Why a kernel cannot be split."""

    def __init__(self, cause: str, node: Node | None = None) -> None:
        super().__init__(cause)
        self.location = node.location if node else None


@dataclass(frozen=True)
class Fold:
    kind: str  # add, max or min; or position, for the second of an argmax's pair
    scaling: Scaling | None = None  # of a sum
    best: int = 0  # of a position, the place of the pair's value

    @property
    def peak(self) -> int | None:
        """The place of the maximum or minimum that this one's merge needs."""
        return self.scaling.place if self.scaling else self.best if self.kind == "position" else None


def find_folds(loop: Node) -> list[Fold]:
    """One for each carried value, or an `Obstacle`."""
    return _Step(loop).folds()


@dataclass
class _Path:
    """The ops that lead from a carried value to its next."""

    kinds: set[str] = field(default_factory=set)
    terms: list[Value] = field(default_factory=list)  # what they fold in
    factors: list[Factor] = field(default_factory=list)  # what they first multiply or divide it by
    inner: list[tuple[Node, int]] = field(default_factory=list)  # the loops that carry it meanwhile, and in which place
    rankings: list[Node] = field(default_factory=list)

    def only_passes(self, node: Node) -> bool:
        """Whether it is this inner loop or this argmax, and nothing else."""
        passed = [*(loop for loop, _ in self.inner), *self.rankings]
        return passed == [node] and not self.terms and not self.factors


class _Step:
    def __init__(self, loop: Node) -> None:
        self.loop, self.body, self.carried = loop, loop.blocks[0], carried_values(loop)
        self.sources = {value: {place} for place, value in enumerate(self.carried)}  # the carried values behind each
        self.inner: dict[Node, list[Fold]] = {}
        for node in self.body.nodes:
            self._follow(node)

    def _sources(self, values: Iterable[Value]) -> set[int]:
        return set().union(*(self.sources.get(value, ()) for value in values))

    def _follow(self, node: Node) -> None:
        if not (sources := self._sources(node.uses())):
            return
        inside = (value for block in node.blocks for value in (*block.results, *_uses(block)))
        if node.op == "iterate" and not self._sources(inside):
            self.inner[node] = folds = find_folds(node)
            for fold, first, result in zip(folds, node.inputs, node.results):
                peak = [] if fold.peak is None else [node.inputs[fold.peak]]
                self.sources[result] = self._sources([first, *peak])
            return
        if any(map(has_effect, node.walk())):
            raise Obstacle("this depends on what the loop carries, and a part lacks the earlier steps", node)
        self.sources.update(dict.fromkeys(node.results, sources))
        if node.op in RANKINGS:  # the best value does not depend on where the last one was
            self.sources[node.results[0]] = self._sources([*node.inputs[:2], *node.inputs[3:]])

    def folds(self) -> list[Fold]:
        paths = [self._path(place) for place in range(len(self.carried))]
        return [self._fold(place, paths) for place in range(len(paths))]

    def _path(self, place: int) -> _Path:
        path, pending, seen = _Path(), [self.body.results[place]], {self.carried[place]}
        while pending:
            if (value := pending.pop()) in seen:
                continue
            if place not in self.sources.get(value, ()) or value.node is None:
                raise Obstacle("the loop replaces a value that it carries, and folds nothing into it", self.loop)
            seen.add(value)
            pending += self._step_back(value, value.node, place, path)
        if len(path.kinds) > 1:
            raise Obstacle(f"a carried value passes through both {' and '.join(sorted(path.kinds))}", self.loop)
        return path

    def _step_back(self, value: Value, node: Node, place: int, path: _Path) -> list[Value]:
        """The inputs through which the carried value reaches this one."""
        if node in self.inner:
            path.inner.append((node, number := node.results.index(value)))
            path.kinds.add(self.inner[node][number].kind)
            return [node.inputs[number]]
        if node.op in RANKINGS and len(node.inputs) > 2 and not self._sources([node.inputs[0], *node.inputs[3:]]):
            path.rankings.append(node)
            path.kinds.add("position" if (number := node.results.index(value)) else RANKINGS[node.op])
            return [node.inputs[1 + number]]
        own = [x for x in node.inputs if place in self.sources.get(x, ())]
        others = [x for x in node.inputs if x not in own]
        if node.op == "select" and not self._sources(node.inputs[:1]) and len(own) == 2:
            path.terms.append(node.inputs[0])
            return own
        if node.op == "broadcast" or (node.op == "cast" and _keeps_order(node)):
            return own
        if len(own) == 1 and (node.op == "mul" or (node.op == "div" and own[0] is node.inputs[0])):
            if _uncast(own[0]) is self.carried[place] or _uncast(own[0]).made_by("mul", "div"):
                path.factors.append((node.op, others[0]))
                return own
        elif len(own) == 1 and (kind := _kind(node, own[0])):
            path.kinds.add(kind)
            path.terms.append(node.result if node.op in ("mma", "reduce") else others[0])
            return own
        raise Obstacle(
            "a carried value passes through this op, and only sums, maxima, minima and MMAs merge from parts", node
        )

    def _folded_in(self, term: Value, place: int) -> list[Value]:
        """A reduction that takes the carried value stands for its other inputs."""
        return term.node.inputs[:-1] if term.node and place in self.sources.get(term, ()) else [term]

    def _fold(self, place: int, paths: list[_Path]) -> Fold:
        path = paths[place]
        kind = next(iter(path.kinds), "max")  # which keeps a value that never changes
        terms = [self._folded_in(term, place) for term in path.terms]
        others = self._sources([*(x for term in terms for x in term), *(factor for _, factor in path.factors)])
        if kind == "position" or any(self.inner[loop][number].scaling for loop, number in path.inner):
            return self._paired_fold(path, paths)
        if not others and not path.factors:
            return Fold(kind)
        if not others:
            raise Obstacle("each step scales a carried value, by a factor that no running maximum gives", self.loop)
        peak = paths[min(others)]
        is_peak = peak.kinds in ({"max"}, {"min"}) and self.sources[self.body.results[min(others)]] == others
        if kind != "add" or len(others) > 1 or not is_peak or peak.factors or path.inner:
            raise Obstacle(
                "a carried value depends on another, and not as a sum does on its running maximum", self.loop
            )
        may_pass_by = any(term.dtype == boolean for term in path.terms)  # a `where` might lead around the factors
        if may_pass_by or not (
            scaling := find_scaling(self.loop, min(others), min(peak.kinds), place, path.factors, terms)
        ):
            raise Obstacle(
                "a carried sum depends on a running maximum, and its factor is not shown to turn the terms under one"
                " maximum into those under the next",
                self.loop,
            )
        return Fold(kind, scaling)

    def _paired_fold(self, path: _Path, paths: list[_Path]) -> Fold:
        """That of an argmax or an inner loop serves here, if this loop only hands it both values of the pair."""
        if path.inner:
            node, number = path.inner[0]
            fold = self.inner[node][number]
            first = node.inputs[fold.peak or 0]
        else:
            node, fold, first = path.rankings[0], Fold("position"), path.rankings[0].inputs[1]
        peak = next((place for place, value in enumerate(self.carried) if value is _uncast(first)), None)
        is_steady = not fold.scaling or defined_in(self.loop).isdisjoint(fold.scaling.constants)
        if peak is None or not (is_steady and path.only_passes(node) and paths[peak].only_passes(node)):
            raise Obstacle("this changes two carried values together, and the loop around it changes them too", node)
        return Fold(fold.kind, fold.scaling and replace(fold.scaling, place=peak), peak)


def _uses(block: Block) -> Iterable[Value]:
    return (value for node in block.nodes for value in node.uses())


def _kind(node: Node, carried: Value) -> str | None:
    """Of the fold, if the node takes the carried value where a fold does."""
    op = node[KIND] if node.op == "reduce" else node.op
    expected = {"sub": node.inputs[:1], "reduce": node.inputs[1:], "mma": node.inputs[2:]}.get(node.op, node.inputs)
    return (KINDS_OF_BOOLS if carried.dtype == boolean else _KINDS).get(op) if carried in expected else None


def _keeps_order(cast: Node) -> bool:
    """Whether it only rounds. One that wraps or saturates would do so at other points in a part."""
    before, after = cast.inputs[0].dtype, cast.result.dtype
    if before.kind == after.kind == "int":
        return EXACT in cast or _is_within(cast.inputs[0], after)
    return {before, after} <= {f16, bf16, f32}


def _is_within(value: Value, dtype: DType) -> bool:
    """Whether an integer fits a dtype, as the greatest of several that were widened from it does."""
    least, most = dtype.limits

    def fits(each: Value) -> bool:
        if each.dtype.kind != "int":
            return False
        low, high = each.dtype.limits if each.constant is None else (each.constant, each.constant)
        return bool(least <= low and high <= most)

    pending, seen = [value], set()
    while pending:
        if (each := pending.pop()) not in seen and not fits(each):
            if not (candidates := _candidates(each)):
                return False
            seen.add(each)
            pending += candidates
    return True


def _candidates(value: Value) -> list[Value]:
    """Those whose elements are the only ones that a value can take, if that is known."""
    if (node := value.made_by(*RANKINGS)) and len(node.inputs) > 2 and value is node.results[0]:
        return node.inputs[:2]
    if (node := value.made_by("reduce")) and node[KIND] in ("max", "min") and len(node.inputs) > 1:
        return node.inputs
    if (node := value.made_by("cast")) and value.dtype in (i32, i64) and node.inputs[0].dtype.bytes < value.dtype.bytes:
        return node.inputs
    return node.inputs if (node := value.made_by("max", "min", "broadcast", "repeat")) else []


def _uncast(value: Value) -> Value:
    return cast.inputs[0] if (cast := value.made_by("cast")) else value
