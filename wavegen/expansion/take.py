"""A take: other names for registers, shuffles where the elements lie in other lanes, or loads from a buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from wavegen.ir import Node, Value, Vector
from wavegen.ir.attributes import DIM
from wavegen.job import Job
from wavegen.layout.buffer import BUFFER
from wavegen.layout.layout import Coordinate, Digit, Layout, layout_of
from wavegen.layout.routes import find_route, positions_in_threads
from wavegen.simplify.takes import NOWHERE, TABLE

from .fragments import Element, FragmentBuilder, Fragments
from .lanes import from_lane
from .memory import Spots, in_runs, spots_of


def _restricted(place: Coordinate, layout: Layout, dims: Sequence[str]) -> Coordinate:
    return tuple(place[layout.dims.index(dim)] for dim in dims)


def _lane_of(builder: FragmentBuilder, position: Value, source: Layout, dim: str) -> Value:
    """The lane that holds this position, and has this one's place along all other dims."""
    lane = own = builder.id_of("lane")
    for digit, weight in source.weighted(dim, "lane"):
        change = builder.sub(builder.digit(position, weight, digit.size), builder.digit(own, digit.stride, digit.size))
        lane = builder.mad(change, digit.stride, lane)
    return lane


def _register_of(builder: FragmentBuilder, position: Value, source: Layout, dim: str) -> Value:
    register = builder.constant(0)
    for digit, weight in source.weighted(dim, "register"):
        register = builder.mad(register, digit.size, builder.digit(position, weight, digit.size))
    return register


def expand_take(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments], job: Job) -> Fragments:
    (values, positions), dim = inputs, node[DIM]
    source, result = layout_of(node.inputs[0].tile), layout_of(node.result.tile)
    route = find_route(node, source, result, job)
    assert route is not None

    def held_at(place: Coordinate, register: int) -> Coordinate:
        return tuple(register if name == dim else place[result.dims.index(name)] for name in source.dims)

    places = (place for piece in result.fragments for place in piece)
    moves = {place: route.moves[_restricted(place, result, positions.dims)] for place in places}
    wanted: dict[Coordinate | None, set[Coordinate]] = defaultdict(set)
    for place, move in moves.items():
        wanted[move.lanes_of].update(held_at(place, register) for register in move.registers)
    fetched: dict[Coordinate | None, dict[Coordinate, Element]] = {None: values.elements}
    for first, held in wanted.items():
        if first is not None:
            in_order = [place for piece in source.fragments for place in piece if place in held]
            lane = _lane_of(builder, positions.take(builder, positions.dims, [first]), source, dim)
            elements = from_lane(builder, [values.elements[place] for place in in_order], lane, job.target)
            fetched[first] = dict(zip(in_order, elements))

    def choose(place: Coordinate) -> Element:
        move = moves[place]
        element, *others = (fetched[move.lanes_of][held_at(place, register)] for register in move.registers)
        for register, other in zip(move.registers[1:], others):
            own = _register_of(builder, positions.take(builder, result.dims, [place]), source, dim)
            element = (
                builder.select(builder.apply("eq", own, register), *(builder.gather([x]) for x in (other, element))),
                0,
            )
        return element

    return Fragments(result.dims, {place: choose(place) for place in moves})


def _known_vectors(node: Node, job: Job) -> tuple[int, dict[Coordinate, tuple[Coordinate, int]]]:
    """The longest vectors along the dim in which each register of the positions has one index in all threads.

    With each such index comes the first register that leads to the same vectors.
    """
    buffer, layout = node[BUFFER], layout_of(node.inputs[1].tile)
    known = positions_in_threads(node[TABLE], layout, job.target.lanes, job.waves) if TABLE in node else {}
    length = job.target.vector_bytes // buffer.dtype.bytes if known and buffer.inner == node[DIM] else 1
    while length > 1:
        indices = {place: set((each[each != NOWHERE] % length).tolist()) for place, each in known.items()}
        if buffer.panel % length == 0 and all(len(each) <= 1 for each in indices.values()):
            firsts: dict[bytes, Coordinate] = {}
            return length, {
                place: (firsts.setdefault((each // length).tobytes(), place), max(indices[place], default=0))
                for place, each in known.items()
            }
        length //= 2
    return 1, {}


def expand_load_at(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments], job: Job) -> Fragments:
    (stage, positions, *offsets), buffer, dim, layout = inputs, node[BUFFER], node[DIM], layout_of(node.result.tile)
    batch = [name for name in buffer.dims if name != dim]
    rows, (length, vectors) = layout.restrict(batch), _known_vectors(node, job)
    corner = {name: builder.position(layout, name) for name in batch}
    corner |= {name: builder.add(corner[name], offset.take(builder)) for name, offset in zip(batch, offsets)}

    def load(position: Value, spots: Spots) -> Value:
        place = [stage.take(builder), *(corner.get(name, position) for name in buffer.dims)]
        return builder.emit("load", place, Vector(buffer.dtype, len(spots.offsets)), buffer=buffer, spots=spots)

    if not vectors:  # then they lie along a batch dim, if the positions stay the same along that
        pieces = in_runs(
            layout, buffer.inner if buffer.inner in set(batch) - set(positions.dims) else None, buffer.panel
        )
        loads = [
            load(
                positions.take(builder, layout.dims, piece[:1]),
                spots_of(buffer, rows, [_restricted(place, layout, rows.dims) for place in piece]),
            )
            for piece in pieces
        ]
        return Fragments.of(layout.dims, pieces, loads)

    loaded: dict[tuple[Coordinate, Coordinate], Value] = {}
    elements = {}
    for place in (place for piece in layout.fragments for place in piece):
        (first, index), row = vectors[_restricted(place, layout, positions.dims)], _restricted(place, layout, rows.dims)
        if (first, row) not in loaded:
            ((*outer, _),) = spots_of(buffer, rows, [row]).offsets
            spots = Spots(Layout.of({dim: [Digit(length)]}), tuple((*outer, step) for step in range(length)))
            number = builder.apply("udiv", positions.take(builder, positions.dims, [first]), length)
            loaded[first, row] = load(builder.mul(number, length), spots)
        elements[place] = loaded[first, row], index
    return Fragments(layout.dims, elements)
