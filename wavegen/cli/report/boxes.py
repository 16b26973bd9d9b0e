"""Condenses a graph to what is worth drawing: the flow of data, without addresses, constants and synchronisation.

After expansion, the fragments of one value share a box, and so do the links of its chains and short runs of
elementwise ops.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from wavegen.expansion.mma import VIEWS
from wavegen.ir import Block, Graph, Location, Node, Value
from wavegen.ir.analysis import carried_values, initial_values
from wavegen.ir.attributes import ATOMIC, DIM, KIND, NAME, OVER, TENSOR
from wavegen.layout.buffer import BUFFER
from wavegen.simplify.access import ACCESS
from wavegen.targets.atoms import ATOM

LONGEST_LABEL = 26

_KINDS = {
    "read": "tensor",
    "write": "tensor",
    "staged_write": "tensor",
    "fill": "tensor",
    "copy": "tensor",
    "load": "buffer",
    "load_at": "buffer",
    "store": "buffer",
    "mma": "matrix",
    **dict.fromkeys(("reduce", "argmax", "argmin", "topk", "cumsum", "scan"), "reduction"),
    "where": "control",
    "print": "control",
}
_FILL_BUFFERS = ("store", "fill", "copy")
_TRACED_ROOTS = ("index", "size", "argument")
_PASS_ON = ("pin", "mma_fence", "mma_wait")  # each result is the input at its place


@dataclass(eq=False)
class Box:
    kind: str
    title: str
    type: str
    location: Location | None
    sources: list[Box]
    needed: bool = False  # even if no other box takes it
    count: int = 0  # of the nodes that it stands for
    links: int = 1  # in its longest chain
    fed_back: list[Box] = field(default_factory=list)  # what a carried value is in the next step


@dataclass(eq=False)
class Frame:
    title: str
    location: Location | None
    items: list[Box | Frame] = field(default_factory=list)

    def boxes(self) -> Iterator[Box]:
        for item in self.items:
            yield from item.boxes() if isinstance(item, Frame) else [item]


def condense(graph: Graph) -> Frame:
    whole = Frame("", None)
    _Condenser(graph.level != "traced").block(graph.body, whole)
    kept, pending = set(), [box for box in whole.boxes() if box.needed]
    while pending:
        if (box := pending.pop()) not in kept:
            kept.add(box)
            pending += box.sources + box.fed_back
    _prune(whole, kept)
    if graph.level != "traced":
        _join_runs(whole, Counter(source for box in kept for source in box.sources + box.fed_back))
    return whole


def _prune(frame: Frame, kept: set[Box]) -> None:
    for inner in (item for item in frame.items if isinstance(item, Frame)):
        _prune(inner, kept)
    frame.items = [item for item in frame.items if (item.items if isinstance(item, Frame) else item in kept)]
    if frame.title and len(frame.items) == 1 and isinstance(only := frame.items[0], Frame):
        frame.title, frame.items = f"{frame.title} › {only.title}", only.items


def _join_runs(frame: Frame, users: Counter[Box]) -> None:
    """An elementwise op takes in the one before it, if that is from the same line and has no other user."""
    for item in list(frame.items):
        if isinstance(item, Frame):
            _join_runs(item, users)
            continue
        for before in item.sources if item.kind == "pointwise" else ():
            alike = (before.kind, before.location, before.count) == (item.kind, item.location, item.count)
            title = f"{before.title}, {item.title}"
            if alike and users[before] == 1 and before in frame.items and len(title) <= LONGEST_LABEL:
                item.title = title
                item.sources = [box for box in dict.fromkeys(before.sources + item.sources) if box is not before]
                frame.items.remove(before)
                break


class _Condenser:
    def __init__(self, expanded: bool) -> None:
        self.expanded = expanded
        self.makers: dict[Value, list[Box]] = {}
        self.links: dict[Value, int] = {}
        self.writers: dict[object, list[Box]] = {}  # of what each buffer holds now
        self.consumed: set[object] = set()

    def sources(self, values: Iterable[Value]) -> list[Box]:
        return list(dict.fromkeys(box for value in values for box in self.makers.get(value, ())))

    def block(self, block: Block, frame: Frame) -> None:
        siblings: dict[Hashable, Box] = {}
        for node in block.nodes:
            if node.blocks:
                self.regions(node, frame)
            elif node.op in _PASS_ON:
                self.makers.update({result: self.sources([value]) for result, value in zip(node.results, node.inputs)})
            elif node.op == "gather":
                self.makers[node.result] = self.sources(node.inputs)
            elif box := self.leaf(node, frame, siblings):
                box.count += 1
                self.makers.update({result: [box] for result in node.results})

    def leaf(self, node: Node, frame: Frame, siblings: dict[Hashable, Box]) -> Box | None:
        buffers = _buffers_read(node)
        sources = [*self.sources(node.inputs), *(box for buffer in buffers for box in self.writers.get(buffer, ()))]
        self.consumed.update(buffers)
        if node.op in ("read", "write"):
            sources = [box for box in sources if not box.title.startswith("index ")]
        if not (sources or node.op in _KINDS or (node.op in _TRACED_ROOTS and not self.expanded)):
            return None
        if self.expanded and (chain := self.chain(node, sources, siblings)):
            return chain
        made = Box(_KINDS.get(node.op, "pointwise"), _title(node), _type(node), node.location, sources)
        made.needed = not node.results and node.op in _KINDS
        key = (made.title, made.type, node.location, frozenset(sources)) if self.expanded else node
        box = siblings.setdefault(key, made)
        if box is made:
            frame.items.append(box)
        if node.op in _FILL_BUFFERS:
            buffer = node[BUFFER]
            earlier = [] if buffer in self.consumed else self.writers.get(buffer, [])
            self.writers[buffer] = list(dict.fromkeys([*earlier, box]))
            self.consumed.discard(buffer)
        return box

    def chain(self, node: Node, sources: list[Box], siblings: dict[Hashable, Box]) -> Box | None:
        """The box of the link before this one."""
        before = node.inputs[-1] if node.op in ("mma", "fma") else None
        if before is None or not before.node or (before.node.op, before.node.location) != (node.op, node.location):
            return None
        for box in self.makers.get(before, ()):
            if box in siblings.values() and set(sources) <= {box, *box.sources}:
                self.links[node.result] = self.links.get(before, 1) + 1
                box.kind, box.links = "matrix", max(box.links, self.links[node.result])
                return box
        return None

    def regions(self, node: Node, outer: Frame) -> None:
        if node.op in ("when", "if") and (conditions := self.sources(node.inputs)):
            outer.items.append(Box("control", node.op, "bool", node.location, conditions, needed=True, count=1))
        for block, title in zip(node.blocks, _frame_titles(node)):
            frame = Frame(title, node.location)
            outer.items.append(frame)
            carried = self.carry(node, frame) if node.op in ("for", "iterate") else []
            self.block(block, frame)
            for box, result in carried:
                box.fed_back = list(dict.fromkeys(box.fed_back + self.sources([result])))
        for place, result in enumerate(node.results):
            # A branch that passes on what the other one changes needs no line of its own.
            boxes = self.sources(block.results[place] for block in node.blocks)
            self.makers[result] = [box for box in boxes if not any(box in other.sources for other in boxes)]

    def carry(self, loop: Node, frame: Frame) -> list[tuple[Box, Value]]:
        siblings: dict[Hashable, Box] = {}
        carried = []
        for first, value, last in zip(initial_values(loop), carried_values(loop), loop.blocks[0].results):
            sources, maker = self.sources([first]), _maker(last)
            if self.expanded and not (sources or value.dtype.is_float or value.length > 1):
                continue  # a counter
            key = (value.type, frozenset(sources), maker and (maker.op, maker.location)) if self.expanded else value
            box = siblings.setdefault(key, Box("carried", "carried", str(value.type), loop.location, sources))
            box.count += 1
            self.makers[value] = [box]
            carried.append((box, last))
        frame.items += siblings.values()
        return carried


def _maker(value: Value) -> Node | None:
    while node := value.made_by(*_PASS_ON, "gather"):
        value = node.inputs[node.results.index(value)]
    return value.node


def _buffers_read(node: Node) -> list[object]:
    if node.op == "load":
        return [node[BUFFER]]
    return list(dict.fromkeys(view.buffer for view in node.get(VIEWS, ()) if view))


def _title(node: Node) -> str:
    op = f"atomic_{node[ATOMIC]}" if ATOMIC in node else node.get(ATOM, node.op)
    if node.op == "reduce":
        op = "sum" if node[KIND] == "add" else node[KIND]
    if node.op in ("mma", "reduce"):
        return f"{op} over {node[DIM]}" if DIM in node else f"reduce {op}" if node.op == "reduce" else str(op)
    tensor = node[ACCESS].tensor if ACCESS in node else node.get(TENSOR)
    return f"{op} {tensor or node.get(BUFFER) or node.get(DIM) or node.get(NAME) or ''}".strip()


def _type(node: Node) -> str:
    if node.op in ("fill", "copy"):
        return f"to {node[BUFFER]}"
    values = node.results or node.inputs
    return str(values[0].type) if values else ""


def _frame_titles(node: Node) -> list[str]:
    if node.op in ("for", "iterate"):
        over = node.get(DIM) or node.get(OVER)
        bounds: list[Any] = [value.constant for value in node.inputs[:3]] if node.op == "for" else [None]
        steps = "" if None in bounds else f" ×{len(range(*bounds))}"
        return [(f"{node.op} {over}" if over else node.op) + steps]
    return {"roles": ["producer", "consumers"], "if": ["if", "else"]}.get(node.op, [node.op])
