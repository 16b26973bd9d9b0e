"""For a target with one lane: which values share a loop nest, and along which dims vectors lie."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import backward_slice
from wavegen.ir.divided import Within
from wavegen.ir.opcodes import POINTWISE
from wavegen.job import Job
from wavegen.layout.coalesced import rank_by_contiguity
from wavegen.simplify.access import ACCESS

_FREE = ("constant", "iota", "broadcast", "before", "and", "xor", "repeat", "split")
_CHEAP = ("add", "sub", "mul", "mask", "cast")
_MOST_REPEATED = 2  # cheap ops that may be computed once for each user
_LARGEST_NEST = 64  # ops; longer chains are cut, to bound the depth of recursion


class Fusion:
    def __init__(self, graph: Graph, job: Job) -> None:
        self.job, self.users = job, graph.users()
        self.blocks = {node: block for parent in graph.walk() for block in parent.blocks for node in block.nodes}
        self.inlined: dict[Value, tuple[int, int]] = {}  # with the cost and the number of the ops behind each
        for node in graph.walk():
            if (node.op in POINTWISE or node.op in ("read", "rename", "repeat", "split")) and node.result.dims:
                self._consider(node)

        contiguous = rank_by_contiguity(graph)
        stored_along = {node[ACCESS].along for node in graph.walk() if node.op == "write"}

        # Along a grid dim nothing is reduced, and an operand that lacks the loop dim is packed only once.
        def merit(dim: str) -> tuple[bool, ...]:
            return job.extents[dim] * 4 >= job.target.vector_bytes, dim in job.traced.grid, dim in stored_along

        products = [node.result.dims for node in graph.walk() if node.op == "mma" and node.result.dims]
        self.mma_vector_dims = list(dict.fromkeys(max(dims, key=merit) for dims in products))
        held = (dim for node in graph.walk() for value in node.results for dim in value.dims)
        by_extent = sorted(dict.fromkeys([*job.extents, *held]), key=lambda dim: -job.extents[dim])
        self.ranking = list(dict.fromkeys([*self.mma_vector_dims, *contiguous, *by_extent]))

    def _consider(self, node: Node) -> None:
        value, users = node.result, self.users[node.result]
        # An MMA's factors, a take's source and a block's results are always in a buffer.
        if any(
            (user.op in ("mma", "decompress") and value in user.inputs[:2])
            or (user.op == "take" and value is user.inputs[0])
            or any(value in block.results for block in user.blocks)
            for user in users
        ):
            return
        if node.op == "read" and node[ACCESS].tensor in self.job.written:
            return
        behind = [self.inlined.get(source, (0, 0)) for source in node.inputs]
        own = 0 if node.op in _FREE else 1 if node.op in _CHEAP else _MOST_REPEATED + 1
        cost, count = own + sum(cost for cost, _ in behind), 1 + sum(count for _, count in behind)
        (user, *others) = users
        space = (user.inputs[0] if user.op in ("write", "reduce", "fold") or not user.results else user.results[0]).dims
        once = not others and self.blocks.get(user) is self.blocks.get(node) and len(space) == len(value.dims)
        if count <= _LARGEST_NEST and (once or cost <= _MOST_REPEATED):
            self.inlined[value] = cost, count

    def by_rank(self, dims: Sequence[str]) -> list[str]:
        """Positions within groups rank as their dim does. The groups come last, so that a window lies in one."""
        along: dict[str, str] = {dim: dim.along for dim in dims if isinstance(dim, Within)}
        last = {dim.groups for dim in dims if isinstance(dim, Within)}
        return sorted(dims, key=lambda dim: (dim in last, self.ranking.index(along.get(dim) or dim)))

    def vector_dim(self, dims: Sequence[str]) -> str:
        return self.by_rank(dims)[0]

    def _nest_of(self, value: Value) -> list[Value]:
        return [
            source
            for source in backward_slice(
                [value], lambda node: node is value.node or not self.inlined.keys().isdisjoint(node.results)
            )
            if source is value or source in self.inlined
        ]

    def contiguous_dims(self, value: Value) -> list[str | None]:
        """Those of the tensors that are read to compute a value."""
        found = [read[ACCESS].along for source in self._nest_of(value) if (read := source.made_by("read"))]
        for within in (dim for dim in value.dims if isinstance(dim, Within)):
            found = [within if dim == within.along else dim for dim in found if dim != within.groups]
        return found

    def repeats(self, value: Value) -> bool:
        """Whether a window of it must not straddle groups, as one whose sides are powers of two never does."""
        return any(source.made_by("repeat") for source in self._nest_of(value))

    def updates_in_place(self, carried: Value, result: Value) -> bool:
        """Whether an MMA may overwrite a carried value, because only its own accumulator is made from that."""
        mma, value = result.made_by("mma"), carried
        if mma is None or self.users[result].count(next(user for user in self.users[result] if user.blocks)) > 1:
            return False
        while len(self.users[value]) == 1:
            (user,) = self.users[value]
            if user is mma:
                return mma.inputs[2:] == [value]
            if user.op not in POINTWISE or user.result not in self.inlined:
                break
            value = user.result
        return False
