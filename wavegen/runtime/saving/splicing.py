"""Puts each kernel into the module that turbine imported, in place of its placeholders.

Turbine's own way, `CustomOp`, calls MLIR bindings that IREE has since dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor, util
from iree.turbine.dynamo.type_conversion import NativeTypeConverter

from wavegen.codegen.host_ops import call, function
from wavegen.codegen.writer import MlirType, Ssa
from wavegen.ir import Program
from wavegen.targets import Target

from .contract import Contract
from .saved_module import add_kernel
from .tensor_copies import after, copy, dynamic_tensor
from .tensor_host import input_type

# For the builtin type of each scalar of torch's, its casts to a float and to a kernel's bool.
_CASTS = {"f64": (arith.truncf, None), "i64": (arith.sitofp, arith.trunci), "i1": (arith.uitofp, arith.extui)}


def splice(module: Any, namespace: str, calls: Sequence[tuple[Program, Contract]], target: Target) -> None:
    """A placeholder is an op of that torch namespace. It takes its place in `calls`, and then its contract's inputs.

    One with a negative place copies its tensor.
    """
    body, functions = module.regions[0].blocks[0], dict[int, str]()
    for placeholder in _ops(module, "torch.operator"):
        if not placeholder.attributes["name"].value.startswith(f"torch.{namespace}."):
            continue
        place, *operands = placeholder.operands
        number = place.owner.attributes["value"].value
        with placeholder.location, ir.InsertionPoint(placeholder):
            if number < 0:
                results = [_applied(body, copy, *operands)]
            else:
                program, contract = calls[number]
                if number not in functions:
                    renamed = Program(replace(program.graph, name=f"{number}_{program.graph.name}"), program.interface)
                    with ir.InsertionPoint(body):
                        functions[number] = add_kernel(renamed, target, contract, in_place=False)
                types = [*map(input_type, contract.inputs)], [*map(input_type, contract.results)]
                results = _called(functions[number], operands, *types, like=placeholder.results)
        for old, new in zip(placeholder.results, results, strict=True):
            old.replace_all_uses_with(new)
        placeholder.erase()
    for overwrite in _ops(module, "torch.overwrite.tensor.contents"):
        with overwrite.location:
            _keep_old_value(body, overwrite)
    # IREE would take a buffer for the constant or the other buffer that is stored in it, even before that happens.
    for store in _ops(module, "util.global.store"):
        conversion = store.operands[0].owner
        with store.location, ir.InsertionPoint(conversion):
            conversion.operands[0] = _applied(body, copy, conversion.operands[0])


def _ops(module: Any, name: str) -> list[Any]:
    found = []

    def note(op: Any) -> Any:
        if op.name == name:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.walk(note)
    return found


def _keep_old_value(body: Any, overwrite: Any) -> None:
    """IREE overwrites a model's argument with no regard for what has yet to read it, or to return it.

    So all of those get a copy, and the new value waits for that.
    """
    (read,) = [use.owner for use in overwrite.operands[1].uses if use.owner.name == "torch.copy.to_vtensor"]
    with ir.InsertionPoint(read):
        kept = _applied(body, copy, read.clone().result)
    read.result.replace_all_uses_with(kept)
    read.erase()
    with ir.InsertionPoint(overwrite):
        overwrite.operands[0] = _applied(body, after, overwrite.operands[0], kept)


def _applied(body: Any, build: Callable[..., Ssa], *tensors: Ssa) -> Ssa:
    """Adds a function on tensors of one type to the module's body, and calls it on torch's."""
    name, own = f"wavegen_helper_{len(body.operations)}", _builtin_type(tensors[0])
    type = dynamic_tensor(own.rank, own.element_type)
    inputs = [type] * len(tensors)
    with ir.InsertionPoint(body), function(name, "private", inputs, [type]) as arguments:
        util.return_([build(*arguments)])
    return _called(name, tensors, inputs, [type], like=tensors[:1])[0]


def _called(
    name: str, operands: Sequence[Ssa], inputs: list[MlirType], results: list[MlirType], like: Sequence[Ssa]
) -> list[Ssa]:
    """Calls a function on builtin types with torch's values. The results get the types of `like`."""
    builtins = [_from_torch(operand, type) for operand, type in zip(operands, inputs, strict=True)]
    return [
        _converted("from_builtin_tensor", tensor.cast(_builtin_type(model), result), model.type)
        for result, model in zip(call(name, builtins, results), like, strict=True)
    ]


def _from_torch(value: Ssa, type: MlirType) -> Ssa:
    own = _builtin_type(value)
    if isinstance(own, ir.RankedTensorType):
        return tensor.cast(type, _converted("to_builtin_tensor", value, own))
    number, (to_float, to_integer) = _converted(f"to_{own}", value, own), _CASTS[str(own)]
    return number if own == type else (to_float if isinstance(type, ir.FloatType) else to_integer)(type, number)


def _converted(op: str, value: Ssa, type: MlirType) -> Ssa:
    return ir.Operation.create(f"torch_c.{op}", [type], [value]).result


def _builtin_type(value: Ssa) -> MlirType:
    """`!torch.vtensor<[4,?],si32>` is `tensor<4x?xi32>`. Turbine drops signs through bindings that are gone."""

    def signless(type: MlirType) -> MlirType:
        return ir.IntegerType.get_signless(type.width) if isinstance(type, ir.IntegerType) else type

    type = NativeTypeConverter(value.context).torch_type_to_native(value.type, signless=False)
    if isinstance(type, ir.RankedTensorType):
        return ir.RankedTensorType.get(type.shape, signless(type.element_type))
    return signless(type)
