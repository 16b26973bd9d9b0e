"""Work that few steps need goes into a branch, which a wave takes only if one of its lanes votes for it.

Both sides give the same bits. Layouts are settled by now, so it is known that nothing in a branch involves other waves.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce

from wavegen.ir import Block, Graph, Node, Tile, Value, bf16, boolean, f16, f32, i32, i64
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import DIM, KIND
from wavegen.ir.opcodes import PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.layout import layout_of
from wavegen.layout.mma_plan import PLAN, THIN

_CARRIERS = {bf16: 2**7, f16: 2**10}  # the least number whose last digit is worth 1
_WORTH_A_VOTE = 16  # of a thread's elements for each that it must test


def skip_rare_work(graph: Graph, job: Job) -> Graph:
    if not job.allows("interior"):
        return graph
    skipper = _Skipper(graph, job)
    return skipper.run(graph) if skipper.picks or skipper.zero_points else graph


def _steps(graph: Graph) -> Iterator[Block]:
    return (node.blocks[0] for node in graph.walk() if node.op == "for" and DIM in node)


def _is_worth_a_vote(tile: Value, tested: Value) -> bool:
    return layout_of(tile.tile).registers >= _WORTH_A_VOTE * layout_of(tested.tile).registers


def _before_mask(value: Value, dim: str) -> Value | None:
    """What a mask takes, if it zeroes the positions from a scalar bound on."""
    branch = value.made_by("if")
    if not branch or len(branch.results) != 1:
        return None
    at_edge, inside = branch.blocks
    if inside.nodes or [node.op for node in at_edge.nodes if node.op != "constant"] != ["pin", "before", "select"]:
        return None
    (pin, before, *_, select), (plain,) = at_edge.nodes, inside.results
    is_tail = before.inputs == pin.results and before.result.dims == (dim,)
    return plain if is_tail and select.inputs[:2] == [before.result, plain] and select.inputs[2].constant == 0 else None


def _counting(position: Value, dim: str) -> list[Node] | None:
    """An `iota`, and the casts and the sums with scalars that make these positions of it."""
    node = position.made_by("iota", "cast", "add")
    if not node or position.dims != (dim,) or position.dtype not in (i32, i64):
        return None
    tiles = [value for value in node.inputs if value.dims]
    earlier = [] if node.op == "iota" else _counting(tiles[0], dim) if len(tiles) == 1 else None
    return None if earlier is None else [*earlier, node]


def _is_small_field(value: Value, limit: int) -> bool:
    """Whether it is a float that was cast from some low bits of an integer."""
    while (cast := value.made_by("cast")) and value.dtype in (f32, *_CARRIERS):
        (value,) = cast.inputs
    while (cast := value.made_by("cast")) and value.dtype.kind == cast.inputs[0].dtype.kind == "int":
        (value,) = cast.inputs
    masking = value.made_by("and") if value.dtype.kind == "int" else None
    return masking is not None and any(mask.constant in range(min(limit, 128)) for mask in masking.inputs)


class _Skipper(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.users = graph.users()
        self.picks: dict[Node, tuple[list[Node], Value, list[Node]]] = {}
        self.zero_points: dict[Node, tuple[Value, Value]] = {}
        self.following: dict[Node, list[Node]] = defaultdict(list)  # the picks that move up to each node
        self.visited: set[Node] = set()
        self.votes: dict[tuple[Block, Value], Value] = {}
        for step in _steps(graph):
            mmas = [node for node in step.nodes if node.op == "mma_chain"]
            # Of several wide MMAs, each one's operand is unpacked under the one before, which a branch would stop.
            waits_for_unpacking = len(mmas) == 1 or (mmas and all(mma[PLAN].width <= THIN for mma in mmas))
            for node in step.nodes:
                if node.op == "reduce" and node[KIND] == "add":
                    self._find_pick(node, step)
                elif node.op == "cast" and waits_for_unpacking and job.target.packed_arithmetic:
                    self._find_zero_point(node)
        self.deferred = {node for work, *_ in self.picks.values() for node in work}

    def visit(self, node: Node) -> None:
        if node not in self.deferred and node not in self.visited:
            self.visited.add(node)
            super().visit(node)
        for early in self.following.get(node, ()):
            self.visit(early)

    def _vote(self, needed: Value) -> Value:
        self.decisions.interior = True
        return self.builder.emit("vote", [needed], Tile(boolean))

    # A *pick* is `sum(where(index(V) == label, x, 0))`. It adds only zeros unless a label lies in this step's tile.

    def _find_pick(self, total: Node, step: Block) -> None:
        work, (terms, *initial) = [total], total.inputs
        while terms.node and (plain := _before_mask(terms, total[DIM])):
            work, terms = [terms.node, *work], plain
        select = terms.made_by("select")
        test = select.inputs[0].made_by("eq") if select and select.inputs[2].constant == 0 else None
        if not (select and test) or any(value.type != total.result.type for value in initial):
            return
        work = [test, select, *work]
        inside = {inner for node in work for inner in node.walk()}
        if not all(node in step.nodes and inside.issuperset(self.users[node.result]) for node in work[:-1]):
            return
        for position, label in (test.inputs, test.inputs[::-1]):
            counting = _counting(position, total[DIM])
            if counting and total[DIM] not in label.dims and _is_worth_a_vote(terms, label):
                self.picks[total] = work[:-1], label, counting
                self._move_up(work, step)

    def _move_up(self, work: list[Node], step: Block) -> None:
        """To the last tile that a pick takes. Behind other work on that tile, it would keep it in registers."""
        inside = {inner for node in work for inner in node.walk()}
        taken = (value for node in work for value in node.uses())
        sources = {value.node for value in backward_slice(taken, set(step.nodes).__contains__)} - inside
        earlier = [node for node in step.nodes if node in sources]
        if slow := [node for node in earlier if node.op not in PURE]:
            self.following[slow[-1]] += [*earlier[earlier.index(slow[-1]) + 1 :], work[-1]]

    def _place(self, label: Value, counting: list[Node]) -> Value:
        """Where the `iota` gives a position that equals the label, or -1."""
        builder, (iota, *steps) = self.builder, counting
        starts = {node: self[value] for node in steps for value in node.inputs if not value.dims}
        place = position = reduce(builder.sub, (builder.cast(value, i32) for value in (label, *starts.values())))
        for node in steps:  # so far, only the low 32 bits are known to agree
            position = (
                builder.add(position, starts[node]) if node in starts else builder.cast(position, node.result.dtype)
            )
        found = [builder.apply("ult", place, iota.result.tile.extents[0]), builder.apply("eq", position, label)]
        return builder.select(builder.all(found), place, -1)

    def on_reduce(self, total: Node) -> list[Value]:
        if total not in self.picks:
            return self.default(total)
        builder, ((test, select, *masks), label, counting) = self.builder, self.picks[total]
        place = self._place(self[label], counting)
        for mask in masks:
            bound = self[mask.blocks[0].nodes[0].inputs[0]]
            is_cut = builder.all([self[mask.inputs[0]], builder.apply("le", bound, builder.cast(place, bound.dtype))])
            place = builder.select(is_cut, -1, place)

        def pick() -> list[Value]:
            pinned = builder.node("pin", [place], [place.type]).result  # or LLVM would lift the comparisons out
            earlier, up_to = (
                builder.emit("before", [bound], test.result.type, dim=total[DIM])
                for bound in (pinned, builder.add(pinned, 1))
            )
            inputs = [builder.all([up_to, builder.negate(earlier)]), *self.all(select.inputs[1:])]
            self.bind(total.inputs[:1], [builder.emit("select", inputs, total.inputs[0].type)])
            builder.location = total.location
            return self.default(total)

        def add_zeros() -> list[Value]:
            zeros = builder.constant(0, total.result.type)
            return [builder.add(self[total.inputs[1]], zeros) if total.inputs[1:] else zeros]

        return builder.branch(self._vote(builder.apply("le", 0, place)), pick, add_zeros)

    # A field becomes a 16-bit float as a carrier plus that field (`lowering/narrow.py`). Where the carrier and a zero
    # point have an exact sum, as they do if the zero point is whole, one subtraction takes off both.

    def _find_zero_point(self, cast: Node) -> None:
        dtype, difference = cast.result.dtype, cast.inputs[0].made_by("sub")
        widenings = [value.made_by("cast") for value in difference.inputs] if difference and dtype in _CARRIERS else []
        sides = [node.inputs[0] for node in widenings if node and node.inputs[0].dtype == dtype]
        if len(sides) == 2 and _is_small_field(sides[0], _CARRIERS[dtype]) and _is_worth_a_vote(*sides):
            # Lowering itself knows a zero point to be whole if it comes from integers.
            sources = backward_slice(sides[1:], lambda node: node.op in PURE)
            if any(value.dtype.is_float and value.made_by("read", "load") for value in sources):
                self.zero_points[cast] = sides[0], sides[1]

    def on_cast(self, cast: Node) -> Value | list[Value]:
        if cast not in self.zero_points:
            return self.default(cast)
        builder, dtype, (field, zero) = self.builder, cast.result.dtype, self.all(self.zero_points[cast])
        carrier = builder.constant(_CARRIERS[dtype], dtype)

        def wide(op: str, a: Value, b: Value) -> Value:
            return builder.apply(op, builder.cast(a, f32), builder.cast(b, f32))

        carried, both = (builder.cast(wide("add", value, carrier), dtype) for value in (field, zero))

        def apart() -> list[Value]:
            plain = builder.cast(wide("sub", carried, carrier), dtype)
            return [*builder.node("pin", [plain], [plain.type]).results, zero]  # or LLVM would make selects of it

        if (key := (builder.block, zero)) not in self.votes:
            self.votes[key] = self._vote(wide("ne", wide("sub", both, carrier), zero))
        return builder.cast(wide("sub", *builder.branch(self.votes[key], apart, lambda: [carried, both])), dtype)
