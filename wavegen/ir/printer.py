"""A graph as text, the same from run to run."""

from __future__ import annotations

from collections.abc import Sequence

from .errors import Location
from .graph import Block, Graph, Node, Value


def print_graph(graph: Graph) -> str:
    return "".join(f"{text}\n" for text, _ in located_lines(graph))


def located_lines(graph: Graph) -> list[tuple[str, Location | None]]:
    """Each line, with the line of Python that it comes from."""
    printer = _Printer()
    printer.lines.append((f"kernel {graph.name}({printer.declare(graph.body.arguments)}) {{", None))
    printer.lines += [(f"  // {key}: {_attribute(value)}", None) for key, value in graph.decisions.made().items()]
    printer.block(graph.body, "  ")
    return [*printer.lines, ("}", None)]


def _attribute(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key} = {_attribute(entry)}" for key, entry in value.items())
    if type(value) is tuple:
        return f"({', '.join(map(_attribute, value))})"
    return "_" if value is None else str(value)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[tuple[str, Location | None]] = []
        self.numbers: dict[Value, int] = {}

    def names(self, values: Sequence[Value]) -> str:
        return ", ".join(f"%{self.numbers.setdefault(value, len(self.numbers))}" for value in values)

    def declare(self, values: Sequence[Value]) -> str:
        return ", ".join(f"{self.names([value])}: {value.type}" for value in values)

    def block(self, block: Block, indent: str) -> None:
        for node in block.nodes:
            self.node(node, indent)
        if block.results:
            self.lines.append((f"{indent}yield {self.names(block.results)}", None))

    def node(self, node: Node, indent: str) -> None:
        words = [f"{self.names(node.results)} =" if node.results else "", node.op, self.names(node.inputs)]
        words += [f"{key}={_attribute(value)}" for key, value in node.attrs.items()]
        if node.results:
            words.append(": " + ", ".join(str(result.type) for result in node.results))
        head = " ".join(filter(None, words))
        for position, block in enumerate(node.blocks):
            if position == 0 or block.nodes or block.results:
                arguments = f" ({self.declare(block.arguments)})" if block.arguments else ""
                self.lines.append((f"{indent}{head}{arguments} {{", node.location))
                self.block(block, indent + "  ")
            head = "} else"
        self.lines.append((indent + ("}" if node.blocks else head), node.location))
