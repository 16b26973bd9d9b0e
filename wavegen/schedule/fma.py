"""An MMA that no matrix instruction covers: a loop of FMAs over operands in shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from wavegen.ir import DType, Graph, Node, Tile, Value, f16
from wavegen.ir.builder import Builder, TileBuilder
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import Buffer
from wavegen.layout.fma_plan import FmaPlan
from wavegen.layout.mma_plan import choose_atom, is_matrix_product, orient
from wavegen.ops.promotion import convert

_UNROLL = 4  # steps along the depth in one pass of the loop: 16 bytes of f32. It is a choice, and was not tuned
_GPU_UNROLL = 8  # of a register tile; 8 x 16 sums then take 16 KiB of code, which the instruction cache holds
_VECTOR_BYTES = 16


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


def multiply_add(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    if total.dtype.is_float:
        return builder.apply("fma", a, b, total)
    return builder.add(builder.emit("mul", [a, b], total.type), total)


def contract_on_gpu(
    builder: TileBuilder, operands: Sequence[tuple[Value, Buffer]], dim: str, total: Value, plan: FmaPlan | None
) -> Value:
    """Each operand is a stage of a buffer. It is loaded a vector deep, so that loads are wide however it lies."""
    depth, zero = operands[0][1].shape[dim], builder.constant(0)
    deep, stride = (
        math.gcd(depth, _VECTOR_BYTES // total.dtype.bytes),
        math.gcd(depth, _GPU_UNROLL if plan else _UNROLL),
    )
    attrs = {"layout": plan.result} if plan else {}

    def load(stage: Value, buffer: Buffer, position: Value, shift: int) -> Value:
        offsets = [position if name == dim else zero for name in buffer.dims]
        shifts = tuple(shift if name == dim else 0 for name in buffer.dims)
        tile = Tile.shaped(buffer.dtype, buffer.shape | {dim: deep})
        return builder.emit("load", [stage, *offsets], tile, buffer=buffer, shifts=shifts)

    def step(number: Value, total: Value) -> list[Value]:
        for shift in range(0, stride, deep):
            a, b = (load(*operand, builder.mul(number, stride), shift) for operand in operands)
            total = builder.emit("fma_chain", [a, b, total], total.type, dim=dim, **attrs)
        return [total]

    return builder.loop(0, depth // stride, 1, [total], step)[0]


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
            total = multiply_add(builder, a, b, total)
        return [total]

    return builder.loop(0, depth // unroll, 1, [accumulator], step)[0]
