"""How faults are raised and worded."""

from __future__ import annotations

from wavegen.ir import Error, Node
from wavegen.targets.instructions import RECORD


class SimulationError(Error):
    """A program did something that is undefined, or that hangs, on the hardware."""


class Fault(Exception):
    """What is wrong with the running node, as a verb phrase. The interpreter adds who ran it, and where."""


def name_of(node: Node) -> str:
    return type(node[RECORD]).__name__ if node.op == "instruction" else node.op


def mention(node: Node) -> str:
    """Names a node other than the one at fault."""
    return name_of(node) + (f" ({node.location.file}:{node.location.line})" if node.location else "")
