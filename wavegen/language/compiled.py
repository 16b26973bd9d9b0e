"""What `kernel.compile` gives."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any, NoReturn

from wavegen.codegen import emit_mlir
from wavegen.forking import delaying_forks
from wavegen.ir import Error, print_graph
from wavegen.ir.program import PART
from wavegen.ir.source import Schedule
from wavegen.runtime.calling.arguments import Arguments
from wavegen.runtime.calling.variant import Variant

from .unchanging import Unchanging


class Compilation(Unchanging):
    """It stands for this process's compilations, so it has no pickle."""

    def __reduce__(self) -> NoReturn:
        raise Error("what compile() gives cannot be pickled; pickle the kernel or the function, or keep the texts")


class Compiled(Compilation):
    """The text of each stage, made when it is asked for."""

    def __init__(self, variant: Variant, arguments: Arguments, defaults: dict[str, Any]) -> None:
        self._variant, self._stages, self._defaults = variant, variant.stages(), defaults
        self._arguments = arguments

    @delaying_forks()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.vmfb` that `wg.load` and IREE's own tools run, on dense tensors of these dtypes."""
        from wavegen.runtime.saving.specialising import Example, save  # which loads IREE's compiler

        variant = self._variant
        same_as = {name: each.same_as for name, each in variant.signature.tensors if each.same_as}
        example = Example(self._arguments.parameters, self._arguments.sizes, same_as)
        save(path, variant.traced, variant.schedule, variant.target, example, self._defaults)

    @property
    def schedule(self) -> Schedule:
        """The schedule, with every choice that was left to the compiler filled in."""
        schedule, parts = self._stages.schedule, self._arguments.sizes.get(PART)
        return replace(schedule, splits=parts) if parts and schedule.workspace else schedule

    @property
    def merges(self) -> list[Compiled]:
        """The launches that follow this one, where the parts of a split loop merge through a workspace."""
        later = self._variant.later_launches(self._stages.program.interface)
        return [Compiled(variant, self._arguments, self._defaults) for variant in later]

    @property
    def graph(self) -> str:
        """The kernel as traced."""
        return print_graph(self._variant.traced.graph)

    @property
    def scheduled(self) -> str:
        """Whole tiles, after simplification and scheduling."""
        return print_graph(self._stages.scheduled)

    @property
    def expanded(self) -> str:
        """One thread's fragments."""
        return print_graph(self._stages.expanded)

    @property
    def mlir(self) -> str:
        """The module that IREE compiles."""
        return emit_mlir(self._stages.program, self._variant.target, self._variant.launcher_name)

    @property
    def mlir_with_locations(self) -> str:
        """The same, with each op's line of Python."""
        return emit_mlir(self._stages.program, self._variant.target, self._variant.launcher_name, locations=True)

    @property
    def asm(self) -> str:
        """PTX, or the target's assembly."""
        return self._variant.asm()

    @property
    def remarks(self) -> str:
        """A line for each fast path that the kernel misses, with its line of Python and its cause."""
        return "".join(f"{remark}\n" for remark in self._stages.remarks)
