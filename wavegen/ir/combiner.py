"""A *combiner* makes one state out of two, in a fold or a scan. A *state* is a few numbers, such as a value and its
position. The combiner is a closed program on scalars, so it is an attribute, and is copied in wherever states meet.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from .attributes import Attribute
from .builder import Builder, TileBuilder
from .graph import Block, Graph, Node, Value
from .printer import located_lines
from .types import DType, Tile, boolean

State = Sequence[Value]
Combine = Callable[[State, State], State]

NOWHERE = -1  # the position of no element


@dataclass(frozen=True, eq=False)
class Combiner:
    body: Block  # takes the earlier state, the later one, and then the values from outside that it uses
    name: str = ""  # of one of the compiler's own

    @staticmethod
    def of(dtypes: Sequence[DType], combine: Callable[[Builder, State], State], name: str = "") -> Combiner:
        """`dtypes` are those of all the arguments."""
        builder = TileBuilder()
        with builder.inside([Tile(dtype) for dtype in dtypes]) as body:
            body.results = list(combine(builder, body.arguments))
        return Combiner(body, name)

    @property
    def count(self) -> int:
        """Of a state's numbers."""
        return len(self.body.results)

    def __call__(self, builder: Builder, earlier: State, later: State, outside: State = ()) -> list[Value]:
        images = dict(zip(self.body.arguments, (*earlier, *later, *outside), strict=True))
        return replay(builder, self.body.nodes, images, self.body.results)

    def __str__(self) -> str:
        return self.name or self._text

    @cached_property
    def _text(self) -> str:
        """All of it, since a graph's text is its key in the cache. Its values are `$0`, `$1` and so on."""
        head, *lines, _ = (line.strip() for line, _ in located_lines(Graph("", "traced", self.body)))
        return re.sub(r"%(?=\d)", "$", f"{head.removeprefix('kernel ')}{'; '.join(lines)}}}")


COMBINER = Attribute[Combiner]("combiner")
IN_ORDER = Attribute[Combiner]("in_order")  # a cheaper one, for when the first state is known to be the earlier


def ops_per_element(node: Node) -> int:
    """About how many a traced node becomes. A scan combines on the way up, between lanes and on the way down."""
    if COMBINER in node:
        return 3 * len(node[COMBINER].body.nodes)
    return {"cumsum": 9, "argmax": 4, "argmin": 4, "topk": 11}.get(node.op, 1)  # as counted in their PTX; of one round


def replay(builder: Builder, nodes: Sequence[Node], images: dict[Value, Value], results: State) -> list[Value]:
    """Emit elementwise nodes again, on the images of their inputs, which may have any shape."""
    for node in nodes:
        inputs, dtype = [images[value] for value in node.inputs], node.result.dtype
        type = builder.joined_type(inputs).of(dtype) if inputs else builder.scalar_type(dtype)
        images[node.result] = inputs[0] if node.op == "repeat" else builder.emit(node.op, inputs, type, **node.attrs)
    return [images[value] for value in results]


def chosen(builder: Builder, condition: Value, a: State, b: State) -> list[Value]:
    return [builder.select(condition, x, y) for x, y in zip(a, b, strict=True)]


def combine_present(builder: Builder, combine: Combine, earlier: State, later: State) -> list[Value]:
    """Each state ends in a bool, and one in which that is false is left out. So a combiner needs no identity."""
    (*first, has_first), (*second, has_second) = earlier, later
    state = chosen(builder, has_second, chosen(builder, has_first, combine(first, second), second), first)
    return [*state, builder.apply("or", has_first, has_second)]


def skipping_absent(combiner: Combiner) -> Combiner:
    """The same for states that end in whether they are present."""
    count, dtypes = combiner.count + 1, [value.dtype for value in combiner.body.arguments]

    def combine(builder: Builder, given: State) -> State:
        earlier, later, outside = given[:count], given[count : 2 * count], given[2 * count :]
        return combine_present(builder, lambda a, b: combiner(builder, a, b, outside), earlier, later)

    state = [*dtypes[: combiner.count], boolean]
    return Combiner.of([*state, *state, *dtypes[2 * combiner.count :]], combine)


@cache
def summing(dtype: DType) -> Combiner:
    return Combiner.of([dtype] * 2, lambda builder, given: [builder.add(*given)], "add")


@cache
def decaying(dtype: DType) -> Combiner:
    """A state (x, decay) stands for the step from y to `decay * y + x`. Two steps in a row are such a step."""

    def combine(builder: Builder, given: State) -> State:
        x, decay, later_x, later_decay = given
        total = (
            builder.apply("fma", later_decay, x, later_x) if dtype.is_float else builder.mad(later_decay, x, later_x)
        )
        return total, builder.mul(decay, later_decay)

    return Combiner.of([dtype] * 4, combine, "decay")


@cache
def best_of(op: str, dtype: DType, position: DType, *, in_order: bool = False) -> Combiner:
    """For `argmax` or `argmin`, on states (value, position). NaN is the best value, and the lower position wins a tie.

    Positions compare as unsigned, so `NOWHERE` loses every tie.
    """

    def combine(builder: Builder, given: State) -> State:
        def is_as_good(a: Value, b: Value) -> Value:
            reaches = builder.apply("le", *((b, a) if op == "argmax" else (a, b)))
            return builder.apply("or", reaches, builder.apply("ne", a, a)) if dtype.is_float else reaches

        a, at_a, b, at_b = given
        keeps = is_as_good(a, b)
        if not in_order:
            yields = builder.apply("and", is_as_good(b, a), builder.apply("ult", at_b, at_a))
            keeps = builder.apply("and", keeps, builder.negate(yields))
        return chosen(builder, keeps, (a, at_a), (b, at_b))

    return Combiner.of([dtype, position] * 2, combine, op)
