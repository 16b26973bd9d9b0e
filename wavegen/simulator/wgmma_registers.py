"""Follows the registers that wgmma reads and writes, so that only the nodes near them pay for checks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from wavegen.ir import Graph, Node, Value

from .errors import Fault, mention, name_of
from .state import Wave
from .wgmma_ops import Pending, register_operands

Step = Callable[[Wave], None]

_TIES = ("Pin", "WgmmaFence", "WgmmaWait")
_RENAMES = ("extract", "build")


def _moves(node: Node) -> Iterator[tuple[Value, Value]]:
    """Each (source, destination) that a node hands on untouched."""
    if name_of(node) in _TIES:
        yield from zip(node.inputs, node.results)
    for block in node.blocks:
        yield from zip(block.results, node.results)
    if node.op == "for":
        (body,) = node.blocks
        yield from zip(node.inputs[3:], node.results)
        yield from zip(node.inputs[3:], body.arguments[1:])
        yield from zip(body.results, body.arguments[1:])


def _reachable(roots: Iterable[Value], edges: dict[Value, list[Value]]) -> set[Value]:
    reached, frontier = set(), list(roots)
    while frontier:
        if (value := frontier.pop()) not in reached:
            reached.add(value)
            frontier += edges[value]
    return reached


class WgmmaRegisters:
    def __init__(self, graph: Graph) -> None:
        wgmmas = [node for node in graph.walk() if name_of(node) == "Wgmma"]
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        destinations: dict[Value, list[Value]] = defaultdict(list)
        for node in graph.walk() if wgmmas else ():
            for source, destination in _moves(node):
                self.sources[destination].append(source)
                destinations[source].append(destination)
            if node.op in _RENAMES:
                self.sources[node.result] += node.inputs
        self.maybe_pending = _reachable((node.result for node in wgmmas), destinations)
        self.operands = _reachable((value for node in wgmmas for value in register_operands(node)), self.sources)

    def before(self, node: Node) -> Iterator[Step]:
        """Steps that refuse an input that is still pending."""
        if not node.blocks and name_of(node) not in (*_TIES, "Wgmma"):
            yield from (_refuse_pending(value) for value in node.inputs if value in self.maybe_pending)

    def after(self, node: Node) -> Iterator[Step]:
        """Steps that note when a Wgmma's operand was computed."""
        if not node.blocks and name_of(node) != "Wgmma":
            yield from (_note_fences(value, self.sources[value]) for value in node.results if value in self.operands)


def _refuse_pending(value: Value) -> Step:
    def step(wave: Wave) -> None:
        if isinstance(held := wave.registers[value], Pending):
            reason = (
                "a later Wgmma has overwritten" if held.overwritten else "has not passed through a wait that retires it"
            )
            raise Fault(f"uses the pending result of {mention(held.event.node)}, which {reason}")

    return step


def _note_fences(value: Value, sources: list[Value]) -> Step:
    def step(wave: Wave) -> None:
        fences = wave.fences_before
        fences[value] = max([fences.get(source, 0) for source in sources]) if sources else wave.wgmma_fences

    return step
