"""What a traced kernel does, counted by the dims of its tiles, so that one count serves all tiles."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from wavegen.ir import Block, Node, Value
from wavegen.ir.analysis import backward_slice, carried_values, defined_in
from wavegen.ir.attributes import ATOMIC, DIM, TENSOR
from wavegen.ir.combiner import ops_per_element
from wavegen.ir.divided import COLUMNS_PER_VALUE, divisor_of
from wavegen.ir.opcodes import POINTWISE, PURE
from wavegen.ir.source import Signature, Traced

Dims = tuple[str, ...]
Count = Counter[Dims]  # so many for each element of a tile with these dims

_FREE = ("constant", "broadcast", "rename", "repeat", "index", "partial", "decompress")
_SPECIAL = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "reciprocal", "tanh", "erf", "sin", "cos", "pow")
_DIVISIONS = ("div", "fast_div")
_LONG_FORMULAS = ("tanh", "erf", "sin", "cos", "pow", "log", "div")
_OPS_IN_A_FORMULA = 6
_OPS_ACROSS_LANES = 32  # for each result of a reduction


@dataclass(frozen=True)
class Transfer:
    """A read or a write."""

    tensor: str
    dims: Dims
    bytes: float  # for each element of the tile, so less than an element's where a position is divided
    along: str | None  # the dim of the tile that lies along the tensor's contiguous axis
    moves_with: frozenset[str]  # the dims along which it reaches other elements
    spacing: int  # how many positions of those dims share an element, as a group's do
    runs_on: bool  # whether a loop's next step goes on along the contiguous axis
    is_read: bool
    is_operand: bool
    passes: int  # through the cache, which reads and writes for an atomic


@dataclass
class Phase:
    """The work that is done once in each step of a loop, less that of the loops inside it. Or outside all loops."""

    loops: tuple[Node, ...]
    products: list[Node] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    vector: Count = field(default_factory=Counter)
    special: Count = field(default_factory=Counter)
    reductions: int = 0
    is_innermost: bool = True
    diagonal: str | None = None  # the grid dim whose position bounds this loop's steps, as a causal mask's rows do

    @property
    def rings(self) -> int:
        """In how many parts a step's stage is freed. An operand of two MMAs is held from the first to the last."""
        reads = [read for node in self.products for operand in node.inputs[:2] if (read := source_read(operand))]
        moving = [read for read in reads if read in self.loops[-1].blocks[0].nodes] if self.loops else []
        return max(len(self.products), 1) if len(set(moving)) == len(moving) else 1

    @property
    def is_staged(self) -> bool:
        """Whether its reads go through stages of shared memory, as those of an innermost loop with MMAs do."""
        return bool(self.loops and self.is_innermost and self.products)

    @property
    def dim(self) -> str:
        return self.loops[-1][DIM]


def source_read(operand: Value) -> Node | None:
    """The read that an MMA's operand is, if nothing is computed in between."""
    while node := operand.made_by("rename", "decompress"):
        operand = node.inputs[0]
    return operand.made_by("read")


def operand_bytes(operand: Value) -> float:
    return operand.dtype.bytes / (COLUMNS_PER_VALUE if operand.made_by("decompress") else 1)


def _repeats(place: Value) -> int:
    """How many neighbours read the same element, as under `k // 2`."""
    division = place.made_by("floordiv", "udiv", "div")
    is_counted = division and place.dims and not any(value.made_by("read") for value in backward_slice([place]))
    return max(division.inputs[1].constant or 1, 1) if division and is_counted else 1


