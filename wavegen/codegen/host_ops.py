"""Ops that run on the host, in IREE's virtual machine. Each function adds them at the current insertion point."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, hal, scf, util

from .writer import MlirType, Ssa

INVALID_ARGUMENT, FAILED_PRECONDITION = 3, 9  # IREE's status codes

type_named = ir.Type.parse  # the bindings have no classes for IREE's own types


@contextmanager
def inside(region: Any, argument_types: Sequence[MlirType] = ()) -> Iterator[list[Ssa]]:
    """Moves the insertion point to a new block, and gives its arguments."""
    block = region.blocks.append(*argument_types)
    with ir.InsertionPoint(block):
        yield list(block.arguments)


@contextmanager
def function(
    name: str, visibility: str, inputs: Sequence[MlirType], results: Sequence[MlirType], attributes: Any = ()
) -> Iterator[list[Ssa]]:
    op = util.FuncOp(name, ir.TypeAttr.get(ir.FunctionType.get(inputs, results)), sym_visibility=visibility)
    for key, attribute in dict(attributes).items():
        op.attributes[key] = attribute
    with inside(op.body, inputs) as arguments:
        yield arguments


@contextmanager
def initializer() -> Iterator[None]:
    """What runs when the module is loaded."""
    with inside(util.InitializerOp(ir.TypeAttr.get(ir.FunctionType.get([], []))).body):
        yield
        util.return_([])


def call(name: str, operands: Sequence[Ssa], results: Sequence[MlirType]) -> list[Ssa]:
    return list(util.CallOp(results, name, operands).results)


def constant(number: int | Ssa, type: str = "i64") -> Ssa:
    return arith.constant(type_named(type), number) if isinstance(number, int) else number


def apply(op: Any, a: int | Ssa, b: int | Ssa) -> Ssa:
    """An op of `arith` on two i64."""
    return op(constant(a), constant(b))


def compare(a: int | Ssa, predicate: str, b: int | Ssa) -> Ssa:
    return apply(partial(arith.cmpi, arith.CmpIPredicate[predicate]), a, b)


def product(factors: Iterable[Ssa], type: str = "i64") -> Ssa:
    return reduce(arith.muli, factors, constant(1, type))


def ceil_div(size: Ssa, divisor: int) -> Ssa:
    return apply(arith.divui, apply(arith.addi, size, divisor - 1), divisor)


def to_index(number: Ssa) -> Ssa:
    return arith.index_cast(ir.IndexType.get(), number)


def from_index(index: Ssa) -> Ssa:
    return arith.index_cast(type_named("i64"), index)


def first_device() -> Ssa:
    return hal.devices_get(constant(0, "index"))


def query(category: str, key: str, default: int) -> Ssa:
    """A number that the device knows."""
    i64 = type_named("i64")
    fallback = ir.IntegerAttr.get(i64, default)
    return hal.DeviceQueryOp(type_named("i1"), i64, first_device(), category, key, default_value=fallback).value


def demand(condition: Ssa, message: str, status: int = INVALID_ARGUMENT) -> None:
    """Under a branch, since IREE fails to compile the check of a status that folds to OK."""
    code, branch = constant(status, "i32"), scf.IfOp(condition, has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.yield_([])
    with ir.InsertionPoint(branch.else_block):
        util.status_check_ok(code, message=message)
        scf.yield_([])
