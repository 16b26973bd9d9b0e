"""Machine graphs built by hand, for the tests of all that lies below them."""

from __future__ import annotations

import torch

from wavegen.codegen import build
from wavegen.ir import DTYPES, Graph, Interface, Program, ScalarSlot, TensorSlot, Value, Vector, i32
from wavegen.ir.builder import Builder
from wavegen.runtime.launching.loading import load
from wavegen.targets import TARGETS

CPU = torch.device("cpu")


def dtype_of(tensor):
    return next(dtype for dtype in DTYPES.values() if getattr(torch, dtype.torch_name) == tensor.dtype)


class Machine(Builder):
    """A builder that collects the interface on the way."""

    def __init__(self):
        super().__init__()
        self.body, self.tensors, self.scalars = self.block, [], []

    def tensor(self, dtype, written=False):
        self.tensors.append(TensorSlot(f"t{len(self.tensors)}", dtype, written))
        return len(self.tensors) - 1

    def scalar(self, dtype=i32):
        self.scalars.append(ScalarSlot("value", f"s{len(self.scalars)}", dtype))
        self.body.arguments.append(Value(Vector(dtype)))
        return self.body.arguments[-1]

    def id(self, op):
        return self.emit(op, [], Vector(i32))

    def load(self, tensor, offset, length=1, *predicate, shift=0, align=None):
        dtype = self.tensors[tensor].dtype
        inputs = [self.value(offset), *predicate]
        return self.emit("load", inputs, Vector(dtype, length), tensor=tensor, shift=shift, align=align or dtype.bytes)

    def store(self, value, tensor, offset, *predicate, shift=0, align=None):
        inputs = [value, self.value(offset), *predicate]
        self.node("store", inputs, tensor=tensor, shift=shift, align=align or value.dtype.bytes)

    def load_shared(self, offset, type, shift=0, align=1):
        return self.emit("load_shared", [self.value(offset)], type, shift=shift, align=align)

    def store_shared(self, value, offset, *predicate, shift=0, align=1):
        self.node("store_shared", [value, self.value(offset), *predicate], shift=shift, align=align)

    def extract(self, vector, index):
        return self.emit("extract", [vector], Vector(vector.dtype), index=index)

    def vector(self, elements):
        return self.emit("build", elements, Vector(elements[0].dtype, len(elements)))

    def instruction(self, record, *inputs, types=()):
        return self.node("instruction", [self.value(x) for x in inputs], types, record=record).results

    def program(self, name="test", threads=1, shared_bytes=0, maps=(), **options):
        interface = Interface(tuple(self.tensors), tuple(self.scalars), maps, threads, shared_bytes, (), **options)
        return Program(Graph(name, "machine", self.body), interface)

    def launcher(self, **options):
        program = self.program(**options)
        return load(
            build(program, TARGETS["cpu"], "iree", with_asm=False), program.interface, TARGETS["cpu"], "iree", CPU
        )

    def run(self, tensors, scalars=(), workgroups=1, **options):
        self.launcher(**options).prepare(tensors, scalars, workgroups)(tensors)


def elementwise(function, inputs, length):
    """What `function(machine, *vectors)` gives on the CPU, with one vector of each input to a workgroup."""
    machine = Machine()
    offset = machine.mul(machine.id("workgroup_id"), length)
    results = function(machine, *[machine.load(machine.tensor(dtype_of(x)), offset, length) for x in inputs])
    for result in results:
        machine.store(result, machine.tensor(result.dtype, written=True), offset)
    count = len(inputs[0])
    padded = [torch.cat([x, x[:1].expand(-count % length)]) for x in inputs]
    outputs = [torch.ones(len(padded[0]), dtype=getattr(torch, result.dtype.torch_name)) for result in results]
    machine.run([*padded, *outputs], workgroups=len(padded[0]) // length)
    return [output[:count] for output in outputs]
