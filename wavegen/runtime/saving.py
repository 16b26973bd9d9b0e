"""Specialises a kernel anew for a module that runs with no Python: on dense tensors, and with no tensor maps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from iree.compiler.version import VERSION

from wavegen.codegen.binary import constant_count
from wavegen.codegen.contract import Contract
from wavegen.codegen.host import architecture
from wavegen.codegen.toolchain import compile_standalone
from wavegen.ir import Program, ScheduleError, i32
from wavegen.ir.source import Parameter, Schedule, Signature, TensorSignature
from wavegen.ops.context import refuse, user_location
from wavegen.pipeline import lower
from wavegen.targets import Target

from . import saved_file
from .arguments import _WIDE_INDEX_SIZE
from .compiled import Variant
from .saved_file import Manifest, PathLike
from .signature import _WIDE_SPAN, ALIGNMENT

_MOST_TENSORS, _MOST_CONSTANTS = 16, 63  # of a dispatch in IREE's runtime, which on the CPU needs one more constant
_NO_MAPS = "it needs tensor maps, which only the host's CUDA driver can encode"
_UNMET = {
    ("producer", True): _NO_MAPS,
    ("staged_writes", True): _NO_MAPS,
    ("cluster", 2): _NO_MAPS,
    ("persistent", True): "IREE does not tell how many multiprocessors a device has",
}


def save(path: PathLike, variant: Variant, parameters: Sequence[Parameter], sizes: Mapping[str, int]) -> None:
    file, target = saved_file.checked_path(path), variant.target
    program, contract = portable(variant, parameters, sizes)
    cpu = architecture() if target.backend == "cpu" else None
    manifest = Manifest(saved_file.minor_version(VERSION), target.name, cpu, program.interface.shared_bytes, contract)
    saved_file.write(file, compile_standalone(program, target, contract), manifest)


def portable(variant: Variant, parameters: Sequence[Parameter], sizes: Mapping[str, int]) -> tuple[Program, Contract]:
    """The same traced kernel through the same pipeline. `parameters` and `sizes` are those of the example's call."""
    traced, target = variant.traced, variant.target
    if target.backend == "rocm":
        raise refuse(f"a kernel for {target.name} cannot be saved, only one for the CPU or CUDA")
    compiled_in, tensors, multiples = dict(variant._signature.sizes), {}, dict[str, int]()
    for name, example in variant._signature.tensors:
        parameter = traced.tensors[name]
        assert parameter.dtype is not None
        dims, vector = parameter.dims, ALIGNMENT // parameter.dtype.bytes
        stepped = [axis for axis, dim in enumerate(dims) if compiled_in.get(dim) != 1]
        unit, elements = max(stepped or range(len(dims)), default=None), prod(sizes[dim] for dim in dims)
        even = False
        if unit is not None and target.backend != "cpu" and elements and sizes[dims[unit]] % vector == 0:
            even, multiples[dims[unit]] = True, max(vector, multiples.get(dims[unit], 1))
        tensors[name] = TensorSignature(unit, (), even, even, elements > _WIDE_SPAN, example.same_as)
    signature = Signature(tuple(tensors.items()), variant._signature.sizes)
    program = lower(traced, signature, _without_host(variant.schedule, target), target).program
    _check_dispatch(program)
    return program, Contract(
        traced.graph.name, tuple(parameters), traced.written,
        same_as={name: each.same_as for name, each in tensors.items() if each.same_as},
        sizes=compiled_in,
        multiples={dim: multiple for dim, multiple in multiples.items() if dim not in compiled_in},
        size_limit=_WIDE_INDEX_SIZE if traced.index_dtype == i32 else 2**63,
        element_limits={name: _WIDE_SPAN for name, each in tensors.items() if not each.wide},
    )  # fmt: skip


def _without_host(schedule: Schedule, target: Target) -> Schedule:
    for (option, value), reason in _UNMET.items():
        if getattr(schedule, option) == value and not target.serial:
            advice = f"save kernel.configure({option}=None)"
            raise ScheduleError(f"a saved kernel cannot meet {option}={value}: {reason}; {advice}", user_location())
    return replace(schedule, producer=False, staged_writes=False, persistent=False)


def _check_dispatch(program: Program) -> None:
    interface, name = program.interface, program.graph.name
    assert not interface.maps and not interface.persistent
    if not any(slot.written for slot in interface.tensors):
        raise refuse(f"{name} writes no tensor, so there is nothing to save")
    if len(interface.tensors) > _MOST_TENSORS:
        raise refuse(f"{name} uses {len(interface.tensors)} tensors, but IREE binds at most {_MOST_TENSORS}")
    if (count := constant_count(interface)) > _MOST_CONSTANTS:
        raise refuse(f"{name} needs {count} words of sizes, strides and scalars, but IREE passes {_MOST_CONSTANTS}")
