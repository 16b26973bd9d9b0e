"""Reads and writes of tensors: offsets and range checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from wavegen.ir import Node, Value, Vector, i8, i32, i64
from wavegen.ir.attributes import AHEAD, ATOMIC, SHIFTS
from wavegen.simplify.access import ACCESS, Access
from wavegen.simplify.atomics import goes_singly

from .bits import byte_of, unpack
from .machine import MachineBuilder


@dataclass(frozen=True)
class Address:
    offset: Value
    shift: int
    inside: Value  # along every axis but the one that `row` covers
    row: Callable[[Sequence[int]], Value] | None  # whether these elements are in range, where that differs among them


def locate(machine: MachineBuilder, node: Node, coordinates: Sequence[Value], length: int) -> Address:
    access: Access = node[ACCESS]
    signature = machine.job.signature(access.tensor)
    dtype = i64 if signature.wide else i32

    def in_range(number: int, elements: Sequence[int] = (0,)) -> Value:
        def each(scalar: Value) -> Value:
            return machine.build([scalar] * len(elements))

        axis, coordinate = access.axes[number], coordinates[number]
        size = machine.size(axis.dim)
        steps = [machine.constant(node[SHIFTS][number] + element, coordinate.dtype) for element in elements]
        shift = machine.build(steps)
        if axis.plain:  # so that the comparison takes an immediate
            return machine.apply("lt", shift, each(machine.sub(size, coordinate)))
        common = i64 if i64 in (size.dtype, coordinate.dtype) else i32
        position = machine.add(each(coordinate), shift)
        return machine.apply("ult", machine.cast(position, common), each(machine.cast(size, common)))

    offset, unit, shifts = machine.constant(0, dtype), signature.unit_axis, list(node[SHIFTS])
    stored = list(coordinates)
    if (packed := signature.packed_axis) is not None:
        stored[packed], shifts[packed] = byte_of(machine, coordinates[packed], shifts[packed])
    for number, coordinate in enumerate(stored):
        offset = machine.mad(machine.cast(coordinate, dtype), machine.stride(access.tensor, number), offset)
    for number, shift in enumerate(shifts):
        if number != unit:
            offset = machine.mad(machine.stride(access.tensor, number), shift, offset)
    checked = [number for number, axis in enumerate(access.axes) if axis.checked]
    ragged = length > 1 and not access.whole_vectors and unit in checked
    inside = machine.all([in_range(number) for number in checked if not (ragged and number == unit)])
    row = partial(in_range, unit) if ragged and unit is not None else None
    return Address(offset, 0 if unit is None else shifts[unit], inside, row)


def _access(
    machine: MachineBuilder,
    node: Node,
    coordinates: Sequence[Value],
    type: Vector,
    valid: Value,
    value: Sequence[Value],
) -> list[Value]:
    access, length = node[ACCESS], type.length
    address = locate(machine, node, coordinates, length)
    serial = machine.job.target.serial

    if AHEAD in node:
        dim, distance = node[AHEAD]
        strides = [machine.stride(access.tensor, number) for number, axis in enumerate(access.axes) if axis.walk == dim]
        later = machine.mad(reduce(machine.add, strides), distance, address.offset)
        machine.node("prefetch", [later], tensor=machine.tensor(access.tensor), shift=address.shift)

    def move(predicate: Value, element: int | None = None) -> list[Value]:
        """The whole vector, or one element of it."""
        part = type if element is None else Vector(type.dtype)
        stored = value if element is None else [machine.extract(vector, element) for vector in value]
        inputs = [*stored, address.offset, *([] if predicate.constant else [predicate])]
        align = type.dtype.bytes * (part.length if access.whole_vectors or not serial else 1)
        attrs = {"tensor": machine.tensor(access.tensor), "shift": address.shift + (element or 0), "align": align}
        if goes_singly(node):
            return machine.node("atomic", inputs, [part], kind=node[ATOMIC], **attrs).results
        op = "atomic_add" if node.get(ATOMIC) else "store" if value else "load"
        return machine.node(op, inputs, [] if value else [part], **attrs).results

    if address.row is None and valid.length == 1:
        return move(machine.apply("and", address.inside, valid))

    def move_some() -> list[Value]:
        conditions = [
            machine.build([address.inside] * length),
            valid if valid.length > 1 else machine.build([valid] * length),
        ]
        if address.row:
            conditions.append(address.row(range(length)))
        if serial:
            return move(machine.all(conditions))
        predicates = machine.elements(machine.all(conditions))
        loaded = [result for element, predicate in enumerate(predicates) for result in move(predicate, element)]
        return [machine.build(loaded)] if loaded else []

    if not serial:  # a wave goes element by element only where an edge cuts through one of its vectors
        first, last = ([address.row([element])] if address.row else [] for element in (0, length - 1))
        some, every = (_folded(machine, kind, valid) for kind in ("or", "and"))
        whole = machine.all([address.inside, *first, *last, every])
        cut = machine.all([address.inside, *first, some, machine.negate(whole)])
        return machine.branch(machine.emit("vote", [cut], cut.type), move_some, lambda: move(whole))
    if address.row is None or valid.length > 1:
        return move_some()
    whole = machine.all([address.inside, valid, address.row([0]), address.row([length - 1])])
    return machine.branch(whole, lambda: move(machine.all([])), move_some)


def _folded(machine: MachineBuilder, kind: str, conditions: Value) -> Value:
    return reduce(partial(machine.apply, kind), machine.elements(conditions))


def lower_read(machine: MachineBuilder, node: Node, coordinates: Sequence[Value]) -> list[Value]:
    signature, length = machine.job.signature(node[ACCESS].tensor), node.result.length
    if (axis := signature.packed_axis) is None:
        return _access(machine, node, coordinates, Vector(node.result.dtype, length), machine.all([]), [])
    type = Vector(i8, 1 if axis == signature.unit_axis else length)
    (packed,) = _access(machine, node, coordinates, type, machine.all([]), [])
    return [unpack(machine, packed, coordinates[axis], node[SHIFTS][axis], length)]


def lower_read_run(machine: MachineBuilder, node: Node, coordinates: Sequence[Value]) -> list[Value]:
    type = Vector(node.results[0].dtype, len(node.results))
    return machine.elements(*_access(machine, node, coordinates, type, machine.all([]), []))


def lower_write(machine: MachineBuilder, node: Node, inputs: Sequence[Value]) -> list[Value]:
    value, valid, *coordinates = inputs
    return _access(machine, node, coordinates, Vector(value.dtype, value.length), valid, [value])
