"""Builds machine graphs by hand, and runs them in the simulator."""

import math

import pytest
import torch

from wavegen.ir import DTYPES, Graph, Interface, Program, TensorSlot, Vector, i32, i64
from wavegen.ir.builder import Builder
from wavegen.simulator import SimulationError, run
from wavegen.targets import TARGETS

FROM_TORCH = {getattr(torch, dtype.torch_name): dtype for dtype in DTYPES.values()}


def fault(pattern):
    return pytest.raises(SimulationError, match=pattern)


def small_integers(*shape, dtype=torch.bfloat16):
    """Their products and sums are exact, so results can be compared for equality."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


class Machine(Builder):
    def __init__(self, *tensors, waves=1, target="sm_90a", shared=32768, maps=(), cluster=1, written=True):
        super().__init__()
        self.tensors, self.target = tensors, TARGETS[target]
        slots = tuple(TensorSlot(f"t{i}", FROM_TORCH[x.dtype], written) for i, x in enumerate(tensors))
        self.interface = Interface(slots, (), tuple(maps), waves * self.target.lanes, shared, (), cluster)
        self.thread = self.emit("thread_id", [], Vector(i32))
        self.workgroup = self.emit("workgroup_id", [], Vector(i32))
        self.lane = self.apply("urem", self.thread, self.target.lanes)
        self.wave = self.apply("udiv", self.thread, self.target.lanes)

    def run(self, workgroups=None, scalars=()):
        program = Program(Graph("test", "machine", self.block), self.interface)
        return run(program, self.target, self.tensors, scalars, workgroups or self.interface.cluster)

    def do(self, record, *inputs, gives=()):
        results = self.node("instruction", [self.value(x) for x in inputs], gives, record=record).results
        return results[0] if len(results) == 1 else results

    def tie(self, record, *registers):
        return self.do(record, *registers, gives=[x.type for x in registers])

    def barrier(self):
        self.node("barrier")

    def only(self, value, number, body):
        self.branch(self.apply("eq", value, number), lambda: body() and None)

    def load(self, tensor, offset, length=1, *predicate, shift=0, align=1):
        type = Vector(self.interface.tensors[tensor].dtype, length)
        return self.emit("load", [self.value(offset), *predicate], type, tensor=tensor, shift=shift, align=align)

    def store(self, value, tensor, offset, *predicate, shift=0, align=1):
        self.node("store", [value, self.value(offset), *predicate], tensor=tensor, shift=shift, align=align)

    def load_shared(self, offset, dtype=i32, length=1, shift=0, align=1):
        return self.emit("load_shared", [self.value(offset)], Vector(dtype, length), shift=shift, align=align)

    def store_shared(self, value, offset, *predicate, shift=0, align=1):
        self.node("store_shared", [value, self.value(offset), *predicate], shift=shift, align=align)

    def extract(self, vector, index):
        return self.emit("extract", [vector], Vector(vector.dtype), index=index)

    def build(self, elements):
        return self.emit("build", elements, Vector(elements[0].dtype, len(elements)))

    def offset(self, number, digits):
        """`digits` are (size, stride) pairs, the fastest first, as CuTe writes a layout."""
        total = self.constant(0)
        for size, stride in digits:
            total, number = self.mad(self.apply("urem", number, size), stride, total), self.apply("udiv", number, size)
        return total

    def offsets(self, layout, base=0):
        threads, registers = layout
        first = self.add(self.offset(self.thread, threads), base)
        return [self.add(first, self.offset(i, registers)) for i in range(math.prod(size for size, _ in registers))]

    def load_fragment(self, tensor, layout, base=0):
        return self.build([self.load(tensor, offset) for offset in self.offsets(layout, base)])

    def store_fragment(self, value, tensor, layout, base=0):
        for index, offset in enumerate(self.offsets(layout, base)):
            self.store(self.extract(value, index), tensor, offset)

    def descriptor(self, offset, swizzle=128, leading=16, stride=1024):
        address = self.add(self.emit("shared_base", [], Vector(i32)), offset)
        fields = leading >> 4 << 16 | stride >> 4 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62
        return self.apply("or", self.cast(self.apply("shr", address, 4), i64), fields)


def warpgroup_rows(columns):
    """The layout of wgmma's accumulator, and of its A, over a row-major matrix."""
    return [(4, 2), (8, columns), (4, 16 * columns)], [(2, 1), (2, 8 * columns), (columns // 8, 8)]
