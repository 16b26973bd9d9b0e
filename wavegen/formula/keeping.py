"""What the forward pass keeps for the backward pass. All else is computed again from the inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from wavegen.ir import Node, Value
from wavegen.ir.analysis import backward_slice, derive
from wavegen.ir.attributes import DIM, KIND, TENSOR
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.source import Parameter

from .formula import Formula, Sizes
from .settling import is_picked_from_settled

SPARE_BYTES = 1 << 30  # that any call may take, however small its tensors
# Writing and reading an f32 takes a GPU as long as a product of this depth: 800 TFLOP/s, beside 4 TB/s.
_DEPTH_OF_A_TRIP = 800
_SHRINKAGE = 16  # a product this many times smaller than an operand costs nothing to keep
_CHEAP = {*POINTWISE, "detach"}


@dataclass
class Choice:
    kept: list[Value] = field(default_factory=list)
    stand_ins: dict[Value, int] = field(default_factory=dict)  # the values that a result stands for, with its place
    repeats_product: bool = False  # whether one that is worth keeping is too large


def choose_kept(
    gradients: Sequence[Value], results: Sequence[Value], upstream: Sequence[Parameter], formula: Formula, sizes: Sizes
) -> Choice:
    stand_ins = _stand_ins(results)
    choice, at_hand = _choose(gradients, results, upstream, formula, sizes, stand_ins)
    if spared := {value for value in choice.stand_ins if _is_pointwise_in(at_hand, value)}:
        stand_ins = {value: place for value, place in stand_ins.items() if place not in map(stand_ins.get, spared)}
        choice, _ = _choose(gradients, results, upstream, formula, sizes, stand_ins)
    return choice


def _is_pointwise_in(at_hand: set[Value], value: Value) -> bool:
    """Then computing it again costs less than reading it, as with a softmax beside its input, peak and total."""
    found = backward_slice([value], lambda node: node.op in _CHEAP)
    return all(each in at_hand or each.made_by(*_CHEAP) or not _inputs(each) for each in found)


def _choose(
    gradients: Sequence[Value],
    results: Sequence[Value],
    upstream: Sequence[Parameter],
    formula: Formula,
    sizes: Sizes,
    stand_ins: dict[Value, int],
) -> tuple[Choice, set[Value]]:
    """It also gives the values that the backward pass then reads from memory, other than results."""
    choice, names = Choice(), {each.name for each in upstream}
    room, early = max(SPARE_BYTES, 2 * formula.traffic(sizes)), dict[Value, bool]()

    def is_early(value: Value) -> bool:
        """Whether the forward pass can know it."""
        return derive(value, _inputs, lambda each, inputs: all(inputs) and _tensor(each) not in names, early)

    forward = set(backward_slice(results))
    is_made_early = results[0].dims == () and len(results) == 1
    users: dict[Value, set[Node]] = defaultdict(set)
    pending, seen, found = list(gradients), set(gradients), []
    while pending:
        value = pending.pop()
        assert value.node
        if value in stand_ins:
            choice.stand_ins[value] = stand_ins[value]
            continue
        if (value in forward or (is_made_early and is_early(value))) and _is_worth_keeping(value, sizes):
            if sizes.bytes(value) <= room:
                room -= sizes.bytes(value)
                found.append(value)
                continue
            choice.repeats_product |= value.node.op == "mma"
        for source in _inputs(value):
            users[source].add(value.node)
            if source not in seen:
                seen.add(source)
                pending.append(source)
    choice.kept = list(dict.fromkeys(_finished(value, users, is_early) for value in found))
    return choice, {*found, *filter(_tensor, seen)}


def _inputs(value: Value) -> list[Value]:
    return value.node.inputs if value.node else []


def _tensor(value: Value) -> str | None:
    return node[TENSOR] if (node := value.made_by("read")) else None


def _is_costly(value: Value) -> bool:
    return any(each.made_by("mma", "reduce") for each in backward_slice([value]))


def _stand_ins(results: Sequence[Value]) -> dict[Value, int]:
    """A result stands for its value before the last cast too, unless the formula goes on with that.

    An extreme must keep its bits, since its gradient goes to the elements that equal it.
    """
    used = [source for value in backward_slice(results) for source in _inputs(value)]
    found = {}
    for place, result in enumerate(results):
        if _is_costly(result) and not is_picked_from_settled(result):
            found[result] = place
            cast = result.made_by("cast")
            if cast and result.dtype.is_float and result.dtype.bytes == 2 and used.count(cast.inputs[0]) == 1:
                if not ((fold := cast.inputs[0].made_by("reduce")) and fold[KIND] != "add"):
                    found.setdefault(cast.inputs[0], place)
    return found


def _is_worth_keeping(value: Value, sizes: Sizes) -> bool:
    node = value.node
    assert node
    if node.op in _CHEAP or not node.inputs or node.op in ("read", "lookup", "settled"):
        return False
    if is_picked_from_settled(value):
        return False
    count, largest = sizes.count(value.dims), max(sizes.count(each.dims) for each in node.inputs)
    if node.op == "mma":
        return sizes[node[DIM]] >= _DEPTH_OF_A_TRIP or count * _SHRINKAGE <= largest
    return count < largest


def _finished(value: Value, users: dict[Value, set[Node]], is_early: Callable[[Value], bool]) -> Value:
    """The last and narrowest function of it through which all its uses go, as `1 / total` is for a total."""
    best = value
    while len(users[value]) == 1:
        (user,) = users[value]
        others = [each for each in user.inputs if each is not value]
        if user.op not in _CHEAP or any(each.dims for each in others):
            break
        if user.result.dims != value.dims or not is_early(user.result):
            break
        value = user.result
        best = value if value.dtype.bytes <= best.dtype.bytes and _can_be_stored(value) else best
    return best


def _can_be_stored(value: Value) -> bool:
    return bool(value.dtype.torch_name)
