"""A saved kernel's finished code, as a part of a module that IREE is yet to compile or as a module of its own."""

from __future__ import annotations

from typing import Any

import numpy
from iree.compiler import ir
from iree.compiler.dialects import builtin, llvm

from wavegen.codegen.emitter import symbol_of
from wavegen.codegen.executable import executable
from wavegen.codegen.host import executable_target
from wavegen.codegen.host_ops import inside, type_named
from wavegen.codegen.toolchain import compile_program, converted, iree_compile, mlir_context
from wavegen.ir import Program
from wavegen.targets import Target

from .contract import Contract
from .tensor_host import add_dispatcher, add_main


def compile_standalone(program: Program, target: Target, contract: Contract) -> bytes:
    """A module whose `main` needs nothing but IREE's runtime."""
    kind = "cuda" if target.backend == "cuda" else "local"
    device = f'#hal.device.target<"{kind}", [{executable_target(target, portable=True)}]> : !hal.device'
    with mlir_context(target, "flow", "tensor"):
        module = ir.Module.create()
        module.operation.attributes["hal.device.targets"] = ir.ArrayAttr.get([ir.Attribute.parse(device)])
        with ir.InsertionPoint(module.body):
            add_main(add_kernel(program, target, contract, in_place=True), contract)
        module.operation.verify()
        return iree_compile(str(module), [], target)[0]


def add_kernel(program: Program, target: Target, contract: Contract, in_place: bool) -> str:
    """Adds the kernel's executable and a function on tensors that dispatches it, and gives that one's name.

    The code is an object, which no later pass of IREE can change. On the CPU, one would narrow each f64.
    """
    name, interface = symbol_of(program.graph), program.interface
    if target.backend == "cuda":
        code = _object(f"{name}.ptx", compile_program(program, target, "saved").asm.encode())
    else:
        code = _object(f"{name}.bc", _bitcode(name, program, target))
    with executable(name, interface, target, "saved", [code]):
        if target.backend == "cpu":
            with ir.InsertionPoint(builtin.ModuleOp().body):
                _add_forwarder(name)
                _cpu_function(_body_of(name)).attributes["hal.import.bitcode"] = ir.BoolAttr.get(True)
    add_dispatcher(name, contract, interface, target, in_place)
    return name


def _object(path: str, content: bytes) -> Any:
    type = ir.VectorType.get([len(content)], type_named("i8"))
    data = ir.DenseElementsAttr.get(numpy.frombuffer(content, numpy.int8), type=type)
    return ir.Attribute.parse(f"#hal.executable.object<{{path = {ir.StringAttr.get(path)}, data = {data}}}>")


def _bitcode(name: str, program: Program, target: Target) -> bytes:
    with converted(program, target, "saved", locations=False) as emitter:
        kernel = ir.SymbolTable(emitter.kernel_module.operation)[name]
        ir.SymbolTable.set_symbol_name(kernel, _body_of(name))
        with ir.InsertionPoint(kernel):
            _add_forwarder(name)
        source = emitter.module.operation.get_asm(assume_verified=True)
    flags = ["--compile-from=executable-targets", "--compile-to=hal"]
    return iree_compile(source, flags, target, dumped=".codegen.bc")[1]


def _body_of(name: str) -> str:
    """IREE gives a CPU's entry point internal linkage, so only another function can be linked against."""
    return f"{name}_body"


def _cpu_function(name: str) -> Any:
    """It takes the environment, the dispatch and the workgroup, and gives a status."""
    return llvm.LLVMFuncOp(name, ir.TypeAttr.get(type_named("!llvm.func<i32 (ptr, ptr, ptr)>")))


def _add_forwarder(name: str) -> None:
    with inside(_cpu_function(name).body, [llvm.PointerType.get()] * 3) as arguments:
        llvm.return_(arg=llvm.call(type_named("i32"), arguments, [], [], callee=_body_of(name)))
