"""The running machine: waves, in workgroups, in a cluster."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wavegen.ir import Interface, Node, Value
from wavegen.targets import Target

from .barriers import Barrier, Mbarrier
from .errors import Fault, SimulationError, mention, name_of
from .ordering import Access, Agent, Clock, Event, merge
from .printing import Printer
from .registers import Register
from .shared import SharedMemory
from .tensors import TensorMemory

WARPGROUP = 4  # waves
MAX_THREAD_REGISTERS = 256


@dataclass(frozen=True)
class Launch:
    interface: Interface
    target: Target
    tensors: Sequence[TensorMemory]
    workgroups: int
    cell_bytes: int


class Wait(NamedTuple):
    """What a wave yields when it cannot go on."""

    node: Node
    is_over: Callable[[], bool]
    describe: Callable[[], str]


class Queue:
    """One wave's asynchronous work of one kind. Its agent's time counts committed groups."""

    def __init__(self, name: str, remedy: str, fenced: Agent | None = None) -> None:
        self.agent = Agent(name, remedy, fenced)
        self.committed = 0
        self.retired = 0
        self.in_flight: deque[tuple[Event, Any]] = deque()

    def issue(self, node: Node, payload: Any = None) -> Event:
        event = Event(node, self.agent, self.committed + 1)
        self.in_flight.append((event, payload))
        return event

    def retire(self, pending: int) -> list[tuple[Event, Any]]:
        """Finish all but the last `pending` committed groups."""
        self.retired = max(self.retired, self.committed - pending)
        finished = []
        while self.in_flight and self.in_flight[0][0].time <= self.retired:
            finished.append(self.in_flight.popleft())
        return finished


class Wave:
    def __init__(self, workgroup: Workgroup, index: int) -> None:
        self.workgroup = workgroup
        self.index = index
        self.name = name = f"wave {index} of workgroup {workgroup.index}"
        self.lanes = np.arange(workgroup.launch.target.lanes)
        self.registers: dict[Value, Register] = {}
        self.register_limit = workgroup.initial_registers

        # The wave's own entry in its clock is the last time that is over for all of its lanes.
        self.clock: Clock = {}
        self.time = 1
        self.fenced_time = 0
        self.fenced = Agent(name)
        self.agent = Agent(name, "a barrier (or a WaveSync, then an mbarrier)", self.fenced)
        self.signals = Agent(name)  # counts what the wave does as one: its uses of mbarriers and of other workgroups

        self.wgmmas = Queue(name, "that wave's WgmmaWait, and then a barrier or an mbarrier")
        self.copies = Queue(
            name, "that wave's CopyWait, and then a barrier (or a wait for its CopyArrive)", Agent(name)
        )
        self.copy_groups: list[int] = []  # the time at which each was committed; a CopyArrive takes a time too
        self.stores = Queue(name, "that wave's TmaStoreWait, and then a WaveSync or a barrier")
        self.stored = Agent(name, "the end of the kernel")  # no wait covers the tensor's side of a TmaStore

        self.wgmma_fences = 0
        self.fences_before: dict[Value, int] = {}  # how many had run when an operand of a Wgmma was computed
        self.metadata_readers: dict[Node, int] = {}  # the time of each sparse Wgmma's last run
        self.warpgroup_steps = 0

    def access(self, node: Node) -> Access:
        return Access(Event(node, self.agent, self.time), self.agent, self.clock)

    def signal(self, node: Node) -> Event:
        self.clock[self.signals] = time = self.clock.get(self.signals, 0) + 1
        return Event(node, self.signals, time)

    def elected_clock(self) -> Clock:
        """What the lane knows that issues the instructions marked *once*: it alone waits for TMA stores."""
        return {**self.clock, self.stores.agent: self.stores.retired}

    def sync(self) -> None:
        """Let every lane know what each has done."""
        merge(
            self.clock, {self.agent: self.time, self.fenced: self.fenced_time, self.stores.agent: self.stores.retired}
        )
        self.time += 1

    def proxy_fence(self) -> None:
        """Covers the writes already ordered before this wave, and each lane's own once the lanes have met."""
        merge(self.clock, {agent.fenced: time for agent, time in self.clock.items() if agent.fenced})
        self.fenced_time = self.time
        self.time += 1

    def join_warpgroup(self, node: Node, *operands: int) -> None:
        """Check that the four waves of a warpgroup run the same instructions on the same descriptors."""
        steps = self.workgroup.warpgroup_steps[self.index // WARPGROUP]
        if self.warpgroup_steps == len(steps):
            steps.append((node, operands))
        first, expected = steps[self.warpgroup_steps]
        if first is not node:
            raise Fault(f"is out of step: another wave of the warpgroup ran {mention(first)} here")
        if operands != expected:
            raise Fault("needs the same descriptors in all four waves of the warpgroup")
        self.warpgroup_steps += 1

    def error(self, node: Node, problem: object) -> SimulationError:
        return SimulationError(f"{name_of(node)} in {self.name} {problem}", node.location)

    def exit(self) -> None:
        for queue in (self.wgmmas, self.copies, self.stores):
            if queue.in_flight:
                event, _ = queue.in_flight[-1]
                problem = "committed" if event.time > queue.committed else "waited for"
                raise self.error(event.node, f"is not {problem} before the wave exits")
        self.workgroup.running -= 1
        if not self.workgroup.running:
            self.workgroup.exit()


class Workgroup:
    def __init__(self, launch: Launch, cluster: Cluster, index: int) -> None:
        interface, target = launch.interface, launch.target
        self.launch = launch
        self.cluster = cluster
        self.index = index
        self.shared = SharedMemory(interface.shared_bytes, launch.cell_bytes)
        self.histories = [tensor.new_history() for tensor in launch.tensors]
        self.barriers: dict[int, Barrier] = {}
        self.mbarriers: dict[int, Mbarrier] = {}
        self.visits: dict[Agent, Event] = {}  # the last by each wave of another workgroup
        self.printer = Printer(index)
        self.initial_registers = min(MAX_THREAD_REGISTERS, target.registers // interface.threads // 8 * 8)
        self.free_registers = 0
        self.warpgroup_steps: dict[int, list[tuple[Node, tuple[int, ...]]]] = defaultdict(list)
        self.waves = [Wave(self, index) for index in range(interface.threads // target.lanes)]
        self.running = len(self.waves)

    def mbarrier(self, offset: int, clock: Clock) -> Mbarrier:
        barrier = self.mbarriers.get(offset)
        if barrier is None or not barrier.created.precedes(clock):
            raise Fault(
                f"uses the mbarrier at {offset} of workgroup {self.index}, which is not initialised, or not with a"
                " barrier (across workgroups, a ClusterSync) since"
            )
        return barrier

    def exit(self) -> None:
        known: Clock = {}
        for wave in self.waves:
            merge(known, wave.clock)
        for group, steps in self.warpgroup_steps.items():
            waves = self.waves[group * WARPGROUP :][:WARPGROUP]
            common = min(wave.warpgroup_steps for wave in waves) if len(waves) == WARPGROUP else 0
            if common < len(steps):
                raise waves[0].error(steps[common][0], "must be run by all four waves of the warpgroup")
        for barrier in self.mbarriers.values():
            if (copy := barrier.last_copy) and not copy.precedes(known):
                raise SimulationError(f"{copy} is not waited for before the workgroup exits", copy.node.location)
        for visit in self.visits.values():
            if not visit.precedes(known):
                raise SimulationError(
                    f"{visit} touches workgroup {self.index}, which may have exited", visit.node.location
                )


class Cluster:
    def __init__(self, launch: Launch, first: int) -> None:
        self.barrier = Barrier("the cluster's barrier")
        self.workgroups = [Workgroup(launch, self, first + rank) for rank in range(launch.interface.cluster)]

    def visit(self, rank: int, wave: Wave, node: Node) -> Workgroup:
        """The workgroup of this rank, which must outlive the access that `wave` is about to make."""
        if not 0 <= rank < len(self.workgroups):
            raise Fault(f"names rank {rank} in a cluster of {len(self.workgroups)}")
        workgroup = self.workgroups[rank]
        if not workgroup.running:
            raise Fault(f"touches workgroup {workgroup.index}, which has exited")
        if workgroup is not wave.workgroup:
            workgroup.visits[wave.signals] = wave.signal(node)
        return workgroup
