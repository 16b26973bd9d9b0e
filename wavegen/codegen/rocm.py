"""AMD GPUs."""

from __future__ import annotations

from typing import ClassVar

from wavegen.ir import Node
from wavegen.targets.instructions import RECORD, Mfma, Pin

from .gpu import GpuEmitter
from .writer import Ssa


class RocmEmitter(GpuEmitter):
    assembly_suffix = ".rocmasm"
    conversion = "iree-convert-to-rocdl"
    atomic_scope: ClassVar[dict[str, str]] = {"syncscope": '"agent"'}

    def declarations(self) -> str:
        threads = self.interface.threads
        attributes = f'rocdl.kernel, rocdl.flat_work_group_size = "{threads},{threads}"'
        function = f"llvm.func @{self.name}(%block: !llvm.ptr<1>) attributes {{{attributes}}} {{ llvm.return }}"
        return f"{self.shared_declaration()}\n{function}"

    def arguments(self, parameters: list[Ssa]) -> list[Ssa]:
        return self.unpack(parameters[0])

    def emit_vote(self, node: Node, condition: Ssa) -> Ssa:
        lanes = self.writer.value("rocdl.ballot", [condition], "i64")
        return self.writer.compare("ne", lanes, self.writer.constant(0, "i64"))

    def emit_instruction(self, node: Node, *operands: Ssa) -> Ssa:
        record = node[RECORD]
        if isinstance(record, Pin):  # it orders nothing here, since no instruction is asynchronous
            return operands
        if not isinstance(record, Mfma):
            raise self.unsupported(node)
        size, depth = f"{record.size} : i32", f"{256 // record.size} : i32"
        return self.writer.value("amdgpu.mfma", operands, m=size, n=size, k=depth)
