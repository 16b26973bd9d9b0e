"""What the forward pass keeps for the backward pass. All else is computed again from the inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from wavegen.ir import Node, Value, bf16, f32
from wavegen.ir.analysis import backward_slice, derive
from wavegen.ir.attributes import DIM, KIND, TENSOR
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.source import Parameter

from .factored import as_factor
from .formula import Formula, Sizes
from .settling import is_picked_from_settled

SPARE_BYTES = 1 << 30  # that any call may take, however small its tensors
# Writing and reading an f32 takes a GPU as long as a product of this depth: 800 TFLOP/s, beside 4 TB/s.
_DEPTH_OF_A_TRIP = 800
_SHRINKAGE = 16  # a product this many times smaller than an operand costs nothing to keep
_CHEAP = {*POINTWISE, "detach"}

Users = dict[Value, dict[Node, None]]


@dataclass
class Choice:
    kept: list[Value] = field(default_factory=list)
    rounded: set[Value] = field(default_factory=set)  # those of them that are kept as bf16
    stand_ins: dict[Value, int] = field(default_factory=dict)  # the values that a result stands for, with its place
    repeats_product: bool = False  # whether one that is worth keeping is too large


def choose_kept(
    gradients: Sequence[Value], results: Sequence[Value], upstream: Sequence[Parameter], formula: Formula, sizes: Sizes
) -> Choice:
    stand_ins = _stand_ins(results)
    choice, at_hand = _choose(gradients, results, upstream, formula, sizes, stand_ins)
    if spared := {value for value in choice.stand_ins if _is_pointwise_in(at_hand, value)}:
        stand_ins = {value: place for value, place in stand_ins.items() if place not in map(stand_ins.get, spared)}
        choice, at_hand = _choose(gradients, results, upstream, formula, sizes, stand_ins)
    for place, result in enumerate(results):
        if result.made_by(*_CHEAP) and not _is_costly(result):  # one such as a sum of two inputs saves a read
            more = {result: place} | stand_ins
            other, read = _choose(gradients, results, upstream, formula, sizes, more)
            if sum(map(sizes.bytes, {*read, result})) < sum(map(sizes.bytes, at_hand)):
                choice, at_hand, stand_ins = other, read, more
    return choice


def _is_pointwise_in(at_hand: set[Value], value: Value) -> bool:
    """Then computing it again costs less than reading it, as with a norm beside its input and its scale."""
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
    users: Users = defaultdict(dict)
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
            users[source][value.node] = None
            if source not in seen:
                seen.add(source)
                pending.append(source)
    choice.kept = list(dict.fromkeys(_finished(value, users, is_early) for value in found))
    products = [value for value in users if value.made_by("mma") and value in forward and value not in stand_ins]
    for dims in dict.fromkeys(value.dims for value in products if not is_made_early):
        alike = [value for value in products if value.dims == dims]
        last = _last_known(alike, users, is_early, gradients)
        rounded = {value for value in last if _is_rounded_anyway(value, users, gradients)}
        count = sum(sizes.bytes(value) // (2 if value in rounded else 1) for value in last)
        replaced = {_finished(value, users, is_early): sizes.bytes(value) for value in alike if value in found}
        more = count - sum(replaced.values())
        pays = more <= 0 or (more <= room and count <= _bytes_worth(alike, gradients, results, sizes))
        if pays and rounded and all(map(_can_be_stored, last)):
            choice.kept = list(dict.fromkeys([*(value for value in choice.kept if value not in replaced), *last]))
            choice.rounded |= rounded
            room -= more
    for dims in dict.fromkeys(value.dims for value in found if value.made_by("reduce") and not is_made_early):
        alike = [value for value in found if value.dims == dims and value.made_by("reduce")]
        last = _last_known(alike, users, is_early, gradients)
        unkept = (value for value in last if value not in choice.kept)
        if any(_meets_a_product(value, products, users) for value in unkept) and all(map(_can_be_stored, last)):
            finished = {_finished(value, users, is_early) for value in alike}
            choice.kept = list(dict.fromkeys([*(value for value in choice.kept if value not in finished), *last]))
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
    return {as_factor(value): place for value, place in found.items()} | found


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


def _finished(value: Value, users: Users, is_early: Callable[[Value], bool]) -> Value:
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


def _last_known(
    products: Sequence[Value], users: Users, is_early: Callable[[Value], bool], gradients: Sequence[Value]
) -> list[Value]:
    """Their last elementwise functions that the forward pass can know, such as an activation and its slope."""
    reached, last = list(products), []
    for value in reached:
        following = [
            user.result
            for user in users[value]
            if user.op in _CHEAP and user.result.dims == value.dims and is_early(user.result)
        ]
        reached += (each for each in following if each not in reached)
        last += [value] if len(following) < len(users[value]) or value in gradients else []
    return last


def _meets_a_product(value: Value, products: Sequence[Value], users: Users) -> bool:
    """Whether it is spread over a product's result. Each step of a loop would then compute it in many lanes."""
    shapes = {product.dims for product in products} - {value.dims}
    return any(user.op in _CHEAP and user.result.dims in shapes for user in users[value])


def _bytes_worth(
    products: Sequence[Value], gradients: Sequence[Value], results: Sequence[Value], sizes: Sizes
) -> float:
    """How many bytes make a trip in the time that these take, if each gradient's kernel computes them again.

    Scores, which a reduction sees, count for nothing: memory is what limits their lengths.
    """
    reduced = (node.inputs[0] for value in backward_slice(results) if (node := value.made_by("reduce")))
    if not set(products).isdisjoint(backward_slice(reduced, lambda node: node.op in _CHEAP)):
        return 0
    again = [value for gradient in gradients for value in backward_slice([gradient]) if value in products]
    return sum(sizes.bytes(value) * sizes[value.node[DIM]] for value in again if value.node) / _DEPTH_OF_A_TRIP


def _is_rounded_anyway(value: Value, users: Users, gradients: Sequence[Value]) -> bool:
    """Whether it is only a factor of what is then cast to bf16. That has f32's range, so the error at most doubles."""
    if value.dtype != f32 or value in gradients or any(user.op != "mul" for user in users[value]):
        return False
    products = [user.result for user in users[value]]
    casts = (user for product in products for user in users[product])
    return set(products).isdisjoint(gradients) and all(
        cast.op == "cast" and cast.result.dtype == bf16 for cast in casts
    )


def _can_be_stored(value: Value) -> bool:
    return bool(value.dtype.torch_name)
