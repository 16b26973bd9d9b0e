"""The state of hardware barriers and mbarriers."""

from __future__ import annotations

from .errors import Fault
from .ordering import Agent, Clock, Event, merge


class Barrier:
    """Goes through phases. Its agent's time is the number of phases that have ended."""

    def __init__(self, name: str, remedy: str = "") -> None:
        self.agent = Agent(name, remedy)
        self.released: list[Clock] = [{}]  # what a wave learns from seeing that so many phases have ended
        self.gathered: Clock = {}
        self.arrivals = 0  # that a phase takes
        self.arrived = 0

    @property
    def phase(self) -> int:
        return len(self.released) - 1

    def arrive(self, clock: Clock) -> None:
        self._join(clock)
        self.arrived += 1
        self._advance()

    def _join(self, clock: Clock) -> None:
        if clock.get(self.agent, 0) < self.phase:
            raise Fault(
                f"has a race: it counts toward phase {self.phase} of {self.agent.name}, but nothing orders it after"
                " the end of the phase before; a wait is missing, or a phase gets more than it expects"
            )
        merge(self.gathered, clock)

    def _advance(self) -> None:
        if self.arrived == self.arrivals:
            self.released.append({**self.gathered, self.agent: self.phase + 1})
            self.arrived = 0

    def __str__(self) -> str:
        return f"{self.agent.name}, whose phase {self.phase} has {self.arrived} of {self.arrivals} arrivals"


class Mbarrier(Barrier):
    """A phase also waits for bytes. The copies that bring them count as this barrier's accesses."""

    def __init__(self, name: str, arrivals: int, created: Event) -> None:
        super().__init__(name, "an MbarrierWait for the copy's phase")
        self.arrivals = arrivals
        self.created = created
        self.fenced: Event | None = None  # from when on copies see it
        self.expected_bytes = 0
        self.copied_bytes = 0
        self.last_copy: Event | None = None
        self.waits: list[tuple[int, Event]] = []  # each with the phase during which it passes

    def deliver(self, size: int, copy: Event, clock: Clock) -> None:
        if not (self.fenced and self.fenced.precedes(clock)):
            raise Fault(f"signals {self.agent.name} with no MbarrierInitFence since its initialisation")
        self._join(clock)
        self.copied_bytes += size
        self.last_copy = copy
        self._advance()

    def begin_wait(self, parity: int, wait: Event, clock: Clock) -> int:
        """The first phase in which the wait may pass, going by what its wave knows and not by who ran first."""
        known = clock.get(self.agent, 0)
        phase = known + (known % 2 == parity)
        if self.phase > phase:
            raise self._overtaken(wait)
        self.waits.append((phase, wait))
        return phase

    def _advance(self) -> None:
        if self.arrived > self.arrivals or (self.arrived == self.arrivals and self.copied_bytes > self.expected_bytes):
            raise Fault(f"brings more than is expected to {self}")
        if self.arrived < self.arrivals or self.copied_bytes < self.expected_bytes:
            return
        for phase, wait in self.waits:
            if phase == self.phase and not wait.precedes(self.gathered):
                raise self._overtaken(wait)
        super()._advance()
        self.waits = [(phase, wait) for phase, wait in self.waits if phase == self.phase]
        self.expected_bytes = self.copied_bytes = 0

    def _overtaken(self, wait: Event) -> Fault:
        return Fault(
            f"has a race: {self.agent.name} may end another phase before {wait} passes, which then misses its turn"
        )

    def __str__(self) -> str:
        return f"{super().__str__()} and {self.copied_bytes} of {self.expected_bytes} bytes"
