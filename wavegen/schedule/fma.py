"""An MMA that no matrix instruction covers: a loop of FMAs over operands in shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from wavegen.ir import DType, Graph, Node, Value, f16
from wavegen.ir.builder import TileBuilder
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import Buffer
from wavegen.layout.mma_plan import choose_atom, is_matrix_product, orient
from wavegen.ops.promotion import convert

_UNROLL = 4  # steps along the depth in one pass of the loop: 16 bytes of f32. It is a choice, and was not tuned


def widen_fma_operands(graph: Graph, job: Job) -> Graph:
    """Cast such an MMA's operands to the dtype of its result, once for each element; or to that of a wider atom."""

    def dtype_for(node: Node) -> DType:
        if not is_matrix_product(node, job.target):
            return node.result.dtype
        atom = choose_atom(orient(node, job.traced, job.tensors, job.extents, job.target), job.extents, job.waves)
        return node.inputs[0].dtype if node.inputs[0].dtype in atom.dtypes else f16

    class Widener(Rewriter):
        def widened(self, factor: Value, dtype: DType) -> Value:
            if source := factor.made_by("decompress"):
                values, metadata = self.all(source.inputs)
                inputs = [convert(self.builder, values, dtype), metadata]
                return self.builder.emit("decompress", inputs, factor.type.of(dtype), **source.attrs)
            return convert(self.builder, self[factor], dtype)

        def on_mma(self, node: Node) -> Value:
            factors = [self.widened(factor, dtype_for(node)) for factor in node.inputs[:2]]
            return self.builder.emit("mma", [*factors, *self.all(node.inputs[2:])], node.result.type, **node.attrs)

    return Widener().run(graph)


def contract(
    builder: TileBuilder,
    buffers: Sequence[Buffer],
    dim: str,
    accumulator: Value,
    load: Callable[[Buffer, Value, int], Value],
) -> Value:
    """`load(buffer, position, shift)` gives an operand's slice at `position + shift` along the contracted dim."""
    depth = buffers[0].extents[buffers[0].dims.index(dim)]
    unroll = math.gcd(depth, _UNROLL)

    def step(number: Value, total: Value) -> list[Value]:
        for shift in range(unroll):
            a, b = (load(buffer, builder.mul(number, unroll), shift) for buffer in buffers)
            if total.dtype.is_float:
                total = builder.apply("fma", a, b, total)
            else:
                total = builder.add(builder.emit("mul", [a, b], total.type), total)
        return [total]

    return builder.loop(0, depth // unroll, 1, [accumulator], step)[0]
