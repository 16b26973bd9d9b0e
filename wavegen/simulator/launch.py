"""Runs a program: one cluster after another, with the waves of each taking turns."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from wavegen.ir import Error, Interface, Program, Value
from wavegen.targets import Target

from .errors import SimulationError, mention
from .interpreter import Interpreter, Routine
from .registers import Register, number
from .shared import cell_bytes
from .state import Cluster, Launch, Wait, Wave
from .tensors import TensorMemory


def run(
    program: Program, target: Target, tensors: Sequence[torch.Tensor], scalars: Sequence[int | float], workgroups: int
) -> Counter[str]:
    """Run in place on CPU tensors. Gives how often each op and record ran: once a wave, or a Wgmma once a warpgroup."""
    graph, interface = program.graph, program.interface
    if (len(tensors), len(scalars)) != (len(interface.tensors), len(graph.body.arguments)):
        raise Error(
            f"{graph.name} takes {len(interface.tensors)} tensors and {len(graph.body.arguments)} scalars,"
            f" but got {len(tensors)} and {len(scalars)}"
        )
    _check_launch(interface, target, workgroups)
    memories = [TensorMemory(slot, tensor) for slot, tensor in zip(interface.tensors, tensors)]
    launch = Launch(interface, target, memories, workgroups, cell_bytes(graph))
    # Lanes at invalid positions compute on garbage as a matter of course.
    with np.errstate(all="ignore"):
        interpreter = Interpreter(graph, target)
        arguments = {value: number(scalar, value.dtype) for value, scalar in zip(graph.body.arguments, scalars)}
        for first in range(0, workgroups, interface.cluster):
            cluster = Cluster(launch, first)
            try:
                _run_cluster(cluster, interpreter.body, arguments)
            finally:
                for workgroup in cluster.workgroups:
                    workgroup.printer.flush()
                    # The waves refer back to it; this frees their memory without waiting for the collector.
                    workgroup.waves.clear()
                cluster.workgroups.clear()
    return interpreter.counts()


def _check_launch(interface: Interface, target: Target, workgroups: int) -> None:
    if interface.threads % target.lanes or not 0 < interface.threads <= target.max_waves * target.lanes:
        raise SimulationError(
            f"{target.name} runs 1 to {target.max_waves} waves of {target.lanes} lanes, not {interface.threads} threads"
        )
    if interface.shared_bytes > target.shared_bytes:
        raise SimulationError(
            f"{target.name} has {target.shared_bytes} bytes of shared memory, not {interface.shared_bytes}"
        )
    if workgroups % interface.cluster or interface.cluster > target.max_cluster:
        raise SimulationError(f"{target.name} cannot run {workgroups} workgroups in clusters of {interface.cluster}")


def _run_cluster(cluster: Cluster, body: Routine, arguments: dict[Value, Register]) -> None:
    threads = {wave: body.run(wave) for workgroup in cluster.workgroups for wave in workgroup.waves}
    for wave in threads:
        wave.registers.update(arguments)
    waits: dict[Wave, Wait] = {}
    while threads:
        ready = [wave for wave in threads if wave not in waits or waits[wave].is_over()]
        if not ready:
            raise _deadlock(cluster, waits)
        for wave in ready:
            waits.pop(wave, None)
            if wait := next(threads[wave], None):
                waits[wave] = wait
            else:
                del threads[wave]
                wave.exit()


def _deadlock(cluster: Cluster, waits: dict[Wave, Wait]) -> SimulationError:
    lines = ["deadlock: no wave can go on"]
    for workgroup in cluster.workgroups:
        places = defaultdict(list)
        for wave in workgroup.waves:
            wait = waits.get(wave)
            places[f"in {mention(wait.node)}, waiting for {wait.describe()}" if wait else "exited"].append(
                str(wave.index)
            )
        for place, waves in places.items():
            lines.append(f"  workgroup {workgroup.index}, wave{'s' * (len(waves) > 1)} {', '.join(waves)}: {place}")
    locations = (wait.node.location for wait in waits.values() if wait.node.location)
    return SimulationError("\n".join(lines), next(locations, None))
