"""The CPU: one thread for a workgroup, with SIMD vectors and scratch memory."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence

from wavegen.ir import DType, Node, Value, bf16, f16
from wavegen.ir.attributes import ALIGN, INDEX, SLOT, VALUE

from .binary import constant_count, scratch_stride
from .cpu_math import FUNCTIONS, Lanes
from .emitter import Emitter
from .host import architecture, layout
from .writer import Ssa, length_of

_QUIET_BF16_NAN = 0x7FC0
_DEFAULT_MXCSR = 0x1F80  # rounds to nearest, masks every exception and keeps subnormals


class CpuEmitter(Emitter):
    assembly_suffix = ".s"
    conversion = "iree-convert-to-llvm{reassociateFpReductions=true}"
    global_space = 0

    def declarations(self) -> str:
        return f"func.func @{self.name}() {{ return }}"

    def arguments(self, parameters: list[Ssa]) -> list[Ssa]:
        self.keep_subnormals()
        self.layout = layout(self.interface, self.target, self.launcher)
        self.piece: Ssa = None  # of work, where a workgroup takes several
        if self.launcher != "saved":
            return self.unpack(self.binding(0))
        words = [self.dispatch_constant(number) for number in range(constant_count(self.interface))]
        return [*map(self.binding, range(len(self.interface.tensors))), *self.scalars_from(words)]

    def keep_subnormals(self) -> None:
        """IREE flushes them to zero. It puts this one register back afterwards, so nothing else may change."""
        writer = self.writer
        if architecture() == "aarch64":
            writer.intrinsic("llvm.aarch64.set.fpcr", [writer.constant(0, "i64")], [])
        else:
            slot = writer.value("llvm.alloca", [writer.constant(1, "i32")], "!llvm.ptr", elem_type="i32")
            writer.op("llvm.store", [writer.constant(_DEFAULT_MXCSR, "i32"), slot])
            writer.intrinsic("llvm.x86.sse.ldmxcsr", [slot], [])

    def binding(self, number: int) -> Ssa:
        writer = self.writer
        buffer = writer.value(
            "hal.interface.binding.subspan",
            [],
            "memref<1xi8>",
            layout=self.layout,
            binding=f"{number} : index",
            operandSegmentSizes="array<i32: 0, 0>",
        )
        address = writer.value("memref.extract_aligned_pointer_as_index", [buffer], "index")
        return writer.value("llvm.inttoptr", [writer.value("arith.index_cast", [address], "i64")], "!llvm.ptr")

    def dispatch_constant(self, number: int) -> Ssa:
        ordinal = f"{number} : index"
        return self.writer.value("hal.interface.constant.load", [], "i32", layout=self.layout, ordinal=ordinal)

    def grid(self, query: str) -> Ssa:
        return self.writer.value(f"hal.interface.workgroup.{query}", [], "index", dimension="0 : index")

    def emit_body(self, scalars: Sequence[Ssa]) -> None:
        if self.launcher != "saved":
            return super().emit_body(scalars)
        writer = self.writer
        pieces = writer.value("arith.index_cast", [self.dispatch_constant(constant_count(self.interface))], "index")
        loop = writer.op("scf.for", [self.grid("id"), pieces, self.grid("count")], regions=1)
        with writer.inside(loop.regions[0], [pieces.type]) as (self.piece,):
            super().emit_body(scalars)
            writer.op("scf.yield")

    def workgroup_memory(self) -> Ssa:
        if self.launcher == "saved":
            writer, scratch = self.writer, self.binding(len(self.interface.tensors))
            number = writer.value("arith.index_cast", [self.grid("id")], "i64")
            start = writer.value("arith.muli", [number, writer.constant(scratch_stride(self.interface), "i64")])
            return writer.flat_memref(writer.advance(scratch, start), "i8", self.global_space)
        type = f"memref<{self.interface.shared_bytes}xi8, #iree_codegen.workgroup_local>"
        return self.writer.value("memref.alloc", [], type, operandSegmentSizes="array<i32: 0, 0>")

    def own_assembly(self, assembly: str) -> str:
        """IREE's support library follows the kernel, in two thousand lines that are always the same."""
        return assembly.partition(f"\t.size\t{self.name},")[0]

    # LLVM moves 16-bit floats through f32, one at a time, on CPUs that cannot compute with them. So they are bits.

    def element(self, dtype: DType) -> str:
        return "i16" if dtype in (f16, bf16) else super().element(dtype)

    def emit_constant(self, node: Node) -> Ssa:
        dtype = node.result.dtype
        if dtype not in (f16, bf16):
            return super().emit_constant(node)
        packed = struct.pack("<e" if dtype == f16 else "<f", node[VALUE])
        return self.writer.constant(int.from_bytes(packed[-2:], "little", signed=True), self.type_of(node.result))

    def widen(self, value: Ssa, dtype: DType) -> Ssa:
        if dtype not in (f16, bf16):
            return super().widen(value, dtype)
        bits = Lanes(self.writer, value)
        if dtype == f16:
            return bits.view("f16").to("arith.extf", "f32").value
        return (bits.to("arith.extui", "i32") << 16).view("f32").value

    def narrow(self, value: Ssa, dtype: DType) -> Ssa:
        if dtype not in (f16, bf16):
            return super().narrow(value, dtype)
        x = Lanes(self.writer, value)
        if dtype == f16:
            return x.to("arith.truncf", "f16").view("i16").value
        bits = x.view("i32")
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return x.is_nan().choose(_QUIET_BF16_NAN, nearest_even).to("arith.trunci", "i16").value

    def float_arithmetic(self, op: str, operands: Sequence[Ssa]) -> Ssa:
        if op in FUNCTIONS:
            return FUNCTIONS[op](*(Lanes(self.writer, operand) for operand in operands)).value
        return super().float_arithmetic(op, operands)

    def fold(self, vector: Ssa, combine: Callable[[Ssa, Ssa], Ssa]) -> Ssa:
        while (length := length_of(vector)) % 2 == 0 and length > 2:
            low, high = range(length // 2), range(length // 2, length)
            vector = combine(self.writer.permute(vector, vector, low), self.writer.permute(vector, vector, high))
        return super().fold(vector, combine)

    def emit_build(self, node: Node, *elements: Ssa) -> Ssa:
        column = _column(node.inputs)
        if column is None:
            return super().emit_build(node, *elements)
        rows, index = column
        return self.transposed([self.values[row] for row in rows], index)

    def transposed(self, rows: list[Ssa], column: int) -> Ssa:
        """One column of a square block, by shuffles that its other columns share: n log n of them, not n * n.

        The first two rounds stay within groups of four elements, as x86's cheap shuffles do.
        """
        size = len(rows)
        for step in range(int(math.log2(size))):
            run, group = 1 << step, max(4, 2 << step)
            half = column >> (1 - step if step < 2 else step) & 1
            starts = [start + half * group // 2 for start in range(0, size, group)]
            runs = [first for start in starts for first in range(start, start + group // 2, run)]
            positions = [source + first + i for first in runs for source in (0, size) for i in range(run)]
            rows = [self.writer.permute(a, b, positions) for a, b in zip(rows[0::2], rows[1::2])]
        return rows[0]

    def emit_workgroup_id(self, node: Node) -> Ssa:
        return self.writer.value("arith.index_cast", [self.grid("id") if self.piece is None else self.piece], "i32")

    def emit_workgroup_count(self, node: Node) -> Ssa:
        return self.writer.value("arith.index_cast", [self.grid("count")], "i32")

    def emit_thread_id(self, node: Node) -> Ssa:
        return self.writer.constant(0, "i32")

    def emit_shared_base(self, node: Node) -> Ssa:
        return self.writer.constant(0, "i32")

    def emit_uniform(self, node: Node, value: Ssa) -> Ssa:
        return value

    def emit_barrier(self, node: Node) -> None:
        """One thread has nobody to wait for."""

    def emit_prefetch(self, node: Node, offset: Ssa) -> None:
        writer, number = self.writer, node[SLOT]
        element = self.stored(self.interface.tensors[number].dtype)
        start = writer.value("arith.index_cast", [self.position(node, offset)], "i64")
        pointer = writer.advance(self.pointers[number], start, element)
        writer.op("llvm.intr.prefetch", [pointer], rw="0 : i32", hint="2 : i32", cache="1 : i32")  # data, into L2

    # A full mask is the common case, and takes a plain access: masked ones are slow, and for narrow elements serial.

    def all_of(self, mask: Ssa) -> Ssa:
        return self.writer.value("vector.reduction", [mask], "i1", kind="#vector.kind<and>")

    def read_if(self, node: Node, memory: Ssa, offset: Ssa, type: str, predicate: Ssa) -> Ssa:
        if length_of(predicate) == 1:
            return super().read_if(node, memory, offset, type, predicate)

        def masked() -> list[Ssa]:
            operands = [memory, self.position(node, offset), predicate, self.writer.constant(0, type)]
            return [self.writer.value("vector.maskedload", operands, alignment=f"{node[ALIGN]}")]

        if node.result.dtype.bytes >= 4:
            return masked()[0]
        return self.branch(self.all_of(predicate), [type], lambda: [self.read(node, memory, offset, type)], masked)[0]

    def write_if(self, node: Node, memory: Ssa, offset: Ssa, value: Ssa, predicate: Ssa) -> None:
        if length_of(predicate) == 1:
            return super().write_if(node, memory, offset, value, predicate)
        plain, masked = self.writer.op("scf.if", [self.all_of(predicate)], regions=2).regions
        with self.writer.inside(plain):
            self.write(node, memory, offset, value)
            self.writer.op("scf.yield")
        with self.writer.inside(masked):
            operands = [memory, self.position(node, offset), predicate, value]
            self.writer.op("vector.maskedstore", operands, alignment=f"{node[ALIGN]}")
            self.writer.op("scf.yield")

    def emit_store_shared(self, node: Node, value: Ssa, offset: Ssa, predicate: Ssa = None) -> None:
        if predicate is not None and length_of(predicate) > 1:
            # Scratch has one owner, so the elements that the mask spares can be written back as they are.
            old = self.read_shared(node, offset, node.inputs[0])
            value, predicate = self.writer.select(predicate, value, old), None
        super().emit_store_shared(node, value, offset, predicate)


def _column(elements: Sequence[Value]) -> tuple[list[Value], int] | None:
    """The rows and the index, if these elements are one column of a square block of vectors."""
    size = len(elements)
    extracts = [node for element in elements if (node := element.made_by("extract"))]
    if size not in (4, 8, 16) or len(extracts) < size:
        return None
    index, rows = extracts[0][INDEX], [node.inputs[0] for node in extracts]
    square = all(node[INDEX] == index and node.inputs[0].length == size for node in extracts)
    return (rows, index) if square else None
