"""Creates MLIR ops by name, which spares the import of IREE's generated dialect modules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

from iree.compiler import ir

Ssa: TypeAlias = Any  # an MLIR value
MlirType: TypeAlias = Any

_INTEGER_PREDICATES = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult"]
_FLOAT_PREDICATES = {"oeq": 1, "ogt": 2, "oge": 3, "olt": 4, "ole": 5, "une": 13, "uno": 14}


def length_of(value: Ssa) -> int:
    return value.type.shape[0] if isinstance(value.type, ir.VectorType) else 1


def element_of(type: MlirType) -> MlirType:
    return type.element_type if isinstance(type, ir.VectorType) else type


def shaped(element: str, length: int) -> str:
    return f"vector<{length}x{element}>" if length > 1 else element


class Writer:
    """Inserts ops ahead of a terminator. Types, and attributes other than those from `ir`, are given as MLIR text."""

    def __init__(self, terminator: Any) -> None:
        self.point = ir.InsertionPoint(terminator)
        self.location = ir.Location.unknown()
        self.type = cache(ir.Type.parse)
        self.attribute = cache(ir.Attribute.parse)
        self._parts: dict[Ssa, Sequence[Ssa]] = {}

    def op(
        self, name: str, operands: Sequence[Ssa] = (), types: Sequence[MlirType] = (), /, regions: int = 0, **attrs: Any
    ) -> Any:
        results = [self.type(type) if isinstance(type, str) else type for type in types]
        attributes = {key: self.attribute(attr) if isinstance(attr, str) else attr for key, attr in attrs.items()}
        return ir.Operation.create(name, results, list(operands), attributes, None, regions, self.location, self.point)

    def value(self, name: str, operands: Sequence[Ssa], type: MlirType = None, /, **attrs: Any) -> Ssa:
        """An op with one result, by default of its last operand's type."""
        return self.op(name, operands, [operands[-1].type if type is None else type], **attrs).result

    @contextmanager
    def inside(self, region: Any, argument_types: Sequence[MlirType] = ()) -> Iterator[list[Ssa]]:
        block = ir.Block.create_at_start(region, list(argument_types), [self.location] * len(argument_types))
        outer = self.point, self.location
        self.point = ir.InsertionPoint(block)
        yield list(block.arguments)
        self.point, self.location = outer

    def constant(self, number: float, type: MlirType) -> Ssa:
        type = self.type(type) if isinstance(type, str) else type
        element = element_of(type)
        if isinstance(element, ir.FloatType):
            attribute = ir.FloatAttr.get(element, number)
        else:
            attribute = ir.IntegerAttr.get(element, int(number))
        if type != element:
            attribute = ir.DenseElementsAttr.get_splat(type, attribute)
        return self.value("arith.constant", [], type, value=attribute)

    def convert(self, name: str, value: Ssa, element: str) -> Ssa:
        """An op that changes the element type and keeps the length."""
        return self.value(name, [value], shaped(element, length_of(value)))

    def reinterpret(self, value: Ssa, type: MlirType) -> Ssa:
        """The same bits under another type, of any length."""
        type = self.type(type) if isinstance(type, str) else type
        return value if value.type == type else self.value("llvm.bitcast", [value], type)

    def compare(self, predicate: str, a: Ssa, b: Ssa) -> Ssa:
        result = shaped("i1", length_of(a))
        if predicate in _FLOAT_PREDICATES:
            return self.value("arith.cmpf", [a, b], result, predicate=f"{_FLOAT_PREDICATES[predicate]}")
        return self.value("arith.cmpi", [a, b], result, predicate=f"{_INTEGER_PREDICATES.index(predicate)}")

    def select(self, condition: Ssa, a: Ssa, b: Ssa) -> Ssa:
        return self.value("arith.select", [condition, a, b])

    def splat(self, scalar: Ssa, length: int) -> Ssa:
        return self.value("vector.broadcast", [scalar], f"vector<{length}x{scalar.type}>")

    def extract(self, vector: Ssa, index: int) -> Ssa:
        if not isinstance(vector.type, ir.VectorType):
            return vector
        if vector in self._parts:
            return self._parts[vector][index]
        return self.value("vector.extract", [vector], vector.type.element_type, static_position=f"array<i64: {index}>")

    def split(self, vector: Ssa) -> Sequence[Ssa]:
        """A vector's elements. Those of a `join` are reused, so a chain of instructions passes plain registers."""
        if not isinstance(vector.type, ir.VectorType):
            return [vector]
        if vector in self._parts:
            return self._parts[vector]
        return list(self.op("vector.to_elements", [vector], [vector.type.element_type] * length_of(vector)).results)

    def join(self, elements: Sequence[Ssa]) -> Ssa:
        if len(elements) == 1:
            return elements[0]
        vector = self.value("vector.from_elements", elements, shaped(str(elements[0].type), len(elements)))
        self._parts[vector] = elements
        return vector

    def permute(self, a: Ssa, b: Ssa, positions: Sequence[int]) -> Ssa:
        """The elements at these positions of `a` followed by `b`."""
        type = f"vector<{len(positions)}x{a.type.element_type}>"
        return self.value("vector.shuffle", [a, b], type, mask=ir.DenseI64ArrayAttr.get(list(positions)))

    def intrinsic(self, name: str, operands: Sequence[Ssa], types: Sequence[MlirType]) -> list[Ssa]:
        call = self.op(
            "llvm.call_intrinsic",
            operands,
            types,
            intrin=f'"{name}"',
            op_bundle_sizes="array<i32>",
            operandSegmentSizes=f"array<i32: {len(operands)}, 0>",
        )
        return list(call.results)

    def advance(self, pointer: Ssa, count: int | Ssa, element: str = "i8") -> Ssa:
        """The pointer `count` elements further on."""
        dynamic = -(2**31)  # stands for an index that is an operand
        operands, index = ([pointer], count) if isinstance(count, int) else ([pointer, count], dynamic)
        return self.value(
            "llvm.getelementptr", operands, pointer.type, rawConstantIndices=f"array<i32: {index}>", elem_type=element
        )

    def flat_memref(self, pointer: Ssa, element: str, space: int) -> Ssa:
        """A raw pointer as a memref. No op does that, so this builds the descriptor that a memref lowers to."""
        descriptor = f"!llvm.struct<({pointer.type}, {pointer.type}, i64, array<1 x i64>, array<1 x i64>)>"
        fields = self.value("llvm.mlir.poison", [], descriptor)
        fields = self.value("llvm.insertvalue", [fields, pointer], descriptor, position="array<i64: 1>")
        return self.value("builtin.unrealized_conversion_cast", [fields], f"memref<?x{element}, {space}>")
