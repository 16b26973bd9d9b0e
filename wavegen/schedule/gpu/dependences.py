"""What ties a node to an asynchronous MMA, or to another node, apart from the values that it takes."""

from __future__ import annotations

from wavegen.ir import Node, Value
from wavegen.ir.opcodes import COMBINING, PURE
from wavegen.job import Job
from wavegen.layout.mma_plan import PLAN
from wavegen.simplify.access import ACCESS

_WITHOUT_EFFECT = {
    *PURE,
    *COMBINING,
    "permute",
    "hand_round",
    "read",
    "load",
    "load_at",
    "pin",
    "vote",
    "if",
    "wait",
    "release",
}
_ON_TENSORS = {*_WITHOUT_EFFECT, "write", "staged_write", "send"}
_BESIDE_MMAS = {*_ON_TENSORS, "proxy_fence", "take_turn", "pass_turn"}


def is_asynchronous(node: Node) -> bool:
    return node.op == "mma_chain" and node[PLAN].atom.asynchronous


def left_registers(mma: Node) -> list[Value]:
    """The left operand, if it is in registers. The MMA reads those for as long as it runs."""
    return mma.inputs[:1] if mma.inputs[0].dims else []


def continued_by(mma: Node, users: dict[Value, list[Node]]) -> Node | None:
    """The MMA that goes on summing in this one's registers. The hardware keeps the two in order, with no wait."""
    user, *others = users[mma.result]
    if others or not is_asynchronous(user) or user.inputs[2:3] != [mma.result]:
        return None
    first, second = mma[PLAN], user[PLAN]
    return user if (first.atom, first.result) == (second.atom, second.result) and not first.metadata else None


def may_overlap(node: Node, *, guarded: bool) -> bool:
    """Whether a node may run beside MMAs whose results it does not take.

    Unless rings guard all their operands, a store must wait: its buffer may be one of those, or share their memory.
    """
    return all(inner.op in _BESIDE_MMAS or (guarded and inner.op == "store") for inner in node.walk())


def keeps_waves_apart(node: Node) -> bool:
    """Whether a node has no loop in it, and shares nothing between waves but through rings and `send`."""
    return all(inner.op in _ON_TENSORS for inner in node.walk())


def keeps_its_order(node: Node, job: Job) -> bool:
    """Whether it touches a tensor that the kernel writes."""
    return any(ACCESS in inner and inner[ACCESS].tensor in job.written for inner in node.walk())
