"""The machine ops on registers alone: arithmetic, casts and vectors, as every backend spells them by default."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wavegen.ir import DType, Node, Value, boolean, f8e4m3, f32
from wavegen.ir.attributes import INDEX, KIND, VALUE

from .cpu_math import Lanes
from .float8 import narrow_to_float8, widen_float8
from .writer import Ssa, Writer, length_of, shaped

_ON_INTEGERS = {
    "add": "arith.addi",
    "sub": "arith.subi",
    "mul": "arith.muli",
    "div": "arith.divsi",
    "rem": "arith.remsi",
    "udiv": "arith.divui",
    "urem": "arith.remui",
    "min": "arith.minsi",
    "max": "arith.maxsi",
    "and": "arith.andi",
    "or": "arith.ori",
    "xor": "arith.xori",
    "shl": "arith.shli",
    "shr": "arith.shrsi",
}
_ON_BOOLS = {**_ON_INTEGERS, "min": "arith.andi", "max": "arith.ori"}
_FUSABLE = {"add": "arith.addf", "sub": "arith.subf", "mul": "arith.mulf"}
_ON_FLOATS = {
    "div": "arith.divf",
    "fast_div": "arith.divf",
    "rem": "arith.remf",
    "neg": "arith.negf",
    "pow": "math.powf",
    "exp2": "math.exp2",
    "log2": "math.log2",
    "log": "math.log",
    "rsqrt": "math.rsqrt",
    "tanh": "math.tanh",
    "erf": "math.erf",
    "sin": "math.sin",
    "cos": "math.cos",
}
# On a GPU, IREE takes the arith and math ops for these to library calls, which drop NaN, approximate, or link slowly.
_INTRINSICS = {"min": "minimum", "max": "maximum", "sqrt": "sqrt", "abs": "fabs", "floor": "floor"}
_INTEGER_PREDICATES = {"eq": "eq", "ne": "ne", "lt": "slt", "le": "sle", "ult": "ult"}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


class ArithmeticEmitter:
    """The part of `Emitter` that needs nothing of the kernel around an op."""

    writer: Writer

    def element(self, dtype: DType) -> str:
        return "i1" if dtype == boolean else "i8" if dtype == f8e4m3 else dtype.name

    def type_of(self, value: Value) -> str:
        return shaped(self.element(value.dtype), value.length)

    # Arithmetic.

    def arithmetic(self, op: str, dtype: DType, operands: Sequence[Ssa]) -> Ssa:
        if dtype.is_float:
            return self.float_arithmetic(op, operands)
        return self.writer.value((_ON_BOOLS if dtype == boolean else _ON_INTEGERS)[op], operands)

    def comparison(self, op: str, dtype: DType, operands: Sequence[Ssa]) -> Ssa:
        return self.writer.compare((_FLOAT_PREDICATES if dtype.is_float else _INTEGER_PREDICATES)[op], *operands)

    def float_arithmetic(self, op: str, operands: Sequence[Ssa]) -> Ssa:
        writer = self.writer
        if op in _FUSABLE:
            return writer.value(_FUSABLE[op], operands, fastmath="#arith.fastmath<contract>")
        if op == "fma":
            return writer.value("vector.fma" if length_of(operands[0]) > 1 else "llvm.intr.fmuladd", operands)
        if op == "reciprocal":
            return writer.value("arith.divf", [writer.constant(1.0, operands[0].type), *operands])
        if op in _INTRINSICS:
            return writer.intrinsic(f"llvm.{_INTRINSICS[op]}", operands, [operands[0].type])[0]
        return writer.value(_ON_FLOATS[op], operands)

    def emit_constant(self, node: Node) -> Ssa:
        if node.result.dtype == f8e4m3:
            wide = self.writer.constant(node[VALUE], shaped("f32", node.result.length))
            return self.narrow(wide, f8e4m3)
        return self.writer.constant(node[VALUE], self.type_of(node.result))

    def emit_select(self, node: Node, condition: Ssa, a: Ssa, b: Ssa) -> Ssa:
        return self.writer.select(condition, a, b)

    def emit_cast(self, node: Node, value: Ssa) -> Ssa:
        source, result = node.inputs[0].dtype, node.result.dtype
        if source == result:
            return value
        if source.is_float and result.is_float:
            return self.widen(value, source) if result == f32 else self.narrow(value, result)
        if source.is_float:
            return self.writer.intrinsic("llvm.fptosi.sat", [value], [self.type_of(node.result)])[0]
        if result.is_float:
            name = "arith.uitofp" if source == boolean else "arith.sitofp"
        elif source == boolean:
            name = "arith.extui"
        else:
            name = "arith.extsi" if source.bytes < result.bytes else "arith.trunci"
        return self.writer.convert(name, value, result.name)

    def widen(self, value: Ssa, dtype: DType) -> Ssa:
        if dtype == f8e4m3:
            return widen_float8(Lanes(self.writer, value)).value
        return self.writer.convert("llvm.fpext", value, "f32")

    def narrow(self, value: Ssa, dtype: DType) -> Ssa:
        if dtype == f8e4m3:
            return narrow_to_float8(Lanes(self.writer, value)).value
        # IREE expands arith.truncf to bf16 into integer arithmetic, even where one instruction would do.
        return self.writer.convert("llvm.fptrunc", value, dtype.name)

    # Vectors.

    def emit_extract(self, node: Node, vector: Ssa) -> Ssa:
        return self.writer.extract(vector, node[INDEX])

    def emit_build(self, node: Node, *elements: Ssa) -> Ssa:
        return self.writer.join(elements)

    def emit_splat(self, node: Node, scalar: Ssa) -> Ssa:
        return self.writer.splat(scalar, node.result.length) if node.result.length > 1 else scalar

    def emit_reduce(self, node: Node, vector: Ssa) -> Ssa:
        kind, dtype = node[KIND], node.result.dtype
        if length_of(vector) == 1:
            return vector
        if kind in ("min", "max"):
            return self.fold(vector, lambda a, b: self.arithmetic(kind, dtype, [a, b]))
        any_order = {"fastmath": "#arith.fastmath<reassoc>"} if dtype.is_float else {}
        type = self.type_of(node.result)
        return self.writer.value("vector.reduction", [vector], type, kind=f"#vector.kind<{kind}>", **any_order)

    def fold(self, vector: Ssa, combine: Callable[[Ssa, Ssa], Ssa]) -> Ssa:
        """A vector's elements combined as a balanced tree."""
        level = list(self.writer.split(vector))
        while len(level) > 1:
            level = [*map(combine, level[0::2], level[1::2]), *level[len(level) // 2 * 2 :]]
        return level[0]
