"""Copies of tensors that IREE cannot optimise away. All their lengths are dynamic."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import flow, tensor, util

from wavegen.codegen.host_ops import constant, product
from wavegen.codegen.writer import MlirType, Ssa


def dynamic_tensor(rank: int, element: MlirType) -> MlirType:
    return ir.RankedTensorType.get([ir.ShapedType.get_dynamic_size()] * rank, element)


def extents_of(value: Ssa) -> list[Ssa]:
    return [tensor.dim(value, constant(axis, "index")) for axis in range(value.type.rank)]


def copy(value: Ssa) -> Ssa:
    """One that IREE keeps, since it cannot see that the copy covers its destination."""
    flat, count = _flattened(value)
    room = _opaque(count)
    return _overlaid(flat, count, flow.tensor_alloca(flat.type, [room]), room, like=value)


def after(value: Ssa, awaited: Ssa) -> Ssa:
    """`value`, once a tensor of the same type has been made: it copies none of that one's elements."""
    (flat, count), start = _flattened(awaited), constant(0, "index")
    none = _opaque(start)
    nothing = flow.tensor_slice(flat.type, flat, [count], [start], [none], [none])
    return _overlaid(nothing, none, *_flattened(value), like=value)


def _flattened(value: Ssa) -> tuple[Ssa, Ssa]:
    """The tensor with rank 1, and its length."""
    extents = extents_of(value)
    count = product(extents, "index")
    return flow.tensor_reshape(dynamic_tensor(1, value.type.element_type), value, extents, [count]), count


def _opaque(index: Ssa) -> Ssa:
    return util.optimization_barrier([index.type], [index])


def _overlaid(front: Ssa, count: Ssa, whole: Ssa, room: Ssa, like: Ssa) -> Ssa:
    """One flat tensor on the front of another, in the shape of `like`."""
    updated = flow.tensor_update(whole, [room], [constant(0, "index")], front, [count])
    return flow.tensor_reshape(like.type, updated, [room], extents_of(like))
