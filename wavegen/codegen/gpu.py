"""What all GPUs share: ids, shuffles, barriers and shared memory."""

from __future__ import annotations

from wavegen.ir import Node, i64
from wavegen.ir.attributes import DISTANCE

from .emitter import Emitter
from .writer import Ssa

_SHARED_SPACE = 3
_ALONG_X = "#gpu.dim<x>"


class GpuEmitter(Emitter):
    global_space = 1

    def shared_declaration(self) -> str:
        attributes = f"addr_space = {_SHARED_SPACE} : i32, alignment = 1024 : i64"
        return f"llvm.mlir.global private @shared() {{{attributes}}} : !llvm.array<{self.interface.shared_bytes} x i8>"

    def workgroup_memory(self) -> Ssa:
        pointer = self.writer.value("llvm.mlir.addressof", [], f"!llvm.ptr<{_SHARED_SPACE}>", global_name="@shared")
        self.shared_base = self.writer.value("llvm.ptrtoint", [pointer], "i32")
        return self.writer.flat_memref(pointer, "i8", _SHARED_SPACE)

    def emit_shared_base(self, node: Node) -> Ssa:
        return self.shared_base

    def emit_thread_id(self, node: Node) -> Ssa:
        return self.identifier("gpu.thread_id", dimension=_ALONG_X, upper_bound=f"{self.interface.threads} : index")

    def emit_workgroup_id(self, node: Node) -> Ssa:
        return self.identifier("gpu.block_id", dimension=_ALONG_X)

    def emit_workgroup_count(self, node: Node) -> Ssa:
        return self.identifier("gpu.grid_dim", dimension=_ALONG_X)

    def emit_barrier(self, node: Node) -> None:
        self.writer.op("gpu.barrier")

    def exchange(self, mode: str, word: Ssa, lane: Ssa) -> Ssa:
        operands = [word, lane, self.writer.constant(self.target.lanes, "i32")]
        return self.writer.op("gpu.shuffle", operands, [word.type, "i1"], mode=f"#gpu.shuffle_mode<{mode}>").results[0]

    def emit_shuffle(self, node: Node, value: Ssa) -> Ssa:
        writer, distance = self.writer, self.writer.constant(node[DISTANCE], "i32")
        if node.result.dtype != i64:
            return self.exchange("xor", value, distance)
        words = writer.split(writer.reinterpret(value, "vector<2xi32>"))
        return writer.reinterpret(writer.join([self.exchange("xor", word, distance) for word in words]), "i64")

    def emit_permute(self, node: Node, word: Ssa, lane: Ssa) -> Ssa:
        return self.exchange("idx", word, lane)

    def emit_uniform(self, node: Node, value: Ssa) -> Ssa:
        return self.exchange("idx", value, self.writer.constant(0, "i32"))
