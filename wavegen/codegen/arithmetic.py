"""The machine ops on registers alone: arithmetic, casts and vectors, as every backend spells them by default."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wavegen.ir import DType, Node, Value, boolean, f4e2m1, f8e4m3, f8e5m2, f8e8m0, f16, f32
from wavegen.ir.attributes import INDEX, KIND, VALUE

from .cpu_math import Lanes
from .float8 import e2m1_in_f16, narrow_to_float8, widen_e4m3, widen_e8m0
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
    "log1p": "math.log1p",
    "expm1": "math.expm1",
    "rsqrt": "math.rsqrt",
    "tanh": "math.tanh",
    "erf": "math.erf",
    "sin": "math.sin",
    "cos": "math.cos",
}
# On a GPU, IREE takes the arith and math ops for these to library calls, which drop NaN, approximate, or link slowly.
_INTRINSICS = {
    "min": "minimum",
    "max": "maximum",
    "sqrt": "sqrt",
    "abs": "fabs",
    "floor": "floor",
    "ceil": "ceil",
    "round": "roundeven",
}
_INTEGER_PREDICATES = {"eq": "eq", "ne": "ne", "lt": "slt", "le": "sle", "ult": "ult"}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


def element_name(dtype: DType) -> str:
    """LLVM's integers have no sign, and it has no floats of one byte."""
    return "i1" if dtype == boolean else dtype.name if dtype.is_float and dtype.bytes > 1 else f"i{8 * dtype.bytes}"


def is_rounded_product(value: Value) -> bool:
    """An FMA with -0. LLVM makes it a plain product again, and would hand it a sum's permission to fuse."""
    while negation := value.made_by("neg"):
        (value,) = negation.inputs
    node = value.made_by("fma")
    return node is not None and node.inputs[2].constant == 0


class ArithmeticEmitter:
    """The part of `Emitter` that needs nothing of the kernel around an op."""

    writer: Writer

    def element(self, dtype: DType) -> str:
        return element_name(dtype)

    def type_of(self, value: Value) -> str:
        return shaped(self.element(value.dtype), value.length)

    # Arithmetic.

    def arithmetic(self, op: str, dtype: DType, operands: Sequence[Ssa]) -> Ssa:
        if dtype.is_float:
            return self.float_arithmetic(op, operands)
        if op == "mulhi":
            return self.high_product(*operands)
        return self.writer.value((_ON_BOOLS if dtype == boolean else _ON_INTEGERS)[op], operands)

    def high_product(self, a: Ssa, b: Ssa) -> Ssa:
        return self.writer.op("arith.mului_extended", [a, b], [a.type, a.type]).results[1]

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
        dtype, number = node.result.dtype, node[VALUE]
        if dtype.is_float and dtype.bytes == 1:
            return self.narrow(self.writer.constant(number, shaped("f32", node.result.length)), dtype)
        if dtype.is_unsigned and number >= 1 << dtype.bits - 1:
            number -= 2**dtype.bits
        return self.writer.constant(number, self.type_of(node.result))

    def emit_bitcast(self, node: Node, value: Ssa) -> Ssa:
        return self.writer.reinterpret(value, self.type_of(node.result))

    def emit_select(self, node: Node, condition: Ssa, a: Ssa, b: Ssa) -> Ssa:
        return self.writer.select(condition, a, b)

    def emit_cast(self, node: Node, value: Ssa) -> Ssa:
        source, result = node.inputs[0].dtype, node.result.dtype
        if self.element(source) == self.element(result):
            return value
        if (source, result) == (f8e5m2, f16):
            return self._e5m2_as_f16(value)
        if source.is_float and result.is_float:
            return self.widen(value, source) if result == f32 else self.narrow(value, result)
        if source.is_float:
            name = "llvm.fptoui.sat" if result.is_unsigned else "llvm.fptosi.sat"
            return self.writer.intrinsic(name, [value], [self.type_of(node.result)])[0]
        has_sign = source != boolean and not source.is_unsigned
        if result.is_float:
            name = "arith.sitofp" if has_sign else "arith.uitofp"
        elif source == boolean or source.bytes < result.bytes:
            name = "arith.extsi" if has_sign else "arith.extui"
        else:
            name = "arith.trunci"
        return self.writer.convert(name, value, self.element(result))

    def _e5m2_as_f16(self, value: Ssa) -> Ssa:
        """It is the high byte of one."""
        return self._as_f16(Lanes(self.writer, value).to("arith.extui", "i16") << 8)

    def _as_f16(self, bits: Lanes) -> Ssa:
        return self.writer.reinterpret(bits.value, shaped(self.element(f16), length_of(bits.value)))

    def widen(self, value: Ssa, dtype: DType) -> Ssa:
        if dtype == f4e2m1:
            small = self.widen(self._as_f16(e2m1_in_f16(Lanes(self.writer, value))), f16)
            return (Lanes(self.writer, small) * 2**14).value
        if dtype == f8e5m2:
            return self.widen(self._e5m2_as_f16(value), f16)
        if dtype in (f8e4m3, f8e8m0):
            return (widen_e4m3 if dtype == f8e4m3 else widen_e8m0)(Lanes(self.writer, value)).value
        return self.writer.convert("llvm.fpext", value, "f32")

    def narrow(self, value: Ssa, dtype: DType) -> Ssa:
        if dtype.bytes == 1:
            return narrow_to_float8(Lanes(self.writer, value), dtype).value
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
