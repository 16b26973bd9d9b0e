"""Happens-before, by vector clocks, and the races that follow from it.

Whatever touches memory on a schedule of its own is an agent: a wave, each of its queues of asynchronous work, and
the copies that signal one mbarrier. An access is stamped with its agent's time, and a wave's clock holds, for each
agent, the last time that is known to be over. Only waits and barriers advance a clock. So asynchronous work counts
as in flight for as long as it legally may be, and no verdict depends on how the waves were interleaved.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wavegen.ir import Node

from .errors import Fault, mention


@dataclass(eq=False)
class Agent:
    name: str
    remedy: str = ""  # what orders another access after this agent's
    fenced: Agent | None = None  # a wave's: its time as wgmma and TMA see it


Clock = dict[Agent, int]


def merge(clock: Clock, other: Clock) -> None:
    for agent, time in other.items():
        if time > clock.get(agent, 0):
            clock[agent] = time


class Event(NamedTuple):
    node: Node
    agent: Agent
    time: int

    def precedes(self, clock: Clock) -> bool:
        return self.time <= clock.get(self.agent, 0)

    def __str__(self) -> str:
        return f"the {mention(self.node)} of {self.agent.name}"


class Access(NamedTuple):
    event: Event
    wave: Agent  # that issues it
    clock: Clock


# A stamp packs a time, an index into `History.nodes` and a lane, so that one gather fetches all three.
_TIME_SHIFT, _NODE_SHIFT, _LANE_MASK = 40, 8, 0xFF
_SEVERAL_LANES = _LANE_MASK

Lanes = np.ndarray | int | None  # the lane behind each cell of an access; None for wgmma and TMA


@dataclass
class _Trace:
    """One agent's last read, or last write, of each cell."""

    stamps: np.ndarray
    latest: int = 0

    def after(self, cells: np.ndarray, time: int) -> np.ndarray:
        return self.stamps[cells] >= time + 1 << _TIME_SHIFT


class History:
    """The accesses to one memory, whose cells `describe` names."""

    def __init__(self, size: int, describe: Callable[[int], str]) -> None:
        self.size = size
        self.describe = describe
        self.reads: dict[Agent, _Trace] = {}
        self.writes: dict[Agent, _Trace] = {}
        self.adds: dict[Agent, _Trace] = {}
        self.nodes: list[Node] = []

    def read(self, cells: np.ndarray, lanes: Lanes, access: Access) -> None:
        self._check(self.writes, cells, lanes, access, "reads")
        self._check(self.adds, cells, lanes, access, "reads")
        self.record(self.reads, cells, lanes, access)

    def write(self, cells: np.ndarray, lanes: Lanes, access: Access, changed: np.ndarray) -> None:
        self._check(self.reads, cells, lanes, access, "overwrites")
        self._check(self.adds, cells, lanes, access, "overwrites")
        # Copies of one value may all store it.
        self._check(self.writes, cells, lanes, access, "overwrites", changed)
        self.record(self.writes, cells, lanes, access)

    def add(self, cells: np.ndarray, lanes: Lanes, access: Access) -> None:
        """Atomic additions need no order among themselves."""
        self._check(self.reads, cells, lanes, access, "adds to")
        self._check(self.writes, cells, lanes, access, "adds to")
        self.record(self.adds, cells, lanes, access)

    def check_fenced(self, cells: np.ndarray, clock: Clock, writing: bool, remedy: str, adding: bool = False) -> None:
        """wgmma and TMA go by another proxy than loads and stores, and barriers order only what goes by one."""
        earlier = [(self.writes, "wrote"), *[(self.adds, "added to")] * (not adding), *[(self.reads, "read")] * writing]
        for traces, verb in earlier:
            for agent, trace in traces.items():
                if agent.fenced and trace.latest > (visible := clock.get(agent.fenced, 0)):
                    hidden = trace.after(cells, visible)
                    if hidden.any():
                        cell = int(cells[hidden][0])
                        raise Fault(
                            f"{'overwrites' if writing else 'reads'} {self.describe(cell)} with no ProxyFence since"
                            f" the {self._site(trace, cell)} of {agent.name} {verb} it; {remedy}"
                        )

    def record(self, traces: dict[Agent, _Trace], cells: np.ndarray, lanes: Lanes, access: Access) -> None:
        node, agent, time = access.event
        if agent not in traces:
            traces[agent] = _Trace(np.zeros(self.size, np.int64))
        trace, stamp = traces[agent], time << _TIME_SHIFT | len(self.nodes) << _NODE_SHIFT
        self.nodes.append(node)
        if isinstance(lanes, np.ndarray) and agent is access.wave:
            before, stamps = trace.stamps[cells], stamp | lanes
            trace.stamps[cells] = stamps
            several = trace.stamps[cells] != stamps
            if trace.latest > (synced := access.clock.get(agent, 0)):
                several |= (before >> _TIME_SHIFT > synced) & (before & _LANE_MASK != lanes)
            trace.stamps[cells[several]] = stamp | _SEVERAL_LANES
        else:
            trace.stamps[cells] = stamp | (lanes if isinstance(lanes, int) else _SEVERAL_LANES)
        trace.latest = time

    def _site(self, trace: _Trace, cell: int) -> str:
        return mention(self.nodes[int(trace.stamps[cell]) % (1 << _TIME_SHIFT) >> _NODE_SHIFT])

    def _check(
        self,
        traces: dict[Agent, _Trace],
        cells: np.ndarray,
        lanes: Lanes,
        access: Access,
        verb: str,
        where: np.ndarray | None = None,
    ) -> None:
        for agent, trace in traces.items():
            known = access.clock.get(agent, 0)
            if trace.latest <= known:
                continue
            racing = trace.after(cells, known)
            if not np.count_nonzero(racing):
                continue
            own = agent is access.wave
            if own and lanes is not None:
                racing &= trace.stamps[cells] & _LANE_MASK != lanes
            if where is not None:
                racing &= where
            if racing.any():
                cell = int(cells[racing][0])
                who, remedy = ("another lane", "a WaveSync or a barrier") if own else (agent.name, agent.remedy)
                raise Fault(
                    f"has a race: it {verb} {self.describe(cell)}, which the {self._site(trace, cell)} of {who}"
                    f" may still be {'reading' if traces is self.reads else 'writing'}; it takes {remedy} between them"
                )
