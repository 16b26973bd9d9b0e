"""A kernel, specialised for one signature and one target."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from wavegen.codegen import Binary, LauncherName, build, emit_mlir
from wavegen.forking import delaying_forks, new_lock
from wavegen.ir import Graph, Interface, print_graph
from wavegen.ir.source import Schedule, Signature, Traced
from wavegen.runtime.launching.launcher import Launcher
from wavegen.runtime.launching.loading import load
from wavegen.targets import Target

from .cache import cached
from .dump import dump

if TYPE_CHECKING:
    from wavegen.pipeline import Stages


class Variant:
    """Each step from the traced graph to a loaded binary is taken when first needed, and once."""

    def __init__(
        self, traced: Traced, signature: Signature, schedule: Schedule, target: Target, launcher: LauncherName
    ) -> None:
        self.traced, self.target, self.launcher_name = traced, target, launcher
        self.signature, self.schedule = signature, schedule
        self._lock = new_lock(reentrant=True)
        self._stages: Stages | None = None
        self._built: tuple[Interface, Binary] | None = None
        self._asm = ""
        self._launchers: dict[torch.device, Launcher] = {}
        self._dumped_to = ""
        self._later: list[Variant] = []

    @delaying_forks()
    def stages(self) -> Stages:
        from wavegen.pipeline import lower  # a process that finds all its kernels on disk never loads the passes

        with self._lock:
            self._dump_if_asked()
            if self._stages is None:
                self._stages = lower(self.traced, self.signature, self.schedule, self.target)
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

    def later_launches(self, interface: Interface) -> list[Variant]:
        """Those that merge the parts of this one, whose interface is given."""
        with self._lock:
            schedule = replace(self.schedule, splits=interface.parts, workspace=True)
            self._later = self._later or [
                Variant(self.traced, replace(self.signature, launch=number), schedule, self.target, self.launcher_name)
                for number in (() if self.signature.launch else range(1, interface.launches))
            ]
            return self._later

    def disk_key(self) -> list[str]:
        """A set's order changes from one process to the next."""
        facts = [
            sorted(fact) if isinstance(fact, frozenset) else fact
            for name, fact in vars(self.traced).items()
            if name != "graph"
        ]
        parts = (facts, self.signature, self.schedule, self.target, self.launcher_name)
        return [print_graph(self.traced.graph), *map(repr, parts)]

    def _dump_if_asked(self) -> None:
        if (folder := os.environ.get("WAVEGEN_DUMP")) and folder != self._dumped_to:
            self._dumped_to = folder
            dump(folder, self.traced.graph.name, self.target.name, self.disk_key(), self._texts())

    def _texts(self) -> Iterator[tuple[str, str]]:
        """Each as soon as it exists, in case a later stage hangs or brings the process down."""
        from wavegen.pipeline import lower

        yield "graph", print_graph(self.traced.graph)
        graphs: dict[str, Graph] = {}
        try:
            with suppress(Exception):  # `stages` raises it again
                lower(self.traced, self.signature, self.schedule, self.target, graphs)
            yield from ((stage, print_graph(graph)) for stage, graph in graphs.items())
            yield "mlir", emit_mlir(self.stages().program, self.target, self.launcher_name)
            yield "asm", self.asm()
        except Exception:  # whoever needs that stage meets the error again
            yield "error", traceback.format_exc()

    def _build(self) -> tuple[Interface, Binary]:
        program = self.stages().program
        return program.interface, build(program, self.target, self.launcher_name, with_asm=self.target.backend != "cpu")