class Work:
    def __init__(self, traced: Traced, signature: Signature) -> None:
        self.traced, self.tensors = traced, dict(signature.tensors)
        self.products = [node for node in traced.graph.walk() if node.op == "mma"]
        self.users = traced.graph.users()
        self._operands = {source_read(operand) for node in self.products for operand in node.inputs[:2]}
        self._moves: dict[Value, frozenset[str]] = {}
        self._from_memory: set[Value] = set()
        self._read_bytes: dict[Value, float] = {}
        self._phases: dict[tuple[Node, ...], Phase] = {(): Phase(())}
        self._count(traced.graph.body, ())
        self.phases = list(self._phases.values())
        self.transfers = [transfer for phase in self.phases for transfer in phase.transfers]
        # The L2 cache serves what is read again, so memory sees one *stream* for each tensor and direction.
        self.streams = list({(each.tensor, each.is_read): each for each in self.transfers}.values())
        self.held: set[frozenset[tuple[Dims, int]]] = set()  # the bytes in registers, at each place where they may peak
        self._hold(traced.graph.body, set())

    def _count(self, block: Block, loops: tuple[Node, ...]) -> None:
        for node in block.nodes:
            named = [dim for value in node.results for dim in value.dims] + ([node[DIM]] if node.op == "index" else [])
            moves = frozenset(map(self.traced.leader, named)).union(*(self._moves[value] for value in node.inputs))
            inner = (*loops, node) if node.op == "iterate" else loops
            if node.op == "iterate":
                self._phases[loops].is_innermost = False
                self._phases[inner] = Phase(inner)
                self._moves |= dict.fromkeys(node.blocks[0].arguments, moves | {node[DIM]})
                self._from_memory.update(carried_values(node))
            for child in node.blocks:
                self._count(child, inner)
            self._moves |= dict.fromkeys(node.results, moves)
            if node.op == "read" or node.blocks or self._from_memory.intersection(node.inputs):
                self._from_memory.update(node.results)
            if not node.blocks:
                self._add(node, self._phases[self._once_hoisted(node, moves, loops)], moves)

    @staticmethod
    def _once_hoisted(node: Node, moves: frozenset[str], loops: tuple[Node, ...]) -> tuple[Node, ...]:
        while loops and (node.op in PURE or node.op == "read") and loops[-1][DIM] not in moves:
            loops = loops[:-1]
        return loops

    def _add(self, node: Node, phase: Phase, moves: frozenset[str]) -> None:
        widest = max((*node.results, *node.inputs), key=lambda value: len(value.dims), default=None)
        if TENSOR in node and widest:
            phase.transfers.append(transfer := self._transfer(node))
            self._read_bytes |= dict.fromkeys(node.results, transfer.bytes)
        elif node.op == "mma":
            phase.products.append(node)
        elif node.op == "where":
            phase.diagonal = phase.diagonal or self._diagonal(node, phase)
        elif node.op not in _FREE and widest and self._from_memory.intersection(node.results):
            # Arithmetic on positions alone is mostly for masks, which only tiles at an edge compute.
            phase.vector[widest.dims] += _OPS_IN_A_FORMULA if node.op in _LONG_FORMULAS else ops_per_element(node)
            if node.op in _SPECIAL or node.op in _DIVISIONS:
                phase.special[node.inputs[-1].dims] += 1
            if node.op not in POINTWISE:
                phase.reductions += 1
                phase.vector[node.results[0].dims] += _OPS_ACROSS_LANES * (node.results[0].dims != widest.dims)

    def _transfer(self, node: Node) -> Transfer:
        name, is_read = node[TENSOR], node.op == "read"
        parameter, signature = self.traced.tensors[name], self.tensors[name]
        assert parameter.dtype is not None
        places = node.inputs[len(node.inputs) - len(parameter.dims) :]
        stepped = [place for axis, place in enumerate(places) if axis not in signature.broadcast]
        inner = None if signature.unit_axis is None else places[signature.unit_axis]
        along = inner.dims if inner else ()
        counted = {index[DIM] for place in stepped if (index := place.made_by("index"))}
        return Transfer(
            name,
            tuple(sorted({dim for place in stepped for dim in place.dims})),
            parameter.dtype.bytes / math.prod(map(_repeats, stepped)),
            along[-1] if along else None,
            frozenset().union(*(self._moves[place] for place in stepped)),
            math.prod(map(divisor_of, counted.union(*(place.dims for place in stepped)))),
            bool(inner and inner not in self._from_memory and self._moves[inner].intersection(self.traced.loops)),
            is_read,
            node in self._operands,
            1 + (ATOMIC in node),
        )

    def _diagonal(self, condition: Node, phase: Phase) -> str | None:
        for value in backward_slice(condition.inputs) if phase.loops else ():
            if value.made_by("lt", "le") and value not in self._from_memory and phase.dim in self._moves[value]:
                tiled = (dim for dim in self.traced.grid if dim not in self.traced.units)
                if dim := next((dim for dim in tiled if dim in self._moves[value]), None):
                    return dim
        return None

    def _takes_registers(self, value: Value) -> bool:
        is_staged = source_read(value) in self._operands - {None}
        return bool(value.dims) and value in self._from_memory and value.dtype.kind != "bool" and not is_staged

    def _hold(self, block: Block, outer: set[Value]) -> None:
        """As in `register_pressure`, a run of elementwise ops counts only by what enters and leaves it."""
        live = set(filter(self._takes_registers, block.results))

        def note() -> None:
            held: Count = Counter()
            for value in live | outer:
                held[value.dims] += math.ceil(self._read_bytes.get(value, value.dtype.bytes) - 0.5)
            self.held.add(frozenset(held.items()))

        for node in reversed(block.nodes):
            if counts := node.op not in POINTWISE:
                note()
            live.difference_update(node.results)
            taken = set(filter(self._takes_registers, node.uses() if node.blocks else node.inputs))
            if node.blocks:
                taken -= defined_in(node)
            for child in node.blocks:
                self._hold(child, outer | live | taken.difference(node.inputs))
            live |= taken
            if counts and node.op not in ("reduce", "argmax", "argmin"):
                note()
