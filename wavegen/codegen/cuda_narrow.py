"""Narrow numbers on NVIDIA GPUs, several to a register."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from wavegen.ir import DType, Node, bf16, f8e4m3, f8e5m2, f16, f32, i16, i32, i64, u32
from wavegen.ir.attributes import BYTES, KIND
from wavegen.ir.types import FLOAT8

from .cpu_math import Lanes
from .gpu import GpuEmitter
from .writer import Ssa, length_of, shaped

_TO_NEAREST = "#nvvm.fp_rnd_mode<rn>"
# Each takes the high element first. LLVM would part a plain cast whose elements are used singly, and one f32 takes
# several times as long to cast as a pair.
_CASTS_OF_PAIRS = {
    bf16: ("bf16x2", "vector<2xbf16>", {}),
    f16: ("f16x2", "vector<2xf16>", {}),
    f8e4m3: ("f8x2", "i16", {"dstTy": "f8E4M3FN", "sat": "#nvvm.sat_mode<satfinite>"}),
    f8e5m2: ("f8x2", "i16", {"dstTy": "f8E5M2", "sat": "#nvvm.sat_mode<satfinite>"}),
}
_REGISTERS = {2: "h", 4: "r", 8: "l"}  # by bytes, in inline PTX
_E5M2_OVERFLOWS = 61440.0  # halfway from its largest number to the next power of two


class NarrowEmitter(GpuEmitter):
    def emit_packed(self, node: Node, a: Ssa, b: Ssa) -> Ssa:
        return self.writer.value(f"llvm.f{node[KIND]}", [a, b])  # with no leave to fuse

    def emit_pick_bytes(self, node: Node, a: Ssa, b: Ssa, step: Ssa = None) -> Ssa:
        selector = self.writer.constant(sum(number << 4 * place for place, number in enumerate(node[BYTES])), "i32")
        selector = selector if step is None else self.writer.value("arith.addi", [selector, step])
        return self.writer.intrinsic("llvm.nvvm.prmt", [a, b, selector], ["i32"])[0]

    def emit_and_xor(self, node: Node, a: Ssa, b: Ssa, c: Ssa) -> Ssa:
        """Left to itself, ptxas takes an instruction for each constant."""
        text, constraints = '"lop3.b32 $0, $1, $2, $3, 0x6a;"', '"=r,r,r,r"'
        return self.writer.value("llvm.inline_asm", [a, b, c], "i32", asm_string=text, constraints=constraints)

    def emit_reinterpret(self, node: Node, value: Ssa) -> Ssa:
        writer = self.writer
        before, after = (f"i{8 * x.dtype.bytes * x.length}" for x in (node.inputs[0], node.result))
        if before != after:
            name = "arith.extui" if int(before[1:]) < int(after[1:]) else "arith.trunci"
            value = writer.convert(name, writer.reinterpret(value, before), after)
        return writer.reinterpret(value, self.type_of(node.result))

    def emit_cast(self, node: Node, value: Ssa) -> Ssa:
        source, result = node.inputs[0].dtype, node.result.dtype
        if (source in FLOAT8 or result in FLOAT8) and not self.target.float8_casts:
            return super().emit_cast(node, value)
        if source == f8e4m3:
            halves = self._float8_as_f16(value)
            return halves if result == f16 else self.widen(halves, f16)
        if result == f8e5m2:  # the instruction stops at the largest number, and infinity's bits are the next
            overflows = Lanes(self.writer, self.float_arithmetic("abs", [value])).compare("oge", _E5M2_OVERFLOWS)
            return (overflows.to("arith.extui", "i8") + Lanes(self.writer, self._narrow_pairs(value, result))).value
        if source == f32 and result in _CASTS_OF_PAIRS:
            return self._narrow_pairs(value, result)
        if source == bf16 and node.result.length % 2 == 0:
            return self._widen_pairs(value)
        if i16 in (source, result) and {source, result} & {i32, u32, i64}:
            return self._hidden_cast(value, source, result)
        return super().emit_cast(node, value)

    def _hidden_cast(self, value: Ssa, source: DType, result: DType) -> Ssa:
        """If LLVM saw it, it would compute in 16 bits. And ptxas does not wrap the result of `neg.s16`."""
        writer, text = self.writer, f'"cvt.s{8 * result.bytes}.s{8 * source.bytes} $0, $1;"'
        constraints = f'"={_REGISTERS[result.bytes]},{_REGISTERS[source.bytes]}"'
        cast = partial(writer.value, "llvm.inline_asm", asm_string=text, constraints=constraints)
        return writer.join([cast([element], self.element(result)) for element in writer.split(value)])

    def _pairs(self, value: Ssa) -> list[Sequence[Ssa]]:
        """An odd last element makes a pair with itself."""
        elements = self.writer.split(value)
        return list(zip(elements[::2], [*elements[1::2], elements[-1]]))

    def _unpaired(self, pairs: Sequence[Ssa], dtype: DType, length: int) -> Ssa:
        writer, element = self.writer, self.element(dtype)
        whole = writer.join([writer.reinterpret(pair, f"i{16 * dtype.bytes}") for pair in pairs])
        whole = writer.reinterpret(whole, shaped(element, 2 * len(pairs)))
        return writer.join(writer.split(whole)[:length]) if length % 2 else whole

    def _narrow_pairs(self, value: Ssa, dtype: DType) -> Ssa:
        name, type, attrs = _CASTS_OF_PAIRS[dtype]
        pairs = [
            self.writer.value(f"nvvm.convert.f32x2.to.{name}", [high, low], type, rnd=_TO_NEAREST, **attrs)
            for low, high in self._pairs(value)
        ]
        return self._unpaired(pairs, dtype, length_of(value))

    def _float8_as_f16(self, value: Ssa) -> Ssa:
        writer, length = self.writer, length_of(value)
        even = writer.join([byte for pair in self._pairs(value) for byte in pair]) if length % 2 else value
        halves = writer.split(writer.reinterpret(even, shaped("i16", length_of(even) // 2)))
        codes = [writer.reinterpret(half, "vector<2xi8>") for half in halves]
        pairs = [
            writer.value("nvvm.convert.f8x2.to.f16x2", [pair], "vector<2xf16>", srcType="f8E4M3FN") for pair in codes
        ]
        return self._unpaired(pairs, f16, length)

    def _widen_pairs(self, value: Ssa) -> Ssa:
        """A bf16 is the high half of its f32. LLVM would move a word's high half down, and then up again."""
        writer = self.writer
        steps = [("arith.shli", writer.constant(16, "i32")), ("arith.andi", writer.constant(-(1 << 16), "i32"))]
        words = writer.split(writer.reinterpret(value, shaped("i32", length_of(value) // 2)))
        wide = [writer.value(name, [word, number]) for word in words for name, number in steps]
        return writer.join([writer.reinterpret(bits, "f32") for bits in wide])
