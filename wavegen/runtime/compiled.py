"""A kernel, specialised for one signature and one target."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch

from wavegen.codegen import Binary, LauncherName, build, emit_mlir
from wavegen.forking import delaying_forks, new_lock
from wavegen.ir import Interface, print_graph
from wavegen.ir.source import Schedule, Signature, Traced
from wavegen.targets import Target

from .arguments import Arguments
from .cache import cached
from .dump import dump
from .launch import Launcher, load

if TYPE_CHECKING:
    from wavegen.pipeline import Stages


class Variant:
    """Each step from the traced graph to a loaded binary is taken when first needed, and once."""

    def __init__(
        self, traced: Traced, signature: Signature, schedule: Schedule, target: Target, launcher: LauncherName
    ) -> None:
        self.traced, self.target, self.launcher_name = traced, target, launcher
        self._signature, self.schedule = signature, schedule
        self._lock = new_lock(reentrant=True)
        self._stages: Stages | None = None
        self._built: tuple[Interface, Binary] | None = None
        self._asm = ""
        self._launchers: dict[torch.device, Launcher] = {}
        self._dumped_to = ""

    @delaying_forks()
    def stages(self) -> Stages:
        from wavegen.pipeline import lower  # a process that finds all its kernels on disk never loads the passes

        with self._lock:
            self._dump_if_asked()
            if self._stages is None:
                self._stages = lower(self.traced, self._signature, self.schedule, self.target)
            return self._stages

    @delaying_forks()
    def built(self) -> tuple[Interface, Binary]:
        with self._lock:
            self._dump_if_asked()
            if self._built is None:
                self._built = cached(self.disk_key(), self._build)
            return self._built

    @delaying_forks()
    def asm(self) -> str:
        """A CPU's takes a second run of LLVM's back end, so its binary comes without it."""
        with self._lock:
            if self.target.backend != "cpu":
                return self.built()[1].asm
            self._asm = self._asm or build(self.stages().program, self.target, self.launcher_name).asm
            return self._asm

    @delaying_forks()
    def launcher(self, device: torch.device) -> Launcher:
        with self._lock:
            if device not in self._launchers:
                interface, binary = self.built()
                self._launchers[device] = load(binary, interface, self.target, self.launcher_name, device)
            return self._launchers[device]

    def disk_key(self) -> list[str]:
        """A set's order changes from one process to the next."""
        facts = [
            sorted(fact) if isinstance(fact, frozenset) else fact
            for name, fact in vars(self.traced).items()
            if name != "graph"
        ]
        parts = (facts, self._signature, self.schedule, self.target, self.launcher_name)
        return [print_graph(self.traced.graph), *map(repr, parts)]

    def _dump_if_asked(self) -> None:
        if (folder := os.environ.get("WAVEGEN_DUMP")) and folder != self._dumped_to:
            self._dumped_to = folder
            dump(self, self._signature, folder)

    def _build(self) -> tuple[Interface, Binary]:
        program = self.stages().program
        return program.interface, build(program, self.target, self.launcher_name, with_asm=self.target.backend != "cpu")


class Compiled:
    """What `kernel.compile` gives: the text of each stage, made when it is asked for."""

    def __init__(self, variant: Variant, arguments: Arguments, defaults: dict[str, Any]) -> None:
        self._variant, self._stages, self._defaults = variant, variant.stages(), defaults
        self._parameters, self._sizes = arguments.parameters, arguments.sizes

    @delaying_forks()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.vmfb` that `wg.load` and IREE's own tools run, on dense tensors of these dtypes."""
        from .saving import Example, save  # which loads IREE's compiler

        variant = self._variant
        same_as = {name: each.same_as for name, each in variant._signature.tensors if each.same_as}
        example = Example(self._parameters, self._sizes, same_as)
        save(path, variant.traced, variant.schedule, variant.target, example, self._defaults)

    @property
    def schedule(self) -> Schedule:
        """The schedule, with every choice that was left to the compiler filled in."""
        return self._stages.schedule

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
