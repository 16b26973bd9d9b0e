"""Turns a graph into closures, once, for every wave to run."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from wavegen.ir import Block, Graph, Node, Value
from wavegen.targets import Target

from .arithmetic import Function, function_of
from .errors import Fault, SimulationError, name_of
from .handlers import Handler, handler_of
from .registers import STORAGE, uniform
from .state import WARPGROUP, Wait, Wave
from .wgmma_registers import WgmmaRegisters

Step = Callable[[Wave], Any]  # gives None, or an iterator of what it waits for


class Routine:
    """The steps of one block."""

    def __init__(self, block: Block, steps: list[tuple[Node, Step]]) -> None:
        self.block = block
        self.steps = steps
        self.executions = 0

    def run(self, wave: Wave) -> Iterator[Wait]:
        self.executions += 1
        for node, step in self.steps:
            try:
                if waits := step(wave):
                    yield from waits
            except Fault as fault:
                raise wave.error(node, fault) from None


class Interpreter:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        self.wgmma_registers = WgmmaRegisters(graph)
        self.routines: list[Routine] = []
        self.body = self._routine(graph.body)

    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for routine in self.routines:
            for node in routine.block.nodes:
                counts[name_of(node)] += routine.executions
        counts["Wgmma"] //= WARPGROUP
        return +counts

    def _routine(self, block: Block) -> Routine:
        steps, checks = [], self.wgmma_registers
        for node in block.nodes:
            try:
                steps += [(node, step) for step in (*checks.before(node), self._step(node), *checks.after(node))]
            except Fault as fault:
                raise SimulationError(f"{name_of(node)} {fault}", node.location) from None
        self.routines.append(Routine(block, steps))
        return self.routines[-1]

    def _step(self, node: Node) -> Step:
        if node.op == "for":
            return _loop(node, self._routine(node.blocks[0]))
        if node.op == "if":
            return _branch(node, *map(self._routine, node.blocks))
        exists = self.target.packed_arithmetic or node.op not in ("packed", "pick_bytes")
        if exists and (function := function_of(node, self.target.lanes)):
            return _apply(function, node.inputs, node.result)
        return _handle(handler_of(node, self.target), node)


def _apply(function: Function, inputs: list[Value], result: Value) -> Step:
    # Nearly all nodes come through here, and a list of arguments would double their cost.
    def unary(wave: Wave) -> None:
        registers = wave.registers
        registers[result] = function(registers[inputs[0]])

    def binary(wave: Wave) -> None:
        registers = wave.registers
        registers[result] = function(registers[inputs[0]], registers[inputs[1]])

    def general(wave: Wave) -> None:
        registers = wave.registers
        registers[result] = function(*[registers[value] for value in inputs])

    return {1: unary, 2: binary}.get(len(inputs), general)


def _handle(handler: Handler, node: Node) -> Step:
    def call(wave: Wave) -> Any:
        return handler(wave, node, *[wave.registers[value] for value in node.inputs])

    def call_and_keep(wave: Wave) -> None:
        results = call(wave)
        if node.results:
            wave.registers.update(zip(node.results, [results] if len(node.results) == 1 else results))

    return call if inspect.isgeneratorfunction(handler) else call_and_keep


def _move(wave: Wave, sources: Sequence[Value], destinations: Sequence[Value]) -> None:
    wave.registers.update(zip(destinations, [wave.registers[source] for source in sources]))
    wave.fences_before.update(zip(destinations, [wave.fences_before.get(source, 0) for source in sources]))


def _loop(node: Node, body: Routine) -> Step:
    index, *carried = body.block.arguments
    index_type = STORAGE[index.dtype]

    def run(wave: Wave) -> Iterator[Wait]:
        start, stop, step = (uniform(wave.registers[bound], "bounds") for bound in node.inputs[:3])
        if step <= 0:
            raise Fault(f"has a step of {step}; it must be positive")
        _move(wave, node.inputs[3:], carried)
        for position in range(start, stop, step):
            wave.registers[index] = index_type(position)
            yield from body.run(wave)
            _move(wave, body.block.results, carried)
        _move(wave, carried, node.results)

    return run


def _branch(node: Node, then: Routine, otherwise: Routine) -> Step:
    def run(wave: Wave) -> Iterator[Wait]:
        taken = then if uniform(wave.registers[node.inputs[0]], "condition") else otherwise
        yield from taken.run(wave)
        _move(wave, taken.block.results, node.results)

    return run
