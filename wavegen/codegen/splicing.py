"""Puts each kernel into the module that turbine imported, in place of its placeholders.

Turbine's own way, `CustomOp`, calls MLIR bindings that IREE has since dropped.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from wavegen.ir import Program
from wavegen.targets import Target

from .contract import Contract
from .function_text import FunctionText, flat_type, function_head
from .tensor_host import input_type
from .toolchain import embeddable_text
from .writer import Ssa, Writer

# Each scalar of torch's: its builtin type, and its casts to a float and to a kernel's bool.
_SCALARS = {
    "!torch.float": ("f64", "arith.truncf", ""),
    "!torch.int": ("i64", "arith.sitofp", "arith.trunci"),
    "!torch.bool": ("i1", "arith.uitofp", "arith.extui"),
}


def splice(module: Any, namespace: str, calls: Sequence[tuple[Program, Contract]], target: Target) -> None:
    """A placeholder is an op of that torch namespace. It takes its place in `calls`, and then its contract's inputs.

    One with a negative place copies its tensor.
    """
    functions: dict[int, str] = {}
    for placeholder in _ops(module, "torch.operator"):
        if not placeholder.attributes["name"].value.startswith(f"torch.{namespace}."):
            continue
        number = placeholder.operands[0].owner.attributes["value"].value
        if number >= 0 and number not in functions:
            program, contract = calls[number]
            renamed = Program(replace(program.graph, name=f"{number}_{program.graph.name}"), program.interface)
            functions[number], text = embeddable_text(renamed, target, contract, in_place=False)
            _append(module, text)
        with module.context, placeholder.location:
            if number >= 0:
                _call(placeholder, functions[number], calls[number][1])
            else:
                copy = _applied(module, placeholder, _copier_text, placeholder.operands[1])
                placeholder.result.replace_all_uses_with(copy)
        placeholder.erase()
    for overwrite in _ops(module, "torch.overwrite.tensor.contents"):
        with module.context, overwrite.location:
            _keep_old_value(module, overwrite)
    # IREE would take a buffer for the constant or the other buffer that is stored in it, even before that happens.
    for store in _ops(module, "util.global.store"):
        with module.context, store.location:
            conversion = store.operands[0].owner
            conversion.operands[0] = _applied(module, conversion, _copier_text, conversion.operands[0])


def _ops(module: Any, name: str) -> list[Any]:
    found = []

    def note(op: Any) -> Any:
        if op.name == name:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.walk(note)
    return found


def _append(module: Any, text: str) -> None:
    parsed = ir.Module.parse(text, module.context)  # its ops do not keep it alive
    for op in list(parsed.body):
        module.regions[0].blocks[0].append(op)


def _call(placeholder: Any, function: str, contract: Contract) -> None:
    writer = Writer(placeholder)
    operands = [
        _from_torch(writer, operand, input_type(each))
        for operand, each in zip(list(placeholder.operands)[1:], contract.inputs, strict=True)
    ]
    call = writer.op("util.call", operands, [*map(input_type, contract.results)], callee=f"@{function}")
    for old, new in zip(placeholder.results, call.results, strict=True):
        old.replace_all_uses_with(_to_torch(writer, new, old))


def _keep_old_value(module: Any, overwrite: Any) -> None:
    """IREE overwrites a model's argument with no regard for what has yet to read it, or to return it.

    So all of those get a copy, and the new value waits for that.
    """
    argument = overwrite.operands[1]
    (read,) = [use.owner for use in argument.uses if use.owner.name == "torch.copy.to_vtensor"]
    old = Writer(read).value(read.name, [argument], read.result.type)
    kept = _applied(module, read, _copier_text, old)
    read.result.replace_all_uses_with(kept)
    read.erase()
    overwrite.operands[0] = _applied(module, overwrite, _waiter_text, overwrite.operands[0], kept)


def _applied(module: Any, before: Any, text_of: Callable[[str, str], str], *tensors: Ssa) -> Ssa:
    """Adds a function on tensors of one type to the module, and calls it."""
    name, writer = f"wavegen_helper_{len(module.regions[0].blocks[0].operations)}", Writer(before)
    type = re.sub(r"\d+x", "?x", _builtin_type(tensors[0]))
    _append(module, text_of(name, type))
    result = writer.value("util.call", [_from_torch(writer, each, type) for each in tensors], callee=f"@{name}")
    return _to_torch(writer, result, tensors[0])


def _from_torch(writer: Writer, value: Ssa, type: str) -> Ssa:
    if type.startswith("tensor"):
        tensor = writer.value("torch_c.to_builtin_tensor", [value], _builtin_type(value))
        return writer.value("tensor.cast", [tensor], type)
    own, to_float, to_integer = _SCALARS[str(value.type)]
    number = writer.value(f"torch_c.to_{own}", [value], own)
    return number if own == type else writer.value(to_float if type == "f32" else to_integer, [number], type)


def _to_torch(writer: Writer, tensor: Ssa, like: Ssa) -> Ssa:
    shaped = writer.value("tensor.cast", [tensor], _builtin_type(like))
    return writer.value("torch_c.from_builtin_tensor", [shaped], like.type)


def _builtin_type(tensor: Ssa) -> str:
    """`!torch.vtensor<[4,?],si32>` is `tensor<4x?xi32>`."""
    ((shape, element),) = re.findall(r"<\[(.*)\],[su]?(.+)>", str(tensor.type))
    return f"tensor<{'x'.join([*filter(None, shape.split(',')), element])}>"


def _copier_text(name: str, type: str) -> str:
    """The private function `name`, which copies a tensor whose lengths are all dynamic."""
    function = FunctionText(name)
    return function.text(function_head(f"private @{name}", [type], [type]), [function.copy("%a0", type)], [type])


def _waiter_text(name: str, type: str) -> str:
    """The same for one that gives its first tensor once its second is made: it copies none of that one's elements."""
    function = FunctionText(name)
    (awaited, count), start = function.flattened("%a1", type), function.constant(0, "index")
    none = function.opaque(start)
    types = f"{flat_type(type, count)} -> {flat_type(type, none)}"
    nothing = function.value(f"flow.tensor.slice {awaited}[{start} for {none}] : {types}")
    result = function.overlaid((nothing, none), function.flattened("%a0", type), "%a0", type)
    return function.text(function_head(f"private @{name}", [type, type], [type]), [result], [type])
