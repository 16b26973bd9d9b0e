"""Specialises a kernel anew for a module that runs with no Python: on dense tensors, and with no tensor maps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple

from iree.compiler.version import VERSION

from wavegen.codegen.binary import constant_count
from wavegen.codegen.host import architecture
from wavegen.forking import delaying_forks
from wavegen.ir import Program, ScheduleError, i32
from wavegen.ir.intervals import WIDE_INDEX_SIZE, index_dtype_for
from wavegen.ir.source import Parameter, Schedule, Signature, TensorSignature, Traced
from wavegen.ops.context import refuse, user_location
from wavegen.pipeline import lower
from wavegen.runtime.calling.signature import ALIGNMENT, WIDE_SPAN
from wavegen.schedule.choosing.chooser import Chooser
from wavegen.schedule.choosing.lengths import LONGEST
from wavegen.targets import Target

from . import saved_file
from .contract import Contract
from .saved_file import Manifest, PathLike
from .saved_module import compile_standalone

_MOST_TENSORS, _MOST_CONSTANTS = 16, 63  # of a dispatch in IREE's runtime, which on the CPU needs one more constant
_NO_MAPS = "it needs tensor maps, which only the host's CUDA driver can encode"
_UNMET = {
    ("producer", True): _NO_MAPS,
    ("staged_writes", True): _NO_MAPS,
    ("cluster", 2): _NO_MAPS,
    ("persistent", True): "IREE does not tell how many multiprocessors a device has",
    ("workspace", True): "its module makes one launch, and allocates nothing",
}


class Example(NamedTuple):
    """All that a saved kernel takes from a call."""

    parameters: tuple[Parameter, ...]
    sizes: Mapping[str, int]
    same_as: Mapping[str, str]
    typical: Mapping[str, int] = MappingProxyType({})  # the lengths to choose tiles for, if not the example's


def save(
    path: PathLike, traced: Traced, schedule: Schedule, target: Target, example: Example, defaults: dict[str, Any]
) -> None:
    file = saved_file.checked_path(path)
    example = example._replace(typical=dict.fromkeys((*traced.grid, *traced.loops), LONGEST))
    signature, contract = specialised(traced, schedule, target, example)
    program = lowered(traced, signature, schedule, target)
    cpu = architecture() if target.backend == "cpu" else None
    iree = saved_file.minor_version(VERSION)
    manifest = Manifest(iree, target.name, cpu, program.interface.shared_bytes, contract, defaults)
    saved_file.write(file, compile_standalone(program, target, contract), manifest)


def specialised(traced: Traced, schedule: Schedule, target: Target, example: Example) -> tuple[Signature, Contract]:
    sizes, tensors, multiples = example.sizes, {}, dict[str, int]()
    compiled_in = {dim: sizes[dim] for dim in traced.whole}
    for name, parameter in traced.tensors.items():
        assert parameter.dtype is not None
        dims, vector = parameter.dims, ALIGNMENT // parameter.dtype.bytes
        stepped = [axis for axis, dim in enumerate(dims) if compiled_in.get(dim) != 1]
        unit, elements = max(stepped or range(len(dims)), default=None), prod(sizes[dim] for dim in dims)
        even = False
        if unit is not None and target.backend != "cpu" and elements and sizes[dims[unit]] % vector == 0:
            even, multiples[dims[unit]] = True, max(vector, multiples.get(dims[unit], 1))
        tensors[name] = TensorSignature(
            unit, (), even, ALIGNMENT * even, elements > WIDE_SPAN, example.same_as.get(name)
        )
    signature = Signature(tuple(tensors.items()), tuple(compiled_in.items()), index_dtype_for(sizes))
    if schedule.open_dims:
        choice, _ = Chooser(traced, signature, _without_host(schedule), target).choose({**sizes, **example.typical})
        signature = replace(signature, choice=choice)
    return signature, Contract(
        traced.graph.name,
        example.parameters,
        traced.written,
        dict(example.same_as),
        compiled_in,
        multiples={dim: multiple for dim, multiple in multiples.items() if dim not in compiled_in},
        size_limit=WIDE_INDEX_SIZE if signature.index_dtype == i32 else 2**63,
        element_limits={name: WIDE_SPAN for name, each in tensors.items() if not each.wide},
    )


@delaying_forks()
def lowered(traced: Traced, signature: Signature, schedule: Schedule, target: Target) -> Program:
    """The same traced kernel through the same pipeline, less the schedules that need a host."""
    if target.backend == "rocm":
        raise refuse(f"a kernel for {target.name} cannot be saved, only one for the CPU or CUDA")
    for (option, value), reason in _UNMET.items():
        if getattr(schedule, option) == value and not target.serial:
            advice = f"save kernel.configure({option}=None)"
            raise ScheduleError(f"a saved kernel cannot meet {option}={value}: {reason}; {advice}", user_location())
    program = lower(traced, signature, _without_host(schedule), target).program
    _check_dispatch(program)
    return program


def _without_host(schedule: Schedule) -> Schedule:
    return replace(schedule, producer=False, staged_writes=False, persistent=False, workspace=False)


def _check_dispatch(program: Program) -> None:
    interface, name = program.interface, program.graph.name
    assert not interface.maps and not interface.persistent
    if not any(slot.written for slot in interface.tensors):
        raise refuse(f"{name} writes no tensor, so there is nothing to save")
    if len(interface.tensors) > _MOST_TENSORS:
        raise refuse(f"{name} uses {len(interface.tensors)} tensors, but IREE binds at most {_MOST_TENSORS}")
    if (count := constant_count(interface)) > _MOST_CONSTANTS:
        raise refuse(f"{name} needs {count} words of sizes, strides and scalars, but IREE passes {_MOST_CONSTANTS}")
