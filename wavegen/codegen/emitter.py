"""The walk over a program, with its control flow and memory accesses. A subclass for each backend adds the rest."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from iree.compiler import ir

from wavegen.ir import Block, CompilerError, DType, Error, Graph, Node, Program, Value, boolean
from wavegen.ir.attributes import ALIGN, KIND, SHIFT, SLOT
from wavegen.ir.opcodes import ARITHMETIC, COMPARISONS
from wavegen.targets import Target
from wavegen.targets.instructions import RECORD

from .arithmetic import ArithmeticEmitter, is_rounded_product
from .atomics import combine_atomically, update_atomically
from .binary import LauncherName, argument_offsets
from .executable import module_around
from .writer import Ssa, Writer, length_of, shaped


def symbol_of(graph: Graph) -> str:
    return "wavegen_" + re.sub("[^A-Za-z0-9]+", "_", graph.name)[:64]


class Emitter(ArithmeticEmitter, ABC):
    """Builds one program's module. The method `emit_<op>` takes a node and its operands, and gives its results."""

    assembly_suffix: ClassVar[str]  # of the file in which IREE leaves the assembly
    conversion: ClassVar[str]  # the pass that takes the kernel to the LLVM dialect
    global_space: ClassVar[int]
    atomic_scope: ClassVar[dict[str, str]] = {}  # the attribute that confines an atomic to this device

    def __init__(self, program: Program, target: Target, launcher: LauncherName, locations: bool) -> None:
        self.graph, self.interface = program.graph, program.interface
        self.target, self.launcher, self.locations = target, launcher, locations
        self.name = symbol_of(self.graph)
        self.values: dict[Value, Ssa] = {}
        self.kernel_module = ir.Operation.parse(f"module {{ {self.declarations()} }}")
        self.module = module_around(self.kernel_module, self.name, self.interface, target, launcher)
        function = self.kernel_module.regions[0].blocks[0].operations[-1]
        entry = function.regions[0].blocks[0]
        self.writer = Writer(entry.operations[-1])
        arguments = self.arguments(list(entry.arguments))
        maps, tensors = len(self.interface.maps), len(self.interface.tensors)
        self.maps, self.pointers = arguments[:maps], arguments[maps : maps + tensors]
        self.tensors = [
            self.writer.flat_memref(pointer, self.stored(slot.dtype), self.global_space)
            for pointer, slot in zip(self.pointers, self.interface.tensors)
        ]
        self.shared = self.workgroup_memory()
        self.emit_body(arguments[maps + tensors :])

    @abstractmethod
    def declarations(self) -> str:
        """The kernel's globals, and last its function with only a return in it."""

    @abstractmethod
    def arguments(self, parameters: list[Ssa]) -> list[Ssa]:
        """Pointers to the tensor maps and to the tensors, and then the scalars."""

    @abstractmethod
    def workgroup_memory(self) -> Ssa:
        """The workgroup's memory, as a memref of bytes."""

    def finish_conversion(self) -> None:  # noqa: B027 (most backends have nothing to mend)
        """Mend what the conversion to the LLVM dialect left wrong."""

    def own_assembly(self, assembly: str) -> str:
        return assembly

    def stored(self, dtype: DType) -> str:
        return "i8" if dtype == boolean else self.element(dtype)

    def word_types(self) -> list[str]:
        """The type of each argument after the tensor maps."""
        pointers = [f"!llvm.ptr<{self.global_space}>"] * len(self.interface.tensors)
        return pointers + [slot.dtype.name for slot in self.interface.scalars]

    def unpack(self, block: Ssa) -> list[Ssa]:
        """The arguments, from a pointer to the argument block."""
        places = [self.writer.advance(block, offset) for offset in argument_offsets(self.interface)[:-1]]
        maps = len(self.interface.maps)
        words = [self.writer.value("llvm.load", [at], type) for at, type in zip(places[maps:], self.word_types())]
        return places[:maps] + words

    def scalars_from(self, words: Sequence[Ssa]) -> list[Ssa]:
        """A saved kernel's scalars, from the 32-bit constants of its dispatch."""
        writer, rest = self.writer, iter(words)
        return [
            writer.reinterpret(writer.join([next(rest) for _ in range(slot.dtype.bytes // 4)]), slot.dtype.name)
            for slot in self.interface.scalars
        ]

    def emit_body(self, scalars: Sequence[Ssa]) -> None:
        self.emit_block(self.graph.body, scalars)

    def emit_block(self, block: Block, arguments: Sequence[Ssa]) -> list[Ssa]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        for node in block.nodes:
            if self.locations:
                self.writer.location = _location(node)
            results = self.emit(node, [self.values[value] for value in node.inputs])
            self.values.update(zip(node.results, results, strict=True))
        return [self.values[value] for value in block.results]

    def emit(self, node: Node, operands: list[Ssa]) -> Sequence[Ssa]:
        if node.op in ARITHMETIC:
            if node.op in ("add", "sub") and any(map(is_rounded_product, node.inputs)):
                return [self.writer.value(f"arith.{node.op}f", operands)]
            return [self.arithmetic(node.op, node.result.dtype, operands)]
        if node.op in COMPARISONS:
            return [self.comparison(node.op, node.inputs[0].dtype, operands)]
        rule = getattr(self, f"emit_{node.op}", None)
        if rule is None:
            raise self.unsupported(node)
        results = rule(node, *operands)
        return [results] if isinstance(results, ir.Value) else results or []

    def unsupported(self, node: Node) -> CompilerError:
        what = type(node[RECORD]).__name__ if node.op == "instruction" else node.op
        return CompilerError(f"the target {self.target.name} has no {what}", node.location)

    # Control.

    def loop_attributes(self, node: Node) -> dict[str, str]:
        return {}

    def emit_for(self, node: Node, start: Ssa, stop: Ssa, step: Ssa, *initial: Ssa) -> Sequence[Ssa]:
        types = [value.type for value in initial]
        loop = self.writer.op("scf.for", [start, stop, step, *initial], types, regions=1, **self.loop_attributes(node))
        with self.writer.inside(loop.regions[0], [start.type, *types]) as arguments:
            self.writer.op("scf.yield", self.emit_block(node.blocks[0], arguments))
        return list(loop.results)

    def emit_if(self, node: Node, condition: Ssa) -> Sequence[Ssa]:
        then, otherwise = node.blocks
        types = [self.type_of(result) for result in node.results]
        second = (lambda: self.emit_block(otherwise, [])) if otherwise.nodes or types else None
        return self.branch(condition, types, lambda: self.emit_block(then, []), second)

    def branch(self, condition: Ssa, types: Sequence[Any], *arms: Callable[[], Sequence[Ssa]] | None) -> Sequence[Ssa]:
        branch = self.writer.op("scf.if", [condition], types, regions=2)
        for region, arm in zip(branch.regions, arms):
            if arm is not None:
                with self.writer.inside(region):
                    self.writer.op("scf.yield", arm())
        return list(branch.results)

    def identifier(self, name: str, **attrs: str) -> Ssa:
        return self.writer.value("arith.index_cast", [self.writer.value(name, [], "index", **attrs)], "i32")

    def emit_print(self, node: Node, *operands: Ssa) -> None:
        advice = "call the kernel on CPU tensors under `with wg.simulate(target):`"
        raise Error(f"wg.print cannot be compiled for {self.target.name}; to see the value, {advice}", node.location)

    # Memory.

    def position(self, node: Node, offset: Ssa) -> Ssa:
        """The shift is added after the widening, where it cannot wrap, so it ends up in the address's immediate."""
        index = self.writer.value("arith.index_cast", [offset], "index")
        shift = node[SHIFT]
        return self.writer.value("arith.addi", [index, self.writer.constant(shift, "index")]) if shift else index

    def to_stored(self, value: Ssa, dtype: DType) -> Ssa:
        return self.writer.convert("arith.extui", value, "i8") if dtype == boolean else value

    def from_stored(self, value: Ssa, dtype: DType) -> Ssa:
        return self.writer.compare("ne", value, self.writer.constant(0, value.type)) if dtype == boolean else value

    def emit_load(self, node: Node, offset: Ssa, predicate: Ssa = None) -> Ssa:
        dtype, length = node.result.dtype, node.result.length
        memory, type = self.tensors[node[SLOT]], shaped(self.stored(dtype), length)
        if predicate is None:
            return self.from_stored(self.read(node, memory, offset, type), dtype)
        return self.from_stored(self.read_if(node, memory, offset, type, predicate), dtype)

    def emit_load_shared(self, node: Node, offset: Ssa) -> Ssa:
        return self.read_shared(node, offset, node.result)

    def read_shared(self, node: Node, offset: Ssa, like: Value) -> Ssa:
        dtype, length = like.dtype, like.length
        raw = self.read(node, self.shared, offset, shaped("i8", length * dtype.bytes))
        return self.from_stored(self.writer.reinterpret(raw, shaped(self.stored(dtype), length)), dtype)

    def emit_store(self, node: Node, value: Ssa, offset: Ssa, predicate: Ssa = None) -> None:
        memory, value = self.tensors[node[SLOT]], self.to_stored(value, node.inputs[0].dtype)
        if predicate is None:
            self.write(node, memory, offset, value)
        else:
            self.write_if(node, memory, offset, value, predicate)

    def emit_atomic_add(self, node: Node, value: Ssa, offset: Ssa, predicate: Ssa = None) -> None:
        def add(element: Ssa, index: int) -> list[Ssa]:
            self.change_element(node, self.element_pointer(node, offset, index), element)
            return []

        for index, element in enumerate(self.writer.split(value)):
            if predicate is None:
                add(element, index)
            else:
                own = self.writer.extract(predicate, index) if length_of(predicate) > 1 else predicate
                self.branch(own, [], partial(add, element, index))

    def element_pointer(self, node: Node, offset: Ssa, index: int) -> Ssa:
        element = self.stored(node.inputs[0].dtype)
        start = self.writer.advance(self.pointers[node[SLOT]], offset, element)
        return self.writer.advance(start, self.writer.constant(node[SHIFT] + index, "i64"), element)

    def emit_atomic(self, node: Node, scalar: Ssa, offset: Ssa, predicate: Ssa = None) -> Sequence[Ssa]:
        def change() -> list[Ssa]:
            return [self.change_element(node, self.element_pointer(node, offset, 0), scalar)]

        if predicate is None:
            return change()
        return self.branch(predicate, [scalar.type], change, lambda: [self.writer.constant(0, scalar.type)])

    def change_element(self, node: Node, pointer: Ssa, element: Ssa) -> Ssa:
        """Atomically. It gives what it found."""
        writer, dtype, kind = self.writer, node.inputs[0].dtype, node.get(KIND, "add")
        if not dtype.is_float:
            unsigned = kind != "add" and dtype.limits[0] == 0
            return combine_atomically(writer, "u" * unsigned + kind, pointer, element, self.atomic_scope)
        if kind == "add" and self.element(dtype) == dtype.name:  # and is not held as bits
            return combine_atomically(writer, "fadd", pointer, element, self.atomic_scope)

        def combined(bits: Ssa) -> Ssa:
            pair = [writer.reinterpret(bits, element.type), element]
            pair = [self.widen(x, dtype) for x in pair] if dtype.is_narrow else pair
            result = writer.value("arith.addf", pair) if kind == "add" else self.float_arithmetic(kind, pair)
            return writer.reinterpret(self.narrow(result, dtype) if dtype.is_narrow else result, bits.type)

        found = update_atomically(writer, pointer, dtype.bytes, combined, self.atomic_scope, rarely=kind != "add")
        return writer.reinterpret(found, element.type)

    def emit_store_shared(self, node: Node, value: Ssa, offset: Ssa, predicate: Ssa = None) -> None:
        dtype, length = node.inputs[0].dtype, node.inputs[0].length
        raw = self.writer.reinterpret(self.to_stored(value, dtype), shaped("i8", length * dtype.bytes))
        if predicate is None:
            self.write(node, self.shared, offset, raw)
        else:
            self.write_if(node, self.shared, offset, raw, predicate)

    def read(self, node: Node, memory: Ssa, offset: Ssa, type: str) -> Ssa:
        name = "vector.load" if type.startswith("vector") else "memref.load"
        return self.writer.value(name, [memory, self.position(node, offset)], type, alignment=f"{node[ALIGN]}")

    def write(self, node: Node, memory: Ssa, offset: Ssa, value: Ssa) -> None:
        name = "vector.store" if length_of(value) > 1 else "memref.store"
        self.writer.op(name, [value, memory, self.position(node, offset)], alignment=f"{node[ALIGN]}")

    def read_if(self, node: Node, memory: Ssa, offset: Ssa, type: str, predicate: Ssa) -> Ssa:
        return self.branch(
            predicate, [type], lambda: [self.read(node, memory, offset, type)], lambda: [self.writer.constant(0, type)]
        )[0]

    def write_if(self, node: Node, memory: Ssa, offset: Ssa, value: Ssa, predicate: Ssa) -> None:
        with self.writer.inside(self.writer.op("scf.if", [predicate], regions=2).regions[0]):
            self.write(node, memory, offset, value)
            self.writer.op("scf.yield")


def _location(node: Node) -> Any:
    if node.location is None:
        return ir.Location.unknown()
    return ir.Location.file(node.location.file.encode(errors="replace").decode(), node.location.line, 0)
