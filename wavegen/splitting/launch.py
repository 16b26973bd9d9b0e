"""What one launch of a kernel compiles, once its splits are settled."""

from __future__ import annotations

from dataclasses import dataclass, replace

from wavegen.ir import Program
from wavegen.ir.program import PART, Workspace
from wavegen.ir.source import Schedule, Signature, Traced


@dataclass(frozen=True)
class Launch:
    traced: Traced
    signature: Signature
    schedule: Schedule
    splits: int = 1
    launches: int = 0  # of the whole call, if its parts are in no cluster
    workspaces: tuple[Workspace, ...] = ()

    def described(self, program: Program) -> Program:
        if not self.launches:
            return program
        interface = replace(program.interface, parts=self.splits, launches=self.launches, workspaces=self.workspaces)
        return replace(program, interface=interface)

    def reported(self, schedule: Schedule) -> Schedule:
        """In the dims that the kernel's author knows."""
        return replace(
            schedule,
            grid=tuple(each for each in schedule.grid if each[0] != PART),
            loop=tuple(each for each in schedule.loop if each[0] != self.traced.spread),
            bound=tuple(dim for dim in schedule.bound if dim != self.traced.spread),
            splits=self.splits,
            workspace=self.launches > 0,
        )
