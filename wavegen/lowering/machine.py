"""Builds a machine graph, and collects the interface that it needs on the way."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import Graph, ScalarSlot, TensorMap, TensorSlot, Type, Value, Vector, i8, i32, i64
from wavegen.ir.builder import Builder, Operand
from wavegen.ir.program import DRAWS
from wavegen.job import Job
from wavegen.layout.buffer import Buffer, Ring
from wavegen.targets.instructions import Instruction


class MachineBuilder(Builder):
    def __init__(self, job: Job, graph: Graph) -> None:
        super().__init__()
        self.job, self.body, self.places = job, self.block, graph.decisions.shared
        self.tensors: list[TensorSlot] = []
        self.scalars: dict[ScalarSlot, Value] = {}
        self.maps: list[TensorMap] = []
        self.thread = self.emit("thread_id", [], Vector(i32)) if not job.target.serial else self.constant(0)
        self.lane = self.apply("urem", self.thread, job.target.lanes)
        self.identify_wave(self.thread)

    def identify_wave(self, thread: Value) -> None:
        wave = self.apply("udiv", thread, self.job.target.lanes)
        self.wave = wave if self.job.target.serial else self.emit("uniform", [wave], wave.type)

    # The interface.

    def tensor(self, name: str) -> int:
        if name == DRAWS:
            return _number_in(self.tensors, TensorSlot(name, i32, True))
        if summary := self.job.summaries.get(name):
            return _number_in(self.tensors, TensorSlot(name, i32, False, summary))
        dtype = self.job.traced.tensors[name].dtype if self.job.tensors[name].packed_axis is None else i8
        assert dtype is not None
        return _number_in(self.tensors, TensorSlot(name, dtype, name in self.job.written))

    def tensor_map(self, description: TensorMap) -> int:
        return _number_in(self.maps, description)

    def scalar(self, slot: ScalarSlot) -> Value:
        if slot not in self.scalars:
            self.scalars[slot] = Value(Vector(slot.dtype))
            self.body.arguments.append(self.scalars[slot])
        return self.scalars[slot]

    def size(self, dim: str) -> Value:
        size, dtype = self.job.size(dim), self.job.index_dtype
        return self.scalar(ScalarSlot("size", dim, dtype)) if size is None else self.constant(size, dtype)

    def stride(self, tensor: str, axis: int) -> Value:
        signature = self.job.signature(tensor)
        dtype = i64 if signature.wide else i32
        if axis == signature.unit_axis or axis in signature.broadcast:
            return self.constant(int(axis == signature.unit_axis), dtype)
        return self.scalar(ScalarSlot("stride", tensor, dtype, axis))

    def start_of(self, thing: Buffer | Ring) -> int:
        return self.places[thing].start

    # Vectors and instructions.

    def extract(self, vector: Value, index: int) -> Value:
        return self.emit("extract", [vector], Vector(vector.dtype), index=index)

    def elements(self, vector: Value) -> list[Value]:
        return [self.extract(vector, index) for index in range(vector.length)]

    def build(self, elements: Sequence[Value]) -> Value:
        type = Vector(elements[0].dtype, len(elements))
        return self.emit("splat", elements[:1], type) if len(set(elements)) == 1 else self.emit("build", elements, type)

    def instruction(
        self, record: Instruction, inputs: Sequence[Operand] = (), types: Sequence[Type] = ()
    ) -> list[Value]:
        return self.node("instruction", [self.value(operand) for operand in inputs], types, record=record).results


def _number_in(table: list, entry: object) -> int:
    if entry not in table:
        table.append(entry)
    return table.index(entry)
