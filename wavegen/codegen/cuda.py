"""NVIDIA GPUs: the kernel's parameters, fast arithmetic and predicated memory accesses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from iree.compiler import ir

from wavegen.ir import Node, Value, bf16, i16
from wavegen.ir.attributes import ALIGN, KIND, SHIFT, SLOT
from wavegen.targets.instructions import RECORD, Instruction, SetRegisters

from .binary import MAP_BYTES, constant_count
from .cuda_narrow import NarrowEmitter
from .host import executable_target
from .ptx import Assembler, braces
from .ptx_instructions import InstructionEmitter
from .ptx_version import ptx_version
from .writer import Ssa, shaped

_BY_VALUE = f"llvm.byval = !llvm.array<{MAP_BYTES} x i8>, llvm.align = 64 : i64, nvvm.grid_constant"
# `noalias` speaks of written memory only, so it holds for inputs that overlap each other. It does not suit an output,
# whose accesses LLVM would then move across barriers.
_READ_ONLY = " {llvm.noalias, llvm.readonly}"
_ONE_INSTRUCTION = {
    "exp2": ("nvvm.ex2", {"ftz": "true"}),
    "reciprocal": ("nvvm.rcp.approx.ftz.f", {}),
    "fast_div": ("nvvm.divf", {"full": "true"}),
    "rsqrt": ("nvvm.rsqrt", {}),
}


def _records(nodes: Sequence[Node]) -> list[Instruction]:
    return [inner[RECORD] for node in nodes for inner in node.walk() if inner.op == "instruction"]


class CudaEmitter(NarrowEmitter):
    assembly_suffix = ".ptx"
    conversion = "iree-convert-to-nvvm"
    atomic_scope: ClassVar[dict[str, str]] = {"syncscope": '"device"'}

    def declarations(self) -> str:
        parameters = ["!llvm.ptr"]
        if self.launcher != "iree":
            parameters = [f"!llvm.ptr {{{_BY_VALUE}}}"] * len(self.interface.maps)
            parameters += ["!llvm.ptr<1>" + ("" if slot.written else _READ_ONLY) for slot in self.interface.tensors]
            scalars = [slot.dtype.name for slot in self.interface.scalars]
            parameters += scalars if self.launcher == "driver" else ["i32"] * constant_count(self.interface)
        attributes = ["nvvm.kernel"]
        if self.interface.cluster > 1:
            attributes.append(f"nvvm.cluster_dim = array<i32: {self.interface.cluster}, 1, 1>")
        if cap := self.register_cap():
            attributes.append(f"nvvm.maxnreg = {cap} : i32")
        elif any(node.op == "for" for node in self.graph.walk()):  # or ptxas spills in a loop to fit more workgroups
            attributes.append("nvvm.minctasm = 1 : i32")
        signature = ", ".join(f"%p{index}: {parameter}" for index, parameter in enumerate(parameters))
        function = f"llvm.func @{self.name}({signature}) attributes {{{', '.join(attributes)}}} {{ llvm.return }}"
        return f"{self.shared_declaration()}\n{function}"

    def register_cap(self) -> int | None:
        """ptxas ignores setmaxnreg unless it knows how many registers a thread starts with."""
        changes = [record for record in _records(self.graph.body.nodes) if isinstance(record, SetRegisters)]
        if not changes:
            return None
        even_share = self.target.registers // self.interface.threads // 8 * 8
        return min(even_share, 248, *(change.count for change in changes if change.more))

    def arguments(self, parameters: list[Ssa]) -> list[Ssa]:
        self.assembler = Assembler(self.writer)
        if self.launcher == "driver":
            return parameters
        if self.launcher == "saved":
            tensors = len(self.interface.tensors)
            return parameters[:tensors] + self.scalars_from(parameters[tensors:])
        arguments = self.unpack(parameters[0])
        for map in arguments[: len(self.interface.maps)]:
            # The block is rewritten between launches, and TMA may still hold the map that was there before.
            self.assembler.run(f"fence.proxy.tensormap::generic.acquire.sys [$0], {MAP_BYTES};", [map])
        return arguments

    def emit_body(self, scalars: Sequence[Ssa]) -> None:
        super().emit_body(scalars)
        # Only now is it known which version of PTX the kernel needs.
        target = executable_target(self.target, portable=False, ptx=ptx_version(self.target.name, self.assembler.texts))
        self.kernel_module.operation.parent.attributes["target"] = ir.Attribute.parse(target)

    def finish_conversion(self) -> None:
        # IREE replaces shared memory by a dynamic block aligned to 16 bytes, and swizzles need 1024.
        for op in self.kernel_module.regions[0].blocks[0]:
            if op.operation.name == "llvm.mlir.global":
                op.attributes["alignment"] = ir.Attribute.parse("1024")

    def float_arithmetic(self, op: str, operands: Sequence[Ssa]) -> Ssa:
        writer = self.writer
        if op not in _ONE_INSTRUCTION:
            return super().float_arithmetic(op, operands)
        name, attrs = _ONE_INSTRUCTION[op]
        return writer.join([writer.value(name, elements, **attrs) for elements in zip(*map(writer.split, operands))])

    def emit_vote(self, node: Node, condition: Ssa) -> Ssa:
        return self.assembler.run("vote.sync.any.pred $0, $1, 0xffffffff;", [condition], results=["i1"])[0]

    def loop_attributes(self, node: Node) -> dict[str, str]:
        if not _records([node]):
            return {}
        # Such a loop was scheduled as it stands; copies of its body would only cost registers and compile time.
        return {"loop_annotation": "#llvm.loop_annotation<unroll = <disable = true>>"}

    def emit_instruction(self, node: Node, *operands: Ssa) -> Sequence[Ssa]:
        elements = [self.stored(slot.dtype) for slot in self.interface.tensors]
        instructions = InstructionEmitter(self.assembler, self.shared_base, self.maps, self.pointers, elements)
        results = instructions.emit(node, operands)
        if results is None:
            raise self.unsupported(node)
        return results

    # LLVM has no predicated access, and a branch around each would keep loads from being in flight together.

    def address(self, node: Node, offset: Ssa, like: Value) -> tuple[str, Ssa, int]:
        """An access's state space, its address register, and the bytes to add to that."""
        if node.op == "store_shared":
            return "shared", self.writer.value("arith.addi", [self.shared_base, offset]), node[SHIFT]
        slot, element, shift = node[SLOT], self.stored(like.dtype), node[SHIFT]
        space = "global" if self.interface.tensors[slot].written else "global.nc"
        pointer = self.writer.advance(self.pointers[slot], offset, element)
        if abs(shift * like.dtype.bytes) < 2**30:
            return space, pointer, shift * like.dtype.bytes
        return space, self.writer.advance(pointer, self.writer.constant(shift, "i64"), element), 0

    def read_if(self, node: Node, memory: Ssa, offset: Ssa, type: str, predicate: Ssa) -> Ssa:
        writer, access = self.writer, _Access(node, node.result)
        space, address, shift = self.address(node, offset, node.result)
        zeros = [writer.constant(0, access.register)] * access.words
        lines = [
            f"@${2 * access.words} ld.{space}{access.suffix} {words}, [${2 * access.words + 1}+{shift + start}];"
            for start, words in access.pieces()
        ]
        loaded = writer.join(self.assembler.run(" ".join(lines), [predicate, address], tied=zeros))
        return writer.reinterpret(writer.convert("arith.trunci", loaded, "i8") if access.word == 1 else loaded, type)

    def write_if(self, node: Node, memory: Ssa, offset: Ssa, value: Ssa, predicate: Ssa) -> None:
        writer, access = self.writer, _Access(node, node.inputs[0])
        space, address, shift = self.address(node, offset, node.inputs[0])
        value = writer.reinterpret(value, shaped(f"i{8 * access.word}", access.words))
        value = writer.convert("arith.extui", value, access.register) if access.word == 1 else value
        lines = [
            f"@${access.words} st.{space}{access.suffix} [${access.words + 1}+{shift + start}], {words};"
            for start, words in access.pieces()
        ]
        self.assembler.run(" ".join(lines), [*writer.split(value), predicate, address])

    def emit_atomic(self, node: Node, scalar: Ssa, offset: Ssa, predicate: Ssa = None) -> Sequence[Ssa]:
        dtype, kind = node.result.dtype, node[KIND]
        if dtype.bytes < 4 or (dtype.is_float and kind != "add"):
            return super().emit_atomic(node, scalar, offset, predicate)
        letter = "f" if dtype.is_float else "s" if kind != "add" and dtype.limits[0] < 0 else "u"
        _, address, shift = self.address(node, offset, node.result)
        guard, guards = ("", []) if predicate is None else ("@$4 ", [predicate])
        text = f"{guard}atom.global.{kind}.{letter}{8 * dtype.bytes} $0, [$2+{shift}], $3;"
        return self.assembler.run(text, [address, scalar, *guards], tied=[self.writer.constant(0, scalar.type)])

    def emit_atomic_add(self, node: Node, value: Ssa, offset: Ssa, predicate: Ssa = None) -> None:
        writer, dtype, length = self.writer, node.inputs[0].dtype, node.inputs[0].length
        vectors = self.target.vector_atomics
        if dtype.bytes == 1 or dtype == i16 or (dtype == bf16 and not vectors):
            return super().emit_atomic_add(node, value, offset, predicate)
        widest = 16 if vectors and dtype.is_float else max(dtype.bytes, 4)
        piece = math.gcd(length * dtype.bytes, node[ALIGN], widest)
        word = min(piece, max(dtype.bytes, 4))
        count, words = piece // word, length * dtype.bytes // word
        kind = dtype.name + "x2" * (word > dtype.bytes) if dtype.is_float else f"u{8 * word}"
        name = "red.global.add" + ".noftz" * (dtype.bytes == 2) + f".v{count}" * (count > 1) + f".{kind}"
        _, address, shift = self.address(node, offset, node.inputs[0])
        registers = writer.split(value if dtype.bytes > 2 else writer.reinterpret(value, shaped(f"i{8 * word}", words)))
        guard, guards = ("", []) if predicate is None else (f"@${count + 1} ", [predicate])
        for first in range(0, words, count):
            text = f"{guard}{name} [${count}+{shift + first * word}], {braces(0, count) if count > 1 else '$0'};"
            self.assembler.run(text, [*registers[first : first + count], address, *guards])


class _Access:
    """A vector as words in registers, moved by the widest instructions that its alignment allows."""

    def __init__(self, node: Node, value: Value) -> None:
        size = value.length * value.dtype.bytes
        piece = math.gcd(size, node[ALIGN], 16)
        self.word = min(piece, 4)
        self.words, self.words_at_once = size // self.word, piece // self.word
        self.register = "i32" if self.word == 4 else "i16"  # no register is a single byte
        self.suffix = (f".v{self.words_at_once}" if self.words_at_once > 1 else "") + f".b{8 * self.word}"

    def pieces(self) -> list[tuple[int, str]]:
        """Each instruction's distance in bytes, and its operands if the words are the first."""
        count = self.words_at_once
        return [(first * self.word, braces(first, count)) for first in range(0, self.words, count)]
