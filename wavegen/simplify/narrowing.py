"""Computes in 32 bits the i64 values that are known to fit, which takes half the registers and instructions."""

from __future__ import annotations

from dataclasses import replace

from wavegen.ir import Node, Value, i32, i64, u32
from wavegen.ir.analysis import carried_values
from wavegen.ir.attributes import DIM
from wavegen.ir.intervals import proved_narrow, usually_narrow
from wavegen.ir.opcodes import COMPARISONS
from wavegen.ir.rewrite import Rewriter
from wavegen.ir.source import Signature, Traced

_IN_EITHER_WIDTH = {
    *COMPARISONS,
    *("add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "or", "xor", "shl", "shr"),
    *("constant", "select", "broadcast", "rename", "take", "repeat", "reduce", "cumsum"),
}


def narrow_integers(traced: Traced, signature: Signature) -> Traced:
    """Each 32-bit sum, product and cast that cannot wrap is marked `exact`."""
    return replace(traced, graph=_Narrower(traced, signature).run(traced.graph))


class _Narrower(Rewriter):
    """An i64's image has either width, and each user casts it to the one that it needs."""

    def __init__(self, traced: Traced, signature: Signature) -> None:
        super().__init__()
        self.traced, self.sizes, self.index_dtype = traced, dict(signature.sizes), signature.index_dtype
        self.narrow = proved_narrow(traced, self.sizes, self.index_dtype)
        if signature.sizes_checked:
            self.narrow |= usually_narrow(traced)

    def _taken(self, value: Value, narrowed: bool = False) -> Value:
        image, dtype = self[value], i32 if narrowed and value.dtype == i64 else value.dtype
        if dtype == i32 and image.dtype == i64:
            return self.builder.emit("cast", [image], image.type.of(i32), exact=True)
        return self.builder.cast(image, dtype)

    def _can_narrow(self, node: Node) -> bool:
        wide = [value for value in (*node.inputs, *node.results) if value.dtype == i64]
        count = node.inputs[1].constant if node.op in ("shl", "shr") and wide else 0
        return node.op in _IN_EITHER_WIDTH and self.narrow.issuperset(wide) and count in range(32)

    def default(self, node: Node) -> list[Value]:
        if node.blocks:  # a `when`, which takes bools and gives nothing
            return super().default(node)
        narrowed = self._can_narrow(node)
        inputs = [self._taken(value, narrowed) for value in node.inputs]
        if len(node.results) != 1:
            return self.builder.node(node.op, inputs, [value.type for value in node.results], **node.attrs).results
        type = node.result.type.of(i32) if narrowed and node.result.dtype == i64 else node.result.type
        exact = {"exact": True} if node.op in ("add", "sub", "mul") and node.result in self.narrow else {}
        return [self.builder.emit(node.op, inputs, type, **node.attrs, **exact)]

    def on_argmax(self, node: Node) -> list[Value]:
        """The position may be narrow, whatever the value is."""
        value, position = node.results
        narrowed = position in self.narrow
        inputs = [*map(self._taken, node.inputs[:2]), *(self._taken(first, narrowed) for first in node.inputs[2:])]
        types = value.type, position.type.of(i32 if narrowed else i64)
        return self.builder.node(node.op, inputs, types, **node.attrs).results

    on_argmin = on_topk = on_argmax

    def on_index(self, node: Node) -> Value:
        return self.builder.emit(node.op, [], node.result.type.of(self.index_dtype), **node.attrs)

    def on_size(self, node: Node) -> Value:
        size = self.sizes.get(self.traced.root(node[DIM]))
        return self.on_index(node) if size is None else self.builder.constant(size, self.index_dtype)

    def on_cast(self, node: Node) -> Value:
        (source,), result = node.inputs, node.result
        if result.dtype == i64 and not source.dtype.is_float and (source.dtype != u32 or source in self.narrow):
            return self[source] if self[source].dtype == i64 else self.builder.cast(self[source], i32)
        if result.dtype == i32 and source.dtype == i64 and source in self.narrow:
            return self._taken(source, narrowed=True)
        return self.builder.cast(self[source], result.dtype)

    def _with_coordinates(self, node: Node) -> list[Value]:
        """An access takes them in either width."""
        first = {"read": 0, "write": 1, "print": 2}[node.op]
        inputs = [*map(self._taken, node.inputs[:first]), *self.all(node.inputs[first:])]
        return self.builder.node(node.op, inputs, [value.type for value in node.results], **node.attrs).results

    on_read = on_write = on_print = _with_coordinates

    def on_iterate(self, node: Node) -> list[Value]:
        narrowed, (old,) = [value in self.narrow for value in carried_values(node)], node.blocks
        initial = list(map(self._taken, node.inputs, narrowed))
        types = [value.type for value in initial]
        with self.builder.inside(types) as block:
            self.inline(old, block.arguments)
            block.results = list(map(self._taken, old.results, narrowed))
        return self.builder.node("iterate", initial, types, [block], **node.attrs).results
