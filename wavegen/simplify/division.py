"""Python's division in terms of the machine's."""

from __future__ import annotations

from wavegen.ir import Graph, Node, Value, bf16, f16, f32
from wavegen.ir.rewrite import Rewriter


def lower_division(graph: Graph) -> Graph:
    return _Division(graph).run(graph)


class _Division(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.users = graph.users()

    def on_div(self, node: Node) -> Value:
        # The last two bits of a quotient cannot be seen once it is rounded to 16 bits, short of a tie.
        casts = {user.result.dtype if user.op == "cast" else f32 for user in self.users[node.result]}
        if casts <= {f16, bf16} and node.result.dims:
            return self.builder.apply("fast_div", *self.all(node.inputs))
        attrs = {} if casts & {f32, bf16} else {"underflows": True}
        return self.builder.emit("div", self.all(node.inputs), node.result.type, **attrs)

    def on_floordiv(self, node: Node) -> Value:
        a, b = self.all(node.inputs)
        quotient, remainder = self._of_floats(a, b) if a.dtype.is_float else self._of_integers(a, b)
        return self.builder.broadcast(quotient if node.op == "floordiv" else remainder, node.result.tile)

    on_mod = on_floordiv

    def _overshoots(self, remainder: Value, divisor: Value) -> Value:
        """Whether rounding toward zero went up."""
        builder = self.builder
        signs_differ = builder.apply("xor", builder.apply("lt", remainder, 0), builder.apply("lt", divisor, 0))
        return builder.apply("and", builder.apply("ne", remainder, 0), signs_differ)

    def _of_integers(self, a: Value, b: Value) -> tuple[Value, Value]:
        builder, known = self.builder, b.constant
        if known is not None and known > 0 and known & (known - 1) == 0:
            return builder.apply("shr", a, known.bit_length() - 1), builder.apply("and", a, known - 1)
        if known is not None and known > 0 and known % 2 == 0:  # a shift first, which shows that neighbours agree
            power = known & -known
            quotient, _ = self._of_integers(
                builder.apply("shr", a, power.bit_length() - 1), builder.constant(known // power, b.type)
            )
            return quotient, builder.sub(a, builder.mul(quotient, known))
        # Dividing by 0, or the least integer by -1, traps on a CPU; and invalid positions hold anything.
        special = builder.apply("ult", builder.add(b, 1), 2)
        divisor = builder.select(special, 1, b)
        quotient = builder.apply("div", a, divisor)
        remainder = builder.sub(a, builder.mul(quotient, divisor))
        over = self._overshoots(remainder, divisor)
        quotient = builder.select(special, builder.mul(a, b), builder.sub(quotient, builder.cast(over, a.dtype)))
        return quotient, builder.select(over, builder.add(remainder, divisor), remainder)

    def _of_floats(self, a: Value, b: Value) -> tuple[Value, Value]:
        """As Python does it: the remainder is exact, and the quotient follows from it."""
        builder = self.builder
        remainder = builder.apply("rem", a, b)
        over = self._overshoots(remainder, b)
        nearly = builder.sub(builder.apply("div", builder.sub(a, remainder), b), builder.cast(over, a.dtype))
        below = builder.apply("floor", nearly)
        quotient = builder.select(builder.apply("lt", 0.5, builder.sub(nearly, below)), builder.add(below, 1), below)
        quotient = builder.select(builder.apply("eq", b, 0), builder.apply("div", a, b), quotient)
        return quotient, builder.select(over, builder.add(remainder, b), remainder)
