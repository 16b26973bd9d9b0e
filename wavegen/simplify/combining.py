"""The language's scans and rankings become `scan`, `fold` and a `topk` of pairs, with their masks made explicit."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wavegen.ir import Error, Graph, Node, Tile, Value, boolean, i32
from wavegen.ir.attributes import DIM, GROUP, INTO, MASKED, REVERSE
from wavegen.ir.combiner import COMBINER, NOWHERE, Combiner, best_of, decaying, skipping_absent, summing
from wavegen.ir.divided import grouped
from wavegen.ir.folding import identity
from wavegen.ir.rewrite import Rewriter

from .control import Control
from .positions import Term


def simplify_combiners(graph: Graph, simplify: Callable[[Graph], Graph]) -> Graph:
    """A user's combiner is a small graph of its own, and its arithmetic takes the same passes as the kernel's."""
    if all(node[COMBINER].name for node in graph.walk() if COMBINER in node):
        return graph
    copy = Rewriter().run(graph)
    for node in (node for node in copy.walk() if COMBINER in node and not node[COMBINER].name):
        node.attrs[COMBINER.name] = Combiner(simplify(Graph(graph.name, graph.level, node[COMBINER].body)).body)
    return copy


class Combining(Control):
    def _operands(self, node: Node) -> list[Value]:
        return self.all(node.inputs[:-1] if MASKED in node else node.inputs)

    def _conditions(self, node: Node) -> list[Term]:
        own = [self.general_term(node.inputs[-1])] if MASKED in node else []
        return [*(term for term in self.terms if node[DIM] in term.dims), *own]

    def _iota_along(self, dim: str) -> Value:
        return self.builder.emit("iota", [], self.job.shaped(Tile(i32, (dim,))), dim=dim)

    # Scans.

    def _scan_terms(self, node: Node) -> list[Term]:
        """What lies past the end comes last, and so matters only in reverse."""
        return [*self._conditions(node), *(self.tail(node[DIM]) if REVERSE in node else [])]

    def _scan(
        self, node: Node, combiner: Combiner, state: Sequence[Value], outside: Sequence[Value] = ()
    ) -> list[Value]:
        tile = self.job.shaped(node.results[0].tile)
        state = [self.builder.broadcast(value, tile) for value in state]
        attrs = {"dim": node[DIM], "combiner": combiner} | ({"reverse": True} if REVERSE in node else {})
        scan = self.builder.node("scan", [*state, *outside], [value.type for value in state], **attrs)
        return scan.results[: len(node.results)]

    def on_cumsum(self, node: Node) -> list[Value]:
        builder, dim, terms = self.builder, node[DIM], self._scan_terms(node)
        x, *decay = self._operands(node)
        x = self.masked(x, terms, 0)
        if not decay:
            return self._scan(node, summing(x.dtype), [x])
        if REVERSE in node and self.tail(dim):  # the last decay has nothing to scale, not even the padding's zero
            has_next = self.before(builder.sub(self.size(dim), 1), dim)
            terms = [*self._conditions(node), Term((dim,), has_next, builder.constant(True, boolean))]
        return self._scan(node, decaying(x.dtype), [x, self.masked(decay[0], terms, 1)])

    def on_scan(self, node: Node) -> list[Value]:
        combiner, inputs, terms = node[COMBINER], self._operands(node), self._scan_terms(node)
        state, outside = inputs[: combiner.count], inputs[combiner.count :]
        if terms:
            state = [*(self.masked(value, terms, 0) for value in state), self.builder.all([x.valid for x in terms])]
        return self._scan(node, skipping_absent(combiner) if terms else combiner, state, outside)

    # Rankings.

    def _candidates(self, node: Node, kind: str) -> tuple[Value, Value, bool]:
        """The values, their positions in the tile, and whether some of those may be `NOWHERE`.

        Past the end the worst value is enough, since a valid element has a lower position.
        """
        dim, value = node[DIM], self[node.inputs[0]]
        terms, positions = [*self._conditions(node), *self.tail(dim)], self._iota_along(dim)
        has_gaps = bool(self._conditions(node)) or self.job.size(dim) == 0
        values = self.masked(value, terms, identity(kind, value.dtype), [dim])
        return values, self.masked(positions, terms, NOWHERE) if has_gaps else positions, has_gaps

    def _best(self, op: str, values: Value, positions: Value, dim: str, has_gaps: bool) -> list[Value]:
        kept = {name: extent for name, extent in values.tile.shape.items() if name != dim}
        attrs = {} if has_gaps else {"in_order": best_of(op, values.dtype, i32, in_order=True)}
        types, combiner = [Tile.shaped(dtype, kept) for dtype in (values.dtype, i32)], best_of(op, values.dtype, i32)
        return self.builder.node("fold", [values, positions], types, dim=dim, combiner=combiner, **attrs).results

    def on_argmax(self, node: Node) -> list[Value]:
        builder, dim, dtype = self.builder, node[DIM], node.results[1].dtype
        values, positions, has_gaps = self._candidates(node, node.op.removeprefix("arg"))
        values, along = self.split(values, dim, group := node.get(GROUP, 0))
        first = builder.cast(self.origin(dim), dtype)
        if has_gaps:
            positions, _ = self.split(positions, dim, group)
        elif group:  # positions that are made in the new dims need no layout of their own
            positions, starts = self._iota_along(along), builder.mul(self._iota_along(grouped(dim, group)), group)
            first = builder.add(builder.cast(starts, dtype), first)
        value, within = self._best(node.op, values, positions, along, has_gaps)
        position = builder.add(builder.cast(within, dtype), first)
        found = [value, builder.select(builder.apply("lt", within, 0), NOWHERE, position) if has_gaps else position]
        if init := self._operands(node)[1:]:
            found = best_of(node.op, value.dtype, dtype)(builder, init, found)
        return [builder.broadcast(each, self.job.shaped(result.tile)) for each, result in zip(found, node.results)]

    on_argmin = on_argmax

    def on_topk(self, node: Node) -> list[Value]:
        dim, into, tile = node[DIM], node[INTO], self.job.shaped(node.results[0].tile)
        count, length = self.size(into).constant, self.size(dim).constant
        if count > length:
            raise Error(f"wg.topk cannot fill {into}, of size {count}, from {dim}, of size {length}", node.location)
        values, positions, _ = self._candidates(node, "max")
        best, places = self.builder.node("topk", [values, positions], [tile, tile.of(i32)], dim=dim, into=into).results
        return [best, self.builder.cast(places, node.results[1].dtype)]
