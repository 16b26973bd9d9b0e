"""Puts each kernel into the module that turbine imported, in place of its placeholders.

Turbine's own way, `CustomOp`, calls MLIR bindings that IREE has since dropped.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from wavegen.ir import Program
from wavegen.targets import Target

from .contract import Contract
from .tensor_host import input_type
from .toolchain import embeddable_text
from .writer import Ssa, Writer


def splice(module: Any, namespace: str, calls: Sequence[tuple[Program, Contract]], target: Target) -> None:
    """A placeholder is an op of that torch namespace. It takes its place in `calls`, and then its contract's inputs."""
    placeholders = []

    def note(op: Any) -> Any:
        if op.name == "torch.operator" and op.attributes["name"].value.startswith(f"torch.{namespace}."):
            placeholders.append(op)
        return ir.WalkResult.ADVANCE

    module.walk(note)
    functions: dict[int, str] = {}
    for placeholder in placeholders:
        number = placeholder.operands[0].owner.attributes["value"].value
        program, contract = calls[number]
        if number not in functions:
            renamed = Program(replace(program.graph, name=f"{number}_{program.graph.name}"), program.interface)
            functions[number], text = embeddable_text(renamed, target, contract, in_place=False)
            parsed = ir.Module.parse(text, module.context)  # its ops do not keep it alive
            for op in list(parsed.body):
                module.regions[0].blocks[0].append(op)
        with module.context, placeholder.location:
            _replace(placeholder, functions[number], contract)


def _replace(placeholder: Any, function: str, contract: Contract) -> None:
    writer = Writer(placeholder)
    operands = [
        _from_torch(writer, operand, input_type(each))
        for operand, each in zip(list(placeholder.operands)[1:], contract.inputs, strict=True)
    ]
    call = writer.op("util.call", operands, [*map(input_type, contract.results)], callee=f"@{function}")
    for old, new in zip(placeholder.results, call.results, strict=True):
        shaped = writer.value("tensor.cast", [new], _builtin_type(old))
        old.replace_all_uses_with(writer.value("torch_c.from_builtin_tensor", [shaped], old.type))
    placeholder.erase()


def _from_torch(writer: Writer, value: Ssa, type: str) -> Ssa:
    if type == "f32":
        return writer.value("arith.truncf", [writer.value("torch_c.to_f64", [value], "f64")], type)
    if type in ("i32", "i64"):
        number = writer.value("torch_c.to_i64", [value], "i64")
        return number if type == "i64" else writer.value("arith.trunci", [number], type)
    return writer.value("tensor.cast", [writer.value("torch_c.to_builtin_tensor", [value], _builtin_type(value))], type)


def _builtin_type(tensor: Ssa) -> str:
    """`!torch.vtensor<[4,?],si32>` is `tensor<4x?xi32>`."""
    ((shape, element),) = re.findall(r"<\[(.*)\],[su]?(\w+)>", str(tensor.type))
    return f"tensor<{'x'.join([*filter(None, shape.split(',')), element])}>"
