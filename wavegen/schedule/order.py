"""Which workgroup takes which tile of the grid, and when."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce

from wavegen.ir import Block, Graph, Node, ScheduleError, Tile, Value, i32
from wavegen.ir.analysis import backward_slice, tainted
from wavegen.ir.attributes import DIM, ROWS
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import BUFFER, BUFFERS, RING, memory_of
from wavegen.simplify.access import ACCESS

from .balance import find_ranking, ranked_tile
from .fitting.tiles import LARGE_WORKGROUP

_BAND_ROWS = 2048  # elements; a band's operands then stay in the L2 cache while its tiles are walked
_RANKED_TOGETHER = 256  # tiles; about two for each multiprocessor, so that a long one is followed by a short one
_MOST_SHARES = 4  # a workgroup that draws its tiles takes at most so many times the average number


def order_tiles(graph: Graph, job: Job) -> Graph:
    return _Orderer(graph, job).run(graph)


class _Orderer(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.nodes, traced = job, list(graph.walk()), job.traced
        self.varying = {dim: tainted(graph.body, _is_tile_of(dim), memory_of=memory_of) for dim in traced.grid}
        self.tiled = [dim for dim in traced.grid if dim not in traced.units]
        self.at_once = [dim for dim in self.tiled if job.tile(dim) == job.extents[dim]]  # and not a group at a time
        self.splits = graph.decisions.splits
        self.numbers: dict[str, Value] = {}

        self.clustered, self.shared_fills = self._choose_cluster()
        # Fixed shares would be unfair where a batch's own length decides the work.
        self.ranking = find_ranking(graph, job, self.varying) if len(self.tiled) == len(self.at_once) == 1 else None
        self.is_fair = not any(self._steers(dim) for dim in traced.grid if dim in traced.units)
        self.persistent = self._choose_persistence(graph.decisions.leader)
        self.draws = self.persistent and bool(self.ranking or not self.is_fair) and self._can_draw()
        self.uneven, self.descending = (None, False) if self.ranking else self._find_uneven_dim()
        # A workgroup that takes a long tile and then its short mirror image has the same work as any other.
        self.mirrored = self.uneven if self.persistent and not self.draws else None
        spans = {dim: job.tile(dim) * (2 if dim in (self.clustered, self.mirrored) else 1) for dim in traced.grid}
        self.spans, self.cluster = spans, 2 if self.clustered else self.splits
        banded = len(self.tiled) > 1 and not job.target.serial
        self.band = (job.schedule.band or max(1, _BAND_ROWS // spans[self.tiled[-2]])) if banded else 1
        self.decisions.grid = tuple(spans.items())
        self.decisions.cluster = 2 if self.clustered else 1
        self.decisions.persistent = self.persistent
        self.decisions.balance = bool(self.uneven or self.ranking)
        self.decisions.band = self.band

    def _varies(self, dim: str, values: Iterable[Value]) -> bool:
        return not self.varying[dim].isdisjoint(values)

    def _steers(self, dim: str) -> bool:
        """Whether the tile's place along a dim decides how often something is loaded."""
        loading = [node for node in self.nodes if node.blocks and any(inner.op == "acquire" for inner in node.walk())]
        return any(self._varies(dim, node.inputs[:3]) for node in loading)

    def _choose_cluster(self) -> tuple[str | None, set[Node]]:
        job, repeated = self.job, [inner for node in self.nodes if node.op == "for" for inner in node.walk()]
        if job.schedule.cluster == 2 > job.target.max_cluster:
            raise ScheduleError(f"cluster=2 cannot be met: it needs clusters, which {job.target.name} lacks")
        is_one_batch = len(job.traced.grid) == 1  # or each batch might be a single tile, whose neighbour would idle
        is_hungry = len(self.tiled) > 1 or (is_one_batch and any(map(_streams_both_operands, self.nodes)))
        by_default = job.target.max_cluster > 1 and is_hungry and job.waves >= LARGE_WORKGROUP
        if not (job.schedule.cluster == 2 or (job.schedule.cluster is None and by_default)) or self.splits > 1:
            return None, set()
        cleared = {node[RING] for node in self.nodes if node.op == "clear"}
        fills = [node for node in repeated if _is_matrix_fill(node) and node[RING] not in cleared]
        if job.schedule.cluster is None:
            # Where a table picks each block's operand, a block is as a rule one tile, and its neighbour would idle.
            fills = [node for node in fills if not _is_picked_by_table(node)]
        shared = {
            dim: [node for node in fills if not self._varies(dim, node.inputs)]
            for dim in self.at_once
            if not self._steers(dim)
        }
        best = max(shared, key=lambda dim: sum(node[BUFFER].tile_bytes for node in shared[dim]), default=None)
        return (best, set(shared[best])) if best and shared[best] else (None, set())

    def _can_draw(self) -> bool:
        """It takes a producer of one wave, which no other workgroup keeps step with."""
        ops = {node.op for node in self.nodes if RING in node}
        return "acquire" in ops and "copy" not in ops and not self.clustered

    def _choose_persistence(self, has_leader: bool) -> bool:
        job = self.job
        if job.schedule.persistent and self.splits > 1:
            raise ScheduleError("persistent=True cannot be combined with splits, unless they have a workspace")
        if job.schedule.persistent is not None:
            return job.schedule.persistent
        # A leader's last write needs the stages' memory, and nested loops leave no registers for one more.
        loops = (node for node in self.nodes if node.op == "for" and DIM in node)
        is_nested = any(inner.op == "for" and DIM in inner for loop in loops for inner in loop.blocks[0].walk())
        return (
            (self.is_fair or (self._can_draw() and not (has_leader or is_nested)))
            and job.waves >= LARGE_WORKGROUP
            and self.splits == 1
            and any(node.op == "acquire" for node in self.nodes)
        )

    def _find_uneven_dim(self) -> tuple[str | None, bool]:
        """A dim along which tiles have ever more (or ever fewer) steps, as under a causal range."""
        for loop in (node for node in self.nodes if node.op == "for" and self.job.allows("balance")):
            for dim in (dim for dim in self.at_once if dim != self.clustered):
                moves_start, moves_stop = (self._varies(dim, [bound]) for bound in loop.inputs[:2])
                if moves_start != moves_stop:
                    return dim, moves_stop
        return None, False

    def _count(self, dim: str, span: int) -> Value:
        size = self.builder.emit("size", [], Tile(self.job.index_dtype), dim=dim)
        return self.builder.cast(self.builder.ceil_div(size, span), i32)

    def emit_body(self, body: Block) -> None:
        builder = self.builder
        counts = {dim: self._count(dim, span) for dim, span in self.spans.items()}
        workgroup = builder.emit("workgroup_id", [], Tile(i32))
        first = builder.apply("udiv", workgroup, self.cluster)

        def work(numbers: dict[str, Value]) -> None:
            self.numbers = numbers
            if self.clustered:
                rank = builder.apply("urem", workgroup, 2)
                self.numbers[self.clustered] = builder.mad(self.numbers[self.clustered], 2, rank)
            self._each_batch([dim for dim in counts if self.job.tile(dim) > self.job.extents[dim]], body)

        if not self.persistent:
            return work(self._locate(first, counts))
        total = reduce(builder.mul, counts.values(), builder.constant(1))
        stride = builder.apply("udiv", builder.emit("workgroup_count", [], Tile(i32)), self.cluster)
        if self.draws:
            return self._draw_pieces(first, total, stride, counts, work)
        builder.loop(first, total, stride, [], lambda piece: work(self._locate(piece, counts)), over="tiles")

    def _draw_pieces(
        self, first: Value, total: Value, workgroups: Value, counts: dict[str, Value], work: Callable[..., None]
    ) -> None:
        """After its own piece, a workgroup takes whichever is next, until none is left. The producer locates it."""
        builder = self.builder
        most = builder.apply("min", builder.apply("udiv", total, workgroups), i32.limits[1] // _MOST_SHARES - 1)
        most = builder.apply("min", builder.mul(most, _MOST_SHARES), builder.sub(total, workgroups))

        def draw() -> list[Value]:
            return [builder.add(builder.emit("draw", [], Tile(i32)), workgroups)]

        def take(turn: Value) -> list[Value]:
            (piece,) = builder.branch(builder.apply("lt", 0, turn), draw, lambda: [first])
            is_left = builder.apply("ult", piece, total)
            numbers = self._locate(builder.select(is_left, piece, 0), counts)
            words = [builder.cast(is_left, i32), *numbers.values()]
            flag, *words = builder.node("relay", words, [word.type for word in words]).results
            builder.branch(is_left := builder.apply("ne", flag, 0), lambda: work(dict(zip(numbers, words))))
            return [is_left]

        def unless_done(turn: Value, goes_on: Value) -> list[Value]:
            return builder.branch(goes_on, lambda: take(turn), lambda: [goes_on])

        builder.loop(0, builder.add(most, 1), 1, [builder.all([])], unless_done, over="tiles")

    def _locate(self, piece: Value, counts: dict[str, Value]) -> dict[str, Value]:
        """Later dims run faster, and the last two tiled ones in bands. Only unit dims named after those outrun them."""
        builder, numbers, remaining = self.builder, {}, list(counts)

        def take_last() -> Value:
            dim = remaining.pop()
            numbers[dim] = builder.apply("urem", piece, counts[dim]) if remaining else piece
            return builder.apply("udiv", piece, counts[dim])

        inner = builder.constant(1)
        while remaining and remaining[-1] not in self.tiled:
            inner, piece = builder.mul(inner, counts[remaining[-1]]), take_last()
        remaining.sort(key=lambda dim: dim in self.tiled)
        if self.band > 1:
            columns, rows = remaining.pop(), remaining.pop()
            plane = builder.mul(counts[rows], counts[columns])
            within = builder.apply("urem", piece, plane) if remaining else piece
            piece = builder.apply("udiv", piece, plane)
            numbers[rows], numbers[columns] = self._in_bands(within, counts[rows], counts[columns], self.band)
        elif (self.ranking or (self.uneven and not self.mirrored)) and len(self.tiled) == 1 < len(remaining):
            # A few batches take their longest tiles first together, or the last one's would start late.
            dim = remaining.pop()
            batches = reduce(builder.mul, (counts[each] for each in remaining))
            tiles = builder.mul(batches, builder.mul(inner, counts[dim]))
            bands = builder.apply("max", builder.apply("udiv", tiles, _RANKED_TOGETHER), 1)
            band = builder.add(builder.apply("udiv", builder.sub(batches, 1), bands), 1)
            piece, numbers[dim] = self._in_bands(piece, batches, counts[dim], band)
        while remaining:
            piece = take_last()
        return numbers

    def _in_bands(self, piece: Value, rows: Value, columns: Value, band: Value | int) -> tuple[Value, Value]:
        """Its row and its column, where each band of rows is walked column by column."""
        builder = self.builder
        tallest = builder.apply("min", rows, band)
        top = builder.mul(builder.apply("udiv", piece, builder.mul(tallest, columns)), tallest)
        height = builder.apply("min", builder.sub(rows, top), tallest)
        within = builder.sub(piece, builder.mul(top, columns))
        return builder.add(top, builder.apply("urem", within, height)), builder.apply("udiv", within, height)

    def _each_batch(self, dims: list[str], body: Block) -> None:
        """Along these dims, the body takes one position or one group, and the workgroup a tile of them."""
        if not dims:
            if self.uneven:
                return self._longest_first(self.uneven, body)
            if self.ranking:
                self.numbers[self.tiled[0]] = ranked_tile(self, self.ranking, self.numbers[self.tiled[0]], self.job)
            self.inline(body)
            return
        builder, (dim, *rest) = self.builder, dims
        extent = self.job.extents[dim]
        first = builder.mul(self.numbers[dim], most := self.spans[dim] // extent)
        count = builder.apply("min", builder.sub(self._count(dim, extent), first), most)

        def work(position: Value) -> None:
            self.numbers[dim] = position
            self._each_batch(rest, body)

        builder.loop(first, builder.add(first, count), 1, [], work, over="tiles")

    def _longest_first(self, dim: str, body: Block) -> None:
        builder, low = self.builder, self.numbers[dim]
        high = builder.sub(builder.sub(self._count(dim, self.job.extents[dim]), 1), low)
        long, short = (high, low) if self.descending else (low, high)

        def work(turn: Value) -> None:
            self.numbers[dim] = builder.select(builder.apply("eq", turn, 0), long, short)
            self.inline(body)

        if self.mirrored:
            builder.loop(0, builder.select(builder.apply("eq", low, high), 1, 2), 1, [], work, over="tiles")
        else:
            work(builder.constant(0))

    def on_grid_tile(self, node: Node) -> Value:
        return self.builder.cast(self.numbers[node[DIM]], node.result.dtype)

    def on_fill(self, node: Node) -> None:
        self.builder.node("fill", self.all(node.inputs), **node.attrs | {"shared_by": 1 + (node in self.shared_fills)})


def _streams_both_operands(node: Node) -> bool:
    """Whether each step of a loop loads both sides of an MMA, as a GEMM does and attention does not."""
    if node.op != "for":
        return False
    filled = {inner[BUFFER] for inner in node.blocks[0].nodes if inner.op == "fill"}
    return any(inner.op == "mma_chain" and filled.issuperset(inner[BUFFERS]) for inner in node.blocks[0].nodes)


def _is_matrix_fill(node: Node) -> bool:
    is_whole = node.op == "fill" and ROWS not in node
    return is_whole and node[BUFFER].rows > 1 and node[BUFFER].box_rows(shared_by=2) > 0


def _is_picked_by_table(fill: Node) -> bool:
    picks = (base for axis, base in zip(fill[ACCESS].axes, fill.inputs[1:]) if not axis.walk)
    return any(value.made_by("read") for value in backward_slice(picks, lambda node: not node.blocks))


def _is_tile_of(dim: str) -> Callable[[Value], bool]:
    return lambda value: (node := value.made_by("grid_tile")) is not None and node[DIM] == dim
